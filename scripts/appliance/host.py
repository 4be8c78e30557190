"""Commands and recordings that boot_test.py and arm_test.py share."""

import shutil
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from floorflow_sim.rendering.people import generate_primitive_person
from floorflow_sim.rendering.primitives import transform_solids
from floorflow_sim.rendering.ray_caster import CameraRig, render_solids
from floorflow_sim.rendering.sensor_noise import apply_sensor_noise
from floorflow_sim.sensors.realsense_emulator import RealSenseEmulator

REPOSITORY = Path(__file__).resolve().parents[2]
RIG = CameraRig(3.2, 45)
type Position = tuple[float, float]


def run_command(*arguments: str | Path) -> None:
    """Run a command without its standard output, and raise if it fails."""
    subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)


def find_package(directory: Path, name: str, architecture: str) -> Path:
    """Return the only .deb in `directory` for package `name` and `architecture`."""
    paths = list(directory.resolve().glob(f"{name}_*_{architecture}.deb"))
    if len(paths) != 1:
        raise SystemExit(
            f"{directory} contains {len(paths)} {architecture} packages of {name}, expected 1; "
            "build one with scripts/build_packages.py, and delete any others"
        )
    return paths[0]


def build_cached_directory(directory: Path, cache_key: str, build: Callable[[Path], None]) -> Path:
    """Call `build(directory)` unless an earlier call completed with the same `cache_key`."""
    key_path = directory.with_name(f"{directory.name}.key")
    if not (directory.exists() and key_path.exists() and key_path.read_text() == cache_key):
        key_path.unlink(missing_ok=True)
        if directory.exists():
            shutil.rmtree(directory)
        directory.parent.mkdir(parents=True, exist_ok=True)
        build(directory)
        key_path.write_text(cache_key)
    return directory


def record_people(
    path: Path, positions_by_frame: Sequence[Sequence[Position]], *, fps: int, repeat_count: int = 1
) -> None:
    """Write an SDK recording in which people stand at (x, y) positions, in meters on the floor."""
    rng = np.random.default_rng(0)
    bodies = [generate_primitive_person(rng).solids for _ in positions_by_frame[0]]
    frames = []
    for positions in positions_by_frame:
        scene = [
            transform_solids(body, x, y, 0) for body, (x, y) in zip(bodies, positions, strict=True)
        ]
        frames.append(apply_sensor_noise(RIG, render_solids(RIG, np.vstack(scene)), rng))
    RealSenseEmulator(RIG, fps).record_frames(path, frames * repeat_count)
    path.chmod(0o644)
