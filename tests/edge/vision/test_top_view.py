"""The top-view projection and the box features, compared with direct NumPy computations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from floorflow_common.errors import InputError
from floorflow_edge.sources.frame import DepthFrame
from floorflow_edge.vision.detection import box_classifier
from floorflow_edge.vision.detection.top_view import (
    CELL_METERS,
    CHANNEL_COUNT,
    HEADROOM_CHANNEL,
    HEIGHT_CHANNEL,
    MAX_HEIGHT_METERS,
    SATURATION_AREA_SQUARE_METERS,
    SLICE_COUNT,
    SLICE_HEIGHTS_METERS,
    TopViewProjector,
)
from floorflow_sim.rendering.primitives import BOX, build_upright_solid
from floorflow_sim.rendering.ray_caster import CameraRig, render_solids
from support.depth import render_depth_frame

MAX_MISMATCH_COUNT = 4  # A point on a cell boundary can round to either side.


@pytest.mark.parametrize(
    ("resolution", "stride"), [((424, 240), 1), ((848, 480), 2), ((1279, 719), 3)]
)
def test_projection_matches_numpy_histogram(resolution, stride):
    rig = CameraRig(2.8, 35, roll=7, resolution=resolution)
    wall = build_upright_solid(BOX, 9, 0.2, 0, 4, y=5)
    frame = render_depth_frame([(0, 2.5), (1, 3.5)], rig, obstacles=wall)
    projector = TopViewProjector(frame, rig.floor_plane)
    # The projector reuses its grid, in which nothing of an earlier frame may remain.
    projector.project_depth(render_depth_frame([(-1, 2)], rig).depth)
    grid = projector.project_depth(frame.depth)

    v, u = (indices * stride for indices in np.nonzero(frame.depth[::stride, ::stride]))
    depth = frame.depth[v, u] / 1000
    x, y, z = (np.c_[u, v, np.ones(len(u))] @ rig.ray_matrix.T * depth[:, None] + [0, 0, 2.8]).T
    x_edges = projector.origin[0] + CELL_METERS * np.arange(grid.shape[2] + 1)
    y_edges = projector.origin[1] + CELL_METERS * np.arange(grid.shape[1] + 1)
    areas = (depth * stride / rig.intrinsics.fx) ** 2 / SATURATION_AREA_SQUARE_METERS
    knots = np.r_[0.25, SLICE_HEIGHTS_METERS, 2.39]
    for slice_index, knot_weights in enumerate(np.eye(len(knots))[1:-1]):
        weights = areas * np.interp(z, knots, knot_weights)
        expected = np.histogram2d(y, x, [y_edges, x_edges], weights=weights)[0]
        assert expected.sum() > 5
        assert (abs(grid[slice_index] - expected.clip(0, 1)) > 0.001).sum() <= MAX_MISMATCH_COUNT

    padded_heights = np.zeros([side + 2 for side in grid.shape[1:]])
    cell_indices = np.digitize(y, y_edges), np.digitize(x, x_edges)
    np.maximum.at(padded_heights, cell_indices, z * ((z > 0.25) & (z < MAX_HEIGHT_METERS)))
    height_errors = abs(grid[HEIGHT_CHANNEL] * MAX_HEIGHT_METERS - padded_heights[1:-1, 1:-1])
    assert (height_errors > 0.03).sum() <= MAX_MISMATCH_COUNT
    assert not grid[:, grid[HEIGHT_CHANNEL] == 0].any()


@pytest.mark.parametrize("camera_height", [2.5, 5])
def test_projected_area_is_independent_of_distance(camera_height):
    rig = CameraRig(camera_height, 90)
    # One square meter, and thin enough that no voxel saturates.
    depth = render_solids(rig, build_upright_solid(BOX, 1, 1, 1.19, 1.2)).depth
    frame = DepthFrame("", 0, (depth * 1000).astype(np.uint16), 0.001, rig.intrinsics)
    grid = TopViewProjector(frame, rig.floor_plane).project_depth(frame.depth)
    assert grid[:SLICE_COUNT].sum() * SATURATION_AREA_SQUARE_METERS == pytest.approx(1, rel=0.04)


@given(st.builds(CameraRig, st.floats(2, 5), st.floats(25, 90), st.floats(-20, 20)))
def test_headroom_matches_highest_sampled_point_in_image(rig):
    frame = DepthFrame("", 0, np.zeros(rig.resolution[::-1]), 1, rig.intrinsics)
    positions = np.random.default_rng(0).uniform(-6, 6, (60, 2))
    heights = np.arange(0.005, 3, 0.01)
    points = np.dstack([np.repeat(positions[:, None], len(heights), 1), np.tile(heights, (60, 1))])
    u, v, depth = np.moveaxis(rig.project_points(points), -1, 0)
    column_count, row_count = rig.resolution
    is_in_image = (depth > 0) & (u >= 0) & (u <= column_count) & (v >= 0) & (v <= row_count)
    expected = (is_in_image * heights).max(axis=1)
    headroom = rig.floor_plane.compute_headroom(frame, positions)
    is_sampled = headroom < 3
    assert headroom[is_sampled] == pytest.approx(expected[is_sampled], abs=0.011)


def test_projector_rejects_mount_with_no_head_in_view():
    rig = CameraRig(1.5, 80, horizontal_fov_degrees=20)
    with pytest.raises(InputError, match="nobody's head"):
        TopViewProjector(render_depth_frame([], rig), rig.floor_plane)


def test_box_features_match_voxel_counts():
    grid = np.zeros((CHANNEL_COUNT, 40, 40), np.float32)
    grid[:SLICE_COUNT] = np.random.default_rng(0).random((SLICE_COUNT, 40, 40)) < 0.2
    grid[HEIGHT_CHANNEL, 20, 20:22] = SLICE_HEIGHTS_METERS[7] / MAX_HEIGHT_METERS
    grid[HEADROOM_CHANNEL:, 20, 20] = 1, 0.3, 0.4
    box = grid[:SLICE_COUNT, 12:29, 12:29]
    distances = abs(np.mgrid[-8:9, -8:9]).max(axis=0)  # Chebyshev, in cells from the center.
    expected = [SLICE_HEIGHTS_METERS[7], 2, MAX_HEIGHT_METERS - SLICE_HEIGHTS_METERS[7], 0.5]
    for ring in (distances <= 2, (distances > 2) & (distances <= 5), distances > 5):
        for slices in (np.s_[9:], np.s_[6:9], np.s_[4:6], np.s_[:4]):
            voxels = box[slices][:, ring]
            expected += [voxels.any(axis=0).sum(), voxels.sum()]
    cells, features = box_classifier.extract_box_features(grid)
    assert cells.tolist() == [[21, 20.5]]
    assert features[0] == pytest.approx(expected)
