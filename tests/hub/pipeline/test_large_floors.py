"""Tests of pattern analysis with pooled cells and with a new camera, on a real database."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from floorflow_hub.analytics.occupancy import Period
from floorflow_hub.core import cell_pooling
from floorflow_hub.core.cell_pooling import CellPooling
from floorflow_hub.core.grid import Grid
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.pipeline import pattern_analysis
from floorflow_hub.pipeline.analysis_matrix import build_matrix
from floorflow_hub.pipeline.pattern_analysis import PatternAnalyzer
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.map_history import load_history
from floorflow_hub.storage.patterns import save_pattern_results
from floorflow_hub.storage.periods import save_periods
from floorflow_hub.storage.series import Series
from floorflow_sim.scenarios.terminal import Gathering, simulate_terminal

SETTINGS = SiteSettings()
GRID = Grid(0.5, 0, 0, 24, 12)
IS_NEW_CAMERA_CELL = (GRID.compute_cell_centers() * [1, -1] > [9, -3]).all(axis=1)
NEW_CAMERA_PERIOD_INDEX = 720


@pytest.fixture
def database(tmp_path):
    with open_hub_database(tmp_path, is_writable=True) as database:
        yield database


@pytest.fixture
def small_limits(monkeypatch):
    """Pool a floor of over 200 cells into at most 100 columns."""
    monkeypatch.setattr(cell_pooling, "CELL_LIMIT_RANGE", (200, 200))
    monkeypatch.setattr(cell_pooling, "MAX_POOLED_COLUMN_COUNT", 100)


def analyze_periods(database, analyzer, periods):
    """Store and analyze `periods`, and return the results."""
    save_periods(database, SETTINGS, periods, "cameras")
    series = Series.find_active(database, SETTINGS, "floor")
    _, results = analyzer.analyze_series(series)
    save_pattern_results(series, results)
    return results


def simulate_periods(grid, period_count, gathering_index, center):
    """Return periods of which one has a gathering, and in which nobody else stands."""
    gathering = Gathering(300 * gathering_index, 300 * gathering_index + 1, center)
    start_times = range(0, 300 * period_count, 300)
    return list(simulate_terminal("floor", grid, start_times, gathering, standing_fraction=0))


def hide_new_camera(period):
    """Return `period` without the cells that only the new camera observes."""
    return replace(
        period,
        occupied_seconds=period.occupied_seconds * ~IS_NEW_CAMERA_CELL,
        observed_seconds=period.observed_seconds * ~IS_NEW_CAMERA_CELL,
    )


@pytest.mark.parametrize(
    ("shape", "period_count", "expected_block_side", "expected_column_count"),
    [
        ((40, 40), 105_000, 1, 1600),
        ((96, 48), 288, 1, 4608),
        ((96, 48), 8064, 2, 1152),
        ((400, 200), 12, 9, 1035),
        ((1000, 100), 8064, 10, 1000),
    ],
)
def test_cell_pooling_pools_only_large_matrices(
    shape, period_count, expected_block_side, expected_column_count
):
    grid = Grid(0.5, 0, 0, *shape)
    mask = np.ones(grid.cell_count, bool)
    pooling = CellPooling.from_masks(grid, mask, mask, period_count)
    assert (pooling.block_side, pooling.column_count) == (
        expected_block_side,
        expected_column_count,
    )


@pytest.mark.usefixtures("small_limits")
def test_pooled_column_sums_cells_and_is_unobserved_if_any_cell_is(database):
    occupied, observed = np.full((2, GRID.cell_count), 30), np.full((2, GRID.cell_count), 300)
    occupied[1, 0] = observed[1, 0] = 0
    observed[1, 2] = 150
    periods = [Period("floor", 300 * i, 300, GRID, occupied[i], observed[i], 1, 1) for i in (0, 1)]
    save_periods(database, SETTINGS, periods, "cameras")
    matrix = build_matrix(load_history(Series.find_active(database, SETTINGS, "floor")), 300)
    assert matrix.values[:, :3] == pytest.approx(np.array([[0.4, 0.4, 0.4], [0, 0.5, 0.4]]))
    assert matrix.cell_masks[matrix.mask_indices].sum(axis=1).tolist() == [72, 71]


def test_history_treats_map_as_unobserved_if_it_expires_after_loading(database):
    grid = Grid(0.5, 0, 0, 1, 1)
    periods = [
        Period("floor", start, 300, grid, np.array([seconds]), np.array([300]), 1, 1)
        for start, seconds in [(0, 300), (300, 30)]
    ]
    save_periods(database, SETTINGS, periods, "cameras")
    history = load_history(Series.find_active(database, SETTINGS, "floor"))
    database.execute("UPDATE periods SET occupied = NULL, observed = NULL WHERE start = 0")
    assert history.compute_overall_map().values == pytest.approx([0.1])


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("gathering_index", [150, 300], ids=["fitted", "labeled later"])
def test_gathering_is_top_event_with_pooled_cells(database, gathering_index):
    grid = Grid(0.5, 0, 0, 80, 80)
    periods = simulate_periods(grid, 301, gathering_index, (12, 28))  # On a corner of 4 blocks.
    analyzer = PatternAnalyzer(SETTINGS)
    analyze_periods(database, analyzer, periods[:300])
    results = analyze_periods(database, analyzer, periods[300:])
    top_event = max(results.events, key=lambda event: event.irregularity)
    assert (top_event.start_time, top_event.end_time) == (
        300 * gathering_index,
        300 * gathering_index + 300,
    )
    peak = grid.compute_cell_centers()[top_event.excess_map.values.argmax()]
    assert peak == pytest.approx([12, 28], abs=1)
    assert len(results.patterns) == 4


def test_analyzer_keeps_no_maps_between_periods(database, monkeypatch):
    monkeypatch.setattr(pattern_analysis, "MAX_WARM_START_ENTRY_COUNT", 0)
    analyzer = PatternAnalyzer(SETTINGS)
    periods = simulate_periods(GRID, 201, -1, (0, 0))
    for new_periods in periods[:200], periods[200:]:
        analyze_periods(database, analyzer, new_periods)
        assert len(pickle.dumps(analyzer)) < len(periods) * GRID.cell_count


@pytest.mark.parametrize("is_pooled", [False, True])
def test_crowd_is_rare_under_camera_added_hours_ago(database, request, monkeypatch, is_pooled):
    if is_pooled:
        request.getfixturevalue("small_limits")
    crowd_index = NEW_CAMERA_PERIOD_INDEX + 61
    periods = simulate_periods(GRID, crowd_index + 1, crowd_index, (10.5, 1.5))
    periods[:NEW_CAMERA_PERIOD_INDEX] = map(hide_new_camera, periods[:NEW_CAMERA_PERIOD_INDEX])
    analyzer = PatternAnalyzer(SETTINGS)
    analyze_periods(database, analyzer, periods[: NEW_CAMERA_PERIOD_INDEX + 1])
    analyze_periods(database, analyzer, periods[NEW_CAMERA_PERIOD_INDEX + 1 : crowd_index])
    monkeypatch.setattr(analyzer, "_fit_model", None)  # The crowd must be rare without a refit.
    results = analyze_periods(database, analyzer, periods[crowd_index:])
    (event,) = (e for e in results.events if e.start_time >= 300 * NEW_CAMERA_PERIOD_INDEX)
    assert event.start_time == 300 * crowd_index
    assert min(event.nearest_start_times) >= 300 * NEW_CAMERA_PERIOD_INDEX
    assert "more people around x = 1" in event.summary
