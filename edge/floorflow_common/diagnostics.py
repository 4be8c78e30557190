"""Check results and checks that the node's and the hub's `doctor` commands share."""

import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple


class CheckResult(NamedTuple):
    """One line of `doctor` output."""

    check_name: str
    status: Literal["ok", "warn", "FAIL"]
    message: str  # Includes the remedy, unless `status` is ok.


def make_check_result(
    check_name: str, problem: str | None, success_message: str, *, is_fatal: bool = True
) -> CheckResult:
    """Return a failure (a warning unless `is_fatal`) if there is a `problem`, or else a success."""
    if problem:
        return CheckResult(check_name, "FAIL" if is_fatal else "warn", problem)
    return CheckResult(check_name, "ok", success_message)


def check_data_directory(directory: Path, min_free_bytes: int) -> list[CheckResult]:
    """Check that `directory` exists, is private, readable and writable, and has free space."""
    if not directory.is_dir():
        return [CheckResult("permissions", "FAIL", f"{directory} is missing; run init or enroll")]
    problem = None
    paths = (directory, *directory.glob("*"))
    if inaccessible := [path for path in paths if not os.access(path, os.R_OK | os.W_OK)]:
        problem = f"{inaccessible[0]} cannot be read and written; give it to the service's user"
    elif directory.stat().st_mode & 0o077:
        problem = f"others can look into {directory}; run chmod 700 on it"
    free_bytes = shutil.disk_usage(directory).free
    low_space = f"{free_bytes / 1e6:,.0f} MB are free, under {min_free_bytes / 1e6:,.0f}; make room"
    return [
        make_check_result("permissions", problem, f"{directory} is private and can be written"),
        make_check_result(
            "disk",
            low_space if free_bytes < min_free_bytes else None,
            f"{free_bytes / 1e9:,.1f} GB are free",
        ),
    ]


def print_results_and_exit(results: Iterable[CheckResult]) -> None:
    """Print each result as it is produced, then exit with status 1 if any failed, or else 0."""
    has_failed = False
    for check_name, status, message in results:
        print(f"{status:<4}  {check_name:<11}  {message}", flush=True)
        has_failed |= status == "FAIL"
    sys.exit(int(has_failed))
