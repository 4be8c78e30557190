"""The messages between a node and its hub. A node transmits nothing else.

A node sends a `Delivery` and waits for the `Receipt`. Both are MessagePack. The encoded field
names, and the field order of `DetectionFrame`, are protocol version 1 and also the format of the
spool. To rename a field, keep its key with `msgspec.field(name=...)`.
"""

from typing import Annotated, Literal

import msgspec
import numpy as np

from .array_types import BoolArray, Float64Array
from .settings_file import MAX_CAMERAS_PER_NODE, DeviceName, HexKey

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 1 << 20
MAX_BATCH_BUDGET_BYTES = 3 * MAX_MESSAGE_BYTES // 4
MAX_POINTS_PER_FRAME = 255

# The grid of a visibility mask, which is centered below the camera.
VIEW_CELL_METERS = 0.25
VIEW_SIDE_CELLS = 48
_VIEW_AXIS_METERS = (np.arange(VIEW_SIDE_CELLS) + 0.5 - VIEW_SIDE_CELLS / 2) * VIEW_CELL_METERS
VIEW_CELL_CENTERS = np.stack(np.meshgrid(_VIEW_AXIS_METERS, _VIEW_AXIS_METERS), axis=-1)
"""(x, y) in meters, shape (rows, columns, 2). y increases with the row, and x with the column."""
EMPTY_VISIBILITY_MASK = bytes(VIEW_SIDE_CELLS**2 // 8)

Seconds = Annotated[float, msgspec.Meta(ge=-1e11, le=1e11)]
Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
BootId = Annotated[str, msgspec.Meta(max_length=40)]
PackedPositions = Annotated[bytes, msgspec.Meta(max_length=4 * MAX_POINTS_PER_FRAME)]
"""(x, y) pairs in the camera's floor frame, in millimeters, as little-endian int16."""
PackedVisibilityMask = Annotated[
    bytes, msgspec.Meta(min_length=VIEW_SIDE_CELLS**2 // 8, max_length=VIEW_SIDE_CELLS**2 // 8)
]
"""One bit for each of VIEW_CELL_CENTERS, set where the camera would see a standing person."""
CameraFault = Literal["knocked", "covered", "aiming"]

FAULT_MESSAGES: dict[CameraFault, str] = {
    "knocked": "has been knocked; put it back, or check its heading and restart its node",
    "covered": "is covered; clear its lens",
    "aiming": "is being aimed, and counts nothing meanwhile",
}
SLOW_USB_MESSAGE = "has come up on USB 2; check its cable and port, and plug it in again"


class ProtocolError(ValueError):
    """A message is malformed or has an unsupported protocol version."""


class ProtocolStruct(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base class of messages and their parts. Unknown fields are rejected."""


class DetectionFrame(ProtocolStruct, frozen=True, array_like=True):
    """The positions of the people in one depth frame."""

    sequence: Count  # Per camera and boot. The hub detects duplicates and losses from it.
    time: Seconds  # On the node's monotonic clock.
    points: PackedPositions

    def __post_init__(self) -> None:
        if len(self.points) % 4:
            raise ValueError(f"points must be pairs of int16; got {len(self.points)} bytes")


class FrameBatch(ProtocolStruct, frozen=True):
    """Consecutive frames of one camera that have the same visibility mask and fault."""

    boot: BootId
    camera: DeviceName
    view: PackedVisibilityMask
    wall_offset: Seconds | None  # UTC minus monotonic time; None if the clock was unsynchronized.
    frames: list[DetectionFrame]
    fault: CameraFault | None = None  # If set: no points, and an empty `view` unless aiming.
    slow_usb: bool = False


class ClockEcho(ProtocolStruct, frozen=True):
    """The last receipt's `hub_time`, and the node's monotonic time when it arrived."""

    hub_time: Seconds
    received: Seconds


class Delivery(ProtocolStruct, frozen=True, kw_only=True):
    """A node's request to commit frames, with timestamps for estimating its clock offset."""

    version: int = PROTOCOL_VERSION
    ticket: Count  # The ID that `Receipt.committed` acknowledges.
    boot: BootId  # The boot whose clock `sent` and `echo` use; batches may be from earlier boots.
    sent: Seconds
    echo: ClockEcho | None
    wall_offset: Seconds | None = None  # The node's UTC minus monotonic time, synchronized or not.
    overflowed: bool = False  # Frames before `batches` were dropped from a full spool.
    batches: list[FrameBatch]  # The oldest uncommitted batches.
    live: list[FrameBatch] = []  # The newest batches, sent ahead of a backlog and not stored.


class Receipt(ProtocolStruct, frozen=True, kw_only=True):
    """The hub's response to a `Delivery`: an acknowledgment, flow control and camera settings."""

    version: int = PROTOCOL_VERSION
    hub_time: Seconds  # UTC
    committed: Count | None = None  # The delivery's `ticket`, once its frames are on disk.
    refusal: str | None = None  # Why the delivery was rejected, if an operator must act.
    # The byte budget for the next delivery's `batches`.
    room: Annotated[int, msgspec.Meta(ge=0, le=MAX_BATCH_BUDGET_BYTES)] = 0
    # Polygons as packed positions, by camera name. The node drops the points inside them.
    masks: dict[str, list[bytes]] = {}
    aiming: list[str] = []  # The cameras that must re-estimate the floor continuously.


class EnrollmentRequest(ProtocolStruct, frozen=True, kw_only=True):
    """A request to register a node. It is the only message that a code's key may send."""

    version: int = PROTOCOL_VERSION
    key: HexKey  # The node's permanent public key.
    cameras: Annotated[int, msgspec.Meta(ge=1, le=MAX_CAMERAS_PER_NODE)]


class EnrollmentResponse(ProtocolStruct, frozen=True, kw_only=True):
    """The names that the hub assigned to the node and its cameras, or why it rejected them."""

    version: int = PROTOCOL_VERSION
    node: str = ""
    cameras: list[DeviceName] = []
    refusal: str | None = None


class _VersionHeader(msgspec.Struct):
    """The field that messages of every protocol version have."""

    version: int


def encode_message(message: ProtocolStruct) -> bytes:
    """Encode `message` as MessagePack."""
    return msgspec.msgpack.encode(message)


def decode_message[M: (Delivery, Receipt, EnrollmentRequest, EnrollmentResponse)](
    payload: bytes, message_type: type[M]
) -> M:
    """Decode and validate `payload`. Raise ProtocolError if it is invalid or of another version."""
    try:
        version = msgspec.msgpack.decode(payload, type=_VersionHeader).version
        if version != PROTOCOL_VERSION:
            raise ProtocolError(
                f"protocol version {version} is not {PROTOCOL_VERSION}; "
                "upgrade the older of the node and the hub"
            )
        return msgspec.msgpack.decode(payload, type=message_type)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"malformed message: {error}") from None


def pack_positions(positions: Float64Array) -> bytes:
    """Encode `positions`, shape (n, 2) in meters, as `PackedPositions`."""
    return bytes(np.rint(positions * 1000).astype("<i2").tobytes())


def unpack_positions(packed: bytes) -> Float64Array:
    """Decode `PackedPositions` to shape (n, 2) in meters."""
    return np.frombuffer(packed, "<i2").reshape(-1, 2) / 1000


def pack_visibility_mask(mask: BoolArray) -> bytes:
    """Encode `mask`, shape (VIEW_SIDE_CELLS, VIEW_SIDE_CELLS), with one bit per cell."""
    return bytes(np.packbits(mask).tobytes())


def unpack_visibility_mask(packed: bytes) -> BoolArray:
    """Decode a `PackedVisibilityMask` to shape (VIEW_SIDE_CELLS, VIEW_SIDE_CELLS)."""
    return (
        np.unpackbits(np.frombuffer(packed, np.uint8)).reshape(VIEW_SIDE_CELLS, VIEW_SIDE_CELLS) > 0
    )


def compute_visible_area(packed_mask: bytes) -> float:
    """Return the visible area of a `PackedVisibilityMask` in square meters."""
    return int.from_bytes(packed_mask, "big").bit_count() * VIEW_CELL_METERS**2
