"""The evidence that a source's ids give about identity, weighed against physical plausibility.

Sources break ids, reuse them, renumber them and share a placeholder among people. So an equal id
favors a link that a person could have walked, and a different id only counts against one.
"""

from typing import NamedTuple

import numpy as np

from floorflow_common.array_types import Float64Array, Int64Array
from floorflow_common.jit import jit_kernel
from floorflow_hub.core.arrays import argsort_by_key
from floorflow_hub.core.detections import MAX_TRACKABLE_INTERVAL_SECONDS, MISSING_ID, Detections

from .kalman import (
    BIRTH_DENSITY,
    LAST_SEEN_COLUMN,
    MEASUREMENT_STD_METERS,
    POSITION_VARIANCE_COLUMN,
    VELOCITY_VARIANCE_COLUMN,
    VX,
    VY,
    X,
    Y,
    compute_student_t_cost,
    predict_covariance,
)

NO_KEY = 0.0
MAX_DUPLICATE_METERS = 0.2  # Rows with one id and time that are closer are copies of one row.
MAX_MISTIMED_METERS = 0.6  # If all such rows of an id are closer, only their times are imprecise.
MAX_JITTER_RATIO = 1.5  # A step of up to this many frame intervals has no missing frame.

# An id is noise if more than this fraction of its rows are off the path between their neighbors.
MAX_ERRATIC_FRACTION = 0.25
MAX_PATH_ERROR_METERS = 0.9
MAX_PATH_SAMPLE_COUNT = 5000

# A source breaks its ids if more than this fraction of its new ids could continue a track. In any
# other source a new id is a new person, unless its step is no rougher than a typical step.
MAX_BREAK_FRACTION = 1 / 3
SEAMLESS_BREAK_WEIGHT = 3  # In that fraction, of a step within this many typical errors:
SEAMLESS_ERROR_RATIO = 3.0
MIN_TYPICAL_ERROR_METERS = 0.02

# A step with the same id may be this long, plus the track's speed and a surplus times its duration.
STEP_MARGIN_METERS = 1.0
SURPLUS_SPEED_MPS = 4.0
GAP_SURPLUS_SPEED_MPS = 2.0
# A longer displacement must agree with the direction of travel before it or after it.
MAX_REVERSE_METERS = 1.0  # If it opposes both.
MAX_UNEXPLAINED_METERS = 2.5  # If the person stands at one end, or a direction is unknown.
MIN_MOVING_SPEED_MPS = 0.4

# A step with the same id and a smaller prediction error is accepted without an assignment.
MAX_CERTAIN_MAHALANOBIS_SQUARED = 9.0
MAX_CERTAIN_ERROR_METERS = 0.6

# Costs, as negative log-likelihood ratios against the birth of a new track.
SAME_ID_COST = -5.0
MAX_SAME_ID_COST = -1.0  # Negative, so that a plausible step is linked unless there is a better.
CHANGED_ID_COST = 2.0
GAP_COST = 2.0
VELOCITY_BASELINE_SECONDS = 0.7
MIN_VELOCITY_BASELINE_SECONDS = 0.15
VELOCITY_NOISE_MPS = 0.25
VELOCITY_DIFFUSION = 0.03  # m²/s³
# The standard deviation of the path's length across a gap, per second: at rest, and per m/s.
BASE_DRIFT_MPS = 0.04
DRIFT_PER_SPEED = 0.1


class SourceIds(NamedTuple):
    """The usable ids of a batch of detections. Each array has an entry for each row."""

    keys: Float64Array  # A hash of the id that a track's state can hold, or NO_KEY.
    next_rows: Int64Array  # The id's next row, or -1.
    original_rows: Int64Array  # The row that this one duplicates, or -1.
    # The median distance of a row from the midpoint of its id's previous and next rows.
    typical_error_meters: float = MIN_TYPICAL_ERROR_METERS
    are_broken: bool = False  # See MAX_BREAK_FRACTION.

    @classmethod
    def from_detections(cls, detections: Detections) -> SourceIds:
        """Index the ids. Missing ids and ids that are in two places at once get NO_KEY.

        So do all ids if they are erratic, such as the indices of the rows within each frame.
        """
        if detections.track_ids is not None:
            ids = np.require(detections.track_ids.view(np.int64), None, ["C", "W"])
            times, positions = detections.times, detections.positions
            keys, next_rows, original_rows = _index_ids(ids, argsort_by_key(ids), times, positions)
            errors = _sample_path_errors(next_rows, detections)
            # Between slow frames, a person can turn around.
            limit = MAX_PATH_ERROR_METERS + 2 * max(detections.interval_seconds - 1, 0)
            if (errors > limit).sum() <= max(MAX_ERRATIC_FRACTION * len(errors), 5):
                median = float(np.median(errors)) if len(errors) else 0
                return cls(keys, next_rows, original_rows, max(median, MIN_TYPICAL_ERROR_METERS))
        no_rows = np.full(len(detections), -1)
        return cls(np.full(len(detections), NO_KEY), no_rows, no_rows)


