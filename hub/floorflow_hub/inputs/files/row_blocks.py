"""Compact in-memory storage of a file's rows, under 20 bytes each, with slicing by time.

Each block is sorted separately, so an unsorted file is never held in memory twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from floorflow_common.array_types import Float64Array, Int64Array, IntArray
from floorflow_hub.core.arrays import argsort_by_key, factorize_keys
from floorflow_hub.core.detections import MISSING_ID

STEPS_PER_METER = 10_000  # Coordinates with up to four decimals round-trip exactly.
MAX_COORDINATE_METERS = 1e11  # Larger coordinates are clipped before quantization.
AXIS_NAMES = ("time", "x", "y")


class PositionRows(NamedTuple):
    """Rows sorted by time. A NaN position means only that the floor was observed at that time."""

    times: Float64Array  # UTC seconds, shape (n,).
    positions: Float64Array  # Meters, shape (n, 2).
    ids: Int64Array | None


class ExtremeValue(NamedTuple):
    """A minimum or maximum of time, x or y, and the line that it was read from."""

    value: float
    line_number: int


@dataclass(frozen=True)
class RowBlock:
    """One chunk of rows, sorted by time, with quantized positions and dictionary-encoded ids."""

    times: Float64Array  # UTC seconds, shape (n,).
    quantized_origin: Float64Array  # Quantization steps, shape (2,).
    quantized_positions: IntArray  # Steps from the origin, shape (n, 2). 0 encodes NaN.
    id_codes: IntArray  # Each row's index into `id_table`.
    id_table: Int64Array | range
    # For time, x and y: the minimum and maximum as read, or [] if every value is NaN.
    extremes: list[list[ExtremeValue]]
    # How often the time stepped back and forward as read. A reversed chunk only steps forward.
    time_step_counts: tuple[int, int] = (0, 0)

    @classmethod
    def from_columns(
        cls,
        line_numbers: NDArray[np.uint32],
        times: Float64Array,
        x_meters: Float64Array,
        y_meters: Float64Array,
        id_codes: IntArray,
        id_table: Int64Array | range,
    ) -> RowBlock:
        """Quantize and sort a non-empty chunk. All arrays except `id_table` have shape (n,)."""
        extremes = [
            [
                ExtremeValue(float(values[index]), int(line_numbers[index]))
                for index in _find_extreme_indices(values)
            ]
            for values in (times, x_meters, y_meters)
        ]
        bounds = np.array([[extreme.value for extreme in pair] or [0, 0] for pair in extremes[1:]])
        min_steps, max_steps = _quantize_coordinates(bounds).T
        origin = min_steps - 1
        positions = np.empty(
            (len(times), 2), np.uint32 if max(max_steps - min_steps) < 4e9 else np.uint64
        )
        for axis, values in enumerate((x_meters, y_meters)):
            positions[:, axis] = np.fmax(_quantize_coordinates(values) - origin[axis], 0)
        id_codes = id_codes.astype(np.min_scalar_type(len(id_table)))
        backward_count = int(np.count_nonzero(times[1:] < times[:-1]))
        forward_count = int(np.count_nonzero(times[1:] > times[:-1]))
        is_reversed = backward_count and not forward_count
        step_counts = (0, backward_count) if is_reversed else (backward_count, forward_count)
        block = cls(times, origin, positions, id_codes, id_table, extremes, step_counts)
        if is_reversed:
            return block.take_rows(np.arange(len(times))[::-1])  # Also reverses equal times.
        return block.take_rows(argsort_by_key(times)) if backward_count else block

    def take_positioned_rows(self) -> RowBlock:
        """Return a block of the rows whose position is not NaN."""
        steps = self.quantized_positions
        return self if steps.all() else self.take_rows(np.flatnonzero(steps[:, 0]))

    def take_rows(self, row_indices: Int64Array) -> RowBlock:
        """Return a block of the selected rows. `extremes` still describes all the rows as read."""
        return replace(
            self,
            times=self.times[row_indices],
            quantized_positions=self.quantized_positions.take(row_indices, axis=0),
            id_codes=self.id_codes[row_indices],
        )

    def drop_ids(self) -> RowBlock:
        """Return the block with `MISSING_ID` in every row."""
        id_table = range(MISSING_ID, MISSING_ID + 1)
        return replace(self, id_codes=np.zeros(len(self.times), np.uint8), id_table=id_table)

    @property
    def bounds(self) -> Float64Array:
        """The minimum and maximum of time, x and y, shape (2, 3). NaN if there is no position."""
        bounds = np.full((2, 3), np.nan)
        bounds[:, 0] = self.times[[0, -1]]
        for axis, steps in enumerate(self.quantized_positions.T):
            if max_steps := steps.max():
                min_steps = (steps - 1).min() + 1  # The NaN code 0 wraps to the dtype's maximum.
                bounds[:, axis + 1] = (
                    self.quantized_origin[axis] + np.array([min_steps, max_steps])
                ) / STEPS_PER_METER
        return bounds

    @property
    def has_ids(self) -> bool:
        """Whether `id_table` has an id other than `MISSING_ID`."""
        return any(track_id != MISSING_ID for track_id in self.id_table)

    @property
    def used_ids(self) -> Int64Array:
        """The entries of `id_table` that at least one row refers to."""
        return self.decode_ids(np.flatnonzero(np.bincount(self.id_codes)))

    def decode_ids(self, id_codes: IntArray) -> Int64Array:
        """Look up `id_codes` in `id_table`."""
        if isinstance(self.id_table, range):
            return id_codes + np.int64(self.id_table.start)
        return self.id_table.take(id_codes)

    def decode_positions(self, row_slice: slice = slice(None)) -> Float64Array:
        """Return the positions in meters, shape (n, 2), with NaN for blank ones."""
        steps = self.quantized_positions[row_slice]
        positions = steps.astype(float)
        for axis in range(2):  # NumPy broadcasts slowly along an axis of length 2.
            positions[:, axis] += self.quantized_origin[axis]
        positions /= STEPS_PER_METER
        if not steps.all():
            positions[steps == 0] = np.nan
        return positions


def slice_blocks(
    blocks: Sequence[RowBlock], start_time: float, end_time: float, *, include_ids: bool
) -> PositionRows:
    """Decode and merge the rows of all `blocks` with times in [start_time, end_time)."""
    parts = [
        (block, slice(*np.searchsorted(block.times, [start_time, end_time]))) for block in blocks
    ]
    # One empty part is kept if there is no other, because `np.concatenate` needs an array.
    parts = [(block, rows) for block, rows in parts if rows.stop > rows.start] or parts[:1]
    times = np.concatenate([block.times[rows] for block, rows in parts])
    positions = np.concatenate([block.decode_positions(rows) for block, rows in parts])
    ids = (
        np.concatenate([block.decode_ids(block.id_codes[rows]) for block, rows in parts])
        if include_ids
        else None
    )
    if (times[1:] >= times[:-1]).all():
        return PositionRows(times, positions, ids)
    order = argsort_by_key(times)
    return PositionRows(
        times[order], positions.take(order, axis=0), None if ids is None else ids[order]
    )


def drop_duplicate_rows(rows: PositionRows) -> PositionRows:
    """Remove repeats of the same time and position, as from overlapping exports without ids.

    If positions are rounded to 0.1 m, two people can share one, so nothing is removed.
    """
    if is_rounded_to_decimeters(rows.positions):
        return rows
    row_hashes = pl.DataFrame([rows.times, *rows.positions.T]).hash_rows()
    first_indices = factorize_keys(row_hashes.to_numpy().view(np.int64))[1]
    if len(first_indices) == len(row_hashes):
        return rows
    return PositionRows(rows.times[first_indices], rows.positions[first_indices], None)


def is_rounded_to_decimeters(positions: Float64Array) -> bool:
    """Return whether the first `positions`, in meters, are all multiples of 0.1 m."""
    decimeters = positions[:1000] * 10
    return not (abs(decimeters - np.rint(decimeters)) > 0.01).any()


def compute_chunk_boundaries(blocks: Sequence[RowBlock], rows_per_chunk: int) -> Float64Array:
    """Return ascending times about `rows_per_chunk` rows apart, estimated from a strided sample."""
    row_count = sum(len(block.times) for block in blocks)
    stride = max(rows_per_chunk // (20 * len(blocks)), row_count // 1_000_000, 1)
    times = np.sort(np.concatenate([block.times[::stride] for block in blocks]))
    return times[:: max(rows_per_chunk // stride, 1)]


def _quantize_coordinates(meters: Float64Array) -> Float64Array:
    """Clip coordinates and round them to whole quantization steps. NaN stays NaN."""
    return np.rint(meters.clip(-MAX_COORDINATE_METERS, MAX_COORDINATE_METERS) * STEPS_PER_METER)


def _find_extreme_indices(values: Float64Array) -> tuple[int, ...]:
    """Return the indices of the minimum and the maximum ignoring NaN, or () if all are NaN."""
    # `argmin` is faster than `nanargmin`, and points to a NaN if there is one.
    if not np.isnan(values[min_index := int(values.argmin())]):
        return min_index, int(values.argmax())
    if np.isnan(values).all():
        return ()
    return int(np.nanargmin(values)), int(np.nanargmax(values))
