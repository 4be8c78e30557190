"""Partitions the cameras into groups whose tracks and counts are independent of each other."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
import scipy
import shapely

from floorflow_common.protocol import VIEW_CELL_METERS, VIEW_SIDE_CELLS
from floorflow_hub.core.detections import TICK_SECONDS, Detections
from floorflow_hub.core.geometry import Pose, transform_to_plan
from floorflow_hub.core.settings import SiteSettings

# Of a visibility mask, in a camera's floor coordinates. No view extends beyond them.
FOOTPRINT_CORNERS = (
    np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * VIEW_CELL_METERS * VIEW_SIDE_CELLS / 2
)


class CameraGroup(NamedTuple):
    """Cameras that are connected by overlapping footprints, or by a line, zone or queue."""

    camera_ids: tuple[str, ...]  # Sorted.
    settings: SiteSettings  # With only the lines, zones, queues and areas that they can see.
    area_names: list[str]  # Unlike `settings.area_names`, it is empty if they see no area.


def find_camera_groups(
    settings: SiteSettings, poses: Sequence[tuple[str, Pose]]
) -> list[CameraGroup]:
    """Return the groups, ordered by camera id. A camera may occur in `poses` more than once.

    Footprints are used instead of views, so that the groups do not depend on which frames have
    arrived. An area connects no cameras, since its groups' results can be added.
    """
    camera_ids = sorted({camera_id for camera_id, _ in poses})
    camera_indices = np.searchsorted(camera_ids, [camera_id for camera_id, _ in poses])
    footprints = [shapely.Polygon(transform_to_plan(FOOTPRINT_CORNERS, pose)) for _, pose in poses]
    tree = shapely.STRtree(footprints)
    viewers = {
        table: [camera_indices[tree.query(shape, "intersects")] for shape in shapes]
        for table, shapes in (
            ("line", [shapely.LineString(line.ends) for line in settings.line]),
            ("zone", [zone.polygon for zone in settings.zone]),
            ("queue", [queue.polygon for queue in settings.queue]),
            ("area", [area.polygon for area in settings.area]),
        )
    }
    overlaps = [camera_indices[tree.query(footprint, "intersects")] for footprint in footprints]
    components = scipy.cluster.hierarchy.DisjointSet(range(len(camera_ids)))
    for indices in (*overlaps, *viewers["line"], *viewers["zone"], *viewers["queue"]):
        for index in indices.tolist():
            components.merge(indices.item(0), index)
    groups = []
    for members in sorted(components.subsets(), key=min):
        tables = {
            table: tuple(
                entry
                for entry, indices in zip(getattr(settings, table), viewers[table], strict=True)
                if not members.isdisjoint(indices.tolist())
            )
            for table in viewers
        }
        group_settings = msgspec.structs.replace(settings, **tables, mask=(), node=(), alert=())
        groups.append(
            CameraGroup(
                tuple(camera_ids[index] for index in sorted(members)),
                group_settings,
                group_settings.area_names if tables["area"] or not settings.area else [],
            )
        )
    return groups


def merge_group_tracks(group_tracks: Sequence[Detections | None]) -> Detections:
    """Return the groups' tracked detections in time order, with track ids that do not collide.

    `group_tracks` has an entry for every group, which is None if it has no tracks.
    """
    parts = [
        replace(tracks, track_ids=tracks.track_ids * len(group_tracks) + index)
        if len(group_tracks) > 1
        else tracks
        for index, tracks in enumerate(group_tracks)
        if tracks is not None and tracks.track_ids is not None
    ]
    if not parts:
        no_rows = np.empty(0, np.int64)
        return Detections(no_rows, np.empty(0), np.empty((0, 2)), TICK_SECONDS, no_rows)
    if len(parts) == 1:
        return parts[0]
    merged = Detections.from_parts(parts)
    return merged[np.argsort(merged.frame_keys, kind="stable")]
