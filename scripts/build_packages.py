#!/usr/bin/env python3
"""Build the node's and the hub's .deb packages, each with its own CPython and the locked wheels.

    scripts/setup dev && .venv/bin/python scripts/build_packages.py [ARCHITECTURE...]

It needs micromamba, readelf and dpkg-deb. It runs no target code, so one machine builds for all.
"""

import argparse
import hashlib
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from deb_builder.definitions import (
    ARCHITECTURES,
    LOCK_PATH,
    PACKAGES,
    PROJECT,
    REPOSITORY,
    Architecture,
    BuildError,
    Package,
    format_debian_version,
)
from deb_builder.interpreter import CondaPackage, copy_interpreter, create_environment
from deb_builder.system_files import write_control_file, write_system_files
from deb_builder.wheels import build_project_wheel, install_libraries

REQUIRED_PROGRAMS = ("micromamba", "readelf", "dpkg-deb")


def compute_build_digest(wheel: Path, conda_packages: list[CondaPackage]) -> str:
    """Hash every input that can invalidate the Numba and bytecode caches."""
    digest = hashlib.sha256(wheel.read_bytes() + LOCK_PATH.read_bytes())
    for package in conda_packages:
        digest.update(f"{package.name}-{package.version}-{package.build}".encode())
    return digest.hexdigest()[:16]


def reject_build_paths(root: Path, forbidden_strings: Iterable[str]) -> None:
    """Raise BuildError if any file under `root` contains one of `forbidden_strings`."""
    patterns = sorted(set(forbidden_strings))
    result = subprocess.run(
        [
            "grep",
            "--recursive",
            "--files-with-matches",
            "--fixed-strings",
            "\n".join(patterns),
            ".",
        ],
        cwd=root,
        env={"LC_ALL": "C"},
        stdout=subprocess.PIPE,
        text=True,
    )
    if result.returncode != 1:  # 1 means no match.
        raise BuildError(
            f"{result.stdout.split()} contain one of the build machine's paths or URLs {patterns}; "
            "exclude those files in scripts/deb_builder"
        )


def build_package(
    package: Package,
    architecture: Architecture,
    *,
    wheel: Path,
    version: str,
    output_directory: Path,
) -> Path:
    """Build one .deb in `output_directory`, and return its path."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        environment = Path(temporary_directory, "environment")
        root = Path(temporary_directory, "root")
        create_environment(environment, architecture, f"/{package.prefix}")
        conda_packages = copy_interpreter(environment, root / package.prefix)
        install_libraries(package, architecture, wheel, root / package.prefix)
        write_system_files(package, compute_build_digest(wheel, conda_packages), root)
        write_control_file(package, architecture, version, root)
        reject_build_paths(
            root,
            [
                temporary_directory,
                str(wheel.parent),
                *(str(conda_package.cache_directory.parent) for conda_package in conda_packages),
                *(conda_package.channel_url for conda_package in conda_packages),
            ],
        )
        subprocess.run(["chmod", "-R", "u=rwX,go=rX", root], check=True)
        name = f"{package.name}_{version}_{architecture.debian_name}.deb"
        archive = Path(temporary_directory, name)
        subprocess.run(
            ["dpkg-deb", "--root-owner-group", "-Zzstd", "-z6", "--build", root, archive],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        return archive.move_into(output_directory)


def main() -> None:
    """Build both packages for each requested architecture."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("architectures", nargs="*", choices=ARCHITECTURES, help="default: all")
    parser.add_argument("--out", dest="output_directory", type=Path, default=REPOSITORY / "dist")
    parser.add_argument("--version", default=format_debian_version(PROJECT["version"]))
    options = parser.parse_args()
    if missing := [program for program in REQUIRED_PROGRAMS if not shutil.which(program)]:
        parser.exit(2, f"{', '.join(missing)} not found on PATH; see docs/guide/install.md\n")
    options.output_directory.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory() as wheel_directory:
            wheel = build_project_wheel(Path(wheel_directory))
            for architecture_name in options.architectures or ARCHITECTURES:
                for package in PACKAGES:
                    archive = build_package(
                        package,
                        ARCHITECTURES[architecture_name],
                        wheel=wheel,
                        version=options.version,
                        output_directory=options.output_directory,
                    )
                    print(f"{archive}: {archive.stat().st_size / 1e6:.0f} MB", flush=True)
    except (BuildError, subprocess.CalledProcessError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
