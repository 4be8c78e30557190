"""Random furniture and other objects, many of human size, as negatives for the detector.

Each generator returns solids, shape (solid_count, 9), for an object at the origin that faces +x.
Its depth is therefore along x and its width along y. Lengths are in meters and angles in radians.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from floorflow_common.array_types import Float64Array

from .primitives import (
    BOX,
    CYLINDER,
    ELLIPSOID,
    EMPTY_SOLIDS,
    build_queue_barrier,
    build_rod,
    build_upright_solid,
    transform_solids,
)


def generate_suitcase(rng: Generator) -> Float64Array:
    """Generate an upright suitcase with an extended handle, sometimes with a bag on top."""
    top, length, handle_top = rng.uniform(0.5, 0.85), rng.uniform(0.32, 0.52), rng.uniform(0.9, 1.1)
    parts = [
        build_upright_solid(BOX, length, rng.uniform(0.2, 0.32), 0.04, top),
        build_upright_solid(BOX, 0.16, 0.02, top, handle_top),
    ]
    if rng.random() < 0.3:
        parts.append(
            build_upright_solid(ELLIPSOID, length, 0.25, top - 0.05, top + rng.uniform(0.2, 0.45))
        )
    return np.vstack(parts)


def generate_trolley(rng: Generator) -> Float64Array:
    """Generate a luggage, shopping or cleaning trolley, or a stroller, with a stacked load."""
    top = rng.uniform(0.25, 0.9)
    parts = [
        build_upright_solid(BOX, 0.9, 0.55, 0.15, top),
        build_upright_solid(BOX, 0.04, 0.58, 0.97, 1.03, -0.5),
        *(build_upright_solid(CYLINDER, 0.03, 0.03, 0.2, 1, -0.48, y) for y in (-0.27, 0.27)),
    ]
    while top < 1.3 and rng.random() < 0.7:
        primitive = rng.choice([BOX, BOX, ELLIPSOID])
        height = rng.uniform(0.2, 0.4)
        load = build_upright_solid(
            primitive, rng.uniform(0.4, 0.8), rng.uniform(0.3, 0.65), top - 0.05, top + height
        )
        parts.append(transform_solids(load, rng.uniform(-0.15, 0.15), 0, rng.uniform(-0.4, 0.4)))
        top += height
    return np.vstack(parts)


def generate_chair(rng: Generator) -> Float64Array:
    """Generate a chair with a reclined backrest, sometimes with armrests or a jacket."""
    top = rng.uniform(0.8, 1.25)
    backrest = build_upright_solid(
        rng.choice([BOX, BOX, ELLIPSOID]),
        rng.uniform(0.05, 0.14),
        rng.uniform(0.38, 0.55),
        rng.uniform(0.45, 0.65),
        top,
        -0.25,
    )
    backrest[0, 8] = -rng.uniform(0, 0.25)  # pitch
    parts = [
        build_upright_solid(BOX, 0.48, 0.48, 0.4, 0.48),
        backrest,
        build_upright_solid(CYLINDER, 0.07, 0.07, 0, 0.4),
    ]
    if rng.random() < 0.4:  # armrests
        parts += [build_upright_solid(BOX, 0.35, 0.06, 0.64, 0.68, 0, y) for y in (-0.28, 0.28)]
    if rng.random() < 0.25:  # a jacket over the backrest
        parts.append(
            build_upright_solid(
                ELLIPSOID, rng.uniform(0.16, 0.3), rng.uniform(0.5, 0.65), 0.3, top + 0.05, -0.27
            )
        )
    return np.vstack(parts)


def generate_wheelchair(rng: Generator) -> Float64Array:
    """Generate a wheelchair: seat, footrest, backrest, wheels, armrests and push handles."""
    parts = [
        build_upright_solid(BOX, 0.45, 0.45, 0.42, 0.48),
        build_upright_solid(BOX, 0.15, 0.36, 0.08, 0.11, 0.45),
        build_upright_solid(BOX, 0.05, 0.44, 0.48, rng.uniform(0.8, 1.15), -0.25),
    ]
    for y in (-0.28, 0.28):
        parts += [
            build_rod(np.array([-0.1, y - 0.02, 0.3]), np.array([-0.1, y + 0.02, 0.3]), 0.3),
            build_upright_solid(BOX, 0.35, 0.05, 0.68, 0.71, 0, 0.9 * y),
            build_upright_solid(BOX, 0.15, 0.03, 0.92, 0.95, -0.35, 0.75 * y),
        ]
    return np.vstack(parts)


def generate_monitor(rng: Generator, base_height: float) -> Float64Array:
    """Generate a flat or deep monitor that stands on a surface at `base_height`."""
    depth = rng.uniform(0.03, 0.08) if rng.random() < 0.7 else rng.uniform(0.25, 0.42)
    screen = build_upright_solid(
        BOX,
        depth,
        rng.uniform(0.3, 0.65),
        base_height + rng.uniform(0.03, 0.2),
        base_height + rng.uniform(0.35, 0.62),
    )
    screen[0, 8] = rng.uniform(-0.3, 0.1)  # pitch
    return np.vstack(
        [screen, build_upright_solid(CYLINDER, 0.08, 0.1, base_height, base_height + 0.2)]
    )


def generate_desk(rng: Generator) -> Float64Array:
    """Generate a desk or counter of one to four seats, with monitors, small items and chairs."""
    top = rng.uniform(0.7, 0.8) if rng.random() < 0.65 else rng.uniform(0.85, 1.2)
    seat_count = rng.integers(1, 5)
    depth = rng.uniform(0.55, 1)
    parts = [
        build_upright_solid(BOX, depth, 0.9 * seat_count, top - rng.choice([0.04, 0.15, top]), top)
    ]
    for y in 0.9 * (np.arange(seat_count) - (seat_count - 1) / 2):
        if rng.random() < 0.7:
            parts.append(
                transform_solids(
                    generate_monitor(rng, top), rng.uniform(-0.2, 0.1), y, rng.uniform(-0.6, 0.6)
                )
            )
        if rng.random() < 0.6:
            parts.append(
                transform_solids(
                    _scatter_solids(rng, 3, 0.3, top, top + rng.uniform(0.1, 0.4), 0.2), 0, y
                )
            )
        if rng.random() < 0.6:
            parts.append(
                transform_solids(
                    generate_chair(rng), depth / 2 + rng.uniform(0, 0.4), y, rng.normal(3.14, 0.7)
                )
            )
    return np.vstack(parts)


def generate_pillar(rng: Generator) -> Float64Array:
    """Generate a square or round pillar, 6 m high."""
    width = rng.uniform(0.12, 0.9)
    return build_upright_solid(rng.choice([BOX, CYLINDER]), width, width, 0, 6)


def generate_cabinet(rng: Generator) -> Float64Array:
    """Generate a cabinet with up to two items on top."""
    top = rng.uniform(0.7, 2.2)
    body = build_upright_solid(BOX, rng.uniform(0.25, 0.8), rng.uniform(0.3, 1.6), 0, top)
    return np.vstack([body, _scatter_solids(rng, int(rng.integers(3)), 0.25, top, top + 0.2, 0.2)])


def generate_kiosk(rng: Generator) -> Float64Array:
    """Generate a ticket machine, gate or card reader: a screen on a pedestal."""
    top = rng.uniform(0.85, 1.35)
    pedestal = build_upright_solid(
        rng.choice([BOX, CYLINDER]), rng.uniform(0.1, 0.6), rng.uniform(0.1, 0.6), 0, top
    )
    return np.vstack([pedestal, generate_monitor(rng, top - 0.05)])


def generate_sign(rng: Generator) -> Float64Array:
    """Generate a sign that stands on the floor or on a post, or hangs from the ceiling."""
    top = rng.uniform(1.1, 2.6)
    panel = build_upright_solid(
        rng.choice([BOX, BOX, ELLIPSOID]),
        rng.uniform(0.03, 0.12),
        rng.uniform(0.2, 1),
        max(0, top - rng.uniform(0.2, 1.6)),
        top,
    )
    post_range = (top, 6) if top > 2.2 else (0, top)
    return np.vstack([panel, build_upright_solid(CYLINDER, 0.05, 0.05, *post_range)])


def generate_stand(rng: Generator) -> Float64Array:
    """Generate a head-sized object with no body under it: a lamp, fan, balloon or tripod."""
    top, size = rng.uniform(1, 2.1), rng.uniform(0.12, 0.45)
    parts = [
        build_upright_solid(
            int(rng.integers(3)),
            size,
            size * rng.uniform(0.5, 1),
            top - rng.uniform(0.12, 0.4),
            top,
        )
    ]
    base_radius = rng.uniform(0.2, 0.45) * (rng.random() < 0.4)
    for angle in (0, 2.1, 4.2):
        foot = np.array([base_radius * np.cos(angle), base_radius * np.sin(angle), 0])
        parts.append(build_rod(foot, np.array([0, 0, top - 0.1]), 0.018))
    return np.vstack(parts)


def generate_stanchions(rng: Generator) -> Float64Array:
    """Generate one to three parallel queue barriers."""
    half_length, spacing = rng.uniform(1, 3.5), rng.uniform(0.9, 1.4)
    offsets = spacing * np.arange(rng.integers(1, 4))
    return np.vstack(
        [build_queue_barrier(np.array([x, -half_length, x, half_length])) for x in offsets]
    )


def generate_partition(rng: Generator) -> Float64Array:
    """Generate a room divider, an open door or the end of a wall."""
    return build_upright_solid(
        BOX, rng.uniform(0.04, 0.25), rng.uniform(0.4, 2.5), 0, rng.uniform(1, 2.6)
    )


def generate_doorway(rng: Generator) -> Float64Array:
    """Generate a door frame, a metal detector or a pair of anti-theft gates."""
    depth, thickness = rng.uniform(0.1, 0.7), rng.uniform(0.05, 0.2)
    half_width, top = rng.uniform(0.42, 0.9), rng.uniform(1.4, 2.5)
    posts = [
        build_upright_solid(BOX, depth, thickness, 0, top, 0, y) for y in (-half_width, half_width)
    ]
    lintel = build_upright_solid(BOX, depth, 2 * half_width, top, top + 0.2)
    return np.vstack([*posts, lintel if top > 2 else EMPTY_SOLIDS])


def generate_bin(rng: Generator) -> Float64Array:
    """Generate a waste bin from one primitive of any type."""
    width = rng.uniform(0.25, 0.65)
    return build_upright_solid(int(rng.integers(3)), width, width, 0, rng.uniform(0.5, 1.3))


def generate_plant(rng: Generator) -> Float64Array:
    """Generate a potted plant, with separate leaves or as a solid shrub."""
    top, radius = rng.uniform(0.9, 2.3), rng.uniform(0.15, 0.5)
    leaves = _scatter_solids(
        rng, int(rng.integers(12, 45)), radius, top * rng.uniform(0.3, 0.7), top, 0.2
    )
    leaves[:, [0, 4]] = ELLIPSOID, 0.01  # primitive type and half thickness
    leaves[:, 8] = rng.uniform(0, 7, len(leaves))  # pitch
    pot = build_upright_solid(CYLINDER, 0.4, 0.4, 0, rng.uniform(0.3, 0.6))
    stem = build_upright_solid(CYLINDER, 0.05, 0.05, 0, top)
    shrub = build_upright_solid(
        ELLIPSOID, rng.uniform(0.5, 1.2), rng.uniform(0.5, 1.2), top * rng.uniform(0, 0.5), top
    )
    return np.vstack([pot, stem, leaves if rng.random() < 0.75 else shrub])


def generate_shelves(rng: Generator) -> Float64Array:
    """Generate a shelving unit with a back panel and items on its shelves."""
    width, depth, top = rng.uniform(0.7, 3), rng.uniform(0.3, 0.6), rng.uniform(1.1, 2.2)
    parts = [build_upright_solid(BOX, 0.03, width, 0, top, -depth / 2)]
    for height in np.arange(top, 0.3, -rng.uniform(0.3, 0.5)):
        items = _scatter_solids(
            rng, int(width * rng.uniform(0, 4)), width / 2, height + 0.05, height + 0.12, 0.17
        )
        items[:, 1] *= depth / width
        parts += [build_upright_solid(BOX, depth, width, height - 0.03, height), items]
    return np.vstack(parts)


def generate_clothes_rail(rng: Generator) -> Float64Array:
    """Generate a rail with hanging garments."""
    half_width, top = rng.uniform(0.25, 0.9), rng.uniform(1.2, 1.8)
    parts = [build_upright_solid(BOX, 0.03, 2 * half_width, top, top + 0.03)]
    for y in rng.uniform(-half_width, half_width, rng.integers(2, 12)):
        garment = build_upright_solid(
            rng.choice([BOX, CYLINDER, ELLIPSOID]),
            rng.uniform(0.4, 0.55),
            rng.uniform(0.05, 0.18),
            top - rng.uniform(0.7, 1.1),
            top - 0.05,
        )
        parts.append(transform_solids(garment, 0, y, rng.uniform(-0.4, 0.4)))
    return np.vstack(parts)


def generate_stairs(rng: Generator) -> Float64Array:
    """Generate a flight of stairs that rises towards -x, with two handrails."""
    width = rng.uniform(0.8, 2)
    step_count = rng.integers(3, 15)
    steps = [
        build_upright_solid(BOX, 0.28, width, 0, 0.17 * (i + 1), -0.28 * i)
        for i in range(step_count)
    ]
    handrails = [
        build_rod(
            np.array([0, y, 1]), np.array([-0.28 * step_count, y, 1 + 0.17 * step_count]), 0.03
        )
        for y in (-width / 2, width / 2)
    ]
    return np.vstack(steps + handrails)


def generate_clutter(rng: Generator) -> Float64Array:
    """Generate piled or racked equipment, boxes or bags."""
    return _scatter_solids(
        rng, int(rng.integers(3, 18)), rng.uniform(0.15, 0.7), 0.2, rng.uniform(0.7, 2.1), 0.35
    )


def generate_wall_fixture(rng: Generator) -> Float64Array:
    """Generate an object that protrudes from a wall: a box, screen, pipe, frame or coat."""
    if rng.random() < 0.35:  # A box or cylinder that starts at the floor.
        return build_upright_solid(
            int(rng.integers(1, 3)),
            rng.uniform(0.08, 0.7),
            rng.uniform(0.05, 0.5),
            0,
            rng.uniform(1.9, 3.5),
        )
    bottom = rng.uniform(0.5, 1.9)
    depth, width = rng.uniform(0.08, 0.6), rng.uniform(0.15, 0.9)
    return build_upright_solid(
        int(rng.integers(3)), depth, width, bottom, bottom + rng.uniform(0.15, 0.9)
    )


def _scatter_solids(
    rng: Generator, count: int, max_offset: float, bottom: float, top: float, max_half_extent: float
) -> Float64Array:
    """Generate `count` solids of random type and orientation, with log-uniform half extents.

    Their centers are uniform within `max_offset` in x and y, and from `bottom` to `top` in z.
    """
    return np.column_stack(
        [
            rng.choice([BOX, BOX, BOX, CYLINDER, ELLIPSOID], count),
            rng.uniform(
                [-max_offset, -max_offset, bottom], [max_offset, max_offset, top], (count, 3)
            ),
            np.exp(rng.uniform(np.log(max_half_extent / 8), np.log(max_half_extent), (count, 3))),
            rng.uniform(0, 7, count),
            rng.uniform(0, 7, count) * (rng.random(count) < 0.3),
        ]
    )


# Relative frequencies. The order determines which generator a seed selects.
GENERATOR_WEIGHTS: dict[Callable[[Generator], Float64Array], float] = {
    generate_desk: 4,
    generate_chair: 2,
    generate_wheelchair: 0.3,
    generate_suitcase: 1.5,
    generate_trolley: 1.5,
    generate_pillar: 1.5,
    generate_cabinet: 2,
    generate_kiosk: 1.5,
    generate_sign: 1.5,
    generate_stand: 1.2,
    generate_stanchions: 1.2,
    generate_partition: 1.5,
    generate_doorway: 1,
    generate_bin: 1,
    generate_plant: 1.2,
    generate_shelves: 1.5,
    generate_clothes_rail: 0.7,
    generate_stairs: 0.3,
    generate_clutter: 3,
}
