"""The fraction of each line and region that was observed in a time range."""

from collections.abc import Sequence

import numpy as np
import shapely
from numpy.typing import ArrayLike

from floorflow_common.array_types import AnyArray, Float64Array
from floorflow_hub.core.geometry import Visibility, VisibilityCache
from floorflow_hub.core.observations import Observations, find_observed_positions

SAMPLES_PER_SIDE = 16  # Along a line, and along each side of a polygon's bounding box.
# Shapes are drawn up to walls and around pillars, so a part this close to a view is not missing.
VIEW_MARGIN_METERS = 0.5


class CoverageEstimator:
    """Estimates coverage by testing sample points of each boundary against the visible regions."""

    def __init__(
        self, boundaries: Sequence[ArrayLike], samples_per_side: int = SAMPLES_PER_SIDE
    ) -> None:
        samples = [_sample_boundary(np.array(b, float), samples_per_side) for b in boundaries]
        self._samples = np.vstack([np.empty((0, 2)), *samples])
        self._visibility = VisibilityCache(self._samples)
        self._regions: list[shapely.Geometry] = []  # For which `_visible_fractions` is valid.
        self._visible_counts = np.zeros(len(boundaries))  # Of samples, in the last call's regions.
        self._counted_visibility: Visibility | None = None
        self._visible_fractions = np.zeros(len(boundaries))
        self._boundary_indices = np.repeat(np.arange(len(boundaries)), list(map(len, samples)))
        self._boundary_count = len(boundaries)

    def compute_fractions(
        self, sources: Sequence[Observations], start_time: int, length_seconds: int
    ) -> list[float]:
        """Return each boundary's mean coverage, relative to the part visible to any source."""
        visibility = self._visibility.compute_visibility_matrix(
            [source.visible_region for source in sources]
        )
        is_observed, run_indices = find_observed_positions(
            sources, visibility, start_time, length_seconds
        )
        sample_coverage = np.bincount(run_indices) @ is_observed / length_seconds
        if visibility is not self._counted_visibility:
            self._counted_visibility = visibility
            self._visible_counts = self._sum_by_boundary(visibility.matrix.any(axis=0))
        return (self._sum_by_boundary(sample_coverage) / self._visible_counts.clip(1)).tolist()

    def compute_visible_fractions(self, sources: Sequence[Observations]) -> Float64Array:
        """Return the fraction of each boundary that some source can see, whether or not it does."""
        regions = [source.visible_region for source in sources]
        if list(map(id, regions)) != list(map(id, self._regions)):
            self._regions = regions
            is_visible = self._visibility.compute_visibility_matrix(regions).matrix.any(axis=0)
            is_missing = ~is_visible & all(source.has_known_view for source in sources)
            rows = np.flatnonzero(is_missing)
            nearby, _ = shapely.STRtree(regions).query(
                shapely.points(self._samples[rows]), "dwithin", VIEW_MARGIN_METERS
            )
            is_missing[rows[nearby]] = False
            visible_counts, missing_counts = map(self._sum_by_boundary, (is_visible, is_missing))
            self._visible_fractions = visible_counts / (visible_counts + missing_counts).clip(1)
        return self._visible_fractions

    def _sum_by_boundary(self, sample_values: AnyArray) -> Float64Array:
        """Return the sum of each boundary's `sample_values`."""
        sums = np.bincount(self._boundary_indices, sample_values, self._boundary_count)
        return sums.astype(float, copy=False)


def _sample_boundary(vertices: Float64Array, samples_per_side: int) -> Float64Array:
    """Return evenly spaced points on a line or inside a polygon, shape (n, 2) with n >= 1."""
    fractions = (np.arange(samples_per_side) + 0.5) / samples_per_side
    if len(vertices) == 2:
        return vertices[0] + np.outer(fractions, vertices[1] - vertices[0])
    polygon = shapely.Polygon(vertices)
    unit_grid = np.stack(np.meshgrid(fractions, fractions), axis=-1).reshape(-1, 2)
    samples = vertices.min(axis=0) + unit_grid * np.ptp(vertices, axis=0)
    return np.vstack(
        [samples[shapely.contains_xy(polygon, samples)], polygon.point_on_surface().coords]
    )
