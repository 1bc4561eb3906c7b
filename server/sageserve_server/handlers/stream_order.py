"""Submits a stream's items, so that each gives what it would if they ran one at a time."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from sageserve.errors import SageServeError
from sageserve.packed import SERVER_MESSAGES as MESSAGES
from sageserve_graph_store.backoff import AttemptBackoff
from sageserve_server.batching import Call, sanitize_error
from sageserve_server.handlers.event_runs import EventRunCall, is_update, list_candidates

_RESPONSE_TYPES = {method: getattr(MESSAGES, f"{method}Response") for method in ("Embed", "Predict", "UpdateGraph")}


class StreamSequencer:
    """An item waits for every earlier one that could affect it, or be affected by it.

    Consecutive reads run together, and consecutive updates commit together, in order. Erasures have a queue of their
    own, so they are a third phase. Items that alternate run together only where `EventRun` allows.
    """

    def __init__(self, submit: Callable[[Call], None]) -> None:
        self._submit = submit
        # The unanswered calls of the latest run of consecutive calls in one phase.
        self._phase = ""
        self._phase_calls: set[Call] = set()
        self._waiting_calls: deque[Call] = deque()
        self._task: asyncio.Task[None] | None = None  # runs while any call is waiting
        self._run_backoff = AttemptBackoff()

    def append(self, call: Call) -> None:
        if not self._waiting_calls and (_get_phase(call) == self._phase or not self._phase_calls):
            return self._submit_in_phase(call)
        self._waiting_calls.append(call)
        if len(self._waiting_calls) == 1:
            self._task = asyncio.create_task(self._submit_waiting_calls())

    def discard(self, call: Call) -> None:
        """Forget a call that has been answered."""
        self._phase_calls.discard(call)

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _submit_waiting_calls(self) -> None:
        try:
            while self._waiting_calls:
                if _get_phase(self._waiting_calls[0]) != self._phase:
                    if unfinished := [call.future for call in self._phase_calls if not call.future.done()]:
                        await asyncio.wait(unfinished)
                    self._phase = ""
                    if await self._process_event_run():
                        continue
                self._submit_in_phase(self._waiting_calls.popleft())
        except Exception as error:  # or the stream would hang
            self._fail_waiting_calls(len(self._waiting_calls), sanitize_error(error))

    def _submit_in_phase(self, call: Call) -> None:
        self._phase = _get_phase(call)
        self._phase_calls.add(call)
        self._submit_now(call)

    def _submit_now(self, call: Call) -> None:
        call.arrived_at = time.monotonic()  # the response must reflect updates up to this time
        try:
            self._submit(call)
        except SageServeError as error:
            call.future.set_result(sanitize_error(error))

    async def _process_event_run(self) -> bool:
        """Answer the run of events at the start of the waiting calls. Return False if there is none."""
        if not (self._run_backoff.should_attempt() and (items := list_candidates(self._waiting_calls))):
            return False
        updates = list(filter(is_update, items))
        raw, size = b"".join(call.raw for call in updates), sum(call.size for call in updates)
        first = updates[0]
        run = EventRunCall(
            first.method, first.request, raw, size, time.monotonic(), first.deadline, asyncio.Future(), items=items
        )
        try:
            self._submit(run)
        except SageServeError:
            return False
        outcome = await run.future
        if run.is_finished:
            self._run_backoff.record_attempt(run.length > 0)
            await self._resolve_run_items(run)
            return run.length > 0
        assert isinstance(outcome, SageServeError)
        self._fail_waiting_calls(len(items), outcome)  # any of the updates may have been applied, or may still be
        return True

    async def _resolve_run_items(self, run: EventRunCall) -> None:
        """Answer in order, with versions that do not decrease even while other writers move the graph."""
        items = run.items[: run.length]
        reads = {call: self._submit_read(call, run.model_version) for call in items if not is_update(call)}
        newest_version = ""
        for call in items:
            outcome = await reads[call] if call in reads else run.update_outcomes[call]
            if _parse_sequence(version := _get_version(call, outcome, newest_version)) >= _parse_sequence(
                newest_version
            ):
                newest_version = version
            elif call in reads:
                outcome = await self._submit_read(call, run.model_version)
                newest_version = _get_version(call, outcome, newest_version)
            else:
                assert isinstance(outcome, bytes)
                response = MESSAGES.UpdateGraphResponse.FromString(outcome)
                response.graph_version = newest_version  # which also has this update
                outcome = response.SerializeToString()
            self._waiting_calls.popleft().future.set_result(outcome)

    def _submit_read(self, call: Call, model_version: int) -> asyncio.Future[bytes | SageServeError]:
        """Pin the model, since one that is promoted meanwhile may not answer events as of their own times."""
        call.request.model_version = model_version
        read = replace(call, raw=call.request.SerializeToString(), future=asyncio.Future())
        self._submit_now(read)
        return read.future

    def _fail_waiting_calls(self, count: int, error: SageServeError) -> None:
        for _ in range(count):
            self._waiting_calls.popleft().future.set_result(error)


def _get_phase(call: Call) -> str:
    return "read" if not is_update(call) else "erase" if call.request.erase else "update"


def _get_version(call: Call, outcome: bytes | SageServeError, default: str) -> str:
    return _RESPONSE_TYPES[call.method].FromString(outcome).graph_version if isinstance(outcome, bytes) else default


def _parse_sequence(version: str) -> int:
    return int(version.partition("-")[0] or 0)
