"""The part of a queue's outline that the two ends of an exit select."""

from collections.abc import Sequence

import shapely
from shapely.ops import substring

MAX_OUTLINE_DISTANCE_METERS = 0.2
MIN_EXIT_LENGTH_METERS = 0.1
MAX_EXIT_FRACTION = 0.495  # Of the perimeter. Nearer to a half, either direction could be meant.


def trace_exit(
    outline: Sequence[tuple[float, float]], ends: Sequence[tuple[float, float]]
) -> shapely.LineString:
    """Return the shorter path along `outline` between the points nearest to the two `ends`.

    An end may overhang a corner if the exit is straight. Raises ValueError if the exit is off the
    outline, is a point, or divides the outline into equal halves.
    """
    ring = shapely.LinearRing(outline)
    end_points = shapely.points(ends)
    start, end = sorted(ring.project(end_points).tolist())
    if end - start > ring.length / 2:
        start, end = end, start + ring.length
    path = substring(shapely.LineString([*outline, *outline, outline[0]]), start, end)
    if not (
        shapely.dwithin(ring, end_points, MAX_OUTLINE_DISTANCE_METERS).all()
        or shapely.LineString(ends).buffer(MAX_OUTLINE_DISTANCE_METERS).covers(path)
    ):
        raise ValueError(
            f"`exit` {tuple(ends)} must be within {MAX_OUTLINE_DISTANCE_METERS} m of the queue's "
            "`outline`; put both ends on it"
        )
    if not isinstance(path, shapely.LineString) or path.length < MIN_EXIT_LENGTH_METERS:
        raise ValueError(
            f"`exit` {tuple(ends)} is a single point of the queue's `outline`; put its ends at "
            f"least {MIN_EXIT_LENGTH_METERS} m apart along the outline"
        )
    if path.length > MAX_EXIT_FRACTION * ring.length and path.length > 1.01 * shapely.distance(
        *end_points
    ):
        raise ValueError(
            f"`exit` {tuple(ends)} halves the queue's `outline`, so either side could be meant; "
            "shorten it, and put the rest in `other_exits`"
        )
    return path
