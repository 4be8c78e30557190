#!/usr/bin/env python3
"""Score the detector models and floor estimation on held-out rendered rooms and bodies.

scripts/setup train && .venv/bin/python scripts/experiments/rooms.py [MODEL...]
"""

import argparse
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
from rich.progress import track

from floorflow_common.errors import InputError
from floorflow_edge.vision.detection.detector import PersonDetector
from floorflow_edge.vision.floor.estimation import estimate_floor_plane
from floorflow_sim.evaluation.detection import DetectionScore, match_detections, score_detections
from floorflow_sim.rendering.body_meshes import generate_mesh_people
from floorflow_sim.rendering.placement import MAX_PEOPLE_PER_SQUARE_METER
from floorflow_sim.rendering.ray_caster import render_empty_floor
from floorflow_sim.rendering.rooms import RenderedRoom, generate_room

# The density to request for each nominal density in people per square meter. It can be higher,
# because a position stays empty if nobody fits there.
REQUESTED_DENSITIES = {1: 1.0, 2: 2.1, 3: MAX_PEOPLE_PER_SQUARE_METER}
MIN_FLOOR_PIXEL_FRACTION = 0.05


def classify_floor_estimate(room: RenderedRoom) -> str:
    """Estimate the floor from the room's frame, and return a label "category: outcome"."""
    true_plane = room.rig.floor_plane
    noise = room.noise_model
    floor_inverse_depth = 1 / render_empty_floor(room.rig).depth
    residuals = abs(1000 / room.frame.depth.clip(1) - floor_inverse_depth)
    tolerances = 0.03 * floor_inverse_depth + 2 * (noise.smooth_noise_std + noise.warp_std)
    if (residuals < tolerances).mean() < MIN_FLOOR_PIXEL_FRACTION:
        category = "little floor"
    else:
        category = "passive" if "passive" in noise.sensor_type else "others"
    try:
        plane = estimate_floor_plane([room.frame])
    except InputError:
        return f"{category}: none found"
    is_accurate = (
        plane.down_vector @ true_plane.down_vector > np.cos(np.radians(3))
        and abs(plane.camera_height - true_plane.camera_height) < 0.15
    )
    return f"{category}: {'within' if is_accurate else 'over'} 3 degrees and 15 cm"


def evaluate_models(models: list[str], room_count: int) -> None:
    """Print each model's scores by density and sensor, and its recall by category of person.

    There are `room_count` mixed rooms, and a tenth as many at each density. The floor is estimated
    in the first quarter of the mixed rooms; the detectors are always given the true floor.
    """
    person_models = generate_mesh_people(600, 0)
    detectors = {model: PersonDetector(model) for model in models}
    scores: dict[tuple[str, str], DetectionScore] = defaultdict(DetectionScore)
    hits_by_category: dict[tuple[str, str], list[bool]] = defaultdict(list)
    floor_outcome_counts: Counter[str] = Counter()
    densities = [None] * room_count + list(REQUESTED_DENSITIES) * (room_count // 10)
    for seed, density in enumerate(track(densities, "Rooms")):
        room = generate_room(
            seed, person_models, density=REQUESTED_DENSITIES[density] if density else None
        )
        if seed < room_count // 4:
            floor_outcome_counts[classify_floor_estimate(room)] += 1
        # In this copy, only the people whose heads are fully visible are scored.
        whole_head_room = replace(
            room, visible_head_fractions=(room.visible_head_fractions == 1).astype(float)
        )
        density_group = f"{density} a square metre" if density else "mixed rooms"
        for model, detector in detectors.items():
            try:
                detections = detector.detect_people(room.frame, room.rig.floor_plane)
            except InputError:  # No head can be within range of a camera with this pose.
                detections = np.empty((0, 3))
            for group in ("all", density_group, f"sensor: {room.noise_model.sensor_type}"):
                scores[model, group] += score_detections(room, detections)
            scores[model, f"whole head, {density_group}"] += score_detections(
                whole_head_room, detections
            )
            for person, is_scored, error_meters in zip(
                room.people, *match_detections(room, detections)[:2], strict=True
            ):
                if is_scored:
                    hits_by_category[model, person.category].append(error_meters < np.inf)
    for (model, group), score in sorted(scores.items()):
        print(f"{model}, {group}: {score}")
    for (model, category), hits in sorted(hits_by_category.items()):
        print(f"{model} finds {np.mean(hits):.1%} of {len(hits)}: {category}")
    for outcome, count in sorted(floor_outcome_counts.items()):
        print(f"floor from one frame, {outcome}: {count}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["net", "trees"])
    parser.add_argument("--rooms", type=int, default=1600)
    options = parser.parse_args()
    evaluate_models(options.models, options.rooms)
