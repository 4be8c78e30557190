"""Pose graph calibration: chain pairwise alignments, anchor them to the plan, and optimize.

A camera's transform maps its floor frame to the plan. A control point is a position that
site.toml gives in both frames.
"""

from collections.abc import Mapping
from itertools import combinations

import msgspec
import numpy as np
import scipy

from floorflow_common.array_types import Complex128Array, Float64Array
from floorflow_common.errors import InputError
from floorflow_hub.core.geometry import Pose
from floorflow_hub.core.settings import SiteCameraSettings

from .pairwise_alignment import (
    PairAlignment,
    RigidTransform,
    find_alignment,
    fit_rigid_transform,
    refine_alignment,
)
from .trajectories import CameraTrajectories

# The requirements on a pairwise alignment.
INLIER_CELL_METERS = 0.25
MIN_INLIER_CELL_COUNT = 16
MIN_INLIER_FRACTION = 0.6
MIN_MINOR_AXIS_STD_METERS = 0.17
MIN_COLLINEAR_TRACK_COUNT = 12  # With this many tracks, the inliers may be along one line.
MAX_AMBIGUITY_RATIO = 0.6
MAX_ROTATION_STANDARD_ERROR_DEGREES = 0.4
MAX_REFINEMENT_SHIFT_METERS = 0.3  # For a pair that is aligned from the initial poses.

MAX_RESIDUAL_METERS = 0.15  # Between two cameras, or between a camera and a control point.
MIN_BASELINE_METERS = 1.0  # Between two of a component's control points.
# Small, so that control points position the whole graph, but their errors do not distort it.
CONTROL_POINT_WEIGHT = 1e-4


class CameraPairResidual(msgspec.Struct, frozen=True):
    """The disagreement between two overlapping cameras after calibration.

    The encoded field names are API keys and JSON keys in `calibrations.residuals`.
    """

    cameras: tuple[str, str]
    metres: float  # The RMS distance between the pair's own alignment and the final poses.
    scatter: float  # The median distance in meters between their positions for one person.
    sightings: int  # The inlier count.


class CalibrationResult(msgspec.Struct, frozen=True):
    """The estimated camera poses, their residuals, and advice for the cameras without a pose.

    The encoded field names are API keys and columns of the `calibrations` table.
    """

    poses: dict[str, Pose]  # Excludes the cameras whose pose is in site.toml.
    residuals: list[CameraPairResidual]
    advice: list[str]


def calibrate_cameras(
    trajectories: Mapping[str, CameraTrajectories], cameras: Mapping[str, SiteCameraSettings]
) -> CalibrationResult:
    """Estimate the poses of the `cameras` that have none in the settings.

    Raises InputError if no pose can be estimated, or a residual exceeds `MAX_RESIDUAL_METERS`.
    """
    fixed_names = {name for name, camera in cameras.items() if camera.pose}
    if len(fixed_names) == len(cameras):
        raise InputError("every camera is placed in site.toml; remove a heading to have it found")
    rng = np.random.default_rng(0)
    candidates = {
        (source, target): find_alignment(trajectories[source], trajectories[target], rng)
        for source, target in combinations(sorted(trajectories), 2)
    }
    alignments = {
        pair: alignment
        for pair, alignment in candidates.items()
        if alignment and not _find_rejection_reason(alignment)
    }

    transforms: dict[str, RigidTransform] = {}
    unanchored_names: list[str] = []
    for component in _build_components(alignments, sorted(cameras)):
        if anchored_transforms := _anchor_component(component, cameras):
            transforms |= anchored_transforms
        elif len(component) > 1:
            unanchored_names += component
    advice = list(
        dict.fromkeys(
            _format_advice(name, candidates, trajectories, name in unanchored_names)
            for name in cameras
            if name not in transforms
        )
    )
    if transforms.keys() <= fixed_names:
        raise InputError(f"no camera can be placed: {'; '.join(advice)}")

    # With initial poses, ICP can align even a narrow overlap, which adds a useful constraint.
    alignments = {
        pair: alignment for pair, alignment in alignments.items() if pair[0] in transforms
    }
    transforms = _optimize_transforms(transforms, alignments, cameras)
    # Sorted, because the order of the constraints affects where the optimizer stops.
    for source, target in sorted(candidates.keys() - alignments.keys()):
        if source in transforms and target in transforms:
            initial = transforms[target].compute_inverse().compose_transform(transforms[source])
            alignment = refine_alignment(trajectories[source], trajectories[target], initial)
            inliers = alignment.source_positions
            if (
                _has_enough_inliers(alignment)
                and _compute_rms(initial(inliers) - alignment.transform(inliers))
                < MAX_REFINEMENT_SHIFT_METERS
            ):
                alignments[source, target] = alignment
    transforms = _optimize_transforms(transforms, alignments, cameras)

    residuals = [
        _compute_pair_residual(pair, alignment, transforms)
        for pair, alignment in sorted(alignments.items())
    ]
    _validate_residuals(residuals, transforms, cameras)
    poses = {
        name: _convert_transform_to_pose(transform)
        for name, transform in transforms.items()
        if name not in fixed_names
    }
    return CalibrationResult(poses, residuals, advice)


