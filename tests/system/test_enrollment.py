"""Enrollment with single-use codes, replacement of a node, and aiming mode."""

import time
from contextlib import closing

import numpy as np
import pytest
import zmq

from floorflow_common import keys, protocol
from floorflow_common.errors import InputError
from floorflow_common.keys import generate_enrollment_code, parse_enrollment_code
from floorflow_edge.service import frame_processing
from floorflow_edge.service.camera_messages import CameraStartupInfo
from floorflow_edge.service.connection import HubConnection
from floorflow_edge.service.enrollment import enroll_node
from floorflow_edge.settings import CameraSettings, NodeSettings, load_node_settings
from floorflow_edge.sources.frame import DepthFrame
from floorflow_hub.core.settings import SiteSettings, load_site_settings
from floorflow_sim.harness.deliveries import build_utc_delivery
from floorflow_sim.rendering.ray_caster import CameraRig
from support.commands import run_command, run_failing_command, wait_until
from support.depth import render_depth_frame
from support.lanes import build_lane_batch, open_simulated_hub, open_simulated_node
from support.web import (
    LOOPBACK_HUB_SETTINGS,
    ApiClient,
    SteppingAdminClient,
    run_hub_in_thread,
    serve_call,
)


@pytest.fixture
def hub(tmp_path):
    """A hub without nodes, on its own thread."""
    settings = SiteSettings(hub=LOOPBACK_HUB_SETTINGS)
    with run_hub_in_thread(settings, tmp_path, is_analysis_enabled=False) as hub:
        yield hub


@pytest.fixture
def admin(hub):
    """An admin client of `hub`."""
    return ApiClient.from_admin_key(hub.data_directory)


@pytest.fixture
def simulated_hub(tmp_path):
    """A hub without nodes, in simulated time."""
    with open_simulated_hub(SiteSettings(hub=LOOPBACK_HUB_SETTINGS), tmp_path) as hub:
        yield hub


def request_code(admin, node_name="gate", **options):
    """Return a new enrollment code for `node_name`."""
    return admin.call_api("POST", "/setup/invitation", {"node": node_name, **options})["code"]


def test_code_enrolls_one_node_and_pins_hub_key(hub, admin, tmp_path):
    code = run_command("hub", "invite", hub.data_directory, "gate").strip()
    settings_path = tmp_path / "a" / "node.toml"
    command = "enroll", "--hub", hub.node_server.address, "--code"
    wrapped_code = f"{code[:40]}\n  {code[40:].lower()}"
    assert "Enrolled as gate" in run_command(
        "edge", *command, wrapped_code, "--config", settings_path
    )
    (node,) = load_site_settings(tmp_path / "site.toml").node
    assert (node.name, node.key) == (
        "gate",
        keys.load_public_key(settings_path.parent / "node-data"),
    )
    assert load_node_settings(settings_path).hub_key == keys.load_public_key(hub.data_directory)
    assert "used or has expired" in run_failing_command("edge", *command, code, cwd=tmp_path)
    assert not (tmp_path / "node.toml").exists()
    assert "enrolled already" in run_failing_command("hub", "invite", hub.data_directory, "gate")
    assert admin.get_json("/audit")[0]["who"] == "node gate"


def test_enrollment_fails_when_code_is_mistyped_expired_or_from_another_hub(hub, admin, tmp_path):
    superseded_code = request_code(admin)
    valid_code = request_code(admin)
    for code, cause in (
        (valid_code[:-8], "truncated"),
        ("AB"[valid_code[0] == "A"] + valid_code[1:], "mistyped"),
        (superseded_code, "used or has expired"),
        (request_code(admin, "late", minutes=0), "used or has expired"),
        (
            generate_enrollment_code(keys.load_public_key(tmp_path / "other hub")),
            "did not give out",
        ),
    ):
        with pytest.raises(InputError, match=cause):
            enroll_node(tmp_path / "node.toml", hub.node_server.address, code, ())
    assert hub.pipeline.settings.node == ()
    enroll_node(
        tmp_path / "node.toml", hub.node_server.address, valid_code, ["realsense:1", "realsense:2"]
    )
    assert list(load_site_settings(tmp_path / "site.toml").cameras) == ["gate/1", "gate/2"]


def test_hub_accepts_no_frames_from_key_of_code(hub, admin):
    code = parse_enrollment_code(request_code(admin))
    with (
        zmq.Context() as context,
        closing(HubConnection(context, hub.node_server.address, *code)) as connection,
    ):
        connection.send_message(
            build_utc_delivery([build_lane_batch(time.time() - 2, time.time())], time.time())
        )
        connection.wait_for_event(60)
        assert (
            "malformed"
            in protocol.decode_message(
                connection.socket.recv(), protocol.EnrollmentResponse
            ).refusal
        )
    assert not hub.pipeline.receiver.health.received_frame_counts


def enroll_new_node(hub, directory, code, sources=()):
    """Enroll a node in `directory` with a hub whose main loop this thread runs."""
    serve_call(hub, enroll_node, directory / "node.toml", hub.node_server.address, code, sources)


