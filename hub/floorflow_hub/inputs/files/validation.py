"""Plausibility checks that detect wrong units in a sample of rows."""

from pathlib import Path

import numpy as np

from floorflow_common.array_types import Float64Array, Int64Array
from floorflow_common.errors import InputError
from floorflow_hub.core.arrays import argsort_by_key
from floorflow_hub.core.detections import MISSING_ID

from .row_blocks import PositionRows

MIN_SAMPLE_COUNT = 20  # For a statistic to be trusted.
MAX_MEDIAN_SPEED_MPS = 15.0
MAX_P90_SPEED_MPS = 25.0
MAX_INTEGER_SPAN_METERS = (
    100  # No source rounds to meters on a floor larger than this on both axes.
)
MIN_SPAN_METERS = 0.01  # Moving people span more than this. Coordinates in degrees do not.
MAX_NEIGHBOR_DISTANCE_METERS = 12.0  # For the closest pair in a frame, at the 10th percentile.
MAX_STEP_COUNT = 300  # Sampled, for a speed.
UNIT_HINT = "give --unit cm or --unit mm"


def validate_plausibility(
    path: Path, rows: PositionRows, *, has_length_unit: bool, is_time_unit_ambiguous: bool
) -> None:
    """Raise InputError if the speeds or distances in `rows` are implausible for pedestrians.

    `has_length_unit` means that the file or --unit gave the unit of x and y.
    `is_time_unit_ambiguous` means that the times were only assumed to be seconds.
    """
    has_position = ~np.isnan(rows.positions[:, 0])
    times = rows.times[has_position]
    positions = rows.positions.compress(has_position, axis=0)
    if len(times) < 2:
        return
    has_ids = rows.ids is not None
    if rows.ids is not None:
        durations, distances = _compute_track_steps(times, positions, rows.ids[has_position])
        has_ids = len(distances) >= MIN_SAMPLE_COUNT
    if not has_ids:
        durations, distances = _estimate_steps_without_ids(times, positions, min_lag_seconds=1)
    median_speed, p90_speed = (
        np.quantile(distances / durations, [0.5, 0.9])
        if len(distances) >= MIN_SAMPLE_COUNT
        else (0, 0)
    )
    if has_length_unit and has_ids and median_speed > MAX_MEDIAN_SPEED_MPS:
        raise InputError(
            f"people in {path} would move at {median_speed:,.0f} m/s; check --unit and --fps"
        )
    if not has_length_unit and (
        problem := _describe_unit_problem(times, positions, has_ids, median_speed, p90_speed)
    ):
        raise InputError(f"x and y in {path} cannot be metres: {problem} (or --unit m if they are)")
    has_integer_times = not (times % 1).any()
    # Read as milliseconds, such times give speeds under 5 m/s and steps of at least 8 ms.
    if (
        is_time_unit_ambiguous
        and has_integer_times
        and 0 < p90_speed < MAX_MEDIAN_SPEED_MPS / 3000
        and durations.min() >= 8
    ):
        raise InputError(
            f"people in {path} would move at only {p90_speed:.2g} m/s if its times are seconds; "
            "give --time-unit ms (or --time-unit s if they are)"
        )


def has_unsynchronized_timestamps(rows: PositionRows, interval_seconds: float) -> bool:
    """Return whether each person is timestamped separately, so that no frame holds everyone.

    The sign is that over 40% of rows have no row at the next timestamp within 0.5 m + 3 m/s.
    """
    frame_count = np.count_nonzero(np.diff(rows.times)) + 1
    if (
        interval_seconds >= 0.5
        or frame_count < 5 * MIN_SAMPLE_COUNT
        or (len(rows.times) > 2 * frame_count and interval_seconds > 0.012)
    ):
        return False
    durations, distances = _estimate_steps_without_ids(
        rows.times, rows.positions, min_lag_seconds=1e-4
    )
    return bool(np.mean(distances > 0.5 + 3 * durations) > 0.4)


