"""Rendered frames fed through the RealSense SDK, as recordings or as the `still:` source."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from floorflow_common.array_types import UInt16Array
from floorflow_edge.sources.frame import DepthFrame
from floorflow_edge.sources.grabber_process import GRABBER_SCRIPT, read_frames
from floorflow_sim.rendering.ray_caster import CameraRig

from . import emulated_grabber


class RealSenseEmulator(emulated_grabber.SoftwareDevice):
    """A software device in this process, which therefore requires pyrealsense2."""

    def __init__(self, rig: CameraRig, fps: int = 15, meters_per_unit: float = 0.001) -> None:
        import pyrealsense2  # `stream_still_frames` must load it only in the grabber process.

        super().__init__(pyrealsense2, rig.resolution, rig.intrinsics, fps, meters_per_unit)

    def record_frames(self, path: Path, depth_images: Iterable[UInt16Array]) -> Path:
        """Write `depth_images` to an SDK recording at `path`, and return `path`."""
        recorder = self._rs.recorder(str(path), self.device)
        self.sensor.open(self.profile)
        self.sensor.start(lambda _: None)
        for frame_number, depth in enumerate(depth_images, 1):
            self.push_frame(depth, frame_number)
            time.sleep(0.01)  # The recorder's thread drops frames that arrive too fast.
        self.sensor.stop()
        self.sensor.close()
        del recorder
        return path


def stream_still_frames(path: str, fps: int, *, usb_type: str = "3.2") -> Iterator[DepthFrame]:
    """Stream the source `still:FILE.npy`: one image, repeated through the grabber and the SDK.

    The node's load equals that of a real camera, except for USB. A recording's load is higher,
    because it has to be decompressed.
    """
    depth = np.load(path).astype(np.uint16)
    rig = CameraRig(0, 0, resolution=depth.shape[::-1])
    request = {
        "command": "stream",
        "serial": None,
        "fps": fps,
        "size": rig.resolution,
        "intrinsics": [float(value) for value in rig.intrinsics],
        "usb_type": usb_type,
    }
    return read_frames(request, depth.tobytes(), (emulated_grabber.__file__, *GRABBER_SCRIPT))
