"""Detection of line and polygon crossings by tracks, and of the time spent inside each polygon.

A crossing is committed with hysteresis and a debounce time, so a position that jitters around a
boundary produces no events. At a track's first and last detections the sign of the distance alone
decides, so the two fragments of a track that breaks on a line still add up to one crossing.

A pass through a polygon that is too shallow or too brief to commit is a graze. It becomes a visit
once the track is clear of the polygon again.
"""

from typing import NamedTuple

import numpy as np
from msgspec import Struct

from floorflow_common.array_types import BoolArray, Float64Array, Int32Array, Int64Array
from floorflow_common.jit import jit_kernel

from .boundaries import (
    KIND_LINE,
    KIND_QUEUE,
    KIND_ZONE,
    Boundaries,
    compute_signed_distance,
    find_next_intersection,
    is_on_segment,
)

HYSTERESIS_METERS = 0.2  # Distance past a boundary that a crossing requires.
DEBOUNCE_SECONDS = 0.5  # Time on the new side that a crossing requires.
SETTLING_SECONDS = 4.0  # Delay from entering a polygon to EVENT_SETTLED.
SPEED_BASELINE_SECONDS = 1.0  # Long enough that measurement noise adds little to the speed.
CULLING_MARGIN_METERS = 2.0  # Farther from a boundary's bounding box, the distance is set to NaN.

# A graze is a visit if it leaves this far from where it entered, or lasts this many frames.
MIN_GRAZE_METERS = 0.08
MIN_GRAZE_FRAMES = 2
MAX_GRAZED_DEPTH_METERS = 1.0  # Grazes of a deeper queue or area are people who walk past it.
REST_RADIUS_METERS = 1.0  # A person rests for as long as they stay this close to one position.
MIN_REST_SECONDS = 10.0  # For EVENT_MOVED_ON.

# A track without a source's id is treated as a false positive until it meets these minimums.
MIN_DETECTION_COUNT = 3
MIN_TRACK_SECONDS = 0.5
MIN_DETECTION_RATIO = 0.5  # Rejects intermittent detections, such as luggage.
MAX_MISSES_PER_GAP = 3  # A longer gap is an occlusion, and is penalized no further.
IDENTIFIED = 2  # A source's id has vouched for the track, so the minimums do not apply.

# Event types. "Inside" a line is its left side. FOUND and LOST mark a track that begins or ends
# inside a polygon, and SETTLED gives its position SETTLING_SECONDS after it entered or began.
# MOVED_ON ends a rest inside a queue. RETURNED ends an uncommitted absence from a zone.
(
    EVENT_FOUND,
    EVENT_ENTERED,
    EVENT_EXITED,
    EVENT_LOST,
    EVENT_SETTLED,
    EVENT_MOVED_ON,
    EVENT_RETURNED,
) = range(7)

# Columns of a track's state. The checkpoint stores them in this order.
(
    LAST_SEEN_COLUMN,
    X,
    Y,
    BIRTH_TIME_COLUMN,
    DETECTION_COUNT_COLUMN,
    MISS_COUNT_COLUMN,
    CONFIRMED_COLUMN,  # 1 once it has met the minimums, or IDENTIFIED.
    ANCHOR_TIME_COLUMN,  # The anchor is the detection from which the next speed is measured.
    ANCHOR_X_COLUMN,
    ANCHOR_Y_COLUMN,
    SPEED_COLUMN,
    REST_TIME_COLUMN,  # When and where the current rest began.
    REST_X_COLUMN,
    REST_Y_COLUMN,
    TRACK_COLUMN_COUNT,
) = range(15)
# One block of these columns follows for each boundary.
(
    DISTANCE_COLUMN,  # Signed distance at the last detection, or a bound on it.
    SIDE_COLUMN,  # The committed side: 1 inside, 0 outside.
    CROSSING_TIME_COLUMN,  # Of the latest sign change of the distance.
    CROSSING_X_COLUMN,  # Likewise; the first position until there has been one.
    CROSSING_Y_COLUMN,
    ON_BOUNDARY_COLUMN,  # 0 if that sign change was on the extension of a line.
    SETTLE_TIME_COLUMN,  # When EVENT_SETTLED is due; 0 if none is.
    GRAZE_SECONDS_COLUMN,  # The time inside while the committed side is outside.
    GRAZE_TIME_COLUMN,  # When and where that graze first entered.
    GRAZE_X_COLUMN,
    GRAZE_Y_COLUMN,
    BOUNDARY_COLUMN_COUNT,
) = range(12)

