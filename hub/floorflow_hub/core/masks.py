"""Exclusion masks: regions of the plan, such as a staff desk, that must not be observed."""

from collections.abc import Sequence

import numpy as np
import shapely

from floorflow_common import protocol
from floorflow_common.array_types import BoolArray, Float64Array

from .geometry import Pose, is_inside_polygon, transform_to_camera
from .settings import MAX_VIEW_DISTANCE_METERS, Region


class ExclusionMasks:
    """A site's masks. Detections inside them are dropped, and their cells count as unobserved."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._polygons = [region.polygon for region in regions]
        self._union = shapely.union_all(self._polygons)

    def is_unmasked(self, positions: Float64Array) -> BoolArray:
        """Return whether each of `positions` (n, 2) is outside every mask."""
        if not self._polygons:
            return np.ones(len(positions), bool)
        return ~is_inside_polygon(self._union, positions)

    def subtract_from_region(self, region: shapely.Geometry) -> shapely.Geometry:
        """Return the part of `region` that is outside every mask."""
        return region - self._union if self._polygons else region

    def pack_outlines_for_camera(self, pose: Pose) -> list[bytes]:
        """Clip the masks to a camera's range, and wire-encode them in its floor coordinates."""
        clip_box = shapely.Point(pose.x, pose.y).buffer(
            MAX_VIEW_DISTANCE_METERS, cap_style="square"
        )
        return [
            protocol.pack_positions(transform_to_camera(shapely.get_coordinates(part), pose))
            for part in shapely.get_parts(shapely.intersection(self._polygons, clip_box))
            if part.area
        ]
