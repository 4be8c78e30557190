"""Benchmarks of `floorflow-edge detect`, and of the commands whose workload does not scale."""

from collections.abc import Iterator
from pathlib import Path

import peers
from PIL import Image

from floorflow_sim.scenarios.checkpoint import CAMERA_RIGS
from floorflow_sim.sensors.rendered_camera import render_depth_frames

from .measure import REPEAT_COUNT, BenchmarkResult, add_peer_timing, time_command

WORKLOAD = "100 rendered frames of the checkpoint's peak"
PEAK_START_SECONDS = 7 * 3600
CAMERA_NAME = "south-2"


def benchmark_node(directory: Path, scale: float) -> Iterator[BenchmarkResult]:
    """Time `detect` against the baseline and, up to scale 1, `--help`, `init` and the demo."""
    frame_directory = directory / "frames"
    frame_directory.mkdir()
    end_seconds = PEAK_START_SECONDS + round(20 * scale)
    for i, (_, depth) in enumerate(
        render_depth_frames(CAMERA_NAME, PEAK_START_SECONDS, end_seconds, 5)
    ):
        Image.fromarray(depth).save(frame_directory / f"{i:05}.png", compress_level=1)
    rig = CAMERA_RIGS[CAMERA_NAME]
    options = "--out", "people.csv", "--intrinsics", ",".join(map(str, rig.intrinsics))
    yield add_peer_timing(
        time_command(directory, "floorflow-edge detect", frame_directory, *options),
        "NumPy and SciPy, told the floor",
        peers.run_baseline_detector,
        str(frame_directory),
        rig.ray_matrix.tolist(),
        rig.height,
        depth.shape,
    )
    if scale > 1:
        return
    for program in ("floorflow-edge", "floorflow-hub", "floorflow-demo"):
        # The names are equal, so the results sort by time and the middle one is the median.
        results = sorted(time_command(directory, f"{program} --help") for _ in range(REPEAT_COUNT))
        yield results[REPEAT_COUNT // 2]
    yield time_command(directory, "floorflow-hub init")
    yield time_command(directory, "floorflow-demo --no-serve")
