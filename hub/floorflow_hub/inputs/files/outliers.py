"""Removes the few rows whose time, x or y is separated from all other rows by a large gap."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import shapely

from floorflow_common.array_types import Float64Array
from floorflow_hub.core.timestamps import SECONDS_PER_DAY

from .row_blocks import ExtremeValue, RowBlock

# The gap between outliers and inliers, for time (seconds), x and y (meters). The gap must also
# exceed the range of the inliers.
MIN_GAPS = (7 * SECONDS_PER_DAY, 50.0, 50.0)
MAX_OUTLIER_COUNT = 1000  # At each end of each axis.
# More rows may be removed beyond a larger gap, as when -9999 or 1970 marks a missing value.
MIN_SENTINEL_GAPS = (1800 * SECONDS_PER_DAY, 900.0, 900.0)
MAX_SENTINEL_FRACTION = 0.05
MAX_SENTINEL_COUNT = 20_000


class OutlierSummary(NamedTuple):
    """How many rows were removed, and the most extreme of them."""

    row_count: int
    axis_index: int  # Of `most_extreme`: 0 for time, 1 for x, 2 for y.
    most_extreme: ExtremeValue


def remove_outliers(blocks: list[RowBlock], areas: shapely.Geometry) -> OutlierSummary | None:
    """Remove outliers from `blocks` in place. Returns None if there are none.

    A position within the bounding box of `areas` is never an outlier, but its time can be.
    """
    row_count = sum(len(block.times) for block in blocks)
    max_count = min(
        max(5, row_count // 10_000),
        MAX_OUTLIER_COUNT,
        max(1, row_count // 20),
        (row_count - 1) // 2,
    )
    max_sentinel_count = min(int(MAX_SENTINEL_FRACTION * row_count), MAX_SENTINEL_COUNT)
    lower_limits, upper_limits = np.transpose(
        [
            [
                _find_inlier_limits(blocks, axis, max_count, MIN_GAPS[axis]),
                _find_inlier_limits(blocks, axis, max_sentinel_count, MIN_SENTINEL_GAPS[axis]),
            ]
            for axis in range(3)
        ]
    )
    limits = np.c_[lower_limits.max(axis=0), upper_limits.min(axis=0)]  # Shape (3, 2).
    if not areas.is_empty:
        area_min, area_max = np.reshape(areas.bounds, (2, 2))
        limits[1:] = np.c_[np.minimum(limits[1:, 0], area_min), np.maximum(limits[1:, 1], area_max)]
    # The excess is relative to `MIN_GAPS`, so that times and coordinates are comparable.
    violations = [
        (max(low - extreme.value, extreme.value - high) / MIN_GAPS[axis], axis, extreme, index)
        for index, block in enumerate(blocks)
        for axis, (low, high) in enumerate(limits.tolist())
        for extreme in block.extremes[axis]
        if not low <= extreme.value <= high
    ]
    if not violations:
        return None
    for index in {index for *_, index in violations}:
        values = np.c_[blocks[index].times, blocks[index].decode_positions()]
        is_outlier = ((values < limits[:, 0]) | (values > limits[:, 1])).any(axis=1)
        blocks[index] = blocks[index].take_rows(np.flatnonzero(~is_outlier))
    blocks[:] = [block for block in blocks if len(block.times)]
    _, axis, most_extreme, _ = max(violations)
    return OutlierSummary(row_count - sum(len(block.times) for block in blocks), axis, most_extreme)


def _find_inlier_limits(
    blocks: list[RowBlock], axis: int, max_outlier_count: int, min_gap: float
) -> tuple[float, float]:
    """Return the lower and upper limit of the inliers on `axis`; infinite where none is needed.

    Each limit lies in the innermost large gap with at most `max_outlier_count` values beyond it.
    """
    extreme_values = [extreme.value for block in blocks for extreme in block.extremes[axis]]
    if not max_outlier_count or max(extreme_values) - min(extreme_values) <= min_gap:
        return -np.inf, np.inf
    values = np.sort(np.concatenate(list(_iter_tail_values(blocks, axis, max_outlier_count + 1))))
    if len(values) <= 2 * max_outlier_count:
        return -np.inf, np.inf
    gap_threshold = max(min_gap, values[-max_outlier_count - 1] - values[max_outlier_count])
    gap_indices = np.flatnonzero(np.diff(values) > gap_threshold)
    lower_gaps = gap_indices[gap_indices < max_outlier_count]
    upper_gaps = gap_indices[gap_indices >= len(values) - 1 - max_outlier_count]
    return (
        values[lower_gaps[-1] + 1] - gap_threshold / 2 if len(lower_gaps) else -np.inf,
        values[upper_gaps[0]] + gap_threshold / 2 if len(upper_gaps) else np.inf,
    )


def _iter_tail_values(blocks: list[RowBlock], axis: int, count: int) -> Iterator[Float64Array]:
    """Yield each block's `count` smallest and `count` largest values on `axis`, without NaN."""
    for block in blocks:
        values = block.decode_positions()[:, axis - 1] if axis else block.times
        if axis:
            values = np.sort(values[~np.isnan(values)])
        yield values if len(values) <= 2 * count else np.r_[values[:count], values[-count:]]
