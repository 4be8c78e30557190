"""Person detection with the bundled models, in rendered and in real scenes."""

import os
import subprocess
import sys

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from floorflow_edge.vision.detection import heatmap
from floorflow_edge.vision.detection.detector import (
    BUNDLED_MODEL_PATHS,
    PersonDetector,
    suppress_non_maxima,
)
from floorflow_sim.evaluation.detection import DetectionScore, score_detections
from floorflow_sim.rendering import furniture, primitives
from floorflow_sim.rendering.ray_caster import CameraRig
from floorflow_sim.rendering.rooms import generate_room
from support.commands import run_command
from support.depth import DEFAULT_RIG, load_real_camera_info, render_depth_frame

THREE_POSITIONS = [(-1, 2.5), (-0.45, 2.6), (1.2, 4)]


def test_suppress_non_maxima_merges_votes_near_best():
    votes = np.array([(0.1, 0, 0.5), (0, 0, 1), (3, 3, 0.4), (0.5, 0, 0.8), (7, 0, 1)])
    assert suppress_non_maxima(votes, 0.5) == pytest.approx(np.array([(0.02, 0, 1), (0.5, 0, 0.8)]))


def test_decode_heatmap_matches_numpy():
    model_output = np.random.default_rng(0).random((3, 6, 9), np.float32)
    rows, columns = np.nonzero(model_output[0] > 0.7)
    scores, dx, dy = model_output[:, rows, columns]
    expected = np.c_[-2 + (columns + 0.5) / 8 + dx, 1 + (rows + 0.5) / 8 + dy, scores]
    assert heatmap.decode_heatmap(model_output, -2.0, 1.0, 0.7) == pytest.approx(expected)


@pytest.mark.parametrize("model", BUNDLED_MODEL_PATHS)
def test_bundled_model_detects_people_but_not_barriers(model):
    barrier = primitives.build_queue_barrier(np.array([-3, 1.8, 3, 1.8]))
    frame = render_depth_frame(THREE_POSITIONS, obstacles=barrier)
    detections = PersonDetector(model).detect_people(frame, DEFAULT_RIG.floor_plane)
    assert len(detections) == 3
    assert cdist(THREE_POSITIONS, detections[:, :2]).min(axis=1).max() < 0.15
    assert BUNDLED_MODEL_PATHS[model].stat().st_size < 2_000_000


@pytest.mark.parametrize(
    ("rig", "y"),
    [
        (CameraRig(2, 15, 10), 2.5),
        (CameraRig(5, 15), 5.4),
        (CameraRig(5, 50, -15), 5),
        (CameraRig(3, 90), 0),
    ],
    ids=str,
)
def test_detector_separates_adjacent_people_under_extreme_mount(rig, y):
    positions = [(-0.25, y), (0.25, y)]
    detections = PersonDetector().detect_people(render_depth_frame(positions, rig), rig.floor_plane)
    assert len(detections) == 2
    # At 6 m, a RealSense's own depth error is 14 cm.
    assert cdist(positions, detections[:, :2]).min(axis=1).max() < 0.25


def test_detector_keeps_stationary_person_and_ignores_object_that_replaces_them():
    """Background subtraction would fail both, and would also detect the vacated position."""
    detector = PersonDetector()
    frames = [render_depth_frame([(0.5, 3)], seed=seed) for seed in range(30)]
    for frame in frames * 60:  # 30 minutes at 1 Hz.
        assert len(detector.detect_people(frame, DEFAULT_RIG.floor_plane)) == 1
    rng = np.random.default_rng(0)
    for generate_object in (
        furniture.generate_stanchions,
        furniture.generate_trolley,
        furniture.generate_suitcase,
        furniture.generate_partition,
    ):
        obstacles = primitives.transform_solids(generate_object(rng), 0.5, 3, 1)
        frame = render_depth_frame([], obstacles=obstacles)
        assert len(detector.detect_people(frame, DEFAULT_RIG.floor_plane)) == 0


