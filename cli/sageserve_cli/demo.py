"""The `demo` command: a real server on a table of payments, and then on the imports of Python's standard library."""

import json
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from sageserve_cli.options import flag, option

if TYPE_CHECKING:
    from sageserve_client import Client

DEMO_DATA = Path(__file__).with_name("demo_data")
PAYMENTS_DATA = DEMO_DATA / "payments"
# Each new payment's id, description and row.
NEW_PAYMENTS = (
    (
        "payment:9001",
        "an ordinary one",
        {"time": "2025-02-04T09:00:00Z", "card": "c7", "shop": "s1", "amount": 25.0, "channel": "web"},
    ),
    (
        "payment:9002",
        "the same, 20 seconds later",
        {"time": "2025-02-04T09:00:20Z", "card": "c7", "shop": "s1", "amount": 25.0, "channel": "web"},
    ),
    (
        "payment:9003",
        "a new card, at a shop with a bad record",
        {"time": "2025-02-04T09:30:00Z", "card": "c999", "shop": "s3", "amount": 12.5, "channel": "app"},
    ),
)


@click.command()
@flag("--serve", "Leave the second graph's server up afterwards, until Ctrl-C.")
@option("--port", "The port for --serve.", default=50051, type=click.IntRange(0, 65535))
def demo(serve: bool, port: int) -> None:
    """See it work, on two small graphs and models that ship with it. Nothing is left behind."""
    from sageserve_kernels.jit import listen_for_first_compile

    notice = "Compiling kernels for this machine, which happens only once..."
    with (
        listen_for_first_compile(lambda: click.echo(notice, err=True)),
        _serve_bundled_graph(PAYMENTS_DATA, port=0) as (client, _),
    ):
        _score_payments(client)
    with _serve_bundled_graph(DEMO_DATA, port=port if serve else 0) as (client, address):
        _embed_unseen_module(client, address)
        if serve:
            click.echo(f"\nStill serving the modules. Try: sageserve search --id json --server {address}")
            with suppress(KeyboardInterrupt):
                threading.Event().wait()


@contextmanager
def _serve_bundled_graph(data: Path, port: int) -> Iterator[tuple[Client, str]]:
    """Serve a bundled graph from a temporary store, and yield a client and the server's address."""
    from sageserve_client import Client
    from sageserve_graph_store.opening import StoreSettings
    from sageserve_server.server import BackgroundServer
    from sageserve_server.settings import ServerSettings
    from sageserve_tables.load import load
    from sageserve_tables.options import DataOptions

    with tempfile.TemporaryDirectory(prefix="sageserve-demo-") as directory:
        store = StoreSettings(f"{directory}/graph.sqlite", "demo")
        with closing(store.open()) as graph_store:
            load(graph_store, DataOptions(data / "graph"))
        settings = ServerSettings(store, data / "models", port=port, cache_bytes=10**8)
        with BackgroundServer(settings) as address, Client(address) as client:
            yield client, address


def _score_payments(client: Client) -> None:
    from sageserve_client import Nodes

    click.secho("1. A raw row in, and a prediction with its reason out\n", bold=True)
    click.echo(f"Serving one table of made-up payments as {client.info().node_count:,} payments, cards and shops.")
    click.echo("Each new payment is scored, and then stored.")
    for name, description, row in NEW_PAYMENTS:
        payment = Nodes(name, row)
        prediction = client.predict(payment, explain=True)
        risk = prediction.probabilities[0, prediction.label_names.index("fraud")]
        click.echo(f"\n{name}, {description}")
        click.echo("  Row      " + " ".join(f"{column}={value}" for column, value in row.items()))
        click.echo(f"  Predict  {prediction.labels[0][0]} (risk of fraud {risk:.1%})")
        if (explanation := prediction.explanations[0]).label == "fraud":
            reason = max([*explanation.columns, *explanation.neighbors], key=lambda reason: reason.effect)
            click.echo(f"  Reason   {reason.name} (without it, the risk is {abs(risk - reason.effect):.1%})")
        client.update(payment)


def _embed_unseen_module(client: Client, address: str) -> None:
    import numpy as np

    from sageserve_client import Nodes

    graph = client.info()
    unseen = json.loads((DEMO_DATA / "unseen.json").read_bytes())
    name, neighbors = unseen["id"], unseen["neighbors"]
    node = Nodes(name, unseen["features"], neighbors)
    click.secho("\n2. A vector for a node that the model has never seen\n", bold=True)
    click.echo(f"Serving {graph.node_count} standard-library modules and {graph.edge_count:,} imports on {address}.")
    click.echo(f"\n{name} is not in the graph, and the model has never seen it.")
    click.echo(
        f"We send its docstrings' words, and its {len(neighbors)} neighbours ({', '.join(neighbors[:4])}, ...).\n"
    )

    unseen_vector = client.embed(node).vectors[0]
    click.echo(
        f"Embed        [{', '.join(f'{value:.3f}' for value in unseen_vector[:5])}, ...] ({len(unseen_vector)} values)"
    )
    prediction = client.predict(node)
    click.echo(f"Predict      {prediction.labels[0][0]} ({prediction.probabilities.max():.0%})")
    matches = client.search(node, 5)
    click.echo(
        "Search       " + ", ".join(f"{match} ({score:.2f})" for match, score in zip(matches.ids[0], matches.scores[0]))
    )
    client.update(node)
    click.echo(f"UpdateGraph  added {name}; the graph now has {client.info().node_count} modules")
    distance = float(np.linalg.norm(client.embed(name).vectors[0] - unseen_vector))
    click.echo(
        f"Embed by id  the vector is {'unchanged' if distance < 1e-5 else 'DIFFERENT'} (it moved by {distance:.0e})"
    )


COMMANDS = (demo,)
