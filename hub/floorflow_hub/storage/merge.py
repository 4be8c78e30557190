"""Merging of history imported from files into a hub's database. Camera data is never replaced."""

from functools import reduce
from itertools import product
from pathlib import Path

import msgspec
from sqlite_utils import Database

from floorflow_common.errors import InputError
from floorflow_hub.core.grid import Grid
from floorflow_hub.core.settings import MAX_PERIOD_SECONDS, SiteSettings

from .counts import TABLE_BY_METRIC_TYPE
from .database import open_hub_database
from .entities import has_opposite_direction, load_entities
from .series import Series
from .stored_settings import load_stored_settings

COVERAGE_TOLERANCE = 1e-6  # A period replaces a stored one only if its coverage is higher by this.
_COLUMNS = (
    "start",
    "coverage",
    "origin",
    "people",
    "arrivals",
    "peak",
    "grid",
    "occupied",
    "observed",
)


class MergeSummary(msgspec.Struct, frozen=True):
    """The counts of one import. A period is counted once for each area."""

    added: int = 0  # Periods that were inserted or replaced.
    known: int = 0  # Periods that were left as stored.
    partial: int = 0  # Periods that both databases cover in part, with different coverage.
    figures: int = 0  # Rows of lines, zones and queues that were written.

    def __add__(self, other: MergeSummary) -> MergeSummary:
        pairs = zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)
        return MergeSummary(*map(sum, pairs))


def merge_history(
    database: Database, settings: SiteSettings, source_directory: Path, start: int, end: int
) -> MergeSummary:
    """Merge the periods in `source_directory` that start in [start, end), in one transaction.

    Of two imports of one period, the one with the higher coverage is kept. A period that overlaps
    a stored one of another length is left out, since their common time would be counted twice.
    """
    with open_hub_database(source_directory, is_writable=False) as source, database.atomic():
        source_settings, _ = load_stored_settings(source)
        if (
            source_settings.cell != settings.cell
            or source_settings.period != settings.period
            or source_settings.area != settings.area
        ):
            raise InputError(
                "the import's area, cell or period settings differ from the hub's (cell "
                f"{settings.cell:g} m, period {settings.period} s); use the hub's site.toml"
            )
        summary = MergeSummary(figures=_merge_flow_metrics(database, source, start, end))
        for source_series in Series.list_active(source, settings):
            summary += _merge_periods(
                Series.get_or_create(database, settings, source_series.area_name),
                source_series,
                start,
                end,
            )
    return summary


def _merge_periods(target: Series, source: Series, start: int, end: int) -> MergeSummary:
    """Copy one area's periods in [start, end) that are new to `target` or have more coverage."""
    in_range = "start >= ? AND start < ?"
    rows = source.select_rows("periods", ", ".join(_COLUMNS), in_range, start, end)
    stored_coverage = _load_stored_coverage(target, start, end)
    new_rows = [row for row in rows if row[1] > stored_coverage.get(row[0], 0) + COVERAGE_TOLERANCE]
    if new_rows:
        _validate_grid_union(target, {row[_COLUMNS.index("grid")] for row in new_rows})
        own_series = [s for s in target.list_related() if s.area_name == target.area_name]
        for replaced_start in (row[0] for row in new_rows if row[0] in stored_coverage):
            for series, table in product([target, *own_series], ("labels", "periods")):
                series.delete_rows(table, "start = ?", replaced_start)
        target.upsert_rows("periods", [dict(zip(_COLUMNS, row, strict=True)) for row in new_rows])
    partial_count = sum(
        max(coverage, stored_coverage[period_start]) < 1 - COVERAGE_TOLERANCE
        and abs(coverage - stored_coverage[period_start]) > COVERAGE_TOLERANCE
        for period_start, coverage, *_ in rows
        if period_start in stored_coverage
    )
    return MergeSummary(len(new_rows), len(rows) - len(new_rows), partial_count)


