"""The rows that late frames have changed since their period was first stored."""

from sqlite_utils import Database


def migrate_schema(database: Database) -> None:
    """Create `revisions`. A row of metrics with no row here is at revision 0."""
    database.execute(
        """CREATE TABLE revisions (
            kind TEXT, name TEXT, start INTEGER, revision INTEGER NOT NULL, time REAL NOT NULL,
            digest BLOB NOT NULL, unpublished TEXT, PRIMARY KEY (kind, name, start))
            WITHOUT ROWID"""
    )
    database.execute("CREATE INDEX revisions_start ON revisions (start)")
    database.execute(
        "CREATE INDEX revisions_unpublished ON revisions (start) WHERE unpublished NOT NULL"
    )
