"""Manual counts at a line, which are stored for comparison with the line's measured counts."""

import msgspec
from sqlite_utils import Database

from .database import fetch_rows


class TallyComparison(msgspec.Struct):
    """A manual count, and the line's measured counts and coverage over the same time range."""

    id: int
    line: str
    start: int
    end: int
    inward: int
    outward: int
    counted_in: int | None  # None until a period of the time range is stored.
    counted_out: int | None
    coverage: float


def save_tally(
    database: Database, line_name: str, start: int, end: int, inward_count: int, outward_count: int
) -> None:
    """Insert a manual count from `start` to `end`, in UTC seconds."""
    counts = {"inward": inward_count, "outward": outward_count}
    database.table("tallies").insert({"line": line_name, "start": start, "end": end, **counts})


def delete_tally(database: Database, tally_id: int) -> None:
    """Delete the tally with `tally_id`, if there is one."""
    database.table("tallies").delete_where("id = ?", [tally_id])


def load_tally_comparisons(database: Database, limit: int) -> list[TallyComparison]:
    """Load the newest `limit` tallies, each with the sums of the periods that start in it."""
    periods = "FROM lines WHERE name = line AND lines.start >= t.start AND lines.start < t.end"
    source = f"""(
        SELECT *,
            (SELECT sum(lines.inward) {periods}) AS counted_in,
            (SELECT sum(lines.outward) {periods}) AS counted_out,
            (SELECT total(coverage * period) / (t.end - t.start) {periods}) AS coverage
        FROM tallies t ORDER BY id DESC LIMIT ?
    )"""
    columns = "id, line, start, end, inward, outward, counted_in, counted_out, coverage"
    return [TallyComparison(*row) for row in fetch_rows(database, columns, source, [limit])]
