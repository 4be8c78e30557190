"""Chunked reader of delimited text, optionally compressed, from spreadsheets and trackers."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import polars as pl

from floorflow_common.array_types import Float64Array, UInt8Array
from floorflow_common.errors import InputError
from floorflow_common.jit import jit_kernel

from .csv_dialect import WHITESPACE_SEPARATOR, CsvDialect, detect_dialect, split_fields
from .decompression import ByteReader, open_decompressed
from .options import ParseOptions
from .table import SourceTable, parse_floats

# Read sizes in bytes. Given the path, Polars would memory-map or decompress the whole file.
HEAD_BYTES = 1 << 16
CHUNK_BYTES = 8 << 20
MAX_ROW_BYTES = 1 << 20
TYPE_INFERENCE_ROW_COUNT = 2000
TOTAL_ROW_LABELS = ["total", "totals", "sum", "grand total"]
EXTRA_COLUMN = "spare"  # The field after the header's last, which must be empty.
_TAB, _SPACE, _HASH, _CARRIAGE_RETURN = b"\t #\r"

type StreamOpener = Callable[[], AbstractContextManager[ByteReader]]


def read_file_head(path: Path) -> bytes:
    """Return the first bytes of the file, decompressed if it is compressed."""
    if not path.is_file():
        raise InputError(f"{path} does not exist or is not a file; give a CSV of time,x,y")
    with open_decompressed(path) as read_bytes:
        return read_bytes(HEAD_BYTES)


def open_text_table(
    path: Path, head: bytes, options: ParseOptions, open_stream: StreamOpener
) -> SourceTable:
    """Open delimited text whose first bytes are `head`. `path` is only for errors."""
    dialect = detect_dialect(path, head, options)
    return SourceTable(
        path,
        dialect.columns,
        lambda: _read_chunks(path, dialect, open_stream),
        dialect.fps,
        dialect.length_unit,
        "line",
        read_head_values=lambda: _parse_head_values(head, dialect),
    )


def _parse_head_values(head: bytes, dialect: CsvDialect) -> Float64Array:
    """Return the complete data rows in `head` as numbers, shape (rows, field_count)."""
    lines = head.split(dialect.line_terminator)[dialect.preamble_line_count : -1]
    rows = (
        split_fields(line.decode(errors="replace").replace("\r", ""), dialect.separator)
        for line in lines
    )
    fields = [field for row in rows if len(row) == dialect.field_count for field in row]
    return parse_floats(pl.Series(fields, dtype=pl.String)).reshape(-1, dialect.field_count)


def _read_chunks(
    path: Path, dialect: CsvDialect, open_stream: StreamOpener
) -> Iterator[pl.DataFrame]:
    """Yield the rows in chunks, with numeric columns where possible and text otherwise.

    The dtypes are inferred from the last chunk that was parsed as text, and used until they fail.
    Typed parsing is three times as fast, and an integer dtype fails on 1.234, so a thousands
    separator cannot pass undetected.
    """
    line_number = dialect.preamble_line_count + 1
    dtypes: dict[str, pl.DataType] = {}
    has_decimal_comma = False
    for chunk in _read_byte_chunks(path, dialect, open_stream):
        try:
            rows = (
                _parse_chunk(chunk, dialect, line_number, dtypes, has_decimal_comma)
                if dtypes
                else None
            )
        except pl.exceptions.PolarsError:
            rows = None
        if rows is not None and not _ends_with_total_row(rows):
            line_number += len(rows)
        else:
            try:
                rows = _parse_chunk(chunk, dialect, line_number, {}, has_decimal_comma=False)
            except pl.exceptions.PolarsError:
                raise _build_quote_error(path, line_number, chunk, dialect) from None
            line_number += len(rows)
            rows = _clean_text_rows(rows, dialect)
            dtypes, has_decimal_comma = _infer_numeric_dtypes(rows)
        if rows[EXTRA_COLUMN].null_count() < len(rows):
            _reject_extra_fields(path, rows)
        yield rows.drop(EXTRA_COLUMN)


def _read_byte_chunks(
    path: Path, dialect: CsvDialect, open_stream: StreamOpener
) -> Iterator[bytes]:
    """Yield the bytes after the preamble, split at row boundaries. The first chunk is small."""
    terminator = dialect.line_terminator
    skip_count = dialect.preamble_line_count
    with open_stream() as read_bytes:
        head = read_bytes(HEAD_BYTES).removeprefix(b"\xef\xbb\xbf")
        buffer = b"".join(head.split(terminator, skip_count)[skip_count:])
        while next_bytes := read_bytes(CHUNK_BYTES):
            end = buffer.rfind(terminator) + 1
            if _has_quoted_field(buffer, dialect):
                # A quoted field may contain line terminators, so split where the quotes balance.
                quote_count = buffer.count(b'"', 0, end)
                while quote_count % 2 and len(buffer) - end <= MAX_ROW_BYTES:
                    line_start = buffer.rfind(terminator, 0, end - 1) + 1
                    quote_count -= buffer.count(b'"', line_start, end)
                    end = line_start
            if len(buffer) - end > MAX_ROW_BYTES:
                raise InputError(
                    f"{path} has a row of over 1 MB: too many columns, or an unpaired quote; "
                    "give one row for each position"
                )
            if end:
                yield buffer[:end]
            buffer = buffer[end:] + next_bytes
        if buffer:
            yield buffer


def _has_quoted_field(chunk: bytes, dialect: CsvDialect) -> bool:
    """Return whether a field starts with a quote. One inside a field, as for inches, is literal."""
    opening_quote_pattern = rb'(?:^|[\r\n%b]) *"' % re.escape(dialect.separator.encode())
    return (
        dialect.separator != WHITESPACE_SEPARATOR
        and b'"' in chunk
        and re.search(opening_quote_pattern, chunk) is not None
    )


def _parse_chunk(
    chunk: bytes,
    dialect: CsvDialect,
    first_line_number: int,
    dtypes: dict[str, pl.DataType],
    has_decimal_comma: bool,
) -> pl.DataFrame:
    """Parse `chunk` into `line`, the role columns and `EXTRA_COLUMN`. The default dtype is text."""
    roles_by_index = {index: role for role, index in dialect.columns.column_indices.items()}
    roles_by_index[dialect.field_count] = EXTRA_COLUMN
    names = [roles_by_index.get(index, f"_{index}") for index in range(dialect.field_count + 1)]
    separator = dialect.separator or "\t"
    body = memoryview(chunk)
    if dialect.separator == WHITESPACE_SEPARATOR:
        text = np.frombuffer(chunk, np.uint8)
        terminator = ord(dialect.line_terminator)
        if _has_single_separators(text, _SPACE, terminator):
            separator = " "
        elif not _has_single_separators(text, _TAB, terminator):
            body = _normalize_whitespace(text, terminator).data
    return pl.read_csv(
        separator.join(names).encode() + dialect.line_terminator + body,
        columns=sorted(roles_by_index),
        schema={name: dtypes.get(name, pl.String()) for name in names},
        separator=separator,
        quote_char='"' if _has_quoted_field(chunk, dialect) else None,
        eol_char=dialect.line_terminator.decode(),
        encoding="utf8-lossy",
        decimal_comma=has_decimal_comma,
        truncate_ragged_lines=True,
    ).with_row_index("line", first_line_number)


@jit_kernel
def _has_single_separators(text: UInt8Array, separator: int, terminator: int) -> bool:
    """Return whether exactly one `separator` (space or tab) lies between fields, without comments.

    Most programs write this form, and the branch-free check is faster than normalizing the text.
    """
    separator_byte = np.uint8(separator)
    other_whitespace = np.uint8(_SPACE + _TAB - separator)
    terminator_byte = np.uint8(terminator)
    is_irregular = text[0] <= _HASH
    for i in range(len(text) - 1):
        previous, byte = text[i], text[i + 1]
        is_irregular |= (byte == other_whitespace) | (byte == _HASH)
        is_irregular |= (byte == separator_byte) & (
            (previous == separator_byte) | (previous == terminator_byte)
        )
        is_irregular |= (
            (previous == _CARRIAGE_RETURN)
            & (byte != terminator_byte)
            & (previous != terminator_byte)
        )
    return not is_irregular


@jit_kernel
def _normalize_whitespace(text: UInt8Array, terminator: int) -> UInt8Array:
    """Return `text` without comments, and with exactly one tab between fields."""
    output = np.empty(len(text), np.uint8)
    size = 0
    has_field = needs_separator = is_comment = False
    for byte in text:
        if byte == terminator:
            output[size] = byte
            size += 1
            has_field = needs_separator = is_comment = False
        elif is_comment or byte == _HASH:
            is_comment = True
        elif byte == _SPACE or byte == _TAB or byte == _CARRIAGE_RETURN:  # noqa: SIM109
            needs_separator = has_field
        else:
            if needs_separator:
                output[size] = _TAB
                size += 1
                needs_separator = False
            output[size] = byte
            size += 1
            has_field = True
    return output[:size]


def _clean_text_rows(rows: pl.DataFrame, dialect: CsvDialect) -> pl.DataFrame:
    """Strip padding, and remove repeated headers and a spreadsheet's total rows."""
    rows = rows.with_columns(pl.col(pl.String).str.strip_chars().replace("", None))
    labels = pl.selectors.by_name("time", "id", "date", require_all=False).as_expr()
    is_total = pl.any_horizontal(labels.str.to_lowercase().is_in(TOTAL_ROW_LABELS))
    is_header = pl.col("x").str.to_lowercase() == (dialect.x_column_name or "x")
    return rows.filter(~(is_total | is_header).fill_null(False))


