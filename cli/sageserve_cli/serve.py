"""The `serve` command."""

import os
from typing import Any

import click

from sageserve.limits import Limits
from sageserve_cli import options
from sageserve_cli.options import EXISTING_FILE, POSITIVE, Number, Size, flag, group, option

_PORT = click.IntRange(0, 65535)
_LIMIT_HELP = {
    "max_message_bytes": "The largest request.",
    "max_nodes": "Nodes in one read.",
    "max_neighbors": "Neighbours that one node may list.",
    "max_id_bytes": "The longest id.",
    "max_update_items": "Nodes and edges in one update, or in one context.",
    "max_sampled_nodes": "Nodes in all the sampled trees of one read.",
}


def _build_access_settings(**values: Any) -> Any:
    from sageserve_server.settings import AccessSettings

    # Tokens are not options, because any user of the machine can read a command line.
    tokens = {name: os.environ.get(f"SAGESERVE_{name.upper()}") for name in ("read_token", "write_token")}
    return AccessSettings(**values, **tokens)  # type: ignore[arg-type]


@click.command()
@options.store
@options.models_directory
@option(
    "--host",
    "Where to listen. Anything but loopback needs TLS with a token or --client-ca, or --insecure.",
    default="127.0.0.1",
)
@option("--port", "0 takes a free one.", default=50051, type=_PORT)
@option("--http-port", "Also serve the unary calls as JSON over HTTP, on this port.", type=_PORT)
@option("--workers", "Processes on the one port. Use one for each core.", default=1, type=click.IntRange(1, 256))
@options.cache_size
@option("--warm/--no-warm", "Fill the cache in the background, if the graph fits in it.", default=True)
@option(
    "--max-staleness",
    "Seconds by which an answer may miss other servers' updates. Saves a round trip, and rides out a short outage.",
    dest="max_staleness_seconds",
    default=0.0,
    type=Number(0),
)
@option(
    "--search-memory",
    "Memory for the search index, shared among the workers.",
    dest="search_bytes",
    default="1GB",
    type=Size(),
)
@option(
    "--keep", "Remove timed nodes and edges once they are older than this, such as 90d, or so many steps of a counter."
)
@flag("--allow-mass-expiry", "With --keep, let one pass remove more than half of the timed nodes and edges.")
@flag("--build-index", "Build the search index at start, and not at the first Search.")
@group(
    "access",
    _build_access_settings,
    option(
        "--token-file",
        "Lines of `read TOKEN` or `read-write TOKEN`. Or set SAGESERVE_READ_TOKEN and SAGESERVE_WRITE_TOKEN.",
        type=EXISTING_FILE,
    ),
    option("--tls-cert", "The server's certificate chain, in PEM.", type=EXISTING_FILE),
    option("--tls-key", "Its key.", type=EXISTING_FILE),
    option("--client-ca", "Require client certificates from this authority.", type=EXISTING_FILE),
    flag("--insecure", "Listen beyond loopback with no guard, or with tokens and no TLS."),
)
@group(
    "limits",
    Limits,
    *(
        option(f"--{name.replace('_', '-')}", text, default=getattr(Limits, name), type=POSITIVE)
        for name, text in _LIMIT_HELP.items()
    ),
)
@option(
    "--max-queue",
    "Calls that may wait in each worker before more are refused; a sixteenth as many large ones.",
    default=1024,
    type=POSITIVE,
)
@option("--max-streams", "Streams that may be open in each worker.", default=1024, type=POSITIVE)
@option("--drain-seconds", "How long calls may take to finish after SIGTERM.", default=20.0, type=Number(0))
@option(
    "--max-connection-age",
    "Seconds after which a client is asked to connect again, which is when it finds servers that were added.",
    dest="max_connection_age_seconds",
    default=120.0,
    type=Number(0.1, 2_000_000),
)
@option("--metrics-port", "Serve Prometheus metrics on this port.", type=_PORT)
@option("--metrics-host", "Where to serve them.", default="127.0.0.1")
@option(
    "--drift-half-life",
    "Seconds after which a call has half its weight in the drift metrics. 0 turns them off.",
    dest="drift_half_life_seconds",
    default=3600.0,
    type=Number(0),
)
@option("--log-format", "How log lines are written.", default="text", type=click.Choice(["text", "json"]))
@flag("--trace", "Send OpenTelemetry spans to OTEL_EXPORTER_OTLP_ENDPOINT, over HTTP.")
def serve(**settings: Any) -> None:
    """Serve the promoted model over the stored graph, until SIGTERM or Ctrl-C."""
    from sageserve_server import supervisor
    from sageserve_server.settings import ServerSettings

    supervisor.serve(ServerSettings(**settings))


COMMANDS = (serve,)
