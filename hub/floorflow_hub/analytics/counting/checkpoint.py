"""The stored form of the counting state, which can be restored for any other set of boundaries."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec import field

from floorflow_common.array_types import Float64Array
from floorflow_hub.analytics.tracking.tracker import TRACKER_COLUMN_COUNT

from .boundaries import KIND_AREA, KIND_LINE, KIND_QUEUE, KIND_ZONE, Vertices
from .bystanders import BystanderFilter
from .crossings import BOUNDARY_COLUMN_COUNT, DISTANCE_COLUMN, TRACK_COLUMN_COUNT
from .visits import VisitTracker
from .wait_estimator import WaitEstimator

log = logging.getLogger("floorflow.hub")

UNBOUNDED_OUTLINE = ((-1e8, -1e8), (1e8, -1e8), (1e8, 1e8), (-1e8, 1e8))
# The widths of version 1's tracker state, track block and boundary block. Columns were appended.
VERSION_1_COLUMN_COUNTS = 10, 11, 7

Shape = tuple[int, tuple[tuple[float, float], ...]]  # A boundary's kind and vertices.


class CounterCheckpoint(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The current state of each live track and each region. It contains no trajectories.

    It is stored in inbox.db under the encoded field names. Unknown fields are rejected, so that a
    changed name cannot silently reset its value to the default.
    """

    shapes: list[Shape]
    tracker_states: bytes = field(default=b"", name="tracks")
    next_track_id: int = field(default=0, name="numbered")
    track_ids: bytes = field(default=b"", name="numbers")  # One for each row of `crossing_states`.
    crossing_states: bytes = field(default=b"", name="states")
    # By index in `shapes`.
    visit_trackers: dict[int, VisitTracker] = field(default_factory=dict, name="visits")
    wait_estimators: dict[int, WaitEstimator] = field(default_factory=dict, name="forecasts")
    bystander_filters: dict[int, BystanderFilter] = field(default_factory=dict, name="bystanders")
    ambiguity: dict[int, tuple[float, float]] = field(default_factory=dict)

    def decode_crossing_states(self) -> Float64Array:
        """Return `crossing_states` as a writable matrix."""
        column_count = TRACK_COLUMN_COUNT + BOUNDARY_COLUMN_COUNT * len(self.shapes)
        return decode_matrix(self.crossing_states, column_count)

    def select_shapes(self, shapes: list[Shape]) -> CounterCheckpoint:
        """Return the checkpoint for `shapes`. Those that it does not have start empty."""
        stored_indices = defaultdict(list)
        for index, shape in enumerate(self.shapes):
            stored_indices[shape].append(index)
        sources = {i: stored_indices[s].pop(0) for i, s in enumerate(shapes) if stored_indices[s]}
        track_block, *blocks = _split_blocks(
            self.decode_crossing_states(), TRACK_COLUMN_COUNT, BOUNDARY_COLUMN_COUNT
        )
        empty_block = np.zeros((len(track_block), BOUNDARY_COLUMN_COUNT))
        empty_block[:, DISTANCE_COLUMN] = np.nan
        blocks = [blocks[sources[i]] if i in sources else empty_block for i in range(len(shapes))]

        def reindex_values[T](values: dict[int, T]) -> dict[int, T]:
            """Key per-shape values by the indices in `shapes`."""
            return {new: values[old] for new, old in sources.items() if old in values}

        return msgspec.structs.replace(
            self,
            shapes=shapes,
            crossing_states=np.hstack([track_block, *blocks]).tobytes(),
            visit_trackers=reindex_values(self.visit_trackers),
            wait_estimators=reindex_values(self.wait_estimators),
            bystander_filters=reindex_values(self.bystander_filters),
            ambiguity=reindex_values(self.ambiguity),
        )


def decode_checkpoint(encoded: bytes | None) -> CounterCheckpoint:
    """Decode a checkpoint. Log an error and return an empty one if its format is unknown."""
    try:
        values = msgspec.msgpack.decode(encoded, type=dict) if encoded else {"shapes": []}
        if isinstance(values.get("shapes"), bytes):
            values = _migrate_version_1(values)
        return msgspec.convert(values, CounterCheckpoint)
    except msgspec.DecodeError as error:
        log.error("cannot decode the checkpoint in inbox.db (%s); open waits are lost", error)
        return CounterCheckpoint([])


def decode_matrix(encoded: bytes, column_count: int) -> Float64Array:
    """Return a writable matrix from little-endian float64 bytes."""
    return np.frombuffer(encoded, "<f8").reshape(-1, column_count).copy()


def _split_blocks(states: Float64Array, first_width: int, block_width: int) -> list[Float64Array]:
    """Split crossing states into the tracks' own columns and one block for each boundary."""
    return np.hsplit(states, list(range(first_width, states.shape[1], block_width)))


def _migrate_version_1(values: dict[str, Any]) -> dict[str, Any]:
    """Give each shape of a version 1 checkpoint its kind, and append the new columns as zeros."""
    vertex_lists, areas = msgspec.msgpack.decode(values["shapes"])
    queue_indices = values.get("forecasts", {}).keys()
    shapes: list[tuple[int, Vertices]] = [
        (KIND_LINE if len(v) == 2 else KIND_QUEUE if i in queue_indices else KIND_ZONE, v)
        for i, v in enumerate(vertex_lists)
    ]
    outlines = [area["outline"] for area in areas] or [UNBOUNDED_OUTLINE]
    shapes += [(KIND_AREA, outline) for outline in outlines]
    tracker_width, track_width, block_width = VERSION_1_COLUMN_COUNTS
    states = decode_matrix(values.get("states", b""), track_width + block_width * len(shapes))
    blocks = _split_blocks(states, track_width, block_width)
    # The rest time follows the track's columns, and no rest is known before its last detection.
    blocks[0] = np.c_[blocks[0], blocks[0][:, :3]]
    tracker_states = decode_matrix(values.get("tracks", b""), tracker_width)
    return values | {
        "shapes": shapes,
        "tracks": _join_padded([tracker_states], [TRACKER_COLUMN_COUNT]),
        "states": _join_padded(
            blocks, [TRACK_COLUMN_COUNT, *[BOUNDARY_COLUMN_COUNT] * len(shapes)]
        ),
    }


def _join_padded(blocks: Sequence[Float64Array], widths: Sequence[int]) -> bytes:
    """Pad each block with columns of zeros to its width, and encode them as one matrix."""
    pairs = zip(blocks, widths, strict=True)
    return np.hstack([np.pad(b, ((0, 0), (0, width - b.shape[1]))) for b, width in pairs]).tobytes()
