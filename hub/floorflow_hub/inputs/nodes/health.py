"""Per-node and per-camera health state, for the log, the metrics and the API."""

import logging
from bisect import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec

from floorflow_common import protocol
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.storage.inbox import CameraProgress

log = logging.getLogger("floorflow.intake")

RejectionReason = Literal["malformed", "oversized", "unlisted", "flooding"]
DropReason = Literal["untimely", "far-off", "flooding"]
CameraState = Literal["ok", "never heard", "silent", "knocked", "covered", "aiming", "no view"]

MIN_LOGGED_OFFSET_SECONDS = 0.1
FPS_WINDOW_SECONDS = 3.0
FRAME_TIMEOUT_SECONDS = 6.0  # A node sends nothing for 4 s while it refits its floor plane.

DROP_DESCRIPTIONS: dict[DropReason, str] = {
    "untimely": "frames whose time is unknown or out of range",
    "far-off": "points beyond the maximum view distance",
    "flooding": "frames or visibility masks above the maximum rate",
}
CAMERA_PROBLEM_MESSAGES: dict[CameraState, str] = {
    "never heard": "has never been heard; check that its node is running",
    "silent": "sends no frames; check its node, its cable and the network",
    "knocked": protocol.FAULT_MESSAGES["knocked"],
    "covered": protocol.FAULT_MESSAGES["covered"],
    "no view": "sees no floor; clear its view, or aim it",
}


class FrameRateSample(NamedTuple):
    """The state of one camera's frame rate measurement. Times are UTC seconds."""

    last_frame_time: float  # Of the newest frame, whether or not it is stored.
    window_start: float
    frame_count: int  # Since `window_start`.
    fps: float | None  # Over the last complete window.


class HealthTracker:
    """Counts and logs what the nodes send. Keys are camera ids unless stated otherwise."""

    def __init__(self) -> None:
        self.received_frame_counts = Counter[str]()
        self.dropped_frame_counts = Counter[tuple[str, DropReason]]()
        self.last_delivery_times: dict[str, float] = {}  # Of frames to store. Monotonic time.
        self.frame_rate_samples: dict[str, FrameRateSample] = {}
        self.visibility_masks: dict[str, bytes] = {}
        self.faults: dict[str, protocol.CameraFault | None] = {}
        self.has_slow_usb: dict[str, bool] = {}
        # These are keyed by node name. An offset is positive if the node's clock is ahead.
        self.rejected_message_counts = Counter[tuple[str, RejectionReason]]()
        self.clock_offsets_seconds: dict[str, float] = {}
        self._logged_offsets_seconds: dict[str, float] = {}

    def record_rejection(self, node_name: str, reason: RejectionReason, detail: str) -> None:
        """Count a rejected message. Log only at powers of ten, so a flood cannot fill the log."""
        self.rejected_message_counts[node_name, reason] += 1
        if str(count := self.rejected_message_counts[node_name, reason]).rstrip("0") == "1":
            log.warning("node %s is refused (%d so far): %r", node_name, count, detail)

    def record_dropped_frames(self, camera_id: str, reason: DropReason, frame_count: int) -> None:
        """Count dropped frames, and log the first drop for each camera and reason."""
        if frame_count:
            if not self.dropped_frame_counts[camera_id, reason]:
                log.warning("%s sent %s; they are dropped", camera_id, DROP_DESCRIPTIONS[reason])
            self.dropped_frame_counts[camera_id, reason] += frame_count

    def record_clock_offset(self, node_name: str, offset_seconds: float) -> None:
        """Store the offset of a node's wall clock, and log it if it has changed significantly."""
        self.clock_offsets_seconds[node_name] = offset_seconds
        change_seconds = abs(offset_seconds - self._logged_offsets_seconds.get(node_name, 0))
        if change_seconds > MIN_LOGGED_OFFSET_SECONDS + 0.1 * abs(offset_seconds):
            self._logged_offsets_seconds[node_name] = offset_seconds
            log.warning(
                "node %s's clock is %.2f s %s the hub's; its frames are corrected",
                node_name,
                abs(offset_seconds),
                "ahead of" if offset_seconds > 0 else "behind",
            )

    def record_frame_times(self, camera_id: str, times: Sequence[float], now: float) -> None:
        """Update the frame rate from ascending UTC `times`. Only frames that are new count.

        The measurement restarts after a gap, or if the last recorded frame is in the future.
        """
        sample = self.frame_rate_samples.get(camera_id)
        if not sample or not (
            times[0] - FPS_WINDOW_SECONDS < sample.last_frame_time < now + FPS_WINDOW_SECONDS
        ):
            sample = FrameRateSample(times[0], times[0], 0, None)
        if times[-1] >= sample.last_frame_time:
            frame_count = sample.frame_count + len(times) - bisect(times, sample.last_frame_time)
            window_seconds = times[-1] - sample.window_start
            self.frame_rate_samples[camera_id] = (
                FrameRateSample(times[-1], times[-1], 0, frame_count / window_seconds)
                if window_seconds >= FPS_WINDOW_SECONDS
                else FrameRateSample(times[-1], sample.window_start, frame_count, sample.fps)
            )

    def record_camera_state(self, camera_id: str, batch: protocol.FrameBatch) -> None:
        """Store the fault, visibility mask and USB state of the newest batch, and log changes."""
        if batch.fault != self.faults.get(camera_id):
            if batch.fault:
                log.warning("camera %s %s", camera_id, protocol.FAULT_MESSAGES[batch.fault])
            else:
                log.info("camera %s sees its floor again", camera_id)
        if batch.slow_usb and not self.has_slow_usb.get(camera_id):
            log.warning("camera %s %s", camera_id, protocol.SLOW_USB_MESSAGE)
        self.faults[camera_id] = batch.fault
        self.visibility_masks[camera_id] = batch.view
        self.has_slow_usb[camera_id] = batch.slow_usb


