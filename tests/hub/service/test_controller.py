"""API requests to a hub whose main loop is stalled, or whose disk fails."""

import sqlite3

import pytest

from floorflow_hub.core.errors import ServiceUnavailableError
from floorflow_hub.pipeline import site_pipeline
from floorflow_hub.service import call_queue
from floorflow_hub.service.controller import AIMING_TIMEOUT_SECONDS
from floorflow_hub.service.write_guard import RETRY_DELAY_SECONDS
from floorflow_sim.harness.lane_site import build_lane_settings
from support.commands import wait_until
from support.lanes import deliver_lane_frames, open_simulated_hub, run_simulated_step
from support.web import ApiClient, SteppingAdminClient

TALLY = {
    "line": "line 0.0",
    "start": "2023-11-14T22:00:00Z",
    "end": "2023-11-14T22:05:00Z",
    "inward": 1,
    "outward": 2,
}


@pytest.fixture
def hub(tmp_path):
    """A hub whose main loop runs only when the test runs it."""
    with open_simulated_hub(build_lane_settings(tmp_path, 1, 60), tmp_path) as hub:
        yield hub


def test_write_answered_with_503_is_applied_once_when_retried(hub, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(call_queue, "CALL_TIMEOUT_SECONDS", 0)
        admin = ApiClient.from_admin_key(hub.data_directory)
        assert "too busy" in admin.call_failing_api("POST", "/tallies", TALLY, 503)
    hub.run_iteration()
    assert admin.get_json("/tallies") == []
    SteppingAdminClient(hub).call_api("POST", "/tallies", TALLY)
    assert len(admin.get_json("/tallies")) == 1
    assert [entry["action"] for entry in admin.get_json("/audit")] == ["enter tally"]


def test_saved_settings_are_reported_as_applied_when_main_loop_is_stalled(hub, monkeypatch):
    monkeypatch.setattr(call_queue, "CALL_TIMEOUT_SECONDS", 0)
    admin = ApiClient.from_admin_key(hub.data_directory)
    admin.call_api("DELETE", "/setup/line", name="line 0.0")
    assert admin.get_json("/audit")[0]["action"] == "remove line"
    hub.run_iteration()
    assert [line.name for line in hub.pipeline.settings.line] == ["line 0.1"]


def test_stored_edit_succeeds_and_is_loaded_later_when_disk_fails_after_it(hub, monkeypatch):
    def raise_disk_error(*_):
        """Fail as SQLite does on a faulty disk."""
        raise sqlite3.OperationalError("disk I/O error")

    trainers = hub.pipeline.finalizer.trainer.area_trainers
    old_trainer = trainers["room 0"]
    with monkeypatch.context() as patch:
        patch.setattr(site_pipeline, "load_active_poses", raise_disk_error)
        hub.write_database(lambda _: None, invalidates_results=True)
    assert not hub.get_status().disk.is_writable
    assert trainers["room 0"] is old_trainer
    hub.clock.advance_time(RETRY_DELAY_SECONDS)
    hub.run_iteration()
    assert trainers["room 0"] is not old_trainer


def test_aiming_mode_ends_after_timeout(hub):
    SteppingAdminClient(hub).call_api("PUT", "/setup/aiming", {"camera": "n0/c", "on": True})
    hub.clock.advance_time(AIMING_TIMEOUT_SECONDS - 1)
    assert deliver_lane_frames(hub, 0, 0).aiming == ["c"]
    hub.clock.advance_time(1)
    assert deliver_lane_frames(hub, 0, 0).aiming == []


def test_calibration_stops_recording_when_main_loop_is_stalled_at_its_end(hub, monkeypatch):
    sinks = hub.pipeline.receiver.sinks
    monkeypatch.setattr(call_queue, "CALL_TIMEOUT_SECONDS", 0)
    ApiClient.from_admin_key(hub.data_directory).call_api("POST", "/calibration", {"seconds": 5})
    wait_until(lambda: "calibration" in sinks, "the recording to start", on_poll=hub.run_iteration)
    wait_until(
        lambda: "calibration" not in sinks,
        "the recording to stop",
        on_poll=lambda: run_simulated_step(hub, has_frames=False),
    )


def test_stored_edit_succeeds_and_loop_raises_when_reload_after_it_fails(hub, monkeypatch):
    def raise_corruption_error(*_):
        """Fail as SQLite does on a corrupt page."""
        raise sqlite3.DatabaseError("malformed")

    monkeypatch.setattr(site_pipeline, "load_active_poses", raise_corruption_error)
    call = hub.call_queue.submit_call(
        lambda: hub.write_database(lambda _: None, invalidates_results=True)
    )
    with pytest.raises(sqlite3.DatabaseError):
        hub.run_iteration()
    assert call.exception() is None


def test_write_is_rolled_back_when_it_fails_after_its_first_statement(hub):
    def write_and_fail(database):
        """Store one row, and then fail as SQLite does on a full disk."""
        database.table("gaps").insert({"camera": "n0/c", "start": 0, "end": 1, "cause": "test"})
        raise sqlite3.OperationalError("database or disk is full")

    call = hub.call_queue.submit_call(
        lambda: hub.write_database(write_and_fail, invalidates_results=False)
    )
    hub.run_iteration()
    assert isinstance(call.exception(), ServiceUnavailableError)
    assert hub.pipeline.database.table("gaps").count == 0
