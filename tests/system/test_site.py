"""A site set up as the manual says, from the installed commands, with a recording for a camera."""

import sqlite3
import subprocess
from contextlib import closing

import numpy as np
import pytest

from floorflow_hub.core.settings import load_site_settings
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.map_history import load_history
from floorflow_hub.storage.series import Series
from floorflow_sim.harness.processes import find_free_port
from floorflow_sim.sensors.realsense_emulator import RealSenseEmulator
from support.commands import run_command, run_failing_command, start_command, wait_until
from support.depth import DEFAULT_RIG, INTRINSICS_ARGUMENT, render_depth_frame, save_pngs


@pytest.fixture(params=["recording", "pngs"])
def source(request, tmp_path):
    """Twelve seconds of two people who stand still, as lines for node.toml."""
    frames = [render_depth_frame([(-0.75, 2.75), (1.25, 3.75)], seed=n) for n in range(72)]
    if request.param == "pngs":
        save_pngs(tmp_path / "frames", frames)
        return "frames", f"fps = 6\nintrinsics = [{INTRINSICS_ARGUMENT}]\n"
    request.getfixturevalue("rs")
    RealSenseEmulator(DEFAULT_RIG, fps=6).record_frames(
        tmp_path / "a.db3", [frame.depth for frame in frames]
    )
    return "a.db3", ""


def fetch_scalar(path, query):
    """Return the single value of `query` on the database at `path`."""
    with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as connection:
        return connection.execute(query).fetchone()[0]


def test_site_stores_every_period_of_recording_when_hub_is_killed(tmp_path, source):
    address = f"tcp://127.0.0.1:{find_free_port()}"
    run_command("hub", "init", "--name", "Gate", cwd=tmp_path)
    with (tmp_path / "site.toml").open("a") as site_file:
        site_file.write(f'period = 3\n[hub]\nlisten = "{address}"\nweb_port = 0\n')
    data_directory = tmp_path / "hub-data"
    popen_options = {"cwd": tmp_path, "stderr": subprocess.PIPE}

    with start_command("hub", "serve", **popen_options) as first_hub:
        assert "listening" in first_hub.stderr.readline()
        code = run_command("hub", "invite", data_directory, "gate")
        run_command(
            "edge", "enroll", "--hub", address, "--code", code, "--source", source[0], cwd=tmp_path
        )
        with (
            (tmp_path / "site.toml").open("a") as site_file,
            (tmp_path / "node.toml").open("a") as node_file,
        ):
            site_file.write("x = 10\ny = 0\nheading = 90\n")
            node_file.write(source[1])
        with start_command("edge", "run", cwd=tmp_path) as node:
            wait_until(
                lambda: fetch_scalar(data_directory / "inbox.db", "SELECT count(*) FROM cameras"),
                "the first frames",
            )
            first_hub.kill()
            first_hub.wait()
            with start_command("hub", "serve", **popen_options) as second_hub:
                assert node.wait(timeout=120) == 0
                wait_until(
                    lambda: fetch_scalar(
                        data_directory / "inbox.db",
                        "SELECT count(DISTINCT second) <= 3 FROM frames",
                    ),
                    "the complete periods to be stored",
                )
                unlabeled_query = "SELECT (SELECT count(*) FROM periods) - count(*) FROM labels"
                wait_until(
                    lambda: fetch_scalar(data_directory / "floorflow.db", unlabeled_query) == 0,
                    "the analysis",
                )
                run_command("hub", "name", data_directory, 1, "Two <b>waiting</b>")
                assert "no configuration 9" in run_failing_command(
                    "hub", "name", data_directory, 9, "Nine"
                )
                wait_until(
                    lambda: "Two &lt;b&gt;waiting" in (data_directory / "report.html").read_text(),
                    "the name in the report",
                )
            assert second_hub.wait() == 0

    with open_hub_database(data_directory, is_writable=False) as database:
        history = load_history(
            Series.find_active(database, load_site_settings(tmp_path / "site.toml"), "floor")
        )
        is_occupied = history.compute_overall_map().values > 0
    assert len(history.start_times) >= 3
    assert set(np.diff(history.start_times)) == {3}
    assert history.coverage[1:] == pytest.approx(1)
    assert history.mean_people_counts == pytest.approx(2)
    assert history.grid.compute_cell_centers()[is_occupied].tolist() == [
        [9.25, 2.75],
        [11.25, 3.75],
    ]
    assert "hub's own history" in run_failing_command(
        "hub", "analyze", write_one_row_csv(tmp_path), "--out", data_directory
    )


def write_one_row_csv(directory):
    """Write a trajectory file with one row, and return its path."""
    (directory / "walk.csv").write_text("time,x,y\n0,1,1\n")
    return directory / "walk.csv"
