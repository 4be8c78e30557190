"""Benchmarks of the public Python API."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import peers

from floorflow_common.array_types import Float64Array
from floorflow_hub.patterns import discover, self_expression
from floorflow_hub.predictor import Predictor
from floorflow_sim.evaluation.valence import write_tracks_csv
from floorflow_sim.scenarios.hall import simulate_hall
from floorflow_sim.scenarios.station import simulate_station

from .measure import (
    BenchmarkResult,
    measure_median_seconds,
    read_peak_megabytes,
    reset_peak_memory,
    time_command,
)

WORKLOAD = "576 maps of 1,600 cells, or 1,000 people at 5 Hz"
FRAME_COUNT = 300
PHASE_STEP_FRAMES = 37  # Staggers the people who replay the same track.


def benchmark_functions(directory: Path, scale: float) -> Iterator[BenchmarkResult]:
    """Run each benchmark in a new process, so that its peak memory excludes the others'."""
    for benchmark in (_benchmark_solver, _benchmark_discovery, _benchmark_predictor):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            yield from pool.submit(benchmark, directory, scale).result()


def _time_function(
    name: str, function: Callable[[], object], repeat_count: int = 3
) -> BenchmarkResult:
    """Measure the median time of `function`, and this process's peak memory during the calls."""
    reset_peak_memory(os.getpid())
    return BenchmarkResult(
        f"`{name}`",
        measure_median_seconds(function, repeat_count),
        read_peak_megabytes(os.getpid()),
    )


def _simulate_maps(scale: float) -> Float64Array:
    """Simulate the hall's occupancy maps, shape (576 * scale, 1600)."""
    return simulate_hall(
        1, period_count=round(576 * scale), outlier_fraction=0.12, arrival_rate_ratio=4
    ).maps


def _benchmark_solver(_: Path, scale: float) -> list[BenchmarkResult]:
    """Time `self_expression` against HiGHS, which is credited with a linear parallel speedup."""
    maps = _simulate_maps(scale)
    result = _time_function("self_expression", lambda: self_expression(maps))
    highs_seconds = peers.estimate_highs_seconds(maps) / len(os.sched_getaffinity(0))
    return [result._replace(peer_timing=("HiGHS, as if on every core", highs_seconds))]


def _benchmark_discovery(_: Path, scale: float) -> list[BenchmarkResult]:
    """Time `discover` against HDBSCAN."""
    maps = _simulate_maps(scale)
    result = _time_function("discover", lambda: discover(maps))
    peers.fit_hdbscan(maps[:20])  # Import scikit-learn.
    hdbscan_seconds = measure_median_seconds(lambda: peers.fit_hdbscan(maps), 1)
    return [result._replace(peer_timing=("HDBSCAN", hdbscan_seconds))]


def _benchmark_predictor(directory: Path, scale: float) -> list[BenchmarkResult]:
    """Time loading a `Predictor` that is trained on the station, and updating it with one frame.

    Each person replays a random track of the station in a loop, with a new id for each lap.
    """
    tracks = simulate_station(0).tracks
    person_count = round(1000 * scale)
    path = write_tracks_csv(tracks, directory / "station.csv")
    time_command(directory, "floorflow-hub behaviour", path, "--out", ".")
    order = np.argsort(tracks.track_ids, kind="stable")
    _, first_rows, row_counts = np.unique(
        tracks.track_ids[order], return_index=True, return_counts=True
    )
    track_indices = np.random.default_rng(0).integers(len(first_rows), size=person_count)
    frames = []  # The arguments of `Predictor.update`.
    for i in range(FRAME_COUNT):
        laps, row_offsets = np.divmod(
            np.arange(person_count) * PHASE_STEP_FRAMES + i, row_counts[track_indices]
        )
        positions = tracks.positions[order[first_rows[track_indices] + row_offsets]]
        frames.append((i / 5, laps * person_count + np.arange(person_count), positions))
    predictor = Predictor(directory)
    frame_iterator = iter(frames)
    return [
        _time_function("Predictor", lambda: Predictor(directory)),
        _time_function(
            "Predictor.update", lambda: predictor.update(*next(frame_iterator)), FRAME_COUNT
        ),
    ]
