"""The systemd units, the watchdog, the `doctor` commands and database migration."""

import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
from sqlite_utils import Database, Migrations

from floorflow_common import settings_file
from floorflow_edge.settings import BoardProfile, CameraSettings, NodeSettings, load_node_settings
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.storage import backup
from floorflow_hub.storage import database as schema
from floorflow_hub.storage.restore import restore_backup
from floorflow_sim.harness.lane_site import build_lane_settings
from support.commands import run_command, run_failing_command, start_command
from support.depth import INTRINSICS_ARGUMENT, render_depth_frame, save_pngs
from support.lanes import (
    SIMULATED_START_TIME,
    deliver_lane_frames,
    finalize_pending_periods,
    open_simulated_hub,
)
from support.manual import REPOSITORY_ROOT
from support.web import LOOPBACK_HUB_SETTINGS, ApiClient, run_hub_in_thread


@pytest.mark.parametrize(
    "unit", sorted(REPOSITORY_ROOT.glob("systemd/*.service")), ids=lambda unit: unit.stem
)
def test_unit_is_valid_and_has_exposure_of_at_most_2(systemd_analyze, tmp_path, unit):
    def run_systemd_analyze(text, *command):
        """Return whether `systemd-analyze` accepts a unit with the content `text`."""
        (tmp_path / unit.name).write_text(text)
        result = subprocess.run(
            [systemd_analyze, *command, tmp_path / unit.name], capture_output=True
        )
        return result.returncode == 0

    text = re.sub(r"/opt/\S+/python", sys.executable, unit.read_text())  # It must exist.
    verify_arguments = ("verify", "--recursive-errors=no")
    security_arguments = ("security", "--offline=true", "--threshold=20")
    assert run_systemd_analyze(text, *verify_arguments)
    assert run_systemd_analyze(text, *security_arguments)
    assert not run_systemd_analyze(text.replace("WatchdogSec", "WatchdogSecs"), *verify_arguments)
    assert not run_systemd_analyze(text.replace("CapabilityBoundingSet=", ""), *security_arguments)


@contextmanager
def start_with_notify_socket(directory, *command):
    """Start a command as systemd would, and yield its process and the notification socket."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(f"\0floorflow-test-{os.getpid()}")
        environment = {"NOTIFY_SOCKET": f"@floorflow-test-{os.getpid()}", "WATCHDOG_USEC": "400000"}
        with start_command(
            *command, cwd=directory, env=os.environ | environment, stderr=subprocess.PIPE
        ) as process:
            notify_socket.settimeout(120)
            yield process, notify_socket


@pytest.mark.parametrize(
    "command", [("hub", "serve"), ("edge", "run", "--wait")], ids=["hub", "node"]
)
def test_service_notifies_readiness_and_watchdog_without_camera_or_hub(
    tmp_path, silent_hub, command
):
    settings_file.create_settings_file(
        tmp_path / "site.toml", SiteSettings(hub=LOOPBACK_HUB_SETTINGS)
    )
    settings_file.create_settings_file(
        tmp_path / "node.toml",
        NodeSettings(silent_hub, "a" * 64, (CameraSettings("a", "absent.db3"),)),
    )
    with start_with_notify_socket(tmp_path, *command) as (process, notify_socket):
        assert re.search("listening|does not exist.*trying again", process.stderr.readline())
        assert [notify_socket.recv(100) for _ in range(12)] == [b"READY=1\nWATCHDOG=1"] * 12
        assert process.poll() is None


def run_doctor(program, directory):
    """Return the (verdict, text) of each check's worst finding, and the exit status."""
    with start_command(program, "doctor", cwd=directory, stdout=subprocess.PIPE) as process:
        findings = [re.split(r"  +", line.strip(), maxsplit=2) for line in process.stdout]
        findings.sort(key=lambda finding: ["ok", "warn", "FAIL"].index(finding[0]))
        return {check: (verdict, text) for verdict, check, text in findings}, process.wait()


def list_failed_checks(findings):
    """Return the names of the checks whose verdict is FAIL."""
    return {check for check, (verdict, _) in findings.items() if verdict == "FAIL"}


