"""Person models: clothing and luggage for any body, and a body of primitives that needs no mesh."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from floorflow_common.array_types import Float64Array, FloatArray

from .furniture import generate_chair, generate_suitcase, generate_trolley, generate_wheelchair
from .primitives import (
    BOX,
    CYLINDER,
    ELLIPSOID,
    EMPTY_SOLIDS,
    build_rod,
    build_upright_solid,
    transform_solids,
)
from .ray_caster import RayCastMesh

MEAN_ADULT_HEIGHT_METERS = 1.7


@dataclass(frozen=True)
class PersonModel:
    """A renderable person who faces +x, with the center of the head above the origin."""

    category: str  # adult, child, bending, seated or wheelchair
    head_height_meters: float
    solids: Float64Array
    footprint_discs: Float64Array  # Rows of (x, y, radius) that exclude other people and furniture.
    mesh: RayCastMesh | None = None


@dataclass(frozen=True)
class BodyLandmarks:
    """Attachment points (x, y, z) for accessories, in the person's local frame."""

    head_position: FloatArray
    neck_position: FloatArray
    hip_position: FloatArray
    height_scale: float  # Body height divided by MEAN_ADULT_HEIGHT_METERS.


def sample_body_height(rng: Generator, is_child: bool) -> float:
    """Sample a standing height in meters."""
    if is_child:
        return rng.uniform(1.0, 1.5)
    return float(np.clip(rng.normal(MEAN_ADULT_HEIGHT_METERS, 0.1), 1.45, 2))


def generate_primitive_person(rng: Generator) -> PersonModel:
    """Generate a walking person from ellipsoids and cylinders, with accessories."""
    is_child = rng.random() < 0.08
    height = sample_body_height(rng, is_child)
    scale = height / MEAN_ADULT_HEIGHT_METERS
    girth = rng.uniform(0.85, 1.3)
    head_scale = rng.uniform(0.9, 1.15) * scale**0.5
    torso_x = -rng.uniform(0, 0.12)
    shoulder_z = height - 0.23 * head_scale - rng.uniform(0.04, 0.1)
    half_width, half_depth = 0.19 * scale * girth**0.7, 0.125 * scale * girth
    stride_angle = rng.uniform(-0.35, 0.35)
    head_half_extents = 0.1 * head_scale, 0.082 * head_scale, 0.115 * head_scale
    parts: list[tuple[float, ...]] = [  # head, neck, shoulders, torso
        (ELLIPSOID, 0, 0, height - head_half_extents[2], *head_half_extents, 0, 0),
        (CYLINDER, torso_x / 2, 0, shoulder_z + 0.06, 0.06 * girth, 0.06 * girth, 0.09, 0, 0),
        (ELLIPSOID, torso_x, 0, shoulder_z - 0.06, half_depth * 0.9, half_width + 0.04, 0.11, 0, 0),
        (
            CYLINDER,
            torso_x,
            0,
            shoulder_z - 0.37 * scale,
            half_depth,
            half_width * 0.93,
            0.31 * scale,
            0,
            0,
        ),
    ]
    for side in (-1, 1):
        arm_angle = (
            rng.uniform(0.4, 1.6)
            if rng.random() < 0.15
            else side * stride_angle * rng.uniform(0, 1.2)
        )
        for y, joint_z, half_length, radius, angle in (  # arm, leg
            (
                side * (half_width + 0.035),
                shoulder_z - 0.04,
                0.32 * scale,
                0.052 * girth,
                arm_angle,
            ),
            (
                side * half_width * 0.5,
                0.92 * scale,
                0.46 * scale,
                0.08 * girth,
                -side * stride_angle,
            ),
        ):
            x, z = torso_x + half_length * np.sin(angle), joint_z - half_length * np.cos(angle)
            parts.append((CYLINDER, x, y, z, radius, radius, half_length, 0, -angle))
    head, neck, hip = np.array(
        [parts[0][1:4], (torso_x, 0, shoulder_z + 0.04), (torso_x, 0, 0.9 * scale)]
    )
    person = generate_accessories(
        BodyLandmarks(head, neck, hip, scale), "child" if is_child else "adult", rng
    )
    return replace(person, solids=np.vstack([parts, person.solids]))


def generate_accessories(landmarks: BodyLandmarks, category: str, rng: Generator) -> PersonModel:
    """Generate a person model without a body: headwear, a seat or luggage, and the footprint."""
    if category in ("seated", "wheelchair"):
        seat = generate_wheelchair(rng) if category == "wheelchair" else generate_chair(rng)
        solids = transform_solids(seat, landmarks.hip_position[0] + 0.08, landmarks.hip_position[1])
    else:
        solids = np.vstack([EMPTY_SOLIDS, *_generate_clothes_and_luggage(landmarks, rng)])
    bulky_solids = solids[solids[:, 4:7].prod(axis=1) > 0.001]
    footprint_discs = np.vstack(
        [
            (0, 0, 0.12),
            (*landmarks.neck_position[:2], 0.19 * landmarks.height_scale),
            (*landmarks.hip_position[:2], 0.19 * landmarks.height_scale),
            np.c_[bulky_solids[:, 1:3], bulky_solids[:, 4:6].mean(axis=1)],
        ]
    )
    return PersonModel(
        category,
        landmarks.head_position[2],
        np.vstack([*_generate_headwear(landmarks, rng), solids]),
        footprint_discs,
    )


