"""Scoring of a detector against the ground truth of rendered rooms."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from floorflow_common.array_types import BoolArray, Float64Array
from floorflow_edge.vision.floor.plane import MAX_RANGE_METERS
from floorflow_sim.rendering.rooms import RenderedRoom

MAX_MATCH_DISTANCE_METERS = 0.4


@dataclass(frozen=True)
class DetectionScore:
    """Detection counts and position errors. Scores of several rooms can be added."""

    errors_meters: tuple[float, ...] = ()  # One per true positive.
    false_positive_count: int = 0
    false_negative_count: int = 0

    def __add__(self, other: DetectionScore) -> DetectionScore:
        return DetectionScore(
            self.errors_meters + other.errors_meters,
            self.false_positive_count + other.false_positive_count,
            self.false_negative_count + other.false_negative_count,
        )

    @property
    def f1(self) -> float:
        """The F1 score, 2 TP / (2 TP + FP + FN)."""
        error_count = self.false_positive_count + self.false_negative_count
        return 2 * len(self.errors_meters) / (2 * len(self.errors_meters) + error_count)

    @property
    def median_error_meters(self) -> float:
        return float(np.median(self.errors_meters))

    def __str__(self) -> str:
        return (
            f"F1 {self.f1:.3f} ({len(self.errors_meters)} right, "
            f"{self.false_positive_count} false, {self.false_negative_count} missed), "
            f"median error {100 * self.median_error_meters:.1f} cm"
        )


def match_detections(
    room: RenderedRoom, detections: Float64Array
) -> tuple[BoolArray, Float64Array, BoolArray]:
    """Match `detections`, rows of (x, y, ...), to the room's people by minimum-cost assignment.

    Returns whether each person is scored, each person's error in meters (infinite if unmatched),
    and whether each detection is a false positive. A person is scored if the head is visible and
    in range. A detection that is out of range, or matches an unscored person, is not penalized.
    """
    is_scored = room.is_head_visible & (
        np.hypot(room.head_positions[:, 0], room.head_positions[:, 1]) <= MAX_RANGE_METERS
    )
    distances = cdist(detections[:, :2], room.head_positions[:, :2])
    # Of two people near one detection, the scored person takes priority.
    costs = np.where(
        distances < MAX_MATCH_DISTANCE_METERS,
        distances + MAX_MATCH_DISTANCE_METERS * ~is_scored,
        10,
    )
    rows, columns = linear_sum_assignment(costs)
    is_matched = distances[rows, columns] < MAX_MATCH_DISTANCE_METERS
    errors = np.full(len(is_scored), np.inf)
    errors[columns[is_matched]] = distances[rows, columns][is_matched]
    is_false_positive = np.hypot(detections[:, 0], detections[:, 1]) <= MAX_RANGE_METERS
    is_false_positive[rows[is_matched]] = False
    return is_scored, errors, is_false_positive


def score_detections(room: RenderedRoom, detections: Float64Array) -> DetectionScore:
    """Score one room's `detections` by the rules of `match_detections`."""
    is_scored, errors, is_false_positive = match_detections(room, detections)
    is_detected = is_scored & np.isfinite(errors)
    return DetectionScore(
        tuple(errors[is_detected]),
        int(is_false_positive.sum()),
        int(is_scored.sum() - is_detected.sum()),
    )
