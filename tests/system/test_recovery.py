"""Backup, restore, recovery from corruption or a failed analysis, and the privacy statement."""

import math
import os
import signal
import sqlite3
import time
from contextlib import closing

import msgspec
import psutil
import pytest

from floorflow_common import protocol, settings_file
from floorflow_common.errors import InputError
from floorflow_hub.application import open_hub
from floorflow_hub.core.settings import BehaviourSettings, Region, RetentionSettings
from floorflow_hub.storage import backup
from floorflow_hub.storage.access import AccessStore, Principal
from floorflow_hub.storage.database import open_hub_database
from floorflow_sim.harness.lane_site import build_lane_settings
from floorflow_sim.harness.stored_gaps import load_gaps
from support.commands import run_command, run_failing_command, wait_until
from support.lanes import deliver_lane_frames, finalize_pending_periods, get_timestamp_minutes_ago

MARKER_POINTS = bytes(range(1, 9))  # Two packed points that no simulated track contains.


@pytest.fixture
def settings(tmp_path):
    """Return the settings of a lane site with one-minute periods."""
    return build_lane_settings(tmp_path, 1, 60)


@pytest.fixture
def data_directory(tmp_path):
    """Return the hub's data directory."""
    return tmp_path / "hub-data"


def load_period_starts(data_directory):
    """Return the start time of each stored period."""
    with open_hub_database(data_directory, is_writable=False) as database:
        return [row["start"] for row in database.table("periods").rows]


def corrupt_file(file):
    """Overwrite all but the first three pages and the last page of a database file."""
    with file.open("r+b") as stream:
        stream.seek(3 * 4096)
        stream.write(b"\xff" * (file.stat().st_size - 4 * 4096))


def find_files_with_marker(data_directory):
    """Return the names of the files that contain `MARKER_POINTS`."""
    return {
        file.name
        for file in data_directory.rglob("*")
        if file.is_file() and MARKER_POINTS in file.read_bytes()
    }


@pytest.mark.parametrize(
    "apply_fault", [corrupt_file, os.remove, lambda file: os.truncate(file, 0)]
)
def test_hub_restores_newest_valid_backup_and_records_gap_after_corruption(
    settings, tmp_path, data_directory, caplog, apply_fault
):
    start = get_timestamp_minutes_ago(10)
    with open_hub(settings, tmp_path) as hub:
        for end_seconds in (121, 241):
            deliver_lane_frames(hub, start, start + end_seconds, extra=MARKER_POINTS)
            finalize_pending_periods(hub)
            newest_backup = backup.create_backup(data_directory, time.time() + end_seconds)
    corrupt_file(newest_backup)
    apply_fault(data_directory / "floorflow.db")
    with open_hub(settings, tmp_path) as hub:
        assert load_period_starts(data_directory) == [start, start + 60]
        deliver_lane_frames(hub, start + 241, start + 301)
        finalize_pending_periods(hub)
    assert load_period_starts(data_directory) == [start, start + 60, start + 240]
    with open_hub_database(data_directory, is_writable=False) as database:
        ((camera, gap_start, _, cause),) = load_gaps(database)
    assert (camera, gap_start, cause) == ("*", start + 120, "database restored")
    assert "is restored; what came after it is a gap" in caplog.text
    assert len(backup.list_backups(data_directory / "set-aside")) == (apply_fault is not os.remove)
    assert find_files_with_marker(data_directory) == set()


def test_hub_overwrites_corrupt_inbox_without_quarantine(settings, tmp_path, data_directory):
    start = get_timestamp_minutes_ago(10)
    with open_hub(settings, tmp_path) as hub:
        deliver_lane_frames(hub, start - 60, start + 1)
        finalize_pending_periods(hub)
        deliver_lane_frames(hub, start, start + 50, extra=MARKER_POINTS)
    assert find_files_with_marker(data_directory) == {"inbox.db"}
    (data_directory / "link").hardlink_to(
        data_directory / "inbox.db"
    )  # Keeps the old file's blocks readable.
    with (data_directory / "inbox.db").open("r+b") as file:
        file.write(b"\xff" * 100)
    with open_hub(settings, tmp_path) as hub:
        assert deliver_lane_frames(hub, start + 50, start + 61).committed
    assert find_files_with_marker(data_directory) == set()
    with open_hub_database(data_directory, is_writable=False) as database:
        assert [(gap.start, gap.cause) for gap in load_gaps(database)] == [(start, "inbox lost")]


