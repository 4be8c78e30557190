"""Measurement of the elapsed time and peak memory of commands and function calls."""

import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import typer

from floorflow_edge import cli as edge_cli
from floorflow_hub.cli import main as hub_cli

CLI_COMMANDS = ["floorflow-demo"] + [
    f"{program} {name}"
    for program, app in (("floorflow-edge", edge_cli.app), ("floorflow-hub", hub_cli.app))
    for name in typer.main.get_group(app).commands
]
REPEAT_COUNT = 5  # Fast operations are repeated, and their median time is reported.
MEMORY_POLL_INTERVAL_SECONDS = 0.02
POLLS_PER_CHILD_SCAN = 25


class BenchmarkResult(NamedTuple):
    """One interface's measurements at one scale."""

    name: str
    elapsed_seconds: float
    peak_megabytes: float
    peer_timing: tuple[str, float] | None = None  # (peer name, elapsed seconds)

    @property
    def table_cells(self) -> tuple[str, str]:
        """The formatted elapsed time and peak memory."""
        duration = (
            f"{1000 * self.elapsed_seconds:.3g} ms"
            if self.elapsed_seconds < 0.999
            else f"{self.elapsed_seconds:.1f} s"
        )
        return duration, f"{self.peak_megabytes:,.0f}"


def read_peak_megabytes(pid: int) -> float:
    """Return the peak resident set size of process `pid`, or 0 if it is a zombie.

    It is read from /proc, because a child's `ru_maxrss` starts at its parent's peak.
    """
    match = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1.024e-3 if match else 0.0


def reset_peak_memory(pid: int) -> None:
    """Reset the peak resident set size of process `pid` to its current size."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")


@contextmanager
def monitor_peak_memory(root_pid: int) -> Iterator[dict[int, float]]:
    """Yield the peak megabytes of `root_pid` and its descendants by PID, updated by a thread."""
    peaks: dict[int, float] = {}
    stop_event = threading.Event()

    def poll_memory() -> None:
        """Update `peaks` until `stop_event` is set. A process that exits keeps its last value."""
        pids = [root_pid]
        poll_count = 0
        while not stop_event.wait(MEMORY_POLL_INTERVAL_SECONDS):
            poll_count += 1
            with suppress(psutil.Error, OSError):
                if poll_count % POLLS_PER_CHILD_SCAN == 0:
                    children = psutil.Process(root_pid).children(recursive=True)
                    pids = [root_pid, *(child.pid for child in children)]
                for pid in pids:
                    peaks[pid] = read_peak_megabytes(pid) or peaks.get(pid, 0)

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        yield peaks
    finally:
        stop_event.set()
        thread.join()


def get_executable_path(name: str) -> str:
    """Return the path of the console script `name` in this interpreter's environment."""
    return str(Path(sys.executable).with_name(name))


def time_process(
    name: str, argv: Sequence[object], directory: Path, *, allow_failure: bool = False
) -> BenchmarkResult:
    """Run `argv` in `directory` and measure it. Exit if it fails, unless `allow_failure` is set."""
    start_time = time.perf_counter()
    with (
        subprocess.Popen(
            list(map(str, argv)), cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process,
        monitor_peak_memory(process.pid) as peaks,
    ):
        output, _ = process.communicate()
        elapsed_seconds = time.perf_counter() - start_time
    if process.returncode and not allow_failure:
        sys.exit(f"{name} failed: {output.decode()}")
    return BenchmarkResult(name, elapsed_seconds, sum(peaks.values()))


def time_command(
    directory: Path,
    command: str,
    *arguments: object,
    case_name: str = "",
    allow_failure: bool = False,
) -> BenchmarkResult:
    """Run and measure `command`, such as "floorflow-hub analyze", followed by `arguments`.

    The result's name contains `command` and `case_name`, but not `arguments`.
    """
    program, *command_arguments = command.split()
    name = f"`{command}`, {case_name}" if case_name else f"`{command}`"
    argv = [get_executable_path(program), *command_arguments, *arguments]
    return time_process(name, argv, directory, allow_failure=allow_failure)


def add_peer_timing(
    result: BenchmarkResult, peer_name: str, function: Callable[..., object], *arguments: object
) -> BenchmarkResult:
    """Return `result` with the time of `function`, from the `peers` module, on `arguments`.

    It runs in a new process, so that its time includes startup, as a command's does. `arguments`
    are passed as source code, so their reprs must be literals.
    """
    script = f"import peers; peers.{function.__name__}(*{arguments!r})"
    peer_result = time_process(peer_name, [sys.executable, "-c", script], Path.cwd())
    return result._replace(peer_timing=(peer_name, peer_result.elapsed_seconds))


def measure_median_seconds(
    function: Callable[[], object], repeat_count: int = REPEAT_COUNT
) -> float:
    """Return the median elapsed time of `repeat_count` calls of `function`."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations))
