"""Extraction of the planes in depth frames by sequential RANSAC.

A plane is the vector p with p @ point = 1. Its inverse depth along a ray (x/z, y/z, 1) is then
p @ ray, so the fit is linear in inverse depth, where a depth camera's noise is uniform.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from floorflow_common.array_types import Float64Array, Int64Array
from floorflow_edge.sources.frame import MIN_DEPTH_METERS, DepthFrame, compute_nonzero_quantile

SAMPLE_COUNT = 16000
MAX_DEPTH_METERS = 10.0
# A sample's slope comes from neighbors at one of these angles. Closer ones would measure noise.
NEIGHBOR_ANGLES_RADIANS = (0.015, 0.04)
HYPOTHESIS_COUNT = 250
UNKNOWN_SLOPE_WEIGHT = 0.3
_STENCIL = np.array([[0, 0], [0, -1], [0, 1], [-1, 0], [1, 0]])  # Center, left, right, up, down.


@dataclass(frozen=True)
class DepthSamples:
    """Randomly sampled pixels. Methods that take `planes` accept shape (3,) or (planes, 3)."""

    rays: Float64Array  # (samples, 3)
    inverse_depths: Float64Array  # (samples,), in 1/m
    local_planes: Float64Array  # (samples, 3), through the neighbors; NaN if they are not coplanar
    noise_std: float  # 1/m

    def __getitem__(self, indices: Int64Array | slice) -> DepthSamples:
        return DepthSamples(
            self.rays[indices],
            self.inverse_depths[indices],
            self.local_planes[indices],
            self.noise_std,
        )

    def __len__(self) -> int:
        return len(self.inverse_depths)

    def compute_residuals(self, planes: Float64Array) -> Float64Array:
        """Return how far behind each plane each sample lies, in units of the inlier tolerance."""
        return (planes @ self.rays.T - self.inverse_depths) / (
            2.5 * self.noise_std + 0.012 * self.inverse_depths
        )

    def exclude_inliers(self, planes: Float64Array) -> DepthSamples:
        """Return the samples that lie on none of `planes`, which must have shape (planes, 3)."""
        return self[np.flatnonzero((abs(self.compute_residuals(planes)) > 1.2).all(axis=0))]

    def compute_inlier_weights(self, planes: Float64Array) -> Float64Array:
        """Return max(1 - residual**2, 0) for each plane and sample."""
        return np.maximum(1 - self.compute_residuals(planes) ** 2, 0)

    def compute_support(
        self, planes: Float64Array, unknown_slope_weight: float = UNKNOWN_SLOPE_WEIGHT
    ) -> Float64Array | np.float64:
        """Return each plane's inlier count, weighted by agreement with the samples' local normals.

        A plane that cuts through a crowd has many inliers, but few of them are parallel to it.
        """
        cosines = normalize_vectors(planes) @ normalize_vectors(self.local_planes).T
        alignment = np.nan_to_num(cosines.clip(0) ** 6, nan=unknown_slope_weight)
        return (self.compute_inlier_weights(planes) * alignment).sum(axis=-1)

    def refine_plane(self, plane: Float64Array) -> Float64Array:
        """Refine `plane` by iteratively reweighted least squares with Tukey's biweight."""
        for _ in range(8):
            weights = self.compute_inlier_weights(plane)
            if weights.sum() < 10:
                break
            plane = np.linalg.lstsq(self.rays * weights[:, None], self.inverse_depths * weights)[0]
        return plane


def normalize_vectors(vectors: Float64Array) -> Float64Array:
    """Scale `vectors` to unit length along the last axis."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def sample_depth_frames(frames: Sequence[DepthFrame], rng: np.random.Generator) -> DepthSamples:
    """Sample the static scene in `frames`, and estimate the noise and each sample's local plane."""
    rays, inverse_depths, angles = _sample_stencils(frames, rng)
    # Noise is estimated from one frame, since a composite is rough wherever people have moved.
    densest_frame = max(frames, key=lambda frame: np.count_nonzero(frame.depth))
    noise_std = _estimate_noise_std(*_sample_stencils([densest_frame], rng)[1:])
    slopes = (inverse_depths[:, 2::2] - inverse_depths[:, 1::2]) / (2 * angles[:, None])
    local_planes = np.c_[slopes, inverse_depths.mean(axis=1) - (slopes * rays[:, :2]).sum(axis=1)]
    is_planar = _compute_second_differences(inverse_depths).max(axis=1) < 5 * noise_std
    local_planes[~is_planar] = np.nan
    return DepthSamples(rays, inverse_depths[:, 0], local_planes, noise_std)


