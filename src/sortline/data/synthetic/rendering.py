"""Textures, shapes and lighting for the synthetic demo images."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from sortline.ops.boxes import polygon_to_xyxy
from sortline.structures.detections import Detections

LIGHT_DIRECTION = np.array([-0.45, -0.5, 0.74], np.float32)
SHADOW_OFFSET_PX = (4, 5)


@dataclass(frozen=True)
class Sprite:
    """One object, centered in a square image."""

    class_id: int
    image: np.ndarray  # (size, size, 3) float RGB
    mask: np.ndarray  # (size, size) alpha, 0 to 1
    polygon: np.ndarray  # (point_count, 2) x and y in pixels


def generate_noise(size: tuple[int, ...], feature_size: float, rng: np.random.Generator) -> np.ndarray:
    """Generate smooth noise of about unit standard deviation, with features `feature_size` pixels wide."""
    coarse = rng.standard_normal(
        (int(size[0] / feature_size) + 2, int(size[1] / feature_size) + 2), np.float32
    )
    return cv2.resize(coarse, (size[1], size[0]), interpolation=cv2.INTER_CUBIC)


def generate_blob(
    length: float,
    breadth: float,
    rotation: float,
    roughness: float,
    point_count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return an irregular ellipse's polygon and mask.

    `length` and `breadth` are the semi-axes in pixels, and `rotation` is clockwise in radians.
    """
    angles = (np.arange(point_count) + rng.uniform(-0.3, 0.3, point_count)) * 2 * math.pi / point_count
    radius = 1 + sum(
        roughness * rng.uniform(0.3, 1) * np.cos(frequency * angles + rng.uniform(0, 7))
        for frequency in (3, 4, 5, 7)
    )
    rotated = radius * (length * np.cos(angles) + 1j * breadth * np.sin(angles)) * np.exp(1j * rotation)
    return rasterize_polygon(rotated)


