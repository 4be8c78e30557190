"""Piecewise linear trajectories, and the detections that a camera would sample from them."""

import numpy as np

from floorflow_hub.core.detections import Detections


def build_trajectory(*waypoints):
    """Return `waypoints`, each (time, x, y), as an array of shape (n, 3)."""
    return np.array(waypoints, float)


def sample_detections(trajectories, fps, noise_std_meters=0.0, phase_seconds=0.0, include_ids=True):
    """Sample `trajectories` at `fps` with seeded noise. A track id is its trajectory's index."""
    blocks = []
    for track_id, trajectory in enumerate(trajectories):
        frames = np.arange(np.ceil(trajectory[0, 0] * fps), trajectory[-1, 0] * fps + 1e-6)
        times = frames / fps + phase_seconds
        x, y = (np.interp(times, trajectory[:, 0], axis) for axis in trajectory.T[1:])
        blocks.append(np.c_[times, x, y, np.full(len(times), track_id)])
    rows = np.vstack(blocks)
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    positions = rows[:, 1:3] + np.random.default_rng(0).normal(0, noise_std_meters, (len(rows), 2))
    times = rows[:, 0].copy()
    return Detections(
        times, times, positions, 1 / fps, rows[:, 3].astype(int) if include_ids else None
    )
