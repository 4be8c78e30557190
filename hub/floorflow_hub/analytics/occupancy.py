"""Occupancy maps: the seconds for which each grid cell was observed and was occupied in a period.

`OccupancyHistory` gives access to an area's stored maps.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import compress
from typing import NamedTuple

import numpy as np
import shapely

from floorflow_common.array_types import (
    Float32Array,
    Float64Array,
    Int64Array,
    StrArray,
    UInt16Array,
)
from floorflow_hub.core.cell_pooling import CellPooling
from floorflow_hub.core.fusion import fuse_positions
from floorflow_hub.core.geometry import Visibility, VisibilityCache
from floorflow_hub.core.grid import Grid, GridMap
from floorflow_hub.core.observations import Observations, find_observed_positions
from floorflow_hub.core.settings import SiteSettings

# Yields each row's occupied and observed seconds, shape (cells,). Consecutive rows that observed
# the same seconds share one array.
type MapReader = Callable[[Int64Array], Iterator[tuple[UInt16Array, UInt16Array]]]


@dataclass(frozen=True)
class OccupancyHistory:
    """An area's observed periods, one row each.

    The maps are read on demand, one at a time, so the memory does not grow with periods x cells.
    """

    area_name: str
    period_seconds: int
    grid: Grid
    start_times: Int64Array
    read_maps: MapReader
    mean_people_counts: Float64Array
    coverage: Float64Array
    arrival_counts: Float64Array  # NaN where unknown.
    peak_counts: Float64Array  # Likewise.
    origins: StrArray

    @cached_property
    def pooling(self) -> CellPooling:
        """The columns in which this history is analyzed."""
        mean = self._overall_occupancy
        return CellPooling.from_masks(self.grid, ~np.isnan(mean), mean > 0, len(self.start_times))

    @cached_property
    def _overall_occupancy(self) -> Float32Array:
        return self.compute_mean_occupancy(np.arange(len(self.start_times)))

    def build_grid_map(self, cell_values: Float32Array) -> GridMap:
        """Return `cell_values`, shape (cells,), as a map on this history's grid."""
        return GridMap(self.grid, cell_values)

    def compute_mean_occupancy(self, rows: Int64Array) -> Float32Array:
        """Return each cell's occupied time over its observed time in `rows`, or NaN for 0 / 0."""
        totals = np.zeros((2, self.grid.cell_count), np.uint32)
        occupied_total, observed_total = totals
        for occupied, observed in self.read_maps(rows):
            occupied_total += occupied
            observed_total += observed
        mean = np.full(self.grid.cell_count, np.nan, np.float32)
        return np.divide(occupied_total, observed_total, out=mean, where=observed_total > 0)

    def compute_period_maps(self, rows: Int64Array) -> Float32Array:
        """Return occupied time over observed time, shape (rows, columns); 0 where unobserved."""
        cells = self.pooling.cell_indices
        maps = np.empty((len(rows), self.pooling.column_count), np.float32)
        for period_map, (occupied, observed) in zip(maps, self.read_maps(rows), strict=True):
            period_map[:] = self.pooling.compute_column_sums(
                np.divide(occupied[cells], np.maximum(observed[cells], 1), dtype=np.float32)
            )
        return maps

    def compute_overall_map(self) -> GridMap:
        """Return the mean occupancy of all the periods."""
        return self.build_grid_map(self._overall_occupancy)

    def find_rows_between(self, start_time: int, end_time: int) -> Int64Array:
        """Return the rows of the periods that start in [start_time, end_time)."""
        return np.arange(*np.searchsorted(self.start_times, [start_time, end_time]))


@dataclass(frozen=True)
class Period:
    """One area's occupancy map and summary values for one period."""

    area_name: str
    start_time: int  # UTC seconds
    length_seconds: int
    grid: Grid
    occupied_seconds: UInt16Array  # (cells,)
    observed_seconds: UInt16Array  # (cells,)
    mean_people_count: float  # The sum of each cell's mean over its own observed time.
    coverage: float  # The observed fraction of what the area's cameras could have observed.
    arrival_count: float | None = None  # In the observed time. None if people cannot be tracked.
    peak_count: int | None = None  # The most people at one second. Version 1 did not store it.

    def attach_arrival_count(self, counts_by_area: Mapping[str, int]) -> Period:
        """Return this period with its area's arrival count, which `coverage` qualifies."""
        return replace(self, arrival_count=counts_by_area.get(self.area_name))

    def merge_late_period(self, late: Period) -> Period:
        """Return this period with each cell that `late` observed for longer taken from `late`.

        `late` is computed from frames that arrived after this period became final. The arrivals
        and the peak need all the frames together, so they become unknown.
        """
        grid = self.grid.compute_union(late.grid)
        occupied, observed, late_occupied, late_observed = (
            grid.pad_values(seconds, period.grid)
            for period in (self, late)
            for seconds in (period.occupied_seconds, period.observed_seconds)
        )
        is_replaced = late_observed > observed
        occupancy_changes = late_occupied[is_replaced] / late_observed[is_replaced]
        occupancy_changes -= occupied[is_replaced] / np.maximum(observed[is_replaced], 1)
        observed = np.where(is_replaced, late_observed, observed)
        # `late` also accounts for any camera that had never reported before.
        observable_seconds = max(p.observed_seconds.sum() / p.coverage for p in (self, late))
        return replace(
            self,
            grid=grid,
            occupied_seconds=np.where(is_replaced, late_occupied, occupied),
            observed_seconds=observed,
            mean_people_count=self.mean_people_count + float(occupancy_changes.sum()),
            arrival_count=None if is_replaced.any() else self.arrival_count,
            peak_count=None if is_replaced.any() else self.peak_count,
            coverage=min(1.0, float(observed.sum() / observable_seconds)),
        )


