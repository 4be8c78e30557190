"""Rare event detection at the simulated checkpoint."""

import numpy as np
import shapely

from floorflow_hub.analytics.occupancy import compute_occupancy
from floorflow_hub.core.observations import find_observed_periods
from floorflow_hub.core.settings import Region, SiteSettings
from floorflow_hub.patterns import discover
from floorflow_sim.evaluation.rare_events import evaluate_rare_events
from floorflow_sim.harness.checkpoint_history import INCIDENTS
from floorflow_sim.scenarios.checkpoint import (
    AREA_OUTLINE,
    CAMERA_RIGS,
    SECONDS_PER_DAY,
    CheckpointScenario,
)
from floorflow_sim.sensors.ideal_detector import compute_rig_visible_region, simulate_observations


def test_discover_finds_all_incidents_with_few_false_alerts_in_two_weeks():
    result = evaluate_rare_events(0)
    assert result.missed_incidents == []
    # The worst of the 14 runs in performance.md has 1.0 false alert a week, so 2 in two weeks.
    assert result.false_alert_count <= 2
    assert result.pattern_count == 4  # Three barrier layouts, and the cleaning.
    assert result.outage_extra_pattern_count == 0
    # A documented limitation, in 1 of those runs: a layout change that scores 2.98 reaches 3.2
    # when the similar period that explained it is in the outage.
    assert result.outage_extra_rare_period_count <= 1


def test_discover_finds_three_incidents_in_three_days():
    """In a short history, the incidents must not raise the threshold above their own scores."""
    start, end = 6 * 3600 + 50 * 60, 3 * SECONDS_PER_DAY + 7 * 3600
    region = shapely.union_all([compute_rig_visible_region(rig) for rig in CAMERA_RIGS.values()])
    tracks = CheckpointScenario(4, INCIDENTS).simulate_tracks(start - 1800, end)
    sources = [simulate_observations(tracks, 0, (start, end), region)]
    settings = SiteSettings(area=(Region("queue", AREA_OUTLINE),))
    times = find_observed_periods(sources, settings.period)
    periods = list(compute_occupancy(sources, settings, times))
    maps = np.array([period.occupied_seconds for period in periods]) / settings.period
    coverage = np.array([period.observed_seconds for period in periods]) / settings.period
    centers = periods[0].grid.compute_cell_centers()
    findings = discover(maps, coverage=coverage, times=times, centres=centers)
    statuses = [findings.status[times == incident.start_seconds][0] for incident in INCIDENTS]
    assert statuses == ["rare"] * 3
