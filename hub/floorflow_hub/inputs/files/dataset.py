"""Combines position files of one floor into coverage, 1 Hz observations and detections."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import polars as pl
import shapely

from floorflow_common.array_types import Float64Array, Int64Array
from floorflow_common.errors import InputError
from floorflow_hub.core.arrays import find_runs
from floorflow_hub.core.detections import (
    MAX_TRACKABLE_INTERVAL_SECONDS,
    MISSING_ID,
    Detections,
    compute_max_gap,
    compute_tick_indices,
    find_first_frame_per_tick,
    fuse_detections,
)
from floorflow_hub.core.geometry import is_inside_polygon
from floorflow_hub.core.grid import MAX_CELL_COUNT
from floorflow_hub.core.masks import ExclusionMasks
from floorflow_hub.core.observations import Observations, PeriodBatch, find_observed_periods
from floorflow_hub.core.settings import Region, SiteSettings
from floorflow_hub.core.timestamps import SECONDS_PER_DAY

from .loader import AXIS_NAMES, PositionFile, load_position_file
from .options import ParseOptions
from .resampling import resample_to_seconds, separate_shared_ids
from .row_blocks import PositionRows, compute_chunk_boundaries

MAX_PERIOD_COUNT = 500_000
BATCH_ROW_COUNT = 200_000  # Small enough for a batch to stay in the CPU cache.
MAX_BATCH_PERIOD_COUNT = 512  # A batch's dense maps take 4 bytes a cell for each period.


class FileDataset:
    """Position files of one floor, in memory. Files that overlap in time are separate sensors.

    `bounds` is the minimum and maximum of time, x and y, shape (2, 3). `coverage` has no
    positions, only the observed time ranges and region.
    """

    def __init__(
        self, paths: Sequence[Path], options: ParseOptions, settings: SiteSettings
    ) -> None:
        areas = shapely.union_all([area.polygon for area in settings.area])
        self._files = files = sorted(
            (load_position_file(path, options, areas) for path in paths),
            key=lambda file: file.bounds[0, 0],
        )
        self._settings = settings
        self._masks = ExclusionMasks(settings.mask)
        file_bounds = np.array([file.bounds for file in files])
        self.bounds = np.array([file_bounds[:, 0].min(axis=0), file_bounds[:, 1].max(axis=0)])
        if (span_seconds := np.ptp(self.bounds[:, 0])) / settings.period > MAX_PERIOD_COUNT:
            raise InputError(
                f"the times span {span_seconds / SECONDS_PER_DAY:,.0f} days, over "
                f"{MAX_PERIOD_COUNT:,} periods; raise --period, or remove outliers"
                f"{self._describe_extreme_row(0)}"
            )
        self._has_overlap = any(
            earlier.bounds[1, 0] > later.bounds[0, 0] for earlier, later in pairwise(files)
        )
        self._has_ids = not self._has_overlap and all(file.has_ids for file in files)
        restarts = (self._has_ids and _do_ids_restart(*pair) for pair in pairwise(files))
        # By `id(file)`: a value that separates its ids from those before they last restarted.
        self._id_salts = {
            id(file): count << 40
            for file, count in zip(files, accumulate(restarts, initial=0), strict=True)
        }
        self.sample_interval_seconds = max(file.sample_interval_seconds for file in files)
        self._empty_areas = _find_empty_areas(settings.area, files)
        visible_region = self._masks.subtract_from_region(
            self._compute_region_from_areas() if settings.area else self._compute_bounding_box()
        )
        observed_ranges = _compute_observed_ranges(files, options.max_gap)
        self.coverage = Observations(
            np.empty(0, int),
            np.empty((0, 2)),
            observed_ranges,
            visible_region,
            has_known_view=False,
        )
        self.period_starts = find_observed_periods([self.coverage], settings.period)

    def __len__(self) -> int:
        return sum(map(len, self._files))

    def validate_trackable(self) -> None:
        """Raise InputError if there are no usable ids and the rate is too low for the tracker."""
        if not self._has_ids and self.sample_interval_seconds > MAX_TRACKABLE_INTERVAL_SECONDS:
            raise InputError(
                f"the rows are {self.sample_interval_seconds:g} s apart and have no ids, so people "
                "cannot be tracked across lines; give ids, or a frame at least every "
                f"{MAX_TRACKABLE_INTERVAL_SECONDS:g} s"
            )

    def format_summary(self) -> list[str]:
        """Return each file's summary lines, then notes on empty areas and overlapping files."""
        lines = [
            line for file in self._files for line in file.format_summary(self._settings.tzinfo)
        ]
        lines += [
            f"{area.name}: no data, as the files have nobody there" for area in self._empty_areas
        ]
        if self._has_overlap:
            lines.append("The files overlap in time, so they are taken for sensors on one floor.")
        return lines

    def iter_period_batches(self) -> Iterator[PeriodBatch]:
        """Yield all the data in time order, as whole periods of about `BATCH_ROW_COUNT` rows."""
        blocks = [block for file in self._files for block in file.blocks]
        # Resampling repeats each row of a slow file, so fewer of them fit in a batch.
        boundary_times = compute_chunk_boundaries(
            blocks, max(round(BATCH_ROW_COUNT / max(self.sample_interval_seconds, 1)), 1)
        )
        starts = self.period_starts
        boundary_indices = np.unique(
            np.r_[
                0 : len(starts) : MAX_BATCH_PERIOD_COUNT,
                np.searchsorted(starts, boundary_times[1:]),
                len(starts),
            ]
        )
        start_time = -np.inf
        for start_index, end_index in pairwise(boundary_indices.tolist()):
            is_last = end_index == len(starts)
            end_time = np.inf if is_last else float(starts[end_index - 1] + self._settings.period)
            yield PeriodBatch(
                starts[start_index:end_index],
                *self.load_time_range(start_time, end_time),
                np.inf if is_last else float(starts[end_index]),
            )
            start_time = end_time

    def load_time_range(
        self, start_time: float, end_time: float
    ) -> tuple[list[Observations], Detections]:
        """Return per-file 1 Hz observations and merged detections for [start_time, end_time).

        Positions inside the exclusion masks are removed from both.
        """
        margin_seconds = 2 * compute_max_gap(self.sample_interval_seconds)
        padded_start, padded_end = start_time - margin_seconds, end_time + margin_seconds
        files_in_range = [
            file
            for file in self._files
            if file.bounds[0, 0] < padded_end and file.bounds[1, 0] >= padded_start
        ]
        observations = []
        detections = []
        # If no file is in range, the first one supplies an empty source with the coverage.
        for file in files_in_range or self._files[:1]:
            rows = file.slice_time_range(padded_start, padded_end)
            seconds, positions = resample_to_seconds(
                rows, file.sample_interval_seconds, start_time, end_time
            )
            observations.append(
                replace(self.coverage, seconds=seconds, positions=positions).apply_masks(
                    self._masks
                )
            )
            if not (self._has_ids or self._has_overlap):
                rows = rows._replace(ids=None)
            elif rows.ids is not None and (salt := self._id_salts[id(file)]):
                rows = rows._replace(
                    ids=np.where(rows.ids == MISSING_ID, MISSING_ID, rows.ids ^ salt)
                )
            detections.append(_build_detections(rows, self.sample_interval_seconds, self._masks))
        merge_sources = _fuse_sources if self._has_overlap else _concatenate_sources
        return observations, merge_sources(detections, start_time, end_time)

    def _compute_region_from_areas(self) -> shapely.Geometry:
        """Return the cell-aligned box around the areas that have data, minus the empty areas."""
        empty = [area.polygon for area in self._empty_areas]
        occupied = [area.polygon for area in self._settings.area if area not in self._empty_areas]
        if not occupied:
            raise InputError(
                "no position lies in any of the site's areas; check --unit and the outlines"
            )
        box = _align_box_to_cells(shapely.total_bounds(occupied).reshape(2, 2), self._settings.cell)
        return box - (shapely.union_all(empty) - shapely.union_all(occupied)) if empty else box

    def _compute_bounding_box(self) -> shapely.Polygon:
        """Return the cell-aligned box around all positions. Raise InputError if it is too large."""
        box = _align_box_to_cells(self.bounds[:, 1:], self._settings.cell)
        if box.area / self._settings.cell**2 > MAX_CELL_COUNT:
            width, depth = np.ptp(self.bounds[:, 1:], axis=0)
            raise InputError(
                f"the positions span {width:,.0f} by {depth:,.0f} m, over {MAX_CELL_COUNT:,} "
                "cells; check --unit, raise --cell, or remove outliers"
                f"{self._describe_extreme_row(2 if depth > width else 1)}"
            )
        return box

    def _describe_extreme_row(self, axis: int) -> str:
        """Return an error suffix that names the row farthest from the median of `axis`, or ""."""
        samples = [
            np.c_[block.times[::50], block.decode_positions(slice(None, None, 50))][:, axis]
            for file in self._files
            for block in file.blocks
        ]
        median = float(np.nanmedian(np.concatenate([*samples, self.bounds[:, axis]])))
        file = max(self._files, key=lambda file: abs(file.bounds[:, axis] - median).max())
        extreme = file.find_extreme_value(axis, median)
        return (
            f" such as the {AXIS_NAMES[axis]} in {file.table.format_location(extreme.line_number)}"
            if extreme
            else ""
        )


