"""Changing a graph in bulk, through any client: removing nodes and edges, and applying a log of changes."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sageserve.api.watching import VISIBLE, Watcher
from sageserve.errors import InvalidInputError, NotFoundError, SageServeError
from sageserve_client import Link, Nodes, Updated
from sageserve_client.clients import BlockingClient
from sageserve_client.nodes import Edge
from sageserve_client.results import COUNTS
from sageserve_tables.change_feed.checkpoint import STANDARD_INPUT, Checkpoint, read_line_groups
from sageserve_tables.change_feed.dense import DenseChangeParser
from sageserve_tables.change_feed.parser import ChangeLine, ChangeParser
from sageserve_tables.change_feed.records import KeyInfo, RecordChangeParser

_ITEMS_PER_UPDATE = 2000
_FLOATS_PER_UPDATE = 2**20


def remove(
    client: BlockingClient, ids: Sequence[str], edges: Sequence[Edge] = (), erase: bool = False
) -> dict[str, int]:
    """Return the counts. A long list takes several updates, each of which is atomic."""
    counts = Counter[str]()
    pages: list[tuple[Sequence[str], Sequence[Edge]]] = [((), page) for page in _split_pages(edges)]
    pages += [(page, ()) for page in _split_pages(ids)]
    for number, (page_ids, page_edges) in enumerate(pages, 1):
        is_last = number == len(pages)
        counts.update(
            _get_counts(client.update(remove_nodes=page_ids, remove_edges=page_edges, erase=erase and is_last))
        )
    return {name: counts[name] for name in ("nodes_removed", "edges_removed")}


class ApplyResult(NamedTuple):
    lines: int
    counts: dict[str, int]
    ignored_keys: list[str]


def apply(
    client: BlockingClient,
    file: Path,
    checkpoint: Path | None = None,
    skip_unknown: bool = False,
    on_batch: Callable[[int], object] = lambda lines: None,
    watcher: Watcher = VISIBLE,
) -> ApplyResult:
    """Apply a change log. A regular file is validated first. `on_batch` receives the total number of applied lines."""
    position = Checkpoint(checkpoint)
    applier = _Applier(client, position, skip_unknown, on_batch)
    if file != STANDARD_INPUT and file.is_file():  # a pipe can be read only once
        applier.check(chain.from_iterable(read_line_groups(file)))
    with watcher.progress("Applying lines", None) as advance:
        for lines in position.skip_applied(read_line_groups(file)):
            applier.apply(lines)
            advance(len(lines))
    return ApplyResult(position.lines, dict(applier.counts), sorted(applier.parser.ignored_keys))


class _Batch:
    """Lines that have the same effect in one update, which applies removals first, as they have in sequence."""

    def __init__(self) -> None:
        self.lines: list[tuple[bytes, ChangeLine | None]] = []
        self._nodes: set[str] = set()  # that upserts name
        self._linked_first: set[str] = set()  # those of them that an edge named before their own line
        self._edges: set[frozenset[str]] = set()
        self._item_count = self._float_count = 0

    def can_add(self, change: ChangeLine | None) -> bool:
        if self._item_count >= _ITEMS_PER_UPDATE or self._float_count >= _FLOATS_PER_UPDATE:
            return False
        if change is None:
            return True
        if change.removes:
            return change.node not in self._nodes and not any(frozenset(e[:2]) in self._edges for e in change.edges)
        # An edge that came before its node must be refused, or skipped, however the lines fall into batches.
        if isinstance(change.features, dict):  # a record's update can be partial, and its keys can drop edges
            return change.node not in self._nodes
        return change.features is None or change.node not in self._linked_first

    def add(self, line: bytes, change: ChangeLine | None) -> None:
        self.lines.append((line, change))
        self._item_count += 1 + len(change.edges) if change else 1
        if change is None or change.removes:
            return
        self._float_count += 0 if change.features is None else len(change.features)
        if change.node:
            self._nodes.add(change.node)
        for source, target, *_ in [*change.edges, *((str(change.node), key) for key in change.keys)]:
            self._linked_first.update({source, target} - self._nodes)
            self._nodes.update((source, target))
            self._edges.add(frozenset((source, target)))


class _Applier:
    """Applies lines in order. When one is refused, all before it have been applied, and none after it."""

    def __init__(
        self, client: BlockingClient, checkpoint: Checkpoint, skip_unknown: bool, on_batch: Callable[[int], object]
    ) -> None:
        graph = client.info()
        self.parser: ChangeParser = DenseChangeParser(graph.feature_width, graph.feature_names, graph.kinds)
        if schema := graph.schema:
            self.parser = RecordChangeParser(
                {name: kind.columns for name, kind in schema.kinds.items()},
                [
                    KeyInfo(each.source, each.key_column, each.key_columns, each.target)
                    for each in schema.relations.values()
                ],
                {name for name, kind in schema.kinds.items() if kind.timed},
                {name: kind.id_columns for name, kind in schema.kinds.items() if kind.id_columns},
            )
        self.counts = Counter(dict.fromkeys((*COUNTS, "skipped"), 0))
        self._client = client
        self._checkpoint = checkpoint
        self._skip_unknown = skip_unknown
        self._on_batch = on_batch

    def check(self, lines: Iterable[bytes]) -> None:
        """Raise for the first line that is invalid whatever the graph contains."""
        for number, line in enumerate(lines, 1):
            try:
                self.parser.parse_line(line)
            except InvalidInputError as error:
                raise InvalidInputError(f"Line {number:,}: {error} Nothing was applied.") from None

    def apply(self, lines: Iterable[bytes]) -> None:
        batch = _Batch()
        for line in lines:
            try:
                change = self.parser.parse_line(line)
            except InvalidInputError as error:
                self._send(batch.lines)
                raise self._add_line_number(error) from None
            if not batch.can_add(change):
                self._send(batch.lines)
                batch = _Batch()
            batch.add(line, change)
        self._send(batch.lines)

    def _send(self, lines: list[tuple[bytes, ChangeLine | None]]) -> None:
        try:
            if changes := [change for _, change in lines if change]:
                request_id = self._checkpoint.begin_update([line for line, _ in lines], self._skip_unknown)
                updated = self._update(changes, request_id)
                self.counts.update(
                    _get_counts(updated), skipped=len(updated.skipped_nodes) + len(updated.skipped_edges)
                )
        except SageServeError as error:
            if len(lines) == 1 or not isinstance(error, InvalidInputError | NotFoundError):
                raise self._add_line_number(error) from None
            # Bisect to find the invalid line.
            self._send(lines[: len(lines) // 2])
            return self._send(lines[len(lines) // 2 :])
        if lines:
            self._checkpoint.advance(line for line, _ in lines)
            self._on_batch(self._checkpoint.lines)

    def _update(self, changes: list[ChangeLine], request_id: str) -> Updated:
        features = {change.node: change.features for change in changes if change.node and change.features is not None}
        rows = list(features.values())
        removals = [(change.node, change.time) for change in changes if change.removes and change.node]
        return self._client.update(
            Nodes(list(features), rows if isinstance(rows[0], dict) else np.array(rows)) if rows else None,
            edges=[Link(*edge) for change in changes if not change.removes for edge in change.edges],
            remove_nodes=[node for node, _ in removals],
            remove_node_times=[time for _, time in removals],
            remove_edges=[Link(*edge) for change in changes if change.removes for edge in change.edges],
            skip_unknown=self._skip_unknown,
            request_id=request_id,
        )

    def _add_line_number(self, error: SageServeError) -> SageServeError:
        line_count = self._checkpoint.lines
        return type(error)(f"Line {line_count + 1:,}: {error} The {line_count:,} lines before it have been applied.")


def _split_pages[Item](items: Sequence[Item]) -> list[Sequence[Item]]:
    return [items[start : start + _ITEMS_PER_UPDATE] for start in range(0, len(items), _ITEMS_PER_UPDATE)]


def _get_counts(updated: Updated) -> dict[str, int]:
    return {name: getattr(updated, name) for name in COUNTS}
