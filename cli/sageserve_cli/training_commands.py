"""Commands that train and score models."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sageserve_cli import options
from sageserve_cli.model_commands import report_published
from sageserve_cli.options import POSITIVE, Number, Size, flag, option
from sageserve_cli.output import create_watcher, print_json, print_table
from sageserve_kernels.locations import Location

if TYPE_CHECKING:
    from sageserve_graph_store.opening import StoreSettings
    from sageserve_tables.options import DataOptions

_from_store = flag("--from-store", "Read the graph from --store. DATA is then a table of ids with labels or a split.")
_memory = option(
    "--memory",
    "With --from-store, the memory limit. A larger graph is read as subgraphs.  "
    "[default: 75% of what the process may use; with --ray, at most 4GB]",
    type=Size(),
)


@click.command()
@options.data_and_task
@options.models_directory
@flag("--unsupervised", "Learn from the graph alone, with no labels.")
@option("--objective", "The unsupervised loss.", default="contrastive", type=click.Choice(["contrastive", "paper"]))
@option(
    "--walk-length", "Unsupervised positives are up to this many steps away.", default=1, type=click.IntRange(1, 100)
)
@option(
    "--aggregator",
    "selfmean, mean, gcn, meanpool, maxpool, max, selfmeanpool, selfmaxpool, selfmax, selfgcn or lstm.  "
    "[default: selfmean; with raw columns, numbers or --recommend, mean]",
)
@option(
    "--fanouts",
    "Neighbours to sample at each hop, first hop first. One for each layer.  "
    "[default: 25,10; with raw columns or numbers, 25,25; with --recommend, 1024]",
)
@option(
    "--dim",
    "The length of an embedding.  [default: 256; with raw columns or numbers, 64]",
    type=click.IntRange(1, 8192),
)
@option(
    "--normalize",
    "Which layers give unit vectors.  [default: final; with labels on raw columns, numbers or --recommend, none]",
    type=click.Choice(["every", "final", "none"]),
)
@flag("--residual", "Add each layer's input to its output, unless that input is the feature vector.")
@flag(
    "--layer-norm/--no-layer-norm",
    "Standardise each node's values before each ReLU.  [default: only with raw columns, numbers or --recommend]",
    default=None,
)
@option("--epochs", "Train for exactly this many.  [default: stop early, by the val nodes]", type=POSITIVE)
@option(
    "--batch-size",
    "Examples per step.  [default: 512; with raw columns or numbers, 256; with --recommend, 128]",
    type=POSITIVE,
)
@option("--learning-rate", "Adam's step size.  [default: by the data]", type=Number(0, 10, min_open=True))
@option(
    "--dropout", "The share of values dropped in training.  [default: by the data]", type=Number(0, 1, max_open=True)
)
@flag("--class-weights", "Weigh rare labels up, so that they are predicted more often. Probabilities stay calibrated.")
@option(
    "--loss",
    "For a number: squared predicts its mean, and absolute its median.  "
    "[default: absolute; squared for a window's target, or if most targets are 0]",
    type=click.Choice(["squared", "absolute"]),
)
@option("--seed", "One seed gives one model, on the same machine.", default=0, type=click.IntRange(0, 2**31 - 1))
@option(
    "--checkpoint",
    "Save progress to this file, and resume from it if it exists.",
    type=click.Path(dir_okay=False, path_type=Path),
)
@option("--keep", "Read no history older than this, as in 90d, in training and in serving.  [default: all of it]")
@option("--align-to", "Keep the vectors comparable with this version's.", type=POSITIVE)
@_from_store
@_memory
@options.ray_address
@options.ray_workers("With --ray, the processes that divide each batch.  [default: one for each node]")
@options.store
@options.json_flag
def train(
    data: DataOptions,
    models: Location,
    store: StoreSettings,
    from_store: bool,
    memory: int | None,
    fanouts: str | None,
    checkpoint: Path | None,
    align_to: int | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Train a model, and publish it as the next version.

    Training sees only the train nodes and the edges among them, and each row only what came before it.
    With no split column, a tenth is held out for stopping and a tenth for `evaluate`: the last, if rows have times.
    """
    from sageserve.api import training
    from sageserve_kernels.allocator import configure_for_training
    from sageserve_model_store.link_scores import get_recommended_relation
    from sageserve_model_store.model import parse_fanouts

    published = training.train(
        data,
        models,
        fanouts=parse_fanouts(fanouts) if fanouts else None,  # type: ignore[arg-type]
        from_store=store if from_store else None,
        memory=memory,
        align_to=align_to,
        checkpoint=checkpoint,
        watcher=create_watcher(),
        before_first_step=configure_for_training,
        **settings,
    )
    history = published.model.provenance
    selection = f"epoch {history['best_epoch']} of {len(history['train_loss'])}"
    if not history["best_epoch"]:
        selection = "its closed-form start, which gradient steps did not beat"
    examples = "links" if get_recommended_relation(published.model) else "nodes"
    note = f"Trained on {history['training_nodes']:,} {examples}, and kept {selection}."
    if history.get("refitted_on_all_data"):
        note += " It was then fitted again with the held-out links, and `evaluate` scores the first fit."
    if ranker := history.get("ranker"):
        note += (
            f" Boosted trees {'re-rank its candidates' if ranker['kept'] else 'are left out'}, with a validation "
            f"NDCG@20 of {ranker['tree_ndcg']:.3f} against {ranker['dot_ndcg']:.3f} for the dot product."
        )
    if blend := history.get("blend"):
        shares = {"the vector": "vector", "a perceptron over aggregates": "perceptron", "boosted trees": "trees"}
        note += f" It blends {', '.join(f'{name} ({blend[key]:.0%})' for name, key in shares.items() if blend[key])}."
    if calibration_rows := history.get("calibration_rows"):
        note += f" Probabilities are calibrated on {calibration_rows:,} val rows."
    if align_to:
        note += f" Aligned to version {align_to}, with a mean cosine of {history['alignment_cosine']:.3f}."
    report_published(models, published, note, as_json)