def test_cropping_grid_to_occupied_cells_does_not_change_detections():
    frame = render_depth_frame(THREE_POSITIONS)
    uncropped_detector = PersonDetector()
    uncropped_detector.model.is_on_cpu = False  # The grid is cropped only on the CPU.
    cropped, uncropped = (
        np.sort(detector.detect_people(frame, DEFAULT_RIG.floor_plane), axis=0)
        for detector in (PersonDetector(), uncropped_detector)
    )
    assert cropped == pytest.approx(uncropped, abs=0.02)


def test_detector_adapts_when_camera_changes():
    detector = PersonDetector()
    for rig in (DEFAULT_RIG, CameraRig(4, 60, resolution=(848, 480)), DEFAULT_RIG):
        (detection,) = detector.detect_people(render_depth_frame([(1, 2)], rig), rig.floor_plane)
        assert detection[:2] == pytest.approx((1, 2), abs=0.1)


@pytest.mark.parametrize(("density", "room_count", "min_f1"), [(None, 200, 0.92), (3.6, 30, 0.95)])
def test_network_exceeds_min_f1_and_trees_on_held_out_rooms(mesh_cast, density, room_count, min_f1):
    detectors = {model: PersonDetector(model) for model in ("net", "trees")}
    scores = dict.fromkeys(detectors, DetectionScore())
    for seed in range(room_count):
        room = generate_room(seed, mesh_cast, density=density)
        for model, detector in detectors.items():
            detections = detector.detect_people(room.frame, room.rig.floor_plane)
            scores[model] = scores[model] + score_detections(room, detections)
    assert scores["net"].f1 > max(min_f1, scores["trees"].f1)
    assert scores["net"].median_error_meters < 0.05


@pytest.mark.parametrize(
    ("name", "min_f1"),
    [("queue", 0.96), ("corridor_a", 0.96), ("overhead", 0.96), ("stereo", 0.85)],
)
def test_detect_reaches_min_f1_on_real_recording(real_data, tmp_path, name, min_f1):
    directory = real_data / "depth" / name
    output_path = tmp_path / "people.csv"
    intrinsics = ",".join(map(str, load_real_camera_info(directory)["intrinsics"]))
    run_command(
        "edge", "detect", directory / "frames", "--out", output_path, "--intrinsics", intrinsics
    )
    labels = np.genfromtxt(directory / "labels.csv", delimiter=",", names=True)
    detections = np.genfromtxt(output_path, delimiter=",", names=True)
    detections = detections[np.isin(detections["frame"], labels["frame"])]
    labels = labels[~np.isnan(labels["x"])]  # NaN marks a labeled frame with no people.

    # A third coordinate of 100 m per frame prevents matches between frames.
    distances = cdist(
        *(np.c_[rows["x"], rows["y"], 100 * rows["frame"]] for rows in (labels, detections))
    )
    scored_distances = distances[labels["ignore"] == 0]
    label_indices, detection_indices = linear_sum_assignment(scored_distances > 0.5)
    matched_indices = detection_indices[scored_distances[label_indices, detection_indices] <= 0.5]
    is_ignored = (distances[labels["ignore"] == 1] <= 0.7).any(axis=0)
    is_in_range = np.hypot(detections["x"], detections["y"]) <= 6
    false_positive_count = np.delete(~is_ignored & is_in_range, matched_indices).sum()
    match_count = len(matched_indices)
    assert 2 * match_count / (match_count + len(scored_distances) + false_positive_count) >= min_f1


def test_telemetry_is_disabled_before_onnxruntime_is_imported():
    code = (
        "import os, sys\n"
        "sys.addaudithook(lambda event, arguments: event == 'import'"
        " and arguments[0] == 'onnxruntime' and print(os.environ['ORT_DISABLE_TELEMETRY']))\n"
        "import floorflow_edge.vision.detection.detector"
    )
    environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"1\n"
