"""Build the disk that boot_test.py boots: Debian 12, running the released packages, with data."""

import hashlib
import math
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from guest import FPS, KIT_DIRECTORY, SERVICES
from host import build_cached_directory, record_people, run_command

GUEST_SCRIPT = Path(__file__).with_name("guest.py")
KIT_PATH = KIT_DIRECTORY.relative_to("/")
# The cloud kernel boots without an initramfs, but has neither videodev nor iTCO_wdt.
SYSTEM_PACKAGES = (
    "systemd-sysv,chrony,udev,dbus,kmod,python3,libusb-1.0-0,iproute2,ca-certificates,openssl,"
    "linux-image-amd64"
)
MINIMAL_INITRAMFS_HOOK = (
    'cd "$1" && mkdir -p etc/initramfs-tools/conf.d usr/share/initramfs-tools/modules.d'
    " && echo MODULES=list >etc/initramfs-tools/conf.d/test"
    r" && printf 'nvme\next4\ncrc32c_generic\n' >usr/share/initramfs-tools/modules.d/test"
)
LAP_SECONDS = 12
LAP_COUNT = 80
TEST_UNIT = """[Unit]
{ordering}
[Service]
Type={service_type}
Environment=NUMBA_CPU_NAME=generic
ExecStart=/usr/bin/python3 -u {kit_directory}/guest.py {entry_point}
StandardOutput=file:/dev/ttyS1
[Install]
WantedBy=multi-user.target
"""
# postinst deletes the cache and starts the service in one step, so the unit refills it.
CACHE_DROP_IN = """[Service]
Environment=NUMBA_CPU_NAME=generic
ExecStartPre=+/bin/sh -c 'cd /var/cache; cache={kit_directory}/caches/%N; \
if cmp -s %N.digest $$cache.digest && [ ! -e %N/filled ]; then \
cp -a $$cache . && touch %N/filled && chown -R %N: %N; fi'
"""
MIGRATION = """

@{registry}()
def add_test_table(database):
    database.table("added_by_upgrade").create({{"id": int}})
"""


def compute_files_digest(paths: Sequence[Path]) -> str:
    """Hash the contents of `paths`."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def create_base_system(root: Path) -> None:
    """Install Debian 12 in `root`."""
    run_command(
        *("mmdebstrap", "--quiet", "--variant=minbase", f"--include={SYSTEM_PACKAGES}"),
        *(f"--setup-hook={MINIMAL_INITRAMFS_HOOK}", "bookworm", root),
    )


def record_walker(directory: Path) -> None:
    """Write directory/walk.db3, in which one person crosses the center of the view repeatedly."""
    directory.mkdir()
    frame_count = FPS * LAP_SECONDS
    lap = [[(1.2 * math.sin(math.tau * index / frame_count), 2.5)] for index in range(frame_count)]
    record_people(directory / "walk.db3", lap, fps=FPS, repeat_count=LAP_COUNT)


def run_site_in_chroot(
    base_root: Path, recording: Path, packages: Sequence[Path], root: Path
) -> None:
    """Install `packages` in a copy of `base_root` and run a site, which fills data and caches."""
    run_command("cp", "-a", base_root, root)
    kit_directory = root / KIT_PATH
    (kit_directory / "packages").mkdir(parents=True)
    run_command("cp", GUEST_SCRIPT, recording, kit_directory)
    run_command("cp", *packages, kit_directory / "packages")
    script = (
        'mount -t proc proc "$0/proc" && '
        f'exec chroot "$0" python3 -u {KIT_DIRECTORY}/guest.py chroot'
    )
    subprocess.run(
        [
            "unshare",
            "--mount",
            "--net",
            "--pid",
            "--fork",
            "--kill-child",
            "sh",
            "-c",
            script,
            root,
        ],
        check=True,
        env={"PATH": "/usr/sbin:/usr/bin", "NUMBA_CPU_NAME": "generic"},
    )
    shutil.rmtree(kit_directory / "packages")


def repack_with_epoch(root: Path, output_path: Path) -> None:
    """Build the package tree at `root` with a version that sorts above its present one."""
    control_path = root / "DEBIAN/control"
    control_path.write_text(control_path.read_text().replace("Version: ", "Version: 1:"))
    run_command("dpkg-deb", "-Znone", "--build", root, output_path)


def build_migrating_package(hub_package: Path, output_path: Path) -> None:
    """Build a later version of `hub_package` that adds one database migration."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory, "root")
        run_command("dpkg-deb", "--raw-extract", hub_package, root)
        # The registry's name is stored in the database, so it is stable; its module is not.
        ((path, registry),) = (
            (path, match[1])
            for path in root.glob("opt/*/lib/*/site-packages/floorflow_hub/**/*.py")
            if (
                match := re.search(r'^(\w+)\b.*= Migrations\("floorflow"\)', path.read_text(), re.M)
            )
        )
        path.write_text(path.read_text() + MIGRATION.format(registry=registry))
        repack_with_epoch(root, output_path)


