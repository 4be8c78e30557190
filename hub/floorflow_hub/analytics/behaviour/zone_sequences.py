"""Kalman filtering of tracks, and their encoding as zone sequences (the paper's section 3.2).

A step is a track's entry into a zone. A track state is a row with the columns below. Neither is
ever stored.
"""

from typing import NamedTuple

import numpy as np

from floorflow_common.array_types import BoolArray, Float64Array, Int64Array
from floorflow_common.jit import jit_kernel
from floorflow_hub.analytics.tracking.kalman import (
    BIRTH_TIME_COLUMN,
    LAST_SEEN_COLUMN,
    TRACK_ID_COLUMN,
    X,
    Y,
    initialize_track,
    update_track,
)
from floorflow_hub.core.detections import Detections

# A zone is entered this far past its border, so that standing on a border produces no steps.
ZONE_HYSTERESIS_METERS = 0.15
MIN_TRACK_TIMEOUT_SECONDS = 10.0  # The time without a detection that ends a track,
MIN_TRACK_TIMEOUT_FRAMES = 2.5  # or this many frame intervals if that is longer.
QUEUE_TRACK_TIMEOUT_SECONDS = 30.0  # In a queue, where people hide each other for longer.
MAX_STEP_COUNT = 500  # A track with this many steps is ended and restarted.
MIN_JOURNEY_METERS = 2.0  # The displacement at which a track is a journey.
# Path length is a sum of chords, so that jitter adds no length. A chord ends early if it shrinks
# by more than `MAX_CHORD_SHRINKAGE_METERS`, which means that the track has reversed.
CHORD_METERS = 1.0
MAX_CHORD_SHRINKAGE_METERS = 0.4
NOMINAL_SPEED_MPS = 1.3

# The columns that follow the Kalman filter's. `TRACK_ID_COLUMN` has a serial number here, so an
# input id that returns after a timeout is a new track.
STATE_COLUMN_COUNT = TRACK_ID_COLUMN + 19
(
    ZONE_COLUMN,
    PREVIOUS_ZONE_COLUMN,
    ENTRY_TIME_COLUMN,
    STEP_COUNT_COLUMN,  # 0 in an inactive row.
    ORIGIN_X_COLUMN,
    ORIGIN_Y_COLUMN,
    PATH_LENGTH_COLUMN,  # See `_update_journey_totals`.
    DISPLACEMENT_COLUMN,  # The maximum distance from the origin so far.
    DURATION_COLUMN,
    ANCHOR_X_COLUMN,  # The start of the current chord, and the path length there.
    ANCHOR_Y_COLUMN,
    ANCHOR_PATH_LENGTH_COLUMN,
    IN_QUEUE_COLUMN,
    WINDING_COLUMN,  # The meters walked in queues that `PATH_LENGTH_COLUMN` omits.
    WINDING_ANCHOR_X_COLUMN,  # The start of the current chord in a queue.
    WINDING_ANCHOR_Y_COLUMN,
    SAMPLE_TIME_COLUMN,  # The next whole second at which to sample the track.
    STEP_INDEX_COLUMN,  # The index of the latest step; see `TrackSnapshots`.
) = range(TRACK_ID_COLUMN + 1, STATE_COLUMN_COUNT)
POSITION_COLUMNS = slice(X, Y + 1)
ORIGIN_COLUMNS = slice(ORIGIN_X_COLUMN, ORIGIN_Y_COLUMN + 1)


class TrackSnapshots(NamedTuple):
    """Copies of track states from one update. Each array has shape (n, STATE_COLUMN_COUNT).

    `STEP_INDEX_COLUMN` indexes the tracks that were active before the update, followed by `steps`.
    """

    steps: Float64Array  # On entering a zone.
    second_samples: Float64Array  # At each whole second.
    final_states: Float64Array  # At the last detection of a track that has ended.


