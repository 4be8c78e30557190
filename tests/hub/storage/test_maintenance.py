"""Tests of retention, backups and the separation of series."""

import shutil
import time
from contextlib import closing
from datetime import datetime, timedelta
from itertools import count
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from floorflow_hub.analytics.occupancy import Period
from floorflow_hub.application import open_pipeline
from floorflow_hub.core.concurrency import run_to_completion
from floorflow_hub.core.geometry import Pose
from floorflow_hub.core.grid import Grid
from floorflow_hub.core.settings import (
    AnalysisSettings,
    CountingLine,
    RetentionSettings,
    SiteSettings,
)
from floorflow_hub.core.timestamps import SECONDS_PER_DAY
from floorflow_hub.outputs.graphics.calendar import build_calendar, find_period_runs
from floorflow_hub.pipeline.snapshot import StoredMetricsCache
from floorflow_hub.service.maintenance import MaintenanceScheduler
from floorflow_hub.storage import backup, retention
from floorflow_hub.storage.counts import load_line_totals
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.map_history import load_history
from floorflow_hub.storage.periods import save_periods
from floorflow_hub.storage.series import Series, activate_series
from floorflow_sim.harness.deliveries import build_utc_delivery, commit_delivery, finalize_periods
from floorflow_sim.harness.lane_site import build_lane_settings
from floorflow_sim.harness.simulated_clock import SimulatedClock
from support.commands import wait_until
from support.lanes import build_lane_batch

NOW = 1_800_000_000
SETTINGS = SiteSettings(
    period=3600,
    analysis=AnalysisSettings(days=5),
    keep=RetentionSettings(maps_days=20, figures_days=30),
)


def save_random_periods(database, settings, starts, area="floor"):
    """Store a period with an incompressible map at each of `starts`."""
    rng = np.random.default_rng(0)
    grid = Grid(settings.cell, 0, 0, 50, 50)
    maps = (rng.integers(300, size=2500) for _ in starts)
    periods = [
        Period(area, start, settings.period, grid, occupied, occupied * 0 + 300, 6, 1)
        for start, occupied in zip(starts, maps, strict=True)
    ]
    save_periods(database, settings, periods, "cameras")


@pytest.fixture
def database(tmp_path):
    """A database with 40 days of hourly periods and line counts."""
    with open_hub_database(tmp_path, is_writable=True) as database:
        starts = range(NOW - 40 * SECONDS_PER_DAY, NOW, 3600)
        save_random_periods(database, SETTINGS, starts)
        database.table("lines").insert_all(
            {"name": "a", "period": 3600, "start": start} for start in starts
        )
        yield database


def count_stored_days(database):
    """Return the number of days of maps, of periods and of line counts."""
    sources = "periods WHERE occupied IS NOT NULL", "periods", "lines"
    return [
        database.execute(f"SELECT count(*) / 24 FROM {source}").fetchone()[0] for source in sources
    ]


def test_loaders_ignore_periods_in_the_future(database):
    now = NOW - 10 * SECONDS_PER_DAY
    settings = SiteSettings(period=3600, line=(CountingLine("a", ((0, 0), (1, 0))),))
    database.execute("UPDATE lines SET inward = 1, coverage = 1")
    starts = load_history(Series.find_active(database, settings, "floor"), 5, until=now).start_times
    assert (len(starts), starts[-1]) == (5 * 24, now)
    assert StoredMetricsCache(database, settings, now).finalized_until == now + 3600
    assert load_line_totals(database, "a", now - SECONDS_PER_DAY, now)[0] == 25


def test_retention_applies_limit_of_each_data_type(database, tmp_path):
    run_to_completion(retention.delete_expired_data(database, SETTINGS, tmp_path, NOW))
    assert count_stored_days(database) == [20, 30, 30]
    assert len(load_history(Series.find_active(database, SETTINGS, "floor")).start_times) == 20 * 24


def test_retention_deletes_nothing_extra_after_clock_jump(database, tmp_path):
    save_random_periods(database, SETTINGS, [2 * NOW + 3600 * n for n in range(5)])
    run_to_completion(retention.delete_expired_data(database, SETTINGS, tmp_path, 2 * NOW + 20_000))
    assert count_stored_days(database) == pytest.approx([20, 30, 30], abs=1)


def test_free_disk_space_deletes_oldest_backups_and_maps_but_no_counts(
    database, tmp_path, monkeypatch
):
    def get_used_bytes():
        """Return the total size of the databases and backups."""
        return sum(file.stat().st_size for file in tmp_path.rglob("*.db*"))

    def free_space_with_capacity(capacity_bytes):
        """Run `free_disk_space` on a disk that allows `capacity_bytes` of databases."""
        total_bytes = SETTINGS.keep.free_mb * 1e6 + capacity_bytes
        monkeypatch.setattr(
            shutil, "disk_usage", lambda _: SimpleNamespace(free=total_bytes - get_used_bytes())
        )
        run_to_completion(retention.free_disk_space(database, SETTINGS, tmp_path, NOW))

    older, newer = (backup.create_backup(tmp_path, NOW - age) for age in (SECONDS_PER_DAY, 0))
    free_space_with_capacity(get_used_bytes())
    assert (older.exists(), count_stored_days(database)) == (True, [40, 40, 40])
    free_space_with_capacity(get_used_bytes() - 1)
    assert (older.exists(), count_stored_days(database)) == (False, [40, 40, 40])
    capacity_bytes = int(1.7 * newer.stat().st_size)
    free_space_with_capacity(capacity_bytes)
    assert get_used_bytes() <= capacity_bytes
    assert 5 < count_stored_days(database)[0] < 40
    free_space_with_capacity(0)
    assert (newer.exists(), count_stored_days(database)) == (True, [5, 40, 40])
    assert (
        load_history(Series.find_active(database, SETTINGS, "floor")).start_times[-1] == NOW - 3600
    )


