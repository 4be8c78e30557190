"""Storage of pattern analysis results: period labels, recurring patterns and rare events."""

import json
from collections.abc import Sequence

import msgspec
import numpy as np

from floorflow_common.array_types import Int64Array, StrArray
from floorflow_hub.analytics.pattern_results import (
    DetectedRareEvent,
    PatternResults,
    RecurringPattern,
    format_period_categories,
)
from floorflow_hub.core.grid import GridMap
from floorflow_hub.patterns.findings import STATUS_NO_DATA, Findings

from .database import fetch_rows
from .series import Series, compress_array, encode_grid


class RareEventRecord(msgspec.Struct):
    """A stored rare event, with the operator's mark and note."""

    start: int
    end: int
    irregularity: float
    summary: str
    expected: bool
    note: str | None


def save_pattern_results(series: Series, results: PatternResults) -> list[DetectedRareEvent]:
    """Store `results`, and return the unexpected events that overlap no previously stored one.

    Only changed labels are written. Pattern names set while the analysis ran are kept.
    """
    findings = results.findings
    since = int(results.start_times[0])
    label_rows = {
        (start, status, pattern or None, None if status == STATUS_NO_DATA else irregularity)
        for start, status, pattern, irregularity in zip(
            results.start_times.tolist(),
            findings.status.tolist(),
            findings.labels.tolist(),
            findings.irregularity.tolist(),
            strict=True,
        )
    }
    columns = "start", "status", "pattern", "irregularity"
    with series.database.atomic():
        label_rows -= set(series.select_rows("labels", ", ".join(columns), "start >= ?", since))
        series.upsert_rows(
            "labels", [dict(zip(columns, row, strict=True)) for row in sorted(label_rows)]
        )
        series.database.table("series").update(series.id, {"threshold": findings.threshold})
        stored_names = {
            number: name
            for source in reversed([series, *series.list_related()])
            for number, name in source.select_rows("configurations", "number, name")
        }
        series.upsert_rows(
            "configurations",
            [
                {
                    "number": pattern.number,
                    "name": stored_names.get(pattern.number, pattern.name),
                    **_encode_map("mean", pattern.mean_map),
                }
                for pattern in results.patterns
            ],
        )
        stored_ranges = series.select_rows("events", "start, end", "end > ?", since)
        series.delete_rows("events", "start >= ?", since)
        # An event that began before `since` is stored in full, but truncated in `results`.
        has_earlier_event = any(start < since for start, _ in stored_ranges)
        events = [
            event for event in results.events if event.start_time > since or not has_earlier_event
        ]
        series.upsert_rows("events", [_build_event_row(event) for event in events])
    stored_starts, stored_ends = np.reshape(stored_ranges, (-1, 2)).T
    return [
        event
        for event in events
        if not event.is_expected
        and not ((stored_starts < event.end_time) & (stored_ends > event.start_time)).any()
    ]


def _build_event_row(event: DetectedRareEvent) -> dict[str, object]:
    """Return the row of the `events` table for `event`."""
    return {
        "start": event.start_time,
        "end": event.end_time,
        "irregularity": event.irregularity,
        "summary": event.summary,
        "nearest": json.dumps(event.nearest_start_times),
        "expected": event.is_expected,
        **_encode_map("extra", event.excess_map),
    }


def _encode_map(column: str, grid_map: GridMap) -> dict[str, object]:
    """Return the `grid` column, and the map's compressed float32 values under `column`."""
    return {"grid": encode_grid(grid_map.grid), column: compress_array(grid_map.values, "<f4")}


def load_findings(series: Series, start_times: Int64Array) -> Findings:
    """Return the findings stored for the sorted `start_times`; the status is empty if none are."""
    findings = Findings.create_empty(
        len(start_times), series.database.table("series").get(series.id)["threshold"]
    )
    findings.status[:] = ""
    rows = series.select_rows(
        "labels",
        "start, status, coalesce(pattern, 0), coalesce(irregularity, 0)",
        "start BETWEEN ? AND ?",
        int(start_times[0]),
        int(start_times[-1]),
    )
    if rows:
        stored_starts, statuses, patterns, irregularities = zip(*rows, strict=True)
        indices = np.searchsorted(start_times, stored_starts)
        findings.status[indices] = statuses
        findings.labels[indices] = patterns
        findings.irregularity[indices] = irregularities
    return findings