def generate_ribbon(
    length: float, width: float, rotation: float, bend: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return a curved strip's polygon and mask. Its midpoint is displaced by `bend` times `length`."""
    steps = np.linspace(-0.5, 0.5, 7)
    centerline = length * (steps + 4j * bend * (steps**2 - 0.125))
    return rasterize_polygon(
        np.concatenate([centerline - 0.5j * width, centerline[::-1] + 0.5j * width]) * np.exp(1j * rotation)
    )


def rasterize_polygon(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the polygon and mask of complex `points` around the origin, padded for a shadow."""
    half_size = math.ceil(np.abs(points).max()) + 12
    polygon = np.column_stack([points.real, points.imag]) + half_size
    mask = np.zeros((2 * half_size, 2 * half_size), np.uint8)
    cv2.fillPoly(mask, [((polygon - 0.5) * 16).round().astype(np.int32)], 255, cv2.LINE_AA, shift=4)
    return polygon, mask.astype(np.float32) / 255


def compute_distance_transform(mask: np.ndarray) -> np.ndarray:
    """Compute each pixel's smoothed Euclidean distance to the edge of `mask`."""
    return cv2.GaussianBlur(cv2.distanceTransform((mask > 0.5).astype(np.uint8), cv2.DIST_L2, 3), (0, 0), 1.2)


def make_rotated_grid(mask: np.ndarray, rotation: float) -> np.ndarray:
    """Return complex pixel coordinates from the center: real along the sprite's axis, imaginary across."""
    rows, columns = np.indices(mask.shape, np.float32) - len(mask) / 2
    return (columns + 1j * rows) * np.exp(-1j * rotation)


def generate_mottled_texture(
    color: Sequence[float] | np.ndarray, size: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """Generate a noisy texture of shape (*size, 3) around a randomly jittered `color`."""
    tinted = np.asarray(color) * rng.normal(1, 0.075) * rng.normal(1, 0.02, 3)
    return tinted * (1 + 0.07 * generate_noise(size, 9, rng) + 0.03 * generate_noise(size, 2, rng))[..., None]


def shade_surface(albedo: np.ndarray, height_map: np.ndarray, gloss: float) -> np.ndarray:
    """Apply Blinn-Phong shading to `albedo`, with normals from `height_map` and specular gain `gloss`."""
    dy, dx = np.gradient(cv2.GaussianBlur(height_map.astype(np.float32), (0, 0), 0.8))
    normals = np.dstack([-dx, -dy, np.ones_like(dx)])
    normals /= np.linalg.norm(normals, axis=2, keepdims=True)
    halfway = LIGHT_DIRECTION + np.array([0, 0, 1])
    specular = np.maximum(normals @ (halfway / np.linalg.norm(halfway)), 0) ** 40
    return (
        albedo * (0.5 + 0.62 * np.maximum(normals @ LIGHT_DIRECTION, 0))[..., None]
        + gloss * specular[..., None]
    )


def draw_sprite(background: np.ndarray, sprite: Sprite, left: int, top: int) -> None:
    """Draw `sprite` and its shadow onto `background` in place, clipped to its bounds."""
    size = len(sprite.mask)
    region = background[max(top, 0) : max(top + size, 0), max(left, 0) : max(left + size, 0)]
    visible_slice = np.s_[
        max(-top, 0) : max(-top, 0) + region.shape[0], max(-left, 0) : max(-left, 0) + region.shape[1]
    ]
    shadow = cv2.GaussianBlur(np.roll(sprite.mask, SHADOW_OFFSET_PX, axis=(1, 0)), (0, 0), 2.8)
    region *= 1 - 0.45 * shadow[visible_slice][..., None]
    region += (sprite.image[visible_slice] - region) * sprite.mask[visible_slice][..., None]


def scatter_sprites(
    background: np.ndarray, sprites: Iterable[Sprite], rng: np.random.Generator
) -> Detections:
    """Draw the `sprites` that fit at random positions. Half go near the previous one, so many touch."""
    occupancy = np.zeros(background.shape[:2], bool)
    placements: list[tuple[Sprite, np.ndarray]] = []
    for sprite in sprites:
        size = len(sprite.mask)
        object_mask = sprite.mask > 0.5
        max_position = np.array(occupancy.shape[::-1]) - size
        for _ in range(20):
            is_adjacent = placements and rng.random() < 0.5
            position = (
                placements[-1][1] + rng.normal(0, 35, 2) if is_adjacent else rng.uniform(0, max_position)
            ).astype(int)
            left, top = position
            window = occupancy[top : top + size, left : left + size]
            if (
                (position >= 0).all()
                and (position <= max_position).all()
                and window[object_mask].mean() < 0.1
            ):
                window |= object_mask
                placements.append((sprite, position))
                break
    return draw_sprites(background, placements)


def draw_sprites(background: np.ndarray, placements: Sequence[tuple[Sprite, np.ndarray]]) -> Detections:
    """Draw each (sprite, position) pair, where the position is the (x, y) of its top left corner."""
    for sprite, position in placements:
        draw_sprite(background, sprite, *position.tolist())
    return build_polygon_detections(
        [sprite.polygon + position for sprite, position in placements],
        [sprite.class_id for sprite, _ in placements],
    )


def build_polygon_detections(
    polygons: Sequence[np.ndarray], class_ids: Sequence[int] | np.ndarray
) -> Detections:
    boxes = [polygon_to_xyxy(polygon.tolist()) for polygon in polygons]
    return Detections.from_arrays(
        boxes, class_ids, polygon=[polygon.ravel().tolist() for polygon in polygons]
    )


def simulate_camera(scene: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply uneven illumination, a color cast, lens blur and sensor noise to `scene`; return uint8."""
    illumination = rng.uniform(0.8, 1.05) * (1 + 0.07 * generate_noise(scene.shape, 400, rng))
    illuminated = scene * illumination[..., None] * rng.normal(1, 0.02, 3).astype(np.float32)
    blurred = cv2.GaussianBlur(illuminated.astype(np.float32), (0, 0), rng.uniform(0.4, 0.8))
    noisy = blurred + 2.5 * rng.standard_normal(scene.shape[:2], np.float32)[..., None]
    return noisy.clip(0, 255).astype(np.uint8)
