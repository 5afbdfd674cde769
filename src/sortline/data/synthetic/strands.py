"""Synthetic cut tobacco: crossing strands around a steel support, roughly aligned with it."""

import math

import numpy as np

from sortline.data.synthetic.rendering import (
    Sprite,
    compute_distance_transform,
    draw_sprites,
    generate_mottled_texture,
    generate_noise,
    generate_ribbon,
    shade_surface,
)
from sortline.structures.detections import Detections

CLASSES = ["strand", "steel support"]
WIDTH_PX = 640
HEIGHT_PX = 480
UNALIGNED_FRACTION = 0.2  # fraction of images whose strands have no common direction


def compose_scene(rng: np.random.Generator) -> tuple[np.ndarray, Detections]:
    size = (HEIGHT_PX, WIDTH_PX)
    background = (58, 64, 62) + (5 * generate_noise(size, 70, rng) + 3 * generate_noise(size, 2, rng))[
        ..., None
    ]
    direction = rng.uniform(-0.5, 0.5)
    angle_std = 10 if rng.random() < UNALIGNED_FRACTION else math.radians(rng.uniform(3, 40))
    support = _generate_sprite(1, rng.uniform(300, 380), rng.uniform(16, 22), direction, 0, rng)
    sprites = [support]
    centers = [np.array([WIDTH_PX, HEIGHT_PX]) / 2 + rng.normal(0, 25, 2)]
    for _ in range(rng.integers(18, 31)):
        center = rng.uniform(50, [WIDTH_PX - 50, HEIGHT_PX - 50])
        # Strands may cross, but two with the same center would be indistinguishable.
        if np.linalg.norm(np.array(centers) - center, axis=1).min() > 22:
            rotation = rng.normal(direction, angle_std)
            bend = rng.normal(0, 0.04)
            sprites.append(_generate_sprite(0, rng.uniform(45, 90), rng.uniform(4, 7), rotation, bend, rng))
            centers.append(center)
    placements = [
        (sprite, (center - len(sprite.mask) / 2).astype(int))
        for sprite, center in zip(sprites, centers, strict=True)
    ]
    return background, draw_sprites(background, placements)


def _generate_sprite(
    class_id: int, length: float, width: float, rotation: float, bend: float, rng: np.random.Generator
) -> Sprite:
    polygon, mask = generate_ribbon(length, width, rotation, bend)
    albedo = generate_mottled_texture((150, 155, 162) if class_id else (176, 118, 48), mask.shape, rng)
    return Sprite(
        class_id,
        shade_surface(albedo, 2 * np.sqrt(compute_distance_transform(mask)), 80 if class_id else 10),
        mask,
        polygon,
    )
