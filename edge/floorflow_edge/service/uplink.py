"""Reliable delivery of spooled frames to the hub, by stop-and-wait with retransmission.

Points inside the hub's privacy masks are removed before they are sent.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence

import msgspec
import numpy as np
import zmq

from floorflow_common import protocol
from floorflow_common.array_types import BoolArray, Float64Array

from .connection import HubConnection
from .spool import Spool

log = logging.getLogger("floorflow.uplink")

ACK_TIMEOUT_SECONDS = 5.0  # Without a receipt in this time, the connection is replaced.
REJECTION_DELAY_SECONDS = 5.0  # Before a retry, after a rejected handshake or delivery.
RECONNECT_DELAY_SECONDS = 1.0
MIN_SEND_INTERVAL_SECONDS = 0.1
BACKLOG_SEND_INTERVAL_SECONDS = 0.5  # Applies when there are no new batches.
MAX_LIVE_AGE_SECONDS = 2.0  # An older batch is not sent ahead of the backlog.
MAX_LIVE_BYTES = protocol.MAX_MESSAGE_BYTES // 8

HANDSHAKE_FAILURE_MESSAGES = {
    "unknown key": "does not know this node's key; enrol the node again",
    "other hub": "breaks off the handshake; check hub_key",
}


class Uplink:
    """Sends one delivery at a time, and releases its batches once the hub has committed them.

    `now` is monotonic, and must be read just before each call, since it timestamps the messages.
    """

    def __init__(
        self,
        address: str,
        hub_key: str,
        secret_key: str,
        boot_id: str,
        spool: Spool,
        camera_names: Collection[str],
    ) -> None:
        self._address = address
        self._hub_key = hub_key
        self._secret_key = secret_key
        self._boot_id = boot_id
        self._spool = spool
        self._camera_names = camera_names
        self._context = zmq.Context()
        self._echo: protocol.ClockEcho | None = None
        self._receipt: protocol.Receipt | None = None  # The last one on this connection.
        self._ack_deadline: float | None = None  # Set while a delivery awaits its receipt.
        self._last_send_time = self._retry_time = -math.inf
        self._new_batches: deque[tuple[float, protocol.FrameBatch]] = deque()  # With enqueue times.
        self._logged_problem: str | None = None
        self._was_rejected = False
        self._connection: HubConnection | None = None
        self._open_connection()

    @property
    def aiming_cameras(self) -> Collection[str]:
        """The names of the cameras that the hub has put in aiming mode."""
        return self._receipt.aiming if self._connection and self._receipt else ()

    def enqueue_batches(self, batches: list[protocol.FrameBatch], now: float) -> None:
        """Append `batches` to the spool, and keep them briefly for sending ahead of a backlog."""
        self._spool.append_batches(batches, now)
        self._new_batches.extend((now, batch) for batch in batches)
        while self._new_batches and self._new_batches[0][0] < now - MAX_LIVE_AGE_SECONDS:
            self._new_batches.popleft()

    def process_events(self, now: float, wall_offset: float | None = None) -> None:
        """Do at most one step: reconnect, handle a receipt or a lost connection, or send."""
        if self._connection is None:
            if now >= self._retry_time:
                self._open_connection()
        elif self._connection.socket.poll(0):
            self._handle_receipt(self._connection.socket.recv(), now)
        elif self._connection.monitor_socket.poll(0) or now > (self._ack_deadline or now):
            self._handle_connection_loss(self._connection, now)
        elif now >= self._compute_next_action_time():
            self._send_delivery(self._connection, now, wall_offset)

    def wait_for_event(self, now: float, deadline: float) -> None:
        """Block until `deadline`, a socket event, or the time to send or to reconnect."""
        timeout_seconds = max(0.0, min(deadline, self._compute_next_action_time()) - now)
        if self._connection:
            self._connection.wait_for_event(timeout_seconds)
        else:
            time.sleep(timeout_seconds)

    def close(self) -> None:
        self._close_connection()
        self._context.term()

    def _compute_next_action_time(self) -> float:
        """Return when to reconnect or send next, or infinity if there is nothing to send yet."""
        if self._connection is None:
            return self._retry_time
        if self._ack_deadline is not None or self._spool.is_empty():
            return math.inf
        interval = MIN_SEND_INTERVAL_SECONDS if self._new_batches else BACKLOG_SEND_INTERVAL_SECONDS
        return max(self._retry_time, self._last_send_time + interval)

    def _send_delivery(
        self, connection: HubConnection, now: float, wall_offset: float | None
    ) -> None:
        """Send the oldest batches that fit the hub's byte budget, and any newer ones as `live`."""
        last_batch_id = 0
        batches: list[protocol.FrameBatch] = []
        live_batches: list[protocol.FrameBatch] = []
        # The masks are unknown until the first receipt, which an empty delivery requests.
        if receipt := self._receipt:
            if receipt.room:
                last_batch_id, batches = self._spool.read_oldest_batches(receipt.room)
            live_batches = [batch for _, batch in self._new_batches]
            live_count = min(self._spool.last_batch_id - last_batch_id, len(live_batches))
            del live_batches[: len(live_batches) - live_count]
            while sum(map(len, map(protocol.encode_message, live_batches))) > MAX_LIVE_BYTES:
                del live_batches[0]
            self._new_batches.clear()
            if self._was_rejected:
                # Frames of a camera name that neither end still has would block the queue.
                batches = [batch for batch in batches if batch.camera in self._camera_names]
            batches = [_apply_privacy_masks(batch, receipt.masks) for batch in batches]
            live_batches = [_apply_privacy_masks(batch, receipt.masks) for batch in live_batches]
        delivery = protocol.Delivery(
            ticket=last_batch_id,
            boot=self._boot_id,
            sent=now,
            echo=self._echo,
            wall_offset=wall_offset,
            overflowed=self._spool.has_overflowed,
            batches=batches,
            live=live_batches,
        )
        connection.send_message(delivery)
        self._last_send_time = now
        self._ack_deadline = now + ACK_TIMEOUT_SECONDS

    def _handle_receipt(self, payload: bytes, now: float) -> None:
        """Release the committed batches, or delay the next delivery if this one was rejected."""
        self._ack_deadline = None
        try:
            receipt = self._receipt = protocol.decode_message(payload, protocol.Receipt)
        except protocol.ProtocolError as error:
            receipt = protocol.Receipt(hub_time=0, refusal=str(error))
        else:
            self._echo = protocol.ClockEcho(receipt.hub_time, now)
        if receipt.refusal:
            self._log_status_change(f"refuses these frames: {receipt.refusal}")
            self._retry_time = now + REJECTION_DELAY_SECONDS
            self._was_rejected = True
        elif receipt.committed:
            self._spool.release_batches(receipt.committed)
            self._log_status_change(None)

    def _handle_connection_loss(self, connection: HubConnection, now: float) -> None:
        """Log the cause, close `connection` and schedule the next attempt."""
        failure = connection.read_handshake_failure()
        if failure or not self._spool.is_empty():
            self._log_status_change(
                HANDSHAKE_FAILURE_MESSAGES[failure] if failure else "does not answer"
            )
        self._close_connection()
        self._retry_time = now + (REJECTION_DELAY_SECONDS if failure else RECONNECT_DELAY_SECONDS)

    def _log_status_change(self, problem: str | None) -> None:
        """Log `problem` if it is new, or a recovery if it is None and there was one."""
        if problem and problem != self._logged_problem:
            log.warning("the hub at %s %s (frames are kept meanwhile)", self._address, problem)
        elif self._logged_problem and not problem:
            log.info("the hub at %s accepts frames again", self._address)
        self._logged_problem = problem

    def _open_connection(self) -> None:
        """Connect, and discard the previous connection's receipt with its masks."""
        self._ack_deadline = self._receipt = None
        self._connection = HubConnection(
            self._context, self._address, self._hub_key, self._secret_key
        )

    def _close_connection(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


def _apply_privacy_masks(
    batch: protocol.FrameBatch, masks: Mapping[str, Sequence[bytes]]
) -> protocol.FrameBatch:
    """Return `batch` without the points inside any of its camera's polygons in `masks`."""
    if not (masks.get(batch.camera) and batch.frames):
        return batch
    polygons = map(protocol.unpack_positions, masks[batch.camera])
    points = protocol.unpack_positions(b"".join(frame.points for frame in batch.frames))
    is_kept = ~np.any([_is_inside_polygon(points, polygon) for polygon in polygons], axis=0)
    offsets = np.cumsum([len(frame.points) // 4 for frame in batch.frames])[:-1]
    frames = [
        protocol.DetectionFrame(
            frame.sequence, frame.time, protocol.pack_positions(positions[keep])
        )
        for frame, positions, keep in zip(
            batch.frames, np.split(points, offsets), np.split(is_kept, offsets), strict=True
        )
    ]
    return msgspec.structs.replace(batch, frames=frames)


def _is_inside_polygon(points: Float64Array, vertices: Float64Array) -> BoolArray:
    """Test `points`, shape (n, 2), against a polygon by the even-odd rule.

    Importing Shapely for this alone would add 10% to the node's memory use.
    """
    x1, y1 = vertices.T
    x2, y2 = np.roll(vertices, 1, axis=0).T
    x, y = points.T[:, :, None]
    is_left_of_edge = ((x - x1) * (y2 - y1) < (x2 - x1) * (y - y1)) == (y2 > y1)
    return (((y < y1) != (y < y2)) & is_left_of_edge).sum(axis=1) % 2 == 1
