"""Connections to floorflow.db."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from sqlite_utils import Database

from floorflow_common.sqlite import open_database

from .migrations import migrations

DATABASE_FILE_NAME = "floorflow.db"


@contextmanager
def open_hub_database(
    directory: Path, *, is_writable: bool, check_integrity: bool = False
) -> Iterator[Database]:
    """Open floorflow.db in `directory`. A writable one is created and migrated as needed."""
    with closing(
        open_database(
            directory / DATABASE_FILE_NAME,
            migrations,
            is_writable=is_writable,
            check_integrity=check_integrity,
        )
    ) as database:
        yield database


def fetch_rows(
    database: Database, columns: str, source: str, parameters: Any = ()
) -> list[list[Any]]:
    """Return `columns` of `source` as rows, aggregated to one JSON array inside SQLite.

    sqlite3 releases the GIL for every row, and reacquiring it takes milliseconds while the
    main loop is busy. `columns` must not contain BLOBs.
    """
    query = f"SELECT json_group_array(json_array({columns})) FROM (SELECT * FROM {source})"
    return msgspec.json.decode(database.execute(query, parameters).fetchone()[0])
