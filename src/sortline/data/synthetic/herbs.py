"""Five classes of synthetic dried herbs on a woven white belt, and impurities to mix with them."""

import math

import numpy as np

from sortline.data.synthetic.rendering import (
    Sprite,
    compute_distance_transform,
    generate_blob,
    generate_mottled_texture,
    generate_noise,
    generate_ribbon,
    make_rotated_grid,
    scatter_sprites,
    shade_surface,
)
from sortline.ops.boxes import box_area, clip_boxes
from sortline.structures.detections import Detections

CLASSES = ["root slice", "berry", "leaf", "bark", "flower"]
WIDTH_PX = 640
HEIGHT_PX = 384
BARK = CLASSES.index("bark")
# Per class: RGB color, semi-major axis in pixels, aspect ratio and edge roughness.
CLASS_STYLES = [
    ((206, 168, 104), 29, 1.25, 0.04),
    ((178, 52, 34), 23, 1.7, 0.03),
    ((92, 116, 54), 37, 2.0, 0.05),
    ((112, 70, 46), 34, 2.1, 0.08),
    ((226, 186, 58), 27, 1.05, 0.1),
]
PLASTIC_COLORS = [
    (40, 90, 200),
    (30, 160, 170),
    (200, 60, 170),
    (25, 25, 28),
    (110, 60, 170),
    (235, 110, 120),
]


def compose_scene(rng: np.random.Generator) -> tuple[np.ndarray, Detections]:
    """Render a crop of a longer belt, so that the frame border truncates some herbs."""
    background = render_woven_belt(WIDTH_PX + 160, rng)
    labels = scatter_sprites(background, (generate_herb(rng) for _ in range(rng.integers(6, 22))), rng)
    return background[:, 80:-80], clip_to_frame(labels, 80)


def clip_to_frame(detections: Detections, left: float) -> Detections:
    """Clip boxes to the frame that starts `left` pixels along the belt; drop those at most 15% visible."""
    boxes = detections.xyxy - [left, 0, left, 0]
    clipped_boxes = clip_boxes(boxes, WIDTH_PX, HEIGHT_PX)
    return Detections.from_arrays(clipped_boxes, detections.class_id)[
        box_area(clipped_boxes) > 0.15 * box_area(boxes)
    ]


def render_woven_belt(length: int, rng: np.random.Generator) -> np.ndarray:
    size = (HEIGHT_PX, length)
    weave = np.sin(np.arange(length) * 0.9) * np.sin(np.arange(HEIGHT_PX) * 0.9)[:, None]
    texture = 9 * weave + 4 * generate_noise(size, 3, rng) + 4 * generate_noise(size, 60, rng)
    stains = np.maximum(generate_noise(size, 40, rng) - 1.5, 0)[..., None] * np.array([10, 13, 20])
    return ((204, 206, 202) + texture[..., None] - stains).astype(np.float32)


def generate_herb(rng: np.random.Generator) -> Sprite:
    class_id = int(rng.integers(len(CLASSES)))
    rotation = rng.uniform(0, 2 * math.pi)
    color, mean_length, elongation, roughness = CLASS_STYLES[class_id]
    length = mean_length * rng.uniform(0.85, 1.15)
    polygon, mask = generate_blob(
        length, length / elongation, rotation, roughness, 9 if class_id == BARK else 40, rng
    )
    depth = compute_distance_transform(mask)
    grid = make_rotated_grid(mask, rotation)
    pattern = [
        0.3 * np.cos(depth / 1.3) - 1.2 * np.exp(-depth / 2),
        0.5 * generate_noise(mask.shape, 4, rng),
        np.exp(-(grid.imag**2)) + 0.25 * np.cos(grid.real - np.abs(grid.imag)),
        0.6 * np.cos(1.4 * grid.imag + generate_noise(mask.shape, 10, rng)),
        0.5 * np.cos(13 * np.angle(grid)) - 1.2 * (np.abs(grid) < 7),
    ][class_id]
    albedo = generate_mottled_texture(color, mask.shape, rng) * (1 + 0.3 * pattern[..., None])
    return Sprite(class_id, shade_surface(albedo, 2 * np.sqrt(depth) + pattern, 15), mask, polygon)


def generate_impurity(rng: np.random.Generator) -> Sprite:
    """Generate a stone, plastic shard or cord, 20 to 200 px long, with class ID `len(CLASSES)`."""
    length = 20 * 10 ** rng.random()
    rotation = rng.uniform(0, 2 * math.pi)
    color = np.array(PLASTIC_COLORS[rng.integers(len(PLASTIC_COLORS))], float)
    if length > 50 and rng.random() < 0.5:
        polygon, mask = generate_ribbon(length, rng.uniform(7, 12), rotation, rng.normal(0, 0.08))
    else:
        is_stone = rng.random() < 0.5
        color = rng.uniform(60, 135) * rng.normal(1, 0.03, 3) if is_stone else color
        polygon, mask = generate_blob(
            length / 2, length / rng.uniform(2.2, 3.6), rotation, 0.06, 14 if is_stone else 5, rng
        )
    height_map = 2 * np.sqrt(compute_distance_transform(mask)) + 0.4 * generate_noise(mask.shape, 4, rng)
    return Sprite(
        len(CLASSES),
        shade_surface(generate_mottled_texture(color, mask.shape, rng), height_map, 30),
        mask,
        polygon,
    )