def test_backup_succeeds_and_restore_fails_while_hub_runs(settings, tmp_path, data_directory):
    start = get_timestamp_minutes_ago(10)
    backup_path = tmp_path / "usb/copy.db"
    with open_hub(settings, tmp_path) as hub:
        deliver_lane_frames(hub, start, start + 61)
        finalize_pending_periods(hub)
        assert (
            run_command("hub", "backup", data_directory, "--out", backup_path)
            == f"Verified: {backup_path}\n"
        )
        assert "exists already" in run_failing_command(
            "hub", "backup", data_directory, "--out", backup_path
        )
        assert "stop it first" in run_failing_command("hub", "restore", data_directory, backup_path)
        deliver_lane_frames(hub, start + 61, start + 121)
        finalize_pending_periods(hub)
    for invalid_path, expected_message in (
        (data_directory / "inbox.db", "not a floorflow"),
        (data_directory / "web.key", "corrupt"),
        (data_directory, "not a file"),
    ):
        assert expected_message in run_failing_command(
            "hub", "restore", data_directory, invalid_path
        )
    assert len(load_period_starts(data_directory)) == 2
    assert "The old file is" in run_command("hub", "restore", data_directory, backup_path)
    assert load_period_starts(data_directory) == [start]
    for file in (
        *data_directory.rglob("*.db"),
        data_directory / "backups",
        data_directory / "set-aside",
        backup_path,
    ):
        assert file.stat().st_mode & 0o077 == 0, file


@pytest.mark.parametrize(
    ("name", "migration_set"), [("floorflow.db", "floorflow"), ("inbox.db", "inbox")]
)
def test_hub_rejects_newer_database_without_modifying_it(
    settings, tmp_path, data_directory, name, migration_set
):
    with open_hub(settings, tmp_path):
        backup.create_backup(data_directory, 0)
    with closing(sqlite3.connect(data_directory / name)) as connection, connection:
        connection.execute(
            "INSERT INTO _sqlite_migrations VALUES (9, ?, 'later', '')", [migration_set]
        )
    expected_content = (data_directory / name).read_bytes()
    with pytest.raises(InputError, match="newer floorflow"), open_hub(settings, tmp_path):
        pass
    assert (data_directory / name).read_bytes() == expected_content


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_hub_keeps_ingesting_after_analysis_crashes_or_hangs(
    settings, tmp_path, data_directory, fault
):
    start = get_timestamp_minutes_ago(10)
    existing_children = set(psutil.Process().children())
    with open_hub(settings, tmp_path) as hub:
        finalize_pending_periods(hub)
        children = set(psutil.Process().children()) - existing_children
        (worker,) = (child for child in children if "spawn_main" in " ".join(child.cmdline()))
        worker.send_signal(fault)
        assert deliver_lane_frames(hub, start, start + 181).committed
        finalize_pending_periods(hub)
        assert len(load_period_starts(data_directory)) == 3
        if fault == signal.SIGSTOP:
            assert hub.analysis.worker.poll_results(math.inf) == []  # Exceeds the timeout.
        wait_until(lambda: hub.is_idle, "the analysis to be rerun", on_poll=hub.run_iteration)
    assert "3 periods" in (data_directory / "report.html").read_text()


def test_privacy_statement_reflects_current_settings_and_data(settings, tmp_path):
    mask = Region("staff desk", ((0, 0), (1, 0), (1, 1)))
    behaviour = BehaviourSettings(valence=True, purpose="To ease the queue.")
    settings = msgspec.structs.replace(
        settings, keep=RetentionSettings(maps_days=90), mask=(mask,), behaviour=behaviour
    )
    settings_file.create_settings_file(tmp_path / "site.toml", settings)
    assert run_command("hub", "privacy", cwd=tmp_path).count("oldest: none") == 11
    (tmp_path / "hub-data").mkdir(mode=0o700, exist_ok=True)
    with closing(AccessStore(tmp_path / "hub-data")) as access_store:
        access_store.add_user(Principal("ana", "viewer", points=True), b"")
        access_store.add_user(Principal("ben", "admin", points=False), b"")
        access_store.create_token(Principal("wall", "viewer", points=True))
    start = get_timestamp_minutes_ago(10)
    with open_hub(settings, tmp_path) as hub:
        deliver_lane_frames(hub, start, start + 90)
        finalize_pending_periods(hub)
        statement = run_command("hub", "privacy", cwd=tmp_path)

    def format_oldest(timestamp):
        """Return the statement's line for an oldest item at `timestamp`."""
        return f"oldest: {time.strftime('%F %T', time.gmtime(timestamp))} UTC"

    assert f"camera is late\n    {format_oldest(start + 60)}" in statement
    assert f"kept: 90 days\n    {format_oldest(start)}" in statement
    for text in (
        "staff desk",
        "data folder, user ana, token wall\n",
        "on. Purpose: To ease the queue.",
        *protocol.FrameBatch.__struct_fields__,
    ):
        assert text in statement
