"""Calendar of period categories, with a row for each day (figure 16 of the people-flow paper)."""

from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import numpy as np

from floorflow_common.array_types import AnyArray, Int64Array
from floorflow_hub.core.timestamps import SECONDS_PER_DAY

MAX_EMPTY_DAY_COUNT = 21  # A longer run of days without data is collapsed into one row.


@dataclass(frozen=True)
class PeriodRun:
    """Consecutive periods of one category, over [start, end) in Unix seconds."""

    start: int
    end: int
    kind: str


@dataclass(frozen=True)
class CalendarDay:
    """One row of the calendar: a local day, or a collapsed run of days without data."""

    title: str
    midnight: int
    seconds: int  # The day's length: 23 or 25 hours at a daylight saving transition.
    stretches: list[PeriodRun] = field(default_factory=list)


def find_period_runs(
    start_times: Int64Array, period_seconds: int, categories: AnyArray
) -> list[PeriodRun]:
    """Run-length encode the periods' string `categories`. A missing period also ends a run."""
    is_break = (np.diff(start_times) != period_seconds) | (categories[1:] != categories[:-1])
    first_indices = np.flatnonzero(np.r_[True, is_break])
    last_indices = np.r_[first_indices[1:], len(start_times)] - 1
    return [
        PeriodRun(int(start_times[i]), int(start_times[j]) + period_seconds, str(categories[i]))
        for i, j in zip(first_indices, last_indices, strict=True)
    ]


def build_calendar(runs: list[PeriodRun], timezone: ZoneInfo) -> list[CalendarDay]:
    """Split time-ordered `runs` at local midnights, and add rows for the days without data."""
    days: dict[date, CalendarDay] = {}
    day = None
    for run in runs:
        start = run.start
        while start < run.end:
            if not day or start >= day.midnight + day.seconds:
                local_date = datetime.fromtimestamp(start, timezone).date()
                day = days[local_date] = _build_empty_day(local_date, timezone)
            end = min(run.end, day.midnight + day.seconds)
            day.stretches.append(PeriodRun(start, end, run.kind))
            start = end
    rows = []
    for local_date, next_date in zip(days, [*list(days)[1:], None], strict=True):
        rows.append(days[local_date])
        empty_day_count = (next_date - local_date).days - 1 if next_date else 0
        if empty_day_count > MAX_EMPTY_DAY_COUNT:
            rows.append(CalendarDay(f"{empty_day_count:,} days", 0, SECONDS_PER_DAY))
        else:
            rows += [
                _build_empty_day(local_date + timedelta(days=i + 1), timezone)
                for i in range(empty_day_count)
            ]
    return rows


def _build_empty_day(local_date: date, timezone: ZoneInfo) -> CalendarDay:
    """Return the row for `local_date`, with no runs."""
    start, end = (
        int(datetime.combine(local_date + timedelta(days=i), time(), timezone).timestamp())
        for i in (0, 1)
    )
    return CalendarDay(f"{local_date:%a} {local_date.day} {local_date:%b}", start, end - start)
