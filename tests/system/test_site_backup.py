"""One backup file restores a whole site, and revives no credential."""

import os
import shutil
import sqlite3
import tarfile
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from floorflow_common import keys, settings_file
from floorflow_common.errors import InputError
from floorflow_hub.core.settings import HubSettings, load_site_settings
from floorflow_hub.storage import backup, site_bundle
from floorflow_hub.storage.access import AccessStore
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.floor_plan import PlanImage, load_plan_image, save_plan_image
from floorflow_hub.storage.restore import recover_database, restore_backup
from floorflow_hub.web.auth import credentials
from floorflow_hub.web.tls import ServerCertificate
from floorflow_sim.harness.lane_site import build_lane_settings
from floorflow_sim.harness.simulated_clock import SimulatedClock
from support.commands import run_hub_in_process, wait_until
from support.disks import fail_file_writes
from support.lanes import (
    deliver_lane_frames,
    open_simulated_hub,
    open_simulated_node,
)
from support.manual import REPOSITORY_ROOT
from support.web import TEST_PASSWORD, ApiClient, SteppingAdminClient

MASK = {"name": "desk", "outline": [[0, 0], [1, 0], [1, 1]]}
LINE = {"name": "door", "ends": [[0, 0], [0, 2]]}
WEBHOOK = {"name": "hook", "url": "http://127.0.0.1:1/in", "secret": "a secret of the webhook"}
MARKER_POINTS = bytes(range(1, 9))


def open_site(directory):
    """Open a simulated hub with the site.toml in `directory`."""
    clock = SimulatedClock(time.time())  # Commands audit in real time, and expire older entries.
    return open_simulated_hub(load_site_settings(directory / "site.toml"), directory, clock)


def list_audit_entries(directory):
    """Return the audit log of the site in `directory`, oldest first."""
    with closing(AccessStore(directory / "hub-data")) as store:
        return store.list_audit_entries(1 << 62, 1000)[::-1]


def read_tree(directory):
    """Return the content of each file under `directory`, except SQLite's temporary files."""
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and not path.name.endswith(("-wal", "-shm"))
    }


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A site that was edited after its set-up, backed up, and then had its access revoked."""
    directory = tmp_path_factory.mktemp("original")
    settings_path = directory / "site.toml"
    settings_file.create_settings_file(settings_path, build_lane_settings(directory, 2, 60))
    settings_path.write_text("# A comment.\n" + settings_path.read_text())
    site = SimpleNamespace(directory=directory, setup_text=settings_path.read_text())
    site.backup_path = tmp_path_factory.mktemp("usb") / "site.db"
    with open_site(directory) as hub, pytest.MonkeyPatch.context() as patch:
        patch.setattr(credentials, "SCRYPT_PARAMETERS", bytes([4, 8, 1]))
        admin = SteppingAdminClient(hub)
        admin.call_api("POST", "/setup/mask", MASK)
        admin.call_api("POST", "/setup/line", LINE)
        admin.call_api("POST", "/setup/webhook", WEBHOOK)
        save_plan_image(hub.pipeline.database, PlanImage(b"plan", 1, 1))
        site.cookie = admin.create_user_client("ana", points=True).headers["Cookie"]
        site.token = admin.call_api("POST", "/access/token", {"name": "wall"})["token"]
        deliver_lane_frames(hub, hub.clock.utc_time - 2, hub.clock.utc_time, extra=MARKER_POINTS)
        run_hub_in_process("backup", hub.data_directory, "--out", site.backup_path)
        site.backup_text = settings_path.read_text()
        admin.call_api("DELETE", "/access/user", name="ana")
        admin.call_api("DELETE", "/access/token", name="wall")
        admin.call_api("DELETE", "/setup/node", name="n1")
        admin.call_api("POST", "/setup/mask", MASK | {"name": "newer"})
    return site


@pytest.fixture
def same_disk(original, tmp_path):
    """A copy of the original site's directory."""
    return shutil.copytree(original.directory, tmp_path / "same")


def assert_credentials_are_rejected(hub, original):
    """Assert that the token, session and password from before the backup do not work."""
    for headers in ({"Authorization": f"Bearer {original.token}"}, {"Cookie": original.cookie}):
        client = ApiClient(hub.data_directory)
        assert client.send_request("GET", "/api/v1/tallies", headers=headers).status == 401
    assert ApiClient(hub.data_directory).log_in("ana").status != 303


