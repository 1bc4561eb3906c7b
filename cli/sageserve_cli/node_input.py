"""The nodes that a command asks about: stored ids, one new node, or files of new nodes."""

import csv
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sageserve.errors import InvalidInputError, quote
from sageserve_cli import options
from sageserve_cli.options import flag, group, list_option, option

if TYPE_CHECKING:
    from sageserve_client import Client, Nodes

_NODES_PER_PAGE = 4096
_FILE_SUFFIXES = (".csv", ".tsv", ".parquet", ".jsonl", ".json", ".npz")
Pages = Iterator[tuple[list[str], "Nodes", dict[str, Any]]]


def split_commas(text: str) -> list[str]:
    """Parse `text` as CSV, so that an id with a comma can be quoted."""
    return [cell for row in csv.reader(text.splitlines(), skipinitialspace=True) for cell in row]


@dataclass
class NodeInput:
    ids: list[str]
    values: str | None
    neighbors: str | None
    relation: str | None
    time: str | None
    as_of: str | None
    skip_unknown_neighbors: bool
    skip_unknown_nodes: bool
    model_version: int | None
    files: dict[str, Any]

    def results(
        self, client: Client, method: Callable[..., Any], whole: bool = False, **settings: Any
    ) -> Iterator[tuple[list[str], Any]]:
        """Yield the ids of each page of nodes, with the result of `method`. All pages use one model version."""
        from_files = any(self.files[name] for name in ("data", "nodes"))
        if from_files == bool(self.ids or self.values):
            raise InvalidInputError("Give either ids or --features, or else a file of new nodes.")
        for ids, nodes, context in self._from_files(client, whole) if from_files else self._from_options(client):
            result = method(
                nodes,
                skip_unknown_neighbors=self.skip_unknown_neighbors,
                skip_unknown_nodes=self.skip_unknown_nodes,
                model_version=self.model_version or 0,
                as_of=self.as_of,
                **context,
                **settings,
            )
            if unknown := getattr(result, "unknown", None):
                click.echo(f"Unknown nodes skipped: {len(unknown):,}", err=True)
            if skipped := sum(map(len, getattr(result, "skipped_neighbors", {}).values())):
                click.echo(f"Unknown neighbours skipped: {skipped:,}", err=True)
            self.model_version = result.model_version
            yield ids, result

    def _from_options(self, client: Client) -> Pages:
        from sageserve_client import Nodes

        if len(self.ids) > 1 and (self.values or self.neighbors):
            raise InvalidInputError("--features and --neighbors describe one node, so give at most one --id.")
        neighbors: Any = [split_commas(self.neighbors)] if self.neighbors else None
        if self.relation and neighbors:
            neighbors = {self.relation: neighbors}
        yield (
            list(self.ids or [""]),
            Nodes(self.ids or None, self._parse_features(client), neighbors, times=self.time),
            {},
        )

    def _parse_features(self, client: Client) -> Any:
        if not self.values:
            return None
        if "=" in self.values and client.info().schema:
            raw = [cell.partition("=") for cell in split_commas(self.values)]
            if not all(sign for _, sign, _ in raw) or len({name for name, _, _ in raw}) < len(raw):
                raise InvalidInputError('--features must name every value once. Quote one with a comma: "title=a, b".')
            return {name: value for name, _, value in raw}
        cells = [cell.rpartition("=") for cell in split_commas(self.values.strip("[] "))]
        try:
            numbers = [float(value) for _, _, value in cells]
        except ValueError:
            raise InvalidInputError(
                f"--features is {quote(self.values)}; expected 0.5,1 or age=31,score=0.5."
            ) from None
        names = [name for name, _, _ in cells]
        if any(names) and (not all(names) or len(set(names)) < len(names)):
            raise InvalidInputError("--features must name every value once, or none.")
        return dict(zip(names, numbers)) if any(names) else numbers

    def _from_files(self, client: Client, whole: bool) -> Pages:
        import numpy as np

        from sageserve.api.watching import show_progress_bar
        from sageserve_client import Nodes
        from sageserve_tables.codecs.dense import read_edge_pages, read_node_pages
        from sageserve_tables.merging import ExistingGraph
        from sageserve_tables.options import DataOptions
        from sageserve_tables.sources.dense import DenseSource
        from sageserve_tables.staging import StagedGraph

        graph = client.info()
        data = DataOptions(**self.files)
        self.skip_unknown_neighbors |= data.drop_dangling
        if graph.schema:
            yield from _read_record_pages(
                data, {name: kind.columns for name, kind in graph.schema.kinds.items()}, whole
            )
            return
        files = DenseSource(data, graph.directed)
        if files.feature_width:
            files.match_features(graph.feature_width, tuple(graph.feature_names), graph.kinds, "the served graph")
        with StagedGraph(files) as staged:
            staged.read(ExistingGraph(lambda ids: [True] * len(ids)))  # the server checks which are stored
            pages = [
                ([node.decode() for node in ids], rows)
                for ids, rows in read_node_pages(staged, 2**30 if whole else _NODES_PER_PAGE)
            ]
            edges = [
                (source.decode(), target.decode(), weight)
                for page in read_edge_pages(staged)
                for source, target, weight in zip(page.sources, page.targets, page.list_weights())
            ]
        listed = {node for ids, _ in pages for node in ids}
        # Nodes that link to each other arrive together, as context. Otherwise each is embedded alone.
        if any(
            (target in listed) == (source in listed) or (graph.directed and source in listed)
            for source, target, _ in edges
        ):
            ids = [node for page, _ in pages for node in page]
            rows = np.concatenate([rows for _, rows in pages])
            yield ids, Nodes(ids), {"context": Nodes(ids, rows if rows.size else None), "context_edges": edges}
            return
        links = defaultdict[str, list[Any]](list)
        for source, target, weight in edges:
            links[target if target in listed else source].append((source if target in listed else target, weight or 1))
        with show_progress_bar("Nodes", len(listed)) as advance:
            for ids, rows in pages:
                neighbors, weights = ([[link[side] for link in links[node]] for node in ids] for side in (0, 1))
                yield (
                    ids,
                    Nodes(ids, rows if rows.size else None, neighbors, weights if staged.has_weights else None),
                    {},
                )
                advance(len(ids))


