#!/usr/bin/env python3
"""Calibrate the simulated checkpoint from 5 minutes of tracks, or a real pair of cameras.

    .venv/bin/python scripts/experiments/calibration.py [--real DIRECTORY_A DIRECTORY_B]

Each directory has `frames/`, and a `camera.json` with `intrinsics`. Frames with the same index
are taken to be simultaneous.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from floorflow_common.errors import InputError
from floorflow_edge.sources import read_file_frames
from floorflow_edge.sources.frame import Intrinsics
from floorflow_edge.vision.detection.detector import PersonDetector
from floorflow_edge.vision.floor.estimation import estimate_floor_plane
from floorflow_edge.vision.monitoring.tamper_detector import TamperDetector
from floorflow_hub.analytics.calibration.pairwise_alignment import find_alignment
from floorflow_hub.analytics.calibration.pose_graph import calibrate_cameras
from floorflow_hub.analytics.calibration.trajectories import CameraTrajectories
from floorflow_hub.core.settings import SiteCameraSettings
from floorflow_sim.evaluation import calibration
from floorflow_sim.scenarios.checkpoint import LAYOUT_NAMES, CheckpointScenario

START_HOURS = 6, 6.5, 7, 7.25, 17.75, 18, 18.25, 18.5, 10, 12, 14.5, 21
FIRST_SEED = 10
WARMUP_SECONDS = 1200
RECORDING_SECONDS = 300
REAL_FPS = 4  # Assumed, as the recordings have no timestamps. It only scales the walking speed.
STARTUP_FRAME_COUNT = 60  # For the floor plane and the background model.


def calibrate_simulated_cameras() -> None:
    """Print the maximum pose errors of a calibration that starts at each of START_HOURS."""
    for seed, hour in enumerate(START_HOURS, FIRST_SEED):
        scenario = CheckpointScenario(1, seed=seed)
        start = int(hour * 3600)
        end = start + RECORDING_SECONDS
        trajectories = calibration.simulate_calibration_walk(
            scenario.simulate_tracks(start - WARMUP_SECONDS, end + 1, 5), (start, end), seed
        )
        (layout_index,) = scenario.get_layout_indices(np.array([start]))
        print(f"{hour:g} h, {LAYOUT_NAMES[layout_index]}: ", end="")
        try:
            poses = calibrate_cameras(trajectories, calibration.build_uncalibrated_cameras()).poses
        except InputError as error:
            print(error)
            continue
        meters, degrees = calibration.compute_max_pose_errors(poses)
        print(f"{len(poses)} placed, within {100 * meters:.1f} cm and {degrees:.2f} degrees")


def load_real_trajectories(directory: Path, lag_frames: int) -> CameraTrajectories:
    """Detect and track the people in a recording, with its times delayed by `lag_frames`."""
    intrinsics = Intrinsics(*json.loads((directory / "camera.json").read_text())["intrinsics"])
    frames = list(read_file_frames(directory / "frames", intrinsics))
    detector = PersonDetector()
    floor_plane = estimate_floor_plane(frames[:STARTUP_FRAME_COUNT])
    observations = [(frame, detector.detect_people(frame, floor_plane)) for frame in frames]
    tamper_detector = TamperDetector(floor_plane, observations[:STARTUP_FRAME_COUNT])
    visibility_mask, _ = tamper_detector.check_frame(*observations[0])
    positions = [detections[:, :2] for _, detections in observations]
    times = (np.arange(len(frames)) + lag_frames) / REAL_FPS
    return CameraTrajectories.from_frames(
        times, np.array(list(map(len, positions))), np.vstack(positions), visibility_mask
    )


def calibrate_real_cameras(anchor_directory: Path, second_directory: Path) -> None:
    """Print the alignment and the calibrated poses, with the second camera's clock at five lags."""
    cameras = {"a": SiteCameraSettings("a", 0, 0, 90), "b": SiteCameraSettings("b")}
    anchor = load_real_trajectories(anchor_directory, 0)
    for lag_frames in (0, -2, -1, 1, 2):
        second = load_real_trajectories(second_directory, lag_frames)
        print(f"The second camera {lag_frames:+} frames late: ", end="")
        if alignment := find_alignment(anchor, second, np.random.default_rng(0)):
            residuals = abs(
                alignment.transform(alignment.source_positions) - alignment.target_positions
            )
            print(
                f"{len(residuals)} pairs, {alignment.inlier_fraction:.0%} agree, "
                f"scatter {np.median(residuals):.3f} m; ",
                end="",
            )
        try:
            print(calibrate_cameras({"a": anchor, "b": second}, cameras).poses)
        except InputError as error:
            print(error)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--real", type=Path, nargs=2)
    if directories := parser.parse_args().real:
        calibrate_real_cameras(*directories)
    else:
        calibrate_simulated_cameras()
