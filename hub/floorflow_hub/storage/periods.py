"""Storage of periods' occupancy maps."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from itertools import batched
from typing import Any, Literal

from sqlite_utils import Database

from floorflow_hub.analytics.occupancy import Period
from floorflow_hub.core.settings import SiteSettings

from .series import Series, compress_array, decompress_array, encode_grid

SAVE_BATCH_PERIOD_COUNT = 256

DataOrigin = Literal["cameras", "file", "rendered depth", "simulated centroids"]


def find_first_camera_period(database: Database, period_seconds: int, since: int) -> int | None:
    """Return the first start at or after `since` of a period not from a file, in any series."""
    query = """SELECT min(start) FROM series CROSS JOIN periods ON series = id
        WHERE period = ? AND start >= ? AND origin != 'file'"""
    return database.execute(query, [period_seconds, since]).fetchone()[0]


def find_last_period_end(series: Series, until: float) -> int:
    """Return the end of the last period that starts at or before `until`, or 0 if there is none."""
    ((last_start,),) = series.select_rows("periods", "max(start)", "start <= ?", until)
    return last_start + series.period_seconds if last_start else 0


def find_last_camera_period_end(database: Database) -> int:
    """Return the end of the last period not from a file, in any series, or 0 if there is none."""
    query = """SELECT max(period + (SELECT start FROM periods WHERE series = id
        AND origin != 'file' ORDER BY start DESC)) FROM series"""
    return database.execute(query).fetchone()[0] or 0


def replace_period(
    database: Database, settings: SiteSettings, period: Period, origin: DataOrigin
) -> bool:
    """Store `period` in place of an earlier result of the same frames; return if it differs.

    The earlier result's series is used, even if an edit has activated another since.
    """
    row = database.execute(
        "SELECT id FROM series CROSS JOIN periods ON series = id"
        " WHERE (area, cell, period, start) = (?, ?, ?, ?) ORDER BY chosen DESC",
        [period.area_name, settings.cell, settings.period, period.start_time],
    ).fetchone()
    series = Series.get_or_create(database, settings, period.area_name)
    series = replace(series, id=row[0]) if row else series
    values = _encode_period(period, origin)
    stored_rows = series.select_rows("periods", ", ".join(values), "start = ?", period.start_time)
    if stored_rows == [tuple(values.values())]:
        return False
    series.delete_rows("labels", "start = ?", period.start_time)  # Forces reclassification.
    series.upsert_rows("periods", [values])
    return True


def save_periods(
    database: Database, settings: SiteSettings, periods: Iterable[Period], origin: DataOrigin
) -> None:
    """Store `periods`, which must be in time order within each area, in one transaction.

    In a period that is already stored, only the cells that were observed for longer are replaced.
    """
    get_series = cache(lambda area_name: Series.get_or_create(database, settings, area_name))
    with database.atomic():
        for batch in batched(periods, SAVE_BATCH_PERIOD_COUNT, strict=False):
            for area_name in {period.area_name for period in batch}:
                _save_area_periods(
                    get_series(area_name),
                    [period for period in batch if period.area_name == area_name],
                    origin,
                )


def _save_area_periods(series: Series, periods: list[Period], origin: DataOrigin) -> None:
    """Upsert one area's periods, merging each with a stored period that has the same start."""
    stored_rows = {
        row[0]: row[1:]
        for row in series.select_rows(
            "periods",
            "start, grid, occupied, observed, people, coverage, arrivals, peak",
            "start BETWEEN ? AND ? AND occupied IS NOT NULL",
            periods[0].start_time,
            periods[-1].start_time,
        )
    }
    rows = []
    for period in periods:
        if period.start_time in stored_rows:
            encoded_grid, occupied, observed, *metrics = stored_rows[period.start_time]
            stored_period = Period(
                period.area_name,
                period.start_time,
                period.length_seconds,
                series.decode_grid(encoded_grid),
                decompress_array(occupied, "<u2"),
                decompress_array(observed, "<u2"),
                *metrics,
            )
            period = stored_period.merge_late_period(period)
            series.delete_rows("labels", "start = ?", period.start_time)  # Forces reclassification.
        rows.append(_encode_period(period, origin))
    series.upsert_rows("periods", rows)


def _encode_period(period: Period, origin: DataOrigin) -> dict[str, Any]:
    """Return the period's row of the table `periods`, without its series."""
    return {
        "start": period.start_time,
        "origin": origin,
        "people": period.mean_people_count,
        "coverage": period.coverage,
        "arrivals": period.arrival_count,
        "peak": period.peak_count,
        "grid": encode_grid(period.grid),
        "occupied": compress_array(period.occupied_seconds, "<u2"),
        "observed": compress_array(period.observed_seconds, "<u2"),
    }
