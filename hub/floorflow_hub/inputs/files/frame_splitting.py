"""Kernels that split a group, the rows that share a floored timestamp, into its frames.

Positions are in meters, shape (n, 2), without NaN. A frame is a range of row indices. `bounds`
holds the first rows of the previous group, this group and the next group, and the end of the next
one. An adjacent group is empty if it is more than one time step away.
"""

import numpy as np

from floorflow_common.array_types import Float64Array, Int64Array
from floorflow_common.jit import jit_kernel
from floorflow_hub.core.detections import MISSING_ID

MIN_SEPARATION_METERS = 0.2  # Two people are rarely closer.
MAX_STEP_METERS = 2.5  # Between frames. A row that is farther from every row is another person.
MAX_WALKING_SPEED_MPS = 2.2
OVERLAP_COST_METERS = 0.5  # For a row within `MIN_SEPARATION_METERS` of another in its frame.
SIZE_CHANGE_COST_METERS = 0.2  # For each row that a frame has more or less than the previous one.
MAX_SCORED_STEP_METERS = 1.6  # Limits the cost of a person who enters.
MAX_EXTRAPOLATION_ERROR_METERS = 0.6
EXTRAPOLATION_WEIGHT = 1.5
MAX_SPLIT_COST_RATIO = 0.92  # Of a split, relative to leaving the group whole.
# In a dense crowd, a row's nearest neighbor is often another person. Most sensors list people in
# a stable order, so a second search is limited to the rows at about the same index in a frame.
ORDER_BAND_ROW_COUNT = 3
MAX_BANDED_COST_RATIO = 0.75
# In a dense crowd in random order, only the personal space within each frame shows the frames.
MAX_DENSE_NEIGHBOR_METERS = 0.6  # The mean distance from a row to its nearest in the group.
MAX_SAME_FRAME_RATIO = 0.4  # Of nearest neighbors in their row's frame, relative to chance.
MIN_EXPECTED_NEIGHBOR_COUNT = 10  # In their row's frame, by chance.
MAX_NEIGHBOR_SAMPLE_COUNT = 256
MAX_DENSE_COUNT = 4  # Frames in a group. With more, the steps are short enough to show them.
TYPICAL_STEP_METERS = 0.3  # The cost of a row that has no previous frame.
MAX_EXTRA_FRAME_COST_RATIO = 0.8  # Of a split with more frames than the rate gives.
MAX_SHIFT = 2  # Rows by which one pass moves a frame's edge.
MAX_PASS_COUNT = 16  # Over the edges of one group.
MAX_SCORED_ROW_COUNT = 32  # Of one group, in `estimate_frame_count`.
MAX_FRAME_COUNT = 120  # Of one group, in `estimate_frame_count`.
UNKNOWN_FRAME_COUNT = -1  # The group has several frames, but its rows do not show how many.


@jit_kernel
def _find_nearest_row(
    positions: Float64Array, x: float, y: float, frame: tuple[int, int, int]
) -> tuple[int, float]:
    """Return the row of `frame` that is nearest to x, y, and its distance, up to the maximum step.

    `frame` is a start, an end and a stride. The row is -1 if none is within the maximum step.
    """
    best_row = -1
    best = MAX_STEP_METERS**2
    for row in range(*frame):
        squared = (x - positions[row, 0]) ** 2 + (y - positions[row, 1]) ** 2
        if squared < best:
            best_row = row
            best = squared
    return best_row, np.sqrt(best)


@jit_kernel
def _find_min_distance(positions: Float64Array, row: int, start: int, end: int) -> float:
    """Return the distance from `row` to the nearest row of [start, end), up to the maximum step."""
    return _find_nearest_row(positions, positions[row, 0], positions[row, 1], (start, end, 1))[1]


@jit_kernel
def _has_overlap(
    positions: Float64Array, row: int, frame: tuple[int, int, int], min_squared: float
) -> bool:
    """Return whether another row of `frame` is too close, but `min_squared` or more away."""
    for other in range(*frame):
        squared = (positions[row, 0] - positions[other, 0]) ** 2
        squared += (positions[row, 1] - positions[other, 1]) ** 2
        if min_squared <= squared < MIN_SEPARATION_METERS**2 and other != row:
            return True
    return False


