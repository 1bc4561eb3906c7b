"""The JSON of model format 4. Its keys are independent of the attributes' names, since they decide a model's id."""

from collections.abc import Iterable
from typing import Any

from sageserve_model_store.aggregates.spec import AggregateSpec
from sageserve_model_store.aggregates.windows import WindowSpec
from sageserve_model_store.formats import aggregates as aggregate_format
from sageserve_model_store.heads.calibration import Calibration
from sageserve_model_store.heads.classifier import ClassifierSpec
from sageserve_model_store.layer import LayerSpec
from sageserve_model_store.layers.steps import StepSpec
from sageserve_model_store.ranking.spec import RankerSpec
from sageserve_model_store.spec import ColumnSpec, KindSpec, ModelSpec, SideSpec

MODEL_FORMAT = 4

type Fields = dict[str, Any]


def serialize_spec(spec: ModelSpec) -> Fields:
    return {
        "feature_width": spec.feature_width,
        "feature_names": spec.feature_names,
        "directed": spec.directed,
        "after_scaling": spec.after_scaling,
        "scaled_width": spec.scaled_width,
        "kinds": list(map(_serialize_kind, spec.kinds)),
        "encoder": _serialize_steps(spec.encoder),
        "after_tokens": _serialize_steps(spec.after_tokens),
        "token_count": spec.token_count,
        "folds_text": spec.folds_text,
        "layers": list(map(_serialize_layer, spec.layers)),
        "half_life": spec.half_life,
        "age_unit": spec.age_unit,
        "age_step": spec.age_step,
        "classifier": spec.classifier and _serialize_classifier(spec.classifier),
        "predicts_number": spec.predicts_number,
        "labelled_kinds": spec.labelled_kinds,
        "recommends": spec.recommends,
        "event_kinds": spec.event_kinds,
        "keep": spec.keep,
        "windows": [[window.kind, window.key, window.side] for window in spec.windows],
        "aggregates": spec.aggregates and _serialize_aggregates(spec.aggregates),
        "trees": spec.trees and aggregate_format.serialize_trees(spec.trees),
        "ranker": spec.ranker and _serialize_ranker(spec.ranker),
    }


def deserialize_spec(fields: Fields) -> ModelSpec:
    return ModelSpec(
        feature_width=fields["feature_width"],
        feature_names=tuple(fields["feature_names"]),
        directed=fields["directed"],
        after_scaling=fields["after_scaling"],
        scaled_width=fields["scaled_width"],
        kinds=tuple(map(_deserialize_kind, fields["kinds"])),
        encoder=deserialize_steps(fields["encoder"]),
        after_tokens=deserialize_steps(fields["after_tokens"]),
        token_count=fields["token_count"],
        folds_text=fields["folds_text"],
        layers=tuple(map(deserialize_layer, fields["layers"])),
        half_life=fields["half_life"],
        age_unit=fields["age_unit"],
        age_step=fields["age_step"],
        classifier=fields["classifier"] and deserialize_classifier(fields["classifier"]),
        predicts_number=fields["predicts_number"],
        labelled_kinds=tuple(fields["labelled_kinds"]),
        recommends=fields["recommends"],
        event_kinds=tuple(fields["event_kinds"]),
        keep=fields["keep"],
        windows=tuple(WindowSpec(kind, key, side) for kind, key, side in fields["windows"]),
        aggregates=fields["aggregates"] and _deserialize_aggregates(fields["aggregates"]),
        trees=fields["trees"] and aggregate_format.deserialize_trees(fields["trees"]),
        ranker=_deserialize_ranker(fields["ranker"]) if fields.get("ranker") else None,
    )


def _serialize_ranker(ranker: RankerSpec) -> Fields:
    return {
        "user_kind": ranker.user_kind,
        "user_side": ranker.user_side,
        "item_kind": ranker.item_kind,
        "item_side": ranker.item_side,
        "half_life": ranker.half_life,
        "reads_totals": ranker.reads_totals,
    }


def _deserialize_ranker(fields: Fields) -> RankerSpec:
    return RankerSpec(
        user_kind=fields["user_kind"],
        user_side=fields["user_side"],
        item_kind=fields["item_kind"],
        item_side=fields["item_side"],
        half_life=fields["half_life"],
        reads_totals=fields["reads_totals"],
    )


def _serialize_aggregates(aggregates: AggregateSpec) -> Fields:
    return {
        "rows": list(map(aggregate_format.serialize_row, aggregates.rows)),
        "windows": list(map(aggregate_format.serialize_window, aggregates.windows)),
        "width": aggregates.width,
        "input_count": aggregates.input_count,
        "steps": _serialize_steps(aggregates.steps),
    }


