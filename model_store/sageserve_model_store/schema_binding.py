"""Matching a model to a graph's schema, by name. What only the graph has is ignored."""

import numpy as np

from sageserve.errors import InvalidInputError, ModelError, quote
from sageserve.features import find_feature_indices
from sageserve_graph_store.schema import Kind, Schema, format_names, normalize_column_name
from sageserve_kernels.arrays import Floats, Ints, Records
from sageserve_model_store.encoders import inputs
from sageserve_model_store.encoders.inputs import ColumnBinding, NodeInputs, Tokens
from sageserve_model_store.layers.ops import get_weight_group
from sageserve_model_store.layers.summaries import SIDE
from sageserve_model_store.model import Model
from sageserve_model_store.scaling import Scaling
from sageserve_model_store.spec import VOCABULARY, KindSpec, SideSpec

_REMEDY = "Load the data that the model was trained on, with the same options, or train a model on this graph's."
_NO_TOKENS = Tokens(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32), np.empty(0, np.int64))


class SchemaBinding:
    """Raises a ModelError if the model does not fit. Kinds have the model's numbers, unless said otherwise."""

    def __init__(self, model: Model, schema: Schema, max_fanout: int = 1) -> None:
        """`max_fanout` is the fanout of a layer that takes all neighbours."""
        self.model = model
        self.schema = schema
        spec = model.spec
        _require_same_input_type(model, schema)
        if spec.half_life != schema.half_life and any(side.timed for kind in spec.kinds for side in kind.sides):
            raise ModelError(
                f"`half_life` is {spec.half_life / 1e6:,g} s in the model and {schema.half_life / 1e6:,g} s in the "
                "graph. Give the same to both load and train."
            )
        for kind in spec.kinds:
            if kind.name not in schema.kind_numbers:
                known = format_names(list(schema.kind_numbers))
                raise ModelError(f"The model has the kind {quote(kind.name)}; this graph has {known}. {_REMEDY}")
        self._numbers = {kind.name: number for number, kind in enumerate(spec.kinds)}
        # Indexed by the graph's number for a kind: the model's, or -1.
        self.kinds: Ints = np.array([self._numbers.get(kind.name, -1) for kind in schema.kinds], np.int64)
        # The first reads dense rows, and the second the records of each kind.
        self.scaling = _bind_vector(model, schema) if schema.is_dense else None
        self.column_bindings = [] if schema.is_dense else list(map(self._bind_kind, range(len(spec.kinds))))
        # A table of [layer, kind, side].
        self.sides: Records = np.array(
            [self._build_side_table(layer.fanout or max_fanout) for layer in spec.layers], SIDE
        )

        # By kind: whether its nodes have times, and whether they are answered as of those.
        self.kind_times = (
            np.array([schema.kinds[schema.kind_numbers[kind.name]].timed for kind in spec.kinds]),
            np.array([kind.name in spec.event_kinds for kind in spec.kinds]),
        )
        # By relation, the number of the side at its sources; and by side number, whether the model samples it.
        self.source_sides: Ints = np.array(list(map(schema.get_source_side, range(len(schema.relations)))), np.int64)
        used = self.sides[0][self.sides[0]["fanout"] > 0]["number"]
        self.side_is_used = np.isin(np.arange(2 * len(schema.relations)), used)
        if spec.ranker and spec.ranker.reads_totals:
            relation = schema.relations[schema.relation_numbers[spec.recommends]]
            if not relation.accumulates:
                raise ModelError(
                    f"The model reads how often each pair of {quote(relation.name)} occurs, and this graph keeps only "
                    'the latest occurrence. Load the data again with `replace`, or train with repeats = "latest".'
                )

    def read_inputs(self, kind: int, nodes: NodeInputs) -> tuple[Floats, Tokens]:
        """Return the scaled numbers of nodes of one kind, and their tokens as rows of the vocabulary."""
        if self.scaling:
            numbers = self.scaling.apply(nodes.values)
            if not self.model.spec.token_count:
                return numbers, _NO_TOKENS
            tokens = inputs.create_id_tokens(inputs.compute_salt(""), nodes.hashes)
        else:
            numbers, tokens = inputs.read_inputs(self.column_bindings[kind], nodes)
        vocabulary = self.model.weights.get(VOCABULARY)
        return numbers, _NO_TOKENS if vocabulary is None else inputs.lookup_tokens(tokens, vocabulary)

    def _bind_kind(self, number: int) -> ColumnBinding:
        spec, schema = self.model.spec, self.schema
        kind = spec.kinds[number]
        scaling = get_weight_group(self.model.weights, spec.get_group_name("scaling", number))
        stored = schema.kinds[schema.kind_numbers[kind.name]]
        return bind_columns(kind, stored, scaling["center"], scaling["scale"], schema.counted_time, spec.folds_text)

    def _build_side_table(self, fanout: int) -> Records:
        kinds = self.model.spec.kinds
        table = np.zeros((len(kinds), max(len(kind.sides) for kind in kinds)), SIDE)
        for number, kind in enumerate(kinds):
            for index, side in enumerate(kind.sides):
                adjacency_index, side_number = self._find_side(kind, side)
                windows = np.zeros(SIDE["windows"].shape, np.int64)
                windows[: len(side.windows)] = side.windows
                table[number, index] = (
                    *(side_number, adjacency_index, self._numbers[side.neighbor]),
                    min(fanout, side.max_fanout or fanout),
                    *(side.timed, side.summarized, *self._describe_times(side_number)),
                    *(False, side.weight_exponent > 0, side.weight_exponent, len(side.windows), windows),
                )
            # New nodes link to a node by their own keys or else by another relation, and never by that node's keys.
            own = table[number, : len(kind.sides)]
            is_own_key = own["is_key"] & (own["number"] % 2 == 1)
            if not (is_own_key.all() or kind.summary_width or own["window_count"].any() or own["reads_weights"].any()):
                own["takes_insertions"][np.lexsort((~own["is_key"], is_own_key))[0]] = True
        return table

    def _describe_times(self, side_number: int) -> tuple[bool, bool, bool, bool]:
        """Return the side's `is_key` and the three flags after it. A timed key has the time of its source."""
        schema, relation = self.schema, self.schema.relations[side_number // 2]
        is_key = bool(relation.key_column)
        source, target = (schema.kinds[schema.kind_numbers[name]].timed for name in (relation.source, relation.target))
        source = source and not (is_key and relation.timed)
        owner, member = (source, target) if side_number % 2 else (target, source)
        return is_key, owner, member, relation.timed or source or target

    def _find_side(self, kind: KindSpec, required: SideSpec) -> tuple[int, int]:
        """Return the side's index among those that the kind has in the graph, and its number in the schema."""
        schema = self.schema
        for index, side in enumerate(schema.sides_by_kind[schema.kind_numbers[kind.name]]):
            if side.name == required.name and schema.kinds[side.neighbor].name == required.neighbor:
                if schema.relations[side.relation].timed != required.timed:
                    raise ModelError(f"The relation {quote(side.name)} has times in only one of the two. {_REMEDY}")
                if schema.is_dense or schema.symmetric[side.relation] == required.symmetric:
                    return index, side.number
        name = required.name.removeprefix("rev_")
        if name in schema.relation_numbers:
            raise ModelError(
                f"The relation {quote(name)} has another direction, or other kinds, in this graph. {_REMEDY}"
            )
        known = format_names(list(schema.relation_numbers))
        raise ModelError(f"The model has the relation {quote(name)}; this graph has {known}. {_REMEDY}")


def find_incompatibility(model: Model, schema: Schema) -> ModelError | None:
    """Return the error with which a server would refuse the model on this graph, if any."""
    try:
        SchemaBinding(model, schema)
    except ModelError as error:
        return error
    return None


def _require_same_input_type(model: Model, schema: Schema) -> None:
    if schema.is_dense and not model.spec.feature_width:
        raise ModelError(
            "The model takes kinds, relations or raw columns, and this graph is plain rows of numbers. Load the "
            "model's data with `typed` and `replace`, or train with `plain`."
        )
    if model.spec.feature_width and not schema.is_dense:
        raise ModelError(
            "The model takes plain rows of numbers, and this graph has kinds, relations or raw columns. Train a "
            "model on its data with `typed`, or load the same files with `plain` and `replace` to serve this one."
        )


def _bind_vector(model: Model, schema: Schema) -> Scaling:
    """Return the model's scaling, for features in the graph's order."""
    spec, column, directed = model.spec, schema.kinds[0].columns[0], schema.relations[0].directed
    remedy = "Use a model trained on this graph's data."
    if column.width != spec.feature_width:
        raise ModelError(f"The model takes {spec.feature_width} features; this graph has {column.width}. {remedy}")
    if spec.directed not in (None, directed):
        names = ("an undirected", "a directed")
        raise ModelError(
            f"The model was trained on {names[not directed]} graph; this is {names[directed]} one. "
            "Give `directed` to both load and train, or to neither."
        )
    if not column.element_names or spec.feature_names in ((), column.element_names):
        return model.scaling
    try:
        indices = np.array(find_feature_indices(spec.feature_names, column.element_names, "the graph"), np.float32)
    except InvalidInputError as error:
        raise ModelError(f"The model does not fit. {error} {remedy}") from None
    reordered = {"scaling.column": indices[model.weights["scaling.column"].astype(np.intp)]}
    return Scaling(model.weights | reordered, spec.after_scaling, spec.feature_width)


def bind_columns(
    kind: KindSpec, stored: Kind, center: Floats, scale: Floats, counted_time: bool, folds_text: bool
) -> ColumnBinding:
    columns = np.zeros(len(stored.columns), inputs.COLUMN)
    blank = np.zeros(kind.input_width, np.float32)
    numbers = {normalize_column_name(column.name): number for number, column in enumerate(stored.columns)}
    first = 0
    for column in kind.columns:
        number = numbers.get(normalize_column_name(column.name))
        stored_column = None if number is None else stored.columns[number]
        if not stored_column or stored_column.type != column.type or stored_column.width not in (0, column.width):
            actual = f"has a {stored_column.type}" if stored_column else "does not have it"
            if stored_column and stored_column.width:
                actual += f" of {stored_column.width}"
            raise ModelError(
                f"The model takes {quote(column.name)} as a {column.type}, and {stored.describe()} {actual}. {_REMEDY}"
            )
        limit = 1 if column.clipped else np.inf
        salt = inputs.compute_salt(kind.name, column.name)
        code = inputs.CODES[column.type]
        columns[number] = salt, code, first, column.width, limit, column.unit_length, column.flags_missing
        if column.median is not None:
            # Zeros would be the midpoint of every ramp, which no real value gives: a missing flag would be 0.5.
            own = slice(first, first + column.width)
            blank[own] = np.clip((column.median - center[own]) * scale[own], -limit, limit)
        first += column.width + column.flags_missing
        if column.flags_missing:
            blank[first - 1] = 1
    return ColumnBinding(
        columns, center.copy(), scale.copy(), blank, inputs.compute_salt(kind.name), not counted_time, folds_text
    )
