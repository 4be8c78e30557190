"""Depth sensor artifacts: noise, holes, occlusion shadows, flying pixels and stereo mismatches.

Errors are in inverse depth (1/m), in which a triangulating camera's error is independent of range.
Image lengths are angles in radians, so a noise model applies at any resolution.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy import ndimage, special

from floorflow_common.array_types import BoolArray, Float32Array, FloatArray, IntArray, UInt16Array
from floorflow_common.jit import jit_kernel

from .ray_caster import FLOOR_SURFACE_ID, CameraRig, RenderBuffer

MAX_DEPTH_METERS = 12.0
# A RealSense D435 at 848x480: 0.08 pixels of disparity over a 50 mm baseline is 34 mm at 3 m.
D435_INVERSE_DEPTH_STD = 0.08 / (425 * 0.05)
SENSOR_TYPE_PROBABILITIES = {
    "active stereo": 0.42,
    "structured light": 0.25,
    "time of flight": 0.17,
    "passive stereo": 0.16,
}


@dataclass(frozen=True)
class SensorNoiseModel:
    """The parameters of one sensor's artifacts. The defaults model a RealSense D435."""

    sensor_type: str = "active stereo"
    smooth_noise_std: float = D435_INVERSE_DEPTH_STD  # Spatially correlated error.
    wavelength_radians: float = 0.022  # Of the smooth noise.
    streak_std: float = 0.0  # Error along rows and columns, as from semi-global matching.
    speckle_std: float = 0.0  # Independent error per pixel.
    warp_std: float = 0.0  # Error across the whole image, as from a poor calibration.
    quantization_step: float = 0.0
    baseline_meters: float = 0.05  # To the second imager or the projector; the sign is the side.
    edge_jitter_radians: float = 0.0  # Random displacement of edges.
    edge_dilation_radians: float = 0.0  # Growth of the foreground over the background.
    flying_pixel_fraction: float = 0.5  # Of edges, where the depth falls between two surfaces.
    edge_blur_radians: float = 0.005  # The width of the flying pixel band.
    falloff_range_meters: float = 0.0  # Where an average frontal surface drops out; 0 disables.
    vignette_strength: float = 0.0  # Attenuation of the light towards the corners.
    hole_fraction: float = 0.01  # Of the image, which drops out in patches.
    hole_size_radians: float = 0.022
    mismatch_count: int = 0  # Patches matched at the wrong disparity.
    specular_floor_fraction: float = 0.0  # Of the floor, which drops out or shows a reflection.


D435_NOISE_MODEL = SensorNoiseModel()


