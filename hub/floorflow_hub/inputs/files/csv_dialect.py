"""Detects a text file's separator, header, frame rate and units from its first lines."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from floorflow_common.errors import InputError

from .columns import ColumnMapping, has_required_columns, resolve_columns
from .options import LengthUnit, ParseOptions

WHITESPACE_SEPARATOR = ""  # Stands for any run of spaces and tabs.
# In order of preference. The comma is tried late because it may be a decimal separator.
SEPARATORS = (";", "\t", "|", ",", WHITESPACE_SEPARATOR)
MAX_PREAMBLE_LINES = 100
MAX_HEADER_LENGTH = 50_000  # Characters. The file's head must hold the whole header.
_NUMBER_PATTERN = re.compile(r"[-+\u2212]?[\d.,]+([eE][-+]?\d+)?|(?i:nan?)")
_OTHER_UNIT_PATTERN = re.compile(r"(?i)(centi|milli)?met(re|er)s?|feet|px|pixels?")
_FPS_PATTERN = re.compile(
    r"(?:frame ?rate|fps)\s*[:=]?\s*(\d+(?:[.,]\d+)?)|\b(\d+(?:[.,]\d+)?) ?fps\b"
)
_LENGTH_UNIT_PATTERN = re.compile(
    r"(?:\bx[/(\[]|\b(?:x|coordinates|positions)\b[^;\n]{0,40}?\bin |\bunits?\s*[:=] ?)"
    r"(mm|cm|m|(?:centi|milli)?met(?:re|er)s?)\b"
)


@dataclass(frozen=True)
class CsvDialect:
    """The layout of a delimited text file, and the metadata in its preamble."""

    line_terminator: bytes
    preamble_line_count: int  # All lines before the first data row, including the header.
    separator: str
    field_count: int
    columns: ColumnMapping
    x_column_name: str | None  # Lowercase. Identifies repeated headers in concatenated files.
    fps: float | None
    length_unit: str | None


def detect_dialect(path: Path, head: bytes, options: ParseOptions) -> CsvDialect:
    """Infer the dialect from `head`, the first bytes of the file. `path` is only for errors."""
    text = head.decode("utf-8-sig", errors="replace")
    if not text.strip():
        raise InputError(f"{path} is empty; give a CSV with the header time,x,y")
    if text.count("\0") > len(text) / 10 or "\0" in text[:4]:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8")
    terminator = "\n" if "\n" in text or "\r" not in text else "\r"
    lines = [
        line.replace("\r", "")
        for line in text.split(terminator, MAX_PREAMBLE_LINES + 1)[:MAX_PREAMBLE_LINES]
    ]
    first_line_hint = f"it starts {lines[0].strip()[:60]!r}"
    long_index = next((i for i, line in enumerate(lines) if len(line) > MAX_HEADER_LENGTH), None)
    header_match = _find_header(lines[:long_index])
    if long_index is not None and not header_match:
        column_count = len(re.findall(r"\s*[,;|\t]\s*|\s+", lines[long_index])) + 1
        cause = (
            f"too many columns (at least {column_count:,})" if column_count > 100 else "a long text"
        )
        raise InputError(
            f"{path}, line {long_index + 1}: it has {cause}, and exceeds the limit of "
            f"{MAX_HEADER_LENGTH:,} characters; give one row for each position, with the columns "
            "time, x, y and optionally id"
        )
    if not (header_match or options.column_names):
        raise InputError(
            f"{path} has no header with the columns time, x and y ({first_line_hint}); "
            "add one, or name the columns in order, as --columns id,frame,x,y"
        )
    data_start, separator, header = header_match or (0, WHITESPACE_SEPARATOR, [])
    columns = resolve_columns(path, header, options)
    field_count = len(header)
    if header_match and (
        header_with_units := _merge_unit_row(header, lines[data_start:], separator, columns)
    ):
        columns = resolve_columns(path, header_with_units, options)
        data_start += 1
    # A header in a comment, as PeTrack writes it, may use another separator than the rows do.
    if not header_match or _is_comment(lines[data_start - 1]):
        min_field_count = len(options.column_names or header)
        if row_match := _find_first_data_row(lines, data_start, min_field_count, columns):
            data_start, separator, field_count = row_match
        elif not header_match:
            raise InputError(
                f"{path} has no row of {min_field_count} columns with numbers for x and y "
                f"({first_line_hint}); check --columns"
            )
    if not header_match and data_start:
        # The previous line may be a header with unknown names, whose units still apply.
        previous_fields = split_fields(lines[data_start - 1], separator)
        if len(previous_fields) == field_count:
            header = [] if _is_comment(lines[data_start - 1]) else previous_fields
            columns = resolve_columns(path, header, options)
    return CsvDialect(
        terminator.encode(),
        data_start,
        separator,
        field_count,
        columns,
        header[columns.column_indices["x"]].lower() if header else None,
        *_parse_preamble("\n".join(lines[:data_start]).lower()),
    )


def _find_header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """Return the header's 1-based line number, separator and column names, or None.

    The first uncommented header is preferred, and then the last commented one before the data.
    """
    header_match = None
    for line_number, line in enumerate(lines, 1):
        for separator in SEPARATORS:
            if has_required_columns(names := split_fields(line.lstrip(" #"), separator)):
                header_match = line_number, separator, names
                if not _is_comment(line):
                    return header_match
                break
        if header_match and line.strip()[:1].isdigit():
            break
    return header_match


def _merge_unit_row(
    header: list[str], next_lines: list[str], separator: str, columns: ColumnMapping
) -> list[str]:
    """Return `header` as "name (unit)" if a row of units follows it, as in data loggers, or []."""
    units = (
        [field.strip("[]()") for field in split_fields(next_lines[0], separator)]
        if next_lines
        else []
    )
    if len(units) == len(header) and all(
        unit in get_args(LengthUnit) or _OTHER_UNIT_PATTERN.fullmatch(unit)
        for unit in (units[columns.column_indices[axis]] for axis in "xy")
    ):
        return [f"{name} ({unit})" for name, unit in zip(header, units, strict=True)]
    return []


def _find_first_data_row(
    lines: list[str], start_index: int, min_field_count: int, columns: ColumnMapping
) -> tuple[int, str, int] | None:
    """Return the index, separator and field count of the first line with numeric x and y."""
    for line_index, line in enumerate(lines[start_index:], start_index):
        for separator in () if _is_comment(line) else SEPARATORS:
            fields = split_fields(line, separator)
            if len(fields) >= min_field_count and all(
                _NUMBER_PATTERN.fullmatch(fields[columns.column_indices[axis]]) for axis in "xy"
            ):
                return line_index, separator, len(fields)
    return None


def _parse_preamble(preamble: str) -> tuple[float | None, str | None]:
    """Return the frame rate and the length unit that the lowercase `preamble` declares."""
    fps_match = _FPS_PATTERN.search(preamble)
    unit_match = _LENGTH_UNIT_PATTERN.search(preamble)
    return (
        float((fps_match[1] or fps_match[2]).replace(",", ".")) if fps_match else None,
        unit_match[1] if unit_match else None,
    )


def _is_comment(line: str) -> bool:
    """Return whether `line` starts with "#", unless that is the name of the first column."""
    return re.match(r"\s*#(?![,;|\t])", line) is not None


def split_fields(line: str, separator: str) -> list[str]:
    """Split `line` into stripped fields. A whitespace-separated line ends at "#"."""
    if separator == WHITESPACE_SEPARATOR:
        return line.partition("#")[0].split()
    reader = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [field.strip() for field in next(reader)]
