"""Scoring of tracking and line counting on published trajectories with known crossings.

The files are by Forschungszentrum Jülich. They are for evaluation and are not distributed here.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from scipy.optimize import linear_sum_assignment

from floorflow_common.array_types import Int64Array
from floorflow_hub.analytics.counting.flow_counter import FlowCounter
from floorflow_hub.analytics.counting.window import CountingResult, count_period_batch
from floorflow_hub.core.detections import Detections
from floorflow_hub.core.observations import Observations, PeriodBatch
from floorflow_hub.core.settings import CountingLine, SiteSettings
from floorflow_sim.scenarios.social_force import DETECTION_PROBABILITY, POSITION_STD_METERS

X_AXIS_LINE = (-20, 0), (20, 0)  # Inward is towards +y.
Y_AXIS_LINE = (0, 20), (0, -20)  # Inward is towards +x.


class ReferenceDataset(NamedTuple):
    """A trajectory file's frame rate and length unit, and its true crossings of one line."""

    fps: int
    meters_per_unit: float
    line_endpoints: tuple[tuple[float, float], tuple[float, float]]
    inward_count: int
    outward_count: int


REFERENCE_DATASETS = {
    "juelich_corner.txt": ReferenceDataset(16, 1, X_AXIS_LINE, 137, 0),
    "juelich_entrance.txt": ReferenceDataset(25, 1, X_AXIS_LINE, 0, 75),
    "juelich_two_way_cm.txt": ReferenceDataset(25, 0.01, Y_AXIS_LINE, 231, 249),
    "hermes_free_flow.txt": ReferenceDataset(16, 0.01, X_AXIS_LINE, 0, 61),
    "hermes_narrow_exit.txt": ReferenceDataset(16, 0.01, X_AXIS_LINE, 0, 148),
}


def load_reference_tracks(path: Path, frame_stride: int = 1) -> Detections:
    """Load every `frame_stride`-th frame of a file in REFERENCE_DATASETS, with the true ids."""
    dataset = REFERENCE_DATASETS[path.name]
    rows = np.loadtxt(path, usecols=range(4))  # id, frame, x, y
    rows = rows[rows[:, 1] % frame_stride == 0]
    rows = rows[np.argsort(rows[:, 1], kind="stable")]
    times = rows[:, 1] / dataset.fps
    return Detections(
        times,
        times,
        rows[:, 2:] * dataset.meters_per_unit,
        frame_stride / dataset.fps,
        rows[:, 0].astype(int),
    )


def degrade_detections(detections: Detections, seed: int) -> tuple[Detections, Int64Array]:
    """Simulate a detector: shuffle each frame, add misses and position noise, and remove the ids.

    Returns the degraded detections and their true ids.
    """
    rng = np.random.default_rng(seed)
    order = np.lexsort((rng.random(len(detections)), detections.times))
    kept = detections[order[rng.random(len(detections)) < DETECTION_PROBABILITY]]
    positions = kept.positions + rng.normal(0, POSITION_STD_METERS, kept.positions.shape)
    degraded = Detections(kept.frame_keys, kept.times, positions, kept.interval_seconds)
    return degraded, np.asarray(kept.track_ids)


def compute_idf1(true_ids: Int64Array, predicted_ids: Int64Array) -> float:
    """Compute IDF1 (Ristani et al.) for two labelings of the same detections.

    A predicted id of -1 marks a detection that is in no track.
    """
    is_tracked = predicted_ids >= 0
    rows, columns = (
        np.unique(ids[is_tracked], return_inverse=True)[1] for ids in (true_ids, predicted_ids)
    )
    contingency = np.zeros((rows.max() + 1, columns.max() + 1))
    np.add.at(contingency, (rows, columns), 1)
    true_positive_count = contingency[linear_sum_assignment(contingency, maximize=True)].sum()
    return float(2 * true_positive_count / (len(true_ids) + is_tracked.sum()))


def build_period_batch(detections: Detections, settings: SiteSettings) -> PeriodBatch:
    """Return the periods from time 0 to the last detection, with full camera coverage."""
    period_starts = np.arange(0, int(detections.times[-1]) + 1, settings.period)
    coverage = Observations(
        np.empty(0, np.int64),
        detections.positions[:0],
        np.array([[0, period_starts[-1] + settings.period]]),
        shapely.box(-99, -99, 99, 99),
    )
    return PeriodBatch(period_starts, [coverage], detections)


def compute_period_metrics(detections: Detections, settings: SiteSettings) -> list[CountingResult]:
    """Count each period of `build_period_batch`."""
    batch = build_period_batch(detections, settings)
    return [result for result, _ in count_period_batch(FlowCounter(settings), batch)]


def count_line_crossings(
    detections: Detections, dataset: ReferenceDataset
) -> tuple[int, int] | None:
    """Return the (inward, outward) crossings of the dataset's line, or None if any is unknown."""
    settings = SiteSettings(period=20, line=(CountingLine("line", dataset.line_endpoints),))
    counts = [result.metrics.lines[0] for result in compute_period_metrics(detections, settings)]
    if not all(count.coverage for count in counts):
        return None
    return sum(count.inward for count in counts), sum(count.outward for count in counts)
