"""Sampling of frames at whole seconds, and the occupancy maps and arrivals of each period."""

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from floorflow_hub.analytics.counting.flow_counter import FlowCounter
from floorflow_hub.analytics.counting.window import count_period_batch
from floorflow_hub.analytics.occupancy import compute_occupancy
from floorflow_hub.core.observations import (
    Observations,
    PeriodBatch,
    find_nearest_frames,
    find_observed_periods,
)
from floorflow_hub.core.settings import Region, SiteSettings
from floorflow_sim.scenarios.checkpoint import CheckpointScenario
from floorflow_sim.sensors.ideal_detector import convert_to_detections, simulate_observations


@given(st.lists(st.integers(0, 30_000), min_size=1, max_size=80, unique=True))
def test_find_nearest_frames_matches_brute_force(milliseconds):
    times = np.sort(milliseconds) / 1000 + 0.0001
    seconds, frame_indices = find_nearest_frames(times, np.diff(times) <= 1, 0.5)
    time_differences = abs(times - np.arange(32)[:, None])
    expected_seconds = np.flatnonzero(time_differences.min(axis=1) <= 0.5)
    assert seconds.tolist() == expected_seconds.tolist()
    assert frame_indices.tolist() == time_differences[expected_seconds].argmin(1).tolist()


@given(st.integers(0, 10**6))
def test_occupancy_matches_per_second_count(seed):
    rng = np.random.default_rng(seed)
    sources = []
    for min_x in (0, 3):
        seconds = np.sort(rng.integers(40, size=60))
        # Each source has its own offset within a cell, so that no positions are fused.
        positions = rng.integers([min_x, 0], [min_x + 4, 2], (60, 2)) + 0.2 + min_x / 5
        observed_ranges = np.sort(rng.choice(41, 4, replace=False)).reshape(2, 2)
        visible_region = shapely.box(min_x, 0, min_x + 4, 2)
        sources.append(Observations(seconds, positions, observed_ranges, visible_region))
    settings = SiteSettings(cell=1, period=20)
    for period in compute_occupancy(sources, settings, find_observed_periods(sources, 20)):
        occupied_seconds, observed_seconds = np.zeros((2, 2, 7), int)
        for second in range(period.start_time, period.start_time + 20):
            is_observed, is_occupied = np.zeros((2, 2, 7), bool)
            for min_x, source in zip((0, 3), sources, strict=True):
                is_active = any(start <= second < end for start, end in source.observed_ranges)
                is_observed[:, min_x : min_x + 4] |= is_active
                x, y = source.positions[source.seconds == second].astype(int).T
                is_occupied[y, x] = True
            occupied_seconds += is_observed & is_occupied
            observed_seconds += is_observed
        assert (period.occupied_seconds == occupied_seconds.ravel()).all()
        assert (period.observed_seconds == observed_seconds.ravel()).all()
        assert period.coverage == pytest.approx(observed_seconds.mean() / 20)


def test_occupancy_is_computed_separately_for_each_area():
    seconds = np.repeat(np.arange(10), 3)
    positions = np.tile([(0.2, 0.2), (0.3, 0.3), (5.2, 0.2)], (10, 1))
    source = Observations(seconds, positions, np.array([[0, 10]]), shapely.box(0, 0, 9, 9))
    areas = (
        Region("west", ((0, 0), (2, 0), (0, 2))),
        Region("east", ((5, 0), (6, 0), (6, 1), (5, 1))),
    )
    west, east = compute_occupancy([source], SiteSettings(period=20, area=areas), np.array([0]))
    assert (west.mean_people_count, west.coverage) == pytest.approx((2, 0.5))
    assert west.occupied_seconds.sum() == 10
    assert (east.mean_people_count, east.grid.cell_count) == pytest.approx((1, 4))


def test_arrival_count_matches_track_count_during_checkpoint_peak():
    time_range = 5 * 3600, 9 * 3600
    tracks = CheckpointScenario(1).simulate_tracks(*time_range)
    source = simulate_observations(tracks, 0, time_range, shapely.box(-2, -2, 22, 12))
    period_starts = find_observed_periods([source], 300)
    batch = PeriodBatch(period_starts, [source], convert_to_detections(source))
    periods = count_period_batch(FlowCounter(SiteSettings()), batch)
    arrival_count = sum(period.arrival_counts["floor"] for period, _ in periods)
    assert arrival_count == pytest.approx(len(set(tracks.track_ids)), rel=0.1)
