"""Seeded fault injection into real hub and node processes, compared with a fault-free run."""

import resource
import signal
import time
from bisect import bisect
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from sqlite_utils import Database

from floorflow_common import keys, protocol, settings_file
from floorflow_common.sqlite import open_database
from floorflow_edge.settings import CameraSettings, NodeSettings
from floorflow_hub.application import open_pipeline
from floorflow_hub.pipeline.site_pipeline import SitePipeline
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.gaps import CameraGap
from floorflow_hub.storage.inbox import INBOX_FILE_NAME, Inbox
from floorflow_hub.storage.inbox_schema import migrations
from floorflow_sim.harness.deliveries import build_utc_delivery, commit_delivery, finalize_periods
from floorflow_sim.harness.fake_node import FPS, WALKER_FRACTION
from floorflow_sim.harness.lane_site import build_lane_settings
from floorflow_sim.harness.processes import (
    ManagedProcess,
    find_free_port,
    start_fake_node,
    start_hub,
)
from floorflow_sim.harness.simulated_clock import SimulatedClock
from floorflow_sim.harness.stored_gaps import load_gaps
from floorflow_sim.harness.tcp_proxy import TcpProxy
from floorflow_sim.scenarios import lanes

NODE_COUNT = 3
PERIOD_SECONDS = 10
PERIOD_TIMEOUT_SECONDS = 300
MEAN_FAULT_INTERVAL_SECONDS = 1.5
MAX_CLOCK_ERROR_SECONDS = 0.05  # The reference run does not reproduce any more than this.
FAULT_PROBABILITIES = {
    "hub killed": 0.14,
    "node killed": 0.12,
    "node rebooted": 0.06,
    "partition": 0.18,
    "receipts lost": 0.12,
    "hub's disk full": 0.14,
    "node's disk full": 0.12,
    "node's clock stepped": 0.12,
}
COMPARED_COLUMNS_BY_TABLE = {
    "periods": "start, round(people, 6), round(coverage, 6), grid, occupied, observed",
    "lines": "start, name, inward, outward, round(coverage, 6)",
}


@dataclass
class FaultInjectionResult:
    """The injected faults, the processes' output, and the differences from the reference run."""

    fault_counts: Counter[str] = field(default_factory=Counter)
    log_lines: list[str] = field(default_factory=list)
    gaps: list[CameraGap] = field(default_factory=list)
    # Gaps during which the camera's node was not killed.
    unexplained_gaps: list[CameraGap] = field(default_factory=list)
    period_count: int = 0
    crossing_count: int = 0
    mismatched_periods: list[tuple[str, int]] = field(default_factory=list)  # (table, start)


