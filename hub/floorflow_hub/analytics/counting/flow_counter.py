"""The counting state that persists from one window to the next."""

import operator
from collections import defaultdict
from collections.abc import Sequence

import msgspec
import numpy as np
import shapely

from floorflow_common.array_types import BoolArray, Int64Array
from floorflow_hub.analytics.tracking.tracker import TRACKER_COLUMN_COUNT, Links, MultiObjectTracker
from floorflow_hub.core.arrays import argsort_by_key
from floorflow_hub.core.detections import Detections, find_group_offsets
from floorflow_hub.core.observations import Observations
from floorflow_hub.core.settings import SiteSettings

from .ambiguity import AmbiguityMonitor
from .boundaries import KIND_AREA, KIND_LINE, KIND_QUEUE, KIND_ZONE, Boundaries
from .bystanders import BystanderFilter
from .checkpoint import (
    UNBOUNDED_OUTLINE,
    CounterCheckpoint,
    Shape,
    decode_checkpoint,
    decode_matrix,
)
from .coverage import CoverageEstimator
from .crossings import HYSTERESIS_METERS, TrackedDetections, compute_inside_mask
from .visits import VisitTracker
from .wait_estimator import WaitEstimator


class FlowCounter:
    """The live tracks, open visits and wait estimators. A `CountingWindow` advances them.

    Boundaries are indexed in the order lines, zones, queues, areas.
    """

    def __init__(self, settings: SiteSettings, encoded_checkpoint: bytes | None = None) -> None:
        """Resume the tracks of `encoded_checkpoint`, and each boundary whose shape is unchanged."""
        self.settings = settings
        self._shapes: list[Shape] = [
            *((KIND_LINE, line.vertices) for line in settings.line),
            *((KIND_ZONE, zone.outline) for zone in settings.zone),
            *((KIND_QUEUE, queue.outline) for queue in settings.queue),
        ]
        self.queue_indices = range(len(self._shapes) - len(settings.queue), len(self._shapes))
        self.shape_names = [
            f"{table} {name}"
            for table in ("line", "zone", "queue", "area")
            for name in settings.get_entry_names(table)
        ]
        self.queue_exits = [queue.trace_exits() for queue in settings.queue]
        self.coverage_estimator = CoverageEstimator([vertices for _, vertices in self._shapes])
        area_outlines = [area.outline for area in settings.area] or [UNBOUNDED_OUTLINE]
        self._shapes += [(KIND_AREA, outline) for outline in area_outlines]
        kinds, vertex_lists = zip(*self._shapes, strict=True)
        self.boundaries = Boundaries.from_vertices(vertex_lists, kinds)
        checkpoint = decode_checkpoint(encoded_checkpoint).select_shapes(self._shapes)
        self._tracker = MultiObjectTracker(
            decode_matrix(checkpoint.tracker_states, TRACKER_COLUMN_COUNT), checkpoint.next_track_id
        )
        self._track_ids = np.frombuffer(checkpoint.track_ids, "<i8")
        self.crossing_states = checkpoint.decode_crossing_states()
        self.visit_trackers = defaultdict(VisitTracker, checkpoint.visit_trackers)
        # By boundary: a queue's own polygon, every queue for an area, and nothing for a zone.
        polygons = [queue.polygon.buffer(HYSTERESIS_METERS) for queue in settings.queue]
        self.queue_regions = [shapely.Polygon()] * self.queue_indices.start + polygons
        self.queue_regions += [shapely.union_all(polygons)] * len(area_outlines)
        for boundary in range(self.queue_indices.start, len(kinds)):
            self.visit_trackers[boundary].has_access_points = bool(polygons)
        self.wait_estimators = defaultdict(WaitEstimator, checkpoint.wait_estimators)
        self.bystander_filters = defaultdict(BystanderFilter, checkpoint.bystander_filters)
        counts = [checkpoint.ambiguity.get(boundary, (0, 0)) for boundary in range(len(kinds))]
        self.ambiguity_monitor = AmbiguityMonitor(self.boundaries, np.array(counts, float))
        self.open_window_token: object = None  # Identifies the window that may advance the state.
        self._visible_regions: list[shapely.Geometry] = []
        self._view_edge: shapely.Geometry = None

    def encode_checkpoint(self) -> bytes:
        """Return the state as a MessagePack-encoded `CounterCheckpoint`."""
        return msgspec.msgpack.encode(
            CounterCheckpoint(
                shapes=self._shapes,
                tracker_states=self._tracker.track_states.tobytes(),
                next_track_id=self._tracker.next_track_id,
                track_ids=self._track_ids.tobytes(),
                crossing_states=self.crossing_states.tobytes(),
                visit_trackers=dict(self.visit_trackers),
                wait_estimators=dict(self.wait_estimators),
                bystander_filters=dict(self.bystander_filters),
                ambiguity={
                    i: (a, b)
                    for i, (a, b) in enumerate(self.ambiguity_monitor.counts.tolist())
                    if b
                },
            )
        )

    def count_people_inside(self) -> Int64Array:
        """Return the current number of people in each zone, queue and area, in that order."""
        boundaries = range(len(self.settings.line), len(self._shapes))
        return np.array([len(self.find_occupants(boundary)) for boundary in boundaries], int)

    def find_occupants(self, boundary: int) -> Int64Array:
        """Return the rows of `crossing_states` in a region, except a queue's bystanders."""
        is_occupant = compute_inside_mask(self.crossing_states, boundary)
        if boundary in self.queue_indices:
            is_occupant &= ~self.bystander_filters[boundary].is_bystander(self.crossing_states)
        return np.flatnonzero(is_occupant)

    def get_view_edge(self, sources: Sequence[Observations]) -> shapely.Geometry:
        """Return the boundary of the convex hull of the visible regions, which is cached."""
        regions = [source.visible_region for source in sources]
        if len(regions) != len(self._visible_regions) or any(
            map(operator.is_not, regions, self._visible_regions, strict=True)
        ):
            self._visible_regions = regions
            self._view_edge = shapely.GeometryCollection(regions).convex_hull.boundary
        return self._view_edge

    def keep_live_tracks(self, tracks: TrackedDetections) -> None:
        """Store the updated crossing states of those `tracks` that have not ended."""
        rows = np.flatnonzero(~tracks.has_ended)
        self._track_ids = tracks.track_ids[rows]
        self.crossing_states = tracks.states.take(rows, axis=0)

    def track_detections(
        self, detections: Detections, watermark: float
    ) -> tuple[Links, TrackedDetections]:
        """Return the tracker's links, and the detections by track with the crossing states.

        Live tracks without new detections come first, with no rows. Prunes the tracker.
        """
        links = self._tracker.compute_links(detections)
        self.ambiguity_monitor.add_links(detections, links)
        order = argsort_by_key(links.track_ids)
        row_ids = links.track_ids[order]
        offsets = find_group_offsets(row_ids)
        detected_ids = row_ids[offsets[:-1]]
        indices, is_detected = _find_sorted_ids(detected_ids, self._track_ids)
        undetected_ids = self._track_ids[~is_detected]
        track_ids = np.concatenate([undetected_ids, detected_ids])
        indices += len(undetected_ids)
        indices[~is_detected] = np.arange(len(undetected_ids))
        states = np.zeros((len(track_ids), self.crossing_states.shape[1]))
        states[indices] = self.crossing_states
        live_ids = self._tracker.prune_tracks(watermark, detections.interval_seconds)
        return links, TrackedDetections(
            track_ids,
            np.concatenate([np.zeros(len(undetected_ids), int), offsets]),
            detections.times[order],
            detections.positions.take(order, axis=0),
            links.is_identified[order],
            states,
            ~_find_sorted_ids(np.sort(live_ids), track_ids)[1],
            float(detections.interval_seconds),
        )


def _find_sorted_ids(sorted_ids: Int64Array, ids: Int64Array) -> tuple[Int64Array, BoolArray]:
    """Return the index of each of the non-negative `ids` in `sorted_ids`, and if it is there."""
    indices = sorted_ids.searchsorted(ids)
    return indices, np.append(sorted_ids, -1)[indices] == ids
