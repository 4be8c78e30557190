"""The Debian packages' contents and scripts. scripts/appliance tests them under real systemd."""

import importlib
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support.manual import REPOSITORY_ROOT

PYPROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
HUB = "floorflow-hub"
NODE = "floorflow-node"
START_NODE = f"deb-systemd-invoke start {NODE}.service"
RELEASED_VERSION = "0.1.0~dev0+debian12"
CURRENT_VERSION = "0.2.0~dev0"
# The leading slash of every absolute path but /dev/null and a pattern for symlink targets.
ABSOLUTE_PATH = re.compile(r"(?<=[\s\"'=>])/(?=\w)(?!dev/null|dev/watchdog\*)")
# Each stub logs its arguments, and then runs this shell code.
STUBS = {
    "deb-systemd-invoke": "",
    "id": "echo 0",
    "install": f'[ "$1" = -d ] || exec {shutil.which("install")} "$@"; shift 7; mkdir -p "$@"',
    "modprobe": 'case "$*" in *"${WATCHDOG_DRIVER:-none}") touch "$TEST_ROOT/dev/watchdog";; esac',
    "prlimit": "",
    "setpriv": 'exit "${SETPRIV_STATUS:-0}"',
    "sleep": "",
    "sync": "",
    "systemctl": 'case $1 in show) echo "${WATCHDOG_TIMEOUT:-1min}";; esac',
    "systemd-sysusers": "",
    "udevadm": "",
    "uname": "echo x86_64",
}


@pytest.fixture
def builder(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "scripts")
    return importlib.import_module("build_packages")


class InstalledPackage:
    """A package's system files in a temporary root, with stubs for the system's commands."""

    def __init__(self, builder, name, root):
        self.root = root
        (package,) = (package for package in builder.PACKAGES if package.name == name)
        builder.write_system_files(package, "digest", root)
        for path in root.rglob("*"):
            if path.is_file() and path.read_bytes().startswith(b"#!/bin/sh"):
                path.write_text(ABSOLUTE_PATH.sub(f"{root}/", path.read_text()))
        for directory in ("dev", "run/systemd/system", "var/cache", f"var/lib/{name}"):
            (root / directory).mkdir(parents=True)
        for command, body in STUBS.items():
            self.write_script(f"stubs/{command}", f'echo {command} "$@" >>"{root}/calls"\n{body}')

    def write_file(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)
        return self.root / path

    def write_script(self, path, body):
        self.write_file(path, f"#!/bin/sh\n{body}\n").chmod(0o755)

    def run_script(self, path, *arguments, **variables):
        """Run the script at `path`, and return the command lines that the stubs received."""
        calls_path = self.write_file("calls")
        environment = {"PATH": f"{self.root}/stubs:/usr/bin:/bin", "TEST_ROOT": str(self.root)}
        subprocess.run([self.root / path, *arguments], check=True, env=environment | variables)
        return calls_path.read_text().splitlines()


@pytest.fixture
def node(builder, tmp_path):
    return InstalledPackage(builder, NODE, tmp_path)


def expand_dependency_group(name):
    for entry in PYPROJECT["dependency-groups"][name]:
        if isinstance(entry, str):
            yield entry
        else:
            yield from expand_dependency_group(entry["include-group"])


def normalize_requirements(lines):
    requirements = map(Requirement, lines)
    return {(item.name, frozenset(item.extras), str(item.marker)) for item in requirements}


def read_unit_values(unit_text, key):
    return " ".join(re.findall(rf"^{key}=(.*)", unit_text, re.MULTILINE)).split()


def test_dependency_groups_together_equal_project_dependencies():
    grouped = [*expand_dependency_group("node"), *expand_dependency_group("hub")]
    expected = PYPROJECT["project"]["dependencies"]
    assert normalize_requirements(grouped) == normalize_requirements(expected)


@pytest.mark.parametrize(
    "system", ["debian12", "ubuntu22.04", "ubuntu24.04", "jetpack6", "jetpack7"]
)
def test_package_version_sorts_above_released_version(builder, system):
    version = builder.format_debian_version(PYPROJECT["project"]["version"])
    subprocess.run(
        ["dpkg", "--compare-versions", version, "gt", f"0.1.0~dev0+{system}"], check=True
    )


def test_development_version_sorts_below_its_release(builder):
    version = builder.format_debian_version("0.2.0.dev0")
    subprocess.run(["dpkg", "--compare-versions", version, "lt", "0.2.0"], check=True)


