"""A frame grabber whose camera is a RealSense SDK software device that repeats one image.

It runs as a script under the grabber's interpreter, which may be Python 3.10, with the path of the
grabber's script as its argument. It imports only the standard library, so that its memory use
matches the real grabber's.
"""

import itertools
import runpy
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any


class SoftwareDevice:
    """An `rs.software_device` with one Z16 stream. `resolution` is (width, height) in pixels."""

    def __init__(
        self,
        rs: Any,
        resolution: Sequence[int],
        intrinsics: Sequence[float],
        fps: int,
        meters_per_unit: float,
    ) -> None:
        self._rs = rs
        self._fps = fps
        self._meters_per_unit = meters_per_unit
        self._stride_bytes = 2 * resolution[0]
        self.device = rs.software_device()
        self.sensor = self.device.add_sensor("Depth")
        rs_intrinsics = rs.intrinsics()
        rs_intrinsics.width, rs_intrinsics.height = resolution
        rs_intrinsics.fx, rs_intrinsics.fy, rs_intrinsics.ppx, rs_intrinsics.ppy = intrinsics
        stream = rs.video_stream()
        stream.type = rs.stream.depth
        stream.fmt = rs.format.z16
        stream.bpp = 2
        stream.width, stream.height = resolution
        stream.fps = fps
        stream.intrinsics = rs_intrinsics
        stream.uid = 1
        self.profile = self.sensor.add_video_stream(stream)
        self.sensor.add_read_only_option(rs.option.depth_units, meters_per_unit)

    def push_frame(self, pixels: Any, frame_number: int) -> None:
        """Deliver `pixels`, a buffer of uint16 depth values, to the open stream."""
        frame = self._rs.software_video_frame()
        frame.pixels = pixels
        frame.bpp = 2
        frame.stride = self._stride_bytes
        frame.timestamp = 1000 * frame_number / self._fps
        frame.frame_number = frame_number
        frame.domain = self._rs.timestamp_domain.hardware_clock
        frame.depth_units = self._meters_per_unit
        frame.profile = self.profile.as_video_stream_profile()
        self.sensor.on_video_frame(frame)

    def repeat_frame(self, pixels: Any) -> None:
        """Deliver `pixels` at the frame rate whenever the stream is open. Never returns."""
        for frame_number in itertools.count(1):
            time.sleep(-time.monotonic() % (1 / self._fps))
            if self.sensor.get_active_streams():
                self.push_frame(pixels, frame_number)


def create_devices(rs: Any, request: dict[str, Any], pixels: bytes) -> list[Any]:
    """Return one software device for the grabber, and start a thread that feeds it `pixels`."""
    camera = SoftwareDevice(rs, request["size"], request["intrinsics"], request["fps"], 0.001)
    camera.device.register_info(rs.camera_info.serial_number, "0")
    camera.device.register_info(rs.camera_info.usb_type_descriptor, request["usb_type"])
    threading.Thread(target=camera.repeat_frame, args=[pixels], daemon=True).start()
    return [camera.device]


if __name__ == "__main__":
    runpy.run_path(sys.argv[1])["main"](create_devices)
