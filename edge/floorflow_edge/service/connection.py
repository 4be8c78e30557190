"""An encrypted ZeroMQ connection to the hub, with diagnosis of handshake failures."""

from contextlib import closing, suppress
from typing import Literal

import zmq
from zmq.utils.monitor import recv_monitor_message

from floorflow_common import protocol
from floorflow_common.errors import InputError
from floorflow_common.keys import encode_z85_key

HandshakeFailure = Literal["unknown key", "other hub"]
_FAILURE_BY_EVENT: dict[int, HandshakeFailure] = {
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "unknown key",
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: "other hub",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: "other hub",
}


class HubConnection:
    """A CURVE client socket that never reconnects. `monitor_socket` is readable once it ends."""

    def __init__(
        self, context: zmq.Context[zmq.Socket[bytes]], address: str, hub_key: str, secret_key: str
    ) -> None:
        socket = self.socket = context.socket(zmq.DEALER)
        socket.linger = 0
        # A restarted hub may have other privacy masks, so no queued message may reach it.
        socket.reconnect_ivl = -1
        socket.ipv6 = address.startswith("tcp://[")
        socket.maxmsgsize = protocol.MAX_MESSAGE_BYTES
        socket.curve_serverkey = encode_z85_key(hub_key)
        socket.curve_secretkey = encode_z85_key(secret_key)
        socket.curve_publickey = zmq.curve_public(encode_z85_key(secret_key))
        event_mask = sum(_FAILURE_BY_EVENT) + zmq.EVENT_DISCONNECTED + zmq.EVENT_CLOSED
        self.monitor_socket = socket.get_monitor_socket(event_mask)
        try:
            socket.connect(address)
        except zmq.ZMQError:
            self.close()
            raise InputError(
                f"{address} is not a valid hub address; specify the hub's host name or IP address"
            ) from None

    def send_message(self, message: protocol.ProtocolStruct) -> None:
        """Queue `message`, or drop it if the socket is not writable."""
        # The connection can end at any moment, and a blocking `send` would then never return.
        with suppress(zmq.Again):
            self.socket.send(protocol.encode_message(message), zmq.NOBLOCK)

    def wait_for_event(self, timeout_seconds: float) -> None:
        """Block until a response arrives, the connection ends or the timeout expires."""
        zmq.select([self.socket, self.monitor_socket], [], [], timeout_seconds + 0.001)

    def read_handshake_failure(self) -> HandshakeFailure | None:
        """Drain the monitor's events, and return the cause if the handshake failed."""
        events = []
        # The handshake event comes just before or just after the disconnection event.
        while self.monitor_socket.poll(20):
            events.append(recv_monitor_message(self.monitor_socket)["event"])
        return next(
            (_FAILURE_BY_EVENT[event] for event in events if event in _FAILURE_BY_EVENT), None
        )

    def close(self) -> None:
        self.socket.disable_monitor()
        self.monitor_socket.close(linger=0)
        self.socket.close()


def send_single_request(
    address: str,
    hub_key: str,
    secret_key: str,
    message: protocol.ProtocolStruct,
    timeout_seconds: float,
) -> bytes | HandshakeFailure | None:
    """Send `message` on a new connection. Return the response, a handshake failure, or None."""
    with (
        zmq.Context() as context,
        closing(HubConnection(context, address, hub_key, secret_key)) as connection,
    ):
        connection.send_message(message)
        connection.wait_for_event(timeout_seconds)
        if connection.socket.poll(0):
            return connection.socket.recv()
        return connection.read_handshake_failure()