EventRow = tuple[float, int, int, int, float, float, float]  # As in `_scan_tracks`.


class BoundaryEvent(Struct, frozen=True, gc=False):
    """One track's event at one boundary; `event_type` is an EVENT_* constant."""

    time: float
    event_type: int
    track_id: int
    x: float
    y: float
    since: float  # When the rest (LOST, MOVED_ON) or the absence (RETURNED) began.


class PresenceTotals(NamedTuple):
    """Totals of the people inside each boundary over one window, indexed by boundary."""

    people_counts: Int32Array  # (boundaries, seconds): the count at each whole second
    person_seconds: Float64Array
    distance_meters: Float64Array  # Distance walked inside.
    measured_seconds: Float64Array  # The part of `person_seconds` that had a known speed.


class TrackedDetections(NamedTuple):
    """Detections grouped by track. Track t has rows offsets[t] : offsets[t + 1], in time order."""

    track_ids: Int64Array
    offsets: Int64Array
    times: Float64Array
    positions: Float64Array
    is_identified: BoolArray  # For each row; see `Links`.
    states: Float64Array  # (tracks, columns); zeros for a new track
    has_ended: BoolArray  # Whether the track will have no later detection.
    interval_seconds: float  # The typical time between two detections of a track.


def detect_crossings(
    tracks: TrackedDetections,
    boundaries: Boundaries,
    window_start: int,
    events: list[list[BoundaryEvent]],
    presence: PresenceTotals,
) -> None:
    """Append each boundary's events to `events`, up to each track's last detection.

    Also updates `presence` and `tracks.states` in place.
    """
    table = _scan_tracks(tracks, boundaries, presence, window_start)
    times, *details = table[:, [0, 4, 5, 6]].T
    event_types, track_indices, boundary_indices = table[:, 1:4].T.astype(int)
    columns = times, event_types, tracks.track_ids[track_indices], *details
    new_events = map(BoundaryEvent, *(column.tolist() for column in columns), strict=True)
    for boundary, event in zip(boundary_indices.tolist(), new_events, strict=True):
        events[boundary].append(event)


def compute_inside_mask(states: Float64Array, boundary: int) -> BoolArray:
    """Return whether each track is confirmed and was last detected inside polygon `boundary`."""
    distances = states[:, TRACK_COLUMN_COUNT + BOUNDARY_COLUMN_COUNT * boundary + DISTANCE_COLUMN]
    return (states[:, CONFIRMED_COLUMN] > 0) & (distances > 0)


