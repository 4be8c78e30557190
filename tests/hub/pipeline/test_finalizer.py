"""The pipeline from deliveries to stored periods and live metrics, in simulated time."""

from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from floorflow_common import protocol
from floorflow_hub.application import open_pipeline
from floorflow_hub.core.settings import (
    CountingLine,
    Region,
    SiteCameraSettings,
    SiteNodeSettings,
    SiteSettings,
)
from floorflow_hub.inputs.nodes.receiver import MAX_ONE_WAY_DELAY_SECONDS, estimate_clock_offset
from floorflow_hub.pipeline.period_scheduler import MIN_HEAD_DELAY_SECONDS
from floorflow_hub.storage import inbox
from floorflow_hub.storage.map_history import load_history
from floorflow_hub.storage.series import Series
from floorflow_sim.harness.deliveries import commit_delivery, finalize_periods
from floorflow_sim.harness.simulated_clock import SimulatedClock
from floorflow_sim.harness.stored_gaps import load_gaps
from support.commands import wait_until
from support.depth import pack_rectangle_mask

START = 1_800_000_000
NOW = START + 20_000
VIEW = pack_rectangle_mask(-3, 0, 3, 4)
MARKER_POINTS = b"\x01\x02\x03\x04\x05\x06" * 2  # Three points.
CAMERA_X_BY_NODE = {"west": 0, "east": 4}
SETTINGS = SiteSettings(
    period=10,
    line=(CountingLine("door", ((2, 4), (2, 0))),),
    zone=(Region("hall", ((0, 0), (5, 0), (5, 4), (0, 4))),),
    node=tuple(
        SiteNodeSettings(name, f"{x}" * 64, (SiteCameraSettings("c", x, 0, 90),))
        for name, x in CAMERA_X_BY_NODE.items()
    ),
)


def build_delivery(
    node_name, start, end, fps=15, clock_offset=-START, boot="b", wall_offset=None, now=NOW
):
    """Build the frames of one person who walks east, from `start` to `end` seconds after START.

    The node's monotonic clock reads UTC plus `clock_offset`.
    """
    frames = []
    for number in range(round(start * fps), round(end * fps)):
        x = -2.2 + 0.3 * (number / fps % 30) - CAMERA_X_BY_NODE[node_name]
        points = np.array([(x, 1.2)] if abs(x) < 3 else []).reshape(-1, 2)
        frames.append(
            protocol.DetectionFrame(
                number, START + number / fps + clock_offset, protocol.pack_positions(points)
            )
        )
    batch = protocol.FrameBatch(boot, "c", VIEW, wall_offset, frames)
    send_time = now - 0.001 + clock_offset
    echo = protocol.ClockEcho(now - 0.002, send_time)
    return protocol.Delivery(ticket=7, boot="b", sent=send_time, echo=echo, batches=[batch])


