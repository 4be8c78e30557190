#!/usr/bin/env python3
"""Score rare event detection on two simulated weeks of the checkpoint, with three incidents.

    .venv/bin/python scripts/experiments/fortnight.py [--runs 14]

Any other event is a false alert, including the nightly cleaning. Each run is then repeated with
one of the seven cameras offline for a day.
"""

import argparse

import numpy as np

from floorflow_sim.evaluation.rare_events import evaluate_rare_events

FIRST_SEED = 1000  # The method's constants were tuned on other seeds.
WEEKS_PER_RUN = 2
INCIDENTS_PER_RUN = 3

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=14)
    results = []
    for seed in range(FIRST_SEED, FIRST_SEED + parser.parse_args().runs):
        results.append(evaluate_rare_events(seed))
        print(seed, results[-1], flush=True)
    missed_count = sum(len(result.missed_incidents) for result in results)
    print(f"Missed: {missed_count} of {INCIDENTS_PER_RUN * len(results)}")
    weekly_rates = [result.false_alert_count / WEEKS_PER_RUN for result in results]
    print(f"False alerts a week: {np.mean(weekly_rates):.2f}, at most {max(weekly_rates):.1f}")
    print(
        "Runs where a dead camera adds rare periods, configurations:",
        sum(result.outage_extra_rare_period_count > 0 for result in results),
        sum(result.outage_extra_pattern_count > 0 for result in results),
    )