class PartialOccupancy(NamedTuple):
    """What some sources saw of one area in one period. Those of disjoint regions add up."""

    grid: Grid
    occupied_seconds: UInt16Array  # (cells,)
    observed_seconds: UInt16Array  # (cells,)
    visible_cell_count: int  # Observed or not.
    mean_people_count: float
    people_counts: Int64Array  # (seconds,)


def compute_occupancy(
    sources: Sequence[Observations], settings: SiteSettings, period_starts: Int64Array
) -> Iterator[Period]:
    """Yield a `Period` for each start time and area, unless it was unobserved."""
    for name, start_time, part in compute_partial_occupancy(
        sources, settings, period_starts, settings.area_names
    ):
        if period := sum_partial_occupancy(name, start_time, settings.period, [part]):
            yield period


def sum_partial_occupancy(
    area_name: str, start_time: int, length_seconds: int, parts: Sequence[PartialOccupancy]
) -> Period | None:
    """Return the period that `parts` of disjoint regions make up, or None if none was observed."""
    if not any(part.observed_seconds.any() for part in parts):
        return None
    grid = reduce(Grid.compute_union, [part.grid for part in parts])
    occupied = reduce(np.maximum, [grid.pad_values(p.occupied_seconds, p.grid) for p in parts])
    observed = reduce(np.maximum, [grid.pad_values(p.observed_seconds, p.grid) for p in parts])
    visible_cell_count = sum(part.visible_cell_count for part in parts)
    return Period(
        area_name=area_name,
        start_time=start_time,
        length_seconds=length_seconds,
        grid=grid,
        occupied_seconds=occupied,
        observed_seconds=observed,
        mean_people_count=sum(part.mean_people_count for part in parts),
        coverage=float(observed.sum() / (visible_cell_count * length_seconds)),
        peak_count=int(reduce(np.add, [part.people_counts for part in parts]).max()),
    )


def compute_partial_occupancy(
    sources: Sequence[Observations],
    settings: SiteSettings,
    period_starts: Int64Array,
    area_names: Collection[str],
) -> Iterator[tuple[str, int, PartialOccupancy]]:
    """Yield the area's name, the start time and what `sources` saw, for each period and area."""
    visible_regions = [source.visible_region for source in sources]
    bounding_box = shapely.box(*shapely.total_bounds(visible_regions))
    polygons = {name: settings.get_area_polygon(name) or bounding_box for name in area_names}
    overlaps = shapely.intersects(visible_regions, shapely.union_all(list(polygons.values())))
    sources = list(compress(sources, overlaps))
    areas = {
        name: _compute_area_visibility(polygon, sources, settings.cell)
        for name, polygon in polygons.items()
    }
    for start_time in period_starts.tolist() if sources else ():
        seconds, positions = _fuse_sources(sources, start_time, start_time + settings.period)
        for name, (grid, visibility) in areas.items():
            cell_masks, run_indices = find_observed_positions(
                sources, visibility, start_time, settings.period
            )
            observed = np.bincount(run_indices) @ cell_masks
            cells = grid.compute_cell_indices(positions)
            is_counted = (cells >= 0) & cell_masks[run_indices[seconds], cells]
            cells = cells[is_counted]
            people_counts = np.bincount(seconds[is_counted], minlength=settings.period)
            # A cell is occupied at most once in a second, so (second, cell) keys are deduplicated.
            keys = np.sort(seconds[is_counted] * grid.cell_count + cells)
            keys = keys[np.diff(keys, prepend=-1) > 0]
            occupied = np.bincount(keys % grid.cell_count, minlength=grid.cell_count)
            part = PartialOccupancy(
                grid=grid,
                occupied_seconds=occupied.astype(np.uint16),
                observed_seconds=observed.astype(np.uint16),
                visible_cell_count=int(visibility.matrix.any(axis=0).sum()),
                mean_people_count=float((1 / observed[cells]).sum()),
                people_counts=people_counts,
            )
            yield name, start_time, part


def _compute_area_visibility(
    polygon: shapely.Polygon, sources: Sequence[Observations], cell_meters: float
) -> tuple[Grid, Visibility]:
    """Return an area's grid, and which of the cells inside `polygon` each source can see."""
    grid = Grid.from_bounds(polygon.bounds, cell_meters)
    source_indices, rows = VisibilityCache(grid.compute_cell_centers()).compute_visibility_matrix(
        [source.visible_region for source in sources]
    )
    return grid, Visibility(source_indices, rows * grid.compute_cell_mask(polygon))


def _fuse_sources(
    sources: Sequence[Observations], start_time: int, end_time: int
) -> tuple[Int64Array, Float64Array]:
    """Return the seconds since `start_time` and the positions, with duplicates fused."""
    parts = [(s, slice(*np.searchsorted(s.seconds, [start_time, end_time]))) for s in sources]
    return fuse_positions(
        np.concatenate([source.seconds[rows] for source, rows in parts]) - start_time,
        np.concatenate([source.positions[rows] for source, rows in parts]),
        np.repeat(np.arange(len(sources)), [rows.stop - rows.start for _, rows in parts]),
    )
