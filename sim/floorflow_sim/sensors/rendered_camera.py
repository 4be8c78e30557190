"""The `sim:` frame source, which renders one of the checkpoint's cameras for a node.

    source = "sim:camera=south-1&origin=1767225600&since=25200&until=25800"

`origin` is the scenario's first midnight in UTC seconds, and `since` and `until` are seconds from
it. Frames in the past are yielded as fast as they render, and later ones in real time. Without
`origin`, `since` corresponds to the current time.
"""

import time
from collections.abc import Iterator
from functools import lru_cache
from urllib.parse import parse_qsl, urlencode

import numpy as np

from floorflow_common import settings_file
from floorflow_common.array_types import Float64Array, Int64Array, UInt16Array
from floorflow_common.errors import InputError
from floorflow_edge.sources.frame import DepthFrame
from floorflow_sim.rendering.people import generate_primitive_person
from floorflow_sim.rendering.primitives import EMPTY_SOLIDS, transform_solids
from floorflow_sim.rendering.ray_caster import CameraRig, render_solids
from floorflow_sim.rendering.sensor_noise import apply_sensor_noise
from floorflow_sim.scenarios.checkpoint import CAMERA_RIGS, SECONDS_PER_DAY, CheckpointScenario
from floorflow_sim.scenarios.social_force import STEPS_PER_SECOND

WARMUP_SECONDS = 1800  # Simulated before the first frame, so that the queue has formed.
CHUNK_SECONDS = 3600  # Simulated at a time.


class _SourceOptions(settings_file.SettingsSection, frozen=True):
    """The query parameters of a `sim:` source."""

    camera: str
    origin: float | None = None
    since: int = 7 * 3600
    until: int = 366 * SECONDS_PER_DAY


def format_source_uri(camera: str, origin: int, since: int, until: int | None) -> str:
    """Format the `sim:` source that `stream_simulated_frames` parses."""
    options = {"camera": camera, "origin": origin, "since": since, "until": until}
    return "sim:" + urlencode({name: value for name, value in options.items() if value is not None})


def stream_simulated_frames(query: str, fps: int) -> Iterator[DepthFrame]:
    """Yield the frames of the source `sim:<query>`, timestamped on the monotonic clock."""
    options = settings_file.parse_settings(dict(parse_qsl(query)), _SourceOptions)
    if options.camera not in CAMERA_RIGS:
        raise InputError(
            f"there is no simulated camera {options.camera!r}; choose from {list(CAMERA_RIGS)}"
        )
    origin = time.time() - options.since if options.origin is None else options.origin
    monotonic_origin = origin - time.time() + time.monotonic()
    intrinsics = CAMERA_RIGS[options.camera].intrinsics
    for start in range(options.since, options.until, CHUNK_SECONDS):
        end = min(start + CHUNK_SECONDS, options.until)
        for scenario_time, depth in render_depth_frames(options.camera, start, end, fps):
            timestamp = scenario_time + monotonic_origin
            time.sleep(max(0.0, timestamp - time.monotonic()))
            yield DepthFrame(f"{scenario_time:.2f}", timestamp, depth, 0.001, intrinsics)


def render_depth_frames(
    camera_name: str, start: int, end: int, fps: int
) -> Iterator[tuple[float, UInt16Array]]:
    """Yield (scenario time, depth in millimeters) over [start, end). All cameras see one crowd."""
    rig = CAMERA_RIGS[camera_name]
    scenario = CheckpointScenario(end // SECONDS_PER_DAY + 1)
    sample_rate_hz = 1 if fps == 1 else STEPS_PER_SECOND  # An hour of every step takes 65 MB.
    tracks = scenario.simulate_tracks(start - WARMUP_SECONDS, end, sample_rate_hz)
    rng = np.random.default_rng([start, list(CAMERA_RIGS).index(camera_name)])
    times = start + np.arange((end - start) * fps) / fps
    layout_indices = scenario.get_layout_indices(times)
    backgrounds = {
        i: render_solids(rig, scenario.build_fixture_solids(i)) for i in set(layout_indices)
    }
    for scenario_time, layout_index in zip(times.tolist(), layout_indices, strict=True):
        sample_time = round(scenario_time * STEPS_PER_SECOND) / STEPS_PER_SECOND
        rows = slice(*np.searchsorted(tracks.times, [sample_time - 0.01, sample_time + 0.01]))
        solids = _build_crowd_solids(
            rig, tracks.track_ids[rows], tracks.positions[rows], tracks.headings[rows]
        )
        yield (
            scenario_time,
            apply_sensor_noise(rig, render_solids(rig, solids, backgrounds[layout_index]), rng),
        )


def _build_crowd_solids(
    rig: CameraRig, track_ids: Int64Array, positions: Float64Array, headings: Float64Array
) -> Float64Array:
    """Build the solids of the walkers within 9 m of the camera."""
    bodies = [
        transform_solids(
            _generate_body(track_ids[i]), positions[i, 0], positions[i, 1], headings[i]
        )
        for i in np.flatnonzero(np.hypot(*(positions - [rig.x, rig.y]).T) < 9)
    ]
    return np.vstack([EMPTY_SOLIDS, *bodies])


@lru_cache(1024)
def _generate_body(track_id: int) -> Float64Array:
    """Generate a walker's solids, seeded by `track_id` so that every frame and camera agrees."""
    return generate_primitive_person(np.random.default_rng(track_id)).solids
