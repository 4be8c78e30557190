"""Reproduce the emotions paper's Table 2 and figures 5A and 6A on a simulated station."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from floorflow_hub.analytics.behaviour.valence import VALENCES
from floorflow_sim.evaluation.valence import FINAL_STAGE, run_valence_experiment

TARGET_RECALL = 0.87


def format_mean_and_range(fractions: list[float]) -> str:
    """Format the mean of `fractions` as a percentage, with their range if there are several."""
    spread = f" ({min(fractions):.1%} to {max(fractions):.1%})" if len(fractions) > 1 else ""
    return f"{np.mean(fractions):.1%}{spread}"


def main() -> None:
    """Print the pooled confusion matrix of each stage, and the prediction accuracies."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--runs", type=int, default=1, help="each simulates a training day and a test day"
    )
    parser.add_argument("--out", type=Path, help="keep the last run's files and report here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = options.out or Path(temporary_directory)
        output_directory.mkdir(parents=True, exist_ok=True)
        runs = [run_valence_experiment(output_directory, seed) for seed in range(options.runs)]

    for stage in runs[0].confusion_matrices:
        print(f"Table 2, {stage}: % estimated positive, normal and negative")
        for i, counts in enumerate(np.sum([run.confusion_matrices[stage] for run in runs], axis=0)):
            percentages = "".join(f"{100 * count / counts.sum():7.1f}" for count in counts)
            recall = format_mean_and_range([run.compute_recalls(stage)[i] for run in runs])
            print(f"  {VALENCES[i]:<9}{percentages}   recall {recall}")
    pass_count = sum(run.compute_recalls(FINAL_STAGE).min() >= TARGET_RECALL for run in runs)
    print(
        f"Every recall {FINAL_STAGE} is {TARGET_RECALL:.0%} or more "
        f"in {pass_count} of {len(runs)} runs."
    )
    for name in ("next_zone", "next_zone_markov3", "destination"):
        print(f"{name}: {format_mean_and_range([run.scores[name] for run in runs])}")
    for horizon_seconds in runs[0].scores["crowd_state"]:
        run_scores = [run.scores["crowd_state"][horizon_seconds] for run in runs]
        summaries = (
            f"{name} {format_mean_and_range([scores[name] for scores in run_scores])}"
            for name in run_scores[0]
        )
        print(f"Crowd state {horizon_seconds} s ahead:", ", ".join(summaries))


if __name__ == "__main__":
    main()
