"""Loading of position files: formats, dialects, units, times and error messages."""

import gzip
import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from unittest.mock import patch
from zoneinfo import ZoneInfo

import h5py
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from floorflow_common.errors import InputError
from floorflow_hub.core.arrays import factorize_keys
from floorflow_hub.inputs.files import csv_reader
from floorflow_hub.inputs.files.loader import load_position_file
from floorflow_hub.inputs.files.options import ParseOptions

REFERENCE_CSV = "time,id,x,y\n1700000000.5,a,1.25,-2\n1700000001,b,3,4.5\n"
ISO_TIME_CSV = "time,x,y\n2023-11-14T22:13:20.5{0},1.25,-2\n2023-11-14T22:13:21{0},3,4.5\n"
FRAME_OPTIONS = {"fps": 16, "start": "1700000000"}
COLUMN_OPTIONS = {"columns": "ID,frame,x,y"}


def write_and_load(tmp_path, content, name="a.csv", **options):
    """Write `content`, text or bytes, to a file and load it with these `ParseOptions`."""
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_position_file(tmp_path / name, ParseOptions(**options))


def assert_reference_rows(file):
    """Assert that `file` has the times and positions of `REFERENCE_CSV`."""
    rows = file.slice_time_range()
    assert rows.times.tolist() == [1700000000.5, 1700000001]
    assert rows.positions.tolist() == [[1.25, -2], [3, 4.5]]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("\ufeff" + REFERENCE_CSV.replace("\n", "\r\n"), {}),
        (REFERENCE_CSV.replace(",", ";").replace(".", ","), {}),
        (REFERENCE_CSV.replace(",", "\t"), {}),
        (REFERENCE_CSV + "3400000001.5,Total,4.25,2.5\n", {}),
        ("title\r" + REFERENCE_CSV.replace("\n", "\r").replace("-", "\N{MINUS SIGN}"), {}),
        (REFERENCE_CSV.replace(",", " , ").upper(), {}),
        ('Gate "A", Monday\n\n' + REFERENCE_CSV + ",,,\n\n", {}),
        (REFERENCE_CSV.replace("\n1700000001", "\n\ntime,id,x,y\n1700000001"), {}),
        ('note,Y,X,Time\n"a, b",-2,"1,25",1700000000.5\n,4.5,3e0,1700000001', {}),
        (gzip.compress(REFERENCE_CSV.encode()), {"name": "a.csv.gz"}),
        (REFERENCE_CSV, {"name": "walk [1].csv"}),
        ("time,x,y\n0.5,125,-200\n1,300,450\n", {"unit": "cm", "start": "2023-11-14T22:13:20Z"}),
        ("Frame,x,y\n8,1.25,-2\n16,3,4.5\n", FRAME_OPTIONS),
        ("time,frame,x,y\n0,8,1.25,-2\n0,16,3,4.5\n", FRAME_OPTIONS),
        (
            "# 16 fps\r\n  7 8 1.25\t-2 9\r\n\r\n7  1.6e1 3 4.5 9 # end\r\n",
            FRAME_OPTIONS | COLUMN_OPTIONS,
        ),
        ("\ufeff7;8;1,25;-2\n7;16;3;4,5\n", FRAME_OPTIONS | COLUMN_OPTIONS),
        ("\ufeff7 8 1,25 -2\n7 16 3 4,5\n", FRAME_OPTIONS | COLUMN_OPTIONS),
        ("who,when,east,north\n7,8,1.25,-2\n7,16,3,4.5\n", FRAME_OPTIONS | COLUMN_OPTIONS),
        ("Timestamp,Pos X [cm],Pos Y [cm]\n1700000000500,125,-200\n1700000001000,300,450", {}),
        ("time,x,y\n[ms],[cm],[cm]\n500,125,-200\n1000,300,450", {"start": "1700000000"}),
        ("t (ms),x_mm,y_mm\n500,1250,-2000\n1000,3000,4500", {"start": "1700000000"}),
        (
            "# framerate: 16\n# id frame x/cm y/cm\n7 8 125 -200\n7 16 300 450",
            {"start": "1700000000"},
        ),
        (ISO_TIME_CSV.format("").replace("2023-11-14T", "14.11.2023 "), {}),
        (ISO_TIME_CSV.format(" PM").replace("2023-11-14T22", "11/14/23 10"), {"date_order": "mdy"}),
        (ISO_TIME_CSV.format("").replace("2023-11-14T", "14 Nov 2023 "), {}),
        ("date," + ISO_TIME_CSV.format("").replace("14T", "14,"), {}),
        (ISO_TIME_CSV.format("Z").replace("2023-11-14T22:13:", "20231114T2213"), {}),
        (ISO_TIME_CSV.format("Z"), {"timezone": "Asia/Tokyo"}),
        (ISO_TIME_CSV.format("+01:00").replace("T22", " 23"), {}),
        (ISO_TIME_CSV.format("").replace("14T22", "15T07"), {"timezone": "Asia/Tokyo"}),
    ],
)
def test_loader_returns_same_rows_for_each_text_dialect(tmp_path, content, options):
    assert_reference_rows(write_and_load(tmp_path, content, **options))