class PipelineDriver(ExitStack):
    """A pipeline in `directory` that can be restarted, with its simulated clock."""

    def __init__(self, directory, now=NOW):
        super().__init__()
        self.directory = directory
        self.clock = SimulatedClock(now)
        self.restart_pipeline()

    def restart_pipeline(self):
        """Reopen the pipeline, and lose whatever it has not committed."""
        self.close()
        self.pipeline = self.enter_context(
            open_pipeline(SETTINGS, self.directory, "simulated centroids", self.clock)
        )

    def advance_to(self, seconds):
        """Advance the clock to `seconds` after START."""
        self.clock.advance_time(START + seconds - self.clock.utc_time)

    def deliver_frames(self, node_name, start, end, **options):
        """Commit the result of `build_delivery` at the current time, and return the receipt."""
        delivery = build_delivery(node_name, start, end, now=self.clock.utc_time, **options)
        return commit_delivery(self.pipeline, node_name, delivery)

    def stream_frames(self, start, end, node_names=CAMERA_X_BY_NODE, **options):
        """Deliver and process the frames every half second, and return the last live snapshot."""
        for step_start in np.arange(start, end, 0.5).tolist():
            self.advance_to(step_start + 0.5)
            for node_name in node_names:
                self.deliver_frames(node_name, step_start, step_start + 0.5, **options)
            while self.pipeline.run_live_step():
                pass
            finalize_periods(self.pipeline)
        return self.build_snapshot()

    def stream_with_clock_error(self, start, end, step_seconds, error_seconds, fps=15):
        """Deliver and process frames while the hub's UTC is wrong by `error_seconds`."""
        for step_start in np.arange(start, end, step_seconds).tolist():
            step_end = step_start + step_seconds
            self.clock.advance_time(step_seconds)
            self.clock.utc_time = START + step_end + error_seconds
            for node_name in CAMERA_X_BY_NODE:
                delivery = build_delivery(
                    node_name, step_start, step_end, fps, now=START + step_end
                )
                echo = protocol.ClockEcho(self.clock.utc_time - 0.002, delivery.echo.received)
                commit_delivery(self.pipeline, node_name, replace(delivery, echo=echo))
            self.pipeline.run_live_step()
            finalize_periods(self.pipeline)

    def build_snapshot(self):
        """Return the live metrics at the current time."""
        return self.pipeline.live_tracker.build_snapshot(self.clock.utc_time)

    def fetch_rows(self, query):
        """Return all rows of an SQL query."""
        return self.pipeline.database.execute(query).fetchall()

    def load_history(self):
        """Return the stored periods with their maps in memory, or None if there are none."""
        series = Series.find_active(self.pipeline.database, SETTINGS, "floor")
        if not (history := series and load_history(series)):
            return None
        maps = np.array(list(history.read_maps(np.arange(len(history.start_times)))))
        occupied, observed = maps.swapaxes(0, 1) / history.period_seconds
        return SimpleNamespace(
            **vars(history), occupied_fractions=occupied, observed_fractions=observed
        )


@pytest.fixture
def hub(tmp_path):
    """A pipeline whose clock is hours after the frames."""
    with PipelineDriver(tmp_path) as driver:
        yield driver


@pytest.fixture
def live_hub(tmp_path):
    """A pipeline whose clock is at the first frame."""
    with PipelineDriver(tmp_path, START) as driver:
        yield driver


def compute_fault_free_history(directory, **options):
    """Deliver three periods once and in order, and return what is stored."""
    with PipelineDriver(directory) as hub:
        for node_name in CAMERA_X_BY_NODE:
            assert hub.deliver_frames(node_name, 0, 31, **options).committed == 7
        finalize_periods(hub.pipeline)
        return hub.load_history()


