#!/usr/bin/env python3
"""Boot Debian 12 with real systemd and no network in qemu, and test the amd64 packages in it.

    scripts/build_packages.py amd64
    sudo .venv/bin/python scripts/appliance/boot_test.py --released DIRECTORY

DIRECTORY contains the previous release's packages for Debian 12. It needs mmdebstrap and
qemu-system-x86. guest.py has the steps. The CPU is emulated, so the released packages' data and
both versions' caches are first created at native speed in chroots, which are reused from --work.
"""

import argparse
import json
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

from disk_image import build_disk_image
from guest import PERIOD_SECONDS, SERVICES
from host import REPOSITORY, find_package

BOOT_TIMEOUT_SECONDS = 3600
WATCHDOG_RESET_TIMEOUT_SECONDS = 60


def build_qemu_command(work_directory: Path) -> list[str]:
    """Return the command that boots disk.img on an Intel chipset with a TCO watchdog."""
    (kernel,) = work_directory.glob("system/boot/vmlinuz-*")
    (initramfs,) = work_directory.glob("system/boot/initrd.img-*")
    return [
        *("qemu-system-x86_64", "-machine", "q35", "-global", "ICH9-LPC.noreboot=false"),
        *("-accel", "tcg", "-cpu", "Nehalem", "-smp", "2", "-m", "4G"),
        *("-nic", "none", "-vga", "none", "-display", "none", "-monitor", "none", "-no-reboot"),
        *("-kernel", str(kernel), "-initrd", str(initramfs)),
        # With panic=0, only the hardware watchdog can reset the machine after a kernel panic.
        *("-append", "root=/dev/nvme0n1 rw console=ttyS0 panic=0 mitigations=off"),
        # Killing qemu loses the guest's page cache but not the host's, so flushes can be skipped.
        *("-drive", f"file={work_directory}/disk.img,format=raw,if=none,id=disk,cache=unsafe"),
        *("-device", "nvme,drive=disk,serial=1"),
        *("-serial", f"file:{work_directory}/console.log", "-serial", "stdio"),
    ]


def boot_guest(
    work_directory: Path, final_report: str, *, expects_reset: bool = False
) -> dict[str, Any]:
    """Run the guest until it prints `final_report`, and return all its reports by name.

    Then kill qemu, which is a power cut; or with `expects_reset`, wait for the machine to reset.
    """
    reports = {}
    start_time = time.monotonic()
    with subprocess.Popen(
        build_qemu_command(work_directory),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
    ) as qemu:
        assert qemu.stdout
        timer = threading.Timer(BOOT_TIMEOUT_SECONDS, qemu.kill)
        timer.start()
        try:
            for line in qemu.stdout:
                name, _, value = line.strip().partition(" = ")
                if value and name.isupper():
                    reports[name] = json.loads(value)
                else:
                    print(
                        f"{time.monotonic() - start_time:5.0f} s  {line.rstrip()[:200]}", flush=True
                    )
                if final_report in reports or "FAILED" in reports:
                    break
            if final_report not in reports:
                raise SystemExit(
                    f"the guest did not report {final_report}; see {work_directory}/console.log"
                )
            if expects_reset and qemu.wait(WATCHDOG_RESET_TIMEOUT_SECONDS) != 0:
                raise SystemExit(
                    f"qemu exited with status {qemu.returncode}, expected 0 for a reset"
                )
        finally:
            qemu.kill()
            timer.cancel()
    return reports


def find_lost_rows(before: dict[str, list[Any]], after: dict[str, list[Any]]) -> list[Any]:
    """Return the counts and frames of `before` that `after` lacks, except finalized frames."""
    period_starts = {start for _, start, _, _ in after["counts"]}
    lost_frames = [
        frame
        for frame in before["frames"]
        if frame not in after["frames"]
        and frame[0] // PERIOD_SECONDS * PERIOD_SECONDS not in period_starts
    ]
    return lost_frames + [row for row in before["counts"] if row not in after["counts"]]


def main() -> None:
    """Build the disk, boot it twice with a power cut in between, and compare the stored rows."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--packages", dest="package_directory", type=Path, default=REPOSITORY / "dist"
    )
    parser.add_argument("--released", dest="released_directory", type=Path, required=True)
    parser.add_argument(
        "--work", dest="work_directory", type=Path, default=REPOSITORY / "dist/boot-test"
    )
    options = parser.parse_args()
    work_directory = options.work_directory.resolve()
    build_disk_image(
        work_directory,
        {name: find_package(options.package_directory, name, "amd64") for name in SERVICES},
        {name: find_package(options.released_directory, name, "amd64") for name in SERVICES},
    )
    before = boot_guest(work_directory, "POWER_CUT")["POWER_CUT"]
    after = boot_guest(work_directory, "KERNEL_PANIC", expects_reset=True)["SNAPSHOT"]
    lost_rows = find_lost_rows(before, after)
    if lost_rows or not (before["frames"] and before["counts"]):
        raise SystemExit(f"the power cut lost {lost_rows} of {before}")
    print(
        "Passed. The hardware watchdog reset the machine after a kernel panic. The power cut lost "
        f"none of {len(before['frames'])} batches and {len(before['counts'])} periods' counts."
    )


if __name__ == "__main__":
    main()
