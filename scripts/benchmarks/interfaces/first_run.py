"""Measure the demo's first run: `cd scripts/benchmarks && python -m interfaces.first_run`.

It uses the kernel cache as it is. With an empty NUMBA_CACHE_DIR, it measures a `pip install`.
"""

import subprocess
import tempfile
import threading
import time
from contextlib import suppress

import psutil

from .measure import get_executable_path

POLL_INTERVAL_SECONDS = 0.5
LIVE_SECONDS = 15


def read_pss_megabytes(root: psutil.Process) -> list[int]:
    """Return the proportional set sizes of `root` and of each descendant."""
    sizes = []
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            sizes.append(round(process.memory_full_info().pss / 1e6))
    return sizes


def main() -> None:
    """Print each line of the demo's output with its time, and then the peak memory."""
    samples = []
    stop_event = threading.Event()

    def sample_memory() -> None:
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            samples.append(read_pss_megabytes(psutil.Process(demo.pid)))

    start_time = time.perf_counter()
    command = [get_executable_path("floorflow-demo"), "--port", "0"]
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True) as demo,
    ):
        assert demo.stdout
        threading.Thread(target=sample_memory, daemon=True).start()
        for line in demo.stdout:
            print(f"{time.perf_counter() - start_time:6.1f} s  {line}", end="", flush=True)
            if line.startswith("Running"):
                time.sleep(LIVE_SECONDS)
                stop_event.set()
                demo.terminate()
    for label, sizes in (("at the peak", max(samples, key=sum)), ("when live", samples[-1])):
        print(f"PSS {label}: {sum(sizes):,} MB; by process: {sizes}")


if __name__ == "__main__":
    main()
