"""Transforms between a camera's floor coordinates and the plan, and point-in-polygon tests."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from floorflow_common.array_types import BoolArray, Float32Array, Float64Array, Int64Array
from floorflow_common.protocol import VIEW_CELL_METERS, VIEW_SIDE_CELLS


class Pose(NamedTuple):
    """The point on the plan below a camera, and its heading in degrees from the plan's x axis."""

    x: float
    y: float
    heading: float


def transform_to_plan(positions: Float64Array, pose: Pose) -> Float64Array:
    """Transform `positions` (n, 2) to the plan from a camera's floor, where it faces along +y."""
    cos, sin = np.cos(np.radians(pose.heading)), np.sin(np.radians(pose.heading))
    return positions @ np.array([[sin, -cos], [cos, sin]]) + [pose.x, pose.y]


def transform_to_camera(positions: Float64Array, pose: Pose) -> Float64Array:
    """Transform `positions` (n, 2) from the plan to a camera's floor coordinates."""
    return transform_to_plan(positions - [pose.x, pose.y], Pose(0, 0, 180 - pose.heading))


def compute_visible_region(visibility_mask: BoolArray, pose: Pose) -> shapely.Geometry:
    """Return the union of the cells of a camera's 2-D `visibility_mask`, on the plan."""
    rows, edges = np.nonzero(np.diff(visibility_mask, axis=1, prepend=False, append=False))
    runs = shapely.box(edges[::2], rows[::2], edges[1::2], rows[::2] + 1)
    return shapely.transform(
        shapely.union_all(runs),
        lambda cells: transform_to_plan((cells - VIEW_SIDE_CELLS / 2) * VIEW_CELL_METERS, pose),
    )


class Visibility(NamedTuple):
    """The positions that each visible region contains, omitting the regions that contain none."""

    region_indices: Int64Array
    matrix: Float32Array  # (those regions, positions): 1 where the position is inside


class VisibilityCache:
    """Tests fixed positions against visible regions, and caches the last call's regions."""

    def __init__(self, positions: Float64Array) -> None:
        self._positions = positions
        # Keyed by id(), since hashing a geometry costs as much as testing it. The entry holds a
        # reference to the geometry, so that its id is not reused.
        self._cache: dict[int, tuple[shapely.Geometry, Int64Array]] = {}
        self._last_result: tuple[list[int], Visibility] | None = None  # By the regions' ids.

    def compute_visibility_matrix(self, regions: Sequence[shapely.Geometry]) -> Visibility:
        """Return which of the positions each of `regions` contains. Do not modify it."""
        region_ids = list(map(id, regions))
        if self._last_result and self._last_result[0] == region_ids:
            return self._last_result[1]
        self._cache = {
            id(region): self._cache.get(id(region)) or (region, self._find_positions_in(region))
            for region in regions
        }
        position_indices = [self._cache[id(region)][1] for region in regions]
        region_indices = np.flatnonzero([len(indices) for indices in position_indices])
        matrix = np.zeros((len(region_indices), len(self._positions)), np.float32)
        for row, region_index in zip(matrix, region_indices.tolist(), strict=True):
            row[position_indices[region_index]] = 1
        self._last_result = region_ids, Visibility(region_indices, matrix)
        return self._last_result[1]

    def _find_positions_in(self, region: shapely.Geometry) -> Int64Array:
        return np.flatnonzero(is_inside_polygon(region, self._positions))


def is_inside_polygon(polygon: shapely.Geometry, positions: Float64Array) -> BoolArray:
    """Return whether each of `positions` (n, 2) is inside `polygon` or on its boundary.

    A bounding-box test comes first, since it rejects most positions much faster than Shapely.
    """
    left, bottom, right, top = polygon.bounds
    x, y = positions.T
    is_inside = (x >= left) & (x <= right) & (y >= bottom) & (y <= top)
    shapely.prepare(polygon)
    is_inside[is_inside] = shapely.intersects_xy(polygon, x[is_inside], y[is_inside])
    return is_inside
