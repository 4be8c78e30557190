"""A hexagonal self-organizing map, trained by Kohonen's batch rule (the paper's section 3.1)."""

import numpy as np

from floorflow_common.array_types import Float32Array, Float64Array, FloatArray, Int64Array
from floorflow_common.jit import jit_kernel, jit_reduction_kernel

# Training has three phases. Ordering needs only a few samples, and later epochs need more.
# 1. Ordering: each epoch's neighborhood radius, as a fraction of the lattice's longer side.
ORDERING_RADIUS_FRACTIONS = (0.3, 0.22, 0.16)
ORDERING_SAMPLES_PER_NODE = 2
MIN_ORDERING_RADIUS = 1.2  # In lattice edges.
# 2. Tuning: each epoch's (neighborhood radius in lattice edges, samples per node).
TUNING_SCHEDULE = ((1.2, 3), (0.9, 3), (0.7, 4), (0.55, 4), (0.45, 5), (0.35, 6))
# 3. Fitting, without a neighborhood. Samples with more dimensions cost more, so fewer are drawn.
FITTING_SAMPLES_PER_NODE = (20, 20, 30, 30, 40, 40, 60, 80, 120)
MAX_FULLY_SAMPLED_DIMENSION_COUNT = 28
MIN_FITTING_SAMPLE_FRACTION = 0.28
MIN_NODE_ERROR_RATIO = 0.15  # Of the mean total error of a node. A node with less is relocated.
# Keeps every neighborhood weight a normal float32, so a node without samples follows the nearest.
MAX_NEIGHBORHOOD_EXPONENT = 40
BLOCK_SAMPLE_COUNT = 128  # The distances for one block fit in the CPU cache.


def build_lattice(row_count: int, column_count: int) -> Float64Array:
    """Return the lattice position of each node, shape (node, 2). Neighbors are 1 apart."""
    rows, columns = np.divmod(np.arange(row_count * column_count), column_count)
    return np.c_[columns + rows % 2 / 2, rows * 3**0.5 / 2]


def build_lattice_edges(row_count: int, column_count: int) -> Int64Array:
    """Return the index pairs of neighboring nodes, shape (edge, 2)."""
    return np.argwhere(
        np.triu(_compute_squared_distances(build_lattice(row_count, column_count)) < 1.1, 1)
    )


def train_map(
    samples: FloatArray, row_count: int, column_count: int, weights: Float64Array | None = None
) -> Float64Array:
    """Return the trained nodes in row-major order, shape (node, dimension). It is deterministic.

    `samples`, shape (n, dimension), are drawn in proportion to `weights`.
    """
    lattice = build_lattice(row_count, column_count)
    ordering_schedule = [
        (
            max(fraction * max(row_count, column_count), MIN_ORDERING_RADIUS),
            ORDERING_SAMPLES_PER_NODE,
        )
        for fraction in ORDERING_RADIUS_FRACTIONS
    ]
    radii, samples_per_node = np.array([*ordering_schedule, *TUNING_SCHEDULE]).T
    fitting_samples_per_node = np.multiply(
        FITTING_SAMPLES_PER_NODE,
        np.clip(
            MAX_FULLY_SAMPLED_DIMENSION_COUNT / samples.shape[1], MIN_FITTING_SAMPLE_FRACTION, 1
        ),
    )
    epoch_ends = np.cumsum(
        np.r_[samples_per_node, fitting_samples_per_node].astype(np.int64) * len(lattice)
    )
    # A golden-ratio low-discrepancy sequence spreads each epoch's draws evenly over the samples,
    # however they are sorted.
    quantiles = np.arange(epoch_ends[-1]) * (5**0.5 - 1) / 2
    quantiles -= np.floor(quantiles)
    if weights is None:
        sample_indices = (quantiles * len(samples)).astype(np.int64)
    else:
        cumulative_weights = np.cumsum(weights, dtype=float)
        sample_indices = np.searchsorted(
            cumulative_weights, quantiles * cumulative_weights[-1], "right"
        )
    ordering_samples = np.asarray(
        samples[sample_indices[: epoch_ends[len(ordering_schedule) - 1]]], float
    )
    mean = ordering_samples.mean(axis=0)
    nodes = _initialize_nodes(ordering_samples - mean, lattice).astype(np.float32)
    exponents = _compute_squared_distances(lattice) / (2 * radii**2)[:, None, None]
    neighborhoods = np.exp(-np.minimum(exponents, MAX_NEIGHBORHOOD_EXPONENT), dtype=np.float32)
    _run_epochs(
        np.ascontiguousarray(samples, float), mean, sample_indices, epoch_ends, neighborhoods, nodes
    )
    return mean + nodes


def find_nearest_nodes(samples: FloatArray, nodes: Float64Array) -> Int64Array:
    """Return the index of each sample's best-matching unit."""
    mean = nodes.mean(axis=0)  # Centering preserves the precision of large coordinates in float32.
    return _find_best_matching_units(
        np.ascontiguousarray(samples - mean, np.float32),
        np.ascontiguousarray(nodes - mean, np.float32),
    )


def compute_quantization_error(
    samples: FloatArray, nodes: Float64Array, weights: Float64Array | None = None
) -> float:
    """Return the weighted mean distance from a sample to its nearest node."""
    distances = np.linalg.norm(samples - nodes[find_nearest_nodes(samples, nodes)], axis=1)
    return float(np.average(distances, weights=weights))