def _deserialize_aggregates(fields: Fields) -> AggregateSpec:
    return AggregateSpec(
        rows=tuple(map(aggregate_format.deserialize_row, fields["rows"])),
        windows=tuple(map(aggregate_format.deserialize_window, fields["windows"])),
        width=fields["width"],
        input_count=fields["input_count"],
        steps=deserialize_steps(fields["steps"]),
    )


def _serialize_kind(kind: KindSpec) -> Fields:
    return {
        "name": kind.name,
        "columns": list(map(_serialize_column, kind.columns)),
        "sides": list(map(_serialize_side, kind.sides)),
    }


def _deserialize_kind(fields: Fields) -> KindSpec:
    return KindSpec(
        name=fields["name"],
        columns=tuple(map(_deserialize_column, fields["columns"])),
        sides=tuple(map(_deserialize_side, fields["sides"])),
    )


def _serialize_column(column: ColumnSpec) -> Fields:
    return {
        "name": column.name,
        "type": column.type,
        "width": column.width,
        "clipped": column.clipped,
        "unit_length": column.unit_length,
        "flags_missing": column.flags_missing,
        "median": column.median,
    }


def _deserialize_column(fields: Fields) -> ColumnSpec:
    return ColumnSpec(
        name=fields["name"],
        type=fields["type"],
        width=fields["width"],
        clipped=fields["clipped"],
        unit_length=fields["unit_length"],
        flags_missing=fields["flags_missing"],
        median=fields.get("median"),  # format 3 leaves a null out
    )


def _serialize_side(side: SideSpec) -> Fields:
    return {
        "name": side.name,
        "neighbor": side.neighbor,
        "symmetric": side.symmetric,
        "timed": side.timed,
        "most": side.max_fanout,
        "summarized": side.summarized,
        "windows": side.windows,
        "weight_exponent": side.weight_exponent,
    }


def _deserialize_side(fields: Fields) -> SideSpec:
    return SideSpec(
        name=fields["name"],
        neighbor=fields["neighbor"],
        symmetric=fields["symmetric"],
        timed=fields["timed"],
        max_fanout=fields["most"],
        summarized=fields["summarized"],
        windows=tuple(fields["windows"]),
        weight_exponent=fields.get("weight_exponent", 0.0),  # format 3 has none
    )


def _serialize_layer(layer: LayerSpec) -> Fields:
    return {
        "aggregator": layer.aggregator,
        "input_width": layer.input_width,
        "output_width": layer.output_width,
        "fanout": layer.fanout,
        "hidden_width": layer.hidden_width,
        "relu": layer.relu,
        "normalize": layer.normalize,
        "steps": _serialize_steps(layer.steps),
        "carried_width": layer.carried_width,
    }


def deserialize_layer(fields: Fields) -> LayerSpec:
    return LayerSpec(
        aggregator=fields["aggregator"],
        input_width=fields["input_width"],
        output_width=fields["output_width"],
        fanout=fields["fanout"],
        hidden_width=fields["hidden_width"],
        relu=fields["relu"],
        normalize=fields["normalize"],
        steps=deserialize_steps(fields["steps"]),
        carried_width=fields["carried_width"],
    )


def _serialize_classifier(classifier: ClassifierSpec) -> Fields:
    return {
        "labels": classifier.labels,
        "multi_label": classifier.multi_label,
        "hidden_width": classifier.hidden_width,
        "steps": None if classifier.steps is None else _serialize_steps(classifier.steps),
        **({"calibration": _serialize_calibration(classifier.calibration)} if classifier.calibration else {}),
    }


def _serialize_calibration(calibration: Calibration) -> Fields:
    return {"scales": calibration.scales, "biases": calibration.biases, "class_weights": calibration.class_weights}


def _deserialize_calibration(fields: Fields) -> Calibration:
    return Calibration(tuple(fields["scales"]), tuple(fields["biases"]), tuple(fields["class_weights"]))


def deserialize_classifier(fields: Fields) -> ClassifierSpec:
    return ClassifierSpec(
        labels=tuple(fields["labels"]),
        multi_label=fields["multi_label"],
        hidden_width=fields["hidden_width"],
        steps=None if fields["steps"] is None else deserialize_steps(fields["steps"]),
        calibration=_deserialize_calibration(fields["calibration"]) if "calibration" in fields else None,
    )


def _serialize_steps(steps: Iterable[StepSpec]) -> list[Fields]:
    return [{"name": step.name, "width": step.width, "slope": step.slope} for step in steps]


def deserialize_steps(steps: Iterable[Fields]) -> tuple[StepSpec, ...]:
    return tuple(StepSpec(name=step["name"], width=step["width"], slope=step["slope"]) for step in steps)
