"""access.db: its migration, the last admin, races with a password reset, and audit limits."""

import json
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from floorflow_common.errors import InputError
from floorflow_hub.cli.hub_requests import submit_edit
from floorflow_hub.core.timestamps import SECONDS_PER_DAY
from floorflow_hub.storage import access, audit_log
from floorflow_hub.storage.access import AccessStore, Principal, TokenRecord
from floorflow_hub.storage.audit_log import MAX_MERGED_ADDRESS_COUNT, AuditFilter
from floorflow_hub.web.auth import credentials
from support.access import run_simulated_hub
from support.web import ApiClient

RELEASED_ARCHIVE = Path(__file__).parents[2] / "released/data.tar.xz"
RELEASED_TIME = 1_740_996_300


@pytest.fixture
def store(tmp_path):
    with closing(AccessStore(tmp_path)) as access_store:
        yield access_store


def extract_released_files(directory, *name_prefixes):
    """Extract some files of the released site, and return its credentials."""
    with tarfile.open(RELEASED_ARCHIVE) as archive:
        prefixes = "credentials.json", *name_prefixes
        members = [each for each in archive if each.name.removeprefix("./").startswith(prefixes)]
        archive.extractall(directory, members, filter="tar")
    return json.loads((directory / "credentials.json").read_text())


def test_released_database_migrates_whole_and_hash_is_upgraded_at_login(tmp_path):
    secrets = extract_released_files(tmp_path, "hub-data/access.db")
    with closing(AccessStore(tmp_path / "hub-data")) as store:
        assert store.list_tokens() == [TokenRecord("dashboard", "viewer", False)]
        assert {session.name for session in store.list_sessions(RELEASED_TIME, None)} == {
            "alice",
            "bob",
        }
        assert store.authenticate_token(secrets["token"], RELEASED_TIME)
        assert store.authenticate_session(secrets["cookie"].partition("=")[2], RELEASED_TIME)
        assert len(store.list_audit_entries(100, 100)) == 13
        assert len(store.get_password_hash("alice")) == 48
        with run_simulated_hub(tmp_path) as admin:
            for _ in range(2):
                response = ApiClient(admin.data_directory).log_in("alice", secrets["password"])
                assert response.status == 303
                assert store.get_password_hash("alice")[:-48] == credentials.SCRYPT_PARAMETERS


def test_edit_on_stopped_hub_is_audited_with_old_and_new_value(tmp_path, monkeypatch):
    monkeypatch.setattr("floorflow_hub.cli.offline_requests.has_occupancy_maps", lambda _: False)
    extract_released_files(tmp_path, "hub-data/floorflow.db")
    submit_edit(tmp_path / "hub-data", "rename", number=1, name="Morning", area=None)
    submit_edit(tmp_path / "hub-data", "note", time="1740991900", text="Real fire")
    with closing(AccessStore(tmp_path / "hub-data")) as store:
        entries = store.list_audit_entries(100, 100)[::-1]
    assert [json.loads(entry.detail)["changed"] for entry in entries] == [
        {"hall configuration 1 name": {"from": "First layout", "to": "Morning"}},
        {"hall event 2025-03-03T08:51:40+00:00 note": {"from": "Fire drill", "to": "Real fire"}},
    ]


def test_one_admin_remains_when_all_are_removed_or_demoted_concurrently(store):
    names = [str(index) for index in range(8)]
    for name in names:
        store.add_user(Principal(name, "admin", False), b"hash")
    store.create_token(Principal("script", "admin", False))
    with ThreadPoolExecutor(len(names)) as executor:
        futures = [executor.submit(store.delete_principal, "users", name) for name in names[::2]]
        futures += [
            executor.submit(store.update_user, name, 0, role="viewer") for name in names[1::2]
        ]
    (error,) = filter(None, (future.exception() for future in futures))
    assert isinstance(error, InputError)
    assert [user.role for user in store.list_principals("users")].count("admin") == 1


def test_admin_without_password_does_not_replace_last_admin(store):
    for name, password_hash in (("ana", b"hash"), ("restored", b"")):
        store.add_user(Principal(name, "admin", False), password_hash)
    with pytest.raises(InputError, match="last admin"):
        store.delete_principal("users", "ana")


def test_verified_password_has_no_effect_when_password_is_reset_meanwhile(store):
    store.add_user(Principal("ana", "viewer", False), b"old")
    store.update_user("ana", 0, password_hash=b"new")
    assert store.create_session("ana", b"old", 0) is None
    with pytest.raises(InputError, match="changed meanwhile"):
        store.change_own_password("ana", b"old", b"own", None)
    store.upgrade_password_hash("ana", b"old", b"upgraded")
    assert store.get_password_hash("ana") == b"new"


def test_audit_flood_evicts_only_same_actor_and_action(store, monkeypatch):
    monkeypatch.setattr(audit_log, "MAX_REPEATED_ENTRY_COUNT", 3)
    kept_pairs = [("ana", "export"), ("vera", "log in")]
    for actor, action in [*kept_pairs, *[("vera", "export")] * 9]:
        store.write_audit_entry(actor, "", action, 0)
    pairs = [(entry.who, entry.action) for entry in store.list_audit_entries(100, 100)]
    assert pairs[::-1] == [*kept_pairs, *[("vera", "export")] * 3]


def test_merged_entries_are_bounded_when_address_varies(store):
    for index in range(20):
        store.merge_audit_entry(
            "poller", str(index), "get map", (0, index), lambda text: text + "x"
        )
    entries = store.list_audit_entries(100, 100)
    assert [len(entry.detail) for entry in entries] == [15, *[1] * MAX_MERGED_ADDRESS_COUNT]


def test_audit_entry_is_kept_for_six_years(store):
    for day, expected_count in ((0, 1), (6 * 366, 2), (2201, 2)):
        store.write_audit_entry("ana", "", "add zone", day * SECONDS_PER_DAY)
        assert len(store.list_audit_entries(100, 100)) == expected_count


def test_audit_search_continues_across_scan_windows(store, monkeypatch):
    monkeypatch.setattr(access, "AUDIT_SCAN_ROW_COUNT", 4)
    for index in range(1, 21):
        store.write_audit_entry("ana", "", "backup", 0, "other" if index % 3 else "match")
    entries = store.list_audit_entries(18, 4, AuditFilter(search="match"))
    assert [entry.id for entry in entries] == [15, 12, 9, 6]