def _ends_with_total_row(rows: pl.DataFrame) -> bool:
    """Return whether a text cell in the last five rows is one of `TOTAL_ROW_LABELS`."""
    cells = (cell for row in rows.tail(5).rows() for cell in row if isinstance(cell, str))
    return any(cell.strip().lower() in TOTAL_ROW_LABELS for cell in cells)


def _infer_numeric_dtypes(rows: pl.DataFrame) -> tuple[dict[str, pl.DataType], bool]:
    """Return the dtypes of the text columns that are numeric, and whether they use decimal commas.

    Ids with leading zeros stay text.
    """
    dtypes: dict[str, pl.DataType] = {}
    has_decimal_comma = False
    for name in ("time", "x", "y"):
        text = rows[name].drop_nulls().tail(TYPE_INFERENCE_ROW_COUNT)
        if text.str.contains(r"^-?\d+$").all():
            dtypes[name] = pl.Int64()
        elif text.str.contains(r"^[-+]?[\d.,]+([eE][-+]?\d+)?$").all():
            dtypes[name] = pl.Float64()
            has_decimal_comma = has_decimal_comma or text.str.contains(",").any()
    ids = rows["id"].drop_nulls().tail(TYPE_INFERENCE_ROW_COUNT) if "id" in rows.columns else None
    if ids is not None and ids.str.contains(r"^(0|[1-9]\d*)$").all():
        dtypes["id"] = pl.Int64()
    return dtypes, has_decimal_comma


def _reject_extra_fields(path: Path, rows: pl.DataFrame) -> None:
    """Raise InputError for the first row whose `EXTRA_COLUMN` is not blank."""
    if len(line_numbers := rows["line"].filter(rows[EXTRA_COLUMN].str.strip_chars() != "")):
        raise InputError(
            f"{path}, line {line_numbers[0]}: it has more fields than the header; "
            "quote decimal commas"
        )


def _build_quote_error(
    path: Path, first_line_number: int, chunk: bytes, dialect: CsvDialect
) -> InputError:
    """Return an error that names the first line with an odd quote count, or else the first line."""
    lines = chunk.split(dialect.line_terminator)
    line_index = next((index for index, line in enumerate(lines) if line.count(b'"') % 2), 0)
    return InputError(
        f"{path} is not a well-formed CSV from line {first_line_number + line_index} on; "
        "check its quotes"
    )