@jit_kernel
def _scan_tracks(
    tracks: TrackedDetections,
    boundaries: Boundaries,
    presence: PresenceTotals,
    window_start: int,
) -> Float64Array:
    """Run the crossing state machine of every track and boundary over the new detections.

    Returns one row for each event: time, event type, track index, boundary index, x, y, since.
    """
    # Numba reference-counts every array view, and every array in a tuple that is passed on. That
    # would dominate the run time, so a step without a state change creates and passes neither.
    _, row_offsets, times, positions, is_identified, states, has_ended, interval_seconds = tracks
    vertices, vertex_offsets, bounds, kinds, depths = boundaries
    people_counts, person_seconds, distance_meters, measured_seconds = presence
    counts_grazes = (kinds == KIND_ZONE) | (depths < MAX_GRAZED_DEPTH_METERS)
    events = [(0.0, 0, 0, 0, 0.0, 0.0, 0.0)][:0]  # Numba infers a list's type from its first item.
    for track in range(len(states)):
        state = states[track]
        is_confirmed = state[CONFIRMED_COLUMN] > 0
        for row in range(row_offsets[track], row_offsets[track + 1]):
            time, x, y = times[row], positions[row, 0], positions[row, 1]
            is_first = state[DETECTION_COUNT_COLUMN] == 0
            previous = (time, x, y) if is_first else (state[LAST_SEEN_COLUMN], state[X], state[Y])
            last_time, last_x, last_y = previous
            rest_time = state[REST_TIME_COLUMN]
            _update_track_state(state, time, x, y, interval_seconds)
            has_moved_on = state[REST_TIME_COLUMN] - rest_time > MIN_REST_SECONDS and not is_first
            if is_identified[row]:
                state[CONFIRMED_COLUMN] = IDENTIFIED
            is_plausible = _is_plausible_track(state)
            is_newly_confirmed = is_plausible and not is_confirmed
            is_confirmed = is_confirmed or is_plausible
            state[CONFIRMED_COLUMN] = max(state[CONFIRMED_COLUMN], is_confirmed)
            min_x = min(x, last_x) - CULLING_MARGIN_METERS
            max_x = max(x, last_x) + CULLING_MARGIN_METERS
            min_y = min(y, last_y) - CULLING_MARGIN_METERS
            max_y = max(y, last_y) + CULLING_MARGIN_METERS
            step_meters = abs(x - last_x) + abs(y - last_y)  # An upper bound: the L1 norm.
            for boundary in range(len(bounds)):
                base = TRACK_COLUMN_COUNT + BOUNDARY_COLUMN_COUNT * boundary
                start, end = vertex_offsets[boundary], vertex_offsets[boundary + 1]
                last_distance = state[base + DISTANCE_COLUMN]
                is_far = (bounds[boundary, 0] > max_x) | (bounds[boundary, 2] < min_x)
                is_far |= (bounds[boundary, 1] > max_y) | (bounds[boundary, 3] < min_y)
                # A boundary with an uncommitted crossing or graze is never culled.
                if (
                    is_far
                    and (last_distance > 0) == (state[base + SIDE_COLUMN] > 0)
                    and not state[base + GRAZE_SECONDS_COLUMN]
                ):
                    state[base + DISTANCE_COLUMN] = np.nan
                    state[base + SIDE_COLUMN] = 0
                    state[base + SETTLE_TIME_COLUMN] = 0
                    continue
                is_polygon = kinds[boundary] != KIND_LINE
                # A boundary may also be new to a confirmed track, after an edit of the settings.
                is_unknown = is_first or np.isnan(last_distance)
                if is_unknown:
                    last_distance = compute_signed_distance(vertices, start, end, last_x, last_y)
                    state[base + SIDE_COLUMN] = last_distance > 0
                    state[base + CROSSING_TIME_COLUMN] = last_time
                    state[base + CROSSING_X_COLUMN] = last_x
                    state[base + CROSSING_Y_COLUMN] = last_y
                if (
                    is_polygon
                    and state[base + SIDE_COLUMN]
                    and is_confirmed
                    and (is_newly_confirmed or is_unknown)
                ):
                    found_time = last_time if is_unknown else state[BIRTH_TIME_COLUMN]
                    found_x = state[base + CROSSING_X_COLUMN]
                    found_y = state[base + CROSSING_Y_COLUMN]
                    events.append((found_time, EVENT_FOUND, track, boundary, found_x, found_y, 0.0))
                    state[base + SETTLE_TIME_COLUMN] = found_time + SETTLING_SECONDS
                    if last_distance > 0:  # The steps before the confirmation were not counted.
                        person_seconds[boundary] += last_time - found_time
                if has_moved_on and last_distance > 0 and kinds[boundary] == KIND_QUEUE:
                    events.append(
                        (last_time, EVENT_MOVED_ON, track, boundary, last_x, last_y, rest_time)
                    )
                # Outside the hysteresis band, a lower bound on the distance's magnitude suffices.
                if abs(last_distance) - step_meters > HYSTERESIS_METERS:
                    distance = (
                        last_distance - step_meters
                        if last_distance > 0
                        else last_distance + step_meters
                    )
                else:
                    distance = compute_signed_distance(vertices, start, end, x, y)
                state[base + DISTANCE_COLUMN] = distance
                has_changed_side = (distance > 0) != (last_distance > 0)
                inside_seconds = 0.0
                if not is_polygon:
                    if has_changed_side:
                        last_distance = compute_signed_distance(
                            vertices, start, end, last_x, last_y
                        )
                        fraction = last_distance / (last_distance - distance)
                        _record_sign_change(
                            state[base:], vertices[start:end], fraction, previous, (time, x, y)
                        )
                elif has_changed_side or abs(last_distance + distance) < step_meters:
                    exit_time = state[base + CROSSING_TIME_COLUMN]
                    inside_seconds = _trace_polygon_step(
                        state[base:],
                        vertices[start:end],
                        last_distance > 0,
                        previous,
                        (time, x, y),
                        people_counts[boundary : boundary + is_confirmed],
                        window_start,
                    )
                    if (
                        kinds[boundary] == KIND_ZONE
                        and state[base + SIDE_COLUMN]
                        and last_distance <= 0 < distance
                    ):
                        return_time = state[base + CROSSING_TIME_COLUMN]
                        events.append(
                            (return_time, EVENT_RETURNED, track, boundary, x, y, exit_time)
                        )
                elif distance > 0:
                    inside_seconds = time - last_time
                    if is_confirmed:
                        _increment_people_counts(
                            people_counts, boundary, last_time - window_start, time - window_start
                        )
                    if not state[base + SIDE_COLUMN]:
                        state[base + GRAZE_SECONDS_COLUMN] += inside_seconds
                if is_confirmed and inside_seconds:
                    person_seconds[boundary] += inside_seconds
                    if not np.isnan(state[SPEED_COLUMN]):
                        distance_meters[boundary] += state[SPEED_COLUMN] * inside_seconds
                        measured_seconds[boundary] += inside_seconds
                # The previous detection must be on the new side too: at a low frame rate, a single
                # outlier would outlast the debounce time.
                crossing_time = state[base + CROSSING_TIME_COLUMN]
                if (
                    is_confirmed
                    and time - crossing_time >= DEBOUNCE_SECONDS
                    and last_time >= crossing_time
                    and abs(distance) > HYSTERESIS_METERS
                ):
                    if (distance > 0) != (state[base + SIDE_COLUMN] > 0):
                        if kinds[boundary] == KIND_ZONE and distance > 0:  # Add earlier grazes.
                            state[base + CROSSING_TIME_COLUMN] = (
                                time - state[base + GRAZE_SECONDS_COLUMN]
                            )
                        _commit_crossing(
                            state[base:], track, boundary, is_polygon or is_plausible, events
                        )
                    elif state[base + GRAZE_SECONDS_COLUMN]:
                        _commit_graze(
                            state[base:],
                            track,
                            boundary,
                            counts_grazes[boundary],
                            interval_seconds,
                            events,
                        )
                if is_polygon and 0 < state[base + SETTLE_TIME_COLUMN] <= time:
                    events.append((time, EVENT_SETTLED, track, boundary, x, y, 0.0))
                    state[base + SETTLE_TIME_COLUMN] = 0
        for boundary in range(len(bounds) if is_confirmed and has_ended[track] else 0):
            boundary_state = state[TRACK_COLUMN_COUNT + BOUNDARY_COLUMN_COUNT * boundary :]
            is_polygon = kinds[boundary] != KIND_LINE
            if (boundary_state[DISTANCE_COLUMN] > 0) != (boundary_state[SIDE_COLUMN] > 0):
                _commit_crossing(
                    boundary_state,
                    track,
                    boundary,
                    is_polygon or _is_plausible_track(state),
                    events,
                )
            elif boundary_state[GRAZE_SECONDS_COLUMN]:
                _commit_graze(
                    boundary_state,
                    track,
                    boundary,
                    counts_grazes[boundary],
                    interval_seconds,
                    events,
                )
            if is_polygon and boundary_state[DISTANCE_COLUMN] > 0:
                time, rest_time = state[LAST_SEEN_COLUMN], state[REST_TIME_COLUMN]
                events.append((time, EVENT_LOST, track, boundary, state[X], state[Y], rest_time))
    table = np.empty((len(events), 7))
    for i, (time, event_type, track, boundary, x, y, since) in enumerate(events):
        table[i] = time, float(event_type), float(track), float(boundary), x, y, since
    return table