def test_scheduler_creates_backups_when_due_and_deletes_oldest(tmp_path):
    def list_backup_times():
        """Return the creation times of the backups, newest first."""
        return [
            backup.parse_backup_time(file)
            for file in backup.list_backups(tmp_path / backup.BACKUP_DIRECTORY_NAME)
        ]

    (tmp_path / "backups/.writing-crashed").mkdir(parents=True)
    (tmp_path / "backups/mine.db").touch()
    monotonic_times = count(step=10)
    with (
        open_pipeline(SiteSettings(), tmp_path, "cameras", SimulatedClock(NOW)) as pipeline,
        closing(
            MaintenanceScheduler(SiteSettings(), tmp_path, pipeline.inbox, pipeline.database)
        ) as scheduler,
    ):

        def assert_backups(hour, expected_hours):
            """Run the scheduler at `hour` until the backups are those from `expected_hours`."""

            def run_step():
                """Run one step. Monotonic time advances, so that a postponed backup is retried."""
                scheduler.run_step(NOW + 3600 * hour, next(monotonic_times))

            for _ in range(50):
                run_step()
            wait_until(
                lambda: list_backup_times() == [NOW + 3600 * h for h in expected_hours],
                f"the backups of hours {expected_hours}",
                on_poll=lambda: (time.sleep(0.01), run_step()),
            )

        assert_backups(0, [0])
        assert_backups(1, [0])
        assert_backups(6, [6, 0])
        assert_backups(13, [13, 6])
    prefixes = sorted(file.name[:4] for file in (tmp_path / "backups").iterdir())
    assert prefixes == ["floo", "floo", "mine"]


def test_frames_and_tracks_expire_when_all_cameras_stop(tmp_path):
    clock = SimulatedClock(NOW + 30)
    with open_pipeline(
        build_lane_settings(tmp_path, 1, 60), tmp_path, "cameras", clock
    ) as pipeline:
        inbox = pipeline.inbox
        delivery = build_utc_delivery([build_lane_batch(NOW, NOW + 30)], clock.utc_time)
        commit_delivery(pipeline, "n0", delivery)
        clock.advance_time(23 * 3600)
        finalize_periods(pipeline)
        assert inbox.find_earliest_second() == NOW
        clock.advance_time(2 * 3600)
        finalize_periods(pipeline)
        assert (inbox.find_earliest_second(), pipeline.database.table("periods").count) == (None, 1)
        (state,) = inbox.revision_state.load_checkpoints(["n0/c"], NOW + 60)
        inbox.delete_expired_state(clock.utc_time, 24 * 3600)
        assert inbox.revision_state.load_checkpoints(["n0/c"], NOW + 60) == [b""]
        assert not any(state[-60:] in file.read_bytes() for file in tmp_path.glob("inbox.db*"))


def test_series_are_separate_and_kept_for_each_grid_and_pose(tmp_path):
    settings = build_lane_settings(tmp_path, 33, 300)
    poses = {name: camera.pose for name, camera in settings.cameras.items()}

    def add_period(settings, **moved_poses):
        """Store a period in each area, and return the length of each active series."""
        activate_series(
            database,
            settings,
            poses | {f"{name}/c": Pose(*pose) for name, pose in moved_poses.items()},
        )
        start = NOW + 300 * database.table("periods").count
        for area in settings.area_names:
            save_random_periods(database, settings, [start], area)
        return [
            len(load_history(series).start_times)
            for series in Series.list_active(database, settings)
        ]

    with open_hub_database(tmp_path, is_writable=True) as database:
        assert add_period(settings) == [1, 1]
        assert add_period(settings, n0=(3.1, 3.1, 91)) == [2, 2]
        assert add_period(settings, n0=(4, 3, 90)) == [1, 3]
        assert add_period(settings, n0=(3, 3, 105)) == [1, 4]
        assert add_period(msgspec.structs.replace(settings, cell=0.25)) == [1, 1]
        assert add_period(settings, another=(9, 9, 0)) == [3, 5]
        assert add_period(settings, n0=(4, 3, 90)) == [2, 6]


@pytest.mark.parametrize(("day", "hour_count"), [((2026, 3, 29), 23), ((2026, 10, 25), 25)])
def test_calendar_keeps_every_hour_at_daylight_saving_transition(day, hour_count):
    timezone = SiteSettings(timezone="Europe/Berlin").tzinfo
    midnight = datetime(*day, tzinfo=timezone)
    starts = np.arange(int(midnight.timestamp()), int((midnight + timedelta(1)).timestamp()), 3600)
    (calendar_day,) = build_calendar(
        find_period_runs(starts, 3600, np.arange(hour_count).astype(str)), timezone
    )
    assert (calendar_day.seconds, len(calendar_day.stretches)) == (3600 * hour_count, hour_count)
