"""Scoring of pattern discovery: rare events at the simulated checkpoint, and clustering error."""

from dataclasses import dataclass
from typing import get_args

import numpy as np
import shapely
from scipy.optimize import linear_sum_assignment

from floorflow_common.array_types import Int64Array, IntArray
from floorflow_hub.analytics.occupancy import compute_occupancy
from floorflow_hub.core.arrays import find_runs
from floorflow_hub.core.observations import find_observed_periods
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.patterns import discover
from floorflow_sim.scenarios.checkpoint import (
    AREA_OUTLINE,
    CAMERA_RIGS,
    SECONDS_PER_DAY,
    CheckpointScenario,
    Incident,
    IncidentType,
)
from floorflow_sim.sensors.ideal_detector import compute_rig_visible_region, simulate_observations

DAY_COUNT = 14
INCIDENT_DURATION_SECONDS = {"closed lane": 2400, "crowd at a wall": 1200, "evacuation": 900}
RECOVERY_SECONDS = 600  # After an incident, the queue takes this long to return to normal.


@dataclass(frozen=True)
class RareEventResult:
    """The scores of one run. The `outage_` fields are the increases that a camera outage causes."""

    missed_incidents: list[str]
    false_alert_count: int
    pattern_count: int
    outage_extra_rare_period_count: int
    outage_extra_pattern_count: int


def evaluate_rare_events(seed: int) -> RareEventResult:
    """Simulate two weeks with one incident of each type, and score the rare periods detected.

    The analysis is then repeated with one camera offline for one day.
    """
    rng = np.random.default_rng(seed)
    settings = SiteSettings()
    starts = rng.permutation(DAY_COUNT)[:3] * SECONDS_PER_DAY + rng.integers(6 * 3600, 20 * 3600, 3)
    incidents = [
        Incident(incident_type, start, start + INCIDENT_DURATION_SECONDS[incident_type])
        for incident_type, start in zip(get_args(IncidentType), starts.tolist(), strict=True)
    ]
    time_range = 0, DAY_COUNT * SECONDS_PER_DAY
    sources = [
        simulate_observations(
            CheckpointScenario(DAY_COUNT, incidents, seed).simulate_tracks(*time_range),
            0,
            time_range,
            shapely.Polygon(AREA_OUTLINE),
        )
    ]
    times = find_observed_periods(sources, settings.period)
    periods = list(compute_occupancy(sources, settings, times))
    maps = np.array([period.occupied_seconds for period in periods]) / settings.period
    centers = periods[0].grid.compute_cell_centers()
    cell_masks = np.array(
        [
            shapely.contains_xy(compute_rig_visible_region(rig), centers)
            for rig in CAMERA_RIGS.values()
        ]
    )
    coverage = np.tile(cell_masks.any(axis=0) * 1.0, (len(maps), 1))
    findings = discover(maps * coverage, coverage=coverage, times=times, centres=centers)
    is_outage = times // SECONDS_PER_DAY == rng.integers(DAY_COUNT)
    coverage[is_outage] = np.delete(cell_masks, seed % len(cell_masks), axis=0).any(axis=0)
    outage_findings = discover(maps * coverage, coverage=coverage, times=times, centres=centers)

    # An alert is a run of consecutive rare periods, given by its first and last period's start.
    first_starts, last_starts = find_runs(times[findings.status == "rare"], settings.period).T
    overlaps = [
        (last_starts + settings.period > incident.start_seconds)
        & (first_starts < incident.end_seconds + RECOVERY_SECONDS)
        for incident in incidents
    ]
    return RareEventResult(
        missed_incidents=[
            incident.incident_type
            for incident, overlap in zip(incidents, overlaps, strict=True)
            if not overlap.any()
        ],
        false_alert_count=int((~np.any(overlaps, axis=0)).sum()),
        pattern_count=int(findings.labels.max()),
        outage_extra_rare_period_count=int(
            ((outage_findings.status == "rare") & (findings.status != "rare")).sum()
        ),
        outage_extra_pattern_count=int(outage_findings.labels.max() - findings.labels.max()),
    )


@dataclass(frozen=True)
class ClusteringScore:
    """The accuracy of a clustering with outliers."""

    error_rate: float  # The fraction of inliers outside their class's cluster, as in Table I.
    cluster_count: int
    outlier_f1: float


def score_clustering(true_labels: Int64Array, predicted_labels: IntArray) -> ClusteringScore:
    """Score `predicted_labels` under the best one-to-one matching of clusters to classes.

    Both arrays number classes from 1, with 0 for an outlier.
    """
    contingency = np.zeros((true_labels.max() + 1, predicted_labels.max() + 1))
    np.add.at(contingency, (true_labels, predicted_labels), 1)
    correct_count = contingency[1:, 1:][
        linear_sum_assignment(contingency[1:, 1:], maximize=True)
    ].sum()
    outlier_total = contingency[0].sum() + contingency[:, 0].sum()  # True plus predicted.
    return ClusteringScore(
        error_rate=float(1 - correct_count / contingency[1:].sum()),
        cluster_count=len(set(predicted_labels.tolist()) - {0}),
        outlier_f1=float(2 * contingency[0, 0] / outlier_total) if outlier_total else 1.0,
    )
