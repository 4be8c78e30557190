"""The likelihood of each exit from a zone, given a track's position and velocity on entering it.

It combines two sources of evidence: rays cast along the heading, which need no training, and a
multivariate Student's t distribution of the entry features of the tracks that took each exit.
"""

from typing import NamedTuple

import numpy as np

from floorflow_common.array_types import Float32Array, Float64Array, Int64Array
from floorflow_common.jit import jit_reduction_kernel
from floorflow_hub.analytics.tracking.kalman import VX, VY

from .layout import ZoneLayout
from .zone_sequences import POSITION_COLUMNS, ZONE_COLUMN, ZONE_HYSTERESIS_METERS

RAY_COUNT = 16
HEADING_NOISE_MPS = 0.12  # The scale of the Cauchy distribution of the lateral velocity.
RAY_FRACTION_OFFSET = 0.01  # Keeps the likelihood of every exit above zero.
RAY_PSEUDOCOUNT = 0.3
HEADING_DAMPING_MPS = 0.6  # Below this speed, a heading carries little information.
ENTRY_FEATURE_COUNT = 4
ENTRY_DEGREES_OF_FREEDOM = 5.0
# Tempering exponents, since the two sources are correlated with each other and with the routes.
RAY_EVIDENCE_WEIGHT = 0.6
ENTRY_EVIDENCE_WEIGHT = 0.45
# The prior covariance of an exit is this multiple of its zone's, with this weight in journeys.
PRIOR_COVARIANCE_RATIO = 0.3
PRIOR_COVARIANCE_PSEUDOCOUNT = 10.0
_CAUCHY_QUANTILES = np.tan(np.pi * ((np.arange(RAY_COUNT) + 0.5) / RAY_COUNT - 0.5))
# Each ray's speed relative to the track's, from a golden-ratio low-discrepancy sequence.
_RAY_SPEED_FACTORS = 0.85 + 0.3 * (np.arange(RAY_COUNT) * 0.618 % 1)


class ZoneExitModel(NamedTuple):
    """The distribution of the entry features, and the mean ray fraction, of each zone's exits."""

    means: Float64Array  # (zone, exit, feature)
    precisions: Float64Array  # (zone, exit, feature, feature)
    peak_log_densities: Float64Array  # (zone, exit): at the mean, up to a constant
    baseline_ray_fractions: Float64Array  # (zone, exit)

    @classmethod
    def from_moments(cls, moments: Float64Array, ray_fraction_sums: Float64Array) -> ZoneExitModel:
        """Estimate each exit's distribution, shrunk towards that of its whole zone.

        `moments`, shape (zone, exit, 5, 5), has the sums of the outer products of (1, *features).
        """
        identity = np.eye(ENTRY_FEATURE_COUNT)

        def compute_scatter_matrices(sums: Float64Array, means: Float64Array) -> Float64Array:
            """Return the sums of the outer products of (features - `means`)."""
            # Adding zeros broadcasts the identity over the zones and exits.
            centering = np.concatenate([-means[..., None], identity + 0 * means[..., None]], -1)
            return centering @ sums @ centering.swapaxes(-1, -2)

        zone_moments = moments.sum(axis=1, keepdims=True)
        zone_means = zone_moments[..., 0, 1:] / zone_moments[..., 0, :1].clip(1)
        zone_covariances = (compute_scatter_matrices(zone_moments, zone_means) + identity) / (
            zone_moments[..., :1, :1] + 1
        )
        counts = moments[..., :1, :1]
        means = (moments[..., 0, 1:] + zone_means / 2) / (counts[..., 0] + 0.5)
        exit_covariances = (
            compute_scatter_matrices(moments, means)
            + PRIOR_COVARIANCE_PSEUDOCOUNT * PRIOR_COVARIANCE_RATIO * zone_covariances
        ) / (counts + PRIOR_COVARIANCE_PSEUDOCOUNT)
        covariances = np.where(counts > 1, exit_covariances, zone_covariances)
        ray_weights = ray_fraction_sums + RAY_PSEUDOCOUNT
        return cls(
            means,
            np.linalg.inv(covariances),
            -np.linalg.slogdet(covariances)[1] / 2,
            ray_weights / ray_weights.sum(axis=1, keepdims=True),
        )

    def compute_likelihoods(
        self, steps: Float64Array, ray_fractions: Float64Array, layout: ZoneLayout
    ) -> Float32Array:
        """Return the unnormalized, tempered likelihood of each exit, shape (step, exit)."""
        zones = steps[:, ZONE_COLUMN].astype(np.int64)
        squared_distances = _compute_squared_mahalanobis_distances(
            zones, compute_entry_features(steps, layout), self.means, self.precisions
        )
        exponent = (ENTRY_DEGREES_OF_FREEDOM + ENTRY_FEATURE_COUNT) / 2
        entry_log_densities = self.peak_log_densities[zones] - exponent * np.log1p(
            squared_distances / ENTRY_DEGREES_OF_FREEDOM
        )
        return np.exp(
            ENTRY_EVIDENCE_WEIGHT * entry_log_densities
            + RAY_EVIDENCE_WEIGHT * np.log(ray_fractions / self.baseline_ray_fractions[zones]),
            dtype=np.float32,
        )


