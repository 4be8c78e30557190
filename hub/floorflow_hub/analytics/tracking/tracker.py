"""Decides which detections are one person, by gated global nearest-neighbor assignment.

Every measure uses these tracks, whether or not the source has ids. Track lifetimes are in seconds
rather than frames, so the tracker works at any frame rate.
"""

from typing import NamedTuple

import numpy as np

from floorflow_common.array_types import BoolArray, Float64Array, Int64Array
from floorflow_common.jit import jit_kernel
from floorflow_hub.core.detections import (
    MAX_TRACKABLE_INTERVAL_SECONDS,
    Detections,
    compute_max_gap,
    find_group_offsets,
)

from .assignment import solve_sparse_assignment
from .identity import (
    MAX_BREAK_FRACTION,
    MAX_JITTER_RATIO,
    NO_KEY,
    SEAMLESS_BREAK_WEIGHT,
    SEAMLESS_ERROR_RATIO,
    SourceIds,
    compute_changed_id_cost,
    compute_same_id_cost,
    estimate_velocity,
    is_certain_step,
)
from .kalman import (
    BIRTH_TIME_COLUMN,
    INITIAL_VELOCITY_STD_MPS,
    LAST_SEEN_COLUMN,
    TRACK_ID_COLUMN,
    VELOCITY_VARIANCE_COLUMN,
    VX,
    VY,
    X,
    Y,
    initialize_track,
    update_track,
)
from .motion_links import LOOKAHEAD_SECONDS, MAX_STANDING_SPEED_MPS, append_motion_links

# A new track's velocity is the mean of its neighbors' and of a zero-velocity prior.
NEIGHBOR_RADIUS_METERS = 2.0
MIN_NEIGHBOR_AGE_SECONDS = 1.5
VELOCITY_PRIOR_WEIGHT = 0.5  # In neighbors.
MIN_VELOCITY_STD_MPS = 0.2  # Applies even when all the neighbors have the same velocity.

# How long a track coasts without detections. A moving person's position soon becomes unknown.
MAX_MOVING_COAST_SECONDS = 2.5
MAX_STANDING_COAST_SECONDS = 8.0
COAST_GRACE_FRAMES = 2.5
# A track that has a source's id waits for it for this multiple of `compute_max_gap`.
SOURCE_ID_TIMEOUT_FACTOR = 1.5

# The columns that follow a track's Kalman state.
KEY_COLUMN = TRACK_ID_COLUMN + 1  # The key of its latest source id.
NEXT_ROW_COLUMN = KEY_COLUMN + 1  # That id's next row in the current batch, or -1.
TRACKER_COLUMN_COUNT = NEXT_ROW_COLUMN + 1


class Links(NamedTuple):
    """The tracker's decision for each detection."""

    track_ids: Int64Array
    is_identified: BoolArray  # Its source id is new, or agrees with the link.
    prediction_errors: Float64Array  # In meters. NaN if it is identified or begins a track.
    break_weights: Int64Array  # Nonzero if its source id is new to a track that it could continue.