def _read_record_pages(data: Any, kinds: dict[str, dict[str, str]], whole: bool) -> Pages:
    """With a table of edges, all nodes are sent as one context. Otherwise each is embedded independently."""
    from sageserve_client import Link, Nodes
    from sageserve_tables.readers.raw_rows import read_raw_edges, read_raw_nodes

    edges = [Link(*edge) for edge in read_raw_edges(data, kinds)]
    pages: Any = read_raw_nodes(data, kinds)
    if edges or whole:
        pages = [[list(chain.from_iterable(parts)) for parts in zip(*pages)]]
    for ids, rows, neighbors in filter(any, pages):
        nodes = Nodes(ids, rows, neighbors)
        yield (ids, Nodes(ids), {"context": nodes, "context_edges": edges}) if edges else (ids, nodes, {})


def _build_node_input(words: tuple[str, ...], ids_file: Path | None, **values: Any) -> NodeInput:
    """A single argument that names an existing file is a file of new nodes. Otherwise the arguments are ids."""
    is_file = len(words) == 1 and os.path.exists(words[0])
    if len(words) == 1 and not is_file and words[0].lower().removesuffix(".gz").endswith(_FILE_SUFFIXES):
        raise InvalidInputError(f"There is no file {words[0]}. To name a stored node, use --id.")
    values["data"] = Path(words[0]) if is_file else None
    values["ids"] = options.gather_ids(() if is_file else words, values["ids"], ids_file)
    own = {field.name: values.pop(field.name) for field in fields(NodeInput) if field.name != "files"}
    return NodeInput(**own, files=values)


node_input = group(
    "nodes",
    _build_node_input,
    click.argument("words", metavar="[IDS... | FILE]", nargs=-1),
    options.IDS_FILE,
    option("--id", "A stored node, or the id that a new one will have. May be repeated.", dest="ids", multiple=True),
    list_option(
        "--features", "A new node's features or raw values, with commas: in order, or as name=value.", dest="values"
    ),
    list_option("--neighbors", "Its neighbours' ids, with commas."),
    option("--relation", "The relation to those neighbours, where several join the two kinds."),
    option("--time", "The new node's time.  [default: just after the graph's clock]"),
    option(
        "--as-of", "Answer from what is earlier than this time.  [default: an event's own time, or else the present]"
    ),
    flag("--skip-unknown-neighbors", "Leave out neighbours that the graph does not hold."),
    flag("--skip-unknown-nodes", "Leave out ids that the graph does not hold."),
    options.model_version,
    *options.DATA_MEMBERS,
)
