from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ColumnInfo(_message.Message):
    __slots__ = ["name", "type", "width"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: str
    width: int
    def __init__(self, name: _Optional[str] = ..., type: _Optional[str] = ..., width: _Optional[int] = ...) -> None: ...

class Edge(_message.Message):
    __slots__ = ["relation", "source_id", "target_id", "time", "weight"]
    RELATION_FIELD_NUMBER: _ClassVar[int]
    SOURCE_ID_FIELD_NUMBER: _ClassVar[int]
    TARGET_ID_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    relation: str
    source_id: str
    target_id: str
    time: str
    weight: float
    def __init__(self, source_id: _Optional[str] = ..., target_id: _Optional[str] = ..., weight: _Optional[float] = ..., relation: _Optional[str] = ..., time: _Optional[str] = ...) -> None: ...

class EmbedRequest(_message.Message):
    __slots__ = ["as_of", "context_edges", "context_nodes", "explain", "model_version", "nodes", "skip_unknown_neighbors", "skip_unknown_nodes"]
    AS_OF_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_EDGES_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_NODES_FIELD_NUMBER: _ClassVar[int]
    EXPLAIN_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    SKIP_UNKNOWN_NEIGHBORS_FIELD_NUMBER: _ClassVar[int]
    SKIP_UNKNOWN_NODES_FIELD_NUMBER: _ClassVar[int]
    as_of: str
    context_edges: _containers.RepeatedCompositeFieldContainer[Edge]
    context_nodes: _containers.RepeatedCompositeFieldContainer[Node]
    explain: bool
    model_version: int
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    skip_unknown_neighbors: bool
    skip_unknown_nodes: bool
    def __init__(self, nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., skip_unknown_neighbors: bool = ..., context_nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., context_edges: _Optional[_Iterable[_Union[Edge, _Mapping]]] = ..., model_version: _Optional[int] = ..., skip_unknown_nodes: bool = ..., explain: bool = ..., as_of: _Optional[str] = ...) -> None: ...

class EmbedResponse(_message.Message):
    __slots__ = ["as_of", "dimension", "embeddings", "graph_version", "is_as_of_clock", "model_id", "model_version"]
    AS_OF_FIELD_NUMBER: _ClassVar[int]
    DIMENSION_FIELD_NUMBER: _ClassVar[int]
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    IS_AS_OF_CLOCK_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    as_of: str
    dimension: int
    embeddings: _containers.RepeatedCompositeFieldContainer[Embedding]
    graph_version: str
    is_as_of_clock: bool
    model_id: str
    model_version: int
    def __init__(self, embeddings: _Optional[_Iterable[_Union[Embedding, _Mapping]]] = ..., model_version: _Optional[int] = ..., graph_version: _Optional[str] = ..., model_id: _Optional[str] = ..., dimension: _Optional[int] = ..., as_of: _Optional[str] = ..., is_as_of_clock: bool = ...) -> None: ...

class Embedding(_message.Message):
    __slots__ = ["as_of", "id", "samples", "skipped_neighbor_count", "skipped_neighbor_ids", "unknown", "values"]
    AS_OF_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_NEIGHBOR_COUNT_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_NEIGHBOR_IDS_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    as_of: str
    id: str
    samples: _containers.RepeatedCompositeFieldContainer[Sample]
    skipped_neighbor_count: int
    skipped_neighbor_ids: _containers.RepeatedScalarFieldContainer[str]
    unknown: bool
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, id: _Optional[str] = ..., values: _Optional[_Iterable[float]] = ..., skipped_neighbor_count: _Optional[int] = ..., skipped_neighbor_ids: _Optional[_Iterable[str]] = ..., unknown: bool = ..., samples: _Optional[_Iterable[_Union[Sample, _Mapping]]] = ..., as_of: _Optional[str] = ...) -> None: ...

class Filter(_message.Message):
    __slots__ = ["column", "values"]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    column: str
    values: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, column: _Optional[str] = ..., values: _Optional[_Iterable[str]] = ...) -> None: ...

class GetInfoRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class GetInfoResponse(_message.Message):
    __slots__ = ["directed", "edge_count", "feature_names", "feature_width", "graph_version", "kinds", "limits", "model", "node_count", "schema", "unfinished_loads"]
    class LimitsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    DIRECTED_FIELD_NUMBER: _ClassVar[int]
    EDGE_COUNT_FIELD_NUMBER: _ClassVar[int]
    FEATURE_NAMES_FIELD_NUMBER: _ClassVar[int]
    FEATURE_WIDTH_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    KINDS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NODE_COUNT_FIELD_NUMBER: _ClassVar[int]
    SCHEMA_FIELD_NUMBER: _ClassVar[int]
    UNFINISHED_LOADS_FIELD_NUMBER: _ClassVar[int]
    directed: bool
    edge_count: int
    feature_names: _containers.RepeatedScalarFieldContainer[str]
    feature_width: int
    graph_version: str
    kinds: _containers.RepeatedScalarFieldContainer[str]
    limits: _containers.ScalarMap[str, int]
    model: ModelInfo
    node_count: int
    schema: Schema
    unfinished_loads: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, node_count: _Optional[int] = ..., edge_count: _Optional[int] = ..., feature_width: _Optional[int] = ..., graph_version: _Optional[str] = ..., feature_names: _Optional[_Iterable[str]] = ..., directed: bool = ..., model: _Optional[_Union[ModelInfo, _Mapping]] = ..., limits: _Optional[_Mapping[str, int]] = ..., kinds: _Optional[_Iterable[str]] = ..., unfinished_loads: _Optional[_Iterable[str]] = ..., schema: _Optional[_Union[Schema, _Mapping]] = ...) -> None: ...

class GetNodesRequest(_message.Message):
    __slots__ = ["ids", "neighbor_limit", "neighbor_offset", "skip_unknown_nodes"]
    IDS_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOR_LIMIT_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOR_OFFSET_FIELD_NUMBER: _ClassVar[int]
    SKIP_UNKNOWN_NODES_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    neighbor_limit: int
    neighbor_offset: int
    skip_unknown_nodes: bool
    def __init__(self, ids: _Optional[_Iterable[str]] = ..., neighbor_limit: _Optional[int] = ..., neighbor_offset: _Optional[int] = ..., skip_unknown_nodes: bool = ...) -> None: ...

class GetNodesResponse(_message.Message):
    __slots__ = ["graph_version", "nodes"]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    graph_version: str
    nodes: _containers.RepeatedCompositeFieldContainer[StoredNode]
    def __init__(self, nodes: _Optional[_Iterable[_Union[StoredNode, _Mapping]]] = ..., graph_version: _Optional[str] = ...) -> None: ...

class Items(_message.Message):
    __slots__ = ["items"]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, items: _Optional[_Iterable[str]] = ...) -> None: ...

class KindInfo(_message.Message):
    __slots__ = ["columns", "id_columns", "implicit", "name", "timed"]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ID_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    IMPLICIT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TIMED_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[ColumnInfo]
    id_columns: _containers.RepeatedScalarFieldContainer[str]
    implicit: bool
    name: str
    timed: bool
    def __init__(self, name: _Optional[str] = ..., columns: _Optional[_Iterable[_Union[ColumnInfo, _Mapping]]] = ..., timed: bool = ..., implicit: bool = ..., id_columns: _Optional[_Iterable[str]] = ...) -> None: ...

class Links(_message.Message):
    __slots__ = ["degree", "neighbor_ids", "relation", "times", "weights"]
    DEGREE_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOR_IDS_FIELD_NUMBER: _ClassVar[int]
    RELATION_FIELD_NUMBER: _ClassVar[int]
    TIMES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    degree: int
    neighbor_ids: _containers.RepeatedScalarFieldContainer[str]
    relation: str
    times: _containers.RepeatedScalarFieldContainer[str]
    weights: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, relation: _Optional[str] = ..., neighbor_ids: _Optional[_Iterable[str]] = ..., weights: _Optional[_Iterable[float]] = ..., times: _Optional[_Iterable[str]] = ..., degree: _Optional[int] = ...) -> None: ...