class _FaultInjector:
    """A hub process and its node processes, each node connected through its own proxy."""

    def __init__(self, directory: Path, stack: ExitStack, log_lines: list[str]) -> None:
        """Write the settings to `directory` and start the processes, which `stack` will stop."""
        self._directory = directory
        self._log_lines = log_lines
        port = find_free_port()
        self.settings = build_lane_settings(
            directory, NODE_COUNT, PERIOD_SECONDS, f"tcp://127.0.0.1:{port}"
        )
        settings_file.create_settings_file(directory / "site.toml", self.settings)
        hub_key = keys.load_public_key(directory / self.settings.hub.data)
        self._proxies = [stack.enter_context(closing(TcpProxy(port))) for _ in range(NODE_COUNT)]
        for i, proxy in enumerate(self._proxies):
            node_settings = NodeSettings(
                f"tcp://127.0.0.1:{proxy.port}", hub_key, (CameraSettings("c"),), f"n{i}"
            )
            settings_file.create_settings_file(directory / f"n{i}.toml", node_settings)
        self.reboot_times: list[list[float]] = [[] for _ in range(NODE_COUNT)]
        self.kill_times: list[list[float]] = [[] for _ in range(NODE_COUNT)]
        self.hub_process = start_hub(directory, log_lines)
        self.node_processes = [self._start_node(i) for i in range(NODE_COUNT)]
        stack.callback(self.stop_processes)

    def inject_fault(self, fault_type: str, node_index: int) -> Callable[[], object]:
        """Inject a fault from FAULT_PROBABILITIES, and return a callback that clears it."""
        node = self.node_processes[node_index]
        if fault_type == "hub killed":
            self.hub_process.stop(kill=True)
            self.hub_process = start_hub(self._directory, self._log_lines)
        elif fault_type in ("node killed", "node rebooted"):
            node.stop(kill=True)
            self.kill_times[node_index].append(time.time())
            if fault_type == "node rebooted":
                self.reboot_times[node_index].append(time.time())
            self.node_processes[node_index] = self._start_node(node_index)
        elif fault_type == "node's clock stepped":
            node.ready_event.wait(60)  # SIGUSR1 terminates a node that has no handler yet.
            node.popen.send_signal(signal.SIGUSR1)
        elif fault_type in ("partition", "receipts lost"):
            self._proxies[node_index].drop_upstream = fault_type == "partition"
            self._proxies[node_index].drop_downstream = True
            return self._proxies[node_index].restore_link
        else:
            process = self.hub_process if fault_type == "hub's disk full" else node
            _set_file_size_limit(process, 0)
            return partial(_set_file_size_limit, process, resource.RLIM_INFINITY)
        return lambda: None

    def restart_exited_processes(self) -> None:
        """Restart processes as a service manager would. A full disk at startup makes them exit."""
        if self.hub_process.popen.poll() is not None:
            self.hub_process = start_hub(self._directory, self._log_lines)
        for i, node in enumerate(self.node_processes):
            if node.popen.poll() is not None:
                self.node_processes[i] = self._start_node(i)

    def stop_processes(self) -> None:
        """Stop the nodes, then the hub."""
        for process in (*self.node_processes, self.hub_process):
            process.stop()

    def load_clock_errors(self, index: int) -> list[float]:
        """Return the error, in seconds, of the stopped hub's clock offset for each boot of a node.

        The true offsets are whole seconds. A boot that the hub never measured has no error.
        """
        with closing(Inbox(self._directory / self.settings.hub.data / INBOX_FILE_NAME)) as inbox:
            offsets = np.array(
                [
                    inbox.get_clock_offset(f"n{index}", f"{index}.{boot}") or 0
                    for boot in range(len(self.reboot_times[index]) + 1)
                ]
            )
        errors = offsets - offsets.round()
        return errors.clip(-MAX_CLOCK_ERROR_SECONDS, MAX_CLOCK_ERROR_SECONDS).tolist()

    def _start_node(self, index: int) -> ManagedProcess:
        """Start a node, with a boot id that changes only on a simulated reboot."""
        boot_id = f"{index}.{len(self.reboot_times[index])}"
        return start_fake_node(self._directory, self._log_lines, f"n{index}.toml", index, boot_id)


def run_fault_injection(directory: Path, fault_count: int, seed: int) -> FaultInjectionResult:
    """Inject `fault_count` faults in real time, then compare the database with a reference run.

    Faults arrive as a Poisson process. Network and disk faults are cleared after 0.5 to 8 s.
    """
    rng = np.random.default_rng(seed)
    result = FaultInjectionResult()
    with ExitStack() as stack:
        injector = _FaultInjector(directory, stack, result.log_lines)
        data_directory = directory / injector.settings.hub.data
        _wait_for_current_period(injector, data_directory)
        start = time.time() // PERIOD_SECONDS * PERIOD_SECONDS
        active_faults: list[tuple[float, Callable[[], object]]] = []
        fault_types = rng.choice(
            list(FAULT_PROBABILITIES), fault_count, p=list(FAULT_PROBABILITIES.values())
        ).tolist()
        next_fault_time = time.time()
        while fault_types or active_faults:
            if fault_types and time.time() >= next_fault_time:
                fault_type = fault_types.pop()
                result.fault_counts[fault_type] += 1
                clear_fault = injector.inject_fault(fault_type, int(rng.integers(NODE_COUNT)))
                active_faults.append((time.time() + rng.uniform(0.5, 8), clear_fault))
                next_fault_time += rng.exponential(MEAN_FAULT_INTERVAL_SECONDS)
            for clear_time, clear_fault in active_faults.copy():
                if clear_time <= time.time():
                    active_faults.remove((clear_time, clear_fault))
                    clear_fault()
            injector.restart_exited_processes()
            time.sleep(0.02)
        end = _wait_for_current_period(injector, data_directory)
    with open_hub_database(data_directory, is_writable=False) as database:
        _compare_with_reference(result, database, injector, directory / "clean", (start, end))
    return result


