"""The JSON of a model's `aggregates` and `trees`, but for the steps."""

from typing import Any

from sageserve_model_store.aggregates.spec import FieldSpec, KeySpec, RowSpec, WindowAggregates
from sageserve_model_store.heads.trees import TreesSpec


def serialize_row(row: RowSpec) -> dict[str, Any]:
    return {
        "fields": list(map(_serialize_field, row.fields)),
        "keys": [{"side": key.side, "hashes": _format_hashes(key.hashes)} for key in row.keys],
        "predicted": row.is_predicted,
        "calendar": row.reads_calendar,
    }


def deserialize_row(fields: dict[str, Any]) -> RowSpec:
    return RowSpec(
        fields=tuple(map(_deserialize_field, fields["fields"])),
        keys=tuple(KeySpec(key["side"], _parse_hashes(key["hashes"])) for key in fields["keys"]),
        is_predicted=fields["predicted"],
        reads_calendar=fields["calendar"],
    )


def serialize_window(window: WindowAggregates) -> dict[str, Any]:
    return {
        "half_lives": window.half_lives,
        "counted_keys": window.counted_keys,
        "matched_keys": window.matched_keys,
        "compared_fields": window.compared_fields,
        "cadence": window.reads_cadence,
    }


def deserialize_window(fields: dict[str, Any]) -> WindowAggregates:
    return WindowAggregates(
        half_lives=tuple(fields["half_lives"]),
        counted_keys=tuple(fields["counted_keys"]),
        matched_keys=tuple(map(tuple, fields["matched_keys"])),
        compared_fields=tuple(map(tuple, fields["compared_fields"])),
        reads_cadence=fields.get("cadence", False),
    )


def serialize_trees(trees: TreesSpec) -> dict[str, Any]:
    return {
        "tree_count": trees.tree_count,
        "node_count": trees.node_count,
        "category_set_count": trees.category_set_count,
        "blend_weight": trees.blend_weight,
    }


def deserialize_trees(fields: dict[str, Any]) -> TreesSpec:
    return TreesSpec(fields["tree_count"], fields["node_count"], fields["category_set_count"], fields["blend_weight"])


def _serialize_field(field: FieldSpec) -> dict[str, Any]:
    return {
        "name": field.name,
        "type": field.type,
        "width": field.width,
        "tokens": _format_hashes(field.tokens),
        "aggregated": field.aggregated_count,
    }


def _deserialize_field(fields: dict[str, Any]) -> FieldSpec:
    return FieldSpec(
        fields["name"], fields["type"], fields["width"], _parse_hashes(fields["tokens"]), fields["aggregated"]
    )


def _format_hashes(hashes: tuple[int, ...]) -> str:
    """In hexadecimal, since many JSON parsers round 64-bit integers."""
    return " ".join(f"{each:x}" for each in hashes)


def _parse_hashes(text: str) -> tuple[int, ...]:
    return tuple(int(each, 16) for each in text.split())
