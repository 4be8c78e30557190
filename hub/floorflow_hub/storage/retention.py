"""Deletion of data past its retention period, and of old data when disk space is low."""

import logging
import shutil
from pathlib import Path

import numpy as np
from sqlite_utils import Database

from floorflow_common.sqlite import list_database_files, truncate_wal
from floorflow_hub.core.concurrency import Steps
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.core.timestamps import SECONDS_PER_DAY

from .backup import (
    BACKUP_DIRECTORY_NAME,
    QUARANTINE_DIRECTORY_NAME,
    list_backups,
    parse_backup_time,
)
from .counts import TABLE_BY_METRIC_TYPE
from .queries.definitions import AREA_SAMPLE
from .queries.map_disclosure import WITHHELD_SUMMARY
from .queries.small_samples import MIN_SAMPLE_SIZE
from .series import compress_array, decompress_array

log = logging.getLogger("floorflow.upkeep")

QUARANTINE_RETENTION_DAYS = 30
DELETE_BATCH_ROW_COUNT = 500
MAP_RETENTION_TABLES = ("labels", "events", "notes")
END_TIME_TABLES = ("gaps", "alerts", "tallies")  # A row's age is measured from `end`, not `start`.
METRIC_RETENTION_TABLES = (
    "periods",
    *TABLE_BY_METRIC_TYPE.values(),
    "crowd",
    "crowd_alerts",
    "revisions",
    *END_TIME_TABLES,
)