class ZoneSequenceEncoder:
    """Maintains the states of the active tracks, sorted by their input ids, `track_ids`."""

    def __init__(self, zone_centers: Float64Array) -> None:
        self._zone_centers = np.ascontiguousarray(zone_centers.T)
        self._next_serial_number = 0
        self.track_ids = np.empty(0, np.int64)
        self.active_states = np.empty((0, STATE_COLUMN_COUNT))

    def process_detections(
        self, detections: Detections, is_in_queue: BoolArray, watermark: float
    ) -> TrackSnapshots:
        """Advance the tracks through `detections`, which must have track ids.

        Calls must be in time order, and no later call may have a detection before `watermark`.
        An infinite `watermark` ends every track.
        """
        assert detections.track_ids is not None
        active_count = len(self.track_ids)
        track_ids, rows = np.unique(
            np.r_[self.track_ids, detections.track_ids.view(np.int64)], return_inverse=True
        )
        states = np.zeros((len(track_ids), STATE_COLUMN_COUNT))
        states[rows[:active_count]] = self.active_states
        states[rows[:active_count], STEP_INDEX_COLUMN] = np.arange(active_count)
        time_limits = (
            watermark,
            max(MIN_TRACK_TIMEOUT_SECONDS, MIN_TRACK_TIMEOUT_FRAMES * detections.interval_seconds),
            compute_presence_timeout(detections.interval_seconds),
        )
        *snapshots, self._next_serial_number = _advance_tracks(
            (rows[active_count:], detections.times, detections.positions, is_in_queue),
            states,
            self._zone_centers,
            time_limits,
            active_count,
            self._next_serial_number,
        )
        is_active = states[:, STEP_COUNT_COLUMN] > 0
        self.track_ids, self.active_states = track_ids[is_active], states[is_active]
        return TrackSnapshots(*snapshots)


def select_journeys(final_states: Float64Array) -> Float64Array:
    """Return the rows whose displacement is at least `MIN_JOURNEY_METERS`."""
    return final_states[final_states[:, DISPLACEMENT_COLUMN] >= MIN_JOURNEY_METERS]


def compute_whole_totals(states: Float64Array) -> Float64Array:
    """Return each track's seconds and meters so far, including those in queues, shape (n, 2)."""
    return np.c_[
        states[:, LAST_SEEN_COLUMN] - states[:, BIRTH_TIME_COLUMN],
        states[:, PATH_LENGTH_COLUMN] + states[:, WINDING_COLUMN].clip(0),
    ]


def compute_presence_timeout(interval_seconds: float) -> float:
    """Return the seconds after its last detection for which a track still counts as present."""
    return max(1.25 * interval_seconds, 0.5)


