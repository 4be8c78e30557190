"""`floorflow-hub export`: writes a stored table to a CSV or Parquet file."""

from pathlib import Path
from typing import get_args

from floorflow_common.errors import InputError
from floorflow_common.filesystem import stage_files
from floorflow_hub.outputs.table_export import ExportFormat, write_table
from floorflow_hub.storage.migrated_copy import open_current_schema
from floorflow_hub.storage.queries.definitions import TABLE_DEFINITIONS, TableName
from floorflow_hub.storage.queries.metric_table import TableQuery
from floorflow_hub.storage.queries.time_buckets import TimeResolution
from floorflow_hub.storage.stored_settings import load_stored_settings

from .hub_requests import submit_requests

MAX_ROW_COUNT = 20_000_000  # About 3 GB in memory.


def export_table(
    data_directory: Path,
    output_path: Path,
    table_name: TableName | None,
    start: str | None,
    end: str | None,
    resolution: TimeResolution,
    entity_name: str | None,
    revised_since: str | None = None,
) -> int:
    """Write a table in the format of `output_path`'s suffix, and return its row count.

    `table_name` defaults to the file's stem if that names a table. For a hub's own history, the
    file appears only after its audit entry is written.
    """
    export_format: ExportFormat | None = next(
        (name for name in get_args(ExportFormat) if output_path.suffix.lower() == f".{name}"), None
    )
    if not export_format or output_path.is_dir():
        raise InputError(f"give --out a file that ends in .csv or .parquet, not {output_path}")
    default_name: TableName = "periods" if resolution == "period" else "areas"
    table_name = table_name or next(
        (name for name in TABLE_DEFINITIONS if name == output_path.stem), default_name
    )
    query = TableQuery(table_name, start, end, resolution, entity_name, revised_since)
    with (
        open_current_schema(data_directory) as database,
        stage_files(output_path.parent) as staging_directory,
    ):
        settings, is_live = load_stored_settings(database)
        table = query.build_table(database, settings, shows_small_samples=True)
        if not table.entity_names:
            raise InputError(
                f"this site has no {TABLE_DEFINITIONS[table_name].entity_type}; "
                "draw one, or give another --table"
            )
        staged_path = staging_directory / output_path.name
        row_count = write_table(table, staged_path, export_format, MAX_ROW_COUNT)
        if is_live:
            detail = " ".join(str(field) for field in query if field)[:500]
            submit_requests(data_directory, "/audit/export", [{"detail": detail}])
    return row_count
