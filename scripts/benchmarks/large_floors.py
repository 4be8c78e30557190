#!/usr/bin/env python3
"""Measure the memory and time of pattern analysis on large simulated floors.

    .venv/bin/python scripts/benchmarks/large_floors.py [terminal] [areas] [file] [--days 28]

`terminal` is one area of 20,000 m2, and `areas` sixteen of 1,152 m2. Both run in the hub's analysis
worker: once from a cold start, and again after one more period. `file` runs `analyze` on positions
in a hall of 12,000 m2. Every area has a gathering of six for 15 minutes. The simulation is not
timed. Set OPENBLAS_NUM_THREADS=1, as `floorflow-hub serve` does.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from contextlib import closing
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl
import psutil

from floorflow_hub.core.grid import Grid
from floorflow_hub.core.settings import Region, SiteSettings
from floorflow_hub.core.timestamps import SECONDS_PER_DAY
from floorflow_hub.service.analysis_worker import AnalysisWorker
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.patterns import load_rare_events, save_pattern_results
from floorflow_hub.storage.periods import save_periods
from floorflow_hub.storage.series import Series, load_active_series_by_id
from floorflow_sim.scenarios.hall import PERIOD_SECONDS
from floorflow_sim.scenarios.terminal import (
    GROUP_SIZE,
    GROUP_SPREAD_METERS,
    SWAY_METERS,
    Gathering,
    simulate_terminal,
)

START_TIME = 1_767_225_600  # A midnight in UTC.
GATHERING_SECONDS = 900
HALL_SIZE_METERS = 120, 100
WALK_SECONDS = 90


def build_gathering(day_count: float, left: float) -> Gathering:
    """Return a gathering at midday on the middle day, in an area whose minimum x is `left`."""
    start_time = START_TIME + int(day_count // 2) * SECONDS_PER_DAY + SECONDS_PER_DAY // 2
    return Gathering(start_time, start_time + GATHERING_SECONDS, (left + 21.0, 15.0))


def describe_events(directory: Path, settings: SiteSettings, gathering: Gathering) -> str:
    """Return the gathering's rank among each area's stored events, and the number of the others."""
    ranks, other_count, scores = [], 0, []
    with open_hub_database(directory, is_writable=False) as database:
        for series in Series.list_active(database, settings):
            events = sorted(load_rare_events([series], 0, 2**40, -1), key=lambda e: -e.irregularity)
            matches = [
                e.start < gathering.end_time and e.end > gathering.start_time for e in events
            ]
            ranks.append(matches.index(True) + 1 if any(matches) else None)
            other_count += matches.count(False)
            scores.append([round(event.irregularity, 1) for event in events[:3]])
    return f"rank of the gathering {ranks}, other events {other_count}, top scores {scores}"


def run_analysis(
    title: str, worker: AnalysisWorker, directory: Path, settings: SiteSettings
) -> None:
    """Run one request, store its results, and print its times and the worker's memory."""

    def find_process() -> psutil.Process | None:
        children = psutil.Process().children()
        return next((c for c in children if "spawn_main" in " ".join(c.cmdline())), None)

    previous_seconds = sum(process.cpu_times()[:2]) if (process := find_process()) else 0
    start_time = time.monotonic()
    worker.request_analysis(start_time, 2**40)
    response = []
    while worker.is_busy:
        time.sleep(0.05)
        response += worker.poll_results(time.monotonic())
    elapsed_seconds = time.monotonic() - start_time
    if worker.last_error or not (process := find_process()):
        sys.exit(worker.last_error)
    with open_hub_database(directory, is_writable=True) as database:
        series_by_id = load_active_series_by_id(database, settings)
        for series_id, results in response:
            save_pattern_results(series_by_id[series_id], results)
    status = Path(f"/proc/{process.pid}/status").read_text()
    peak_kib, resting_kib = map(int, re.findall(r"Vm(?:HWM|RSS):\s+(\d+)", status))
    print(
        f"  {title}: {elapsed_seconds:.0f} s elapsed, "
        f"{sum(process.cpu_times()[:2]) - previous_seconds:.0f} s of processor, "
        f"peak {peak_kib * 1024e-6:.0f} MB, at rest {resting_kib * 1024e-6:.0f} MB, "
        f"configurations {[len(results.patterns) for _, results in response]}",
        flush=True,
    )