def compute_entry_features(steps: Float64Array, layout: ZoneLayout) -> Float64Array:
    """Return each step's offset from its zone's center and its damped heading, shape (step, 4)."""
    velocities = steps[:, VX : VY + 1]
    speeds = np.sqrt(velocities[:, :1] ** 2 + velocities[:, 1:] ** 2)
    offsets = steps[:, POSITION_COLUMNS] - layout.zones[steps[:, ZONE_COLUMN].astype(np.int64)]
    return np.hstack([offsets, velocities / (speeds + HEADING_DAMPING_MPS)])


def cast_rays(steps: Float64Array, layout: ZoneLayout, interval_seconds: float) -> Float64Array:
    """Return the fraction of rays through each exit, plus a small offset, shape (step, exit)."""
    return (
        _count_ray_hits(steps, layout.zones, layout.neighbors, interval_seconds) / RAY_COUNT
        + RAY_FRACTION_OFFSET
    )


@jit_reduction_kernel
def _count_ray_hits(
    steps: Float64Array, centers: Float64Array, neighbors: Int64Array, interval_seconds: float
) -> Float64Array:
    """Count the rays from each step that end in each neighboring zone, shape (step, exit).

    A ray ends at the first frame after it leaves the zone. Coordinates are relative to the center.
    """
    hit_counts = np.zeros((len(steps), neighbors.shape[1]))
    scratch = np.empty((5, RAY_COUNT))
    ray_x, ray_y = scratch[0], scratch[1]  # First the unit direction, and then the end point.
    inverse_ranges = scratch[2]
    min_squared_distances = scratch[3]
    nearest_exits = scratch[4]
    for i in range(len(steps)):
        zone = int(steps[i, ZONE_COLUMN])
        vx, vy = steps[i, VX] + 1e-9, steps[i, VY]
        x = steps[i, POSITION_COLUMNS.start] - centers[zone, 0]
        y = steps[i, POSITION_COLUMNS.start + 1] - centers[zone, 1]
        speed = np.sqrt(vx * vx + vy * vy)
        for ray in range(RAY_COUNT):
            # The tangent half-angle substitution rotates the velocity without trigonometry.
            tangent = _CAUCHY_QUANTILES[ray] * min(HEADING_NOISE_MPS / (speed + 0.05) / 2, 1.0)
            cos, sin = 1 - tangent * tangent, 2 * tangent
            scale = 1 / (speed * (1 + tangent * tangent))
            ray_x[ray], ray_y[ray] = (cos * vx - sin * vy) * scale, (sin * vx + cos * vy) * scale
            inverse_ranges[ray] = 1e-3
            min_squared_distances[ray] = np.inf
        # Intersect each ray with each neighbor's bisector, moved outwards by the hysteresis.
        for j in range(neighbors.shape[1]):
            dx = centers[neighbors[zone, j], 0] - centers[zone, 0]
            dy = centers[neighbors[zone, j], 1] - centers[zone, 1]
            squared_distance = dx * dx + dy * dy
            inverse_margin = 1 / max(
                squared_distance / 2
                + ZONE_HYSTERESIS_METERS * np.sqrt(squared_distance)
                - x * dx
                - y * dy,
                1e-6,
            )
            for ray in range(RAY_COUNT):
                inverse_ranges[ray] = max(
                    inverse_ranges[ray], (ray_x[ray] * dx + ray_y[ray] * dy) * inverse_margin
                )
        for ray in range(RAY_COUNT):
            # The next detection is a whole number of frames later, so it may be past a corner.
            frame_meters = interval_seconds * speed * _RAY_SPEED_FACTORS[ray]
            length = np.ceil(1 / (inverse_ranges[ray] * frame_meters)) * frame_meters
            ray_x[ray], ray_y[ray] = x + length * ray_x[ray], y + length * ray_y[ray]
        for j in range(neighbors.shape[1]):
            dx = centers[neighbors[zone, j], 0] - centers[zone, 0]
            dy = centers[neighbors[zone, j], 1] - centers[zone, 1]
            for ray in range(RAY_COUNT):
                squared_distance = (ray_x[ray] - dx) ** 2 + (ray_y[ray] - dy) ** 2
                nearest_exits[ray] = (
                    j if squared_distance < min_squared_distances[ray] else nearest_exits[ray]
                )
                min_squared_distances[ray] = min(min_squared_distances[ray], squared_distance)
        for ray in range(RAY_COUNT):
            hit_counts[i, int(nearest_exits[ray])] += 1
    return hit_counts


@jit_reduction_kernel
def _compute_squared_mahalanobis_distances(
    zones: Int64Array, features: Float64Array, means: Float64Array, precisions: Float64Array
) -> Float64Array:
    """Return each step's squared distance from each exit's mean features, shape (step, exit)."""
    squared_distances = np.empty((len(zones), means.shape[1]))
    for step, zone in enumerate(zones):
        for exit_index in range(means.shape[1]):
            total = 0.0
            for i in range(ENTRY_FEATURE_COUNT):
                for j in range(ENTRY_FEATURE_COUNT):
                    product = (features[step, i] - means[zone, exit_index, i]) * (
                        features[step, j] - means[zone, exit_index, j]
                    )
                    total += product * precisions[zone, exit_index, i, j]
            squared_distances[step, exit_index] = total
    return squared_distances
