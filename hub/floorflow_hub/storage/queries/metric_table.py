"""Paginated tables of metrics, aggregated into time buckets, and the queries that request them."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl
from sqlite_utils import Database

from floorflow_common.array_types import Int64Array
from floorflow_common.errors import InputError
from floorflow_hub.analytics.counting.metrics import compute_wait_quantiles
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.core.timestamps import parse_integer_timestamp
from floorflow_hub.storage.entities import load_entities
from floorflow_hub.storage.revisions import load_revisions

from .definitions import (
    GEOMETRY_CHANGED_COLUMN,
    TABLE_DEFINITIONS,
    WAIT_SAMPLE,
    WITHHELD_COLUMN,
    Column,
    TableName,
)
from .geometry_changes import load_geometry_changes
from .small_samples import MIN_SAMPLE_SIZE, Sample, load_small_periods
from .time_buckets import TimeResolution, compute_bucket_edges, load_irregular_spans
from .wait_targets import load_target_corrections

# Limits on the cost of one page. A page always covers at least one bucket.
MAX_PAGE_ROW_COUNT = 5000
MAX_PAGE_PERIOD_COUNT = 110_000
MIN_ROW_COST_PER_ENTITY = 100  # The fixed cost of one entity's query, in rows.


@dataclass(frozen=True)
class MetricTable:
    """A lazily loaded table with a row for every entity and time bucket.

    A bucket with zero coverage has a row too, with null metrics.
    """

    database: Database
    settings: SiteSettings
    name: TableName
    entity_names: Sequence[str]
    bucket_edges: Int64Array  # (bucket_count + 1,), in Unix seconds
    # Whether to skip the rule of `small_samples`. Only for a reader who may see positions.
    shows_small_samples: bool = False
    period_starts: Sequence[int] | None = None  # If given, only these periods are aggregated.
    excluded_starts: Sequence[int] = ()  # These periods are not aggregated.
    # Whether the rows end with `geometry_changed`, `revision`, `revised` and `withheld`.
    has_annotations: bool = False
    # If given, only the rows with a revision at or after this Unix time. Needs `has_annotations`.
    revised_since: int | None = None

    @classmethod
    def from_time_range(
        cls,
        database: Database,
        settings: SiteSettings,
        name: TableName,
        time_range: tuple[int, int],
        resolution: TimeResolution = "period",
        entity_name: str | None = None,
        *,
        shows_small_samples: bool = False,
    ) -> MetricTable:
        """Create the table for all entities, or only for `entity_name`, which may be a removed one.

        All entities are the configured ones, and the removed ones that have rows in `time_range`.
        """
        if name == "periods" and resolution != "period":
            raise InputError(
                f"the table `periods` cannot be aggregated by {resolution}; use the table `areas`"
            )
        definition = TABLE_DEFINITIONS[name]
        entity_names = settings.get_entry_names(definition.entity_type)
        spans = load_irregular_spans(database, settings.period, *time_range)
        edges = compute_bucket_edges(settings, *time_range, resolution, spans)
        if entity_name is None:
            entity_names += [
                entity.name
                for entity in load_entities(database, definition.entity_type)
                if entity.name not in entity_names
                and has_stored_rows(database, name, entity.name, int(edges[0]), int(edges[-1]))
            ]
        elif entity_name not in entity_names and not has_stored_rows(database, name, entity_name):
            raise InputError(
                f"there is no {definition.entity_type} {entity_name[:80]!r}; "
                f"this site has {', '.join(entity_names[:20]) or 'none'}"
            )
        return cls(
            database,
            settings,
            name,
            entity_names if entity_name is None else [entity_name],
            edges,
            shows_small_samples,
        )

    def __len__(self) -> int:
        return len(self.entity_names) * (len(self.bucket_edges) - 1)

    def load_page(self, offset: int) -> tuple[pl.DataFrame, int | None]:
        """Return the page that starts at row `offset`, and the next offset or None at the end.

        Rows are ordered by entity and then by time. Times are Unix seconds.
        """
        chunks: list[pl.DataFrame] = []
        row_budget = MAX_PAGE_ROW_COUNT
        seconds_budget = MAX_PAGE_PERIOD_COUNT * self.settings.period
        while offset < len(self):
            entity_index, bucket_index = divmod(offset, len(self.bucket_edges) - 1)
            edges = self.bucket_edges[bucket_index : bucket_index + row_budget + 1]
            max_row_count = int(np.searchsorted(edges, edges[0] + seconds_budget, "right")) - 1
            row_count = max(max_row_count, 0 if chunks else 1)
            if not row_count:
                return pl.concat(chunks), offset
            chunks.append(self._load_rows(self.entity_names[entity_index], edges[: row_count + 1]))
            row_budget = max(row_budget - max(len(chunks[-1]), MIN_ROW_COST_PER_ENTITY), 0)
            offset += row_count
            seconds_budget -= edges[row_count] - edges[0]
        return pl.concat(chunks) if chunks else self._load_rows("", self.bucket_edges[:1]), None

    def iter_pages(self) -> Iterator[pl.DataFrame]:
        """Yield every page. An empty table yields one page with no rows."""
        offset: int | None = 0
        while offset is not None:
            rows, offset = self.load_page(offset)
            yield rows

    def load_total(self, period_starts: Sequence[int] | None = None) -> pl.DataFrame:
        """Return each entity's row for the whole time range, from all periods or only those given.

        `coverage` is a fraction of the whole range in both cases.
        """
        total = replace(self, bucket_edges=self.bucket_edges[[0, -1]], period_starts=period_starts)
        return pl.concat(total.iter_pages())

    def _load_rows(self, entity_name: str, edges: Int64Array) -> pl.DataFrame:
        """Return one entity's rows for the buckets between consecutive `edges`."""
        if not self.has_annotations:
            return self._load_metrics(entity_name, edges).drop(WITHHELD_COLUMN)
        annotations = self._load_annotations(entity_name, edges)
        if self.revised_since is not None:
            is_revised = (annotations["revised"] >= self.revised_since).fill_null(False)
            indices = is_revised.arg_true().to_list()
            first, stop = (indices[0], indices[-1] + 1) if indices else (0, 0)
            edges, annotations = edges[first : stop + 1], annotations[first:stop]
        metrics = self._load_metrics(entity_name, edges)
        rows = metrics.drop(WITHHELD_COLUMN).with_columns(*annotations, metrics[WITHHELD_COLUMN])
        if self.revised_since is None:
            return rows
        return rows.filter(pl.col("revised") >= self.revised_since)

    def _load_annotations(self, entity_name: str, edges: Int64Array) -> pl.DataFrame:
        """Return each bucket's GEOMETRY_CHANGED_COLUMN, highest `revision` and latest `revised`."""
        definition = TABLE_DEFINITIONS[self.name]
        scope = self.database, definition.entity_type, entity_name, int(edges[0]), int(edges[-1])
        change_times = load_geometry_changes(*scope)
        is_changed = self._sum_by_bucket(change_times, np.ones_like(change_times), edges) > 0
        maxima = np.zeros((len(edges) - 1, 2), np.int64)
        if definition.is_revisable:
            revisions = load_revisions(*scope)
            bucket_indices = np.searchsorted(edges, revisions[:, 0], "right") - 1
            np.maximum.at(maxima, bucket_indices, revisions[:, 1:])
        return pl.DataFrame(
            {GEOMETRY_CHANGED_COLUMN: is_changed, "revision": maxima[:, 0], "revised": maxima[:, 1]}
        ).with_columns(pl.when(pl.col("revision") > 0).then("revised"))

    def _load_metrics(self, entity_name: str, edges: Int64Array) -> pl.DataFrame:
        """Return the buckets' times, name, metrics and coverage, and WITHHELD_COLUMN."""
        definition = TABLE_DEFINITIONS[self.name]
        columns = definition.get_visible_columns(self.settings)
        withheld_starts_by_sample = {
            sample: starts
            for sample in (() if self.shows_small_samples else definition.samples)
            if len(starts := self._find_withheld_starts(sample, entity_name, edges))
        }
        sample_columns = {name for sample in withheld_starts_by_sample for name in sample.columns}
        rows = self._aggregate_columns(
            {name: column for name, column in columns.items() if name not in sample_columns}
            | {"coverage": (float, f"total({definition.observed_seconds_sql})")},
            entity_name,
            edges,
        )
        is_withheld = np.zeros(len(rows), bool)
        for sample, starts in withheld_starts_by_sample.items():
            has_withheld = self._sum_by_bucket(starts, np.ones_like(starts), edges) > 0
            is_withheld |= has_withheld
            values = replace(self, excluded_starts=starts.tolist())._aggregate_columns(
                {name: columns[name] for name in sample.columns}
                | {"size": (float, f"total({sample.size_sql})")},
                entity_name,
                edges,
            )
            if sample is WAIT_SAMPLE:  # Readers divide `within_target` by all of `served`.
                scale = (rows["served"] / values["size"].clip(1)).fill_null(1)
                values = values.with_columns((pl.col("within_target") * scale).round().cast(int))
            # Without this, a bucket whose people are all withheld would read as empty.
            is_known = pl.Series(~has_withheld) | (values["size"] > 0)
            rows = rows.hstack(values.select(pl.when(is_known).then(c) for c in sample.columns))
        if self.name == "queues" and not self.shows_small_samples:
            # In a short queue, the prediction is little more than the mean of the last few waits.
            is_busy = pl.max_horizontal("peak", "served") >= MIN_SAMPLE_SIZE
            rows = rows.with_columns(pl.when(is_busy).then("predicted_wait"))
        metrics = {
            column: pl.col(column)
            if column == "status"
            else pl.when(pl.col("coverage") > 0).then(column)
            for column in columns
        }
        appended_metrics = [metrics.pop(column) for column in definition.appended_columns]
        return rows.select(
            pl.Series("start", edges[:-1]),
            pl.Series("end", edges[1:]),
            pl.repeat(entity_name, pl.len()).alias(definition.entity_type),
            *metrics.values(),
            (pl.col("coverage") / pl.Series(np.diff(edges))).clip(0, 1),
            *appended_metrics,
            pl.Series(WITHHELD_COLUMN, is_withheld),
        )

    def _find_withheld_starts(
        self, sample: Sample, entity_name: str, edges: Int64Array
    ) -> Int64Array:
        """Return the periods that are left out of the columns of `sample`."""
        return load_small_periods(
            self.database,
            self.settings,
            sample,
            TABLE_DEFINITIONS[self.name].source_sql,
            entity_name,
            (int(edges[0]), int(edges[-1])),
        ).find_withheld_starts(edges, self.period_starts)

    def _aggregate_columns(
        self, columns: dict[str, Column], entity_name: str, edges: Int64Array
    ) -> pl.DataFrame:
        """Return the value of each of `columns` for each bucket."""
        aggregates = ", ".join(f"'{column}', {sql}" for column, (_, sql) in columns.items())
        rows = pl.read_json(
            self._aggregate_buckets(f"json_object({aggregates})", entity_name, edges),
            schema=pl.Schema({column: dtype for column, (dtype, _) in columns.items()}),
        )
        if "mean_wait" not in columns:
            return rows
        rows = self._fill_quantiles(rows, entity_name, edges)
        return self._apply_current_target(rows, entity_name, edges)

    def _apply_current_target(
        self, rows: pl.DataFrame, queue_name: str, edges: Int64Array
    ) -> pl.DataFrame:
        """Make `within_target` refer to the queue's target, or to a removed queue's last one."""
        targets = {
            queue.name: queue.definition.target_minutes
            for queue in load_entities(self.database, "queue")
        } | {queue.name: queue.target_minutes for queue in self.settings.queue}
        if not (target_minutes := targets.get(queue_name)):
            return rows
        starts, corrections = load_target_corrections(
            self.database, queue_name, target_minutes, int(edges[0]), int(edges[-1])
        )
        return rows.with_columns(
            pl.col("within_target") + pl.Series(self._sum_by_bucket(starts, corrections, edges))
        )

    def _sum_by_bucket(
        self, starts: Int64Array, values: Int64Array, edges: Int64Array
    ) -> Int64Array:
        """Sum one value for each period in `starts` into the buckets between `edges`."""
        if self.period_starts is not None:
            values = values * np.isin(starts, self.period_starts)
        values = values * ~np.isin(starts, self.excluded_starts)
        bucket_indices = np.searchsorted(edges, starts, "right") - 1
        return np.bincount(bucket_indices, values, len(edges) - 1).astype(np.int64)

    def _fill_quantiles(
        self, rows: pl.DataFrame, queue_name: str, edges: Int64Array
    ) -> pl.DataFrame:
        """Fill the wait quantiles of multi-period buckets from the periods' stored `waits`."""
        if not (rows["median_wait"].is_null() & rows["mean_wait"].is_not_null()).any():
            return rows
        waits_json = self._aggregate_buckets(
            "json_quote(hex(group_concat(waits, '')))", queue_name, edges
        )
        quantiles = compute_wait_quantiles(
            [bytes.fromhex(waits) for waits in msgspec.json.decode(waits_json)], (0.5, 0.95)
        )
        return rows.with_columns(
            pl.col(column).fill_null(pl.Series(values, nan_to_null=True))
            for column, values in zip(("median_wait", "p95_wait"), quantiles.T.copy(), strict=True)
        )

    def _aggregate_buckets(self, aggregate_sql: str, entity_name: str, edges: Int64Array) -> bytes:
        """Return a JSON array with the value of `aggregate_sql` for each bucket.

        SQLite builds the array and returns a single row, for the reason given in `fetch_rows`.
        """
        # Each bucket is one integer: its start (high 32 bits) and end (low), relative to edges[0].
        packed_buckets = (edges[:-1] - edges[0]) << 32 | edges[1:] - edges[0]
        bucket_query = (
            f"SELECT {aggregate_sql} FROM {TABLE_DEFINITIONS[self.name].source_sql}"
            " AND start >= :first + (value >> 32) AND start < :first + (value & 0xffffffff)"
        )
        if self.period_starts is not None:
            bucket_query += " AND start IN (SELECT value FROM json_each(:starts))"
        if self.excluded_starts:
            bucket_query += " AND start NOT IN (SELECT value FROM json_each(:excluded))"
        return self.database.execute(
            f"SELECT CAST('[' || coalesce(group_concat(({bucket_query})), '') || ']' AS BLOB)"
            " FROM json_each(:spans)",
            {
                "name": entity_name,
                "spans": msgspec.json.encode(packed_buckets.tolist()).decode(),
                "starts": msgspec.json.encode(self.period_starts).decode(),
                "excluded": msgspec.json.encode(self.excluded_starts).decode(),
                "first": int(edges[0]),
            },
        ).fetchone()[0]


