"""Scheduling expiry passes in the background of a server."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator

from sageserve_graph_store.expiry import Expiry, ExpiryPlan
from sageserve_graph_store.store import GraphStore
from sageserve_graph_store.timestamps import END_OF_TIME, NO_TIME, as_text, format_duration
from sageserve_server import logs
from sageserve_server.history_limit import HistoryLimit

_PASSES_PER_PERIOD = 20  # so data outlives `keep` by at most 5%
_MAX_PAUSE_SECONDS = 3600
# Sleep time per unit of work time. Removing gets a larger share than scanning, since it must keep up with the writers.
_SCAN_SLEEP_RATIO, _REMOVAL_SLEEP_RATIO = 3, 0.25


class ExpiryScheduler:
    """Removes what is older than `keep`, unless a served model reads it."""

    def __init__(
        self,
        store: GraphStore,
        keep: str,
        allow_mass_expiry: bool,
        find_history_limit: Callable[[], HistoryLimit | None],
        stopping: threading.Event,
    ) -> None:
        self._store = store
        self._expiry = Expiry(store, keep)
        self._find_history_limit = find_history_limit
        self._reported_limit: HistoryLimit | None = None
        self._keep = keep
        self._allow_mass_expiry = allow_mass_expiry
        self._stopping = stopping
        self._last_pass: tuple[int, float] | None = None  # cutoff and monotonic end time

    def run_pass_if_due(self) -> None:
        plan = ExpiryPlan(self._compute_cutoff())
        if plan.cutoff <= NO_TIME:
            return
        if self._last_pass:
            is_small_change = abs(plan.cutoff - self._last_pass[0]) < self._expiry.get_period() / _PASSES_PER_PERIOD
            if is_small_change and time.monotonic() < self._last_pass[1] + _MAX_PAUSE_SECONDS:
                return
        self._run_throttled(0 for _ in self._expiry.fill_plan(plan))
        if self._stopping.is_set():  # the plan is incomplete
            return
        if plan.removes_majority and not self._allow_mass_expiry:
            logs.warning(
                "expiry_refused",
                reason=f"`keep` {self._keep} would remove {plan.expired_count:,} of the graph's {plan.event_count:,} "
                "timed nodes and edges, so nothing was removed. Check `keep` and the graph's clock, or set "
                "`allow_mass_expiry`.",
            )
        elif removed_count := self._run_throttled(self._execute_while_unread(plan)):
            logs.info("expired", nodes_and_edges=removed_count)
        self._last_pass = plan.cutoff, time.monotonic()

    def _compute_cutoff(self) -> int:
        if not (limit := self._find_history_limit()):
            self._expiry.advance_clock()  # only here, since it would change the answers of a model that reads history
            return self._expiry.compute_cutoff()
        clock = self._store.ensure_applied().clock
        cutoff, model_cutoff = self._expiry.compute_cutoff(), limit.compute_cutoff(clock)
        period = self._expiry.get_period()
        is_clock_late = clock != NO_TIME and model_cutoff < cutoff - period
        if (limit.keep > period or is_clock_late) and limit != self._reported_limit:
            self._reported_limit = limit
            logs.warning("expiry_limited_by_model", reason=self._describe_limit(limit, clock))
        return min(cutoff, model_cutoff)

    def _describe_limit(self, limit: HistoryLimit, clock: int) -> str:
        is_counted = self._store.read_header().schema.counted_time
        cause = f"`keep` is {self._keep}, but model version {limit.version} reads"
        remedy = f"Train a model with `keep` {self._keep}, and promote it."
        if limit.keep == END_OF_TIME:
            return f"{cause} all history, so nothing is removed. {remedy}"
        length = format_duration(limit.keep, is_counted)
        if limit.keep > self._expiry.get_period():
            return f"{cause} {length} of history, so that much is kept. {remedy}"
        return (
            f"{cause} {length} back from the graph's clock, which is at {as_text(clock, is_counted)}, so that much is "
            "kept. Send events with their times."
        )

    def _execute_while_unread(self, plan: ExpiryPlan) -> Iterator[int]:
        """Stop if a model that reads further back is promoted or pinned during the pass."""
        steps = self._expiry.execute_plan(plan)
        while not (limit := self._find_history_limit()) or plan.cutoff <= limit.compute_cutoff(
            self._store.ensure_applied().clock
        ):
            if (removed_count := next(steps, None)) is None:
                return
            yield removed_count

    def _run_throttled(self, steps: Iterable[int]) -> int:
        """Run `steps` with sleeps in between, and return the sum of the removal counts that they yield."""
        total = 0
        started_at = time.monotonic()
        for removed_count in steps:
            total += removed_count
            ratio = _REMOVAL_SLEEP_RATIO if removed_count else _SCAN_SLEEP_RATIO
            if self._stopping.wait((time.monotonic() - started_at) * ratio):
                break
            started_at = time.monotonic()
        return total
