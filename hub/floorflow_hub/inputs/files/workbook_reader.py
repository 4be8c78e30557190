"""Reads spreadsheet workbooks. Each sheet is converted to text and read like a CSV file."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import fastexcel
import polars as pl

from floorflow_common.errors import InputError

from .csv_reader import HEAD_BYTES, open_text_table
from .decompression import validate_expansion
from .options import ParseOptions
from .table import LINES_PER_SHEET, SourceTable

MAX_WORKBOOK_BYTES = 500_000_000  # Decompressed.
MAX_SHEET_CELL_COUNT = 30_000_000  # Rows times columns, because the library allocates them all.
_MAIN_PART_NAMES = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
# The reference of a row, or of a cell beyond column Z.
_REFERENCE_PATTERN = re.compile(rb' r="([A-Z]{2,3}|)(\d{1,10})"')


def open_workbook(path: Path, options: ParseOptions) -> SourceTable:
    """Open `options.sheet`, or else every visible sheet that has a table of positions."""
    _validate_size(path)
    tables = {}
    errors = []
    try:
        for name, text in _iter_sheet_texts(path, options.sheet):
            try:
                tables[name] = _open_sheet(path, text, options)
            except InputError as error:
                errors.append((len(text), error))
    except fastexcel.FastExcelError as error:
        raise ValueError(error) from None
    if not tables:
        raise (
            max(errors, key=lambda pair: pair[0])[1]
            if errors
            else InputError(
                f"{path} has no visible sheet with data; give a sheet with the header time,x,y"
            )
        )
    first, *others = tables.values()
    if any(
        (table.columns, table.fps, table.length_unit)
        != (first.columns, first.fps, first.length_unit)
        for table in others
    ):
        raise InputError(
            f"{path} has sheets of positions with different columns or units "
            f"({', '.join(map(repr, tables))[:200]}); choose one with --sheet"
        )

    def read_chunks() -> Iterator[pl.DataFrame]:
        """Yield the chunks of all sheets, with the sheet's index encoded in `line`."""
        for index, table in enumerate(tables.values()):
            for rows in table.read_chunks():
                yield rows.with_columns(pl.col("line") + index * LINES_PER_SHEET)

    return replace(first, read_chunks=read_chunks, location_label="row", sheet_names=tuple(tables))


def _open_sheet(path: Path, text: bytes, options: ParseOptions) -> SourceTable:
    return open_text_table(
        path, text[:HEAD_BYTES], options, lambda: nullcontext(BytesIO(text).read)
    )


def _iter_sheet_texts(path: Path, sheet_name: str | None) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the tab-separated cell values of each selected sheet that is not empty."""
    workbook = fastexcel.read_excel(path.read_bytes())
    if sheet_name is not None and sheet_name not in workbook.sheet_names:
        names = ", ".join(map(repr, workbook.sheet_names))[:200]
        raise InputError(f"{path} has no sheet {sheet_name!r}; give --sheet one of {names}")
    for name in workbook.sheet_names if sheet_name is None else [sheet_name]:
        sheet = workbook.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
        if sheet.width and (sheet_name or sheet.visible == "visible"):
            # The library writes a time of day with the spreadsheet's day zero.
            cells = pl.all().str.replace(r"^(1899-12-3[01]|1904-01-01) ", "")
            rows = sheet.to_polars().select(cells.str.replace_all(r'[\t\r\n"]', " "))
            text = rows.write_csv(separator="\t", include_header=False, quote_style="never")
            yield name, text.encode()


def _validate_size(path: Path) -> None:
    """Raise InputError if loading the workbook would take too much memory."""
    size_error = InputError(
        f"{path} holds over {MAX_WORKBOOK_BYTES // 10**6} MB, the limit for a workbook; "
        "save it as CSV"
    )
    if path.stat().st_size > MAX_WORKBOOK_BYTES:
        raise size_error
    with path.open("rb") as file:
        if file.read(2) != b"PK":  # The binary .xls format is not compressed.
            return
    with zipfile.ZipFile(path) as archive:
        if _MAIN_PART_NAMES.isdisjoint(archive.namelist()):
            raise InputError(f"{path} is an archive, but not a workbook; unpack it")
        byte_count = sum(member.file_size for member in archive.infolist())
        validate_expansion(path, byte_count, path.stat().st_size)
        if byte_count > MAX_WORKBOOK_BYTES:
            raise size_error
        for member in archive.infolist():
            if _count_allocated_cells(archive, member) > MAX_SHEET_CELL_COUNT:
                raise InputError(
                    f"{path} has a sheet that spans over {MAX_SHEET_CELL_COUNT:,} cells, the "
                    "limit; delete the cells beyond its table, or save it as CSV"
                )


def _count_allocated_cells(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    """Return the last row times the last column, at least Z, that `member` refers to.

    Reading it also verifies its checksum, which fails if its declared size is false.
    """
    row_count = 0
    column_count = 26
    with archive.open(member) as file:
        while chunk := file.read(1 << 22):
            references = _REFERENCE_PATTERN.findall(chunk + file.readline(32))
            row_count = max([row_count, *(int(row) for _, row in references)])
            for letters in {letters for letters, _ in references}:
                digits = enumerate(letter - ord("A") + 1 for letter in reversed(letters))
                column_count = max(column_count, sum(digit * 26**i for i, digit in digits))
    return row_count * column_count
