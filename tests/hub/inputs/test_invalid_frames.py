"""Validation and rate limits, which contain the effects of a faulty enrolled node."""

import copy
import os

import msgspec
import numpy as np
import pytest

from floorflow_common import protocol
from floorflow_hub.application import open_pipeline
from floorflow_hub.inputs.nodes.rate_limiter import (
    BACKLOG_BUDGET_BYTES,
    MAX_BYTES_PER_SECOND,
    MAX_MESSAGES_PER_SECOND,
    RateLimiter,
)
from floorflow_hub.inputs.nodes.receiver import MAX_BATCHES_PER_DELIVERY
from floorflow_sim.harness.deliveries import build_utc_delivery, commit_delivery, finalize_periods
from floorflow_sim.harness.lane_site import build_lane_settings
from floorflow_sim.harness.simulated_clock import SimulatedClock
from floorflow_sim.harness.stored_gaps import load_gaps
from floorflow_sim.scenarios import lanes
from support.lanes import LANE_FPS, build_lane_batch

START = 1_800_000_000
NOW = START + 40
UNUSUAL_VALUES = [None, True, -1, 0, 2**63, 1e300, -1e11, np.nan, np.inf, NOW + 1.5, NOW - 86400.0]
UNUSUAL_VALUES += ["", "c", "é" * 99, b"", b"\xff" * 288, [], [[]], {}]


def open_simulated_pipeline(settings, directory):
    """Open a pipeline whose clock is at NOW."""
    return open_pipeline(settings, directory, "simulated centroids", SimulatedClock(NOW))


@pytest.fixture
def pipeline(tmp_path):
    """A pipeline for two nodes."""
    with open_simulated_pipeline(build_lane_settings(tmp_path, 2, 10), tmp_path) as pipeline:
        yield pipeline


def build_delivery_with_frame(frame):
    """Build a valid delivery of 30 s, in which `frame` replaces the frame at 12.5 s."""
    batch = build_lane_batch(START, START + 30)
    batch.frames[25] = frame
    return build_utc_delivery([batch], NOW)


@pytest.mark.parametrize(
    ("cause", "time", "points"),
    [
        ("far-off", START + 12.5, protocol.pack_positions(np.array([[0.0, 20.0]]))),
        ("untimely", NOW + 60, b""),
        ("untimely", START - 40 * 86400, b""),
        ("flooding", START + 12.001, b""),
    ],
)
def test_receiver_counts_invalid_frame_and_records_gap(pipeline, cause, time, points):
    frame = protocol.DetectionFrame(START * LANE_FPS + 25, time, points)
    assert commit_delivery(pipeline, "n0", build_delivery_with_frame(frame)).committed == 1
    commit_delivery(pipeline, "n1", build_utc_delivery([build_lane_batch(START, START + 30)], NOW))
    finalize_periods(pipeline)
    assert pipeline.receiver.health.dropped_frame_counts == {("n0/c", cause): 1}
    assert load_gaps(pipeline.database) == [("n0/c", START + 12, START + 13, "no frames")]


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        ("malformed", b"\x93\x01"),
        ("malformed", build_delivery_with_frame(protocol.DetectionFrame(1, float("nan"), b""))),
        ("malformed", build_delivery_with_frame(protocol.DetectionFrame(1, START, bytes(4 * 256)))),
        ("malformed", b"\x81\xa1a" * 100_000),
        (
            "oversized",
            build_utc_delivery([build_lane_batch(0, 0)] * (MAX_BATCHES_PER_DELIVERY + 1), NOW),
        ),
    ],
    ids=["truncated", "not a number", "too many points", "nested", "too many batches"],
)
def test_receiver_counts_invalid_message_and_stores_none_of_it(pipeline, cause, message):
    receipt = commit_delivery(pipeline, "n0", message)
    assert receipt.committed is None
    assert receipt.refusal
    assert pipeline.inbox.find_earliest_second() is None
    assert pipeline.receiver.health.rejected_message_counts == {("n0", cause): 1}


def test_node_cannot_change_frames_or_clock_of_another_node(pipeline):
    commit_delivery(pipeline, "n0", build_utc_delivery([build_lane_batch(START, START + 5)], NOW))
    delivery = build_utc_delivery([build_lane_batch(START + 5, START + 30)], NOW + 3)
    commit_delivery(
        pipeline, "n1", msgspec.structs.replace(delivery, echo=protocol.ClockEcho(NOW, NOW + 3))
    )
    assert pipeline.inbox.get_clock_offset("n0", "boot") == 0
    assert pipeline.inbox.get_clock_offset("n1", "boot") == -3
    assert pipeline.inbox.camera_progress["n0/c"].last_frame_time == START + 4.5
    foreign_batch = msgspec.structs.replace(build_lane_batch(START + 5, START + 9), camera="n0/c")
    assert commit_delivery(pipeline, "n1", build_utc_delivery([foreign_batch], NOW)).refusal


