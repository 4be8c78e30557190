"""Tamper detection and the visibility mask, at one frame per second with the real detector."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import shapely
from scipy.spatial.distance import cdist

from floorflow_common.protocol import VIEW_CELL_CENTERS
from floorflow_edge.vision.detection.detector import PersonDetector
from floorflow_edge.vision.floor.estimation import estimate_floor_plane
from floorflow_edge.vision.monitoring.background_model import (
    BACKGROUND_CHANGE_UPDATE_COUNT,
    PERSON_RADIUS_METERS,
    is_near_any_person,
)
from floorflow_edge.vision.monitoring.tamper_detector import TamperDetector
from floorflow_edge.vision.monitoring.visibility import compute_frustum_mask
from floorflow_sim.rendering.primitives import (
    BOX,
    EMPTY_SOLIDS,
    build_queue_barrier,
    build_upright_solid,
)
from floorflow_sim.rendering.ray_caster import CameraRig
from support.depth import DEFAULT_RIG, read_real_frames, render_depth_frame

PILLAR = build_upright_solid(BOX, 0.8, 0.8, 0, 5, x=1, y=2.5)
PILLAR_AND_WALL = np.vstack([PILLAR, build_upright_solid(BOX, 20, 0.2, 0, 5, y=5.1)])
FRUSTUM_MASK = compute_frustum_mask(render_depth_frame([]), DEFAULT_RIG.floor_plane)


class CameraMonitor:
    """A tamper detector with a person detector, and a clock that advances 1 s per frame."""

    def __init__(self, startup_frames, floor=DEFAULT_RIG.floor_plane):
        self.person_detector = PersonDetector()
        self.floor = floor
        self.clock = count()
        observations = [(frame, self.detect_people(frame)) for frame in startup_frames]
        self.tamper_detector = TamperDetector(floor, observations)

    def detect_people(self, frame):
        return self.person_detector.detect_people(frame, self.floor)

    def check_frames(self, frames, repeat_count=1):
        """Check `frames` `repeat_count` times. Return the last visibility mask and every fault."""
        observations = [(frame, self.detect_people(frame)) for frame in frames]
        results = [
            self.tamper_detector.check_frame(replace(frame, time=next(self.clock)), detections)
            for frame, detections in observations * repeat_count
        ]
        return results[-1][0], [fault for _, fault in results]


def render_frames(frame_count, obstacles=PILLAR_AND_WALL, rig=DEFAULT_RIG, person_count=2):
    """Render `frame_count` frames, each with people at new random positions."""
    rng = np.random.default_rng(frame_count)
    return [
        render_depth_frame(
            rng.uniform([-3, 1], [3, 4.6], (person_count, 2)), rig, rng.integers(1e9), obstacles
        )
        for _ in range(frame_count)
    ]


def test_is_near_any_person_matches_scipy():
    points, people = np.random.default_rng(0).uniform(0, 6, (2, 40, 2))
    expected = (cdist(points, people) < PERSON_RADIUS_METERS).any(axis=1)
    assert (is_near_any_person(points, people) == expected).all()


def test_frustum_mask_contains_only_heads_inside_image():
    centers = VIEW_CELL_CENTERS.reshape(-1, 2)
    u, v, depth = DEFAULT_RIG.project_points(np.c_[centers, np.full(len(centers), 1.5)]).T
    is_in_image = (depth > 0) & (u > 0) & (u < 424) & (v > 0) & (v < 240)
    is_visible = is_in_image & (np.hypot(*centers.T) < 6)
    assert is_visible[FRUSTUM_MASK.ravel()].all()
    assert FRUSTUM_MASK.ravel()[is_visible].mean() > 0.8


def test_mask_excludes_floor_behind_wall_or_pillar_but_not_people_or_desk():
    obstacles = np.vstack([PILLAR_AND_WALL, build_upright_solid(BOX, 2, 0.8, 0, 0.8, -1.5, 3)])
    frames = [
        render_depth_frame([(0, 1.2), (-1, 1.5)], seed=seed, obstacles=obstacles)
        for seed in range(8)
    ]
    mask, _ = CameraMonitor(frames).check_frames(frames, 20)
    occluders = shapely.box(0.6, 2.1, 1.4, 2.9) | shapely.box(-10, 5, 10, 5.2)
    rays = shapely.linestrings(np.stack([0 * VIEW_CELL_CENTERS, VIEW_CELL_CENTERS], axis=2))
    is_occluded = (
        FRUSTUM_MASK
        & shapely.intersects(rays, occluders.buffer(-0.05))
        & (shapely.distance(shapely.points(VIEW_CELL_CENTERS), occluders) > 0.4)
    )
    assert is_occluded.sum() > 10
    assert not mask[is_occluded].any()
    assert mask[FRUSTUM_MASK & ~shapely.intersects(rays, occluders.buffer(0.05))].all()


def test_mask_ends_at_sensor_range_limit():
    rig = CameraRig(2.5, 25)
    frames = [
        replace(frame, depth=frame.depth * (frame.depth < 4000))
        for frame in render_frames(4, EMPTY_SOLIDS, rig)
    ]
    mask, _ = CameraMonitor(frames, rig.floor_plane).check_frames(frames)
    assert 3.5 < VIEW_CELL_CENTERS[mask][:, 1].max() < 4.5


def test_mask_follows_added_and_removed_wall_but_ignores_crowd():
    monitor = CameraMonitor(render_frames(5, EMPTY_SOLIDS))
    mask, crowd_faults = monitor.check_frames(render_frames(10, EMPTY_SOLIDS, person_count=50), 15)
    assert (mask == FRUSTUM_MASK).all()
    mask, wall_faults = monitor.check_frames(render_frames(10), 12)
    assert mask.sum() < 0.9 * FRUSTUM_MASK.sum()
    mask, cleared_faults = monitor.check_frames(render_frames(10, EMPTY_SOLIDS), 6)
    assert mask.sum() >= FRUSTUM_MASK.sum() - 8
    assert not any(crowd_faults + wall_faults + cleared_faults)


@pytest.mark.parametrize("degrees", [3, -3, 12])
@pytest.mark.parametrize("axis", ["tilt", "roll", "heading"])
def test_rotation_sets_knocked_fault_until_pose_is_restored(axis, degrees):
    monitor = CameraMonitor(render_frames(5, person_count=6))
    rotated_rig = replace(DEFAULT_RIG, **{axis: getattr(DEFAULT_RIG, axis) + degrees})
    mask, faults = monitor.check_frames(render_frames(9, rig=rotated_rig, person_count=6))
    assert (mask.any(), faults[-1]) == (False, "knocked")
    mask, faults = monitor.check_frames(render_frames(9))
    assert (mask.any(), faults[-1]) == (True, None)


def test_background_absorbs_new_walls_but_never_a_later_rotation():
    monitor = CameraMonitor(render_frames(5, EMPTY_SOLIDS))
    repeat_count = BACKGROUND_CHANGE_UPDATE_COUNT // 3 + 2
    _, faults = monitor.check_frames(render_frames(9), repeat_count)
    assert not any(faults)
    rotated_frames = render_frames(9, rig=replace(DEFAULT_RIG, heading=93))
    _, faults = monitor.check_frames(rotated_frames, repeat_count)
    assert set(faults[9:]) == {"knocked"}


def test_small_rotation_or_shifted_queue_sets_no_fault():
    def render_queue(shift_meters, rig=DEFAULT_RIG):
        barriers = [
            build_queue_barrier(np.array([x, 1, x, 5]) + [shift_meters, 0] * 2)
            for x in range(-2, 3)
        ]
        positions = np.mgrid[-1.5:2:1, 1.5:4.5:0.6].reshape(2, -1).T + np.array([shift_meters, 0])
        return [render_depth_frame(positions, rig, seed, np.vstack(barriers)) for seed in range(9)]

    monitor = CameraMonitor(render_queue(0))
    tilted_frames = render_queue(0, replace(DEFAULT_RIG, tilt=45.5))
    for frames in (tilted_frames, *map(render_queue, (0.15, 0.3, 0.6))):
        _, faults = monitor.check_frames(frames)
        assert not any(faults)


@pytest.mark.parametrize(("depth_millimeters", "column_count"), [(0, 424), (250, 424), (0, 220)])
def test_covered_lens_empties_mask_at_once_and_sets_fault_later(depth_millimeters, column_count):
    monitor = CameraMonitor(render_frames(5))
    covered_frames = render_frames(5)
    for frame in covered_frames:
        frame.depth[:, :column_count] = depth_millimeters
    mask, faults = monitor.check_frames(covered_frames[:1])
    assert (mask.any(), faults) == (False, [None])
    _, faults = monitor.check_frames(covered_frames)
    assert faults[-1] == "covered"
    mask, faults = monitor.check_frames(render_frames(1))
    assert (mask.any(), faults) == (True, [None])


def test_partly_covered_lens_removes_only_that_part_of_mask():
    monitor = CameraMonitor(render_frames(5, EMPTY_SOLIDS))
    frames = render_frames(10, EMPTY_SOLIDS)
    for frame in frames:
        frame.depth[:, 320:] = 0
    mask, faults = monitor.check_frames(frames, 12)
    assert not any(faults)
    assert mask[FRUSTUM_MASK & (VIEW_CELL_CENTERS[..., 0] < 0)].all()
    assert 0.65 < mask.sum() / FRUSTUM_MASK.sum() < 0.85


@pytest.mark.parametrize("name", ["queue", "corridor_a", "corridor_b", "overhead", "stereo"])
def test_real_recording_sets_no_fault_until_tilted(real_data, name):
    frames = list(read_real_frames(real_data / "depth" / name))
    monitor = CameraMonitor(frames[:14], estimate_floor_plane(frames[:14]))
    mask, faults = monitor.check_frames(frames)
    assert mask.any()
    assert not any(faults)

    # Simulate a tilt of 3 degrees by resampling. Each ray keeps its length.
    _, fy, cx, cy = frames[0].intrinsics
    row_count, column_count = frames[0].depth.shape
    cos, sin = np.cos(np.radians(3)), np.sin(np.radians(3))
    x, y = np.meshgrid(np.arange(column_count) - cx, (np.arange(row_count) - cy) / fy)
    z = cos - sin * y
    u, v = np.rint([x / z + cx, (cos * y + sin) / z * fy + cy]).astype(int)
    is_inside = (u >= 0) & (u < column_count) & (v < row_count)
    depths = [frame.depth[v * is_inside, u * is_inside] * is_inside / z for frame in frames[30:48]]
    _, faults = monitor.check_frames(
        replace(frames[0], depth=depth.astype(np.uint16)) for depth in depths
    )
    assert faults[-1] == "knocked"
