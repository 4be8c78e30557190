"""Validates the nodes' deliveries, converts their times to UTC and adds them to the inbox."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Protocol

import msgspec
import numpy as np

from floorflow_common import protocol
from floorflow_common.array_types import Int16Array
from floorflow_common.jit import jit_kernel
from floorflow_hub.core.camera_frames import MAX_FRAME_GAP_SECONDS, CameraView
from floorflow_hub.core.geometry import Pose
from floorflow_hub.core.masks import ExclusionMasks
from floorflow_hub.core.settings import MAX_VIEW_DISTANCE_METERS, SiteSettings, format_camera_id
from floorflow_hub.storage.gaps import CameraGap
from floorflow_hub.storage.inbox import MAX_FRAME_AGE_SECONDS, CameraProgress, Inbox, StreamCursor

from .health import HealthTracker, RejectionReason
from .rate_limiter import CAMERA_BUDGET_BYTES, RateLimiter

MAX_ROUND_TRIP_SECONDS = 0.5  # A longer round trip bounds the clock offset too loosely.
OFFSET_TOLERANCE_SECONDS = 0.005
MAX_ONE_WAY_DELAY_SECONDS = 0.01
MAX_FUTURE_SECONDS = 2.0
MAX_BATCHES_PER_DELIVERY = 4096
MAX_CAMERA_FPS = 200.0
# Capture time between two new visibility masks of one camera. A node needs 3 s to compute one.
MIN_NEW_VIEW_INTERVAL_SECONDS = 1.0


def estimate_clock_offset(
    delivery: protocol.Delivery, now: float, current_offset: float | None
) -> float | None:
    """Return the hub's UTC minus the monotonic time of `delivery.boot`, or None if unknown.

    As in NTP, the echoed receipt gives a lower bound and the delivery an upper bound, however
    long either was queued. A `current_offset` within the bounds is kept, so that neither jitter
    nor a restart shifts any frame.
    """
    if delivery.echo is None:
        return current_offset
    lower_bound = delivery.echo.hub_time - delivery.echo.received
    upper_bound = now - delivery.sent
    if not -OFFSET_TOLERANCE_SECONDS <= upper_bound - lower_bound <= MAX_ROUND_TRIP_SECONDS:
        return current_offset
    if current_offset is not None and (
        lower_bound - OFFSET_TOLERANCE_SECONDS
        <= current_offset
        <= upper_bound + OFFSET_TOLERANCE_SECONDS
    ):
        return current_offset
    # The delay is asymmetric: a node reads a receipt at once, but a busy hub queues deliveries.
    return lower_bound + min((upper_bound - lower_bound) / 2, MAX_ONE_WAY_DELAY_SECONDS)


class FrameSink(Protocol):
    """A consumer of validated frames as they arrive, before they are committed."""

    def add_frames(
        self,
        view: CameraView,
        view_id: int | None,
        frames: Sequence[protocol.DetectionFrame],
        offset: float,
        now: float,
    ) -> None:
        """Consume `frames`, whose times plus `offset` are UTC. `view_id` is None during a fault."""


class FrameReceiver:
    """Turns deliveries into inbox writes, health updates and receipts."""

    def __init__(self, settings: SiteSettings, inbox: Inbox) -> None:
        self._inbox = inbox
        self._rate_limiter = RateLimiter()
        self.health = HealthTracker()
        self.sinks: dict[str, FrameSink] = {}  # By purpose; a new sink replaces the old one.
        self.aiming_deadlines: dict[str, float] = {}  # Monotonic time, by camera id.
        self._last_new_view_times: dict[str, float] = {}  # Node time, by camera id.
        self.configure_cameras(settings, {})

    def configure_cameras(self, settings: SiteSettings, poses: Mapping[str, Pose]) -> None:
        """Set each node's cameras, and pack the exclusion masks for those that have a pose."""
        self._camera_ids = {
            node.name: {
                sent_name: format_camera_id(node.name, camera.name)
                for sent_name, camera in node.cameras_by_sent_name.items()
            }
            for node in settings.node
        }
        masks = ExclusionMasks(settings.mask)
        self._packed_masks = {
            node_name: {
                camera_name: masks.pack_outlines_for_camera(poses[camera_id])
                for camera_name, camera_id in camera_ids.items()
                if camera_id in poses
            }
            for node_name, camera_ids in self._camera_ids.items()
        }

    def admit_message(self, node_name: str, size_bytes: int, monotonic_now: float) -> bool:
        """Apply the node's rate limit. On False, the caller must not decode or answer it."""
        if not (
            is_admitted := self._rate_limiter.admit_message(node_name, size_bytes, monotonic_now)
        ):
            self.health.record_rejection(node_name, "flooding", "it exceeds the rate limit")
        return is_admitted

    def handle_delivery(
        self, node_name: str, payload: bytes, utc_now: float, monotonic_now: float
    ) -> protocol.Receipt:
        """Process one delivery and return its receipt, to be sent only after the inbox commits."""
        camera_ids = self._camera_ids.get(node_name, {})
        masks = self._packed_masks.get(node_name, {})

        def reject_delivery(reason: RejectionReason, detail: str) -> protocol.Receipt:
            """Record the rejection, and return a receipt that reports it."""
            self.health.record_rejection(node_name, reason, detail)
            byte_budget = self._rate_limiter.get_byte_budget(
                node_name, len(camera_ids), has_backlog=False, now=monotonic_now
            )
            return protocol.Receipt(hub_time=utc_now, refusal=detail, room=byte_budget, masks=masks)

        try:
            delivery = protocol.decode_message(payload, protocol.Delivery)
        except protocol.ProtocolError as error:
            return reject_delivery("malformed", str(error)[:200])
        newest_batches = {batch.camera: batch for batch in (*delivery.batches, *delivery.live)}
        if (batch_count := len(delivery.batches) + len(delivery.live)) > MAX_BATCHES_PER_DELIVERY:
            return reject_delivery(
                "oversized",
                f"a delivery holds at most {MAX_BATCHES_PER_DELIVERY} batches; got {batch_count}",
            )
        if unlisted := newest_batches.keys() - camera_ids.keys():
            return reject_delivery("unlisted", f"site.toml does not list camera {min(unlisted)!r}")

        has_backlog = (
            bool(delivery.live) or len(payload) > CAMERA_BUDGET_BYTES * len(camera_ids) / 2
        )
        byte_budget = self._rate_limiter.get_byte_budget(
            node_name, len(camera_ids), has_backlog, monotonic_now
        )
        aiming_cameras = [
            camera_name
            for camera_name, camera_id in camera_ids.items()
            if self.aiming_deadlines.get(camera_id, 0) > monotonic_now
        ]
        receipt = protocol.Receipt(
            hub_time=utc_now, room=byte_budget, masks=masks, aiming=aiming_cameras
        )
        stored_offset = self._inbox.get_clock_offset(node_name, delivery.boot)
        offset = estimate_clock_offset(delivery, utc_now, stored_offset)
        if offset is None:
            return receipt  # The next delivery echoes this receipt, which gives the offset.
        if offset != stored_offset:
            self._inbox.set_clock_offset(node_name, delivery.boot, offset)
        if delivery.wall_offset is not None:
            self.health.record_clock_offset(node_name, delivery.wall_offset - offset)
        for batch in delivery.batches:
            self._store_batch(node_name, batch, delivery.overflowed, utc_now, monotonic_now)
        for batch in delivery.live:
            self._accept_frames(
                camera_ids[batch.camera], batch, batch.frames, offset, utc_now, record_drops=False
            )
        for camera_name, batch in newest_batches.items():
            self.health.record_camera_state(camera_ids[camera_name], batch)
        return msgspec.structs.replace(receipt, committed=delivery.ticket)

    def _store_batch(
        self,
        node_name: str,
        batch: protocol.FrameBatch,
        has_overflowed: bool,
        utc_now: float,
        monotonic_now: float,
    ) -> None:
        """Add the valid frames after the stream cursor to the inbox, and record any gaps."""
        camera_id = self._camera_ids[node_name][batch.camera]
        cursor = self._inbox.stream_cursors.get((camera_id, batch.boot))
        new_frames = (
            [frame for frame in batch.frames if frame.sequence > cursor.sequence]
            if cursor
            else batch.frames
        )
        offset = self._inbox.get_clock_offset(node_name, batch.boot)
        offset = batch.wall_offset if offset is None else offset
        if offset is None:
            self.health.record_dropped_frames(camera_id, "untimely", len(new_frames))
            return
        frames, view_id = self._accept_frames(
            camera_id, batch, new_frames, offset, utc_now, cursor.node_time if cursor else -math.inf
        )
        if not frames:
            return
        self.health.received_frame_counts[camera_id] += len(frames)
        self.health.last_delivery_times[camera_id] = monotonic_now
        last_time = frames[-1].time + offset
        self._inbox.set_stream_cursor(
            camera_id, batch.boot, StreamCursor(frames[-1].sequence, frames[-1].time, last_time)
        )
        progress = self._inbox.camera_progress.get(camera_id) or CameraProgress(
            None, last_time, None, None
        )
        if view_id is None:
            # The last view is kept, so that the region it covered counts as unobserved.
            self._inbox.set_camera_progress(
                camera_id,
                progress._replace(last_frame_time=last_time, gap_cause=batch.fault or "no view"),
                [],
            )
            return
        self._inbox.add_frames(view_id, frames, offset)
        gaps = [
            CameraGap(camera_id, previous.time + offset, frame.time + offset, "no frames")
            for previous, frame in pairwise(frames)
            if frame.sequence != previous.sequence + 1
            or frame.time - previous.time > MAX_FRAME_GAP_SECONDS
        ]
        first_time = frames[0].time + offset
        is_consecutive = cursor is not None and frames[0].sequence == cursor.sequence + 1
        if progress.last_observed_time and first_time - progress.last_observed_time > (
            MAX_FRAME_GAP_SECONDS if is_consecutive and not progress.gap_cause else 0
        ):
            cause = "spool overflow" if has_overflowed else progress.gap_cause or "no frames"
            gaps.append(CameraGap(camera_id, progress.last_observed_time, first_time, cause))
        # The last time, not the maximum, so that a backward clock step finalizes no period early.
        self._inbox.set_camera_progress(
            camera_id, CameraProgress(view_id, last_time, last_time, None), gaps
        )

    def _accept_frames(
        self,
        camera_id: str,
        batch: protocol.FrameBatch,
        frames: Sequence[protocol.DetectionFrame],
        offset: float,
        utc_now: float,
        last_node_time: float = -math.inf,
        *,
        record_drops: bool = True,
    ) -> tuple[list[protocol.DetectionFrame], int | None]:
        """Filter `frames` by time, range and rate, and pass the rest to the sinks.

        `last_node_time` is the time of the previous accepted frame. Returns the accepted frames
        and their view id, which is None if there are none or the camera observes no floor.
        """
        timely_frames = [
            frame
            for frame in frames
            if -MAX_FRAME_AGE_SECONDS < frame.time + offset - utc_now < MAX_FUTURE_SECONDS
        ]
        in_range_frames = (
            timely_frames
            if _are_points_in_range(timely_frames)
            else [frame for frame in timely_frames if _are_points_in_range([frame])]
        )
        accepted = []
        for frame in in_range_frames:
            if frame.time - last_node_time >= 1 / MAX_CAMERA_FPS:
                accepted.append(frame)
                last_node_time = frame.time
        view = CameraView(camera_id, batch.view)
        has_coverage = not batch.fault and batch.view != protocol.EMPTY_VISIBILITY_MASK
        if accepted and has_coverage and not self._inbox.has_view(view):
            last_new_view_time = self._last_new_view_times.get(camera_id, math.inf)
            if abs(accepted[0].time - last_new_view_time) < MIN_NEW_VIEW_INTERVAL_SECONDS:
                accepted = []
            else:
                self._last_new_view_times[camera_id] = accepted[0].time
        if record_drops and len(accepted) < len(frames):
            self.health.record_dropped_frames(
                camera_id, "untimely", len(frames) - len(timely_frames)
            )
            self.health.record_dropped_frames(
                camera_id, "far-off", len(timely_frames) - len(in_range_frames)
            )
            self.health.record_dropped_frames(
                camera_id, "flooding", len(in_range_frames) - len(accepted)
            )
        if not accepted:
            return accepted, None
        self.health.record_frame_times(
            camera_id, [frame.time + offset for frame in accepted], utc_now
        )
        view_id = self._inbox.register_view(view, last_node_time + offset) if has_coverage else None
        for sink in self.sinks.values():
            sink.add_frames(view, view_id, accepted, offset, utc_now)
        return accepted, view_id


def _are_points_in_range(frames: Sequence[protocol.DetectionFrame]) -> bool:
    """Return whether every coordinate is within `MAX_VIEW_DISTANCE_METERS` of the camera."""
    coordinates_mm = np.frombuffer(b"".join([frame.points for frame in frames]), "<i2")
    return _find_max_magnitude(coordinates_mm) < 1000 * MAX_VIEW_DISTANCE_METERS


@jit_kernel
def _find_max_magnitude(values: Int16Array) -> int:
    """Return the largest absolute value, or 0. On a batch, NumPy's call overhead would dominate."""
    max_magnitude = 0
    for value in values:
        max_magnitude = max(max_magnitude, abs(int(np.int64(value))))
    return max_magnitude
