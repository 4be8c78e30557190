"""The identity of shapes and cameras across saved settings, and the tables that depend on it."""

import json
import sqlite3
import tarfile
from contextlib import closing

import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

from floorflow_hub.analytics.calibration.pose_graph import CalibrationResult, CameraPairResidual
from floorflow_hub.analytics.counting.metrics import (
    FlowMetrics,
    LineMetrics,
    QueueMetrics,
    ZoneMetrics,
    encode_wait_histogram,
)
from floorflow_hub.analytics.occupancy import Period
from floorflow_hub.core.geometry import Pose
from floorflow_hub.core.grid import Grid
from floorflow_hub.core.settings import (
    CountingLine,
    QueueRegion,
    Region,
    SiteCameraSettings,
    SiteNodeSettings,
    SiteSettings,
)
from floorflow_hub.storage.calibrations import (
    load_active_poses,
    load_latest_calibration,
    save_calibration,
)
from floorflow_hub.storage.counts import save_flow_metrics
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.earlier_settings import translate_earlier_settings
from floorflow_hub.storage.entities import load_entities, resolve_settings
from floorflow_hub.storage.merge import merge_history
from floorflow_hub.storage.migrated_copy import open_current_schema
from floorflow_hub.storage.patterns import load_history_patterns, load_period_categories
from floorflow_hub.storage.periods import save_periods
from floorflow_hub.storage.queries.metric_table import TableQuery
from floorflow_hub.storage.series import Series, activate_series
from floorflow_hub.storage.stored_settings import load_stored_settings, save_settings
from floorflow_hub.storage.tallies import load_tally_comparisons, save_tally
from released.harness import DIRECTORY as RELEASED_DIRECTORY

START = 1_700_006_400  # Midnight UTC.
BOX = (0, 0), (4, 0), (4, 4), (0, 4)
WIDE_BOX = (0, 0), (5, 0), (5, 4), (0, 4)
DOOR = CountingLine("door", ((0, 0), (0, 2)))
GATE = CountingLine("gate", ((20, 0), (20, 2)))
QUEUE = QueueRegion("q", BOX, BOX[:2], target_minutes=5)
CALIBRATED_POSE = Pose(1, 2, 30)


class Site:
    """A database whose settings are edited, and whose periods are stored, as on a hub."""

    def __init__(self, database):
        self.database = database
        self.settings = SiteSettings()
        self.next_start = START

    def edit_settings(self, **changes):
        self.settings = resolve_settings(self.database, replace(self.settings, **changes))
        poses = load_active_poses(self.database, self.settings)
        save_settings(self.database, self.settings, is_live=True)
        activate_series(self.database, self.settings, poses)
        assert load_active_poses(self.database, self.settings) == poses
        return poses

    def store_period(self, *inward_counts, people=1, coverage=1, arrivals=1, origin="cameras"):
        """Store the next period, with one of `inward_counts` for each line."""
        settings = self.settings
        start = self.next_start // settings.period * settings.period
        self.next_start = start + settings.period
        lines = [
            LineMetrics(line.name, start, coverage, count, 0)
            for line, count in zip(settings.line, inward_counts, strict=True)
        ]
        zones = [
            ZoneMetrics(zone.name, start, coverage, people, 1, people, None, 0, 0, None)
            for zone in settings.zone
        ]
        save_flow_metrics(self.database, settings.period, [FlowMetrics(lines, zones, [])])
        maps = Grid(settings.cell, 0, 0, 1, 1), np.ones(1), np.ones(1)
        periods = [
            Period(name, start, settings.period, *maps, people, coverage, arrivals)
            for name in settings.area_names
        ]
        save_periods(self.database, settings, periods, origin)

    def store_waits(self, waits, censored_count=0):
        """Store the next period of the queue. Its censored waits are short and have no bin."""
        within_count = int((waits <= 60 * self.settings.queue[0].target_minutes).sum())
        metrics = QueueMetrics(
            *("q", self.next_start, 1, 1, 1, len(waits) + censored_count, 0, 0, 1, 1, 1),
            *(within_count + censored_count, False, None, encode_wait_histogram(waits)),
        )
        save_flow_metrics(self.database, 300, [FlowMetrics([], [], [metrics])])
        self.next_start += 300

    def load_rows(self, table, *columns, resolution="total", start=START, end=None, name=None):
        query = TableQuery(table, str(start), str(end or self.next_start), resolution, name)
        pages = query.build_table(self.database, self.settings).iter_pages()
        return pl.concat(pages).select(columns).rows()


