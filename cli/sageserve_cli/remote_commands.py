"""Commands that call a running server."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sageserve.errors import UnavailableError
from sageserve_cli import options
from sageserve_cli.node_input import NodeInput, node_input, split_commas
from sageserve_cli.options import POSITIVE, flag, list_option, option
from sageserve_cli.output import describe_vector_files, print_fields, print_json, print_table

if TYPE_CHECKING:
    from sageserve_client import Client, Explanation, Sample


@click.command()
@node_input
@flag("--explain", "Also give the sampled neighbourhood behind each vector.")
@option("--out", "Write the vectors to this .parquet or .npy file.", type=click.Path(dir_okay=False, path_type=Path))
@options.client
@flag("--json", "Print JSON, as this command always does.", expose_value=False)
def embed(nodes: NodeInput, explain: bool, out: Path | None, client: Client) -> None:
    """Print the embeddings of stored nodes, a new node, or a file of new nodes, as JSON Lines.

    \b
    sageserve embed 31336 1061127
    sageserve embed --features 0.5,1,0 --neighbors a,b
    sageserve embed new_nodes.csv --out vectors.parquet
    """
    results = nodes.results(client, client.embed, explain=explain)
    if out:
        from sageserve_tables.writing import write_vectors

        metadata: dict[str, Any] = {}

        def iter_pages() -> Any:
            for ids, result in results:
                metadata.update(_get_version_fields(result), **({"as_of": nodes.as_of} if nodes.as_of else {}))
                known = _get_known_ids(ids, result)
                yield [node.encode() for node in known.values()], result.vectors[list(known)]

        count = write_vectors(out, iter_pages(), lambda: metadata)
        return click.echo(f"Wrote {count:,} vectors to {describe_vector_files(out)}.")
    for ids, result in results:
        for row, node in _get_known_ids(ids, result).items():
            samples = {"samples": list(map(_format_sample, result.samples[row]))} if explain else {}
            vector = [float(f"{value:.9g}") for value in result.vectors[row].tolist()]
            print_json(
                {
                    "id": node,
                    "embedding": vector,
                    **samples,
                    **_get_row_fields(result, row),
                    **_get_version_fields(result),
                }
            )


@click.command()
@node_input
@flag("--explain", "Also give the columns and neighbours that moved each result most.")
@options.client
@options.json_flag
def predict(nodes: NodeInput, explain: bool, client: Client, as_json: bool) -> None:
    """Label nodes with the model's own classifier."""
    for ids, result in nodes.results(client, client.predict, explain=explain):
        rows = []
        for row, node in _get_known_ids(ids, result).items():
            labels = result.labels[row]
            number = {} if result.numbers is None else {"number": float(result.numbers[row])}
            probabilities = dict(zip(result.label_names, result.probabilities[row].tolist()))
            explanation = result.explanations[row] if explain else None
            if as_json:
                print_json(
                    {
                        "id": node,
                        "labels": labels,
                        "probabilities": probabilities,
                        **number,
                        **({"explanation": _format_explanation(explanation)} if explanation else {}),
                        **_get_row_fields(result, row),
                        **_get_version_fields(result),
                    }
                )
            summary = [f"{label} ({probabilities[label]:.2f})" for label in labels] + [
                f"{n:.6g}" for n in number.values()
            ]
            rows.append((node or "(new)", ", ".join(summary), _describe_time(result, row)))
            rows += _build_explanation_rows(explanation) if explanation else []
        print_table([] if as_json else rows)


@click.command()
@node_input
@option("--k", "Matches for each node.", default=10, type=POSITIVE)
@flag("--exclude-neighbors", "Leave out nodes that it is already linked to.")
@option("--id-prefix", "Keep to ids that start with this.", default="")
@option("--kind", "Keep to one kind of node.", default="")
@list_option("--exclude", "Ids to leave out, with commas.")
@list_option("--where", "Keep to COLUMN=VALUE, for categories and flags. Values of one column are alternatives.")
@option(
    "--new-items", "With a recommender, reserve this many matches for new items.", default=0, type=click.IntRange(0)
)
@options.client
@options.json_flag
def search(
    nodes: NodeInput, client: Client, as_json: bool, exclude: str | None, where: str | None, **settings: Any
) -> None:
    """Find the stored nodes that are most similar to a node or, with a recommender, that suit it best."""
    settings |= {"exclude": split_commas(exclude or ""), "where": {}}
    for column, _, value in (cell.partition("=") for cell in split_commas(where or "")):
        settings["where"].setdefault(column, []).append(value)
    for ids, result in nodes.results(client, client.search, **settings):
        rows = []
        for row, node in _get_known_ids(ids, result).items():
            matches = [
                {"id": match, "score": score} for match, score in zip(result.ids[row], result.scores[row].tolist())
            ]
            if as_json:
                lag = {"index_lag_seconds": result.index_lag_seconds}
                print_json(
                    {
                        "id": node,
                        "matches": matches,
                        **lag,
                        **_get_row_fields(result, row),
                        **_get_version_fields(result),
                    }
                )
            as_of = _describe_time(result, row)
            rows += [(node or "(new)", match["id"], f"{match['score']:.3f}", as_of) for match in matches]
        print_table([] if as_json else rows)


