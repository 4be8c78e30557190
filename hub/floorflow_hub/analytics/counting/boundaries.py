"""The geometry of lines and polygons, packed for kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from floorflow_common.array_types import Float64Array, Int64Array
from floorflow_common.jit import jit_kernel

KIND_LINE, KIND_ZONE, KIND_QUEUE, KIND_AREA = range(4)

Vertices = Sequence[tuple[float, float]]


class Boundaries(NamedTuple):
    """Lines (two vertices) and polygons (more), packed into flat arrays."""

    vertices: Float64Array  # Boundary b has vertices[offsets[b] : offsets[b + 1]].
    offsets: Int64Array
    bounds: Float64Array  # (boundaries, 4): min x, min y, max x, max y
    kinds: Int64Array  # KIND_* constants
    depths: Float64Array  # Twice the area over the perimeter: about a narrow polygon's width.

    @classmethod
    def from_vertices(cls, vertex_lists: Sequence[Vertices], kinds: Sequence[int]) -> Boundaries:
        """Pack one list of (x, y) vertices and one kind for each boundary."""
        arrays = [np.array(vertices, float) for vertices in vertex_lists]
        return cls(
            np.vstack([np.empty((0, 2)), *arrays]),
            np.cumsum([0, *map(len, arrays)]),
            np.array([np.r_[a.min(axis=0), a.max(axis=0)] for a in arrays]).reshape(-1, 4),
            np.array(kinds, np.int64),
            np.array([_compute_depth(vertices) for vertices in arrays], float),
        )


def _compute_depth(vertices: Float64Array) -> float:
    """Return twice a polygon's area, by the shoelace formula, divided by its perimeter."""
    points = (vertices - vertices[0]) @ [1, 1j]
    following = np.roll(points, -1)
    return float(abs((points.conj() * following).imag.sum()) / abs(following - points).sum())


@jit_kernel
def compute_signed_distance(
    vertices: Float64Array, start: int, end: int, x: float, y: float
) -> float:
    """Return the distance in meters from (x, y) to the boundary vertices[start:end].

    It is positive inside a polygon (even-odd rule) or left of a line, which is taken as infinite.
    """
    if end - start == 2:
        dx = vertices[start + 1, 0] - vertices[start, 0]
        dy = vertices[start + 1, 1] - vertices[start, 1]
        cross_product = dx * (y - vertices[start, 1]) - dy * (x - vertices[start, 0])
        return cross_product / np.sqrt(dx * dx + dy * dy)
    min_squared = np.inf
    is_inside = False
    previous = end - 1
    for i in range(start, end):
        px, py = x - vertices[previous, 0], y - vertices[previous, 1]
        dx, dy = vertices[i, 0] - vertices[previous, 0], vertices[i, 1] - vertices[previous, 1]
        is_inside ^= (py < 0) != (py < dy) and px < dx * py / dy
        fraction = min(max((px * dx + py * dy) / (dx * dx + dy * dy + 1e-12), 0.0), 1.0)
        min_squared = min(min_squared, (px - fraction * dx) ** 2 + (py - fraction * dy) ** 2)
        previous = i
    return np.sqrt(min_squared) if is_inside else -np.sqrt(min_squared)


@jit_kernel
def is_on_segment(endpoints: Float64Array, x: float, y: float) -> bool:
    """Return whether (x, y), which is collinear with `endpoints`, lies between them."""
    dx, dy = endpoints[1, 0] - endpoints[0, 0], endpoints[1, 1] - endpoints[0, 1]
    return 0 <= (x - endpoints[0, 0]) * dx + (y - endpoints[0, 1]) * dy <= dx * dx + dy * dy


@jit_kernel
def find_next_intersection(
    vertices: Float64Array, x: float, y: float, dx: float, dy: float, min_fraction: float
) -> float:
    """Return the first fraction above `min_fraction` at which a step meets a polygon, or else 1.

    The step goes from (x, y) to (x + dx, y + dy).
    """
    first_fraction = 1.0
    for i in range(len(vertices)):
        px, py = vertices[i - 1, 0] - x, vertices[i - 1, 1] - y
        edge_x, edge_y = vertices[i, 0] - vertices[i - 1, 0], vertices[i, 1] - vertices[i - 1, 1]
        determinant = dx * edge_y - dy * edge_x
        # If they are parallel, both fractions are infinite or NaN.
        fraction = (px * edge_y - py * edge_x) / determinant
        if (
            min_fraction < fraction < first_fraction
            and abs((px * dy - py * dx) / determinant - 0.5) < 0.5 + 1e-9
        ):
            first_fraction = fraction
    return first_fraction
