"""The report's and the CSV files' peak, waits table and daily totals, against known values."""

import re

import numpy as np
import polars as pl
import pytest

from floorflow_hub.analytics.counting.metrics import (
    FlowMetrics,
    QueueMetrics,
    encode_wait_histogram,
)
from floorflow_hub.analytics.occupancy import Period
from floorflow_hub.analytics.pattern_results import PatternResults, RecurringPattern
from floorflow_hub.cli.analyze import AnalysisJob, analyze_files
from floorflow_hub.core.grid import Grid
from floorflow_hub.core.settings import QueueRegion, SiteSettings
from floorflow_hub.inputs.files.options import ParseOptions
from floorflow_hub.outputs.report import csv_files, html_report
from floorflow_hub.outputs.report.data import load_report_data
from floorflow_hub.patterns.findings import Findings
from floorflow_hub.storage.counts import save_flow_metrics
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.map_history import load_history
from floorflow_hub.storage.periods import save_periods
from floorflow_hub.storage.series import Series

BOX = (0, 0), (4, 0), (4, 4), (0, 4)
SETTINGS = SiteSettings(queue=(QueueRegion("desk", BOX, BOX[:2], target_minutes=5),))
# Each period's status, pattern, mean queue length and waits. Pattern 2 is the night cleaner's.
PERIODS = [
    *[("regular", 1, 8, [60] * 40)] * 5,
    *[("regular", 2, 1, []), ("regular", 2, 1, []), ("regular", 2, 1, [900])] * 7,
    ("rare", 0, 30, [900] * 10),
    ("quiet", 0, 0.2, [20] * 6),
    ("no-data", 0, 3, [50] * 5),
]


def find_table_rows(html, first_heading):
    """Return the cells of each row, by its heading, of the table that has `first_heading`."""
    table = re.search(f"<th>{first_heading}</th>.*?</tr>(.*?)</table>", html, re.S)[1]
    rows = re.findall("<tr><th>(.*?)</th>(.*?)</tr>", table, re.S)
    return {heading: re.findall("<td[^>]*>(.*?)</td>", cells) for heading, cells in rows}


def build_queue_metrics(start, people, waits):
    """Return the metrics of one fully observed period of the queue."""
    statistics = [waits[0]] * 3 if waits else [None] * 3
    within_target = sum(wait <= 300 for wait in waits)
    return QueueMetrics(
        *("desk", start, 1, people, int(people) + 1, len(waits), 0, 0, *statistics),
        *(within_target, False, None, encode_wait_histogram(np.array(waits))),
    )


@pytest.fixture(scope="module")
def queue_directory(tmp_path_factory):
    """The report and CSV files of PERIODS, which have no peak, as if version 1 had stored them."""
    directory = tmp_path_factory.mktemp("queue")
    statuses, labels, lengths, waits = zip(*PERIODS, strict=True)
    starts = range(0, 300 * len(PERIODS), 300)
    with open_hub_database(directory, is_writable=True) as database:
        maps = Grid(SETTINGS.cell, 0, 0, 2, 1), np.array([30, 60]), np.array([300, 300])
        periods = [Period("floor", start, 300, *maps, 1, 1) for start in starts]
        save_periods(database, SETTINGS, periods, "cameras")
        metrics = map(build_queue_metrics, starts, lengths, waits, strict=True)
        save_flow_metrics(database, 300, [FlowMetrics([], [], [queue]) for queue in metrics])
        series = Series.find_active(database, SETTINGS, "floor")
        history = load_history(series)
        mean_map = history.compute_overall_map()
        findings = Findings(np.array(labels), np.array(statuses), np.ones(len(labels)))
        patterns = [RecurringPattern(number, None, mean_map) for number in (1, 2)]
        results = PatternResults("floor", history.start_times, findings, patterns, [], mean_map)
        area = load_report_data(series, SETTINGS, history, results, shows_small_samples=True)
        html_report.write_report(directory / "report.html", SETTINGS, [area])
        csv_files.write_metric_csvs(directory, database, SETTINGS, [area])
    return directory


def test_waits_csv_rows_add_up_to_total(queue_directory):
    waits = pl.read_csv(queue_directory / "waits.csv")
    assert waits.select("status", "pattern", "periods", "served", "within_target").rows() == [
        ("all", None, 29, 228, pytest.approx(211 / 228, abs=1e-4)),
        ("regular", 1, 5, 200, 1),
        ("regular", 2, 21, 7, None),
        ("rare", 0, 1, 10, 0),
        ("quiet", 0, 1, 6, 1),
        ("unjudged", 0, 1, 5, 1),
    ]
    assert waits.filter("idle")["pattern"].to_list() == [2]


def test_report_shows_failure_in_rare_periods_and_none_for_night_cleaner(queue_directory):
    html = (queue_directory / "report.html").read_text()
    rows = find_table_rows(html, "Periods")
    assert {heading: (cells[2], cells[-1]) for heading, cells in rows.items()} == {
        "All periods": ("228", "92.5%"),
        "Configuration 1": ("200", "100.0%"),
        "Configuration 2": ("7", "idle queue"),
        "Rare periods": ("10", "0.0%"),
        "Quiet periods": ("6", "100.0%"),
        "Unjudged periods": ("5", "100.0%"),
    }
    assert re.findall('class="short">(.*?)<', html) == ["92.5%", "0.0%"]


def test_report_has_no_peak_for_periods_stored_without_one(queue_directory):
    html = (queue_directory / "report.html").read_text()
    assert "<dt>People, mean</dt><dd>1.0</dd>" in html
    assert [cells[-1] for cells in find_table_rows(html, "Hours with data").values()] == ["unknown"]


@pytest.fixture(scope="module")
def shop_directory(tmp_path_factory):
    """The results for a shop that is open from 09:00 to 18:00 on a Saturday and a Monday.

    One customer comes every 10 minutes from 09:01. On Monday, 7 more come together at noon.
    """
    directory = tmp_path_factory.mktemp("shop")
    saturday = int(np.datetime64("2026-03-07", "s").astype(int))
    monday = saturday + 2 * 86400
    entry_times = [
        day + t for day in (saturday, monday) for t in range(9 * 3600 + 60, 18 * 3600, 600)
    ]
    entry_times += [monday + 12 * 3600 + 300] * 7
    rows = sorted(
        (entry_time + second, person, second / 4, person % 8)
        for person, entry_time in enumerate(entry_times)
        for second in range(20)
    )
    path = directory / "shop.csv"
    np.savetxt(path, rows, "%d,%d,%.2f,%.2f", header="time,id,x,y", comments="")
    analyze_files(AnalysisJob([path], ParseOptions()), directory / "out", SiteSettings())
    return directory / "out"


def test_report_and_csv_have_daily_arrivals_for_shop_that_closes(shop_directory):
    days = pl.read_csv(shop_directory / "days.csv")
    assert days.select("arrivals", "peak").rows() == [(54, 1), (None, None), (61, 7)]
    assert days["hours"].to_list() == pytest.approx([8.84, 0, 8.84], abs=0.01)
    assert find_table_rows((shop_directory / "report.html").read_text(), "Hours with data") == {
        "Sat 7 Mar 2026": ["8.84", "54", "0.0", "1"],
        "Sun 8 Mar 2026": ["No data"],
        "Mon 9 Mar 2026": ["8.84", "61", "0.0", "7"],
    }


def test_report_and_periods_csv_have_most_people_at_once_as_peak(shop_directory):
    assert pl.read_csv(shop_directory / "periods.csv")["peak"].max() == 7
    assert "<dd>0.0 / 7</dd>" in (shop_directory / "report.html").read_text()
