"""The CURVE-encrypted socket that nodes connect to. A sender's public key is its only identity."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import msgspec
import zmq
from zmq.auth.thread import ThreadAuthenticator

from floorflow_common import protocol
from floorflow_common.errors import InputError
from floorflow_common.keys import encode_z85_key
from floorflow_hub.core.settings import SiteSettings

from .connection_limiter import ConnectionLimiter

ZAP_DOMAIN = "floorflow"
KEEPALIVE_SECONDS = 10
KEEPALIVE_PROBE_COUNT = 3
MAX_PART_COUNT = 8  # A message with more parts is costly to discard, so its sender is suspended.


class NodeMessage(NamedTuple):
    """An undecoded message from an enrolled node."""

    routing_id: bytes
    node_name: str
    payload: bytes


class EnrollmentHandler(Protocol):
    """Authorizes and answers the keys that may send only an enrollment request."""

    def is_invited(self, key: bytes) -> bool:
        """Return whether the Z85 public key `key` may enroll a node."""

    def handle_enrollment(self, key: bytes, payload: bytes) -> protocol.EnrollmentResponse:
        """Process the enrollment request of an invited key."""


class NodeServer:
    """A ZeroMQ ROUTER socket that accepts only enrolled and invited keys."""

    def __init__(
        self, settings: SiteSettings, secret_key: str, enrollment_handler: EnrollmentHandler
    ) -> None:
        """Start the authenticator thread and bind to `settings.hub.listen`."""
        self._enrollment_handler = enrollment_handler
        self._context = zmq.Context()
        self.socket = self._context.socket(zmq.ROUTER)
        self._limiter = ConnectionLimiter(self.socket)
        self.update_authorized_keys(settings)
        self._authenticator = ThreadAuthenticator(self._context)
        self._authenticator.start()
        self._authenticator.configure_curve_callback(ZAP_DOMAIN, self)
        self.socket.maxmsgsize = protocol.MAX_MESSAGE_BYTES
        self.socket.rcvhwm = 4  # A node has one delivery in flight.
        self.socket.sndhwm = 16  # Receipts beyond this, which a node is not reading, are dropped.
        # Otherwise the messages of a connection with a duplicate routing id are never freed.
        self.socket.router_handover = 1
        # TCP detects dead peers. With ZMTP heartbeats, libzmq aborts the process when a peer
        # disconnects while its receive queue is full (libzmq issue 4364).
        self.socket.tcp_keepalive = 1
        self.socket.tcp_keepalive_idle = self.socket.tcp_keepalive_intvl = KEEPALIVE_SECONDS
        self.socket.tcp_keepalive_cnt = KEEPALIVE_PROBE_COUNT
        self.socket.curve_server = True
        self.socket.curve_secretkey = encode_z85_key(secret_key)
        # Without an enforced ZAP domain, a CURVE server whose authenticator died accepts any key.
        self.socket.zap_domain = ZAP_DOMAIN.encode()
        self.socket.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)
        try:
            bind_node_socket(self.socket, settings.hub.listen)
        except InputError:
            self.close()
            raise
        self.address = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self.port = int(self.address.rpartition(":")[2])

    def update_authorized_keys(self, settings: SiteSettings) -> None:
        """Replace the authorized keys with those of the nodes in `settings`."""
        self._node_names_by_key = {encode_z85_key(node.key): node.name for node in settings.node}
        self._limiter.node_count = len(settings.node)

    def callback(self, _domain: str, key: bytes) -> bool:
        """Authorize a handshake. pyzmq calls this method by name, on the authenticator thread."""
        is_known = key in self._node_names_by_key or self._enrollment_handler.is_invited(key)
        return is_known and self._limiter.admit_handshake(key)

    def receive_messages(self, max_count: int) -> Iterator[NodeMessage]:
        """Read up to `max_count` queued messages without blocking; yield those of enrolled nodes.

        Enrollment requests are answered here, and messages from any other key are discarded.
        """
        for _ in range(max_count):
            try:
                routing_id = self.socket.recv(zmq.DONTWAIT)
            except zmq.Again:
                return
            body = self.socket.recv(copy=False)
            # Revoking a key does not close its connection, so the key is checked per message.
            key = str(body.get("User-Id")).encode()
            # `maxmsgsize` limits each part separately, so a multipart body counts as malformed.
            payload = b"" if body.more else body.bytes
            self._consume_message(key, body)
            if node_name := self._node_names_by_key.get(key):
                yield NodeMessage(routing_id, node_name, payload)
            elif self._enrollment_handler.is_invited(key):
                response = self._enrollment_handler.handle_enrollment(key, payload)
                self._send_message(routing_id, response)

    def send_receipt(self, message: NodeMessage, receipt: protocol.Receipt, utc_now: float) -> None:
        """Reply to `message`, restamping `receipt` so the commit time adds no clock error."""
        receipt = msgspec.structs.replace(receipt, hub_time=utc_now)
        self._send_message(message.routing_id, receipt)

    def close(self) -> None:
        self._limiter.close()
        self.socket.close(linger=0)
        self._authenticator.stop()
        self._context.term()

    def _send_message(self, routing_id: bytes, message: protocol.ProtocolStruct) -> None:
        """Send `message` on a connection. `send_multipart` would take twice as long."""
        payload = protocol.encode_message(message)
        self.socket.send(routing_id, zmq.SNDMORE)
        self.socket.send(payload)

    def _consume_message(self, key: bytes, body: zmq.Frame) -> None:
        """Discard the parts that follow `body`, and report the message to the limiter."""
        part = body
        part_count = 1
        size_bytes = len(body)
        while part.more:
            part = self.socket.recv(copy=False)
            part_count += 1
            size_bytes += len(part)
        self._limiter.record_message(key, int(body.get(zmq.SRCFD)), size_bytes)
        if part_count > MAX_PART_COUNT:
            self._limiter.suspend_key(key)


def bind_node_socket(socket: zmq.Socket[bytes], address: str) -> None:
    """Bind `socket` to the `listen` address. Raise InputError if that cannot be used."""
    socket.linger = 0
    socket.ipv6 = address.startswith("tcp://[")
    try:
        socket.bind(address)
    except zmq.ZMQError as error:
        raise InputError(f"{error.strerror}; change `listen` in site.toml") from None