@jit_kernel
def _is_plausible_track(state: Float64Array) -> bool:
    """Return whether a track is identified, or meets the minimums of its detections."""
    detection_count = state[DETECTION_COUNT_COLUMN]
    return state[CONFIRMED_COLUMN] == IDENTIFIED or (
        detection_count >= MIN_DETECTION_RATIO * (detection_count + state[MISS_COUNT_COLUMN])
        and detection_count >= MIN_DETECTION_COUNT
        and state[LAST_SEEN_COLUMN] - state[BIRTH_TIME_COLUMN] >= MIN_TRACK_SECONDS
    )


@jit_kernel
def _update_track_state(
    state: Float64Array, time: float, x: float, y: float, interval_seconds: float
) -> None:
    """Update a track's miss count, speed, rest, position and detection count with a detection."""
    if state[DETECTION_COUNT_COLUMN]:
        state[MISS_COUNT_COLUMN] += min(
            max(round((time - state[LAST_SEEN_COLUMN]) / interval_seconds) - 1, 0),
            MAX_MISSES_PER_GAP,
        )
    if state[DETECTION_COUNT_COLUMN] == 0:
        state[BIRTH_TIME_COLUMN] = time
        state[SPEED_COLUMN] = np.nan
    elif time - state[ANCHOR_TIME_COLUMN] >= SPEED_BASELINE_SECONDS:
        state[SPEED_COLUMN] = np.sqrt(
            (x - state[ANCHOR_X_COLUMN]) ** 2 + (y - state[ANCHOR_Y_COLUMN]) ** 2
        )
        state[SPEED_COLUMN] /= time - state[ANCHOR_TIME_COLUMN]
    if (
        state[DETECTION_COUNT_COLUMN] == 0
        or time - state[ANCHOR_TIME_COLUMN] >= SPEED_BASELINE_SECONDS
    ):
        state[ANCHOR_TIME_COLUMN], state[ANCHOR_X_COLUMN], state[ANCHOR_Y_COLUMN] = time, x, y
    if (
        state[DETECTION_COUNT_COLUMN] == 0
        or (x - state[REST_X_COLUMN]) ** 2 + (y - state[REST_Y_COLUMN]) ** 2 > REST_RADIUS_METERS**2
    ):
        state[REST_TIME_COLUMN], state[REST_X_COLUMN], state[REST_Y_COLUMN] = time, x, y
    state[LAST_SEEN_COLUMN], state[X], state[Y] = time, x, y
    state[DETECTION_COUNT_COLUMN] += 1


