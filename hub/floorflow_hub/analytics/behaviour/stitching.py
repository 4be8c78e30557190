"""Track stitching: gives the fragments of one person's track through a queue the same id.

Tracks break often in a queue, at its turns and where people hide each other, and nobody appears or
disappears there except at its ends. Unstitched, each fragment would count as a journey, and the
places where tracks break as entrances. On the open floor, the ids are left as they are.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import shapely

from floorflow_common.array_types import AnyArray, BoolArray, Float64Array, Int64Array
from floorflow_hub.analytics.tracking.assignment import solve_sparse_assignment
from floorflow_hub.core.arrays import concatenate_ranges
from floorflow_hub.core.detections import Detections
from floorflow_hub.core.geometry import is_inside_polygon
from floorflow_hub.core.settings import QueueRegion

from .zone_sequences import NOMINAL_SPEED_MPS, QUEUE_TRACK_TIMEOUT_SECONDS

# A fragment that begins this far from where another ended, plus a walk during the gap, may
# continue it. The walk is limited, as someone who walked on for longer would have been detected.
BASE_LINK_METERS = 3.0
MAX_UNDETECTED_WALK_METERS = 3.0
EXIT_MARGIN_METERS = 1.5  # A track that ends this close to a queue's exit has been served.

# `stitched_id` is the output id. The other fields describe the first or the last detection.
ENDPOINT_DTYPE = np.dtype(
    [("input_id", np.int64), ("stitched_id", np.int64), ("time", float), ("position", float, 2)]
)


class TrackStitcher:
    """Stitches the tracks of consecutive batches of detections."""

    def __init__(self, queues: Sequence[QueueRegion]) -> None:
        self._queue_region = shapely.union_all([queue.polygon for queue in queues])
        self._exits = shapely.union_all([queue.trace_exits() for queue in queues])
        self._open_ends = np.empty(0, ENDPOINT_DTYPE)  # Of the tracks that may yet continue.
        self._next_id = 0

    def stitch_detections(self, detections: Detections) -> Detections:
        """Return `detections`, which must have track ids, with stitched ids. Call it in time order.

        Without queues, it returns `detections` itself.
        """
        assert detections.track_ids is not None
        if self._queue_region.is_empty:
            return detections
        input_ids, first_rows, fragment_indices = np.unique(
            detections.track_ids.view(np.int64), return_index=True, return_inverse=True
        )
        last_rows = np.zeros_like(first_rows)
        np.maximum.at(last_rows, fragment_indices, np.arange(len(detections)))
        starts, new_ends = endpoints = np.zeros((2, len(input_ids)), ENDPOINT_DTYPE)
        endpoints["input_id"] = input_ids
        endpoints["time"] = detections.times[[first_rows, last_rows]]
        endpoints["position"] = detections.positions[[first_rows, last_rows]]
        ends = np.r_[new_ends, self._open_ends]  # Fragment i ends at ends[i].

        predecessors = np.full(len(starts), -1)  # Indices into `ends`.
        _, continued, open_indices = np.intersect1d(
            input_ids, self._open_ends["input_id"], return_indices=True
        )
        predecessors[continued] = len(new_ends) + open_indices
        is_lost = self._is_in_queue(ends) & ~shapely.dwithin(
            self._exits, shapely.points(ends["position"]), EXIT_MARGIN_METERS
        )
        is_lost[predecessors[continued]] = False
        found = np.flatnonzero((predecessors < 0) & self._is_in_queue(starts))
        lost = np.flatnonzero(is_lost)
        lost = lost[np.argsort(ends["time"][lost], kind="stable")]
        predecessors[found] = np.r_[lost, -1][_match_fragments(starts[found], ends[lost])]

        stitched_ids = ends["stitched_id"]
        stitched_ids[: len(starts)] = self._next_id + np.arange(len(starts))
        self._next_id += len(starts)
        linked = np.flatnonzero(predecessors >= 0)
        # In time order, so that an id propagates along a chain of fragments.
        for fragment in linked[np.argsort(first_rows[linked])].tolist():
            stitched_ids[fragment] = stitched_ids[predecessors[fragment]]
        ends = np.delete(ends, predecessors[linked])
        timeout_seconds = max(QUEUE_TRACK_TIMEOUT_SECONDS, 3 * detections.interval_seconds)
        self._open_ends = ends[ends["time"] >= ends["time"].max(initial=-np.inf) - timeout_seconds]
        return replace(detections, track_ids=stitched_ids[fragment_indices])

    def _is_in_queue(self, endpoints: AnyArray) -> BoolArray:
        return is_inside_polygon(self._queue_region, np.ascontiguousarray(endpoints["position"]))


def _match_fragments(starts: AnyArray, ends: AnyArray) -> Int64Array:
    """Return the index in `ends` that each of `starts` continues, or -1, by optimal assignment.

    Both have ENDPOINT_DTYPE, and `ends` is sorted by time.
    """
    first, stop = np.searchsorted(
        ends["time"], starts["time"] - [[QUEUE_TRACK_TIMEOUT_SECONDS], [0]]
    )
    rows = np.repeat(np.arange(len(starts)), stop - first)
    columns = concatenate_ranges(first, stop - first)
    gaps: Float64Array = starts["time"][rows] - ends["time"][columns]
    distances = np.hypot(*(starts["position"][rows] - ends["position"][columns]).T)
    max_distances = BASE_LINK_METERS + (NOMINAL_SPEED_MPS * gaps).clip(
        0, MAX_UNDETECTED_WALK_METERS
    )
    # Each term is in [0, 1], so every feasible link costs less than leaving its row unassigned.
    costs = distances / max_distances + gaps / QUEUE_TRACK_TIMEOUT_SECONDS - 2
    is_feasible = distances < max_distances
    row_offsets = np.searchsorted(rows[is_feasible], np.arange(len(starts) + 1))
    return solve_sparse_assignment(row_offsets, columns[is_feasible], costs[is_feasible], len(ends))
