"""A read of any number of nodes, sent in pipelined chunks that are answered by one model version as of one time."""

from collections.abc import Callable, Iterable
from typing import Any, TypedDict

import numpy as np

from sageserve.errors import InvalidInputError, ModelError, NotFoundError, SageServeError
from sageserve_client.calls import Call, EncodedNodes, Exchange, PipelinedCalls, Session, create_call, encode_nodes
from sageserve_client.nodes import Edge, Nodes, NodesLike, encode_edges
from sageserve_client.packed_nodes import PackedNodes
from sageserve_client.results import Floats
from sageserve_client.values import format_as_of

_CHUNK_BYTES = 8 * 2**20


class ReadOptions(TypedDict, total=False):
    context: Nodes
    context_edges: Iterable[Edge]
    skip_unknown_neighbors: bool
    skip_unknown_nodes: bool
    model_version: int
    as_of: Any  # a datetime, a number or text, like a node's time; None is the default


class ChunkedRead:
    def __init__(
        self, session: Session, method: str, columns: dict[str, EncodedNodes], settings: dict[str, Any]
    ) -> None:
        """`columns` maps request fields to their nodes. The first one determines the chunk boundaries."""
        self._session = session
        self._method = method
        self._columns = columns
        self._settings = settings
        self._primary_column = next(iter(columns.values()))
        self.node_count = len(self._primary_column)
        if any(len(column) not in (1, self.node_count) for column in columns.values()):
            raise InvalidInputError("Give one node for each target, or a single node.")
        self.last_response: Any = None
        self._times_by_start: dict[int, list[str]] = {}
        self._unknown: list[int] = []
        self._skipped_neighbors: dict[int, list[str]] = {}

    @classmethod
    def create(
        cls, session: Session, method: str, nodes: dict[str, NodesLike], settings: dict[str, Any], options: ReadOptions
    ) -> Exchange["ChunkedRead"]:
        if unknown := options.keys() - ReadOptions.__annotations__.keys():
            raise TypeError(f"Unexpected keyword argument {min(unknown)!r}")
        settings = settings | {name: value for name, value in options.items() if not name.startswith("context")}
        if "as_of" in options:
            settings["as_of"] = format_as_of(options["as_of"])
        if "context" in options:
            settings["context_nodes"] = yield from encode_nodes(session, options["context"])
        if "context_edges" in options:
            settings["context_edges"] = encode_edges(options["context_edges"])
        columns = {}
        for name, column_nodes in nodes.items():
            columns[name] = yield from encode_nodes(session, column_nodes)
        return cls(session, method, columns, settings)

    def send(
        self, rows_field: str | None, on_response: Callable[[Any], object], max_chunk_nodes: int | None = None
    ) -> Exchange[None]:
        """Pass each response to `on_response` in order, while the server works on the next chunks."""
        size = self._session.chunk_size
        first, *others = (
            _split_into_chunks(self._primary_column, min(size, max_chunk_nodes or size)) if size else [slice(0, None)]
        )
        starts = (chunk.start for chunk in (first, *others))

        def handle_outcome(outcome: Any) -> None:
            start = next(starts)
            self._check_outcome(outcome, start)
            if rows_field:
                self._record_skips(rows := getattr(outcome, rows_field), start)
                self._record_times(outcome, rows, start)
            elif outcome.as_of:
                self._times_by_start[start] = [outcome.as_of] * (len(outcome.scores) // 4)
            on_response(outcome)

        handle_outcome((yield self._build_call(first)))
        self._settings["model_version"] = self.last_response.model_version
        if others:
            if self.last_response.is_as_of_clock and self._are_alike(first):
                self._settings["as_of"] = self.last_response.as_of
            yield PipelinedCalls(map(self._build_call, others), handle_outcome)

    def get_ids(self, column: str) -> list[str]:
        nodes = self._columns[column]
        ids = list(nodes.ids) if isinstance(nodes, PackedNodes) else [node.get("id", "") for node in nodes]
        return ids if len(ids) > 1 else ids * self.node_count

    def list_times(self) -> list[str]:
        """Return each row's `as_of`, or nothing if no row has one."""
        times = [""] * self.node_count if self._times_by_start else []
        for start, chunk_times in self._times_by_start.items():
            times[start : start + len(chunk_times)] = chunk_times
        return times

    def get_versions(self) -> tuple[int, str, str]:
        return self.last_response.model_version, self.last_response.model_id, self.last_response.graph_version

    def get_node_read_fields(self) -> tuple[int, str, str, list[str], list[int], dict[int, list[str]]]:
        """Return the fields of a `NodeRead`, in order."""
        return *self.get_versions(), self.get_ids("nodes"), self._unknown, self._skipped_neighbors

    def _are_alike(self, first: slice) -> bool:
        """Whether all nodes are bare ids of kinds that the `first` chunk answered, and so have its default time."""
        columns = [column for column in self._columns.values() if isinstance(column, list)]
        if len(columns) < len(self._columns):
            return False
        nodes = [node for column in columns for node in column]
        if self._settings.get("context_nodes") or self._settings.get("context_edges") or max(map(len, nodes)) > 1:
            return False
        unknown = set(self._unknown)
        answered = [node for column in columns for row, node in enumerate(column[first]) if row not in unknown]
        return all("id" in node for node in nodes) and _find_prefixes(nodes) <= _find_prefixes(answered)

    def _record_times(self, response: Any, rows: Any, start: int) -> None:
        has_unknown_rows = bool(self._unknown) and self._unknown[-1] >= start
        if response.as_of and not has_unknown_rows:
            self._times_by_start[start] = [response.as_of] * len(rows)
        elif (has_unknown_rows or rows[0].as_of) and any(times := [row.as_of for row in rows]):
            self._times_by_start[start] = times

    def _build_call(self, chunk: slice) -> Call:
        parts = {name: column[chunk] if len(column) > 1 else column for name, column in self._columns.items()}
        return create_call(self._method, parts | self._settings)

    def _check_outcome(self, outcome: Any, start: int) -> None:
        if isinstance(outcome, InvalidInputError | NotFoundError):
            raise type(outcome)(f"Counting from node {start:,}: {outcome}")
        if isinstance(outcome, SageServeError):
            raise outcome
        if self.last_response is not None and outcome.model_id != self.last_response.model_id:
            raise ModelError("Two servers hold different models under one version number. Give them the same models.")
        self.last_response = outcome

    def _record_skips(self, rows: Iterable[Any], start: int) -> None:
        if self._settings.get("skip_unknown_nodes") or self._settings.get("skip_unknown_neighbors"):
            for index, row in enumerate(rows, start):
                if row.unknown:
                    self._unknown.append(index)
                if row.skipped_neighbor_count:
                    self._skipped_neighbors[index] = list(row.skipped_neighbor_ids)


class MatrixBuilder:
    """A matrix that is filled as its rows arrive. An empty row becomes NaN."""

    def __init__(self, row_count: int) -> None:
        self.matrix: Floats = np.empty((row_count, 0), np.float32)
        self._filled_count = 0

    def extend(self, rows: list[bytes], width: int) -> None:
        if not width:
            return
        if not self._filled_count:
            self.matrix = np.empty((len(self.matrix), width), np.float32)
        if not all(rows):
            nan_row = np.full(width, np.nan, "<f4").tobytes()
            rows = [row or nan_row for row in rows]
        self.matrix[self._filled_count : self._filled_count + len(rows)] = np.frombuffer(b"".join(rows), "<f4").reshape(
            -1, width
        )
        self._filled_count += len(rows)


def _find_prefixes(nodes: list[dict[str, Any]]) -> set[str]:
    return {node["id"][: node["id"].find(":") + 1] for node in nodes}


def _estimate_sizes(nodes: list[dict[str, Any]]) -> list[int]:
    """Return roughly the bytes of each node's message."""
    sizes = []
    for node in nodes:
        size = len(node.get("features", b"")) + 40 * len(node.get("neighbor_ids", ()))
        for links in node.get("links", ()):
            size += 80 * len(links["neighbor_ids"])
        for value in node.get("values", ()):
            size += 40 + len(value["vector"]["numbers"] if "vector" in value else value.get("text", ""))
        sizes.append(size)
    return sizes


def _split_into_chunks(nodes: EncodedNodes, max_chunk_nodes: int) -> Iterable[slice]:
    start = size = 0
    sizes = map(len, nodes.messages) if isinstance(nodes, PackedNodes) else _estimate_sizes(nodes)
    for index, node_size in enumerate(sizes):
        size += node_size
        if index - start == max_chunk_nodes or (size > _CHUNK_BYTES and index > start):
            yield slice(start, index)
            start = index
            size = 0
    yield slice(start, None)