def _set_file_size_limit(process: ManagedProcess, max_bytes: int) -> None:
    """Set RLIMIT_FSIZE if `process` is running. At 0 every file write fails, as on a full disk."""
    if process.popen.poll() is None:
        resource.prlimit(
            process.popen.pid, resource.RLIMIT_FSIZE, (max_bytes, resource.RLIM_INFINITY)
        )


def _wait_for_current_period(injector: _FaultInjector, data_directory: Path) -> float:
    """Wait until the period that is in progress is final, and return its end time."""
    start = time.time() // PERIOD_SECONDS * PERIOD_SECONDS
    deadline = time.monotonic() + PERIOD_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        injector.restart_exited_processes()
        if injector.hub_process.ready_event.wait(0.2):
            path = data_directory / INBOX_FILE_NAME
            with closing(open_database(path, migrations, is_writable=False)) as inbox:
                if inbox.table("cursors").count_where("final_until > ?", [start]) == NODE_COUNT:
                    return start + PERIOD_SECONDS
            time.sleep(0.2)
    raise TimeoutError(
        f"timed out after {PERIOD_TIMEOUT_SECONDS} s waiting for the hub to store the period "
        f"that starts at {start:.0f}"
    )


def _compare_with_reference(
    result: FaultInjectionResult,
    database: Database,
    injector: _FaultInjector,
    reference_directory: Path,
    time_range: tuple[float, float],
) -> None:
    """Fill in `result` from the gaps in `database` and its differences from a reference run."""
    result.gaps = load_gaps(database)
    for gap in result.gaps:
        kill_times = injector.kill_times[int(gap.camera.removeprefix("n").removesuffix("/c"))]
        if not any(gap.start - 0.1 <= kill_time <= gap.end + 0.1 for kill_time in kill_times):
            result.unexplained_gaps.append(gap)
    clock = SimulatedClock(time_range[1] + PERIOD_SECONDS)
    with open_pipeline(
        injector.settings, reference_directory, "simulated centroids", clock
    ) as reference:
        _deliver_reference_frames(reference, injector, time_range[0], result.gaps)
        # Skip the first period, which differs because the reference run starts with no tracks.
        condition, bounds = (
            "start >= ? AND start < ?",
            [time_range[0] + PERIOD_SECONDS, time_range[1]],
        )
        for table, columns in COMPARED_COLUMNS_BY_TABLE.items():
            query = f"SELECT {columns} FROM {table} WHERE {condition}"
            actual_rows = set(database.execute(query, bounds))
            expected_rows = set(reference.database.execute(query, bounds))
            result.mismatched_periods += sorted(
                {(table, row[0]) for row in actual_rows ^ expected_rows}
            )
        result.period_count = reference.database.table("periods").count_where(condition, bounds)
        # `expected_rows` is from the last table, "lines": inward plus outward.
        result.crossing_count = sum(row[2] + row[3] for row in expected_rows)


def _deliver_reference_frames(
    pipeline: SitePipeline, injector: _FaultInjector, start_time: float, gaps: list[CameraGap]
) -> None:
    """Deliver every frame outside `gaps` once and in order, and finalize the periods.

    The times include the hub's clock errors, since a millisecond can decide a tie between tracks.
    """
    now = pipeline.clock.get_utc_time()
    for column, node in enumerate(pipeline.settings.node):
        node_gaps = [gap for gap in gaps if gap.camera == f"{node.name}/c"]
        clock_errors = injector.load_clock_errors(column)
        frames = [
            protocol.DetectionFrame(
                n,
                n / FPS + clock_errors[bisect(injector.reboot_times[column], n / FPS)],
                lanes.simulate_packed_detections(n / FPS, column, WALKER_FRACTION),
            )
            for n in range(int(start_time - 1) * FPS, int(now) * FPS)
            if not any(gap.start + 0.5 / FPS < n / FPS < gap.end - 0.5 / FPS for gap in node_gaps)
        ]
        batch = protocol.FrameBatch("clean", "c", lanes.PACKED_VISIBILITY_MASK, None, frames)
        commit_delivery(pipeline, node.name, build_utc_delivery([batch], now))
    finalize_periods(pipeline)
