"""Clustering of regular maps into patterns: over-segment, merge, split, remove transient states.

Only distributions (maps divided by their mass) are compared, so a busy and a slow hour in the same
lanes are one pattern. The paper merges by subspace inclusion, which also merges a pattern into any
whose lanes include its own. Here two clusters are merged unless a gap separates their maps.

Throughout, `rows` holds period indices, and `labels` holds a cluster from 0 for each of them.
"""

from functools import cache

import numpy as np
import scipy
from scipy import sparse

from floorflow_common.array_types import BoolArray, Float32Array, Float64Array, Int64Array

from .occupancy_matrix import OccupancyMatrix, compute_time_adjacency, split_into_blocks
from .spectral import LaplacianSpectrum
from .subspaces import subsample_evenly

MIN_CLUSTER_SIZE = 4
MAX_SPLIT_ROUND_COUNT = 4
MAX_SAMPLE_SIZE = 150  # Maps of each cluster that a merge test uses.
MERGE_NEIGHBOR_COUNT = 3

# Separation is the difference of two medians over the sum of the standard deviations.
MIN_SEPARATION = 2.4  # The two halves of one uniform distribution have 1.6.
MIN_SAME_LANE_SEPARATION = 4.0  # Higher, so that a long and a short queue are not split readily.
# Squared Hellinger distances between mean distributions.
MIN_CLUSTER_DISTANCE = 0.02  # About 4% of people rerouted.
MIN_SMALL_CLUSTER_DISTANCE = 0.5
EXCLUSIVE_CELL_RATIO = 8  # A cell is exclusive to a distribution that exceeds others this much.

MIN_SELF_TRANSITION_FRACTION = 0.6  # A cluster that follows itself less often is transient.