def test_restore_returns_whole_site_without_credentials_on_new_disk(original, tmp_path, capsys):
    run_hub_in_process("restore", "hub-data", original.backup_path, cwd=tmp_path)
    summary = capsys.readouterr().out
    assert "without a password: ana." in summary
    assert "created again: wall." in summary
    assert (tmp_path / "site.toml").read_text() == original.backup_text
    assert all(path.stat().st_mode & 0o077 == 0 for path in tmp_path.rglob("*"))
    with open_site(tmp_path) as hub:
        assert keys.load_public_key(hub.data_directory) == keys.load_public_key(
            original.directory / "hub-data"
        )
        assert load_plan_image(hub.pipeline.database) == b"plan"
        assert site_bundle.BUNDLE_TABLE_NAME not in hub.pipeline.database.table_names()
        with open_simulated_node(hub, original.directory / "n0") as step_node:
            frame_counts = hub.pipeline.receiver.health.received_frame_counts
            wait_until(lambda: frame_counts["n0/c"], "the enrolled node", on_poll=step_node)
        assert_credentials_are_rejected(hub, original)
        user = {"name": "ana", "password": TEST_PASSWORD, "points": True}
        SteppingAdminClient(hub).call_api("PUT", "/access/user", user)
        assert ApiClient(hub.data_directory).log_in("ana").status == 303
    actions = [entry.action for entry in list_audit_entries(tmp_path)]
    original_actions = [entry.action for entry in list_audit_entries(original.directory)]
    entry_count = original_actions.index("backup")
    assert entry_count >= 6
    assert actions[: entry_count + 1] == [*original_actions[:entry_count], "restore"]
    assert "edit settings file" not in actions


def test_backup_holds_no_positions_or_credentials(original):
    bundle = msgspec.msgpack.encode(site_bundle.load_bundle(original.backup_path, None))
    content = original.backup_path.read_bytes() + bundle
    assert MARKER_POINTS not in content
    assert (original.directory / "hub-data/web.key").read_bytes() not in content
    assert b"digest" not in bundle
    assert original.backup_path.stat().st_mode & 0o077 == 0


def test_restore_keeps_newer_settings_and_revocations_on_same_disk(original, same_disk):
    expected_settings = load_site_settings(same_disk / "site.toml")
    summary = restore_backup(same_disk / "hub-data", original.backup_path, time.time())
    assert "is kept" in summary
    assert load_site_settings(same_disk / "site.toml") == expected_settings
    (same_disk / "site.toml").write_text("[[broken")
    restore_backup(same_disk / "hub-data", original.backup_path, time.time())
    assert load_site_settings(same_disk / "site.toml") == expected_settings
    with open_site(same_disk) as hub:
        assert_credentials_are_rejected(hub, original)
    with closing(AccessStore(same_disk / "hub-data")) as store:
        assert store.list_principals("users") == []


def test_restore_replaces_settings_but_drops_no_mask_on_request(original, same_disk):
    run_hub_in_process(
        "restore", "hub-data", original.backup_path, "--replace-settings", cwd=same_disk
    )
    settings = load_site_settings(same_disk / "site.toml")
    assert [node.name for node in settings.node] == ["n0", "n1"]
    assert [mask.name for mask in settings.mask] == ["desk", "newer"]
    assert 'node "n1" added' in list_audit_entries(same_disk)[-1].detail


def test_restore_replaces_setup_copy_and_keeps_new_admin_when_hub_has_run(original, tmp_path):
    (tmp_path / "site.toml").write_text(original.setup_text)
    run_hub_in_process("init", cwd=tmp_path)
    with open_site(tmp_path), closing(AccessStore(tmp_path / "hub-data")) as store:
        admin_hash = store.get_password_hash("admin")
    for _ in range(2):
        restore_backup(tmp_path / "hub-data", original.backup_path, time.time())
    assert (tmp_path / "site.toml").read_text() == original.backup_text
    assert keys.load_secret_key(tmp_path / "hub-data") == keys.load_secret_key(
        original.directory / "hub-data"
    )
    (old_settings_path,) = (tmp_path / "hub-data/set-aside").glob("*site.toml")
    assert old_settings_path.read_text() == original.setup_text
    with closing(AccessStore(tmp_path / "hub-data")) as store:
        assert store.get_password_hash("admin") == admin_hash
    assert [entry.action for entry in list_audit_entries(tmp_path)].count("add mask") == 1


def test_restore_leaves_settings_of_neighboring_site(original, same_disk):
    expected_text = (same_disk / "site.toml").read_text()
    run_hub_in_process("restore", "trial", original.backup_path, cwd=same_disk)
    assert (same_disk / "site.toml").read_text() == expected_text
    assert load_site_settings(same_disk / "trial/site.toml").hub.data == "."


def test_restore_returns_certificate_that_settings_name(same_disk, tmp_path):
    ServerCertificate(HubSettings(data="tls"), same_disk)
    settings = load_site_settings(same_disk / "site.toml")
    hub_settings = HubSettings(certificate="tls/web.pem", certificate_key="tls/web.pem")
    settings_file.save_settings(
        same_disk / "site.toml", msgspec.structs.replace(settings, hub=hub_settings)
    )
    restore_backup(tmp_path / "new/data", backup.create_backup(same_disk / "hub-data", 0), 0)
    restored_settings = load_site_settings(tmp_path / "new/site.toml").hub
    assert restored_settings.data == "data"
    assert (
        ServerCertificate(restored_settings, tmp_path / "new").fingerprint
        == ServerCertificate(hub_settings, same_disk).fingerprint
    )