def test_packages_share_no_file(builder, tmp_path):
    installed_paths = []
    for package in builder.PACKAGES:
        root = tmp_path / package.name
        builder.write_system_files(package, "digest", root)
        files = (
            path for path in root.rglob("*") if path.is_file() and path.parent.name != "DEBIAN"
        )
        installed_paths += [path.relative_to(root) for path in files]
    assert len(installed_paths) == len(set(installed_paths))


def test_build_rejects_file_that_contains_build_path(builder, tmp_path):
    (tmp_path / "library.so").write_bytes(b"\0\xff/build/12345/lib\0")
    builder.reject_build_paths(tmp_path, ["/build/other", "https://channel.example"])
    with pytest.raises(builder.BuildError, match=r"library\.so"):
        builder.reject_build_paths(tmp_path, ["/build/12345", "https://channel.example"])


@pytest.mark.parametrize("name", [HUB, NODE])
def test_unit_uses_system_certificates_and_wants_installed_watchdog_unit(builder, tmp_path, name):
    unit_directory = InstalledPackage(builder, name, tmp_path).root / "lib/systemd/system"
    unit_text = (unit_directory / f"{name}.service").read_text()
    assert "SSL_CERT_DIR=/etc/ssl/certs" in read_unit_values(unit_text, "Environment")
    assert f"{name}-watchdog.service" in read_unit_values(unit_text, "Wants")
    (executable,) = read_unit_values(
        (unit_directory / f"{name}-watchdog.service").read_text(), "ExecStart"
    )
    assert (tmp_path / Path(executable).relative_to("/")).stat().st_mode & 0o111


def test_node_unit_loads_videodev_first_and_disables_sdk_upload():
    unit_text = (REPOSITORY_ROOT / f"systemd/{NODE}.service").read_text()
    for key in ("Wants", "After"):
        assert "modprobe@videodev.service" in read_unit_values(unit_text, key)
    assert "RS2_RUM_CLOUD_ENABLED=0" in read_unit_values(unit_text, "Environment")


@pytest.mark.parametrize("action", ["abort-upgrade", "abort-remove", "abort-deconfigure"])
def test_postinst_starts_service_after_aborted_operation(node, action):
    assert node.run_script("DEBIAN/postinst", action) == [START_NODE]


@pytest.mark.parametrize(
    ("previous_version", "is_enabled"),
    [("", True), (RELEASED_VERSION, False), (CURRENT_VERSION, False)],
)
def test_postinst_enables_unit_only_at_first_installation(node, previous_version, is_enabled):
    calls = node.run_script("DEBIAN/postinst", "configure", previous_version)
    assert (f"systemctl -q enable {NODE}.service" in calls) == is_enabled
    assert calls[-1] == START_NODE


@pytest.mark.parametrize(
    ("script", "action"), [("postinst", "configure"), ("prerm", "remove"), ("postrm", "purge")]
)
def test_maintainer_script_controls_no_service_without_systemd(node, script, action):
    (node.root / "run/systemd/system").rmdir()
    calls = node.run_script(f"DEBIAN/{script}", action, RELEASED_VERSION)
    assert not [call for call in calls if call.startswith(("systemctl", "deb-systemd", "modprobe"))]


@pytest.mark.parametrize(
    ("previous_version", "is_started"), [(RELEASED_VERSION, True), (CURRENT_VERSION, False)]
)
def test_postrm_starts_service_after_aborted_upgrade_only_from_released_version(
    node, previous_version, is_started
):
    calls = node.run_script("DEBIAN/postrm", "abort-upgrade", previous_version, "0.3.0")
    assert (START_NODE in calls) == is_started


@pytest.mark.parametrize("exit_status", ["0", "1"])
def test_postinst_precompiles_as_service_user_before_start_even_if_it_fails(node, exit_status):
    calls = node.run_script("DEBIAN/postinst", "configure", SETPRIV_STATUS=exit_status)
    (call,) = (call for call in calls if call.startswith("setpriv"))
    assert call.startswith(f"setpriv --reuid {NODE} --regid {NODE} ")
    assert call.endswith("-m floorflow_edge.service.precompile")
    assert calls[-1] == START_NODE


