"""Depth frames and camera intrinsics. Source plug-ins yield `DepthFrame` objects."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from floorflow_common.array_types import Float64Array, UInt16Array

MIN_DEPTH_METERS = 0.3  # No camera measures a smaller depth.


class Intrinsics(NamedTuple):
    """The focal lengths and principal point of a pinhole camera, in pixels."""

    fx: float
    fy: float
    cx: float
    cy: float

    def scale_for_stride(self, stride: int) -> Intrinsics:
        """Return the intrinsics of `image[::stride, ::stride]`."""
        return Intrinsics(*(value / stride for value in self))

    @property
    def inverse_matrix(self) -> Float64Array:
        """The inverse camera matrix, which maps a pixel (u, v, 1) to its point at depth 1."""
        fx, fy, cx, cy = self
        return np.array([[1 / fx, 0, -cx / fx], [0, 1 / fy, -cy / fy], [0, 0, 1]])


@dataclass(frozen=True)
class DepthFrame:
    """A depth image, with the calibration that converts its pixels to points in meters."""

    name: str
    time: float  # Monotonic seconds from a camera; from a file, seconds on the recording's clock.
    depth: UInt16Array  # (rows, columns), along the optical axis; 0 means no measurement.
    unit: float  # Meters per unit of `depth`.
    intrinsics: Intrinsics
    share_read: float = 0.0  # The fraction of the file that precedes this frame.
    slow_usb: bool = False


def compute_nonzero_quantile[T: np.number](images: NDArray[T], quantile: float) -> NDArray[T]:
    """Return the nearest-rank `quantile` of the nonzero values along axis 0, or 0 if all are zero.

    `images` must not contain negative values.
    """
    zero_counts = (images == 0).sum(axis=0)
    ranks = np.rint(zero_counts + quantile * (len(images) - 1 - zero_counts)).astype(int)
    return np.take_along_axis(np.sort(images, axis=0), ranks.clip(max=len(images) - 1)[None], 0)[0]
