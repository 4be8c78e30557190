"""A node with several cameras, run as a user runs it, into a real hub."""

import subprocess
from dataclasses import replace

import numpy as np
import psutil
import pytest

from floorflow_common import keys
from floorflow_hub.application import open_hub
from floorflow_hub.core.settings import (
    SiteCameraSettings,
    SiteNodeSettings,
    SiteSettings,
)
from floorflow_hub.inputs.nodes import health
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.map_history import load_history
from floorflow_hub.storage.series import Series
from floorflow_sim.rendering.ray_caster import CameraRig
from support.commands import start_command, wait_until
from support.depth import DEFAULT_RIG, INTRINSICS_ARGUMENT, render_depth_frame, save_pngs
from support.web import LOOPBACK_HUB_SETTINGS, SteppingAdminClient


def build_site_settings(directory, names):
    """Build the settings of one node whose cameras, `names`, are 20 m apart."""
    cameras = tuple(SiteCameraSettings(name, 20 * n, 0, 90) for n, name in enumerate(names))
    node = SiteNodeSettings("box", keys.load_public_key(directory / "node-data"), cameras)
    return SiteSettings(period=4, hub=LOOPBACK_HUB_SETTINGS, node=(node,))


def write_node_settings(directory, hub, camera_tables):
    """Write a node.toml for `hub`, with one [[camera]] table for each string."""
    hub_key = keys.load_public_key(hub.data_directory)
    header = f'hub = "{hub.node_server.address}"\nhub_key = "{hub_key}"\n'
    tables = "".join(f"[[camera]]\n{table}\n" for table in camera_tables)
    (directory / "node.toml").write_text(header + tables)


def test_knocked_and_covered_cameras_are_reported_and_lower_coverage(tmp_path, caplog, monkeypatch):
    def render_camera_frame(name, second):
        """Render one person. From second 11, one camera is tilted and one is covered."""
        rig = replace(DEFAULT_RIG, tilt=48) if name == "knocked" and second >= 11 else DEFAULT_RIG
        frame = render_depth_frame([(0, 3)], rig, second)
        return replace(frame, depth=frame.depth * (name != "covered" or second < 11))

    names = ["steady", "knocked", "covered"]
    for name in names:
        save_pngs(tmp_path / name, [render_camera_frame(name, second) for second in range(30)])
    settings = build_site_settings(tmp_path, names)
    with open_hub(settings, tmp_path, is_analysis_enabled=False) as hub:
        cameras = [
            f'name = "{n}"\nsource = "{n}"\nfps = 1\nintrinsics = [{INTRINSICS_ARGUMENT}]'
            for n in names
        ]
        cameras[0] += "\nmount = {height = 3.2, tilt = 45, roll = 4}"
        write_node_settings(tmp_path, hub, cameras)
        with start_command("edge", "run", cwd=tmp_path, stderr=subprocess.PIPE) as node:
            wait_until(
                lambda: node.poll() is not None and hub.is_idle,
                "the recordings to end and be stored",
                on_poll=hub.run_iteration,
            )
            node_log = node.stderr.read()
        monkeypatch.setattr(health, "FRAME_TIMEOUT_SECONDS", 3600)  # The recordings have ended.
        metrics_text = SteppingAdminClient(hub).send_request("GET", "/metrics").body.decode()

    assert (
        "camera steady is 3.20 m high, 45.0 degrees down, rolled 4.0; its model runs on cpu"
        in node_log
    )
    assert "camera steady sees 2" in node_log
    for log, prefix in ((node_log, ""), (caplog.text, "box/")):
        assert log.count(f"camera {prefix}knocked has been knocked") == 1
        assert log.count(f"camera {prefix}covered is covered") == 1
    assert 'floorflow_camera_fault{camera="box/knocked",fault="knocked"} 1' in metrics_text
    assert 'floorflow_view_square_metres{camera="box/covered"} 0' in metrics_text
    with open_hub_database(tmp_path / "hub-data", is_writable=False) as database:
        history = load_history(Series.find_active(database, settings, "floor"))
    full_index = history.coverage.argmax()
    assert (history.coverage[full_index], history.mean_people_counts[full_index]) == pytest.approx(
        (1, 3), abs=0.01
    )
    assert (history.coverage[-1], history.mean_people_counts[-1]) == pytest.approx(
        (1 / 3, 1), abs=0.03
    )


@pytest.mark.usefixtures("rs")
def test_running_node_uses_under_300_mb(tmp_path):
    rig = CameraRig(3.2, 45, resolution=(848, 480))
    crowd = render_depth_frame(np.mgrid[-3:3, 1:5].reshape(2, -1).T, rig).depth
    np.save(tmp_path / "a.npy", crowd)
    with open_hub(build_site_settings(tmp_path, ["a"]), tmp_path, is_analysis_enabled=False) as hub:
        write_node_settings(tmp_path, hub, [f'name = "a"\nsource = "still:{tmp_path}/a.npy"'])
        with start_command("edge", "run", cwd=tmp_path) as node:
            frame_counts = hub.pipeline.receiver.health.received_frame_counts
            wait_until(lambda: frame_counts.total() > 60, "60 frames", on_poll=hub.run_iteration)
            service = psutil.Process(node.pid)
            processes = [service, *service.children(recursive=True)]
            pss_bytes = [process.memory_full_info().pss for process in processes]
            has_sdk = [
                any("pyrealsense2" in mapping.path for mapping in process.memory_maps())
                for process in processes
            ]
    assert has_sdk == [False, False, True]  # The service, the camera's process, the frame grabber.
    assert 100e6 < sum(pss_bytes) < 300e6
