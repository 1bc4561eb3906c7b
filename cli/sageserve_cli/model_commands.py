"""Commands that import and manage models."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sageserve.errors import PreconditionError
from sageserve_cli import options
from sageserve_cli.node_input import split_commas
from sageserve_cli.options import EXISTING_FILE, POSITIVE, flag, list_option, option
from sageserve_cli.output import create_watcher, print_fields, print_json, print_table
from sageserve_kernels.locations import Location

if TYPE_CHECKING:
    from sageserve.api.published import Published
    from sageserve_graph_store.opening import StoreSettings
    from sageserve_model_store.model import Model
    from sageserve_model_store.versions import ModelStore

_version = click.argument("version", type=POSITIVE)


@click.command("import-model")
@click.argument("file", type=EXISTING_FILE)
@option("--data", "A graph to check the import on, as `load` reads it.", type=click.Path(exists=True, path_type=Path))
@option(
    "--outputs", "The model's own output on that graph: a .npy of rows, or an .npz of them by kind.", type=EXISTING_FILE
)
@option("--fanouts", "First hop first, or all for every neighbour.  [default: 25, then 10 for each further hop]")
@list_option("--labels", "The classes, with commas, in the order of the outputs. The model then answers Predict.")
@flag("--multi-label", "Each output is a label of its own.")
@flag("--unchecked", "Import bare convolutions as the options below describe them. A wrong option gives wrong vectors.")
@option(
    "--from",
    "The library. This and the rest are found, unless given.",
    dest="library",
    type=click.Choice(["pyg", "dgl"]),
)
@option("--aggregator", "As that library calls it: mean or max for PyG; mean, gcn or pool for DGL.")
@flag("--directed/--undirected", "Whether an edge's target alone draws from its source.", default=None)
@flag("--normalize/--no-normalize", "Whether the layers have PyG's normalize=True.", default=None)
@flag("--self-loops/--no-self-loops", "Whether the model adds self-loops.", default=None)
@option("--activation", "relu, leaky_relu, leaky_relu_0.1, leaky_relu_0.2, elu, gelu or tanh.")
@flag("--last-activation/--no-last-activation", "Whether one follows the last convolution.", default=None)
@option("--residual", "none, after_activation, before_activation or before_norm.")
@option("--jumping-knowledge", "How the layers' outputs are joined.", type=click.Choice(["none", "cat", "max"]))
@options.models_directory
@options.json_flag
def import_model(
    file: Path,
    fanouts: str | None,
    labels: str | None,
    data: Path | None,
    directed: bool | None,
    models: Location,
    as_json: bool,
    **overrides: Any,
) -> None:
    """Publish a PyG or DGL GraphSAGE state dict, saved as safetensors, in the form that gives its own outputs."""
    from sageserve.api import importing
    from sageserve_model_store.model import parse_fanouts
    from sageserve_tables.options import DataOptions

    published = importing.import_model(
        file,
        models,
        fanouts=parse_fanouts(fanouts) if fanouts else None,
        labels=split_commas(labels) if labels else None,
        data=DataOptions(data, directed=directed) if data else None,
        watcher=create_watcher(),
        **overrides,
    )
    spec, checks = published.model.spec, published.model.provenance
    lines = [
        f"Imported {spec.feature_width or 'raw'} features to {spec.dimension} values:",
        *importing.describe_model(published.model),
    ]
    for hop, fanout in enumerate(spec.fanouts, 1):
        lines.append(f"  hop {hop} (layer {len(spec.layers) + 1 - hop}): {fanout or 'all'} neighbours")
    if errors := checks.get("moved_by_sampling"):
        lines.append(f"With all neighbours it gives --outputs to {checks['checked_to']:.0e}.")
        lines.append(
            f"Sampling moves the median output by {errors['median']:.1%}, and the worst by {errors['most']:.1%}."
        )
    else:
        lines.append("It was not checked.")
    report_published(models, published, "\n".join(lines), as_json)


@click.group("models")
def manage() -> None:
    """List, show, promote and remove model versions."""


@manage.command("list")
@options.models_directory
@options.json_flag
def list_versions(models: Location, as_json: bool) -> None:
    """List the versions, and mark the promoted one."""
    versions = open_model_store(models)
    rows = list[dict[str, Any]]()
    promoted = versions.get_promoted_version()
    for version in versions.list_versions():
        try:
            rows.append(_summarize_model(versions.load(version), version, promoted))
        except PreconditionError as error:
            rows.append({"version": version, "promoted": version == promoted, "problem": str(error)})
    if as_json:
        return print_json(rows)
    columns = ["feature_width", "aggregator", "fanouts", "dimension", "made_by", "id"]
    cells = [
        [f"{row['version']}{' (promoted)' if row['promoted'] else ''}", *(row.get(c, "unusable") for c in columns)]
        for row in rows
    ]
    print_table([["version", *(column.replace("_", " ") for column in columns)], *cells])


@manage.command()
@_version
@options.models_directory
@options.json_flag
def show(version: int, models: Location, as_json: bool) -> None:
    """Describe one version."""
    from sageserve_server.history_limit import reads_history

    versions = open_model_store(models)
    model = versions.load(version)
    labels = model.spec.classifier.labels if model.spec.classifier else ()
    spec: Any = model.spec
    kinds = {
        kind.name or "nodes": [column.name for column in kind.columns] for kind in spec.kinds if not spec.feature_width
    }
    inputs = {"feature_names": spec.feature_names, "kinds": kinds, "labels": labels}
    if reads_history(spec):
        inputs |= {"keep": _describe_keep(model, as_json), "event_kinds": spec.event_kinds}
    history = {name: value for name, value in _get_readable_provenance(model).items() if as_json or name != "schema"}
    print_fields(_summarize_model(model, version, versions.get_promoted_version()) | inputs | history, as_json)


@manage.command()
@_version
@options.models_directory
@options.optional_store
@flag("--new-graph", "Skip the check that the version fits the graph, as before a `load --replace` that it needs.")
def promote(version: int, models: Location, store: StoreSettings | None, new_graph: bool) -> None:
    """Serve this version. Running servers switch once they have warmed it. To roll back, promote the old one."""
    from sageserve.api import rollout

    rollout.promote(open_model_store(models), version, new_graph, store)
    click.echo(f"Promoted version {version}.")


@manage.command()
@_version
@options.models_directory
def remove(version: int, models: Location) -> None:
    """Delete a version that is not promoted."""
    open_model_store(models).remove(version)
    click.echo(f"Removed version {version}.")


def open_model_store(directory: Location) -> ModelStore:
    from sageserve_model_store.versions import ModelStore

    return ModelStore(directory)


def _describe_keep(model: Model, as_json: bool) -> float | str:
    """JSON has seconds or a counter's steps, as `info` does, with 0 for no limit."""
    from sageserve_graph_store.timestamps import SECOND, format_duration

    if as_json:
        return model.spec.keep / SECOND
    is_counted = bool(model.provenance.get("schema", {}).get("counted_time"))
    return format_duration(model.spec.keep, is_counted) if model.spec.keep else "all history"


