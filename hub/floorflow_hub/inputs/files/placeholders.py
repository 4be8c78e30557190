"""Finds placeholder positions, such as the 0, 0 that a radar writes for an empty slot."""

import numpy as np

from floorflow_common.array_types import BoolArray, Float64Array, IntArray
from floorflow_hub.core.arrays import argsort_by_key
from floorflow_hub.core.detections import MAX_SAMPLE_GAP_SECONDS

# Values that programs write for both coordinates of a missing position, in the file's unit.
_MAGNITUDES = [
    *(10.0**digits - decrement for digits in range(2, 10) for decrement in (0, 0.01, 0.1, 1)),
    *(2.0**bits - decrement for bits in (15, 16, 31, 32) for decrement in (0, 1)),
]
SENTINEL_VALUES = np.round([0, -1, -9, *_MAGNITUDES, *np.negative(_MAGNITUDES)], 2)
MIN_ISOLATED_ROW_COUNT = 3  # Fewer rows are placeholders only if a track jumps to them.
MAX_PASSING_ROW_COUNT = 3  # A track that passes through a placeholder position keeps so many.
POSITION_NOISE_METERS = 0.4
MAX_SPEED_MPS = 2.5
MODE_SAMPLE_COUNT = 1000
MIN_MODE_FRACTION = 0.05


class PlaceholderDetector:
    """Decides which exact positions are placeholders. Chunks must be passed in file order.

    A candidate is a sentinel value, or a position that pads every frame to the same row count. It
    is a placeholder if people do not walk to it or from it.
    """

    def __init__(self, meters_per_unit: float) -> None:
        self._meters_per_unit = meters_per_unit
        self.points: set[complex] = set()  # x + iy, in the file's unit.

    def find_rows(
        self, times: Float64Array, x: Float64Array, y: Float64Array, id_codes: IntArray | None
    ) -> BoolArray:
        """Return a mask of a chunk's placeholder rows. `x` and `y` are in the file's unit."""
        is_placeholder = np.zeros(len(times), bool)
        sentinels = SENTINEL_VALUES[np.isin(SENTINEL_VALUES, x[x == y])]
        candidates = {complex(value, value) for value in sentinels} | _find_padding(times, x, y)
        for point in candidates | self.points:
            if not (is_at_point := (x == point.real) & (y == point.imag)).any():
                continue
            distances = np.hypot(x - point.real, y - point.imag) * self._meters_per_unit
            passing_rows: list[int] = []
            if id_codes is None:
                is_unreached = _classify_by_frames(times, distances, is_at_point)
            else:
                is_unreached, passing_rows = _classify_by_tracks(
                    times, distances, is_at_point, id_codes
                )
            if is_unreached or point in self.points:
                self.points.add(point)
                is_at_point[passing_rows] = False
                is_placeholder |= is_at_point
        return is_placeholder


def _find_padding(times: Float64Array, x: Float64Array, y: Float64Array) -> set[complex]:
    """Return the most common position if it fills a varying part of frames of a constant size."""
    stride = len(x) // MODE_SAMPLE_COUNT | 1
    points, counts = np.unique(x[::stride] + 1j * y[::stride], return_counts=True)
    point = complex(points[counts.argmax()])
    if counts.max() < max(MIN_MODE_FRACTION * counts.sum(), 10) or np.isnan(point):
        return set()
    _, frames, sizes = np.unique(times, return_inverse=True, return_counts=True)
    padding_counts = np.bincount(frames, (x == point.real) & (y == point.imag))[1:-1]
    is_padding = np.mean(sizes == np.median(sizes)) > 0.95 and (
        len(padding_counts) and padding_counts.max() > max(1, padding_counts.min())
    )
    return {point} if is_padding else set()


def _compute_reach(durations: Float64Array, time_steps: Float64Array) -> Float64Array:
    """Return how far a person can move in `durations`, each at least the typical time step."""
    time_steps = time_steps[time_steps > 0]
    typical_step = np.median(time_steps) if len(time_steps) else 1.0
    return POSITION_NOISE_METERS + MAX_SPEED_MPS * np.maximum(abs(durations), typical_step)


def _classify_by_tracks(
    times: Float64Array, distances: Float64Array, is_at_point: BoolArray, id_codes: IntArray
) -> tuple[bool, list[int]]:
    """Return whether the point is a placeholder, and the rows of tracks that pass through it."""
    rows = np.flatnonzero(np.isin(id_codes, id_codes[is_at_point]) & np.isfinite(distances))
    rows = rows[argsort_by_key(times[rows])]
    rows = rows[argsort_by_key(id_codes[rows])]
    steps = np.diff(times[rows])
    is_linked = (np.diff(id_codes[rows]) == 0) & (steps <= MAX_SAMPLE_GAP_SECONDS)
    is_at = is_at_point[rows]
    # Each step that enters or leaves the point is as long as its other end is distant.
    is_short = distances[rows[1:]] + distances[rows[:-1]] <= _compute_reach(steps, steps[is_linked])
    is_stay = is_linked & is_at[1:] & is_at[:-1]
    starts = np.flatnonzero(is_at & ~np.r_[False, is_stay])
    ends = np.flatnonzero(is_at & ~np.r_[is_stay, False]) + 1
    is_walk, is_jump = (np.r_[False, is_linked & mask, False] for mask in (is_short, ~is_short))
    has_jump = is_jump[starts] | is_jump[ends]
    is_real = (is_walk[starts] | is_walk[ends]) & ~has_jump
    lengths = ends - starts
    is_unreached = lengths[~is_real].sum() > lengths.sum() / 2 and (
        has_jump.any() or _is_implausibly_still(distances, is_at_point)
    )
    is_passing = np.repeat(is_real & (lengths <= MAX_PASSING_ROW_COUNT), lengths)
    return bool(is_unreached), rows[is_at][is_passing].tolist()


def _classify_by_frames(
    times: Float64Array, distances: Float64Array, is_at_point: BoolArray
) -> bool:
    """Return whether the point is a placeholder, in a file without ids."""
    frame_times, frames = np.unique(times, return_inverse=True)
    counts = np.bincount(frames, is_at_point)
    if np.count_nonzero(counts > 1) >= max(MIN_ISOLATED_ROW_COUNT, np.count_nonzero(counts) / 5):
        return True  # Two people never stand at exactly one point.
    nearest = np.full(len(frame_times), np.inf)
    np.fmin.at(nearest, frames[~is_at_point], distances[~is_at_point])
    steps = np.diff(frame_times)
    reach = _compute_reach(steps, steps)
    changes = np.diff(counts)
    is_walk = np.where(changes > 0, nearest[:-1], nearest[1:]) <= reach
    if changes.any():
        is_walked = is_walk[changes != 0].mean() > 0.7
        return not is_walked and bool(counts.sum() >= MIN_ISOLATED_ROW_COUNT)
    return _is_implausibly_still(distances, is_at_point)


def _is_implausibly_still(distances: Float64Array, is_at_point: BoolArray) -> bool:
    """Return whether the point repeats exactly, in a file whose other positions mostly do not."""
    others = distances[~is_at_point & np.isfinite(distances)]
    row_count = np.count_nonzero(is_at_point)
    if row_count < MIN_ISOLATED_ROW_COUNT or not len(others):
        return bool(row_count >= MIN_ISOLATED_ROW_COUNT)
    return bool(np.unique(others, return_counts=True)[1].max() < row_count / 2)
