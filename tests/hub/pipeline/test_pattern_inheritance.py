"""Pattern names, marks and notes across edits that start a new series."""

from contextlib import ExitStack

import numpy as np
import pytest
import scipy
from msgspec.structs import replace

from floorflow_hub.analytics.occupancy import Period
from floorflow_hub.core.geometry import Pose
from floorflow_hub.core.grid import Grid, GridMap
from floorflow_hub.core.map_resampling import resample_map
from floorflow_hub.core.settings import Region, SiteSettings
from floorflow_hub.pipeline.pattern_analysis import PatternAnalyzer
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.edits import Expect, Note, Rename, apply_edit, copy_edits
from floorflow_hub.storage.patterns import load_rare_events, save_pattern_results
from floorflow_hub.storage.periods import save_periods
from floorflow_hub.storage.series import Series, activate_series, load_area_history
from floorflow_hub.storage.stored_settings import save_settings
from floorflow_sim.scenarios.hall import simulate_hall

GRID = Grid(0.5, 0, 0, 40, 40)
HALL = Region("hall", ((0, 0), (20, 0), (20, 16), (0, 16)))
PERIODS_PER_CLASS = 25
EVENT_INDEX = 10
START = 1_700_006_400


@pytest.fixture(scope="module")
def maps_by_class():
    hall = simulate_hall(1, period_count=160, class_count=4, outlier_fraction=0)
    return [hall.maps[hall.labels == label][:PERIODS_PER_CLASS] for label in range(1, 5)]


def analyze_maps(database, settings, maps, start, heading=0):
    """Store `maps` as a camera at the hall's centre with `heading` sees them, and analyze them."""
    save_settings(database, settings, is_live=True)
    activate_series(database, settings, {"n/c": Pose(10, 10, heading)})
    (area_name,) = settings.area_names
    polygon = settings.get_area_polygon(area_name)
    grid = Grid.from_bounds(polygon.bounds if polygon else GRID.bounds, settings.cell)
    length = settings.period
    periods = []
    for index, values in enumerate(maps):
        image = values.reshape(40, 40).copy()
        image[2:5, 2:5] += 0.8 * (index == EVENT_INDEX)
        image = scipy.ndimage.rotate(image, heading, reshape=False, order=1)
        occupancy = resample_map(GridMap(GRID, image.ravel()), grid).values.clip(0, 1)
        seconds = np.rint(occupancy * length), np.full(grid.cell_count, length)
        periods.append(Period(area_name, start + index * length, length, grid, *seconds, 9, 1))
    save_periods(database, settings, periods, "cameras")
    series = Series.find_active(database, settings, area_name)
    _, results = PatternAnalyzer(settings, is_recurring=False).analyze_series(series)
    save_pattern_results(series, results)
    return results


@pytest.mark.parametrize(
    ("changes", "heading", "is_new_database"),
    [
        ({}, 7, False),
        ({"area": (HALL,)}, 0, False),
        ({"period": 600}, 0, False),
        ({"cell": 1, "area": (HALL,)}, 0, True),
    ],
)
def test_names_marks_and_notes_carry_over_to_new_series(
    tmp_path, maps_by_class, changes, heading, is_new_database
):
    settings = SiteSettings()
    event_time = START + 300 * EVENT_INDEX
    with ExitStack() as stack:
        database = stack.enter_context(open_hub_database(tmp_path, is_writable=True))
        results = analyze_maps(database, settings, np.r_[maps_by_class[2], maps_by_class[0]], START)
        numbers = results.findings.labels[[-1, 0]].tolist()
        for edit in (
            Rename(numbers[0], "Morning"),
            Rename(numbers[1], "Evening"),
            Expect(str(event_time)),
            Note(str(event_time), "Choir"),
        ):
            apply_edit(database, settings, edit)

        settings = replace(settings, **changes)
        if is_new_database:  # As in a repeated `analyze`.
            (tmp_path / "new").mkdir()
            successor = stack.enter_context(open_hub_database(tmp_path / "new", is_writable=True))
            copy_edits(database, successor, settings)
            database = successor
        maps = np.r_[maps_by_class[2], maps_by_class[3], maps_by_class[0]]
        results = analyze_maps(
            database, settings, maps, START + 86400 * (not is_new_database), heading
        )
        names = {pattern.number: pattern.name for pattern in results.patterns}
        assert [(n, names[n]) for n in results.findings.labels[::PERIODS_PER_CLASS].tolist()] == [
            (numbers[1], "Evening"),
            (3, None),
            (numbers[0], "Morning"),
        ]
        if not heading:  # The event is 12 m from the camera, so the correction moves it by 1.4 m.
            expected_starts = [e.start_time for e in results.events if e.is_expected]
            assert expected_starts == [results.start_times[EVENT_INDEX]]
        history = load_area_history(database, settings, None)
        (event,) = load_rare_events(history, event_time, event_time + 1, 9)
        assert (event.start, event.expected, event.note) == (event_time, True, "Choir")
        apply_edit(database, settings, Expect(str(event_time), undo=True))
        apply_edit(database, settings, Note(str(event_time), ""))
        (event,) = load_rare_events(history, event_time, event_time + 1, 9)
        assert (event.expected, event.note) == (False, None)


def test_name_carries_over_when_first_period_is_too_sparse_to_match(tmp_path, maps_by_class):
    settings = SiteSettings()
    maps = maps_by_class[0][:EVENT_INDEX]
    with open_hub_database(tmp_path, is_writable=True) as database:
        analyze_maps(database, settings, maps, START)
        apply_edit(database, settings, Rename(1, "Morning"))
        sparse_map = maps[:1] * (np.arange(GRID.cell_count) < GRID.cell_count / 2)
        results = analyze_maps(database, settings, sparse_map, START + 86400, heading=7)
        assert results.findings.labels.tolist() == [2]
        results = analyze_maps(database, settings, maps, START + 86700, heading=7)
    assert set(results.findings.labels) == {1}


def test_resampled_map_keeps_sum_and_is_unknown_outside_source():
    source = GridMap(Grid(0.5, 1, 0, 2, 2), np.array([1, 2, 3, np.nan], np.float32))
    assert resample_map(source, Grid(1, 0, 0, 3, 1)).values.tolist() == pytest.approx(
        [4, 2, np.nan], nan_ok=True
    )