def load_patterns(series: Series) -> list[RecurringPattern]:
    """Return all stored patterns, ordered by number."""
    rows = series.select_rows("configurations", "number, name, grid, mean")
    return [
        RecurringPattern(number, name, series.decode_map(grid, values))
        for number, name, grid, values in rows
    ]


def load_history_patterns(history: Sequence[Series]) -> list[RecurringPattern]:
    """Return each pattern of an area's `history` from the first series that has it, by number."""
    patterns = {
        pattern.number: pattern for series in reversed(history) for pattern in load_patterns(series)
    }
    return [patterns[number] for number in sorted(patterns)]


def find_next_pattern_number(series: Series) -> int:
    """Return a number that is unused in every history that includes `series`."""
    return series.database.execute(
        "SELECT coalesce(max(number), 0) + 1 FROM configurations JOIN series ON series = id"
        " WHERE area = ? OR '[]' IN (outline, (SELECT outline FROM series WHERE id = ?))",
        [series.area_name, series.id],
    ).fetchone()[0]


def load_expected_event_maps(series: Series) -> list[GridMap]:
    """Return the excess maps of the events in the area's history that are marked as expected."""
    return [
        source.decode_map(*row)
        for source in (series, *series.list_related())
        for row in source.select_rows("marks", "grid, extra")
    ]


def load_rare_events(
    history: Sequence[Series], since: int, until: int, limit: int
) -> list[RareEventRecord]:
    """Return up to `limit` events of an area's `history` that overlap [since, until), newest first.

    An operator's mark applies immediately, before the next analysis updates the event. A mark or
    note applies to the event that overlaps its period, in whichever series it was made.
    """
    in_history = f"series IN ({', '.join(str(series.id) for series in history)})"
    within_event = (
        f"JOIN series ON series = id WHERE {in_history}"
        " AND start > e.start - period AND start < e.end"
    )
    source = (
        "(SELECT start, end, irregularity, summary,"
        f" expected OR EXISTS (SELECT 1 FROM marks {within_event}) AS known,"
        f" (SELECT group_concat(text, ' ') FROM notes {within_event}) AS note FROM events e"
        f" WHERE {in_history} AND end > ? AND start < ? ORDER BY start DESC LIMIT ?)"
    )
    rows = fetch_rows(
        history[0].database,
        "start, end, irregularity, summary, known, note",
        source,
        [since, until, limit],
    )
    return [
        RareEventRecord(start, end, irregularity, summary, bool(is_expected), note)
        for start, end, irregularity, summary, is_expected, note in rows
    ]


def load_period_categories(series: Series, since: int, until: int) -> tuple[Int64Array, StrArray]:
    """Return the start times and categories of the labelled periods in [since, until)."""
    columns = series.database.execute(
        "SELECT json_group_array(start), json_group_array(status),"
        " json_group_array(coalesce(pattern, 0)) FROM (SELECT * FROM labels"
        " WHERE series = ? AND start >= ? AND start < ? ORDER BY start)",
        [series.id, since, until],
    ).fetchone()
    starts, statuses, numbers = map(msgspec.json.decode, columns)
    categories = format_period_categories(np.array(statuses, str), np.array(numbers, int))
    return np.array(starts, int), categories


def load_latest_label(
    series: Series, since: float, until: float
) -> tuple[int, str, int | None, str | None] | None:
    """Return the start, status, pattern number and name of the last label in (since, until]."""
    return series.database.execute(
        "SELECT start, status, pattern, name FROM labels LEFT JOIN configurations"
        " ON configurations.series = labels.series AND number = pattern"
        " WHERE labels.series = ? AND start > ? AND start <= ? ORDER BY start DESC LIMIT 1",
        [series.id, since, until],
    ).fetchone()


def load_unexpected_events(series: Series, since: float, until: float) -> list[tuple[int, str]]:
    """Return the end and summary of the unexpected events that overlap (since, until], in order."""
    return series.select_rows(
        "events", "end, summary", "end > ? AND start <= ? AND NOT expected", since, until
    )