def test_replacement_keeps_pose_and_revokes_old_node(simulated_hub, tmp_path, caplog):
    hub = simulated_hub
    admin = SteppingAdminClient(hub)

    def fetch_active_cameras():
        """Return the cameras that contribute to the live metrics."""
        return admin.get_json("/now")["watching"]

    enroll_new_node(hub, tmp_path / "old", request_code(admin))
    admin.call_api(
        "PUT", "/setup/camera", {"name": "gate", "x": 3, "y": 3, "heading": 90}, node="gate"
    )
    with open_simulated_node(hub, tmp_path / "old/node-data", "gate") as step_node:
        assert wait_until(fetch_active_cameras, "the old node", on_poll=step_node) == ["gate/gate"]
        code = request_code(admin, replaces=True)
        with pytest.raises(InputError, match="has 1 cameras"):
            enroll_new_node(hub, tmp_path / "new", code, ["realsense:1", "realsense:2"])
        enroll_new_node(hub, tmp_path / "new", code)
        wait_until(
            lambda: "does not know this node's key" in caplog.text,
            "the old node to report the cause",
            on_poll=step_node,
        )
    assert fetch_active_cameras() == []
    with open_simulated_node(hub, tmp_path / "new/node-data", "gate") as step_node:
        assert wait_until(fetch_active_cameras, "the new node", on_poll=step_node) == ["gate/gate"]
    assert admin.get_json("/cameras")[0]["pose"] == [3, 3, 90]


@pytest.mark.parametrize(
    ("is_deleted", "expected_action"), [(False, "replace node"), (True, "enrol node")]
)
def test_audit_log_records_replacement_only_if_node_still_exists(
    simulated_hub, tmp_path, is_deleted, expected_action
):
    admin = SteppingAdminClient(simulated_hub)
    enroll_new_node(simulated_hub, tmp_path / "old", request_code(admin))
    code = request_code(admin, replaces=True)
    if is_deleted:
        admin.call_api("DELETE", "/setup/node", name="gate")
    enroll_new_node(simulated_hub, tmp_path / "new", code)
    entry = admin.get_json("/audit")[0]
    assert (entry["who"], entry["action"]) == ("node gate", expected_action)


def test_code_expires_at_end_of_its_lifetime(simulated_hub, tmp_path):
    admin = SteppingAdminClient(simulated_hub)
    first_code, second_code = (request_code(admin, name, minutes=10) for name in ("a", "b"))
    simulated_hub.clock.advance_time(599)
    enroll_new_node(simulated_hub, tmp_path / "a", first_code)
    simulated_hub.clock.advance_time(1)
    with pytest.raises(InputError, match="used or has expired"):
        enroll_new_node(simulated_hub, tmp_path / "b", second_code)


def test_aiming_mode_updates_view_and_reports_no_knock_afterwards(monkeypatch, tmp_path):
    """The camera is tilted from 45 to 70 degrees while it is aimed, and is briefly covered."""
    before, after = (render_depth_frame([(0, 1.2)], CameraRig(3, tilt)) for tilt in (45, 70))
    covered = DepthFrame("", 0, np.zeros_like(before.depth), before.unit, before.intrinsics)
    now = 0.0

    def stream_frames(*_, **__):
        """Yield 30 s of frames, and set `now` to the time of each."""
        nonlocal now
        for now in np.arange(0, 30, 0.5).tolist():
            frame = after if now >= 10 else before
            if 8 <= now < 10:
                frame = covered
            yield DepthFrame("", now, frame.depth, frame.unit, frame.intrinsics)

    monkeypatch.setattr(frame_processing, "stream_camera_frames", stream_frames)
    monkeypatch.setattr(frame_processing, "release_startup_memory", lambda: None)
    settings = NodeSettings("", "", (CameraSettings("a"),))
    messages = list(
        frame_processing.process_camera_frames(
            settings.camera[0], settings, tmp_path, lambda: 5 <= now < 13
        )
    )
    tilts = [
        float(message.mount_description.split()[3])
        for message in messages
        if isinstance(message, CameraStartupInfo)
    ]
    assert tilts == pytest.approx([45, 70], abs=1)
    aiming_results = [message for message in messages if getattr(message, "fault", None)]
    assert {(result.fault, result.packed_positions) for result in aiming_results} == {
        ("aiming", b"")
    }
    areas = [
        protocol.compute_visible_area(result.visibility_mask)
        for result in (messages[1], aiming_results[0], aiming_results[-1], messages[-1])
    ]
    assert areas[0] == pytest.approx(areas[1], rel=0.1)
    assert areas[2] == pytest.approx(areas[3], rel=0.1)
    assert areas[3] < 0.7 * areas[0]
    assert protocol.EMPTY_VISIBILITY_MASK in [result.visibility_mask for result in aiming_results]
    assert len(messages[-1].packed_positions) == 4
