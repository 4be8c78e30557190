"""Late nodes, dead cameras, restarts and edits, against a run without them, in simulated time."""

import shutil
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from floorflow_hub.core.settings import CountingLine
from floorflow_hub.pipeline.period_scheduler import DELIVERY_TIMEOUT_SECONDS
from floorflow_hub.pipeline.snapshot import StoredMetricsCache
from floorflow_sim.evaluation.outage_injection import (
    EDITS,
    FAULT_PROBABILITIES,
    MAX_OUTAGE_SECONDS,
    run_outage_injection,
)
from floorflow_sim.harness.deliveries import finalize_periods
from floorflow_sim.harness.pipeline_site import (
    FPS,
    NODE_POSITIONS,
    PipelineSite,
    build_two_room_settings,
    simulate_frames,
)
from floorflow_sim.harness.simulated_clock import SimulatedClock

START = 1_800_000_000  # 08:00 UTC
PERIOD_SECONDS = 20
END = START + 4 * PERIOD_SECONDS
SETTINGS = build_two_room_settings(PERIOD_SECONDS)
NODES = {node.name: node for node in SETTINGS.node}


class Site(PipelineSite):
    """The two rooms, with the clock at START."""

    def __init__(self, directory):
        super().__init__(directory, SETTINGS, SimulatedClock(START))

    def run_until(self, end, *, step_seconds=5, offline=(), dead=(), is_live=False):
        """Capture frames until `end`. Nodes in `offline` spool theirs; `dead` ones have none."""
        while (start := self.clock.utc_time) < end:
            self.clock.advance_time(min(step_seconds, end - start))
            for node in self.settings.node:
                if node.name not in dead:
                    self.spools[node.key] += simulate_frames(node.name, start, self.clock.utc_time)
                if node.name not in offline:
                    self.deliver_frames(node, 10 * FPS)
            while is_live and self.pipeline.run_live_step():
                pass
            finalize_periods(self.pipeline)

    def deliver_backlog(self, *node_names):
        """Deliver each node's spool, 10 s of frames at a time."""
        for node in map(NODES.get, node_names):
            while self.spools[node.key]:
                self.deliver_frames(node, 10 * FPS)
                finalize_periods(self.pipeline)

    def load_results_until_end(self):
        """Return the rows of the periods before END."""
        return {
            table: {row for row in rows if row[1] < END}
            for table, rows in self.load_results().items()
        }

    def build_snapshot(self):
        now = self.clock.utc_time
        stored_metrics = StoredMetricsCache(self.pipeline.database, self.settings, now)
        return self.pipeline.build_snapshot(stored_metrics, now)

    def fetch_rows(self, query, *parameters):
        return self.pipeline.database.execute(query, parameters).fetchall()

    def count_crossings(self, line_name):
        """Return the line's stored crossings and observed seconds before END."""
        query = "SELECT sum(inward + outward), sum(period * coverage) FROM lines"
        return self.fetch_rows(f"{query} WHERE name = ? AND start < ?", line_name, END)[0]


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """A run without faults, with `today_in` of each line at every second."""
    with Site(tmp_path_factory.mktemp("clean")) as site:
        site.today_counts = {}
        for now in range(START + 1, END + 2):
            site.run_until(now, is_live=True)
            lines = site.build_snapshot().lines
            site.today_counts[now] = {name: line.today_in for name, line in lines.items()}
        assert site.count_crossings("door b")[0] > 30
        assert site.fetch_rows("SELECT * FROM revisions") == []
        yield site


def test_outage_injection_gives_rows_of_clean_run(tmp_path):
    result = run_outage_injection(tmp_path, 96, seed=2)
    assert result.fault_counts.keys() == EDITS.keys() | FAULT_PROBABILITIES.keys()
    assert result.max_delay_seconds >= MAX_OUTAGE_SECONDS
    assert min(result.crossing_count, result.served_count, result.revised_row_count) > 30
    assert (result.mismatched_rows, result.has_leftover_frames) == ([], False)


def test_finalizer_counts_every_frame_when_nodes_reconnect_in_turn_after_hours(site, clean):
    site.run_until(END + 1, offline=NODE_POSITIONS)
    site.clock.advance_time(20 * 3600)
    for node_name in NODE_POSITIONS:
        site.deliver_backlog(node_name)
        site.clock.advance_time(30)
        finalize_periods(site.pipeline)
    assert site.load_results_until_end() == clean.load_results_until_end()


def test_finalizer_computes_each_period_once_for_one_backlog(site, clean):
    site.run_until(START + 5)
    site.run_until(END + 15, offline=["a1"])
    assert site.load_results_until_end() != clean.load_results_until_end()
    previous_count = site.pipeline.finalizer.stored_period_count
    site.deliver_backlog("a1")
    assert site.pipeline.finalizer.stored_period_count - previous_count == 4
    assert site.load_results_until_end() == clean.load_results_until_end()
    assert site.pipeline.inbox.find_earliest_second() == END
    query = "SELECT DISTINCT name, revision, time FROM revisions ORDER BY name"
    assert site.fetch_rows(query) == [
        (name, 1, END + 15) for name in ("door a", "queue a", "room a", "site", "zone a")
    ]


