"""A hub's pipeline and its nodes' spools in simulated time, without sockets or processes."""

from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from floorflow_common import protocol
from floorflow_hub.application import open_pipeline
from floorflow_hub.core.settings import (
    CountingLine,
    QueueRegion,
    Region,
    SiteCameraSettings,
    SiteNodeSettings,
    SiteSettings,
)
from floorflow_sim.scenarios import lanes

from .deliveries import build_utc_delivery, commit_delivery
from .lane_site import build_rectangle
from .simulated_clock import SimulatedClock

FPS = 2
WALKER_FRACTION = 0.4
ROOM_SPACING_METERS = 100.0
# The room and the column of each node's one camera. Each room is a camera group.
NODE_POSITIONS = {"a0": (0, 0), "a1": (0, 1), "a2": (0, 2), "b0": (1, 0), "b1": (1, 1)}
# Each table's result columns, after its name, start and period.
RESULT_QUERIES = {
    "periods": "SELECT area, start, period, people, coverage, arrivals, peak, grid, occupied,"
    " observed FROM periods JOIN series ON id = series",
    **{table: f"SELECT * FROM {table}" for table in ("lines", "zones", "queues")},
}


def build_node_settings(node_name: str) -> SiteNodeSettings:
    """Return the settings of a node in NODE_POSITIONS."""
    room, column = NODE_POSITIONS[node_name]
    spacing = lanes.CAMERA_SPACING_METERS
    camera = SiteCameraSettings(
        "c", spacing * (column + 0.5), ROOM_SPACING_METERS * room + spacing / 2, 90
    )
    return SiteNodeSettings(node_name, f"{room}{column}" * 32, (camera,))


def build_two_room_settings(period_seconds: int) -> SiteSettings:
    """Return two distant rooms with a line, a zone and a queue each, and an area over both."""
    lines, zones, queues, areas = [], [], [], []
    for name, south in (("a", 0.0), ("b", ROOM_SPACING_METERS)):
        north = south + lanes.CAMERA_SPACING_METERS
        outline = build_rectangle(2, 10, south, north)
        lines.append(CountingLine(f"door {name}", ((6, north), (6, south))))
        zones.append(Region(f"zone {name}", build_rectangle(4, 8, south, north)))
        queues.append(QueueRegion(f"queue {name}", outline, (outline[1], outline[2])))
        areas.append(Region(f"room {name}", build_rectangle(0, 18, south, north)))
    return SiteSettings(
        period=period_seconds,
        area=(*areas, Region("site", build_rectangle(0, 18, 0, north))),
        line=tuple(lines),
        zone=tuple(zones),
        queue=tuple(queues),
        node=tuple(map(build_node_settings, NODE_POSITIONS)),
    )


def simulate_frames(node_name: str, start: float, end: float) -> list[protocol.DetectionFrame]:
    """Return the frames that a node in NODE_POSITIONS captures between two UTC times."""
    column = NODE_POSITIONS[node_name][1]
    return [
        protocol.DetectionFrame(
            n, n / FPS, lanes.simulate_packed_detections(n / FPS, column, WALKER_FRACTION)
        )
        for n in range(int(start * FPS), int(end * FPS))
    ]


class PipelineSite(ExitStack):
    """A pipeline that can be restarted, and the frames that each node has not yet delivered."""

    def __init__(self, directory: Path, settings: SiteSettings, clock: SimulatedClock) -> None:
        super().__init__()
        self.directory = directory
        self.settings = settings
        self.clock = clock
        self.spools: dict[str, list[protocol.DetectionFrame]] = defaultdict(list)  # By node key.
        self.restart_pipeline()

    def restart_pipeline(self) -> None:
        """Reopen the pipeline, and lose whatever it has not committed."""
        self.close()
        self.pipeline = self.enter_context(
            open_pipeline(self.settings, self.directory, "simulated centroids", self.clock)
        )

    def apply_settings(self, settings: SiteSettings) -> None:
        self.settings = settings
        self.pipeline.apply_settings(settings)

    def deliver_frames(
        self,
        node: SiteNodeSettings,
        max_frame_count: int | None = None,
        *,
        is_receipt_lost: bool = False,
    ) -> None:
        """Commit the node's oldest frames. With a backlog, its newest go ahead as live frames."""
        spool = self.spools[node.key]
        frames = spool[:max_frame_count]
        if not frames:
            return
        batch = protocol.FrameBatch("boot", "c", lanes.PACKED_VISIBILITY_MASK, None, frames)
        delivery = build_utc_delivery([batch], self.clock.utc_time)
        if live_frames := spool[len(frames) :][-FPS:]:
            live_batch = msgspec.structs.replace(batch, frames=live_frames)
            delivery = msgspec.structs.replace(delivery, live=[live_batch])
        if commit_delivery(self.pipeline, node.name, delivery).committed and not is_receipt_lost:
            del spool[: len(frames)]

    def load_results(self) -> dict[str, set[tuple[Any, ...]]]:
        """Return the stored maps, counts and waits, by table."""
        database = self.pipeline.database
        return {table: set(database.execute(query)) for table, query in RESULT_QUERIES.items()}
