"""Read-only access to a floorflow.db that an earlier version wrote and no hub has migrated yet."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sqlite_utils import Database

from .database import open_hub_database
from .migrations import migrations


@contextmanager
def open_current_schema(directory: Path) -> Iterator[Database]:
    """Open floorflow.db for reading, or a migrated temporary copy if it has pending migrations."""
    with open_hub_database(directory, is_writable=False) as database:
        if not migrations.pending(database):
            yield database
            return
        # An empty path gives a private file, which SQLite deletes.
        with closing(Database(sqlite3.connect(""), execute_plugins=False)) as copy:
            database.conn.backup(copy.conn)
            migrations.apply(copy)
            yield copy
