"""Camera calibration from trajectories, and pose drift detection, at the simulated checkpoint."""

import zlib
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import orthogonal_procrustes

from floorflow_common.errors import InputError
from floorflow_hub.analytics.calibration import pairwise_alignment
from floorflow_hub.analytics.calibration.drift import PoseDriftMonitor
from floorflow_hub.analytics.calibration.pose_graph import calibrate_cameras
from floorflow_hub.core.concurrency import run_to_completion
from floorflow_hub.core.geometry import transform_to_camera
from floorflow_hub.core.settings import SiteCameraSettings
from floorflow_sim.evaluation.calibration import (
    build_uncalibrated_cameras,
    compute_max_pose_errors,
    simulate_calibration_walk,
)
from floorflow_sim.scenarios.checkpoint import CAMERA_RIGS, CheckpointScenario
from floorflow_sim.scenarios.social_force import SimulatedTracks
from floorflow_sim.sensors.ideal_detector import compute_rig_visible_region, get_rig_pose
from support.paths import build_trajectory, sample_detections

PEAK_TIME_RANGE = 23400, 23700
MAX_POSE_ERRORS = 0.05, 1  # Meters and degrees.
PAIR_RIGS = {name: CAMERA_RIGS[name] for name in ("south-2", "south-3")}
PAIR_CAMERAS = {
    "south-2/c": SiteCameraSettings("c", 7.5, -0.3, 90),
    "south-3/c": SiteCameraSettings("c"),
}


@pytest.fixture(scope="module")
def peak_tracks():
    start, end = PEAK_TIME_RANGE
    return CheckpointScenario(1, seed=5).simulate_tracks(start - 1200, end + 1, 5)


@pytest.fixture(scope="module")
def trajectories(peak_tracks):
    """Five minutes from seven cameras, whose clock offsets are up to 5 s."""
    return simulate_calibration_walk(peak_tracks, PEAK_TIME_RANGE, 0)


@pytest.fixture(scope="module")
def aligned_pair_trajectories(peak_tracks):
    return simulate_calibration_walk(peak_tracks, PEAK_TIME_RANGE, 2, PAIR_RIGS, 5)


def record_with_camera_pair(trajectory):
    """Return what each camera of `PAIR_RIGS` records of one person's `trajectory`."""
    detections = sample_detections([trajectory], 5)
    times = detections.times
    tracks = SimulatedTracks(times, detections.track_ids, detections.positions, 0 * times)
    return simulate_calibration_walk(tracks, (0, int(times[-1])), 0, PAIR_RIGS)


def build_control_point_camera(rig):
    """Return settings for `rig` with two exact control points and no pose."""
    plan_points = np.array([(3.0, 8), (6, 7)])
    camera_points = transform_to_camera(plan_points, get_rig_pose(rig))
    return SiteCameraSettings("c", points=tuple(map(tuple, np.c_[camera_points, plan_points])))


def rehash_keys(mapping, hash_seed):
    """Return `mapping` with keys whose hashes depend on `hash_seed`, to emulate PYTHONHASHSEED."""

    class SeededString(str):
        def __hash__(self):
            return zlib.crc32(self.encode(), hash_seed)

    return {SeededString(key): value for key, value in mapping.items()}


@given(st.integers(0, 10**6))
def test_rigid_fit_and_nearest_neighbors_match_scipy_and_numpy(seed):
    rng = np.random.default_rng(seed)
    sources = rng.normal(size=(30, 2)) @ [1, 1j]
    targets = np.exp(7j * rng.random()) * sources + 2 + rng.normal(0, 0.1, 30)
    centered = [
        (points - points.mean()).view(float).reshape(-1, 2) for points in (sources, targets)
    ]
    expected = centered[0] @ orthogonal_procrustes(*centered)[0] @ [1, 1j] + targets.mean()
    transform = pairwise_alignment.fit_rigid_transform(sources, targets)
    assert transform(sources) == pytest.approx(expected)

    source_ticks, target_ticks = np.sort(rng.integers(8, size=(2, 30)))
    is_same_tick = source_ticks[:, None] == target_ticks
    distances = np.where(is_same_tick, abs(sources[:, None] - targets), np.inf)
    _, nearest_distances = pairwise_alignment._find_nearest_neighbors(
        source_ticks, sources, target_ticks, targets
    )
    assert nearest_distances == pytest.approx(distances.min(axis=1))


def test_calibration_estimates_seven_poses_despite_clock_offsets(trajectories):
    result = calibrate_cameras(trajectories, build_uncalibrated_cameras())
    assert (len(result.poses), result.advice) == (7, [])
    assert np.less(compute_max_pose_errors(result.poses), MAX_POSE_ERRORS).all()
    assert len(result.residuals) >= 9
    assert max(residual.metres for residual in result.residuals) < 0.05