@jit_kernel
def _get_even_frame(
    bounds: Int64Array, frame_count: int, frame_index: int, is_interleaved: bool
) -> tuple[int, int, int]:
    """Return the start, end and stride of one of a group's `frame_count` equal frames.

    The indices -1 and `frame_count` give the adjoining frames of the adjacent groups.
    """
    group = 1 + frame_index // frame_count
    start = bounds[group]
    size = bounds[group + 1] - start
    count = max(min(frame_count, size), 1)
    index = count - 1 if group == 0 else frame_index % frame_count
    if is_interleaved:
        return start + index, start + size, count
    return start + size * index // count, start + size * (index + 1) // count, 1


@jit_kernel
def _narrow_frame(frame: tuple[int, int, int], fraction: float, band: int) -> tuple[int, int, int]:
    """Return the rows within `band` of the one at `fraction` of `frame`, or all if `band` is 0."""
    start, end, stride = frame
    if band:
        center = start + int(fraction * (end - start))
        return max(start, center - band), min(end, center + band + 1), stride
    return frame


@jit_kernel
def _score_even_split(
    positions: Float64Array,
    bounds: Int64Array,
    frame_count: int,
    is_interleaved: bool,
    band: int,
    min_squared: float,
    max_cost: float,
) -> float:
    """Return the mean cost of a row in meters, or infinity once it reaches `max_cost`.

    The cost is the row's step from the previous frame, the error of extrapolating that step to the
    next frame, and any overlap. The result is the larger of the means for the first frame and for
    the others, since true frames are as far apart across groups as within them.
    """
    cost = 0.0
    sample_count = min(MAX_SCORED_ROW_COUNT, bounds[2] - bounds[1])
    for is_first in (True, False):
        total = 0.0
        for sample in range(sample_count if is_first or frame_count > 1 else 0):
            index = 0 if is_first else 1 + sample * (frame_count - 1) // sample_count
            frame = _get_even_frame(bounds, frame_count, index, is_interleaved)
            size = len(range(*frame))
            offset = sample * size // sample_count if size > sample_count else sample % size
            row = frame[0] + offset * frame[2]
            x, y = positions[row, 0], positions[row, 1]
            previous_frame = _get_even_frame(bounds, frame_count, index - 1, is_interleaved)
            previous_frame = _narrow_frame(previous_frame, offset / size, band)
            previous_row, step = _find_nearest_row(positions, x, y, previous_frame)
            error = MAX_EXTRAPOLATION_ERROR_METERS
            if previous_row >= 0:
                x = 2 * x - positions[previous_row, 0]
                y = 2 * y - positions[previous_row, 1]
                next_frame = _get_even_frame(bounds, frame_count, index + 1, is_interleaved)
                next_frame = _narrow_frame(next_frame, offset / size, band)
                error = min(error, _find_nearest_row(positions, x, y, next_frame)[1])
            total += min(step, MAX_SCORED_STEP_METERS) + EXTRAPOLATION_WEIGHT * error
            total += OVERLAP_COST_METERS * _has_overlap(positions, row, frame, min_squared)
            if total >= max_cost * sample_count:
                return np.inf
        cost = max(cost, total / sample_count)
    return cost


@jit_kernel
def count_overlapping_rows(
    positions: Float64Array, start: int, end: int, min_squared: float
) -> float:
    """Estimate how many rows of [start, end) are closer to another than people can stand."""
    stride = (end - start) // MAX_SCORED_ROW_COUNT + 1
    count = 0
    for row in range(start, end, stride):
        count += _has_overlap(positions, row, (start, end, 1), min_squared)
    return float(count * stride)


@jit_kernel
def _find_best_split(
    positions: Float64Array, bounds: Int64Array, band: int, min_squared: float, max_ratio: float
) -> tuple[int, float]:
    """Return the cheapest frame count and its cost, where one frame costs `max_ratio` as much."""
    best_count = 1
    best_cost = np.inf
    max_count = (bounds[2] - bounds[1]) // (2 * band + 1)
    for count in range(1, min(max_count, MAX_FRAME_COUNT) + 1):
        cost = _score_even_split(positions, bounds, count, False, band, min_squared, best_cost)
        if cost < best_cost:
            best_count = count
            best_cost = cost * max_ratio if count == 1 else cost
    return best_count, best_cost