@jit_kernel
def _advance_tracks(
    detections: tuple[Int64Array, Float64Array, Float64Array, BoolArray],
    states: Float64Array,
    zone_centers: Float64Array,
    time_limits: tuple[float, float, float],
    first_step_index: int,
    next_serial_number: int,
) -> tuple[Float64Array, Float64Array, Float64Array, int]:
    """Apply each detection to its row of `states` in place. `zone_centers` has shape (2, zone).

    Returns the arrays of `TrackSnapshots`, and the next serial number.
    """
    rows, times, positions, is_in_queue = detections
    watermark, track_timeout, presence_timeout = time_limits
    # Pages that are never written use no memory, so each output is sized for the worst case.
    capacity = len(times) + len(states)
    steps = np.empty((len(times), STATE_COLUMN_COUNT))
    final_states = np.empty((capacity, STATE_COLUMN_COUNT))
    samples = np.empty((capacity * (int(presence_timeout) + 1), STATE_COLUMN_COUNT))
    step_count = sample_count = ended_count = 0
    squared_distances = np.empty(zone_centers.shape[1])
    for i in range(len(times)):
        row = rows[i]
        time = times[i]
        if states[row, STEP_COUNT_COLUMN]:
            sample_count = _append_samples(
                states, row, time, presence_timeout, samples, sample_count
            )
            if (
                _has_timed_out(states, row, time, track_timeout)
                or states[row, STEP_COUNT_COLUMN] >= MAX_STEP_COUNT
            ):
                ended_count = _append_state(states, row, final_states, ended_count)
                states[row, STEP_COUNT_COLUMN] = 0
        if states[row, STEP_COUNT_COLUMN]:
            elapsed_seconds = max(time - states[row, LAST_SEEN_COLUMN], 0.0)
            update_track(states, row, time, positions[i, 0], positions[i, 1])
            _update_journey_totals(states, row, elapsed_seconds, is_in_queue[i])
        else:
            initialize_track(
                states, row, time, positions[i, 0], positions[i, 1], next_serial_number
            )
            states[row, ORIGIN_X_COLUMN] = states[row, ANCHOR_X_COLUMN] = positions[i, 0]
            states[row, ORIGIN_Y_COLUMN] = states[row, ANCHOR_Y_COLUMN] = positions[i, 1]
            states[row, WINDING_ANCHOR_X_COLUMN] = positions[i, 0]
            states[row, WINDING_ANCHOR_Y_COLUMN] = positions[i, 1]
            states[row, ZONE_COLUMN] = -1
            states[row, SAMPLE_TIME_COLUMN] = np.ceil(time)
            next_serial_number += 1
        states[row, IN_QUEUE_COLUMN] = is_in_queue[i]
        zone = _find_zone(
            states[row, X],
            states[row, Y],
            int(states[row, ZONE_COLUMN]),
            zone_centers,
            squared_distances,
        )
        if zone != states[row, ZONE_COLUMN]:
            states[row, PREVIOUS_ZONE_COLUMN] = states[row, ZONE_COLUMN]
            states[row, ZONE_COLUMN] = zone
            states[row, ENTRY_TIME_COLUMN] = time
            states[row, STEP_COUNT_COLUMN] += 1
            states[row, STEP_INDEX_COLUMN] = first_step_index + step_count
            step_count = _append_state(states, row, steps, step_count)
    for row in range(len(states)):
        sample_count = _append_samples(
            states, row, watermark, presence_timeout, samples, sample_count
        )
        if _has_timed_out(states, row, watermark, track_timeout):
            ended_count = _append_state(states, row, final_states, ended_count)
            states[row, STEP_COUNT_COLUMN] = 0
    return (
        steps[:step_count],
        samples[:sample_count],
        final_states[:ended_count],
        next_serial_number,
    )


@jit_kernel
def _has_timed_out(states: Float64Array, row: int, time: float, track_timeout: float) -> bool:
    """Return whether the track has ended by `time`. In a queue, the timeout is longer."""
    timeout = max(track_timeout, QUEUE_TRACK_TIMEOUT_SECONDS * states[row, IN_QUEUE_COLUMN])
    return bool(time - states[row, LAST_SEEN_COLUMN] > timeout)


@jit_kernel
def _append_state(states: Float64Array, row: int, output: Float64Array, output_count: int) -> int:
    """Copy `states[row]` to `output[output_count]`, and return the new count."""
    for column in range(STATE_COLUMN_COUNT):
        output[output_count, column] = states[row, column]
    return output_count + 1


@jit_kernel
def _append_samples(
    states: Float64Array,
    row: int,
    end_time: float,
    presence_timeout: float,
    samples: Float64Array,
    sample_count: int,
) -> int:
    """Append the track's state for each whole second before `end_time` at which it is present.

    Advances its `SAMPLE_TIME_COLUMN` to at least `end_time`, and returns the new sample count.
    """
    while (
        states[row, SAMPLE_TIME_COLUMN] < end_time
        and states[row, SAMPLE_TIME_COLUMN] <= states[row, LAST_SEEN_COLUMN] + presence_timeout
    ):
        sample_count = _append_state(states, row, samples, sample_count)
        states[row, SAMPLE_TIME_COLUMN] += 1
    states[row, SAMPLE_TIME_COLUMN] = max(states[row, SAMPLE_TIME_COLUMN], np.ceil(end_time))
    return sample_count


