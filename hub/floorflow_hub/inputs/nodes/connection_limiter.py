"""Bounds the memory that libzmq holds for the nodes' connections.

libzmq buffers every part of a multipart message before it delivers any. Neither its size limit
nor its high-water mark applies meanwhile, and CURVE hides the part boundaries from a relay. So a
thread compares the bytes that the kernel has received on each connection with those that libzmq
has delivered, and shuts down a connection with too large a difference. libzmq then frees them.
"""

import logging
import math
import os
import socket
import struct
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import zmq
from zmq.utils.monitor import recv_monitor_message

from floorflow_common import protocol

log = logging.getLogger("floorflow.hub")

MAX_CONNECTION_BYTES = 2 * protocol.MAX_MESSAGE_BYTES  # A node has one message in flight.
MAX_TOTAL_BYTES = 32 << 20
MAX_CONNECTIONS_PER_KEY = 4
MAX_ANONYMOUS_CONNECTIONS = 256  # That have delivered no message, beyond one for each node.
MESSAGE_OVERHEAD_BYTES = 1024  # Covers the handshake, framing, encryption and any heartbeats.
HANDSHAKE_INTERVAL_SECONDS = 1.0
HANDSHAKE_BURST_SECONDS = 30.0
SUSPENSION_SECONDS = 60.0
MIN_CHECK_INTERVAL_SECONDS = 0.02
CHECK_SECONDS_PER_CONNECTION = 2e-4  # Keeps the checks to about 2% of a core on a large site.
LOG_INTERVAL_SECONDS = 60.0
_TCP_INFO_STRUCT = struct.Struct("128xQ")  # Linux's `struct tcp_info`, to `tcpi_bytes_received`.


@dataclass
class _Connection:
    """An accepted TCP connection."""

    duplicate: socket.socket  # Stays valid when libzmq closes its descriptor.
    peer_host: str
    key: bytes | None = None  # Known from the first message on.
    delivered_bytes: int = 0

    def measure_buffered_bytes(self) -> int:
        """Return the number of bytes that have been received but not delivered."""
        info = self.duplicate.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO_STRUCT.size)
        (received_bytes,) = _TCP_INFO_STRUCT.unpack(info)
        self.delivered_bytes = min(self.delivered_bytes, received_bytes)
        return int(received_bytes - self.delivered_bytes)


