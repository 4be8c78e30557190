"""The multi-object tracker, its assignment solver and its Kalman filter."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from floorflow_hub.analytics.tracking import kalman
from floorflow_hub.analytics.tracking.assignment import solve_sparse_assignment
from floorflow_hub.analytics.tracking.tracker import MIN_VELOCITY_STD_MPS, MultiObjectTracker
from floorflow_hub.core.detections import Detections, fuse_detections
from floorflow_sim.evaluation import tracking
from support.paths import build_trajectory, sample_detections


@given(st.integers(0, 10**6), st.integers(0, 14), st.integers(0, 14), st.floats(0.1, 1))
def test_sparse_assignment_cost_matches_scipy(seed, row_count, column_count, density):
    rng = np.random.default_rng(seed)
    shape = row_count, column_count
    costs = rng.integers(-9, 3, shape) * (rng.random(shape) < density)
    rows, columns = np.nonzero(costs)
    row_offsets = np.searchsorted(rows, np.arange(row_count + 1))
    assignment = solve_sparse_assignment(
        row_offsets, columns.copy(), costs[rows, columns].astype(float), column_count
    )
    matched_rows = np.flatnonzero(assignment >= 0)
    matched_costs = costs[matched_rows, assignment[matched_rows]]
    assert len(set(assignment[matched_rows])) == len(matched_rows)
    assert matched_costs.all()
    dense_costs = costs.clip(max=0)  # An unmatched row costs 0.
    assert matched_costs.sum() == dense_costs[linear_sum_assignment(dense_costs)].sum()


def test_track_state_matches_matrix_kalman_filter():
    rng = np.random.default_rng(0)
    times = np.cumsum(rng.uniform(0.05, 0.25, 30))
    positions = np.c_[times, 0.3 * times] + rng.normal(0, 0.03, (30, 2))
    tracker = MultiObjectTracker()
    assert not tracker.link_detections(Detections(times, times, positions, 0.15)).any()

    state = np.array([positions[0], [0, 0]])
    velocity_variance = kalman.INITIAL_VELOCITY_STD_MPS**2 + MIN_VELOCITY_STD_MPS**2
    covariance = np.diag([kalman.MEASUREMENT_STD_METERS**2, velocity_variance])
    for dt, position in zip(np.diff(times), positions[1:], strict=True):
        speed = np.hypot(*state[1])
        noise_density = kalman.BASE_PROCESS_NOISE + kalman.PROCESS_NOISE_PER_SPEED * speed
        process_noise = noise_density * np.array([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]])
        transition = np.array([[1, dt], [0, 1]])
        state = transition @ state
        covariance = transition @ covariance @ transition.T + process_noise
        gain = covariance[:, :1] / (covariance[0, 0] + kalman.MEASUREMENT_STD_METERS**2)
        state += gain * (position - state[0])
        covariance -= gain @ covariance[:1]
    assert tracker.track_states[0, :7] == pytest.approx(
        [*state.ravel(), *covariance[np.triu_indices(2)]]
    )


@pytest.mark.parametrize("fps", [1, 5, 30])
def test_tracker_keeps_ids_through_crossing_and_occlusion(fps):
    trajectories = [
        build_trajectory((0, -6, 0), (10, 6, 0)),
        build_trajectory((0, 0.3, -6), (10, 0.3, 7)),
        build_trajectory((0, 3, 1), (10, 3, 1)),
    ]
    detections = sample_detections(trajectories, fps, noise_std_meters=0.05)
    is_occluded = (detections.track_ids == 0) & (abs(detections.positions[:, 0] - 3) < 1)
    detections = detections[~is_occluded]
    track_ids = MultiObjectTracker().link_detections(replace(detections, track_ids=None))
    assert tracking.compute_idf1(detections.track_ids, track_ids) == 1


def test_tracker_is_independent_of_batch_boundaries_and_prunes_ended_tracks():
    trajectories = [build_trajectory((i, -6, i % 3), (i + 10, 6, i % 5)) for i in range(40)]
    detections = sample_detections(trajectories, 10, noise_std_meters=0.05, include_ids=False)
    tracker = MultiObjectTracker()
    offsets = np.searchsorted(detections.times, np.arange(0, 60, 7))
    batch_ids = [tracker.link_detections(detections[start:end]) for start, end in pairwise(offsets)]
    assert (np.concatenate(batch_ids) == MultiObjectTracker().link_detections(detections)).all()
    assert len(tracker.track_states) < 8
    assert len(tracker.prune_tracks(70, 0.1)) == 0


@pytest.mark.parametrize("fps", [1, 15])
def test_tracker_keeps_ids_across_unsynchronized_cameras(fps):
    trajectories = [build_trajectory((0, -6, y), (10, 6, y)) for y in (0, 0.4)]
    west = sample_detections(trajectories, fps, 0.03)
    east = sample_detections(trajectories, fps, 0.03, phase_seconds=0.37 / fps)
    sources = west[west.positions[:, 0] < 1], east[east.positions[:, 0] > -1]
    if fps > 10:  # Fusion takes at most one frame of a source in each 0.1 s tick.
        sources = [
            source[np.isin(source.times, np.unique(source.times)[::2])] for source in sources
        ]
    assert len(set(MultiObjectTracker().link_detections(fuse_detections(sources)))) == 2


@pytest.mark.parametrize("name", tracking.REFERENCE_DATASETS)
def test_real_crossing_counts_are_exact_with_ids_and_within_one_percent_without(real_data, name):
    reference_tracks = tracking.load_reference_tracks(real_data / "formats" / name)
    dataset = tracking.REFERENCE_DATASETS[name]
    expected_counts = dataset.inward_count, dataset.outward_count
    assert tracking.count_line_crossings(reference_tracks, dataset) == expected_counts
    for seed in range(3):
        detections, true_ids = tracking.degrade_detections(reference_tracks, seed)
        counts = tracking.count_line_crossings(detections, dataset)
        assert counts == pytest.approx(expected_counts, rel=0.01)
        track_ids = MultiObjectTracker().link_detections(detections)
        assert tracking.compute_idf1(true_ids, track_ids) > 0.97
