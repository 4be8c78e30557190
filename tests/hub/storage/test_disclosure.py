"""Small samples, revisions and unknown counts in the tables, and the expiry of small maps."""

import io
from itertools import combinations

import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

from floorflow_hub.analytics.behaviour.snapshot import CrowdSnapshot
from floorflow_hub.analytics.counting.metrics import (
    FlowMetrics,
    QueueMetrics,
    ZoneMetrics,
    encode_wait_histogram,
)
from floorflow_hub.analytics.occupancy import Period
from floorflow_hub.core.concurrency import run_to_completion
from floorflow_hub.core.grid import Grid
from floorflow_hub.core.settings import QueueRegion, Region, SiteSettings
from floorflow_hub.core.timestamps import SECONDS_PER_DAY
from floorflow_hub.outputs.table_export import write_table
from floorflow_hub.pipeline.snapshot import LiveSnapshot, QueueSnapshot
from floorflow_hub.storage.counts import save_flow_metrics
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.migrations import m006_withhold_small_samples
from floorflow_hub.storage.periods import save_periods
from floorflow_hub.storage.queries.definitions import AREA_SAMPLE
from floorflow_hub.storage.queries.map_disclosure import WITHHELD_SUMMARY, select_map_periods
from floorflow_hub.storage.queries.metric_table import MetricTable, TableQuery
from floorflow_hub.storage.retention import delete_expired_data
from floorflow_hub.storage.revisions import RevisedRow, save_revisions
from floorflow_hub.storage.series import Series, compress_array, decompress_array

BOX = (0, 0), (4, 0), (4, 4), (0, 4)
PERIOD = 900
START = 1_799_971_200  # Midnight UTC on 15 January 2027.
SETTINGS = SiteSettings(
    period=PERIOD, zone=(Region("z", BOX),), queue=(QueueRegion("q", BOX, BOX[:2]),)
)


@pytest.fixture
def database(tmp_path):
    with open_hub_database(tmp_path, is_writable=True) as database:
        yield database


def save_waits(database, waits_by_index):
    """Store a queue's periods by index, in each of which one person at a time waited."""
    periods = []
    for index, waits in waits_by_index.items():
        mean = float(np.mean(waits)) if len(waits) else None
        counts = sum(waits) / PERIOD, min(len(waits), 1), len(waits), 0, 0
        within_count = sum(wait <= 600 for wait in waits)
        histogram = encode_wait_histogram(np.array(waits))
        row = QueueMetrics(
            "q",
            START + index * PERIOD,
            1,
            *counts,
            mean,
            mean,
            mean,
            within_count,
            False,
            mean,
            histogram,
        )
        periods.append(FlowMetrics([], [], [row]))
    save_flow_metrics(database, PERIOD, periods)


