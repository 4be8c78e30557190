"""Endpoints that search and download the audit log."""

import csv
import io
from collections.abc import Iterator
from typing import Annotated

import msgspec
from fastapi import Depends, Query, Response
from fastapi.responses import StreamingResponse

from floorflow_common.csv_escape import escape_csv_formula
from floorflow_hub.core.audit_details import COMMAND_OPERATION_IDS, summarize_detail
from floorflow_hub.core.timestamps import format_iso_timestamp, parse_timestamp
from floorflow_hub.storage.audit_log import AuditEntry, AuditFilter
from floorflow_hub.web.context import RequestContext

from .routing import (
    BINARY_CONTENT,
    MAX_ROW_ID,
    BeforeIdParameter,
    Context,
    JsonBody,
    LimitParameter,
    RequestStruct,
    build_policy,
    create_api_router,
)

CSV_COLUMNS = "id", "time", "who", "address", "action", "summary", "detail"
CSV_PAGE_ROW_COUNT = 1000
TIME_DESCRIPTION = "UTC seconds, or ISO 8601, in the site's time zone unless it has an offset."

router = create_api_router("access")


class AuditEntryResponse(AuditEntry):
    """One entry of the audit log. `detail` is JSON or a sentence, and `summary` is it as text."""

    summary: str


class AuditFiltersResponse(msgspec.Struct):
    """The values of `who` and `action` that occur in the audit log."""

    who: list[str]
    action: list[str]


class ExportAuditRequest(RequestStruct, frozen=True):
    """A description of what was exported."""

    detail: Annotated[str, msgspec.Meta(max_length=500)]


async def _parse_audit_filter(
    context: Context,
    search: Annotated[
        str | None,
        Query(max_length=200, description="Words that must all occur in an entry, in any case."),
    ] = None,
    who: Annotated[str | None, Query(max_length=200, description="Only this actor.")] = None,
    action: Annotated[str | None, Query(max_length=200, description="Only this action.")] = None,
    start: Annotated[str | None, Query(description=TIME_DESCRIPTION)] = None,
    end: Annotated[str | None, Query(description=f"Exclusive. {TIME_DESCRIPTION}")] = None,
) -> AuditFilter:
    """Collect the parameters that select entries. Their names are public."""
    start_time, end_time = (
        parse_timestamp(text, context.settings.tzinfo) if text else None for text in (start, end)
    )
    return AuditFilter(search or None, who or None, action or None, start_time, end_time)


FilterParameters = Annotated[AuditFilter, Depends(_parse_audit_filter)]


@router.get("/audit", operation_id="read_audit_log", openapi_extra=build_policy("admin"))
def list_audit_entries(
    context: Context,
    audit_filter: FilterParameters,
    before_id: BeforeIdParameter = MAX_ROW_ID,
    limit: LimitParameter = 100,
) -> list[AuditEntryResponse]:
    """List logins, exports, changes and tokens' reads, newest first."""
    return [
        AuditEntryResponse(
            **msgspec.structs.asdict(entry),
            summary=summarize_detail(entry.detail, context.settings.tzinfo),
        )
        for entry in context.access_store.list_audit_entries(before_id, limit, audit_filter)
    ]


@router.get(
    "/audit/filters", operation_id="list_audit_filters", openapi_extra=build_policy("admin")
)
def list_audit_filters(context: Context) -> AuditFiltersResponse:
    """List the actors and the actions by which the audit log can be filtered."""
    return AuditFiltersResponse(*context.access_store.list_audit_actors_and_actions())


@router.get(
    "/audit/export",
    operation_id="export_audit_log",
    response_class=Response,
    responses={200: {"content": {"text/csv": BINARY_CONTENT}}},
    openapi_extra=build_policy("admin", is_audited=True),
)
def export_audit_log(context: Context, audit_filter: FilterParameters) -> Response:
    """Download all matching entries as CSV, newest first, with spreadsheet formulas escaped."""
    return StreamingResponse(
        _iter_csv_chunks(context, audit_filter),
        headers={"content-disposition": 'attachment; filename="audit.csv"'},
        media_type="text/csv",
    )


@router.post("/audit/export", operation_id=COMMAND_OPERATION_IDS["/audit/export"])
def audit_file_export(context: Context, body: JsonBody[ExportAuditRequest]) -> None:
    """Write an audit entry for `floorflow-hub export`, which reads the database directly."""


def _iter_csv_chunks(context: RequestContext, audit_filter: AuditFilter) -> Iterator[str]:
    """Yield the header and then the rows, a page at a time, so that memory use is bounded."""
    yield ",".join(CSV_COLUMNS) + "\r\n"
    before_id = MAX_ROW_ID
    while entries := list_audit_entries(context, audit_filter, before_id, CSV_PAGE_ROW_COUNT):
        writer = csv.writer(buffer := io.StringIO())
        for entry in entries:
            row = msgspec.structs.asdict(entry)
            row["time"] = format_iso_timestamp(entry.time, context.settings.tzinfo)
            writer.writerow(escape_csv_formula(str(row[column])) for column in CSV_COLUMNS)
        yield buffer.getvalue()
        before_id = entries[-1].id
