"""Detections resampled to 1 Hz, with the time ranges and region that their source observed.

A binary map (section III-B) is the frame nearest each whole second, whatever the frame rate.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import shapely

from floorflow_common.array_types import AnyArray, BoolArray, Float64Array, Int64Array
from floorflow_common.jit import jit_kernel

from .arrays import concatenate_ranges
from .detections import Detections
from .geometry import Visibility
from .masks import ExclusionMasks


@dataclass(frozen=True)
class Observations:
    """The detections of one camera or file at whole seconds.

    Within `observed_ranges` and `visible_region`, no detection means that no person was present.
    """

    seconds: Int64Array  # (rows,): Unix time, sorted
    positions: Float64Array  # (rows, 2): meters on the plan
    observed_ranges: Int64Array  # (ranges, 2): sorted half-open [start, end), in Unix time
    visible_region: shapely.Geometry
    # False for a file: its region only bounds its positions, and nobody was beyond it.
    has_known_view: bool = True

    def apply_masks(self, masks: ExclusionMasks) -> Observations:
        """Drop the detections inside `masks`. `visible_region` is not changed."""
        is_unmasked = masks.is_unmasked(self.positions)
        if is_unmasked.all():
            return self
        return replace(
            self, seconds=self.seconds[is_unmasked], positions=self.positions[is_unmasked]
        )


class PeriodBatch(NamedTuple):
    """The input data of one or more complete periods."""

    period_starts: Int64Array
    sources: Sequence[Observations]
    detections: Detections
    next_period_start: float = np.inf  # The start of the next batch's first period.


def find_nearest_frames(
    times: Float64Array, is_contiguous: BoolArray, margin_seconds: Float64Array | float
) -> tuple[Int64Array, Int64Array]:
    """Return the whole seconds that a frame covers, and the index of the nearest frame for each.

    `is_contiguous[i]` means that no frame is missing between frames i and i + 1, so each covers
    the time up to their midpoint. On any other side, a frame covers `margin_seconds`.
    """
    margins = np.broadcast_to(margin_seconds, len(times)).astype(float)
    return _assign_seconds_to_frames(np.require(times, float, ["C", "W"]), is_contiguous, margins)


@jit_kernel
def _assign_seconds_to_frames(
    times: Float64Array, is_contiguous: BoolArray, margins: Float64Array
) -> tuple[Int64Array, Int64Array]:
    """Implement `find_nearest_frames` in microseconds. A frame covers the interval (start, end]."""
    starts, ends = np.empty(len(times), np.int64), np.empty(len(times), np.int64)
    second_count = 0
    for i in range(len(times)):
        time_us = _round_to_microseconds(times[i])
        margin_us = _round_to_microseconds(margins[i])
        start_us, end_us = time_us - margin_us, time_us + margin_us
        if i > 0 and is_contiguous[i - 1]:
            start_us = (_round_to_microseconds(times[i - 1]) + time_us) // 2
        if i + 1 < len(times) and is_contiguous[i]:
            end_us = (time_us + _round_to_microseconds(times[i + 1])) // 2
        starts[i], ends[i] = start_us // 1_000_000 + 1, end_us // 1_000_000 + 1
        second_count += ends[i] - starts[i]
    seconds, frame_indices = np.empty(second_count, np.int64), np.empty(second_count, np.int64)
    row = 0
    for i in range(len(times)):
        for second in range(starts[i], ends[i]):
            seconds[row], frame_indices[row] = second, i
            row += 1
    return seconds, frame_indices


@jit_kernel
def _round_to_microseconds(seconds: float) -> int:
    """Convert to integer microseconds, so that times that differ only by rounding are equal."""
    return int(np.rint(seconds * 1e6))


def find_observed_positions(
    sources: Sequence[Observations],
    visibility: Visibility,
    start: int,
    duration_seconds: int,
) -> tuple[BoolArray, Int64Array]:
    """Find the positions that are visible to an observing source at each second of a time range.

    Returns a mask of shape (runs, positions), and each second's run index. Within a run, the set
    of observing sources is constant.
    """
    seconds = np.arange(start, start + duration_seconds)
    bound_counts = np.array(
        [_count_range_bounds(sources[i], seconds) for i in visibility.region_indices.tolist()]
    ).reshape(-1, duration_seconds)
    is_active = (bound_counts % 2).astype(np.float32)
    is_run_start = np.ones(duration_seconds, bool)
    is_run_start[1:] = (is_active[:, 1:] != is_active[:, :-1]).any(axis=0)
    return is_active[:, is_run_start].T @ visibility.matrix > 0, np.cumsum(is_run_start) - 1


def is_observed_at(source: Observations, times: AnyArray) -> BoolArray:
    """Return whether each time is in an observed range: after an odd number of range bounds."""
    return _count_range_bounds(source, times) % 2 == 1


def _count_range_bounds(source: Observations, times: AnyArray) -> Int64Array:
    """Return the number of starts and ends of observed ranges up to each time."""
    return source.observed_ranges.ravel().searchsorted(times, "right")


def find_observed_periods(sources: Sequence[Observations], period_seconds: int) -> Int64Array:
    """Return the starts, multiples of `period_seconds`, of the periods that any source observed."""
    ranges = np.concatenate([source.observed_ranges for source in sources])
    first, last = ranges[:, 0] // period_seconds, (ranges[:, 1] - 1) // period_seconds
    return np.unique(concatenate_ranges(first, last - first + 1)) * period_seconds
