"""The node's uplink and the hub's service, over real sockets."""

import time
from contextlib import closing, contextmanager
from unittest.mock import Mock

import numpy as np
import pytest
import shapely
import zmq

from floorflow_common import keys, protocol
from floorflow_common.errors import InputError
from floorflow_edge.service import uplink
from floorflow_edge.service.spool import Spool
from floorflow_hub.application import open_hub
from floorflow_hub.core.geometry import transform_to_plan
from floorflow_hub.core.settings import (
    Region,
    SiteCameraSettings,
    SiteNodeSettings,
    SiteSettings,
)
from support.commands import wait_until
from support.depth import pack_rectangle_mask
from support.web import LOOPBACK_HUB_SETTINGS

VIEW = pack_rectangle_mask(-3, 0, 3, 4)


@pytest.fixture
def hub(tmp_path):
    """A hub with the nodes a and b, whose main loop the test runs."""
    nodes = [
        SiteNodeSettings(n, keys.load_public_key(tmp_path / n), (SiteCameraSettings(n, 0, 0, 90),))
        for n in ("a", "b")
    ]
    settings = SiteSettings(hub=LOOPBACK_HUB_SETTINGS, node=tuple(nodes))
    with open_hub(settings, tmp_path, is_analysis_enabled=False) as hub:
        yield hub


@pytest.fixture
def short_timeouts(monkeypatch):
    """Make the uplink retry within a second."""
    monkeypatch.setattr(uplink, "ACK_TIMEOUT_SECONDS", 1.0)
    monkeypatch.setattr(uplink, "REJECTION_DELAY_SECONDS", 0.2)


@contextmanager
def open_node(hub, directory, name, camera=None, hub_key=None, cameras=None, points=b""):
    """Yield a spool of three frames, and a function that steps its uplink and the hub."""
    spool = Spool(directory / f"{name}.db", 100, time.monotonic())
    frames = [protocol.DetectionFrame(n, time.monotonic() - 1 + n / 10, points) for n in range(3)]
    spool.append_batches(
        [protocol.FrameBatch("boot", camera or name, VIEW, None, frames)], time.monotonic()
    )
    hub_key = hub_key or keys.load_public_key(directory / "hub-data")
    link = uplink.Uplink(
        hub.node_server.address,
        hub_key,
        keys.load_secret_key(directory / name),
        "boot",
        spool,
        cameras or [camera or name],
    )
    with closing(link), closing(spool):
        yield spool, lambda: (link.process_events(time.monotonic()), hub.run_iteration())


def test_uplink_releases_frames_once_hub_commits_them(hub, tmp_path):
    with open_node(hub, tmp_path, "a") as (spool, run_step):
        wait_until(spool.is_empty, "an empty spool", on_poll=run_step)
    assert hub.pipeline.receiver.health.received_frame_counts["a/a"] == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"name": "unenrolled", "camera": "a"}, "does not know this node's key"),
        ({"name": "a", "hub_key": "1" * 64}, "check hub_key"),
        ({"name": "b", "camera": "a"}, "does not list camera 'a'"),
    ],
)
def test_uplink_logs_cause_and_keeps_frames_when_rejected(
    hub, tmp_path, caplog, short_timeouts, options, cause
):
    with open_node(hub, tmp_path, **options) as (spool, run_step):
        wait_until(
            lambda: any(cause in r.message for r in caplog.records if "uplink" in r.name),
            "the uplink to report the cause",
            on_poll=run_step,
        )
        assert not spool.is_empty()
    assert hub.pipeline.receiver.health.received_frame_counts.total() == 0


def test_uplink_drops_frames_of_renamed_camera_instead_of_blocking(hub, tmp_path, short_timeouts):
    with open_node(hub, tmp_path, "a", camera="old", cameras=["a"]) as (spool, run_step):
        wait_until(spool.is_empty, "an empty spool", on_poll=run_step)


def test_call_fails_at_once_when_hub_has_stopped(tmp_path):
    with open_hub(SiteSettings(hub=LOOPBACK_HUB_SETTINGS), tmp_path) as hub:
        pass
    with pytest.raises(InputError, match="restarting"):
        hub.call_queue.submit_and_wait(print)


def test_hub_keeps_serving_after_plaintext_and_malformed_messages(hub, tmp_path):
    with zmq.Context() as context, context.socket(zmq.DEALER) as plaintext_socket:
        plaintext_socket.linger = 0
        plaintext_socket.connect(hub.node_server.address)
        plaintext_socket.send(b"hello")
        with context.socket(zmq.DEALER) as enrolled_socket:
            enrolled_socket.linger = 0
            enrolled_socket.curve_serverkey = keys.encode_z85_key(
                keys.load_public_key(tmp_path / "hub-data")
            )
            enrolled_socket.curve_secretkey = keys.encode_z85_key(
                keys.load_secret_key(tmp_path / "b")
            )
            enrolled_socket.curve_publickey = keys.encode_z85_key(
                keys.load_public_key(tmp_path / "b")
            )
            enrolled_socket.connect(hub.node_server.address)
            enrolled_socket.send_multipart([b"\xc1", b"more"])
            wait_until(lambda: enrolled_socket.poll(0), "a receipt", on_poll=hub.run_iteration)
            assert (
                "malformed"
                in protocol.decode_message(enrolled_socket.recv(), protocol.Receipt).refusal
            )
        with open_node(hub, tmp_path, "a") as (spool, run_step):
            wait_until(spool.is_empty, "an empty spool", on_poll=run_step)
        assert not plaintext_socket.poll(0)


def test_hub_locks_data_directory_and_keeps_it_private(hub, tmp_path):
    with pytest.raises(InputError, match="another floorflow"), open_hub(SiteSettings(), tmp_path):
        pass
    for name in ("", "secret.key", "web.key", "access.db", "inbox.db", "floorflow.db"):
        assert (tmp_path / "hub-data" / name).stat().st_mode & 0o077 == 0


def test_uplink_sends_no_masked_point_even_in_first_delivery(tmp_path, monkeypatch):
    desk = Region("desk", ((8, 1), (9, 1), (9, 3), (8.5, 1.5), (8, 3)))
    gate = SiteNodeSettings(
        "a", keys.load_public_key(tmp_path / "a"), (SiteCameraSettings("a", 10, 2, 170),)
    )
    settings = SiteSettings(hub=LOOPBACK_HUB_SETTINGS, mask=(desk,), node=(gate,))
    positions = protocol.unpack_positions(
        protocol.pack_positions(np.random.default_rng(0).uniform(-2, 2, (250, 2)))
    )
    with open_hub(settings, tmp_path, is_analysis_enabled=False) as hub:
        spy = Mock(wraps=hub.pipeline.handle_delivery)
        monkeypatch.setattr(hub.pipeline, "handle_delivery", spy)
        with open_node(hub, tmp_path, "a", points=protocol.pack_positions(positions)) as (
            spool,
            run_step,
        ):
            wait_until(spool.is_empty, "an empty spool", on_poll=run_step)
    batches = [
        batch
        for call in spy.call_args_list
        for batch in protocol.decode_message(call.args[1], protocol.Delivery).batches
    ]
    is_masked = shapely.contains_xy(desk.polygon, transform_to_plan(positions, gate.camera[0].pose))
    assert is_masked.sum() > 10
    assert {frame.points for batch in batches for frame in batch.frames} == {
        protocol.pack_positions(positions[~is_masked])
    }