def has_stored_rows(
    database: Database,
    table_name: TableName,
    entity_name: str,
    since: float = -np.inf,
    until: float = np.inf,
) -> bool:
    """Return whether an entity has a stored period that starts in [since, until)."""
    query = (
        f"SELECT 1 FROM {TABLE_DEFINITIONS[table_name].source_sql}"
        " AND start >= :since AND start < :until LIMIT 1"
    )
    parameters = {"name": entity_name, "since": since, "until": until}
    return database.execute(query, parameters).fetchone() is not None


def load_stored_time_range(database: Database) -> tuple[int, int] | None:
    """Return the start of the first stored period and the end of the last, or None."""
    start, end = database.execute(
        "SELECT min((SELECT min(start) FROM periods WHERE series = id)),"
        " max((SELECT max(start) FROM periods WHERE series = id) + period) FROM series"
    ).fetchone()
    return None if start is None else (start, end)


class TableQuery(NamedTuple):
    """A user's request for a metric table, with unparsed times.

    The field names are keys in the detail of the audit log's `export` entries.
    """

    table: TableName
    start: str | None
    end: str | None
    resolution: TimeResolution
    name: str | None
    revised_since: str | None = None

    def build_table(
        self, database: Database, settings: SiteSettings, *, shows_small_samples: bool = False
    ) -> MetricTable:
        """Create the table. A missing `start` or `end` defaults to that of the stored data."""
        now = int(time.time())
        start, stored_end = load_stored_time_range(database) or (now - settings.period, now)
        end = None if self.end is None else parse_integer_timestamp(self.end, settings.tzinfo)
        if self.start is not None:
            start = parse_integer_timestamp(self.start, settings.tzinfo)
        elif end is not None:
            start = min(start, end - 1)
        time_range = start, max(stored_end, start + 1) if end is None else end
        table = MetricTable.from_time_range(
            database,
            settings,
            self.table,
            time_range,
            self.resolution,
            self.name,
            shows_small_samples=shows_small_samples,
        )
        revised_since = (
            None
            if self.revised_since is None
            else parse_integer_timestamp(self.revised_since, settings.tzinfo)
        )
        return replace(table, has_annotations=True, revised_since=revised_since)
