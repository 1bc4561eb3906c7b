"""Authentication and authorization: TLS, client certificates and bearer tokens."""

import hashlib
import hmac
import ipaddress
import socket
import ssl
from collections.abc import Iterable
from typing import Any

import grpc

from sageserve.errors import InvalidInputError, PermissionDeniedError, UnauthenticatedError
from sageserve_server.settings import AccessSettings

_CAN_WRITE_BY_SCOPE = {"read": False, "read-write": True}
_MIN_TOKEN_LENGTH = 16


class AccessControl:
    def __init__(self, settings: AccessSettings) -> None:
        self._settings = settings
        # Comparing fixed-length digests does not leak a token's length through timing.
        self._tokens = [(_hash_token(f"Bearer {token}"), can_write) for token, can_write in _read_tokens(settings)]
        self.needs_token = bool(self._tokens)
        self.ssl_context = _load_ssl_context(settings)  # for HTTP
        self.credentials = _load_credentials(settings)  # for gRPC

    def check_exposure(self, host: str, option: str) -> None:
        """Reject a non-loopback `host` that has no authentication. `option` names the setting in the error."""
        is_protected = self.needs_token or self._settings.client_ca or self._settings.insecure
        if not _is_loopback(host, option) and not is_protected:
            raise InvalidInputError(
                f"{option} {host} would accept unauthenticated calls from the network. Set `token_file`, "
                "SAGESERVE_WRITE_TOKEN or `client_ca`, or pass `insecure` if something else protects the port."
            )

    def check_token_exposure(self, host: str) -> None:
        """Reject a configuration in which tokens would cross the network unencrypted."""
        if self.needs_token and not (self.credentials or self._settings.insecure or _is_loopback(host, "`host`")):
            raise InvalidInputError(
                f"With `host` {host} and no TLS, tokens would cross the network in the clear. Set `tls_cert` and "
                "`tls_key`, or set `insecure` if something else encrypts the traffic."
            )

    def authorize(self, metadata: Iterable[tuple[str, Any]], is_write: bool) -> None:
        provided_digest = _hash_token(next((value for key, value in metadata if key == "authorization"), ""))
        scopes = [can_write for digest, can_write in self._tokens if hmac.compare_digest(digest, provided_digest)]
        if not scopes:
            raise UnauthenticatedError("This server needs a valid token, sent as `authorization: Bearer TOKEN`.")
        if is_write and not any(scopes):
            raise PermissionDeniedError("This token may only read. UpdateGraph needs a read-write one.")


def _is_loopback(host: str, option: str) -> bool:
    try:
        return all(
            ipaddress.ip_address(address_info[4][0]).is_loopback for address_info in socket.getaddrinfo(host, None)
        )
    except OSError, UnicodeError:
        raise InvalidInputError(f"{option} is {host!r}, which is not an address of this machine.") from None


def _hash_token(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()


def _read_tokens(settings: AccessSettings) -> list[tuple[str, bool]]:
    """Return (token, can_write) pairs."""
    configured = (settings.read_token, False), (settings.write_token, True)
    tokens = [(token.strip(), can_write) for token, can_write in configured if token]
    if settings.token_file:
        lines = [line.split() for line in settings.token_file.read_text("utf-8-sig", "replace").splitlines()]
        entries = [(line_number, words) for line_number, words in enumerate(lines, 1) if words and words[0][0] != "#"]
        if not entries:
            raise InvalidInputError(f"{settings.token_file} holds no tokens. Write `read-write TOKEN` or `read TOKEN`.")
        for line_number, words in entries:
            if len(words) != 2 or words[0].lower() not in _CAN_WRITE_BY_SCOPE:
                raise InvalidInputError(
                    f"{settings.token_file}, line {line_number}: expected `read TOKEN` or `read-write TOKEN`."
                )
            tokens.append((words[1], _CAN_WRITE_BY_SCOPE[words[0].lower()]))
    if not all(len(token) >= _MIN_TOKEN_LENGTH and token.isascii() for token, _ in tokens):
        raise InvalidInputError(
            f"A token must be {_MIN_TOKEN_LENGTH} or more ASCII characters. `openssl rand -hex 32` makes a good one."
        )
    return tokens


def _load_ssl_context(settings: AccessSettings) -> ssl.SSLContext | None:
    """This also validates the files for gRPC, which would only report that it cannot bind the port."""
    if not (settings.tls_cert or settings.tls_key or settings.client_ca):
        return None
    if not (settings.tls_cert and settings.tls_key):
        raise InvalidInputError("TLS needs both `tls_cert` and `tls_key`, and `client_ca` needs TLS.")
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        if settings.client_ca:
            context.load_verify_locations(settings.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError as error:
        raise InvalidInputError(
            f"`tls_cert`, `tls_key` and `client_ca` must be PEM files, with the key unencrypted and the "
            f"certificate's own ({error.reason or 'not PEM'})."
        ) from None
    return context


def _load_credentials(settings: AccessSettings) -> grpc.ServerCredentials | None:
    if not (settings.tls_cert and settings.tls_key):
        return None
    key_pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
    client_ca = settings.client_ca.read_bytes() if settings.client_ca else None
    return grpc.ssl_server_credentials([key_pair], client_ca, require_client_auth=client_ca is not None)
