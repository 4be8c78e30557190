"""Occupancy maps of a floor of any size, drawn cell by cell without simulating tracks.

The floor is tiled with the synthetic hall's mean maps, one class for each layout. The crowd follows
a daily cycle, and some people stand still, alone or in pairs, at random positions.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from floorflow_common.array_types import Float64Array
from floorflow_hub.analytics.occupancy import Period
from floorflow_hub.core.grid import Grid
from floorflow_hub.core.timestamps import SECONDS_PER_DAY

from .hall import CELLS_PER_SIDE, PERIOD_SECONDS, simulate_hall

LAYOUT_COUNT = 4
LAYOUT_SECONDS = 5 * 3600  # Not a divisor of a day, so each layout occurs at every hour.
BACKGROUND_FRACTION = 0.2  # Of the walkers, who are spread over the whole floor.
GROUP_SIZE = 6
GROUP_SPREAD_METERS = 0.6  # The standard deviation of the members' positions about the center.
SWAY_METERS = 0.15
SWAY_SAMPLE_SECONDS = 10


@dataclass(frozen=True)
class Gathering:
    """Six people who stand around `center` in the periods that start in [start, end)."""

    start_time: int
    end_time: int
    center: tuple[float, float]


def simulate_terminal(
    area_name: str,
    grid: Grid,
    start_times: range,
    gathering: Gathering | None = None,
    *,
    peak_density: float = 0.05,
    standing_fraction: float = 0.1,
    seed: int = 0,
) -> Iterator[Period]:
    """Yield a fully observed period for each of `start_times`.

    `peak_density` is in people a square meter, over the whole floor at midday. Stops are
    independent, so with a high `standing_fraction` of the people, groups also form by chance.
    """
    rng = np.random.default_rng(seed)
    layouts = _build_layouts(grid, seed)
    peak_people = peak_density * grid.cell_count * grid.cell_meters**2
    observed = np.full(grid.cell_count, PERIOD_SECONDS, np.uint16)
    for start_time in start_times:
        activity = 0.55 - 0.45 * np.cos(2 * np.pi * start_time / SECONDS_PER_DAY)
        people = peak_people * activity * rng.lognormal(0, 0.1)
        layout = layouts[start_time // LAYOUT_SECONDS % LAYOUT_COUNT]
        seconds = rng.poisson((1 - standing_fraction) * people * PERIOD_SECONDS * layout)
        # A stop has 1.5 people on average, and lasts half a period.
        stop_count = rng.poisson(standing_fraction * people / 0.75)
        sizes = rng.integers(1, 3, stop_count)
        low, high = grid.bounds.reshape(2, 2)
        centers = rng.uniform(low, high, (stop_count, 2)).repeat(sizes, axis=0)
        fractions = rng.random(stop_count).repeat(sizes)
        if gathering and gathering.start_time <= start_time < gathering.end_time:
            centers = np.r_[centers, [gathering.center] * GROUP_SIZE]
            fractions = np.r_[fractions, np.ones(GROUP_SIZE)]
        seconds += _count_standing_seconds(grid, centers, fractions, rng).astype(int)
        occupied = seconds.clip(max=PERIOD_SECONDS).astype(np.uint16)
        mean_people = float(occupied.sum() / PERIOD_SECONDS)
        yield Period(
            area_name, start_time, PERIOD_SECONDS, grid, occupied, observed, mean_people, 1.0
        )


def _build_layouts(grid: Grid, seed: int) -> Float64Array:
    """Return each layout's distribution of walkers, shape (LAYOUT_COUNT, cells)."""
    hall = simulate_hall(seed, 10 * LAYOUT_COUNT, outlier_fraction=0, class_count=LAYOUT_COUNT)
    rows, columns = np.divmod(np.arange(grid.cell_count), grid.column_count)
    hall_cells = rows % CELLS_PER_SIDE * CELLS_PER_SIDE + columns % CELLS_PER_SIDE
    layouts = np.array(
        [hall.maps[hall.labels == i + 1].mean(axis=0)[hall_cells] for i in range(LAYOUT_COUNT)]
    )
    layouts /= layouts.sum(axis=1, keepdims=True)
    return (1 - BACKGROUND_FRACTION) * layouts + BACKGROUND_FRACTION / grid.cell_count


def _count_standing_seconds(
    grid: Grid, centers: Float64Array, period_fractions: Float64Array, rng: Generator
) -> Float64Array:
    """Return each cell's occupied seconds for one person near each of `centers` (people, 2)."""
    sample_count = PERIOD_SECONDS // SWAY_SAMPLE_SECONDS
    positions = (centers + rng.normal(0, GROUP_SPREAD_METERS, centers.shape)).repeat(
        sample_count, axis=0
    )
    cells = grid.compute_cell_indices(positions + rng.normal(0, SWAY_METERS, positions.shape))
    weights = SWAY_SAMPLE_SECONDS * period_fractions.repeat(sample_count)
    return np.bincount(cells[cells >= 0], weights[cells >= 0], grid.cell_count).astype(float)
