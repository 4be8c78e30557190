"""Atomic file writes, a test of writability, and exclusive directory locks."""

import fcntl
import os
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import DiskError, InputError

STAGING_PREFIX = ".writing-"
WRITE_TEST_BYTES = 256 << 10  # Enough for the WAL and shared-memory files of a few databases.
# `struct flock` on 64-bit Linux: `l_type` and `l_start`. Its length of 0 means "to the end".
_FLOCK_STRUCT = struct.Struct("h6xq16x")


@contextmanager
def stage_files(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory whose files move into `directory` only if the block succeeds.

    Each file is flushed to disk and then renamed, so it is never visible partly written.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory, prefix=STAGING_PREFIX) as staging_directory:
        yield Path(staging_directory)
        for path in Path(staging_directory).iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
            path.replace(directory / path.name)


def write_private_file(path: Path, content: bytes) -> None:
    """Create or replace `path` atomically, with mode 0600."""
    with stage_files(path.parent) as staging_directory:
        (staging_directory / path.name).touch(mode=0o600)
        (staging_directory / path.name).write_bytes(content)


def check_writable(directory: Path) -> None:
    """Raise DiskError unless `directory` accepts a new file, and its databases are writable."""
    try:
        with tempfile.TemporaryFile(dir=directory, prefix=STAGING_PREFIX) as file:
            file.write(os.urandom(WRITE_TEST_BYTES))  # Random, since some file systems compress.
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise DiskError(f"{directory}: {error.strerror}") from None
    for path in directory.glob("*.db"):
        if not os.access(path, os.W_OK):  # SQLite would open it read-only, with no error.
            raise DiskError(f"{path}: Permission denied")


@contextmanager
def lock_directory(directory: Path, *, is_private: bool = True) -> Iterator[None]:
    """Create `directory` if needed, and lock it exclusively. Raise InputError if it is locked."""
    directory.mkdir(mode=0o700 if is_private else 0o777, parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another floorflow is using {directory}; stop it first") from None
        # An flock cannot be tested without taking it, so a record lock advertises it.
        with advertise_number(directory, 0):
            yield
    finally:
        os.close(descriptor)


def is_directory_locked(directory: Path) -> bool:
    """Return whether `lock_directory` holds `directory`, without creating or locking it."""
    return read_advertised_number(directory) is not None


@contextmanager
def advertise_number(path: Path, number: int) -> Iterator[None]:
    """Hold a record lock on `path` from the offset `number`, which other processes can query.

    Unlike a file's content, it needs no writable disk, and never outlives this process.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK_STRUCT.pack(fcntl.F_RDLCK, number))
        yield
    finally:
        os.close(descriptor)


def read_advertised_number(path: Path) -> int | None:
    """Return the number that `advertise_number` holds on `path`, or None."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        conflict = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _FLOCK_STRUCT.pack(fcntl.F_WRLCK, 0))
        lock_type, offset = _FLOCK_STRUCT.unpack(conflict)
        return None if lock_type == fcntl.F_UNLCK else offset
    finally:
        os.close(descriptor)
