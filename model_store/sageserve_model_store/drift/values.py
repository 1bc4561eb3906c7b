"""Nodes' columns and a model's scores, in one tabular form that histograms.py counts."""

from typing import NamedTuple

import numpy as np

from sageserve.features import find_feature_indices
from sageserve_graph_store.schema import Schema, normalize_column_name
from sageserve_kernels.arrays import Flags, Floats, Hashes, Ints
from sageserve_model_store.encoders.inputs import NodeInputs
from sageserve_model_store.encoders.raw_inputs import decode_raw_inputs
from sageserve_model_store.model import Model
from sageserve_model_store.spec import VOCABULARY, KindSpec

_MAX_DENSE_FEATURES = 4096
_MAX_ELEMENTS_PER_VECTOR = 32
_TOKEN_TYPES = ("category", "list", "text")
_NO_INDICES, _NO_TOKENS = np.empty(0, np.int64), np.empty(0, np.uint64)


class Group(NamedTuple):
    """Columns that are observed together: those of one kind, or the scores of one RPC."""

    is_scores: bool
    name: str  # the kind's or the RPC's


PREDICTIONS = Group(True, "Predict")


class Values(NamedTuple):
    """N rows of C columns. Each number and each column of tokens gets a histogram, so a vector gets several."""

    names: tuple[str, ...]  # (C,)
    types: tuple[str, ...]  # (C,)
    is_missing: Flags  # (N, C)
    numbers: Floats  # (N, number_count), with NaN for a missing cell
    number_columns: Ints  # (number_count,): the column of each
    token_columns: Ints = _NO_INDICES  # the columns that hold tokens
    tokens: Hashes = _NO_TOKENS
    token_sources: Ints = _NO_INDICES  # for each token, an index into `token_columns`
    is_token_unseen: Flags = np.empty(0, np.bool_)  # whether it is outside the model's vocabulary


def read_columns(model: Model, schema: Schema, kind: KindSpec, nodes: NodeInputs) -> Values:
    """Return the columns that the model reads of `nodes`, which are all of `kind`. The model must fit `schema`."""
    if schema.is_dense:
        return _read_features(model, schema, nodes.values)
    stored = schema.kinds[schema.kind_numbers[kind.name]]
    blocks, tokens = decode_raw_inputs(stored, nodes, folds_text=model.spec.folds_text)
    stored_indices = {normalize_column_name(column.name): index for index, column in enumerate(stored.columns)}
    number_blocks = [np.empty((len(nodes.hashes), 0), np.float32)]
    number_columns, token_columns = list[int](), list[int]()
    is_missing = np.empty((len(nodes.hashes), len(kind.columns)), np.bool_)
    # By the graph's column. The two last entries are for FROM_TIME and FROM_ID, which are negative.
    sources = np.full(len(stored.columns) + 2, -1)
    for index, column in enumerate(kind.columns):
        block = blocks[stored_index := stored_indices[normalize_column_name(column.name)]]
        is_missing[:, index] = np.isnan(block[:, 0])
        if column.type in _TOKEN_TYPES:
            sources[stored_index] = len(token_columns)
            token_columns.append(index)
        else:
            number_blocks.append(block[:, _select_evenly(block.shape[1], _MAX_ELEMENTS_PER_VECTOR)])
            number_columns += [index] * number_blocks[-1].shape[1]
    is_used = sources[tokens.columns] >= 0
    return Values(
        tuple(column.name for column in kind.columns),
        tuple(column.type for column in kind.columns),
        is_missing,
        np.concatenate(number_blocks, axis=1),
        np.array(number_columns, np.int64),
        np.array(token_columns, np.int64),
        tokens.values[is_used],
        sources[tokens.columns[is_used]],
        _mask_unseen_tokens(tokens.values[is_used], model.weights.get(VOCABULARY, _NO_TOKENS)),
    )


def read_predictions(model: Model, outputs: Floats) -> Values:
    """`outputs` are from `model.predict`. The result has one number, and with over two labels the predicted ones."""
    classifier = model.require_classifier()
    if model.spec.predicts_number:
        return read_scores("number", outputs[:, 0])
    if len(classifier.labels) == 2 and not classifier.multi_label:
        positive_label = model.provenance.get("positive_label", classifier.labels[1])
        return read_scores("probability", outputs[:, classifier.labels.index(positive_label)])
    labels = model.decide(outputs).nonzero()[1]
    return read_scores("top_probability", outputs.max(axis=1))._replace(
        names=("top_probability", "label"),
        types=("number", "category"),
        is_missing=np.zeros((len(outputs), 2), np.bool_),
        token_columns=np.array([1]),
        tokens=labels.astype(np.uint64) + 1,
        token_sources=np.zeros(len(labels), np.int64),
        is_token_unseen=np.zeros(len(labels), np.bool_),
    )


def read_scores(name: str, scores: Floats) -> Values:
    return _wrap_numbers((name,), scores[:, None])


def _read_features(model: Model, schema: Schema, features: Floats) -> Values:
    """Each feature of a dense graph is a column, in the model's order."""
    model_names, graph_names = model.spec.feature_names, schema.kinds[0].columns[0].element_names
    indices = np.arange(model.spec.feature_width)
    if model_names and graph_names and model_names != graph_names:
        indices = np.array(find_feature_indices(model_names, graph_names, "the graph"))
    selected = _select_evenly(len(indices), _MAX_DENSE_FEATURES)
    names = model_names or graph_names or indices
    return _wrap_numbers(tuple(str(names[index]) for index in selected.tolist()), features[:, indices[selected]])


def _wrap_numbers(names: tuple[str, ...], numbers: Floats) -> Values:
    return Values(names, ("number",) * len(names), np.zeros(numbers.shape, np.bool_), numbers, np.arange(len(names)))


def _select_evenly(count: int, max_count: int) -> Ints:
    return np.arange(min(count, max_count)) * count // min(count, max_count)


def _mask_unseen_tokens(tokens: Hashes, vocabulary: Hashes) -> Flags:
    return np.asarray(vocabulary.searchsorted(tokens) == vocabulary.searchsorted(tokens, "right"))