def save_maps(database, samples_by_start):
    """Store the area's periods, each from its (mean people, arrivals, peak)."""
    grid, seconds = Grid(SETTINGS.cell, 0, 0, 2, 2), np.full(4, PERIOD)
    periods = [
        Period("floor", start, PERIOD, grid, seconds // 9, seconds, people, 1, arrivals, peak)
        for start, (people, arrivals, peak) in samples_by_start.items()
    ]
    save_periods(database, SETTINGS, periods, "cameras")
    return Series.find_active(database, SETTINGS, "floor")


def load_total(database, table_name, first_index, stop_index):
    time_range = START + first_index * PERIOD, START + stop_index * PERIOD
    table = MetricTable.from_time_range(database, SETTINGS, table_name, time_range, "total")
    return table.load_total().row(0, named=True)


def test_no_combination_of_ranges_isolates_fewer_than_five_waits(database):
    served_counts = [1, 6, 2, 3, 1, 0, 4, 7, 2]
    save_waits(database, {i: [2.0**i] * count for i, count in enumerate(served_counts)})
    subsets = [
        list(subset)
        for size in range(1, 9)
        for subset in combinations(np.flatnonzero(served_counts), size)
    ]
    means = np.array(
        [np.average(2.0 ** np.array(s), weights=np.take(served_counts, s)) for s in subsets]
    )
    # Each mean identifies the periods that it covers. Periods that always go together are one unit.
    memberships = {index: set() for index in np.flatnonzero(served_counts).tolist()}
    for first, stop in combinations(range(10), 2):
        row = load_total(database, "queues", first, stop)
        assert row["served"] == sum(served_counts[first:stop])
        if row["mean_wait"] is not None:
            matches = [
                subsets[i] for i in np.flatnonzero(np.isclose(means, row["mean_wait"], rtol=1e-9))
            ]
            for index in next(s for s in matches if first <= s[0] and s[-1] < stop):
                memberships[index].add((first, stop))
    units = {
        tuple(i for i in memberships if memberships[i] == ranges)
        for ranges in memberships.values()
        if ranges
    }
    assert units == {(1,), (7,), (0, 2, 3), (4, 6)}


@pytest.mark.parametrize("index_step", [1, 4, 96])
def test_small_periods_count_in_mean_once_five_people_are_pooled(database, index_step):
    save_waits(
        database, {i * index_step: waits for i, waits in enumerate([[10, 20], [30, 40], [900]])}
    )
    assert load_total(database, "queues", 0, 2 * index_step)["mean_wait"] is None
    row = load_total(database, "queues", 0, 3 * index_step)
    assert (row["served"], row["mean_wait"], row["within_target"]) == (5, 200, 4)
    assert row["people"] == pytest.approx(1000 / (3 * PERIOD))


def test_queue_total_omits_lone_wait_from_means_but_not_from_counts(database):
    save_waits(database, {0: [100] * 5, 1: [100] * 5, 2: [700], 3: []})
    row = load_total(database, "queues", 0, 4)
    assert (row["served"], row["mean_wait"], row["within_target"]) == (11, 100, 11)
    assert row["p95_wait"] == pytest.approx(100, rel=0.02)
    row = load_total(database, "queues", 2, 4)
    assert (row["served"], row["people"], row["mean_wait"]) == (1, None, None)
    assert load_total(database, "queues", 2, 3)["predicted_wait"] is None


def test_area_mean_is_withheld_for_one_person_who_stays_for_many_periods(database):
    save_maps(database, {START + i * PERIOD: (1, int(i == 0), 1) for i in range(12)})
    row = load_total(database, "areas", 0, 12)
    assert (row["people"], row["arrivals"], row["peak"]) == (None, 1, 1)


def test_zone_and_area_sums_are_unknown_if_a_period_was_too_dense(database):
    followed = ZoneMetrics("z", START, 1, 6, 9, 0.4, 1.2, 20, 1, 30)
    dense = replace(followed, start=START + PERIOD, speed=None, left=None, lost=None, dwell=None)
    save_flow_metrics(database, PERIOD, [FlowMetrics([], [followed, dense], [])])
    save_maps(database, {START: (6, 20, 9), START + PERIOD: (6, None, 9)})
    columns = "people", "left", "lost", "speed", "dwell"
    rows = [load_total(database, "zones", 0, stop) for stop in (1, 2)]
    assert [[row[column] for column in columns] for row in rows] == [
        [6, 20, 1, pytest.approx(1.2), 30],
        [6, *[None] * 4],
    ]
    assert [load_total(database, "areas", 0, stop)["arrivals"] for stop in (1, 2)] == [20, None]


def test_export_marks_revised_rows_and_selects_those_since_a_time(database):
    save_waits(database, {index: [100] * 5 for index in range(12)})
    for index, digest, hour in (1, b"a", 4), (1, b"b", 5), (2, b"a", 6), (9, b"a", 7):
        row = RevisedRow("queue", "q", START + index * PERIOD, PERIOD, 1, {})
        save_revisions(database, [(row, digest)], START + hour * 3600)

    def export_rows(resolution, revised_since=None):
        query = TableQuery(
            "queues", f"{START}", f"{START + 12 * PERIOD}", resolution, None, revised_since
        )
        write_table(query.build_table(database, SETTINGS), buffer := io.BytesIO())
        rows = pl.read_csv(buffer.getvalue(), infer_schema=False)
        return [
            (start[11:16], served, revision, revised and revised[11:16])
            for start, served, revision, revised in rows[
                "start", "served", "revision", "revised"
            ].rows()
        ]

    assert export_rows("hour") == [
        ("00:00", "20", "2", "06:00"),
        ("01:00", "20", "0", None),
        ("02:00", "20", "1", "07:00"),
    ]
    assert export_rows("period", "2027-01-15T06:00") == [
        ("00:30", "5", "1", "06:00"),
        ("02:15", "5", "1", "07:00"),
    ]
    assert export_rows("period", "2027-01-16") == []


def test_retention_deletes_small_maps_and_sentences_outside_analysis_window(database, tmp_path):
    # The last three are as version 1 stored them, without a peak.
    samples = [
        (0.1, 1, 1),
        (0.3, 5, 1),
        (5, 0, 5),
        (0, 0, 0),
        (0.1, 4, None),
        (3.9, None, None),
        (4.1, None, None),
    ]
    now = START + 30 * SECONDS_PER_DAY
    series = save_maps(
        database, {START + i * PERIOD: s for i, s in enumerate(samples)} | {now: samples[0]}
    )
    event = {"summary": "0.1 more people", "extra": compress_array(np.ones(4), "<f4")}
    series.upsert_rows(
        "events",
        [event | {"start": start, "end": start + PERIOD} for start in (START, START + PERIOD, now)],
    )
    run_to_completion(delete_expired_data(database, SETTINGS, tmp_path, now))
    rows = series.select_rows("periods", "occupied IS NOT NULL, people")
    assert [has_map for has_map, _ in rows] == [0, 1, 1, 1, 0, 0, 1, 1]
    assert rows[0][1] == 0.1
    events = [
        (summary, decompress_array(extra, "<f4").sum())
        for summary, extra in series.select_rows("events", "summary, extra")
    ]
    assert events == [(WITHHELD_SUMMARY, 0), ("0.1 more people", 4), ("0.1 more people", 4)]
    condition = f"series = 1 AND occupied IS NOT NULL AND {AREA_SAMPLE.is_small_sql}"
    query = f"SELECT start FROM periods WHERE {condition}"
    assert "periods_small_maps" in database.execute(f"EXPLAIN QUERY PLAN {query}").fetchone()[3]


def test_map_of_pool_is_withheld_once_part_of_it_has_expired(database):
    starts = [START, START + PERIOD]
    series = save_maps(database, dict(zip(starts, [(0.1, 4, 1), (0.1, 1, 1)], strict=True)))
    assert select_map_periods(series, SETTINGS, starts) == starts
    database.execute("UPDATE periods SET occupied = NULL WHERE start = ?", [START])
    assert select_map_periods(series, SETTINGS, starts) is None


def test_migration_replaces_text_of_rare_alert_after_small_period(database):
    save_maps(database, {START: (0.1, 1, None), START + SECONDS_PER_DAY: (30, 90, None)})
    database.table("alerts").insert_all(
        {"kind": "rare", "place": "floor", "text": "more people", "start": START + offset + PERIOD}
        for offset in (0, SECONDS_PER_DAY)
    )
    database.execute("DROP INDEX periods_small_maps")
    m006_withhold_small_samples.migrate_schema(database)
    assert [row["text"] for row in database.table("alerts").rows] == [
        WITHHELD_SUMMARY,
        "more people",
    ]


@pytest.mark.parametrize(
    ("people_count", "has_points", "expected"), [(1, False, None), (1, True, 3), (5, False, 3)]
)
def test_crowd_state_needs_points_permission_below_five_people(people_count, has_points, expected):
    crowd = CrowdSnapshot(people=people_count, state=3, zones=[])
    crowd = crowd.withhold_positions(shows_small_samples=has_points)
    assert (crowd.people, crowd.state, crowd.zones) == (people_count, expected, None)


@pytest.mark.parametrize(("people_count", "expected"), [(0, 120), (4, 120), (5, 107.5)])
def test_predicted_wait_is_rounded_to_minute_in_short_queue(people_count, expected):
    snapshot = LiveSnapshot(0, {}, {}, {"q": QueueSnapshot(1, people_count, 107.5)}, {}, {}, [])
    assert snapshot.round_short_queue_waits().queues["q"].predicted_wait == expected
