"""Inject seeded faults into a hub and three nodes, and compare with a fault-free reference run."""

import argparse
import sys
import tempfile
from pathlib import Path

from floorflow_sim.evaluation.fault_injection import NODE_COUNT, PERIOD_SECONDS, run_fault_injection


def main() -> None:
    """Print the result, and exit with 1 on an unexplained gap, a mismatch or a traceback."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=240)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        result = run_fault_injection(Path(directory), options.faults, options.seed)
    print(", ".join(f"{fault}: {count}" for fault, count in sorted(result.fault_counts.items())))
    gap_fraction = sum(gap.end - gap.start for gap in result.gaps) / (
        NODE_COUNT * PERIOD_SECONDS * result.period_count
    )
    print(f"{result.period_count} periods with {result.crossing_count:,} crossings")
    print(f"{len(result.gaps)} gaps, of {gap_fraction:.1%} of the cameras' time")
    print(f"Gaps in which no node was killed: {result.unexplained_gaps}")
    print(f"Differences from the clean run: {result.mismatched_periods}")
    traceback_indices = [
        i for i, line in enumerate(result.log_lines) if line.startswith("Traceback")
    ]
    print(
        f"Tracebacks: {len(traceback_indices)}",
        *(line for i in traceback_indices[:3] for line in result.log_lines[i : i + 40]),
        sep="\n",
    )
    sys.exit(bool(result.unexplained_gaps or result.mismatched_periods or traceback_indices))


if __name__ == "__main__":
    main()
