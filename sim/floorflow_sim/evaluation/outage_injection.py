"""Seeded outages and edits over weeks of simulated time, compared with a fault-free run.

Two pipelines share one clock, the captured frames and the edits, and only one has the faults. The
cameras capture in short sessions that are hours apart, so that a long outage takes few frames.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from floorflow_hub.core.settings import SiteNodeSettings, SiteSettings
from floorflow_sim.harness.deliveries import finalize_periods
from floorflow_sim.harness.pipeline_site import (
    FPS,
    NODE_POSITIONS,
    PipelineSite,
    build_node_settings,
    build_two_room_settings,
    simulate_frames,
)
from floorflow_sim.harness.simulated_clock import SimulatedClock

START_TIME = 1_800_000_000
STEP_SECONDS = 5  # There is one fault or edit in each step of a session.
SESSION_STEP_COUNT = 16
MAX_SESSION_GAP_SECONDS = 12 * 3600
MAX_OUTAGE_SECONDS = 20 * 3600
MAX_DEAD_SECONDS = 30 * 3600  # Beyond `keep.points_hours`.
MAX_STAGGER_SECONDS = 300
MAX_DELIVERY_FRAME_COUNT = 4 * STEP_SECONDS * FPS
PERIOD_CHOICES_SECONDS = 20, 30, 45, 60
NODE_NAMES_BY_KEY = {build_node_settings(name).key: name for name in NODE_POSITIONS}

type Edit = Callable[[SiteSettings, np.random.Generator], SiteSettings]


def change_period(settings: SiteSettings, rng: np.random.Generator) -> SiteSettings:
    choices = [seconds for seconds in PERIOD_CHOICES_SECONDS if seconds != settings.period]
    return replace(settings, period=int(rng.choice(choices)))


def remove_or_restore_node(settings: SiteSettings, rng: np.random.Generator) -> SiteSettings:
    """Enroll a removed node again, or remove any but the first. At most two are missing."""
    removed_keys = sorted(NODE_NAMES_BY_KEY.keys() - {node.key for node in settings.node})
    if rng.random() < 0.75 * len(removed_keys):
        node = build_node_settings(NODE_NAMES_BY_KEY[rng.choice(removed_keys)])
        return replace(settings, node=(*settings.node, node))
    index = rng.integers(1, len(settings.node))
    return replace(settings, node=settings.node[:index] + settings.node[index + 1 :])


def turn_camera(settings: SiteSettings, rng: np.random.Generator) -> SiteSettings:
    nodes = list(settings.node)
    index = rng.integers(len(nodes))
    camera = replace(nodes[index].camera[0], heading=float(rng.uniform(86, 94)))
    nodes[index] = replace(nodes[index], camera=(camera,))
    return replace(settings, node=tuple(nodes))


def redraw_line(settings: SiteSettings, rng: np.random.Generator) -> SiteSettings:
    lines = list(settings.line)
    index = rng.integers(len(lines))
    x = float(rng.uniform(4, 8))
    (_, first_y), (_, second_y) = lines[index].ends
    lines[index] = replace(lines[index], ends=((x, first_y), (x, second_y)))
    return replace(settings, line=tuple(lines))


def rename_entry(settings: SiteSettings, rng: np.random.Generator) -> SiteSettings:
    """Add a suffix to the name of a line, zone, queue, area or node, or remove it."""
    table = str(rng.choice(["line", "zone", "queue", "area", "node"]))
    entries = list(getattr(settings, table))
    index = rng.integers(len(entries))
    name = entries[index].name
    new_name = name.removesuffix("-2") if name.endswith("-2") else f"{name}-2"
    entries[index] = replace(entries[index], name=new_name)
    return replace(settings, **{table: tuple(entries)})


# To test another edit, add it here. Both runs apply it at the same time.
EDITS: dict[str, Edit] = {
    "period changed": change_period,
    "node removed or restored": remove_or_restore_node,
    "camera turned": turn_camera,
    "line redrawn": redraw_line,
    "entry renamed": rename_entry,
}
EDIT_PROBABILITY = 0.25
FAULT_PROBABILITIES = {
    "node outage": 0.3,
    "site outage": 0.05,
    "camera dead": 0.05,
    "hub killed": 0.4,
    "receipt lost": 0.2,
}


@dataclass
class OutageInjectionResult:
    """The injected faults and edits, and the differences from the fault-free run."""

    fault_counts: Counter[str] = field(default_factory=Counter)
    max_delay_seconds: float = 0  # From a frame's capture to its delivery.
    row_counts: dict[str, int] = field(default_factory=dict)  # Of the fault-free run, by table.
    crossing_count: int = 0
    served_count: int = 0
    revised_row_count: int = 0
    mismatched_rows: list[tuple[str, str, int]] = field(default_factory=list)  # Table, name, start.
    has_leftover_frames: bool = False  # After `keep.points_hours`.


class _OutageInjector:
    """Steps both sites, and holds the state of the faults."""

    def __init__(self, faulty: PipelineSite, clean: PipelineSite, seed: int) -> None:
        self._faulty = faulty
        self._clean = clean
        self._clock = clean.clock
        self._rng = np.random.default_rng(seed)
        # By node key, in UTC.
        self._reconnect_times = dict.fromkeys(NODE_NAMES_BY_KEY, 0.0)
        self._repair_times = dict.fromkeys(NODE_NAMES_BY_KEY, 0.0)
        self.result = OutageInjectionResult()
        # Even a short run has an outage of MAX_OUTAGE_SECONDS.
        self._disconnect_node(faulty.settings.node[0], math.inf)

    def run_session(self, step_count: int) -> None:
        """Capture and deliver frames, with one fault or edit in each step."""
        for _ in range(step_count):
            start = self._clock.utc_time
            self._clock.advance_time(STEP_SECONDS)
            for node in self._clean.settings.node:
                if start >= self._repair_times[node.key]:
                    frames = simulate_frames(
                        NODE_NAMES_BY_KEY[node.key], start, self._clock.utc_time
                    )
                    self._faulty.spools[node.key] += frames
                    self._clean.spools[node.key] += frames
                    self._clean.deliver_frames(node)
            self._deliver_backlogs()
            if self._rng.random() < EDIT_PROBABILITY:
                self._apply_edit()
            else:
                self._inject_fault()
            self._finalize_periods()

    def run_gap(self, seconds: int) -> None:
        """Pass `seconds` without capturing, in which nodes reconnect and deliver their backlogs."""
        end = self._clock.utc_time + seconds
        while (now := self._clock.utc_time) < end:
            next_times = [
                max(self._reconnect_times[key], now + STEP_SECONDS)
                for key, spool in self._faulty.spools.items()
                if spool
            ]
            self._clock.advance_time(math.ceil(min([end, *next_times]) - now))
            self._deliver_backlogs()
            self._finalize_periods()

    def draw_duration(self, max_seconds: float) -> int:
        """Return a log-uniform number of seconds, or with probability 1/8 the maximum."""
        exponent = min(self._rng.uniform(0, 8 / 7), 1)
        return round(STEP_SECONDS * (max_seconds / STEP_SECONDS) ** exponent)

    def _finalize_periods(self) -> None:
        finalize_periods(self._faulty.pipeline)
        finalize_periods(self._clean.pipeline)

    def _list_connected_nodes(self) -> list[SiteNodeSettings]:
        now = self._clock.utc_time
        return [n for n in self._faulty.settings.node if self._reconnect_times[n.key] <= now]

    def _deliver_backlogs(self) -> None:
        """Let each connected node deliver once, with some of the finalizer's steps in between."""
        for node in self._list_connected_nodes():
            if spool := self._faulty.spools[node.key]:
                delay_seconds = self._clock.utc_time - spool[0].time
                self.result.max_delay_seconds = max(self.result.max_delay_seconds, delay_seconds)
                self._faulty.deliver_frames(node, MAX_DELIVERY_FRAME_COUNT)
                for _ in range(self._rng.integers(4)):
                    self._faulty.pipeline.run_finalizer_step()

    def _apply_edit(self) -> None:
        """Apply one of EDITS to both sites. A node that it removes delivers its frames first."""
        name = str(self._rng.choice(list(EDITS)))
        self.result.fault_counts[name] += 1
        settings = EDITS[name](self._clean.settings, self._rng)
        for node in self._faulty.settings.node:
            if all(node.key != other.key for other in settings.node):
                self._faulty.deliver_frames(node)
        self._faulty.apply_settings(settings)
        self._clean.apply_settings(settings)

    def _inject_fault(self) -> None:
        """Inject one of FAULT_PROBABILITIES."""
        rng = self._rng
        now = self._clock.utc_time
        name = str(rng.choice(list(FAULT_PROBABILITIES), p=list(FAULT_PROBABILITIES.values())))
        self.result.fault_counts[name] += 1
        nodes = self._list_connected_nodes() or self._faulty.settings.node
        node = nodes[rng.integers(len(nodes))]
        if name == "node outage":
            self._disconnect_node(node, now + self.draw_duration(MAX_OUTAGE_SECONDS))
        elif name == "site outage":
            end = now + self.draw_duration(MAX_OUTAGE_SECONDS)
            for node in self._faulty.settings.node:
                self._disconnect_node(node, end + self.draw_duration(MAX_STAGGER_SECONDS))
        elif name == "camera dead":
            self._repair_times[node.key] = now + self.draw_duration(MAX_DEAD_SECONDS)
        elif name == "hub killed":
            for _ in range(rng.integers(40)):
                self._faulty.pipeline.run_finalizer_step()
            self._faulty.restart_pipeline()
        else:
            self._faulty.deliver_frames(node, MAX_DELIVERY_FRAME_COUNT, is_receipt_lost=True)

    def _disconnect_node(self, node: SiteNodeSettings, until: float) -> None:
        """Disconnect a node, but only until its oldest frame is MAX_OUTAGE_SECONDS old."""
        spool = self._faulty.spools[node.key]
        oldest_time = spool[0].time if spool else self._clock.utc_time
        until = max(until, self._reconnect_times[node.key])
        self._reconnect_times[node.key] = min(until, oldest_time + MAX_OUTAGE_SECONDS)


