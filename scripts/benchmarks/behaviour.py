"""Benchmark the self-organizing map's training time and quantization error against MiniSom."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from minisom import MiniSom

from floorflow_common.array_types import Float64Array
from floorflow_hub.analytics.behaviour import som
from floorflow_hub.analytics.behaviour.zone_forecast import CROWD_VECTOR_FEATURE
from floorflow_hub.cli.analyze import AnalysisJob, analyze_files, build_track_dataset
from floorflow_hub.inputs.files.dataset import FileDataset
from floorflow_hub.inputs.files.options import ParseOptions
from floorflow_hub.storage.behaviour import load_inference_model
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.series import Series
from floorflow_sim.evaluation.valence import STATION_SETTINGS, write_tracks_csv
from floorflow_sim.scenarios.station import simulate_station

MAP_SHAPE = 10, 10
# The largest is Kohonen's recommendation of 500 steps per node.
MINISOM_STEP_COUNTS = (1000, 2000, 5000, 10_000, 20_000, 50_000)


def time_call[T](function: Callable[[], T]) -> tuple[float, T]:
    """Call `function`, and return the elapsed seconds and its result."""
    start_time = time.perf_counter()
    result = function()
    return time.perf_counter() - start_time, result


def train_minisom(
    samples: Float64Array, radius: float, step_count: int, is_batch: bool
) -> Float64Array:
    """Train a hexagonal MiniSom map, and return its nodes, shape (node, dimension)."""
    minisom = MiniSom(*MAP_SHAPE, samples.shape[1], radius, topology="hexagonal", random_seed=0)
    minisom.random_weights_init(samples)
    if is_batch:  # Ten epochs over a tenth of `step_count` process as many samples as online mode.
        minisom.train_batch_offline(np.random.default_rng(0).choice(samples, step_count // 10), 10)
    else:
        minisom.train_random(samples, step_count)
    return minisom.get_weights().reshape(-1, samples.shape[1])


def compare_with_minisom(title: str, samples: Float64Array) -> None:
    """Print the training time and quantization error of both libraries on `samples`.

    MiniSom's step count increases until one of its configurations reaches floorflow's error.
    """
    runs = [time_call(lambda: som.train_map(samples, *MAP_SHAPE)) for _ in range(5)]
    own_seconds = min(seconds for seconds, _ in runs)
    own_error = som.compute_quantization_error(samples, runs[0][1])
    print(f"{title}, {samples.shape}: {1e3 * own_seconds:.1f} ms, error {own_error:.3f}")
    for step_count in MINISOM_STEP_COUNTS:
        peer_runs = [
            time_call(partial(train_minisom, samples, radius, step_count, is_batch))
            for radius in (0.7, 1, 2)
            for is_batch in (False, True)
        ]
        peer_error = min(som.compute_quantization_error(samples, nodes) for _, nodes in peer_runs)
        time_ratio = min(seconds for seconds, _ in peer_runs) / own_seconds
        print(
            f"  MiniSom, {step_count:,} steps: {time_ratio:.0f}x the time, error {peer_error:.3f}"
        )
        if peer_error <= own_error:
            break


def main() -> None:
    """Compare the zone and crowd state maps of each file, and then of the simulated station."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*", help="more position files to train maps on")
    input_paths = parser.parse_args().files
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        station_path = write_tracks_csv(simulate_station(0).tracks, directory / "station.csv")
        for path in (*input_paths, station_path):
            job = AnalysisJob([path], ParseOptions(), learn_behaviour=True)
            analyze_files(job, directory, STATION_SETTINGS)
            with open_hub_database(directory, is_writable=False) as database:
                *_, model = load_inference_model(
                    Series.from_area_name(database, STATION_SETTINGS, None), STATION_SETTINGS
                )
            assert model
            dataset = build_track_dataset(FileDataset([path], job.parse_options, STATION_SETTINGS))
            crowd_vectors = np.vstack(
                [
                    series.features[series.history_row_count :, :, CROWD_VECTOR_FEATURE]
                    for window in dataset.iterate_crowd_windows(model, STATION_SETTINGS)
                    for _, series in window.feature_runs
                ]
            )
            compare_with_minisom(f"{path.name}, zones", dataset.detections.positions)
            compare_with_minisom(f"{path.name}, crowd states", crowd_vectors.astype(float))


if __name__ == "__main__":
    main()