def _get_readable_provenance(model: Model) -> dict[str, Any]:
    from sageserve_model_store.drift.reference import DRIFT_REFERENCE

    return {name: value for name, value in model.provenance.items() if name != DRIFT_REFERENCE}


def _summarize_model(model: Model, version: int, promoted: int) -> dict[str, Any]:
    origin = model.provenance.get("imported_from") or model.provenance.get("options", {}).get("objective", "")
    return {
        "version": version,
        "promoted": version == promoted,
        "id": model.id,
        "feature_width": model.spec.feature_width or "raw columns",
        "aggregator": model.spec.layers[0].aggregator,
        "fanouts": ",".join(str(fanout or "all") for fanout in model.spec.fanouts),
        "dimension": model.spec.dimension,
        "made_by": origin,
    }


def report_published(models: Location, published: Published, note: str, as_json: bool) -> None:
    version = published.version
    promoted = open_model_store(models).get_promoted_version()
    if as_json:
        return print_json(
            _summarize_model(published.model, version, promoted) | _get_readable_provenance(published.model)
        )
    message = f"{note}\nPublished as version {version} in {models}."
    if version != promoted:
        message += f" Version {promoted} is still served; `sageserve models promote {version}` switches."
    click.echo(message)


COMMANDS = import_model, manage
