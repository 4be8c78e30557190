"""Tests that an area whose analysis fails affects no other, with a real hub and worker."""

import numpy as np

from floorflow_hub.analytics.occupancy import Period
from floorflow_hub.application import open_hub
from floorflow_hub.cli.reanalysis import update_results
from floorflow_hub.core.grid import Grid
from floorflow_hub.core.settings import HubSettings, Region, SiteSettings
from floorflow_hub.outputs.report.analysis import describe_failure
from floorflow_hub.service import analysis_worker
from floorflow_hub.service.analysis_process import TaskRunning
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.periods import save_periods
from floorflow_hub.storage.series import Series
from floorflow_hub.storage.stored_settings import save_settings
from support.commands import wait_until
from support.lanes import get_timestamp_minutes_ago

AREA_LEFTS = {"east": 0, "middle": 2, "west": 4}
SETTINGS = SiteSettings(
    hub=HubSettings("tcp://127.0.0.1:*", web_port=0),
    area=tuple(
        Region(name, ((x, 0), (x + 1, 0), (x + 1, 1), (x, 1))) for name, x in AREA_LEFTS.items()
    ),
)
START = get_timestamp_minutes_ago(60) // 300 * 300


def save_area_periods(database):
    """Store one period for each area, in place of any stored one."""
    with database.atomic():
        database.execute("DELETE FROM periods")
    maps = np.full(4, 100), np.full(4, 300)
    periods = [
        Period(name, START, 300, Grid(0.5, 2 * x, 0, 2, 2), *maps, 1, 1)
        for name, x in AREA_LEFTS.items()
    ]
    save_periods(database, SETTINGS, periods, "cameras")


def corrupt_middle_area(database):
    """Replace the middle area's maps with bytes that do not decompress."""
    series = Series.find_active(database, SETTINGS, "middle")
    with database.atomic():
        database.execute("UPDATE periods SET occupied = x'00' WHERE series = ?", [series.id])


def load_labeled_areas(database):
    """Return the names of the areas that have labels."""
    return {
        name for (name,) in database.execute("SELECT area FROM labels JOIN series ON series = id")
    }


class KillingPipe:
    """A worker's pipe that kills it, as the OOM killer would, when it starts the middle area."""

    def __init__(self, process, pipe):
        self._process = process
        self._pipe = pipe
        self._is_killed = False

    def __getattr__(self, name):
        return getattr(self._pipe, name)

    def recv(self):
        if self._is_killed:  # Discards what the worker sent before the signal arrived.
            raise EOFError
        message = self._pipe.recv()
        if isinstance(message, TaskRunning) and message.task == "middle":
            self._process.kill()
            self._is_killed = True
        return message


def run_analysis(hub):
    """Request an analysis, and wait for it and any immediate retry."""
    hub.analysis.invalidate_results()
    wait_until(lambda: hub.is_idle, "the analysis", on_poll=hub.run_iteration)


def wait_for_alerts(hub, expected_count):
    """Return the open alerts, once there are `expected_count`."""
    wait_until(
        lambda: len(hub.site_monitor.get_open_alerts()) == expected_count,
        "the alerts",
        on_poll=hub.run_iteration,
    )
    return hub.site_monitor.get_open_alerts()


def test_hub_alerts_on_failed_area_backs_off_and_recovers(tmp_path, monkeypatch):
    with open_hub(SETTINGS, tmp_path) as hub:
        database = hub.pipeline.database
        save_area_periods(database)
        corrupt_middle_area(database)
        run_analysis(hub)
        (alert,) = wait_for_alerts(hub, 1)
        assert (alert.kind, alert.place) == ("analysis", "middle")
        assert "decompressing" in alert.text
        assert hub.get_status().analysis_problem.startswith("middle: ")
        assert load_labeled_areas(database) == {"east", "west"}

        save_area_periods(database)
        run_analysis(hub)
        assert load_labeled_areas(database) == {"east", "west"}
        report = (hub.data_directory / "report.html").read_text()
        assert "middle could not be analysed" in report
        assert ": east</h1>" in report
        assert ": west</h1>" in report

        worker = hub.analysis.worker
        request_analysis = worker.request_analysis
        monkeypatch.setattr(
            worker,
            "request_analysis",
            lambda now, utc_now: request_analysis(
                now + analysis_worker.MIN_RETRY_DELAY_SECONDS, utc_now
            ),
        )
        run_analysis(hub)
        wait_for_alerts(hub, 0)
        assert load_labeled_areas(database) == set(AREA_LEFTS)
        assert hub.get_status().analysis_problem is None


def test_hub_analyzes_other_areas_when_one_kills_worker(tmp_path, monkeypatch):
    start_process = analysis_worker._start_process
    processes = []

    def start_with_killing_pipe(*arguments):
        process, pipe = start_process(*arguments)
        processes.append(process)
        return process, KillingPipe(process, pipe)

    monkeypatch.setattr(analysis_worker, "_start_process", start_with_killing_pipe)
    with open_hub(SETTINGS, tmp_path) as hub:
        save_area_periods(hub.pipeline.database)
        run_analysis(hub)
        run_analysis(hub)
        assert len(processes) == 3  # Two attempts, and one process that skips the area.
        (alert,) = wait_for_alerts(hub, 1)
        assert alert.place == "middle"
        assert "lack of memory" in alert.text
        assert load_labeled_areas(hub.pipeline.database) == {"east", "west"}
        assert ": west</h1>" in (hub.data_directory / "report.html").read_text()


def test_command_reports_other_areas_when_one_fails(tmp_path, capsys):
    with open_hub_database(tmp_path, is_writable=True) as database:
        save_settings(database, SETTINGS, is_live=False)
        save_area_periods(database)
        corrupt_middle_area(database)
        reports = update_results(database, SETTINGS, tmp_path, is_live=False)
        assert [report.history.area_name for report in reports] == ["east", "west"]
        assert load_labeled_areas(database) == {"east", "west"}
    assert "middle: not analysed: " in capsys.readouterr().err


def test_describe_failure_names_remedy_for_memory_error():
    assert describe_failure(MemoryError()).startswith("it ran out of memory; lower `analysis.days`")