def sample_noise_model(rng: Generator) -> SensorNoiseModel:
    """Sample a sensor type and its parameters.

    Every type's parameters are drawn, so a change to any entry alters all later draws from `rng`.
    """

    def sample_log_uniform(low: float, high: float) -> float:
        return float(low * (high / low) ** rng.random())

    sensor_type = str(
        rng.choice(list(SENSOR_TYPE_PROBABILITIES), p=list(SENSOR_TYPE_PROBABILITIES.values()))
    )
    baseline_sign = rng.choice([-1, 1])
    common_parameters = {
        "sensor_type": sensor_type,
        "hole_fraction": sample_log_uniform(0.002, 0.15),
        "hole_size_radians": sample_log_uniform(0.015, 0.15),
        "specular_floor_fraction": rng.uniform(0, 0.8) * (rng.random() < 0.35),
        "wavelength_radians": sample_log_uniform(0.012, 0.045),
    }
    type_parameters = {
        "active stereo": {
            "smooth_noise_std": D435_INVERSE_DEPTH_STD * sample_log_uniform(0.35, 1.5),
            "warp_std": rng.uniform(0, 0.003),
            "baseline_meters": baseline_sign * rng.uniform(0.05, 0.095),
            "edge_jitter_radians": rng.uniform(0.001, 0.004),
            "edge_dilation_radians": rng.uniform(0, 0.007),
            "flying_pixel_fraction": rng.uniform(0.1, 0.9),
            "edge_blur_radians": rng.uniform(0.004, 0.012),
            "falloff_range_meters": sample_log_uniform(15, 100),
            "mismatch_count": rng.poisson(0.7),
        },
        "structured light": {
            "smooth_noise_std": sample_log_uniform(0.0005, 0.002),
            "speckle_std": rng.uniform(0, 0.0008),
            "warp_std": rng.uniform(0, 0.004),
            "quantization_step": rng.uniform(0.001, 0.0035),
            "baseline_meters": baseline_sign * 0.075,
            "edge_jitter_radians": rng.uniform(0.001, 0.004),
            "edge_dilation_radians": rng.uniform(0, 0.005),
            "flying_pixel_fraction": 0,
            "falloff_range_meters": sample_log_uniform(7, 25),
            "vignette_strength": rng.uniform(0, 1),
        },
        "time of flight": {
            "smooth_noise_std": sample_log_uniform(0.0001, 0.001),
            "speckle_std": sample_log_uniform(0.0003, 0.002),
            "warp_std": rng.uniform(0, 0.002),
            "baseline_meters": baseline_sign * rng.uniform(0, 0.04),
            "flying_pixel_fraction": rng.uniform(0, 1),
            "edge_blur_radians": 0.004,
            "falloff_range_meters": sample_log_uniform(8, 25),
            "vignette_strength": rng.uniform(0.5, 3),
        },
        "passive stereo": {
            "smooth_noise_std": sample_log_uniform(0.002, 0.012),
            "streak_std": sample_log_uniform(0.002, 0.012),
            "warp_std": rng.uniform(0, 0.02),
            "quantization_step": rng.uniform(0, 0.035) * (rng.random() < 0.4),
            "baseline_meters": baseline_sign * rng.uniform(0.05, 0.12),
            "edge_jitter_radians": rng.uniform(0.003, 0.012),
            "edge_dilation_radians": rng.uniform(0.003, 0.018),
            "flying_pixel_fraction": rng.uniform(0, 0.8),
            "edge_blur_radians": rng.uniform(0.005, 0.025),
            "mismatch_count": rng.poisson(6),
        },
    }[sensor_type]
    return SensorNoiseModel(**common_parameters, **type_parameters)  # type: ignore[arg-type]