class Match(_message.Message):
    __slots__ = ["id", "score"]
    ID_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    id: str
    score: float
    def __init__(self, id: _Optional[str] = ..., score: _Optional[float] = ...) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ["aggregator", "dimension", "event_kinds", "fanouts", "id", "keep", "label_names", "multi_label", "predicts_number", "recommends", "version"]
    AGGREGATOR_FIELD_NUMBER: _ClassVar[int]
    DIMENSION_FIELD_NUMBER: _ClassVar[int]
    EVENT_KINDS_FIELD_NUMBER: _ClassVar[int]
    FANOUTS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    LABEL_NAMES_FIELD_NUMBER: _ClassVar[int]
    MULTI_LABEL_FIELD_NUMBER: _ClassVar[int]
    PREDICTS_NUMBER_FIELD_NUMBER: _ClassVar[int]
    RECOMMENDS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    aggregator: str
    dimension: int
    event_kinds: _containers.RepeatedScalarFieldContainer[str]
    fanouts: _containers.RepeatedScalarFieldContainer[int]
    id: str
    keep: float
    label_names: _containers.RepeatedScalarFieldContainer[str]
    multi_label: bool
    predicts_number: bool
    recommends: str
    version: int
    def __init__(self, version: _Optional[int] = ..., id: _Optional[str] = ..., dimension: _Optional[int] = ..., aggregator: _Optional[str] = ..., fanouts: _Optional[_Iterable[int]] = ..., label_names: _Optional[_Iterable[str]] = ..., multi_label: bool = ..., predicts_number: bool = ..., recommends: _Optional[str] = ..., keep: _Optional[float] = ..., event_kinds: _Optional[_Iterable[str]] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ["features", "id", "links", "neighbor_ids", "neighbor_weights", "time", "values"]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOR_IDS_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOR_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    features: _containers.RepeatedScalarFieldContainer[float]
    id: str
    links: _containers.RepeatedCompositeFieldContainer[Links]
    neighbor_ids: _containers.RepeatedScalarFieldContainer[str]
    neighbor_weights: _containers.RepeatedScalarFieldContainer[float]
    time: str
    values: _containers.RepeatedCompositeFieldContainer[Value]
    def __init__(self, id: _Optional[str] = ..., features: _Optional[_Iterable[float]] = ..., neighbor_ids: _Optional[_Iterable[str]] = ..., neighbor_weights: _Optional[_Iterable[float]] = ..., values: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., time: _Optional[str] = ..., links: _Optional[_Iterable[_Union[Links, _Mapping]]] = ...) -> None: ...

class PredictRequest(_message.Message):
    __slots__ = ["as_of", "context_edges", "context_nodes", "explain", "model_version", "nodes", "skip_unknown_neighbors", "skip_unknown_nodes"]
    AS_OF_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_EDGES_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_NODES_FIELD_NUMBER: _ClassVar[int]
    EXPLAIN_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    SKIP_UNKNOWN_NEIGHBORS_FIELD_NUMBER: _ClassVar[int]
    SKIP_UNKNOWN_NODES_FIELD_NUMBER: _ClassVar[int]
    as_of: str
    context_edges: _containers.RepeatedCompositeFieldContainer[Edge]
    context_nodes: _containers.RepeatedCompositeFieldContainer[Node]
    explain: bool
    model_version: int
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    skip_unknown_neighbors: bool
    skip_unknown_nodes: bool
    def __init__(self, nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., skip_unknown_neighbors: bool = ..., context_nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., context_edges: _Optional[_Iterable[_Union[Edge, _Mapping]]] = ..., model_version: _Optional[int] = ..., skip_unknown_nodes: bool = ..., explain: bool = ..., as_of: _Optional[str] = ...) -> None: ...

class PredictResponse(_message.Message):
    __slots__ = ["as_of", "graph_version", "is_as_of_clock", "label_names", "model_id", "model_version", "predictions"]
    AS_OF_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    IS_AS_OF_CLOCK_FIELD_NUMBER: _ClassVar[int]
    LABEL_NAMES_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    PREDICTIONS_FIELD_NUMBER: _ClassVar[int]
    as_of: str
    graph_version: str
    is_as_of_clock: bool
    label_names: _containers.RepeatedScalarFieldContainer[str]
    model_id: str
    model_version: int
    predictions: _containers.RepeatedCompositeFieldContainer[Prediction]
    def __init__(self, predictions: _Optional[_Iterable[_Union[Prediction, _Mapping]]] = ..., model_version: _Optional[int] = ..., graph_version: _Optional[str] = ..., model_id: _Optional[str] = ..., label_names: _Optional[_Iterable[str]] = ..., as_of: _Optional[str] = ..., is_as_of_clock: bool = ...) -> None: ...

class Prediction(_message.Message):
    __slots__ = ["as_of", "columns", "explained_label", "id", "labels", "neighbors", "number", "probabilities", "relations", "skipped_neighbor_count", "skipped_neighbor_ids", "unknown"]
    AS_OF_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    EXPLAINED_LABEL_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    NEIGHBORS_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    RELATIONS_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_NEIGHBOR_COUNT_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_NEIGHBOR_IDS_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    as_of: str
    columns: _containers.RepeatedCompositeFieldContainer[Reason]
    explained_label: str
    id: str
    labels: _containers.RepeatedScalarFieldContainer[str]
    neighbors: _containers.RepeatedCompositeFieldContainer[Reason]
    number: float
    probabilities: _containers.RepeatedScalarFieldContainer[float]
    relations: _containers.RepeatedCompositeFieldContainer[Reason]
    skipped_neighbor_count: int
    skipped_neighbor_ids: _containers.RepeatedScalarFieldContainer[str]
    unknown: bool
    def __init__(self, id: _Optional[str] = ..., probabilities: _Optional[_Iterable[float]] = ..., skipped_neighbor_count: _Optional[int] = ..., skipped_neighbor_ids: _Optional[_Iterable[str]] = ..., unknown: bool = ..., labels: _Optional[_Iterable[str]] = ..., explained_label: _Optional[str] = ..., columns: _Optional[_Iterable[_Union[Reason, _Mapping]]] = ..., neighbors: _Optional[_Iterable[_Union[Reason, _Mapping]]] = ..., relations: _Optional[_Iterable[_Union[Reason, _Mapping]]] = ..., number: _Optional[float] = ..., as_of: _Optional[str] = ...) -> None: ...

class Reason(_message.Message):
    __slots__ = ["effect", "name"]
    EFFECT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    effect: float
    name: str
    def __init__(self, name: _Optional[str] = ..., effect: _Optional[float] = ...) -> None: ...

class RelationInfo(_message.Message):
    __slots__ = ["directed", "key_column", "key_columns", "name", "source_kind", "target_kind", "timed"]
    DIRECTED_FIELD_NUMBER: _ClassVar[int]
    KEY_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    KEY_COLUMN_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_KIND_FIELD_NUMBER: _ClassVar[int]
    TARGET_KIND_FIELD_NUMBER: _ClassVar[int]
    TIMED_FIELD_NUMBER: _ClassVar[int]
    directed: bool
    key_column: str
    key_columns: _containers.RepeatedScalarFieldContainer[str]
    name: str
    source_kind: str
    target_kind: str
    timed: bool
    def __init__(self, name: _Optional[str] = ..., source_kind: _Optional[str] = ..., target_kind: _Optional[str] = ..., directed: bool = ..., timed: bool = ..., key_column: _Optional[str] = ..., key_columns: _Optional[_Iterable[str]] = ...) -> None: ...

class Sample(_message.Message):
    __slots__ = ["hop", "neighbor_ids", "node_id", "relation"]
    HOP_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOR_IDS_FIELD_NUMBER: _ClassVar[int]
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    RELATION_FIELD_NUMBER: _ClassVar[int]
    hop: int
    neighbor_ids: _containers.RepeatedScalarFieldContainer[str]
    node_id: str
    relation: str
    def __init__(self, hop: _Optional[int] = ..., node_id: _Optional[str] = ..., neighbor_ids: _Optional[_Iterable[str]] = ..., relation: _Optional[str] = ...) -> None: ...

class Schema(_message.Message):
    __slots__ = ["half_life", "kinds", "newest_time", "relations"]
    HALF_LIFE_FIELD_NUMBER: _ClassVar[int]
    KINDS_FIELD_NUMBER: _ClassVar[int]
    NEWEST_TIME_FIELD_NUMBER: _ClassVar[int]
    RELATIONS_FIELD_NUMBER: _ClassVar[int]
    half_life: float
    kinds: _containers.RepeatedCompositeFieldContainer[KindInfo]
    newest_time: str
    relations: _containers.RepeatedCompositeFieldContainer[RelationInfo]
    def __init__(self, kinds: _Optional[_Iterable[_Union[KindInfo, _Mapping]]] = ..., relations: _Optional[_Iterable[_Union[RelationInfo, _Mapping]]] = ..., newest_time: _Optional[str] = ..., half_life: _Optional[float] = ...) -> None: ...

class ScoreLinksRequest(_message.Message):
    __slots__ = ["as_of", "context_edges", "context_nodes", "model_version", "nodes", "skip_unknown_neighbors", "skip_unknown_nodes", "targets"]
    AS_OF_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_EDGES_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_NODES_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    SKIP_UNKNOWN_NEIGHBORS_FIELD_NUMBER: _ClassVar[int]
    SKIP_UNKNOWN_NODES_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    as_of: str
    context_edges: _containers.RepeatedCompositeFieldContainer[Edge]
    context_nodes: _containers.RepeatedCompositeFieldContainer[Node]
    model_version: int
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    skip_unknown_neighbors: bool
    skip_unknown_nodes: bool
    targets: _containers.RepeatedCompositeFieldContainer[Node]
    def __init__(self, nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., skip_unknown_neighbors: bool = ..., context_nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., context_edges: _Optional[_Iterable[_Union[Edge, _Mapping]]] = ..., model_version: _Optional[int] = ..., skip_unknown_nodes: bool = ..., targets: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., as_of: _Optional[str] = ...) -> None: ...

class ScoreLinksResponse(_message.Message):
    __slots__ = ["as_of", "graph_version", "is_as_of_clock", "model_id", "model_version", "scores"]
    AS_OF_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    IS_AS_OF_CLOCK_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    as_of: str
    graph_version: str
    is_as_of_clock: bool
    model_id: str
    model_version: int
    scores: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, scores: _Optional[_Iterable[float]] = ..., model_version: _Optional[int] = ..., graph_version: _Optional[str] = ..., model_id: _Optional[str] = ..., as_of: _Optional[str] = ..., is_as_of_clock: bool = ...) -> None: ...

