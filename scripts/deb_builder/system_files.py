"""Write a package's units, configuration, scripts, documentation and control file."""

import re
from pathlib import Path

from .definitions import ARM64, MIN_GLIBC_VERSION, NODE, REPOSITORY, Architecture, Package


def list_manual_files() -> list[Path]:
    """Return the paths of the manual's pages and images, relative to docs/."""
    directory = REPOSITORY / "docs"
    return sorted(
        path.relative_to(directory)
        for path in directory.rglob("*")
        if path.suffix in (".md", ".png")
    )


def list_system_files(package: Package) -> dict[str, str]:
    """Map each installed path, relative to the root directory, to its path in the repository."""
    name = package.name
    return package.files | {
        "DEBIAN/postinst": "firmware/packaging/postinst",
        "DEBIAN/postrm": "firmware/packaging/postrm",
        "DEBIAN/prerm": "firmware/packaging/prerm",
        f"lib/systemd/journald.conf.d/{name}.conf": "firmware/system/journal.conf",
        f"lib/systemd/system.conf.d/{name}.conf": "firmware/system/watchdog.conf",
        f"lib/systemd/system/{name}-watchdog.service": "firmware/system/watchdog.service",
        f"lib/systemd/system/{name}.service": f"systemd/{name}.service",
        f"usr/bin/{package.command}": "firmware/packaging/command",
        f"usr/lib/{name}/load-watchdog": "firmware/system/load-watchdog",
        f"usr/share/doc/{name}/copyright": "LICENSE",
        **{f"usr/share/doc/{name}/{path}": f"docs/{path}" for path in list_manual_files()},
    }


def write_system_files(package: Package, build_digest: str, root: Path) -> None:
    """Write the files of `list_system_files` under `root`, substituting @NAME@ in firmware/."""
    variables = {
        "PACKAGE": package.name,
        "COMMAND": package.command,
        "MODULE": package.module,
        "PRECOMPILER": package.precompile_module,
        "DIGEST": build_digest,
    }
    files = list_system_files(package)
    for installed_path, source_path in files.items():
        content = (REPOSITORY / source_path).read_bytes()
        if source_path.startswith("firmware/"):
            text = re.sub(r"@([A-Z]+)@", lambda match: variables[match[1]], content.decode())
            content = text.encode()
        path = root / installed_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        path.chmod(0o755 if content.startswith(b"#!") else 0o644)
    if conffiles := [f"/{path}\n" for path in files if path.startswith("etc/")]:
        (root / "DEBIAN/conffiles").write_text("".join(conffiles))


def write_control_file(
    package: Package, architecture: Architecture, version: str, root: Path
) -> None:
    """Write DEBIAN/control for the complete file tree under `root`."""
    depends = [f"libc6 (>= {MIN_GLIBC_VERSION})", "libstdc++6", "systemd", *package.depends]
    if package is NODE and architecture is ARM64:
        depends.append("python3")  # It runs the frame grabber.
    fields = {
        "Package": package.name,
        "Version": version,
        "Architecture": architecture.debian_name,
        "Maintainer": "floorflow",
        "Section": "misc",
        "Priority": "optional",
        "Installed-Size": sum(path.lstat().st_size for path in root.rglob("*")) // 1024,
        "Depends": ", ".join(depends),
        "Suggests": ", ".join(package.suggests),
        "Description": package.summary,
    }
    (root / "DEBIAN/control").write_text(
        "".join(f"{key}: {value}\n" for key, value in fields.items())
    )