def apply_sensor_noise(
    rig: CameraRig, buffer: RenderBuffer, rng: Generator, model: SensorNoiseModel = D435_NOISE_MODEL
) -> UInt16Array:
    """Return the depth image that the sensor would report, in millimeters, with 0 for invalid."""
    focal_length = rig.intrinsics.fx

    def sample_field(u_wavelength: float, v_wavelength: float | None = None) -> Float32Array:
        """Sample unit-variance noise over the image, with wavelengths in radians."""
        return _sample_value_noise(
            rng,
            buffer.depth.shape,
            u_wavelength * focal_length,
            (v_wavelength or u_wavelength) * focal_length,
        )

    inverse_depth: FloatArray = 1 / buffer.depth
    is_invalid = sample_field(model.hole_size_radians) > _compute_tail_threshold(
        model.hole_fraction
    )
    if model.falloff_range_meters:
        # Each surface has its own reflectance; 4% are black or shiny and return little light.
        surface_count = buffer.surface_ids.max() + 2  # The floor's id of -1 indexes the last.
        reflectances = np.exp(
            rng.normal(0, 0.5, surface_count) - 3 * (rng.random(surface_count) < 0.04)
        )
        signal = reflectances.astype(np.float32)[buffer.surface_ids] * (
            1 + 0.3 * sample_field(0.015)
        )
        is_invalid |= _find_low_signal_pixels(
            inverse_depth,
            signal * np.float32(model.falloff_range_meters**2),
            focal_length,
            model.vignette_strength,
        )
    if model.specular_floor_fraction:
        specularity = (
            sample_field(rng.uniform(0.03, 0.3))
            + 0.3 * sample_field(0.02)
            - _compute_tail_threshold(model.specular_floor_fraction)
        )
        specularity *= buffer.surface_ids == FLOOR_SURFACE_ID
        max_specularity = rng.uniform(0, 2)
        is_invalid |= specularity > max_specularity
        # A reflection appears to be below the floor.
        inverse_depth /= 1 + specularity.clip(0, max_specularity) * np.float32(rng.uniform(0, 1))
    if dilation_pixels := int(model.edge_dilation_radians * focal_length + rng.random()):
        inverse_depth = ndimage.maximum_filter(inverse_depth, 1 + dilation_pixels)
    is_invalid |= _find_occluded_pixels(inverse_depth, model.baseline_meters * focal_length)
    if model.flying_pixel_fraction:
        blurred = ndimage.uniform_filter(
            inverse_depth, 1 + 2 * max(1, round(model.edge_blur_radians * focal_length))
        )
        inverse_depth = np.where(
            sample_field(0.03) > _compute_tail_threshold(model.flying_pixel_fraction),
            blurred if model.edge_blur_radians > 0.006 else (blurred + inverse_depth) / 2,
            inverse_depth,
        )
    for _ in range(model.mismatch_count):
        _add_mismatched_patch(inverse_depth, focal_length, rng)

    inverse_depth += model.smooth_noise_std * sample_field(model.wavelength_radians)
    if model.streak_std:
        streaks = sample_field(0.3, 0.008) + sample_field(0.008, 0.15) + sample_field(0.12)
        inverse_depth += model.streak_std * streaks / 1.7  # The sum's deviation is about sqrt(3).
    if model.speckle_std:
        inverse_depth += model.speckle_std * rng.standard_normal(buffer.depth.shape, np.float32)
    if model.warp_std:
        inverse_depth += model.warp_std * sample_field(0.9)
    if model.quantization_step:
        inverse_depth = np.rint(inverse_depth / model.quantization_step) * model.quantization_step
    is_invalid |= inverse_depth < 1 / MAX_DEPTH_METERS
    depth = (1000 / inverse_depth.clip(1 / MAX_DEPTH_METERS, 10) + 0.5).astype(
        np.uint16
    ) * ~is_invalid
    if model.edge_jitter_radians:
        depth = _displace_pixels(
            depth,
            sample_field(0.012),
            sample_field(0.012),
            model.edge_jitter_radians * focal_length,
        )
    return depth


def _compute_tail_threshold(fraction: float) -> float:
    """Return the value that `fraction` of a standard normal distribution exceeds."""
    return float(special.ndtri(1 - fraction))


def _sample_value_noise(
    rng: Generator, shape: tuple[int, ...], u_spacing: float, v_spacing: float
) -> Float32Array:
    """Sample value noise of about unit variance, with the knot spacings given in pixels."""
    u_spacing, v_spacing = max(u_spacing, 1.5), max(v_spacing, 1.5)
    knots = rng.standard_normal(
        (int(shape[0] / v_spacing) + 3, int(shape[1] / u_spacing) + 3), "f4"
    )
    # Bilinear interpolation scales the knots' standard deviation by 2/3.
    return _upsample_bilinear(1.5 * knots, shape[0], shape[1], v_spacing, u_spacing)


def _add_mismatched_patch(inverse_depth: FloatArray, focal_length: float, rng: Generator) -> None:
    """Overwrite a random, often streaked, patch of `inverse_depth` with a wrong disparity.

    Stereo matching fails in this way on blank or repetitive texture.
    """
    half_size = np.maximum(
        focal_length * np.exp(rng.uniform([-4.6, -4.2], [-1.9, -1.2])), 1
    ).astype(int)
    center = rng.integers(inverse_depth.shape)
    low = np.maximum(center - half_size, 0)
    patch = inverse_depth[low[0] : center[0] + half_size[0], low[1] : center[1] + half_size[1]]
    wavelengths = focal_length * np.exp(rng.uniform([-3.9, -5], [-1.5, -2.8]))
    outline_noise, depth_noise = (
        _sample_value_noise(rng, patch.shape, *wavelengths) for _ in range(2)
    )
    v_squared, u_squared = (np.linspace(-1, 1, size) ** 2 for size in patch.shape)
    is_inside = v_squared[:, None] + u_squared + rng.uniform(0.2, 0.8) * outline_noise < 0.8
    mismatched_value = patch.mean() * np.exp(rng.uniform(-0.5, 1.3))
    patch[is_inside] = mismatched_value * (1 + rng.uniform(0, 0.4) ** 2 * depth_noise[is_inside])


