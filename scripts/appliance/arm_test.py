#!/usr/bin/env python3
"""Run the arm64 packages under qemu-user, and detect three people in an SDK recording.

    scripts/build_packages.py arm64 && .venv/bin/python scripts/appliance/arm_test.py

The frame grabber runs under each JetPack's Python version, with the package's own pyrealsense2.
It needs qemu-user, mmdebstrap and micromamba, and reuses its downloads in --work.
"""

import argparse
import csv
import math
import os
import shlex
import shutil
import subprocess
import time
from functools import partial
from pathlib import Path

from host import REPOSITORY, build_cached_directory, find_package, record_people, run_command

# The Debian release whose C and C++ libraries are nearest to those of JetPack 6 and JetPack 7.
SUITE_BY_PYTHON_VERSION = {"3.10": "bookworm", "3.12": "trixie"}
SYSTEM_LIBRARIES = "libc6,libstdc++6,libudev1,libusb-1.0-0"  # The node package's Depends.
EXPECTED_POSITIONS = [(-0.9, 2.6), (0.1, 1.7), (1.1, 3.2)]
FRAME_COUNT = 3
MAX_ERROR_METERS = 0.15
CPU_MODEL = "cortex-a76"  # qemu's nearest to the Orin's Cortex-A78AE.
CPUINFO_ENTRY = """processor\t: {}
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU part\t: 0xd0b

"""
IMPORT_ALL_MODULES = """
import importlib, pkgutil, floorflow_hub
for module in pkgutil.walk_packages(floorflow_hub.__path__, "floorflow_hub."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
"""


def create_system_root(suite: str, python_version: str, root: Path) -> None:
    """Unpack the arm64 system libraries into `root`, and conda-forge's Python into root/python."""
    run_command(
        *("mmdebstrap", "--quiet", "--variant=extract", "--architectures=arm64"),
        *(f"--include={SYSTEM_LIBRARIES}", suite, root),
    )
    if not (root / "lib").exists():
        (root / "lib").symlink_to("usr/lib")
    # qemu looks for each path under `root` first, which would hide the host's own.
    for directory_name in ("dev", "tmp"):
        shutil.rmtree(root / directory_name, ignore_errors=True)
    # onnxruntime crashes when it parses the x86-64 host's /proc/cpuinfo.
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text(
        "".join(map(CPUINFO_ENTRY.format, range(os.cpu_count() or 1)))
    )
    run_command(
        *("micromamba", "create", "--yes", "--quiet", "--no-pyc", "--prefix", root / "python"),
        *("--override-channels", "--channel", "conda-forge", "--platform", "linux-aarch64"),
        f"python={python_version}",
    )


def build_emulator_command(root: Path, executable: Path) -> list[str]:
    """Return the command that runs arm64 `executable` with the libraries in `root`."""
    return ["qemu-aarch64", "-cpu", CPU_MODEL, "-L", str(root), str(executable)]


def compute_max_error_meters(detections_path: Path) -> float:
    """Return the largest position error in the CSV of `detect`; exit if a count is wrong."""
    positions_by_frame: dict[str, list[tuple[float, float]]] = {}
    for row in csv.DictReader(detections_path.read_text().splitlines()):
        positions_by_frame.setdefault(row["frame"], []).append((float(row["x"]), float(row["y"])))
    counts = [len(positions) for positions in positions_by_frame.values()]
    if counts != [len(EXPECTED_POSITIONS)] * FRAME_COUNT:
        raise SystemExit(
            f"detected {positions_by_frame}, expected {EXPECTED_POSITIONS} in {FRAME_COUNT} frames"
        )
    return max(
        math.dist(actual, expected)
        for positions in positions_by_frame.values()
        for actual, expected in zip(sorted(positions), EXPECTED_POSITIONS, strict=True)
    )


def check_node(root: Path, run_directory: Path, environment: dict[str, str]) -> float:
    """Run `detect` with the frame grabber under the Python in `root`; return its maximum error."""
    # The kernel cannot execute an arm64 child without binfmt_misc, so a script starts its emulator.
    launcher = run_directory / "grabber-python"
    grabber_command = shlex.join(build_emulator_command(root, root / "python/bin/python3"))
    launcher.write_text(f'#!/bin/sh\nexec {grabber_command} "$@"\n')
    launcher.chmod(0o755)
    detections_path = run_directory / f"{root.name}.csv"
    subprocess.run(
        [
            *build_emulator_command(root, run_directory / "opt/floorflow-node/bin/python"),
            *("-m", "floorflow_edge", "detect", "people.db3", "--out", detections_path),
        ],
        check=True,
        cwd=run_directory,
        env=environment | {"FLOORFLOW_REALSENSE_PYTHON": str(launcher)},
    )
    error_meters = compute_max_error_meters(detections_path)
    if error_meters > MAX_ERROR_METERS:
        raise SystemExit(f"position error is {error_meters:.2f} m, expected <= {MAX_ERROR_METERS}")
    return error_meters


def check_hub(root: Path, run_directory: Path, environment: dict[str, str]) -> None:
    """Run the hub's --help, and import each of its modules."""
    python = build_emulator_command(root, run_directory / "opt/floorflow-hub/bin/python")
    for arguments in (["-m", "floorflow_hub", "--help"], ["-c", IMPORT_ALL_MODULES]):
        subprocess.run(
            python + arguments,
            check=True,
            cwd=run_directory,
            env=environment,
            stdout=subprocess.DEVNULL,
        )


def main() -> None:
    """Unpack the arm64 packages, and check the node on each system root and the hub on one."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--packages", dest="package_directory", type=Path, default=REPOSITORY / "dist"
    )
    parser.add_argument(
        "--work", dest="work_directory", type=Path, default=REPOSITORY / "dist/arm-test"
    )
    options = parser.parse_args()
    start_time = time.monotonic()
    work_directory = options.work_directory.resolve()
    run_directory = work_directory / "run"
    shutil.rmtree(run_directory, ignore_errors=True)
    run_directory.mkdir(parents=True)
    for name in ("floorflow-node", "floorflow-hub"):
        package = find_package(options.package_directory, name, "arm64")
        run_command("dpkg-deb", "--extract", package, run_directory)
    record_people(run_directory / "people.db3", [EXPECTED_POSITIONS] * FRAME_COUNT, fps=15)
    environment = {"PATH": os.environ["PATH"], "HOME": str(run_directory)}

    roots = {
        python_version: build_cached_directory(
            work_directory / suite,
            f"{python_version} {SYSTEM_LIBRARIES}",
            partial(create_system_root, suite, python_version),
        )
        for python_version, suite in SUITE_BY_PYTHON_VERSION.items()
    }
    for python_version, root in roots.items():
        error_meters = check_node(root, run_directory, environment)
        print(
            f"{time.monotonic() - start_time:5.0f} s  grabber on Python {python_version}: "
            f"{len(EXPECTED_POSITIONS)} people in {FRAME_COUNT} frames, "
            f"within {100 * error_meters:.0f} cm",
            flush=True,
        )
    check_hub(roots["3.10"], run_directory, environment)
    print(f"{time.monotonic() - start_time:5.0f} s  the hub prints --help and imports every module")
    print("Passed.")


if __name__ == "__main__":
    main()
