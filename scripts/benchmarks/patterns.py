#!/usr/bin/env python3
"""Time the solver against HiGHS, and pattern analysis from one period to a year.

    .venv/bin/python scripts/benchmarks/patterns.py [--year [PERIODS]]

The maps are from the simulated hall. HiGHS runs warm-started column generation on a sample of
them, to the same 0.1% optimality gap.
"""

import argparse
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from peers import estimate_highs_seconds

from floorflow_common.array_types import Float64Array
from floorflow_hub.patterns import discover, self_expression
from floorflow_hub.patterns.default_method import PatternModel
from floorflow_hub.patterns.expression import SelfExpressionSolver
from floorflow_hub.patterns.occupancy_matrix import OccupancyMatrix
from floorflow_sim.evaluation.rare_events import score_clustering
from floorflow_sim.scenarios.hall import simulate_hall

PERIOD_SECONDS = 300
PERIODS_PER_DAY = 288


@contextmanager
def print_elapsed_time(title: str, call_count: int = 1) -> Iterator[None]:
    """Print the wall and CPU time of the block, each divided by `call_count`."""
    start_wall_time = time.perf_counter()
    start_cpu_time = time.process_time()
    yield
    wall_seconds = (time.perf_counter() - start_wall_time) / call_count
    cpu_seconds = (time.process_time() - start_cpu_time) / call_count
    print(f"{title}: {wall_seconds:.3g} s, {cpu_seconds:.3g} s of processor", flush=True)


def compare_with_highs(title: str, maps: Float64Array) -> None:
    """Print the CPU time of the solver and of HiGHS on `maps`, shape (periods, cells)."""
    self_expression(maps[:20])  # Compile the kernels.
    time.sleep(0.5)  # BLAS threads busy-wait after a matrix product, which counts as CPU time.
    start_cpu_time = time.process_time()
    self_expression(maps)
    own_seconds = time.process_time() - start_cpu_time
    highs_seconds = estimate_highs_seconds(maps)
    print(
        f"{title}: {own_seconds:.2f} s of processor, "
        f"HiGHS {highs_seconds:.1f} s, {highs_seconds / own_seconds:.0f}x"
    )


def benchmark_month() -> None:
    """Time the solver, a 28-day analysis from a cold and a warm start, and labeling a period."""
    maps = simulate_hall(
        0, period_count=30 * PERIODS_PER_DAY, outlier_fraction=0.02, arrival_rate_ratio=4
    ).maps
    compare_with_highs("Solver, 576 maps", maps[:576])
    compare_with_highs("Solver, 4,032 maps", maps[: 14 * PERIODS_PER_DAY])

    def select_days(start_day: float, end_day: float) -> OccupancyMatrix:
        """Return the periods in [start_day, end_day)."""
        rows = np.arange(round(start_day * PERIODS_PER_DAY), round(end_day * PERIODS_PER_DAY))
        return OccupancyMatrix.from_maps(maps[rows], times=rows * PERIOD_SECONDS)

    # Compile the kernels for warm starts and labeling.
    PatternModel(
        select_days(0, 1), previous_model=PatternModel(select_days(0, 1), keep_warm_start=True)
    ).label_periods(select_days(1, 2))
    with print_elapsed_time("Analysis of 28 days"):
        model = PatternModel(select_days(0, 28), keep_warm_start=True)
    with print_elapsed_time("The next day's, started warm"):
        PatternModel(select_days(1, 29), previous_model=model, keep_warm_start=True)
    window = select_days(1, 29)
    solver = SelfExpressionSolver(window, normalize_mass=True)
    warm_start = model.build_warm_start(window)
    with print_elapsed_time("  of which the solver"):
        solver.fit_targets(window, warm_start=warm_start)
    with print_elapsed_time("  and the solver cold"):
        solver.fit_targets(window)
    with print_elapsed_time("Labelling one period", call_count=PERIODS_PER_DAY):
        for i in range(PERIODS_PER_DAY):
            model.label_periods(
                select_days(28 + i / PERIODS_PER_DAY, 28 + (i + 1) / PERIODS_PER_DAY)
            )


def benchmark_year(period_count: int) -> None:
    """Print the time, peak memory and clustering score of `discover` on `period_count` maps."""
    hall = simulate_hall(0, period_count=period_count, outlier_fraction=0.12, arrival_rate_ratio=4)
    discover(hall.maps[:2000], times=np.arange(2000) * PERIOD_SECONDS)  # Compile the kernels.
    with print_elapsed_time(f"Analysis of {period_count:,} maps of 1,600 cells"):
        findings = discover(hall.maps, times=np.arange(len(hall.maps)) * PERIOD_SECONDS)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"Peak memory, with the float64 maps: {peak_gigabytes:.2f} GB.",
        score_clustering(hall.labels, findings.labels),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--year", type=int, nargs="?", const=105_000, metavar="PERIODS")
    if period_count := parser.parse_args().year:
        benchmark_year(period_count)
    else:
        benchmark_month()
