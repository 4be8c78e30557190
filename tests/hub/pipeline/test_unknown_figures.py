"""A live hub's figures for a crowd that it cannot follow, and for a queue that serves nobody."""

import msgspec
import numpy as np
import pytest

from floorflow_common import protocol
from floorflow_hub.core.settings import AlertRule, CountingLine, QueueRegion
from floorflow_sim.harness.lane_site import build_lane_settings
from floorflow_sim.scenarios.lanes import PACKED_VISIBILITY_MASK
from support.lanes import deliver_batches, finalize_pending_periods, open_simulated_hub

# The camera is at (3, 3) on the plan, and sees 3.25 m to each side.
DOOR = CountingLine("door", ((3, 5.5), (3, 0.5)))
QUEUE = QueueRegion("desk", ((1, 1), (5, 1), (5, 5), (1, 5)), ((5, 1), (5, 5)))


def build_settings(directory, **shapes):
    """Return a site with one camera, a period of 60 s, and only `shapes`."""
    no_shapes = {"line": (), "zone": (), "queue": ()}
    return msgspec.structs.replace(build_lane_settings(directory, 1, 60), **no_shapes | shapes)


def iter_snapshots(hub, simulate_positions, fps, duration_seconds):
    """Deliver `simulate_positions(seconds)` at `fps`, and yield the snapshot after each second."""
    start_time = hub.clock.utc_time
    for second in range(duration_seconds):
        frames = [
            protocol.DetectionFrame(
                n, start_time + n / fps, protocol.pack_positions(simulate_positions(n / fps))
            )
            for n in range(second * fps + 1, (second + 1) * fps + 1)
        ]
        hub.clock.advance_time(1)
        batch = protocol.FrameBatch("boot", "c", PACKED_VISIBILITY_MASK, None, frames)
        deliver_batches(hub, "n0", [batch])
        hub.run_iteration()
        yield hub.site_monitor.get_snapshot()


@pytest.mark.parametrize("fps", [1, 5])
def test_dense_crowd_is_counted_or_unknown_with_needed_rate(tmp_path, fps):
    """300 people pass at 2 a square metre."""
    rng = np.random.default_rng(0)
    start_times = 3 + np.arange(300) / (2 * 4 * 1.3) + rng.normal(0, 0.05, 300)
    ys = np.arange(300) * 0.618 % 1 * 4 - 2

    def simulate_positions(seconds):
        xs = 1.3 * (seconds - start_times) - 3.2
        return np.c_[xs, ys][abs(xs) < 3.2]

    with open_simulated_hub(build_settings(tmp_path, line=(DOOR,)), tmp_path) as hub:
        lines = [s.lines["door"] for s in iter_snapshots(hub, simulate_positions, fps, 62)]
        finalize_pending_periods(hub)
        stored = hub.pipeline.database.execute("SELECT inward, outward FROM lines").fetchall()
    if fps == 5:
        assert (lines[20].unknown_reason, lines[50].today_in, stored) == (None, 300, [(300, 0)])
    else:
        assert "5 frames a second" in lines[20].unknown_reason
        assert (lines[20].coverage, lines[20].inward, stored) == (0, None, [])


def test_wait_alert_opens_when_queue_serves_nobody(tmp_path):
    rule = AlertRule("slow", "desk", wait_minutes=0.5, hold=0)
    settings = build_settings(tmp_path, queue=(QUEUE,), alert=(rule,))
    positions = np.c_[np.zeros(5), np.linspace(-1.6, 1.6, 5)]
    with open_simulated_hub(settings, tmp_path) as hub:
        states = [
            (snapshot.queues["desk"], [a.text for a in hub.site_monitor.get_open_alerts()])
            for snapshot in iter_snapshots(hub, lambda _: positions, 5, 50)
        ]
    assert states[20][1] == []
    queue, (text,) = states[-1]
    assert (queue.people, queue.predicted_wait) == (5, None)
    assert queue.stalled_seconds == pytest.approx(47, abs=3)
    assert text == "At least 0.8 minutes' wait, over the limit of 0.5, with nobody being served"
