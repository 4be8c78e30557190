"""Endpoints for the stored metrics, as pages of JSON or as one file."""

import io
import threading
from typing import Annotated, Any, Union

import msgspec
import polars as pl
from fastapi import Depends, Query, Response
from pydantic import BaseModel, Field, create_model

from floorflow_hub.outputs.table_export import TIME_COLUMNS, ExportFormat, write_table
from floorflow_hub.storage.queries.definitions import (
    GEOMETRY_CHANGED_COLUMN,
    TABLE_DEFINITIONS,
    WITHHELD_COLUMN,
    TableName,
)
from floorflow_hub.storage.queries.metric_table import TableQuery
from floorflow_hub.storage.queries.time_buckets import TimeResolution, format_local_time

from .routing import BINARY_CONTENT, Context, build_policy, create_api_router

MAX_EXPORT_ROW_COUNT = 1_200_000
EXPORT_MEDIA_TYPES = {"csv": "text/csv", "parquet": "application/vnd.apache.parquet"}
_EXPORT_LOCK = threading.Lock()  # Each file is built in memory.

router = create_api_router("figures")
OptionalTimeParameter = Annotated[
    str | None,
    Query(
        description="UTC seconds, or ISO 8601, in the site's time zone unless it has an offset. "
        "Defaults to the limit of the stored data.",
        examples=["2027-01-01"],
    ),
]


def _build_row_model(table_name: TableName) -> type[BaseModel]:
    """Derive the schema of a table's rows, such as `CountsRow`, from the table's definition."""
    definition = TABLE_DEFINITIONS[table_name]
    fields: dict[str, Any] = {
        **dict.fromkeys(("start", "end"), (str, Field(description="ISO 8601, with an offset."))),
        definition.entity_type: str,
        **{
            name: dtype | None
            for name, (dtype, _) in definition.columns.items()
            if name not in definition.appended_columns
        },
        # These are optional: they are present only while valence is enabled.
        **{name: (dtype | None, None) for name, (dtype, _) in definition.valence_columns.items()},
        "coverage": (float, Field(ge=0, le=1)),
        **{name: definition.columns[name][0] | None for name in definition.appended_columns},
        GEOMETRY_CHANGED_COLUMN: (
            bool,
            Field(description="A period in this row has other geometry than the one before it."),
        ),
        "revision": (int, Field(description="The most times that a period in it was revised.")),
        "revised": (str | None, Field(description="The time of its last revision, in ISO 8601.")),
        WITHHELD_COLUMN: (
            bool,
            Field(description="Periods of 1 to 4 people are left out of its means and waits."),
        ),
    }
    return create_model(
        f"{table_name.title()}Row", __doc__=f"A row of the table `{table_name}`.", **fields
    )


# A Pydantic model, since msgspec has no untagged unions. It only documents the response.
MetricPageModel = create_model(  # type: ignore[call-overload]
    "Rows",
    __doc__="A page of one table. A row's metrics are null if its `coverage` is 0.",
    rows=list[Union[*map(_build_row_model, TABLE_DEFINITIONS)]],  # type: ignore[misc]
    next=(int | None, Field(description="The `offset` of the next page, or null on the last.")),
)


async def _parse_table_query(
    table: TableName,
    start: OptionalTimeParameter = None,
    end: OptionalTimeParameter = None,
    resolution: TimeResolution = "period",
    name: Annotated[str | None, Query(description="Only this line, zone, queue or area.")] = None,
    revised_since: Annotated[
        str | None,
        Query(description="Only rows revised at or after this time. A page can then be empty."),
    ] = None,
) -> TableQuery:
    """Collect the parameters that select a table's rows. Their names are public."""
    return TableQuery(table, start, end, resolution, name, revised_since)


TableParameters = Annotated[TableQuery, Depends(_parse_table_query)]


@router.get("/figures/{table}", operation_id="get_figures", response_model=MetricPageModel)
def get_metric_page(
    context: Context,
    query: TableParameters,
    offset: Annotated[int, Query(ge=0)] = 0,
    small_samples: Annotated[
        bool, Query(description="Include means of 1 to 4 people. Needs the points permission.")
    ] = True,
) -> Response:
    """Get one page of a table, which has a row for each name and time bucket, in that order."""
    with context.open_database() as database:
        rows, next_offset = query.build_table(
            database,
            context.settings,
            shows_small_samples=small_samples and context.principal.points,
        ).load_page(offset)
    rows = rows.with_columns(
        format_local_time(TIME_COLUMNS, context.settings), pl.col(pl.Float64).round(4)
    )
    # Polars encodes the rows, so no Python object is created or validated for each one.
    page = {"rows": msgspec.Raw(rows.write_json()), "next": next_offset}
    return Response(msgspec.json.encode(page), media_type="application/json")


@router.get(
    "/export/{table}",
    operation_id="export",
    response_class=Response,
    responses={200: {"content": dict.fromkeys(EXPORT_MEDIA_TYPES.values(), BINARY_CONTENT)}},
    openapi_extra=build_policy(is_audited=True),
)
def export_table(
    context: Context,
    query: TableParameters,
    file_format: Annotated[ExportFormat, Query(alias="format")] = "csv",
) -> Response:
    """Export a table as one file of up to 1.2 million rows, in time order."""
    with _EXPORT_LOCK, context.open_database() as database:
        table = query.build_table(
            database, context.settings, shows_small_samples=context.principal.points
        )
        write_table(table, buffer := io.BytesIO(), file_format, MAX_EXPORT_ROW_COUNT)
    return Response(
        buffer.getvalue(),
        headers={"content-disposition": f'attachment; filename="{query.table}.{file_format}"'},
        media_type=EXPORT_MEDIA_TYPES[file_format],
    )