class MultiObjectTracker:
    """Assigns track ids to detections. `track_states` has one row for each live track."""

    def __init__(self, track_states: Float64Array | None = None, next_track_id: int = 0) -> None:
        self.track_states = (
            np.empty((0, TRACKER_COLUMN_COUNT)) if track_states is None else track_states
        )
        self.next_track_id = next_track_id
        self._break_count = self._new_id_count = 0  # The evidence for MAX_BREAK_FRACTION.

    def link_detections(self, detections: Detections) -> Int64Array:
        """Update the tracks, and return each detection's track id. Calls must be in time order."""
        return self.compute_links(detections).track_ids

    def compute_links(self, detections: Detections) -> Links:
        """Run `link_detections`, and return the evidence for each link too."""
        source_ids = SourceIds.from_detections(detections)
        were_ids_broken = self._are_ids_broken()
        links, track_states, next_track_id = self._run_tracker(detections, source_ids)
        if detections.track_ids is not None:
            self._break_count += int(links.break_weights.sum())
            self._new_id_count += next_track_id - self.next_track_id
            self._new_id_count += int((links.break_weights[links.prediction_errors >= 0] > 0).sum())
            if self._are_ids_broken() != were_ids_broken:
                links, track_states, next_track_id = self._run_tracker(detections, source_ids)
        self.track_states, self.next_track_id = track_states, next_track_id
        return links

    def _are_ids_broken(self) -> bool:
        """Return whether the source has often given a new id to a person that it already had."""
        return self._break_count > MAX_BREAK_FRACTION * self._new_id_count

    def _run_tracker(
        self, detections: Detections, source_ids: SourceIds
    ) -> tuple[Links, Float64Array, int]:
        """Return the links, the live tracks and the next track id, without storing them."""
        size = len(detections)
        links = Links(
            np.full(size, -1), np.zeros(size, bool), np.full(size, np.nan), np.zeros(size, int)
        )
        return links, *_link_frames(
            find_group_offsets(detections.frame_keys),
            detections.times,
            detections.positions,
            source_ids._replace(are_broken=self._are_ids_broken()),
            _get_timing(detections.interval_seconds),
            self.track_states,
            self.next_track_id,
            links,
        )

    def prune_tracks(self, now: float, interval_seconds: float) -> Int64Array:
        """Delete the tracks that have expired by `now`, and return the ids of the others."""
        self.track_states[:, NEXT_ROW_COLUMN] = -1
        count = _compact_tracks(
            self.track_states,
            len(self.track_states),
            now,
            _get_timing(interval_seconds),
            np.empty(0, np.int64),
        )
        self.track_states = self.track_states[:count]
        return self.track_states[:, TRACK_ID_COLUMN].astype(np.int64)


def _get_timing(interval_seconds: float) -> tuple[float, float]:
    """Return the frame interval and the timeout of a source id, in seconds."""
    return float(interval_seconds), SOURCE_ID_TIMEOUT_FACTOR * compute_max_gap(interval_seconds)