@pytest.fixture
def site(tmp_path):
    with open_hub_database(tmp_path, is_writable=True) as database:
        database.execute("PRAGMA synchronous = OFF")
        yield Site(database)


def rename(entry, name):
    return replace(entry, name=name)


@pytest.mark.parametrize(
    ("edits", "expected_totals"),
    [
        ([[rename(DOOR, "in"), GATE]], {"in": 1, "gate": 2}),
        ([[rename(DOOR, "gate"), rename(GATE, "door")]], {"gate": 1, "door": 2}),
        ([[CountingLine("in", ((0.2, 0), (0.2, 2.3))), GATE]], {"in": 1, "gate": 2}),
        ([[CountingLine("door", ((9, 9), (8, 8))), GATE]], {"door": 1, "gate": 2}),
        ([[rename(GATE, "door")]], {"door": 2, "door (removed)": 1}),
        ([[GATE]], {"gate": 2, "door": 1}),
        ([[GATE], [CountingLine("door", ((0.1, 2), (0.1, 0))), GATE]], {"door": 1, "gate": 2}),
        ([[GATE], [rename(DOOR, "in"), GATE]], {"in": 1, "gate": 2}),
        (
            [[GATE], [CountingLine("door", ((9, 9), (8, 8))), GATE]],
            {"door": None, "gate": 2, "door (removed)": 1},
        ),
        (
            [[rename(DOOR, "old"), CountingLine("door", ((9, 9), (8, 8))), GATE]],
            {"old": 1, "door": None, "gate": 2},
        ),
    ],
)
def test_line_keeps_own_history_and_tallies_after_edits(site, edits, expected_totals):
    site.edit_settings(line=(DOOR, GATE))
    site.store_period(1, 2)
    save_tally(site.database, "door", START, START + 300, 1, 0)
    for lines in edits:
        site.edit_settings(line=tuple(lines))
    assert dict(site.load_rows("counts", "line", "in")) == expected_totals
    (tally,) = load_tally_comparisons(site.database, 9)
    assert (expected_totals[tally.line], tally.counted_in) == (1, 1)


def test_swap_applies_to_whole_history_and_survives_redraw(site):
    site.edit_settings(line=(DOOR,))
    site.store_period(7)
    save_tally(site.database, "door", START, START + 300, 7, 0)
    site.edit_settings(line=(replace(DOOR, swapped=True),))
    site.edit_settings(line=(CountingLine("door", DOOR.ends[::-1], swapped=True),))
    assert site.settings.line[0].vertices == DOOR.ends[::-1]
    site.store_period(1)
    assert site.load_rows("counts", "in", "out", "geometry_changed") == [(1, 7, False)]
    (tally,) = load_tally_comparisons(site.database, 9)
    assert (tally.outward, tally.counted_out) == (7, 7)


@pytest.mark.parametrize(("table", "key"), [("zones", "zone"), ("areas", "area")])
def test_table_marks_first_period_of_each_geometry(site, table, key):
    for outline in (BOX, BOX[::-1], WIDE_BOX, WIDE_BOX, BOX):
        site.edit_settings(**{key: (Region("z", outline),)})
        site.store_period()
    flags = [flag for (flag,) in site.load_rows(table, "geometry_changed", resolution="period")]
    assert flags == [False, False, True, False, True]
    for offset, expected in ((600, True), (900, False)):
        time_range = {"start": START + offset, "end": START + offset + 300}
        assert site.load_rows(table, "geometry_changed", **time_range) == [(expected,)]


def test_save_settings_writes_nothing_when_unchanged(site):
    site.edit_settings(line=(DOOR, GATE), queue=(QUEUE,), node=(build_node("n", "a"),))
    site.edit_settings(line=(rename(GATE, "door"),))
    change_count = site.database.conn.total_changes
    site.edit_settings()
    assert site.database.conn.total_changes == change_count


def build_node(name, key_digit, camera_name="c"):
    return SiteNodeSettings(name, key_digit * 64, (SiteCameraSettings(camera_name),))


