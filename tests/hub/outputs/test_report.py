"""Tests that the report, the CSV files and the API's tables present the same values."""

import io
import re
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from floorflow_hub.analytics.counting.metrics import (
    FlowMetrics,
    LineMetrics,
    QueueMetrics,
    ZoneMetrics,
    encode_wait_histogram,
)
from floorflow_hub.analytics.occupancy import Period
from floorflow_hub.analytics.pattern_results import PatternResults, RecurringPattern
from floorflow_hub.core.grid import Grid
from floorflow_hub.core.settings import CountingLine, QueueRegion, Region, SiteSettings
from floorflow_hub.outputs.report import csv_files, html_report
from floorflow_hub.outputs.report.data import load_report_data
from floorflow_hub.outputs.table_export import write_table
from floorflow_hub.patterns.findings import Findings
from floorflow_hub.storage.counts import save_flow_metrics
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.map_history import load_history
from floorflow_hub.storage.patterns import load_period_categories, save_pattern_results
from floorflow_hub.storage.periods import save_periods
from floorflow_hub.storage.queries.metric_table import MetricTable
from floorflow_hub.storage.series import Series

BOX = (0, 0), (4, 0), (4, 4), (0, 4)
SETTINGS = SiteSettings(
    line=(CountingLine("door", BOX[:2]), CountingLine("unobserved line", BOX[1:3])),
    zone=(Region("shop", BOX), Region("unobserved zone", BOX)),
    queue=(QueueRegion("desk", BOX, BOX[:2], 1), QueueRegion("unobserved queue", BOX, BOX[:2])),
)
# Each period's start, pattern, coverage and waits. The period at 900 is missing.
PERIODS = [
    (0, 1, 1, [20, 30, 40, 50, 60, 70]),
    (300, 1, 1, [80, 90, 100]),
    (600, 2, 0.5, [10, 20, 30, 40, 50]),
    (1200, 3, 1, [99, 101]),
    (1500, 9, 1, []),
]
WAIT_COLUMNS = "mean_wait", "median_wait", "p95_wait"


def build_flow_metrics(start, coverage, waits):
    """Return one period's metrics. As in the released version, `at_least` ignores the coverage."""
    count = len(waits)
    statistics = [np.mean(waits), *np.quantile(waits, [0.5, 0.95])] if waits else [None, None, None]
    histogram = encode_wait_histogram(np.array(waits))
    within_target = sum(wait <= 60 for wait in waits)
    return FlowMetrics(
        [LineMetrics("door", start, coverage, count, 1)],
        [ZoneMetrics("shop", start, coverage, count, 9, count / 16, 1.2, 2, 1, 5 + count)],
        [
            QueueMetrics(
                *("desk", start, coverage, count / 2, 9, count, 1, 2),
                *(*statistics, within_target, False, None, histogram),
            )
        ],
    )


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A database with PERIODS, and the report and CSV files that are written from it."""
    directory = tmp_path_factory.mktemp("report")
    with open_hub_database(directory, is_writable=True) as database:
        grid = Grid(SETTINGS.cell, 0, 0, 2, 1)
        maps = np.array([30, 60]), np.array([300, 300])
        periods = [Period("floor", start, 300, grid, *maps, 1, 1) for start, *_ in PERIODS]
        save_periods(database, SETTINGS, periods, "cameras")
        metrics = [build_flow_metrics(start, *values) for start, _, *values in PERIODS]
        save_flow_metrics(database, 300, metrics)
        series = Series.find_active(database, SETTINGS, "floor")
        history = load_history(series)
        labels = np.array([pattern for _, pattern, *_ in PERIODS])
        mean_map = history.compute_overall_map()
        results = PatternResults(
            "floor",
            history.start_times,
            Findings(labels, np.full(len(labels), "regular"), np.ones(len(labels))),
            [RecurringPattern(number, None, mean_map) for number in (1, 2, 3, 9)],
            [],
            mean_map,
        )
        save_pattern_results(series, results)
        area = load_report_data(series, SETTINGS, history, results)
        html_report.write_report(directory / "report.html", SETTINGS, [area])
        area = load_report_data(series, SETTINGS, history, results, shows_small_samples=True)
        csv_files.write_metric_csvs(directory, database, SETTINGS, [area])
        yield SimpleNamespace(
            series=series,
            area=area,
            html=(directory / "report.html").read_text(),
            waits=pl.read_csv(directory / "waits.csv").to_dicts(),
        )


def load_api_rows(site, table_name, name, start=0, end=1800, resolution="total", **options):
    """Return the rows that the API serves, after checking that an export has the same values."""
    table = MetricTable.from_time_range(
        site.series.database, SETTINGS, table_name, (start, end), resolution, name, **options
    )
    rows, _ = table.load_page(0)
    write_table(table, buffer := io.BytesIO(), "parquet")
    assert pl.read_parquet(buffer.getvalue()).drop("start", "end").equals(rows.drop("start", "end"))
    return rows.to_dicts()


def find_report_cells(site, heading):
    """Return the text of each cell in the report's first table row that has `heading`."""
    row = re.search(f"<tr><th>{heading}</th>(.*?)</tr>", site.html, re.S)[1]
    return re.findall("<td[^>]*>(.*?)</td>", row)


