"""The self-organizing map, compared with SciPy and MiniSom."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from minisom import MiniSom
from scipy.spatial.distance import cdist

from floorflow_hub.analytics.behaviour import som


def generate_corridor_samples(sample_count, seed=0):
    """Return positions in two perpendicular corridors, 40 m and 20 m long."""
    rng = np.random.default_rng(seed)
    along = rng.uniform(0, 40, sample_count)
    across = rng.normal(0, 0.8, sample_count)
    is_in_long_corridor = np.arange(sample_count)[:, None] % 3 > 0
    return np.where(is_in_long_corridor, np.c_[along, across], np.c_[across, along / 2])


@given(st.integers(1, 300), st.integers(1, 40), st.integers(2, 30), st.integers(0, 99))
def test_find_nearest_nodes_matches_scipy(sample_count, node_count, dimension_count, seed):
    rng = np.random.default_rng(seed)
    samples = 4e6 + rng.random((sample_count, dimension_count))
    nodes = 4e6 + rng.random((node_count, dimension_count))
    distances = cdist(samples, nodes)
    nearest_distances = distances[np.arange(sample_count), som.find_nearest_nodes(samples, nodes)]
    assert nearest_distances == pytest.approx(distances.min(axis=1), abs=1e-3)


def test_lattice_is_hexagonal():
    degrees = np.bincount(som.build_lattice_edges(10, 10).ravel()).reshape(10, 10)
    assert set(degrees[1:-1, 1:-1].ravel()) == {6}


@pytest.mark.parametrize("dimension_count", [2, 40])
def test_train_map_fits_as_well_as_minisom_and_uses_every_node(dimension_count):
    projection = np.random.default_rng(1).normal(size=(2, dimension_count))
    samples = generate_corridor_samples(20_000) @ projection
    reference = MiniSom(10, 10, dimension_count, sigma=0.7, topology="hexagonal", random_seed=0)
    reference.random_weights_init(samples)
    reference.train_random(samples, 20_000)
    nodes = som.train_map(samples, 10, 10)
    assert som.compute_quantization_error(samples, nodes) <= reference.quantization_error(samples)
    assert len(set(som.find_nearest_nodes(samples, nodes))) == 100


def test_train_map_preserves_topology_of_uniform_samples():
    samples = np.random.default_rng(0).uniform(0, [30, 20], (5000, 2))
    nearest_pairs = np.argsort(cdist(samples, som.train_map(samples, 8, 12)), axis=1)[:, :2]
    edges = {tuple(edge) for edge in som.build_lattice_edges(8, 12).tolist()}
    assert np.mean([tuple(sorted(pair)) in edges for pair in nearest_pairs]) > 0.9


def test_train_map_applies_weights_far_from_origin():
    samples = generate_corridor_samples(3000)
    is_weighted = samples[:, 0] > 20
    nodes = som.train_map(samples + 5e6, 6, 6, weights=is_weighted.astype(float)) - 5e6
    assert nodes[:, 0].min() > 20
    assert som.compute_quantization_error(samples[is_weighted], nodes) < 0.6


@pytest.mark.parametrize("samples", [np.ones((1, 2)), np.zeros((50, 9)), np.eye(2)])
def test_train_map_fits_exactly_with_fewer_distinct_samples_than_nodes(samples):
    assert som.compute_quantization_error(samples, som.train_map(samples, 4, 4)) < 1e-3
