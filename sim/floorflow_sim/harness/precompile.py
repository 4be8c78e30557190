"""Fills the kernel cache for a node with a simulated camera.

Run it as `python -m floorflow_sim.harness.precompile`.
"""

from floorflow_edge.service.precompile import precompile_node
from floorflow_sim.scenarios.checkpoint import CAMERA_RIGS
from floorflow_sim.sensors.rendered_camera import render_depth_frames

PEAK_SECONDS = 7 * 3600


def precompile_simulated_node() -> None:
    """Compile the kernels of the node, the crowd simulation and the renderer."""
    precompile_node()
    next(render_depth_frames(next(iter(CAMERA_RIGS)), PEAK_SECONDS, PEAK_SECONDS + 1, 1))


if __name__ == "__main__":
    precompile_simulated_node()
