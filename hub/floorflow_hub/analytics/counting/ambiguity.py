"""Whether the frame rate is high enough to follow the people near each line and region.

When a step is as long as the spacing between people, a track jumps from one person to another. Its
crossings and visits are then wrong, although every person is detected. Evenly spaced people alias:
their tracks are smooth, but too slow or backwards.
"""

from dataclasses import replace

import numpy as np

from floorflow_common.array_types import BoolArray, Float64Array, Int64Array
from floorflow_common.jit import jit_kernel
from floorflow_hub.analytics.tracking.identity import compute_row_distance
from floorflow_hub.analytics.tracking.tracker import Links
from floorflow_hub.core.detections import MAX_TRACKABLE_INTERVAL_SECONDS, Detections

from .boundaries import KIND_LINE, KIND_QUEUE, Boundaries, compute_signed_distance

SUFFICIENT_RATE_HZ = 5  # At this rate, the densest crowds are counted within 1%.
MAX_SUFFICIENT_INTERVAL_SECONDS = 1.1 / SUFFICIENT_RATE_HZ
WALKING_SPEED_MPS = 1.3
# A link is ambiguous if its prediction error exceeds this fraction of the distance to the nearest
# other person, or if this many others are within one step.
MAX_ERROR_RATIO = 0.5
MIN_CROWD_SIZE = 6
# A slow link is ambiguous if a faster, straight walk fits the earlier frames about as well.
# People who stand in single file fit worse, as their spacing varies by more than the noise.
ALIAS_HISTORY_SECONDS = 3.0
MIN_ALIAS_FRAME_COUNT = 4
MAX_ALIAS_TOLERANCE_METERS = 0.25
ALIAS_ERROR_RATIO = 2.0  # To the link's prediction error.
MIN_ALIAS_TOLERANCE_METERS = 0.01
ALIAS_WEIGHT = 3  # In ambiguous links, since a wrong one is more likely than from other causes.
MAX_ALIASED_SPEED_MPS = 1.0
WALKING_SPEED_RANGE_MPS = 0.9, 1.8
NEAR_BOUNDARY_METERS = 1.3

MAX_AMBIGUOUS_FRACTION = 0.15
SIGNIFICANCE_STD_COUNT = 3  # By which the ambiguous links must exceed that fraction.
EVIDENCE_TIME_CONSTANT_SECONDS = 30.0  # So that windows of one second have enough evidence.
UNKNOWN_REASON = (
    "people are too close together to follow at this frame rate; "
    f"they need {SUFFICIENT_RATE_HZ} frames a second"
)


class AmbiguityMonitor:
    """Counts the recent detections near each boundary, and the ambiguous ones among them."""

    def __init__(self, boundaries: Boundaries, counts: Float64Array) -> None:
        self.counts = counts  # (boundaries, 2)
        self._boundaries = boundaries
        self._recent: list[Detections] = []  # The last frames, with their track ids.

    def begin_window(self, length_seconds: int) -> None:
        """Discount the evidence from before a window."""
        self.counts *= np.exp(-length_seconds / EVIDENCE_TIME_CONSTANT_SECONDS)

    def add_links(self, detections: Detections, links: Links) -> None:
        """Count the next detections."""
        interval_seconds = float(detections.interval_seconds)
        if interval_seconds <= MAX_SUFFICIENT_INTERVAL_SECONDS or links.is_identified.all():
            return
        weights = 1 - links.is_identified.astype(np.int64)
        if interval_seconds <= MAX_TRACKABLE_INTERVAL_SECONDS:
            rows = Detections.from_parts(
                [*self._recent, replace(detections, track_ids=links.track_ids)]
            )
            assert rows.track_ids is not None
            _weigh_ambiguous_rows(
                rows.times,
                rows.positions,
                rows.track_ids,
                links.prediction_errors,
                interval_seconds,
                weights,
            )
            history_seconds = (_count_alias_frames(interval_seconds) + 1) * interval_seconds
            self._recent = [rows[rows.times > rows.times[-1] - history_seconds]]
        self.counts += _count_rows_near_boundaries(detections.positions, weights, self._boundaries)

    def is_uncountable(self) -> BoolArray:
        """Return whether each boundary has too many ambiguous links for its figures to hold."""
        limits = MAX_AMBIGUOUS_FRACTION * self.counts[:, 0]
        return self.counts[:, 1] > limits + SIGNIFICANCE_STD_COUNT * np.sqrt(limits + 1)


@jit_kernel
def _count_alias_frames(interval_seconds: float) -> int:
    """Return the number of earlier frames that an alias must fit."""
    return max(MIN_ALIAS_FRAME_COUNT, round(ALIAS_HISTORY_SECONDS / interval_seconds))


