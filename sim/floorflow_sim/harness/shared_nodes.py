"""Runs several real nodes in little memory: `python -m floorflow_sim.harness.shared_nodes FILE...`.

Each node's service is a thread. Each camera still has its own process, forked from one server that
has loaded the libraries and the kernels, so that the processes share those pages.
"""

import logging
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from pathlib import Path
from typing import cast

from floorflow_common.cli import install_stop_handlers
from floorflow_common.errors import InputError
from floorflow_common.imports import preload_sqlite_utils
from floorflow_edge.service import camera_worker
from floorflow_edge.service.camera_supervisor import WORKER_ENVIRONMENT, CameraSupervisor
from floorflow_edge.settings import load_node_settings

CONTEXT = multiprocessing.get_context("forkserver")


class _ForkedWorker:
    """A forked camera process, with the methods of `Popen` that its supervisor calls."""

    def __init__(self, pipe: Connection) -> None:
        self._process = CONTEXT.Process(target=camera_worker.main, args=[pipe], daemon=True)
        self._process.start()

    def kill(self) -> None:
        self._process.kill()

    def wait(self, timeout: float) -> None:
        self._process.join(timeout)


class _ForkingSupervisor(CameraSupervisor):
    def spawn_worker(self, pipe: Connection) -> subprocess.Popen[bytes]:
        return cast("subprocess.Popen[bytes]", _ForkedWorker(pipe))


def run_nodes(config_paths: list[Path], stop_event: threading.Event) -> None:
    """Run a node for each of `config_paths`, until all end, one fails or `stop_event` is set."""
    preload_sqlite_utils()
    # The camera processes import this module too, and need none of the service.
    from floorflow_edge.service.main_loop import NodeClock, run_main_loop

    def run_node(path: Path) -> None:
        settings = load_node_settings(path)
        cameras = [_ForkingSupervisor(camera, settings, path.parent) for camera in settings.camera]
        run_main_loop(settings, path.parent, cameras, NodeClock(), stop_event)

    with ThreadPoolExecutor(len(config_paths)) as executor:
        futures = [executor.submit(run_node, path) for path in config_paths]
        wait(futures, return_when=FIRST_EXCEPTION)
        stop_event.set()
    for future in futures:
        future.result()


def main() -> None:
    """Run the nodes whose settings files the arguments name."""
    logging.basicConfig(format="floorflow-edge: %(message)s")
    logging.getLogger("floorflow").setLevel(logging.INFO)
    os.environ.update(WORKER_ENVIRONMENT)
    CONTEXT.set_forkserver_preload([f"{__package__}.fork_server_preload"])
    try:
        run_nodes([Path(argument) for argument in sys.argv[1:]], install_stop_handlers())
    except InputError as error:
        sys.exit(f"floorflow-edge: {error}")


if __name__ == "__main__":
    main()
