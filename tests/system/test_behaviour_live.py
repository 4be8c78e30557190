"""A hub that trains a behavior model on a hall's frames and then applies it, in simulated time."""

import logging

import numpy as np
from msgspec.structs import replace

from floorflow_common import protocol
from floorflow_hub.application import open_hub
from floorflow_hub.core.geometry import Pose, transform_to_camera
from floorflow_hub.core.settings import SiteCameraSettings, SiteNodeSettings, SiteSettings
from floorflow_hub.storage.behaviour import load_model
from floorflow_hub.storage.series import Series
from floorflow_sim.harness.simulated_clock import SimulatedClock
from support.commands import wait_until
from support.depth import pack_rectangle_mask
from support.hall import (
    BEHAVIOUR_SETTINGS,
    EAST_POSITION,
    MIDDLE_POSITION,
    build_timed_trajectory,
    generate_baseline_trajectories,
)
from support.lanes import (
    SIMULATED_START_TIME,
    deliver_batches,
    finalize_pending_periods,
    open_simulated_hub,
)
from support.paths import sample_detections
from support.web import LOOPBACK_HUB_SETTINGS, SteppingAdminClient

POSE = Pose(5, 3, 90)
FPS = 5
SETTINGS = SiteSettings(
    period=60,
    hub=LOOPBACK_HUB_SETTINGS,
    behaviour=BEHAVIOUR_SETTINGS,
    node=(SiteNodeSettings("n", "1" * 64, (SiteCameraSettings("c", *POSE),)),),
)


def deliver_detections(hub, detections, start, end):
    """Deliver the camera's frames of `detections` from `start` to `end` (UTC)."""
    frames = []
    for number in range(int(start * FPS), int(end * FPS)):
        rows = slice(*np.searchsorted(detections.times, (number + np.array([-0.1, 0.1])) / FPS))
        points = protocol.pack_positions(transform_to_camera(detections.positions[rows], POSE))
        frames.append(protocol.DetectionFrame(number, number / FPS, points))
    batch = protocol.FrameBatch("b", "c", pack_rectangle_mask(-6, -6, 6, 6), None, frames)
    assert deliver_batches(hub, "n", [batch]).committed == 1


def run_until_idle(hub):
    """Run the main loop until the complete periods are stored and analyzed."""
    hub.run_iteration()
    wait_until(lambda: hub.is_idle, "the analysis", on_poll=hub.run_iteration)


def fetch_crowd(hub):
    """Return the hall's live crowd state from the API."""
    return SteppingAdminClient(hub).get_json("/now")["crowds"]["floor"]


def load_series(hub):
    """Return the hall's stored series."""
    return Series.from_area_name(hub.pipeline.database, SETTINGS, None)


def test_hub_trains_model_resumes_after_restart_and_raises_live_alert(tmp_path, caplog):
    clock = SimulatedClock(SIMULATED_START_TIME)
    start = SIMULATED_START_TIME - 1800
    report_path = tmp_path / SETTINGS.hub.data / "report.html"
    baseline = sample_detections(
        generate_baseline_trajectories(700, start, interval_seconds=2), FPS, noise_std_meters=0.03
    )
    with open_hub(SETTINGS, tmp_path, clock=clock) as hub:
        assert "after 30 journeys; 0 have" in fetch_crowd(hub)["learning"]
        deliver_detections(hub, baseline, start, start + 181)
        run_until_idle(hub)
        clock.advance_time(1)
        assert "on new zones; 0 have" in fetch_crowd(hub)["learning"]
        deliver_detections(hub, baseline, start + 181, start + 1201)
        run_until_idle(hub)
        journey_count = load_model(load_series(hub), SETTINGS)[1].journey_count
    assert abs(journey_count - 510) < 15
    assert "Main routes" in report_path.read_text()

    with open_simulated_hub(SETTINGS, tmp_path, clock) as hub, caplog.at_level(logging.WARNING):
        admin = SteppingAdminClient(hub)
        deliver_detections(hub, baseline, start + 1201, start + 1501)
        finalize_pending_periods(hub)
        assert fetch_crowd(hub)["people"] is None  # The last frame is minutes old.
        series = load_series(hub)
        assert abs(load_model(series, SETTINGS)[1].journey_count - journey_count - 100) < 15
        assert series.select_rows("crowd_alerts", "kind") == []

        routes = [
            np.add([(1, 2), MIDDLE_POSITION, EAST_POSITION], [x, y])
            for x in (-1, 0, 1)
            for y in (-0.6, 0, 0.6)
        ]
        jam = sample_detections(
            [build_timed_trajectory(clock.utc_time, route, pause_seconds=600) for route in routes],
            FPS,
        )

        def stream_second():
            """Deliver and process one more second of the jam, for at most 90 s."""
            assert clock.utc_time < jam.times[0] + 90
            clock.advance_time(1)
            deliver_detections(hub, jam, clock.utc_time - 1, clock.utc_time)
            hub.run_iteration()

        wait_until(lambda: fetch_crowd(hub)["alerts"], "a crowd alert", on_poll=stream_second)
        wait_until(
            lambda: fetch_crowd(hub)["valence"] == "negative",
            "negative valence",
            on_poll=stream_second,
        )
        crowd = fetch_crowd(hub)
        assert (crowd["people"], crowd["alerts"]) == (9, ["stop"])
        assert crowd["delay"] > 2
        assert crowd["zones"] is None  # They need the permission for points.
        zones = admin.get_json("/points")["zones"]["floor"]
        assert sum(zone["people"] for zone in zones) == 9
        assert list(zones[0]["ahead"]) == list(crowd["people_ahead"]) == ["60", "300"]
        wait_until(
            lambda: any(a.name == "Sudden stop" for a in hub.site_monitor.get_open_alerts()),
            "the alert to open",
            on_poll=stream_second,
        )
        assert 1 <= crowd["state"] <= 30
        assert "crowd alert in floor: stop, 9 people" in caplog.text
        assert caplog.text.count("crowd alert") == 1

        admin.call_api("POST", "/edits", {"type": "relearn"})
        assert "after 30 journeys" in fetch_crowd(hub)["learning"]

    without_valence = replace(SETTINGS, behaviour=replace(BEHAVIOUR_SETTINGS, valence=False))
    with open_hub(without_valence, tmp_path, clock=clock) as hub:
        run_until_idle(hub)
    assert "Valence" not in report_path.read_text()
