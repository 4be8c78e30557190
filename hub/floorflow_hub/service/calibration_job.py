"""Records a calibration walk in memory and fits the poses, on a background thread."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Literal

import msgspec

from floorflow_common import protocol
from floorflow_common.errors import InputError
from floorflow_hub.analytics.calibration.trajectories import CameraTrajectories
from floorflow_hub.core.camera_frames import CameraFrames, CameraView, PackedFrames
from floorflow_hub.core.clock import Clock
from floorflow_hub.pipeline.projection import ViewFrames


class CalibrationRecording:
    """A `FrameSink` that keeps every camera's frames from after `start_time` (UTC)."""

    def __init__(self, start_time: float) -> None:
        self._batches: dict[str, list[PackedFrames]] = defaultdict(list)
        self._views: dict[str, CameraView] = {}
        self._last_frame_times: dict[str, float] = defaultdict(lambda: start_time)

    def add_frames(
        self,
        view: CameraView,
        view_id: int | None,
        frames: Sequence[protocol.DetectionFrame],
        offset: float,
        now: float,
    ) -> None:
        """Keep the frames that are newer than the camera's last one, unless it has a fault."""
        last_time = self._last_frame_times[view.camera_id]
        new_frames = [frame for frame in frames if frame.time + offset > last_time]
        if new_frames and view_id is not None:
            self._batches[view.camera_id].append(PackedFrames.from_frames(0, new_frames, offset))
            self._views[view.camera_id] = view
            self._last_frame_times[view.camera_id] = new_frames[-1].time + offset

    def build_trajectories(self) -> dict[str, CameraTrajectories]:
        """Track the people in each camera's frames, in that camera's coordinates."""
        return {
            camera_id: ViewFrames(
                self._views[camera_id], CameraFrames.from_packed_frames(batches)
            ).build_trajectories()
            for camera_id, batches in self._batches.items()
        }


class CalibrationJobStatus(msgspec.Struct, frozen=True):
    state: Literal["idle", "watching", "fitting", "done", "failed"] = "idle"
    until: float | None = None  # The UTC time at which the recording ends.
    problem: str | None = None


class CalibrationJob:
    """Runs one calibration at a time, off the main loop so that frames keep arriving."""

    def __init__(
        self,
        set_recording: Callable[[CalibrationRecording | None], None],
        fit_calibration: Callable[[CalibrationRecording], None],
        clock: Clock,
    ) -> None:
        self._set_recording = set_recording
        self._fit_calibration = fit_calibration
        self._clock = clock
        self._lock = threading.Lock()  # Held while a calibration runs.
        self._cancel_event = threading.Event()
        self.status = CalibrationJobStatus()

    def start_calibration(self, duration_seconds: float) -> None:
        """Start recording for `duration_seconds`, and return. `status` reports the progress."""
        if not self._lock.acquire(blocking=False):
            raise InputError("a calibration is being walked already; wait for it")
        self._cancel_event.clear()
        start_time = self._clock.get_utc_time()
        deadline = self._clock.get_monotonic_time() + duration_seconds
        self.status = CalibrationJobStatus("watching", start_time + duration_seconds)
        threading.Thread(
            target=self._run_calibration,
            args=[CalibrationRecording(start_time), deadline],
            daemon=True,
        ).start()

    def cancel_calibration(self) -> None:
        """Discard the recording in progress, if any. A fit that has started is completed."""
        self._cancel_event.set()

    def _run_calibration(self, recording: CalibrationRecording, deadline: float) -> None:
        """Record until the monotonic `deadline`, fit the poses, and set the final `status`."""
        final_status = CalibrationJobStatus("failed", None, "see the hub's log")
        try:
            self._set_recording(recording)
            is_canceled = self._clock.wait_for_event(self._cancel_event, deadline)
            self._set_recording(None)
            if not is_canceled:
                self.status = CalibrationJobStatus("fitting")
                self._fit_calibration(recording)
            final_status = CalibrationJobStatus("idle" if is_canceled else "done")
        except InputError as error:
            final_status = CalibrationJobStatus("failed", None, str(error))
        finally:
            self.status = final_status
            self._lock.release()
