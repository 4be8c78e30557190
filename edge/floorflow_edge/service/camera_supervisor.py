"""Supervision of one camera's process. Depth frames never leave it and its frame grabber.

Each camera has its own process, so that a crash or a hang affects only that camera.
"""

import logging
import math
import os
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from floorflow_common import protocol
from floorflow_edge.failures import CameraFailure, FailureCategory
from floorflow_edge.settings import CameraSettings, NodeSettings

from . import camera_worker
from .camera_messages import CameraStartupInfo, FrameResult

log = logging.getLogger("floorflow.capture")

START_TIMEOUT_SECONDS = 120.0  # The first start compiles the kernels.
STALL_TIMEOUT_SECONDS = 20.0
MIN_BACKOFF_SECONDS = 1.0
MAX_BACKOFF_SECONDS = 30.0
MIN_RESET_INTERVAL_SECONDS = 300.0
# Idle BLAS threads busy-wait, and each thread would otherwise get its own malloc arena.
WORKER_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}


class CameraSupervisor:
    """Runs a camera's process, and restarts it with exponential backoff if it fails or stalls.

    With `allow_reset`, a RealSense that is listed but gives no frames gets a hardware reset before
    the next start, at most once in MIN_RESET_INTERVAL_SECONDS. `now` is monotonic in all methods.
    """

    def __init__(
        self,
        camera: CameraSettings,
        settings: NodeSettings,
        config_directory: Path,
        *,
        allow_reset: bool = True,
    ) -> None:
        self.camera = camera
        self.has_received_frames = False
        self.is_finished = False  # The source was a file, and has ended.
        self.startup_info: CameraStartupInfo | None = None
        self.failure_message: str | None = None
        self.failure_category = FailureCategory.FRAMES  # Valid while `failure_message` is set.
        self.pipe: Connection | None = None
        self._settings = settings
        self._config_directory = config_directory
        self._process: subprocess.Popen[bytes] | None = None
        self._deadline = 0.0  # For the next frame while running, and otherwise for the next start.
        self._backoff_seconds = MIN_BACKOFF_SECONDS
        self._last_result: FrameResult | None = None
        self._logged_area = 0.0
        self._is_knock_latched = self._is_aiming = self._is_reset_pending = False
        self._next_reset_time = -math.inf if allow_reset and camera.is_live else math.inf

    @property
    def has_slow_usb(self) -> bool:
        return self.startup_info is not None and self.startup_info.has_slow_usb

    def collect_results(self, now: float, max_count: int) -> list[FrameResult]:
        """Return up to `max_count` pending results, and start or kill the process when due."""
        if self.pipe is None:
            if not self.is_finished and now >= self._deadline:
                self._start_process(now)
            return []
        results: list[FrameResult] = []
        while self.pipe and len(results) < max_count and self.pipe.poll():
            try:
                message = self.pipe.recv()
            except EOFError, ConnectionError:
                message = CameraFailure("its process died")
            if isinstance(message, FrameResult):
                results.append(self._process_result(message))
                self.has_received_frames = True
                self.failure_message = None
                self._deadline = now + STALL_TIMEOUT_SECONDS
                self._backoff_seconds = MIN_BACKOFF_SECONDS
            elif isinstance(message, CameraStartupInfo):
                self._record_startup(message)
            elif message is None:
                self.is_finished = True
                self.stop()
            else:
                self._handle_failure(message, now)
        if self.pipe and now > self._deadline:
            self._handle_failure(CameraFailure("no frames arrive"), now)
        return results

    def set_aiming(self, is_aiming: bool) -> None:
        """Switch aiming mode, in which the process re-estimates the floor continuously.

        Afterwards the process repeats its startup, which clears a `knocked` fault.
        """
        if self.pipe and is_aiming != self._is_aiming:
            self._is_aiming = is_aiming
            self._is_knock_latched = False
            with suppress(ConnectionError):  # `collect_results` detects that the process died.
                self.pipe.send(is_aiming)

    def stop(self) -> None:
        """Kill the process, if it is running."""
        if self._process and self.pipe:
            self._process.kill()
            with suppress(subprocess.TimeoutExpired):  # A USB driver can block a killed process.
                self._process.wait(timeout=5)
            self.pipe.close()
        self._process = self.pipe = None

    def _record_startup(self, info: CameraStartupInfo) -> None:
        """Store and log `info`, with a warning for USB 2 or a provider fallback."""
        self.startup_info = info
        name = self.camera.name
        log.info(
            "camera %s is %s; its model runs on %s", name, info.mount_description, info.provider
        )
        if info.has_slow_usb:
            log.warning("camera %s %s", name, protocol.SLOW_USB_MESSAGE)
        if info.provider != (configured := self._settings.provider):
            log.warning(
                "%s cannot run the model, so camera %s uses %s", configured, name, info.provider
            )

    def _process_result(self, result: FrameResult) -> FrameResult:
        """Log a new fault or visible area, and return `result` or the latched `knocked` result."""
        previous = self._last_result
        if self._is_knock_latched and previous:
            return previous._replace(time=result.time)
        self._last_result = result
        if result.fault and not (previous and previous.fault == result.fault):
            log.warning("camera %s %s", self.camera.name, protocol.FAULT_MESSAGES[result.fault])
        area = protocol.compute_visible_area(result.visibility_mask)
        if (
            area
            and not result.fault
            and (area != self._logged_area or (previous and previous.fault))
        ):
            log.info("camera %s sees %.1f square metres of floor", self.camera.name, area)
            self._logged_area = area
        return result

    def spawn_worker(self, pipe: Connection) -> subprocess.Popen[bytes]:
        """Start a process that runs `camera_worker.main` on `pipe`."""
        return subprocess.Popen(
            [sys.executable, "-m", camera_worker.__name__, str(pipe.fileno())],
            pass_fds=[pipe.fileno()],
            env=os.environ | WORKER_ENVIRONMENT,
            cwd="/",  # `-m` puts the working directory on the import path.
        )

    def _start_process(self, now: float) -> None:
        """Start `camera_worker`, and send it its settings."""
        # A new process would adopt the knocked camera's pose as its reference, and see no fault.
        self._is_knock_latched = bool(self._last_result and self._last_result.fault == "knocked")
        self._is_aiming = False
        self.pipe, child_pipe = Pipe()
        with child_pipe:
            directory = self._config_directory.absolute()
            self.pipe.send((self.camera, self._settings, directory, self._is_reset_pending))
            self._process = self.spawn_worker(child_pipe)
        if self._is_reset_pending:
            self._next_reset_time = now + MIN_RESET_INTERVAL_SECONDS
            self._is_reset_pending = False
        self._deadline = now + START_TIMEOUT_SECONDS

    def _handle_failure(self, failure: CameraFailure, now: float) -> None:
        """Kill the process, record `failure`, and schedule a restart and any hardware reset."""
        self.stop()
        if failure.category is FailureCategory.STALL and now >= self._next_reset_time:
            log.warning("camera %s gives no frames; sending it a hardware reset", self.camera.name)
            self._is_reset_pending = True
        # Without --wait a failure before the first frame ends the node, so the reset comes first.
        if self.has_received_frames or not self._is_reset_pending:
            self.failure_message = f"camera {self.camera.name}: {failure.message}"
            self.failure_category = failure.category
        self._deadline = now + self._backoff_seconds
        self._backoff_seconds = min(2 * self._backoff_seconds, MAX_BACKOFF_SECONDS)
