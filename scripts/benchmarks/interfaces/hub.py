"""Benchmarks of a hub with stored history and live cameras: startup, commands, API and pages."""

import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec.structs import replace

from floorflow_common import settings_file
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.core.timestamps import SECONDS_PER_DAY, format_iso_timestamp
from floorflow_hub.pipeline.pattern_analysis import PatternAnalyzer
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.patterns import save_pattern_results
from floorflow_hub.storage.series import Series
from floorflow_hub.web import client
from floorflow_sim.demo import DemoTimeline, build_demo_settings
from floorflow_sim.harness.checkpoint_history import HISTORY_SECONDS, store_simulated_history
from floorflow_sim.harness.lane_site import build_lane_settings
from floorflow_sim.harness.load_generator import NodeLoadGenerator
from floorflow_sim.harness.processes import find_free_port, start_hub

from . import endpoints, pages
from .measure import (
    REPEAT_COUNT,
    BenchmarkResult,
    get_executable_path,
    monitor_peak_memory,
    time_command,
)

WORKLOAD = "36 days of history and 7 cameras, and each query is for all of it"
HISTORY_TABLES = "periods", "labels", "events", "lines", "zones", "queues", "crowd"
NEW_NODE_SOURCE = "sim:camera=south-1&since=60"


def create_site_with_history(directory: Path, day_count: int, camera_count: int) -> SiteSettings:
    """Write site.toml, and a database that repeats the demo's three days to fill `day_count`.

    The settings have the demo's areas, but the nodes of the lane scenario.
    """
    timeline = DemoTimeline.from_end_time(time.time(), 300)
    lane_settings = build_lane_settings(
        directory, camera_count, 300, f"tcp://127.0.0.1:{find_free_port()}"
    )
    demo_settings = build_demo_settings(directory, timeline, 0)
    settings = replace(
        demo_settings,
        hub=lane_settings.hub,
        node=lane_settings.node,
        keep=replace(demo_settings.keep, maps_days=day_count + 9, figures_days=day_count + 9),
        analysis=replace(demo_settings.analysis, days=2),  # A longer window would contain copies.
    )
    store_simulated_history(
        settings,
        directory / settings.hub.data,
        timeline.origin_timestamp,
        timeline.render_start_seconds,
    )
    with open_hub_database(directory / settings.hub.data, is_writable=True) as database:
        series = Series.from_area_name(database, settings, None)
        analysis = PatternAnalyzer(settings).analyze_series(series)
        assert analysis
        save_pattern_results(series, analysis[1])
        max_shift_seconds = (day_count * SECONDS_PER_DAY - 1) // HISTORY_SECONDS * HISTORY_SECONDS
        with database.atomic():
            for table in HISTORY_TABLES:
                shifted_columns = ", ".join(
                    f"[{column}] - :by" if column in ("start", "end") else f"[{column}]"
                    for column in database.table(table).columns_dict
                )
                database.execute(f"CREATE TEMP TABLE days AS SELECT * FROM {table}")
                for shift_seconds in range(max_shift_seconds, 0, -HISTORY_SECONDS):
                    database.execute(
                        f"INSERT INTO {table} SELECT {shifted_columns} FROM days",
                        {"by": shift_seconds},
                    )
                database.execute("DROP TABLE days")
            alerts = [
                ["wait", "Long wait", "X-ray", "", start_time, start_time + 600]
                for start_time in range(0, day_count * SECONDS_PER_DAY, 1800)
            ]
            database.conn.executemany("INSERT INTO alerts VALUES (NULL, ?, ?, ?, ?, ?, ?)", alerts)
    settings_file.create_settings_file(directory / "site.toml", settings)
    return settings


