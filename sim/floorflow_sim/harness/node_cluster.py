"""Real node processes that render the simulated checkpoint and report to a real hub."""

import subprocess
import sys
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from floorflow_common import keys, settings_file
from floorflow_common.errors import InputError
from floorflow_common.progress import show_progress
from floorflow_edge.settings import CameraSettings, NodeSettings
from floorflow_hub.core.settings import HubSettings, SiteCameraSettings, SiteNodeSettings
from floorflow_hub.service.main_loop import HubService
from floorflow_sim.scenarios.checkpoint import CAMERA_RIGS

type NodeProcesses = list[subprocess.Popen[bytes]]


def build_enrolled_nodes(
    key_directory: Path, camera_names: Collection[str]
) -> tuple[SiteNodeSettings, ...]:
    """Build one node per camera, with the camera's true pose and a key under `key_directory`."""
    return tuple(
        SiteNodeSettings(
            name,
            keys.load_public_key(key_directory / name),
            (SiteCameraSettings(name, rig.x, rig.y, rig.heading),),
        )
        for name, rig in CAMERA_RIGS.items()
        if name in camera_names
    )


@contextmanager
def run_node_processes(
    hub: HubService,
    directory: Path,
    sources: Mapping[str, str],
    fps: int,
    *,
    shares_memory: bool = False,
) -> Iterator[NodeProcesses]:
    """Run a node in `directory` for each (name, source URI), and terminate them all on exit.

    With `shares_memory`, one `shared_nodes` process runs them all, and is listed once for each.
    """
    with ExitStack() as stack:

        def start_module(*arguments: str) -> subprocess.Popen[bytes]:
            process = subprocess.Popen([sys.executable, "-m", *arguments], cwd=directory)
            stack.enter_context(process)
            stack.callback(process.terminate)
            return process

        for name, source in sources.items():
            settings = NodeSettings(
                hub=hub.node_server.address,
                hub_key=keys.load_public_key(directory / HubSettings().data),
                camera=(CameraSettings(name, source, fps),),
                data=name,
            )
            settings_file.create_settings_file(directory / f"{name}.toml", settings)
        paths = [f"{name}.toml" for name in sources]
        if shares_memory:
            yield [start_module(f"{__package__}.shared_nodes", *paths)] * len(paths)
        else:
            yield [start_module("floorflow_edge", "run", "--config", path) for path in paths]


def wait_for_frames(
    hub: HubService, nodes: NodeProcesses, min_frame_count: int, stop_event: threading.Event
) -> None:
    """Run the hub's loop until every node has sent `min_frame_count` frames and the hub is idle.

    Returns early if `stop_event` is set, and raises InputError if a node fails.
    """
    frame_counts = hub.pipeline.receiver.health.received_frame_counts
    with show_progress("Frames at the hub") as update_progress:
        while not stop_event.is_set():
            hub.run_iteration()
            update_progress(min(1, frame_counts.total() / (min_frame_count * len(nodes))))
            if (
                len(frame_counts) == len(nodes)
                and min(frame_counts.values()) >= min_frame_count
                and hub.is_idle
            ):
                return
            if exit_codes := [node.returncode for node in nodes if node.poll()]:
                raise InputError(
                    f"a node has failed with exit code {exit_codes[0]}; see its error message above"
                )
