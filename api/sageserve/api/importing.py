"""Importing a model that PyG or DGL trained. Its outputs on a graph determine what its state dict omits."""

import inspect
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TypedDict, Unpack

import numpy as np

from sageserve.api.data import Graph, GraphLike, as_graph
from sageserve.api.datasets import read_dataset
from sageserve.api.defaults import DEFAULT_MODELS
from sageserve.api.published import Published
from sageserve.api.watching import VISIBLE, Watcher
from sageserve.errors import InvalidInputError, quote
from sageserve_graph_store.schema import format_names
from sageserve_kernels.locations import LocationLike
from sageserve_model_store.heads.classifier import ClassifierSpec
from sageserve_model_store.importers import state_dicts
from sageserve_model_store.importers.forms import CHOICES, Form, build_model
from sageserve_model_store.importers.hetero import HeteroParts, is_hetero
from sageserve_model_store.importers.layouts import iter_layouts
from sageserve_model_store.importers.state_dicts import Parts
from sageserve_model_store.model import Model
from sageserve_model_store.versions import ModelStore
from sageserve_tables.dataset import Dataset
from sageserve_tables.options import DataOptions
from sageserve_tables.readers.array_formats import read_array
from sageserve_training.matching import TOLERANCE, Choices, Matcher, compute_relative_errors

_MAX_LAYOUTS = 20_000
_HEAD_NAME_PATTERN = re.compile("head|classif|cls", re.IGNORECASE)
_OUTPUTS_HINT = """Save the model's own outputs where PyTorch is installed, with a row for each row of the node table:
  import numpy, torch
  with torch.no_grad():
      numpy.save("outputs.npy", model.eval()(x, edge_index).cpu().numpy())  # in DGL: model.eval()(graph, x)"""


type _Search = tuple[Matcher, Parts, Choices]


class Importing(TypedDict, total=False):
    """The options of `sageserve import-model`. From `library` on, one that is omitted or None is searched for."""

    fanouts: Sequence[int | None] | None
    labels: Sequence[str] | None
    multi_label: bool
    library: str | None
    aggregator: str | None
    normalize: bool | None
    self_loops: bool | None
    activation: str | None
    last_activation: bool | None
    residual: str | None
    jumping_knowledge: str | None


def import_model(
    file: str | Path | Mapping[str, np.ndarray],
    models: LocationLike = DEFAULT_MODELS,
    *,
    data: GraphLike | None = None,
    outputs: str | Path | np.ndarray | Mapping[str, np.ndarray] | None = None,
    unchecked: bool = False,
    watcher: Watcher = VISIBLE,
    **options: Unpack[Importing],
) -> Published:
    """Publish a state dict as the next version, in the form in which it gives `outputs` on `data`."""
    if unknown := options.keys() - Importing.__annotations__.keys():
        raise TypeError(f"Unexpected keyword argument {min(unknown)!r}")
    state_dict = file if isinstance(file, Mapping) else state_dicts.read_state_dict(Path(file))
    model: Model
    if data is not None and outputs is not None:
        prepare_search = _prepare_heterogeneous_search if is_hetero(state_dict) else _prepare_homogeneous_search
        matcher, parts, choices = prepare_search(state_dict, as_graph(data), _read_outputs(outputs), options, watcher)
        model = _find_matching_model(matcher, parts, choices, options, watcher)
    elif data is None and outputs is None and unchecked and not is_hetero(state_dict):
        model = _build_unchecked(parts := state_dicts.parse_parts(state_dict, options.get("library")), options)
    else:
        raise InvalidInputError(
            "A state dict does not record activations, residuals or self-loops, so an import is checked. Give a graph "
            f"as `data` and the model's output on it as `outputs`, or set `unchecked`. {_OUTPUTS_HINT}"
        )
    model.provenance.update(
        {"imported_from": parts.library} | ({} if file is state_dict else {"file": Path(str(file)).name})
    )
    versions = ModelStore(models)
    return Published(versions.publish(model), model, versions)


def import_torch(
    module: Any,
    data: Any,
    models: LocationLike = DEFAULT_MODELS,
    *,
    watcher: Watcher = VISIBLE,
    **options: Unpack[Importing],
) -> Published:
    """Import a live PyG module, which takes `(x, edge_index)`, those two by kind, or else the data object."""
    import torch

    was_training = module.training
    takes_data_whole = len(inspect.signature(module.forward).parameters) == 1
    try:
        with torch.no_grad():
            fields = ("x_dict", "edge_index_dict") if hasattr(data, "node_types") else ("x", "edge_index")
            outputs = module.eval()(*([data] if takes_data_whole else (getattr(data, name) for name in fields)))
    finally:
        module.train(was_training)
    state_dict = {key: tensor.float().cpu().numpy() for key, tensor in module.state_dict().items()}
    graph = Graph.from_pyg(data)
    if isinstance(outputs, Mapping):
        saved_outputs = {kind: rows.float().cpu().numpy() for kind, rows in outputs.items() if rows is not None}
    else:
        saved_outputs = outputs.float().cpu().numpy()
    return import_model(state_dict, models, data=graph, outputs=saved_outputs, watcher=watcher, **options)


