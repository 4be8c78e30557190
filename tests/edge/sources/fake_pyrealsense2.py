"""A fake SDK for what a software device cannot show: hardware resets, and hangs.

Its one camera never delivers a frame. Calls are appended to the file that FAKE_SDK_LOG names.
"""

import ctypes
import os
from pathlib import Path
from unittest.mock import MagicMock

__version__ = "fake"
camera_info = MagicMock()
format = MagicMock()
option = MagicMock()
stream = MagicMock()


def log_call(name):
    """Append `name` and the process ID to the log."""
    with Path(os.environ["FAKE_SDK_LOG"]).open("a") as file:
        file.write(f"{name} {os.getpid()}\n")


def open_sensor(profile):
    """Raise the message in FAKE_SDK_ERROR, or block forever if it is "hang"."""
    log_call("open")
    if os.environ["FAKE_SDK_ERROR"] == "hang":
        ctypes.PyDLL(None).pause()  # PyDLL keeps the GIL, so no Python code can run.
    raise RuntimeError(os.environ["FAKE_SDK_ERROR"])


def context(settings):
    """Replace `rs.context`: return a context with one depth camera."""
    profile = MagicMock()
    profile.stream_type.return_value = stream.depth
    profile.format.return_value = format.z16
    profile.fps.return_value = 15
    profile.as_video_stream_profile().width.return_value = 848
    sensor = MagicMock(open=open_sensor, get_stream_profiles=lambda: [profile])
    device = MagicMock(
        get_info=lambda field: "3",
        hardware_reset=lambda: log_call("reset"),
        is_update_device=lambda: False,
        query_sensors=lambda: [sensor],
    )
    return MagicMock(query_devices=lambda: [device])
