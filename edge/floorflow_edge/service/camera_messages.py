"""The messages that a camera process sends to its supervisor."""

from typing import NamedTuple

from floorflow_common import protocol
from floorflow_edge.settings import ExecutionProvider


class CameraStartupInfo(NamedTuple):
    """Sent each time that a camera's floor plane is established, before its first results."""

    mount_description: str
    provider: ExecutionProvider  # The one in use, which may differ from the configured one.
    has_slow_usb: bool
    startup_frame_count: int  # The startup frames are a subsample of the camera's frames.
    seconds_per_frame: float  # The median detection time over the startup frames.


class FrameResult(NamedTuple):
    """The result of processing one depth frame, in the protocol's packed formats."""

    time: float
    visibility_mask: bytes
    fault: protocol.CameraFault | None
    packed_positions: bytes
