"""Tests of the metric tables, against plain Python aggregation of the same rows."""

import csv
import io
from collections import defaultdict
from datetime import datetime

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from floorflow_common.errors import InputError
from floorflow_hub.analytics.counting.metrics import (
    FlowMetrics,
    LineMetrics,
    QueueMetrics,
    ZoneMetrics,
    compute_wait_quantiles,
    encode_wait_histogram,
)
from floorflow_hub.core.settings import CountingLine, QueueRegion, Region, SiteSettings
from floorflow_hub.core.timestamps import parse_integer_timestamp
from floorflow_hub.outputs.table_export import write_table
from floorflow_hub.storage.counts import save_flow_metrics
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.queries import metric_table
from floorflow_hub.storage.queries.metric_table import MetricTable
from floorflow_hub.storage.queries.time_buckets import compute_bucket_edges
from floorflow_hub.storage.stored_settings import save_settings
from support.commands import run_command, run_failing_command

BOX = (0, 0), (4, 0), (4, 4), (0, 4)
NAMES = "<script>", "=1+1", "a/#", "'; DROP TABLE lines --"
START = 1_792_800_000
END = START + 9 * 86400  # The range includes 25 October 2026 and the end of the month.


def build_settings(timezone, period=900):
    """Return settings with a line for each of NAMES, one zone and one queue."""
    return SiteSettings(
        timezone=timezone,
        period=period,
        line=tuple(CountingLine(name, BOX[:2]) for name in NAMES),
        zone=(Region("z", BOX),),
        queue=(QueueRegion("q", BOX, BOX[:2]),),
    )


