#!/usr/bin/env python3
"""Reproduce Table I of "Understanding People Flow in Transportation Hubs", with harder cases.

    .venv/bin/python scripts/experiments/hall.py [--runs 20]

As in the paper, the error rate counts regular maps only, the baselines use angular distance, and
k-means and k-medoids are given the number of classes and keep the best of 10 initializations.
DBSCAN is given the radius that minimizes its error on each run, which needs the true labels.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from rich.progress import track
from sklearn.cluster import DBSCAN, HDBSCAN, KMeans

from floorflow_common.array_types import Float64Array, Int64Array, IntArray
from floorflow_hub.patterns import discover
from floorflow_sim.evaluation.rare_events import ClusteringScore, score_clustering
from floorflow_sim.scenarios.hall import HallDataset, simulate_hall

FIRST_SEED = 1000  # The method's constants were tuned on other seeds.
CLASS_COUNT = 10
INITIALIZATION_COUNT = 10
MEDOID_ITERATION_COUNT = 20
# The keyword arguments of `simulate_hall` for each column of the tables.
CASES: dict[str, dict[str, Any]] = {
    **{f"{percent}%": {"outlier_fraction": percent / 100} for percent in (20, 30, 40, 50, 60)},
    "none": {"outlier_fraction": 0},
    "uneven": {"outlier_fraction": 0.2, "class_size_ratio": 20, "arrival_rate_ratio": 8},
}


def normalize_maps(hall: HallDataset) -> Float64Array:
    """Return the maps scaled to unit L2 norm, shape (periods, cells)."""
    return hall.maps / np.linalg.norm(hall.maps, axis=1, keepdims=True)


def compute_angular_distances(hall: HallDataset) -> Float64Array:
    """Return the angle in radians between each pair of maps, with an exactly zero diagonal."""
    unit_maps = normalize_maps(hall)
    return np.arccos((unit_maps @ unit_maps.T).clip(-1, 1)) * (1 - np.eye(len(unit_maps)))


def cluster_k_medoids(hall: HallDataset) -> Int64Array:
    """Label the maps by k-medoids, with k-means++ initialization and Voronoi iteration."""
    distances = compute_angular_distances(hall)
    rng = np.random.default_rng(0)
    solutions = []  # The distances from each medoid to each map.
    for _ in range(INITIALIZATION_COUNT):
        medoids = [int(rng.integers(len(distances)))]
        while len(medoids) < CLASS_COUNT:
            weights = distances[medoids].min(axis=0) ** 2
            medoids.append(rng.choice(len(weights), p=weights / weights.sum()))
        for _ in range(MEDOID_ITERATION_COUNT):
            assignments = distances[medoids].argmin(axis=0)
            clusters = [np.flatnonzero(assignments == k) for k in range(CLASS_COUNT)]
            medoids = [rows[distances[np.ix_(rows, rows)].sum(0).argmin()] for rows in clusters]
        solutions.append(distances[medoids])
    return min(solutions, key=lambda solution: solution.min(axis=0).sum()).argmin(axis=0) + 1


def cluster_dbscan(hall: HallDataset) -> Int64Array:
    """Label the maps by DBSCAN, with the radius that gives the lowest error rate."""
    distances = compute_angular_distances(hall)
    labelings = [
        DBSCAN(radius, metric="precomputed").fit_predict(distances) + 1
        for radius in np.arange(0.2, 0.8, 0.05)
    ]
    return min(labelings, key=lambda labels: score_clustering(hall.labels, labels).error_rate)


# Each method numbers its clusters from 1, with 0 for an outlier.
METHODS: dict[str, Callable[[HallDataset], IntArray]] = {
    "k-means": lambda hall: (
        KMeans(CLASS_COUNT, n_init=INITIALIZATION_COUNT, random_state=0).fit_predict(
            normalize_maps(hall)
        )
        + 1
    ),
    "k-medoids": cluster_k_medoids,
    "DBSCAN, best radius": cluster_dbscan,
    "HDBSCAN": lambda hall: (
        HDBSCAN(metric="precomputed", copy=True).fit_predict(compute_angular_distances(hall)) + 1
    ),
    "floorflow, paper": lambda hall: (
        discover(hall.maps, method="paper", p=0.5, gamma=17, nsi=0.93).labels
    ),
    "floorflow, default": lambda hall: discover(hall.maps).labels,
}
METRIC_FORMATTERS: dict[str, Callable[[list[ClusteringScore]], str]] = {
    "Mean error, %": lambda runs: f"{100 * np.mean([run.error_rate for run in runs]):.2f}",
    "Right K, % of runs": lambda runs: (
        f"{100 * np.mean([run.cluster_count == CLASS_COUNT for run in runs]):.0f}"
    ),
    "Mean outlier F1": lambda runs: f"{np.mean([run.outlier_f1 for run in runs]):.3f}",
}


def compare_methods(run_count: int) -> None:
    """Print a Markdown table of methods by cases for each metric, and the false positive rate."""
    scores: dict[tuple[str, str], list[ClusteringScore]] = defaultdict(list)
    false_positive_percents = []
    for case, seed in track([(case, FIRST_SEED + i) for case in CASES for i in range(run_count)]):
        hall = simulate_hall(seed, **CASES[case])
        for method, cluster_maps in METHODS.items():
            labels = cluster_maps(hall)
            scores[method, case].append(score_clustering(hall.labels, labels))
            if (method, case) == ("floorflow, default", "none"):
                false_positive_percents.append(100 * np.mean(labels == 0))
    for title, format_metric in METRIC_FORMATTERS.items():
        print(f"\n| {title} |", " | ".join(CASES), "|\n" + "|---" * (len(CASES) + 1) + "|")
        for method in METHODS:
            cells = (format_metric(scores[method, case]) for case in CASES)
            print(f"| {method} |", " | ".join(cells), "|")
    print(
        f"\nRare with no outliers: {np.mean(false_positive_percents):.2f}%, "
        f"at most {max(false_positive_percents):.2f}%"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=20)
    compare_methods(parser.parse_args().runs)
