"""Person models with body meshes: random Anny shapes and poses, ray cast by Embree.

Only Anny's MakeHuman topology is used. Its SMPL-X topology is not licensed for commercial use.
"""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import anny
import numpy as np
import torch
from embreex.mesh_construction import TriangleMesh
from embreex.rtcore import EmbreeDevice
from embreex.rtcore_scene import EmbreeScene
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from floorflow_common.array_types import Float32Array, Float64Array, Int32Array

from .people import (
    MEAN_ADULT_HEIGHT_METERS,
    BodyLandmarks,
    PersonModel,
    generate_accessories,
    sample_body_height,
)
from .ray_caster import RayCastMesh

CATEGORY_PROBABILITIES = {
    "adult": 0.76,
    "child": 0.08,
    "bending": 0.06,
    "seated": 0.06,
    "wheelchair": 0.04,
}
SEATED_HIP_HEIGHT_METERS = 0.58
# Anny faces -y with its left hand at +x, whereas a PersonModel faces +x.
_ANNY_TO_PERSON = np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]], np.float32)
_EMBREE_DEVICE = EmbreeDevice()  # Shared: with one per scene, Embree crashes at about 1,000 scenes.


def generate_mesh_people(count: int, seed: int) -> list[PersonModel]:
    """Generate `count` people with meshes, in categories drawn from CATEGORY_PROBABILITIES."""
    rng = np.random.default_rng(seed)
    categories = rng.choice(
        list(CATEGORY_PROBABILITIES), count, p=list(CATEGORY_PROBABILITIES.values())
    )
    return [_generate_mesh_person(str(category), rng) for category in categories]


@cache
def _load_body_model() -> Any:
    """Load Anny with 2,454 triangles, which are finer than a depth camera's pixels in range."""
    return anny.Anny(topology="notoes_collapse10pc", skinning_method="lbs").to(dtype=torch.float32)


def _generate_mesh_person(category: str, rng: Generator) -> PersonModel:
    """Generate one clothed and posed body mesh, with accessories."""
    model = _load_body_model()
    is_child = category == "child"
    phenotype = {label: float(rng.beta(1.3, 1.3)) for label in model.phenotype_labels}
    phenotype["age"] = rng.uniform(0.15, 0.45) if is_child else rng.uniform(0.55, 1)
    pose = torch.eye(4).repeat(1, model.bone_count, 1, 1)
    for bone, rotation in _sample_bone_rotations(category, rng).items():
        pose[0, model.bone_labels.index(bone), :3, :3] = torch.from_numpy(rotation.as_matrix())
    with torch.no_grad():
        outputs = model(pose_parameters=pose, phenotype_kwargs=phenotype)

    height = sample_body_height(rng, is_child)
    transform = _ANNY_TO_PERSON * height / float(np.ptp(outputs["rest_vertices"][0, :, 2].numpy()))
    vertices = outputs["vertices"][0].numpy() @ transform
    bone_indices = [model.bone_labels.index(bone) for bone in ("head", "neck01", "root")]
    neck, hip = outputs["bone_poses"][0, bone_indices[1:], :3, 3].numpy() @ transform
    head_weights = model.dense_vertex_bone_weights[:, bone_indices[0]].numpy()
    head_vertices = vertices[head_weights > 0.5]
    head = (head_vertices.min(axis=0) + head_vertices.max(axis=0)) / 2
    is_seated = category in ("seated", "wheelchair")
    origin = [
        head[0],
        head[1],
        hip[2] - SEATED_HIP_HEIGHT_METERS if is_seated else vertices[:, 2].min(),
    ]

    faces = model.faces.numpy().astype(np.int32)
    vertices = _add_clothing(vertices - origin, faces, 1 - head_weights, rng)
    landmarks = BodyLandmarks(
        head - origin, neck - origin, hip - origin, height / MEAN_ADULT_HEIGHT_METERS
    )
    return replace(
        generate_accessories(landmarks, category, rng), mesh=_build_embree_mesh(vertices, faces)
    )


