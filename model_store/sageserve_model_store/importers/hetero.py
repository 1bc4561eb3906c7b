"""Models with a convolution for each type of edge: PyG's `to_hetero` and `HeteroConv`, and DGL's `HeteroGraphConv`.

Such a state dict is split into a homogeneous one for each kind. One form is then applied to all of them.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sageserve.errors import InvalidInputError, ModelError, quote
from sageserve_graph_store.schema import NUMERIC_TYPES, RelationDirection, Schema, format_names
from sageserve_kernels.arrays import Floats
from sageserve_model_store.heads.classifier import ClassifierSpec
from sageserve_model_store.importers.forms import Form, build_model
from sageserve_model_store.importers.state_dicts import Part, parse_parts
from sageserve_model_store.layers.ops import get_weight_group
from sageserve_model_store.model import Model
from sageserve_model_store.spec import ColumnSpec, KindSpec, ModelSpec, SideSpec

_EDGE_TYPE = re.compile(
    r"""(?P<layer>.*?)\.?(?:
        <(?P<pyg>[^>]+)>                  # HeteroConv
        | (?<![^.])(?P<joined>[^.]+__[^.]+__[^.]+)  # to_hetero
        | (?<![^.])mods\.(?P<dgl>[^.]+)
    )\.(?P<rest>.*)""",
    re.VERBOSE,
)


def is_hetero(state_dict: Mapping[str, Any]) -> bool:
    return any(map(_EDGE_TYPE.fullmatch, state_dict))


class _Convolution(NamedTuple):
    side: RelationDirection
    weights: dict[str, Floats]


class HeteroParts:
    def __init__(
        self, state_dict: Mapping[str, np.ndarray], schema: Schema, output_kinds: Sequence[str], library: str | None
    ) -> None:
        """`output_kinds` are the kinds that have outputs. `template` holds the parts of the one with the most."""
        self._schema = schema
        by_type = defaultdict[tuple[str, str], dict[str, np.ndarray]](dict)
        others = {}
        for key, value in state_dict.items():
            if matches := _EDGE_TYPE.fullmatch(key):
                edge_type = matches["pyg"] or matches["joined"] or matches["dgl"]
                by_type[matches["layer"], edge_type][f"conv.{matches['rest']}"] = value
            else:
                others[key] = value
        self._convolutions = defaultdict[str, list[_Convolution]](list)  # by layer
        for (layer, name), tensors in by_type.items():
            parts = parse_parts(tensors, library)
            if parts.others or "pool" in parts.convolutions[0].weights:
                raise InvalidInputError(
                    f"The convolution of {quote(name)} is not a bare SAGEConv with the aggregator mean or max."
                )
            self._convolutions[f"{layer}."].append(_Convolution(self._find_side(name), parts.convolutions[0].weights))
        # A placeholder for each layer lets `parse_parts` order them, and read the other parts.
        placeholder = next(iter(by_type.values()))
        placeholders = {
            layer + key.removeprefix("conv."): value
            for layer in self._convolutions
            for key, value in placeholder.items()
        }
        self._by_kind = [
            parse_parts(placeholders | self._select_kind_tensors(others, kind.name), library) for kind in schema.kinds
        ]
        self.kinds = tuple(map(self._create_kind_spec, range(len(schema.kinds))))
        self._template_kind = max(
            (schema.kind_numbers[kind] for kind in output_kinds), key=lambda kind: len(self._by_kind[kind].others)
        )
        self.width = self.kinds[self._template_kind].input_width
        own = self._by_kind[self._template_kind]
        self.template = own._replace(
            convolutions=[self._merge_convolutions(part.prefix, self._template_kind) for part in own.convolutions]
        )

    def build(self, form: Form, fanouts: Sequence[int | None], head: ClassifierSpec | None = None) -> Model:
        kind_models = [self._build_kind_model(form, number, fanouts, head) for number in range(len(self.kinds))]
        model = kind_models[self._template_kind]
        input_width = max(each.spec.layers[0].input_width for each in kind_models)
        spec = ModelSpec(
            0,
            (replace(model.spec.layers[0], input_width=input_width), *model.spec.layers[1:]),
            classifier=model.spec.classifier,
            encoder=model.spec.encoder,
            kinds=self.kinds,
            half_life=self._schema.half_life,
            labelled_kinds=(self.kinds[self._template_kind].name,) if head else (),
        )
        weights = {name: np.zeros(shape, np.float32) for name, shape in spec.compute_shapes().items()}
        weights |= {name: value for name, value in model.weights.items() if name.startswith("classifier.")}
        for number, own in enumerate(kind_models):
            weights[f"{spec.get_group_name('scaling', number)}.scale"] += 1
            group = spec.get_group_name("encoder", number)
            weights |= {f"{group}.{name}": w for name, w in get_weight_group(own.weights, "encoder").items()}
            for index, (part, layer) in enumerate(zip(self.template.convolutions, spec.layers)):
                provided = get_weight_group(own.weights, f"layers.{index}")
                group = spec.get_group_name(f"layers.{index}", number)
                weights |= {f"{group}.{name}": w for name, w in provided.items() if name not in ("self", "neighbor")}
                weights[f"{group}.self"][: len(provided["self"])] = provided["self"]
                incoming = self._list_incoming(part.prefix, number)
                for side, each in incoming:
                    if len(each["neighbor"]) > layer.input_width:
                        raise ModelError("A convolution takes more values than its sources have.")
                    block = weights[f"{group}.neighbor"][self._list_sides(number).index(side) * layer.input_width :]
                    block[: len(each["neighbor"])] += each["neighbor"] * _get_relation_weight(form, incoming)
        return Model(spec, weights)

    def _build_kind_model(
        self, form: Form, kind: int, fanouts: Sequence[int | None], head: ClassifierSpec | None
    ) -> Model:
        """Return the kind's own steps and self terms. A part that it lacks affects no output, and is zeros."""
        own = {part.prefix: part for part in self._by_kind[kind].others}
        layout = form.layout
        width = self.kinds[kind].input_width
        input_part = layout.encoder[0].part if layout.encoder else layout.hops[0].block.part

        def substitute_parts(item: Any) -> Any:
            if isinstance(item, tuple):
                items = list(map(substitute_parts, item))
                return type(item)(*items) if hasattr(item, "_fields") else tuple(items)
            if not isinstance(item, Part):
                return item
            input_width = width if item is input_part else item.input_width
            if item.kind == "convolution":
                return self._merge_convolutions(
                    item.prefix, kind, input_width, _get_relation_weight(form, self._list_incoming(item.prefix, kind))
                )
            shapes = {name: (input_width, *w.shape[1:]) if w.ndim == 2 else w.shape for name, w in item.weights.items()}
            zeros = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
            return own.get(item.prefix) or replace(item, weights=zeros, input_width=input_width)

        return build_model(form._replace(layout=substitute_parts(layout)), width, fanouts, head)

    def _merge_convolutions(self, layer: str, kind: int, input_width: int = 0, relation_weight: float = 1) -> Part:
        """Sum the self terms and the biases of all convolutions whose target is `kind`."""
        incoming = [weights for _, weights in self._list_incoming(layer, kind)]
        first = (incoming or [self._convolutions[layer][0].weights])[0]
        self_matrices = [weights["self"] for weights in incoming if "self" in weights]
        input_width = len(self_matrices[0]) if self_matrices else input_width or len(first["neighbor"])
        zeros = np.zeros((input_width, first["neighbor"].shape[1]), np.float32)
        bias = sum((weights["bias"] for weights in incoming if "bias" in weights), zeros[0])
        merged = {
            "self": sum(self_matrices, zeros) * np.float32(relation_weight),
            "neighbor": zeros,
            "bias": bias * np.float32(relation_weight),
        }
        return Part(layer, "convolution", merged, *zeros.shape)

    def _list_incoming(self, layer: str, kind: int) -> list[_Convolution]:
        return [each for each in self._convolutions[layer] if each.side.owner == kind]

    def _list_sides(self, kind: int) -> list[RelationDirection]:
        return sorted({side for layer in self._convolutions for side, _ in self._list_incoming(layer, kind)})

    def _create_kind_spec(self, number: int) -> KindSpec:
        schema = self._schema
        kind = self._schema.kinds[number]
        columns = (ColumnSpec(c.name, c.type, c.width or 1) for c in kind.columns if c.type in NUMERIC_TYPES)
        sides = (
            SideSpec(
                side.name,
                schema.kinds[side.neighbor].name,
                schema.symmetric[side.relation],
                schema.relations[side.relation].timed,
            )
            for side in self._list_sides(number)
        )
        return KindSpec(kind.name, tuple(columns), tuple(sides))

    def _select_kind_tensors(self, tensors: dict[str, np.ndarray], kind: str) -> dict[str, np.ndarray]:
        """Return the kind's tensors, with its name removed from their keys, and those that all kinds share."""
        kinds = {name.lower() for name in self._schema.kind_numbers}
        own = {}
        for key, value in tensors.items():
            steps = key.split(".")
            named = [step.lower() for step in steps[:-1] if step.lower() in kinds]
            if named and named[-1] != kind.lower():
                continue
            if named and len(steps) <= 2:  # the module has no name but its kind's
                own[f"own.{steps[-1]}"] = value
            else:
                own[".".join(step for step in steps if step.lower() not in named)] = value
        return own

    def _find_side(self, edge_type: str) -> RelationDirection:
        """Find a side by its relation's name, with rev_ for the other direction, or else by its two kinds."""
        schema = self._schema
        components = re.findall(r"'([^']*)'", edge_type) or re.split("___" if "___" in edge_type else "__", edge_type)
        name = "__".join(components[1:-1]) if len(components) > 2 else edge_type
        sides = [
            side
            for side in schema.sides
            if len(components) < 3
            or [schema.kinds[kind].name.lower() for kind in (side.neighbor, side.owner)]
            == [components[0].lower(), components[-1].lower()]
        ]
        named = [
            side
            for side in sides
            if schema.relations[side.relation].name in (name, name.removeprefix("rev_"), "_".join(components))
        ]
        matches = named or (sides if len(components) > 2 and len({side.relation for side in sides}) == 1 else [])
        if len(matches) > 1:
            is_reversed = name.startswith("rev_") and name not in schema.relation_numbers
            matches = [side for side in matches if side.number % 2 == is_reversed]
        if len(matches) != 1:
            raise InvalidInputError(
                f"The model's type of edge {quote(edge_type)} is none of the data's relations "
                f"({format_names(list(schema.relation_numbers))}), nor rev_ and one of them."
            )
        return matches[0]


def _get_relation_weight(form: Form, incoming: list[_Convolution]) -> float:
    return 1 / max(1, len(incoming)) if form.across_relations == "mean" else 1