def generate_period(start, rng):
    """Return random metrics for one period, and the waits that they summarize."""
    waits = rng.gamma(3, 60, rng.integers(0, 30))
    coverage = rng.choice([0.3, 1, 1])
    people = rng.uniform(0, 9)
    left_count = int(rng.integers(0, 3))
    lines = [LineMetrics(n, start, coverage, *rng.integers(0, 50, 2).tolist()) for n in NAMES]
    dwell = rng.uniform(1, 9) if left_count else None
    zone = ZoneMetrics("z", start, coverage, people, 9, people / 16, None, left_count, 0, dwell)
    statistics = [float(f(waits)) if len(waits) else None for f in (np.mean, np.median, np.max)]
    wait_fields = *statistics, int((waits < 200).sum()), False, 5.0
    queue = QueueMetrics(
        "q",
        start,
        coverage,
        people,
        9,
        len(waits),
        0,
        0,
        *wait_fields,
        encode_wait_histogram(waits),
    )
    return FlowMetrics(lines, [zone], [queue]), waits


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A directory, its database and the generated periods. Two days in the middle are missing."""
    directory = tmp_path_factory.mktemp("tables")
    rng = np.random.default_rng(0)
    starts = [s for s in range(START, END, 900) if not 3.5 < (s - START) / 86400 < 5.5]
    periods = {start: generate_period(start, rng) for start in starts}
    with open_hub_database(directory, is_writable=True) as database:
        save_settings(database, build_settings("Europe/Lisbon"), is_live=False)
        with database.atomic():
            save_flow_metrics(database, 900, [metrics for metrics, _ in periods.values()])
        yield directory, database, periods


def load_table(database, settings, name, resolution, entity_name=None):
    """Return all the rows of a table from START to END, including small samples."""
    return pl.concat(
        MetricTable.from_time_range(
            database,
            settings,
            name,
            (START, END),
            resolution,
            entity_name,
            shows_small_samples=True,
        ).iter_pages()
    )


BUCKET_KEY_FUNCTIONS = {
    "hour": lambda local_time: (local_time.date(), local_time.hour, local_time.utcoffset()),
    "day": lambda local_time: local_time.date(),
    "week": lambda local_time: local_time.isocalendar()[:2],
    "month": lambda local_time: local_time.month,
    "total": lambda _: 0,
}


@pytest.mark.parametrize("timezone", ["Europe/Lisbon", "Asia/Kathmandu", "America/Havana"])
@pytest.mark.parametrize("resolution", BUCKET_KEY_FUNCTIONS)
def test_bucket_metrics_match_python_aggregation(stored, timezone, resolution):
    _, database, periods = stored
    settings = build_settings(timezone)
    starts_by_bucket = defaultdict(list)
    for start in range(START, END, 900):
        starts_by_bucket[
            BUCKET_KEY_FUNCTIONS[resolution](datetime.fromtimestamp(start, settings.tzinfo))
        ].append(start)
    tables = [load_table(database, settings, "counts", resolution, NAMES[1]).to_dicts()]
    tables += [
        load_table(database, settings, name, resolution).to_dicts() for name in ("zones", "queues")
    ]
    for starts, line_row, zone_row, queue in zip(starts_by_bucket.values(), *tables, strict=True):
        assert (line_row["start"], line_row["end"]) == (starts[0], starts[-1] + 900)
        stored_metrics = [periods[start][0] for start in starts if start in periods]
        coverages = [metrics.lines[1].coverage for metrics in stored_metrics]
        assert line_row["coverage"] == pytest.approx(sum(coverages) / len(starts))
        if not stored_metrics:
            assert {line_row["in"], zone_row["people"], zone_row["left"], queue["served"]} == {None}
            continue
        assert line_row["in"] == sum(metrics.lines[1].inward for metrics in stored_metrics)
        zones = [metrics.zones[0] for metrics in stored_metrics]
        assert zone_row["people"] == pytest.approx(
            np.average([z.people for z in zones], weights=coverages)
        )
        dwell_times = [z.dwell for z in zones for _ in range(z.left)]
        assert zone_row["dwell"] == (pytest.approx(np.mean(dwell_times)) if dwell_times else None)
        waits = np.concatenate([periods[start][1] for start in starts if start in periods])
        assert (queue["served"], queue["within_target"]) == (len(waits), (waits < 200).sum())
        if sum(metrics.queues[0].served > 0 for metrics in stored_metrics) > 1:
            assert queue["mean_wait"] == pytest.approx(waits.mean())
            expected = np.quantile(waits, [0.5, 0.95], method="inverted_cdf")
            assert [queue["median_wait"], queue["p95_wait"]] == pytest.approx(expected, rel=0.02)


def test_hour_buckets_cover_25_hours_when_daylight_saving_ends():
    settings = build_settings("Europe/Lisbon")
    day = [parse_integer_timestamp(date, settings.tzinfo) for date in ("2026-10-25", "2026-10-26")]
    assert np.diff(compute_bucket_edges(settings, *day, "hour")).tolist() == [3600] * 25


@given(st.integers(1, 43200), st.integers(-(10**9), 4 * 10**9), st.integers(1, 10**6), st.data())
def test_bucket_edges_align_with_periods_and_cover_range(period, start, length, data):
    resolution = data.draw(st.sampled_from(["period", *BUCKET_KEY_FUNCTIONS]))
    edges = compute_bucket_edges(
        build_settings("America/Santiago", period), start, start + length, resolution
    )
    assert not (edges % period).any()
    assert (np.diff(edges) > 0).all()
    assert (
        start - period < edges[0] <= start < start + length <= edges[-1] < start + length + period
    )


@given(st.lists(st.lists(st.floats(1, 9000), max_size=40), max_size=6), st.floats(0.01, 1))
def test_wait_quantile_is_within_two_percent(samples, probability):
    quantiles = compute_wait_quantiles(
        [encode_wait_histogram(np.array(waits)) for waits in samples], [probability]
    )[:, 0]
    expected = [
        np.quantile(w, probability, method="inverted_cdf") if w else np.nan for w in samples
    ]
    assert quantiles == pytest.approx(expected, rel=0.02, nan_ok=True)


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_PAGE_ROW_COUNT", 150), ("MAX_PAGE_PERIOD_COUNT", 3)]
)
def test_pages_concatenate_to_same_table_with_small_limits(stored, monkeypatch, limit, value):
    database = stored[1]
    settings = build_settings("UTC")
    expected = load_table(database, settings, "counts", "hour")
    monkeypatch.setattr(metric_table, limit, value)
    pages = list(
        MetricTable.from_time_range(database, settings, "counts", (START, END), "hour").iter_pages()
    )
    assert len(pages) > 5
    assert pl.concat(pages).equals(expected)


def test_entity_names_are_escaped_in_csv_and_unchanged_in_parquet(stored):
    table = MetricTable.from_time_range(
        stored[1], build_settings("Europe/Lisbon"), "counts", (START, END), "total"
    )
    write_table(table, csv_buffer := io.BytesIO())
    write_table(table, parquet_buffer := io.BytesIO(), "parquet")
    rows = list(csv.DictReader(io.StringIO(csv_buffer.getvalue().decode())))
    assert [row["line"] for row in rows] == ["<script>", "'=1+1", *NAMES[2:]]
    assert rows[0]["start"] == "2026-10-24T01:00:00+01:00"
    frame = pl.read_parquet(parquet_buffer.getvalue())
    assert (*frame["line"], frame["start"][0].timestamp()) == (*NAMES, START)
    with pytest.raises(InputError, match="limit is 3"):
        write_table(table, io.BytesIO(), max_row_count=3)


def test_export_command_writes_complete_file_or_none(stored, tmp_path):
    output_path = tmp_path / "counts.parquet"
    range_options = ("--start", "2026-10-25", "--end", "2026-10-27")
    assert "8 rows" in run_command(
        "hub", "export", stored[0], "--out", output_path, *range_options, "--resolution", "day"
    )
    first = parse_integer_timestamp("2026-10-25", build_settings("Europe/Lisbon").tzinfo)
    counts = [f.lines[0].outward for s, (f, _) in stored[2].items() if 0 <= s - first < 25 * 3600]
    assert pl.read_parquet(output_path)["out"][0] == sum(counts)
    for options, message in (
        (("--out", tmp_path / "a.xlsx"), ".csv or .parquet"),
        (("--out", tmp_path / "a.csv", "--start", "25/10/2026"), "is not a time"),
        (("--out", tmp_path / "zones.csv", "--name", "y"), "no zone 'y'"),
    ):
        assert message in run_failing_command("hub", "export", stored[0], *options)
    assert list(tmp_path.iterdir()) == [output_path]
