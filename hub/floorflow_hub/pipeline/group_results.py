"""Computes one camera group's results for one period from the inbox, without writing anything.

The results are a function of the frames, not of the order of their arrival.
"""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import astuple
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import msgspec
import numpy as np

from floorflow_hub.analytics.behaviour.observer import BEHAVIOUR_SAMPLE_RATE_HZ
from floorflow_hub.analytics.counting.checkpoint_merge import merge_checkpoints
from floorflow_hub.analytics.counting.flow_counter import FlowCounter
from floorflow_hub.analytics.counting.metrics import BoundaryMetrics, FlowMetrics
from floorflow_hub.analytics.counting.window import CountingWindow
from floorflow_hub.analytics.occupancy import (
    PartialOccupancy,
    Period,
    compute_partial_occupancy,
    sum_partial_occupancy,
)
from floorflow_hub.core.camera_frames import HALF_BIN_SECONDS, CameraFrames, estimate_frame_interval
from floorflow_hub.core.concurrency import Steps
from floorflow_hub.core.detections import TICK_SECONDS, DetectionBuffer, Detections
from floorflow_hub.core.grid import Grid
from floorflow_hub.core.observations import Observations
from floorflow_hub.storage.inbox import Inbox

from .camera_groups import CameraGroup
from .projection import ViewFrames
from .settings_timeline import PeriodLayout

CAMERA_SECONDS_PER_STEP = 300  # The work between two yields: seconds times cameras.
VIEWS_PER_STEP = 16
RATE_SAMPLE_FRAME_COUNT = 300  # A view's frame rate is estimated from its first frames.


class AreaPart(msgspec.Struct, array_like=True):
    """A `PartialOccupancy` in serializable form, with the arrivals that its group counted."""

    grid: tuple[float, int, int, int, int]
    occupied_seconds: bytes
    observed_seconds: bytes
    visible_cell_count: int
    mean_people_count: float
    people_counts: bytes
    arrival_count: int | None = 0  # None if the frames cannot be tracked.

    @classmethod
    def from_occupancy(cls, occupancy: PartialOccupancy) -> Self:
        return cls(
            astuple(occupancy.grid),
            occupancy.occupied_seconds.astype("<u2").tobytes(),
            occupancy.observed_seconds.astype("<u2").tobytes(),
            occupancy.visible_cell_count,
            occupancy.mean_people_count,
            occupancy.people_counts.astype("<i8").tobytes(),
        )

    def decode_occupancy(self) -> PartialOccupancy:
        return PartialOccupancy(
            Grid(*self.grid),
            np.frombuffer(self.occupied_seconds, "<u2"),
            np.frombuffer(self.observed_seconds, "<u2"),
            self.visible_cell_count,
            self.mean_people_count,
            np.frombuffer(self.people_counts, "<i8"),
        )


class PartialResult(msgspec.Struct):
    """What inbox.db keeps of a group's results, so that another group's revision needs no frames.

    It has no names, so that it stays valid after a rename.
    """

    area_parts: list[AreaPart | None]  # For each of the group's areas; None if it is out of view.
    row_digests: list[bytes] = []  # For each row of `list_metric_rows`; empty if it is unobserved.


class GroupMaps(NamedTuple):
    """A group's frames of one period, and the occupancy that they give."""

    chunks: list[tuple[int, int, CameraFrames]]  # The start, the end and the frames of each step.
    view_frames: list[ViewFrames]
    sources: list[Observations]
    partial_result: PartialResult


class GroupCounts(NamedTuple):
    """The results of tracking a group's frames of one period."""

    metrics: FlowMetrics
    checkpoint: bytes  # The counter's state at the period's end.
    tracks: Detections | None  # For the behaviour model; None if the frames cannot be tracked.