class SearchRequest(_message.Message):
    __slots__ = ["as_of", "context_edges", "context_nodes", "exclude_ids", "exclude_neighbors", "filters", "id_prefix", "k", "kind", "model_version", "new_items", "nodes", "skip_unknown_neighbors", "skip_unknown_nodes"]
    AS_OF_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_EDGES_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_NODES_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_IDS_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_NEIGHBORS_FIELD_NUMBER: _ClassVar[int]
    FILTERS_FIELD_NUMBER: _ClassVar[int]
    ID_PREFIX_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    NEW_ITEMS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    SKIP_UNKNOWN_NEIGHBORS_FIELD_NUMBER: _ClassVar[int]
    SKIP_UNKNOWN_NODES_FIELD_NUMBER: _ClassVar[int]
    as_of: str
    context_edges: _containers.RepeatedCompositeFieldContainer[Edge]
    context_nodes: _containers.RepeatedCompositeFieldContainer[Node]
    exclude_ids: _containers.RepeatedScalarFieldContainer[str]
    exclude_neighbors: bool
    filters: _containers.RepeatedCompositeFieldContainer[Filter]
    id_prefix: str
    k: int
    kind: str
    model_version: int
    new_items: int
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    skip_unknown_neighbors: bool
    skip_unknown_nodes: bool
    def __init__(self, nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., skip_unknown_neighbors: bool = ..., context_nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., context_edges: _Optional[_Iterable[_Union[Edge, _Mapping]]] = ..., model_version: _Optional[int] = ..., skip_unknown_nodes: bool = ..., k: _Optional[int] = ..., exclude_neighbors: bool = ..., id_prefix: _Optional[str] = ..., kind: _Optional[str] = ..., exclude_ids: _Optional[_Iterable[str]] = ..., filters: _Optional[_Iterable[_Union[Filter, _Mapping]]] = ..., as_of: _Optional[str] = ..., new_items: _Optional[int] = ...) -> None: ...