def _do_ids_restart(earlier: PositionFile, later: PositionFile) -> bool:
    """Return whether consecutive files share an id that is not present where they meet."""
    margin_seconds = 2.5 * max(earlier.sample_interval_seconds, later.sample_interval_seconds)
    last_rows = earlier.slice_time_range(later.bounds[0, 0] - margin_seconds)
    first_rows = later.slice_time_range(end_time=earlier.bounds[1, 0] + margin_seconds)
    assert last_rows.ids is not None
    assert first_rows.ids is not None
    earlier_ids, later_ids = (
        np.concatenate([block.used_ids for block in file.blocks]) for file in (earlier, later)
    )
    continued_ids = np.r_[np.intersect1d(last_rows.ids, first_rows.ids), MISSING_ID]
    return not np.isin(np.intersect1d(earlier_ids, later_ids), continued_ids).all()


def _build_detections(
    rows: PositionRows, interval_seconds: float, masks: ExclusionMasks
) -> Detections:
    """Return the rows that have an unmasked position, at the file's full rate."""
    detections = Detections(rows.times, rows.times, rows.positions, interval_seconds, rows.ids)
    is_valid = ~np.isnan(rows.positions[:, 0]) & masks.is_unmasked(rows.positions)
    return detections if is_valid.all() else detections[is_valid]


