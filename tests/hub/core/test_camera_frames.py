"""Columnar camera frames: selection, concatenation, projection and the frame interval."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from floorflow_common import protocol
from floorflow_hub.core.camera_frames import (
    CameraFrames,
    CameraView,
    PackedFrames,
    estimate_frame_interval,
)
from floorflow_hub.core.geometry import Pose, transform_to_plan
from floorflow_hub.pipeline.projection import PlanProjector


def pack_frames(view_id, times, frame_positions=None):
    """Return one view's frames at `times`. Without `frame_positions`, they have no detections."""
    frame_positions = frame_positions or [np.empty((0, 2))] * len(times)
    frames = [
        protocol.DetectionFrame(0, time, protocol.pack_positions(positions))
        for time, positions in zip(times, frame_positions, strict=True)
    ]
    return PackedFrames.from_frames(view_id, frames, 0)


@given(st.lists(st.integers(0, 3), min_size=4, max_size=4), st.lists(st.integers(0, 3), max_size=5))
def test_frames_keep_positions_when_indexed_and_concatenated(point_counts, indices):
    frame_positions = [np.full((count, 2), i + 1.0) for i, count in enumerate(point_counts)]
    frames = CameraFrames.from_packed_frames([pack_frames(1, range(4), frame_positions)])
    selected = frames[np.array(indices, int)]
    expected = np.vstack([np.empty((0, 2)), *(frame_positions[i] for i in indices)]).tolist()
    assert selected.get_positions().tolist() == expected
    assert CameraFrames.from_parts([selected, selected]).get_positions().tolist() == 2 * expected


@given(st.floats(-360, 360), st.floats(-1e4, 1e4))
def test_projector_applies_pose_and_skips_camera_without_pose(heading, x):
    pose = Pose(x, 5, heading)
    positions = np.array([(1.0, 2.0), (-3.0, 0.5)])
    frames = CameraFrames.from_packed_frames(
        [pack_frames(1, [10, 10.02], [positions, positions + 1]), pack_frames(2, [10], [positions])]
    )
    views = {1: CameraView("calibrated", b""), 2: CameraView("uncalibrated", b"")}
    projector = PlanProjector((), {"calibrated": pose})
    detections = projector.project_detections(frames, views, 0.1)
    assert detections.positions == pytest.approx(transform_to_plan(positions, pose), abs=1e-6)


def test_frame_interval_follows_slowest_camera_that_is_not_stalled():
    fast = pack_frames(1, np.arange(0, 20, 1 / 15))
    slow = pack_frames(2, [0, 0.5, 0.501, 1, 1.5, 2, 9])
    stalled = pack_frames(3, [0, 4, 8])
    assert estimate_frame_interval([CameraFrames.from_packed_frames([fast])]) == 0.1
    all_frames = CameraFrames.from_packed_frames([fast, slow, stalled])
    assert estimate_frame_interval([all_frames]) == pytest.approx(0.5)
    assert estimate_frame_interval([CameraFrames.from_packed_frames([])]) is None
