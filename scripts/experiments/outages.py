"""Inject seeded outages and edits in simulated time, and compare with a fault-free run."""

import argparse
import sys
import tempfile
from pathlib import Path

from floorflow_sim.evaluation.outage_injection import run_outage_injection


def main() -> None:
    """Print the result, and exit with 1 if any row differs or any frame outlives its retention."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        result = run_outage_injection(Path(directory), options.faults, options.seed)
    print(", ".join(f"{fault}: {count}" for fault, count in sorted(result.fault_counts.items())))
    print(f"Longest delay of a frame: {result.max_delay_seconds / 3600:.1f} hours")
    print("Rows:", ", ".join(f"{count:,} {table}" for table, count in result.row_counts.items()))
    print(f"{result.crossing_count:,} crossings and {result.served_count:,} waits")
    print(f"Revised rows: {result.revised_row_count:,}")
    print(f"Frames kept beyond keep.points_hours: {result.has_leftover_frames}")
    print(f"Differences from the clean run: {result.mismatched_rows}")
    sys.exit(bool(result.mismatched_rows or result.has_leftover_frames))


if __name__ == "__main__":
    main()
