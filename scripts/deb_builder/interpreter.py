"""Copy the required parts of conda-forge's CPython into a package."""

import json
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .definitions import PYTHON_VERSION, Architecture

EXECUTABLE = Path(f"bin/python{PYTHON_VERSION}")
STANDARD_LIBRARY = Path(f"lib/python{PYTHON_VERSION}")
# Glob patterns for file and directory names, at any depth of the standard library.
EXCLUDED_NAMES = (
    *("__pycache__", "site-packages", "ensurepip", "venv", "pydoc_data"),
    *("config-3*", "*.orig", "_sysconfigdata_*_conda_*"),  # For compiling extensions
    *("idlelib", "tkinter", "_tkinter.*", "turtle.py", "turtledemo"),
    *("curses", "_curses*", "readline.cpython*"),
    *("test", "_test*", "_ctypes_test.*", "_xxtestfuzz.*", "xx*.so"),
)


@dataclass(frozen=True)
class CondaPackage:
    name: str
    version: str
    build: str
    license: str
    files: frozenset[Path]
    cache_directory: Path
    channel_url: str


def create_environment(directory: Path, architecture: Architecture, installed_prefix: str) -> None:
    """Install CPython in `directory`, with its embedded paths set to `installed_prefix`."""
    subprocess.run(
        [
            *("micromamba", "create", "--yes", "--quiet", "--no-pyc", "--prefix", directory),
            *("--override-channels", "--channel", "conda-forge"),
            *("--platform", architecture.conda_platform, "--relocate-prefix", installed_prefix),
            f"python={PYTHON_VERSION}",
        ],
        check=True,
    )


def read_conda_packages(environment: Path) -> list[CondaPackage]:
    """Read the metadata of each package that is installed in `environment`."""
    records = (
        json.loads(path.read_text()) for path in sorted(environment.glob("conda-meta/*.json"))
    )
    return [
        CondaPackage(
            name=record["name"],
            version=record["version"],
            build=record["build"],
            license=record["license"],
            files=frozenset(map(Path, record["files"])),
            cache_directory=Path(record["extracted_package_dir"]),
            channel_url=record["url"].rsplit("/", 2)[0],
        )
        for record in records
    ]


def find_shared_libraries(binaries: list[Path], library_directory: Path) -> set[Path]:
    """Return the libraries in `library_directory` that `binaries` load, directly or indirectly."""
    libraries: set[Path] = set()
    while binaries:
        dynamic_sections = subprocess.check_output(["readelf", "--dynamic", *binaries], text=True)
        sonames = re.findall(r"\(NEEDED\).*\[(.+)\]", dynamic_sections)
        candidates = {library_directory / soname for soname in sonames} - libraries
        binaries = [path for path in candidates if path.exists()]
        libraries.update(binaries)
    return libraries


def copy_licenses(packages: list[CondaPackage], environment: Path, prefix: Path) -> None:
    """Write the licenses of `packages`, and an index of them, to share/licenses in `prefix`."""
    license_directory = prefix / "share/licenses"
    license_directory.mkdir(parents=True)
    for package in packages:
        source_directory = package.cache_directory / "info/licenses"
        if source_directory.is_dir():
            shutil.copytree(source_directory, license_directory / package.name)
        # GCC's runtime libraries install their license instead.
        for path in package.files:
            if path.is_relative_to("share/licenses") and (environment / path).is_file():
                (prefix / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(environment / path, prefix / path)
    rows = (
        f"{package.name} {package.version} {package.build}: {package.license}"
        for package in packages
    )
    (license_directory / "README").write_text(
        "The interpreter consists of files from these conda-forge packages. The text of the GPL\n"
        "is in /usr/share/common-licenses. Each Python library's license is in its .dist-info.\n\n"
        + "".join(f"{row}\n" for row in rows)
    )


def copy_interpreter(environment: Path, prefix: Path) -> list[CondaPackage]:
    """Copy CPython from `environment` to `prefix`, and return the packages that supplied files.

    The environment's CA certificates and time zone data are omitted, so that the system's are used.
    """
    shutil.copytree(
        environment / STANDARD_LIBRARY,
        prefix / STANDARD_LIBRARY,
        ignore=shutil.ignore_patterns(*EXCLUDED_NAMES),
    )
    (prefix / "bin").mkdir()
    shutil.copy2(environment / EXECUTABLE, prefix / EXECUTABLE)
    (prefix / "bin/python").symlink_to(EXECUTABLE.name)
    binaries = [prefix / EXECUTABLE, *(prefix / STANDARD_LIBRARY).glob("lib-dynload/*.so")]
    for library in find_shared_libraries(binaries, environment / "lib"):
        shutil.copy2(library, prefix / "lib")

    copied_paths = {path.relative_to(prefix) for path in prefix.rglob("*")}
    packages = [
        package for package in read_conda_packages(environment) if package.files & copied_paths
    ]
    copy_licenses(packages, environment, prefix)
    (prefix / "share/zoneinfo").symlink_to("/usr/share/zoneinfo")
    return packages
