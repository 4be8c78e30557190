"""Time-ordered detections of people on the plan, fused across sources in 0.1 s ticks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import shapely

from floorflow_common.array_types import AnyArray, BoolArray, Float64Array, Int64Array, IntArray

from .arrays import factorize_keys
from .fusion import fuse_positions
from .geometry import is_inside_polygon

TICK_SECONDS = 0.1  # Frames of different sources within one tick are fused.
# In ticks. It keeps round timestamps, and those halfway between them, off the tick boundaries.
TICK_PHASE = 0.513
# The longest frame interval at which detections can be linked without ids.
MAX_TRACKABLE_INTERVAL_SECONDS = 2.0
# A longer interval between samples is a gap, unless the source is always that slow.
MAX_SAMPLE_GAP_SECONDS = 15.0
MISSING_ID = -(2**63)  # The id of a row that has none, among rows that have.


@dataclass(frozen=True)
class Detections:
    """Detections in columnar form, one row for each person in each frame."""

    frame_keys: AnyArray  # Times or tick indices: constant in a frame, increasing between frames.
    times: Float64Array  # Unix time
    positions: Float64Array  # (rows, 2): meters on the plan
    interval_seconds: float  # The typical time between two detections of one person.
    track_ids: Int64Array | None = None  # None if the source does not identify people.

    @classmethod
    def from_frames(
        cls, frame_times: Float64Array, point_counts: IntArray, positions: Float64Array
    ) -> Detections:
        """Build one camera's detections. Frame i has the next `point_counts[i]` positions."""
        times = np.repeat(frame_times, point_counts)
        steps = np.diff(frame_times)
        return cls(
            times, times, positions, compute_median_interval(steps) if len(steps) else TICK_SECONDS
        )

    @classmethod
    def from_parts(cls, parts: Sequence[Detections]) -> Detections:
        """Concatenate consecutive `parts`. Track ids are kept only if every part has them."""
        track_ids = [part.track_ids for part in parts if part.track_ids is not None]
        return cls(
            np.concatenate([part.frame_keys for part in parts]),
            np.concatenate([part.times for part in parts]),
            np.concatenate([part.positions for part in parts]),
            max(part.interval_seconds for part in parts),
            np.concatenate(track_ids) if len(track_ids) == len(parts) else None,
        )

    def downsample_tracks(self, step_seconds: float) -> Detections:
        """Keep each track's first detection in each time bin of `step_seconds`.

        The ids must be small and non-negative, as the tracker's are. Without ids, or with
        fewer than two samples per bin, nothing is dropped.
        """
        if self.interval_seconds > step_seconds / 2 or self.track_ids is None or not len(self):
            return self
        time_bins = compute_tick_indices(self.times) // round(step_seconds / TICK_SECONDS)
        keys = (time_bins - time_bins.min()) * (self.track_ids.max() + 1) + self.track_ids
        return replace(self[factorize_keys(keys)[1]], interval_seconds=step_seconds)

    def __getitem__(self, rows: Int64Array | BoolArray | slice) -> Detections:
        if not isinstance(rows, slice) and rows.dtype == bool:
            rows = np.flatnonzero(rows)
        return Detections(
            self.frame_keys[rows],
            self.times[rows],
            # `take` is several times faster than indexing a 2-D array.
            self.positions[rows] if isinstance(rows, slice) else self.positions.take(rows, axis=0),
            self.interval_seconds,
            None if self.track_ids is None else self.track_ids[rows],
        )

    def filter_by_polygon(self, polygon: shapely.Polygon | None) -> Detections:
        """Return the detections inside `polygon`, or all of them if it is None."""
        return self if polygon is None else self[is_inside_polygon(polygon, self.positions)]

    def split_by_period(
        self, period_starts: AnyArray, period_seconds: int
    ) -> Iterator[tuple[int, Detections, float]]:
        """Yield each period's start, its detections, and the next start or infinity.

        Detections outside every period go to the next period, or else to the last.
        """
        offsets = np.r_[
            0, np.searchsorted(self.times, period_starts[:-1] + period_seconds), len(self)
        ]
        for i, (start, next_start) in enumerate(pairwise([*period_starts.tolist(), np.inf])):
            yield int(start), self[offsets[i] : offsets[i + 1]], float(next_start)

    @property
    def is_trackable(self) -> bool:
        """Whether there are ids, or the frame rate is high enough to link detections without."""
        return self.track_ids is not None or self.interval_seconds <= MAX_TRACKABLE_INTERVAL_SECONDS

    def __len__(self) -> int:
        return len(self.times)


