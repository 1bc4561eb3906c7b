"""The order of columns from worst to best, for the metrics and for `sageserve drift`."""

from collections.abc import Mapping
from typing import Any


def compute_severity(statistics: Mapping[str, Any]) -> float:
    """Return the drift, plus the rises in the shares of missing and unseen values. An absent statistic counts as 0."""
    names = "drift", "missing_ratio", "unseen_ratio"
    return sum(max(0.0, (statistics.get(name) or 0.0) - (statistics.get(f"training_{name}") or 0.0)) for name in names)
