"""Converting the model formats of earlier releases. Each reader returns a spec, and the weights under current names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from sageserve_graph_store.schema import Kind, Schema, normalize_column_name
from sageserve_model_store.formats.current import (
    Fields,
    deserialize_classifier,
    deserialize_layer,
    deserialize_spec,
    deserialize_steps,
    serialize_spec,
)
from sageserve_model_store.layers.ops import get_weight_group
from sageserve_model_store.spec import TOKENS, VOCABULARY, ModelSpec


def convert_dense_model(
    fields: Fields, weights: Mapping[str, Any], provenance: Fields
) -> tuple[ModelSpec, dict[str, Any]]:
    """Formats 1 and 2, whose input is one vector. Format 2 adds the lists of steps."""
    layer_count = len(fields["layers"])
    layer_steps = fields.get("layer_steps", [[]] * layer_count)
    carried_widths = fields.get("carried_widths", [0] * layer_count)
    head = fields["classifier"]
    spec = ModelSpec(
        feature_width=fields["feature_width"],
        layers=tuple(
            deserialize_layer(layer | {"steps": steps, "carried_width": carried_width})
            for layer, steps, carried_width in zip(fields["layers"], layer_steps, carried_widths, strict=True)
        ),
        feature_names=tuple(fields["feature_names"]),
        directed=fields["directed"],
        after_scaling=fields["after_scaling"],
        classifier=head and deserialize_classifier(head | {"steps": fields.get("classifier_steps")}),
        encoder=deserialize_steps(fields.get("encoder_steps", ())),
    )
    return spec, dict(weights)


def convert_record_model(
    fields: Fields, weights: Mapping[str, Any], provenance: Fields
) -> tuple[ModelSpec, dict[str, Any]]:
    """Format 3, whose `means` matrices stack the self matrix on the neighbours' matrices."""
    spec = _convert_record_spec(fields, provenance)
    converted = {name: value for name, value in weights.items() if name.startswith("classifier.")}
    if spec.token_count:
        converted |= {name: weights[name] for name in (TOKENS, VOCABULARY)}
    for number in range(len(spec.kinds)):
        groups = {
            prefix: dict(get_weight_group(weights, f"{stored}.{number}"))
            for prefix, stored in (
                ("scaling", "scaling"),
                ("encoder", "before_tokens"),
                ("after_tokens", "after_tokens"),
            )
        }
        for index, layer in enumerate(spec.layers):
            group = groups[f"layers.{index}"] = dict(get_weight_group(weights, f"layers.{index}.{number}"))
            # The rows for carried values are zeros.
            blocks = group.pop("means").reshape(-1, spec.state_widths[index], layer.output_width)[
                :, : layer.input_width
            ]
            group |= {"self": blocks[0], "neighbor": blocks[1:].reshape(-1, layer.output_width)}
        converted |= {
            f"{spec.get_group_name(prefix, number)}.{name}": np.ascontiguousarray(value)
            for prefix, group in groups.items()
            for name, value in group.items()
            if value.size
        }
    return spec, converted


def _convert_record_spec(fields: Fields, provenance: Fields) -> ModelSpec:
    """The keys that formats 3 and 4 have in common are read as they are, and newer ones take their defaults."""
    renamed = {"encoder": fields["before_tokens"], "layers": ()}
    spec = deserialize_spec(serialize_spec(ModelSpec(0, ())) | fields | renamed)
    width = spec.state_widths[0]
    layers = []
    for layer in fields["layers"]:
        added = {"input_width": width - layer["carried_width"], "hidden_width": 0, "relu": False, "normalize": "none"}
        layers.append(deserialize_layer(layer | added))
        width = layers[-1].state_width
    return replace(spec, layers=tuple(layers), event_kinds=_infer_event_kinds(spec.labelled_kinds, provenance))


def _infer_event_kinds(labelled_kinds: tuple[str, ...], provenance: Fields) -> tuple[str, ...]:
    """Format 3 does not record whether labels were at their rows' own times, or at those of a task's table.

    A timed kind counts if its table had the label column, or if its rows are pure events: every timed relation that it
    has is one of its own keys. Any other kind is answered as of the graph's clock, much as it was.
    """
    options = provenance.get("columns", {})
    if "schema" not in provenance or "task" in options:
        return ()
    schema = Schema.from_json(provenance["schema"])

    def is_event(kind: Kind) -> bool:
        if normalize_column_name(options.get("label_column", "label")) in map(normalize_column_name, kind.unused):
            return True
        relations = [each for each in schema.relations if each.timed and kind.name in (each.source, each.target)]
        return bool(relations) and all(each.key_column and each.target != kind.name for each in relations)

    return tuple(kind.name for kind in schema.kinds if kind.timed and kind.name in labelled_kinds and is_event(kind))
