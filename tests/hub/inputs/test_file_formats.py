"""Workbooks, JSON, compressed files, frame names, forms of times, and the limits on size."""

import bz2
import gzip
import json
import lzma
import zipfile
from compression import zstd
from datetime import UTC, datetime
from io import BytesIO

import polars as pl
import pytest
import xlsxwriter

from floorflow_common.errors import InputError
from support.position_files import (
    START_TIME,
    assert_same_rows,
    get_notes,
    load_content,
    simulate_walks,
)

ROWS = simulate_walks(5, person_count=3, headway_seconds=1, walk_seconds=3)
RECORDS = ROWS.to_dicts()
HEADER = ["time", "id", "x", "y"]
FRAME_OPTIONS = {"fps": 5, "start": str(START_TIME)}


def to_datetime(seconds):
    return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)


def to_frame(seconds):
    return round((seconds - START_TIME) * 5)


def build_workbook(sheets, **options):
    """Return an .xlsx file. `sheets` maps names to rows; a tuple is a formula and its result."""
    stream = BytesIO()
    options |= {"in_memory": True, "default_date_format": "yyyy-mm-dd hh:mm"}
    with xlsxwriter.Workbook(stream, options) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                for column_index, value in enumerate(row):
                    if isinstance(value, tuple):
                        sheet.write_formula(row_index, column_index, value[0], None, value[1])
                    else:
                        sheet.write(row_index, column_index, value)
    return stream.getvalue()


@pytest.mark.parametrize("date_1904", [False, True])
@pytest.mark.parametrize(
    ("header", "build_row"),
    [
        (HEADER, lambda t, i, x, y: [t, i, x, y]),
        (HEADER, lambda t, i, x, y: [to_datetime(t), f'tag "{i}"\n', x, y]),
        (HEADER, lambda t, i, x, y: [str(t), str(i), str(x).replace(".", ","), f" {y}"]),
        (HEADER, lambda t, i, x, y: [t, i, (f"={x}", x), (f"={y}", y)]),
        (
            [None, "t (ms)", "X (cm)", "Y (cm)"],
            lambda t, i, x, y: [None, t * 1e3, x * 100, y * 100],
        ),
        (
            ["date", "time", "x", "y"],
            lambda t, i, x, y: [to_datetime(t).date(), to_datetime(t).time(), x, y],
        ),
    ],
    ids=["numbers", "date cells", "text", "formulas", "units", "date and time cells"],
)
def test_loader_reads_workbook_cells(tmp_path, header, build_row, date_1904):
    table = [[], ["Gate A; Monday"], [], header, *(build_row(*row) for row in ROWS.rows())]
    sheets = {"Notes": [["Exported by", "A"]], "Data": table, "Empty": []}
    assert_same_rows(load_content(tmp_path, build_workbook(sheets, date_1904=date_1904)), ROWS)


def test_loader_joins_consecutive_sheets_and_names_rows(tmp_path):
    rows = ROWS.rows()
    sheets = {"A": [HEADER, *rows[:20]], "B": [[], HEADER, [rows[20][0], 1, 2], *rows[20:]]}
    file = load_content(tmp_path, build_workbook(sheets))
    assert_same_rows(file, ROWS)
    assert "sheet 'B', row 3: left out, as y is blank" in get_notes(file)


def test_loader_needs_sheet_option_for_overlapping_sheets(tmp_path):
    content = build_workbook({"A": [HEADER, *ROWS.rows()[5:]], "B": [HEADER, *ROWS.rows()]})
    with pytest.raises(InputError, match=r"overlap in time.*--sheet"):
        load_content(tmp_path, content)
    with pytest.raises(InputError, match="no sheet 'C'; give --sheet one of 'A', 'B'"):
        load_content(tmp_path, content, sheet="C")
    assert_same_rows(load_content(tmp_path, content, sheet="B"), ROWS)


@pytest.mark.parametrize("stored_result", ["", 0])
def test_loader_names_formulas_without_results(tmp_path, stored_result):
    rows = [[t, i, ("=A1", stored_result), ("=A1", stored_result)] for t, i, _, _ in ROWS.rows()]
    with pytest.raises(InputError, match="if they are formulas"):
        load_content(tmp_path, build_workbook({"A": [HEADER, *rows]}))


