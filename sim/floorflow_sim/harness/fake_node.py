"""A node process with the real main loop, a fake camera over `lanes`, and a steppable clock.

Usage: python -m floorflow_sim.harness.fake_node NODE_TOML CAMERA_COLUMN BOOT_ID
"""

import math
import signal
import sys
import time
import zlib
from itertools import cycle
from pathlib import Path

from floorflow_common.cli import install_stop_handlers
from floorflow_common.errors import InputError
from floorflow_edge.service.camera_messages import FrameResult
from floorflow_edge.service.main_loop import NodeClock, run_main_loop
from floorflow_edge.settings import CameraSettings, load_node_settings
from floorflow_sim.scenarios.lanes import PACKED_VISIBILITY_MASK, simulate_packed_detections

FPS = 5
WALKER_FRACTION = 0.4


class SteppedClock(NodeClock):
    """A clock whose monotonic origin depends on the boot id.

    Each SIGUSR1 steps the wall clock: to an hour fast, to 5 s slow, and back to the true time.
    """

    def __init__(self, boot_id: str) -> None:
        self.boot_id = boot_id
        self._error_seconds = 0.0
        self._error_cycle = cycle((3600.0, -5.0, 0.0))
        self.monotonic_offset_seconds = (
            zlib.crc32(boot_id.encode()) % 100_000 - time.time() // 1e7 * 1e7
        )
        signal.signal(signal.SIGUSR1, self._step_wall_clock)

    def get_monotonic_time(self) -> float:
        return time.time() + self.monotonic_offset_seconds

    def get_wall_offset(self) -> float:
        return self._error_seconds - self.monotonic_offset_seconds

    def is_synchronized(self) -> bool:
        return not self._error_seconds

    def _step_wall_clock(self, *_: object) -> None:
        self._error_seconds = next(self._error_cycle)


class FakeCameraSource:
    """A `CameraSource` whose frame n holds the `lanes` detections at n / FPS seconds UTC."""

    has_received_frames = True
    is_finished = has_slow_usb = _is_aiming = False
    failure_message: str | None = None

    def __init__(self, camera: CameraSettings, camera_column: int, clock: SteppedClock) -> None:
        self.camera = camera
        self._camera_column = camera_column
        self._clock_offset_seconds = clock.monotonic_offset_seconds
        self._next_frame_number = math.ceil(time.time() * FPS)

    def collect_results(self, now: float, max_count: int) -> list[FrameResult]:
        """Return up to `max_count` new frames that are due by the monotonic time `now`."""
        last_frame_number = math.floor((now - self._clock_offset_seconds) * FPS)
        frame_numbers = range(self._next_frame_number, last_frame_number + 1)[:max_count]
        self._next_frame_number += len(frame_numbers)
        return [
            FrameResult(
                n / FPS + self._clock_offset_seconds,
                PACKED_VISIBILITY_MASK,
                "aiming" if self._is_aiming else None,
                b""
                if self._is_aiming
                else simulate_packed_detections(n / FPS, self._camera_column, WALKER_FRACTION),
            )
            for n in frame_numbers
        ]

    def set_aiming(self, is_aiming: bool) -> None:
        self._is_aiming = is_aiming

    def stop(self) -> None:
        self.is_finished = True


if __name__ == "__main__":
    settings_path = Path(sys.argv[1])
    clock = SteppedClock(sys.argv[3])
    settings = load_node_settings(settings_path)
    sources = [FakeCameraSource(settings.camera[0], int(sys.argv[2]), clock)]
    print("ready", flush=True)
    try:
        run_main_loop(settings, settings_path.parent, sources, clock, install_stop_handlers())
    except InputError as error:
        sys.exit(str(error))
