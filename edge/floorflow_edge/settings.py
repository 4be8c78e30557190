"""The schemas of node.toml and of board profiles."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from floorflow_common import settings_file
from floorflow_common.settings_file import (
    MAX_CAMERAS_PER_NODE,
    DeviceName,
    HexKey,
    SettingsSection,
    TcpAddress,
    validate_unique,
)

MIN_MOUNT_HEIGHT_METERS = 1.5
MAX_MOUNT_HEIGHT_METERS = 6.5

Pixels = Annotated[float, msgspec.Meta(gt=0, le=1e5)]
FrameRate = Annotated[int, msgspec.Meta(ge=1, le=90)]
ThreadCount = Annotated[int, msgspec.Meta(ge=1, le=64)]
ExecutionProvider = Literal["cpu", "cuda", "openvino", "tensorrt"]


class MountSettings(SettingsSection, frozen=True):
    """A known camera pose, which replaces floor estimation. Units are meters and degrees."""

    height: Annotated[float, msgspec.Meta(ge=MIN_MOUNT_HEIGHT_METERS, le=MAX_MOUNT_HEIGHT_METERS)]
    tilt: Annotated[float, msgspec.Meta(ge=5, le=110)]
    roll: Annotated[float, msgspec.Meta(ge=-180, le=180)] = 0


class CameraSettings(SettingsSection, frozen=True):
    """One [[camera]] table of node.toml."""

    name: DeviceName
    source: str = "realsense"
    fps: FrameRate = 15
    intrinsics: tuple[Pixels, Pixels, Pixels, Pixels] | None = None
    mount: MountSettings | None = None

    @property
    def is_live(self) -> bool:
        """Whether `source` is a RealSense device, as opposed to a file or a plug-in."""
        return self.source.partition(":")[0] == "realsense"


class NodeSettings(SettingsSection, frozen=True):
    """The top level of node.toml."""

    hub: TcpAddress
    hub_key: HexKey
    camera: Annotated[
        tuple[CameraSettings, ...], msgspec.Meta(min_length=1, max_length=MAX_CAMERAS_PER_NODE)
    ]
    data: str = "node-data"
    spool_hours: Annotated[float, msgspec.Meta(gt=0, le=24 * 30)] = 24
    model: str = "net"
    provider: ExecutionProvider = "cpu"
    threads: ThreadCount = 1

    def __post_init__(self) -> None:
        validate_unique("camera name", [camera.name for camera in self.camera])


class BoardProfile(SettingsSection, frozen=True):
    """The initial settings that `enroll --board` applies for one type of hardware."""

    provider: ExecutionProvider = "cpu"
    threads: ThreadCount = 1
    fps: FrameRate = 15


def load_node_settings(path: Path) -> NodeSettings:
    """Read and validate the node.toml at `path`."""
    return settings_file.load_settings(path, NodeSettings)