def _sample_bone_rotations(category: str, rng: Generator) -> dict[str, Rotation]:
    """Sample each bone's rotation from Anny's rest pose, whose arms are abducted by 42 degrees."""
    is_seated = category in ("seated", "wheelchair")
    crouch = 0.0
    if category == "bending":
        lean = rng.uniform(0.4, 1.3)
        crouch = rng.uniform(0, 1.2) if rng.random() < 0.4 else 0
    else:
        lean = rng.uniform(-0.15, 0.45) if is_seated else abs(rng.normal(0, 0.13)) - 0.04
    stride = 0 if is_seated or rng.random() < 0.4 else rng.uniform(-0.45, 0.45)
    head_pitch = rng.uniform(0.3, 0.9) if rng.random() < 0.3 else rng.normal(0.05, 0.15)
    rotations = {
        "spine05": _build_rotation(0.6 * lean, rng.normal(0, 0.04), rng.normal(0, 0.1)),
        "spine02": _build_rotation(0.4 * lean, rng.normal(0, 0.04), rng.normal(0, 0.1)),
        "neck01": _build_rotation(
            0.6 * head_pitch - 0.3 * lean, rng.normal(0, 0.06), rng.normal(0, 0.25)
        ),
        "head": _build_rotation(0.4 * head_pitch, rng.normal(0, 0.06), rng.normal(0, 0.25)),
    }
    for side, suffix in ((1, "L"), (-1, "R")):
        hip_flexion = 1.5 if is_seated else crouch
        knee_flexion = rng.uniform(1.1, 1.6) if is_seated else 1.6 * crouch + rng.uniform(0, 0.35)
        rotations[f"upperleg01.{suffix}"] = _build_rotation(
            side * stride - hip_flexion, side * rng.uniform(0, 0.1)
        )
        rotations[f"lowerleg01.{suffix}"] = _build_rotation(knee_flexion)
        # The arm hangs; holds a phone, a bag or a handle; reaches out; or is raised.
        arm_flexion, abduction, elbow_flexion = [
            (side * stride + rng.normal(0, 0.12), rng.uniform(0.08, 0.25), rng.uniform(0.1, 0.6)),
            (rng.uniform(-0.1, 0.6), rng.uniform(0.05, 0.35), rng.uniform(1, 2.5)),
            (rng.uniform(0.5, 1.6), rng.uniform(0, 1.2), rng.uniform(0, 1.5)),
            (rng.uniform(1.6, 2.9), rng.uniform(0.1, 0.7), rng.uniform(0, 2)),
        ][rng.choice(4, p=[0.56, 0.33, 0.08, 0.03])]
        rotations[f"upperarm01.{suffix}"] = _build_rotation(
            -arm_flexion - 0.6 * lean, side * (0.73 - abduction), rng.normal(0, 0.3)
        )
        elbow_axis = np.array([-0.74, 0, -0.67 * side])
        rotations[f"lowerarm01.{suffix}"] = Rotation.from_rotvec(
            elbow_axis * (elbow_flexion - 0.75)
        )
    return rotations


def _build_rotation(pitch: float, roll: float = 0, yaw: float = 0) -> Rotation:
    """Build a bone rotation. A positive `pitch` tips the spine forward and a hanging limb back."""
    return Rotation.from_euler("yxz", [roll, pitch, yaw])


def _add_clothing(
    vertices: Float32Array, faces: Int32Array, clothing_weights: Float32Array, rng: Generator
) -> Float64Array:
    """Displace `vertices` along their normals by a random clothing thickness, with folds.

    The thickness ranges from a shirt's to a padded coat's, and is scaled by `clothing_weights`.
    """
    triangles = vertices[faces]
    face_normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
    normals = np.zeros_like(vertices)
    np.add.at(normals, faces, face_normals[:, None])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-12
    folds = np.sin(vertices @ rng.normal(0, 14, (3, 4)) + rng.uniform(0, 7, 4)).mean(axis=1)
    thickness = (0.006 + 0.045 * rng.random() ** 1.5) * (1 + 0.8 * folds)
    return vertices + normals * (thickness * clothing_weights)[:, None]


def _build_embree_mesh(vertices: Float64Array, faces: Int32Array) -> RayCastMesh:
    """Wrap a triangle mesh in an Embree scene for ray casting."""
    scene = EmbreeScene(_EMBREE_DEVICE)
    TriangleMesh(scene, vertices.astype(np.float32), faces)
    low, high = vertices.min(axis=0), vertices.max(axis=0)
    return RayCastMesh((low + high) / 2, (high - low) / 2, partial(scene.run, query="DISTANCE"))