def build_archive(members):
    stream = BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


def test_loader_reads_opendocument_spreadsheet(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(
        f"<table:table-row>{''.join(map(cell.format, row))}</table:table-row>"
        for row in [HEADER, *ROWS.rows()]
    )
    members = {
        "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
        "META-INF/manifest.xml": "<manifest:manifest/>",
        "content.xml": f'<office:spreadsheet><table:table table:name="A">{rows}</table:table>'
        "</office:spreadsheet>",
    }
    assert_same_rows(load_content(tmp_path, build_archive(members)), ROWS)


@pytest.mark.parametrize(
    ("build_content", "expected_message"),
    [
        (lambda: build_archive({"a.csv": ROWS.write_csv()}), "not a workbook; unpack it"),
        (lambda: build_archive({"xl/workbook.xml": " " * 20_000_000}), "over 200 times"),
        (
            lambda: build_archive({"xl/workbook.xml": '<row r="999999"><c r="XFD999999"/>'}),
            "spans over 30,000,000 cells",
        ),
        (lambda: b"\xd0\xcf\x11\xe0" + bytes(600), "cannot be read"),
        (
            lambda: gzip.compress(b"time,x,y\n") + gzip.compress(b"0,1,2\n" * 10**6) * 333,
            "over 200 times",
        ),
        (lambda: "time,x,y," + ",".join(map(str, range(100_000))), "too many columns"),
        (lambda: json.dumps({"name": "hall", "walls": [[0, 1]]}), "valid JSON, but has no records"),
        (lambda: json.dumps(RECORDS)[:-30], "cannot be read"),
    ],
)
def test_loader_names_cause_for_oversized_or_foreign_file(
    tmp_path, build_content, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        load_content(tmp_path, build_content())


def test_loader_rejects_parquet_with_excessive_rows_for_its_size(tmp_path):
    stream = BytesIO()
    pl.select(time=pl.repeat(0, 2_100_000, dtype=pl.Int8), x=1, y=2).write_parquet(stream)
    with pytest.raises(InputError, match="over 2,000,000 rows"):
        load_content(tmp_path, stream.getvalue())


@pytest.mark.parametrize("module", [gzip, bz2, lzma, zstd])
@pytest.mark.parametrize("text", [ROWS.write_csv(), ROWS.write_json()], ids=["csv", "json"])
def test_loader_reads_compressed_text(tmp_path, module, text):
    assert_same_rows(load_content(tmp_path, module.compress(text.encode())), ROWS)


def group_records(key):
    return {value: rows.to_dicts() for (value,), rows in ROWS.group_by(key, maintain_order=True)}


def get_point(record):
    return {"x": record["x"], "y": record["y"]}


JSON_DOCUMENTS = {
    "records": RECORDS,
    "wrapped records": {"id": "export", "timestamp": 5, "data": RECORDS},
    "columns": ROWS.to_dict(as_series=False),
    "indexed columns": {name: dict(enumerate(ROWS[name])) for name in HEADER},
    "indexed records": dict(enumerate(RECORDS)),
    "split": {"columns": HEADER, "index": list(range(len(ROWS))), "data": ROWS.rows()},
    "frames": {
        "frames": [
            {"timestamp": t, "objects": [{"id": r["id"], "pos": [r["x"], r["y"], 1]} for r in rows]}
            for t, rows in group_records("time").items()
        ]
    },
    "tracks": [
        {"track_id": track_id, "points": [{"t": r["time"], **get_point(r)} for r in rows]}
        for track_id, rows in group_records("id").items()
    ],
    "id and time keys": {
        track_id: {r["time"]: {"isActive": True, "position": get_point(r)} for r in rows}
        | {"0.0": {"isActive": False, "position": {"x": 9, "y": 9}}}
        for track_id, rows in group_records("id").items()
    },
    "frame and id keys": {
        to_frame(t): {r["id"]: get_point(r) for r in rows}
        for t, rows in group_records("time").items()
    },
    "id and frame keys": {
        track_id: {to_frame(r["time"]): [r["x"], r["y"]] for r in rows}
        for track_id, rows in group_records("id").items()
    },
}


@pytest.mark.parametrize("shape", [*JSON_DOCUMENTS, "lines", "arrays"])
def test_loader_reads_each_json_shape(tmp_path, shape):
    text = {"lines": ROWS.write_ndjson(), "arrays": json.dumps(ROWS.rows())}.get(shape)
    options = {
        "arrays": {"columns": "time,id,x,y"},
        "frame and id keys": FRAME_OPTIONS,
        "id and frame keys": FRAME_OPTIONS | {"columns": "x,y"},
    }.get(shape, {})
    file = load_content(tmp_path, text or json.dumps(JSON_DOCUMENTS[shape], indent=1), **options)
    assert_same_rows(file, ROWS)
    assert file.slice_time_range().ids.tolist() == ROWS["id"].to_list()


def replace_times(name, format_time):
    """Return `ROWS` with the column `name` in place of `time`."""
    return ROWS.drop("time").with_columns(pl.Series(name, list(map(format_time, ROWS["time"]))))


@pytest.mark.parametrize("fps", [None, 5])
@pytest.mark.parametrize(
    "format_time",
    [
        lambda t: f"{t:.6f}",
        lambda t: f"{t * 1e3:.0f}",
        lambda t: f"cam2_depth_{t:.3f}",
        lambda t: f"{t:.6f}".replace(".", "_"),
        lambda t: f"{to_datetime(t):%Y%m%d_%H%M%S_%f}",
        lambda t: f"depth-{to_datetime(t):%Y-%m-%dT%H-%M-%S.%f}Z",
    ],
)
def test_loader_reads_frames_named_by_time(tmp_path, format_time, fps):
    assert_same_rows(load_content(tmp_path, replace_times("frame", format_time), fps=fps), ROWS)


@pytest.mark.parametrize("name_format", ["{:04}", "frame_{:04}", "cam2-{}-depth16", "d.{}"])
def test_loader_reads_frames_named_by_number(tmp_path, name_format):
    rows = replace_times("frame", lambda t: name_format.format(to_frame(t)))
    assert_same_rows(load_content(tmp_path, rows, **FRAME_OPTIONS), ROWS)


@pytest.mark.parametrize(
    ("format_time", "options"),
    [
        (lambda t: f"{t:%d.%m.%Y %H:%M:%S:%f}"[:-3], {"date_order": "dmy"}),
        (lambda t: f"{t:%Y-%m-%dT%H:%M:%S:%f}+00:00", {}),
        (lambda t: f"{t:%F %T}:{t.microsecond // 1000}", {}),
        (lambda t: f"{t:%F_%H-%M-%S.%f}", {}),
        (lambda t: f"{t:%H:%M:%S:%f}"[:-3], {"start": "2026-03-01"}),
        (lambda t: f"0:{t:%M:%S.%f}", {"start": "2026-03-01T09:00"}),
    ],
)
def test_loader_reads_each_clock_form(tmp_path, format_time, options):
    rows = replace_times("time", lambda t: format_time(to_datetime(t)))
    assert_same_rows(load_content(tmp_path, rows, **options), ROWS)


def test_loader_continues_time_of_day_past_midnight(tmp_path):
    text = "time,x,y\n23:59:59,1,2\n00:00:01,1,3\n"
    with pytest.raises(InputError, match=r"without a date.*--start"):
        load_content(tmp_path, text)
    times = load_content(tmp_path, text, start="1970-01-01").slice_time_range().times
    assert times.tolist() == [86_399, 86_401]


@pytest.mark.parametrize("text", ["(3.5)", "3.5-", "\uff0d\uff13\uff0e\uff15"])
def test_loader_reads_spreadsheet_number_forms(tmp_path, text):
    file = load_content(tmp_path, f"time,x,y\n-,-,-\n1,{text},2\n")
    assert file.slice_time_range().positions.tolist() == [[-3.5, 2]]
