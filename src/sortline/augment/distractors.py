"""Synthetic objects of random shape and texture, which train the proposal network to detect foreign ones."""

import math

import cv2
import numpy as np

from sortline.augment.cutouts import Cutout
from sortline.augment.scene import compute_mask_keypoints
from sortline.io import images

DISTRACTOR_COUNT = 400
MIN_RELATIVE_SIZE = 0.3  # relative to the median item size
MAX_RELATIVE_SIZE = 2
MIN_SIZE_PX = 6
CANVAS_SIZE_PX = 96  # each is rendered at this size, then resized
BODY_FRACTION = 0.75  # of the canvas; the rest holds its shadow


def generate_distractors(item_size: float, max_size: float, padding: float, num_classes: int) -> list[Cutout]:
    """Generate distractors, spread evenly over the classes so that they are associated with none.

    `item_size`, `max_size` and the annotator's box `padding` are in pixels at the model's scale.
    """
    rng = np.random.default_rng(0)
    sizes = (
        item_size
        * np.exp(rng.uniform(math.log(MIN_RELATIVE_SIZE), math.log(MAX_RELATIVE_SIZE), DISTRACTOR_COUNT))
    ).clip(MIN_SIZE_PX, max_size)
    return [
        _generate_distractor(object_size, padding, index % num_classes, rng)
        for index, object_size in enumerate(sizes)
    ]


def _generate_distractor(
    object_size: float, padding: float, class_id: int, rng: np.random.Generator
) -> Cutout:
    polygon = CANVAS_SIZE_PX * (0.5 + BODY_FRACTION * _sample_polygon(rng))
    mask = cv2.fillPoly(
        np.zeros((CANVAS_SIZE_PX, CANVAS_SIZE_PX), np.float32), [polygon.round().astype(np.int32)], 1
    )
    shadow = np.roll(cv2.GaussianBlur(mask, (0, 0), 3), rng.integers(-4, 5, 2), (0, 1))
    alpha = mask + (1 - mask) * shadow * max(0, rng.uniform(-0.4, 0.5))
    rgba = np.dstack([_sample_texture(mask, rng) * mask[..., None], 255 * alpha])
    size = round(object_size / BODY_FRACTION)
    keypoints = compute_mask_keypoints(polygon + 0.5, mask) * size / CANVAS_SIZE_PX
    png = images.encode_png(images.resize_image(rgba.astype(np.uint8), size, size))
    return Cutout(class_id, "", "", 0, png, keypoints.tolist(), math.nan, padding, math.nan)


def _sample_polygon(rng: np.random.Generator) -> np.ndarray:
    """Return (N, 2) points in [-0.5, 0.5]: a polygon or a smooth blob, often stretched and bent."""
    if rng.random() < 0.4:
        corner_count = rng.integers(3, 9)
        angles = (np.arange(corner_count) + rng.uniform(-0.35, 0.35, corner_count)) * 2 * np.pi / corner_count
        radii = rng.uniform(0.6, 1, corner_count)
    else:
        angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
        harmonics = np.arange(2, 7)[:, None]
        amplitudes = rng.normal(0, rng.uniform(0, 0.5), harmonics.shape) / harmonics
        radii = np.exp(
            (amplitudes * np.cos(harmonics * angles + rng.uniform(0, 2 * np.pi, harmonics.shape))).sum(axis=0)
        )
    x = radii * np.cos(angles)
    y = radii * np.sin(angles) * min(1, rng.uniform(0.15, 1.3)) + rng.normal(0, 0.15) * x**2
    points = np.column_stack([x, y])
    return (points - (points.min(axis=0) + points.max(axis=0)) / 2) / np.ptp(points, axis=0).max()


def _sample_texture(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a (size, size, 3) random pattern of two colors, darker toward the edge of `mask`."""
    first_color = _sample_color(rng)
    second_color = _sample_color(rng) if rng.random() < 0.3 else first_color * rng.uniform(0.4, 1)
    cells = np.exp(rng.uniform(np.log(2), np.log(32), 2)).round().astype(int)
    pattern = cv2.resize(rng.random(tuple(cells), np.float32), mask.shape, interpolation=cv2.INTER_CUBIC)
    depth = cv2.distanceTransform(mask.astype(np.uint8), cv2.DIST_L2, 3)
    shading = 1 - rng.uniform(0, 0.5) * (1 - depth / depth.max()) ** 2
    return ((first_color + pattern[..., None] * (second_color - first_color)) * shading[..., None]).clip(
        0, 255
    )


def _sample_color(rng: np.random.Generator) -> np.ndarray:
    """Return an RGB color, usually of low saturation like stone, wood and metal."""
    saturated = rng.uniform(0, 255, 3)
    gray = rng.uniform(15, 245)
    return gray + rng.random() * (saturated - gray)
