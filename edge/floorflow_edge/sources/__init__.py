"""Sources of depth frames: a RealSense camera, a recording, PNG files or a plug-in."""

import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path

from floorflow_common.errors import InputError
from floorflow_edge.settings import CameraSettings

from . import png, realsense
from .frame import DepthFrame, Intrinsics


def stream_camera_frames(
    camera: CameraSettings, config_directory: Path, *, reset_first: bool = False
) -> Iterator[DepthFrame]:
    """Open `camera.source`, and return its frames with monotonic timestamps.

    A file path is relative to `config_directory`, and is played once in real time. With
    `reset_first`, a RealSense camera gets a hardware reset before it is opened.
    """
    scheme, _, argument = camera.source.partition(":")
    if camera.is_live:
        return realsense.stream_live_frames(argument or None, camera.fps, reset_first=reset_first)
    for plugin in entry_points(group="floorflow.sources", name=scheme):
        try:
            return plugin.load()(argument, camera.fps)
        except ImportError as error:  # The node package has the simulator's entry points only.
            raise InputError(f"`{scheme}:` is not installed ({error}); use a checkout") from None
    if not (path := config_directory / camera.source).exists():
        raise InputError(f"{path} does not exist; set source to realsense, a recording or PNGs")
    intrinsics = Intrinsics(*camera.intrinsics) if camera.intrinsics else None
    return _play_in_real_time(read_file_frames(path, intrinsics, camera.fps))


def read_file_frames(
    path: Path, intrinsics: Intrinsics | None, fps: float = 15
) -> Iterator[DepthFrame]:
    """Return the frames of a recording or of PNG files, without pacing.

    `intrinsics` override a recording's own. `fps` sets the timestamps of PNG frames.
    """
    if not path.exists():
        raise InputError(f"{path} does not exist; give a .db3 or .bag recording, or depth PNGs")
    if path.is_dir() or path.suffix.lower() == ".png":
        return png.read_png_frames(path, intrinsics, fps)
    if path.suffix in realsense.RECORDING_SUFFIXES:
        frames = realsense.read_recorded_frames(path)
        return (replace(frame, intrinsics=intrinsics or frame.intrinsics) for frame in frames)
    raise InputError(f"{path} is not a .db3 or .bag recording, a PNG or a directory of PNGs")


def _play_in_real_time(frames: Iterator[DepthFrame]) -> Iterator[DepthFrame]:
    """Shift the timestamps onto the monotonic clock, and yield each frame when it is due."""
    clock_offset = None
    for frame in frames:
        if clock_offset is None:
            clock_offset = time.monotonic() - frame.time
        time.sleep(max(0.0, frame.time + clock_offset - time.monotonic()))
        yield replace(frame, time=frame.time + clock_offset)