def test_receiver_limits_new_views_when_every_frame_has_one(pipeline):
    rng = np.random.default_rng(0)
    times = START + np.arange(1000) / 100
    batches = [
        protocol.FrameBatch("b", "c", rng.bytes(288), None, [protocol.DetectionFrame(n, t, b"")])
        for n, t in enumerate(times.tolist())
    ]
    commit_delivery(pipeline, "n0", build_utc_delivery(batches, NOW))
    assert len(pipeline.inbox.views) == 10


@pytest.mark.parametrize(
    ("size_bytes", "rate"),
    [(100, MAX_MESSAGES_PER_SECOND), (1 << 20, MAX_BYTES_PER_SECOND / (1 << 20))],
)
def test_rate_limiter_holds_node_to_its_rate_without_limiting_others(size_bytes, rate):
    rate_limiter = RateLimiter()
    times = np.arange(0, 100, 0.001).tolist()
    assert sum(rate_limiter.admit_message("a", size_bytes, now) for now in times) == pytest.approx(
        102 * rate, abs=1
    )
    assert all(
        rate_limiter.admit_message("b", protocol.MAX_BATCH_BUDGET_BYTES, now)
        for now in times[::400]
    )


def test_rate_limiter_divides_one_budget_among_backlogs():
    rate_limiter = RateLimiter()
    for _ in range(2):
        budgets = [rate_limiter.get_byte_budget(str(node), 1, True, 0) for node in range(64)]
    assert sum(budgets) == BACKLOG_BUDGET_BYTES
    assert rate_limiter.get_byte_budget("0", 1, True, 60) == protocol.MAX_BATCH_BUDGET_BYTES


def mutate_tree(value, rng):
    """Replace, remove or duplicate one random node of a decoded message, and return the tree."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        key = list(value if isinstance(value, dict) else range(len(value)))[
            rng.integers(len(value))
        ]
        if (action := rng.random()) < 0.03:
            del value[key]
        elif action < 0.1 and isinstance(value, list):
            value.insert(0, copy.deepcopy(value[key]))
        else:
            value[key] = mutate_tree(value[key], rng)
        return value
    if isinstance(value, bytes) and rng.random() < 0.5:
        return rng.bytes(len(value))
    return copy.deepcopy(UNUSUAL_VALUES[rng.integers(len(UNUSUAL_VALUES))])


def test_pipeline_keeps_other_nodes_results_when_messages_are_fuzzed(tmp_path):
    """Set FLOORFLOW_FUZZ for a longer run."""
    settings = build_lane_settings(tmp_path, 33, 10)

    def finalize_other_room(pipeline):
        """Deliver valid frames of the second room, and return its stored maps."""
        delivery = build_utc_delivery([build_lane_batch(START, NOW + 1)], NOW)
        commit_delivery(pipeline, "n32", delivery)
        pipeline.clock.advance_time(25 * 3600)
        finalize_periods(pipeline)
        return pipeline.database.execute(
            "SELECT start, occupied FROM periods JOIN series ON id = series "
            f"WHERE area = 'room 1' AND start BETWEEN {START} AND {NOW - 10}"
        ).fetchall()

    with open_simulated_pipeline(settings, tmp_path / "reference") as pipeline:
        expected_maps = finalize_other_room(pipeline)
    rng = np.random.default_rng(0)
    message_count = int(os.environ.get("FLOORFLOW_FUZZ", "6000"))
    accepted_count = 0
    with open_simulated_pipeline(settings, tmp_path / "fuzzed") as pipeline:
        for i in range(message_count):
            batch = build_lane_batch(NOW - 1, NOW, boot=str(i % 500))
            delivery = msgspec.structs.replace(build_utc_delivery([batch], NOW), live=[batch])
            tree = msgspec.msgpack.decode(protocol.encode_message(delivery))
            payload = bytearray(msgspec.msgpack.encode(mutate_tree(tree, rng) if i % 2 else tree))
            for _ in range(0 if i % 2 else rng.integers(1, 4)):
                index = rng.integers(len(payload))
                payload[index : index + rng.integers(3)] = rng.bytes(rng.integers(3))
            accepted_count += not pipeline.handle_delivery("n0", bytes(payload)).refusal
            if i % 500 == 0:
                pipeline.inbox.commit()
                pipeline.run_live_step()
                pipeline.live_tracker.build_snapshot(NOW)
        assert 0.05 * message_count < accepted_count < 0.6 * message_count
        assert finalize_other_room(pipeline) == expected_maps != []
        masks = {view.visibility_mask for view in pipeline.inbox.views.values()}
    assert lanes.PACKED_VISIBILITY_MASK in masks
