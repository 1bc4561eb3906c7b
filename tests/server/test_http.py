"""The unary RPCs as JSON over HTTP."""

import json
import re
import ssl
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from google.protobuf import json_format

from sageserve.limits import Limits
from sageserve.v1 import embedding_pb2
from sageserve_cli.demo import DEMO_DATA
from sageserve_graph_store.opening import StoreSettings
from sageserve_server.http import json_requests
from sageserve_server.settings import AccessSettings, ServerSettings
from tests.support.certificates import Authority
from tests.support.commands import run
from tests.support.http_calls import get_reason, request_json
from tests.support.processes import HANG_TIMEOUT_SECONDS, ROOT, SAGESERVE, find_free_port, is_healthy
from tests.support.samples import WIDTH, create_random_graph, create_random_model
from tests.support.serving import Background

READER, WRITER = "r" * 20, "w" * 20
STORED, REMOVAL = {"nodes": [{"id": "n1"}]}, {"removeNodeIds": ["n1"]}


@pytest.fixture
def serve_http(serve, rng):
    def start(**settings):
        port = find_free_port()
        server = serve(create_random_graph(rng), create_random_model(labels="ab"), "memory", http_port=port, **settings)
        return server, partial(request_json, port)

    return start


def approximate_floats(document):
    """A cached state and a computed one differ in their last bits."""
    return json.loads(json.dumps(document), parse_float=lambda text: pytest.approx(float(text), abs=1e-4))


def test_every_unary_call_gives_what_grpc_gives(serve_http):
    server, send = serve_http()
    nodes = {"nodes": [{"id": "é", "features": [0.5] * WIDTH, "neighborIds": ["n1", "n2"]}, {"id": "n3"}]}
    for method, document in [
        ("UpdateGraph", {"upsertEdges": [{"sourceId": "n1", "targetId": "n9", "weight": 2}], "requestId": "once"}),
        ("Embed", nodes | {"explain": True}),
        ("Embed", {"nodes": nodes["nodes"] * 1000}),  # converted on a thread
        ("Predict", nodes | {"explain": True}),
        ("Search", nodes | {"k": 3}),
        ("ScoreLinks", nodes | {"targets": [{"id": "n4"}, {"id": "nobody"}], "skipUnknownNodes": True}),
        ("GetNodes", {"ids": ["n1"]}),
        ("GetInfo", {}),
    ]:
        request = json_format.ParseDict(document, getattr(embedding_pb2, f"{method}Request")())
        status, actual = send(f"/v1/{method}", document)
        expected = json_format.MessageToDict(getattr(server.stub, method)(request))
        assert status == 200
        if method == "Search":
            actual, expected = actual["results"], expected["results"]
        assert actual == approximate_floats(expected)
    assert send("/v1/GetInfo", verb="GET") == (200, expected)
    assert send("/health", verb="GET") == (200, {"status": "SERVING"})