def find_group_offsets(keys: AnyArray) -> Int64Array:
    """Return the first index of each run of equal `keys`, followed by `len(keys)`."""
    is_offset = np.ones(len(keys) + 1, bool)
    is_offset[1:-1] = keys[1:] != keys[:-1]
    return is_offset.nonzero()[0]


def compute_median_interval(steps: Float64Array, expected_seconds: float = 1.0) -> float:
    """Return the median of the positive `steps` that are not gaps, or else `expected_seconds`."""
    steps = steps[(steps > 0) & (steps <= compute_max_gap(expected_seconds))]
    return float(np.median(steps)) if len(steps) else expected_seconds


def compute_max_gap(interval_seconds: float) -> float:
    """Return the longest step in seconds that is not a gap, for a source with this interval."""
    return max(MAX_SAMPLE_GAP_SECONDS, 2 * interval_seconds)


def find_first_frame_per_tick(times: Float64Array) -> Int64Array:
    """Return the index of the first of the sorted frame `times` in each tick."""
    return np.flatnonzero(np.diff(compute_tick_indices(times), prepend=-1))


def fuse_detections(sources: Sequence[Detections]) -> Detections:
    """Fuse concurrent `sources`, each with at most one frame per tick. Track ids are dropped."""
    return fuse_detection_rows(
        np.concatenate([np.empty(0), *(source.times for source in sources)]),
        np.concatenate([np.empty((0, 2)), *(source.positions for source in sources)]),
        np.repeat(np.arange(len(sources)), [len(source) for source in sources]),
        max([TICK_SECONDS, *(source.interval_seconds for source in sources)]),
    )


def fuse_detection_rows(
    times: Float64Array,
    positions: Float64Array,
    source_indices: Int64Array,
    interval_seconds: float,
) -> Detections:
    """Fuse rows of several sources into one frame per tick, averaging positions and times."""
    rows = np.empty((len(times), 3))
    rows[:, 0], rows[:, 1], rows[:, 2] = positions[:, 0], positions[:, 1], times
    ticks, rows = fuse_positions(compute_tick_indices(times), rows, source_indices)
    order = np.argsort(ticks, kind="stable")
    rows = rows.take(order, axis=0)
    return Detections(ticks[order], rows[:, 2].copy(), rows[:, :2].copy(), interval_seconds)


def compute_tick_indices(times: Float64Array) -> Int64Array:
    """Return the index of the tick that contains each time."""
    return np.floor(times / TICK_SECONDS + TICK_PHASE).astype(np.int64)


def floor_to_tick(time: float) -> float:
    """Return the start time of the tick that contains `time`."""
    return (math.floor(time / TICK_SECONDS + TICK_PHASE) - TICK_PHASE) * TICK_SECONDS


class DetectionBuffer:
    """A preallocated buffer of tracked detections, to avoid the copy that concatenation makes.

    Pages that are never written use no memory, so `capacity` (in rows) may be an overestimate.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._row_count = 0
        self._interval_seconds = 0.0
        self._columns: list[AnyArray] = []

    def append_detections(self, detections: Detections) -> None:
        """Append `detections`, which must have track ids. The first call sets the dtypes."""
        assert detections.track_ids is not None
        arrays = detections.frame_keys, detections.times, detections.positions, detections.track_ids
        self._columns = self._columns or [
            np.empty((self._capacity, *values.shape[1:]), values.dtype) for values in arrays
        ]
        for column, values in zip(self._columns, arrays, strict=True):
            np.copyto(column[self._row_count : self._row_count + len(detections)], values, "safe")
        self._row_count += len(detections)
        self._interval_seconds = max(self._interval_seconds, detections.interval_seconds)

    def get_detections(self) -> Detections:
        """Return a view of the appended rows. It requires at least one `append_detections`."""
        keys, times, positions, track_ids = (column[: self._row_count] for column in self._columns)
        return Detections(keys, times, positions, self._interval_seconds, track_ids)
