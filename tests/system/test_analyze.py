"""`floorflow-hub analyze`, and edits to its output directory."""

import csv
import os
import re
import shutil
import subprocess
from collections import Counter
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from scipy.stats import spearmanr

from floorflow_sim.scenarios.checkpoint import SECONDS_PER_DAY, CheckpointScenario, Incident
from support.commands import run_command, run_failing_command, run_hub_in_process

HOSTILE_ZONE_NAME = "</title><script>document.write('ran' + 'it')</script>"
SITE_TOML = f"""
name = "<i>Gate</i>"
timezone = "Europe/Lisbon"
[[area]]
name = "=1+1"
outline = [[0, 0], [20, 0], [20, 10], [0, 10]]
[[zone]]
name = "{HOSTILE_ZONE_NAME.replace("/", "")}"
outline = [[0, 0], [2, 0], [2, 8], [0, 8]]
"""
# The clocks go back on the second of these three days.
OPTIONS = "--start", "2026-10-24T00:00", "--site", "site.toml", "--max-gap", 4 * 3600


def read_periods(output_directory):
    """Return the rows of periods.csv as dicts."""
    return list(csv.DictReader((output_directory / "periods.csv").read_text().splitlines()))


@pytest.fixture(scope="module")
def work_directory(tmp_path_factory):
    """Analyze three simulated days with one incident, from a.csv into out/."""
    work_directory = tmp_path_factory.mktemp("analyze")
    incident = Incident("crowd at a wall", 36000, 37200)
    tracks = CheckpointScenario(3, [incident]).simulate_tracks(0, 3 * SECONDS_PER_DAY)
    columns = {"time": tracks.times, "id": tracks.track_ids, "x": tracks.positions[:, 0]}
    pl.DataFrame({**columns, "y": tracks.positions[:, 1]}).write_csv(
        work_directory / "a.csv", float_precision=2
    )
    (work_directory / "site.toml").write_text(SITE_TOML)
    run_command("hub", "analyze", "a.csv", "--out", "out", *OPTIONS, cwd=work_directory)
    return work_directory


def test_analyze_writes_documented_periods_csv(work_directory):
    rows = read_periods(work_directory / "out")
    assert ",".join(rows[0]) == "start,end,area,status,pattern,irregularity,people,coverage,peak"
    assert {row["area"] for row in rows} == {"'=1+1"}
    assert all(previous["end"] == row["start"] for previous, row in pairwise(rows))
    assert sum(row["start"].startswith("2026-10-25") for row in rows) == 25 * 12
    assert all(bool(row["pattern"]) == (row["status"] == "regular") for row in rows)
    patterns = Counter(int(row["pattern"]) for row in rows if row["pattern"])
    assert [number for number, _ in patterns.most_common()] == list(range(1, len(patterns) + 1))
    most_irregular = max(rows, key=lambda row: float(row["irregularity"] or 0))
    assert (most_irregular["status"], most_irregular["start"][:13]) == ("rare", "2026-10-24T10")
    assert {file.name for file in (work_directory / "out").iterdir()} == {
        "days.csv",
        "floorflow.db",
        "periods.csv",
        "zones.csv",
        "report.html",
    }


def test_report_is_self_contained_and_escapes_user_text(work_directory, chromium, tmp_path):
    report_path = work_directory / "out/report.html"
    assert {link[:5] for link in re.findall(r'(?:href|src)="([^"]*)', report_path.read_text())} == {
        "data:"
    }
    options = "--headless --disable-gpu --no-first-run --disable-background-networking"
    options += " --disable-component-update --disable-sync --disable-quic --enable-logging=stderr"
    options += " --no-sandbox" * (os.geteuid() == 0)
    command = [
        chromium,
        *options.split(),
        f"--user-data-dir={tmp_path}",
        "--dump-dom",
        report_path.as_uri(),
    ]
    browser = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "CONSOLE" not in browser.stderr
    assert "<h1>&lt;i&gt;Gate&lt;/i&gt;: =1+1</h1>" in browser.stdout
    assert "<script" not in browser.stdout
    assert re.search(r"[78]\.\d more people in “&lt;title", browser.stdout)
    for heading in ("Configurations", "Calendar", "Irregularity", "Throughput", "How alike"):
        assert f">{heading}" in browser.stdout


def test_analyze_keeps_edits_and_results_without_compiling_on_second_run(
    work_directory, monkeypatch
):
    shutil.copytree(work_directory / "out", work_directory / "named")
    run_hub_in_process("name", "named", 2, "Straight through", cwd=work_directory)
    run_hub_in_process("expect", "named", "2026-10-24 10:07", cwd=work_directory)
    assert not (work_directory / "named/access.db").exists()
    assert "no rare event" in run_failing_command(
        "hub", "expect", "named", "2026-10-24 12:00", cwd=work_directory
    )
    monkeypatch.setenv("NUMBA_DEBUG_CACHE", "1")
    output = run_command("hub", "analyze", "a.csv", "--out", "named", *OPTIONS, cwd=work_directory)
    assert ("data loaded from" in output, "data saved to" in output) == (True, False)
    report = (work_directory / "named/report.html").read_text()
    assert 'Straight through <span class="tag">2<' in report
    assert report.count(">expected<") == 1
    # Exact, even if the first run compiled the kernels that this one loaded from the cache.
    assert read_periods(work_directory / "named") == read_periods(work_directory / "out")