def test_finalizer_stores_other_group_within_period_when_camera_is_dead(site, clean):
    site.run_until(START + 5)
    for end in range(START + PERIOD_SECONDS, END + 1, PERIOD_SECONDS):
        site.run_until(end + PERIOD_SECONDS - 5, dead=["a1"])
        assert site.fetch_rows("SELECT max(start) FROM lines WHERE name = 'door b'") == [
            (end - PERIOD_SECONDS,)
        ]
    actual, expected = (
        {row for rows in each.load_results_until_end().values() for row in rows if "b" in row[0]}
        for each in (site, clean)
    )
    assert actual == expected
    # The area over both groups is stored too, with its coverage and the arrivals that were seen.
    query = "SELECT coverage, arrivals FROM periods JOIN series ON id = series WHERE area = 'site'"
    assert [0.8 < coverage < 0.9 and count > 0 for coverage, count in site.fetch_rows(query)] == [
        True
    ] * 4
    inbox = site.pipeline.inbox
    kept_frames = inbox.load_frames(inbox.make_frame_range(START, END, list(SETTINGS.cameras)))
    assert {inbox.views[i].camera_id[0] for i in kept_frames.view_ids.tolist()} == {"a"}
    (late_camera,) = site.build_snapshot().late_cameras
    assert (late_camera.name, late_camera.since) == ("a1/c", START + 5)
    assert late_camera.places == ["door a", "zone a", "queue a", "room a", "site"]

    site.clock.advance_time(START + 3600 * SETTINGS.keep.points_hours + 1 - site.clock.utc_time)
    finalize_periods(site.pipeline)
    assert inbox.find_earliest_second() == START + PERIOD_SECONDS


def test_finalizer_deletes_provisional_frames_when_they_fill_disk(site, monkeypatch):
    site.run_until(START + 2 * PERIOD_SECONDS - 5, dead=["a1"])
    assert [(c.name, c.since) for c in site.build_snapshot().late_cameras] == [("a1/c", START)]
    for free_bytes, expected_second in ((10**8, START), (1000, START + PERIOD_SECONDS)):
        usage = SimpleNamespace(free=free_bytes)
        monkeypatch.setattr(shutil, "disk_usage", lambda _, usage=usage: usage)
        finalize_periods(site.pipeline)
        assert site.pipeline.inbox.find_earliest_second() == expected_second


@pytest.mark.parametrize("down_seconds", [0, 25])
def test_today_count_is_right_or_unknown_after_restart_with_dead_camera(site, clean, down_seconds):
    site.run_until(START + 5, is_live=True)
    site.run_until(START + 37, dead=["a1"], is_live=True)
    for node in SETTINGS.node:
        if node.name != "a1":
            site.spools[node.key] += simulate_frames(
                node.name, START + 37, START + 37 + down_seconds
            )
    site.clock.advance_time(down_seconds)
    site.restart_pipeline()
    counts = {START: site.build_snapshot().lines["door b"].today_in}
    for now in range(START + 38 + down_seconds, END + 1):
        site.run_until(now, dead=["a1"], is_live=True)
        counts[now] = site.build_snapshot().lines["door b"].today_in
    known_counts = {now: count for now, count in counts.items() if count is not None}
    assert known_counts == {now: clean.today_counts[now]["door b"] for now in known_counts}
    assert END in known_counts


def test_finalizer_counts_acknowledged_frames_of_removed_node(site, clean):
    site.run_until(START + 5)
    site.run_until(END, offline=["b0"])
    site.apply_settings(replace(SETTINGS, node=SETTINGS.node[:-1]))
    site.clock.advance_time(DELIVERY_TIMEOUT_SECONDS)
    site.deliver_backlog("b0")
    site.clock.advance_time(DELIVERY_TIMEOUT_SECONDS)
    finalize_periods(site.pipeline)
    assert site.load_results_until_end() == clean.load_results_until_end()


@pytest.mark.parametrize("period_seconds", [8, 16, 80])
def test_finalizer_counts_each_crossing_once_across_change_of_period(site, clean, period_seconds):
    site.run_until(START + 35)
    site.apply_settings(replace(SETTINGS, period=period_seconds))
    site.run_until(END + 1)
    assert site.count_crossings("door b") == clean.count_crossings("door b")


def test_finalizer_keeps_open_waits_when_new_line_merges_and_splits_groups(site, clean):
    bridge = CountingLine("bridge", ((1, 1), (1, 101)))
    for end, lines in ((START + 25, (*SETTINGS.line, bridge)), (START + 65, SETTINGS.line)):
        site.run_until(end)
        site.apply_settings(replace(SETTINGS, line=lines))
    site.run_until(END + 1)
    query = "SELECT name, start, served, waits FROM queues WHERE start < ?"
    assert site.fetch_rows(query, END) == clean.fetch_rows(query, END)


def test_finalizer_projects_frames_with_pose_of_their_capture_time(site, tmp_path):
    moved_nodes = [
        replace(node, camera=(replace(node.camera[0], x=node.camera[0].x + 50),))
        for node in SETTINGS.node[3:]
    ]
    with Site(tmp_path / "unmoved") as unmoved:
        for each in (site, unmoved):
            each.run_until(START + 30, offline=["b0", "b1"])
        site.apply_settings(replace(SETTINGS, node=(*SETTINGS.node[:3], *moved_nodes)))
        for each in (site, unmoved):
            each.deliver_backlog("b0", "b1")
            each.clock.advance_time(2 * DELIVERY_TIMEOUT_SECONDS)
            finalize_periods(each.pipeline)
        assert site.count_crossings("door b") == unmoved.count_crossings("door b")
    assert site.count_crossings("door b")[1] == 31  # The frame at 29.5 s also covers second 30.