class SearchResponse(_message.Message):
    __slots__ = ["as_of", "graph_version", "index_lag_seconds", "is_as_of_clock", "model_id", "model_version", "results"]
    AS_OF_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    INDEX_LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IS_AS_OF_CLOCK_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    as_of: str
    graph_version: str
    index_lag_seconds: float
    is_as_of_clock: bool
    model_id: str
    model_version: int
    results: _containers.RepeatedCompositeFieldContainer[SearchResult]
    def __init__(self, results: _Optional[_Iterable[_Union[SearchResult, _Mapping]]] = ..., model_version: _Optional[int] = ..., graph_version: _Optional[str] = ..., model_id: _Optional[str] = ..., index_lag_seconds: _Optional[float] = ..., as_of: _Optional[str] = ..., is_as_of_clock: bool = ...) -> None: ...

class SearchResult(_message.Message):
    __slots__ = ["as_of", "id", "matches", "skipped_neighbor_count", "skipped_neighbor_ids", "unknown"]
    AS_OF_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    MATCHES_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_NEIGHBOR_COUNT_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_NEIGHBOR_IDS_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    as_of: str
    id: str
    matches: _containers.RepeatedCompositeFieldContainer[Match]
    skipped_neighbor_count: int
    skipped_neighbor_ids: _containers.RepeatedScalarFieldContainer[str]
    unknown: bool
    def __init__(self, id: _Optional[str] = ..., matches: _Optional[_Iterable[_Union[Match, _Mapping]]] = ..., skipped_neighbor_count: _Optional[int] = ..., skipped_neighbor_ids: _Optional[_Iterable[str]] = ..., unknown: bool = ..., as_of: _Optional[str] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ["code", "details", "message"]
    CODE_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    details: _containers.RepeatedCompositeFieldContainer[StatusDetail]
    message: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., details: _Optional[_Iterable[_Union[StatusDetail, _Mapping]]] = ...) -> None: ...