def describe_model(model: Model) -> list[str]:
    """Return a line for each stage of the model, in order."""

    def format_steps(steps: Sequence[Any]) -> list[str]:
        return [f"{step.name} {step.slope or step.width or ''}".strip() for step in steps]

    spec = model.spec
    lines = [f"  encoder: {', '.join(format_steps(spec.encoder))}"] if spec.encoder else []
    for number, layer in enumerate(spec.layers, 1):
        steps = layer.all_steps
        lines.append(
            f"  layer {number}: {', '.join([f'{layer.aggregator} {layer.output_width}', *format_steps(steps)])}"
        )
    if spec.classifier:
        head = [*format_steps(spec.classifier.steps or ()), f"{len(spec.classifier.labels)} labels"]
        lines.append(f"  head: {', '.join(head)}")
    if not spec.feature_width:
        return lines + [
            f"  {kind.name} draws from: {', '.join(side.name for side in kind.sides)}" for kind in spec.kinds
        ]
    return [*lines, "  on a directed graph"] if spec.directed else lines


def _build_unchecked(parts: Parts, options: Importing) -> Model:
    if parts.others:
        raise InvalidInputError(
            f"Where {quote(parts.others[0].prefix)} goes in the model can be found only with `data` and `outputs`."
        )
    if not options.get("aggregator"):
        raise InvalidInputError("With `unchecked`, give `aggregator`.")
    width = parts.convolutions[0].input_width
    form = Form(**{name: candidates[0] for name, candidates in _list_choices(parts, width, None, options).items()})
    return build_model(form, width, _resolve_fanouts(parts, options), _create_head(form, "none", options))


def _read_outputs(outputs: Any) -> Any:
    if not isinstance(outputs, str | Path):
        return outputs
    if Path(outputs).suffix.lower() != ".npz":
        return read_array(Path(outputs))
    try:
        with np.load(outputs, allow_pickle=False) as arrays:
            return dict(arrays)
    except ValueError, TypeError, EOFError, zipfile.BadZipFile:
        raise InvalidInputError(f"{outputs} is not an .npz of plain arrays.") from None


def _prepare_homogeneous_search(
    state_dict: Mapping[str, np.ndarray], data: DataOptions, outputs: Any, options: Importing, watcher: Watcher
) -> _Search:
    parts = state_dicts.parse_parts(state_dict, options.get("library"))
    depth = len(_resolve_fanouts(parts, options))
    dataset = read_dataset(replace(data, typed=False, directed=data.directed is not False), watcher, with_labels=False)
    if np.ndim(outputs) != 2 or len(outputs) != len(dataset.ids) or not np.isfinite(outputs).all():
        raise InvalidInputError(
            f"`outputs` has the shape {np.shape(outputs)}, and must be finite rows for {len(dataset.ids):,} nodes. "
            f"{_OUTPUTS_HINT}"
        )
    choices = _list_choices(parts, dataset.features.shape[1], outputs.shape[1], options)
    if data.directed is not None:
        choices["directed"] = [data.directed]

    def build_named_model(form: Form, fanouts: Sequence[int | None], head: ClassifierSpec | None) -> Model:
        model = build_model(form, dataset.features.shape[1], fanouts, head)
        return Model(replace(model.spec, feature_names=dataset.feature_names), model.weights)

    return Matcher(build_named_model, dataset, np.arange(len(outputs)), outputs, depth), parts, choices


def _prepare_heterogeneous_search(
    state_dict: Mapping[str, np.ndarray], data: DataOptions, outputs: Any, options: Importing, watcher: Watcher
) -> _Search:
    dataset = read_dataset(replace(data, typed=True), watcher, with_labels=False)
    if dataset.schema.is_dense:
        raise InvalidInputError(
            "This model has types of edge, so `data` must be tables with those kinds and relations."
        )
    if not isinstance(outputs, Mapping):  # the one kind that has as many nodes
        kinds = np.flatnonzero(np.bincount(dataset.kinds) == len(outputs))
        outputs = {dataset.schema.kinds[kinds[0]].name: outputs} if len(kinds) == 1 else {}
    if not outputs:
        raise InvalidInputError("This model has types of edge, so `outputs` is an .npz with an array for each kind.")
    nodes_by_kind = _find_output_nodes(dataset, outputs)
    hetero = HeteroParts(state_dict, dataset.schema, list(nodes_by_kind), options.get("library"))
    parts, all_outputs = hetero.template, np.concatenate(list(outputs.values()))
    nodes = np.concatenate(list(nodes_by_kind.values()))
    matcher = Matcher(hetero.build, dataset, nodes, all_outputs, len(parts.convolutions))
    choices = _list_choices(parts, hetero.width, all_outputs.shape[1], options)
    # Self-loops and normalising would apply to each relation separately, and the data gives the directions.
    choices |= dict.fromkeys(("self_loops", "normalize", "directed"), (False,)) | {"across_relations": ("sum", "mean")}
    return matcher, parts, choices


