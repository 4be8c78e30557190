"""Opens plain or compressed files, and limits how far any file may expand."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from floorflow_common.errors import InputError

type ByteReader = Callable[[int], bytes]  # Returns up to so many bytes, and b"" at the end.

# Real positions compress about 3 to 30 times.
MAX_COMPRESSION_RATIO = 200
MIN_RATIO_CHECK_BYTES = 16 << 20
MAX_ROW_COUNT = 200_000_000
MAX_ROWS_PER_BYTE = 2  # Of the file on disk.
MIN_RATIO_CHECK_ROW_COUNT = 2_000_000
_OPENERS_BY_MAGIC_BYTES: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}


@contextmanager
def open_decompressed(path: Path) -> Iterator[ByteReader]:
    """Yield a reader of the file's decompressed bytes, which raises InputError for bad data."""
    with path.open("rb") as file:
        head = file.peek()
        openers = (
            opener for magic, opener in _OPENERS_BY_MAGIC_BYTES.items() if head.startswith(magic)
        )
        if (opener := next(openers, None)) is None:
            yield file.read
            return

        def read_bytes(size: int) -> bytes:
            try:
                data = stream.read(size)
            except OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError:
                raise InputError(f"{path} is corrupt or truncated; copy it again") from None
            validate_expansion(path, stream.tell(), file.tell())
            return data

        with opener(file) as stream:
            yield read_bytes


def validate_expansion(path: Path, byte_count: int, compressed_byte_count: int) -> None:
    """Raise InputError if `byte_count` exceeds the maximum compression ratio."""
    if byte_count > max(MIN_RATIO_CHECK_BYTES, MAX_COMPRESSION_RATIO * compressed_byte_count):
        raise InputError(
            f"{path} expands to over {MAX_COMPRESSION_RATIO} times its compressed size, the "
            "limit; check that it holds positions, and give it uncompressed, in parts"
        )


def validate_row_count(path: Path, row_count: int) -> None:
    """Raise InputError if `row_count` is too large for memory, or for the size of the file."""
    size_limit = max(MIN_RATIO_CHECK_ROW_COUNT, MAX_ROWS_PER_BYTE * path.stat().st_size)
    if row_count > (limit := min(MAX_ROW_COUNT, size_limit)):
        raise InputError(
            f"{path} has over {limit:,} rows, the limit for a file of its size; "
            "check that it holds positions, and split it or lower its frame rate"
        )
