"""The plausibility of one simulated day at the checkpoint."""

import numpy as np
import pytest
import shapely
from scipy.spatial.distance import pdist

from floorflow_sim.scenarios.checkpoint import (
    CAMERA_RIGS,
    LAYOUT_NAMES,
    SECONDS_PER_DAY,
    CheckpointScenario,
    Incident,
)

EVACUATION_TIME = 18 * 3600


@pytest.fixture(scope="module")
def scenario():
    return CheckpointScenario(1, [Incident("evacuation", EVACUATION_TIME, EVACUATION_TIME + 900)])


@pytest.fixture(scope="module")
def tracks(scenario):
    """One day of tracks, sampled at 1 Hz."""
    return scenario.simulate_tracks(0, SECONDS_PER_DAY)


def test_walkers_have_plausible_speed_duration_and_spacing(tracks):
    order = np.lexsort((tracks.times, tracks.track_ids))
    is_same_track = np.diff(tracks.track_ids[order]) == 0
    assert np.hypot(*np.diff(tracks.positions[order], axis=0)[is_same_track].T).max() < 2.5
    assert np.bincount(tracks.track_ids).max() < 1500
    peak_times = range(23400, 25200, 60)
    min_distances = [pdist(tracks.positions[tracks.times == time]).min() for time in peak_times]
    assert np.median(min_distances) > 0.4


def test_barrier_layout_follows_demand_and_is_rarely_crossed(scenario, tracks):
    layout_indices = scenario.get_layout_indices(np.array([6.6, 10, 23]) * 3600)
    assert [LAYOUT_NAMES[i] for i in layout_indices] == ["five lanes", "three lanes", "direct"]
    wall_segments = scenario._routes[layout_indices[0]].wall_segments
    barriers = shapely.multilinestrings(wall_segments.reshape(-1, 2, 2))
    track_ids = np.unique(tracks.track_ids[abs(tracks.times - 6.6 * 3600) < 300])
    paths = [
        shapely.LineString(tracks.positions[tracks.track_ids == track_id]) for track_id in track_ids
    ]
    assert shapely.intersects(paths, barriers).mean() < 0.05
    assert len(CAMERA_RIGS) == 7


def test_night_has_one_cleaner_who_covers_the_floor(tracks):
    is_night = (tracks.times > 1.2 * 3600) & (tracks.times < 3 * 3600)
    assert len(set(tracks.track_ids[is_night])) == 1
    assert np.ptp(tracks.positions[is_night], axis=0).min() > 8


def test_evacuation_empties_the_floor(tracks):
    people_counts = np.bincount(tracks.times.astype(int))
    assert people_counts[EVACUATION_TIME - 1] > 20
    assert people_counts[EVACUATION_TIME + 600] == 0