class CameraHealth(msgspec.Struct):
    """The current state of one camera."""

    name: str
    state: CameraState
    rate: float | None  # Frames per second.
    last_frame: float | None  # UTC seconds.
    clock_offset: float | None  # Seconds by which the node's wall clock is ahead of the hub's.
    backlog: float | None  # Seconds of frames that the node has not yet delivered.
    view: float | None  # Visible floor area in square meters.
    slow_usb: bool
    frames: int  # Received since the hub started.
    dropped: int  # Dropped since the hub started.


def compute_camera_health(
    settings: SiteSettings,
    health: HealthTracker,
    progress_by_camera: Mapping[str, CameraProgress],
    now: float,
) -> list[CameraHealth]:
    """Return the health of each configured camera at the UTC time `now`."""
    dropped_counts = Counter[str]()
    for (camera_id, _), frame_count in health.dropped_frame_counts.items():
        dropped_counts[camera_id] += frame_count
    cameras = []
    for camera_id in settings.cameras:
        sample = health.frame_rate_samples.get(camera_id)
        progress = progress_by_camera.get(camera_id)
        mask = health.visibility_masks.get(camera_id)
        latest = sample or progress
        last_frame_time = latest.last_frame_time if latest else None
        is_online = sample is not None and abs(now - sample.last_frame_time) < FRAME_TIMEOUT_SECONDS
        state: CameraState = "silent" if last_frame_time else "never heard"
        if is_online:
            state = health.faults.get(camera_id) or (
                "no view" if mask == protocol.EMPTY_VISIBILITY_MASK else "ok"
            )
        cameras.append(
            CameraHealth(
                camera_id,
                state,
                rate=sample.fps if sample and is_online else None,
                last_frame=last_frame_time,
                clock_offset=health.clock_offsets_seconds.get(camera_id.partition("/")[0]),
                backlog=max(0.0, sample.last_frame_time - progress.last_frame_time)
                if sample and progress and is_online
                else None,
                view=protocol.compute_visible_area(mask) if mask and is_online else None,
                slow_usb=health.has_slow_usb.get(camera_id, False),
                frames=health.received_frame_counts[camera_id],
                dropped=dropped_counts[camera_id],
            )
        )
    return cameras