@jit_kernel
def _record_sign_change(
    boundary_state: Float64Array,
    vertices: Float64Array,
    fraction: float,
    previous: tuple[float, float, float],
    current: tuple[float, float, float],
) -> None:
    """Store the crossing's (time, x, y), interpolated at `fraction` of the step to `current`."""
    for column, axis in ((CROSSING_TIME_COLUMN, 0), (CROSSING_X_COLUMN, 1), (CROSSING_Y_COLUMN, 2)):
        boundary_state[column] = previous[axis] + fraction * (current[axis] - previous[axis])
    boundary_state[ON_BOUNDARY_COLUMN] = len(vertices) > 2 or is_on_segment(
        vertices, boundary_state[CROSSING_X_COLUMN], boundary_state[CROSSING_Y_COLUMN]
    )


@jit_kernel
def _commit_crossing(
    boundary_state: Float64Array,
    track: int,
    boundary: int,
    is_counted: bool,
    events: list[EventRow],
) -> None:
    """Switch the committed side. Emit an event if `is_counted` and the boundary itself was hit."""
    is_inside = boundary_state[DISTANCE_COLUMN] > 0
    time = boundary_state[CROSSING_TIME_COLUMN]
    boundary_state[SIDE_COLUMN] = is_inside
    boundary_state[GRAZE_SECONDS_COLUMN] = 0
    boundary_state[SETTLE_TIME_COLUMN] = (time + SETTLING_SECONDS) * is_inside
    if boundary_state[ON_BOUNDARY_COLUMN] and is_counted:
        x, y = boundary_state[CROSSING_X_COLUMN], boundary_state[CROSSING_Y_COLUMN]
        event_type = EVENT_ENTERED if is_inside else EVENT_EXITED
        events.append((time, event_type, track, boundary, x, y, 0.0))


