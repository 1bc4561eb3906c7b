"""An evaluation as a table, and as one self-contained page."""

from collections import Counter
from decimal import ROUND_FLOOR, Context
from html import escape

import numpy as np
from sklearn.manifold import TSNE

from sageserve.errors import quote
from sageserve.html_tables import render_rows
from sageserve_model_store.layers.ops import NUMPY
from sageserve_model_store.model import Model
from sageserve_training.evaluation import EDGE_COUNTS
from sageserve_training.evaluation_result import RANKER_NAMES, Evaluation
from sageserve_training.metrics import Scores

_COLUMNS = {
    "accuracy": "Accuracy",
    "micro_f1": "Micro F1",
    "macro_f1": "Macro F1",
    "roc_auc": "ROC AUC",
    "pr_auc": "PR AUC",
    "mae": "Mean absolute error",
    "rmse": "RMS error",
    "r2": "R²",
    "link": "Link AUC",
}
_ROWS = {"model": "Model", "network": "Its network alone", "trees": "Its trees alone", "features_only": "Features only"}
_ROWS |= {f"{count}_edges": f"Model, cut to {count} edge{'' if count == 1 else 's'}" for count in EDGE_COUNTS}
_ROWS |= {"common_neighbors": "Common neighbours"}
_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8c6d31", "#6a3d9a", "#b2b200")
_GREY = "#9aa0a6"
_MAX_POINTS = 1500
_MAX_CHANCE_AUC = 0.55
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #202124; max-width: 52rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .8rem; border-bottom: 1px solid #dadce0; text-align: right }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
svg { width: 100%; height: auto } svg text { font-size: 12px; fill: #5f6368 }
.key { display: inline-block; margin-right: 1rem } .warning { color: #b3261e; font-weight: 600 }
"""


def build_score_table(result: Evaluation) -> list[list[str]]:
    """Return a header row and a row for each model or baseline, or no rows if there are no scores."""
    rows = {_ROWS[name]: dict(scores) for name, scores in result.scores.items()}
    for name, auc in result.link_auc.items():
        rows.setdefault(_ROWS[name], {})["link"] = auc
    for group, rankers in result.ranking.items():
        rows |= {
            f"{group.replace('_', ' ').capitalize()}: {RANKER_NAMES[name]}": scores for name, scores in rankers.items()
        }
    return _build_table(rows)


def build_period_table(result: Evaluation) -> list[list[str]]:
    named = {f"From {each['from']} ({each['rows']:,} rows)": each for each in result.by_period}
    return _build_table({name: {key: each[key] for key in _COLUMNS if key in each} for name, each in named.items()})


def _build_table(rows: dict[str, Scores]) -> list[list[str]]:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    body = [[name, *("-" if row.get(c) is None else f"{row[c]:.3f}" for c in columns)] for name, row in rows.items()]
    return [["", *(_COLUMNS.get(column, column.replace("ndcg", "NDCG")) for column in columns)], *body] if body else []


def build_threshold_table(result: Evaluation) -> list[list[str]]:
    """Thresholds are rounded down, so that the row that decides one is still flagged."""
    rows = [
        [
            f"Recall of {recall} or more",
            f"{Context(prec=6, rounding=ROUND_FLOOR).create_decimal(each['threshold']):f}",
            *(f"{each[key]:.3f}" for key in ("precision", "recall")),
            f"{each['flagged']:.1%}",
        ]
        for recall, each in result.thresholds.items()
    ]
    header = [f"For {quote(result.positive_label or '')}", "Threshold", "Precision", "Recall", "Flagged"]
    return [header, *rows] if rows else []


def build_calibration_table(result: Evaluation) -> list[list[str]]:
    rows = [
        [f"{each['from']:.3f}", f"{each['rows']:,}", f"{each['predicted']:.3f}", f"{each['observed']:.3f}"]
        for each in result.calibration.get("bins", ())
    ]
    return [["Probability from", "Rows", "Predicted", "Observed"], *rows] if rows else []


def describe_calibration(result: Evaluation) -> str:
    subject = f" of {quote(result.positive_label)}" if result.positive_label else ""
    figures = result.calibration
    return (
        f"Calibration{subject}: expected error {figures['expected_error']:.3f}, Brier score "
        f"{figures['brier_score']:.3f}, log loss {figures['log_loss']:.3f}. The mean probability is "
        f"{figures['predicted']:.3f}, and the observed rate {figures['observed']:.3f}."
    )


def list_remarks(result: Evaluation) -> list[str]:
    lines = []
    if not result.scores and result.link_auc.get("model", 1) < _MAX_CHANCE_AUC:
        lines.append("The model finds hidden edges about as well as chance does, which scores 0.5.")
        if result.link_auc.get("common_neighbors", 1) < _MAX_CHANCE_AUC:
            lines.append("So do common neighbours, which suggests that similarity does not predict these edges.")
    if not result.scores and result.unseen_end_share:
        lines.append(f"Of the hidden edges, {result.unseen_end_share:.0%} have an end with no visible edge.")
    return lines + result.remarks


def describe_spread(result: Evaluation) -> str:
    if result.collapsed:
        return f"The embeddings have collapsed: all point one way (spread {result.spread:.1g}). Do the features vary?"
    return f"The embeddings have not collapsed (spread {result.spread:.2f}, where 0 is collapse and 1 is the most)."


def render_page(model: Model, version: int, result: Evaluation) -> str:
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Model version {version}</title><style>{_STYLE}</style>
{render_sections(model, version, result)}
</html>
"""


def render_sections(model: Model, version: int, result: Evaluation) -> str:
    """Return the page's body. It has no style sheet, so that a notebook can show it too."""
    spec = model.spec
    periods = f"<h2>Period by period</h2>{render_rows(build_period_table(result))}" if result.by_period else ""
    thresholds = f"<h2>Thresholds</h2>{render_rows(build_threshold_table(result))}" if result.thresholds else ""
    labelled = {"own": "the model's own classifier", "linear probe": "a linear probe on the frozen vectors"}
    fanouts = ", ".join(str(fanout or "all") for fanout in spec.fanouts)
    return f"""<h1>Model version {version}</h1>
<p>Aggregator {spec.layers[0].aggregator}, fanouts {fanouts}, {spec.dimension} dimensions, id {model.id}.
<h2>Scores on {result.nodes:,} unseen nodes</h2>
{render_rows(build_score_table(result))}
{"".join(f"<p>{escape(remark)}" for remark in list_remarks(result))}
<p>{f"Labels come from {labelled[result.classifier]}." if result.classifier else "There are no labels to score."}
{"Link AUC ranks hidden edges against pairs with no edge." if result.link_auc else ""}
<p class="{"warning" if result.collapsed else ""}">{describe_spread(result)}
{thresholds}
{_render_calibration(result) if result.calibration else ""}
{periods}
<h2>Learning curves</h2>
{render_curves(model)}
<h2>Map of the embeddings</h2>
{_render_map(result)}"""


def render_curves(model: Model) -> str:
    series = {"Training loss, with dropout": "train_loss", "Validation loss": "validation_loss"}
    losses_by_name = {name: model.provenance[key] for name, key in series.items() if model.provenance.get(key)}
    if not losses_by_name:
        return "<p>This model was not trained by sageserve, so it has none."
    low, high = min(map(min, losses_by_name.values())), max(map(max, losses_by_name.values()))
    epochs = max(map(len, losses_by_name.values()))
    best = max(1, int(model.provenance["best_epoch"]))

    def to_x(epoch: float) -> float:
        return round(55 + 720 * (epoch - 1) / max(1, epochs - 1), 1)

    def to_y(loss: float) -> float:
        return round(float(250 - 230 * (loss - low) / (high - low or 1)), 1)

    parts = [
        f'<path d="M55 {to_y(tick)}H775" stroke="#e8eaed"/>'
        f'<text x="48" y="{to_y(tick) + 4}" text-anchor="end">{tick:.2f}</text>'
        for tick in np.linspace(low, high, 5)
    ]
    ticks = np.unique(np.linspace(1, epochs, 7).round().astype(int))
    parts += [f'<text x="{to_x(tick)}" y="270" text-anchor="middle">{tick}</text>' for tick in ticks]
    parts.append(f'<path d="M{to_x(best)} 20V250" stroke="{_GREY}" stroke-dasharray="4"/>')
    parts.append(f'<text x="{to_x(best)}" y="13" text-anchor="middle">kept</text><text x="415" y="290">Epoch</text>')
    for color, losses in zip(_COLORS, losses_by_name.values()):
        points = " ".join(f"{to_x(epoch)},{to_y(loss)}" for epoch, loss in enumerate([*losses], 1))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="2"/>')
    return _render_figure("Loss by epoch", 300, parts, dict(zip(losses_by_name, _COLORS)))


def _render_calibration(result: Evaluation) -> str:
    bins = result.calibration["bins"]
    top = max(max(each["predicted"], each["observed"]) for each in bins) or 1.0
    points = [(55 + 720 * each["predicted"] / top, 250 - 230 * each["observed"] / top) for each in bins]
    parts = [f'<path d="M55 250L775 20" stroke="{_GREY}" stroke-dasharray="4"/>']
    for share in np.linspace(0, 1, 5):
        parts.append(f'<text x="48" y="{254 - 230 * share:.0f}" text-anchor="end">{share * top:.2f}</text>')
        parts.append(f'<text x="{55 + 720 * share:.0f}" y="270" text-anchor="middle">{share * top:.2f}</text>')
    parts.append('<text x="415" y="290" text-anchor="middle">Predicted probability</text>')
    line = " ".join(f"{x:.0f},{y:.0f}" for x, y in points)
    parts.append(f'<polyline points="{line}" fill="none" stroke="{_COLORS[0]}" stroke-width="2"/>')
    figure = _render_figure("Reliability diagram", 300, parts, {"Observed rate": _COLORS[0], "Calibrated": _GREY})
    table = render_rows(build_calibration_table(result))
    return f"<h2>Calibration</h2><p>{escape(describe_calibration(result))}{figure}{table}"


def _render_map(result: Evaluation) -> str:
    rows = np.random.default_rng(0).permutation(len(result.vectors))[:_MAX_POINTS]
    if len(rows) < 5 or result.collapsed or result.vectors.shape[1] < 2:
        return "<p>There are too few distinct vectors to draw."
    layout = TSNE(perplexity=min(30, len(rows) / 4), random_state=0, max_iter=500)
    points = layout.fit_transform(NUMPY.normalize(result.vectors[rows]))
    points = 10 + (points - points.min(axis=0)) / np.maximum(np.ptp(points, axis=0), 1e-9) * (780, 480)
    labels = [result.node_labels[row] if result.node_labels else "" for row in rows]
    frequent_labels = [label for label, _ in Counter(filter(None, labels)).most_common(len(_COLORS))]
    legend_colors = dict(zip(frequent_labels, _COLORS))
    dots = [
        f'<circle cx="{x:.0f}" cy="{y:.0f}" r="3.5" fill="{legend_colors.get(label, _GREY)}" opacity=".75"/>'
        for (x, y), label in zip(points, labels)
    ]
    rest = {"other or unlabelled": _GREY} if legend_colors and set(labels) - set(legend_colors) else {}
    return f"<p>t-SNE of {len(rows):,} of the unseen nodes." + _render_figure(
        "Map of the embeddings", 500, dots, legend_colors | rest
    )


def _render_figure(title: str, height: int, parts: list[str], legend_colors: dict[str, str]) -> str:
    legend = "".join(
        f'<span class="key"><b style="color:{color}">●</b> {escape(name)}</span>'
        for name, color in legend_colors.items()
    )
    return f'<svg viewBox="0 0 800 {height}" role="img" aria-label="{title}">{"".join(parts)}</svg><p>{legend}'
