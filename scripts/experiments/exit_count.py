#!/usr/bin/env python3
"""Count the checkpoint's exit end to end: rendered depth, node processes, hub and database.

    .venv/bin/python scripts/experiments/exit_count.py

Only the cameras that cover a line are rendered. The peak case has a second line, where the
cameras' views overlap.
"""

import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import shapely

from floorflow_hub.application import open_hub
from floorflow_hub.core.settings import CountingLine, HubSettings, SiteSettings
from floorflow_hub.storage.database import open_hub_database
from floorflow_sim.harness.node_cluster import (
    build_enrolled_nodes,
    run_node_processes,
    wait_for_frames,
)
from floorflow_sim.scenarios.checkpoint import (
    CAMERA_RIGS,
    EXIT_LINE,
    SECONDS_PER_DAY,
    CheckpointScenario,
)
from floorflow_sim.sensors import rendered_camera
from floorflow_sim.sensors.ideal_detector import compute_rig_visible_region

FPS = 5
LEAD_IN_SECONDS = 20  # The nodes start this long before the counted interval.
EXIT_COUNTING_LINE = CountingLine("exit", EXIT_LINE)
# The start and duration in seconds, and the lines.
CASES = {
    "light afternoon": (14 * 3600, 1800, (EXIT_COUNTING_LINE,)),
    "light evening": (20 * 3600, 2700, (EXIT_COUNTING_LINE,)),
    "peak": (18 * 3600, 900, (EXIT_COUNTING_LINE, CountingLine("middle", ((10, 4), (10, 6))))),
}


def count_true_crossings(line: CountingLine, start: int, end: int) -> int:
    """Return the true net crossings towards -x in [start, end). `line` must point along +y."""
    (line_x, min_y), (_, max_y) = line.ends
    tracks = CheckpointScenario(1).simulate_tracks(
        start - LEAD_IN_SECONDS - rendered_camera.WARMUP_SECONDS, end + 5, FPS
    )
    order = np.lexsort((tracks.times, tracks.track_ids))
    step_times = tracks.times[order][1:]
    x, y = tracks.positions[order].T
    is_counted_step = (
        (np.diff(tracks.track_ids[order]) == 0)
        & (y[1:] > min_y)
        & (y[1:] < max_y)
        & (step_times >= start - 0.5)
        & (step_times < end - 0.5)
    )
    return int(np.diff((x < line_x).astype(int))[is_counted_step].sum())


def run_case(case_name: str, start: int, duration: int, lines: tuple[CountingLine, ...]) -> None:
    """Print the stored and true counts of `lines`, over `duration` seconds from `start`."""
    origin_timestamp = (int(time.time()) // SECONDS_PER_DAY - 1) * SECONDS_PER_DAY
    line_geometry = shapely.multilinestrings([line.ends for line in lines])
    camera_names = [
        name
        for name, rig in CAMERA_RIGS.items()
        if compute_rig_visible_region(rig).intersects(line_geometry)
    ]
    sources = {
        name: rendered_camera.format_source_uri(
            name, origin_timestamp, start - LEAD_IN_SECONDS, start + duration + 2
        )
        for name in camera_names
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        settings = SiteSettings(
            hub=HubSettings("tcp://127.0.0.1:*", web_port=0),
            line=lines,
            node=build_enrolled_nodes(directory, camera_names),
        )
        with (
            open_hub(settings, directory) as hub,
            run_node_processes(hub, directory, sources, FPS) as nodes,
        ):
            wait_for_frames(hub, nodes, (LEAD_IN_SECONDS + duration - 1) * FPS, threading.Event())
            while any(node.poll() is None for node in nodes) or not hub.is_idle:
                hub.run_iteration()
        with open_hub_database(directory / settings.hub.data, is_writable=False) as database:
            for line in lines:
                inward_count, outward_count = database.execute(
                    "SELECT sum(inward), sum(outward) FROM lines WHERE name = ? AND start >= ?",
                    [line.name, origin_timestamp + start],
                ).fetchone()
                true_count = count_true_crossings(line, start, start + duration)
                print(
                    f"{case_name}, {line.name}: {inward_count} in, {outward_count} out; "
                    f"truly {true_count} net, by {camera_names}"
                )


if __name__ == "__main__":
    for case_name, arguments in CASES.items():
        run_case(case_name, *arguments)