@jit_kernel
def _upsample_bilinear(
    knots: Float32Array, row_count: int, column_count: int, v_spacing: float, u_spacing: float
) -> Float32Array:
    """Interpolate `knots`, which are (v_spacing, u_spacing) pixels apart, one axis at a time."""
    knot_rows = np.empty((len(knots), column_count), np.float32)
    for u in range(column_count):
        k, weight = int(u / u_spacing), np.float32(u / u_spacing % 1)
        for row in range(len(knots)):
            knot_rows[row, u] = knots[row, k] + weight * (knots[row, k + 1] - knots[row, k])
    image = np.empty((row_count, column_count), np.float32)
    for v in range(row_count):
        k, weight = int(v / v_spacing), np.float32(v / v_spacing % 1)
        for u in range(column_count):
            image[v, u] = knot_rows[k, u] + weight * (knot_rows[k + 1, u] - knot_rows[k, u])
    return image


@jit_kernel
def _find_low_signal_pixels(
    inverse_depth: FloatArray, signal_at_1m: FloatArray, focal_length: float, vignette: float
) -> BoolArray:
    """Mask the pixels whose return is below 1 after inverse-square, slant and vignetting losses."""
    row_count, column_count = inverse_depth.shape
    is_low = np.zeros((row_count, column_count), np.bool_)
    for v in range(1, row_count - 1):
        for u in range(1, column_count - 1):
            value = inverse_depth[v, u]
            # The smaller one-sided difference, so that a depth edge does not count as a slant.
            u_slope = min(
                abs(inverse_depth[v, u - 1] - value), abs(inverse_depth[v, u + 1] - value)
            )
            v_slope = min(
                abs(inverse_depth[v - 1, u] - value), abs(inverse_depth[v + 1, u] - value)
            )
            slant_squared = (u_slope * u_slope + v_slope * v_slope) * (focal_length / value) ** 2
            radius_squared = (2 * u / column_count - 1) ** 2 + (2 * v / row_count - 1) ** 2
            attenuation = np.sqrt(1 + slant_squared) * (
                1 + vignette * radius_squared * radius_squared
            )
            is_low[v, u] = signal_at_1m[v, u] * value * value < attenuation
    return is_low


@jit_kernel
def _find_occluded_pixels(inverse_depth: FloatArray, disparity_at_1m: float) -> BoolArray:
    """Mask the pixels that are occluded in the second imager, or outside its image."""
    is_occluded = np.empty(inverse_depth.shape, np.bool_)
    last_column = inverse_depth.shape[1] - 1
    for v in range(inverse_depth.shape[0]):
        min_shifted_column = np.inf
        for column in range(last_column, -1, -1):
            u = column if disparity_at_1m > 0 else last_column - column
            shifted_column = column - abs(disparity_at_1m) * inverse_depth[v, u]
            is_occluded[v, u] = shifted_column > min_shifted_column or shifted_column < 0
            min_shifted_column = min(min_shifted_column, shifted_column)
    return is_occluded


@jit_kernel
def _displace_pixels(
    depth: IntArray, u_shifts: FloatArray, v_shifts: FloatArray, scale_pixels: float
) -> IntArray:
    """Warp `depth` by `scale_pixels` times the shifts, with clamped nearest-neighbor sampling."""
    row_count, column_count = depth.shape
    warped = np.empty_like(depth)
    for v in range(row_count):
        for u in range(column_count):
            row = int(v + scale_pixels * v_shifts[v, u] + 0.5)
            column = int(u + scale_pixels * u_shifts[v, u] + 0.5)
            warped[v, u] = depth[
                min(max(row, 0), row_count - 1), min(max(column, 0), column_count - 1)
            ]
    return warped
