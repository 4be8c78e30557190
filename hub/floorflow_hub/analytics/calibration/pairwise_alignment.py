"""The rigid transform between two cameras, by RANSAC and ICP on their simultaneous detections.

Positions are complex numbers in meters, so a transform is `rotation * position + translation`.
It maps the source camera's floor frame to the target camera's.
"""

from typing import NamedTuple

import numpy as np
import scipy

from floorflow_common.array_types import BoolArray, Complex128Array, Float64Array, Int64Array
from floorflow_common.jit import jit_kernel
from floorflow_common.protocol import VIEW_CELL_METERS, VIEW_SIDE_CELLS

from .trajectories import CameraTrajectories

MAX_INLIER_METERS = 0.3  # Two cameras' positions within this distance are the same person.
ICP_MAX_DISTANCES_METERS = (0.7, 0.5, 0.4, *[MAX_INLIER_METERS] * 3)  # One for each iteration.
MIN_INLIER_COUNT = 3
MAX_HYPOTHESIS_COUNT = 1500
MAX_SCORING_SAMPLE_COUNT = 400
MAX_CANDIDATE_COUNT = 8  # The best hypotheses, which are refined on a larger sample.
MAX_REFINEMENT_SAMPLE_COUNT = 2000
MIN_DISPLACEMENT_METERS = 0.5  # A shorter displacement has no reliable direction.
MAX_DISPLACEMENT_ERROR_METERS = 0.2
OUTLIER_PENALTY = 0.5  # For each position in the overlap that only the source camera has.
MIN_ALTERNATIVE_ERROR_METERS = 0.6  # On the best transform's inliers, for another to be distinct.


class RigidTransform(NamedTuple):
    """A rotation about the origin, as a unit complex number, followed by a translation."""

    rotation: complex
    translation: complex

    def __call__(self, positions: Complex128Array) -> Complex128Array:
        return self.rotation * positions + self.translation

    def compute_inverse(self) -> RigidTransform:
        """Return the transform that undoes this one."""
        return RigidTransform(1 / self.rotation, -self.translation / self.rotation)

    def compose_transform(self, other: RigidTransform) -> RigidTransform:
        """Return the transform that applies `other` and then this one."""
        return RigidTransform(
            self.rotation * other.rotation, self.rotation * other.translation + self.translation
        )


class PairAlignment(NamedTuple):
    """The inlier correspondences between two cameras, each in its own camera's floor frame."""

    source_positions: Complex128Array
    target_positions: Complex128Array
    inlier_fraction: float  # Of the source camera's positions in the overlap.
    track_count: int = 0  # The source camera's tracks that have an inlier.
    ambiguity_ratio: float = 0.0  # The best distinct transform's score divided by this one's.

    @property
    def transform(self) -> RigidTransform:
        """The least-squares fit to the inliers, which is recomputed on each access."""
        return fit_rigid_transform(self.source_positions, self.target_positions)


def fit_rigid_transform(sources: Complex128Array, targets: Complex128Array) -> RigidTransform:
    """Return the least-squares transform from `sources` to `targets` (orthogonal Procrustes)."""
    covariance = np.vdot(sources - sources.mean(), targets - targets.mean())
    rotation = complex(covariance / abs(covariance)) if covariance else 1
    return RigidTransform(rotation, complex(targets.mean() - rotation * sources.mean()))


def find_alignment(
    source: CameraTrajectories, target: CameraTrajectories, rng: np.random.Generator
) -> PairAlignment | None:
    """Align two cameras without an initial estimate. Return None if no transform fits.

    RANSAC hypotheses are scored on a sample of the positions, and the best are refined by ICP.
    """
    hypotheses = _generate_hypotheses(source, target, rng)
    if not len(hypotheses):
        return None
    scoring_sample = source.sample_rows(MAX_SCORING_SAMPLE_COUNT, rng)
    scores = _score_hypotheses(
        hypotheses,
        scoring_sample.ticks,
        scoring_sample.positions,
        target.ticks,
        target.positions,
        _erode_visibility_mask(target),
    )
    refinement_sample = source.sample_rows(MAX_REFINEMENT_SAMPLE_COUNT, rng)
    alignments = [
        refine_alignment(refinement_sample, target, RigidTransform(*hypothesis))
        for hypothesis in hypotheses[np.argsort(-scores)[:MAX_CANDIDATE_COUNT]]
    ]
    candidates = sorted(
        (alignment for alignment in alignments if len(alignment.source_positions)),
        key=_score_alignment,
    )
    if not candidates or _score_alignment(candidates[-1]) <= 0:
        return None
    best = candidates[-1]
    alternative_scores = [
        _score_alignment(candidate)
        for candidate in candidates
        if abs(candidate.transform(best.source_positions) - best.target_positions).mean()
        > MIN_ALTERNATIVE_ERROR_METERS
    ]
    return refine_alignment(source, target, best.transform)._replace(
        ambiguity_ratio=max(alternative_scores, default=0) / _score_alignment(best)
    )


def refine_alignment(
    source: CameraTrajectories, target: CameraTrajectories, transform: RigidTransform
) -> PairAlignment:
    """Refine `transform` by iterative closest point (ICP), matching only within each tick.

    The result is empty if any iteration has fewer than `MIN_INLIER_COUNT` inliers.
    """
    for max_distance in ICP_MAX_DISTANCES_METERS:
        nearest_indices, distances = _find_nearest_neighbors(
            source.ticks, transform(source.positions), target.ticks, target.positions
        )
        is_inlier = distances < max_distance
        if is_inlier.sum() < MIN_INLIER_COUNT:
            return PairAlignment(source.positions[:0], target.positions[:0], 0)
        inliers = source.positions[is_inlier], target.positions[nearest_indices[is_inlier]]
        transform = fit_rigid_transform(*inliers)
    is_in_overlap = is_inlier | compute_overlap_mask(source, target, transform)
    return PairAlignment(
        *inliers,
        float(is_inlier.sum() / is_in_overlap.sum()),
        len(np.unique(source.track_ids[is_inlier])),
    )