def test_errors_have_a_status_and_a_reason(serve_http):
    _, send = serve_http(limits=Limits(max_nodes=2, max_message_bytes=1000))
    status, error = send("/v1/Embed", {"nodes": [{"id": "nobody"}]})
    assert (status, error["code"]) == (404, 5) and '"nobody"' in error["message"]
    assert error["details"] == [
        {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": "NODE_NOT_FOUND", "domain": "sageserve"}
    ]
    for response, expected in [
        (send("/v1/Embed", b"{"), (400, "INVALID_INPUT")),
        (send("/v1/Embed", {"nodes": STORED["nodes"] * 3}), (400, "LIMIT_EXCEEDED")),
        (send("/v1/Embed", b" " * 1001), (413, "LIMIT_EXCEEDED")),
        (send("/v1/Embed", iter([b" " * 600] * 2)), (413, "LIMIT_EXCEEDED")),  # chunked
        (send("/v1/Embed", STORED | {"modelVersion": 9}), (404, "MODEL_NOT_FOUND")),
        (send("/v1/Embed", STORED, {"Grpc-Timeout": "0m"}), (504, "DEADLINE_EXCEEDED")),
        (send("/v1/Embed", STORED, {"Grpc-Timeout": "5"}), (400, "INVALID_INPUT")),
        (send("/v1/Embed", STORED, {"Content-Encoding": "gzip"}), (415, "INVALID_INPUT")),
        (send("/v1/UpdateGraph", REMOVAL, verb="GET"), (405, "INVALID_INPUT")),
        (send("/v1/Stream", STORED), (404, "INVALID_INPUT")),
    ]:
        assert get_reason(response) == expected
    assert send("/v1/Embed", STORED, {"Grpc-Timeout": "2M"})[0] == 200


def test_a_web_page_can_neither_write_nor_read(serve_http):
    server, send = serve_http()
    for headers, expected in [
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "page.example:8080"}, 403),
        ({"Host": "localhost.page.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "text/plain; application/json"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
    ]:
        assert send("/v1/UpdateGraph", REMOVAL, headers)[0] == expected
    assert send("/v1/UpdateGraph", None, {"Origin": "https://page.example"}, "OPTIONS")[0] == 403
    assert send("/v1/GetInfo", None, {"Host": "page.example"}, "GET")[0] == 403
    assert server.info().node_count == 60
    assert all(send("/v1/Embed", STORED, {"Host": host})[0] == 200 for host in ("LOCALHOST:1", "[::1]:1"))


def test_tokens_and_client_certificates(serve_http, tmp_path):
    ours, other = Authority(tmp_path), Authority(tmp_path, "other")
    tokens = {"read_token": READER, "write_token": WRITER}
    _, send = serve_http(access=AccessSettings(*ours.create_certificate("server"), ours.certificate, **tokens))
    anonymous, forged, trusted = (ssl.create_default_context(cafile=ours.certificate) for _ in range(3))
    forged.load_cert_chain(*other.create_certificate("forged"))
    trusted.load_cert_chain(*ours.create_certificate("client"))
    reader, writer = ({"Authorization": f"Bearer {token}"} for token in (READER, WRITER))
    for tls in None, anonymous, forged:
        with pytest.raises(OSError):
            send("/v1/UpdateGraph", REMOVAL, writer, tls=tls)
    send = partial(send, tls=trusted)
    assert get_reason(send("/v1/Embed", b"not parsed")) == (401, "UNAUTHENTICATED")
    assert get_reason(send("/v1/GetInfo", None, {"Authorization": "Bearer é"}, "GET")) == (401, "UNAUTHENTICATED")
    assert get_reason(send("/v1/UpdateGraph", REMOVAL, reader)) == (403, "READ_ONLY_TOKEN")
    assert send("/v1/Embed", STORED, reader)[0] == send("/health", verb="GET")[0] == 200
    assert send("/v1/UpdateGraph", REMOVAL, writer)[1]["nodesRemoved"] == "1"


@pytest.mark.parametrize(("converter", "size"), [("convert_request", 10**5), ("convert_request_in_subprocess", 10**7)])
def test_other_calls_are_answered_while_a_large_body_is_converted(serve_http, monkeypatch, converter, size):
    server, send = serve_http()
    has_started, may_finish, convert = threading.Event(), threading.Event(), getattr(json_requests, converter)

    def convert_when_allowed(type_name, body, max_bytes):
        if len(body) > size:
            has_started.set()
            assert may_finish.wait(60)
        return convert(type_name, body, max_bytes)

    monkeypatch.setattr(json_requests, converter, convert_when_allowed)
    with ThreadPoolExecutor() as executor:
        large = executor.submit(send, "/v1/Embed", json.dumps(STORED).encode() + b" " * size)
        assert has_started.wait(60) and is_healthy(server.address)
        small = send("/v1/Embed", STORED)
        may_finish.set()
        assert large.result() == small and small[0] == 200


def test_workers_share_the_port_and_count_calls(deploy, shared_redis):
    port, metrics_port = find_free_port(), find_free_port()
    deployment = deploy(shared_redis.url)
    server, _ = deployment.start("--workers", 2, "--http-port", port, "--metrics-port", metrics_port)
    assert [request_json(port, "/v1/Embed", body)[0] for body in [STORED] * 20 + [b"{"]] == [200] * 20 + [400]
    with urllib.request.urlopen(f"http://127.0.0.1:{metrics_port}/metrics") as response:
        metrics = response.read().decode()
    assert 'call_seconds_count{method="Embed",status="OK"} 20.0' in metrics
    assert 'call_seconds_count{method="Embed",status="INVALID_ARGUMENT"} 1.0' in metrics
    second = [SAGESERVE, "serve", "--workers", "2", "--port", "0", "--http-port", str(port)]
    refusal = subprocess.run(second, capture_output=True, text=True, timeout=HANG_TIMEOUT_SECONDS).stderr
    assert "Choose another --http-port" in refusal
    assert server.stop() == 0


def test_a_server_without_the_option_does_not_import_aiohttp():
    program = "import sys, sageserve_server.server, sageserve_server.supervisor; print('aiohttp' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_the_commands_of_the_http_page(tmp_path):
    store, port = StoreSettings(str(tmp_path / "graph.sqlite")), find_free_port()
    run("load", DEMO_DATA / "payments/graph", "--store", store.url)
    commands = re.findall(r"```sh\n(curl .*?8080.*?)```", (ROOT / "docs/http.md").read_text(), re.DOTALL)
    assert len(commands) >= 2
    with Background(ServerSettings(store, DEMO_DATA / "payments/models", port=0, http_port=port)):
        for command in commands:
            output = subprocess.check_output(["bash", "-c", command.replace("8080", str(port))], text=True)
            assert "graphVersion" in json.loads(output), output
