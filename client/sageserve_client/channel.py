"""gRPC channel options."""

import json
import re

_LOCAL_ADDRESS = re.compile(r"(localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1?\])(:\d+)?", re.IGNORECASE)
_KEEPALIVE_MILLISECONDS = 5000


def is_local(address: str) -> bool:
    """Return whether `address` is a loopback address or a Unix socket."""
    hosts = re.sub(r"^(dns:(///)?|ipv[46]:)", "", address).split(",")
    return address.startswith(("unix:", "unix-abstract:")) or all(map(_LOCAL_ADDRESS.fullmatch, hosts))


def build_channel_options(address: str, healthy_only: bool = False) -> list[tuple[str, object]]:
    service_config: dict[str, object] = {"loadBalancingConfig": [{"round_robin": {}}]}  # over every address of the name
    if healthy_only:
        service_config["healthCheckConfig"] = {"serviceName": ""}
    return [
        ("grpc.service_config", json.dumps(service_config)),
        ("grpc.max_receive_message_length", -1),
        ("grpc.use_local_subchannel_pool", 1),  # or clients would share a connection, and so one worker
        ("grpc.enable_retries", 0),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.dns_min_time_between_resolutions_ms", 1000),
        # A hung server keeps its connections open, so only unanswered pings detect it.
        ("grpc.keepalive_time_ms", _KEEPALIVE_MILLISECONDS),
        ("grpc.keepalive_timeout_ms", _KEEPALIVE_MILLISECONDS),
        ("grpc.http2.ping_timeout_ms", _KEEPALIVE_MILLISECONDS),
        ("grpc.http2.max_pings_without_data", 0),
        # Otherwise gRPC would send local calls, including their token, to the proxy in `http_proxy`.
        ("grpc.enable_http_proxy", int(not is_local(address))),
    ]