@click.command("score-links")
@node_input
@list_option("--targets", "Stored ids, with commas: one for each node, or any number for a single node.", required=True)
@options.client
@options.json_flag
def score_links(nodes: NodeInput, targets: str, client: Client, as_json: bool) -> None:
    """Print the similarity of pairs of nodes."""
    target_ids = split_commas(targets)
    for _, result in nodes.results(client, client.score_links, whole=True, targets=target_ids):
        rows = []
        for row, (node, target, score) in enumerate(zip(result.node_ids, target_ids, result.scores.tolist())):
            if not math.isnan(score):
                if as_json:
                    fields = _get_time_field(result, row) | _get_version_fields(result)
                    print_json({"id": node, "target": target, "score": score, **fields})
                rows.append((node or "(new)", target, f"{score:.3f}", _describe_time(result, row)))
        print_table([] if as_json else rows)


@click.command("get-nodes")
@options.ids
@option("--neighbor-limit", "The most neighbours to show.", default=100, type=POSITIVE)
@option("--neighbor-offset", "How many to pass over first.", default=0, type=click.IntRange(0, 2**52))
@options.client
@options.json_flag
def get_nodes(ids: list[str], client: Client, as_json: bool, **paging: Any) -> None:
    """Show stored nodes: their features, degree and neighbours."""
    for node in filter(None, client.get_nodes(ids, **paging)):
        fields = asdict(node) | {"features": node.features.tolist(), "weights": node.weights.tolist()}
        fields["links"] = {
            name: link._asdict() | {"weights": link.weights.tolist()} for name, link in node.links.items()
        }
        # A typed node's values and links say all that its features, neighbours and weights do.
        omitted = ("features", "neighbors", "weights") if node.links or node.values else ("values", "time", "links")
        print_fields({name: value for name, value in fields.items() if name not in omitted}, as_json)


@click.command()
@options.client
@options.json_flag
def info(client: Client, as_json: bool) -> None:
    """Describe a running server's graph, model and limits."""
    fields = asdict(client.info())
    if not as_json and (schema := fields.pop("schema")):
        fields |= {f"kind {name}": kind["columns"] or "no columns" for name, kind in schema["kinds"].items()}
        fields |= {"relations": list(schema["relations"]), "newest_time": schema["newest_time"] or None}
    if not as_json:
        fields["keep"] = fields["keep"] or None
    print_fields(fields, as_json)


@click.command()
@option("--server", "The server's address.", default="127.0.0.1:50051")
def health(server: str) -> None:
    """Exit with 0 if a server without TLS is serving, as a container's health check needs."""
    import grpc
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    from sageserve_client.channel import build_channel_options

    with grpc.insecure_channel(server, build_channel_options(server)) as channel:
        try:
            status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=3).status
        except grpc.RpcError:
            raise UnavailableError(f"No answer from {server}. Check that `sageserve serve` runs there.") from None
    if status != health_pb2.HealthCheckResponse.SERVING:
        raise UnavailableError(f"{server} is up and not serving. Its log says why.")
    click.echo("SERVING")


def _format_sample(sample: Sample) -> dict[str, Any]:
    return {name: value for name, value in sample._asdict().items() if value != "" or name != "relation"}


def _format_explanation(explanation: Explanation) -> dict[str, Any]:
    return {
        "label": explanation.label,
        "columns": [reason._asdict() for reason in explanation.columns],
        "neighbors": [reason._asdict() for reason in explanation.neighbors],
        **({"relations": [reason._asdict() for reason in explanation.relations]} if explanation.relations else {}),
    }


def _build_explanation_rows(explanation: Explanation) -> list[tuple[str, str, str]]:
    kinds = ("column", explanation.columns), ("relation", explanation.relations), ("neighbour", explanation.neighbors)
    return [
        ("", f"  {effect:+.3f} to {explanation.label or 'it'} from {kind} {name}", "")
        for kind, reasons in kinds
        for name, effect in reasons
    ]


def _get_known_ids(ids: list[str], result: Any) -> dict[int, str]:
    """Return the ids that have a result, by row."""
    unknown = set(result.unknown)
    return {row: node for row, node in enumerate(ids) if row not in unknown}


def _get_version_fields(result: Any) -> dict[str, Any]:
    return {name: getattr(result, name) for name in ("model_version", "model_id", "graph_version")}


def _get_row_fields(result: Any, row: int) -> dict[str, Any]:
    skipped = result.skipped_neighbors.get(row)
    return ({"skipped_neighbors": skipped} if skipped else {}) | _get_time_field(result, row)


def _get_time_field(result: Any, row: int) -> dict[str, Any]:
    return {"as_of": result.as_of[row]} if result.as_of and result.as_of[row] else {}


def _describe_time(result: Any, row: int) -> str:
    return "".join(f"as of {time}" for time in _get_time_field(result, row).values())


COMMANDS = embed, predict, search, score_links, get_nodes, info, health