def test_report_line_and_zone_totals_match_api(site):
    (line,) = load_api_rows(site, "counts", "door")
    assert (line["in"], line["out"]) == (16, 5)
    assert "door: 16 in, 5 out" in site.html
    assert "90% watched" in site.html
    assert site.area.format_summary()[1] == "door: in: 16, out: 5"
    (zone,) = load_api_rows(site, "zones", "shop")
    assert find_report_cells(site, "shop") == [
        *(f"{zone['people']:.1f}", "9", f"{zone['density']:.2f}", f"{zone['speed']:.2f}"),
        *(f"{zone['dwell']:.0f} s", "10", "5"),
    ]


def test_report_shows_no_data_for_unobserved_entities(site):
    assert "unobserved line: no data" in site.html
    assert find_report_cells(site, "unobserved zone") == ["No data"]
    assert "No data: it has not been in view" in site.html
    assert {row["queue"] for row in site.waits} == {"desk"}


@pytest.mark.parametrize(
    ("pattern", "start", "end", "period_count", "is_lower_bound"),
    [(None, 0, 1800, 5, True), (1, 0, 600, 2, False), (2, 600, 900, 1, True)],
)
def test_report_and_waits_csv_match_api(site, pattern, start, end, period_count, is_lower_bound):
    (expected,) = load_api_rows(site, "queues", "desk", start, end, shows_small_samples=True)
    assert expected["at_least"] == is_lower_bound
    (row,) = [row for row in site.waits if row["pattern"] == pattern]
    for column in ("people", "served", *WAIT_COLUMNS, "at_least"):
        assert row[column] == pytest.approx(expected[column], abs=1e-4)
    fraction = expected["within_target"] / expected["served"]
    hourly = expected["served"] * 3600 / (expected["coverage"] * (end - start))
    assert (row["periods"], row["hourly"], row["within_target"]) == pytest.approx(
        (period_count, hourly, fraction), abs=1e-4
    )
    (expected,) = load_api_rows(site, "queues", "desk", start, end)  # As a viewer gets them.
    assert find_report_cells(site, f"Configuration {pattern}" if pattern else "All periods") == [
        *(str(period_count), f"{expected['people']:.1f}", str(expected["served"]), f"{hourly:.0f}"),
        *(f"{'at least ' * is_lower_bound}{expected[column]:.0f} s" for column in WAIT_COLUMNS),
        f"{'at most ' * is_lower_bound}{expected['within_target'] / expected['served']:.1%}",
    ]


def test_report_and_api_withhold_same_small_samples(site):
    rows = load_api_rows(site, "queues", "desk", resolution="period")
    assert [row["served"] for row in rows] == [6, 3, 5, None, 2, 0]
    assert [row["mean_wait"] for row in rows] == [45, None, 30, None, None, None]
    assert [row["within_target"] for row in rows] == [5, None, 5, None, None, 0]
    assert {rows[1][column] for column in WAIT_COLUMNS} == {None}
    chart = re.search('aria-label="Mean wait in desk".*?</svg>', site.html, re.S)[0]
    has_bars = [float(height) > 0 for height in re.findall(r"v-([\d.]+)h", chart)]
    assert has_bars == [True, False, True, False, False]
    assert find_report_cells(site, "Configuration 3")[2:] == ["2", "24", "too few people"]
    assert find_report_cells(site, "Configuration 9")[4:] == ["none"] * 4


def test_small_samples_are_shown_to_reader_who_may_see_positions(site):
    (row,) = load_api_rows(site, "queues", "desk", 1200, 1500, shows_small_samples=True)
    assert (row["served"], row["mean_wait"]) == (2, 100)
    assert [row["mean_wait"] for row in site.waits if row["pattern"] == 3] == [100]


def test_report_uses_dashboard_categories_and_colors(site):
    _, categories = load_period_categories(site.series, 0, 1800)
    assert categories.tolist() == ["c1", "c1", "c2", "c3", "c9"]
    assert all(f'<rect class="{category}" x=' in site.html for category in categories)
    assert len(set(html_report.CATEGORY_COLORS)) == 12
    assert ".c9 { fill: #5870b0; }" in site.html
