"""Stored counts are a function of the frames, not of the order of the deliveries."""

from floorflow_common import protocol
from floorflow_hub.application import open_pipeline
from floorflow_sim.harness.deliveries import build_utc_delivery, commit_delivery, finalize_periods
from floorflow_sim.harness.lane_site import build_lane_settings
from floorflow_sim.harness.simulated_clock import SimulatedClock
from floorflow_sim.scenarios import lanes

# Two cameras resume after gaps here, and two tracks nearly tie for one walker.
START = 1_799_102_040
END = START + 60
FPS = 5
CLOCK_ERRORS_SECONDS = -0.0036, 0.00025, -0.0029
GAPS_BY_CAMERA = [[], [(28.8, 35)], [(11.6, 15.8), (19, 31.6)]]


def compute_line_rows(settings, directory, camera_order):
    """Deliver each camera's frames in `camera_order`, and return the rows of the table `lines`."""
    with open_pipeline(settings, directory, "simulated centroids", SimulatedClock(END)) as pipeline:
        for i in camera_order:
            frames = [
                protocol.DetectionFrame(
                    n,
                    n / FPS + CLOCK_ERRORS_SECONDS[i],
                    lanes.simulate_packed_detections(n / FPS, i, 0.4),
                )
                for n in range(START * FPS, END * FPS)
                if not any(
                    start + 0.1 < n / FPS - START < end - 0.1 for start, end in GAPS_BY_CAMERA[i]
                )
            ]
            batch = protocol.FrameBatch("b", "c", lanes.PACKED_VISIBILITY_MASK, None, frames)
            commit_delivery(pipeline, f"n{i}", build_utc_delivery([batch], END))
        finalize_periods(pipeline)
        return pipeline.database.execute("SELECT * FROM lines").fetchall()


def test_finalizer_stores_same_counts_for_any_delivery_order(tmp_path):
    settings = build_lane_settings(tmp_path, 3, 10)
    expected, *others = (
        compute_line_rows(settings, tmp_path / str(order), order)
        for order in ((0, 1, 2), (2, 1, 0), (1, 2, 0))
    )
    assert sum(row[4] for row in expected) > 20
    assert others == [expected, expected]
