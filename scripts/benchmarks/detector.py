#!/usr/bin/env python3
"""Time the detector against a NumPy and SciPy baseline, and measure a running node.

    .venv/bin/python scripts/benchmarks/detector.py [--no-node]

The frames are rendered at 848x480. The node receives them in real time from the RealSense SDK,
through its frame grabber.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

# Limit BLAS to one thread. It reads these variables when NumPy is imported.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import numpy as np
import psutil
from peers import build_baseline_detector

from floorflow_common import keys, settings_file
from floorflow_edge.settings import CameraSettings, NodeSettings
from floorflow_edge.vision.detection.detector import PersonDetector
from floorflow_hub.application import open_hub
from floorflow_hub.core.settings import (
    HubSettings,
    SiteCameraSettings,
    SiteNodeSettings,
    SiteSettings,
)
from floorflow_sim.rendering.people import generate_primitive_person
from floorflow_sim.rendering.rooms import RenderedRoom, generate_room

RESOLUTION = 848, 480
ROOM_COUNT = 40
REPEAT_COUNT = 9
NODE_WARMUP_SECONDS = 10
NODE_MEASUREMENT_SECONDS = 20


def generate_rooms(density: float | None) -> Iterator[RenderedRoom]:
    """Return an infinite sequence of rooms that are rendered at RESOLUTION and show a head."""
    rng = np.random.default_rng(0)
    person_models = [generate_primitive_person(rng) for _ in range(100)]
    rooms = (generate_room(seed, person_models, density=density) for seed in itertools.count())
    return (
        room for room in rooms if room.rig.resolution == RESOLUTION and room.is_head_visible.any()
    )


def measure_median_milliseconds(function: Callable[[], object]) -> float:
    """Return the median elapsed time of REPEAT_COUNT calls of `function`."""
    durations = []
    for _ in range(REPEAT_COUNT):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return 1000 * float(np.median(durations))


def time_room(room: RenderedRoom, detectors: list[PersonDetector]) -> list[float]:
    """Return the milliseconds per frame of each of `detectors`, and then of the baseline."""
    milliseconds = [
        measure_median_milliseconds(
            partial(detector.detect_people, room.frame, room.rig.floor_plane)
        )
        for detector in detectors
    ]
    baseline = build_baseline_detector(room.rig.ray_matrix, room.rig.height, room.frame.depth.shape)
    return [*milliseconds, measure_median_milliseconds(partial(baseline, room.frame.depth))]


def benchmark_detectors() -> None:
    """Print the mean time per frame of both models and the baseline, at two crowd densities."""
    detectors = [PersonDetector("net"), PersonDetector("trees")]
    for title, density in (("furnished rooms", None), ("3 people a square metre", 3.0)):
        rooms = itertools.islice(generate_rooms(density), ROOM_COUNT)
        net_ms, trees_ms, baseline_ms = np.transpose([time_room(room, detectors) for room in rooms])
        print(
            f"{title}: net {net_ms.mean():.2f} ms (slowest room {net_ms.max():.2f}), "
            f"trees {trees_ms.mean():.2f} ms, NumPy and SciPy {baseline_ms.mean():.1f} ms; "
            f"{baseline_ms.mean() / net_ms.mean():.1f}x (least {(baseline_ms / net_ms).min():.1f}x)"
        )


def benchmark_node(directory: Path, camera_count: int) -> None:
    """Print the CPU load and memory of a node whose cameras all stream `directory`/crowd.npy."""
    camera_names = [f"c{i}" for i in range(camera_count)]
    site_node = SiteNodeSettings(
        "node",
        keys.load_public_key(directory / "node-data"),
        tuple(SiteCameraSettings(name, 0, 0, 90) for name in camera_names),
    )
    with open_hub(
        SiteSettings(hub=HubSettings("tcp://127.0.0.1:*", web_port=0), node=(site_node,)), directory
    ) as hub:
        node_settings = NodeSettings(
            hub.node_server.address,
            keys.load_public_key(directory / HubSettings().data),
            tuple(CameraSettings(name, f"still:{directory}/crowd.npy") for name in camera_names),
        )
        config_name = f"{camera_count}.toml"
        settings_file.create_settings_file(directory / config_name, node_settings)
        command = [sys.executable, "-m", "floorflow_edge", "run", "--config", config_name]
        node_process = psutil.Popen(command, cwd=directory, stderr=subprocess.DEVNULL)
        totals = []  # (CPU seconds, received frames) at the end of each phase
        for phase_seconds in (NODE_WARMUP_SECONDS, NODE_MEASUREMENT_SECONDS):
            deadline = time.monotonic() + phase_seconds
            while time.monotonic() < deadline:
                hub.run_iteration()
            processes = [node_process, *node_process.children(recursive=True)]
            cpu_seconds = sum(sum(process.cpu_times()[:2]) for process in processes)
            totals.append((cpu_seconds, hub.pipeline.receiver.health.received_frame_counts.total()))
        private_bytes = sum(
            memory.rss - memory.shared for memory in map(psutil.Process.memory_info, processes)
        )
        library_bytes = Counter[str]()
        for process in processes:  # The union counts each library once, at its largest size.
            library_bytes |= Counter(
                {mapping.path: mapping.rss - mapping.anonymous for mapping in process.memory_maps()}
            )
        node_process.terminate()
        node_process.wait()
    cpu_fraction, total_fps = np.diff(totals, axis=0)[0] / NODE_MEASUREMENT_SECONDS
    print(
        f"node, {camera_count} camera(s) at {total_fps / camera_count:.1f} fps: "
        f"{cpu_fraction:.1%} of a core, {private_bytes / 1e6:.0f} MB of its own "
        f"and {library_bytes.total() / 1e6:.0f} MB of libraries"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--no-node", action="store_true")
    options = parser.parse_args()
    benchmark_detectors()
    if not options.no_node:
        with tempfile.TemporaryDirectory() as temporary_directory:
            room = next(room for room in generate_rooms(1.0) if room.is_head_visible.sum() > 30)
            np.save(Path(temporary_directory, "crowd.npy"), room.frame.depth)
            for camera_count in (1, 3):
                benchmark_node(Path(temporary_directory), camera_count)
