"""Measure a new node's first start: `cd scripts/benchmarks && python -m interfaces.first_frame`.

It fills empty caches as the package's postinst does, and then starts a node on a simulated camera.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from floorflow_hub.application import open_hub
from floorflow_hub.core.settings import HubSettings, SiteSettings
from floorflow_sim.harness.node_cluster import build_enrolled_nodes, run_node_processes

CAMERA_NAME = "south-1"
FPS = 15


def main() -> None:
    """Print the time to fill the caches, and then the time until the hub has the first frame."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["NUMBA_CACHE_DIR"] = str(directory / "numba")
        os.environ["PYTHONPYCACHEPREFIX"] = str(directory / "python")
        for module in ("floorflow_edge.service.precompile", "floorflow_sim.harness.precompile"):
            start_time = time.perf_counter()
            subprocess.run([sys.executable, "-m", module], check=True)
            print(f"{module}: {time.perf_counter() - start_time:.1f} s", flush=True)
        cached_count = len(list(directory.rglob("*.nbc")))
        settings = SiteSettings(
            hub=HubSettings(listen="tcp://127.0.0.1:*", web_port=0),
            node=build_enrolled_nodes(directory, [CAMERA_NAME]),
        )
        sources = {CAMERA_NAME: f"sim:camera={CAMERA_NAME}"}
        with open_hub(settings, directory, is_analysis_enabled=False) as hub:
            start_time = time.perf_counter()
            with run_node_processes(hub, directory, sources, FPS) as (node,):
                while not hub.pipeline.receiver.health.received_frame_counts and not node.poll():
                    hub.run_iteration()
                print(f"First frame at the hub: {time.perf_counter() - start_time:.1f} s")
        print(
            f"Kernels compiled at the start: {len(list(directory.rglob('*.nbc'))) - cached_count}"
        )


if __name__ == "__main__":
    main()
