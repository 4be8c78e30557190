"""`floorflow-hub doctor`: checks the host, the database and the running hub's reported status."""

import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import zmq

from floorflow_common import protocol
from floorflow_common.diagnostics import CheckResult, check_data_directory, make_check_result
from floorflow_common.errors import InputError
from floorflow_common.system import is_clock_synchronized
from floorflow_common.watchdog import check_watchdog
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.inputs.nodes.health import CAMERA_PROBLEM_MESSAGES, CameraHealth
from floorflow_hub.outputs.status import HubStatus
from floorflow_hub.storage.database import DATABASE_FILE_NAME, open_hub_database
from floorflow_hub.web import client

from .options import load_site

MIN_SQLITE_VERSION = 3, 35
MIN_CAMERA_FPS = 4.5
MAX_CLOCK_OFFSET_SECONDS = 1.0
MAX_BACKLOG_SECONDS = 60.0


def run_diagnostics(settings_path: Path) -> Iterator[CheckResult]:
    """Yield the result of each check. Service and camera checks need a running hub."""
    settings, data_directory = load_site(settings_path)
    problem = None if zmq.has("curve") else "ZeroMQ has no CURVE; install pyzmq's own wheel"
    if sqlite3.sqlite_version_info < MIN_SQLITE_VERSION:
        problem = f"SQLite {sqlite3.sqlite_version} is too old; upgrade the system"
    yield make_check_result(
        "library", problem, f"SQLite {sqlite3.sqlite_version}, ZeroMQ {zmq.zmq_version()}"
    )
    yield from check_data_directory(data_directory, settings.keep.free_mb * 10**6)
    has_secrets = settings.webhook or (settings.mqtt and settings.mqtt.password)
    if has_secrets and settings_path.stat().st_mode & 0o007:
        yield CheckResult(
            "permissions", "FAIL", f"anyone can read the secrets in {settings_path}; chmod 600 it"
        )
    problem = (
        None if is_clock_synchronized() else "it is not synchronised; give this box a time server"
    )
    yield make_check_result("clock", problem, "it is synchronised", is_fatal=False)
    yield check_watchdog()
    try:
        if os.access(data_directory / DATABASE_FILE_NAME, os.R_OK):
            with open_hub_database(data_directory, is_writable=False, check_integrity=True):
                yield CheckResult("database", "ok", "it is whole")
    except InputError as error:
        yield CheckResult("database", "FAIL", str(error))
    try:
        status = msgspec.json.decode(
            client.send_request(data_directory, "GET", "/api/v1/health"), type=HubStatus
        )
    except (InputError, OSError) as error:
        yield CheckResult("service", "FAIL", str(error))
        return
    yield CheckResult("service", "ok", f"it listens for nodes on {settings.hub.listen}")
    yield from _check_hub_status(settings, status)
    for camera in status.cameras:
        yield from _check_camera(camera, has_pose=camera.name not in status.unplaced)


def _check_hub_status(settings: SiteSettings, status: HubStatus) -> Iterator[CheckResult]:
    """Check the running hub's own problems, clock, analysis, backups, feeds and node list."""
    for subject, text in status.problems.items():
        yield CheckResult(subject, "FAIL", text)
    if status.is_clock_doubted:
        yield CheckResult(
            "clock", "FAIL", "it is before the newest frame, so none is stored; set it"
        )
    if status.analysis_problem:
        yield CheckResult("analysis", "FAIL", f"the last one failed: {status.analysis_problem}")
    is_overdue = time.time() - (status.last_backup or 0) > 2 * 3600 * settings.keep.backup_hours
    problem = "none is recent; see the log, or run floorflow-hub backup" if is_overdue else None
    yield make_check_result("backup", problem, "one is recent", is_fatal=False)
    if mqtt := status.mqtt:
        problem = f"the broker {mqtt.problem}; check it under Feeds" if mqtt.problem else None
        yield make_check_result("feeds", problem, "the broker is connected")
    for name, webhook in status.webhooks.items():
        problem = (
            f"webhook {name}: {webhook.problem}; test it under Feeds" if webhook.problem else None
        )
        yield make_check_result("feeds", problem, f"webhook {name} has not failed")
    if not settings.node:
        yield CheckResult("link", "warn", "no node is enrolled; run floorflow-hub invite")


def _check_camera(camera: CameraHealth, *, has_pose: bool) -> Iterator[CheckResult]:
    """Check one camera's link, view, USB speed, frame rate, pose, backlog and clock."""
    label = f"camera {camera.name}"
    is_online = camera.view is not None
    problem = (
        f"{label} {CAMERA_PROBLEM_MESSAGES[camera.state]}"
        if camera.state in CAMERA_PROBLEM_MESSAGES
        else None
    )
    yield make_check_result("link", None if is_online else problem, f"{label} is heard")
    if is_online:
        yield make_check_result("floor", problem, f"{label} sees {camera.view:.1f} m²")
    if camera.slow_usb:
        yield CheckResult("USB speed", "FAIL", f"{label} {protocol.SLOW_USB_MESSAGE}")
    if camera.rate:
        rate_text = f"{label} gives {camera.rate:.1f} a second"
        problem = (
            f"{rate_text}, too few for a dense crowd; run floorflow-edge doctor on its node"
            if camera.rate < MIN_CAMERA_FPS
            else None
        )
        yield make_check_result("frames", problem, rate_text, is_fatal=False)
    if not has_pose:
        yield CheckResult("floor", "warn", f"{label} counts nothing yet; place it in the dashboard")
    if (camera.backlog or 0) > MAX_BACKLOG_SECONDS:
        yield CheckResult(
            "link", "warn", f"{label} has a backlog; if that grows, check the network"
        )
    if abs(camera.clock_offset or 0) > MAX_CLOCK_OFFSET_SECONDS:
        yield CheckResult("clock", "warn", f"{label} has a wrong clock; let it use the hub's")
