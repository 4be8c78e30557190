"""Detection of a knocked or covered camera, and tracking of its visible floor region."""

from collections.abc import Sequence

import numpy as np

from floorflow_common.array_types import BoolArray, Float64Array
from floorflow_common.protocol import CameraFault
from floorflow_edge.sources.frame import DepthFrame, compute_nonzero_quantile
from floorflow_edge.vision.floor.plane import FloorPlane

from .background_model import BackgroundModel
from .visibility import VisibilityMap

SAMPLE_INTERVAL_SECONDS = 0.9  # Just under 1 s, so that every frame of a 1 Hz camera is sampled.
SAMPLES_PER_ROTATION_TEST = 3
DEBOUNCE_TEST_COUNT = 2  # This many consecutive tests set or clear the `knocked` fault.
MAX_COVERED_FRACTION = 0.4
COVER_DEBOUNCE_SECONDS = 3.0  # A shorter occlusion is probably a person passing close by.


class TamperDetector:
    """Compares frames with a background model of `observations`: startup frames and detections."""

    def __init__(
        self, floor: FloorPlane, observations: Sequence[tuple[DepthFrame, Float64Array]]
    ) -> None:
        self._background = BackgroundModel(floor, observations)
        self._visibility = VisibilityMap(observations[0][0], floor)
        for frame, detections in observations:
            self._visibility.add_observation(frame, detections, self._background)
        self._visibility.update_mask()
        self._empty_mask = np.zeros_like(self._visibility.visibility_mask)
        self._last_sample_time = -np.inf
        self._inverse_depths: list[Float64Array] = []
        self._covered_since: float | None = None
        self._is_knocked = False
        self._disagreement_count = 0  # Consecutive rotation tests that contradict `_is_knocked`.

    @property
    def is_stable(self) -> bool:
        """Whether there is no sign of a knock or a cover, even an unconfirmed one."""
        return not (self._is_knocked or self._disagreement_count) and self._covered_since is None

    def check_frame(
        self, frame: DepthFrame, detections: Float64Array
    ) -> tuple[BoolArray, CameraFault | None]:
        """Update the state, and return the visibility mask over VIEW_CELL_CENTERS and any fault.

        The mask is empty during a fault, and also while a cover is still being debounced.
        """
        if self._background.compute_covered_fraction(frame) <= MAX_COVERED_FRACTION:
            self._covered_since = None
            if frame.time - self._last_sample_time >= SAMPLE_INTERVAL_SECONDS:
                self._last_sample_time = frame.time
                self._add_sample(frame, detections)
        elif self._covered_since is None:
            self._covered_since = frame.time
        if self._is_knocked:
            return self._empty_mask, "knocked"
        if self._covered_since is None:
            return self._visibility.visibility_mask, None
        is_confirmed = frame.time - self._covered_since >= COVER_DEBOUNCE_SECONDS
        return self._empty_mask, "covered" if is_confirmed else None

    def _add_sample(self, frame: DepthFrame, detections: Float64Array) -> None:
        """Buffer `frame`, and test the median of each SAMPLES_PER_ROTATION_TEST for a rotation.

        The background and the visibility map are updated only while the camera is stable.
        """
        was_stable = self.is_stable
        if was_stable:
            self._visibility.add_observation(frame, detections, self._background)
        self._inverse_depths.append(self._background.compute_inverse_depth(frame, detections))
        if len(self._inverse_depths) < SAMPLES_PER_ROTATION_TEST:
            return
        median = compute_nonzero_quantile(np.array(self._inverse_depths), 0.5)
        self._inverse_depths.clear()
        has_rotated = self._background.has_camera_rotated(median)
        self._disagreement_count = (
            self._disagreement_count + 1 if has_rotated != self._is_knocked else 0
        )
        if self._disagreement_count == DEBOUNCE_TEST_COUNT:
            self._is_knocked = has_rotated
            self._disagreement_count = 0
        if was_stable and not has_rotated:
            self._background.update_background(median)
            self._visibility.update_mask()
