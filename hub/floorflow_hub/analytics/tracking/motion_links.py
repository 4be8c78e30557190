"""The costs of linking a track to detections that have no id, from motion alone."""

import numpy as np

from floorflow_common.array_types import Float64Array, Int64Array
from floorflow_common.jit import jit_kernel

from .kalman import (
    BIRTH_DENSITY,
    LAST_SEEN_COLUMN,
    MEASUREMENT_STD_METERS,
    VX,
    VY,
    X,
    Y,
    compute_student_t_cost,
    predict_covariance,
)

MAX_STANDING_SPEED_MPS = 0.3

# Gating. A displacement may not exceed MAX_SPEED_MPS * elapsed time + the margin.
MAX_SPEED_MPS = 3.5
DISPLACEMENT_MARGIN_METERS = 0.32
MAX_MAHALANOBIS_SQUARED = 50.0
# Without a limit on the gate's radius, a coasting track would capture any new person.
MAX_MOVING_GATE_METERS = 2.5
MAX_STANDING_GATE_METERS = 1.0
SEARCH_MARGIN_METERS = 0.1  # The detections of one frame differ slightly in time.

# A link's cost is its negative log-likelihood ratio against the birth of a new track.
COST_PER_MISS = 0.7
MAX_PENALIZED_MISSES = 3.0
MIN_COASTING_MISSES = 0.9

# At a longer frame interval, one step exceeds the spacing between people, so links are also scored
# against a later frame. So are the links of a coasting track, at any frame rate.
LOOKAHEAD_SECONDS = 0.3
LOOKAHEAD_STD_METERS = 0.2  # Of the position extrapolated to the later frame.
MAX_LOOKAHEAD_BONUS = 4.0


@jit_kernel
def append_motion_links(
    tracks: Float64Array,
    track: int,
    times: Float64Array,
    positions: Float64Array,
    rows_by_x: Int64Array,
    sorted_xs: Float64Array,
    sorted_ys: Float64Array,
    lookahead_rows: tuple[int, int],
    interval_seconds: float,
    entry_count: int,
    columns: Int64Array,
    costs: Float64Array,
) -> int:
    """Append the detections in one track's gate that have a negative cost to `columns` and `costs`.

    Writing starts at `entry_count`, and the new count is returned. A column is an index into
    `rows_by_x`, the frame's rows sorted by x, and into their `sorted_xs` and `sorted_ys`.
    `lookahead_rows` is (start, end) of the later frame.
    """
    x, y, vx, vy = tracks[track, X], tracks[track, Y], tracks[track, VX], tracks[track, VY]
    elapsed_seconds = max(times[rows_by_x[0]] - tracks[track, LAST_SEEN_COLUMN], 0.0)
    variance = predict_covariance(tracks, track, elapsed_seconds)[0] + MEASUREMENT_STD_METERS**2
    # Missed frames, allowing half a frame of jitter.
    miss_count = min(max(elapsed_seconds / interval_seconds - 1.5, 0.0), MAX_PENALIZED_MISSES)
    is_coasting = miss_count > MIN_COASTING_MISSES
    is_low_rate = interval_seconds > LOOKAHEAD_SECONDS
    base_cost = np.log(2 * np.pi * variance * BIRTH_DENSITY) + COST_PER_MISS * miss_count
    max_displacement = DISPLACEMENT_MARGIN_METERS + MAX_SPEED_MPS * elapsed_seconds
    was_standing = vx * vx + vy * vy < MAX_STANDING_SPEED_MPS**2 and miss_count > 0
    gate = min(
        MAX_MAHALANOBIS_SQUARED,
        (MAX_STANDING_GATE_METERS if was_standing else MAX_MOVING_GATE_METERS) ** 2 / variance,
    )
    radius = np.sqrt(gate * variance) + SEARCH_MARGIN_METERS
    predicted_x = x + vx * elapsed_seconds
    min_x = max(predicted_x - radius, x - max_displacement)
    max_x = min(predicted_x + radius, x + max_displacement)
    for column in range(np.searchsorted(sorted_xs, min_x), len(sorted_xs)):
        if sorted_xs[column] > max_x:
            break
        dx, dy = sorted_xs[column] - x, sorted_ys[column] - y
        if dx * dx + dy * dy >= max_displacement**2:
            continue
        row = rows_by_x[column]
        dt = times[row] - tracks[track, LAST_SEEN_COLUMN]
        mahalanobis_squared = ((dx - vx * dt) ** 2 + (dy - vy * dt) ** 2) / variance
        if mahalanobis_squared < gate:
            # A coasting track has Gaussian tails, so that one that has left the visible region
            # cannot reverse onto a person who is entering it.
            cost = base_cost + (
                mahalanobis_squared / 2
                if is_coasting
                else compute_student_t_cost(mahalanobis_squared)
            )
            # The lookahead searches a whole frame, so it is skipped if `cost` cannot be negative.
            if cost >= MAX_LOOKAHEAD_BONUS * is_low_rate:
                continue
            if lookahead_rows[1] > lookahead_rows[0] and dt > 0 and (is_low_rate or is_coasting):
                scale = 1 + (times[lookahead_rows[0]] - times[row]) / dt
                bonus = _compute_lookahead_bonus(
                    positions[lookahead_rows[0] : lookahead_rows[1]], x + scale * dx, y + scale * dy
                )
                cost += -bonus if is_low_rate else MAX_LOOKAHEAD_BONUS - bonus
            if cost < 0:
                columns[entry_count], costs[entry_count] = column, cost
                entry_count += 1
    return entry_count


@jit_kernel
def _compute_lookahead_bonus(positions: Float64Array, x: float, y: float) -> float:
    """Score how close the extrapolated (x, y) is to the nearest of a later frame's positions."""
    min_squared = np.inf
    for i in range(len(positions)):
        min_squared = min(min_squared, (positions[i, 0] - x) ** 2 + (positions[i, 1] - y) ** 2)
    return max(
        MAX_LOOKAHEAD_BONUS - compute_student_t_cost(min_squared / LOOKAHEAD_STD_METERS**2), 0.0
    )
