"""Endpoints for tallies: manual counts with which a line's measured counts are checked."""

from typing import Annotated

import msgspec
from fastapi import Query

from floorflow_common.errors import InputError
from floorflow_hub.core.timestamps import (
    SECONDS_PER_DAY,
    format_iso_timestamp,
    parse_integer_timestamp,
)
from floorflow_hub.storage import tallies

from .routing import MAX_ROW_ID, Context, JsonBody, RequestStruct, create_api_router

MAX_TALLY_SECONDS = 7 * SECONDS_PER_DAY
MAX_LISTED_TALLY_COUNT = 100

router = create_api_router("tallies")
PersonCount = Annotated[int, msgspec.Meta(ge=0, le=10_000_000)]


class TallyRequest(RequestStruct, frozen=True):
    """A manual count. `start` and `end` must be period boundaries, at most a week apart."""

    line: str
    start: str
    end: str
    inward: PersonCount
    outward: PersonCount


@router.get("/tallies", operation_id="list_tallies")
def list_tallies(context: Context) -> list[tallies.TallyComparison]:
    """List the newest 100 manual counts, each with the line's measured counts."""
    with context.open_database() as database:
        return tallies.load_tally_comparisons(database, MAX_LISTED_TALLY_COUNT)


@router.post("/tallies", operation_id="enter_tally")
def add_tally(context: Context, body: JsonBody[TallyRequest]) -> None:
    """Store a manual count at a line."""
    settings = context.settings
    if body.line not in settings.get_entry_names("line"):
        raise InputError(f"there is no line {body.line[:80]!r}")
    start, end = (parse_integer_timestamp(text, settings.tzinfo) for text in (body.start, body.end))
    if not 0 < end - start <= MAX_TALLY_SECONDS:
        raise InputError("a tally ends after its start, and within a week of it")
    for timestamp in (start, end):
        if timestamp % settings.period:
            boundary = round(timestamp / settings.period) * settings.period
            raise InputError(
                f"counts are kept for whole periods of {settings.period} s, so a tally must begin "
                f"and end with one, as at {format_iso_timestamp(boundary, settings.tzinfo)}"
            )
    context.controller.write_database(
        lambda database: tallies.save_tally(
            database, body.line, start, end, body.inward, body.outward
        )
    )


@router.delete("/tallies", operation_id="remove_tally")
def delete_tally(
    context: Context, tally_id: Annotated[int, Query(alias="id", ge=0, le=MAX_ROW_ID)]
) -> None:
    """Delete a manual count."""
    context.controller.write_database(lambda database: tallies.delete_tally(database, tally_id))
