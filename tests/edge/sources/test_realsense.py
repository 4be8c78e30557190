"""RealSense recordings and live streams, through the real SDK and an emulated camera."""

import csv
import time
from contextlib import closing

import numpy as np
import pytest

from floorflow_common import settings_file
from floorflow_edge.settings import CameraSettings, NodeSettings
from floorflow_edge.sources import read_file_frames
from floorflow_sim.sensors.realsense_emulator import RealSenseEmulator, stream_still_frames
from support.commands import run_command, run_failing_command
from support.depth import DEFAULT_RIG, render_depth_frame

pytestmark = pytest.mark.usefixtures("rs")


def test_recording_round_trips_exactly_beyond_32_sdk_buffers(tmp_path):
    depths = [render_depth_frame([(0, 3)], seed=seed).depth for seed in range(70)]
    path = RealSenseEmulator(DEFAULT_RIG).record_frames(tmp_path / "a.db3", depths)
    frames = list(read_file_frames(path, None))
    assert [frame.name for frame in frames] == [str(number) for number in range(1, 71)]
    assert np.array_equal([frame.depth for frame in frames], depths)
    assert frames[0].intrinsics == pytest.approx(DEFAULT_RIG.intrinsics)
    assert np.diff([frame.time for frame in frames]) == pytest.approx(1 / 15, abs=1e-3)


def test_detect_reads_depth_unit_from_recording(tmp_path):
    depths = [render_depth_frame([(0.5, 3)], seed=seed).depth * 4 for seed in range(5)]
    camera = RealSenseEmulator(DEFAULT_RIG, meters_per_unit=0.00025)
    path = camera.record_frames(tmp_path / "a.db3", depths)
    run_command("edge", "detect", path, "--out", tmp_path / "people.csv")
    rows = list(csv.DictReader((tmp_path / "people.csv").read_text().splitlines()))
    assert [row["frame"] for row in rows] == list("12345")
    assert all(np.hypot(float(row["x"]) - 0.5, float(row["y"]) - 3) < 0.15 for row in rows)


@pytest.fixture(scope="module")
def recording_bytes(rs, tmp_path_factory):
    """The contents of a valid recording of 20 frames."""
    depths = [render_depth_frame([], seed=seed).depth for seed in range(20)]
    path = tmp_path_factory.mktemp("recording") / "a.db3"
    return RealSenseEmulator(DEFAULT_RIG).record_frames(path, depths).read_bytes()


@pytest.mark.parametrize("suffix", [".db3", ".bag"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_detect_rejects_empty_or_truncated_recording(
    recording_bytes, tmp_path, kept_fraction, suffix
):
    path = tmp_path / f"a{suffix}"
    path.write_bytes(recording_bytes[: int(kept_fraction * len(recording_bytes))])
    stderr = run_failing_command("edge", "detect", path, "--out", tmp_path / "people.csv")
    assert "is empty, truncated" in stderr
    assert not (tmp_path / "people.csv").exists()


def test_live_stream_has_monotonic_timestamps(tmp_path):
    depth = render_depth_frame([]).depth
    np.save(tmp_path / "a.npy", depth)
    start_time = time.monotonic()
    with closing(stream_still_frames(str(tmp_path / "a.npy"), 90)) as stream:
        frames = [next(stream) for _ in range(40)]
    assert all(np.array_equal(frame.depth, depth) for frame in frames)
    assert start_time < frames[0].time < frames[-1].time < time.monotonic()


def test_run_reports_absent_camera(tmp_path, silent_hub):
    settings = NodeSettings(silent_hub, "a" * 64, (CameraSettings("gate", "realsense:000"),))
    settings_file.create_settings_file(tmp_path / "node.toml", settings)
    assert "RealSense" in run_failing_command("edge", "run", cwd=tmp_path)


@pytest.mark.parametrize(("usb_type", "is_slow"), [("2.1", True), ("3.2", False)])
def test_live_stream_flags_usb_2(tmp_path, usb_type, is_slow):
    np.save(tmp_path / "a.npy", render_depth_frame([]).depth)
    frame = next(stream_still_frames(str(tmp_path / "a.npy"), 15, usb_type=usb_type))
    assert frame.slow_usb == is_slow
