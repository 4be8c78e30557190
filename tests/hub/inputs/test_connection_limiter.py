"""The memory that one enrolled node can make the hub's ZeroMQ socket hold."""

import socket
import time
from contextlib import ExitStack, closing, contextmanager

import psutil
import pytest
import zmq

from floorflow_common import keys, protocol
from floorflow_edge.service.connection import HubConnection
from floorflow_hub.inputs.nodes import connection_limiter
from floorflow_hub.inputs.nodes.server import NodeServer
from floorflow_sim.harness.lane_site import build_lane_settings
from support.commands import wait_until

LARGEST_PART = bytes(protocol.MAX_MESSAGE_BYTES - 100)


@pytest.fixture
def server(tmp_path):
    """A server on loopback, with the enrolled nodes n0 and n1."""
    settings = build_lane_settings(tmp_path, 2, 60)
    with closing(NodeServer(settings, keys.load_secret_key(tmp_path / "hub"), None)) as server:
        yield server


@pytest.fixture
def connect_node(server, tmp_path):
    """A function that connects to `server` with a node's key."""
    hub_key = keys.load_public_key(tmp_path / "hub")
    with zmq.Context() as context, ExitStack() as stack:
        yield lambda name: stack.enter_context(
            closing(
                HubConnection(
                    context, server.address, hub_key, keys.load_secret_key(tmp_path / name)
                )
            )
        )


def is_disconnected(connection):
    """Return whether the hub has ended `connection`."""
    return bool(connection.monitor_socket.poll(0))


def receive_payload(server):
    """Wait for the next message, and return its payload."""
    assert server.socket.poll(30_000)
    return next(server.receive_messages(1)).payload


@contextmanager
def record_memory_growth():
    """Yield a list of this process's growths in resident bytes, and a function that adds one."""
    process = psutil.Process()
    initial_bytes = process.memory_info().rss
    growths = []
    yield (
        growths,
        lambda: (time.sleep(0.002), growths.append(process.memory_info().rss - initial_bytes)),
    )


def test_limiter_bounds_memory_and_keeps_other_node_when_multipart_message_is_huge(
    server, connect_node
):
    other_node = connect_node("n0")
    other_node.socket.send(b"before")
    assert receive_payload(server) == b"before"
    sender = connect_node("n1")
    with record_memory_growth() as (growths, record_growth):
        sender.socket.send_multipart([LARGEST_PART] * 1000, copy=False)  # 1 GB, in one buffer.
        wait_until(lambda: is_disconnected(sender), "the disconnection", on_poll=record_growth)
    assert max(growths) < 150e6
    other_node.socket.send(b"after")
    assert receive_payload(server) == b"after"
    assert not is_disconnected(other_node)


def test_limiter_keeps_connection_that_sends_many_largest_messages(server, connect_node):
    node = connect_node("n0")
    for _ in range(10):
        node.socket.send(LARGEST_PART)
        assert receive_payload(server) == LARGEST_PART
        time.sleep(connection_limiter.MIN_CHECK_INTERVAL_SECONDS)
    assert not is_disconnected(node)


def test_limiter_closes_largest_connections_when_total_exceeds_limit(
    server, connect_node, monkeypatch
):
    monkeypatch.setattr(connection_limiter, "MAX_TOTAL_BYTES", 2_500_000)
    other_node = connect_node("n0")
    other_node.socket.send(b"small")
    senders = [connect_node("n1") for _ in range(5)]
    for sender in senders:
        sender.socket.send(LARGEST_PART)
    wait_until(lambda: sum(map(is_disconnected, senders)) >= 3, "three disconnections")
    assert not is_disconnected(other_node)


def test_server_survives_shutdown_of_connection_with_full_receive_queue(server, connect_node):
    sender = connect_node("n1")
    for _ in range(200):
        sender.socket.send(bytes(1000))
    sender.socket.send_multipart([bytes(100_000)] * 5)
    assert server.socket.poll(30_000)
    message = next(server.receive_messages(1))
    server._limiter.suspend_key(next(iter(server._limiter._connections.values())).key)
    server.send_receipt(message, protocol.Receipt(hub_time=0), 0)
    wait_until(lambda: is_disconnected(sender), "the disconnection")
    connect_node("n0").socket.send(b"other")
    wait_until(
        lambda: b"other" in [message.payload for message in server.receive_messages(1000)],
        "the other node's message",
    )


def test_server_suspends_only_sender_when_message_has_many_parts(server, connect_node):
    sender = connect_node("n1")
    sender.socket.send(b"first")
    assert receive_payload(server) == b"first"
    sender.socket.send_multipart([b"part"] * 1000)
    assert receive_payload(server) == b""
    reconnection = connect_node("n1")
    wait_until(lambda: is_disconnected(reconnection), "the rejected handshake")
    connect_node("n0").socket.send(b"other")
    assert receive_payload(server) == b"other"


def test_server_reads_both_connections_when_routing_id_is_duplicated(server, tmp_path):
    with zmq.Context() as context, ExitStack() as stack:
        for payload in (b"first", b"second"):
            sender = stack.enter_context(context.socket(zmq.DEALER))
            sender.linger = 0
            sender.routing_id = b"same"
            sender.curve_serverkey = keys.encode_z85_key(keys.load_public_key(tmp_path / "hub"))
            sender.curve_secretkey = keys.encode_z85_key(keys.load_secret_key(tmp_path / "n1"))
            sender.curve_publickey = keys.encode_z85_key(keys.load_public_key(tmp_path / "n1"))
            sender.connect(server.address)
            sender.send(payload)
            assert receive_payload(server) == payload


def test_limiter_closes_oldest_connection_when_key_has_too_many(server, connect_node):
    connections = []
    for _ in range(connection_limiter.MAX_CONNECTIONS_PER_KEY + 1):
        connections.append(connect_node("n1"))
        connections[-1].socket.send(b"payload")
        receive_payload(server)
    wait_until(lambda: is_disconnected(connections[0]), "the disconnection")
    assert not any(map(is_disconnected, connections[1:]))


def test_limiter_closes_oldest_anonymous_connection_when_there_are_too_many(server, monkeypatch):
    monkeypatch.setattr(connection_limiter, "MAX_ANONYMOUS_CONNECTIONS", 1)
    with ExitStack() as stack:
        oldest, *_ = [
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=20))
            for _ in range(4)
        ]
        while oldest.recv(100):  # The greeting, and then the end of the stream.
            pass


def test_server_rejects_handshakes_of_one_key_beyond_burst(server, tmp_path):
    key, other_key = (
        keys.encode_z85_key(keys.load_public_key(tmp_path / name)) for name in ("n1", "n0")
    )
    assert 30 <= sum(server.callback("", key) for _ in range(1000)) < 40
    assert server.callback("", other_key)