def assert_histories_equal(actual, expected):
    """Assert that two histories have the same periods, maps, people and coverage."""
    for field in (
        "start_times",
        "occupied_fractions",
        "observed_fractions",
        "mean_people_counts",
        "coverage",
    ):
        assert getattr(actual, field) == pytest.approx(getattr(expected, field)), field


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The history of a run without faults."""
    return compute_fault_free_history(tmp_path_factory.mktemp("fault-free"))


def test_finalizer_counts_one_person_in_two_views_once(expected):
    assert (expected.start_times - START).tolist() == [0, 10, 20]
    assert expected.mean_people_counts == pytest.approx(1)
    assert expected.coverage == pytest.approx(1)
    (occupied,) = np.nonzero(expected.occupied_fractions[0])
    assert expected.grid.compute_cell_centers()[occupied].tolist() == [
        [x / 4, 1.25] for x in range(-9, 4, 2)
    ]


@pytest.mark.parametrize(
    "options", [{"fps": 1}, {"clock_offset": 3600.3}, {"clock_offset": -START - 5e5}]
)
def test_finalizer_stores_same_maps_for_any_frame_rate_or_node_clock(tmp_path, expected, options):
    assert_histories_equal(compute_fault_free_history(tmp_path, **options), expected)


@settings(max_examples=15)
@given(seed=st.integers(0, 10**6))
def test_finalizer_stores_same_results_after_crashes_and_retransmissions(
    tmp_path_factory, expected, seed
):
    rng = np.random.default_rng(seed)
    acknowledged_seconds = dict.fromkeys(CAMERA_X_BY_NODE, 0)
    with PipelineDriver(tmp_path_factory.mktemp("faults")) as hub:
        while pending_nodes := [name for name, end in acknowledged_seconds.items() if end < 31]:
            node_name = rng.choice(pending_nodes)
            end = min(acknowledged_seconds[node_name] + rng.integers(1, 14), 31)
            hub.deliver_frames(node_name, acknowledged_seconds[node_name], end)
            if rng.random() < 0.6:
                for _ in range(rng.integers(12)):
                    hub.pipeline.run_finalizer_step()
                hub.restart_pipeline()
            else:
                finalize_periods(hub.pipeline)
            if rng.random() < 0.7:  # Otherwise the receipt was lost.
                acknowledged_seconds[node_name] = end
        finalize_periods(hub.pipeline)
        assert_histories_equal(hub.load_history(), expected)
        assert hub.fetch_rows("SELECT inward, outward FROM lines") == [(0, 0), (1, 0), (0, 0)]
        zone_query = "SELECT round(sum(people), 1), round(max(dwell)) FROM zones"
        assert hub.fetch_rows(zone_query) == [(1.7, 17)]
        assert load_gaps(hub.pipeline.database) == []


def test_finalizer_stores_lower_coverage_without_late_camera_and_then_revises(hub, expected):
    hub.deliver_frames("east", 0, 5)
    hub.deliver_frames("west", 0, 31)
    finalize_periods(hub.pipeline)
    assert hub.load_history() is None

    hub.clock.advance_time(MIN_HEAD_DELAY_SECONDS)
    finalize_periods(hub.pipeline)
    assert hub.load_history().coverage == pytest.approx([0.84, 0.6, 0.6])  # East has 0 to 5 s.
    hub.restart_pipeline()
    hub.deliver_frames("east", 5, 31)
    finalize_periods(hub.pipeline)
    assert_histories_equal(hub.load_history(), expected)
    assert hub.fetch_rows("SELECT coverage FROM zones") == [(1,)] * 3
    assert load_gaps(hub.pipeline.database) == []


def test_finalizer_adds_frames_only_to_maps_after_allowed_lateness(hub, expected):
    hub.deliver_frames("east", 0, 5)
    hub.deliver_frames("west", 0, 29.5)
    hub.clock.advance_time(3600 * SETTINGS.keep.points_hours)
    finalize_periods(hub.pipeline)
    assert hub.pipeline.inbox.find_earliest_second() is None
    assert hub.load_history().coverage == pytest.approx([0.84, 0.6, 0.6])  # East has 0 to 5 s.
    assert hub.load_history().mean_people_counts[2] < 0.1
    hub.deliver_frames("east", 5, 31)
    finalize_periods(hub.pipeline)
    history = hub.load_history()
    assert history.coverage[1:] == pytest.approx(1)
    assert history.mean_people_counts == pytest.approx(1)
    assert history.occupied_fractions == pytest.approx(expected.occupied_fractions)
    assert hub.fetch_rows("SELECT coverage < 1 FROM zones") == [(1,)] * 3
    late_gaps = [gap for gap in load_gaps(hub.pipeline.database) if gap.cause == "late"]
    assert [(gap.camera, round(gap.start - START)) for gap in late_gaps] == [
        ("east/c", second) for second in (5, 10, 20)
    ]


def test_finalizer_applies_each_view_to_its_own_frames_and_then_deletes_it(hub):
    hub.deliver_frames("east", 0, 41)
    views = [VIEW, pack_rectangle_mask(-1, 0, 3, 4), pack_rectangle_mask(0, 0, 0, 0), VIEW]
    for i, view in enumerate(views):
        delivery = build_delivery("west", max(0, 10 * i - 0.4), 10 * i + 9.4 + (i == 3))
        delivery.batches[0] = replace(delivery.batches[0], view=view)
        commit_delivery(hub.pipeline, "west", delivery)
        finalize_periods(hub.pipeline)
    history = hub.load_history()
    assert history.observed_fractions.sum(axis=1) / 4 == pytest.approx([40, 32, 24, 40], abs=0.9)
    assert history.coverage[2] < 0.8
    gaps = load_gaps(hub.pipeline.database)
    assert [(gap.start - START, gap.end - START, gap.cause) for gap in gaps] == [
        (pytest.approx(9.33, abs=0.01), pytest.approx(9.6, abs=0.01), "no frames"),
        (pytest.approx(19.33, abs=0.01), pytest.approx(29.6, abs=0.01), "no view"),
    ]
    for node_name in CAMERA_X_BY_NODE:
        hub.deliver_frames(node_name, 41, 101)
    finalize_periods(hub.pipeline)
    assert hub.pipeline.inbox._database["views"].count == 2


def test_live_metrics_are_fresh_or_absent_across_restarts(live_hub):
    snapshot = live_hub.stream_frames(0, 17)
    assert (snapshot.zones["hall"].people, snapshot.lines["door"].inward) == (1, 1)
    assert 0 < live_hub.clock.utc_time - snapshot.time < 0.2
    live_hub.restart_pipeline()
    assert live_hub.build_snapshot().time is None
    assert live_hub.stream_frames(17, 18).lines["door"].inward == 1  # The open period is replayed.

    live_hub.advance_to(40)
    live_hub.restart_pipeline()
    live_hub.pipeline.run_live_step()
    snapshot = live_hub.build_snapshot()
    assert (snapshot.time, snapshot.zones["hall"].people) == (None, None)
    live_hub.advance_to(61)
    for node_name in CAMERA_X_BY_NODE:
        live_hub.deliver_frames(node_name, 18, 61)
    snapshot = live_hub.stream_frames(61, 63)
    assert (round(snapshot.time), snapshot.zones["hall"].people) == (START + 63, 0)


def test_live_metrics_continue_with_lower_coverage_when_camera_stops(live_hub):
    assert live_hub.stream_frames(0, 5).zones["hall"].coverage == 1
    snapshot = live_hub.stream_frames(5, 12, ["west"])
    assert live_hub.clock.utc_time - snapshot.time < 0.2
    assert snapshot.zones["hall"].coverage == pytest.approx(0.6, abs=0.05)


def test_live_counts_are_unknown_when_frame_rate_is_too_low_to_track(live_hub):
    snapshot = live_hub.stream_frames(0, 13, fps=1 / 2.5)
    # The last frame is at 10 s, and tracking stops at the start of its tick, 0.05 s earlier.
    assert snapshot.time == START + 9.95
    assert snapshot.lines["door"].inward is None


@pytest.mark.parametrize("errors", [[0.02], [0.2], [5, 5], [3600], [0, -60, -60, 0]])
def test_receiver_measures_and_logs_node_clock_error_without_shifting_frames(hub, caplog, errors):
    offsets = hub.pipeline.receiver.health.clock_offsets_seconds
    for i, error in enumerate(errors):
        delivery = replace(build_delivery("west", i, i + 1), wall_offset=START + error)
        commit_delivery(hub.pipeline, "west", delivery)
        assert offsets["west"] == pytest.approx(error, abs=0.002)
    assert caplog.text.count("node west's clock is") == sum(abs(np.diff([0, *errors])) > 0.1)
    assert hub.pipeline.inbox.camera_progress["west/c"].last_frame_time == pytest.approx(
        START + len(errors) - 1 / 15, abs=0.002
    )


def test_finalizer_erases_positions_from_disk_when_period_is_final(hub, tmp_path):
    def is_marker_on_disk():
        """Return whether any file in the data directory contains the marker points."""
        return any(MARKER_POINTS in path.read_bytes() for path in tmp_path.iterdir())

    delivery = build_delivery("west", 0, 11)
    delivery.batches[0].frames[3] = protocol.DetectionFrame(3, 0.2, MARKER_POINTS)
    commit_delivery(hub.pipeline, "west", delivery)
    assert is_marker_on_disk()
    hub.deliver_frames("east", 0, 11)
    finalize_periods(hub.pipeline)
    assert not is_marker_on_disk()


def test_finalizer_resumes_interrupted_deletion_without_late_frames(hub, monkeypatch):
    monkeypatch.setattr(inbox, "DELETE_BATCH_ROW_COUNT", 3)
    pipeline = hub.pipeline
    for node_name in CAMERA_X_BY_NODE:
        hub.deliver_frames(node_name, 0, 11)
    wait_until(
        pipeline.inbox.has_pending_deletion,
        "the deletion to start",
        on_poll=pipeline.run_finalizer_step,
    )
    pipeline.finalizer._current_task = None  # As when the disk fails.
    finalize_periods(pipeline)
    assert pipeline.inbox.find_earliest_second() == START + 10
    assert load_gaps(pipeline.database) == []


def test_receiver_acknowledges_nothing_until_clock_offset_is_measured(hub):
    delivery = replace(build_delivery("west", 0, 1), echo=None)
    receipt = commit_delivery(hub.pipeline, "west", delivery)
    assert (receipt.committed, receipt.refusal) == (None, None)
    assert hub.pipeline.inbox.find_earliest_second() is None


@pytest.mark.parametrize(
    ("wall_offset", "expected_second"), [(START, START), (None, None), (2e9, None)]
)
def test_receiver_stores_frames_of_unmeasured_boot_only_with_plausible_wall_offset(
    hub, wall_offset, expected_second
):
    receipt = hub.deliver_frames("west", 0, 1, boot="earlier", wall_offset=wall_offset)
    assert (receipt.committed, hub.pipeline.inbox.find_earliest_second()) == (7, expected_second)
    dropped_counts = hub.pipeline.receiver.health.dropped_frame_counts
    assert dropped_counts["west/c", "untimely"] == (0 if expected_second else 15)


def test_receiver_rejects_delivery_of_unlisted_camera(hub):
    receipt = commit_delivery(hub.pipeline, "north", build_delivery("west", 0, 1))
    assert receipt.committed is None
    assert "does not list camera 'c'" in receipt.refusal


@given(st.floats(-1e6, 1e6), st.floats(0, 0.2), st.floats(0, 0.2), st.floats(0, 100))
def test_estimate_clock_offset_is_within_receipt_latency_and_stable(
    offset, latency_to_node, latency_to_hub, idle_seconds
):
    send_time = NOW + latency_to_node + idle_seconds
    echo = protocol.ClockEcho(NOW, NOW + latency_to_node - offset)
    delivery = protocol.Delivery(ticket=0, boot="", sent=send_time - offset, echo=echo, batches=[])
    arrival_time = send_time + latency_to_hub
    estimate = estimate_clock_offset(delivery, arrival_time, None)
    tolerance = max(latency_to_node, MAX_ONE_WAY_DELAY_SECONDS) + 1e-5
    assert estimate == pytest.approx(offset, abs=tolerance)
    assert estimate_clock_offset(delivery, arrival_time, offset) == offset
    assert estimate_clock_offset(delivery, arrival_time, offset + 5) == estimate
    assert estimate_clock_offset(delivery, arrival_time + 60, offset + 5) == offset + 5


def test_receiver_logs_slow_usb_once(hub, caplog):
    for i in range(3):
        delivery = build_delivery("west", i, i + 1)
        delivery.batches[0] = replace(delivery.batches[0], slow_usb=True)
        commit_delivery(hub.pipeline, "west", delivery)
    assert caplog.text.count("camera west/c has come up on USB 2") == 1


@pytest.mark.parametrize("error_seconds", [3600, -3600])
def test_live_metrics_stay_fresh_after_hub_clock_step(live_hub, error_seconds):
    live_hub.stream_frames(0, 10)
    live_hub.stream_with_clock_error(10, 15, 0.5, error_seconds)
    snapshot = live_hub.build_snapshot()
    assert live_hub.clock.utc_time - snapshot.time < 0.2
    assert snapshot.zones["hall"].people == 1


def test_finalizer_keeps_stored_counts_and_records_gap_when_hub_clock_steps_back(live_hub):
    for start, end, error_seconds in ((0, 41, 0), (41, 101, -40)):
        live_hub.stream_with_clock_error(start, end, 1, error_seconds, fps=5)
        assert live_hub.fetch_rows("SELECT inward FROM lines LIMIT 4") == [(0,), (1,), (0,), (0,)]
    assert live_hub.fetch_rows("SELECT inward FROM lines")[4:] == [(0,), (0,)]
    assert load_gaps(live_hub.pipeline.database) == [("*", START, START + 40, "clock stepped back")]
