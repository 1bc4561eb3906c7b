"""HTML tables for notebooks and reports."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import islice
from typing import Any

import numpy as np

_MAX_PREVIEW_ROWS = 20


def render_rows(rows: Iterable[Iterable[Any]]) -> str:
    """Return a table of all `rows`, with the first row as its header. Cells are escaped."""
    html_rows = (_render_row(row, "td" if index else "th") for index, row in enumerate(rows))
    return f"<table>{''.join(html_rows)}</table>"


def render_preview(columns: Mapping[str, Sequence[Any]]) -> str:
    """Return a table of the first 20 rows of `columns`, followed by the number of omitted rows."""
    table = render_rows([columns.keys(), *islice(zip(*columns.values()), _MAX_PREVIEW_ROWS)])
    omitted_count = max(map(len, columns.values()), default=0) - _MAX_PREVIEW_ROWS
    return table + (f"<p>and {omitted_count:,} more rows</p>" if omitted_count > 0 else "")


def _render_row(cells: Iterable[Any], tag: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(_format_cell(cell))}</{tag}>" for cell in cells) + "</tr>"


def _format_cell(cell: Any) -> str:
    if isinstance(cell, np.ndarray):
        return np.array2string(cell, precision=3, threshold=6)
    return f"{cell:.3f}" if isinstance(cell, float | np.floating) else str(cell)
