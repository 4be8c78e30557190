"""Checks of the manual against the commands, settings, messages and packages in the source."""

import ast
import re

import pytest
import typer
from typer.testing import CliRunner

from floorflow_common.settings_file import get_setting_keys
from floorflow_edge import cli as edge_cli
from floorflow_edge.settings import NodeSettings, load_node_settings
from floorflow_hub.cli import main as hub_cli
from floorflow_hub.core.settings import SiteSettings, load_site_settings
from floorflow_sim import cli as demo_cli
from support.manual import REPOSITORY_ROOT, extract_code_blocks, find_page, read_section

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").rglob("*.md"))]
APPS = {
    "floorflow-edge": edge_cli.app,
    "floorflow-hub": hub_cli.app,
    "floorflow-demo": demo_cli.app,
}
COMMANDS = {
    f"{program} {name}": command
    for program in ("floorflow-edge", "floorflow-hub")
    for name, command in typer.main.get_command(APPS[program]).commands.items()
} | {"floorflow-demo": typer.main.get_command(demo_cli.app)}


def extract_links(page):
    """Return the resolved path and the anchor, which may be empty, of each link in `page`."""
    links = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def extract_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def extract_string_literals(source_path):
    """Return the string literals of a Python file, including f-string parts but not docstrings."""
    nodes = list(ast.walk(ast.parse(source_path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [
        node.value
        for node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings
    ]


@pytest.mark.parametrize("command_name", COMMANDS)
def test_command_help_has_example(command_name):
    program, *subcommand = command_name.split()
    result = CliRunner().invoke(APPS[program], [*subcommand, "--help"])
    assert result.exit_code == 0, result.output
    assert f"Example: {command_name}" in result.output


@pytest.mark.parametrize("command_name", COMMANDS)
def test_command_section_lists_exactly_its_options(command_name):
    section = read_section("commands.md", command_name)
    if "](#input-options)" in section:
        section += read_section("commands.md", "Input options")
    expected_options = {
        option
        for parameter in COMMANDS[command_name].params
        for option in (*parameter.opts, *parameter.secondary_opts)
        if option.startswith("--")
    }
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", section)) == expected_options


def test_troubleshooting_messages_occur_in_source():
    # The first column quotes fragments of messages, without their variable parts.
    message_tables = re.findall(
        r"^\| Message \|.*\n((?:\|.*\n)+)",
        find_page("troubleshooting.md").read_text(),
        re.MULTILINE,
    )
    messages = [
        message
        for table in message_tables
        for row in table.splitlines()
        for message in re.findall(r"`([^`]+)`", row.split("|")[1])
    ]
    source_strings = "\n".join(
        literal
        for directory in ("edge", "hub")
        for source_path in (REPOSITORY_ROOT / directory).rglob("*.py")
        for literal in extract_string_literals(source_path)
    )
    assert messages
    assert [message for message in messages if message not in source_strings] == []


def test_settings_page_lists_every_key():
    documented_keys = set(re.findall(r"`(?:\w+\.)?(\w+)`", find_page("settings.md").read_text()))
    expected_keys = get_setting_keys(SiteSettings) | get_setting_keys(NodeSettings)
    assert expected_keys - documented_keys == set()


def write_toml_example(directory, page_name, heading):
    """Write the only TOML example of a section to a file in `directory`, and return its path."""
    (example,) = extract_code_blocks(page_name, "toml", heading)
    path = directory / "example.toml"
    path.write_text(example)
    return path


def test_site_settings_example_loads(tmp_path):
    settings = load_site_settings(write_toml_example(tmp_path, "settings.md", "site.toml"))
    assert list(settings.cameras) == ["gate-a/gate-a"]


def test_node_settings_example_loads(tmp_path):
    settings = load_node_settings(write_toml_example(tmp_path, "settings.md", "node.toml"))
    assert settings.camera[0].name == "gate-a"


def test_shapes_example_loads(tmp_path):
    path = write_toml_example(tmp_path, "operate.md", "Draw lines, zones, queues and masks")
    assert load_site_settings(path).queue[0].name == "Security"


def test_feeds_example_loads(tmp_path):
    settings = load_site_settings(write_toml_example(tmp_path, "integrate.md", "Set up feeds"))
    assert settings.mqtt.host == "broker.local"
    assert settings.webhook[0].name == "Control room"


def test_discover_example_runs():
    (example,) = extract_code_blocks("python.md", "python", "discover and self_expression")
    namespace = {}
    exec(example, namespace)
    assert set(namespace["findings"].labels) == {1}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    assert [path for path, _ in extract_links(page) if not path.exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_anchors_exist(page):
    broken_links = [
        f"{path.name}#{anchor}"
        for path, anchor in extract_links(page)
        if anchor and anchor not in extract_anchors(path)
    ]
    assert broken_links == []


def test_architecture_page_links_every_package():
    packages = {
        path.parent.resolve()
        for directory in ("edge", "hub", "sim")
        for path in (REPOSITORY_ROOT / directory).glob("*/*/**/__init__.py")
    }
    linked_paths = {path for path, _ in extract_links(find_page("architecture.md"))}
    assert packages
    assert packages - linked_paths == set()
