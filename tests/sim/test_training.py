"""The detector's training targets, and a short run of the training script."""

import os
import subprocess
import sys

import numpy as np
import pytest

from floorflow_edge.vision.detection.detector import PersonDetector
from floorflow_edge.vision.detection.top_view import CELL_METERS, HEIGHT_CHANNEL, RAY_X_CHANNEL
from floorflow_sim.training import dataset
from support.depth import DEFAULT_RIG, render_depth_frame
from support.manual import REPOSITORY_ROOT


def test_crop_targets_point_at_head_cell_with_or_without_flip():
    cell_values = np.zeros((1, 16), np.int8)
    cell_values[0, [HEIGHT_CHANNEL, RAY_X_CHANNEL]] = 100, 50
    example = dataset.TrainingExample(
        (80, 80), np.uint8([[30, 41]]), cell_values, np.float32([[30.5, 41.5, 1]])
    )
    batch = dataset.sample_batch([example] * 20, np.random.default_rng(0))
    assert set(batch.grids[..., RAY_X_CHANNEL].sum(axis=(1, 2))) == {-50, 50}
    for grid, heatmap, offsets in zip(*batch, strict=True):
        (head,) = (np.argwhere(grid[..., HEIGHT_CHANNEL])[:, ::-1] + 0.5) * CELL_METERS
        centers = (np.indices(heatmap.shape)[::-1] + 0.5) * 2 * CELL_METERS
        distances = np.hypot(*(centers - head[:, None, None]))
        assert (heatmap == np.select([distances < 0.14, distances < 0.24], [1, -1])).all()
        assert (centers + offsets)[:, heatmap != 0].T - head == pytest.approx(0, abs=1e-6)


def test_short_training_run_writes_models_that_detect_person(tmp_path):
    pytest.importorskip("anny", reason="needs the train extra")
    # At 160 steps, some training seeds still give a false detection.
    options = ["--rooms", "320", "--steps", "250", "--workers", "1", "--out", tmp_path]
    subprocess.run(
        [sys.executable, REPOSITORY_ROOT / "scripts/train_detector.py", *options],
        check=True,
        # Beside other tests, a second thread would only busy-wait.
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    frame = render_depth_frame([(0.5, 3)])
    for model in ("net.onnx", "trees.onnx"):
        detector = PersonDetector(model, config_directory=tmp_path)
        detections = detector.detect_people(frame, DEFAULT_RIG.floor_plane)
        assert detections[:, :2] == pytest.approx(np.array([(0.5, 3)]), abs=0.15)