def test_analyze_applies_parameters_with_paper_method(work_directory):
    paper_options = "--method", "paper", "--p", 0.3, "--gamma", 5, "--nsi", 1
    run_hub_in_process(
        "analyze", "a.csv", "--out", "paper", *OPTIONS, *paper_options, cwd=work_directory
    )
    rows = [
        row
        for row in read_periods(work_directory / "paper")
        if row["status"] in ("regular", "rare")
    ]
    assert {row["pattern"] for row in rows} == {"", *"12345"}
    assert np.mean([row["status"] == "rare" for row in rows]) == pytest.approx(0.3, abs=0.005)


def test_analyze_writes_one_period_for_one_row(tmp_path):
    (tmp_path / "a.csv").write_text("time,x,y\n0.3,1,1\n")
    run_hub_in_process("analyze", "a.csv", "--out", "out", cwd=tmp_path)
    assert [(row["people"], row["coverage"]) for row in read_periods(tmp_path / "out")] == [
        ("1.0000", "0.0033")
    ]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["absent.csv"], "absent.csv does not exist"),
        (["empty"], "empty is empty"),
        (["a.csv", "--site", "absent.toml"], "absent.toml: No such file"),
        (["a.csv", "--site", "typo.toml"], "did you mean `period`"),
        (["a.csv", "--site", "crossed.toml"], "area[1]: the outline crosses itself"),
        (["a.csv", "--site", "far.toml"], "no position lies in any"),
        (["a.csv", "--site", "far.toml", "--cell", "0.05"], "1,000,000 cells"),
        (["a.csv", "--period", "0"], "period"),
        (["a.csv", "--cell", "nan"], "cell"),
        (["a.csv", "--timezone", "Lisbon"], "Europe/Lisbon"),
        (["a.csv", "--unit", "feet"], "--unit"),
        (["a.csv", "--gamma", "3"], "--method paper"),
    ],
)
def test_analyze_prints_one_line_and_writes_nothing_on_bad_input(
    tmp_path, arguments, expected_message
):
    (tmp_path / "a.csv").write_text("time,x,y\n0,1,1\n")
    (tmp_path / "empty").touch()
    (tmp_path / "far.toml").write_text('[[area]]\nname="a"\noutline=[[9,9],[99,9],[9,99]]')
    (tmp_path / "typo.toml").write_text("periods = 60")
    (tmp_path / "crossed.toml").write_text('[[area]]\nname="a"\noutline=[[0,0],[1,1],[1,0],[0,1]]')
    assert expected_message in run_failing_command(
        "hub", "analyze", *arguments, "--out", "out", cwd=tmp_path
    )
    assert not (tmp_path / "out").exists()


def analyze_real_recording(real_data, name, output_directory):
    """Analyze a recording and check its scores; return all periods and the observed ones."""
    run_hub_in_process(
        "analyze",
        real_data / f"positions/{name}.csv",
        "--out",
        output_directory,
        "--timezone",
        "Japan",
    )
    rows = read_periods(output_directory)
    observed_rows = [row for row in rows if row["status"] != "no-data"]
    assert np.mean([row["status"] == "rare" for row in observed_rows]) <= 0.1
    columns = (
        [float(row[column]) for row in observed_rows] for column in ("irregularity", "people")
    )
    assert abs(spearmanr(*columns).statistic) <= 0.3
    return rows, observed_rows


def test_analyze_reports_no_data_for_missing_hour_of_real_mall(real_data, tmp_path):
    rows, observed_rows = analyze_real_recording(real_data, "atc_mall", tmp_path)
    assert Counter(row["start"][11:13] for row in rows if row not in observed_rows) == {"12": 12}
    # The file has one row a person a second.
    assert sum(
        float(row["people"]) * float(row["coverage"]) * 300 for row in observed_rows
    ) == pytest.approx(343_959, rel=0.02)


def test_analyze_separates_quiet_from_no_data_in_real_corridor(real_data, tmp_path):
    rows, observed_rows = analyze_real_recording(real_data, "lincoln_corridor", tmp_path)
    timeline = "".join("-" if row["status"] == "no-data" else "x" for row in rows).strip("-")
    assert re.fullmatch("x{90,}-{3600,}x{110,}", timeline)
    assert "quiet" in {row["status"] for row in observed_rows}
