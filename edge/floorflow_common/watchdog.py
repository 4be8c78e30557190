"""The `doctor` check of the hardware watchdog."""

from pathlib import Path

from .diagnostics import CheckResult

DEVICE_PATH = Path("/dev/watchdog")
SYSFS_DIRECTORY = Path("/sys/class/watchdog/watchdog0")  # /dev/watchdog is an alias of watchdog0.


def check_watchdog(
    device_path: Path = DEVICE_PATH, sysfs_directory: Path = SYSFS_DIRECTORY
) -> CheckResult:
    """Report whether a watchdog exists and is active. Opening `device_path` would arm it."""
    if not device_path.exists():
        return CheckResult(
            "watchdog",
            "warn",
            f"{device_path} does not exist, so a hung kernel is not restarted; enable the watchdog "
            "in the BIOS, and load its module (on an Intel PC, modprobe wdat_wdt or iTCO_wdt)",
        )
    try:
        identity = (sysfs_directory / "identity").read_text().strip()
        state = (sysfs_directory / "state").read_text().strip()
    except OSError:  # The kernel is built without CONFIG_WATCHDOG_SYSFS.
        message = f"{device_path} exists; the kernel does not report whether it is active"
        return CheckResult("watchdog", "ok", message)
    if state != "active":
        return CheckResult(
            "watchdog",
            "warn",
            f"{device_path} ({identity}) is not in use; set RuntimeWatchdogSec=60 in "
            "/etc/systemd/system.conf, and run systemctl daemon-reexec",
        )
    return CheckResult("watchdog", "ok", f"{device_path} ({identity}) is active")
