"""Camera transforms, fusion of positions from overlapping sources, and grids."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from floorflow_hub.core.fusion import MAX_FUSION_DISTANCE_METERS, fuse_positions
from floorflow_hub.core.geometry import transform_to_plan
from floorflow_hub.core.grid import Grid, GridMap
from floorflow_hub.core.settings import SiteCameraSettings


def fuse_rows(*rows):
    """Return the fused positions of `rows`, each (second, x, y, source index)."""
    seconds, x, y, source_indices = np.array(rows).T
    return fuse_positions(seconds.astype(int), np.c_[x, y], source_indices.astype(int))[1]


@pytest.mark.parametrize(("heading", "expected"), [(90, (11, 23)), (0, (13, 19)), (180, (7, 21))])
def test_transform_to_plan_applies_position_and_heading(heading, expected):
    camera = SiteCameraSettings("c", 10, 20, heading)
    camera_points = np.array([[1, 3]])  # 1 m to the right and 3 m ahead.
    assert transform_to_plan(camera_points, camera)[0] == pytest.approx(expected)


def test_fusion_merges_only_close_simultaneous_positions_of_different_sources():
    assert fuse_rows((0, 0, 0, 0), (0, 0.2, 0, 1), (0, 0.1, 0.3, 2)) == pytest.approx(0.1)
    assert len(fuse_rows((0, 0, 0, 0), (0, 0.4, 0, 1))) == 2
    assert len(fuse_rows((0, 0, 0, 0), (0, 0.1, 0, 0), (0, 0.05, 0, 1))) == 2
    assert len(fuse_rows((0, 0, 0, 0), (1, 0, 0, 1))) == 2


@given(st.integers(0, 10**6))
def test_fusion_matches_greedy_set_merging(seed):
    rng = np.random.default_rng(seed)
    seconds = rng.integers(2, size=30)
    sources = rng.integers(4, size=30)
    positions = rng.uniform(0, 1.5, (30, 2))
    clusters = [{i} for i in range(30)]
    pairs = [(np.hypot(*positions[i] - positions[j]), i, j) for i, j in combinations(range(30), 2)]
    for distance, i, j in sorted(pairs):
        merged = clusters[i] | clusters[j]
        repeats_source = len({sources[k] for k in merged}) < len(merged) or sources[i] == sources[j]
        if (
            distance <= MAX_FUSION_DISTANCE_METERS
            and seconds[i] == seconds[j]
            and not repeats_source
        ):
            clusters = [merged if k in merged else cluster for k, cluster in enumerate(clusters)]
    expected = [positions[list(cluster)].mean(axis=0) for cluster in set(map(frozenset, clusters))]
    fused_positions = fuse_positions(seconds, positions, sources)[1]
    assert np.sort(fused_positions, axis=0) == pytest.approx(np.sort(expected, axis=0))


def test_grid_union_keeps_cells_aligned():
    grid = Grid.from_bounds((-1, 2, 1, 3), 0.5)
    union = grid.compute_union(Grid.from_bounds((4, -2, 5, 0), 0.5))
    values = np.arange(1, grid.cell_count + 1)
    union_indices = union.compute_cell_indices(grid.compute_cell_centers())
    assert (union.pad_values(values, grid)[union_indices] == values).all()


def test_grid_cell_index_is_negative_outside_half_open_bounds():
    grid = Grid.from_bounds((-1, 2, 1, 3), 0.5)
    positions = np.array([(-1, 2), (1, 2), (-1.01, 2.5)])
    assert grid.compute_cell_indices(positions).tolist() == [0, -1, -1]


def test_map_similarity_ignores_scale_and_unobserved_cells():
    grid = Grid(1, 0, 0, 3, 1)
    grid_map = GridMap(grid, np.array([1.0, 2, 9]))
    assert grid_map.compute_similarity(GridMap(grid, np.array([3, 6, np.nan]))) == pytest.approx(1)
    assert grid_map.compute_similarity(GridMap(Grid(1, 5, 0, 1, 1), np.ones(1))) == 0