def _load_stored_coverage(target: Series, start: int, end: int) -> dict[int, float]:
    """Return the coverage that an imported period in [start, end) must exceed, by its start.

    Camera data and periods of another length count as 2, which no import exceeds. All of the
    area's series are searched, since periods from before an edit are in another one.
    """
    query = """SELECT start, period, iif(origin = 'file' AND period = :period, coverage, 2)
        FROM series CROSS JOIN periods ON series = id
        WHERE area = :area AND start > :start - period AND start < :end + :period"""
    period = target.period_seconds
    parameters = {"area": target.area_name, "period": period, "start": start, "end": end}
    coverage_by_start: dict[int, float] = {}
    for stored_start, length, coverage in target.database.execute(query, parameters):
        for overlapped in range(stored_start // period * period, stored_start + length, period):
            coverage_by_start[overlapped] = max(coverage, coverage_by_start.get(overlapped, 0))
    return coverage_by_start


def _validate_grid_union(series: Series, encoded_grids: set[str]) -> None:
    """Raise InputError if `encoded_grids` and the first and last stored grids have no valid union.

    The analysis pads all of an area's maps to one grid.
    """
    query = "SELECT grid FROM periods WHERE series = ? AND occupied IS NOT NULL ORDER BY start"
    for order in ("ASC", "DESC"):
        rows = series.database.execute(f"{query} {order} LIMIT 1", [series.id])
        encoded_grids |= {encoded_grid for (encoded_grid,) in rows}
    try:
        reduce(Grid.compute_union, map(series.decode_grid, encoded_grids))
    except InputError:
        raise InputError(
            f"the imported positions are too far from those stored for area {series.area_name!r}; "
            "use the site's plan coordinates"
        ) from None


def _merge_flow_metrics(database: Database, source: Database, start: int, end: int) -> int:
    """Upsert the line, zone and queue rows in [start, end), and return how many were written.

    A stored row is replaced only by one with more coverage, in a period without camera data.
    """
    entities = {(e.type, e.name): e for e in load_entities(database) if not e.removed}
    initial_change_count = database.conn.total_changes
    for imported in load_entities(source):
        table = f"{imported.type}s"
        entity = entities.get((imported.type, imported.name))
        if not entity or table not in TABLE_BY_METRIC_TYPE.values():
            continue
        if entity.definition.geometry != imported.definition.geometry:
            raise InputError(
                f"the import's {entity.type} {entity.name!r} is not drawn as the hub's; "
                "use the hub's site.toml"
            )
        is_swapped = entity.type == "line" and has_opposite_direction(imported, entity)
        rows = source.table(table).rows_where(
            "name = ? AND start >= ? AND start < ?", [entity.name, start, end]
        )
        database.conn.executemany(
            _build_upsert(table, list(database.table(table).columns_dict)),
            (
                row
                | {"version": entity.version}
                | ({"inward": row["outward"], "outward": row["inward"]} if is_swapped else {})
                for row in rows
            ),
        )
    return database.conn.total_changes - initial_change_count


def _build_upsert(table: str, columns: list[str]) -> str:
    """Return the statement that merges one row into `table`, with a parameter for each column."""
    column_list = ", ".join(f"[{column}]" for column in columns)
    values = ", ".join(f":{column}" for column in columns)
    return f"""INSERT INTO {table} ({column_list}) SELECT {values}
        WHERE NOT EXISTS (SELECT 1 FROM {table} WHERE name = :name AND period != :period
            AND start > :start - {MAX_PERIOD_SECONDS} AND start < :start + :period
            AND start + period > :start)
        ON CONFLICT DO UPDATE SET ({column_list}) = ({values})
        WHERE :coverage > coverage + {COVERAGE_TOLERANCE} AND NOT EXISTS (
            SELECT 1 FROM series CROSS JOIN periods ON series = id
            WHERE periods.start = :start AND origin != 'file')"""
