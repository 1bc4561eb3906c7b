import os
import subprocess

import grpc
import pytest

from sageserve_client import (
    Client,
    InvalidInputError,
    Nodes,
    PermissionDeniedError,
    UnauthenticatedError,
    UnavailableError,
)
from sageserve_server.access import AccessControl
from sageserve_server.settings import AccessSettings
from tests.support.certificates import Authority
from tests.support.commands import run, run_json
from tests.support.processes import SAGESERVE, Redis, is_healthy
from tests.support.samples import create_random_graph, create_random_model

READER, WRITER = "r" * 20, "w" * 20


def test_tokens_have_scopes_and_health_stays_open(serve, rng, tmp_path):
    (tmp_path / "tokens").write_text(f"\ufeff# the web tier\r\nread {READER}\r\n\r\nREAD-WRITE  {WRITER}\r\n")
    server = serve(
        create_random_graph(rng),
        create_random_model(labels="ab"),
        access=AccessSettings(token_file=tmp_path / "tokens"),
    )
    reads = [
        lambda c: c.embed("n1"),
        lambda c: c.predict("n1"),
        lambda c: c.search("n1"),
        lambda c: c.score_links("n1", "n2"),
        lambda c: c.get_nodes("n1"),
        Client.info,
    ]
    for token in None, "wrong", READER[:-1], READER + "r":
        with Client(server.address, token=token) as unauthenticated:
            for call in [*reads, lambda c: c.update(remove_nodes="n1")]:
                with pytest.raises(UnauthenticatedError):
                    call(unauthenticated)
    with Client(server.address, token=READER) as reader, Client(server.address, token=WRITER) as writer:
        assert all(call(client) for call in reads for client in (reader, writer))
        with pytest.raises(PermissionDeniedError):
            reader.update(remove_nodes="n1")
        writer.update(remove_nodes="n2")
    assert run_json("info", "--server", server.address, "--token", READER)["node_count"] == 59
    assert is_healthy(server.address)


def test_tls_and_mutual_tls(serve, rng, tmp_path):
    ours, other = Authority(tmp_path), Authority(tmp_path, "other")
    pair, (certificate, key), forged = (
        ours.create_certificate("server"),
        ours.create_certificate("client"),
        other.create_certificate("forged"),
    )
    plain = serve(create_random_graph(rng), create_random_model(), access=AccessSettings(*pair))
    mutual = serve(
        create_random_graph(rng), create_random_model(), access=AccessSettings(*pair, client_ca=ours.certificate)
    )
    trust = {"tls_ca": ours.certificate}
    for server, options in [
        (plain, {}),
        (plain, {"tls_ca": other.certificate}),
        (mutual, trust),
        (mutual, trust | {"tls_cert": forged[0], "tls_key": forged[1]}),
    ]:
        with Client(server.address, retries=0, **options) as client, pytest.raises(UnavailableError):
            client.info()
    assert is_healthy(plain.address, grpc.ssl_channel_credentials(ours.certificate.read_bytes()))
    assert "60" in run("info", "--server", plain.address, "--tls-ca", ours.certificate)
    assert "60" in run(
        "info",
        "--server",
        mutual.address,
        "--tls-ca",
        ours.certificate,
        "--client-cert",
        certificate,
        "--client-key",
        key,
    )
    with pytest.raises(InvalidInputError, match="PEM"):
        AccessControl(AccessSettings(pair[0], key))


def test_listening_beyond_loopback_needs_authentication_or_insecure(tmp_path):
    authority = Authority(tmp_path)
    pair = authority.create_certificate("server")
    for host in "127.0.0.1", "localhost", "::1":
        AccessControl(AccessSettings()).check_exposure(host, "--host")
    for host in "0.0.0.0", "::":
        for unprotected in AccessSettings(), AccessSettings(*pair):
            with pytest.raises(InvalidInputError, match="`insecure`"):
                AccessControl(unprotected).check_exposure(host, "--host")
        for protected in (
            AccessSettings(insecure=True),
            AccessSettings(read_token=READER),
            AccessSettings(*pair, authority.certificate),
        ):
            AccessControl(protected).check_exposure(host, "--host")
    for options in ["--host", "0.0.0.0"], ["--metrics-host", "0.0.0.0", "--metrics-port", "0"]:
        result = subprocess.run([SAGESERVE, "serve", *options], capture_output=True, text=True, cwd=tmp_path)
        assert (result.returncode, result.stderr.startswith(f"Error: {options[0]} 0.0.0.0 would accept unauth")) == (
            1,
            True,
        )


@pytest.mark.parametrize("content", ["", "# nothing\n", "read short\n", f"{READER}\n", f"admin {READER}\n"])
def test_an_invalid_token_file_is_rejected_without_quoting_it(tmp_path, content):
    (tmp_path / "tokens").write_text(content)
    with pytest.raises(InvalidInputError) as raised:
        AccessControl(AccessSettings(token_file=tmp_path / "tokens"))
    assert READER not in str(raised.value)


def test_no_secret_or_feature_value_reaches_a_log_an_error_or_info(deploy, tmp_path, cleanup):
    store = cleanup.enter_context(Redis(tmp_path / "redis", password="hunter2pass"))
    server, _ = deploy(store.url.replace("//", "//:hunter2pass@")).start(
        env=os.environ | {"SAGESERVE_WRITE_TOKEN": WRITER}
    )
    messages = []
    with Client(server.address, token=WRITER, retries=0) as client:
        messages.append(str(client.info()))
        for features in [77777.0] * 2, [7.7777e30] * 5:
            with pytest.raises(InvalidInputError) as raised:
                client.update(Nodes("x\nforged line", features))
            messages.append(str(raised.value))
        store.kill()
        with pytest.raises(UnavailableError) as raised:
            client.embed("n1")
    server.stop()
    text = " ".join([*messages, str(raised.value), server.log.read_text()])
    assert not any(secret in text for secret in ("hunter2pass", WRITER, "7777", "Traceback", "\nforged"))


def test_unencrypted_tokens_are_accepted_only_on_loopback_unless_insecure(tmp_path):
    with_token = AccessSettings(read_token=READER)
    AccessControl(with_token).check_token_exposure("127.0.0.1")
    with pytest.raises(InvalidInputError, match="in the clear"):
        AccessControl(with_token).check_token_exposure("0.0.0.0")
    for settings in (
        AccessSettings(read_token=READER, insecure=True),
        AccessSettings(*Authority(tmp_path).create_certificate("s"), read_token=READER),
    ):
        AccessControl(settings).check_token_exposure("0.0.0.0")
