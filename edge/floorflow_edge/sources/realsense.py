"""USB RealSense cameras and their recordings, read through the frame grabber process."""

import logging
import time
from collections.abc import Iterator
from pathlib import Path

from floorflow_edge.failures import CameraError

from .frame import DepthFrame
from .grabber_process import read_frames, run_command

log = logging.getLogger("floorflow.realsense")

RECORDING_SUFFIXES = (".db3", ".bag")
REENUMERATION_SECONDS = 5.0  # A camera leaves the USB bus after a hardware reset.


def stream_live_frames(
    serial: str | None, fps: int, *, reset_first: bool = False
) -> Iterator[DepthFrame]:
    """Yield the camera's newest frame on each call, with its monotonic arrival time."""
    if reset_first:
        reset_camera(serial)
    yield from read_frames({"command": "stream", "serial": serial, "fps": fps})


def read_recorded_frames(path: Path) -> Iterator[DepthFrame]:
    """Yield every depth frame of a .db3 or .bag file, with the recording's timestamps."""
    return read_frames({"command": "play", "path": str(path)})


def reset_camera(serial: str | None) -> None:
    """Call `hardware_reset` in a new grabber, since it fails in a process whose SDK has stalled."""
    try:
        run_command({"command": "reset", "serial": serial})
    except CameraError as error:
        log.warning("%s", error)  # The camera may stream regardless.
    time.sleep(REENUMERATION_SECONDS)


def probe_sdk() -> str:
    """Return the versions of the SDK and its Python. Raise CameraError if it does not load."""
    reply = run_command({"command": "probe"})
    return f"version {reply['sdk']}, under Python {reply['python']}"