def compute_overlap_mask(
    source: CameraTrajectories, target: CameraTrajectories, transform: RigidTransform
) -> BoolArray:
    """Return whether the target camera should also have detected each source position."""
    return _is_in_view(
        _erode_visibility_mask(target), transform(source.positions)
    ) & target.is_observed_at(source.ticks)


def _score_alignment(alignment: PairAlignment) -> float:
    """Return the sum of a quadratic score for each inlier, minus a penalty for each outlier."""
    errors = abs(alignment.transform(alignment.source_positions) - alignment.target_positions)
    return float(
        (1 - (errors / MAX_INLIER_METERS) ** 2).sum()
        - OUTLIER_PENALTY * len(errors) * (1 / alignment.inlier_fraction - 1)
    )


def _erode_visibility_mask(trajectories: CameraTrajectories) -> BoolArray:
    """Return the visibility mask without its border, where about half of the people are missed."""
    return scipy.ndimage.binary_erosion(trajectories.visibility_mask)


def _generate_hypotheses(
    source: CameraTrajectories, target: CameraTrajectories, rng: np.random.Generator
) -> Complex128Array:
    """Return rows of (rotation, translation), shape (n, 2).

    Each maps a random source displacement onto a target one of similar length at the same tick.
    """
    source = source[abs(source.displacements) > MIN_DISPLACEMENT_METERS]
    target = target[abs(target.displacements) > MIN_DISPLACEMENT_METERS]
    if not (len(source.ticks) and len(target.ticks)):
        return np.empty((0, 2), complex)
    # Oversample, since many draws have no match.
    source = source[rng.integers(len(source.ticks), size=4 * MAX_HYPOTHESIS_COUNT)]
    starts = np.searchsorted(target.ticks, source.ticks)
    ends = np.searchsorted(target.ticks, source.ticks, "right")
    source = source[ends > starts]
    target = target[rng.integers(starts[ends > starts], ends[ends > starts])]
    rows = np.flatnonzero(
        abs(abs(source.displacements) - abs(target.displacements)) < MAX_DISPLACEMENT_ERROR_METERS
    )[:MAX_HYPOTHESIS_COUNT]
    rotations = np.exp(1j * np.angle(target.displacements[rows] / source.displacements[rows]))
    return np.c_[rotations, target.positions[rows] - rotations * source.positions[rows]]


@jit_kernel
def _find_nearest_neighbors(
    ticks: Int64Array,
    positions: Complex128Array,
    target_ticks: Int64Array,
    target_positions: Complex128Array,
) -> tuple[Int64Array, Float64Array]:
    """Return the index of the nearest target at each position's tick, and the distance to it.

    `target_ticks` must be sorted. The distance is infinite if the tick has no target.
    """
    nearest_indices = np.zeros(len(ticks), np.int64)
    min_squared_distances = np.full(len(ticks), np.inf)
    tick_start = 0
    for i in range(len(ticks)):
        if i == 0 or ticks[i] != ticks[i - 1]:
            tick_start = int(np.searchsorted(target_ticks, ticks[i]))
        for j in range(tick_start, len(target_positions)):
            if target_ticks[j] != ticks[i]:
                break
            offset = target_positions[j] - positions[i]
            squared_distance = offset.real * offset.real + offset.imag * offset.imag
            if squared_distance < min_squared_distances[i]:
                nearest_indices[i], min_squared_distances[i] = j, squared_distance
    return nearest_indices, np.sqrt(min_squared_distances)


@jit_kernel
def _is_in_view(visibility_mask: BoolArray, positions: Complex128Array) -> BoolArray:
    """Return whether each position, in the camera's floor frame, is in a visible cell."""
    is_visible = np.zeros(len(positions), np.bool_)
    for i, position in enumerate(positions):
        column = position.real / VIEW_CELL_METERS + VIEW_SIDE_CELLS / 2
        row = position.imag / VIEW_CELL_METERS + VIEW_SIDE_CELLS / 2
        is_visible[i] = (
            0 <= column < VIEW_SIDE_CELLS
            and 0 <= row < VIEW_SIDE_CELLS
            and visibility_mask[int(row), int(column)]
        )
    return is_visible


@jit_kernel
def _score_hypotheses(
    hypotheses: Complex128Array,
    ticks: Int64Array,
    positions: Complex128Array,
    target_ticks: Int64Array,
    target_positions: Complex128Array,
    target_visibility_mask: BoolArray,
) -> Float64Array:
    """Return each hypothesis's truncated quadratic score over the positions in the overlap.

    The tolerance is wider than an inlier's, since a hypothesis is accurate only near the
    displacement that generated it.
    """
    scores = np.empty(len(hypotheses))
    for i in range(len(hypotheses)):
        transformed = hypotheses[i, 0] * positions + hypotheses[i, 1]
        is_visible = _is_in_view(target_visibility_mask, transformed)
        distances = _find_nearest_neighbors(
            ticks[is_visible], transformed[is_visible], target_ticks, target_positions
        )[1]
        scores[i] = np.maximum(
            1 - (distances / (1.5 * MAX_INLIER_METERS)) ** 2, -OUTLIER_PENALTY
        ).sum()
    return scores
