"""The schema of version 1."""

from sqlite_utils import Database


def migrate_schema(database: Database) -> None:
    """Create the initial schema. docs/reference/formats.md describes the tables."""

    def create_series_table(name: str, key_columns: tuple[str, ...], /, **columns: type) -> None:
        """Create a table whose primary key is a series id followed by `key_columns`."""
        database.table(name).create(
            {"series": int, **columns},
            pk=("series", *key_columns),
            foreign_keys=[("series", "series", "id")],
        )

    def create_metric_table(name: str, columns_sql: str) -> None:
        """Create a WITHOUT ROWID table, so that one name's rows are contiguous on disk."""
        database.execute(
            f"CREATE TABLE {name} (name TEXT, start INTEGER, period INTEGER, coverage REAL, "
            f"{columns_sql}, PRIMARY KEY (name, start, period)) WITHOUT ROWID"
        )

    database.table("series").create(
        {
            "id": int,
            "area": str,
            "cell": float,
            "period": int,
            "threshold": float,
            "poses": str,
            "chosen": int,
        },
        pk="id",
        defaults={"poses": "{}", "chosen": 0},
    )
    create_series_table(
        "periods",
        ("start",),
        start=int,
        origin=str,
        people=float,
        coverage=float,
        arrivals=float,
        grid=str,
        occupied=bytes,
        observed=bytes,
    )
    create_series_table(
        "labels", ("start",), start=int, status=str, pattern=int, irregularity=float
    )
    create_series_table("configurations", ("number",), number=int, name=str, grid=str, mean=bytes)
    create_series_table(
        "events",
        ("start",),
        start=int,
        end=int,
        irregularity=float,
        summary=str,
        nearest=str,
        expected=int,
        grid=str,
        extra=bytes,
    )
    create_series_table("marks", ("start",), start=int, grid=str, extra=bytes)
    create_series_table(
        "models", ("name",), name=str, basis=str, shape=str, places=bytes, numbers=bytes
    )
    create_series_table("route_labels", ("number",), number=int, label=str)
    create_series_table(
        "crowd",
        ("tested", "start"),
        tested=int,
        start=int,
        length=int,
        coverage=float,
        people=float,
        state=int,
        journeys=int,
        delay=float,
        detour=float,
        valence=str,
        positive=float,
        normal=float,
        negative=float,
    )
    create_series_table(
        "crowd_alerts",
        ("tested", "start", "kind"),
        tested=int,
        start=int,
        kind=str,
        end=int,
        people=int,
    )
    database.table("gaps").create(
        {"camera": str, "start": float, "end": float, "cause": str}, pk=("start", "camera", "cause")
    )
    database.table("calibrations").create(
        {"id": int, "time": float, "poses": str, "residuals": str, "advice": str}, pk="id"
    )
    create_series_table("notes", ("start",), start=int, text=str)

    occupancy_columns = 'people REAL, peak INTEGER, "left" INTEGER, lost INTEGER'
    create_metric_table("lines", "inward INTEGER, outward INTEGER")
    create_metric_table("zones", f"{occupancy_columns}, density REAL, speed REAL, dwell REAL")
    create_metric_table(
        "queues",
        f"{occupancy_columns}, served INTEGER, within_target INTEGER, at_least INTEGER, "
        "mean_wait REAL, median_wait REAL, p95_wait REAL, predicted_wait REAL, waits BLOB",
    )
    # A covering index: queries over a year of periods do not read their maps.
    database.table("periods").create_index(["series", "start", "coverage", "people", "arrivals"])
    database.table("alerts").create(
        {
            "id": int,
            "kind": str,
            "name": str,
            "place": str,
            "text": str,
            "start": float,
            "end": float,
        },
        pk="id",
    )
    database.table("outbox").create({"webhook": str, "id": str, "start": float, "body": str})
    database.table("tallies").create(
        {"id": int, "line": str, "start": int, "end": int, "inward": int, "outward": int}, pk="id"
    )
    database.table("plan").create(
        {
            "id": int,
            "left": float,
            "bottom": float,
            "width": float,
            "columns": int,
            "rows": int,
            "digest": str,
            "image": bytes,
        },
        pk="id",
    )
    database.table("site").create({"id": int, "settings": str, "live": int}, pk="id")