@jit_kernel
def _count_frames_by_spacing(positions: Float64Array, start: int, end: int) -> int:
    """Return how many equal frames best separate the rows from their nearest neighbors, or 1.

    People keep their distance within a frame, but not from the rows of another frame. In a single
    frame, a row's nearest neighbor is at least as likely to be near it in the file as far from it.
    """
    size = end - start
    rows = np.arange(start, end, size // MAX_NEIGHBOR_SAMPLE_COUNT + 1)
    neighbors = rows.copy()
    total_meters = 0.0
    for index, row in enumerate(rows):
        x, y = positions[row, 0], positions[row, 1]
        before, before_meters = _find_nearest_row(positions, x, y, (start, int(row), 1))
        after, after_meters = _find_nearest_row(positions, x, y, (int(row) + 1, end, 1))
        if max(before, after) >= 0:
            neighbors[index] = before if before_meters < after_meters else after
        total_meters += min(before_meters, after_meters)
    best_count = 1
    max_ratio = MAX_SAME_FRAME_RATIO
    if total_meters < MAX_DENSE_NEIGHBOR_METERS * len(rows):
        for count in range(2, min(len(rows) // MIN_EXPECTED_NEIGHBOR_COUNT, MAX_DENSE_COUNT) + 1):
            same_count = 0
            for row, neighbor in zip(rows, neighbors):  # noqa: B905 (Numba has no `strict`.)
                same_count += (row - start) * count // size == (neighbor - start) * count // size
            ratio = same_count * count / len(rows)
            if ratio < max_ratio:
                best_count = count
                max_ratio = ratio - 0.1  # A multiple of the true count scores about the same.
    return best_count


@jit_kernel
def estimate_frame_count(positions: Float64Array, bounds: Int64Array, min_squared: float) -> int:
    """Return how many frames a group without ids holds, or 0 if it gives no evidence.

    The best even split is the one whose frames continue each other with the shortest steps.
    """
    size = bounds[2] - bounds[1]
    overlap_count = count_overlapping_rows(positions, bounds[1], bounds[2], min_squared)
    is_overlapping = overlap_count > 0.7 * size
    if bounds[0] == bounds[1]:
        return UNKNOWN_FRAME_COUNT if is_overlapping else 0
    count, cost = _find_best_split(positions, bounds, 0, min_squared, MAX_SPLIT_COST_RATIO)
    if count == 1 and size > 4 * ORDER_BAND_ROW_COUNT:
        count, _ = _find_best_split(
            positions, bounds, ORDER_BAND_ROW_COUNT, min_squared, MAX_BANDED_COST_RATIO
        )
    if count == 1 and not is_overlapping:
        count = _count_frames_by_spacing(positions, bounds[1], bounds[2])
    cost *= MAX_SPLIT_COST_RATIO
    # Rows that are sorted by person, not by time, have no frame boundaries to recover.
    for frame_count in range(2, min(size // 2, MAX_FRAME_COUNT) + 1):
        if _score_even_split(positions, bounds, frame_count, True, 0, min_squared, cost) < cost:
            return UNKNOWN_FRAME_COUNT
    return UNKNOWN_FRAME_COUNT if count == 1 and is_overlapping else count


@jit_kernel
def _score_row(
    positions: Float64Array, ids: Int64Array, previous_start: int, start: int, row: int
) -> float:
    """Return the cost of appending `row` to the frame at `start`, after `previous_start`."""
    cost = _find_min_distance(positions, row, previous_start, start)
    if previous_start == start:
        cost = TYPICAL_STEP_METERS
    distance = _find_min_distance(positions, row, start, row)
    # A row that continues a row of its own frame is two steps from the previous frame.
    is_repeat = 1.5 * distance < cost < min(2.5 * distance, MAX_STEP_METERS)
    cost += OVERLAP_COST_METERS * (is_repeat or distance < MIN_SEPARATION_METERS)
    for other in range(start, row if ids[row] != MISSING_ID else start):
        if ids[other] == ids[row]:
            return cost + MAX_STEP_METERS
    return cost


@jit_kernel
def _score_size_change(previous_start: int, start: int, end: int) -> float:
    """Return the cost of the frame [start, end) differing in size from any previous one."""
    change = abs(end - start - (start - previous_start)) if previous_start < start else 0
    return SIZE_CHANGE_COST_METERS * change


@jit_kernel
def _score_frames(positions: Float64Array, ids: Int64Array, edges: Int64Array, count: int) -> float:
    """Return the total cost of the frames that start at `edges[1]` to `edges[count]`."""
    cost = 0.0
    for index in range(1, count + 1):
        cost += _score_size_change(edges[index - 1], edges[index], edges[index + 1])
        for row in range(edges[index], edges[index + 1]):
            cost += _score_row(positions, ids, edges[index - 1], edges[index], row)
    return cost


@jit_kernel
def _split_at_repeats(positions: Float64Array, edges: Int64Array, end: int, reach: float) -> int:
    """Start a frame at each row that continues a row of the current one, and return their count.

    `edges[:2]` are the starts of the previous frame and of the group. The rest is overwritten.
    """
    count = 1
    for row in range(edges[1] + 1, end):
        distance = _find_min_distance(positions, row, edges[count], row)
        previous = _find_min_distance(positions, row, edges[count - 1], edges[count])
        if distance < MIN_SEPARATION_METERS or distance < min(reach, previous):
            count += 1
            edges[count] = row
    edges[count + 1] = end
    return count


@jit_kernel
def _shift_edges(positions: Float64Array, ids: Int64Array, edges: Int64Array, count: int) -> int:
    """Move the inner edges of `count` frames to their joint optimum, and return the largest move.

    This is the Viterbi algorithm. A state is the shifts of a frame's two edges, plus MAX_SHIFT.
    """
    width = 2 * MAX_SHIFT + 1
    costs = np.full((count + 1, width, width), np.inf)
    parents = np.empty((count + 1, width, width), np.int64)
    costs[0, MAX_SHIFT, MAX_SHIFT] = 0
    for index in range(1, count + 1):
        first_end = edges[index + 1] - MAX_SHIFT
        for before in range(width):
            for after in range(width):
                cost = costs[index - 1, before, after]
                if cost == np.inf:
                    continue
                previous_start = edges[index - 1] + before - MAX_SHIFT
                start = edges[index] + after - MAX_SHIFT
                for end in range(start + 1, min(first_end + width, edges[count + 1] + 1)):
                    cost += _score_row(positions, ids, previous_start, start, end - 1)
                    total = cost + _score_size_change(previous_start, start, end)
                    if end >= first_end and total < costs[index, after, end - first_end]:
                        costs[index, after, end - first_end] = total
                        parents[index, after, end - first_end] = before
    before, after = int(np.argmin(costs[count, :, MAX_SHIFT])), MAX_SHIFT
    max_shift = 0
    for index in range(count, 1, -1):
        edges[index] += before - MAX_SHIFT
        max_shift = max(max_shift, abs(before - MAX_SHIFT))
        before, after = parents[index, before, after], before
    return max_shift


@jit_kernel
def _split_evenly(
    positions: Float64Array, ids: Int64Array, edges: Int64Array, end: int, count: int
) -> None:
    """Fill `edges` with `count` equal frames, and move their edges to the cheapest split nearby."""
    for frame in range(1, count + 1):
        edges[frame + 1] = edges[1] + (end - edges[1]) * frame // count
    for _ in range(MAX_PASS_COUNT):
        if _shift_edges(positions, ids, edges, count) < MAX_SHIFT:
            return


@jit_kernel
def split_group(
    positions: Float64Array,
    ids: Int64Array,
    previous_start: int,
    start: int,
    end: int,
    min_count: int,
    max_count: int,
    interval_seconds: float,
) -> Int64Array:
    """Return the edges of the cheapest split of [start, end) into frames.

    The previous frame is [previous_start, start). A full group has `min_count` to `max_count`.
    No id but `MISSING_ID` is expected twice in a frame.
    """
    edges = np.empty(end - start + 2, np.int64)
    edges[0] = previous_start
    edges[1] = start
    count = _split_at_repeats(positions, edges, end, 0.1 + MAX_WALKING_SPEED_MPS * interval_seconds)
    best_edges = edges[1 : count + 2].copy()
    # Jitter, or noise in the estimated rate, may give a fast sensor more frames than `max_count`.
    count_limit = max_count * (1.5 if max_count >= 5 else 1)
    best_cost = _score_frames(positions, ids, edges, count) if count <= count_limit else np.inf
    if count > max_count:
        best_cost /= MAX_EXTRA_FRAME_COST_RATIO
    size = end - start
    for count in range(min(min_count, size), size + 1 if size <= count_limit else max_count + 1):
        _split_evenly(positions, ids, edges, end, count)
        cost = _score_frames(positions, ids, edges, count)
        if cost < best_cost:
            best_edges = edges[1 : count + 2].copy()
            best_cost = cost
    return best_edges


@jit_kernel
def has_repeated_ids(times: Float64Array, id_codes: Int64Array, code_count: int) -> bool:
    """Return whether some id has two rows at one of the sorted `times`."""
    last_times = np.full(code_count, np.nan)
    for row in range(len(times)):
        if last_times[id_codes[row]] == times[row]:
            return True
        last_times[id_codes[row]] = times[row]
    return False
