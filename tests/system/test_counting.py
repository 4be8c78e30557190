"""Counts, waits and calibration through the installed commands."""

import csv

import numpy as np
import pytest

from floorflow_common import keys, protocol
from floorflow_hub.core.settings import (
    Region,
    SiteCameraSettings,
    SiteNodeSettings,
    SiteSettings,
)
from floorflow_hub.storage.calibrations import load_active_poses
from floorflow_sim.scenarios.checkpoint import CAMERA_RIGS
from floorflow_sim.scenarios.social_force import SimulatedTracks
from floorflow_sim.sensors.ideal_detector import (
    compute_rig_visibility_mask,
    simulate_frame_detections,
)
from support.commands import run_command, run_failing_command, wait_until
from support.lanes import SIMULATED_START_TIME, deliver_batches, open_simulated_hub
from support.paths import build_trajectory, sample_detections
from support.web import LOOPBACK_HUB_SETTINGS, SteppingAdminClient, serve_call, start_call

SITE_TOML = """
period = 60
[[zone]]
name = "=hall"
outline = [[0, -2], [10, -2], [10, 2], [0, 2]]
[[queue]]
name = "<b>desk"
outline = [[0, -2], [10, -2], [10, 2], [0, 2]]
exit = [[10, -1], [10, 1]]
target_minutes = 0.25
[[mask]]
name = "staff"
outline = [[-9, 1], [20, 1], [20, 2.5], [-9, 2.5]]
"""


def save_detections_csv(path, trajectories, fps, has_ids, phase=0.0):
    """Write the detections along `trajectories` to a CSV file, and return its path."""
    detections = sample_detections(trajectories, fps, 0.02, phase)
    rows = np.c_[detections.times, detections.positions, detections.track_ids][:, : 3 + has_ids]
    np.savetxt(path, rows, "%.3f", ",", header="time,x,y" + ",id" * has_ids, comments="")
    return path


def read_csv_rows(path):
    """Return the rows of a CSV file as dicts."""
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize(("has_ids", "sensor_count"), [(True, 1), (False, 1), (True, 2)])
def test_analyze_writes_counts_zones_and_waits_with_gaps_blank(tmp_path, has_ids, sensor_count):
    people = [
        build_trajectory((t, -3, 0), (t + 7, 5, 0), (t + 7 + s, 5, 0), (t + 14 + s, 13, 0))
        for t, s in [(0, 0), (10, 10), (245, 0)]
    ]
    trajectories = [*people, build_trajectory((0, -3, 1.7), (14, 13, 1.7))]
    input_paths = [
        save_detections_csv(tmp_path / f"{n}.csv", trajectories, 10, has_ids, 0.03 * n)
        for n in range(sensor_count)
    ]
    (tmp_path / "site.toml").write_text(SITE_TOML)
    options = "--site", "site.toml", "--max-gap", 100, "--line", "a=b=-1,2,-1,-2"
    run_command("hub", "analyze", *input_paths, "--out", "out", *options, cwd=tmp_path)

    output_directory = tmp_path / "out"
    assert (output_directory / "counts.csv").read_text().splitlines()[:3] == [
        "start,end,line,in,out",
        "1970-01-01T00:00:00+00:00,1970-01-01T00:01:00+00:00,a=b,2,0",
        "1970-01-01T00:01:00+00:00,1970-01-01T00:02:00+00:00,a=b,,",
    ]
    assert [row["in"] for row in read_csv_rows(output_directory / "counts.csv")] == [
        "2",
        "",
        "",
        "",
        "1",
    ]
    zone = read_csv_rows(output_directory / "zones.csv")[0]
    queue = read_csv_rows(output_directory / "queues.csv")[0]
    assert (zone["zone"], zone["left"], queue["served"], queue["within_target"]) == (
        "'=hall",
        "2",
        "2",
        "1",
    )
    assert float(queue["mean_wait"]) == float(zone["dwell"]) == pytest.approx(13.75, abs=0.2)
    assert float(
        read_csv_rows(output_directory / "waits.csv")[0]["within_target"]
    ) == pytest.approx(2 / 3, abs=0.001)
    report = (output_directory / "report.html").read_text()
    assert "a=b: 3 in, 0 out" in report
    assert "Queue: &lt;b&gt;desk" in report
    assert (
        "too few people" not in report
    )  # `analyze` withholds nothing from the owner of the files.
    assert "66.7%" in report

    if sensor_count == 2:
        run_command("hub", "analyze", input_paths[0], "--out", output_directory)
        assert {path.name for path in output_directory.glob("*.csv")} == {"days.csv", "periods.csv"}


