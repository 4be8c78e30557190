"""The migrations of inbox.db. A released migration must always create the same schema."""

from sqlite_utils import Database, Migrations

migrations = Migrations("inbox")


@migrations(name="create_tables")
def create_tables(database: Database) -> None:
    """Create the initial schema of inbox.db."""
    for statement in (
        """CREATE TABLE boots (
            node TEXT, boot TEXT, offset REAL NOT NULL, PRIMARY KEY (node, boot)) WITHOUT ROWID""",
        """CREATE TABLE streams (
            camera TEXT, boot TEXT, sequence INTEGER NOT NULL, time REAL NOT NULL,
            utc REAL NOT NULL, PRIMARY KEY (camera, boot)) WITHOUT ROWID""",
        """CREATE TABLE cameras (
            camera TEXT PRIMARY KEY, view INTEGER, time REAL NOT NULL, seen REAL, cause TEXT)
            WITHOUT ROWID""",
        "CREATE TABLE views (id INTEGER PRIMARY KEY, camera TEXT NOT NULL, cells BLOB NOT NULL)",
        """CREATE TABLE frames (
            second INTEGER, arrival INTEGER, view INTEGER NOT NULL, times BLOB NOT NULL,
            counts BLOB NOT NULL, points BLOB NOT NULL, PRIMARY KEY (second, arrival))
            WITHOUT ROWID""",
        "CREATE TABLE gaps (camera TEXT, start REAL, end REAL, cause TEXT)",
        "CREATE TABLE carry (id INTEGER PRIMARY KEY, start INTEGER NOT NULL, state BLOB NOT NULL)",
        "CREATE TABLE wiping (first INTEGER, end INTEGER, arrival INTEGER)",
    ):
        database.execute(statement)


@migrations(name="add_revision_state")
def add_revision_state(database: Database) -> None:
    """Add the state from which a stored period is revised.

    Version 1 had one checkpoint for all the cameras, and every period before it was final.
    """
    all_cameras = "(SELECT json_group_array(camera) FROM cameras)"
    for statement in (
        "ALTER TABLE carry ADD COLUMN cameras TEXT",
        f"UPDATE carry SET cameras = {all_cameras}",
        "CREATE UNIQUE INDEX carry_start_cameras ON carry (start, cameras)",
        "ALTER TABLE wiping ADD COLUMN cameras TEXT",
        f"UPDATE wiping SET cameras = {all_cameras}",
        """CREATE TABLE head (
            id INTEGER PRIMARY KEY, start INTEGER NOT NULL, protected_until INTEGER NOT NULL)""",
        "INSERT INTO head SELECT 1, start, 0 FROM carry",
        """CREATE TABLE cursors (
            camera TEXT PRIMARY KEY, final_until INTEGER NOT NULL, computed_until INTEGER NOT NULL)
            WITHOUT ROWID""",
        """INSERT INTO cursors SELECT camera, start,
            min(start, coalesce((SELECT min(second) FROM frames), start)) FROM cameras, head""",
        """CREATE TABLE view_changes (
            camera TEXT, second INTEGER, view INTEGER NOT NULL, PRIMARY KEY (camera, second))
            WITHOUT ROWID""",
        "INSERT INTO view_changes SELECT camera, 0, view FROM cameras WHERE view NOT NULL",
        """CREATE TABLE partial_results (
            start INTEGER, cameras TEXT, result BLOB NOT NULL, PRIMARY KEY (start, cameras))""",
        "CREATE TABLE settings_versions (id INTEGER PRIMARY KEY, versions BLOB NOT NULL)",
    ):
        database.execute(statement)