def run_outage_injection(directory: Path, fault_count: int, seed: int) -> OutageInjectionResult:
    """Inject `fault_count` faults and edits, and compare the final rows with the fault-free run."""
    clock = SimulatedClock(START_TIME)
    settings = build_two_room_settings(PERIOD_CHOICES_SECONDS[0])
    with (
        PipelineSite(directory / "faulty", settings, clock) as faulty,
        PipelineSite(directory / "clean", settings, clock) as clean,
    ):
        injector = _OutageInjector(faulty, clean, seed)
        for first_index in range(0, fault_count, SESSION_STEP_COUNT):
            injector.run_session(min(SESSION_STEP_COUNT, fault_count - first_index))
            injector.run_gap(injector.draw_duration(MAX_SESSION_GAP_SECONDS))
        injector.run_gap(int(3600 * settings.keep.points_hours) + 1)
        result = injector.result
        actual_rows = faulty.load_results()
        for table, expected_rows in clean.load_results().items():
            result.row_counts[table] = len(expected_rows)
            result.mismatched_rows += sorted(
                {(table, row[0], row[1]) for row in actual_rows[table] ^ expected_rows}
            )
        result.crossing_count, result.served_count = clean.pipeline.database.execute(
            "SELECT (SELECT sum(inward + outward) FROM lines), sum(served) FROM queues"
        ).fetchone()
        result.revised_row_count = faulty.pipeline.database.table("revisions").count
        result.has_leftover_frames = faulty.pipeline.inbox.find_earliest_second() is not None
    return result
