"""The hub's ZeroMQ socket."""

import time
from contextlib import closing
from pathlib import Path

import zmq

from floorflow_common import keys
from floorflow_edge.service.connection import HubConnection
from floorflow_hub.core.settings import (
    HubSettings,
    SiteCameraSettings,
    SiteNodeSettings,
    SiteSettings,
)
from floorflow_hub.inputs.nodes.server import NodeServer


def open_server(directory):
    """Bind a server on loopback, with one enrolled node."""
    node = SiteNodeSettings(
        "gate", keys.load_public_key(directory / "node"), (SiteCameraSettings("gate"),)
    )
    settings = SiteSettings(hub=HubSettings("tcp://127.0.0.1:*"), node=(node,))
    return NodeServer(settings, keys.load_secret_key(directory / "hub"), enrollment_handler=None)


def connect_node(context, server, directory):
    """Connect to `server` with the enrolled node's key."""
    hub_key = keys.load_public_key(directory / "hub")
    return HubConnection(context, server.address, hub_key, keys.load_secret_key(directory / "node"))


def test_server_survives_disconnect_with_full_receive_queue(tmp_path):
    with closing(open_server(tmp_path)) as server, zmq.Context() as context:
        with closing(connect_node(context, server, tmp_path)) as connection:
            for _ in range(10 * server.socket.rcvhwm):
                connection.socket.send(b"payload")
            assert server.socket.poll(10_000)
            time.sleep(0.5)
        # With ZMTP heartbeats on, libzmq would abort this process within two intervals.
        time.sleep(0.5 + 2.2 * server.socket.heartbeat_ivl / 1000)
        assert next(server.receive_messages(1)).payload == b"payload"


def test_server_probes_idle_connections_with_tcp_keepalive(tmp_path):
    with (
        closing(open_server(tmp_path)) as server,
        zmq.Context() as context,
        closing(connect_node(context, server, tmp_path)) as connection,
    ):
        connection.socket.send(b"payload")
        assert server.socket.poll(10_000)
        time.sleep(0.5)  # Until the retransmission timer has stopped.
        local_address = f"0100007F:{int(server.address.rpartition(':')[2]):04X}"
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    established_state = "01"
    keepalive_timer = "02"
    timers = [row[5][:2] for row in rows if (row[1], row[3]) == (local_address, established_state)]
    assert timers == [keepalive_timer]