@jit_kernel
def _update_journey_totals(
    states: Float64Array, row: int, elapsed_seconds: float, is_in_queue: bool
) -> None:
    """Update the track's displacement, duration and path length from its filtered position.

    Waiting and winding are normal in a queue, so it counts as crossed straight at nominal speed.
    """
    x, y = states[row, X], states[row, Y]
    origin_distance = np.sqrt(
        (x - states[row, ORIGIN_X_COLUMN]) ** 2 + (y - states[row, ORIGIN_Y_COLUMN]) ** 2
    )
    displacement_gain = max(origin_distance - states[row, DISPLACEMENT_COLUMN], 0.0)
    chord_length = np.sqrt(
        (x - states[row, ANCHOR_X_COLUMN]) ** 2 + (y - states[row, ANCHOR_Y_COLUMN]) ** 2
    )
    states[row, DISPLACEMENT_COLUMN] += displacement_gain
    states[row, DURATION_COLUMN] += (
        displacement_gain / NOMINAL_SPEED_MPS if is_in_queue else elapsed_seconds
    )
    path_gain = (
        displacement_gain
        if is_in_queue
        else states[row, ANCHOR_PATH_LENGTH_COLUMN] + chord_length - states[row, PATH_LENGTH_COLUMN]
    )
    has_reversed = path_gain < -MAX_CHORD_SHRINKAGE_METERS
    states[row, PATH_LENGTH_COLUMN] += -path_gain if has_reversed else max(path_gain, 0.0)
    if is_in_queue or has_reversed or chord_length >= CHORD_METERS:
        states[row, ANCHOR_X_COLUMN], states[row, ANCHOR_Y_COLUMN] = x, y
        states[row, ANCHOR_PATH_LENGTH_COLUMN] = states[row, PATH_LENGTH_COLUMN]
    _update_winding(states, row, displacement_gain, is_in_queue)


@jit_kernel
def _update_winding(
    states: Float64Array, row: int, displacement_gain: float, is_in_queue: bool
) -> None:
    """Add the chords that the track walks in a queue, less what its path length has counted."""
    x, y = states[row, X], states[row, Y]
    if is_in_queue:
        states[row, WINDING_COLUMN] -= displacement_gain
        chord_length = np.sqrt(
            (x - states[row, WINDING_ANCHOR_X_COLUMN]) ** 2
            + (y - states[row, WINDING_ANCHOR_Y_COLUMN]) ** 2
        )
        if chord_length < CHORD_METERS:
            return
        states[row, WINDING_COLUMN] += chord_length
    states[row, WINDING_ANCHOR_X_COLUMN], states[row, WINDING_ANCHOR_Y_COLUMN] = x, y


@jit_kernel
def _find_zone(
    x: float, y: float, current_zone: int, centers: Float64Array, squared_distances: Float64Array
) -> int:
    """Return the zone nearest to (x, y), with hysteresis unless `current_zone` is -1.

    `centers` has shape (2, zone). `squared_distances` is a scratch buffer of shape (zone,).
    """
    for zone in range(len(squared_distances)):
        squared_distances[zone] = (centers[0, zone] - x) ** 2 + (centers[1, zone] - y) ** 2
    nearest_zone = current_zone
    min_squared_distance = squared_distances[current_zone] if current_zone >= 0 else np.inf
    for zone in range(len(squared_distances)):
        if squared_distances[zone] < min_squared_distance:
            nearest_zone, min_squared_distance = zone, squared_distances[zone]
    if current_zone < 0 or nearest_zone == current_zone:
        return nearest_zone
    separation = np.hypot(
        centers[0, nearest_zone] - centers[0, current_zone],
        centers[1, nearest_zone] - centers[1, current_zone],
    )
    # The squared distances differ by 2 * separation * (the distance past the bisector).
    return (
        nearest_zone
        if squared_distances[current_zone] - min_squared_distance
        > 2 * separation * ZONE_HYSTERESIS_METERS
        else current_zone
    )
