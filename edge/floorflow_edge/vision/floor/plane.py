"""The floor plane relative to a camera, and the floor coordinate frame that it defines."""

from dataclasses import dataclass

import numpy as np

from floorflow_common.array_types import Float64Array
from floorflow_edge.sources.frame import DepthFrame

MAX_RANGE_METERS = 6.0  # Along the floor. Beyond it, stereo depth is too noisy to detect people.
HEAD_HEIGHT_METERS = 1.6  # A standing adult's. The models' input depends on it: retrain if changed.
# Images are subsampled to about this focal length, which leaves no top-view cell empty at 6 m.
TARGET_FOCAL_LENGTH_PIXELS = 200


@dataclass(frozen=True)
class FloorPlane:
    """The floor's normal and distance in camera coordinates."""

    down_vector: Float64Array  # A unit vector; x is right, y is down the image and z is forward.
    camera_height: float  # Meters.
    fit_score: float = 1.0  # For an estimated plane, about the fraction of samples that lie on it.

    @classmethod
    def from_mount(cls, height: float, tilt: float, roll: float = 0) -> FloorPlane:
        """Build the plane for a camera `height` meters above the floor.

        Angles are in degrees. `tilt` is down from the horizontal, and `roll` lowers the right side.
        """
        tilt, roll = np.radians([tilt, roll])
        down_vector = [np.sin(roll) * np.cos(tilt), np.cos(roll) * np.cos(tilt), np.sin(tilt)]
        return cls(np.array(down_vector), height)

    def __str__(self) -> str:
        tilt = np.degrees(np.arcsin(min(self.down_vector[2], 1)))
        # For a camera that points straight down, roll is only a rotation about the vertical.
        roll = f", rolled {np.degrees(np.arctan2(*self.down_vector[:2])):.1f}" if tilt < 80 else ""
        return f"{self.camera_height:.2f} m high, {tilt:.1f} degrees down{roll}"

    @property
    def axes(self) -> Float64Array:
        """The floor frame's x, y and z axes as rows, in camera coordinates. z is up."""
        x_axis = np.array([1.0, 0, 0]) - self.down_vector[0] * self.down_vector
        x_axis /= np.linalg.norm(x_axis)
        return np.array([x_axis, np.cross(-self.down_vector, x_axis), -self.down_vector])

    def compute_headroom(self, frame: DepthFrame, positions: Float64Array) -> Float64Array:
        """Return the greatest height in the view frustum above each position, or 0 if none is.

        `positions` has shape (..., 2). Positions and heights are in meters.
        """
        fx, fy, cx, cy = frame.intrinsics
        row_count, column_count = frame.depth.shape
        # The inward normals of the frustum's four side planes, in the floor frame.
        normals = (
            np.array(
                [[fx, 0, cx], [-fx, 0, column_count - cx], [0, fy, cy], [0, -fy, row_count - cy]]
            )
            @ self.axes.T
        )
        normal_z = np.where(abs(normals[:, 2]) < 1e-9, 1e-9, normals[:, 2])
        plane_heights = self.camera_height - positions @ normals[:, :2].T / normal_z
        max_heights = np.where(normal_z < 0, plane_heights, np.inf).min(axis=-1)
        min_heights = np.where(normal_z > 0, plane_heights, 0).max(axis=-1)
        return np.where(max_heights > min_heights, max_heights, 0)