def delete_expired_data(
    database: Database, settings: SiteSettings, data_directory: Path, now: float
) -> Steps[None]:
    """Delete expired quarantined databases, maps and rows, yielding between batches."""
    for path in list_backups(data_directory / QUARANTINE_DIRECTORY_NAME):
        if parse_backup_time(path) < now - QUARANTINE_RETENTION_DAYS * SECONDS_PER_DAY:
            _delete_database_files(path)
    # A forward clock jump must not delete the history, so `now` is trusted only as far as one
    # day's worth of stored periods confirms it.
    (day_old_start,) = database.execute(
        "SELECT max((SELECT start FROM periods WHERE series = id"
        " ORDER BY start DESC LIMIT 1 OFFSET ?)) FROM series",
        [SECONDS_PER_DAY // settings.period],
    ).fetchone()
    if day_old_start is None:
        yield from _delete_small_maps(database, _find_window_start(database, settings, now))
        return
    trusted_now = min(now, day_old_start + SECONDS_PER_DAY + settings.period)
    yield from _delete_small_maps(database, _find_window_start(database, settings, trusted_now))
    while _delete_oldest_maps(database, trusted_now - settings.keep.maps_days * SECONDS_PER_DAY):
        yield
    for tables, retention_days in (
        (MAP_RETENTION_TABLES, settings.keep.maps_days),
        (METRIC_RETENTION_TABLES, settings.keep.figures_days),
    ):
        for table in tables:
            key = ", ".join(database.table(table).pks)
            statement = (
                f"DELETE FROM {table} WHERE ({key}) IN (SELECT {key} FROM {table}"
                f" WHERE {_build_expiry_condition(table)} LIMIT {DELETE_BATCH_ROW_COUNT})"
            )
            while _execute_batch(
                database, statement, trusted_now - retention_days * SECONDS_PER_DAY
            ):
                yield
            yield


def free_disk_space(
    database: Database, settings: SiteSettings, data_directory: Path, now: float
) -> Steps[None]:
    """Delete old backups, quarantined databases, then the oldest maps until `keep.free_mb` is free.

    Metrics, the newest backup and the maps within `analysis.days` are never deleted.
    """
    deletable_paths = (
        list_backups(data_directory / QUARANTINE_DIRECTORY_NAME)
        + list_backups(data_directory / BACKUP_DIRECTORY_NAME)[1:]
    )
    deleted_map_count = 0
    while is_disk_space_low(settings, data_directory):
        if deletable_paths:
            log.warning("the disk is nearly full, so %s is deleted", deletable_paths[-1])
            _delete_database_files(deletable_paths.pop())
            continue
        map_count = _delete_oldest_maps(database, _find_window_start(database, settings, now))
        if not map_count:
            break
        deleted_map_count += map_count
        database.conn.executescript("PRAGMA incremental_vacuum")
        truncate_wal(database)
        yield
    if deleted_map_count:
        log.warning("the disk is nearly full, so the %d oldest maps are deleted", deleted_map_count)


def is_disk_space_low(settings: SiteSettings, data_directory: Path) -> bool:
    """Return whether the file system of `data_directory` has less than `keep.free_mb` free."""
    return shutil.disk_usage(data_directory).free < settings.keep.free_mb * 1e6


def _find_window_start(database: Database, settings: SiteSettings, now: float) -> float:
    """Return the start of the analysis window, which ends at the newest period or at `now`."""
    (newest_start,) = database.execute(
        "SELECT max((SELECT max(start) FROM periods WHERE series = id)) FROM series"
    ).fetchone()
    return min(now, newest_start or now) - settings.analysis.days * SECONDS_PER_DAY


def _delete_small_maps(database: Database, cutoff: float) -> Steps[None]:
    """Delete the maps before `cutoff` that rest on fewer than five people.

    A rare event of such periods keeps its times, but loses its sentence and its excess map.
    """
    while _delete_oldest_maps(database, cutoff, AREA_SAMPLE.is_small_sql):
        yield
    max_size = (
        f"(SELECT max({AREA_SAMPLE.size_sql}) FROM periods WHERE series = events.series"
        " AND start >= events.start AND start < events.end)"
    )
    query = (
        f"SELECT series, start, extra FROM events WHERE end < ? AND summary != ? AND {max_size} > 0"
        f" AND {max_size} <= {MIN_SAMPLE_SIZE - 1} LIMIT {DELETE_BATCH_ROW_COUNT}"
    )
    while rows := database.execute(query, [cutoff, WITHHELD_SUMMARY]).fetchall():
        with database.atomic():
            for series_id, start, excess_map in rows:
                zero_map = compress_array(np.zeros_like(decompress_array(excess_map, "<f4")), "<f4")
                database.execute(
                    "UPDATE events SET summary = ?, extra = ? WHERE series = ? AND start = ?",
                    [WITHHELD_SUMMARY, zero_map, series_id, start],
                )
        yield


def _delete_database_files(path: Path) -> None:
    """Delete a SQLite database with its WAL and shared-memory files."""
    for file in list_database_files(path):
        file.unlink()


def _build_expiry_condition(table: str) -> str:
    """Return the SQL condition for the rows of `table` that are older than one bound parameter.

    It enumerates the values of the key columns before `start`, so that SQLite uses the primary
    key instead of scanning years of rows every hour.
    """
    if table in END_TIME_TABLES:
        return "end < ?"
    if table == "revisions":
        return "start < ?"
    if table in TABLE_BY_METRIC_TYPE.values():
        # The recursive CTE is a loose index scan over the distinct names.
        return (
            "name IN (WITH RECURSIVE names(n) AS (SELECT '' UNION ALL"
            f" SELECT (SELECT min(name) FROM {table} WHERE name > n) FROM names WHERE n NOT NULL)"
            " SELECT n FROM names) AND start < ?"
        )
    tested_condition = "AND tested IN (0, 1)" if table.startswith("crowd") else ""
    return f"series IN (SELECT id FROM series) {tested_condition} AND start < ?"


def _delete_oldest_maps(database: Database, cutoff: float, condition_sql: str = "1") -> int:
    """Delete one batch of the oldest maps before `cutoff` that match, and return their number.

    Their periods keep their people count, coverage, arrivals and peak.
    """
    kept_columns = "series, start, origin, people, coverage, arrivals, peak"
    # Restricting a batch to one day after the oldest map keeps the sort small.
    batch_end = (
        "(SELECT min((SELECT start FROM periods WHERE series = id AND occupied IS NOT NULL"
        f" AND {condition_sql} ORDER BY start)) FROM series) + {SECONDS_PER_DAY}"
    )
    # UPDATE would leave the rows' pages nearly empty, and free none.
    statement = (
        f"REPLACE INTO periods ({kept_columns}) SELECT {kept_columns} FROM periods"
        f" WHERE {_build_expiry_condition('periods')} AND occupied IS NOT NULL"
        f" AND {condition_sql} AND start < {batch_end}"
        f" ORDER BY start LIMIT {DELETE_BATCH_ROW_COUNT}"
    )
    return _execute_batch(database, statement, cutoff)


def _execute_batch(database: Database, statement: str, cutoff: float) -> int:
    """Execute `statement` in its own transaction, and return the number of changed rows."""
    with database.atomic():
        return database.execute(statement, [cutoff]).rowcount
