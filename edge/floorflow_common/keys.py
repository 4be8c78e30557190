"""ZeroMQ CURVE keys and enrollment codes.

Keys are passed as hexadecimal strings, which need no escaping in a shell or in TOML. An enrollment
code is the Base32 encoding of the hub's public key, which the node pins, a random token and a CRC.
"""

import base64
import binascii
import hashlib
import secrets
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

from .errors import InputError
from .filesystem import write_private_file

SECRET_KEY_FILE_NAME = "secret.key"
KEY_BYTES = 32
TOKEN_BYTES = 16
CHECKSUM_BYTES = 2


class EnrollmentCode(NamedTuple):
    """The hub's public key, and the single-use secret key that is the SHA-256 of the code."""

    hub_key: str
    secret_key: str


def generate_enrollment_code(hub_key: str) -> str:
    """Return a new random code for the hub whose public key is `hub_key`."""
    payload = bytes.fromhex(hub_key) + secrets.token_bytes(TOKEN_BYTES)
    return base64.b32encode(_append_checksum(payload)).decode()


def parse_enrollment_code(text: str) -> EnrollmentCode:
    """Decode and verify a code. Case is ignored, as is whitespace from terminal line wrapping."""
    try:
        decoded = base64.b32decode("".join(text.split()), casefold=True)
    except ValueError:
        decoded = b""
    expected_length = KEY_BYTES + TOKEN_BYTES + CHECKSUM_BYTES
    if len(decoded) != expected_length or decoded != _append_checksum(decoded[:-CHECKSUM_BYTES]):
        raise InputError("--code is truncated or mistyped; copy the complete code from the hub")
    return EnrollmentCode(decoded[:KEY_BYTES].hex(), hashlib.sha256(decoded).hexdigest())


def _append_checksum(payload: bytes) -> bytes:
    """Append the big-endian CRC-16/XMODEM of `payload`."""
    return payload + binascii.crc_hqx(payload, 0).to_bytes(CHECKSUM_BYTES, "big")


def load_or_create_secret(path: Path) -> str:
    """Return the 32 random bytes in `path` as hexadecimal. A new file gets mode 0600."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private_file(path, secrets.token_bytes(KEY_BYTES))
    secret = path.read_bytes()
    if len(secret) != KEY_BYTES:
        raise InputError(
            f"{path} is corrupt ({len(secret)} bytes, expected {KEY_BYTES}); "
            "restore it, or delete it to generate a new one"
        )
    return secret.hex()


def load_secret_key(data_directory: Path) -> str:
    """Return this machine's CURVE secret key, generating it on first use."""
    return load_or_create_secret(data_directory / SECRET_KEY_FILE_NAME)


def load_public_key(data_directory: Path) -> str:
    """Return this machine's CURVE public key, generating the secret key on first use."""
    return derive_public_key(load_secret_key(data_directory))


def derive_public_key(secret_key: str) -> str:
    """Return the CURVE public key of `secret_key`."""
    return bytes(z85.decode(zmq.curve_public(encode_z85_key(secret_key)))).hex()


def encode_z85_key(hex_key: str) -> bytes:
    """Convert `hex_key` to the Z85 encoding that ZeroMQ socket options take."""
    return bytes(z85.encode(bytes.fromhex(hex_key)))