def _sample_path_errors(next_rows: Int64Array, detections: Detections) -> Float64Array:
    """Return some rows' distances from the midpoint of their id's previous and next rows."""
    first = np.arange(0, len(next_rows), len(next_rows) // MAX_PATH_SAMPLE_COUNT + 1)
    first = first[(next_rows[first] >= 0) & (next_rows[next_rows[first]] >= 0)]
    rows = np.array([first, next_rows[first], next_rows[next_rows[first]]])
    rows = rows[:, np.ptp(detections.times[rows], axis=0) < 2.5 * detections.interval_seconds]
    before, middle, after = detections.positions[rows]
    return np.hypot(*(middle - (before + after) / 2).T)


@jit_kernel
def _index_ids(
    ids: Int64Array, order: Int64Array, times: Float64Array, positions: Float64Array
) -> tuple[Float64Array, Int64Array, Int64Array]:
    """Return the fields of `SourceIds`. `order` groups the rows by id, in time order."""
    keys = np.full(len(ids), NO_KEY)
    next_rows, original_rows = np.full(len(ids), -1), np.full(len(ids), -1)
    start = 0
    while start < len(order):
        previous = order[start]
        source_id = ids[previous]
        is_usable = source_id != MISSING_ID
        end = start + 1
        while end < len(order) and ids[order[end]] == source_id:
            row = order[end]
            end += 1
            if times[row] == times[previous]:
                if compute_row_distance(positions, previous, row) < MAX_MISTIMED_METERS:
                    original_rows[row] = previous
                    continue
                is_usable = False
            next_rows[previous] = row
            previous = row
        # Fibonacci hashing to 52 bits, which a float64 holds exactly.
        key = 1.0 + (np.uint64(source_id) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(12))
        for row in order[start:end]:
            if is_usable:
                keys[row] = key
                continue
            next_rows[row] = -1
            if compute_row_distance(positions, original_rows[row], row) > MAX_DUPLICATE_METERS:
                original_rows[row] = -1
        start = end
    return keys, next_rows, original_rows


@jit_kernel
def compute_row_distance(positions: Float64Array, row: int, other_row: int) -> float:
    """Return the distance in meters between two rows."""
    return np.sqrt(
        (positions[row, 0] - positions[other_row, 0]) ** 2
        + (positions[row, 1] - positions[other_row, 1]) ** 2
    )


@jit_kernel
def estimate_velocity(
    row: int, next_rows: Int64Array, times: Float64Array, positions: Float64Array
) -> tuple[float, float]:
    """Return the velocity in m/s from `row` along the later rows with its id, or NaN if unknown."""
    last = row
    while times[last] - times[row] < VELOCITY_BASELINE_SECONDS and next_rows[last] >= 0:
        step_seconds = times[next_rows[last]] - times[last]
        if (
            step_seconds > MAX_JITTER_RATIO * MAX_TRACKABLE_INTERVAL_SECONDS
            or compute_row_distance(positions, last, next_rows[last])
            > STEP_MARGIN_METERS / 2 + SURPLUS_SPEED_MPS * step_seconds
        ):
            break
        last = next_rows[last]
    seconds = times[last] - times[row]
    if seconds < MIN_VELOCITY_BASELINE_SECONDS:
        return np.nan, np.nan
    return (
        (positions[last, 0] - positions[row, 0]) / seconds,
        (positions[last, 1] - positions[row, 1]) / seconds,
    )


@jit_kernel
def is_certain_step(
    tracks: Float64Array, track: int, time: float, x: float, y: float, interval_seconds: float
) -> bool:
    """Return whether the next detection with a track's id is so well predicted that it is its."""
    dt = time - tracks[track, LAST_SEEN_COLUMN]
    if dt > MAX_JITTER_RATIO * interval_seconds:
        return False
    squared_error = (x - tracks[track, X] - tracks[track, VX] * dt) ** 2
    squared_error += (y - tracks[track, Y] - tracks[track, VY] * dt) ** 2
    # A lower bound on the predicted variance decides most steps.
    if squared_error < MAX_CERTAIN_MAHALANOBIS_SQUARED * MEASUREMENT_STD_METERS**2:
        return True
    variance = predict_covariance(tracks, track, dt)[0] + MEASUREMENT_STD_METERS**2
    return squared_error < min(
        MAX_CERTAIN_MAHALANOBIS_SQUARED * variance, MAX_CERTAIN_ERROR_METERS**2
    )


@jit_kernel
def compute_same_id_cost(
    tracks: Float64Array,
    track: int,
    detection: tuple[float, float, float, float, float],
    interval_seconds: float,
) -> float:
    """Return the cost of linking a track to a (time, x, y, vx, vy) with its id, or 0 for none."""
    time, x, y, next_vx, next_vy = detection
    dt = time - tracks[track, LAST_SEEN_COLUMN]
    dx, dy = x - tracks[track, X], y - tracks[track, Y]
    vx, vy = tracks[track, VX], tracks[track, VY]
    distance, speed = np.sqrt(dx * dx + dy * dy), np.sqrt(vx * vx + vy * vy)
    has_gap = dt > MAX_JITTER_RATIO * interval_seconds
    surplus_speed = GAP_SURPLUS_SPEED_MPS if has_gap else SURPLUS_SPEED_MPS
    if distance > STEP_MARGIN_METERS + (speed + surplus_speed) * dt:
        return 0.0
    if interval_seconds <= MAX_TRACKABLE_INTERVAL_SECONDS:
        before = _compare_directions(dx, dy, vx, vy)
        after = _compare_directions(dx, dy, next_vx, next_vy)
        limit = MAX_REVERSE_METERS if before + after == -2 else MAX_UNEXPLAINED_METERS
        if max(before, after) < 1 and distance > limit:
            return 0.0
    variance = predict_covariance(tracks, track, dt)[0] + MEASUREMENT_STD_METERS**2
    cost = np.log(2 * np.pi * variance * BIRTH_DENSITY) + compute_student_t_cost(
        ((dx - vx * dt) ** 2 + (dy - vy * dt) ** 2) / variance
    )
    # After a gap the id may have been reused, so it yields to any good continuation.
    return min(cost + (GAP_COST if has_gap else SAME_ID_COST), MAX_SAME_ID_COST)


@jit_kernel
def _compare_directions(dx: float, dy: float, vx: float, vy: float) -> int:
    """Return 1 if a velocity is along a displacement, -1 if against it, and 0 if slow or NaN."""
    if not vx * vx + vy * vy > MIN_MOVING_SPEED_MPS**2:
        return 0
    return 1 if dx * vx + dy * vy > 0 else -1


@jit_kernel
def compute_changed_id_cost(
    tracks: Float64Array,
    track: int,
    detection: tuple[float, float, float, float, float],
    interval_seconds: float,
) -> tuple[float, float]:
    """Return the cost of linking a track to a (time, x, y, vx, vy) with another id, and the error.

    The position and the velocity must both continue the track's. The error in meters is infinite
    after a gap in which the person stood, since someone else may have taken their position.
    """
    time, x, y, next_vx, next_vy = detection
    dt = time - tracks[track, LAST_SEEN_COLUMN]
    vx, vy = tracks[track, VX], tracks[track, VY]
    has_gap = dt > MAX_JITTER_RATIO * interval_seconds
    cost = CHANGED_ID_COST + GAP_COST * has_gap
    variance = tracks[track, POSITION_VARIANCE_COLUMN] + MEASUREMENT_STD_METERS**2
    if np.isnan(next_vx):
        next_vx, next_vy = vx, vy
        variance = predict_covariance(tracks, track, dt)[0] + MEASUREMENT_STD_METERS**2
    else:
        # Relative to a new person's velocity, whose variance is about 1 m²/s² on each axis.
        velocity_variance = tracks[track, VELOCITY_VARIANCE_COLUMN] + VELOCITY_NOISE_MPS**2
        velocity_variance += VELOCITY_DIFFUSION * dt
        cost += np.log(velocity_variance)
        cost += ((next_vx - vx) ** 2 + (next_vy - vy) ** 2) / velocity_variance / 2
        speed = np.sqrt(next_vx**2 + next_vy**2)
        variance += ((BASE_DRIFT_MPS + DRIFT_PER_SPEED * speed) * dt) ** 2
        variance += tracks[track, VELOCITY_VARIANCE_COLUMN] * min(dt, 2.0) ** 2 / 4
    squared_error = (x - tracks[track, X] - (vx + next_vx) / 2 * dt) ** 2
    squared_error += (y - tracks[track, Y] - (vy + next_vy) / 2 * dt) ** 2
    cost += np.log(2 * np.pi * variance * BIRTH_DENSITY)
    cost += compute_student_t_cost(squared_error / variance)
    has_stood = has_gap and vx * vx + vy * vy < MIN_MOVING_SPEED_MPS**2
    turn_meters = np.hypot(next_vx - vx, next_vy - vy) * VELOCITY_BASELINE_SECONDS / 2
    return cost, np.inf if has_stood else max(np.sqrt(squared_error), turn_meters)
