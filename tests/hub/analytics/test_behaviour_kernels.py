"""The behaviour model's kernels, compared with slow reference implementations."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_t

from floorflow_hub.analytics.behaviour import route_inference, zone_exits, zone_sequences
from floorflow_hub.analytics.behaviour.layout import ZoneLayout
from floorflow_hub.analytics.behaviour.statistics import HistogramBins
from floorflow_hub.analytics.behaviour.zone_exits import RAY_COUNT
from floorflow_hub.analytics.behaviour.zone_forecast import (
    DEAD_RECKONING_SECONDS,
    SMOOTHING_SECONDS,
    ZoneFeatureExtractor,
)
from floorflow_hub.analytics.behaviour.zone_sequences import (
    DISPLACEMENT_COLUMN,
    DURATION_COLUMN,
    ENTRY_TIME_COLUMN,
    PATH_LENGTH_COLUMN,
    POSITION_COLUMNS,
    PREVIOUS_ZONE_COLUMN,
    SAMPLE_TIME_COLUMN,
    ZONE_COLUMN,
    ZONE_HYSTERESIS_METERS,
    TrackSnapshots,
    ZoneSequenceEncoder,
)
from floorflow_hub.analytics.tracking import kalman
from floorflow_hub.analytics.tracking.kalman import TRACK_ID_COLUMN, VX, VY, X, Y
from support.hall import build_timed_trajectory, generate_baseline_trajectories
from support.paths import sample_detections

ZONE_COUNT = 30
ZONE_CENTERS = np.random.default_rng(0).uniform(0, [10, 8], (ZONE_COUNT, 2))
LAYOUT = ZoneLayout(ZONE_CENTERS, np.array([[0.0, 0.0]]))
EXIT_COUNT = LAYOUT.neighbors.shape[1]


def encode_detections(detections, *split_times):
    """Encode `detections` in batches split at `split_times`, and concatenate the snapshots."""
    encoder = ZoneSequenceEncoder(ZONE_CENTERS)
    snapshots = []
    for start, end in pairwise((-np.inf, *split_times, np.inf)):
        batch = detections[(detections.times >= start) & (detections.times < end)]
        snapshots.append(encoder.process_detections(batch, np.zeros(len(batch), bool), end))
    return TrackSnapshots(*map(np.vstack, zip(*snapshots, strict=True)))


def generate_steps(step_count, seed=0):
    """Return track states with random positions and velocities, and no previous zone."""
    rng = np.random.default_rng(seed)
    steps = np.zeros((step_count, zone_sequences.STATE_COLUMN_COUNT))
    steps[:, POSITION_COLUMNS] = rng.uniform(2, [8, 6], (step_count, 2))
    steps[:, [VX, VY]] = rng.normal(0, 1, (step_count, 2))
    steps[:, ZONE_COLUMN] = cdist(steps[:, POSITION_COLUMNS], ZONE_CENTERS).argmin(axis=1)
    steps[:, PREVIOUS_ZONE_COLUMN] = -1
    return steps


def test_zone_sequence_matches_matrix_kalman_filter():
    trajectory = build_timed_trajectory(0, [(0, 0), (9, 7), (1, 7)], pause_seconds=4)
    detections = sample_detections([trajectory], 5, noise_std_meters=0.05)
    state = np.array([detections.positions[0], [0, 0]])
    covariance = np.diag([kalman.MEASUREMENT_STD_METERS**2, kalman.INITIAL_VELOCITY_STD_MPS**2])
    transition = np.array([[1, 0.2], [0, 1]])
    zone = cdist(state[:1], ZONE_CENTERS).argmin()
    expected_steps = [(zone, 0, *state.ravel())]
    for time, position in zip(detections.times[1:], detections.positions[1:], strict=True):
        speed = np.hypot(*state[1])
        noise_density = kalman.BASE_PROCESS_NOISE + kalman.PROCESS_NOISE_PER_SPEED * speed
        process_noise = noise_density * np.array([[0.2**3 / 3, 0.02], [0.02, 0.2]])
        state = transition @ state
        covariance = transition @ covariance @ transition.T + process_noise
        gain = covariance[:, :1] / (covariance[0, 0] + kalman.MEASUREMENT_STD_METERS**2)
        state += gain * (position - state[0])
        covariance -= gain * covariance[0]
        nearest_zone = cdist(state[:1], ZONE_CENTERS).argmin()
        if nearest_zone != zone:
            old_center, new_center = ZONE_CENTERS[[zone, nearest_zone]]
            normal = (new_center - old_center) / np.hypot(*(new_center - old_center))
            if (state[0] - (old_center + new_center) / 2) @ normal > ZONE_HYSTERESIS_METERS:
                zone = nearest_zone
                expected_steps.append((zone, time, *state.ravel()))
    steps, _, (final_state,) = encode_detections(detections)
    assert len(expected_steps) > 8
    assert steps[:, [ZONE_COLUMN, ENTRY_TIME_COLUMN, X, Y, VX, VY]] == pytest.approx(
        np.array(expected_steps)
    )
    assert final_state[PATH_LENGTH_COLUMN] == pytest.approx(np.hypot(9, 7) + 8, rel=0.03)
    assert final_state[DISPLACEMENT_COLUMN] == pytest.approx(np.hypot(9, 7), abs=0.3)
    assert final_state[DURATION_COLUMN] == pytest.approx(18.8, abs=0.3)


@given(st.lists(st.floats(0, 45), max_size=6, unique=True), st.sampled_from([1, 5]))
def test_encoder_output_is_independent_of_batch_boundaries(split_times, fps):
    def sort_states(states):
        """Sort `states` by track and time, and drop the columns that depend on the batch."""
        order = np.lexsort(states.T[[SAMPLE_TIME_COLUMN, ENTRY_TIME_COLUMN, TRACK_ID_COLUMN]])
        return states[order, :SAMPLE_TIME_COLUMN]

    detections = sample_detections(generate_baseline_trajectories(20), fps, noise_std_meters=0.05)
    batched = encode_detections(detections, *sorted(split_times))
    for actual, expected in zip(batched, encode_detections(detections), strict=True):
        assert sort_states(actual) == pytest.approx(sort_states(expected))


def test_encoder_emits_one_step_and_one_sample_per_second_on_zone_border():
    neighbor = cdist(ZONE_CENTERS[:1], ZONE_CENTERS[1:]).argmin() + 1
    border = (ZONE_CENTERS[0] + ZONE_CENTERS[neighbor]) / 2
    trajectory = np.c_[[0, 600], [border, border]]
    snapshots = encode_detections(sample_detections([trajectory], 5, noise_std_meters=0.03))
    assert len(snapshots.steps) == 1
    assert snapshots.second_samples[:, SAMPLE_TIME_COLUMN].tolist() == list(range(601))


def test_encoder_starts_new_track_when_id_returns_after_timeout():
    detections = sample_detections(
        [build_timed_trajectory(0, [(0, 0), (5, 5)]), build_timed_trajectory(60, [(9, 0), (5, 5)])],
        5,
    )
    detections.track_ids[:] = 7
    origins = encode_detections(detections).final_states[:, zone_sequences.ORIGIN_COLUMNS]
    assert origins.round().tolist() == [[0, 0], [9, 0]]


def test_cast_rays_matches_ray_marching():
    steps = generate_steps(40)
    interval_seconds = 0.4
    cauchy_quantiles = np.tan(np.pi * ((np.arange(RAY_COUNT) + 0.5) / RAY_COUNT - 0.5))
    expected_counts = np.zeros((40, EXIT_COUNT))
    for hit_counts, step in zip(expected_counts, steps, strict=True):
        zone = int(step[ZONE_COLUMN])
        speed = np.hypot(step[VX], step[VY])
        neighbors = ZONE_CENTERS[LAYOUT.neighbors[zone]]
        midpoints = (neighbors + ZONE_CENTERS[zone]) / 2
        normals = (neighbors - ZONE_CENTERS[zone]) / cdist(neighbors, ZONE_CENTERS[[zone]])
        tangents = cauchy_quantiles * min(zone_exits.HEADING_NOISE_MPS / (speed + 0.05) / 2, 1)
        angles = np.arctan2(step[VY], step[VX]) + 2 * np.arctan(tangents)
        for angle, speed_factor in zip(angles, zone_exits._RAY_SPEED_FACTORS, strict=True):
            distances = np.arange(1, 4000) * interval_seconds * speed * speed_factor
            positions = step[POSITION_COLUMNS] + np.outer(distances, [np.cos(angle), np.sin(angle)])
            border_distances = ((positions[:, None] - midpoints) * normals).sum(axis=-1)
            is_outside = (border_distances > ZONE_HYSTERESIS_METERS).any(axis=1)
            end_index = is_outside.argmax() if is_outside.any() else -1
            hit_counts[cdist(positions[[end_index]], neighbors).argmin()] += 1
    actual_counts = (zone_exits.cast_rays(steps, LAYOUT, interval_seconds) - 0.01) * RAY_COUNT
    assert abs(actual_counts - expected_counts).sum() <= 4


def test_exit_likelihoods_match_scipy_student_t():
    steps = generate_steps(20)
    rng = np.random.default_rng(1)
    factors = rng.normal(size=(ZONE_COUNT, EXIT_COUNT, 4, 6))
    covariances = factors @ factors.swapaxes(2, 3)
    means = rng.normal(size=(ZONE_COUNT, EXIT_COUNT, 4))
    ray_fractions = np.ones((ZONE_COUNT, EXIT_COUNT))
    exit_model = zone_exits.ZoneExitModel(
        means, np.linalg.inv(covariances), -np.linalg.slogdet(covariances)[1] / 2, ray_fractions
    )
    likelihoods = exit_model.compute_likelihoods(steps, ray_fractions[:20], LAYOUT)
    expected = [
        [
            multivariate_t(mean, covariance, zone_exits.ENTRY_DEGREES_OF_FREEDOM).logpdf(features)
            for mean, covariance in zip(means[zone], covariances[zone], strict=True)
        ]
        for zone, features in zip(
            steps[:, ZONE_COLUMN].astype(int),
            zone_exits.compute_entry_features(steps, LAYOUT),
            strict=True,
        )
    ]
    # The likelihoods are unnormalized, so the log densities may differ by a constant.
    assert np.ptp(np.log(likelihoods) / zone_exits.ENTRY_EVIDENCE_WEIGHT - expected) < 1e-4


@given(st.integers(1, 20), st.integers(0, 99))
def test_route_inference_matches_bayes_rule(route_count, seed):
    steps = generate_steps(8, seed)
    zones = steps[:, ZONE_COLUMN].astype(int)
    steps[4:, PREVIOUS_ZONE_COLUMN] = LAYOUT.neighbors[zones[4:], 0]
    rng = np.random.default_rng(seed)

    def generate_table(*shape):
        """Return positive random float32 values."""
        return rng.uniform(0.1, 1, shape).astype(np.float32)

    probabilities, counts = generate_table(2, ZONE_COUNT, EXIT_COUNT + 1, route_count)
    origin_weights = generate_table(2, route_count)
    likelihoods = generate_table(8, EXIT_COUNT)
    moments = generate_table(ZONE_COUNT, EXIT_COUNT, 2, route_count) + np.float32([[0], [2]])
    tables = probabilities, counts, counts.sum(axis=1), origin_weights, moments
    exit_probabilities, posteriors, log_duration_moments = route_inference._infer_routes(
        steps, np.ones(8, int), likelihoods, LAYOUT.neighbor_ranks, tables
    )
    for i, (zone, previous) in enumerate(steps[:, [ZONE_COLUMN, PREVIOUS_ZONE_COLUMN]].astype(int)):
        previous_exit = LAYOUT.neighbor_ranks[previous, zone] if previous >= 0 else -1
        prior = origin_weights[1] * (
            counts[previous, previous_exit] if previous_exit >= 0 else counts[zone].sum(axis=0)
        )
        pooled = probabilities[zone, :-1, -1]
        evidence = np.r_[likelihoods[i] / np.average(likelihoods[i], weights=pooled), 1]
        joint = evidence[:, None] * probabilities[zone] * prior
        posterior = joint.sum(axis=0) / joint.sum()
        route_ratios = probabilities[zone, :-1] @ prior / pooled
        exit_weights = likelihoods[i] * pooled * route_ratios**route_inference.ROUTE_EVIDENCE_WEIGHT
        mean, mean_square = moments[zone, exit_probabilities[i].argmax()] @ posterior
        assert exit_probabilities[i] == pytest.approx(exit_weights / exit_weights.sum(), rel=1e-4)
        assert posteriors[i] == pytest.approx(posterior, rel=1e-4)
        assert log_duration_moments[i] == pytest.approx(
            [mean, np.sqrt(mean_square - mean**2)], rel=1e-4
        )


@given(st.integers(1, 399))
def test_moving_averages_are_exponential_and_reset_at_gap(split_index):
    people_counts = np.random.default_rng(split_index).poisson(1, (400, 3))
    extrapolated_counts = np.zeros((400, 3, len(DEAD_RECKONING_SECONDS)), np.int64)
    extractor = ZoneFeatureExtractor(3)
    extractor.extract_features(0, people_counts[:split_index], extrapolated_counts[:split_index])
    series = extractor.extract_features(
        split_index, people_counts[split_index:], extrapolated_counts[split_index:]
    )
    for feature_index, time_constant in enumerate(SMOOTHING_SECONDS, 1):
        expected = np.average(people_counts, axis=0, weights=np.exp(np.arange(400) / time_constant))
        assert series.features[-1, :, feature_index] == pytest.approx(expected, rel=1e-4)
    after_gap = extractor.extract_features(500, people_counts[:1], extrapolated_counts[:1])
    assert after_gap.history_row_count == 0
    assert after_gap.features[0, :, 3].tolist() == people_counts[0].tolist()


@given(st.floats(0.05, 0.95), st.integers(0, 99))
def test_histogram_quantile_matches_numpy_within_one_bin(level, seed):
    bins = HistogramBins(-4.0, 0.1, 80)
    values = np.random.default_rng(seed).normal(size=2000)
    counts = np.bincount(bins.find_indices(values), minlength=80).astype(np.float64)
    assert bins.compute_quantile(counts, level) == pytest.approx(
        np.quantile(values, level), abs=0.1
    )