def convert_pose_to_transform(pose: Pose) -> RigidTransform:
    """Return the transform from a camera's floor frame to the plan. The camera faces along +y."""
    return RigidTransform(np.exp(1j * np.radians(pose.heading - 90)), complex(pose.x, pose.y))


def _convert_transform_to_pose(transform: RigidTransform) -> Pose:
    """Invert `convert_pose_to_transform`. The heading is from 0 to 360 degrees."""
    heading = (float(np.angle(transform.rotation, deg=True)) + 90) % 360
    return Pose(float(transform.translation.real), float(transform.translation.imag), heading)


def _count_inlier_cells(alignment: PairAlignment) -> int:
    """Return the number of distinct grid cells that contain an inlier."""
    return len(np.unique(np.round(alignment.source_positions / INLIER_CELL_METERS)))


def _has_enough_inliers(alignment: PairAlignment) -> bool:
    """Return whether `alignment` meets the weaker requirement that applies given initial poses."""
    return (
        _count_inlier_cells(alignment) >= MIN_INLIER_CELL_COUNT / 2
        and alignment.inlier_fraction >= MIN_INLIER_FRACTION
    )


def _find_rejection_reason(alignment: PairAlignment) -> str | None:
    """Return why `alignment` is unreliable, as text for the installer, or None if it is not."""
    if not _has_enough_inliers(alignment):
        return "too few people were seen by both"
    inliers = alignment.source_positions
    # Deduplicate on a finer grid, so that a stationary person does not dominate the covariance.
    unique_inliers = np.unique(np.round(inliers / INLIER_CELL_METERS * 4)) * INLIER_CELL_METERS / 4
    # One straight track also matches another person's, or a camera with a time offset.
    if (
        alignment.track_count < MIN_COLLINEAR_TRACK_COUNT
        and np.linalg.eigvalsh(np.cov(unique_inliers.real, unique_inliers.imag))[0]
        < MIN_MINOR_AXIS_STD_METERS**2
    ):
        return "the walking was along one straight line"
    rotation_standard_error = np.degrees(
        _compute_rms(alignment.transform(inliers) - alignment.target_positions)
        / np.sqrt(2)
        / (inliers.std() * np.sqrt(len(inliers)))
    )
    if (
        _count_inlier_cells(alignment) < MIN_INLIER_CELL_COUNT
        or rotation_standard_error > MAX_ROTATION_STANDARD_ERROR_DEGREES
    ):
        return "too little of the overlap was walked"
    if alignment.ambiguity_ratio > MAX_AMBIGUITY_RATIO:
        return "the walking fits in more than one way"
    return None


def _build_components(
    alignments: Mapping[tuple[str, str], PairAlignment], names: list[str]
) -> list[dict[str, RigidTransform]]:
    """Return the connected components, each as its cameras' transforms into one member's frame.

    The transforms are chained along a maximum spanning forest by inlier cell count (Kruskal).
    """
    components = {name: {name: RigidTransform(1, 0)} for name in names}
    for (source, target), alignment in sorted(
        alignments.items(), key=lambda item: -_count_inlier_cells(item[1])
    ):
        if target not in components[source]:
            to_target_component = (
                components[target][target]
                .compose_transform(alignment.transform)
                .compose_transform(components[source][source].compute_inverse())
            )
            for name, transform in components[source].items():
                components[name] = components[target]
                components[target][name] = to_target_component.compose_transform(transform)
    return list({id(component): component for component in components.values()}.values())


def _build_control_points(camera: SiteCameraSettings) -> tuple[Complex128Array, Complex128Array]:
    """Return the camera's control points in its floor frame, and on the plan.

    A full pose gives two: the point below the camera, and one 4 m ahead of it.
    """
    if camera.pose:
        camera_points = np.array([0, 4j])
        return camera_points, convert_pose_to_transform(camera.pose)(camera_points)
    rows = [*camera.points, *([] if camera.x is None else [(0, 0, camera.x, camera.y)])]
    camera_points, plan_points = np.array(rows, float).reshape(-1, 2, 2).swapaxes(0, 1) @ [1, 1j]
    return camera_points, plan_points


def _anchor_component(
    component: dict[str, RigidTransform], cameras: Mapping[str, SiteCameraSettings]
) -> dict[str, RigidTransform] | None:
    """Return the component's transforms to the plan, fitted to its control points.

    Returns None unless two of them are at least `MIN_BASELINE_METERS` apart.
    """
    component_points = np.concatenate(
        [
            transform(_build_control_points(cameras[name])[0])
            for name, transform in component.items()
        ]
    )
    plan_points = np.concatenate([_build_control_points(cameras[name])[1] for name in component])
    if abs(plan_points - plan_points[:, None]).max(initial=0) < MIN_BASELINE_METERS:
        return None
    to_plan = fit_rigid_transform(component_points, plan_points)
    return {name: to_plan.compose_transform(transform) for name, transform in component.items()}


