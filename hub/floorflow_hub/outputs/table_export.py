"""Export of a metric table as CSV or Parquet."""

from pathlib import Path
from typing import IO, Literal

import polars as pl

from floorflow_common.csv_escape import escape_csv_formula
from floorflow_common.errors import InputError
from floorflow_hub.storage.queries.definitions import TABLE_DEFINITIONS
from floorflow_hub.storage.queries.metric_table import MetricTable
from floorflow_hub.storage.queries.time_buckets import convert_to_local_time, format_local_time

ExportFormat = Literal["csv", "parquet"]
TIME_COLUMNS = pl.col("^(start|end|revised)$")  # Those of them that a table has.


def write_table(
    table: MetricTable,
    file: Path | IO[bytes],
    export_format: ExportFormat = "csv",
    max_row_count: int | None = None,
    excluded_columns: tuple[str, ...] = (),
) -> int:
    """Write all of `table` in time order, with local times, and return the number of rows.

    In CSV, entity names are escaped so that spreadsheets do not evaluate them as formulas.
    """
    if max_row_count and len(table) > max_row_count:
        raise InputError(
            f"the table has {len(table):,} rows, and the limit is {max_row_count:,}; "
            "use a shorter time range, one name or a coarser resolution"
        )
    rows = pl.concat(table.iter_pages()).drop(excluded_columns).sort("start", maintain_order=True)
    if export_format == "parquet":
        rows.with_columns(convert_to_local_time(TIME_COLUMNS, table.settings)).write_parquet(file)
    else:
        escaped_names = pl.col(TABLE_DEFINITIONS[table.name].entity_type).replace(
            {name: escape_csv_formula(name) for name in table.entity_names}
        )
        rows.with_columns(format_local_time(TIME_COLUMNS, table.settings), escaped_names).write_csv(
            file, float_precision=4
        )
    return len(rows)
