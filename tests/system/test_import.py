"""`floorflow-hub import`, with the hub running and stopped."""

import json
import sqlite3
import time
from contextlib import closing, nullcontext
from unittest.mock import ANY

import pytest

from floorflow_common.errors import InputError
from floorflow_hub.application import open_hub
from floorflow_hub.cli import import_history
from floorflow_hub.cli.export import export_table
from floorflow_hub.cli.hub_requests import submit_edit
from floorflow_hub.cli.import_history import import_files
from floorflow_hub.core.settings import load_site_settings
from floorflow_hub.storage.access import AccessStore
from support.commands import run_command, wait_until
from support.web import ApiClient, run_hub_in_thread

START_TIME = int(time.time()) // 3600 * 3600 - 3 * 86400
SITE_TOML = """
[hub]
listen = "tcp://127.0.0.1:*"
web_port = 0
[[line]]
name = "door"
ends = [[5, -5], [5, 15]]
"""


def write_positions(path, start, end):
    """Write the seconds [start, end): a person starts every 20 s and crosses the line after 5 s."""
    rows = [
        f"{START_TIME + second},{second // 20},{second % 20 + 0.3},{second // 20 % 9}.2"
        for second in range(start, end)
    ]
    path.write_text("\n".join(["time,id,x,y", *rows]))


def dump_database(site_directory):
    """Return the hub's database as SQL statements."""
    with closing(sqlite3.connect(site_directory / "hub-data/floorflow.db")) as database:
        return list(database.iterdump())


def query_row(site_directory, query):
    """Return the first row of `query` on the hub's database."""
    with closing(sqlite3.connect(site_directory / "hub-data/floorflow.db")) as database:
        return database.execute(query).fetchone()


def import_file(site_directory, name):
    """Import one file in this process, and return the command's output."""
    return "\n".join(import_files([site_directory / name], site_directory / "site.toml", {}))


@pytest.fixture
def site_directory(tmp_path):
    """Create site.toml and a.csv, which has two hours of positions."""
    (tmp_path / "site.toml").write_text(SITE_TOML)
    write_positions(tmp_path / "a.csv", 0, 7200)
    return tmp_path


def test_import_is_idempotent_and_counts_overlap_once(site_directory):
    assert "Periods added: 24, there already: 0" in import_file(site_directory, "a.csv")
    first_dump = dump_database(site_directory)
    assert "Periods added: 0, there already: 24" in import_file(site_directory, "a.csv")
    assert dump_database(site_directory) == first_dump
    write_positions(site_directory / "b.csv", 3700, 10800)
    assert "Periods added: 12, there already: 12" in import_file(site_directory, "b.csv")
    assert query_row(site_directory, "SELECT count(*), sum(outward), min(coverage) FROM lines") == (
        36,
        540,
        1,
    )
    assert query_row(site_directory, "SELECT count(*) FROM labels") == (36,)

    with open_hub(load_site_settings(site_directory / "site.toml"), site_directory) as hub:
        hub.run_iteration()
    assert query_row(
        site_directory, "SELECT count(*), min(people), max(people) FROM periods"
    ) == pytest.approx((36, 1, 1))


def test_import_reaches_api_and_analysis_with_running_hub(site_directory):
    with run_hub_in_thread(load_site_settings(site_directory / "site.toml"), site_directory) as hub:
        assert "Periods added: 24," in run_command("hub", "import", "a.csv", cwd=site_directory)
        assert "Periods added: 0," in import_file(site_directory, "a.csv")
        admin = ApiClient.from_admin_key(hub.data_directory)
        time_range = {"start": START_TIME, "end": START_TIME + 7200}
        (total,) = admin.get_json("/figures/counts", resolution="total", **time_range)["rows"]
        assert (total["in"], total["out"]) == (0, 360)
        wait_until(
            lambda: query_row(site_directory, "SELECT count(*) FROM labels") == (24,),
            "the imported periods to be labeled",
        )
        assert "no such import" in admin.call_failing_api(
            "POST", "/imports", {"folder": "..", **time_range}, 404
        )
    assert not list(hub.data_directory.glob(".*"))


def test_import_never_replaces_camera_data(site_directory):
    import_file(site_directory, "a.csv")
    with closing(sqlite3.connect(site_directory / "hub-data/floorflow.db")) as database:
        database.executescript(
            """UPDATE periods SET origin = 'cameras', coverage = 0.5, people = 7;
            UPDATE lines SET coverage = 0.5, outward = 1"""
        )
    expected_dump = dump_database(site_directory)
    assert "Periods added: 0," in import_file(site_directory, "a.csv")
    assert dump_database(site_directory) == expected_dump


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("time,x,y\n0,1,1\n", "--start"),
        ("time,x,y\n2199-01-01T00:00:00,1,1\n", "in the future"),
        ("time,x,y\n1700000000,one,1\n", "line 2"),
    ],
)
def test_import_creates_nothing_for_invalid_file(site_directory, text, expected_message):
    (site_directory / "b.csv").write_text(text)
    with pytest.raises(InputError, match=expected_message):
        import_file(site_directory, "b.csv")
    assert not (site_directory / "hub-data").exists()


@pytest.mark.parametrize("is_hub_running", [False, True])
def test_commands_write_same_audit_entries_with_hub_running_or_stopped(
    site_directory, monkeypatch, is_hub_running
):
    monkeypatch.setattr(import_history, "MAX_ROWS_PER_REQUEST", 32)  # 16 of the 24 periods.
    settings = load_site_settings(site_directory / "site.toml")
    data_directory = site_directory / "hub-data"
    with run_hub_in_thread(settings, site_directory) if is_hub_running else nullcontext():
        assert "Periods added: 24," in import_file(site_directory, "a.csv")
        submit_edit(data_directory, "relearn", area=None)
        with pytest.raises(InputError, match="no configuration 99"):
            submit_edit(data_directory, "rename", number=99, name="rejected", area=None)
        export_table(data_directory, site_directory / "counts.csv", None, None, None, "hour", None)
    with closing(AccessStore(data_directory)) as access_store:
        entries = access_store.list_audit_entries(before_id=100, limit=100)[::-1]
    assert {entry.who for entry in entries} == {"(command)"}
    assert [(entry.action, json.loads(entry.detail)) for entry in entries] == [
        ("import history", {"folder": ANY, "start": START_TIME, "end": START_TIME + 4501}),
        ("import history", {"folder": ANY, "start": START_TIME + 4800, "end": START_TIME + 6901}),
        ("edit", {"type": "relearn"}),
        ("export to a file", {"detail": "counts hour"}),
    ]


def test_edit_creates_nothing_without_database(tmp_path):
    with pytest.raises(InputError, match=r"has no floorflow\.db"):
        submit_edit(tmp_path / "typo", "relearn")
    assert list(tmp_path.iterdir()) == []
