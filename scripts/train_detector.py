#!/usr/bin/env python3
"""Train the network and the baseline trees on rendered rooms only, and write them as ONNX.

    scripts/setup train && .venv/bin/python scripts/train_detector.py

All training data is generated from seeds. scripts/experiments/rooms.py scores the models on
held-out rooms and bodies.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from rich.progress import track

from floorflow_common.errors import InputError
from floorflow_edge.vision.detection.detector import BUNDLED_MODEL_PATHS
from floorflow_sim.rendering.body_meshes import generate_mesh_people
from floorflow_sim.rendering.people import PersonModel, generate_primitive_person
from floorflow_sim.training.dataset import TrainingExample, generate_example
from floorflow_sim.training.network import export_onnx, fit_network
from floorflow_sim.training.trees import fit_trees

SEED = 1_000_000  # The first room's seed. Tests and evaluation use lower seeds.
ROOMS_PER_BODY = 16
PRIMITIVE_PEOPLE_PER_BODY = 0.06  # People without a mesh, as the demo renders them.
TREE_ROOM_FRACTION = 0.2


@cache
def generate_person_models(body_count: int) -> list[PersonModel]:
    """Generate `body_count` mesh people and some primitive ones, once per worker process.

    Also limits torch to one thread in that process.
    """
    torch.set_num_threads(1)
    rng = np.random.default_rng(SEED)
    primitive_people = [
        generate_primitive_person(rng) for _ in range(int(body_count * PRIMITIVE_PEOPLE_PER_BODY))
    ]
    return generate_mesh_people(body_count, SEED) + primitive_people


def render_example(seed: int, body_count: int) -> TrainingExample | None:
    """Render the room for `seed`. Return None if its top view is empty or out of range."""
    try:
        example = generate_example(seed, generate_person_models(body_count))
    except InputError:  # A high camera with a narrow lens can have no head within range.
        return None
    return example if len(example.cell_indices) else None


def train_models(
    room_count: int, step_count: int, worker_count: int, output_directory: Path
) -> None:
    """Render `room_count` rooms, and write trees.onnx and net.onnx to `output_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(
            partial(render_example, body_count=room_count // ROOMS_PER_BODY),
            range(SEED, SEED + room_count),
            chunksize=50,
        )
        examples = [example for example in track(results, "Rendering", total=room_count) if example]
    tree_examples = examples[: int(room_count * TREE_ROOM_FRACTION)]
    (output_directory / "trees.onnx").write_bytes(fit_trees(tree_examples, SEED))
    network = fit_network(examples, step_count, SEED)
    (output_directory / "net.onnx").write_bytes(export_onnx(network))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rooms", type=int, default=64_000)
    parser.add_argument("--steps", type=int, default=120_000)
    parser.add_argument("--workers", type=int, default=2, help="rendering processes; 1.5 GB each")
    parser.add_argument(
        "--out", type=Path, default=BUNDLED_MODEL_PATHS["net"].parent, help="the output directory"
    )
    options = parser.parse_args()
    train_models(options.rooms, options.steps, options.workers, options.out)
