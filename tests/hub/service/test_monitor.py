"""Alerts and live snapshots of a hub in simulated time."""

from floorflow_hub.service.monitor import UPDATE_INTERVAL_SECONDS
from floorflow_sim.harness.lane_site import build_lane_settings
from support.commands import wait_until
from support.lanes import (
    SIMULATED_START_TIME,
    STEP_SECONDS,
    deliver_lane_frames,
    finalize_pending_periods,
    open_simulated_hub,
    run_simulated_step,
)


def test_recent_rare_event_raises_alert_until_marked_expected(tmp_path):
    start = SIMULATED_START_TIME - 360
    columns = "series, start, end, summary, expected, nearest"
    insert = f"INSERT INTO events ({columns}) VALUES (1, ?, ?, ?, 0, '[]')"
    with open_simulated_hub(build_lane_settings(tmp_path, 1, 60), tmp_path) as hub:
        deliver_lane_frames(hub, start, start + 301)
        finalize_pending_periods(hub)
        for statement, parameters, expected_alerts in (
            (insert, [start - 9000, start - 8000, "long ago"], []),
            (insert, [start, start + 60, "9 more people"], ["9 more people"]),
            ("UPDATE events SET expected = 1", [], []),
        ):
            hub.pipeline.database.execute(statement, parameters)
            hub.site_monitor.reload_stored_metrics()
            hub.clock.advance_time(UPDATE_INTERVAL_SECONDS)
            hub.run_iteration()
            assert [alert.text for alert in hub.site_monitor.get_open_alerts()] == expected_alerts


def test_live_tracker_resumes_wait_from_final_periods_after_backlog(tmp_path):
    with open_simulated_hub(build_lane_settings(tmp_path, 1, 6), tmp_path) as hub:
        original_tracker = hub.pipeline.live_tracker
        deliver_lane_frames(hub, SIMULATED_START_TIME - 60, SIMULATED_START_TIME)
        finalize_pending_periods(hub)
        wait_until(
            lambda: hub.pipeline.live_tracker is not original_tracker,
            "the successor to take over",
            on_poll=lambda: run_simulated_step(hub),
        )
        assert hub.site_monitor.get_snapshot().time  # The live metrics have no gap.
        successor = hub.pipeline.live_tracker
        wait_until(
            lambda: hub.site_monitor.get_snapshot().queues["queue 0"].predicted_wait,
            "a predicted wait",
            on_poll=lambda: run_simulated_step(hub),
        )
        for _ in range(int(7 / STEP_SECONDS)):
            run_simulated_step(hub)
            finalize_pending_periods(hub)
        assert hub.pipeline.live_tracker is successor  # Without another gap, it is not replaced.
