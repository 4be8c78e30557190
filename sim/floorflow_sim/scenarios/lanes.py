"""People who walk in straight lanes under a grid of cameras, as a pure function of time.

Any process can therefore cheaply reproduce any camera's detections. This module imports only what
a node imports.
"""

import numpy as np

from floorflow_common import protocol

CAMERA_SPACING_METERS = 6.0
VIEW_HALF_WIDTH_METERS = 3.25
PACKED_VISIBILITY_MASK = protocol.pack_visibility_mask(
    abs(protocol.VIEW_CELL_CENTERS).max(axis=-1) < VIEW_HALF_WIDTH_METERS
)
POSITION_STD_METERS = 0.04
CYCLE_SECONDS = 60  # In this time, every walker advances by a whole number of camera spacings.
# In m/s. Each lane has one walker per camera, which puts ten in each view, overlaps included.
LANE_VELOCITIES = (
    CAMERA_SPACING_METERS / CYCLE_SECONDS * np.array([12, -13, 10, -14, 15, -9, 11, -12, 13])
)


def simulate_packed_detections(
    timestamp: float,
    camera_column: int = 0,
    walker_fraction: float = 1.0,
    walkers_per_lane: int = 1,
) -> bytes:
    """Return the packed positions that a camera in `camera_column` detects at `timestamp`.

    A hash of each walker's id selects roughly `walker_fraction` of them, the same in every camera.
    """
    # One entry per walker in each of the 3x3 grid tiles around a camera.
    lane_indices, tile_x, tile_y, ranks = np.mgrid[
        : len(LANE_VELOCITIES), -1:2, -1:2, :walkers_per_lane
    ].reshape(4, -1)
    offsets = lane_indices * 2.3 + ranks * CAMERA_SPACING_METERS / walkers_per_lane
    tiles_passed, x = np.divmod(
        LANE_VELOCITIES[lane_indices] * timestamp + offsets, CAMERA_SPACING_METERS
    )
    y = (lane_indices + 0.5) / len(LANE_VELOCITIES) * CAMERA_SPACING_METERS
    positions = (
        np.c_[x + CAMERA_SPACING_METERS * tile_x, y + CAMERA_SPACING_METERS * tile_y]
        - CAMERA_SPACING_METERS / 2
    )
    walker_ids = (camera_column + tile_x - tiles_passed) * len(LANE_VELOCITIES) + lane_indices
    positions = positions[
        (abs(positions) < VIEW_HALF_WIDTH_METERS).all(axis=1)
        & (np.sin(walker_ids**2 % 1e6) / 2 + 0.5 <= walker_fraction)
    ]
    rng = np.random.default_rng([round(timestamp * 100), camera_column])
    positions += rng.normal(0, POSITION_STD_METERS, positions.shape)
    return protocol.pack_positions(positions[positions[:, 0].argsort()])
