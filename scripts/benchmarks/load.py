"""Load-test a hub that shares one core with its analysis process.

Each camera reports ten people at 15 fps. The nodes run on the other cores, and connect over
encrypted loopback sockets.
"""

import argparse
import os
import resource
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import psutil

from floorflow_common import settings_file
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.storage.database import open_hub_database
from floorflow_sim.harness.lane_site import build_lane_settings
from floorflow_sim.harness.load_generator import NodeLoadGenerator, run_dashboard_clients
from floorflow_sim.harness.processes import fetch_live_snapshot, find_free_port, start_hub
from floorflow_sim.scenarios import lanes

# Snapshot ages are not counted during the warm-up.
WARMUP_SECONDS = 15
BACKLOG_WARMUP_SECONDS = 3
BACKLOG_POLL_INTERVAL_SECONDS = 0.2
MAX_DRAINED_SPOOL_BATCH_COUNT = 2  # After the oldest batch; live batches keep arriving.


def run_load_test(directory: Path, camera_count: int, options: argparse.Namespace) -> None:
    """Print the hub's CPU load, memory, latency and count accuracy under `camera_count` cameras.

    The test lasts `options.seconds`, or until the periods of `options.backlog` are stored.
    """
    settings = build_lane_settings(
        directory, camera_count, options.period, f"tcp://127.0.0.1:{find_free_port()}"
    )
    settings_file.create_settings_file(directory / "site.toml", settings)
    data_directory = directory / settings.hub.data
    hub_core, *other_cores = sorted(os.sched_getaffinity(0))
    log_lines: list[str] = []
    with ExitStack() as stack:
        hub = start_hub(directory, log_lines, "taskset", "--cpu-list", str(hub_core))
        stack.callback(hub.stop)
        stack.callback(os.sched_setaffinity, 0, [hub_core, *other_cores])
        os.sched_setaffinity(0, other_cores)
        assert hub.ready_event.wait(300), log_lines
        nodes = stack.enter_context(
            closing(NodeLoadGenerator(settings, directory, options.backlog))
        )
        latencies = stack.enter_context(
            run_dashboard_clients(data_directory, settings, options.screens)
        )
        start_time = time.time()
        age_samples = []  # (sample time, age of the live snapshot in seconds)
        memory_samples = []  # The PSS in bytes of the hub, and then of each child process.
        stop_event = threading.Event()
        hub_process = psutil.Process(hub.popen.pid)

        def sample_hub() -> None:
            """Sample at random intervals, which avoids aliasing with the hub's periodic work."""
            while not stop_event.wait(np.random.default_rng().uniform(0.1, 0.4)):
                snapshot_time = fetch_live_snapshot(directory)["time"]
                age_samples.append(
                    (time.time(), time.time() - snapshot_time if snapshot_time else np.inf)
                )
                if len(age_samples) % 4 == 0:
                    processes = hub_process, *hub_process.children()
                    memory_samples.append([process.memory_full_info().pss for process in processes])

        sampler = threading.Thread(target=sample_hub)
        sampler.start()
        stack.callback(sampler.join)
        stack.callback(stop_event.set)
        start_cpu_seconds = sum(hub_process.cpu_times()[:2])
        seconds_until_drained = seconds_until_stored = np.inf
        next_poll_time = start_time
        while (now := time.time()) < start_time + options.seconds:
            nodes.run_iteration()
            if options.backlog and now > next_poll_time:
                next_poll_time = now + BACKLOG_POLL_INTERVAL_SECONDS
                if all(
                    spool.last_batch_id - spool.read_oldest_batches(1)[0]
                    <= MAX_DRAINED_SPOOL_BATCH_COUNT
                    for spool in nodes.spools
                ):
                    seconds_until_drained = min(seconds_until_drained, now - start_time)
                with open_hub_database(data_directory, is_writable=False) as database:
                    if database.table("lines").count_where("start + 2 * period > ?", [start_time]):
                        seconds_until_stored = now - start_time
                        break
        cpu_seconds = sum(hub_process.cpu_times()[:2]) - start_cpu_seconds
        cpu_fraction = cpu_seconds / (time.time() - start_time)
    warmup_end_time = start_time + (BACKLOG_WARMUP_SECONDS if options.backlog else WARMUP_SECONDS)
    ages = [age for sample_time, age in age_samples if sample_time > warmup_end_time]
    median, p99, maximum = np.quantile(ages, [0.5, 0.99, 1], method="higher")
    print(
        f"{camera_count} cameras: {cpu_fraction:.0%} of a core; "
        f"{max(sample[0] for sample in memory_samples) / 1e6:.0f} MB, and "
        f"{max(map(sum, memory_samples)) / 1e6:.0f} with the analysis; "
        f"live figures {median:.2f} s old, p99 {p99:.2f}, at most {maximum:.2f}"
    )
    if latencies:
        median, p99, maximum = 1000 * np.quantile(latencies, [0.5, 0.99, 1])
        print(
            f"  {len(latencies):,} answers: {median:.0f} ms, p99 {p99:.0f}, at most {maximum:.0f}."
        )
    if options.backlog:
        print(
            f"  Spools clear after {seconds_until_drained:.0f} s, "
            f"periods final after {seconds_until_stored:.0f} s."
        )
    print_count_accuracy(data_directory, settings)
    print(*(f"  {line}" for line in log_lines[1:] if "new zones" not in line), sep="\n", flush=True)


def print_count_accuracy(data_directory: Path, settings: SiteSettings) -> None:
    """Print the number of gaps, and the first line's count as a fraction of the expected count."""
    with open_hub_database(data_directory, is_writable=False) as database:
        period_count, mean_crossing_count = database.execute(
            "SELECT count(*), avg(inward + outward) FROM lines"
            " WHERE name = 'line 0.0' AND coverage > 0.999"
        ).fetchone()
        print(f"  Gaps in the frames: {database.table('gaps').count}")
    if period_count:
        (_, north_y), (_, south_y) = settings.line[0].ends
        expected_count = (
            abs(lanes.LANE_VELOCITIES).sum()
            * settings.period
            * (north_y - south_y)
            / lanes.CAMERA_SPACING_METERS**2
        )
        print(
            f"  {period_count} whole periods; "
            f"a line has {mean_crossing_count / expected_count:.1%} of its crossings."
        )


def main() -> None:
    """Run one load test for each camera count."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cameras", type=int, nargs="*", default=[256])
    parser.add_argument("--period", type=int, default=300)
    parser.add_argument("--seconds", type=float, default=1000)
    parser.add_argument(
        "--backlog", type=float, default=0, help="seconds of spooled frames; stop once stored"
    )
    parser.add_argument("--screens", type=int, default=0, help="the number of open dashboards")
    options = parser.parse_args()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    for camera_count in options.cameras:
        with tempfile.TemporaryDirectory() as temporary_directory:
            run_load_test(Path(temporary_directory), camera_count, options)


if __name__ == "__main__":
    main()