def compute_step_seconds(camera_count: int) -> int:
    """Return the seconds of frames to process between two yields to the main loop."""
    return max(1, CAMERA_SECONDS_PER_STEP // max(camera_count, 1))


def restore_counter(inbox: Inbox, group: CameraGroup, start_time: int) -> FlowCounter:
    """Return a counter with the group's tracks and open visits at `start_time`."""
    checkpoints = inbox.revision_state.load_checkpoints(group.camera_ids, start_time)
    return FlowCounter(group.settings, merge_checkpoints(checkpoints))


def list_metric_rows(metrics: FlowMetrics) -> list[BoundaryMetrics]:
    return [*metrics.lines, *metrics.zones, *metrics.queues]


def compute_digest(values: object) -> bytes:
    """Return a short hash of MessagePack-encodable `values`, which may include NumPy values."""
    encoded = msgspec.msgpack.encode(values, enc_hook=lambda value: value.tobytes())
    return hashlib.blake2b(encoded, digest_size=8).digest()


def compute_group_maps(
    inbox: Inbox, layout: PeriodLayout, group: CameraGroup, loaded_camera_ids: Collection[str]
) -> Steps[GroupMaps]:
    """Load the frames of `loaded_camera_ids`, and compute the group's part of each area's map."""
    frame_range = inbox.make_frame_range(layout.start, layout.end, loaded_camera_ids)
    pose_edges = [layout.start, *_find_pose_change_times(layout, group), layout.end]
    step_seconds = compute_step_seconds(len(group.camera_ids))
    step_edges = sorted({*range(layout.start, layout.end, step_seconds), *pose_edges})
    parts = []
    for start, end in pairwise(step_edges):
        parts.append(inbox.load_frames(frame_range._replace(start=start, end=end)))
        yield
    frames = CameraFrames.from_parts(parts)
    # The chunks are views of `frames`, so that the positions are in memory only once.
    offsets = dict(zip(step_edges, accumulate(map(len, parts), initial=0), strict=True))
    del parts
    chunks = [(i, j, frames[offsets[i] : offsets[j]]) for i, j in pairwise(step_edges)]
    view_frames, sources = [], []
    for start, end in pairwise(pose_edges):
        projector = layout.get_projector(start)
        for entry in _group_by_view(frames[offsets[start] : offsets[end]], inbox, group, end):
            view_frames.append(entry)
            if (region := projector.get_visible_region(entry.view)).area:
                pose = projector.poses[entry.view.camera_id]
                sources.append(entry.build_observations(pose, region).apply_masks(projector.masks))
            if len(view_frames) % VIEWS_PER_STEP == 0:
                yield
    area_parts: list[AreaPart | None] = [None] * len(group.area_names)
    for index, area_name in enumerate(group.area_names if sources else ()):
        for _, _, occupancy in compute_partial_occupancy(
            sources, layout.settings, np.array([layout.aligned_start]), [area_name]
        ):
            area_parts[index] = AreaPart.from_occupancy(occupancy)
        yield
    return GroupMaps(chunks, view_frames, sources, PartialResult(area_parts))


def compute_group_counts(
    inbox: Inbox, layout: PeriodLayout, group: CameraGroup, maps: GroupMaps
) -> Steps[GroupCounts | None]:
    """Track and count the frames of `maps`, and complete its `partial_result`.

    Without frames it returns None, and the group's last checkpoint stays valid.
    """
    point_count = len(maps.chunks[0][2].positions_mm)
    rate_samples = [frames[:RATE_SAMPLE_FRAME_COUNT] for _, frames in maps.view_frames if frames]
    if not rate_samples:
        return None
    interval_seconds = estimate_frame_interval(rate_samples) or TICK_SECONDS
    counter = restore_counter(inbox, group, layout.start)
    downsampled = DetectionBuffer(point_count)
    window = CountingWindow(counter, layout.start, layout.end - layout.start)
    for start, end, frames in maps.chunks:
        detections = layout.get_projector(start).project_detections(
            frames, inbox.views, interval_seconds
        )
        tracked = window.add_detections(detections, end - HALF_BIN_SECONDS)
        downsampled.append_detections(tracked.downsample_tracks(1 / BEHAVIOUR_SAMPLE_RATE_HZ))
        yield
    counts = yield from window.finalize(maps.sources)
    for area_name, part in zip(group.area_names, maps.partial_result.area_parts, strict=True):
        if part:
            part.arrival_count = counts.arrival_counts.get(area_name)
    maps.partial_result.row_digests = [
        compute_digest(msgspec.structs.astuple(msgspec.structs.replace(row, name="")))
        if row.coverage
        else b""
        for row in list_metric_rows(counts.metrics)
    ]
    return GroupCounts(
        counts.metrics,
        counter.encode_checkpoint(),
        downsampled.get_detections() if detections.is_trackable else None,
    )


def sum_area_parts(
    layout: PeriodLayout, area_name: str, results: Iterable[tuple[CameraGroup, PartialResult]]
) -> Period | None:
    """Return the area's period from its groups' results, or None if it was not observed."""
    parts = [
        part
        for group, result in results
        for name, part in zip(group.area_names, result.area_parts, strict=False)
        if name == area_name and part
    ]
    period = sum_partial_occupancy(
        area_name,
        layout.aligned_start,
        layout.settings.period,
        [part.decode_occupancy() for part in parts],
    )
    arrival_counts = [part.arrival_count for part in parts if part.arrival_count is not None]
    if period and len(arrival_counts) == len(parts):
        return period.attach_arrival_count({area_name: sum(arrival_counts)})
    return period


def _find_pose_change_times(layout: PeriodLayout, group: CameraGroup) -> list[int]:
    """Return the times in the period at which any of the group's cameras has a new pose."""
    return sorted(
        {
            time
            for time, (before, after) in zip(
                layout.pose_change_times, pairwise(layout.projectors), strict=True
            )
            if any(before.poses[camera] != after.poses[camera] for camera in group.camera_ids)
        }
    )


def _group_by_view(
    frames: CameraFrames, inbox: Inbox, group: CameraGroup, end: int
) -> Sequence[ViewFrames]:
    """Return the frames of each view, ordered by camera and mask.

    A camera without frames has its last view before `end`, so that it lowers the coverage.
    """
    order = np.lexsort((frames.times, frames.view_ids))
    view_ids, offsets = np.unique(frames.view_ids[order], return_index=True)
    rows_by_view = dict(zip(view_ids.tolist(), np.split(order, offsets[1:]), strict=False))
    active_cameras = {inbox.views[view_id].camera_id for view_id in rows_by_view}
    for camera in set(group.camera_ids) - active_cameras:
        if view_id := inbox.find_last_view_id(camera, end):
            rows_by_view[view_id] = order[:0]
    return [
        ViewFrames(inbox.views[view_id], frames[rows_by_view[view_id]])
        for view_id in sorted(rows_by_view, key=inbox.views.__getitem__)
    ]