def benchmark_worker(
    directory: Path, day_count: float, area_count: int, width: int, height: int
) -> None:
    """Store `area_count` areas of `width` by `height` meters, and analyze them twice."""
    print(f"{area_count} x {width * height:,} m2, {day_count:g} days:", flush=True)
    lefts = range(0, area_count * width, width)
    settings = SiteSettings(
        area=tuple(
            Region(f"area {x}", ((x, 0), (x + width, 0), (x + width, height), (x, height)))
            for x in lefts
        )
    )
    period_count = round(day_count * SECONDS_PER_DAY / PERIOD_SECONDS)
    start_times = range(
        START_TIME, START_TIME + (period_count + 1) * PERIOD_SECONDS, PERIOD_SECONDS
    )
    simulations = [
        simulate_terminal(
            area.name,
            Grid.from_bounds(area.polygon.bounds, settings.cell),
            start_times,
            build_gathering(day_count, left),
            seed=seed,
        )
        for seed, (area, left) in enumerate(zip(settings.area, lefts, strict=True))
    ]
    with closing(AnalysisWorker(settings, directory)) as worker:
        for title, count in ("Cold start", period_count), ("One more period", 1):
            with open_hub_database(directory, is_writable=True) as database:
                for periods in simulations:
                    save_periods(database, settings, islice(periods, count), "simulated centroids")
            run_analysis(title, worker, directory, settings)
    print(" ", describe_events(directory, settings, build_gathering(day_count, 0)))


def write_positions(path: Path, day_count: float, gathering: Gathering) -> int:
    """Write straight walks across the hall at 1 Hz, one every 30 s, and return the row count."""
    rng = np.random.default_rng(0)
    walk_count = int(day_count * SECONDS_PER_DAY / 30)
    width, height = HALL_SIZE_METERS
    steps = np.arange(WALK_SECONDS)
    entries, exits = rng.uniform(0, height, (2, walk_count, 1))
    starts = START_TIME + 30 * np.arange(walk_count)[:, None] + rng.integers(30, size=entries.shape)
    walks = pl.DataFrame(
        {
            "time": (starts + steps).ravel(),
            "id": np.arange(walk_count).repeat(WALK_SECONDS),
            "x": ((steps + rng.random(entries.shape)) * width / WALK_SECONDS).ravel(),
            "y": (entries + (exits - entries) * steps / WALK_SECONDS).ravel(),
        }
    )
    members = rng.normal(gathering.center, GROUP_SPREAD_METERS, (GROUP_SIZE, 2))
    x, y = rng.normal(members, SWAY_METERS, (GATHERING_SECONDS, GROUP_SIZE, 2)).reshape(-1, 2).T
    group = pl.DataFrame(
        {
            "time": np.arange(gathering.start_time, gathering.end_time).repeat(GROUP_SIZE),
            "id": np.tile(walk_count + np.arange(GROUP_SIZE), GATHERING_SECONDS),
            "x": x,
            "y": y,
        }
    )
    pl.concat([walks, group]).sort("time").write_csv(path, float_precision=2)
    return len(walks) + len(group)


def benchmark_file(directory: Path, day_count: float) -> None:
    """Run `analyze` as a whole program."""
    gathering = build_gathering(day_count, 0)
    row_count = write_positions(directory / "hall.csv", day_count, gathering)
    print(f"analyze, 12,000 m2, {day_count:g} days, {row_count:,} rows:", flush=True)
    program = Path(sys.executable).with_name("floorflow-hub")
    arguments: list[str | os.PathLike[str]] = [
        program,
        "analyze",
        directory / "hall.csv",
        "--out",
        directory / "out",
    ]
    start_time = time.monotonic()
    _, status, usage = os.wait4(os.posix_spawn(program, arguments, os.environ), 0)
    if status:
        sys.exit("analyze failed")
    print(
        f"  {time.monotonic() - start_time:.0f} s elapsed, "
        f"{usage.ru_utime + usage.ru_stime:.0f} s of processor, "
        f"peak {usage.ru_maxrss * 1024e-6:.0f} MB\n ",
        describe_events(directory / "out", SiteSettings(), gathering),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", choices=["terminal", "areas", "file"])
    parser.add_argument("--days", type=float, default=28)
    parser.add_argument("--area-count", type=int, default=16)
    options = parser.parse_args()
    for case in options.cases or ["terminal", "areas", "file"]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            if case == "terminal":
                benchmark_worker(directory, options.days, 1, 200, 100)
            elif case == "areas":
                benchmark_worker(directory, options.days, options.area_count, 48, 24)
            else:
                benchmark_file(directory, options.days)
