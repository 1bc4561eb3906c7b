"""The adaptive batch delay, on a fake clock."""

from types import SimpleNamespace

import pytest

from sageserve_server import batching


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(wall=0.0, cpu=0.0)
    monkeypatch.setattr(batching, "time", SimpleNamespace(monotonic=lambda: clock.wall, process_time=lambda: clock.cpu))
    return clock


@pytest.fixture
def measure_delay(clock):
    """Return a call's delay in seconds after `windows`, each a pair of CPU share and call count."""

    def measure(windows, size=1, idle_seconds=0):
        delay = batching.AdaptiveBatchDelay()
        for cpu_share, call_count in windows:
            clock.wall, clock.cpu = clock.wall + 0.025, clock.cpu + 0.025 * cpu_share
            delay.record_batch(call_count)
        return delay.get_delay_seconds(SimpleNamespace(size=size, arrived_at=clock.wall + idle_seconds), 256)

    return measure


SATURATED = [(1.0, 32)] * 50


def test_calls_are_delayed_only_in_a_saturated_server_and_for_a_bounded_time(measure_delay):
    assert measure_delay(SATURATED) == 0.014
    assert measure_delay([(0.7, 32)] * 50) == 0
    assert measure_delay(SATURATED + [(0.7, 32)] * 14) == 0


def test_a_single_caller_a_full_batch_and_the_first_call_after_idling_are_not_delayed(measure_delay):
    assert measure_delay([*SATURATED, (1.0, 1)]) == 0
    assert measure_delay(SATURATED, size=200) == 0
    assert measure_delay(SATURATED, idle_seconds=1) == 0


@pytest.mark.parametrize(("cpu_share", "call_count", "expected"), [(1.0, 1, True), (0.7, 1, False), (1.0, 32, False)])
def test_a_backlog_is_suspected_if_single_calls_saturate_the_cpu(clock, cpu_share, call_count, expected):
    delay = batching.AdaptiveBatchDelay()
    clock.wall, clock.cpu = 0.025, 0.025 * cpu_share
    delay.record_batch(call_count)
    assert delay.may_have_backlog == expected