class ConnectionLimiter:
    """Limits the buffered bytes, connections and handshakes of a socket. It uses real time."""

    def __init__(self, server_socket: zmq.Socket[bytes]) -> None:
        """Start the thread. `server_socket` must not be bound yet."""
        self.node_count = 0
        self._server_socket = server_socket
        self._monitor_socket = server_socket.get_monitor_socket(
            zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED | zmq.EVENT_MONITOR_STOPPED
        )
        self._lock = threading.Lock()
        self._connections: dict[int, _Connection] = {}  # By libzmq's descriptor, oldest first.
        self._handshake_times: dict[bytes, float] = {}  # GCRA's theoretical arrival times.
        self._next_log_time = -math.inf
        self._thread = threading.Thread(target=self._run_checks, name="connections", daemon=True)
        self._thread.start()

    def admit_handshake(self, key: bytes) -> bool:
        """Return whether `key` may connect now.

        Complete messages outlive their connection until they are read, so reconnecting must not
        renew the byte limit without bound.
        """
        now = time.monotonic()
        with self._lock:
            arrival_time = max(self._handshake_times.get(key, now), now)
            if arrival_time >= now + HANDSHAKE_BURST_SECONDS:
                return False
            self._handshake_times[key] = arrival_time + HANDSHAKE_INTERVAL_SECONDS
        return True

    def record_message(self, key: bytes, descriptor: int, size_bytes: int) -> None:
        """Record that libzmq has delivered a message from `key` on the connection `descriptor`."""
        with self._lock:
            if connection := self._connections.get(descriptor):
                connection.key = key
                connection.delivered_bytes += size_bytes + MESSAGE_OVERHEAD_BYTES

    def suspend_key(self, key: bytes) -> None:
        """Shut down the connections of `key`, and reject its handshakes for SUSPENSION_SECONDS."""
        with self._lock:
            self._handshake_times[key] = (
                time.monotonic() + HANDSHAKE_BURST_SECONDS + SUSPENSION_SECONDS
            )
            for descriptor, connection in list(self._connections.items()):
                if connection.key == key:
                    self._shut_down_connection(descriptor, "it sent a multipart message")

    def close(self) -> None:
        self._server_socket.disable_monitor()
        self._thread.join()
        self._monitor_socket.close(linger=0)
        for connection in self._connections.values():
            connection.duplicate.close()

    def _run_checks(self) -> None:
        """Track connections and enforce the limits, until the monitor is disabled."""
        next_check_time = 0.0
        while True:
            timeout_ms = 1000 * max(0, next_check_time - time.monotonic())
            if self._monitor_socket.poll(math.ceil(timeout_ms) if self._connections else None):
                event = recv_monitor_message(self._monitor_socket)
                if event["event"] == zmq.EVENT_MONITOR_STOPPED:
                    return
                with self._lock:
                    if connection := self._connections.pop(event["value"], None):
                        connection.duplicate.close()
                    if event["event"] == zmq.EVENT_ACCEPTED:
                        self._add_connection(event["value"], event["endpoint"])
            if time.monotonic() >= next_check_time:
                with self._lock:
                    self._limit_connection_counts()
                    self._limit_buffered_bytes()
                next_check_time = time.monotonic() + max(
                    MIN_CHECK_INTERVAL_SECONDS,
                    CHECK_SECONDS_PER_CONNECTION * len(self._connections),
                )

    def _add_connection(self, descriptor: int, local_endpoint: bytes) -> None:
        """Track `descriptor`, unless libzmq has closed it and something else has reused it."""
        with suppress(OSError):
            # Closing a duplicate of a database's descriptor would release its POSIX locks, so the
            # descriptor is identified before it is duplicated.
            original = socket.socket(fileno=descriptor)
            try:
                local_address = original.getsockname()
                if local_address[1:2] == (int(local_endpoint.rpartition(b":")[2]),):
                    peer_host = original.getpeername()[0]
                    duplicate = socket.socket(fileno=os.dup(descriptor))
                    self._connections[descriptor] = _Connection(duplicate, peer_host)
            finally:
                original.detach()

    def _limit_connection_counts(self) -> None:
        """Shut down the oldest connections of each key that has too many."""
        counts: Counter[bytes | None] = Counter()
        max_anonymous_count = MAX_ANONYMOUS_CONNECTIONS + self.node_count
        for descriptor, connection in reversed(list(self._connections.items())):
            counts[connection.key] += 1
            max_count = MAX_CONNECTIONS_PER_KEY if connection.key else max_anonymous_count
            if counts[connection.key] > max_count:
                self._shut_down_connection(descriptor, f"it is the oldest of over {max_count}")

    def _limit_buffered_bytes(self) -> None:
        """Shut down the connections with the most buffered bytes, until both limits hold."""
        sizes = sorted(
            (connection.measure_buffered_bytes(), descriptor)
            for descriptor, connection in self._connections.items()
        )
        total_bytes = 0
        for size_bytes, descriptor in sizes:
            total_bytes += size_bytes
            if size_bytes > MAX_CONNECTION_BYTES or total_bytes > MAX_TOTAL_BYTES:
                self._shut_down_connection(descriptor, f"it has {size_bytes:,} undelivered bytes")

    def _shut_down_connection(self, descriptor: int, reason: str) -> None:
        """Shut down and forget a connection. It is logged at most once in LOG_INTERVAL_SECONDS."""
        connection = self._connections.pop(descriptor)
        with connection.duplicate, suppress(OSError):
            # A linger time of 0 resets the connection, so that a blocked sender notices at once.
            connection.duplicate.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )
            connection.duplicate.shutdown(socket.SHUT_RDWR)
        if (now := time.monotonic()) >= self._next_log_time:
            self._next_log_time = now + LOG_INTERVAL_SECONDS
            log.warning("a node connection from %s is closed: %s", connection.peer_host, reason)
