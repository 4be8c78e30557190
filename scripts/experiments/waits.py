#!/usr/bin/env python3
"""Score measured and predicted waits on simulated 18-hour days, with about 1 track break a minute.

.venv/bin/python scripts/experiments/waits.py [--days 4]
"""

import argparse

import numpy as np

from floorflow_sim.evaluation.waits import evaluate_waits

FIRST_SEED = 10  # The method's constants were tuned on seeds 0 to 2.

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--days", type=int, default=4)
    seeds = range(FIRST_SEED, FIRST_SEED + parser.parse_args().days)
    for case_name, rate_hz, with_ids in (
        ("5 Hz, no ids", 5, False),
        ("1 Hz, no ids", 1, False),
        ("1 Hz, ids", 1, True),
    ):
        days = [evaluate_waits(seed, 4 * 3600, 22 * 3600, rate_hz, with_ids) for seed in seeds]
        # These two masks cover the periods in which someone was served.
        is_accurate = np.concatenate([day.is_within_tolerance for day in days])
        is_lower_bound = np.concatenate(
            [day.is_lower_bound[~np.isnan(day.true_wait_seconds)] for day in days]
        )
        errors = np.concatenate(
            [abs(day.measured_wait_seconds - day.true_wait_seconds) for day in days]
        )
        forecast_error, baseline_error = np.mean(
            [(day.forecast_error_seconds, day.last_person_error_seconds) for day in days], axis=0
        )
        print(
            f"{case_name}: {is_accurate.sum()} of {len(is_accurate)} periods within 5% or 10 s "
            f"({is_accurate[~is_lower_bound].sum()} of the {(~is_lower_bound).sum()} "
            "not marked 'at least'); "
            f"error {np.nanmean(errors):.1f} s, at most {np.nanmax(errors):.0f}; "
            f"forecast error {forecast_error:.1f} s against {baseline_error:.1f} s "
            f"({forecast_error / baseline_error:.2f}); "
            f"{np.mean([day.track_breaks_per_minute for day in days]):.2f} breaks a person-minute"
        )
