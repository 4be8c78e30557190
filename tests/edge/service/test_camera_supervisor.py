"""The supervision of a real camera process: restarts, latched faults, aiming and memory locking."""

import shutil
import signal
from itertools import count
from pathlib import Path

import numpy as np
import psutil
import pytest

from floorflow_common.errors import InputError
from floorflow_edge import memory_lock
from floorflow_edge.service import main_loop
from floorflow_edge.service.camera_messages import FrameResult
from floorflow_edge.service.camera_supervisor import STALL_TIMEOUT_SECONDS, CameraSupervisor
from floorflow_edge.settings import CameraSettings, NodeSettings
from support.commands import wait_until
from support.depth import render_depth_frame

KNOCKED_RESULT = FrameResult(0, bytes(288), "knocked", b"")


@pytest.fixture
def supervisor(tmp_path, monkeypatch):
    """A supervisor whose process has not started, and will read frames from `fake_source`."""
    shutil.copy(Path(__file__).with_name("fake_source.py"), tmp_path)
    metadata_directory = tmp_path / "fake_source-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "entry_points.txt").write_text(
        "[floorflow.sources]\nfake = fake_source:stream_frames\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    frame = render_depth_frame([(0, 3)])
    np.savez(tmp_path / "frame.npz", depth=frame.depth, intrinsics=frame.intrinsics)
    camera = CameraSettings("left", f"fake:{tmp_path}/frame.npz", fps=1)
    supervisor = CameraSupervisor(camera, NodeSettings("", "", (camera,)), tmp_path)
    yield supervisor
    supervisor.stop()


def wait_for_results(supervisor, now=0):
    """Poll `supervisor` at the simulated time `now` until it has results, and return them."""
    return wait_until(lambda: supervisor.collect_results(now, 10), "frame results")


@pytest.mark.parametrize(
    ("signal_number", "expected"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "no frames arrive")]
)
def test_supervisor_restarts_dead_or_hung_process(supervisor, signal_number, expected):
    other_processes = set(psutil.Process().children())
    wait_for_results(supervisor)
    (process,) = set(psutil.Process().children()) - other_processes
    process.send_signal(signal_number)
    wait_until(
        lambda: process.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED),
        "the camera process to exit or stop",
    )
    clock = count(0, int(STALL_TIMEOUT_SECONDS) + 1)
    wait_until(
        lambda: not supervisor.collect_results(next(clock), 1000) and supervisor.failure_message,
        "the supervisor to report the failure",
    )
    assert expected in supervisor.failure_message
    assert not process.is_running()
    wait_for_results(supervisor, next(clock))
    assert supervisor.failure_message is None


def test_supervisor_latches_knocked_fault_across_restart(supervisor):
    supervisor._process_result(KNOCKED_RESULT)
    results = wait_for_results(supervisor)
    assert {result._replace(time=0) for result in results} == {KNOCKED_RESULT}
    assert results[0].time != 0


def test_camera_process_locks_memory_where_permitted(supervisor):
    other_processes = set(psutil.Process().children())
    results = []
    while len(results) <= 6:  # Memory is locked again after the 5 startup frames.
        results += wait_for_results(supervisor)
    (process,) = set(psutil.Process().children()) - other_processes
    status = Path(f"/proc/{process.pid}/status").read_text()
    locked_kilobytes = int(status.split("VmLck:")[1].split()[0])
    assert (locked_kilobytes > 100_000) == memory_lock.can_lock_memory()


def test_node_rejects_disk_swap_when_memory_cannot_be_locked(tmp_path, monkeypatch):
    zram_only = "Filename Type\n/dev/zram0 partition\n"
    assert not memory_lock.has_disk_swap(zram_only)
    assert memory_lock.has_disk_swap(zram_only + "/swapfile file\n")
    monkeypatch.setattr(memory_lock, "has_disk_swap", lambda _: True)
    monkeypatch.setattr(memory_lock, "can_lock_memory", lambda: False)
    with pytest.raises(InputError, match="turn swap off"):
        main_loop.run_node(NodeSettings("", "", (CameraSettings("a"),)), tmp_path, None)


def test_aiming_reaches_process_and_clears_knocked_fault(supervisor):
    def wait_for_fault(expected_fault):
        wait_until(
            lambda: any(
                result.fault == expected_fault and any(result.visibility_mask)
                for result in supervisor.collect_results(0, 10)
            ),
            f"a result with visible floor and fault {expected_fault}",
        )

    supervisor._process_result(KNOCKED_RESULT)
    wait_for_results(supervisor)
    supervisor.set_aiming(True)
    wait_for_fault("aiming")
    supervisor.set_aiming(False)
    wait_for_fault(None)
