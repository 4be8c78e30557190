"""Detection frames of many cameras as flat arrays, in each camera's own floor coordinates."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from floorflow_common import protocol
from floorflow_common.array_types import (
    BoolArray,
    Float64Array,
    Int16Array,
    Int32Array,
    Int64Array,
    UInt8Array,
)

from .arrays import concatenate_ranges
from .detections import MAX_SAMPLE_GAP_SECONDS, MAX_TRACKABLE_INTERVAL_SECONDS, TICK_SECONDS

HALF_BIN_SECONDS = 0.5  # A frame is binned to the nearest whole second.
MAX_FRAME_GAP_SECONDS = 3 * HALF_BIN_SECONDS  # A longer frame interval is a gap in coverage.


class CameraView(NamedTuple):
    """A camera and the floor cells that are visible to it."""

    camera_id: str
    visibility_mask: bytes  # In the wire encoding.


class PackedFrames(NamedTuple):
    """Consecutive frames of one view, packed into byte strings."""

    view_id: int
    times: bytes  # float64 Unix time per frame
    point_counts: bytes  # uint8 per frame
    packed_positions: bytes  # little-endian int16 (x, y) in millimeters, 4 bytes per point

    @classmethod
    def from_frames(
        cls, view_id: int, frames: Sequence[protocol.DetectionFrame], clock_offset_seconds: float
    ) -> PackedFrames:
        """Pack `frames`, adding `clock_offset_seconds` to their times."""
        times = array("d", [frame.time + clock_offset_seconds for frame in frames]).tobytes()
        point_counts = bytes([len(frame.points) // 4 for frame in frames])
        return cls(view_id, times, point_counts, b"".join([frame.points for frame in frames]))


@dataclass(frozen=True)
class CameraFrames:
    """Frames in columnar form. The frames of each view are in capture order."""

    view_ids: Int32Array  # (frames,)
    times: Float64Array  # (frames,)
    point_counts: UInt8Array  # (frames,)
    row_offsets: Int64Array  # (frames,): each frame's first row in `positions_mm`
    positions_mm: Int16Array  # (points, 2); after indexing, it also holds other frames' points

    @classmethod
    def from_packed_frames(cls, chunks: Sequence[PackedFrames]) -> CameraFrames:
        """Unpack and concatenate `chunks`."""
        view_ids, times, counts, positions = zip(*chunks, strict=True) if chunks else ((),) * 4
        return cls._from_columns(
            np.repeat(np.array(view_ids, np.int32), list(map(len, counts))),
            np.frombuffer(b"".join(times)),
            np.frombuffer(b"".join(counts), np.uint8),
            np.frombuffer(b"".join(positions), "<i2").reshape(-1, 2),
        )

    @classmethod
    def from_parts(cls, parts: Sequence[CameraFrames]) -> CameraFrames:
        """Concatenate `parts`."""
        columns = [
            (part.view_ids, part.times, part.point_counts, part._gather_positions_mm())
            for part in parts
        ]
        return cls._from_columns(*map(np.concatenate, zip(*columns, strict=True)))

    @classmethod
    def _from_columns(
        cls, view_ids: Int32Array, times: Float64Array, counts: UInt8Array, positions_mm: Int16Array
    ) -> CameraFrames:
        """Build frames whose points are contiguous in `positions_mm`."""
        row_offsets = np.cumsum(counts, dtype=np.int64) - counts
        return cls(view_ids, times, counts, row_offsets, positions_mm)

    def __getitem__(self, rows: Int64Array | BoolArray | slice) -> CameraFrames:
        """Select frames without copying their points."""
        return CameraFrames(
            self.view_ids[rows],
            self.times[rows],
            self.point_counts[rows],
            self.row_offsets[rows],
            self.positions_mm,
        )

    def __len__(self) -> int:
        return len(self.times)

    def get_positions(self) -> Float64Array:
        """Return the points of all frames in meters, shape (points, 2)."""
        return self._gather_positions_mm() / 1000

    def _gather_positions_mm(self) -> Int16Array:
        """Return these frames' rows of `positions_mm`, with no copy if that is all, in order."""
        counts = self.point_counts.astype(np.int64)
        if counts.sum() == len(self.positions_mm) and np.array_equal(
            self.row_offsets, counts.cumsum() - counts
        ):
            return self.positions_mm
        return self.positions_mm.take(concatenate_ranges(self.row_offsets, counts), axis=0)


def estimate_frame_interval(parts: Sequence[CameraFrames]) -> float | None:
    """Return the slowest view's median frame interval in seconds, or None with no valid interval.

    Views too slow to track count only if all are, so that a stalled camera does not set the
    interval for the others.
    """
    view_ids = np.hstack([part.view_ids for part in parts])
    order = np.argsort(view_ids, kind="stable")
    view_ids = view_ids[order]
    steps = np.diff(np.hstack([part.times for part in parts])[order])
    is_valid = (np.diff(view_ids) == 0) & (steps > 0) & (steps <= MAX_SAMPLE_GAP_SECONDS)
    view_ids, steps = view_ids[1:][is_valid], steps[is_valid]
    if not len(steps):
        return None
    _, starts, counts = np.unique(view_ids, return_index=True, return_counts=True)
    medians = steps[np.lexsort((steps, view_ids))][starts + counts // 2]
    trackable = medians[medians <= MAX_TRACKABLE_INTERVAL_SECONDS]
    return max(TICK_SECONDS, float(trackable.max() if len(trackable) else medians.max()))