def test_doctors_pass_healthy_site_and_name_each_fault(tmp_path):
    init_output = run_command("hub", "init", cwd=tmp_path)
    assert "password" not in run_command("hub", "init", cwd=tmp_path)
    settings_file.save_settings(tmp_path / "site.toml", SiteSettings(hub=LOOPBACK_HUB_SETTINGS))
    findings, exit_status = run_doctor("hub", tmp_path)
    assert (list_failed_checks(findings), exit_status) == ({"service"}, 1)
    assert "start floorflow-hub serve" in findings["service"][1]
    assert "/dev/watchdog" in findings["watchdog"][1]

    save_pngs(tmp_path / "frames", [render_depth_frame([(0, 3)], seed=n) for n in range(18)])
    with run_hub_in_thread(
        SiteSettings(hub=LOOPBACK_HUB_SETTINGS), tmp_path, is_analysis_enabled=False
    ) as hub:
        assert (
            ApiClient(hub.data_directory)
            .log_in("admin", init_output.splitlines()[0].split()[-1])
            .status
            == 303
        )
        code = run_command("hub", "invite", hub.data_directory, "gate")
        board = REPOSITORY_ROOT / "firmware/boards/jetson.toml"
        enroll_arguments = (
            "enroll",
            "--hub",
            hub.node_server.address,
            "--code",
            code,
            "--board",
            board,
        )
        run_command("edge", *enroll_arguments, "--source", "frames", cwd=tmp_path)
        assert load_node_settings(tmp_path / "node.toml").threads == 2
        with (tmp_path / "node.toml").open("a") as file:
            file.write(f"fps = 3\nintrinsics = [{INTRINSICS_ARGUMENT}]\n")
        findings, exit_status = run_doctor("edge", tmp_path)
        assert (list_failed_checks(findings), exit_status) == (set(), 0)
        assert "/dev/watchdog" in findings["watchdog"][1]
        assert findings["frames"][1] == "camera gate gives 3.0 a second"
        assert re.search(r"3\.[12]\d m high", findings["floor"][1])
        assert re.search(r"people in [\d,]+ of", findings["speed"][1])
        assert "place it in the dashboard" in findings["link"][1]
        findings, _ = run_doctor("hub", tmp_path)
        assert list_failed_checks(findings) == {"link"}
        assert "never been heard" in findings["link"][1]

        ApiClient.from_admin_key(hub.data_directory).call_api("DELETE", "/setup/node", name="gate")
        (tmp_path / "node-data").chmod(0o755)
        (tmp_path / "node.toml").write_text(
            'provider = "tensorrt"\n' + (tmp_path / "node.toml").read_text()
        )
        findings, exit_status = run_doctor("edge", tmp_path)
    assert (list_failed_checks(findings), exit_status) == ({"link", "permissions", "provider"}, 1)
    assert "enrol the node again" in findings["link"][1]
    (tmp_path / "node.toml").write_text("thread = 2")
    assert "node.toml: unknown setting `thread`; did you mean `threads`?" in run_failing_command(
        "edge", "doctor", cwd=tmp_path
    )


def test_node_doctor_reports_service_failure_while_running_and_after_clean_stop(
    tmp_path, silent_hub
):
    camera = CameraSettings(
        "a", "frames", intrinsics=tuple(map(float, INTRINSICS_ARGUMENT.split(",")))
    )
    settings_file.create_settings_file(
        tmp_path / "node.toml", NodeSettings(silent_hub, "a" * 64, (camera,))
    )
    with start_command("edge", "run", "--wait", cwd=tmp_path, stderr=subprocess.PIPE) as node:
        assert "does not exist" in node.stderr.readline()
        (tmp_path / "node-data/secret.key").unlink()  # Skips the link check and its timeout.
        while_running, _ = run_doctor("edge", tmp_path)
    save_pngs(tmp_path / "frames", [render_depth_frame([(0, 3)])])
    after_stop, _ = run_doctor("edge", tmp_path)

    for findings in (while_running, after_stop):
        verdict, text = findings["service"]
        assert verdict == "FAIL"
        assert re.match("as the service sees it, camera a: .*frames does not exist", text)
    assert after_stop["floor"][0] == "ok"


@pytest.mark.parametrize(
    "path", sorted(REPOSITORY_ROOT.glob("firmware/boards/*")), ids=lambda path: path.stem
)
def test_board_profile_loads(path):
    assert settings_file.load_settings(path, BoardProfile).provider == "cpu"


def add_later_migration(monkeypatch):
    """Add a migration of a future version, which deletes the line counts."""
    migrations = Migrations("floorflow")
    for migration in schema.migrations.pending(Database(memory=True)):
        migrations(name=migration.name)(migration.fn)
    migrations(name="drop_lines")(lambda database: database.table("lines").delete_where("start"))
    for module in (schema, backup):
        monkeypatch.setattr(module, "migrations", migrations)


def test_hub_backs_up_database_only_before_migration(tmp_path, monkeypatch):
    settings = build_lane_settings(tmp_path, 1, 60)
    start = SIMULATED_START_TIME - 300
    with open_simulated_hub(settings, tmp_path) as hub:
        deliver_lane_frames(hub, start, start + 90)
        finalize_pending_periods(hub)
    add_later_migration(monkeypatch)
    for _ in range(2):
        with open_simulated_hub(settings, tmp_path):
            pass
    monkeypatch.undo()
    (copy_path,) = (hub.data_directory / "set-aside").iterdir()
    assert "newer floorflow" in run_failing_command("hub", "backup", hub.data_directory)
    run_command("hub", "restore", hub.data_directory, copy_path)
    with schema.open_hub_database(hub.data_directory, is_writable=False) as database:
        assert database.table("lines").count == 2


def test_restore_copies_older_backup_before_migration(tmp_path, monkeypatch):
    with schema.open_hub_database(tmp_path, is_writable=True) as database:
        database.table("lines").insert({"name": "a", "period": 60, "start": 60})
    backup.create_backup(tmp_path, 0)
    add_later_migration(monkeypatch)
    restore_backup(tmp_path, None, 1000)
    monkeypatch.undo()
    _, copy_path = backup.list_backups(tmp_path / "set-aside")
    restore_backup(tmp_path, copy_path, 2000)
    with schema.open_hub_database(tmp_path, is_writable=False) as database:
        assert database.table("lines").count == 1
