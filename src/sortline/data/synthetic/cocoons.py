"""A synthetic tray of silkworm cocoons, in the four classes of the LMD-YOLO paper."""

import math
from dataclasses import replace

import numpy as np

from sortline.data.synthetic.rendering import (
    Sprite,
    compute_distance_transform,
    generate_blob,
    generate_mottled_texture,
    generate_noise,
    make_rotated_grid,
    scatter_sprites,
    shade_surface,
)
from sortline.structures.detections import Detections

CLASSES = ["normal", "fugongjian", "sunken", "surface defect"]
CLASS_PROBABILITIES = [0.5, 0.15, 0.15, 0.2]
NORMAL, FUGONGJIAN, SUNKEN, SURFACE_DEFECT = range(4)


def compose_scene(rng: np.random.Generator) -> tuple[np.ndarray, Detections]:
    size = (480, 640)
    background = (44, 62, 96) + (4 * generate_noise(size, 80, rng) + 2 * generate_noise(size, 3, rng))[
        ..., None
    ]
    labels = scatter_sprites(background, (generate_sprite(rng) for _ in range(rng.integers(10, 22))), rng)
    return background, replace(labels, polygon=np.empty(len(labels), object))


def generate_sprite(rng: np.random.Generator) -> Sprite:
    class_id = int(rng.choice(len(CLASSES), p=CLASS_PROBABILITIES))
    rotation = rng.uniform(0, 2 * math.pi)
    length = rng.uniform(28, 35) * (1.2 if class_id == FUGONGJIAN else 1)
    breadth = length / rng.uniform(*((1.2, 1.4) if class_id == FUGONGJIAN else (1.5, 1.8)))
    polygon, mask = generate_blob(
        length, breadth, rotation, 0.03 if class_id == FUGONGJIAN else 0.012, 40, rng
    )
    albedo = 0.6 * generate_mottled_texture((226, 222, 208), mask.shape, rng) + 85
    roughness = 0.55 if class_id == FUGONGJIAN else 0.25
    height_map = 4.5 * np.sqrt(compute_distance_transform(mask)) + roughness * generate_noise(
        mask.shape, 3, rng
    )
    blemish_center = complex(rng.uniform(-0.5, 0.5) * length, rng.uniform(-0.4, 0.4) * breadth)
    blemish = np.exp(
        -((np.abs(make_rotated_grid(mask, rotation) - blemish_center) / rng.uniform(6, 11)) ** 2)
    )
    if class_id == SUNKEN:
        height_map -= 10 * blemish
    if class_id == SURFACE_DEFECT:
        albedo *= 1 - blemish[..., None] * np.array([0.25, 0.4, 0.75]) * rng.uniform(0.6, 1.1)
    return Sprite(class_id, shade_surface(albedo, height_map, 8), mask, polygon)