@pytest.mark.parametrize("has_setup_copy", [False, True])
def test_restore_returns_stored_shapes_from_released_backup(tmp_path, has_setup_copy):
    with tarfile.open(REPOSITORY_ROOT / "tests/released/data.tar.xz") as archive:
        archive.extractall(tmp_path / "old", filter="data")
    (backup_path,) = backup.list_backups(tmp_path / "old/hub-data/backups")
    expected = load_site_settings(tmp_path / "old/site.toml")
    assert expected.line
    assert expected.mask
    if has_setup_copy:
        setup_settings = msgspec.structs.replace(expected, line=(), mask=())
        settings_file.create_settings_file(tmp_path / "new/site.toml", setup_settings)
    assert "enrol the nodes again" in restore_backup(
        tmp_path / "new/hub-data", backup_path, time.time()
    )
    restored = load_site_settings(tmp_path / "new/site.toml")
    for table in ("line", "mask", "zone", "queue", "area"):
        assert [(entry.name, entry.vertices) for entry in getattr(restored, table)] == [
            (entry.name, entry.vertices) for entry in getattr(expected, table)
        ]
    assert (restored.webhook, len(restored.node), len(restored.alert)) == (
        (expected.webhook, 1, 1) if has_setup_copy else ((), 0, 0)
    )
    assert "is kept" in restore_backup(tmp_path / "old/hub-data", None, 0)


def test_backup_is_encrypted_when_destination_ignores_permissions(
    same_disk, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(backup, "_is_private", lambda _: False)
    path = tmp_path / "fat.db"
    run_hub_in_process("backup", "hub-data", "--out", path, cwd=same_disk)
    passphrase_path = same_disk / "hub-data" / site_bundle.PASSPHRASE_FILE_NAME
    assert passphrase_path.name in capsys.readouterr().err
    with pytest.raises(InputError, match="passphrase is missing"):
        run_hub_in_process("restore", tmp_path / "a/hub-data", path)
    assert not (tmp_path / "a").exists()
    run_hub_in_process(
        "restore", tmp_path / "a/hub-data", path, "--passphrase-file", passphrase_path
    )
    run_hub_in_process("restore", tmp_path / "b/hub-data", path, "--without-secrets")
    complete, partial = (load_site_settings(tmp_path / name / "site.toml") for name in "ab")
    assert complete == load_site_settings(same_disk / "site.toml")
    assert (partial.mask, partial.webhook) == (complete.mask, ())


def test_backup_reads_site_when_its_disk_is_unwritable(same_disk):
    with fail_file_writes(), open_hub_database(same_disk / "hub-data", is_writable=False) as source:
        assert load_plan_image(source) == b"plan"
        assert site_bundle.collect_bundle(same_disk / "hub-data").access.audit_rows


def test_restore_rejects_backup_with_corrupt_bundle(original, tmp_path):
    path = shutil.copy(original.backup_path, tmp_path)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE site_bundle SET content = substr(content, 1, 50)")
    with pytest.raises(InputError, match="is corrupt"):
        restore_backup(tmp_path / "hub-data", Path(path), 0)


def test_restore_is_all_or_nothing_when_interrupted_at_any_rename(original, tmp_path, monkeypatch):
    template = tmp_path / "template"
    template.mkdir()
    (template / "site.toml").write_text(original.setup_text)
    with open_site(template):
        old_key = keys.load_secret_key(template / "hub-data")
    snapshots = []

    def copy_state_before(function):
        """Wrap `function` to first copy the site, as a crash at that moment would leave it."""

        def wrapper(*arguments, **options):
            snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))
            return function(*arguments, **options)

        return wrapper

    directory = shutil.copytree(template, tmp_path / "site")
    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(os, name, copy_state_before(getattr(os, name)))
        restore_backup(directory / "hub-data", original.backup_path, time.time())
    outcomes = []
    for snapshot in snapshots:
        shutil.rmtree(directory)
        snapshot.rename(directory)
        recover_database(directory / "hub-data", 0)
        with open_hub_database(directory / "hub-data", is_writable=False) as database:
            has_plan = bool(load_plan_image(database))
        (is_restored,) = {
            has_plan,
            keys.load_secret_key(directory / "hub-data") != old_key,
            (directory / "site.toml").read_text() != original.setup_text,
            bool(list_audit_entries(directory)),
        }
        outcomes.append(is_restored)
    assert outcomes == sorted(outcomes)
    assert min(outcomes.count(False), outcomes.count(True)) >= 4


def test_restore_changes_nothing_when_settings_cannot_be_written(original, same_disk):
    (same_disk / "file").touch()
    expected_tree = read_tree(same_disk)
    with pytest.raises(OSError, match="file"):
        restore_backup(
            same_disk / "hub-data",
            original.backup_path,
            0,
            settings_path=same_disk / "file/site.toml",
        )
    assert read_tree(same_disk) == expected_tree


def test_recovery_is_audited_when_database_is_corrupt(same_disk):
    backup.create_backup(same_disk / "hub-data", 0)
    (same_disk / "hub-data/floorflow.db").write_bytes(b"corrupt" * 1000)
    recover_database(same_disk / "hub-data", time.time())
    entry = list_audit_entries(same_disk)[-1]
    assert (entry.who, entry.action) == ("(hub)", "restore")
