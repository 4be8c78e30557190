#!/usr/bin/env python3
"""Benchmark the tracker against Norfair on real crowds, with no ids, 5 cm of noise and 4% missed.

    .venv/bin/pip install --no-deps norfair==2.3.0 filterpy    # Its requirements exclude NumPy 2.
    .venv/bin/python scripts/benchmarks/tracking.py DIRECTORY

DIRECTORY contains the files in REFERENCE_DATASETS. Norfair is tuned on the ground truth of each
file's first quarter, and has no initialization delay, so it labels every detection. floorflow uses
the same parameters for all files.
"""

import argparse
import itertools
import time
from pathlib import Path

import norfair
import numpy as np

from floorflow_common.array_types import Int64Array
from floorflow_hub.analytics.tracking.tracker import MultiObjectTracker
from floorflow_hub.core.detections import Detections
from floorflow_sim.evaluation.tracking import (
    REFERENCE_DATASETS,
    compute_idf1,
    count_line_crossings,
    degrade_detections,
    load_reference_tracks,
)

# The arguments of `track_with_norfair` after `detections`.
NORFAIR_PARAMETER_GRID = list(itertools.product((0.25, 0.35, 0.5), (4, 12), (0.003, 0.03, 0.3)))


def track_with_norfair(
    detections: Detections,
    max_distance_meters: float,
    max_missed_frame_count: int,
    process_noise: float,
) -> Int64Array:
    """Return each detection's track id, or -1. The measurement noise is Norfair's default of 4."""
    tracker = norfair.Tracker(
        "euclidean",
        max_distance_meters,
        max_missed_frame_count,
        0,
        max_missed_frame_count,
        filter_factory=norfair.OptimizedKalmanFilterFactory(Q=process_noise),
    )
    track_ids = np.full(len(detections), -1)
    frame_starts = np.flatnonzero(np.diff(detections.frame_keys)) + 1
    for rows in np.split(np.arange(len(detections)), frame_starts):
        frame = [norfair.Detection(detections.positions[row : row + 1], data=row) for row in rows]
        for track in tracker.update(frame):
            track_ids[track.last_detection.data] = track.id
    return track_ids


def compare_with_norfair(path: Path) -> None:
    """Print both trackers' IDF1 and CPU time, and floorflow's line counts at four frame rates."""
    true_tracks = load_reference_tracks(path)
    dataset = REFERENCE_DATASETS[path.name]
    detections, true_ids = degrade_detections(true_tracks, 0)
    tuning_rows = slice(len(detections) // 4)
    best_parameters = max(
        NORFAIR_PARAMETER_GRID,
        key=lambda parameters: compute_idf1(
            true_ids[tuning_rows], track_with_norfair(detections[tuning_rows], *parameters)
        ),
    )
    MultiObjectTracker().link_detections(detections[:100])  # Compile the kernels.
    cpu_times = [time.process_time()]
    own_ids = MultiObjectTracker().link_detections(detections)
    cpu_times.append(time.process_time())
    norfair_ids = track_with_norfair(detections, *best_parameters)
    own_seconds, norfair_seconds = np.diff([*cpu_times, time.process_time()])
    print(
        f"{path.name}: IDF1 {compute_idf1(true_ids, own_ids):.4f}, "
        f"Norfair {compute_idf1(true_ids, norfair_ids):.4f} with {best_parameters}; "
        f"{1e6 * own_seconds / len(detections):.2f} and "
        f"{1e6 * norfair_seconds / len(detections):.1f} µs a point, "
        f"{norfair_seconds / own_seconds:.0f}x"
    )
    counts = {"with ids": count_line_crossings(true_tracks, dataset)}
    for frame_stride in (1, dataset.fps // 5, dataset.fps // 2, dataset.fps):
        counts[f"{dataset.fps / frame_stride:.0f} Hz"] = count_line_crossings(
            degrade_detections(load_reference_tracks(path, frame_stride), 0)[0], dataset
        )
    print(f"  crossings, of {dataset.inward_count, dataset.outward_count}: {counts}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    for file_name in REFERENCE_DATASETS:
        compare_with_norfair(parser.parse_args().directory / file_name)