@jit_kernel
def _link_frames(
    frame_offsets: Int64Array,
    times: Float64Array,
    positions: Float64Array,
    source_ids: SourceIds,
    timing: tuple[float, float],
    initial_tracks: Float64Array,
    next_track_id: int,
    links: Links,
) -> tuple[Float64Array, int]:
    """Track frame by frame, and fill `links`. Return the live tracks and the next track id.

    Frame f has rows frame_offsets[f] : frame_offsets[f + 1] of `times` and `positions`. A row that
    certainly continues the previous row with its id is reserved for that track. The other rows of a
    frame are open, and are matched to the tracks without a reservation by one assignment.
    """
    interval_seconds = timing[0]
    keys, next_rows, original_rows = source_ids[:3]
    track_ids, is_identified, prediction_errors, break_weights = links
    tracks, track_count = initial_tracks.copy(), len(initial_tracks)
    tracks[:, NEXT_ROW_COLUMN] = -1
    reserved_tracks = np.full(len(times), -1)
    open_rows = np.empty(len(times), np.int64)
    frame_count = len(frame_offsets) - 1
    lookahead_frame = 0  # The first frame at least LOOKAHEAD_SECONDS after the current one.
    for frame in range(frame_count):
        start, end = frame_offsets[frame], frame_offsets[frame + 1]
        open_count = 0
        for row in range(start, end):
            track = reserved_tracks[row]
            if track >= 0:
                update_track(tracks, track, times[row], positions[row, 0], positions[row, 1])
                track_ids[row] = tracks[track, TRACK_ID_COLUMN]
                is_identified[row] = True
                _reserve_next_row(
                    tracks,
                    track,
                    next_rows[row],
                    times,
                    positions,
                    interval_seconds,
                    reserved_tracks,
                )
            elif original_rows[row] < 0:
                open_rows[open_count] = row
                open_count += 1
        if not open_count:
            continue
        existing_count = _compact_tracks(tracks, track_count, times[start], timing, reserved_tracks)
        if existing_count + open_count > len(tracks):
            tracks = np.concatenate(
                (tracks, np.empty((existing_count + open_count, tracks.shape[1])))
            )
        while (
            lookahead_frame < frame_count
            and times[frame_offsets[lookahead_frame]] < times[start] + LOOKAHEAD_SECONDS
        ):
            lookahead_frame += 1
        lookahead_rows = (
            frame_offsets[lookahead_frame],
            frame_offsets[min(lookahead_frame + 1, frame_count)],
        )
        _assign_open_rows(
            tracks[:existing_count],
            open_rows[:open_count],
            end,
            lookahead_rows,
            times,
            positions,
            source_ids,
            interval_seconds,
            reserved_tracks,
            break_weights,
        )
        track_count = existing_count
        for row in open_rows[:open_count]:
            time, x, y, key = times[row], positions[row, 0], positions[row, 1], keys[row]
            track = reserved_tracks[row]
            if track >= 0:
                is_identified[row] = key != NO_KEY and key == tracks[track, KEY_COLUMN]
                error_meters = update_track(tracks, track, time, x, y)
                prediction_errors[row] = np.nan if is_identified[row] else error_meters
                break_weights[row] *= not is_identified[row]
            else:
                # An id that has just jumped here from another track may be an outlier.
                since = time - MAX_JITTER_RATIO * interval_seconds
                is_identified[row] = key != NO_KEY and not _is_key_recent(
                    tracks, existing_count, key, since
                )
                track = track_count
                initialize_track(tracks, track, time, x, y, next_track_id)
                _initialize_velocity(tracks, track, existing_count, interval_seconds)
                tracks[track, NEXT_ROW_COLUMN] = -1
                track_count += 1
                next_track_id += 1
            track_ids[row] = tracks[track, TRACK_ID_COLUMN]
            if key != NO_KEY:
                tracks[track, KEY_COLUMN] = key
                _reserve_next_row(
                    tracks,
                    track,
                    next_rows[row],
                    times,
                    positions,
                    interval_seconds,
                    reserved_tracks,
                )
    for row in range(len(times)):
        if original_rows[row] >= 0:
            track_ids[row] = track_ids[original_rows[row]]
            is_identified[row] = is_identified[original_rows[row]]
    return tracks[:track_count].copy(), next_track_id