def test_prerm_stops_service_and_deletes_bytecode(node):
    bytecode_path = node.write_file(f"opt/{NODE}/lib/__pycache__/module.pyc")
    assert node.run_script("DEBIAN/prerm", "upgrade") == [f"deb-systemd-invoke stop {NODE}.service"]
    assert not bytecode_path.parent.exists()


def test_postinst_deletes_released_bytecode_but_not_other_files(node):
    node.write_file(f"opt/{NODE}/lib/python3.10/site-packages/numpy/__pycache__/module.pyc")
    added_path = node.write_file(f"opt/{NODE}/lib/python3.12/site-packages/added.py")
    node.run_script("DEBIAN/postinst", "configure", RELEASED_VERSION)
    assert not (node.root / f"opt/{NODE}/lib/python3.10").exists()
    assert added_path.exists()


@pytest.mark.parametrize("is_enrolled", [True, False])
def test_postinst_adds_authselectmode_only_if_released_node_was_enrolled(node, is_enrolled):
    if is_enrolled:
        node.write_file(f"etc/chrony/sources.d/{NODE}.sources")
    calls = node.run_script("DEBIAN/postinst", "configure", RELEASED_VERSION)
    assert (node.root / f"etc/chrony/conf.d/{NODE}.conf").exists() == is_enrolled
    assert ("deb-systemd-invoke try-restart chrony.service" in calls) == is_enrolled


@pytest.mark.parametrize(
    ("address", "expected_host"), [("hub.local", "hub.local"), ("[fd00::1]", "fd00::1")]
)
def test_enroll_configures_hub_as_time_source_until_purge(node, address, expected_host):
    node.write_file(f"var/lib/{NODE}/node.toml", f'hub = "tcp://{address}:5720"\n')
    calls = node.run_script("usr/bin/floorflow-edge", "enroll")
    source_path = node.root / f"etc/chrony/sources.d/{NODE}.sources"
    assert source_path.read_text() == f"server {expected_host} iburst prefer\n"
    assert "\nauthselectmode ignore\n" in (node.root / f"etc/chrony/conf.d/{NODE}.conf").read_text()
    assert "systemctl try-restart chrony.service" in calls
    node.run_script("DEBIAN/postrm", "purge")
    assert not list((node.root / "etc").rglob("floorflow*"))


def test_enroll_keeps_time_sources_on_machine_that_is_also_hub(node):
    node.write_file("usr/bin/floorflow-hub")
    node.run_script("usr/bin/floorflow-edge", "enroll")
    assert not (node.root / "etc").exists()


@pytest.mark.parametrize(
    ("variables", "expected_directory"), [({}, "/etc/ssl/certs"), ({"SSL_CERT_DIR": "/ca"}, "/ca")]
)
def test_command_sets_certificate_directory_and_ignores_pythonpath(
    node, variables, expected_directory
):
    node.write_script(
        f"opt/{NODE}/bin/python", 'echo "$SSL_CERT_DIR:$PYTHONPATH" >>"$TEST_ROOT/calls"'
    )
    calls = node.run_script("usr/bin/floorflow-edge", "detect", PYTHONPATH="/other", **variables)
    assert calls[-1] == f"{expected_directory}:"


@pytest.mark.parametrize("driver", ["wdat_wdt", "iTCO_wdt", "sp5100_tco"])
def test_load_watchdog_reexecutes_systemd_after_first_working_driver(node, driver):
    calls = node.run_script(f"usr/lib/{NODE}/load-watchdog", WATCHDOG_DRIVER=driver)
    assert calls[calls.index("systemctl daemon-reexec") - 1].endswith(driver)


def test_load_watchdog_does_not_reexecute_systemd_without_device(node):
    assert "systemctl daemon-reexec" not in node.run_script(f"usr/lib/{NODE}/load-watchdog")


def test_load_watchdog_does_nothing_if_systemd_has_device_open(node):
    node.write_file("dev/watchdog")
    (node.root / "proc/1/fd").mkdir(parents=True)
    (node.root / "proc/1/fd/9").symlink_to("/dev/watchdog0")
    calls = node.run_script(f"usr/lib/{NODE}/load-watchdog")
    assert not [call for call in calls if "modprobe" in call or "reexec" in call]


def test_load_watchdog_loads_no_driver_if_runtime_watchdog_is_off(node):
    calls = node.run_script(f"usr/lib/{NODE}/load-watchdog", WATCHDOG_TIMEOUT="0")
    assert not [call for call in calls if "modprobe" in call]