def cluster_maps(
    occupancy: OccupancyMatrix,
    rows: Int64Array,
    coefficients: sparse.csr_array,
    exclusion_seconds: float,
) -> Int64Array:
    """Return a pattern label from 0 for each of `rows`, which must all observe the same cells.

    Maps of a transition or of too small a cluster get -1, and contribute to no pattern.
    """
    if len(rows) < 2 * MIN_CLUSTER_SIZE:
        return np.zeros(len(rows), int)
    spectrum = LaplacianSpectrum(coefficients, rows)
    labels = spectrum.assign_clusters(
        min(2 * spectrum.cluster_count + 12, len(rows) // MIN_CLUSTER_SIZE)
    )
    labels = _refine_labels(occupancy, rows, _merge_clusters(occupancy, rows, labels))
    for _ in range(MAX_SPLIT_ROUND_COUNT):
        split_labels = _split_clusters(occupancy, rows, labels)
        if split_labels.max() == labels.max():
            break
        labels = _refine_labels(occupancy, rows, split_labels)
    labels = _refine_labels(occupancy, rows, _merge_clusters(occupancy, rows, labels))
    if occupancy.times is not None:
        means = compute_mean_maps(occupancy, rows, labels)
        labels = _resolve_transient_states(labels, means, occupancy.times[rows], exclusion_seconds)
    kept_labels, sizes = np.unique(labels[labels >= 0], return_counts=True)
    kept_labels = kept_labels[sizes >= min(MIN_CLUSTER_SIZE, int(sizes.max()))]
    return np.where(np.isin(labels, kept_labels), np.searchsorted(kept_labels, labels), -1)


def compute_mean_maps(
    occupancy: OccupancyMatrix, rows: Int64Array, labels: Int64Array
) -> Float64Array:
    """Return each cluster's mean map, shape (clusters, cells), with 0 for unobserved cells."""
    means = [
        occupancy.compute_mean_map(rows[labels == i]) for i in range(labels.max(initial=-1) + 1)
    ]
    return np.nan_to_num(np.reshape(means, (len(means), occupancy.values.shape[1])))


def assign_clusters(
    occupancy: OccupancyMatrix, rows: Int64Array, means: Float64Array
) -> Int64Array:
    """Label each map with the mean of maximum multinomial likelihood on its observed cells."""
    distributions = means / means.sum(axis=1, keepdims=True)
    # Smoothing with all patterns and a uniform term, so that one stray person is not decisive.
    distributions += 0.01 * distributions.mean(axis=0) + 0.01 / distributions.shape[1]
    log_probabilities = np.log(distributions).T.astype(np.float32)
    log_normalizers = np.log(occupancy.cell_masks @ distributions.T)
    labels = [np.empty(0, int)]
    for block in split_into_blocks(rows):
        maps = occupancy.values[block]
        log_likelihoods = (
            maps @ log_probabilities
            - maps.sum(axis=1, keepdims=True) * log_normalizers[occupancy.mask_indices[block]]
        )
        labels.append(log_likelihoods.argmax(axis=1))
    return np.concatenate(labels)


def _refine_labels(occupancy: OccupancyMatrix, rows: Int64Array, labels: Int64Array) -> Int64Array:
    """Run two iterations of hard expectation-maximization, dropping clusters that become empty."""
    for _ in range(2):
        labels = assign_clusters(occupancy, rows, compute_mean_maps(occupancy, rows, labels))
        labels = np.unique(labels, return_inverse=True)[1]
    return labels


def _normalize_maps(occupancy: OccupancyMatrix, rows: Int64Array) -> Float32Array:
    """Return the maps of `rows`, each divided by its mass."""
    maps = occupancy.values[rows].astype(np.float32)
    return maps / maps.sum(axis=1, keepdims=True)


def _split_clusters(occupancy: OccupancyMatrix, rows: Int64Array, labels: Int64Array) -> Int64Array:
    """Split in two each cluster that has a gap along one of its first three principal components.

    The affinity graph misses such a gap when one pattern's lanes include another's, since the
    maps of each then have weight in the fits of the other's.
    """
    split_labels = labels.copy()
    for label in range(labels.max() + 1):
        members = rows[labels == label]
        if len(members) < 2 * MIN_CLUSTER_SIZE:
            continue
        sample = subsample_evenly(members, 3 * MAX_SAMPLE_SIZE)
        distributions = _normalize_maps(occupancy, sample)
        mean = distributions.mean(axis=0)
        deviations = (distributions - mean) / np.sqrt(mean + 0.1 * mean.mean())
        for component in np.linalg.eigh(deviations @ deviations.T)[1][:, :-4:-1].T:
            sample_sides = _refine_labels(occupancy, sample, _compute_two_means_labels(component))
            if _are_clusters_separated(
                distributions[sample_sides == 0], distributions[sample_sides == 1]
            ):
                sides = assign_clusters(
                    occupancy, members, compute_mean_maps(occupancy, sample, sample_sides)
                )
                split_labels[np.flatnonzero(labels == label)[sides == 1]] = split_labels.max() + 1
                break
    return split_labels


def _compute_two_means_labels(values: Float32Array) -> Int64Array:
    """Label `values`, which must sum to zero, 0 or 1 by exact one-dimensional 2-means."""
    sorted_values = np.sort(values)
    lower_counts = np.arange(1, len(values))
    between_variance = np.cumsum(sorted_values)[:-1] ** 2 / (lower_counts * lower_counts[::-1])
    return (values > sorted_values[between_variance.argmax()]).astype(int)


def _merge_clusters(occupancy: OccupancyMatrix, rows: Int64Array, labels: Int64Array) -> Int64Array:
    """Repeatedly merge the closest pair of neighboring clusters that no gap separates."""
    # A merged cluster gets a new id, so the caches below stay valid.
    members = {i: np.flatnonzero(labels == i) for i in range(labels.max() + 1)}

    @cache
    def sample_distributions(cluster_id: int) -> Float32Array:
        sample = subsample_evenly(members[cluster_id], MAX_SAMPLE_SIZE)
        return _normalize_maps(occupancy, rows[sample])

    @cache
    def compute_sqrt_mean(cluster_id: int) -> Float32Array:
        return np.sqrt(sample_distributions(cluster_id).mean(axis=0))

    @cache
    def is_pair_separated(id_a: int, id_b: int) -> bool:
        return _are_clusters_separated(sample_distributions(id_a), sample_distributions(id_b))

    while len(members) > 1:
        ids = list(members)
        sqrt_means = np.array([compute_sqrt_mean(cluster_id) for cluster_id in ids])
        # Squared Hellinger distances. The diagonal term excludes self-pairs.
        distances = 1 - sqrt_means @ sqrt_means.T + 2 * np.eye(len(ids))
        neighbors = np.argsort(distances, axis=1)[:, : min(MERGE_NEIGHBOR_COUNT, len(ids) - 1)]
        pairs = sorted(
            (distances[i, j], *sorted((i, j))) for i, row in enumerate(neighbors) for j in row
        )
        for _, i, j in pairs:
            if not is_pair_separated(ids[i], ids[j]):
                members[max(ids) + 1] = np.r_[members.pop(ids[i]), members.pop(ids[j])]
                break
        else:
            break
    merged_labels = np.empty(len(rows), int)
    for label, indices in enumerate(members.values()):
        merged_labels[indices] = label
    return merged_labels


def _are_clusters_separated(cluster_a: Float32Array, cluster_b: Float32Array) -> bool:
    """Return whether a gap separates two sets of distributions, each of shape (maps, cells)."""
    min_size = min(len(cluster_a), len(cluster_b))
    if not min_size:
        return False
    means = np.array([cluster_a.mean(axis=0), cluster_b.mean(axis=0)])
    distance = 1 - np.sqrt(means.prod(axis=0)).sum()
    if min_size < MIN_CLUSTER_SIZE:
        # Too few maps to show a gap, but they may still merge with clusters adjacent in time.
        return bool(min_size > 1 and distance > MIN_SMALL_CLUSTER_DISTANCE)
    if distance < MIN_CLUSTER_DISTANCE:
        return False
    quantiles = [0.1, 0.5, 0.9]
    low_a, median_a, high_a = np.quantile(_score_membership(cluster_a, cluster_b), quantiles)
    low_b, median_b, high_b = np.quantile(-_score_membership(cluster_b, cluster_a), quantiles)
    # The interdecile range of a normal distribution is 2.56 standard deviations.
    std_sum = (high_a - low_a + high_b - low_b) / 2.56
    exclusive_mass = (means * (means > EXCLUSIVE_CELL_RATIO * means[::-1])).sum(axis=1).max()
    threshold = (
        MIN_SEPARATION if exclusive_mass > MIN_CLUSTER_DISTANCE else MIN_SAME_LANE_SEPARATION
    )
    return bool(median_a - median_b > (threshold + 3 / min_size) * std_sum)


def _score_membership(cluster: Float32Array, other: Float32Array) -> Float32Array:
    """Score each map of `cluster` from -1 (like `other`) to 1 (like the rest of `cluster`).

    The cluster's mean is leave-one-out: with a thousand cells, any mean that includes a map is
    distinguishable from any that does not.
    """
    own_means = (cluster.sum(axis=0) - cluster) / (len(cluster) - 1)
    other_mean = other.mean(axis=0)
    return (cluster * (own_means - other_mean) / (own_means + other_mean + np.float32(1e-9))).sum(
        axis=1
    )


def _resolve_transient_states(
    labels: Int64Array, means: Float64Array, times: Float64Array, exclusion_seconds: float
) -> Int64Array:
    """Merge transient clusters that follow each other, and relabel transitions as -1.

    Period boundaries cut a cleaner's round into slices, and a queue drains for one period after
    its barriers move. Each gives a compact, recurring cluster that is not a pattern of its own.
    A cluster that lies entirely within `exclusion_seconds` has not recurred, and also gets -1.
    The largest cluster is always kept.
    """
    order, is_adjacent = compute_time_adjacency(times)
    sequence = labels[order]
    sizes = np.bincount(labels)
    transitions = np.zeros((len(means), len(means)))
    np.add.at(transitions, (sequence[:-1][is_adjacent], sequence[1:][is_adjacent]), 1)
    is_transient = np.diag(transitions) < MIN_SELF_TRANSITION_FRACTION * sizes
    # If over a quarter of the maps would be transient, short patterns are normal at this site.
    is_transient &= sizes[is_transient].sum() <= 0.25 * len(labels)
    np.fill_diagonal(transitions, 0)
    is_frequent = (transitions > 0.4 * transitions.sum(axis=1, keepdims=True)) | (
        transitions > 0.4 * transitions.sum(axis=0)
    )
    components = scipy.sparse.csgraph.connected_components(
        is_frequent & np.outer(is_transient, is_transient)
    )[1]

    is_dropped = (
        is_transient
        & _is_transition_state(sequence, len(means))
        & _is_covered_by_maps(means, means[~is_transient])
    )
    is_dropped |= [
        np.ptp(times[components[labels] == component]) <= exclusion_seconds
        for component in components
    ]
    is_dropped[sizes.argmax()] = False
    new_labels = np.full(len(means), -1)
    new_labels[~is_dropped] = np.unique(components[~is_dropped], return_inverse=True)[1]
    return new_labels[labels]


def _is_transition_state(sequence: Int64Array, cluster_count: int) -> BoolArray:
    """Return whether most runs of each cluster in `sequence` lie between two different clusters."""
    runs = sequence[np.r_[True, np.diff(sequence) != 0]]
    transition_counts = np.bincount(runs[1:-1], runs[:-2] != runs[2:], cluster_count)
    return transition_counts > 0.5 * np.bincount(runs[1:-1], minlength=cluster_count)


def _is_covered_by_maps(means: Float64Array, other_means: Float64Array) -> BoolArray:
    """Return whether each mean has under 10% of its mass in cells that `other_means` barely use."""
    distributions, others = (
        maps / maps.sum(axis=1, keepdims=True) for maps in (means, other_means)
    )
    is_exclusive = distributions > EXCLUSIVE_CELL_RATIO * others.max(axis=0, initial=0)
    return (distributions * is_exclusive).sum(axis=1) < 0.1