def _concatenate_sources(
    sources: Sequence[Detections], start_time: float, end_time: float
) -> Detections:
    """Join files that follow each other in time, within [start_time, end_time)."""
    parts = [
        source[slice(*np.searchsorted(source.times, [start_time, end_time]))] for source in sources
    ]
    return Detections.from_parts(parts) if len(parts) > 1 else parts[0]


def _fuse_sources(sources: Sequence[Detections], start_time: float, end_time: float) -> Detections:
    """Fuse overlapping files within [start_time, end_time), dropping their per-sensor ids."""
    fused = fuse_detections([_downsample_to_ticks(source) for source in sources])
    return fused[(fused.times >= start_time) & (fused.times < end_time)]


def _downsample_to_ticks(source: Detections) -> Detections:
    """Keep each track's first detection in each tick, or the first frame if there are no ids."""
    if source.track_ids is None:
        frame_times = np.unique(source.times)
        return source[np.isin(source.times, frame_times[find_first_frame_per_tick(frame_times)])]
    track_ids = separate_shared_ids(source.times, source.positions, source.track_ids)
    rows = pl.DataFrame({"id": track_ids, "tick": compute_tick_indices(source.times)})
    return source[rows.select(pl.struct("id", "tick").is_first_distinct()).to_series().to_numpy()]


def _find_empty_areas(areas: Sequence[Region], files: Sequence[PositionFile]) -> Sequence[Region]:
    """Return the areas that contain no position from any file."""
    for block in (block for file in files for block in file.blocks):
        if areas:
            positions = block.decode_positions()
            areas = [area for area in areas if not is_inside_polygon(area.polygon, positions).any()]
    return areas


def _align_box_to_cells(corners: Float64Array, cell_meters: float) -> shapely.Polygon:
    """Return the box of whole cells that contains `corners`, [[min x, min y], [max x, max y]]."""
    min_cell, end_cell = np.floor(corners / cell_meters) + np.array([[0], [1]])
    return shapely.box(*min_cell * cell_meters, *end_cell * cell_meters)


def _compute_observed_ranges(files: Sequence[PositionFile], max_gap_seconds: float) -> Int64Array:
    """Return [start, end) ranges of seconds, shape (n, 2), split at gaps in the merged files."""
    runs = np.vstack(
        [
            np.c_[block_runs, np.full(len(block_runs), file.sample_interval_seconds / 2)]
            for file in files
            for block_runs in (find_runs(block.times, max_gap_seconds) for block in file.blocks)
        ]
    )
    run_starts, run_ends, half_intervals = runs[np.argsort(runs[:, 0])].T
    run_ends = np.maximum.accumulate(run_ends)
    starts_range = np.r_[True, run_starts[1:] - run_ends[:-1] > max_gap_seconds]
    start_times = run_starts[starts_range]
    end_times = run_ends[np.r_[starts_range[1:], True]]
    # A range includes the whole second before its first row only within half a sample interval.
    first_seconds = np.floor(start_times).astype(np.int64)
    first_seconds += (
        np.rint((start_times - first_seconds - half_intervals[starts_range]) * 1e6) >= 0
    )
    last_seconds = np.maximum(np.floor(end_times).astype(np.int64), first_seconds)
    next_starts = np.r_[first_seconds[1:], last_seconds[-1] + 1]
    return np.column_stack([first_seconds, np.minimum(last_seconds + 1, next_starts)])