@pytest.mark.parametrize(
    ("edits", "expected_camera_id"),
    [
        ([[build_node("m", "a")]], "m/c"),
        ([[build_node("n", "a", "d")]], "n/d"),
        ([[replace(build_node("n", "b"), replaces="a" * 64)]], "n/c"),
        ([[build_node("n", "b")]], None),
        ([[build_node("m", "a"), build_node("n", "b")]], "m/c"),
        ([[], [build_node("n", "a")]], "n/c"),
        ([[], [build_node("n", "b")]], None),
        ([[], [build_node("n", "b")], [build_node("m", "a")]], "m/c"),
    ],
)
def test_calibrated_pose_follows_camera_and_not_name(site, edits, expected_camera_id):
    site.edit_settings(node=(build_node("n", "a"),))
    residual = CameraPairResidual(("n/c", "other/c"), 0, 0, 1)
    save_calibration(site.database, CalibrationResult({"n/c": CALIBRATED_POSE}, [residual], []), 0)
    for nodes in edits:
        poses = site.edit_settings(node=tuple(nodes))
    assert poses == ({expected_camera_id: CALIBRATED_POSE} if expected_camera_id else {})
    (residual,) = load_latest_calibration(site.database)[1].residuals
    assert residual.cameras[0] == (expected_camera_id or "n/c (removed)")


def test_earlier_settings_store_under_current_name_and_direction_with_own_version(site):
    site.edit_settings(line=(DOOR, GATE), node=(build_node("n", "a"),))
    earlier = site.settings, {"n/c": CALIBRATED_POSE}, load_entities(site.database)
    longer_door = CountingLine("gate", ((0, 0), (0, 2.5)), swapped=True)
    site.edit_settings(line=(longer_door,), node=(build_node("m", "a"),))
    settings, poses, entities = translate_earlier_settings(site.database, *earlier)
    assert [(line.name, line.vertices) for line in settings.line] == [
        ("gate", DOOR.ends[::-1]),
        ("gate (removed)", GATE.ends),
    ]
    assert poses == {"m/c": CALIBRATED_POSE}
    metrics = FlowMetrics([LineMetrics("gate", START, 1, 1, 0)], [], [])
    save_flow_metrics(site.database, 300, [metrics], entities=entities)
    site.next_start += 300
    site.store_period(1)
    assert site.load_rows("counts", "geometry_changed", resolution="period") == [(False,), (True,)]


@pytest.mark.parametrize("periods", [(900, 300), (300, 900), (300, 420), (600, 60, 600)])
def test_tables_count_each_period_once_after_change_of_period(site, periods):
    period_count = person_seconds = 0
    for period in periods:
        site.edit_settings(period=period, line=(DOOR,), cell=period / 600)
        for _ in range(5):
            # The first period of a new length has only the time since the last one.
            seconds = period - site.next_start % period
            site.store_period(1, people=period, coverage=seconds / period)
            period_count += 1
            person_seconds += period * seconds
    for resolution in ("period", "hour", "total"):
        for table, column in (("counts", "in"), ("areas", "arrivals")):
            rows = site.load_rows(table, column, "coverage", resolution=resolution)
            assert sum(count for count, _ in rows) == period_count
            assert [coverage for _, coverage in rows] == pytest.approx([1] * len(rows))
    rows = site.load_rows("periods", "start", "end", "people", resolution="period")
    assert sum((end - start) * people for start, end, people in rows) == pytest.approx(
        person_seconds
    )
    assert site.load_rows("periods", "end", resolution="period", end=START + 1) == [
        (START + periods[0],)
    ]


def test_area_counts_period_once_when_two_series_have_it(site):
    for cell, coverage in ((0.5, 1), (1, 0.4)):
        site.edit_settings(cell=cell)
        site.next_start = START
        site.store_period(arrivals=10 * coverage, coverage=coverage)
    assert site.load_rows("areas", "arrivals", "coverage") == [(10, 1)]


def test_daily_arrivals_are_unknown_if_any_period_lacks_them(site):
    site.edit_settings()
    site.next_start += 9 * 3600
    for arrivals in (None, 4, 5):
        site.store_period(arrivals=arrivals)
    site.next_start += 86400
    site.store_period(arrivals=None)
    rows = site.load_rows("areas", "arrivals", "coverage", resolution="day", end=START + 2 * 86400)
    assert rows == [(None, 3 / 288), (None, 1 / 288)]