def _optimize_transforms(
    initial_transforms: dict[str, RigidTransform],
    alignments: Mapping[tuple[str, str], PairAlignment],
    cameras: Mapping[str, SiteCameraSettings],
) -> dict[str, RigidTransform]:
    """Refine all transforms jointly by nonlinear least squares. Poses in the settings are fixed."""
    fixed_transforms = {
        name: convert_pose_to_transform(pose)
        for name in initial_transforms
        if (pose := cameras[name].pose)
    }
    free_transforms = {
        name: transform
        for name, transform in initial_transforms.items()
        if name not in fixed_transforms
    }
    control_points = {name: _build_control_points(cameras[name]) for name in free_transforms}
    constraints = []
    for pair, alignment in alignments.items():
        # Two points with the inliers' mean and variance have the same effect on a rigid fit.
        inliers = alignment.source_positions
        points = inliers.mean() + np.array([-1, 1]) * inliers.std()
        constraints.append(
            (*pair, points, alignment.transform(points), np.sqrt(_count_inlier_cells(alignment)))
        )

    def unpack_transforms(parameters: Float64Array) -> dict[str, RigidTransform]:
        """Return every transform, given the flattened (x, y, angle) of the free cameras."""
        return fixed_transforms | {
            name: RigidTransform(np.exp(1j * angle), x + 1j * y)
            for name, (x, y, angle) in zip(free_transforms, parameters.reshape(-1, 3), strict=True)
        }

    def compute_residuals(parameters: Float64Array) -> Float64Array:
        """Return the weighted x and y errors of the pairs and of the control points."""
        transforms = unpack_transforms(parameters)
        errors = [
            weight * (transforms[source](source_points) - transforms[target](target_points))
            for source, target, source_points, target_points, weight in constraints
        ]
        errors += [
            np.sqrt(CONTROL_POINT_WEIGHT) * (transforms[name](camera_points) - plan_points)
            for name, (camera_points, plan_points) in control_points.items()
        ]
        return np.concatenate(errors).view(float)

    initial_parameters = np.ravel(
        [
            (translation.real, translation.imag, np.angle(rotation))
            for rotation, translation in free_transforms.values()
        ]
    )
    return unpack_transforms(
        scipy.optimize.least_squares(compute_residuals, initial_parameters, gtol=1e-12).x
    )


def _compute_rms(offsets: Complex128Array) -> float:
    """Return the root mean square of the magnitudes of `offsets`."""
    return float(np.sqrt(np.mean(abs(offsets) ** 2)))


def _compute_pair_residual(
    pair: tuple[str, str], alignment: PairAlignment, transforms: Mapping[str, RigidTransform]
) -> CameraPairResidual:
    """Measure the systematic and the per-inlier disagreement of `pair` under `transforms`."""
    plan_positions = transforms[pair[0]](alignment.source_positions)
    target_to_plan = transforms[pair[1]]
    return CameraPairResidual(
        pair,
        _compute_rms(
            plan_positions - target_to_plan(alignment.transform(alignment.source_positions))
        ),
        float(np.median(abs(plan_positions - target_to_plan(alignment.target_positions)))),
        len(plan_positions),
    )


def _validate_residuals(
    residuals: list[CameraPairResidual],
    transforms: Mapping[str, RigidTransform],
    cameras: Mapping[str, SiteCameraSettings],
) -> None:
    """Raise InputError if a pair's or a control point's residual exceeds `MAX_RESIDUAL_METERS`."""
    problems = [
        f"{' and '.join(residual.cameras)} disagree by {100 * residual.metres:.0f} cm"
        for residual in residuals
        if residual.metres > MAX_RESIDUAL_METERS
    ]
    for name, transform in transforms.items():
        camera_points, plan_points = _build_control_points(cameras[name])
        error_meters = abs(transform(camera_points) - plan_points).max(initial=0)
        if error_meters > MAX_RESIDUAL_METERS:
            problems.append(
                f"{name} comes out {100 * error_meters:.0f} cm from where site.toml has it"
            )
    if problems:
        raise InputError(
            f"the fit is poor, so nothing is changed: {'; '.join(problems)}. Check the places "
            "given in site.toml and each node's height and tilt, then walk again"
        )


def _format_advice(
    name: str,
    candidates: Mapping[tuple[str, str], PairAlignment | None],
    trajectories: Mapping[str, CameraTrajectories],
    is_unanchored: bool,
) -> str:
    """Return what the installer should do about the camera `name`, which has no pose."""
    if is_unanchored:
        return "give x and y for two cameras that overlap others, to tie them to the plan"
    if name not in trajectories or not len(trajectories[name].ticks):
        return f"{name} saw nobody; check that its node runs, and walk through its view"
    alignments = {
        pair: alignment
        for pair, alignment in candidates.items()
        if alignment and name in pair and alignment.inlier_fraction >= MIN_INLIER_FRACTION
    }
    if not alignments:
        return (
            f"{name} shared nobody with another camera; walk around its edges, or place it by hand"
        )
    best_pair = max(alignments, key=lambda pair: _count_inlier_cells(alignments[pair]))
    return (
        f"walk in curves where {' and '.join(best_pair)} overlap "
        f"({_find_rejection_reason(alignments[best_pair])})"
    )
