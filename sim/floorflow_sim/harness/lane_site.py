"""Site settings of any size for the `lanes` scenario: rooms of up to 32 single-camera nodes."""

import math
from pathlib import Path

from floorflow_common import keys
from floorflow_hub.core.settings import (
    CountingLine,
    HubSettings,
    PlanPosition,
    QueueRegion,
    Region,
    SiteCameraSettings,
    SiteNodeSettings,
    SiteSettings,
)
from floorflow_sim.scenarios.lanes import CAMERA_SPACING_METERS

CAMERAS_PER_ROW = 8
MAX_CAMERAS_PER_ROOM = 4 * CAMERAS_PER_ROW
ROOM_SPACING_METERS = 40.0


def build_lane_settings(
    key_directory: Path,
    camera_count: int,
    period_seconds: int,
    listen_address: str = "tcp://127.0.0.1:*",
) -> SiteSettings:
    """Build settings with two lines, two zones and a queue per room.

    The nodes are named n0, n1 and so on. Their keys are created under `key_directory`.
    """
    nodes, areas, lines, zones, queues = [], [], [], [], []
    for room, first_index in enumerate(range(0, camera_count, MAX_CAMERAS_PER_ROOM)):
        room_camera_count = min(camera_count - first_index, MAX_CAMERAS_PER_ROOM)
        south = ROOM_SPACING_METERS * room
        for i in range(room_camera_count):
            camera = SiteCameraSettings(
                "c",
                CAMERA_SPACING_METERS * (i % CAMERAS_PER_ROW + 0.5),
                south + CAMERA_SPACING_METERS * (i // CAMERAS_PER_ROW + 0.5),
                90,
            )
            name = f"n{first_index + i}"
            nodes.append(
                SiteNodeSettings(name, keys.load_public_key(key_directory / name), (camera,))
            )
        width = CAMERA_SPACING_METERS * min(room_camera_count, CAMERAS_PER_ROW)
        north = south + CAMERA_SPACING_METERS * math.ceil(room_camera_count / CAMERAS_PER_ROW)
        areas.append(Region(f"room {room}", build_rectangle(0, width, south, north)))
        for i, x in enumerate((width / 3, width / 2)):
            lines.append(CountingLine(f"line {room}.{i}", ((x, north), (x, south))))
            zones.append(Region(f"zone {room}.{i}", build_rectangle(x, x + 3, south, north)))
        outline = build_rectangle(width / 4, 3 * width / 4, south, north)
        queues.append(QueueRegion(f"queue {room}", outline, (outline[1], outline[2])))
    return SiteSettings(
        name="Simulated lanes",
        period=period_seconds,
        hub=HubSettings(listen_address, web_port=0),
        area=tuple(areas),
        line=tuple(lines),
        zone=tuple(zones),
        queue=tuple(queues),
        node=tuple(nodes),
    )


def build_rectangle(
    west: float, east: float, south: float, north: float
) -> tuple[PlanPosition, ...]:
    """Return the corners, counterclockwise from the southwest."""
    return (west, south), (east, south), (east, north), (west, north)
