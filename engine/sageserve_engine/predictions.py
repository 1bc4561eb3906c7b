"""Stored nodes' predictions as Arrow batches, equal to those of the Predict RPC."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from sageserve_engine.engine import Engine
from sageserve_graph_store.schema import Schema
from sageserve_graph_store.timestamps import SECOND
from sageserve_kernels.arrays import Floats
from sageserve_model_store.model import Model


def create_prediction_schema(model: Model, graph_schema: Schema) -> pa.Schema:
    """The columns are those of the client's `Predictions.to_columns`. Raises if the model has no classifier."""
    classifier = model.require_classifier()
    fields = [("id", pa.string())]
    if model.spec.predicts_number:
        fields.append(("number", pa.float32()))
    else:
        fields.append(("label", pa.list_(pa.string()) if classifier.multi_label else pa.string()))
        fields += [(f"p({label})", pa.float32()) for label in classifier.labels]
    if graph_schema.timed:
        fields.append(("as_of", pa.float64() if graph_schema.counted_time else pa.timestamp("us", "UTC")))
    return pa.schema(fields)


def select_predicted_nodes(model: Model, ids: list[bytes]) -> list[bytes]:
    """Return the ids of the kinds that the model was trained to predict for."""
    if not any(kinds := model.spec.labelled_kinds):
        return ids
    prefixes = tuple(f"{kind}:".encode() for kind in kinds)
    return [node_id for node_id in ids if node_id.startswith(prefixes)]


def iter_prediction_batches(engine: Engine, ids: list[bytes], as_of: str = "") -> Iterator[pa.RecordBatch]:
    """Yield batches of `create_prediction_schema`, in the order of `ids`. Skips other kinds and unknown ids."""
    model, graph_schema = engine.model, engine.graph.header.schema
    schema = create_prediction_schema(model, graph_schema)
    for page, answer in engine.answer_stored_nodes(select_predicted_nodes(model, ids), as_of, predicts=True):
        outputs = model.predict(answer.vectors, answer.summaries, answer.times)
        labels = [] if model.spec.predicts_number else [_decode_labels(model, outputs)]
        columns = [pa.array(page, pa.string()), *labels, *np.ascontiguousarray(outputs.T)]
        if graph_schema.timed:
            columns.append(answer.times / SECOND if graph_schema.counted_time else answer.times)
        batch = pa.record_batch(columns, schema)
        yield batch.filter(~answer.unknown_nodes) if answer.unknown_nodes.any() else batch


def _decode_labels(model: Model, probabilities: Floats) -> pa.Array:
    classifier, is_predicted = model.require_classifier(), model.decide(probabilities)
    names = pa.array(classifier.labels, pa.string()).take(is_predicted.nonzero()[1])
    if not classifier.multi_label:
        return names
    return pa.ListArray.from_arrays(np.append(0, is_predicted.sum(axis=1).cumsum()).astype(np.int32), names)
