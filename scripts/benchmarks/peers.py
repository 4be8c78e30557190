"""Implementations with third-party libraries, which the benchmarks compare floorflow with.

Each function imports its own library, so that a timed process loads no other.
"""

import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Vertices = Sequence[Sequence[float]]

HIGHS_SAMPLE_COUNT = 60
INITIAL_CANDIDATE_COUNT = 48
MAX_ENTERING_CANDIDATE_COUNT = 24  # Per iteration.


def estimate_highs_seconds(maps: NDArray[np.float64]) -> float:
    """Estimate HiGHS's single-core CPU time for all `maps`, by extrapolating from a sample."""
    maps = np.ascontiguousarray(maps[:, maps.any(axis=0)], float)
    target_indices = np.random.default_rng(0).permutation(len(maps))[:HIGHS_SAMPLE_COUNT]
    sqrt_maps = np.sqrt(maps)
    masses = maps.sum(axis=1)
    start_cpu_time = time.thread_time()
    for target_index in target_indices:
        _solve_with_highs(maps, sqrt_maps, masses, target_index)
    return (time.thread_time() - start_cpu_time) * len(maps) / len(target_indices)


def _solve_with_highs(
    maps: NDArray[np.float64],
    sqrt_maps: NDArray[np.float64],
    masses: NDArray[np.float64],
    target_index: int,
) -> float:
    """Return the minimum L1 residual of one map as a convex combination of the other `maps`.

    This is column generation, in the dual: maximize a lower bound on the prices of the current
    candidates, add the maps priced more than 0.1% below it, and repeat until there are none.
    The first candidates are the nearest maps by Hellinger distance.
    """
    import highspy

    support = np.flatnonzero(maps[target_index])
    differences = maps[:, support] - maps[target_index, support]
    off_support_masses = masses - maps[:, support].sum(axis=1)
    off_support_masses[target_index] = np.inf
    solver = highspy.Highs()
    solver.silent()
    solver.setOptionValue("presolve", "off")
    # One dual variable for each cell of the support, followed by the objective.
    bounds = np.r_[np.ones(len(support)), np.inf]
    solver.addVars(len(bounds), -bounds, bounds)
    solver.changeColCost(len(support), -1)
    distances = masses - 2 * sqrt_maps @ sqrt_maps[target_index]
    distances[target_index] = np.inf
    entering = np.argsort(distances)[: min(INITIAL_CANDIDATE_COUNT, len(maps) - 1)]
    while len(entering):
        for j in entering:
            row = np.r_[-differences[j], 1]
            solver.addRow(-np.inf, off_support_masses[j], len(row), np.arange(len(row)), row)
        solver.run()
        solution = np.array(solver.getSolution().col_value)
        prices = off_support_masses + differences @ solution[:-1]
        entering = np.argsort(prices)[:MAX_ENTERING_CANDIDATE_COUNT]
        entering = entering[prices[entering] < 0.999 * solution[-1] - 1e-7]
    return float(solution[-1])


def fit_hdbscan(maps: NDArray[np.float64]) -> None:
    """Cluster `maps` with HDBSCAN, which like `discover` is given no clustering parameters.

    In this many dimensions, its tree-based neighbor searches are much slower than brute force.
    """
    from sklearn.cluster import HDBSCAN

    HDBSCAN(algorithm="brute", copy=False).fit(maps)


def compute_pedpy_metrics(path: str, line: Vertices, zone: Vertices) -> int:
    """Load `path` with PedPy, compute the classic density, and return the crossing count."""
    import pedpy

    load_trajectories: Any = {
        ".txt": pedpy.load_trajectory,
        ".h5": pedpy.load_trajectory_from_ped_data_archive_hdf5,
        ".sqlite": pedpy.load_trajectory_from_jupedsim_sqlite,
    }[Path(path).suffix]
    tracks = load_trajectories(trajectory_file=Path(path))
    _, crossings = pedpy.compute_n_t(traj_data=tracks, measurement_line=pedpy.MeasurementLine(line))
    pedpy.compute_classic_density(traj_data=tracks, measurement_area=pedpy.MeasurementArea(zone))
    return len(crossings)


def compute_pandas_daily_counts(path: str, timezone: str) -> None:
    """Sum the line counts of the hub database at `path` by local day, and encode them as JSON."""
    import pandas  # type: ignore[import-untyped]

    with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as database:
        rows = pandas.read_sql("SELECT start, inward, outward, coverage FROM lines", database)
    rows.index = pandas.to_datetime(rows.pop("start"), unit="s", utc=True)
    rows.tz_convert(timezone).resample("D").sum().to_json(orient="table")


def build_baseline_detector(
    ray_matrix: ArrayLike, camera_height: float, frame_shape: Sequence[int]
) -> Callable[[NDArray[np.uint16]], NDArray[np.int64]]:
    """Build a detector that finds the local maxima of a smoothed height map.

    It has no trained model, and is given the true floor: `ray_matrix`, shape (3, 3), maps a pixel
    (u, v, 1) to its ray in plan coordinates, and `camera_height` is in meters.
    """
    from scipy import ndimage

    v, u = np.indices(frame_shape).reshape(2, -1)
    rays = np.stack([u, v, np.ones_like(u)], axis=-1) @ np.transpose(ray_matrix) / 1000

    def detect_people(depth_millimeters: NDArray[np.uint16]) -> NDArray[np.int64]:
        """Return the (row, column) of each peak above 1 m, on a 13 m grid of 16 cells per meter."""
        depths = depth_millimeters.ravel()
        points = rays * depths[:, None] + [0, 0, camera_height]
        points = points[(depths > 0) & (points[:, 2] > 0.3) & (points[:, 2] < 2.2)]
        points = points[np.hypot(points[:, 0], points[:, 1]) < 6.4]
        columns, rows = ((points[:, :2] + 6.5) * 16).astype(int).T
        heights = np.zeros((208, 208))
        np.maximum.at(heights, (rows, columns), points[:, 2])
        heights = ndimage.gaussian_filter(heights, 1.5)
        return np.argwhere((heights == ndimage.maximum_filter(heights, 7)) & (heights > 1))

    return detect_people


def run_baseline_detector(
    frame_directory: str, ray_matrix: ArrayLike, camera_height: float, frame_shape: Sequence[int]
) -> None:
    """Run the baseline detector on every depth image in `frame_directory`."""
    from PIL import Image

    detect_people = build_baseline_detector(ray_matrix, camera_height, frame_shape)
    for path in sorted(Path(frame_directory).iterdir()):
        detect_people(np.asarray(Image.open(path)))