@click.command()
@options.data_and_task
@options.models_directory
@option("--model-version", "The version to score.  [default: the newest]", type=POSITIVE)
@option(
    "--split",
    "The labels to score. Ones with no split that are all later than the model's own count as test.",
    default="test",
    type=click.Choice(["val", "test", "all"]),
)
@option(
    "--report",
    "Also write the curves, a map and the scores to this HTML file.",
    type=options.PathOrUrl(dir_okay=False),
)
@option(
    "--predictions",
    "Also write a row for each scored label to this .parquet or .csv file.",
    type=options.PathOrUrl(dir_okay=False),
)
@_from_store
@_memory
@options.store
@options.json_flag
def evaluate(
    data: DataOptions,
    models: Location,
    model_version: int | None,
    split: Any,
    report: Path | None,
    predictions: Path | None,
    store: StoreSettings,
    from_store: bool,
    memory: int | None,
    as_json: bool,
) -> None:
    """Score a model on unseen nodes, beside baselines: boosted trees on their own columns, or classic rankers."""
    from sageserve.api import training
    from sageserve_tables.writing import require_table_suffix
    from sageserve_training import report as reports

    if predictions:
        require_table_suffix(predictions)
    evaluated = training.evaluate(
        data,
        models,
        model_version=model_version,
        split=split,
        from_store=store if from_store else None,
        memory=memory,
        watcher=create_watcher(),
    )
    result = evaluated.result
    if as_json:
        figures = {
            name: value for name, value in vars(result).items() if name not in ("vectors", "node_labels", "predictions")
        }
        print_json({"model_version": evaluated.version} | figures)
    else:
        labelled_by = {"own": ", labelled by its own classifier", "linear probe": ", labelled by a linear probe"}
        nodes = "nodes" if split == "all" else f"{split} nodes"
        scored = f"{result.nodes:,} {nodes}{labelled_by.get(result.classifier or '', '')}"
        click.echo(f"Model version {evaluated.version} on {scored}:")
        print_table(reports.build_score_table(result))
        if result.thresholds:
            print_table(reports.build_threshold_table(result))
        calibration = [reports.describe_calibration(result)] if result.calibration else []
        click.echo("\n".join([*calibration, *reports.list_remarks(result), reports.describe_spread(result)]))
    if report:
        evaluated.write_report(report)
    if predictions:
        evaluated.write_predictions(predictions)


COMMANDS = train, evaluate
