"""Time every interface on simulated data, and print a Markdown table for each group."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from . import files, functions, hub, node
from .measure import CLI_COMMANDS, BenchmarkResult

# Each group's benchmark, which takes a directory and a scale, and its workload at scale 1.
GROUPS: dict[str, tuple[Callable[[Path, float], Iterator[BenchmarkResult]], str]] = {
    "files": (files.benchmark_file_formats, files.FILE_FORMATS_WORKLOAD),
    "fortnight": (files.benchmark_large_files, files.LARGE_FILES_WORKLOAD),
    "functions": (functions.benchmark_functions, functions.WORKLOAD),
    "node": (node.benchmark_node, node.WORKLOAD),
    "hub": (hub.benchmark_hub, hub.WORKLOAD),
}
WARMUP_SCALE = 0.2  # Runs first and is not printed, so that no result includes compilation.


def run_group(group: str, scale: float) -> dict[str, BenchmarkResult]:
    """Run the benchmark of `group` in a temporary directory, and return the results by name."""
    print(f"{group}, at {scale:g} times the usual size", file=sys.stderr)
    with tempfile.TemporaryDirectory() as directory:
        return {result.name: result for result in GROUPS[group][0](Path(directory), scale)}


def format_table_row(base_result: BenchmarkResult, large_result: BenchmarkResult | None) -> str:
    """Format one interface's results at scale 1 and, if it has one, at scale 10."""
    time_ratios = (
        f"{result.peer_timing[1] / result.elapsed_seconds:.3g}x"
        for result in (base_result, large_result)
        if result and result.peer_timing
    )
    cells = (
        base_result.name,
        *base_result.table_cells,
        *(large_result.table_cells if large_result else ("", "")),
        base_result.peer_timing[0] if base_result.peer_timing else "",
        ", ".join(time_ratios),
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    """Run the requested groups. By default run all, and fail if a command has no result."""
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"of {', '.join(GROUPS)}; by default all")
    requested_groups = parser.parse_args().groups
    if unknown_groups := [group for group in requested_groups if group not in GROUPS]:
        parser.error(f"unknown group {unknown_groups[0]!r}; choose from {', '.join(GROUPS)}")
    result_names: list[str] = []
    for group in requested_groups or GROUPS:
        _, base_results, large_results = (
            run_group(group, scale) for scale in (WARMUP_SCALE, 1, 10)
        )
        print(f"\n### {group}\n\nThe usual size is {GROUPS[group][1]}.\n")
        print("| Interface | Usual | MB | Ten times | MB | Peer | Its time, as a ratio |")
        print("|---" * 7 + "|")
        for name, result in base_results.items():
            print(format_table_row(result, large_results.get(name)), flush=True)
        result_names += base_results
    missing_commands = [
        command
        for command in CLI_COMMANDS
        if not any(name.startswith(f"`{command}") for name in result_names)
    ]
    if missing_commands and not requested_groups:
        sys.exit(f"No benchmark covers these commands: {', '.join(missing_commands)}")


if __name__ == "__main__":
    main()
