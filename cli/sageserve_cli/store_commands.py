"""Commands that work on the store: load, dump, check, export and graphs."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sageserve.errors import InvalidInputError
from sageserve_cli import options
from sageserve_cli.options import flag, option
from sageserve_cli.output import describe_vector_files, format_briefly, print_json, print_table
from sageserve_kernels.locations import Location

if TYPE_CHECKING:
    from sageserve_graph_store.opening import StoreSettings
    from sageserve_tables.options import DataOptions


@click.command()
@click.argument("source", required=False)
@flag("--overwrite", "Replace a graph.toml that is there.")
@options.list_option("--tables", "Names or patterns of a database's tables, with commas.  [default: all]")
@option(
    "--output-directory",
    "Where to write a database's graph.toml.  [default: beside an SQLite file, or here]",
    type=click.Path(file_okay=False, path_type=Path),
)
@options.list_option("--ignore-columns", "Names or patterns of columns to leave out, with commas.")
def init(source: str | None, tables: str | None, **settings: Any) -> None:
    """Look at the tables in SOURCE, and write a graph.toml with guesses at kinds, keys, links, times and types.

    SOURCE is a directory of tables, an SQLite file or a postgresql:// URL. The default is SAGESERVE_DATABASE.
    """
    from sageserve import api

    path = api.init(source, tables=tables or (), **settings)
    click.echo(f"{path.read_text('utf-8')}\nWrote this to {path}. Check it, and then run `sageserve load`.")


@click.command()
@options.data
@options.store
@flag("--replace", "Build this graph beside the stored one, and then put it in that one's place in one step.")
@flag("--once", "Do nothing if a load into this graph has ever finished.")
@flag("--discard-updates", "With --replace, drop the updates that arrive during the load, instead of failing.")
@flag("--new-graph", "With --replace, infer column types again, and allow a graph that the served model does not fit.")
@options.models_directory
@options.json_flag
def load(data: DataOptions, store: StoreSettings, as_json: bool, **settings: Any) -> None:
    """Check graph files, and add their nodes and edges to the store.

    DATA is a directory of tables, or a graph file. Nothing is written unless all of it is sound.
    """
    from sageserve import api

    loaded = api.load(data, store, **settings)
    summary = loaded.summary
    where = f'the graph "{store.graph}" in {loaded.location}'
    if as_json:
        print_json({"loaded": bool(summary), **(asdict(summary) if summary else {})})
    else:
        click.echo(f"Loaded into {where}: {summary.describe()}" if summary else f"Left {where} as it is.")


@click.command()
@click.argument("folder", type=options.PathOrUrl())
@options.store
@options.json_flag
def dump(folder: Location, store: StoreSettings, as_json: bool) -> None:
    """Back up one version of the stored graph to a new FOLDER, which `load --replace` restores into any store."""
    from sageserve import api

    dumped = api.dump(folder, store)
    if as_json:
        return print_json(asdict(dumped))
    click.echo(
        f"Wrote {dumped.nodes:,} nodes and {dumped.edges:,} edges, at version {dumped.graph_version}, to {folder}."
    )


@click.command()
@options.store
@flag("--repair", "Mend what is found. Updates are refused while this runs.")
@options.json_flag
def check(store: StoreSettings, repair: bool, as_json: bool) -> None:
    """Verify the stored graph: both ends of each edge, no dangling ids, and the counts."""
    from sageserve import api

    report = api.check(store, repair=repair)
    if as_json:
        print_json(vars(report) | {"repaired": repair})
    elif report.problems or report.gone:
        found = ", ".join(f"{kind.replace('_', ' ')}: {count:,}" for kind, count in report.problems.items())
        click.echo("\n  ".join([f"Found {found}.", *report.examples]))
        if report.gone:
            click.echo("\n  ".join(["The graph is sound again, but data is missing:", *report.gone]))
            click.echo("Restore a dump with `sageserve load DUMP --replace`, or send what is missing again.")
        elif repair:
            click.echo("Repaired. Nothing was lost.")
        elif report.problems.keys() != {"unfinished_load"}:
            click.echo("Run `sageserve check --repair` to mend this.")
    else:
        counts = "" if report.counts_checked else " The counts were not compared, since it changed meanwhile."
        click.echo(f"The graph is sound: {report.nodes:,} nodes and {report.edges:,} edges.{counts}")
    failed = report.gone if repair else report.problems
    raise SystemExit(1 if failed else 0)


@click.command()
@click.argument("out", type=options.PathOrUrl())
@options.store
@options.models_directory
@options.model_version
@options.cache_size
@option("--shard", "I/N writes the Ith of N parts, counting from 0.", default="0/1")
@option(
    "--top-k",
    "Write each node's best matches instead, as each user's next items.",
    type=options.POSITIVE,
)
@flag("--predictions", "Write the prediction for every node of the model's kind instead, to .parquet or .csv.")
@option("--as-of", "Answer from what is earlier than this time, and leave out the nodes that are not.")
@options.ray_address
@options.ray_workers("With --ray, the most tasks that run at once.  [default: one for each CPU]")
@options.json_flag
def export(
    out: Location,
    store: StoreSettings,
    models: Location,
    model_version: int | None,
    cache_bytes: int | None,
    shard: str,
    top_k: int | None,
    predictions: bool,
    as_of: str | None,
    ray: str | None,
    workers: int | None,
    as_json: bool,
) -> None:
    """Write every stored node's embedding to OUT, a .parquet or .npy file.

    With --ray, OUT is a directory of Parquet files, and --cache-size applies to each task, with 1GB as its default.
    """
    from sageserve import api

    if not (parts := re.fullmatch(r"(\d{1,6})/(\d{1,6})", shard)):
        raise InvalidInputError(f"--shard is {shard}; expected I/N, as in 0/4.")
    exported = api.export(
        out,
        store,
        models,
        model_version=model_version,
        cache_size=cache_bytes,
        shard=(int(parts[1]), int(parts[2])),
        top_k=top_k,
        predictions=predictions,
        as_of=as_of,
        ray=ray,
        workers=workers,
    )
    if as_json:
        return print_json(asdict(exported))
    what = "lists" if top_k else "predictions" if predictions else "vectors"
    source = f"model version {exported.model_version}" + (f" as of {exported.as_of}" if as_of else "")
    click.echo(f"Wrote {exported.nodes:,} {what} of {source} to {describe_vector_files(out)}.")


@click.command("graphs")
@options.store
@click.option("--drop", metavar="NAME", help="Delete this graph for good.")  # has no variable, so none can set it
@options.json_flag
def list_graphs(store: StoreSettings, drop: str | None, as_json: bool) -> None:
    """List a store's graphs, with their sizes and features, or drop one."""
    from sageserve import api

    listed = api.list_graphs(store) if drop is None else [api.drop_graph(drop, store)]
    if as_json:
        return print_json([asdict(graph) for graph in listed])
    if drop:
        return click.echo(f'Dropped "{drop}", with {listed[0].node_count:,} nodes and {listed[0].edge_count:,} edges.')
    rows = [
        (
            f"{graph.name} (partly loaded)" if graph.unfinished_loads else graph.name,
            f"{graph.node_count:,}",
            f"{graph.edge_count:,} {'directed' if graph.directed else 'undirected'}",
            format_briefly(graph.kinds) or "-",
            f"{graph.feature_width:,}: {format_briefly(graph.feature_names) or 'unnamed'}"
            if graph.feature_width
            else "raw columns",
        )
        for graph in listed
    ]
    print_table([("graph", "nodes", "edges", "kinds", "features"), *rows] if rows else [["The store holds no graphs."]])


COMMANDS = init, load, dump, check, export, list_graphs