def extract_planes(
    samples: DepthSamples, min_inlier_count: int, rng: np.random.Generator
) -> Iterator[tuple[Float64Array, float]]:
    """Yield the best-supported plane and remove its inliers, while it has `min_inlier_count`.

    Each plane comes with its support as a fraction of all the samples.
    """
    total_count = len(samples)
    while True:
        planar_indices = np.flatnonzero(np.isfinite(samples.local_planes[:, 2]))
        if len(planar_indices) < min_inlier_count / 3:
            return
        subset = samples[:: 1 + len(samples) // 2000]
        hypotheses = samples.local_planes[rng.choice(planar_indices, HYPOTHESIS_COUNT)]
        candidates = hypotheses[np.argsort(-subset.compute_support(hypotheses))[:4]]
        candidates = np.array([subset.refine_plane(candidate) for candidate in candidates])
        plane = samples.refine_plane(candidates[subset.compute_support(candidates).argmax()])
        if samples.compute_inlier_weights(plane).sum() < min_inlier_count:
            return
        yield plane, float(samples.compute_support(plane)) / total_count
        samples = samples.exclude_inliers(plane[None])


def _compute_second_differences(inverse_depths: Float64Array) -> Float64Array:
    """Return each stencil's absolute horizontal and vertical second difference, shape (n, 2)."""
    return abs(inverse_depths[:, 1::2] + inverse_depths[:, 2::2] - 2 * inverse_depths[:, :1])


def _estimate_noise_std(inverse_depths: Float64Array, angles: Float64Array) -> float:
    """Return the standard deviation of inverse depth in 1/m, from the stencils of both sizes."""
    # Small stencils miss part of any spatially correlated error, and large ones mistake the shapes
    # of a crowd for noise.
    differences = _compute_second_differences(inverse_depths)
    is_small = angles < np.mean(NEIGHBOR_ANGLES_RADIANS)
    small_std = 1.3 * _estimate_robust_std(differences[is_small])
    return max(min(small_std, _estimate_robust_std(differences[~is_small])), 0.001)


def _estimate_robust_std(second_differences: Float64Array) -> float:
    """Estimate the noise from the 0.4 quantile, since larger differences span depth edges."""
    finite = second_differences[np.isfinite(second_differences)]
    # For Gaussian noise, that quantile is 0.524 * sqrt(6) = 1.28 standard deviations.
    return float(np.quantile(finite, 0.4) / 1.28) if len(finite) else np.inf


def _sample_stencils(
    frames: Sequence[DepthFrame], rng: np.random.Generator
) -> tuple[Float64Array, Float64Array, Float64Array]:
    """Sample random five-point stencils, and keep those whose center has a valid depth.

    Return the centers' rays (n, 3), the inverse depths (n, 5) in the order of _STENCIL with NaN
    where invalid, and the angle from each center to its neighbors (n,).
    """
    intrinsics = frames[0].intrinsics
    shape = np.array(frames[0].depth.shape)
    angles = (
        np.ceil(rng.choice(NEIGHBOR_ANGLES_RADIANS, SAMPLE_COUNT) * intrinsics.fx) / intrinsics.fx
    )
    offsets = np.rint(angles[:, None, None] * _STENCIL * [intrinsics.fy, intrinsics.fx]).astype(int)
    pixels = rng.integers(shape, size=(SAMPLE_COUNT, 1, 2)) + offsets
    v, u = pixels.clip(0, shape - 1).transpose(2, 0, 1)
    # Over time, a pixel's larger depths are the static scene, and its smaller ones are passers-by.
    raw_depths = np.array([frame.depth[v, u] for frame in frames])
    background = raw_depths * (raw_depths > 0.87 * compute_nonzero_quantile(raw_depths, 0.8))
    depths = compute_nonzero_quantile(background, 0.5) * frames[0].unit
    is_valid = (
        (depths > MIN_DEPTH_METERS)
        & (depths < MAX_DEPTH_METERS)
        & (v == pixels[..., 0])
        & (u == pixels[..., 1])
    )
    rays = np.c_[u[:, 0], v[:, 0], np.ones(SAMPLE_COUNT)] @ intrinsics.inverse_matrix.T
    is_kept = is_valid[:, 0]
    return rays[is_kept], 1 / np.where(is_valid, depths, np.nan)[is_kept], angles[is_kept]