@pytest.mark.parametrize(
    ("content", "options", "expected_message"),
    [
        ("", {}, "is empty"),
        ("time,x,y\n", {}, "no rows"),
        ("1,2,3\n", {}, "no header.*--columns"),
        ("frame,x,y\n1,2,3\n", {}, "--fps"),
        ("1 2 3\n", FRAME_OPTIONS | COLUMN_OPTIONS, "no row of 4 columns"),
        ("1 2 3\n", {"columns": "id,x,y"}, "must name"),
        ("1 2 3 4\n1 two 3 4\n", FRAME_OPTIONS | COLUMN_OPTIONS, "line 2: frame is 'two'"),
        ("1 2 3 4\n1 3 3\n", FRAME_OPTIONS | COLUMN_OPTIONS, "line 2: y is blank"),
        ("time,x,x,y\n1,2,3,4\n", {}, "two columns for x"),
        (REFERENCE_CSV.encode("utf-16"), {}, "UTF-8"),
        (REFERENCE_CSV.replace(".", ","), {}, "more fields than the header"),
        (REFERENCE_CSV.replace("4.5", "4 m"), {}, "line 3: y is '4 m'"),
        ("title\n" + REFERENCE_CSV.replace("1.25", "NaN"), {}, "line 3: x is 'NaN'"),
        (REFERENCE_CSV.replace(",4.5", ""), {}, "line 3: y is blank"),
        ("time,x,y\n1e17,1,2", {"time_unit": "s"}, "not between 1900 and 2200"),
        ("time,x (px),y (px)\n1,2,3", {}, "in 'px'"),
        ("time,x (cm),y (cm)\n1,2,3", {"unit": "m"}, "declares length unit cm, but --unit is m"),
        ("# fps: 25\nframe,x,y\n1,2,3", {"fps": 16}, "declares frame rate 25.0, but --fps is 16"),
        (b"PK\x03\x04", {}, "workbook"),
        ("time,x,y\n2024-03-31 01:30,1,2\n", {"timezone": "Europe/London"}, "skips this time"),
        ("time,x,y\n01/02/2024 10:00,1,2\n", {}, "--date-order dmy or --date-order mdy"),
        ("time,x,y\n01/02/24 10:00,1,2\n", {}, "line 2: time is '01/02/24 10:00'"),
        ("time,x,y\n2024-10-27 01:30,1,2\n", {"timezone": "Europe/London"}, "clock change"),
        ("time,x,y\n45000.5,1,2\n45000.500012,1,2\n", {}, "count of days"),
        ('time,x,y\n0,987,2\n1,"1,234",2\n', {}, "line 3: x is '1,234', a fraction or thousands"),
        ("time;x;y\n0;1.234;2\n", {"unit": "mm"}, "a fraction or thousands"),
        (REFERENCE_CSV, {"start": "noon"}, "--start"),
    ],
)
def test_loader_names_cause_for_invalid_or_ambiguous_file(
    tmp_path, content, options, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        write_and_load(tmp_path, content, **options)


@pytest.mark.parametrize(
    ("x_values", "expected_message"),
    [
        ([2e7, 9e9, 2e7 + 1, 2e7 + 2], r"a\.csv, line 2: x is 2e\+07 m"),
        ([1e12, 1e12, 1e12], r"a\.csv, line 2: x is 1e\+12 m"),  # Stored as 1e11.
        ([-9e9, 2e7, 2e7 + 1, 2e7 + 2, 9e9, *[2e7] * 40], r"a\.csv: x is 2e\+07 m"),
    ],
)
def test_bounds_error_never_names_removed_outlier(tmp_path, x_values, expected_message):
    content = "time,x,y\n" + "".join(f"{i},{x},1\n" for i, x in enumerate(x_values))
    with pytest.raises(InputError, match=expected_message):
        write_and_load(tmp_path, content)


def test_bounds_error_names_unsupported_time_not_largest_magnitude(tmp_path):
    with pytest.raises(InputError, match="line 2: the time is not between"):
        write_and_load(tmp_path, "time,x,y\n-3e9,1,1\n5e9,1,1\n", time_unit="s")


@pytest.mark.parametrize("time_type", ["numbers", "text", "zoned", "local"])
def test_loader_reads_each_parquet_time_type(tmp_path, time_type):
    rows = pl.read_csv(REFERENCE_CSV.encode())
    datetimes = pl.from_epoch((pl.col("time") * 1000).cast(pl.Int64), "ms")
    time_column = {
        "numbers": pl.col("time"),
        "text": datetimes.cast(pl.String),
        "zoned": datetimes.dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo"),
        "local": datetimes + pl.duration(hours=9),
    }[time_type]
    rows.with_columns(time=time_column).rename(str.upper).write_parquet(tmp_path / "a.parquet")
    timezone = "UTC" if time_type == "text" else "Asia/Tokyo"
    assert_reference_rows(
        load_position_file(tmp_path / "a.parquet", ParseOptions(timezone=timezone))
    )


def test_loader_uses_declared_fps_and_unit_of_hdf5(tmp_path):
    fields = [(name, float) for name in ("id", "frame", "x", "y", "z")]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["trajectory"] = np.array([(1, 8, 125, -200, 0), (2, 16, 300, 450, 0)], fields)
        file["trajectory"].attrs.update(fps=16, x="x-coordinate [cm]")
    assert_reference_rows(load_position_file(tmp_path / "a.h5", ParseOptions(start="1700000000")))


def test_loader_uses_declared_fps_of_jupedsim(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a ?#.sqlite")) as database:
        database.executescript(
            """CREATE TABLE metadata (key, value); INSERT INTO metadata VALUES ('fps', '16.0');
            CREATE TABLE trajectory_data (frame, id, pos_x, pos_y, ori_x, ori_y);
            INSERT INTO trajectory_data VALUES (8, 1, 1.25, -2, 0, 0), (16, 2, 3, 4.5, 0, 0)"""
        )
    assert_reference_rows(
        load_position_file(tmp_path / "a ?#.sqlite", ParseOptions(start="1700000000"))
    )


def test_loader_treats_trajnet_fps_as_sample_rate(tmp_path):
    lines = [{"scene": {"id": 0, "p": 1, "s": 0, "e": 20, "fps": 2.5}}]
    lines += [{"track": {"f": frame, "p": 1, "x": frame / 20, "y": 0}} for frame in (0, 10, 20)]
    lines += [{"track": {"f": 30, "p": 1, "x": 9, "y": 9, "prediction_number": 0}}]
    rows = write_and_load(tmp_path, "\n".join(map(json.dumps, lines))).slice_time_range()
    assert rows.times.tolist() == [0, 0.4, 0.8]


@pytest.mark.parametrize(
    "magic_bytes", [b"PAR1", b"\x89HDF\r\n\x1a\n", b"SQLite format 3\0", b"{", b"\x1f\x8b"]
)
def test_loader_names_corrupt_file_of_each_format(tmp_path, magic_bytes):
    with pytest.raises(InputError, match=r"a\.csv (cannot be read|is corrupt)"):
        write_and_load(tmp_path, magic_bytes + bytes(range(256)) * 9)


def test_loader_infers_date_order_from_one_unambiguous_date(tmp_path):
    content = "time,x,y\n01/02/2024 10:00,1,2\n{} 10:00,1,2\n"
    first_times = [
        write_and_load(tmp_path, content.format(date)).bounds[0, 0]
        for date in ("13/02/2024", "01/13/2024")
    ]
    assert first_times == [
        datetime(2024, *day, 10, tzinfo=UTC).timestamp() for day in ((2, 1), (1, 2))
    ]


def test_loader_resolves_repeated_hour_from_row_order(tmp_path):
    times = datetime(2024, 10, 26, 23, tzinfo=UTC).timestamp() + np.arange(0, 4 * 3600, 10)
    local_times = (datetime.fromtimestamp(time, ZoneInfo("Europe/London")) for time in times)
    content = "time,x,y\n" + "".join(f"{time:%F %T},1,2\n" for time in local_times)
    assert np.array_equal(
        write_and_load(tmp_path, content, timezone="Europe/London").slice_time_range().times, times
    )


def build_walking_csv(length_scale=1.0, time_scale=1.0, has_ids=True):
    """Return a CSV of three people walking at 5 Hz, with its lengths and times scaled."""
    rows = [
        f"{round(frame * 0.2 * time_scale, 3):g},{(frame / 4 + person) * length_scale:g},"
        + f"{(person + frame / 50) * length_scale:g}"
        + f",{person}" * has_ids
        for frame in range(200)
        for person in range(3)
    ]
    return "\n".join([f"time,x,y{',id' * has_ids}", *rows])


@pytest.mark.parametrize("has_ids", [True, False])
@pytest.mark.parametrize(
    ("distortion", "expected_message", "options"),
    [
        ({"length_scale": 100}, "cannot be metres.*--unit cm", {"unit": "cm"}),
        ({"length_scale": 1000}, "cannot be metres.*--unit mm", {"unit": "mm"}),
        ({"time_scale": 1000}, "--time-unit ms", {"time_unit": "ms"}),
    ],
)
def test_loader_requires_unit_option_for_implausible_values(
    tmp_path, has_ids, distortion, expected_message, options
):
    with pytest.raises(InputError, match=expected_message):
        write_and_load(tmp_path, build_walking_csv(**distortion, has_ids=has_ids))
    bounds = write_and_load(
        tmp_path, build_walking_csv(**distortion, has_ids=has_ids), **options
    ).bounds
    assert bounds == pytest.approx(
        write_and_load(tmp_path, build_walking_csv(has_ids=has_ids)).bounds
    )


DIALECTS = st.fixed_dictionaries(
    {
        "separator": st.sampled_from([",", ";", "\t", "|", "  "]),
        "newline": st.sampled_from(["\n", "\r\n", "\r"]),
        "has_decimal_comma": st.booleans(),
        "note": st.sampled_from(["a", '"b;\n,c"', "5\N{DOUBLE PRIME}"]),
        "seed": st.integers(0, 9),
    }
)


@given(DIALECTS)
def test_loader_round_trips_shuffled_file_in_many_chunks(tmp_path_factory, dialect):
    separator = dialect["separator"]
    rng = np.random.default_rng(dialect["seed"])
    times = np.arange(600) / 4
    ids = np.arange(600) // 50
    positions = np.round(rng.normal(0, 0.1, (600, 2)).cumsum(axis=0), 4)
    decimal_separator = "," if dialect["has_decimal_comma"] and separator != "," else "."
    note = "a" if separator == "  " else dialect["note"]
    lines = [separator.join(["time", "x", "y", "id", "note"])]
    for row in rng.permutation(600).tolist():
        numbers = (
            str(value).replace(".", decimal_separator) for value in (times[row], *positions[row])
        )
        lines += [separator.join([*numbers, str(ids[row]), note])] + [""] * (row % 97 == 0)
    lines += [separator.join(["Total", "1", "2", "3"])] * (dialect["seed"] % 2)
    with patch.multiple(csv_reader, HEAD_BYTES=1000, CHUNK_BYTES=1500):
        content = dialect["newline"].join(lines).replace("\n,c", f"{dialect['newline']},c")
        rows = write_and_load(tmp_path_factory.mktemp("chunks"), content).slice_time_range()
    assert np.array_equal(rows.times, times)
    assert np.array_equal(rows.positions, positions)
    assert np.array_equal(factorize_keys(rows.ids)[0], ids)


@given(st.lists(st.sampled_from([*"a \t#\r\n", "b 1", "c\t2"]), max_size=8).map("".join))
def test_csv_reader_splits_whitespace_like_str_split(content):
    for separator in " \t" if content else "":
        if csv_reader._has_single_separators(
            np.frombuffer(content.encode(), np.uint8), ord(separator), 10
        ):
            for line in content.split("\n"):
                fields = line.removesuffix("\r").removesuffix(separator).split(separator)
                assert fields == (line.partition("#")[0].split() or [""])
    expected = "\n".join("\t".join(line.partition("#")[0].split()) for line in content.split("\n"))
    assert (
        csv_reader._normalize_whitespace(np.frombuffer(content.encode(), np.uint8), 10).tobytes()
        == expected.encode()
    )