class StatusDetail(_message.Message):
    __slots__ = ["type_url", "value"]
    TYPE_URL_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    type_url: str
    value: bytes
    def __init__(self, type_url: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...

class StoredNode(_message.Message):
    __slots__ = ["degree", "features", "id", "links", "neighbor_ids", "neighbor_weights", "time", "unknown", "values"]
    DEGREE_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOR_IDS_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOR_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    degree: int
    features: _containers.RepeatedScalarFieldContainer[float]
    id: str
    links: _containers.RepeatedCompositeFieldContainer[Links]
    neighbor_ids: _containers.RepeatedScalarFieldContainer[str]
    neighbor_weights: _containers.RepeatedScalarFieldContainer[float]
    time: str
    unknown: bool
    values: _containers.RepeatedCompositeFieldContainer[Value]
    def __init__(self, id: _Optional[str] = ..., features: _Optional[_Iterable[float]] = ..., neighbor_ids: _Optional[_Iterable[str]] = ..., neighbor_weights: _Optional[_Iterable[float]] = ..., degree: _Optional[int] = ..., unknown: bool = ..., values: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., time: _Optional[str] = ..., links: _Optional[_Iterable[_Union[Links, _Mapping]]] = ...) -> None: ...

class StreamRequest(_message.Message):
    __slots__ = ["embed", "predict", "update"]
    EMBED_FIELD_NUMBER: _ClassVar[int]
    PREDICT_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    embed: EmbedRequest
    predict: PredictRequest
    update: UpdateGraphRequest
    def __init__(self, embed: _Optional[_Union[EmbedRequest, _Mapping]] = ..., predict: _Optional[_Union[PredictRequest, _Mapping]] = ..., update: _Optional[_Union[UpdateGraphRequest, _Mapping]] = ...) -> None: ...

class StreamResponse(_message.Message):
    __slots__ = ["embed", "error", "predict", "update"]
    EMBED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    PREDICT_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    embed: EmbedResponse
    error: Status
    predict: PredictResponse
    update: UpdateGraphResponse
    def __init__(self, embed: _Optional[_Union[EmbedResponse, _Mapping]] = ..., predict: _Optional[_Union[PredictResponse, _Mapping]] = ..., update: _Optional[_Union[UpdateGraphResponse, _Mapping]] = ..., error: _Optional[_Union[Status, _Mapping]] = ...) -> None: ...

class UpdateGraphRequest(_message.Message):
    __slots__ = ["erase", "remove_edges", "remove_node_ids", "remove_node_times", "request_id", "skip_unknown", "upsert_edges", "upsert_nodes"]
    ERASE_FIELD_NUMBER: _ClassVar[int]
    REMOVE_EDGES_FIELD_NUMBER: _ClassVar[int]
    REMOVE_NODE_IDS_FIELD_NUMBER: _ClassVar[int]
    REMOVE_NODE_TIMES_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SKIP_UNKNOWN_FIELD_NUMBER: _ClassVar[int]
    UPSERT_EDGES_FIELD_NUMBER: _ClassVar[int]
    UPSERT_NODES_FIELD_NUMBER: _ClassVar[int]
    erase: bool
    remove_edges: _containers.RepeatedCompositeFieldContainer[Edge]
    remove_node_ids: _containers.RepeatedScalarFieldContainer[str]
    remove_node_times: _containers.RepeatedScalarFieldContainer[str]
    request_id: str
    skip_unknown: bool
    upsert_edges: _containers.RepeatedCompositeFieldContainer[Edge]
    upsert_nodes: _containers.RepeatedCompositeFieldContainer[Node]
    def __init__(self, upsert_nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., upsert_edges: _Optional[_Iterable[_Union[Edge, _Mapping]]] = ..., remove_node_ids: _Optional[_Iterable[str]] = ..., remove_edges: _Optional[_Iterable[_Union[Edge, _Mapping]]] = ..., request_id: _Optional[str] = ..., skip_unknown: bool = ..., erase: bool = ..., remove_node_times: _Optional[_Iterable[str]] = ...) -> None: ...

class UpdateGraphResponse(_message.Message):
    __slots__ = ["edges_added", "edges_changed", "edges_late", "edges_removed", "graph_version", "nodes_added", "nodes_changed", "nodes_late", "nodes_removed", "skipped_edges", "skipped_node_ids"]
    EDGES_ADDED_FIELD_NUMBER: _ClassVar[int]
    EDGES_CHANGED_FIELD_NUMBER: _ClassVar[int]
    EDGES_LATE_FIELD_NUMBER: _ClassVar[int]
    EDGES_REMOVED_FIELD_NUMBER: _ClassVar[int]
    GRAPH_VERSION_FIELD_NUMBER: _ClassVar[int]
    NODES_ADDED_FIELD_NUMBER: _ClassVar[int]
    NODES_CHANGED_FIELD_NUMBER: _ClassVar[int]
    NODES_LATE_FIELD_NUMBER: _ClassVar[int]
    NODES_REMOVED_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_EDGES_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_NODE_IDS_FIELD_NUMBER: _ClassVar[int]
    edges_added: int
    edges_changed: int
    edges_late: int
    edges_removed: int
    graph_version: str
    nodes_added: int
    nodes_changed: int
    nodes_late: int
    nodes_removed: int
    skipped_edges: _containers.RepeatedCompositeFieldContainer[Edge]
    skipped_node_ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, graph_version: _Optional[str] = ..., skipped_node_ids: _Optional[_Iterable[str]] = ..., skipped_edges: _Optional[_Iterable[_Union[Edge, _Mapping]]] = ..., nodes_added: _Optional[int] = ..., nodes_changed: _Optional[int] = ..., nodes_removed: _Optional[int] = ..., edges_added: _Optional[int] = ..., edges_changed: _Optional[int] = ..., edges_removed: _Optional[int] = ..., nodes_late: _Optional[int] = ..., edges_late: _Optional[int] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ["flag", "items", "name", "number", "text", "vector"]
    FLAG_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    VECTOR_FIELD_NUMBER: _ClassVar[int]
    flag: bool
    items: Items
    name: str
    number: float
    text: str
    vector: Vector
    def __init__(self, name: _Optional[str] = ..., number: _Optional[float] = ..., text: _Optional[str] = ..., flag: bool = ..., items: _Optional[_Union[Items, _Mapping]] = ..., vector: _Optional[_Union[Vector, _Mapping]] = ...) -> None: ...

class Vector(_message.Message):
    __slots__ = ["numbers"]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    numbers: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, numbers: _Optional[_Iterable[float]] = ...) -> None: ...
