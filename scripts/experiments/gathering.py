#!/usr/bin/env python3
"""Add a standing group of six to real positions, and test whether it is the top rare event.

    .venv/bin/python scripts/experiments/gathering.py FILE... [--runs 50]

Each run draws a start time, and a position from the less occupied half of the visited cells.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from floorflow_common.array_types import Float64Array, Int64Array
from floorflow_hub.analytics.occupancy import Period, compute_occupancy
from floorflow_hub.core.observations import Observations, find_observed_periods
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.inputs.files.dataset import FileDataset
from floorflow_hub.inputs.files.options import ParseOptions
from floorflow_hub.patterns import Findings, discover

SETTINGS = SiteSettings()
GROUP_SIZE = 6
GROUP_SPREAD_METERS = 0.6  # The standard deviation of the members' positions about the center.


def analyze_observations(observations: Observations) -> tuple[list[Period], Findings]:
    """Compute the occupancy of each observed period, and label the periods with `discover`."""
    times = find_observed_periods([observations], SETTINGS.period)
    periods = list(compute_occupancy([observations], SETTINGS, times))
    return periods, discover(
        np.array([period.occupied_seconds for period in periods]) / SETTINGS.period,
        coverage=np.array([period.observed_seconds for period in periods]) / SETTINGS.period,
        times=times,
        centres=periods[0].grid.compute_cell_centers(),
    )


def add_gathering(
    observations: Observations, center: Float64Array, seconds: Int64Array, seed: int
) -> Observations:
    """Return `observations` plus a group that stands around `center` at each of `seconds`."""
    rng = np.random.default_rng(seed)
    sway = rng.normal(0, rng.uniform(0.05, 0.25), (len(seconds), GROUP_SIZE, 2))
    group_positions = center + rng.normal(0, GROUP_SPREAD_METERS, (GROUP_SIZE, 2)) + sway
    all_positions = np.r_[observations.positions, group_positions.reshape(-1, 2)]
    all_seconds = np.r_[observations.seconds, np.repeat(seconds, GROUP_SIZE)]
    order = np.argsort(all_seconds, kind="stable")
    return replace(observations, seconds=all_seconds[order], positions=all_positions[order])


def evaluate_file(path: Path, run_count: int) -> None:
    """Print the file's own rare period count, and the detection rate for each gathering's length.

    The rank correlation is between irregularity and the number of people, without a gathering.
    """
    dataset = FileDataset([path], ParseOptions(), SETTINGS)
    (observations,), _ = dataset.load_time_range(-np.inf, np.inf)
    periods, findings = analyze_observations(observations)
    has_data = findings.status != "no-data"
    people_counts = np.array([period.mean_people_count for period in periods])
    correlation = spearmanr(findings.irregularity[has_data], people_counts[has_data])[0]
    print(
        f"{path.name}: {(findings.status == 'rare').sum()} of {has_data.sum()} periods rare; "
        f"rank correlation {correlation:+.2f}"
    )

    occupancy = np.sum([period.occupied_seconds for period in periods], axis=0)
    candidate_centers = periods[0].grid.compute_cell_centers()[
        (occupancy > 0) & (occupancy < np.median(occupancy[occupancy > 0]))
    ]
    ranges = observations.observed_ranges
    for minutes, alignment_seconds in [(5, SETTINGS.period), (5, 1), (15, 1), (60, 1)]:
        long_ranges = ranges[np.diff(ranges)[:, 0] > 60 * minutes]
        detected_count = 0
        for seed in range(run_count):
            rng = np.random.default_rng([seed, minutes])
            range_start, range_end = long_ranges[rng.choice(len(long_ranges))]
            start = rng.integers(range_start + alignment_seconds, range_end - 60 * minutes)
            seconds = start // alignment_seconds * alignment_seconds + np.arange(60 * minutes)
            center = candidate_centers[rng.choice(len(candidate_centers))]
            periods, findings = analyze_observations(
                add_gathering(observations, center, seconds, seed)
            )
            top_index = findings.irregularity.argmax()
            overlaps = seconds[0] - SETTINGS.period < periods[top_index].start_time <= seconds[-1]
            detected_count += overlaps and findings.status[top_index] == "rare"
        alignment = "from any second" if alignment_seconds == 1 else "within one period"
        print(
            f"  {minutes} minutes {alignment}: "
            f"the top event in {detected_count} of {run_count} runs",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--runs", type=int, default=50)
    options = parser.parse_args()
    for path in options.files:
        evaluate_file(path, options.runs)