@jit_kernel
def _commit_graze(
    boundary_state: Float64Array,
    track: int,
    boundary: int,
    is_counted: bool,
    interval_seconds: float,
    events: list[EventRow],
) -> None:
    """End a graze. If `is_counted` and it is not noise, emit a visit as long as its time inside."""
    inside_seconds = boundary_state[GRAZE_SECONDS_COLUMN]
    boundary_state[GRAZE_SECONDS_COLUMN] = 0
    time = boundary_state[CROSSING_TIME_COLUMN]
    x, y = boundary_state[CROSSING_X_COLUMN], boundary_state[CROSSING_Y_COLUMN]
    entry_x, entry_y = boundary_state[GRAZE_X_COLUMN], boundary_state[GRAZE_Y_COLUMN]
    is_long = inside_seconds > MIN_GRAZE_FRAMES * interval_seconds
    has_passed = (x - entry_x) ** 2 + (y - entry_y) ** 2 > MIN_GRAZE_METERS**2
    # Noise puts someone who is just outside an edge inside it for a small part of the time.
    is_sustained = inside_seconds >= min(
        (time - boundary_state[GRAZE_TIME_COLUMN]) / 2, DEBOUNCE_SECONDS
    )
    if is_counted and is_sustained and (is_long or has_passed):
        events.append(
            (time - inside_seconds, EVENT_ENTERED, track, boundary, entry_x, entry_y, 0.0)
        )
        events.append((time, EVENT_EXITED, track, boundary, x, y, 0.0))


@jit_kernel
def _trace_polygon_step(
    boundary_state: Float64Array,
    vertices: Float64Array,
    is_inside: bool,
    previous: tuple[float, float, float],
    current: tuple[float, float, float],
    people_counts: Int32Array,
    window_start: int,
) -> float:
    """Record each entry and exit along one step, and return the seconds that it spends inside.

    `is_inside` is the side at `previous`. `people_counts` is the polygon's row, or has no rows.
    """
    time, x, y = previous
    dt, dx, dy = current[0] - time, current[1] - x, current[2] - y
    inside_seconds = 0.0
    start = 0.0
    while True:
        # The last part is the end point alone, so that the side agrees with the signed distance.
        end = find_next_intersection(vertices, x, y, dx, dy, start)
        middle = (start + end) / 2
        distance = (
            compute_signed_distance(vertices, 0, len(vertices), x + middle * dx, y + middle * dy)
            if start < 1
            else boundary_state[DISTANCE_COLUMN]
        )
        if (distance > 0) != is_inside:
            is_inside = not is_inside
            _record_sign_change(boundary_state, vertices, start, previous, current)
            if is_inside and not boundary_state[GRAZE_SECONDS_COLUMN]:
                boundary_state[GRAZE_TIME_COLUMN] = boundary_state[CROSSING_TIME_COLUMN]
                boundary_state[GRAZE_X_COLUMN] = boundary_state[CROSSING_X_COLUMN]
                boundary_state[GRAZE_Y_COLUMN] = boundary_state[CROSSING_Y_COLUMN]
        if start == 1:
            return inside_seconds
        if is_inside:
            inside_seconds += (end - start) * dt
            if not boundary_state[SIDE_COLUMN]:
                boundary_state[GRAZE_SECONDS_COLUMN] += (end - start) * dt
            if len(people_counts):
                offset = time - window_start
                _increment_people_counts(people_counts, 0, offset + start * dt, offset + end * dt)
        start = end


@jit_kernel
def _increment_people_counts(
    people_counts: Int32Array, boundary: int, entry_offset: float, exit_offset: float
) -> None:
    """Add one person at each of the window's whole seconds in (entry_offset, exit_offset]."""
    first, last = int(np.floor(entry_offset)) + 1, int(np.floor(exit_offset))
    for second in range(max(first, 0), min(last + 1, people_counts.shape[1])):
        people_counts[boundary, second] += 1
