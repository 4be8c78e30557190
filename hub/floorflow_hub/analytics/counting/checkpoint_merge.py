"""Merges the checkpoints of counters that saw disjoint regions, when an edit connects them."""

from collections.abc import Sequence
from functools import reduce

import msgspec
import numpy as np

from floorflow_hub.analytics.tracking.kalman import TRACK_ID_COLUMN
from floorflow_hub.analytics.tracking.tracker import TRACKER_COLUMN_COUNT

from .checkpoint import CounterCheckpoint, decode_checkpoint, decode_matrix


def merge_checkpoints(encoded_checkpoints: Sequence[bytes]) -> bytes | None:
    """Return one checkpoint with all the tracks and open visits, or None if there is none.

    Where several have a shape's history, the first one's is kept.
    """
    if len(encoded_checkpoints) < 2:
        return next(iter(encoded_checkpoints), None)
    return msgspec.msgpack.encode(reduce(_merge_pair, map(decode_checkpoint, encoded_checkpoints)))


def _merge_pair(first: CounterCheckpoint, second: CounterCheckpoint) -> CounterCheckpoint:
    """Append the tracks of `second`, with ids that follow those of `first`."""
    shapes = first.shapes + [shape for shape in second.shapes if shape not in first.shapes]
    first, second = first.select_shapes(shapes), second.select_shapes(shapes)
    id_offset = first.next_track_id
    tracker_states = decode_matrix(second.tracker_states, TRACKER_COLUMN_COUNT)
    tracker_states[:, TRACK_ID_COLUMN] += id_offset
    for boundary, tracker in second.visit_trackers.items():
        visits = {i + id_offset: visit for i, visit in tracker.visits_by_track.items()}
        tracker.visits_by_track = {}
        first.visit_trackers.setdefault(boundary, tracker).visits_by_track |= visits
    for bystanders in second.bystander_filters.values():
        bystanders.post_end_times = {i + id_offset: t for i, t in bystanders.post_end_times.items()}
    return msgspec.structs.replace(
        first,
        tracker_states=first.tracker_states + tracker_states.tobytes(),
        next_track_id=id_offset + second.next_track_id,
        track_ids=first.track_ids + (np.frombuffer(second.track_ids, "<i8") + id_offset).tobytes(),
        crossing_states=first.crossing_states + second.crossing_states,
        wait_estimators=second.wait_estimators | first.wait_estimators,
        bystander_filters=second.bystander_filters | first.bystander_filters,
        ambiguity=second.ambiguity | first.ambiguity,
    )