@jit_kernel
def _assign_open_rows(
    tracks: Float64Array,
    rows: Int64Array,
    frame_end: int,
    lookahead_rows: tuple[int, int],
    times: Float64Array,
    positions: Float64Array,
    source_ids: SourceIds,
    interval_seconds: float,
    reserved_tracks: Int64Array,
    break_weights: Int64Array,
) -> None:
    """Match a frame's open `rows` to `tracks` at minimum cost, and fill `reserved_tracks`."""
    keys, next_rows, _, typical_error_meters, are_ids_broken = source_ids
    now = times[rows[0]]
    sorted_rows, sorted_xs, sorted_ys = _sort_open_rows(rows, keys, positions)
    unkeyed_rows, keyed_rows = sorted_rows[: len(sorted_xs)], sorted_rows[len(sorted_xs) :]
    velocities = np.empty((len(keyed_rows), 2))
    for i, row in enumerate(keyed_rows):
        velocities[i, 0], velocities[i, 1] = estimate_velocity(row, next_rows, times, positions)
    # A CSR matrix, grown on demand.
    columns, costs = np.empty(4 * len(rows), np.int64), np.empty(4 * len(rows))
    offsets = np.zeros(len(tracks) + 1, np.int64)
    for track in range(len(tracks)):
        offsets[track + 1] = offsets[track]
        key, last_seen = tracks[track, KEY_COLUMN], tracks[track, LAST_SEEN_COLUMN]
        next_row = int(tracks[track, NEXT_ROW_COLUMN])
        if (next_row >= frame_end and reserved_tracks[next_row] == track) or (
            key != NO_KEY and last_seen >= now
        ):
            continue
        if offsets[track] + len(rows) > len(columns):
            columns, costs = np.concatenate((columns, columns)), np.concatenate((costs, costs))
        # If people are timestamped separately, a track's own row may be in a later frame.
        is_due_later = (
            next_row >= frame_end
            and times[next_row] - last_seen <= MAX_JITTER_RATIO * interval_seconds
        )
        is_motion_usable = interval_seconds <= MAX_TRACKABLE_INTERVAL_SECONDS and not is_due_later
        if (
            len(unkeyed_rows)
            and is_motion_usable
            and not _has_coasted_too_long(tracks, track, now, interval_seconds)
        ):
            offsets[track + 1] = append_motion_links(
                tracks,
                track,
                times,
                positions,
                unkeyed_rows,
                sorted_xs,
                sorted_ys,
                lookahead_rows,
                interval_seconds,
                offsets[track],
                columns,
                costs,
            )
        has_gap = now - last_seen > MAX_JITTER_RATIO * interval_seconds
        for i in range(len(keyed_rows)):
            row = keyed_rows[i]
            detection = (
                times[row],
                positions[row, 0],
                positions[row, 1],
                velocities[i, 0],
                velocities[i, 1],
            )
            cost = 0.0
            # Broken ids are also reused, so after a gap they are no evidence.
            if keys[row] == key and not (are_ids_broken and has_gap and is_motion_usable):
                cost = compute_same_id_cost(tracks, track, detection, interval_seconds)
            elif is_motion_usable:
                cost, error = compute_changed_id_cost(tracks, track, detection, interval_seconds)
                if are_ids_broken and not has_gap:  # The later rows may be another person's.
                    position = times[row], positions[row, 0], positions[row, 1], np.nan, np.nan
                    cost = min(
                        cost, compute_changed_id_cost(tracks, track, position, interval_seconds)[0]
                    )
                is_seamless = error <= SEAMLESS_ERROR_RATIO * typical_error_meters
                weight = (cost < 0) * (SEAMLESS_BREAK_WEIGHT if is_seamless else 1)
                break_weights[row] = max(break_weights[row], weight)
                if key != NO_KEY and not are_ids_broken and error > typical_error_meters:
                    cost = 0.0
            if cost < 0:
                columns[offsets[track + 1]], costs[offsets[track + 1]] = len(unkeyed_rows) + i, cost
                offsets[track + 1] += 1
    for track, column in enumerate(solve_sparse_assignment(offsets, columns, costs, len(rows))):
        if column >= 0:
            reserved_tracks[sorted_rows[column]] = track


@jit_kernel
def _sort_open_rows(
    rows: Int64Array, keys: Float64Array, positions: Float64Array
) -> tuple[Int64Array, Float64Array, Float64Array]:
    """Return `rows` with those without a key first and sorted by x, and the x and y of those."""
    xs = np.full(len(rows), np.inf)
    unkeyed_count = 0
    for i, row in enumerate(rows):
        if keys[row] == NO_KEY:
            xs[i] = positions[row, 0]
            unkeyed_count += 1
    order = np.argsort(xs)
    sorted_xs, sorted_ys = np.empty(unkeyed_count), np.empty(unkeyed_count)
    for i in range(unkeyed_count):
        sorted_xs[i], sorted_ys[i] = xs[order[i]], positions[rows[order[i]], 1]
    return rows[order], sorted_xs, sorted_ys


@jit_kernel
def _reserve_next_row(
    tracks: Float64Array,
    track: int,
    next_row: int,
    times: Float64Array,
    positions: Float64Array,
    interval_seconds: float,
    reserved_tracks: Int64Array,
) -> None:
    """Record the next row with a track's id, and reserve it if it certainly continues the track."""
    tracks[track, NEXT_ROW_COLUMN] = next_row
    if next_row >= 0 and is_certain_step(
        tracks,
        track,
        times[next_row],
        positions[next_row, 0],
        positions[next_row, 1],
        interval_seconds,
    ):
        reserved_tracks[next_row] = track


