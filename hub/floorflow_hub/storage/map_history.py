"""Reading of stored occupancy maps, as an area's history or as mean maps."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce

import numpy as np

from floorflow_common.array_types import Int64Array, UInt16Array
from floorflow_hub.analytics.occupancy import OccupancyHistory
from floorflow_hub.core.grid import Grid, GridMap
from floorflow_hub.core.timestamps import SECONDS_PER_DAY

from .database import fetch_rows
from .series import Series, decompress_array


def load_history(
    series: Series, days: int | None = None, until: float = np.inf
) -> OccupancyHistory | None:
    """Return the periods that have a map and start at or before `until`, or None if none do.

    `days` limits them to that many days before the newest one. Its maps can be read only while
    the database is open.
    """
    ((newest_start,),) = series.select_rows(
        "periods", "max(start)", "occupied IS NOT NULL AND start <= ?", until
    )
    if newest_start is None:
        return None
    since = -np.inf if days is None else newest_start - days * SECONDS_PER_DAY
    return _load_history_where(series, "start > ? AND start <= ?", since, newest_start)


def sample_period_starts(series: Series, since: int, until: int, max_count: int) -> list[int]:
    """Return up to `max_count` distinct starts of stored periods, spread over [since, until).

    Each is the first start at or after one of `max_count` evenly spaced times.
    """
    sample_times = np.linspace(
        since // series.period_seconds * series.period_seconds, until, max_count, endpoint=False
    )
    source = (
        "(SELECT DISTINCT"
        " (SELECT min(start) FROM periods WHERE series = ? AND start >= value AND start < ?)"
        " AS start FROM json_each(?)) WHERE start NOT NULL"
    )
    parameters = series.id, until, json.dumps(sample_times.tolist())
    return [start for (start,) in fetch_rows(series.database, "start", source, parameters)]


def load_mean_map(series: Series, start_times: Sequence[int]) -> GridMap | None:
    """Return the mean occupancy of the periods at `start_times`, or None if none has a map."""
    history = _load_history_where(
        series, "start IN (SELECT value FROM json_each(?))", json.dumps(start_times)
    )
    return history.compute_overall_map() if history else None


def _load_history_where(series: Series, where: str, *parameters: object) -> OccupancyHistory | None:
    """Return the periods that match `where` and have a map, on the union of their grids."""
    rows = series.select_rows(
        "periods",
        "start, people, coverage, arrivals, peak, origin, grid",
        f"{where} AND occupied IS NOT NULL",
        *parameters,
    )
    if not rows:
        return None
    starts, people, coverage, arrivals, peaks, origins, encoded_grids = zip(*rows, strict=True)
    grids = {encoded_grid: series.decode_grid(encoded_grid) for encoded_grid in set(encoded_grids)}
    union_grid = reduce(Grid.compute_union, grids.values())
    start_times = np.array(starts)

    def decode_seconds(encoded_grid: str, blob: bytes) -> UInt16Array:
        """Decompress one period's seconds per cell, zero-padded to `union_grid`."""
        return union_grid.pad_values(decompress_array(blob, "<u2"), grids[encoded_grid])

    def read_maps(row_indices: Int64Array) -> Iterator[tuple[UInt16Array, UInt16Array]]:
        """Yield each period's maps. One that has since expired or changed its grid is unobserved.

        Each has its own query, so that no long read transaction delays the WAL checkpoint.
        """
        decode_observed = lru_cache(maxsize=1)(decode_seconds)
        for start in start_times[row_indices].tolist():
            match series.select_rows("periods", "grid, occupied, observed", "start = ?", start):
                case [(grid, bytes(occupied), bytes(observed))] if grid in grids:
                    yield decode_seconds(grid, occupied), decode_observed(grid, observed)
                case _:
                    zeros = np.zeros(union_grid.cell_count, np.uint16)
                    yield zeros, zeros

    return OccupancyHistory(
        area_name=series.area_name,
        period_seconds=series.period_seconds,
        grid=union_grid,
        start_times=start_times,
        read_maps=read_maps,
        mean_people_counts=np.array(people),
        coverage=np.array(coverage),
        arrival_counts=np.array(arrivals, float),
        peak_counts=np.array(peaks, float),
        origins=np.array(origins),
    )
