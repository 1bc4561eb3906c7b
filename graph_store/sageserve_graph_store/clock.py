"""The graph's clock: the newest stored time that was not in the future when it was written.

A future time is stored, but does not move the clock. The earliest one is remembered, so that the clock cannot freeze.
"""

from time import time_ns
from typing import NamedTuple

import numpy as np

from sageserve_graph_store.schema import Schema
from sageserve_graph_store.timestamps import NO_TIME, SECOND
from sageserve_kernels.arrays import Ints
from sageserve_kernels.jit import inlined, kernel

MAX_DATE_SKEW = 60 * SECOND
_MIN_COUNTER_JUMP = 100 * SECOND


class ClockState(NamedTuple):
    clock: int = NO_TIME
    future_time: int = NO_TIME  # the earliest future time that is after `clock`


NO_CLOCK = ClockState()


def read_system_time(schema: Schema) -> int:
    """Return microseconds since 1970, or NO_TIME if the graph's times are counters."""
    return NO_TIME if schema.counted_time else time_ns() // 1000


@inlined
def move_clock(clock: int, future_time: int, time: int) -> tuple[int, int]:
    """Return the state with the clock at `time` or later."""
    clock = max(clock, time)
    return clock, future_time if future_time > clock else NO_TIME


@inlined
def begin_write(clock: int, future_time: int, system_time: int) -> tuple[int, int]:
    """Return the state with the clock at a remembered date that `system_time` has passed."""
    return move_clock(clock, future_time, future_time if future_time <= system_time else NO_TIME)


@inlined
def _is_future(clock: int, time: int, system_time: int) -> bool:
    if system_time != NO_TIME:
        # A default time follows the clock, even if another writer's system clock is ahead of this one's.
        return time > max(system_time + MAX_DATE_SKEW, clock + 1)
    return clock != NO_TIME and time > clock + max(abs(clock), _MIN_COUNTER_JUMP)


@inlined
def observe_time(clock: int, future_time: int, time: int, system_time: int) -> tuple[int, int]:
    """Return the state after `time` is written. All are microseconds, and `system_time` is NO_TIME for counters."""
    is_confirmed = system_time == NO_TIME and future_time != NO_TIME and future_time != time
    if is_confirmed and _is_future(clock, time, system_time):
        clock, future_time = move_clock(clock, future_time, min(time, future_time))
    if not _is_future(clock, time, system_time):
        return move_clock(clock, future_time, time)
    return clock, time if future_time == NO_TIME else min(time, future_time)


def observe_unordered_times(schema: Schema, state: ClockState, times: Ints) -> ClockState:
    """Return the state after a load of `times`, which count as written in ascending order."""
    return ClockState(*_observe_times(*state, np.sort(times), read_system_time(schema)))


@kernel
def _observe_times(clock: int, future_time: int, times: Ints, system_time: int) -> tuple[int, int]:
    clock, future_time = begin_write(clock, future_time, system_time)
    for time in times:
        clock, future_time = observe_time(clock, future_time, time, system_time)
    return clock, future_time
