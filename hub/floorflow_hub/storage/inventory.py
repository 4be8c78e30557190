"""Queries for which types of data a directory holds, since when, and who may read positions."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from sqlite_utils import Database, Migrations

from floorflow_common.sqlite import open_database

from . import access, backup, inbox
from .database import DATABASE_FILE_NAME
from .migrated_copy import open_current_schema
from .queries.definitions import AREA_SAMPLE
from .retention import MAP_RETENTION_TABLES, METRIC_RETENTION_TABLES


def find_oldest_times(data_directory: Path) -> dict[str, float | None]:
    """Return the UTC time of each category's oldest item, or None if empty. Nothing is written."""
    with ExitStack() as stack:

        def open_if_present(file_name: str, migrations: Migrations) -> Database | None:
            if not (path := data_directory / file_name).exists():
                return None
            return stack.enter_context(closing(open_database(path, migrations, is_writable=False)))

        has_history = (data_directory / DATABASE_FILE_NAME).exists()
        return _query_oldest_times(
            open_if_present(inbox.INBOX_FILE_NAME, inbox.migrations),
            stack.enter_context(open_current_schema(data_directory)) if has_history else None,
            open_if_present(access.ACCESS_FILE_NAME, access.migrations),
        ) | {
            "backups": _find_oldest_backup_time(data_directory / backup.BACKUP_DIRECTORY_NAME),
            "quarantine": _find_oldest_backup_time(
                data_directory / backup.QUARANTINE_DIRECTORY_NAME
            ),
        }


def _query_oldest_times(
    inbox_database: Database | None,
    history_database: Database | None,
    access_database: Database | None,
) -> dict[str, float | None]:
    """Return the UTC time of the oldest item in each category that the databases hold."""
    query_inbox = partial(_query_min_time, inbox_database)
    query_history = partial(_query_min_time, history_database)
    return {
        "frames": query_inbox("second FROM frames"),
        "checkpoint": query_inbox("start FROM carry WHERE length(state)"),
        "maps": query_history("start FROM periods WHERE occupied IS NOT NULL"),
        "small_maps": query_history(
            f"start FROM periods WHERE occupied IS NOT NULL AND {AREA_SAMPLE.is_small_sql}"
        ),
        "labels": query_history(*(f"start FROM {table}" for table in MAP_RETENTION_TABLES)),
        "metrics": query_history(
            *(f"start FROM {table} WHERE start > 0" for table in METRIC_RETENTION_TABLES)
        ),
        "valence": query_history("start FROM crowd WHERE valence IS NOT NULL"),
        "models": query_history("start FROM marks", "time FROM calibrations", "start FROM periods"),
        "audit": _query_min_time(access_database, "time FROM audit"),
    }


def iter_point_viewers(data_directory: Path) -> Iterator[tuple[str, str]]:
    """Yield ("user" or "token", name) for each principal that may read live positions."""
    if (path := data_directory / access.ACCESS_FILE_NAME).exists():
        with closing(open_database(path, access.migrations, is_writable=False)) as database:
            yield from database.execute(
                "SELECT 'user', name FROM users WHERE points"
                " UNION ALL SELECT 'token', name FROM tokens WHERE points"
            )


def has_occupancy_maps(database: Database) -> bool:
    """Return whether any period still has its occupancy map."""
    return database.table("periods").count_where("occupied IS NOT NULL") > 0


def has_behaviour_models(database: Database) -> bool:
    """Return whether behaviour data is stored for any area."""
    return database.table("models").count > 0


def _find_oldest_backup_time(directory: Path) -> float | None:
    """Return the UTC time of the oldest database copy in `directory`, or None if it has none."""
    return min(map(backup.parse_backup_time, backup.list_backups(directory)), default=None)


def _query_min_time(database: Database | None, *select_clauses: str) -> float | None:
    """Return the minimum over all `SELECT <clause>` queries; None without a database or rows."""
    if database is None:
        return None
    queries = (f"SELECT {clause} ORDER BY 1 LIMIT 1" for clause in select_clauses)
    return min((time for query in queries for (time,) in database.execute(query)), default=None)
