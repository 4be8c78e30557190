"""Nearest-neighbor resampling of a file's rows, at any rate, to whole seconds.

Unlike a camera, a file has no rows while the floor is empty. A row therefore represents only the
time that its own sample interval covers.
"""

import numpy as np
import scipy

from floorflow_common.array_types import BoolArray, Float64Array, Int64Array
from floorflow_common.jit import jit_kernel
from floorflow_hub.analytics.tracking.identity import (
    GAP_SURPLUS_SPEED_MPS,
    MAX_DUPLICATE_METERS,
    MAX_JITTER_RATIO,
    STEP_MARGIN_METERS,
)
from floorflow_hub.core.arrays import argsort_by_key, concatenate_ranges
from floorflow_hub.core.detections import (
    MAX_SAMPLE_GAP_SECONDS,
    MISSING_ID,
    compute_max_gap,
    compute_median_interval,
)
from floorflow_hub.core.observations import find_nearest_frames

from .row_blocks import PositionRows

MIN_STEP_COUNT = 4  # To establish a slow sample rate.


def estimate_sample_interval(rows: PositionRows, max_gap_seconds: float) -> float:
    """Return the median time in seconds between two detections of one person."""
    track_steps = np.empty(0) if rows.ids is None else _sort_by_track(rows.times, rows.ids)[1]
    track_steps = track_steps[(track_steps > 0) & (track_steps <= max_gap_seconds)]
    if len(track_steps) >= MIN_STEP_COUNT:
        return float(np.median(track_steps))
    frame_steps = np.diff(rows.times)
    frame_steps = frame_steps[(frame_steps > 0) & (frame_steps <= max_gap_seconds)]
    # Widely spaced frames are snapshots if they are periodic, and sporadic detections otherwise.
    if (
        len(frame_steps) >= MIN_STEP_COUNT
        and (base_step := np.quantile(frame_steps, 0.25, method="lower")) > MAX_SAMPLE_GAP_SECONDS
    ):
        multiples = frame_steps / base_step
        if np.mean(abs(multiples - np.rint(multiples)) < 0.1) >= 0.8:
            return float(np.median(frame_steps[np.rint(multiples) == 1]))
    return compute_median_interval(frame_steps if rows.ids is None else track_steps)


def resample_to_seconds(
    rows: PositionRows, interval_seconds: float, start_time: float, end_time: float
) -> tuple[Int64Array, Float64Array]:
    """Return ascending seconds in [start_time, end_time), shape (n,), and positions, shape (n, 2).

    `rows` must extend past both ends by twice `compute_max_gap(interval_seconds)`.
    """
    if not len(rows.times):
        return np.empty(0, int), rows.positions
    if rows.ids is None:
        seconds, row_indices = _resample_frames(rows.times, interval_seconds)
    else:
        seconds, row_indices = _resample_tracks(rows, rows.ids, interval_seconds)
    in_range = slice(*np.searchsorted(seconds, [start_time, end_time]))
    seconds = seconds[in_range]
    positions = rows.positions.take(row_indices[in_range], axis=0)
    is_valid = ~np.isnan(positions[:, 0])
    return (seconds, positions) if is_valid.all() else (seconds[is_valid], positions[is_valid])


def separate_shared_ids(
    times: Float64Array, positions: Float64Array, ids: Int64Array
) -> Int64Array:
    """Return `ids` with a different value for each of the people who share one id at one time."""
    order, steps = _sort_by_track(times, ids)
    is_other_person = np.hypot(*np.diff(positions[order], axis=0).T) > MAX_DUPLICATE_METERS
    person_counts = np.r_[0, np.cumsum(is_other_person & (steps == 0))]
    ranks = np.empty(len(ids), np.int64)
    ranks[order] = person_counts - np.maximum.accumulate(person_counts * np.r_[True, steps > 0])
    return ids ^ (ranks << 48)


