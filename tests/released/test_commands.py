"""The released commands, options, settings keys, output files and Python API."""

import json
import re

import pytest
from PIL import Image

from released.harness import (
    DIRECTORY,
    Site,
    assert_matches_snapshot,
    find_differences,
    get_keys,
    load_snapshot,
    run_command,
)
from released.scene import write_positions

HUB_COMMANDS = (
    *("analyze", "behaviour", "import", "init", "doctor", "serve", "calibrate", "link", "invite"),
    *("export", "name", "expect", "relabel", "relearn", "backup", "restore", "privacy"),
)
COMMAND_LINES = [
    "hub",
    *(f"hub {name}" for name in HUB_COMMANDS),
    "edge",
    *(f"edge {name}" for name in ("run", "doctor", "enroll", "detect")),
    "demo",
]
EXPORT_TABLES = "counts", "zones", "queues", "areas", "periods", "crowd"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("released"))
    write_positions(site.directory / "train.csv", 0, 1500)
    write_positions(site.directory / "test.csv", 1500, 1800)
    return site


def parse_help(lines):
    """Return the usage line, commands, arguments and options of a help page, without its prose."""
    text = "\n".join(lines)
    interface = {"usage": " ".join(text.partition("\n\n")[0].split())}
    for section, body in re.findall(r"^(Arguments|Options|Commands):\n((?:  .*\n?)+)", text, re.M):
        entries = interface[section] = {}
        for entry in re.split(r"\n(?=  \S)", body):
            declaration, _, description = re.sub(r"\n +", "  ", entry.strip()).partition("  ")
            name, _, value_type = declaration.partition(" ")
            # "[default: 300]" is kept. A default of several words is prose.
            notes = ";".join(re.findall(r"\[([^\]]*)\]", " ".join(description.split())))
            facts = re.findall(r"required|default: [^\s;]+(?=;|$)|\S*x[<>]=?[^\s;]+", notes)
            entries[name.removesuffix("...")] = {"type": value_type, "facts": facts}
    return interface


def read_headers(directory):
    return {path.name: path.read_text().partition("\n")[0] for path in directory.glob("*.csv")}


def drop_appended_columns(header, released_header):
    """Return as many leading columns of a CSV header as the released header has."""
    return ",".join(header.split(",")[: released_header.count(",") + 1])


def assert_released_headers_are_prefixes(name, files):
    """Compare `files`, which has each CSV file's header by name, with the snapshot `name`."""
    released = load_snapshot(name, files)
    prefixes = {
        file_name: drop_appended_columns(files[file_name], released[file_name])
        for file_name in files.keys() & released.keys()
        if file_name.endswith(".csv")
    }
    assert_matches_snapshot(name, files | prefixes)


@pytest.mark.parametrize("command_line", COMMAND_LINES)
def test_help_lists_released_interface(command_line):
    lines = run_command(*command_line.split(), "--help").splitlines()
    expected = parse_help(load_snapshot(f"help/{command_line.replace(' ', '-')}", lines))
    assert "--help" in expected["Options"]
    assert list(find_differences(expected, parse_help(lines))) == []


def test_analyze_writes_released_files(site):
    site.run_command("hub", "analyze", "train.csv", "--site", "site.toml", "--out", "analyze")
    output_directory = site.directory / "analyze"
    assert_released_headers_are_prefixes(
        "analyze", dict(sorted(read_headers(output_directory).items()))
    )
    assert (output_directory / "report.html").exists()
    assert (output_directory / "floorflow.db").exists()


@pytest.mark.parametrize("has_valence", [False, True])
def test_behaviour_writes_released_files(site, has_valence):
    name = "behaviour-valence" if has_valence else "behaviour"
    # The second area makes scores.json list each area's scores.
    (site.directory / "areas.toml").write_text(
        "period = 60\nbehaviour = { rows = 3, columns = 3 }\narea = [\n"
        '{ name = "west", outline = [[0, 0], [6, 0], [6, 6], [0, 6]] },\n'
        '{ name = "east", outline = [[6, 0], [12, 0], [12, 6], [6, 6]] }]\n'
    )
    arguments = ["train.csv", "--test", "test.csv", "--site", "areas.toml", "--out", name]
    site.run_command("hub", "behaviour", *arguments, *(["--valence"] if has_valence else []))
    scores = json.loads((site.directory / name / "scores.json").read_text())
    headers = dict(sorted(read_headers(site.directory / name).items()))
    assert_released_headers_are_prefixes(name, headers | {"scores.json": get_keys(scores)})
    assert ("valence" in scores) == has_valence


def test_export_writes_released_tables(site):
    """The hub is stopped, so this reads the released database before anything recomputes it."""
    tables = {}
    for table in EXPORT_TABLES:
        arguments = ["--table", table, "--out", "export.csv"]
        arguments += [] if table == "periods" else ["--resolution", "hour"]
        site.run_command("hub", "export", "hub-data", *arguments)
        header, *rows = (site.directory / "export.csv").read_text().splitlines()
        tables[table] = {"header": header, "rows": [parse_row(row) for row in rows]}
    for table, released in load_snapshot("export", tables).items():
        header = drop_appended_columns(tables[table]["header"], released["header"])
        rows = [row[: header.count(",") + 1] for row in tables[table]["rows"]]
        tables[table] = {"header": header, "rows": rows}
    assert_matches_snapshot("export", tables)


def parse_row(row):
    return [float(cell) if re.fullmatch(r"-?[\d.]+", cell) else cell for cell in row.split(",")]


def test_detect_writes_released_header(tmp_path):
    Image.new("I;16", (212, 120), 3000).save(tmp_path / "floor.png")
    mount = "--height", 3, "--tilt", 90, "--roll", 0
    arguments = "floor.png", "--out", "people.csv", "--intrinsics", "106,106,106,60", *mount
    run_command("edge", "detect", *arguments, cwd=tmp_path)
    assert_released_headers_are_prefixes("detect", read_headers(tmp_path))


def test_site_accepts_every_released_key(site):
    """Unknown keys are rejected, so a renamed settings field makes the command fail."""
    (site.directory / "all_keys.toml").write_text((DIRECTORY / "all_keys.toml").read_text())
    statement = site.run_command("hub", "privacy", "--site", "all_keys.toml")
    messages = re.findall(r"^ *(Delivery|Batch|Frame): (.*)", statement, re.M)
    assert_matches_snapshot("privacy", dict(messages))


@pytest.fixture(scope="module")
def python_api(site):
    return json.loads(site.run_command("python", DIRECTORY / "describe_python_api.py"))


def test_python_api_keeps_released_signatures(python_api):
    assert_matches_snapshot("python-api", python_api["api"])


def test_stored_behaviour_model_gives_released_predictions(python_api):
    assert_matches_snapshot("predictions", python_api["predictions"])
