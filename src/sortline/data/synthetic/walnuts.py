"""A synthetic tray of walnut pieces, in the five classes of the WT-YOLOM paper."""

import math

import cv2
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

CLASSES = ["normal kernel", "oily kernel", "withered kernel", "black spot kernel", "shell"]
CLASS_PROBABILITIES = [0.40, 0.18, 0.13, 0.05, 0.24]
CLASS_COLORS = np.array(
    [(196, 148, 84), (168, 112, 54), (122, 88, 58), (194, 146, 84), (138, 104, 72)], np.float32
)
NORMAL, OILY, WITHERED, SPOTTED, SHELL = range(5)


def compose_scene(rng: np.random.Generator) -> tuple[np.ndarray, Detections]:
    background = render_tray(640, 480, rng)
    return background, scatter_sprites(
        background, (generate_sprite(rng) for _ in range(rng.integers(12, 24))), rng
    )


def render_tray(width: int, height: int, rng: np.random.Generator) -> np.ndarray:
    """Render scuffed white plastic with a raised rim, stains and crumbs, as float32 RGB."""
    size = (height, width)
    background = np.full((*size, 3), (214, 212, 204), np.float32)
    background += (4 * generate_noise(size, 90, rng) + 1.5 * generate_noise(size, 3, rng))[..., None]
    background -= np.maximum(generate_noise(size, 45, rng) - 1.3, 0)[..., None] * np.array(
        [14, 20, 32], np.float32
    )
    for _ in range(25):
        start = rng.uniform(0, [width, height])
        endpoints = np.array([start, start + rng.normal(0, 35, 2)]).astype(int).tolist()
        cv2.line(background, *endpoints, (203, 201, 194), 1)
    for x, y in rng.uniform(0, [width, height], (70, 2)).astype(int).tolist():
        color = CLASS_COLORS[rng.integers(len(CLASS_COLORS))] * rng.uniform(0.7, 1.1)
        cv2.ellipse(
            background,
            (x, y),
            rng.integers(1, 4, 2).tolist(),
            rng.uniform(0, 180),
            0,
            360,
            color.tolist(),
            -1,
        )
    rows, columns = np.indices(size, np.float32)
    inset = np.minimum(np.minimum(rows, height - rows), np.minimum(columns, width - columns))
    rim = 0.09 * np.exp(-(((inset - 5) / 3) ** 2)) - 0.3 * np.exp(-(((inset - 14) / 4) ** 2))
    return cv2.GaussianBlur(background, (0, 0), 0.7) * (1 + rim[..., None])


def generate_sprite(rng: np.random.Generator) -> Sprite:
    class_id = int(rng.choice(len(CLASSES), p=CLASS_PROBABILITIES))
    length = rng.uniform(22, 33) * (0.88 if class_id == WITHERED else 1)
    breadth = length / rng.uniform(1.35, 2.0)
    rotation = rng.uniform(0, 2 * math.pi)
    polygon, mask = generate_blob(
        length,
        breadth,
        rotation,
        0.09 if class_id == WITHERED else 0.055,
        7 if class_id == SHELL else 40,
        rng,
    )
    size = mask.shape
    depth = compute_distance_transform(mask)
    axis_distance = make_rotated_grid(mask, rotation).imag
    albedo = generate_mottled_texture(CLASS_COLORS[class_id], size, rng)
    height_map = 3.2 * np.sqrt(depth)
    if class_id == SHELL:
        is_hollow = rng.random() < 0.5
        height_map = (
            height_map * 0.7
            - is_hollow * 0.9 * np.maximum(depth - 3.5, 0)
            + 0.3 * generate_noise(size, 3, rng)
        )
        albedo *= 1 + (0.35 * np.exp(-depth / 2) - 0.25 * is_hollow * (depth > 4))[..., None]
    else:
        groove = np.exp(-(((axis_distance + 2 * generate_noise(size, 14, rng)) / 1.8) ** 2))
        folds = np.abs(generate_noise(size, 5 if class_id == WITHERED else 9, rng))
        height_map += (1.5 if class_id == WITHERED else 1.7) * folds - 3 * groove
        albedo *= 1 - (0.3 * groove + 0.18 * np.exp(-6 * folds))[..., None]
    if class_id == SPOTTED:
        rows, columns = np.indices(size, np.float32) - len(mask) / 2
        inner = np.argwhere(depth > 0.45 * depth.max()) - len(mask) / 2
        for row, column in inner[rng.integers(len(inner), size=rng.integers(1, 4))]:
            spot = np.exp(-((((rows - row) ** 2 + (columns - column) ** 2) / rng.uniform(4, 14)) ** 2))
            albedo *= 1 - 0.8 * spot[..., None]
    return Sprite(
        class_id,
        shade_surface(
            albedo, height_map, gloss=rng.uniform(45, 95) if class_id == OILY else rng.uniform(5, 30)
        ),
        mask,
        polygon,
    )