def _compute_squared_distances(lattice: Float64Array) -> Float32Array:
    """Return the squared distances between lattice positions, shape (node, node)."""
    x, y = lattice.T.astype(np.float32)
    return (x[:, None] - x) ** 2 + (y[:, None] - y) ** 2


def _initialize_nodes(centered_samples: Float64Array, lattice: Float64Array) -> Float64Array:
    """Map the lattice onto the samples' first two principal axes, found by subspace iteration."""
    extreme_indices = np.argsort(np.einsum("ij,ij->i", centered_samples, centered_samples))[-2:]
    axes = centered_samples[extreme_indices].T + np.eye(centered_samples.shape[1], 2)
    for _ in range(4):
        axes = np.linalg.qr(centered_samples.T @ (centered_samples @ axes))[0]
    coordinates = (lattice - lattice.mean(axis=0)) / lattice.std(axis=0).clip(1e-9)
    coordinates = coordinates[:, np.argsort(-np.ptp(lattice, axis=0))]  # The longer side first.
    return coordinates * (centered_samples @ axes).std(axis=0) @ axes.T


@jit_reduction_kernel
def _run_epochs(
    samples: Float64Array,
    mean: Float64Array,
    sample_indices: Int64Array,
    epoch_ends: Int64Array,
    neighborhoods: Float32Array,
    nodes: Float32Array,
) -> None:
    """Train `nodes`, which are relative to `mean`, in place.

    `epoch_ends` splits `sample_indices` into epochs. The first ones apply the batch rule with
    `neighborhoods`, shape (epoch, node, node). The rest are k-medians steps.
    """
    dimension_count = len(mean)
    block = np.empty((BLOCK_SAMPLE_COUNT, dimension_count), np.float32)
    for epoch in range(len(epoch_ends)):
        weighted_sums = np.zeros(nodes.shape, np.float32)
        weight_totals = np.zeros(len(nodes), np.float32)
        node_errors = np.zeros(len(nodes))
        epsilon = np.float32(0.03 * np.sqrt((nodes**2).mean() * dimension_count) + 1e-9)
        for block_start in range(
            epoch_ends[epoch - 1] if epoch else 0, epoch_ends[epoch], BLOCK_SAMPLE_COUNT
        ):
            block_size = min(BLOCK_SAMPLE_COUNT, epoch_ends[epoch] - block_start)
            for i in range(block_size):
                for j in range(dimension_count):
                    block[i, j] = samples[sample_indices[block_start + i], j] - mean[j]
            for i, node in enumerate(_find_best_matching_units(block[:block_size], nodes)):
                weight = np.float32(1)
                if epoch >= len(neighborhoods):
                    # Weiszfeld's step to the geometric median, which minimizes quantization error.
                    squared_distance = np.float32(0)
                    for j in range(dimension_count):
                        squared_distance += (block[i, j] - nodes[node, j]) ** 2
                    node_errors[node] += np.sqrt(squared_distance)
                    weight = np.float32(1) / (np.sqrt(squared_distance) + epsilon)
                weight_totals[node] += weight
                for j in range(dimension_count):
                    weighted_sums[node, j] += weight * block[i, j]
        if epoch < len(neighborhoods):
            nodes[:] = (neighborhoods[epoch] @ weighted_sums) / (
                neighborhoods[epoch] @ weight_totals
            ).reshape(-1, 1)
            continue
        for node in range(len(nodes)):
            if weight_totals[node]:
                for j in range(dimension_count):
                    nodes[node, j] = weighted_sums[node, j] / weight_totals[node]
        if epoch < len(epoch_ends) - 2:
            _relocate_idle_nodes(nodes, node_errors, neighborhoods[-1])


@jit_kernel
def _relocate_idle_nodes(
    nodes: Float32Array, node_errors: Float64Array, neighborhood: Float32Array
) -> None:
    """Move each node with little total error next to a lattice neighbor with much, in place.

    A node that ordering left between two corridors would otherwise be an empty zone.
    """
    min_error = MIN_NODE_ERROR_RATIO * node_errors.mean()
    for node in range(len(nodes)):
        if node_errors[node] < min_error:
            proximity = np.sqrt(np.sqrt(neighborhood[node])) * (np.arange(len(nodes)) != node)
            target = np.argmax(node_errors * proximity)
            for j in range(nodes.shape[1]):
                nodes[node, j] = nodes[target, j] + 0.1 * (nodes[node, j] - nodes[target, j])
            node_errors[node] = node_errors[target] = node_errors[target] / 2


@jit_kernel
def _find_best_matching_units(samples: Float32Array, nodes: Float32Array) -> Int64Array:
    """Return the node w nearest to each sample x, which maximizes dot(w, x) - |w|**2 / 2."""
    best_nodes = np.zeros(len(samples), np.int64)
    half_squared_norms = (nodes * nodes).sum(axis=1) / np.float32(2)
    for block_start in range(0, len(samples), BLOCK_SAMPLE_COUNT):
        dot_products = nodes @ samples[block_start : block_start + BLOCK_SAMPLE_COUNT].T
        block_size = dot_products.shape[1]
        max_scores = np.full(block_size, -np.inf, np.float32)
        block_best_nodes = np.zeros(block_size, np.int32)
        for node in range(len(nodes)):
            for i in range(block_size):
                score = dot_products[node, i] - half_squared_norms[node]
                block_best_nodes[i] = node if score > max_scores[i] else block_best_nodes[i]
                max_scores[i] = max(score, max_scores[i])
        best_nodes[block_start : block_start + block_size] = block_best_nodes
    return best_nodes
