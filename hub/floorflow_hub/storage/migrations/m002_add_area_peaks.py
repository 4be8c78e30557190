"""The most people that an area held at once in each period."""

from sqlite_utils import Database


def migrate_schema(database: Database) -> None:
    """Add `periods.peak`, which stays NULL in earlier rows, and index it."""
    periods = database.table("periods")
    periods.add_column("peak", int)
    database.execute("DROP INDEX idx_periods_series_start_coverage_people_arrivals")
    periods.create_index(["series", "start", "coverage", "people", "arrivals", "peak"])