@pytest.mark.parametrize("is_target_recorded", [True, False])
def test_within_target_follows_current_target_and_is_exact_for_original(site, is_target_recorded):
    site.edit_settings(queue=(QUEUE,))
    waits = np.random.default_rng(0).gamma(20, 10, (12, 200))
    for period_waits in waits:
        site.store_waits(period_waits)
    if not is_target_recorded:
        site.database.execute("UPDATE queues SET target_minutes = NULL")
    site.edit_settings(queue=(replace(QUEUE, target_minutes=3),))
    ((total,),) = site.load_rows("queues", "within_target")
    assert total == pytest.approx((waits <= 180).sum(), rel=0.01)
    assert (
        sum(n for (n,) in site.load_rows("queues", "within_target", resolution="period")) == total
    )
    site.edit_settings(queue=())
    assert site.load_rows("queues", "within_target") == [(total,)]
    site.edit_settings(queue=(QUEUE,))
    assert site.load_rows("queues", "within_target") == [((waits <= 300).sum(),)]


@pytest.mark.parametrize(("target_minutes", "expected"), [(0.5, 0), (3, 5), (60, 10)])
def test_within_target_is_share_of_served_when_histogram_omits_censored_waits(
    site, target_minutes, expected
):
    site.edit_settings(queue=(QUEUE,))
    site.store_waits(np.repeat([100.0, 250.0], 4), censored_count=2)
    site.edit_settings(queue=(replace(QUEUE, target_minutes=target_minutes),))
    assert site.load_rows("queues", "served", "within_target") == [(10, expected)]


def import_periods(site, directory, settings, period_count, coverage=1):
    """Merge `period_count` periods from START, each with one inward crossing."""
    directory.mkdir()
    with open_hub_database(directory, is_writable=True) as database:
        source = Site(database)
        source.settings = settings
        source.edit_settings()
        for _ in range(period_count):
            source.store_period(1, coverage=coverage, origin="file")
    site.next_start = source.next_start
    merge_history(site.database, site.settings, directory, START, source.next_start)


def test_import_counts_time_once_and_keeps_direction_after_edits(site, tmp_path):
    site.edit_settings(line=(DOOR,))
    import_periods(site, tmp_path / "first", site.settings, 3, coverage=0.5)
    site.edit_settings(cell=1, line=(rename(DOOR, "in"),))
    import_periods(site, tmp_path / "fuller", site.settings, 3)
    site.edit_settings(period=900)
    reversed_settings = replace(site.settings, line=(CountingLine("in", DOOR.ends[::-1]),))
    import_periods(site, tmp_path / "longer", reversed_settings, 2)
    assert site.load_rows("counts", "in", "out", "coverage") == [(3, 1, 1)]
    assert site.load_rows("areas", "arrivals", "coverage") == [(4, 1)]


def test_migration_keeps_earlier_series_removed_line_and_invalid_exit_readable(tmp_path):
    with tarfile.open(RELEASED_DIRECTORY / "data.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with open_hub_database(tmp_path / "hub-data", is_writable=False) as database:
        values = json.loads(database.table("site").get(1)["settings"])
    values["queue"][0]["exit"] = [[1, 1], [1, 1]]
    values["line"] = []
    # As version 1 left it after a camera had moved: the second series numbered its own patterns.
    with closing(sqlite3.connect(tmp_path / "hub-data/floorflow.db", autocommit=True)) as version_1:
        version_1.execute("UPDATE site SET settings = ?", [json.dumps(values)])
        version_1.executescript(
            """INSERT INTO series VALUES (2, 'hall', 0.5, 60, 3, '{}', 2);
            INSERT INTO configurations SELECT 2, 1, 'New', grid, mean FROM configurations LIMIT 1"""
        )
        old_names = [name for (name,) in version_1.execute("SELECT name FROM configurations")]
    with open_current_schema(tmp_path / "hub-data") as database:
        site = Site(database)
        site.settings, _ = load_stored_settings(database)
        assert set(site.settings.queue[0].exit) == {(2, 0.2), (2, 1.8)}
        assert Series.find_active(database, site.settings, "hall").id == 2
        history = Series.list_history(database, "hall")
        names = {pattern.number: pattern.name for pattern in load_history_patterns(history)}
        assert names == dict(enumerate(["New", *old_names[:4]], 1))
        assert set(load_period_categories(history[1], 0, 1 << 40)[1]) == {
            *("c2", "c3", "c4", "rare")
        }
        site.edit_settings(line=(replace(GATE, name="door"),))
        totals = site.load_rows("counts", "line", "in", end=1_741_000_000)
        assert totals == [("door", None), ("door (removed)", 900)]
