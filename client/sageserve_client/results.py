"""What the client returns. Rows are in the order of the request."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sageserve.html_tables import render_preview

Floats = NDArray[np.float32]
COUNTS = (
    "nodes_added",
    "nodes_changed",
    "nodes_removed",
    "edges_added",
    "edges_changed",
    "edges_removed",
    "nodes_late",
    "edges_late",
)


class Sample(NamedTuple):
    hop: int
    node_id: str
    neighbor_ids: list[str]
    relation: str = ""


class Reason(NamedTuple):
    name: str
    effect: float  # the label's probability, minus its probability without this input


class Explanation(NamedTuple):
    """The inputs that affected one prediction, strongest first."""

    label: str
    columns: list[Reason]
    neighbors: list[Reason]
    relations: Sequence[Reason] = ()


@dataclass(frozen=True, eq=False)
class Read(ABC):
    model_version: int
    model_id: str
    graph_version: str  # of the last chunk, where a large read was split
    # For each row, the time as of which it was answered, or "" if it is unknown. Empty if the graph has no times.
    as_of: list[str] = field(default_factory=list, kw_only=True)

    @abstractmethod
    def to_columns(self) -> dict[str, Any]:
        """The result as a table, which pandas, Polars and Arrow all take."""

    def to_frame(self) -> Any:
        """The result as a pandas data frame."""
        import pandas

        return pandas.DataFrame(self.to_columns())

    def _repr_html_(self) -> str:
        return render_preview(self.to_columns())

    def _get_time_column(self) -> dict[str, Any]:
        return {"as_of": self.as_of} if self.as_of else {}


@dataclass(frozen=True, eq=False)
class NodeRead(Read):
    node_ids: list[str]  # as the request gave them
    unknown: list[int]  # the rows that skip_unknown_nodes left empty
    skipped_neighbors: dict[int, list[str]]  # by row


@dataclass(frozen=True, eq=False)
class Embeddings(NodeRead):
    vectors: Floats  # NaN in unknown rows
    samples: list[list[Sample]]  # empty unless explained

    def to_columns(self) -> dict[str, Any]:
        return {"id": self.node_ids, "embedding": list(self.vectors), **self._get_time_column()}


@dataclass(frozen=True, eq=False)
class Predictions(NodeRead):
    labels: list[list[str]]  # one each, unless the model is multi-label
    label_names: list[str]
    probabilities: Floats  # a column for each of label_names
    explanations: list[Explanation]  # empty unless explained
    numbers: Floats | None = None  # in place of labels, from a model that predicts a number

    def to_columns(self) -> dict[str, Any]:
        probabilities = {f"p({name})": column for name, column in zip(self.label_names, self.probabilities.T)}
        columns = {"id": self.node_ids, "label": [", ".join(labels) for labels in self.labels], **probabilities}
        if self.numbers is not None:
            columns = {"id": self.node_ids, "number": self.numbers}
        if self.explanations:
            for kind in ("columns", "neighbors"):
                reason_lists = (getattr(explanation, kind) for explanation in self.explanations)
                columns[kind] = [
                    ", ".join(f"{name} ({effect:+.3f})" for name, effect in reasons) for reasons in reason_lists
                ]
        return columns | self._get_time_column()


@dataclass(frozen=True, eq=False)
class Matches(NodeRead):
    ids: list[list[str]]  # best first
    scores: list[Floats]
    index_lag_seconds: float

    def to_columns(self) -> dict[str, Any]:
        """A row for each match."""

        def repeat_per_match(column: list[str]) -> list[str]:
            return [value for value, matches in zip(column, self.ids) for _ in matches]

        return {
            "id": repeat_per_match(self.node_ids),
            "match": [match for matches in self.ids for match in matches],
            "score": np.concatenate(self.scores),
            **({"as_of": repeat_per_match(self.as_of)} if self.as_of else {}),
        }


@dataclass(frozen=True, eq=False)
class LinkScores(Read):
    """`as_of` is "" for the pairs of a call whose nodes were answered as of different times, or empty if all are."""

    node_ids: list[str]  # one for each target
    target_ids: list[str]
    scores: Floats

    def to_columns(self) -> dict[str, Any]:
        return {"id": self.node_ids, "target": self.target_ids, "score": self.scores, **self._get_time_column()}


class Neighbors(NamedTuple):
    """A page of a node's neighbours in one relation."""

    ids: list[str]
    weights: Floats
    times: list[str]
    degree: int


@dataclass(frozen=True, eq=False)
class StoredNode:
    id: str
    features: Floats
    degree: int
    neighbors: list[str]
    weights: Floats
    # Unless the graph is dense.
    values: dict[str, Any] = field(default_factory=dict)
    time: str = ""
    links: dict[str, Neighbors] = field(default_factory=dict)


@dataclass(frozen=True)
class Updated:
    graph_version: str
    skipped_nodes: list[str]
    skipped_edges: list[tuple[str, str]]
    nodes_added: int
    nodes_changed: int  # existed, and were given features
    nodes_removed: int
    edges_added: int
    edges_changed: int  # existed, and were given a weight
    edges_removed: int  # removed explicitly; excludes the edges of removed nodes
    # Upserts and removals that were ignored, in whole or in part, because the stored data is newer.
    nodes_late: int = 0
    edges_late: int = 0


@dataclass(frozen=True)
class Kind:
    columns: dict[str, str]  # each with its type
    timed: bool
    implicit: bool  # its nodes are created when something links to them
    id_columns: tuple[str, ...] = ()  # if its id joins several columns


@dataclass(frozen=True)
class Relation:
    source: str
    target: str
    directed: bool
    timed: bool
    key_column: str
    key_columns: tuple[str, ...] = ()  # if the key joins several columns


@dataclass(frozen=True)
class Schema:
    kinds: dict[str, Kind]
    relations: dict[str, Relation]
    newest_time: str
    half_life: float

    @classmethod
    def from_message(cls, message: Any) -> "Schema":
        kinds = {
            kind.name: Kind(
                {column.name: column.type for column in kind.columns}, kind.timed, kind.implicit, tuple(kind.id_columns)
            )
            for kind in message.kinds
        }
        relations = {
            relation.name: Relation(
                relation.source_kind,
                relation.target_kind,
                relation.directed,
                relation.timed,
                relation.key_column,
                tuple(relation.key_columns),
            )
            for relation in message.relations
        }
        return cls(kinds, relations, message.newest_time, message.half_life)


@dataclass(frozen=True)
class Info:
    node_count: int
    edge_count: int
    directed: bool
    feature_width: int
    feature_names: list[str]
    graph_version: str
    model_version: int
    model_id: str
    dimension: int
    aggregator: str
    fanouts: list[int]
    label_names: list[str]
    multi_label: bool
    limits: dict[str, int]
    kinds: list[str]
    unfinished_loads: list[str]
    schema: Schema | None = None  # None for a dense graph
    predicts_number: bool = False
    recommends: str = ""
    keep: float = 0.0  # how far back the model reads history, in seconds or a counter's steps; 0 is no limit
    event_kinds: list[str] = field(default_factory=list)  # whose nodes are answered as of their own times
