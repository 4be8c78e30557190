"""A hub whose clock is before its newest frame."""

import pytest

from floorflow_hub.service.clock_monitor import ClockMonitor
from floorflow_sim.harness.lane_site import build_lane_settings
from floorflow_sim.harness.simulated_clock import SimulatedClock
from support.lanes import (
    SIMULATED_START_TIME,
    deliver_lane_frames,
    finalize_pending_periods,
    open_simulated_hub,
)


def test_hub_stores_nothing_until_clock_is_set_when_it_starts_in_the_past(tmp_path):
    settings = build_lane_settings(tmp_path, 1, 60)
    start = SIMULATED_START_TIME - 300
    with open_simulated_hub(settings, tmp_path) as hub:
        assert deliver_lane_frames(hub, start, start + 30).room
    clock = SimulatedClock(SIMULATED_START_TIME - 10**8)
    with open_simulated_hub(settings, tmp_path, clock) as hub:
        hub.run_iteration()
        assert deliver_lane_frames(hub, 0, 0).room == 0
        clock.utc_time = SIMULATED_START_TIME
        hub.run_iteration()
        assert deliver_lane_frames(hub, start + 30, start + 90).room
        finalize_pending_periods(hub)
        rows = hub.pipeline.database.execute("SELECT start, coverage FROM periods").fetchall()
    assert rows == [(start, 1)]


@pytest.mark.parametrize(
    ("is_synchronized", "elapsed_seconds", "expected"),
    [(False, 3000, True), (False, 3700, False), (True, 0, False)],
)
def test_clock_monitor_resumes_storage_after_max_wait_or_synchronization(
    is_synchronized, elapsed_seconds, expected
):
    clock = SimulatedClock(0)
    clock.is_synchronized = lambda: is_synchronized
    monitor = ClockMonitor(10**9, clock)
    clock.advance_time(elapsed_seconds)
    monitor.update_reliability()
    assert monitor.is_unreliable == expected
