"""Install the project and its locked dependencies into a package, for any architecture."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from .definitions import (
    AMD64,
    ARM64,
    HUB,
    LOCK_PATH,
    MIN_GLIBC_VERSION,
    NODE,
    PYTHON_VERSION,
    REPOSITORY,
    Architecture,
    Package,
)

# The system's Python version and glibc version on JetPack 6 and JetPack 7.
JETPACK_GLIBC_BY_PYTHON = {"3.10": "2.35", "3.12": "2.39"}


def run_uv(*arguments: str | Path) -> None:
    """Run uv from the current environment."""
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


def build_project_wheel(output_directory: Path) -> Path:
    """Build the repository's wheel in the empty `output_directory`, and return its path."""
    run_uv(
        "build", "--wheel", "--python", sys.executable, "--out-dir", output_directory, REPOSITORY
    )
    (wheel,) = output_directory.glob("*.whl")
    return wheel


def read_locked_version(distribution: str) -> str:
    """Return the version of `distribution` in requirements.lock, ignoring its marker."""
    (version,) = re.findall(rf"^{distribution}==([^\s;]+)", LOCK_PATH.read_text(), re.MULTILINE)
    return version


def install_wheels(
    target_directory: Path,
    architecture: Architecture,
    *arguments: str | Path,
    python_version: str = PYTHON_VERSION,
    glibc_version: str = MIN_GLIBC_VERSION,
) -> None:
    """Run `uv pip install arguments` for another platform, and delete installer leftovers."""
    platform = f"{architecture.machine}-manylinux_{glibc_version.replace('.', '_')}"
    run_uv(
        *("pip", "install", "--python", sys.executable, "--target", target_directory),
        *("--python-version", python_version, "--python-platform", platform),
        *("--link-mode=copy", "--only-binary", ":all:", "--constraint", LOCK_PATH),
        *arguments,
    )
    # The scripts' shebangs and direct_url.json contain paths of the build machine.
    shutil.rmtree(target_directory / "bin", ignore_errors=True)
    for pattern in (".lock", "*.dist-info/direct_url.json", "*.dist-info/uv_cache.json"):
        for path in target_directory.glob(pattern):
            path.unlink()


def install_libraries(
    package: Package, architecture: Architecture, wheel: Path, prefix: Path
) -> None:
    """Install `wheel` and the dependency group of `package` into site-packages in `prefix`."""
    site_packages = prefix / f"lib/python{PYTHON_VERSION}/site-packages"
    requirements = ["--group", f"{REPOSITORY / 'pyproject.toml'}:{package.dependency_group}"]
    excluded_modules = list(package.excluded_modules)
    if package is HUB and architecture is AMD64:
        # The default Polars runtime requires AVX2, which Celerons lack.
        requirements.append("polars[rtcompat]")
        excluded_modules.append("_polars_runtime_32")
    install_wheels(site_packages, architecture, *requirements)
    install_wheels(site_packages, architecture, "--no-deps", wheel)
    for module in excluded_modules:
        shutil.rmtree(site_packages / module)
    for test_directory in list(site_packages.glob("*/**/tests")):
        shutil.rmtree(test_directory, ignore_errors=True)  # Its parent may already be deleted.
    if package is NODE and architecture is ARM64:
        install_jetpack_realsense(prefix)


def install_jetpack_realsense(prefix: Path) -> None:
    """Install pyrealsense2 for each JetPack's system Python, where the frame grabber searches.

    It uses the locked version, or else the newest earlier one that has the Arm wheel.
    """
    for python_version, glibc_version in JETPACK_GLIBC_BY_PYTHON.items():
        install_wheels(
            prefix / f"lib/realsense/python{python_version}",
            ARM64,
            *("--no-deps", f"pyrealsense2<={read_locked_version('pyrealsense2')}"),
            python_version=python_version,
            glibc_version=glibc_version,
        )
