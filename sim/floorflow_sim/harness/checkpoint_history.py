"""The demo's stored history: three simulated days at the checkpoint, a model and a floor plan."""

import io
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import shapely
from PIL import Image, ImageDraw

from floorflow_common.filesystem import lock_directory
from floorflow_common.progress import show_progress
from floorflow_hub.analytics.behaviour.training import TrackDataset
from floorflow_hub.core.detections import DetectionBuffer
from floorflow_hub.core.observations import Observations, PeriodBatch, find_observed_periods
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.outputs.graphics.floor_maps import reencode_image
from floorflow_hub.pipeline.batch import ingest_period_batches
from floorflow_hub.pipeline.behaviour_training import train_and_evaluate
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.floor_plan import PlanFrame, save_plan_image, update_plan_frame
from floorflow_sim.scenarios.checkpoint import (
    CAMERA_RIGS,
    PEAK_BARRIER_SEGMENTS,
    SECONDS_PER_DAY,
    WALL_SEGMENTS,
    CheckpointScenario,
    Incident,
)
from floorflow_sim.sensors.ideal_detector import (
    compute_rig_visible_region,
    convert_to_detections,
    simulate_observations,
)
from floorflow_sim.sensors.rendered_camera import WARMUP_SECONDS

SECONDS_PER_HOUR = 3600
HISTORY_SECONDS = 3 * SECONDS_PER_DAY
EMPTY_FLOOR_SECONDS = 3 * SECONDS_PER_HOUR  # After the cleaner, and before the first passenger.
MAX_ROW_COUNT = 100 * HISTORY_SECONDS  # The mean crowd is under 20 people.
INCIDENTS = [
    Incident("closed lane", 34 * SECONDS_PER_HOUR, 34 * SECONDS_PER_HOUR + 2400),  # Day 2, 10:00
    Incident("crowd at a wall", 60 * SECONDS_PER_HOUR, 60 * SECONDS_PER_HOUR + 1200),  # Day 3, noon
    Incident("evacuation", 66 * SECONDS_PER_HOUR, 66 * SECONDS_PER_HOUR + 900),  # Day 3, 18:00
]
PLAN_FRAME = PlanFrame(left=-1.5, bottom=-1, width=23)
PLAN_HEIGHT_METERS = 12
PIXELS_PER_METER = 90


def render_plan_png() -> bytes:
    """Draw the checkpoint's floor plan for the dashboard, as a PNG that covers PLAN_FRAME."""
    size = round(PLAN_FRAME.width * PIXELS_PER_METER), PLAN_HEIGHT_METERS * PIXELS_PER_METER
    image = Image.new("RGB", size, "white")
    canvas = ImageDraw.Draw(image)
    for barrier in PEAK_BARRIER_SEGMENTS.tolist():
        canvas.line(_convert_to_pixels(*barrier), "#aab2c0", 4)
    for x1, y1, x2, y2 in WALL_SEGMENTS:
        canvas.rectangle(_convert_to_pixels(x1 - 0.08, y2 + 0.08, x2 + 0.08, y1 - 0.08), "#4a5468")
    # The X-ray machine.
    canvas.rectangle(_convert_to_pixels(-1.3, 8.3, 1.2, 7.7), "#dfe4ec", "#8b95a7", 3)
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def _convert_to_pixels(x1: float, y1: float, x2: float, y2: float) -> list[float]:
    """Convert two points from plan coordinates to image coordinates, in which y points down."""
    left, top = PLAN_FRAME.left, PLAN_FRAME.bottom + PLAN_HEIGHT_METERS
    return [PIXELS_PER_METER * meters for meters in (x1 - left, top - y1, x2 - left, top - y2)]


def store_simulated_history(
    settings: SiteSettings, data_directory: Path, origin_timestamp: int, end: int
) -> None:
    """Store HISTORY_SECONDS before `end`, in scenario time, a behavior model and the floor plan.

    `origin_timestamp` is the scenario's first midnight, in UTC seconds.
    """
    region = shapely.union_all([compute_rig_visible_region(rig) for rig in CAMERA_RIGS.values()])
    buffer = DetectionBuffer(MAX_ROW_COUNT)
    with (
        lock_directory(data_directory),
        open_hub_database(data_directory, is_writable=True) as database,
    ):
        with show_progress("Simulating and counting people"):
            batches = _simulate_daily_batches(origin_timestamp, end, region, settings.period)
            ingest_period_batches(database, settings, batches, "simulated centroids", buffer)
        # One day is enough to learn the routes, and shortens the wait for the dashboard.
        last_day = origin_timestamp + end - np.array([SECONDS_PER_DAY, 0])
        detections = buffer.get_detections()
        dataset = TrackDataset(
            detections[np.searchsorted(detections.times, last_day[0]) :],
            [Observations(np.empty(0, int), np.empty((0, 2)), last_day[None], region)],
        )
        train_and_evaluate(database, settings, dataset, None)
        save_plan_image(database, reencode_image(render_plan_png()))
        update_plan_frame(database, PLAN_FRAME)
        database.disable_wal()  # Leaves a single file, which the caller can move.


def _simulate_daily_batches(
    origin_timestamp: int, end: int, visible_region: shapely.Geometry, period_seconds: int
) -> Iterator[PeriodBatch]:
    """Yield the history up to `end` in batches of a day, which meet where the floor is empty."""
    scenario = CheckpointScenario(end // SECONDS_PER_DAY + 1, INCIDENTS)
    start = end - HISTORY_SECONDS
    edges = [edge for edge in range(EMPTY_FLOOR_SECONDS, end, SECONDS_PER_DAY) if edge > start]
    for batch_start, batch_end in pairwise([start, *edges, end]):
        observations = simulate_observations(
            scenario.simulate_tracks(batch_start - WARMUP_SECONDS, batch_end),
            origin_timestamp,
            (batch_start, batch_end),
            visible_region,
        )
        yield PeriodBatch(
            find_observed_periods([observations], period_seconds),
            [observations],
            convert_to_detections(observations),
            np.inf if batch_end == end else float(origin_timestamp + batch_end),
        )