@jit_kernel
def _weigh_ambiguous_rows(
    times: Float64Array,
    positions: Float64Array,
    track_ids: Int64Array,
    prediction_errors: Float64Array,
    interval_seconds: float,
    weights: Int64Array,
) -> None:
    """Update each nonzero weight: 0 unless its row could as well continue another person's track.

    The first three arrays have earlier frames before the rows of the other two.
    """
    offset = len(times) - len(weights)
    squared_step = (WALKING_SPEED_MPS * interval_seconds) ** 2
    # Row ranges, going back in time.
    frames = np.empty((_count_alias_frames(interval_seconds) + 1, 2), np.int64)
    frame_time = np.nan
    for row in range(offset, len(times)):
        if not weights[row - offset]:
            continue
        if times[row] != frame_time:
            frame_time = times[row]
            for age in range(len(frames)):  # Cameras are not synchronized, so each is a time range.
                frames[age, 0] = np.searchsorted(
                    times, frame_time - (age + 1 / 3) * interval_seconds
                )
                frames[age, 1] = np.searchsorted(
                    times, frame_time - (age - 1 / 3) * interval_seconds
                )
        min_squared, crowd_size = np.inf, 0
        for other in range(frames[0, 0], frames[0, 1]):
            if other != row:
                squared = compute_row_distance(positions, row, other) ** 2
                min_squared = min(min_squared, squared)
                crowd_size += squared < squared_step
        error_meters = prediction_errors[row - offset]
        tolerance_meters = MIN_ALIAS_TOLERANCE_METERS + ALIAS_ERROR_RATIO * error_meters
        if not tolerance_meters < MAX_ALIAS_TOLERANCE_METERS:  # NaN for a new track.
            tolerance_meters = MAX_ALIAS_TOLERANCE_METERS
        if _has_faster_alias(positions, track_ids, row, frames, interval_seconds, tolerance_meters):
            weights[row - offset] = ALIAS_WEIGHT
        else:
            weights[row - offset] = (
                crowd_size >= MIN_CROWD_SIZE or error_meters**2 > MAX_ERROR_RATIO**2 * min_squared
            )


@jit_kernel
def _has_faster_alias(
    positions: Float64Array,
    track_ids: Int64Array,
    row: int,
    frames: Int64Array,
    interval_seconds: float,
    tolerance_meters: float,
) -> bool:
    """Return whether a row's track is slow, and a walker could have left the earlier `frames`."""
    min_speed, max_speed = WALKING_SPEED_RANGE_MPS
    has_alias = False
    for previous in range(frames[1, 0], frames[1, 1]):
        speed = compute_row_distance(positions, row, previous) / interval_seconds
        if track_ids[previous] == track_ids[row]:
            if speed > MAX_ALIASED_SPEED_MPS:
                return False
        elif min_speed < speed < max_speed and not has_alias:
            last, has_alias = previous, True
            for age in range(2, len(frames)):
                x = positions[last, 0] + (positions[last, 0] - positions[row, 0]) / (age - 1)
                y = positions[last, 1] + (positions[last, 1] - positions[row, 1]) / (age - 1)
                min_squared, nearest = tolerance_meters**2, -1
                for other in range(frames[age, 0], frames[age, 1]):
                    squared = (positions[other, 0] - x) ** 2 + (positions[other, 1] - y) ** 2
                    if squared < min_squared:
                        min_squared, nearest = squared, other
                if nearest < 0 or track_ids[nearest] == track_ids[last]:
                    has_alias = False
                    break
                last = nearest
    return has_alias


@jit_kernel
def _count_rows_near_boundaries(
    positions: Float64Array, weights: Int64Array, boundaries: Boundaries
) -> Float64Array:
    """Count the rows on which each boundary's figures depend, and the ambiguous ones among them.

    Those are the rows near a line, in or near a zone or area, and just outside a queue. Jumps
    between the people inside a queue do not change its mean wait.
    """
    vertices, offsets, bounds, kinds, _ = boundaries
    counts = np.zeros((len(kinds), 2))
    for boundary in range(len(kinds)):
        min_x, min_y = bounds[boundary, :2] - NEAR_BOUNDARY_METERS
        max_x, max_y = bounds[boundary, 2:] + NEAR_BOUNDARY_METERS
        limit = NEAR_BOUNDARY_METERS if kinds[boundary] == KIND_LINE else np.inf
        limit = 0 if kinds[boundary] == KIND_QUEUE else limit
        for row in range(len(positions)):
            x, y = positions[row, 0], positions[row, 1]
            if min_x < x < max_x and min_y < y < max_y:
                distance = compute_signed_distance(
                    vertices, offsets[boundary], offsets[boundary + 1], x, y
                )
                if -NEAR_BOUNDARY_METERS < distance < limit:
                    counts[boundary, 0] += 1
                    counts[boundary, 1] += weights[row]
    return counts
