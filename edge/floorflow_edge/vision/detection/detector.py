"""Person detection in a single depth frame.

No earlier frame is used. Unlike with background subtraction, a stationary person is still
detected, and a person who leaves causes no false detection.
"""

from pathlib import Path

import numpy as np

from floorflow_common.array_types import Float64Array
from floorflow_common.jit import jit_kernel
from floorflow_edge.settings import ExecutionProvider
from floorflow_edge.sources.frame import DepthFrame
from floorflow_edge.vision.floor.plane import MAX_RANGE_METERS, FloorPlane

from . import box_classifier, heatmap
from .onnx_model import OnnxModel
from .top_view import TopViewProjector

BUNDLED_MODEL_PATHS = {name: Path(__file__).with_name(f"{name}.onnx") for name in ("net", "trees")}
MIN_DETECTION_SCORE = 0.6
MERGE_RADIUS_METERS = 0.27  # Votes closer than this belong to the same head.
MAX_DISTANCE_METERS = MAX_RANGE_METERS + 0.25  # Allows for position error at the range limit.


class PersonDetector:
    """Projects a frame to a top view, runs a model on it and merges the model's votes.

    `model` is the name of a bundled model, or an ONNX file's path relative to `config_directory`.
    """

    def __init__(
        self,
        model: str = "net",
        provider: ExecutionProvider = "cpu",
        config_directory: Path = Path(),
        thread_count: int = 1,
    ) -> None:
        self.model = OnnxModel(
            BUNDLED_MODEL_PATHS.get(model, config_directory / model), provider, thread_count
        )
        backend = box_classifier if self.model.is_box_classifier else heatmap
        backend.validate_model(self.model)
        self._compute_votes = backend.compute_votes
        self._projector: TopViewProjector | None = None

    def detect_people(self, frame: DepthFrame, floor: FloorPlane) -> Float64Array:
        """Return rows of (x, y, score), in meters in the floor frame, by descending score."""
        if self._projector is None or not self._projector.is_valid_for(frame, floor):
            self._projector = TopViewProjector(frame, floor)
        grid = self._projector.project_depth(frame.depth)
        votes = self._compute_votes(self.model, self._projector, grid, MIN_DETECTION_SCORE / 2)
        return suppress_non_maxima(votes, MIN_DETECTION_SCORE)


@jit_kernel
def suppress_non_maxima(votes: Float64Array, min_score: float) -> Float64Array:
    """Merge rows of (x, y, score) into detections by greedy non-maximum suppression.

    The best remaining vote of at least `min_score` absorbs those within MERGE_RADIUS_METERS. The
    detection has its score, and their mean position weighted by squared score. Detections beyond
    MAX_DISTANCE_METERS are dropped.
    """
    votes = votes[np.argsort(-votes[:, 2], kind="mergesort")]
    detections = np.empty((len(votes), 3))
    detection_count = 0
    is_merged = np.zeros(len(votes), np.bool_)
    for i in range(len(votes)):
        if votes[i, 2] < min_score:
            break
        if is_merged[i]:
            continue
        total_weight = sum_dx = sum_dy = 0.0
        for j in range(i, len(votes)):
            dx, dy = votes[j, 0] - votes[i, 0], votes[j, 1] - votes[i, 1]
            if dx * dx + dy * dy < MERGE_RADIUS_METERS * MERGE_RADIUS_METERS and not is_merged[j]:
                is_merged[j] = True
                weight = votes[j, 2] ** 2
                total_weight += weight
                sum_dx += weight * dx
                sum_dy += weight * dy
        x, y = votes[i, 0] + sum_dx / total_weight, votes[i, 1] + sum_dy / total_weight
        if np.hypot(x, y) < MAX_DISTANCE_METERS:
            detections[detection_count, 0], detections[detection_count, 1] = x, y
            detections[detection_count, 2] = votes[i, 2]
            detection_count += 1
    return detections[:detection_count]
