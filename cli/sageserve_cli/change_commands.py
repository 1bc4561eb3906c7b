"""Commands that change a graph, on its store or through a server: remove and apply."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from sageserve.errors import InvalidInputError, quote
from sageserve_cli import options
from sageserve_cli.options import flag, option
from sageserve_cli.output import create_watcher, print_fields, print_json

if TYPE_CHECKING:
    from sageserve_client.clients import BlockingClient


@click.command()
@options.ids
@click.option("--edges", "edge_files", multiple=True, help="A table of edges to remove, as [KIND:KIND=]GLOB.")
@option("--source-column", "Those edges' sources.")
@option("--target-column", "Those edges' targets.")
@option("--relation", "Those edges' relation, where several join their kinds.", default="")
@flag("--erase", "Also leave no byte of them in the store: in its log, its receipts or its free space.")
@options.store_or_server
@options.json_flag
def remove(
    ids: list[str],
    edge_files: tuple[str, ...],
    source_column: str | None,
    target_column: str | None,
    relation: str,
    erase: bool,
    client: BlockingClient,
    as_json: bool,
) -> None:
    """Remove nodes, with all their edges, or a table of edges. With --server, through that server."""
    from sageserve.api import changes
    from sageserve_client import Link
    from sageserve_tables.readers.id_lists import read_edge_files

    ids = list(dict.fromkeys(ids))
    edges = list(dict.fromkeys(read_edge_files(edge_files, source_column, target_column))) if edge_files else []
    if not (ids or edges):
        raise InvalidInputError("There is nothing to remove. Give ids, --ids-file or --edges.")
    counts = changes.remove(client, ids, [Link(source, target, None, relation) for source, target in edges], erase)
    if as_json:
        return print_json(counts | {"nodes_given": len(ids), "edges_given": len(edges), "erased": erase})
    for noun, provided_count in ("nodes", len(ids)), ("edges", len(edges)):
        if provided_count:
            removed = counts[f"{noun}_removed"]
            remark = (
                f" The other {provided_count - removed:,} were not in the graph." if removed < provided_count else ""
            )
            click.echo(f"Removed {removed:,} of {provided_count:,} {noun}.{remark}")
    if edges and not counts["edges_removed"]:
        click.echo("The first is from {} to {}. For kinds of node, give KIND:KIND=FILE.".format(*map(quote, edges[0])))
    if erase:
        click.echo("The store's log and receipts no longer hold them.")


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path))
@option(
    "--checkpoint",
    "Record how many lines are done in this file, and resume from it if it exists.",
    type=click.Path(dir_okay=False, path_type=Path),
)
@flag("--skip-unknown", "Leave out edges to nodes that the graph does not hold, and count them.")
@options.store_or_server
@flag("--json", 'Print {"lines_applied": N} after each batch, and then the counts.', dest="as_json")
def apply(file: Path, checkpoint: Path | None, skip_unknown: bool, client: BlockingClient, as_json: bool) -> None:
    """Apply JSON Lines of upserts and removals, in order. A FILE of - is standard input.

    \b
    {"id": "ann", "features": {"age": 31, "spend": 12.5}, "neighbors": ["bob"]}
    {"source": "ann", "target": "cy", "weight": 2}
    {"op": "delete", "source": "ann", "target": "bob"}
    {"op": "delete", "id": "cy"}
    """
    from sageserve.api import changes

    def print_progress(lines: int) -> None:
        if as_json:
            print_json({"lines_applied": lines})

    applied = changes.apply(client, file, checkpoint, skip_unknown, print_progress, create_watcher())
    if applied.ignored_keys:
        click.echo(f"Keys left out: {', '.join(map(quote, applied.ignored_keys[:16]))}", err=True)
    print_fields({"lines_applied": applied.lines} | applied.counts, as_json)


COMMANDS = remove, apply