def _describe_unit_problem(
    times: Float64Array,
    positions: Float64Array,
    has_ids: bool,
    median_speed: float,
    p90_speed: float,
) -> str | None:
    """Return the reason why `positions` cannot be in meters, with a remedy, or None."""
    span = np.array([np.ptp(coordinates) for coordinates in positions.T])
    if median_speed > MAX_MEDIAN_SPEED_MPS or (has_ids and p90_speed > MAX_P90_SPEED_MPS):
        speed = median_speed if median_speed > MAX_MEDIAN_SPEED_MPS else p90_speed
        return f"people would move at {speed:,.0f} m/s; {UNIT_HINT}"
    if span.min() > MAX_INTEGER_SPAN_METERS and not (positions % 1).any():
        return f"they are integers that span {span[0]:,.0f} by {span[1]:,.0f}; {UNIT_HINT}"
    if (
        span.max() > MAX_INTEGER_SPAN_METERS
        and (distance := _estimate_closest_distance(times, positions))
        > MAX_NEIGHBOR_DISTANCE_METERS
    ):
        return f"the closest two people would be {distance:,.0f} m apart; {UNIT_HINT}"
    if len(positions) >= MIN_SAMPLE_COUNT and 0 < span.max() < MIN_SPAN_METERS:
        return f"they span only {span.max():g}; project degrees onto a plane in metres"
    return None


def _compute_track_steps(
    times: Float64Array, positions: Float64Array, ids: Int64Array
) -> tuple[Float64Array, Float64Array]:
    """Return the durations and distances between each track's first rows of successive seconds.

    Steps of about a second or more keep position noise from inflating the speed. Ids may jump
    between people, so the shorter of two successive steps is taken, and it is omitted if another
    row near its end time is much closer.
    """
    points = positions.view(complex).ravel()  # x + iy, so that `abs` is the distance.
    order = argsort_by_key(ids)
    order = order[ids[order] != MISSING_ID]
    is_first = np.ones(len(order), bool)
    is_first[1:] = (ids[order[1:]] != ids[order[:-1]]) | (np.diff(np.floor(times[order])) != 0)
    rows = order[is_first]
    is_step = (ids[rows[1:]] == ids[rows[:-1]]) & (np.diff(times[rows]) > 0.5)
    steps = np.flatnonzero(is_step[:-1] & is_step[1:])
    steps = steps[:: len(steps) // MAX_STEP_COUNT + 1]
    step_distances = abs(np.diff(points[rows]))
    steps += step_distances[steps + 1] < step_distances[steps]
    starts, ends = rows[steps], rows[steps + 1]
    durations = times[ends] - times[starts]
    distances = step_distances[steps]
    windows = np.searchsorted(times, times[ends, None] + durations[:, None] * [-0.25, 0.25])
    nearest = [
        abs(points[first:last] - points[start]).min(initial=np.inf)
        for start, (first, last) in zip(starts, windows, strict=True)
    ]
    is_plausible = distances <= 3 * np.array(nearest)
    return durations[is_plausible], distances[is_plausible]


def _estimate_closest_distance(times: Float64Array, positions: Float64Array) -> float:
    """Return the 10th percentile of the closest-pair distance, over a sample of crowded frames.

    A crowded frame has more than three rows. The result is 0 if there are too few of them.
    """
    frames = np.split(positions.view(complex).ravel(), np.flatnonzero(np.diff(times)) + 1)
    crowded_frames = [frame[:200] for frame in frames if len(frame) > 3][:: len(frames) // 100 + 1]
    distances = [
        np.sort(abs(frame[:, None] - frame), axis=1)[:, 1].min() for frame in crowded_frames
    ]
    return float(np.quantile(distances, 0.1)) if len(distances) >= MIN_SAMPLE_COUNT else 0.0


def _estimate_steps_without_ids(
    times: Float64Array, positions: Float64Array, min_lag_seconds: float
) -> tuple[Float64Array, Float64Array]:
    """Return the durations and distances from up to 300 rows to their nearest later neighbors.

    The neighbor is searched in a window of `min_lag_seconds`, which starts at the first row that
    is at least `min_lag_seconds` later.
    """
    points = positions.view(complex).ravel()
    steps = []
    for i in range(0, len(times), len(times) // MAX_STEP_COUNT + 1):
        if (start := np.searchsorted(times, times[i] + min_lag_seconds)) < len(times):
            end = np.searchsorted(times, times[start] + min_lag_seconds)
            steps.append((times[start] - times[i], abs(points[start:end] - points[i]).min()))
    durations, distances = np.reshape(steps, (-1, 2)).T
    return durations, distances