@jit_kernel
def _is_key_recent(tracks: Float64Array, track_count: int, key: float, since: float) -> bool:
    """Return whether a track with `key` has a detection at or after `since`."""
    for track in range(track_count):
        if tracks[track, KEY_COLUMN] == key and tracks[track, LAST_SEEN_COLUMN] >= since:
            return True
    return False


@jit_kernel
def _initialize_velocity(
    tracks: Float64Array, new_track: int, existing_count: int, interval_seconds: float
) -> None:
    """Set a new track's velocity and its variance from its neighbors; at rest if it has none."""
    weight = VELOCITY_PRIOR_WEIGHT
    vx_sum = vy_sum = 0.0
    squared_speed_sum = VELOCITY_PRIOR_WEIGHT * 2 * INITIAL_VELOCITY_STD_MPS**2
    for i in range(existing_count):
        dx, dy = tracks[i, X] - tracks[new_track, X], tracks[i, Y] - tracks[new_track, Y]
        if (
            dx**2 + dy**2 < NEIGHBOR_RADIUS_METERS**2
            and not _has_coasted_too_long(
                tracks, i, tracks[new_track, LAST_SEEN_COLUMN], interval_seconds
            )
            and tracks[i, LAST_SEEN_COLUMN] - tracks[i, BIRTH_TIME_COLUMN]
            > MIN_NEIGHBOR_AGE_SECONDS
        ):
            weight += 1
            vx_sum += tracks[i, VX]
            vy_sum += tracks[i, VY]
            squared_speed_sum += tracks[i, VX] ** 2 + tracks[i, VY] ** 2
    tracks[new_track, VX], tracks[new_track, VY] = vx_sum / weight, vy_sum / weight
    tracks[new_track, VELOCITY_VARIANCE_COLUMN] = (
        squared_speed_sum / weight - (vx_sum * vx_sum + vy_sum * vy_sum) / weight**2
    ) / 2 + MIN_VELOCITY_STD_MPS**2


@jit_kernel
def _has_coasted_too_long(
    tracks: Float64Array, track: int, now: float, interval_seconds: float
) -> bool:
    """Return whether a track's position is too uncertain at `now` for a link by motion alone.

    A young track may be a false positive, so its coasting time is limited to its age.
    """
    is_standing = tracks[track, VX] ** 2 + tracks[track, VY] ** 2 < MAX_STANDING_SPEED_MPS**2
    coast_seconds = min(
        tracks[track, LAST_SEEN_COLUMN] - tracks[track, BIRTH_TIME_COLUMN],
        MAX_STANDING_COAST_SECONDS if is_standing else MAX_MOVING_COAST_SECONDS,
    )
    return (
        now - tracks[track, LAST_SEEN_COLUMN]
        > coast_seconds + COAST_GRACE_FRAMES * interval_seconds
    )


@jit_kernel
def _compact_tracks(
    tracks: Float64Array,
    track_count: int,
    now: float,
    timing: tuple[float, float],
    reserved_tracks: Int64Array,
) -> int:
    """Move the unexpired tracks to the front of `tracks`, with their reservations. Count them."""
    interval_seconds, id_timeout_seconds = timing
    live_count = 0
    for i in range(track_count):
        if (
            _has_coasted_too_long(tracks, i, now, interval_seconds)
            if tracks[i, KEY_COLUMN] == NO_KEY
            else now - tracks[i, LAST_SEEN_COLUMN] > id_timeout_seconds
        ):
            continue
        if live_count < i:
            next_row = int(tracks[i, NEXT_ROW_COLUMN])
            if next_row >= 0 and reserved_tracks[next_row] == i:
                reserved_tracks[next_row] = live_count
            for column in range(TRACKER_COLUMN_COUNT):
                tracks[live_count, column] = tracks[i, column]
        live_count += 1
    return live_count
