"""The packages and architectures that can be built."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
PYTHON_VERSION = (REPOSITORY / ".python-version").read_text().strip()
LOCK_PATH = REPOSITORY / "requirements.lock"
MIN_GLIBC_VERSION = "2.35"  # Ubuntu 22.04 and JetPack 6


class BuildError(Exception):
    """A build failure whose message states the cause and the remedy."""


@dataclass(frozen=True)
class Architecture:
    debian_name: str
    machine: str
    conda_platform: str


AMD64 = Architecture("amd64", "x86_64", "linux-64")
ARM64 = Architecture("arm64", "aarch64", "linux-aarch64")
ARCHITECTURES = {architecture.debian_name: architecture for architecture in (AMD64, ARM64)}


@dataclass(frozen=True, kw_only=True)
class Package:
    name: str
    dependency_group: str  # A key of [dependency-groups] in pyproject.toml.
    command: str
    module: str
    precompile_module: str  # postinst runs it to fill the caches.
    excluded_modules: tuple[str, ...]  # Import packages of the project's wheel that it omits.
    summary: str
    depends: tuple[str, ...]  # In addition to the dependencies of every package.
    suggests: tuple[str, ...]  # Not Recommends, which apt would try to download.
    files: dict[str, str]  # Installed path to path in the repository.

    @property
    def prefix(self) -> str:
        """The bundled interpreter's sys.prefix, relative to the root directory."""
        return f"opt/{self.name}"


NODE = Package(
    name="floorflow-node",
    dependency_group="node",
    command="floorflow-edge",
    module="floorflow_edge",
    precompile_module="floorflow_edge.service.precompile",
    excluded_modules=("floorflow_hub", "floorflow_sim"),
    summary="detects people in depth frames, and sends only their positions",
    depends=("libudev1", "libusb-1.0-0", "udev"),
    suggests=("kmod", "systemd-timesyncd | time-daemon"),
    files={
        "lib/udev/rules.d/60-floorflow.rules": "firmware/udev/60-floorflow.rules",
        "usr/lib/sysusers.d/floorflow-node.conf": "firmware/system/sysusers-node.conf",
        "usr/share/floorflow-node/boards/pc.toml": "firmware/boards/pc.toml",
        "usr/share/floorflow-node/boards/jetson.toml": "firmware/boards/jetson.toml",
        "usr/share/floorflow-node/chrony.conf": "firmware/system/chrony-node.conf",
    },
)
HUB = Package(
    name="floorflow-hub",
    dependency_group="hub",
    command="floorflow-hub",
    module="floorflow_hub",
    precompile_module="floorflow_hub.cli.precompile",
    excluded_modules=("floorflow_edge", "floorflow_sim"),
    summary="counts, waits, patterns and a dashboard from floorflow's nodes",
    depends=(),
    suggests=("ca-certificates", "chrony", "kmod"),
    files={
        "etc/chrony/conf.d/floorflow-hub.conf": "firmware/system/chrony-hub.conf",
        "usr/lib/sysusers.d/floorflow-hub.conf": "firmware/system/sysusers-hub.conf",
    },
)
PACKAGES = (NODE, HUB)


def format_debian_version(project_version: str) -> str:
    """Convert a PEP 440 version to a Debian version in which x.dev0 still sorts below x."""
    return project_version.replace(".dev", "~dev")
