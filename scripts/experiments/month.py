"""Measure a hub's memory and disk usage over 30 days of the simulated checkpoint at 1 Hz.

One simulated day is replayed for every day, as fast as the hub finalizes its periods. Set
OPENBLAS_NUM_THREADS=1, as `floorflow-hub serve` does.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from floorflow_common import protocol
from floorflow_hub.application import open_hub
from floorflow_hub.core.settings import CountingLine, HubSettings, QueueRegion, Region, SiteSettings
from floorflow_hub.inputs.nodes.server import NodeMessage
from floorflow_hub.storage import database
from floorflow_sim.harness.deliveries import build_utc_delivery
from floorflow_sim.harness.node_cluster import build_enrolled_nodes
from floorflow_sim.scenarios.checkpoint import (
    AREA_OUTLINE,
    CAMERA_RIGS,
    EXIT_LINE,
    QUEUE_OUTLINE,
    SECONDS_PER_DAY,
    ZONE_OUTLINES,
    CheckpointScenario,
)
from floorflow_sim.sensors.ideal_detector import (
    compute_rig_visibility_mask,
    simulate_frame_detections,
)

BATCH_SECONDS = 1800


def main() -> None:
    """Print the memory and database size after each day, and the size extrapolated to a year."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=30, choices=range(2, 31))
    day_count = parser.parse_args().days
    rng = np.random.default_rng(0)
    tracks = CheckpointScenario(1).simulate_tracks(0, SECONDS_PER_DAY)
    frame_times = np.arange(SECONDS_PER_DAY, dtype=float)
    packed_masks = {
        name: protocol.pack_visibility_mask(compute_rig_visibility_mask(rig))
        for name, rig in CAMERA_RIGS.items()
    }
    packed_positions = {
        name: [
            protocol.pack_positions(positions)
            for positions in simulate_frame_detections(rig, tracks, frame_times, rng)
        ]
        for name, rig in CAMERA_RIGS.items()
    }
    origin_timestamp = int(time.time() - day_count * SECONDS_PER_DAY - 600) // 300 * 300

    def build_message(name: str, batch_start: int) -> NodeMessage:
        """Build camera `name`'s delivery of the batch that starts `batch_start` seconds in."""
        frames = [
            protocol.DetectionFrame(
                second, origin_timestamp + second, packed_positions[name][second % SECONDS_PER_DAY]
            )
            for second in range(batch_start, batch_start + BATCH_SECONDS)
        ]
        batch = protocol.FrameBatch("boot", name, packed_masks[name], None, frames)
        delivery = build_utc_delivery([batch], time.time())
        return NodeMessage(b"", name, protocol.encode_message(delivery))

    hub_process = psutil.Process()
    database_megabytes = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        settings = SiteSettings(
            hub=HubSettings("tcp://127.0.0.1:*", web_port=0),
            area=(Region("X-ray queue", AREA_OUTLINE),),
            zone=tuple(Region(name, outline) for name, outline in ZONE_OUTLINES.items()),
            line=(CountingLine("exit", EXIT_LINE),),
            queue=(QueueRegion("X-ray", QUEUE_OUTLINE, EXIT_LINE),),
            node=build_enrolled_nodes(directory, CAMERA_RIGS),
        )
        database_path = directory / settings.hub.data / database.DATABASE_FILE_NAME
        with open_hub(settings, directory, "simulated centroids") as hub:
            for batch_start in range(0, day_count * SECONDS_PER_DAY, BATCH_SECONDS):
                hub.process_messages([build_message(name, batch_start) for name in CAMERA_RIGS])
                hub.run_iteration()
                is_end_of_day = (batch_start + BATCH_SECONDS) % SECONDS_PER_DAY == 0
                # In the first half day, the analysis learns the zones that later periods use.
                must_await_analysis = is_end_of_day or batch_start < SECONDS_PER_DAY / 2
                while hub.is_busy or (must_await_analysis and not hub.is_idle):
                    hub.run_iteration()
                if is_end_of_day:
                    hub_megabytes, *child_megabytes = (
                        process.memory_info().rss / 1e6
                        for process in (hub_process, *hub_process.children())
                    )
                    database_megabytes.append(database_path.stat().st_size / 1e6)
                    print(
                        f"Day {len(database_megabytes)}: hub {hub_megabytes:.0f} MB, "
                        f"analysis {max(child_megabytes):.0f} MB, "
                        f"database {database_megabytes[-1]:.1f} MB",
                        flush=True,
                    )
    growth_megabytes = database_megabytes[-1] - database_megabytes[0]
    year_megabytes = database_megabytes[0] + 364 * growth_megabytes / (day_count - 1)
    print(
        f"A year: {year_megabytes:.0f} MB, "
        f"and {(1 + settings.keep.backups) * year_megabytes:.0f} with its backups"
    )


if __name__ == "__main__":
    main()