def build_broken_package(package: Path, name: str, output_path: Path) -> None:
    """Build a later version of `package` that replaces the interpreter, then fails to unpack."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory, "root")
        # The last path belongs to base-files, and dpkg refuses to overwrite it.
        for path in (f"opt/{name}/bin/python", "usr/lib/os-release"):
            (root / path).parent.mkdir(parents=True)
            (root / path).touch()
        run_command("dpkg-deb", "--control", package, root / "DEBIAN")
        (root / "DEBIAN/conffiles").unlink(missing_ok=True)
        repack_with_epoch(root, output_path)


def configure_guest(root: Path) -> None:
    """Add the test's units, a watchdog blacklist and an unreachable NTS server to `root`."""
    files = {
        "etc/modprobe.d/blacklist-watchdog.conf": "blacklist iTCO_wdt\nblacklist wdat_wdt\n",
        "etc/chrony/chrony.conf": (
            "confdir /etc/chrony/conf.d\nsourcedir /etc/chrony/sources.d\nserver 127.0.0.2 nts\n"
        ),
        "etc/systemd/system/test-snapshot.service": TEST_UNIT.format(
            ordering="Before=floorflow-hub.service",
            service_type="oneshot",
            kit_directory=KIT_DIRECTORY,
            entry_point="snapshot",
        ),
        "etc/systemd/system/test-steps.service": TEST_UNIT.format(
            ordering="After=test-snapshot.service",
            service_type="simple",
            kit_directory=KIT_DIRECTORY,
            entry_point="steps",
        ),
    }
    for service in SERVICES:
        drop_in = CACHE_DROP_IN.format(kit_directory=KIT_DIRECTORY)
        files[f"etc/systemd/system/{service}.service.d/test.conf"] = drop_in
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    run_command("systemctl", "--quiet", "--root", root, "enable", "test-snapshot", "test-steps")


def build_disk_image(
    work_directory: Path, packages: dict[str, Path], released_packages: dict[str, Path]
) -> None:
    """Write disk.img in `work_directory`; both dictionaries map package names to .deb files."""
    base_root = build_cached_directory(
        work_directory / "system", SYSTEM_PACKAGES, create_base_system
    )
    recording_key = f"{FPS} {LAP_SECONDS} {LAP_COUNT}"
    recording = build_cached_directory(work_directory / "recording", recording_key, record_walker)
    released_root, current_root = (
        build_cached_directory(
            work_directory / directory_name,
            f"{SYSTEM_PACKAGES} {recording_key} {compute_files_digest(paths)}",
            partial(run_site_in_chroot, base_root, recording / "walk.db3", paths),
        )
        for directory_name, paths in (
            ("released", list(released_packages.values())),
            ("current", list(packages.values())),
        )
    )

    root = work_directory / "root"
    shutil.rmtree(root, ignore_errors=True)
    run_command("cp", "-a", released_root, root)
    kit_directory = root / KIT_PATH
    shutil.copy(GUEST_SCRIPT, kit_directory)
    for directory_name in ("packages", "broken", "caches"):
        (kit_directory / directory_name).mkdir()
    for name, package in packages.items():
        # Uncompressed, because the guest's emulated CPU decompresses slowly.
        with tempfile.TemporaryDirectory() as temporary_directory:
            tree = Path(temporary_directory, "root")
            run_command("dpkg-deb", "--raw-extract", package, tree)
            run_command(
                "dpkg-deb", "-Znone", "--build", tree, kit_directory / f"packages/{name}.deb"
            )
        build_broken_package(package, name, kit_directory / f"broken/{name}.deb")
        run_command("cp", "-a", *current_root.glob(f"var/cache/{name}*"), kit_directory / "caches")
    build_migrating_package(packages["floorflow-hub"], kit_directory / "migrating-hub.deb")
    configure_guest(root)
    (work_directory / "disk.img").unlink(missing_ok=True)
    run_command("mkfs.ext4", "-qF", "-d", root, work_directory / "disk.img", "12G")
    shutil.rmtree(root)
