"""Tests of incremental pattern analysis, on a real database."""

from contextlib import closing
from datetime import datetime
from multiprocessing.context import SpawnProcess
from unittest.mock import Mock

import numpy as np
import pytest

from floorflow_hub.analytics.occupancy import Period
from floorflow_hub.core.grid import Grid
from floorflow_hub.core.settings import Region, SiteSettings
from floorflow_hub.pipeline import pattern_analysis
from floorflow_hub.pipeline.pattern_analysis import PatternAnalyzer
from floorflow_hub.service.analysis_worker import AnalysisWorker
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.edits import Expect, Rename, apply_edit
from floorflow_hub.storage.map_history import load_history
from floorflow_hub.storage.patterns import save_pattern_results
from floorflow_hub.storage.periods import save_periods
from floorflow_hub.storage.series import Series
from floorflow_sim.scenarios.hall import simulate_hall

GRID = Grid(0.5, 0, 0, 40, 40)
SETTINGS = SiteSettings(zone=(Region("kiosk", ((0, 0), (4, 0), (4, 4), (0, 4))),))


@pytest.fixture(scope="module")
def maps_by_class():
    """The maps of four classes of layout; more of each than any test uses."""
    hall = simulate_hall(1, period_count=1200, class_count=4, outlier_fraction=0)
    return [hall.maps[hall.labels == label] for label in range(1, 5)]


class AnalyzedArea:
    """An area whose periods are stored and analyzed incrementally, as on a hub."""

    def __init__(self, database, maps_by_class):
        self.database = database
        self.analyzer = PatternAnalyzer(SETTINGS)
        self.next_start = 0
        self.remaining_maps = [iter(maps) for maps in maps_by_class]

    def add_periods(self, class_index, period_count, standing_positions=(), days=None):
        """Store and analyze periods of one class, and return their distinct (label, status)."""
        new_periods = []
        for _ in range(period_count):
            occupancy = next(self.remaining_maps[class_index]).copy()
            occupancy[GRID.compute_cell_indices(np.reshape(standing_positions, (-1, 2)))] = 1
            maps = np.rint(occupancy * 300), np.full(GRID.cell_count, 300)
            new_periods.append(
                Period("floor", self.next_start, 300, GRID, *maps, float(occupancy.sum()), 1, None)
            )
            self.next_start += 300
        save_periods(self.database, SETTINGS, new_periods, "cameras")
        series = Series.find_active(self.database, SETTINGS, "floor")
        _, self.results = self.analyzer.analyze_series(series, days)
        self.new_events = save_pattern_results(series, self.results)
        findings = self.results.findings
        return set(
            zip(findings.labels[-period_count:], findings.status[-period_count:], strict=True)
        )


@pytest.fixture
def area(tmp_path, maps_by_class):
    """An area with 200 analyzed periods: pattern 1 is class 0, and pattern 2 is class 2."""
    with open_hub_database(tmp_path, is_writable=True) as database:
        area = AnalyzedArea(database, maps_by_class)
        for class_index, period_count in [(0, 100), (2, 60), (0, 40)]:
            area.add_periods(class_index, period_count)
        yield area


def test_analyzer_labels_new_period_without_refit(area, monkeypatch):
    area.analyzer = PatternAnalyzer(SETTINGS)
    area.add_periods(0, 1)
    monkeypatch.delattr(pattern_analysis, "PatternModel")
    assert area.add_periods(2, 1) == {(2, "regular")}
    assert area.add_periods(0, 1, standing_positions=[(1, 1), (2, 1), (1, 2)]) == {(0, "rare")}


def test_pattern_keeps_number_and_name_after_rank_change_and_absence(area):
    apply_edit(area.database, SETTINGS, Rename(1, "Morning"))
    assert area.add_periods(2, 200) == {(2, "regular")}
    assert area.add_periods(3, 100, days=1) == {(3, "regular")}
    assert 1 not in area.results.findings.labels
    area.analyzer = PatternAnalyzer(SETTINGS)
    assert area.add_periods(0, 80, days=1) == {(1, "regular")}
    names = {pattern.number: pattern.name for pattern in area.results.patterns}
    assert names == {1: "Morning", 2: None, 3: None}


def test_new_layout_becomes_pattern_when_it_recurs(area):
    assert area.add_periods(3, 6) == {(0, "rare")}
    area.add_periods(0, 20)
    assert area.add_periods(3, 6) == {(3, "regular")}
    assert area.results.events == []


def test_rare_event_alerts_once_has_summary_and_can_be_marked_expected(area):
    group = np.array([(1, 1), (1.5, 1), (2, 1.5), (1, 2), (2.5, 2), (2, 2.5)])
    start = area.next_start
    area.add_periods(0, 1, standing_positions=group)
    assert len(area.new_events) == 1
    area.add_periods(0, 2, standing_positions=group)
    (event,) = area.results.events
    assert (event.start_time, event.end_time, area.new_events) == (start, start + 900, [])
    assert event.summary.endswith("more people in “kiosk”")
    assert float(event.summary.split()[0]) == pytest.approx(6, abs=0.5)
    assert set(area.results.findings.labels[np.array(event.nearest_start_times) // 300]) == {1}

    event_time = datetime.fromtimestamp(start + 400, SETTINGS.tzinfo).isoformat()
    apply_edit(area.database, SETTINGS, Expect(event_time))
    area.add_periods(0, 20)
    shifted_group = group + np.array([0, -0.5]) + 0.5 * np.eye(6, 2)
    assert area.add_periods(2, 1, standing_positions=shifted_group) == {(0, "rare")}
    assert area.new_events == []
    area.add_periods(0, 20)
    area.add_periods(0, 1, standing_positions=group + 16)
    assert [event.summary[-25:] for event in area.new_events] == ["around x = 18 m, y = 18 m"]
    apply_edit(area.database, SETTINGS, Expect(event_time, undo=True))
    area.add_periods(0, 1)
    assert not any(event.is_expected for event in area.results.events)


def test_cell_size_change_starts_new_series_and_keeps_old(area):
    coarse_settings = SiteSettings(cell=1)
    period = Period("floor", 0, 300, Grid(1, 0, 0, 2, 1), np.ones(2), np.ones(2), 1, 1, None)
    save_periods(area.database, coarse_settings, [period], "cameras")
    lengths = [
        len(load_history(Series.find_active(area.database, settings, "floor")).start_times)
        for settings in (SETTINGS, coarse_settings)
    ]
    assert lengths == [200, 1]


def test_worker_reports_start_failure_and_closes(tmp_path, monkeypatch):
    monkeypatch.setattr(SpawnProcess, "_Popen", Mock(side_effect=OSError("no memory")))
    with closing(AnalysisWorker(SETTINGS, tmp_path)) as worker:
        worker.request_analysis(0, 0)
        assert (worker.is_busy, worker.poll_results(1)) == (False, [])
        assert "cannot start (no memory)" in worker.last_error
