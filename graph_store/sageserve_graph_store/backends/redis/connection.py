"""Connects to the servers of a store URL, and checks their version, role and eviction policy."""

from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode, RedisCluster
from redis.connection import parse_url
from redis.retry import Retry

from sageserve.errors import InvalidInputError, PreconditionError
from sageserve_graph_store.backends.redis.durability import read_server_info
from sageserve_graph_store.backends.redis.shards import ClusterShards, SentinelShards, Shards, translate_errors

_SCHEMES = ("redis", "rediss", "unix", "redis+cluster", "rediss+cluster", "redis+sentinel", "rediss+sentinel")


# A URL is often shared with other programs. These settings of it would change the form of replies, or resend writes.
_OVERRIDDEN_SETTINGS = ("protocol", "decode_responses", "legacy_responses", "retry_on_timeout", "retry_on_error")


def connect(url: str, timeout_seconds: float) -> Shards:
    try:
        shards = _create_shards(url, timeout_seconds)
        for slot in shards.select_slot_per_shard():
            _check_server(shards, slot)
    except ValueError, TypeError:
        # The cause may quote the URL, and so its password.
        raise InvalidInputError(
            f"`store` is not a URL that can be used. It takes a file path or {', '.join(s + '://' for s in _SCHEMES)}; "
            "percent-encode any special characters in a password."
        ) from None
    return shards


def _create_shards(url: str, timeout_seconds: float) -> Shards:
    parts = urlsplit(url)
    if parts.scheme not in _SCHEMES or "@" in parts.path + parts.query + parts.fragment:
        raise ValueError
    query = urlencode([pair for pair in parse_qsl(parts.query) if pair[0] not in _OVERRIDDEN_SETTINGS])
    url = f"{url.partition('?')[0]}?{query}"
    transport, _, topology = parts.scheme.partition("+")
    credentials, _, hosts = parts.netloc.rpartition("@")
    location = f"{parts.scheme}://{hosts}{parts.path}"
    settings: dict[str, Any] = {
        "socket_timeout": timeout_seconds,
        "socket_connect_timeout": timeout_seconds,
        "retry": Retry(NoBackoff(), 0),  # a write that is sent again could be applied twice
        "protocol": 2,
    }
    if not topology:
        return Shards(redis.Redis.from_url(url, socket_read_size=2**18, **settings), location)

    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    url_settings: dict[str, Any] = dict(parse_url(f"redis://{credentials}@?{query}"))
    settings |= {"ssl": transport == "rediss"} | url_settings
    if topology == "cluster":
        nodes = [ClusterNode(address.hostname, address.port or 6379) for address in addresses]
        with translate_errors(location):
            # Keep the URL's host names for discovery, since the addresses behind them may change.
            cluster = RedisCluster(startup_nodes=nodes, dynamic_startup_nodes=False, **settings)
        return ClusterShards(cluster, location, timeout_seconds)

    service, _, database = parts.path.strip("/").partition("/")
    if not service:
        raise InvalidInputError("A Sentinel URL ends in the master's name: redis+sentinel://HOST:26379/mymaster.")
    sentinel_settings = settings | {name: settings.pop(f"sentinel_{name}", None) for name in ("username", "password")}
    sentinel_settings = {name: value for name, value in sentinel_settings.items() if not name.startswith("sentinel_")}
    sentinels = [(address.hostname or "localhost", address.port or 26379) for address in addresses]
    sentinel = redis.Sentinel(sentinels, sentinel_kwargs=sentinel_settings)
    return SentinelShards(sentinel.master_for(service, db=int(database or 0), **settings), location)


def _check_server(shards: Shards, slot: int) -> None:
    info = read_server_info(shards, slot)
    if int(info["redis_version"].split(".")[0]) < 7:
        raise PreconditionError(f"Redis at {shards.location} is {info['redis_version']}; sageserve needs 7.0 or later.")
    if info.get("cluster_enabled") == "1" and not isinstance(shards, ClusterShards):
        raise PreconditionError(f"{shards.location} is part of a Redis Cluster. Use redis+cluster:// in `store`.")
    if info["role"] != "master":
        raise PreconditionError(
            f"Redis at {shards.location} is a replica, so it may lack updates that were acknowledged. "
            "Give `store` the master's address, or a redis+sentinel:// URL."
        )
    if (policy := info.get("maxmemory_policy", "")).startswith("allkeys"):
        raise PreconditionError(
            f"Redis at {shards.location} has maxmemory-policy {policy}, which can silently drop parts of the graph. "
            "Run `CONFIG SET maxmemory-policy noeviction`, and put the same in its configuration file."
        )
