"""The steps of boot_test.py. They run as root in the guest, on Debian 12's Python 3.11.

They use only commands, files and tables that docs/ describes, except for the inbox's `frames` table
and the encoding of web.key, so the same code drives the released and the current packages.
"""

import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
import traceback
import urllib.request
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

HUB = "floorflow-hub"
NODE = "floorflow-node"
SERVICES = (HUB, NODE)
KIT_DIRECTORY = Path("/srv/kit")
SECOND_BOOT_MARKER = KIT_DIRECTORY / "second-boot"
HUB_DIRECTORY = Path("/var/lib", HUB)
NODE_DIRECTORY = Path("/var/lib", NODE)
DATA_DIRECTORY = HUB_DIRECTORY / "hub-data"
DATABASE_PATH = DATA_DIRECTORY / "floorflow.db"
SETTINGS_AND_KEYS = (
    HUB_DIRECTORY / "site.toml",
    DATA_DIRECTORY / "secret.key",
    NODE_DIRECTORY / "node.toml",
    NODE_DIRECTORY / "node-data/secret.key",
)
HUB_URL = "http://127.0.0.1:8720"
FPS = 1  # The most that an emulated CPU sustains.
PERIOD_SECONDS = 10
TIMEOUT_SECONDS = 400
COUNTS_QUERY = "SELECT name, start, inward, outward FROM lines"