def _generate_headwear(landmarks: BodyLandmarks, rng: Generator) -> list[Float64Array]:
    """Generate the solids of hair, hats and neckwear."""
    x, y, z = landmarks.head_position
    parts = []
    if rng.random() < 0.7:  # hair, or a woolen hat
        padding = 0.045 * rng.random() ** 2
        size_x, size_y = 0.2 + 2 * padding, 0.165 + 2 * padding
        parts.append(
            build_upright_solid(
                ELLIPSOID, size_x, size_y, z - 0.07, z + 0.125 + padding, x - 0.02, y
            )
        )
    if rng.random() < 0.3:  # long hair, a headscarf or a hood
        width = rng.uniform(0.18, 0.27)
        parts.append(
            build_upright_solid(
                ELLIPSOID, 0.21, width, z - rng.uniform(0.2, 0.4), z + 0.13, x - 0.05, y
            )
        )
    if rng.random() < 0.12:  # a cap, or a hat with a brim
        brim_offset, brim_size = (
            (0.08, rng.uniform(0.16, 0.2)) if rng.random() < 0.5 else (0, rng.uniform(0.26, 0.5))
        )
        parts += [
            build_upright_solid(
                CYLINDER, brim_size, brim_size, z + 0.05, z + 0.065, x + brim_offset, y
            ),
            build_upright_solid(CYLINDER, 0.19, 0.17, z + 0.05, z + rng.uniform(0.12, 0.2), x, y),
        ]
    if rng.random() < 0.2:  # a scarf, a collar or a lowered hood
        x, y, z = landmarks.neck_position
        parts.append(
            build_upright_solid(
                ELLIPSOID, rng.uniform(0.2, 0.3), rng.uniform(0.2, 0.32), z - 0.1, z + 0.08, x, y
            )
        )
    return parts


def _generate_clothes_and_luggage(landmarks: BodyLandmarks, rng: Generator) -> list[Float64Array]:
    """Generate the solids of long clothing, bags, carried objects, and a suitcase or trolley."""
    scale = landmarks.height_scale
    side = rng.choice([-1, 1])
    x, y, hip_z = landmarks.hip_position
    parts = []
    if rng.random() < 0.25:  # a long coat or a skirt
        depth, width = scale * rng.uniform(0.28, 0.42), scale * rng.uniform(0.38, 0.52)
        parts.append(
            build_upright_solid(
                CYLINDER, depth, width, hip_z * rng.uniform(0.1, 0.7), hip_z + 0.1, x, y
            )
        )
    if rng.random() < 0.28:  # a backpack
        spine = landmarks.neck_position - landmarks.hip_position
        radius = scale * rng.uniform(0.1, 0.18)
        offset = np.array([-spine[2], 0, spine[0]]) / np.linalg.norm(spine) * (0.06 + radius)
        start, end = (
            landmarks.hip_position
            + offset
            + np.outer([rng.uniform(0, 0.3), rng.uniform(0.85, 1.2)], spine)
        )
        parts.append(build_rod(start, end, radius, rng.choice([ELLIPSOID, ELLIPSOID, BOX])))
    if rng.random() < 0.2:  # a bag on the shoulder or in the hand
        top = hip_z + rng.uniform(-0.3, 0.3)
        parts.append(
            build_upright_solid(
                BOX, rng.uniform(0.25, 0.45), 0.14, top - 0.3, top, x, y + side * 0.28
            )
        )
    if rng.random() < 0.08:  # a box, a tray or an infant in the arms
        primitive = rng.choice([BOX, ELLIPSOID])
        top = hip_z + scale * rng.uniform(0.15, 0.5)
        parts.append(
            build_upright_solid(
                primitive,
                rng.uniform(0.2, 0.4),
                rng.uniform(0.2, 0.5),
                hip_z + 0.1,
                top,
                x + 0.3,
                y,
            )
        )
    luggage_sample = rng.random()
    if luggage_sample < 0.18:
        parts.append(
            transform_solids(generate_suitcase(rng), x + rng.uniform(-0.6, 0.2), y - side * 0.42)
        )
    elif luggage_sample < 0.22 and scale > 0.85:
        parts.append(transform_solids(generate_trolley(rng), x + rng.uniform(0.85, 1.05), y))
    return parts
