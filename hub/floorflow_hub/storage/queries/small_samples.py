"""The one rule for values that rest on fewer than five people.

A period is small if its sample has one to four people. Small periods are joined into fixed pools of
five or more. A reader without the live-points permission gets only aggregates of whole pools and
of periods that are not small, so no sum or difference of them isolates a small period.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import polars as pl
from sqlite_utils import Database

from floorflow_common.array_types import Int64Array
from floorflow_hub.analytics.counting.metrics import MIN_SERVED_COUNT
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.storage.database import fetch_rows

from .time_buckets import convert_to_local_time

MIN_SAMPLE_SIZE = MIN_SERVED_COUNT
# Pools form within each local hour, from the remainders within each day, and then each month.
POOL_INTERVALS = "1h", "1d", "1mo"
NO_POOL = 0


@dataclass(frozen=True)
class Sample:
    """The people on whom some columns of a stored period rest. The SQL is never NULL."""

    columns: tuple[str, ...]
    count_sql: str  # The people who are counted in this period only, so that periods add up.
    peak_sql: str = "0"  # A lower bound on the people who were present at once.

    @property
    def size_sql(self) -> str:
        """A lower bound on the sample's size. It can be fractional, and is 0 only for nobody."""
        return f"max({self.count_sql}, {self.peak_sql})"

    @property
    def is_small_sql(self) -> str:
        return f"({self.size_sql} > 0 AND {self.size_sql} <= {MIN_SAMPLE_SIZE - 1})"


@dataclass(frozen=True)
class SmallPeriods:
    """The small periods of one sample of one entity, and their pools."""

    starts: Int64Array  # (period_count,), sorted
    pool_ids: Int64Array  # (period_count,)

    def find_withheld_starts(
        self, edges: Int64Array, selected_starts: Sequence[int] | Int64Array | None = None
    ) -> Int64Array:
        """Return the periods to leave out of the buckets between consecutive `edges`.

        Those are the small periods whose pool is not wholly in one bucket and in `selected_starts`.
        """
        buckets = np.searchsorted(edges, self.starts, "right") % len(edges)  # 0 outside `edges`.
        if selected_starts is not None:
            buckets *= np.isin(self.starts, selected_starts)
        pool_buckets = np.zeros(self.pool_ids.max(initial=NO_POOL) + 1, int)
        pool_buckets[self.pool_ids] = buckets
        split_pool_ids = self.pool_ids[buckets != pool_buckets[self.pool_ids]]
        return self.starts[(buckets > 0) & np.isin(self.pool_ids, np.r_[NO_POOL, split_pool_ids])]


def load_small_periods(
    database: Database,
    settings: SiteSettings,
    sample: Sample,
    source_sql: str,
    name: str | int,
    time_range: tuple[int, int],
) -> SmallPeriods:
    """Load the small periods in `time_range`, and all others that can share a pool with them.

    `source_sql` has the FROM and WHERE clauses that select the rows of `:name`.
    """
    source = f"{source_sql} AND start >= :since AND start < :until AND {sample.is_small_sql}"
    parameters = {"name": name, "since": time_range[0], "until": time_range[1]}
    first_start, last_start = database.execute(
        f"SELECT min(start), max(start) FROM {source}", parameters
    ).fetchone()
    if first_start is None:
        return SmallPeriods(np.empty(0, np.int64), np.empty(0, np.int64))
    first_month, last_month = (
        datetime.fromtimestamp(start, settings.tzinfo).replace(day=1, hour=0, minute=0, second=0)
        for start in (first_start, last_start)
    )
    parameters["since"] = int(first_month.replace(fold=0).timestamp())
    parameters["until"] = int((last_month + timedelta(days=32)).timestamp())
    rows = np.array(
        fetch_rows(database, f"start, {sample.count_sql}", source, parameters), np.int64
    )
    starts, people_counts = rows[rows[:, 0].argsort()].T.copy()
    return SmallPeriods(starts, _assign_pools(starts, people_counts, settings))


def _assign_pools(
    starts: Int64Array, people_counts: Int64Array, settings: SiteSettings
) -> Int64Array:
    """Return each period's pool id. A pool closes as soon as it has MIN_SAMPLE_SIZE people.

    So the pools do not depend on the query, and a new period cannot extend one that was served.
    """
    wall_times = pl.select(
        convert_to_local_time(pl.lit(pl.Series(starts)), settings).dt.replace_time_zone(None)
    ).to_series()
    pool_ids = [NO_POOL] * len(starts)
    counts = people_counts.tolist()
    next_pool_id = NO_POOL + 1
    for interval in POOL_INTERVALS:
        keys = wall_times.dt.truncate(interval).to_physical().to_list()
        members: list[int] = []
        pool_size = 0
        for index in [index for index, pool_id in enumerate(pool_ids) if pool_id == NO_POOL]:
            if members and keys[index] != keys[members[0]]:
                members, pool_size = [], 0
            members.append(index)
            pool_size += counts[index]
            if pool_size >= MIN_SAMPLE_SIZE:
                for member in members:
                    pool_ids[member] = next_pool_id
                members, pool_size, next_pool_id = [], 0, next_pool_id + 1
    return np.array(pool_ids)
