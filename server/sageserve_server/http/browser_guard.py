"""Refuses the requests that a web page can make a visitor's browser send to a server that needs no token."""

import ipaddress
from urllib.parse import urlsplit

from aiohttp import web

from sageserve.errors import PreconditionError, quote
from sageserve_server.settings import AccessSettings


def reject_browser_request(request: web.Request, settings: AccessSettings) -> None:
    # Browsers add Origin to every POST. They also present client certificates without the page's help.
    if "Origin" in request.headers:
        raise PreconditionError(
            "A server with no tokens refuses requests from web pages, which have an Origin header. Set `token_file`."
        )
    # A page whose own host name resolves to loopback (DNS rebinding) could otherwise read responses. TLS prevents that.
    host = request.headers.get("Host", "localhost")
    if not (settings.tls_cert or settings.insecure or _is_literal_host(host)):
        raise PreconditionError(
            f"The Host header is {quote(host)}; a server with no tokens and no TLS expects localhost or an IP address. "
            "Behind a proxy, set `token_file` or `insecure`."
        )


def _is_literal_host(host: str) -> bool:
    """Return whether `host` is one whose address no DNS server controls."""
    try:
        name = urlsplit(f"//{host}").hostname
        return name == "localhost" or ipaddress.ip_address(name or "") is not None
    except ValueError:
        return False