def _find_output_nodes(dataset: Dataset, outputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the nodes of each kind in `outputs`, whose arrays have a row for each row of that kind's table."""
    kind_names = {kind.name.lower(): kind.name for kind in dataset.schema.kinds}
    width = next(iter(outputs.values())).shape[-1]
    nodes_by_kind = {}
    for name, rows in outputs.items():
        if (kind_name := kind_names.get(name.lower())) is None:
            raise InvalidInputError(
                f"`outputs` has {quote(name)}, which is not a kind ({format_names(list(kind_names))})."
            )
        nodes = nodes_by_kind[kind_name] = np.flatnonzero(dataset.kinds == dataset.schema.kind_numbers[kind_name])
        if rows.shape != (len(nodes), width) or not np.isfinite(rows).all():
            raise InvalidInputError(
                f"In `outputs`, {quote(name)} has the shape {rows.shape}; expected finite values of the shape "
                f"{(len(nodes), width)}."
            )
    return nodes_by_kind


def _find_matching_model(
    matcher: Matcher, parts: Parts, choices: Choices, options: Importing, watcher: Watcher
) -> Model:
    fanouts = _resolve_fanouts(parts, options)
    with watcher.progress("Trying forms", None) as advance:
        error, form, output_activation = matcher.find_best_match(choices, advance)
    if not error <= TOLERANCE:
        nearest = "\n".join(describe_model(matcher.build_model(form, fanouts, None)))
        raise InvalidInputError(
            f"No form of this model gives `outputs`, so nothing was published. The nearest is up to {error:.1%} away "
            f"from `outputs`:\n{nearest}\nA step that looks at the whole graph at once cannot be served: PairNorm, "
            'GraphNorm, or PyG\'s LayerNorm unless its mode is "node". Dropout that was left on, or another graph, '
            f"would also do this. {_OUTPUTS_HINT}"
        )
    sampling_errors = compute_relative_errors(
        *(matcher.compute_outputs(form, each) for each in (fanouts, [None] * len(fanouts)))
    )
    checks = {
        "checked_to": error,
        "moved_by_sampling": {"median": float(np.median(sampling_errors)), "most": float(sampling_errors.max())},
    }
    return replace(
        matcher.build_model(form, fanouts, _create_head(form, output_activation, options)), provenance=checks
    )


def _list_choices(parts: Parts, feature_width: int, output_width: int | None, options: Importing) -> Choices:
    """Return the candidates for each field of a form. An option that is set is the only candidate."""
    overrides: dict[str, Any] = dict(options)
    aggregators = parts.find_aggregators()
    if (name := options.get("aggregator")) and name not in aggregators:
        raise InvalidInputError(
            f"These weights are not those of `aggregator` {name}. They fit {' or '.join(aggregators)}."
        )
    compatible_layouts = (
        layout
        for layout in iter_layouts(parts.convolutions, parts.others, feature_width)
        if output_width in (None, layout.output_width)
        and options.get("jumping_knowledge") in (None, layout.jumping_knowledge)
    )
    choices: Choices = {
        "layout": sorted(islice(compatible_layouts, _MAX_LAYOUTS), key=lambda layout: layout.penalty),
        "aggregator": [aggregators[name]] if name else list(aggregators.values()),
    }
    if not choices["layout"] or not aggregators:
        shapes = ", ".join(
            f"{quote(p.prefix)} {p.input_width} to {p.output_width}" for p in parts.convolutions + parts.others
        )
        raise InvalidInputError(
            f"In no order do this model's parts lead from {feature_width} features to the {output_width} columns of "
            f"`outputs`. They are: {shapes[:600]}."
        )
    for choice, candidates in CHOICES.items():
        if overrides.get(choice) not in (None, *candidates):
            raise InvalidInputError(f"`{choice}` must be one of {', '.join(map(str, candidates))}.")
        choices[choice] = candidates if overrides.get(choice) is None else [overrides[choice]]
    return choices


def _resolve_fanouts(parts: Parts, options: Importing) -> Sequence[int | None]:
    """A single fanout of "all" applies to every hop."""
    depth = len(parts.convolutions)
    fanouts = list(options.get("fanouts") or ())
    if fanouts == [None]:
        return [None] * depth
    if fanouts and len(fanouts) != depth:
        raise InvalidInputError(f"`fanouts` has {len(fanouts)} hops; this model has {depth} layers.")
    return fanouts or [25, *[10] * (depth - 1)]


def _create_head(form: Form, output_activation: str, options: Importing) -> ClassifierSpec | None:
    """A model classifies if its labels are named, its outputs are probabilities, or its last part says so."""
    layout = form.layout
    labels = options.get("labels")
    is_named_as_head = bool(layout.tail and _HEAD_NAME_PATTERN.search(layout.tail[-1].part.prefix))
    if not (labels or options.get("multi_label") or output_activation != "none" or is_named_as_head):
        return None
    names = tuple(map(str, labels or range(layout.output_width)))
    if len(set(names)) != len(names) or len(names) != layout.output_width:
        raise InvalidInputError(f"`labels` must be {layout.output_width} different names, one for each output.")
    # A single output is its label's logit, and a softmax would make it 1.
    return ClassifierSpec(
        names, bool(options.get("multi_label")) or output_activation == "sigmoid" or len(names) == 1, 0
    )