def _sort_by_track(times: Float64Array, track_ids: Int64Array) -> tuple[Int64Array, Float64Array]:
    """Return the row order by track, and the time steps in that order; infinite between tracks."""
    order = argsort_by_key(track_ids)
    track_ids = track_ids[order]
    steps = np.diff(times[order])
    steps[track_ids[1:] != track_ids[:-1]] = np.inf
    return order, steps


def _resample_tracks(
    rows: PositionRows, track_ids: Int64Array, interval_seconds: float
) -> tuple[Int64Array, Int64Array]:
    """Return ascending seconds, and each track's nearest row. Tracks may be unsynchronized."""
    times = rows.times
    track_order, steps = _sort_by_track(times, track_ids)
    are_ids_unique = not (track_ids == MISSING_ID).any()
    if not steps.all():
        separated_ids = separate_shared_ids(times, rows.positions, track_ids)
        are_ids_unique &= np.array_equal(separated_ids, track_ids)
        track_order, steps = _sort_by_track(times, separated_ids)
    median_step = compute_median_interval(steps[:: len(steps) // 10_000 + 1], interval_seconds)
    is_contiguous, half_intervals = _find_contiguous_steps(
        steps, median_step, compute_max_gap(interval_seconds)
    )
    # A person who is missing from a few frames is still present, unless they may be in those
    # frames under another id, or the id has passed to someone else.
    gaps = np.flatnonzero(is_contiguous & (steps > MAX_JITTER_RATIO * median_step))
    meters = np.hypot(
        *(rows.positions[track_order[gaps + 1]] - rows.positions[track_order[gaps]]).T
    )
    is_contiguous[gaps] = are_ids_unique & (
        meters < STEP_MARGIN_METERS + GAP_SURPLUS_SPEED_MPS * steps[gaps]
    )
    seconds, indices = find_nearest_frames(times[track_order], is_contiguous, half_intervals)
    time_order = argsort_by_key(seconds)
    return seconds[time_order], track_order[indices[time_order]]


@jit_kernel
def _find_contiguous_steps(
    steps: Float64Array, median_step: float, max_step: float
) -> tuple[BoolArray, Float64Array]:
    """Return which steps skip no row, shape (n,), and each row's half interval, shape (n + 1,).

    One track may be sampled more slowly than the others, so a step of up to `max_step` is also
    contiguous if an adjacent step is about as long or longer.
    """
    is_contiguous = np.empty(len(steps), np.bool_)
    half_intervals = np.full(len(steps) + 1, median_step / 2)
    for i, step in enumerate(steps):
        is_contiguous[i] = step <= MAX_JITTER_RATIO * max(median_step, 1.0)
        if not is_contiguous[i] and step <= max_step:
            for j in (i - 1, i + 1):
                if 0 <= j < len(steps) and step / MAX_JITTER_RATIO <= steps[j] <= max_step:
                    is_contiguous[i] = True
                    half_intervals[i] = half_intervals[i + 1] = step / 2
    return is_contiguous, half_intervals


def _resample_frames(times: Float64Array, interval_seconds: float) -> tuple[Int64Array, Int64Array]:
    """Return ascending seconds, and the rows of the nearest frame (the rows that share a time).

    A running median follows changes of the frame rate within the file.
    """
    frame_starts = np.flatnonzero(np.diff(times, prepend=-np.inf))
    frame_sizes = np.diff(frame_starts, append=len(times))
    frame_times = times[frame_starts]
    steps = np.diff(frame_times)
    intervals = np.full(
        len(frame_times), max(compute_median_interval(steps, interval_seconds), 1.0)
    )
    if len(steps):
        local_steps = scipy.ndimage.median_filter(steps, 15, mode="reflect")
        intervals = np.minimum(intervals, np.r_[local_steps, local_steps[-1]])
    is_contiguous = steps <= MAX_JITTER_RATIO * np.maximum(intervals[:-1], intervals[1:])
    seconds, frame_indices = find_nearest_frames(frame_times, is_contiguous, intervals / 2)
    row_counts = frame_sizes[frame_indices]
    return np.repeat(seconds, row_counts), concatenate_ranges(
        frame_starts[frame_indices], row_counts
    )
