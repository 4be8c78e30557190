"""Training of the baseline random forest, on the same rooms as the network."""

from collections.abc import Sequence

import numpy as np
from rich.progress import track
from scipy.spatial.distance import cdist
from skl2onnx import convert_sklearn
from skl2onnx.common.data_types import FloatTensorType
from sklearn.ensemble import RandomForestRegressor

from floorflow_common.array_types import BoolArray, Float32Array
from floorflow_edge.vision.detection import box_classifier
from floorflow_edge.vision.detection.top_view import CELL_METERS

from .dataset import MAX_POSITIVE_DISTANCE_METERS, MIN_NEGATIVE_DISTANCE_METERS, TrainingExample

RANDOM_BOXES_PER_ROOM = 40
MIN_HARD_NEGATIVE_SCORE = 0.1


def fit_trees(examples: Sequence[TrainingExample], seed: int) -> bytes:
    """Fit a forest with one round of hard negative mining, and return it as an ONNX model."""
    forest = _fit_forest(examples, _fit_forest(examples[: len(examples) // 6], None, seed), seed)
    inputs = [("features", FloatTensorType([None, box_classifier.FEATURE_COUNT]))]
    # The onnxruntime available for JetPack 6 cannot load later opsets or IR versions.
    model = convert_sklearn(forest, "trees", inputs, target_opset={"": 17, "ai.onnx.ml": 3})
    model.ir_version = 10
    return model.SerializeToString()


def _fit_forest(
    examples: Sequence[TrainingExample], mining_forest: RandomForestRegressor | None, seed: int
) -> RandomForestRegressor:
    """Fit a forest to boxes from `examples`, including the hard negatives of `mining_forest`."""
    rng = np.random.default_rng(seed)
    samples = [
        _sample_boxes(example, mining_forest, rng) for example in track(examples, "Scanning boxes")
    ]
    forest = RandomForestRegressor(
        16, max_features=0.35, max_leaf_nodes=1200, min_samples_leaf=5, n_jobs=-1, random_state=seed
    )
    return forest.fit(*map(np.concatenate, zip(*samples, strict=True))).set_params(n_jobs=1)


def _sample_boxes(
    example: TrainingExample, mining_forest: RandomForestRegressor | None, rng: np.random.Generator
) -> tuple[Float32Array, BoolArray]:
    """Return the features of one room's training boxes, and whether each is on a visible head.

    Most negatives are plain wall, so only a random sample is kept, plus every one that
    `mining_forest` scores above MIN_HARD_NEGATIVE_SCORE.
    """
    cells, features = box_classifier.extract_box_features(example.build_dense_grid())
    distances = cdist(cells, example.head_labels[:, :2]) * CELL_METERS
    is_positive = (
        distances[:, example.head_labels[:, 2] > 0].min(axis=1, initial=np.inf)
        < MAX_POSITIVE_DISTANCE_METERS
    )
    is_sampled = rng.permutation(len(cells)) < RANDOM_BOXES_PER_ROOM
    if mining_forest and len(cells):
        is_sampled |= mining_forest.predict(features) > MIN_HARD_NEGATIVE_SCORE
    is_kept = is_positive | (
        is_sampled & (distances.min(axis=1, initial=np.inf) > MIN_NEGATIVE_DISTANCE_METERS)
    )
    return features[is_kept], is_positive[is_kept]
