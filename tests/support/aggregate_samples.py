"""Random aggregates and trees for the model of `record_samples`."""

from dataclasses import replace

import numpy as np

from sageserve_kernels.ids import Ids
from sageserve_model_store.aggregates.layout import build_layout
from sageserve_model_store.aggregates.spec import AggregateSpec, FieldSpec, KeySpec, RowSpec, WindowAggregates
from sageserve_model_store.aggregates.windows import OWN_ANCHOR, WindowSpec
from sageserve_model_store.heads import trees
from sageserve_model_store.layers.steps import StepSpec
from sageserve_model_store.model import Model
from sageserve_model_store.spec import INPUT_COLUMNS, INPUT_KNOTS
from tests.support.record_reference import SECOND, compute_tokens
from tests.support.record_samples import ITEM_COLUMNS

USER, ITEM, ORDER = range(3)
HALF_LIVES = tuple(SECOND * seconds for seconds in (0.5, 2.0, 5.0, 20.0, 100.0))
CODED_COLOURS, FLAGGED_TAGS, CODED_BUYERS = ["red", "green", "blue"], ["old", "red"], ["user:2", "user:0"]


def hash_id(node):
    return int(Ids.from_list([node.encode()]).compute_hashes()[0])


def _compute_tokens(column, cells):
    """The first token of a row is that of its id."""
    return tuple(int(compute_tokens("item", ITEM_COLUMNS, "item:0", {column: cell})[1][0]) for cell in cells)


def add_random_aggregates(model, seed=0, blend_weight=0.4):
    """Return `model` with windows, a head that reads them, and one tree of a single split for each feature."""
    rng = np.random.default_rng(seed)
    item_fields = (
        FieldSpec("price", "number", aggregated_count=1),
        FieldSpec("colour", "category", 1, _compute_tokens("colour", CODED_COLOURS), aggregated_count=2),
        FieldSpec("tags", "list", 2, _compute_tokens("tags", [[tag] for tag in FLAGGED_TAGS]), aggregated_count=1),
        FieldSpec("shape", "vector", 3),
    )
    order_fields = (FieldSpec("Amount", "number", aggregated_count=1),)
    order_keys = (KeySpec(0, tuple(map(hash_id, CODED_BUYERS))),)
    rows = RowSpec(is_predicted=True), RowSpec(item_fields, (), True), RowSpec(order_fields, order_keys, True, True)
    windows = {
        WindowSpec(USER, OWN_ANCHOR, 0): WindowAggregates(HALF_LIVES, (1,), reads_cadence=True),  # a user's orders
        WindowSpec(USER, OWN_ANCHOR, 2): WindowAggregates(HALF_LIVES),  # the items that a user viewed
        WindowSpec(ORDER, 0, 0): WindowAggregates(HALF_LIVES, (1,), ((1, 1),), ((0, 0),), True),  # the buyer's orders
        WindowSpec(ORDER, 1, 2): WindowAggregates(HALF_LIVES),  # the users who viewed the item
    }
    spec = replace(model.spec, windows=tuple(windows), aggregates=AggregateSpec(rows, tuple(windows.values())))
    width, label_count = len(build_layout(spec).positions), len(spec.classifier.labels)
    steps = StepSpec("linear", 4), StepSpec("tanh"), StepSpec("linear", label_count)
    spec = replace(
        spec,
        aggregates=replace(spec.aggregates, width=width, input_count=width, steps=steps),
        trees=trees.TreesSpec(width, 3 * width, 0, blend_weight),
    )
    weights = {
        name: np.float32(rng.standard_normal(shape) / max(1, shape[0]) ** 0.5)
        for name, shape in spec.compute_shapes().items()
    }
    weights[INPUT_COLUMNS] = np.arange(width, dtype=np.int32)
    weights[INPUT_KNOTS] = np.float32(np.sort(np.sinh(8 * rng.standard_normal(weights[INPUT_KNOTS].shape))))
    roots = 3 * np.arange(width)
    weights[trees.ROOTS] = np.int32(np.column_stack([roots, rng.integers(label_count, size=width)]))
    weights[trees.NODES] = np.full((3 * width, 4), trees.LEAF, np.int32)
    weights[trees.NODES][roots, :3] = np.column_stack([np.arange(width), roots + 1, roots + 2])
    weights[trees.CATEGORY_SETS] = np.zeros((0, trees.CATEGORY_SET_BYTES), np.uint8)
    return Model(spec, weights | model.weights)
