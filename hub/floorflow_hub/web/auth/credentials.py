"""The hub's web key, the login links that it signs, and password hashing.

A password hash is 3 bytes of scrypt parameters (log2 N, r and p), a 16-byte salt and a 32-byte
derived key. So `SCRYPT_PARAMETERS` can be raised without invalidating stored hashes.
"""

import hashlib
import hmac
import re
import secrets
import threading
import unicodedata
from pathlib import Path

from floorflow_common import keys

SCRYPT_PARAMETERS = bytes([15, 8, 3])
LEGACY_SCRYPT_PARAMETERS = bytes([15, 8, 3])  # Of hashes that were stored without parameters.
SALT_BYTES = 16
DERIVED_KEY_BYTES = 32
_SCRYPT_LOCK = threading.Lock()  # Each hash takes 32 MB, and a core that the cameras need.


def load_web_key(data_directory: Path) -> str:
    """Load or create the secret that signs login links and is the commands' bearer token."""
    return keys.load_or_create_secret(data_directory / "web.key")


def create_link_token(web_key: str, expires_at: int, nonce: str | None = None) -> str:
    """Create a login link's token: `expires_at` in UTC seconds, a nonce and a truncated HMAC.

    The nonce, which is random by default, lets one link be revoked without another.
    """
    payload = f"{expires_at}-{nonce or secrets.token_hex(4)}"
    return f"{payload}-{hmac.new(web_key.encode(), payload.encode(), 'sha256').hexdigest()[:32]}"


def verify_link_token(web_key: str, token: str, now: float) -> int | None:
    """Return the expiry time of `token`, or None if it has expired or `web_key` did not sign it."""
    if not (match := re.fullmatch(r"([0-9]{1,11})-([0-9a-f]+)-[0-9a-f]+", token)):
        return None
    expires_at = int(match[1])
    is_signed = hmac.compare_digest(token, create_link_token(web_key, expires_at, match[2]))
    return expires_at if is_signed and now < expires_at else None


def hash_password(password: str, parameters: bytes = b"", salt: bytes = b"") -> bytes:
    """Hash the NFKC form of `password`, by default with `SCRYPT_PARAMETERS` and a random salt."""
    log2_cost, block_size, parallelism = parameters = parameters or SCRYPT_PARAMETERS
    salt = salt or secrets.token_bytes(SALT_BYTES)
    with _SCRYPT_LOCK:
        derived_key = hashlib.scrypt(
            unicodedata.normalize("NFKC", password).encode(),
            salt=salt,
            n=1 << log2_cost,
            r=block_size,
            p=parallelism,
            maxmem=256 * block_size << log2_cost,  # scrypt needs a little over 128 r N bytes.
            dklen=DERIVED_KEY_BYTES,
        )
    return parameters + salt + derived_key


def verify_password(password: str, password_hash: bytes | None) -> bool:
    """Return whether `password` matches `password_hash`, which is None for an unknown user.

    A hash is computed in both cases, so that the duration does not reveal which users exist.
    """
    expected = password_hash or b""
    if len(expected) == SALT_BYTES + DERIVED_KEY_BYTES:
        expected = LEGACY_SCRYPT_PARAMETERS + expected
    actual = hash_password(password, parameters=expected[:3], salt=expected[3:-DERIVED_KEY_BYTES])
    return hmac.compare_digest(actual, expected)


def is_hash_outdated(password_hash: bytes) -> bool:
    """Return whether `password_hash` lacks parameters, or has others than `SCRYPT_PARAMETERS`."""
    return password_hash[: -SALT_BYTES - DERIVED_KEY_BYTES] != SCRYPT_PARAMETERS