@pytest.mark.parametrize(
    ("options", "site_toml", "cause"),
    [
        (["--line", "0,0,1,1"], "", "NAME=X1,Y1,X2,Y2"),
        (["--line", "a=0,0,1"], "", "NAME=X1,Y1,X2,Y2"),
        (["--line", "a=1,1,1,1"], "", "the same point"),
        (["--line", "a=0,0,1,nan"], "", "line[1].ends"),
        (["--line", "a=0,0,1,1", "--line", "a=0,0,2,1"], "", "used twice"),
        (
            [],
            SITE_TOML.replace("[[10, -1], [10, 1]]", "[[9, -1], [9, 1]]"),
            "within 0.2 m of the queue's `outline`",
        ),
        (["--line", "a=0,0,1,1"], "", "5 s apart and have no ids"),
    ],
)
def test_analyze_fails_with_one_line_for_invalid_line_or_queue(tmp_path, options, site_toml, cause):
    (tmp_path / "site.toml").write_text(site_toml or "period = 60")
    (tmp_path / "a.csv").write_text("time,x,y\n0,0,0\n5,1,1\n10,2,2\n")
    command = "analyze", "a.csv", "--out", "out", "--site", "site.toml", *options
    assert cause in run_failing_command("hub", *command, cwd=tmp_path)


def test_calibrate_stores_poses_of_running_hub_and_rolls_back(tmp_path):
    cameras = SiteCameraSettings("south-2", 7.5, -0.3, 90), SiteCameraSettings("south-3")
    settings = SiteSettings(
        hub=LOOPBACK_HUB_SETTINGS,
        zone=(Region("east", ((13, 2), (15, 2), (15, 4), (13, 4))),),
        node=(SiteNodeSettings("n", keys.load_public_key(tmp_path / "n"), cameras),),
    )
    times = np.arange(0, 80, 0.2)
    rng = np.random.default_rng(0)
    loops = np.c_[times, 10 + 2.5 * np.sin(times / 2), 3 + 1.5 * np.sin(times / 3.1)]
    detections = sample_detections([loops, build_trajectory((0, 14, 3), (80, 14, 3))], 5)
    tracks = SimulatedTracks(
        detections.times, detections.track_ids, detections.positions, 0 * detections.times
    )

    def build_walk_batch(camera_name):
        """Build one camera's frames of the walk, which starts with the simulated clock."""
        rig = CAMERA_RIGS[camera_name]
        frames = [
            protocol.DetectionFrame(
                i, SIMULATED_START_TIME + times.item(i), protocol.pack_positions(positions)
            )
            for i, positions in enumerate(simulate_frame_detections(rig, tracks, times, rng))
        ]
        mask = protocol.pack_visibility_mask(compute_rig_visibility_mask(rig))
        return protocol.FrameBatch("b", camera_name, mask, None, frames)

    command = "hub", "calibrate", tmp_path / "hub-data"
    assert "no hub is running" in run_failing_command(*command)
    with open_simulated_hub(settings, tmp_path) as hub:
        assert "south-3 saw nobody" in serve_call(
            hub, run_failing_command, *command, "--seconds", 0
        )
        calibration = start_call(run_command, *command, "--seconds", 80)
        wait_until(
            lambda: "calibration" in hub.pipeline.receiver.sinks,
            "the recording to start",
            on_poll=hub.run_iteration,
        )
        hub.clock.advance_time(79)
        deliver_batches(hub, "n", [build_walk_batch(camera.name) for camera in cameras])
        hub.clock.advance_time(1)
        assert "n/south-2 and n/south-3: residual 0." in serve_call(hub, calibration.result)
        poses = load_active_poses(hub.pipeline.database, settings)
        assert poses["n/south-3"] == pytest.approx((12.5, -0.3, 90), abs=1)
        assert hub.pipeline.get_poses() == poses
        (pair,) = SteppingAdminClient(hub).get_json("/calibration")["in_use"]["residuals"]
        assert pair["metres"] < 0.01
        serve_call(hub, run_command, *command, "--rollback")
        assert list(load_active_poses(hub.pipeline.database, settings)) == ["n/south-2"]
    assert "no calibration to roll back" in run_failing_command(*command, "--rollback")
