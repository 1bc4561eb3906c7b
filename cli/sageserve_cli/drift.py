"""The `drift` command, which reads a server's Prometheus metrics."""

from collections import defaultdict
from typing import Any

import click

from sageserve.errors import UnavailableError
from sageserve_cli import options
from sageserve_cli.options import POSITIVE, option
from sageserve_cli.output import print_json, print_table
from sageserve_server.drift.severity import compute_severity

_TIMEOUT_SECONDS = 20
_MAX_METRICS_BYTES = 2**26
_COLUMN_FIELDS = ("drift", "missing_ratio", "training_missing_ratio", "unseen_ratio", "training_unseen_ratio")

type Row = dict[str, Any]


@click.command()
@option("--metrics-host", "The server's host.", default="127.0.0.1")
@option("--metrics-port", "The server's --metrics-port.", default=9090, type=click.IntRange(1, 65535))
@option("--model-version", "Show only this version.", type=POSITIVE)
@options.json_flag
def drift(metrics_host: str, metrics_port: int, model_version: int | None, as_json: bool) -> None:
    """Compare a server's recent scores and input columns with those of training, worst first.

    Drift is the population stability index: under 0.1 is stable, and over 0.25 is a large change.
    """
    samples = [
        sample
        for sample in _fetch_samples(metrics_host, metrics_port)
        if model_version is None or sample.labels.get("model_version") == str(model_version)
    ]
    scores = _build_rows(samples, "score", "method", ("drift", "mean", "training_mean"))
    columns = _build_rows(samples, "column", "kind", _COLUMN_FIELDS)
    if as_json:
        return print_json({"scores": scores, "columns": columns})
    if scores:
        header = "version", "score", "drift", "mean (training)", "median (training)", "99th (training)", "rows"
        print_table([header, *map(_format_score, scores)])
    if scores and columns:
        click.echo()
    if columns:
        header = "version", "column", "type", "drift", "missing (training)", "unseen (training)", "rows"
        print_table([header, *map(_format_column, columns)])
    if not (scores or columns):
        click.echo("There are no recent calls. Counting takes up to ten seconds, or is off with --drift-half-life 0.")
    elif any(row["drift"] is None for row in scores + columns):
        click.echo("\nA drift of - means too few recent rows, or that the model has no training statistics for it.")


def _fetch_samples(host: str, port: int) -> list[Any]:
    from contextlib import closing
    from http.client import HTTPConnection, HTTPException

    from prometheus_client.parser import text_string_to_metric_families

    remedy = "Start `sageserve serve` with `metrics_port`, and give the same port here."
    try:
        with closing(HTTPConnection(host, port, timeout=_TIMEOUT_SECONDS)) as connection:
            connection.request("GET", "/metrics")
            families = list(text_string_to_metric_families(connection.getresponse().read(_MAX_METRICS_BYTES).decode()))
    except OSError, HTTPException, ValueError:
        raise UnavailableError(f"There are no Prometheus metrics at {host}:{port}. {remedy}") from None
    if not any(family.name == "sageserve_column_drift" for family in families):
        raise UnavailableError(f"{host}:{port} has no drift metrics of sageserve. {remedy}")
    return [sample for family in families for sample in family.samples]


def _build_rows(samples: list[Any], subject: str, group_label: str, fields: tuple[str, ...]) -> list[Row]:
    """Return a row for each score or each column, with a field for each of the metrics `sageserve_{subject}_*`."""
    rows = defaultdict[tuple[str, ...], Row](lambda: dict.fromkeys(fields))
    sample_sizes = {}
    for name, labels, value, *_ in samples:
        if (field := name.removeprefix(f"sageserve_{subject}_")) == name:
            continue
        group = labels["model_version"], labels[group_label]
        if field == "sample_size":
            sample_sizes[group] = round(value)
        elif level := labels.get("quantile"):
            rows[*group, labels[subject]].setdefault(f"{field}s", {})[level] = value
        else:
            rows[*group, labels[subject]] |= {field: value} | ({"type": labels["type"]} if "type" in labels else {})
    described = [
        {"model_version": int(version), group_label: group, subject: name, "sample_size": sample_sizes[version, group]}
        | row
        for (version, group, name), row in rows.items()
    ]
    return sorted(described, key=compute_severity, reverse=True)


def _format_score(row: Row) -> list[object]:
    recent, training = row.get("quantiles", {}), row.get("training_quantiles", {})
    return [
        row["model_version"],
        f"{row['method']} {row['score']}",
        _format_values(".2f", row["drift"]),
        _format_values(".3g", row["mean"], row["training_mean"]),
        *(_format_values(".3g", recent.get(level), training.get(level)) for level in ("0.5", "0.99")),
        f"{row['sample_size']:,}",
    ]


def _format_column(row: Row) -> list[object]:
    return [
        row["model_version"],
        f"{row['kind']}.{row['column']}" if row["kind"] else row["column"],
        row["type"],
        _format_values(".2f", row["drift"]),
        *(_format_values(".1%", row[name], row[f"training_{name}"]) for name in ("missing_ratio", "unseen_ratio")),
        f"{row['sample_size']:,}",
    ]


def _format_values(style: str, recent: float | None, training: float | None = None) -> str:
    return ("-" if recent is None else format(recent, style)) + ("" if training is None else f" ({training:{style}})")


COMMANDS = (drift,)