def run_shell(command: str, expected_status: int = 0) -> str:
    """Run `command`, assert its exit status, and return its standard output and error."""
    result = subprocess.run(
        command, shell=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert result.returncode == expected_status, (
        f"`{command}` exited with {result.returncode}, expected {expected_status}:\n{result.stdout}"
    )
    return result.stdout.strip()


def wait_until(predicate: Callable[[], object], description: str) -> None:
    """Poll `predicate` until it is true, then print `description`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline, f"timed out after {TIMEOUT_SECONDS} s: {description}"
        time.sleep(2)
    print(description)


def print_report(name: str, value: object) -> None:
    """Send `value` to boot_test.py."""
    print(f"{name} = {json.dumps(value)}")


def get_unit_property(unit: str, name: str) -> str:
    """Return property `name` of a systemd unit."""
    return run_shell(f"systemctl show --value -p {name} {unit}")


def call_api(method: str, path: str, body: object = None, token: str | None = None) -> Any:
    """Send one request to the hub's API, with `token` or else with web.key."""
    token = token or (DATA_DIRECTORY / "web.key").read_bytes().hex()
    request = urllib.request.Request(
        f"{HUB_URL}/api/v1{path}",
        data=None if body is None else json.dumps(body).encode(),
        headers={"Authorization": f"Bearer {token}"},
        method=method,
    )
    with urllib.request.urlopen(request) as response:
        return json.loads(response.read() or "null")


def is_hub_healthy() -> bool:
    """Return whether the hub answers its liveness probe."""
    try:
        urllib.request.urlopen(f"{HUB_URL}/healthz").close()
    except OSError:
        return False
    return True


def query_database(path: Path, query: str) -> list[Any]:
    """Return the rows of `query`, from a read-only connection."""
    with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as database:
        return database.execute(query).fetchall()


def read_counts(database_path: Path = DATABASE_PATH) -> set[tuple[str, int, int, int]]:
    """Return each stored period's line name, start time, and inward and outward counts."""
    return set(query_database(database_path, COUNTS_QUERY))


def read_stored_rows(data_directory: Path = DATA_DIRECTORY) -> dict[str, list[Any]]:
    """Return the acknowledged frame batches and the counts in `data_directory`."""
    frames_query = "SELECT second, arrival, length(points) FROM frames"
    return {
        "frames": query_database(data_directory / "inbox.db", frames_query),
        "counts": sorted(read_counts(data_directory / "floorflow.db")),
    }


def read_settings_and_keys() -> list[bytes]:
    """Return the contents of the files that no package operation may change."""
    return [path.read_bytes() for path in SETTINGS_AND_KEYS]


def count_crossings(start_time: float, end_time: float = float("inf")) -> int:
    """Sum the crossings of the stored periods that lie between two Unix times."""
    return sum(
        inward + outward
        for _, start, inward, outward in read_counts()
        if start_time <= start <= end_time - PERIOD_SECONDS
    )


def wait_for_counts(context: str) -> None:
    """Wait until the hub stores crossings that happen after this call."""
    start_time = time.time()
    wait_until(lambda: count_crossings(start_time) >= 2, f"counts arrive {context}")


def install_packages(pattern: str, expected_status: int = 0) -> str:
    """Install the .deb files that match `pattern` in the kit, and return dpkg's output."""
    return run_shell(f"dpkg --force-unsafe-io -i {KIT_DIRECTORY}/{pattern}.deb", expected_status)


def initialize_hub() -> None:
    """Run `init`, and shorten the period."""
    assert "admin" in run_shell("floorflow-hub init --name Test --timezone Europe/Lisbon")
    with (HUB_DIRECTORY / "site.toml").open("a") as site_file:
        site_file.write(f"period = {PERIOD_SECONDS}\n")


def enroll_node(*, source: str = f"{KIT_DIRECTORY}/walk.db3", replace: bool = False) -> None:
    """Invite the node, and enroll it with one camera `source`."""
    board_path = KIT_DIRECTORY / "board.toml"
    board_path.write_text(f"fps = {FPS}")
    code = run_shell(f"floorflow-hub invite hub-data gate {'--replace' if replace else ''}")
    options = f"--hub tcp://127.0.0.1:5720 --code {code} --board {board_path} --source {source}"
    print(run_shell(f"floorflow-edge enroll {options}"))


def add_camera_and_line() -> None:
    """Set the camera's pose, and add a line that the recorded person crosses."""
    call_api("PUT", "/setup/camera?node=gate", {"name": "gate", "x": 0, "y": 0, "heading": 90})
    call_api("POST", "/setup/line", {"name": "door", "ends": [[0, 1], [0, 4]]})


def run_site_in_chroot() -> None:
    """Install the packages and run a site without systemd, until each kernel has been compiled."""
    run_shell("ip link set lo up")
    install_packages("packages/*")
    initialize_hub()
    subprocess.Popen(["floorflow-hub", "serve"])
    wait_until(is_hub_healthy, "the hub answers in the chroot")
    enroll_node()
    add_camera_and_line()
    call_api("POST", "/access/user", {"name": "viewer", "password": "a test password"})
    (KIT_DIRECTORY / "token").write_text(
        call_api("POST", "/access/token", {"name": "feed"})["token"]
    )
    run_shell("floorflow-edge doctor")
    subprocess.Popen(["floorflow-edge", "run"])
    wait_for_counts("in the chroot")
    wait_until(
        lambda: len(query_database(DATABASE_PATH, "SELECT start FROM labels")) > 3,
        "the analysis has labelled periods",
    )
    run_shell("floorflow-hub doctor")
    # The PID namespace's remaining processes are killed when this one exits.


def report_snapshot() -> None:
    """Report the rows in a copy of the data directory, before the hub can repair or add any."""
    if SECOND_BOOT_MARKER.exists():
        with tempfile.TemporaryDirectory() as temporary_directory:
            shutil.copytree(DATA_DIRECTORY, temporary_directory, dirs_exist_ok=True)
            print_report("SNAPSHOT", read_stored_rows(Path(temporary_directory)))


def is_videodev_loaded() -> bool:
    """Return whether systemd can resolve DeviceAllow=char-video4linux."""
    return "video4linux" in Path("/proc/devices").read_text()


def is_watchdog_open() -> bool:
    """Return whether PID 1 has a watchdog device open."""
    return "/dev/watchdog" in run_shell("ls -l /proc/1/fd/ 2>/dev/null || true")


def check_devices() -> None:
    """Check that PID 1 uses the hardware watchdog, and that the node may open a later camera."""
    wait_until(is_watchdog_open, "PID 1 has the watchdog open")
    # Both packages' watchdog units run at boot, and must not interfere with each other.
    assert not run_shell("systemctl list-units --failed --no-legend 'floorflow-*'")
    attributes = run_shell("cd /sys/class/watchdog/watchdog0 && cat identity state timeout").split()
    assert attributes == ["iTCO_wdt", "active", "60"], attributes
    # Without a driver behind the minor number, open() fails with ENODEV or ENXIO if the unit's
    # cgroup allows the device, and with EPERM if not. 81 is video4linux, and 60 is unassigned.
    cgroup = f"/sys/fs/cgroup{get_unit_property(NODE, 'ControlGroup')}"
    for major, expected_error in ((81, "No such device"), (60, "Operation not permitted")):
        device = f"/dev/test{major}"
        run_shell(f"rm -f {device} && mknod {device} c {major} 0")
        output = run_shell(
            f"echo $$ >{cgroup}/cgroup.procs && exec cat {device}", expected_status=1
        )
        assert expected_error in output, output
    print("the node's cgroup allows video4linux devices, and denies others")


def check_failed_upgrade(version_label: str) -> None:
    """Check that both services run again after an upgrade that fails while it unpacks."""
    run_shell(f"systemctl start {HUB} {NODE}")  # This waits for any start-up in progress.
    previous_pids = [get_unit_property(service, "MainPID") for service in SERVICES]
    assert "/usr/lib/os-release" in install_packages("broken/*", expected_status=1)
    for service, previous_pid in zip(SERVICES, previous_pids, strict=True):
        assert get_unit_property(service, "ActiveState") == "active", service
        assert get_unit_property(service, "MainPID") != previous_pid, service
    wait_for_counts(f"after a failed upgrade from the {version_label} packages")


def start_time_server() -> None:
    """Start a second chronyd in the hub's role, and add it as the released `enroll` would."""
    directives = "'port 1123' 'cmdport 0' 'bindcmdaddress /' 'pidfile /run/hub-chronyd.pid'"
    run_shell(f"chronyd -x -u root {directives} 'allow 127.0.0.1' 'local stratum 5'")
    source = "server 127.0.0.1 port 1123 iburst prefer\n"
    Path(f"/etc/chrony/sources.d/{NODE}.sources").write_text(source)
    run_shell("systemctl restart chrony")


def get_time_source_state() -> str:
    """Return chrony's selection state of the hub: * is selected, W awaits a required source."""
    rows = (line.split(",") for line in run_shell("chronyc -c -n selectdata").splitlines())
    return next((row[0] for row in rows if row[1] == "127.0.0.1"), "")


def check_upgrade_from_release() -> None:
    """Upgrade both packages, and check that all data survives, including the node's spool."""
    wait_until(
        lambda: get_time_source_state() == "W", "chrony does not select the hub before the upgrade"
    )
    run_shell("groupdel render")
    settings_and_keys = read_settings_and_keys()
    access = call_api("GET", "/access")
    run_shell(f"systemctl stop {HUB}")
    outage_start = time.time()
    counts = read_counts()
    periods = set(
        query_database(DATABASE_PATH, "SELECT series, start, people, occupied FROM periods")
    )
    time.sleep(2.5 * PERIOD_SECONDS)  # The released node spools at least one whole period.
    outage_end = time.time()
    for name in (NODE, HUB):
        assert "warning" not in (output := install_packages(f"packages/{name}")), output
        assert get_unit_property(name, "ActiveState") == "active", name
        assert run_shell(f"ls /opt/{name}") == "bin\nlib\nshare"
        assert not Path(f"/opt/{name}/lib/python3.11").exists()
        print(f"{name} is upgraded, and runs on {run_shell(f'/opt/{name}/bin/python --version')}")
    wait_for_counts("after the upgrade")
    assert count_crossings(outage_start, outage_end) > 0, "the released node's spool was lost"
    assert counts <= read_counts()
    assert periods <= set(
        query_database(DATABASE_PATH, "SELECT series, start, people, occupied FROM periods")
    )
    assert query_database(DATABASE_PATH, "PRAGMA integrity_check") == [("ok",)]
    assert read_settings_and_keys() == settings_and_keys
    assert call_api("GET", "/access") == access
    assert call_api("GET", "/now", token=(KIT_DIRECTORY / "token").read_text())
    print(f"{len(periods)} periods, the spool, settings, keys, users and tokens are intact")
    wait_until(lambda: get_time_source_state() == "*", "chrony selects the hub after the upgrade")


def check_node_process() -> None:
    """Check the user, groups, environment and swap limit of the node's main process."""
    process_directory = Path("/proc", get_unit_property(NODE, "MainPID"))
    status = dict(
        line.split(":", 1) for line in (process_directory / "status").read_text().splitlines()
    )
    assert "0" not in status["Uid"].split()
    for group in ("video", "render"):
        assert run_shell(f"getent group {group}").split(":")[2] in status["Groups"].split(), group
    environment = (process_directory / "environ").read_text().split("\0")
    assert {"RS2_RUM_CLOUD_ENABLED=0", "SSL_CERT_DIR=/etc/ssl/certs"} <= set(environment)
    assert run_shell(f"cat /sys/fs/cgroup/system.slice/{NODE}.service/memory.swap.max") == "0"
    print("the node is unprivileged, is in the video and render groups, and cannot swap")


def check_certificate_trust() -> None:
    """Check that with the unit's SSL_CERT_DIR, the hub trusts a CA only once the system does."""
    certificate = "/usr/local/share/ca-certificates/test.crt"
    run_shell(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost "
        f"-keyout /tmp/test.key -out {certificate}"
    )
    server_command = (
        "openssl s_server -quiet -www -accept 127.0.0.1:8443 "
        f"-cert {certificate} -key /tmp/test.key"
    )
    client_command = (
        f"env {get_unit_property(HUB, 'Environment')} setpriv --reuid {HUB} "
        f"/opt/{HUB}/bin/python -c "
        '"import socket, ssl; ssl.create_default_context().wrap_socket('
        "socket.create_connection(('127.0.0.1', 8443)), server_hostname='localhost')\""
    )
    with subprocess.Popen(server_command.split(), stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: run_shell("ss -Hltn sport = 8443"), "a TLS server is listening")
            assert "CERTIFICATE_VERIFY_FAILED" in run_shell(client_command, expected_status=1)
            # The link that update-ca-certificates would create; that program is slow to emulate.
            subject_hash = run_shell(f"openssl x509 -hash -noout -in {certificate}")
            Path(f"/etc/ssl/certs/{subject_hash}.0").symlink_to(certificate)
            run_shell(client_command)
        finally:
            server.kill()
    print("the bundled Python trusts the system's certificates")


def check_service_watchdog() -> None:
    """Suspend the node, and check that systemd restarts it."""
    restart_count = get_unit_property(NODE, "NRestarts")
    run_shell(f"systemctl kill -s STOP {NODE}")
    wait_until(
        lambda: get_unit_property(NODE, "NRestarts") != restart_count,
        "systemd restarts the suspended node",
    )
    wait_for_counts("after the restart")


def run_first_boot() -> None:
    """Start on the released packages, upgrade them, and request a power cut."""
    start_time_server()
    wait_for_counts("on the released packages")
    assert not is_videodev_loaded(), "videodev is loaded before the upgrade"
    assert not is_watchdog_open(), "the watchdog is open before the upgrade"
    check_failed_upgrade("released")
    check_upgrade_from_release()
    check_devices()
    check_node_process()
    check_certificate_trust()
    print(run_shell("floorflow-hub doctor"))
    print(run_shell("floorflow-edge doctor"))
    assert get_unit_property(NODE, "ActiveState") == "active"
    check_service_watchdog()
    SECOND_BOOT_MARKER.touch()
    run_shell(f"sync {SECOND_BOOT_MARKER} {KIT_DIRECTORY}")
    wait_until(lambda: len(read_stored_rows()["frames"]) > 4, "the inbox contains frames")
    print_report("POWER_CUT", read_stored_rows())


def check_migrating_upgrade() -> None:
    """Upgrade the hub to a version with a migration, and check the copy that precedes it."""
    counts = read_counts()
    previous_copies = set(DATA_DIRECTORY.glob("set-aside/*.db"))
    install_packages("migrating-hub")
    wait_for_counts("after an upgrade with a migration")
    (copy_path,) = set(DATA_DIRECTORY.glob("set-aside/*.db")) - previous_copies
    table_query = "SELECT name FROM sqlite_master WHERE name = 'added_by_upgrade'"
    assert query_database(DATABASE_PATH, table_query)
    assert not query_database(copy_path, table_query)
    assert counts <= read_counts(copy_path) & read_counts()
    assert query_database(DATABASE_PATH, "PRAGMA integrity_check") == [("ok",)]
    assert get_unit_property(HUB, "NRestarts") == "0"
    print("the database was copied before it was migrated")


def check_administrator_policy() -> None:
    """Check that postinst starts no unit that is disabled, or that policy-rc.d forbids."""
    version = run_shell(f"dpkg-query -W -f '${{Version}}' {NODE}")
    configure_command = f"/var/lib/dpkg/info/{NODE}.postinst configure {version}"
    run_shell(f"systemctl disable --now {NODE} && {configure_command}")
    assert get_unit_property(NODE, "UnitFileState") == "disabled"
    assert get_unit_property(NODE, "ActiveState") == "inactive"
    policy_path = Path("/usr/sbin/policy-rc.d")
    policy_path.write_text("#!/bin/sh\nexit 101\n")
    policy_path.chmod(0o755)
    run_shell(f"systemctl enable {NODE} && {configure_command}")
    policy_path.unlink()
    assert get_unit_property(NODE, "ActiveState") == "inactive"
    print("postinst respects systemctl disable and policy-rc.d")


def check_removal_and_purge() -> None:
    """Check that removal keeps the data, and that a purge leaves no file."""
    settings_and_keys = read_settings_and_keys()
    counts = read_counts()
    run_shell(f"dpkg -r {HUB} {NODE}")
    assert read_settings_and_keys() == settings_and_keys
    assert counts <= read_counts()
    run_shell(f"dpkg -P {HUB} {NODE}")
    remaining_paths = run_shell(
        "find / -xdev -path /srv -prune -o -name modules -prune "
        "-o -name 'floorflow*' ! -name '*.service.d' -print"
    )
    assert not remaining_paths, remaining_paths
    print("removal keeps the data, and a purge leaves nothing")


def check_fresh_installation() -> None:
    """Install the packages on the purged system, and set up a site as the manual does."""
    install_packages("packages/*")
    for name in SERVICES:
        run_shell(f"cd /var/cache && cp -a {KIT_DIRECTORY}/caches/{name} . && touch {name}/filled")
        run_shell(f"chown -R {name}: /var/cache/{name}")
    initialize_hub()
    assert is_hub_healthy()
    start_time = time.time()
    enroll_node(source="realsense")
    wait_until(
        # docs/guide/troubleshooting.md lists this message.
        lambda: (
            "no RealSense camera" in run_shell(f"journalctl -u {NODE} --since @{start_time:.0f}")
        ),
        "the node runs without a camera",
    )
    assert get_unit_property(NODE, "ActiveState") == "active"
    assert get_unit_property(NODE, "NRestarts") == "0"
    enroll_node(replace=True)
    add_camera_and_line()
    wait_for_counts("on a fresh installation")


def run_second_boot() -> None:
    """Recover from the power cut, exercise each package operation, and panic the kernel."""
    wait_for_counts("after the power cut")
    check_devices()
    check_failed_upgrade("current")
    check_migrating_upgrade()
    check_administrator_policy()
    check_removal_and_purge()
    check_fresh_installation()
    assert is_watchdog_open()
    manager = "org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager"
    run_shell(f"busctl set-property {manager} RuntimeWatchdogUSec t 10000000")  # A faster reset.
    print_report("KERNEL_PANIC", True)
    time.sleep(1)  # The serial port drains.
    Path("/proc/sysrq-trigger").write_text("c")


def run_steps() -> None:
    """Run this boot's steps, and report any failure with the end of the journal."""
    try:
        run_second_boot() if SECOND_BOOT_MARKER.exists() else run_first_boot()
    except Exception:
        print(traceback.format_exc())
        print(run_shell("journalctl -n 60 -u 'floorflow-*' -u chrony"))
        print_report("FAILED", True)


if __name__ == "__main__":
    {"chroot": run_site_in_chroot, "snapshot": report_snapshot, "steps": run_steps}[sys.argv[1]]()
