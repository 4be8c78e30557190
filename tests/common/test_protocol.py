"""The encoding and validation of the messages from a node to the hub."""

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from floorflow_common import protocol
from support.depth import pack_rectangle_mask

VISIBILITY_MASK = pack_rectangle_mask(-6, -6, -5.25, -5.75)
FRAME = protocol.DetectionFrame(7, 12.5, protocol.pack_positions(np.array([(1.0, -2.0)])))
BATCH = protocol.FrameBatch("boot", "left", VISIBILITY_MASK, None, [FRAME])
DELIVERY = protocol.Delivery(ticket=1, boot="boot", sent=13.0, echo=None, batches=[BATCH])


def test_delivery_encodes_exactly_the_documented_fields():
    assert msgspec.msgpack.decode(protocol.encode_message(DELIVERY)) == {
        "version": 1,
        "ticket": 1,
        "boot": "boot",
        "sent": 13.0,
        "echo": None,
        "wall_offset": None,
        "overflowed": False,
        "live": [],
        "batches": [
            {
                "boot": "boot",
                "camera": "left",
                "view": b"\xe0" + bytes(287),
                "wall_offset": None,
                "frames": [[7, 12.5, b"\xe8\x03\x30\xf8"]],
                "fault": None,
                "slow_usb": False,
            }
        ],
    }


@given(st.lists(st.tuples(st.floats(-30, 30), st.floats(-30, 30)), max_size=50))
def test_positions_round_trip_to_nearest_millimeter(coordinates):
    positions = np.reshape(coordinates, (-1, 2))
    unpacked = protocol.unpack_positions(protocol.pack_positions(positions))
    assert unpacked == pytest.approx(positions, abs=0.00051)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({"version": 2, "new": 1}, "version 2"), ({"sent": np.nan}, "sent"), ({"more": 1}, "more")],
)
def test_decode_names_unsupported_version_or_invalid_field(overrides, expected):
    fields = msgspec.msgpack.decode(protocol.encode_message(DELIVERY)) | overrides
    with pytest.raises(protocol.ProtocolError, match=expected):
        protocol.decode_message(msgspec.msgpack.encode(fields), protocol.Delivery)


def test_decode_raises_only_protocol_error_for_any_corrupt_byte():
    encoded = protocol.encode_message(DELIVERY)
    rejected_count = 0
    for index in range(len(encoded)):
        for value in (0x00, 0x81, 0xC1, 0xDD, 0xFF):
            corrupt = encoded[:index] + bytes([value]) + encoded[index + 1 :]
            try:
                protocol.decode_message(corrupt, protocol.Delivery)
            except protocol.ProtocolError:
                rejected_count += 1
    assert rejected_count > 3 * (len(encoded) - len(VISIBILITY_MASK))