def benchmark_hub(directory: Path, scale: float) -> Iterator[BenchmarkResult]:
    """Time a hub's startup, then its interfaces under load, then the commands for a stopped hub."""
    day_count = round(36 * scale)
    # Each repetition of the write benchmark deletes one node.
    settings = create_site_with_history(directory, day_count, max(round(7 * scale), REPEAT_COUNT))
    data_directory = directory / settings.hub.data
    log_lines: list[str] = []
    start_time = time.perf_counter()
    hub = start_hub(directory, log_lines)
    try:
        with monitor_peak_memory(hub.popen.pid) as peaks:
            assert hub.ready_event.wait(300), log_lines
            yield _measure_startup("`floorflow-hub serve`, until it listens", start_time, peaks)
            with _run_load_generator(settings, directory):
                while not client.call_api(data_directory, "GET", "/health")["last_analysis"]:
                    time.sleep(0.1)
                yield _measure_startup(
                    "`floorflow-hub serve`, until it has analysed two days", start_time, peaks
                )
        with _run_load_generator(settings, directory):
            yield from endpoints.benchmark_read_endpoints(
                data_directory, settings, day_count, hub.popen.pid
            )
            yield from pages.benchmark_pages(
                client.build_login_link(data_directory, 3600), hub.popen.pid
            )
            yield from _benchmark_hub_commands(directory, data_directory, settings)
            yield from _benchmark_new_node(directory / "new", data_directory, settings)
            yield from endpoints.benchmark_write_endpoints(data_directory, settings, hub.popen.pid)
    finally:
        hub.stop()
    yield time_command(directory, "floorflow-hub restore", data_directory)
    yield time_command(
        directory, "floorflow-hub name", data_directory, 1, "Lanes", case_name="the hub stopped"
    )


def _measure_startup(name: str, start_time: float, peaks: dict[int, float]) -> BenchmarkResult:
    """Return the time since `start_time`, a `perf_counter` value, and the sum of `peaks`."""
    return BenchmarkResult(name, time.perf_counter() - start_time, sum(peaks.values()))


@contextmanager
def _run_load_generator(settings: SiteSettings, directory: Path) -> Iterator[None]:
    """Send simulated frames from every node in `settings`, on a thread, until the context exits."""
    stop_event = threading.Event()

    def send_frames() -> None:
        with closing(NodeLoadGenerator(settings, directory)) as nodes:
            while not stop_event.is_set():
                nodes.run_iteration()

    thread = threading.Thread(target=send_frames)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def _benchmark_hub_commands(
    directory: Path, data_directory: Path, settings: SiteSettings
) -> Iterator[BenchmarkResult]:
    """Time the `floorflow-hub` commands that are used while the hub runs."""
    now = int(time.time())
    events = client.call_api(
        data_directory, "GET", f"/events?start={now - HISTORY_SECONDS}&end={now}"
    )
    for command, *arguments in (
        ("link", data_directory),
        ("invite", data_directory, "spare"),
        ("name", data_directory, 1, "Lanes"),
        ("expect", data_directory, format_iso_timestamp(events[0]["start"], settings.tzinfo)),
        ("relabel", data_directory, "A", "B", "normal"),
        ("relearn", data_directory),
        ("privacy",),
        ("backup", data_directory),
    ):
        yield time_command(directory, f"floorflow-hub {command}", *arguments)
    for name in ("counts.csv", "queues.parquet"):
        yield time_command(
            directory, "floorflow-hub export", data_directory, "--out", name, case_name=name
        )
    # Tracks in straight lanes determine no camera pose, so the calibration ends with an error.
    yield time_command(
        directory, "floorflow-hub calibrate --seconds 0", data_directory, allow_failure=True
    )
    yield time_command(directory, "floorflow-hub doctor", allow_failure=True)


def _benchmark_new_node(
    node_directory: Path, data_directory: Path, settings: SiteSettings
) -> Iterator[BenchmarkResult]:
    """Time the enrollment, diagnostics and startup of a node in a temporary `node_directory`."""
    node_directory.mkdir()
    code = client.call_api(data_directory, "POST", "/setup/invitation", {"node": "new"})["code"]
    options = "--hub", settings.hub.listen, "--code", code, "--source", NEW_NODE_SOURCE
    yield time_command(node_directory, "floorflow-edge enroll", *options)
    yield time_command(node_directory, "floorflow-edge doctor", allow_failure=True)
    start_time = time.perf_counter()
    argv = [get_executable_path("floorflow-edge"), "run"]
    with (
        subprocess.Popen(argv, cwd=node_directory, stderr=subprocess.DEVNULL) as node,
        monitor_peak_memory(node.pid) as peaks,
    ):
        while not client.call_api(data_directory, "GET", "/cameras")[-1]["outline"]:
            assert node.poll() is None, f"floorflow-edge run exited with status {node.returncode}"
            time.sleep(0.1)
        yield _measure_startup(
            "`floorflow-edge run`, until the hub has its view", start_time, peaks
        )
        node.terminate()
    shutil.rmtree(node_directory)