def test_calibration_is_independent_of_hash_seed(peak_tracks):
    # With only 30 s of data, several pairs can be aligned only from the initial poses that the
    # control points give. The order of those pairs affects where the optimizer stops.
    start = PEAK_TIME_RANGE[0]
    trajectories = simulate_calibration_walk(peak_tracks, (start, start + 30), 0, fps=5)
    cameras = {f"{name}/c": build_control_point_camera(rig) for name, rig in CAMERA_RIGS.items()}
    first, second = (
        calibrate_cameras(rehash_keys(trajectories, hash_seed), rehash_keys(cameras, hash_seed))
        for hash_seed in (1, 2)
    )
    assert list(first.poses.items()) == list(second.poses.items())
    assert first.residuals == second.residuals


@pytest.mark.parametrize("error_meters", [0.3, 1])
def test_calibration_rejects_and_names_wrong_configured_pose(trajectories, error_meters):
    cameras = {
        f"{name}/c": SiteCameraSettings("c", *get_rig_pose(rig))
        for name, rig in CAMERA_RIGS.items()
    }
    cameras |= {
        "south-1/c": SiteCameraSettings("c", 2.5 + error_meters, -0.3, 90),
        "north-3/c": SiteCameraSettings("c"),
    }
    with pytest.raises(InputError, match=r"poor.*south-1/c.* disagree by (2[89]|3[012]|9.|10.) cm"):
        calibrate_cameras(trajectories, cameras)


@pytest.mark.parametrize(
    ("anchor", "message_pattern"),
    [
        (SiteCameraSettings("c", 18.3, -0.3), "cm from where site.toml has it"),
        (SiteCameraSettings("c"), "give x and y for two cameras"),
    ],
    ids=["wrong", "missing"],
)
def test_calibration_rejects_invalid_anchor_position(trajectories, anchor, message_pattern):
    with pytest.raises(InputError, match=message_pattern):
        calibrate_cameras(trajectories, build_uncalibrated_cameras() | {"south-4/c": anchor})


def test_calibration_rejects_one_straight_track():
    trajectories = record_with_camera_pair(build_trajectory((0, 4, 4), (12, 16, 4)))
    with pytest.raises(InputError, match=r"curves where south-2/c and south-3/c overlap.*straight"):
        calibrate_cameras(trajectories, PAIR_CAMERAS)


def test_calibration_succeeds_with_one_curved_track():
    times = np.arange(0, 80, 0.2)
    curve = np.c_[times, 10 + 2.5 * np.sin(times / 2), 3 + 1.5 * np.sin(times / 3.1)]
    result = calibrate_cameras(record_with_camera_pair(curve), PAIR_CAMERAS)
    assert np.less(compute_max_pose_errors(result.poses), MAX_POSE_ERRORS).all()


def test_calibration_does_not_align_disjoint_views_of_same_lanes(trajectories):
    cameras = {
        "south-1/c": SiteCameraSettings("c", 2.5, -0.3, 90),
        "south-4/c": SiteCameraSettings("c"),
    }
    with pytest.raises(InputError, match="no camera can be placed"):
        calibrate_cameras({name: trajectories[name] for name in cameras}, cameras)


def test_calibration_uses_control_points_and_names_camera_without_detections():
    cameras = {
        "north-1/c": build_control_point_camera(CAMERA_RIGS["north-1"]),
        "offline/c": SiteCameraSettings("c"),
    }
    result = calibrate_cameras({}, cameras)
    assert compute_max_pose_errors(result.poses) == pytest.approx((0, 0), abs=1e-6)
    assert result.advice[0].startswith("offline/c saw nobody")


@pytest.mark.parametrize("pose_change", [{}, {"heading": 93}, {"x": 12.8}, {"x": 13.5}], ids=str)
def test_drift_monitor_logs_pair_once_at_drift_and_once_at_recovery(
    peak_tracks, aligned_pair_trajectories, caplog, pose_change
):
    caplog.set_level("INFO")
    poses = {f"{name}/c": get_rig_pose(rig) for name, rig in PAIR_RIGS.items()}
    regions = {f"{name}/c": compute_rig_visible_region(rig) for name, rig in PAIR_RIGS.items()}
    moved_rigs = PAIR_RIGS | {"south-3": replace(PAIR_RIGS["south-3"], **pose_change)}
    moved = simulate_calibration_walk(peak_tracks, PEAK_TIME_RANGE, 1, moved_rigs, 5)
    monitor = PoseDriftMonitor()
    for trajectories in (moved, moved, moved, aligned_pair_trajectories):
        builders = {name: partial(trajectories.get, name) for name in trajectories}
        run_to_completion(monitor.check_camera_pairs(builders, regions, poses))
    expected_count = 1 if pose_change else 0
    assert caplog.text.count("south-2/c and south-3/c disagree") == expected_count
    assert caplog.text.count("agree again") == expected_count
