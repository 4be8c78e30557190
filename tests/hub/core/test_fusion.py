"""`fuse_positions` against an exhaustive search."""

from itertools import combinations

import numpy as np
import pytest

from floorflow_hub.core.fusion import MAX_FUSION_DISTANCE_METERS, fuse_positions


@pytest.mark.parametrize("origin_meters", [0, -1, 5_000_000])
def test_fuse_positions_equals_exhaustive_search_with_tied_distances(origin_meters: int) -> None:
    rng = np.random.default_rng(0)
    time_bins, sources = rng.integers(3, size=(2, 240))
    positions = origin_meters + rng.integers(24, size=(240, 2)) / 8
    pairs = sorted(
        (np.hypot(*(positions[i] - positions[j])), j, i)
        for i, j in combinations(range(len(positions)), 2)
        if time_bins[i] == time_bins[j]
    )
    roots = np.arange(len(positions))
    for distance, j, i in pairs:
        if distance > MAX_FUSION_DISTANCE_METERS:
            break
        if {*sources[roots == roots[i]]}.isdisjoint(sources[roots == roots[j]]):
            roots[roots == roots[j]] = roots[i]

    fused_bins, fused_positions = fuse_positions(time_bins, positions, sources)

    root_rows = np.unique(roots)
    assert len(root_rows) < 200
    assert fused_bins.tolist() == time_bins[root_rows].tolist()
    assert fused_positions.tolist() == [positions[roots == r].mean(0).tolist() for r in root_rows]
