"""Server configuration."""

from dataclasses import dataclass, field
from pathlib import Path

from sageserve.limits import Limits
from sageserve_graph_store.opening import StoreSettings
from sageserve_kernels.locations import Location


@dataclass(frozen=True)
class AccessSettings:
    tls_cert: Path | None = None
    tls_key: Path | None = None
    client_ca: Path | None = None
    token_file: Path | None = None
    read_token: str | None = field(default=None, repr=False)
    write_token: str | None = field(default=None, repr=False)
    insecure: bool = False


@dataclass(frozen=True)
class ServerSettings:
    store: StoreSettings
    models: Location
    host: str = "127.0.0.1"
    port: int = 50051
    http_port: int | None = None
    workers: int = 1
    cache_bytes: int | None = None  # None derives it from the process's memory limit
    search_bytes: int = 10**9
    build_index: bool = False
    warm: bool = True
    max_staleness_seconds: float = 0.0
    keep: str | None = None  # the age at which timed nodes and edges are removed, such as 90d
    allow_mass_expiry: bool = False  # whether one pass may remove more than half of them
    max_queue: int = 1024
    max_streams: int = 1024
    drain_seconds: float = 20.0
    max_connection_age_seconds: float = 120.0
    limits: Limits = field(default_factory=Limits)
    access: AccessSettings = field(default_factory=AccessSettings)
    metrics_host: str = "127.0.0.1"
    metrics_port: int | None = None
    drift_half_life_seconds: float = 3600.0
    log_format: str = "text"
    trace: bool = False
    # Set by the supervisor for its workers.
    shared_cache: int | None = None  # file descriptor of the graph tier's shared memory
    fallback_version: int | None = None  # served if the promoted version is unusable
