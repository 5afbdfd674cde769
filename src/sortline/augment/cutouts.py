"""Cutouts: single objects and their shadows, extracted from training images for copy-paste (EED)."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import cv2
import numpy as np

from sortline.augment.backgrounds import compute_background_brightness
from sortline.augment.masks import is_contour_polygon, rasterize_objects, segment_object
from sortline.augment.scene import compute_mask_keypoints, keypoints_to_xyxy
from sortline.io import images
from sortline.ops.boxes import box_coverage, box_sizes
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.system.parallel import map_with_progress

MAX_CUTOUTS_PER_CLASS = 300
MAX_MASKS = 3000
SHADOW_MARGIN_FRACTION = 0.2  # of a box's size; the margin that contains its shadow
GRABCUT_SIZE_PX = 64
MAX_BOX_OVERLAP = 0.3
MIN_SHADOW_BRIGHTNESS = 0.5


@dataclass(frozen=True)
class Cutout:
    """An object to paste. Coordinates are in pixels at the model's scale."""

    class_id: int
    source_path: str  # with `sha256` and `index`, identifies the source object; empty for a distractor
    sha256: str
    index: int
    png: bytes  # RGBA with premultiplied alpha, so a shadow has alpha and no color
    keypoints: list[list[float]]  # x and y; see the `scene` module
    angle: float  # degrees, NaN for none
    padding: float  # the gap that the annotator leaves between the object and its box
    background_brightness: float

    STORED_NAMES: ClassVar = {
        "source_path": "photo",
        "keypoints": "marks",
        "padding": "slack",
        "background_brightness": "light",
    }


def crop_isolated_objects[Crop](
    train: Dataset, extract: Callable[[np.ndarray, ImageRecord, list[int]], list[Crop]], max_per_class: int
) -> Iterator[Crop]:
    """Call `extract(image, record, indices)` on up to `max_per_class` isolated objects per class."""
    candidates: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for image_index, record in enumerate(train):
        for index in np.flatnonzero(_is_isolated(record)).tolist():
            candidates[int(record.objects.class_id[index])].append((image_index, index))
    rng = np.random.default_rng(0)
    selected: dict[int, list[int]] = defaultdict(list)
    for class_candidates in candidates.values():
        for image_index, index in sorted(rng.permutation(class_candidates)[:max_per_class].tolist()):
            selected[image_index].append(index)

    def extract_from_image(image_index: int) -> list[Crop]:
        return extract(train.load_image(train[image_index]), train[image_index], selected[image_index])

    return (
        crop
        for crops in map_with_progress(extract_from_image, sorted(selected), "Cutting objects")
        for crop in crops
    )


def _is_isolated(record: ImageRecord) -> np.ndarray:
    """Return an (N,) mask of the objects that touch no image border and overlap others little."""
    boxes = record.objects.xyxy
    margin = 0.02 * box_sizes(boxes).max(axis=1, initial=0)[:, None] + 1
    inside = (boxes[:, :2] > margin) & (boxes[:, 2:] < [record.width, record.height] - margin)
    overlap = box_coverage(boxes, boxes).sum(axis=1) - 1
    # A polygon separates an object from its neighbors, however much their boxes overlap.
    has_polygon = np.array([bool(polygon) for polygon in record.objects.polygon], bool)
    return inside.all(axis=1) & ~record.objects.ignored & ((overlap < MAX_BOX_OVERLAP) | has_polygon)


def extract_cutouts(train: Dataset, sizing: images.ResizeConfig) -> list[Cutout]:
    def extract_from_image(image: np.ndarray, record: ImageRecord, indices: list[int]) -> list[Cutout]:
        # A plain background is no measure of the illumination.
        brightness = (
            math.nan
            if record.is_from_class_directory
            else compute_background_brightness(image, record.objects)
        )
        scale = sizing.compute_scale_factor(record.width, record.height)
        attempts = [_extract_cutout(image, record, index, scale, brightness) for index in indices]
        return [cutout for cutout in attempts if cutout]

    cutouts = list(
        crop_isolated_objects(
            train, extract_from_image, min(MAX_CUTOUTS_PER_CLASS, math.ceil(MAX_MASKS / len(train.classes)))
        )
    )
    paddings = defaultdict(list)
    for cutout in cutouts:
        paddings[cutout.class_id].append(cutout.padding)
    medians = {class_id: float(np.median(values)) for class_id, values in paddings.items()}
    return [replace(cutout, padding=medians[cutout.class_id]) for cutout in cutouts]


def _extract_cutout(
    image: np.ndarray, record: ImageRecord, index: int, scale: float, brightness: float
) -> Cutout | None:
    box = record.objects.xyxy[index]
    margin = max(3, SHADOW_MARGIN_FRACTION * float(box_sizes(box).mean()))
    left, top, right, bottom = (box + np.array([-1, -1, 1, 1]) * margin).round().astype(int).clip(0).tolist()
    crop = image[top:bottom, left:right]
    nearby_indices = np.flatnonzero(
        box_coverage(np.array([[left, top, right, bottom]]), record.objects.xyxy)[0] > 0
    )
    cutout_size = max(4, round(max(crop.shape[:2]) * scale))
    # A polygon is rasterized at twice the size, for anti-aliasing. GrabCut is slow, so its input is small.
    has_contour = is_contour_polygon(record.objects.polygon[index])
    mask_patch, factors = images.resize_to_long_side(
        crop, 2 * cutout_size if has_contour else GRABCUT_SIZE_PX
    )
    objects = record.objects[nearby_indices].transform(factors[:2], -np.array([left, top]) * factors[:2])
    target = objects[nearby_indices == index]
    neighbors = objects[nearby_indices != index]
    mask = segment_object(mask_patch, target, neighbors)
    if mask is None:
        return None
    edge_points = np.argwhere(mask)[:, None, ::-1] + np.array([[0.5, 0], [0.5, 1], [0, 0.5], [1, 0.5]])
    keypoints = compute_mask_keypoints(np.reshape(target.polygon[0] or edge_points, (-1, 2)), mask)
    padding = float((box_sizes(target.xyxy[0]) - box_sizes(keypoints_to_xyxy(keypoints))).mean()) / 2
    shadow = _estimate_shadow(mask_patch, mask, rasterize_objects(neighbors, mask_patch.shape, 1.2))
    patch, _ = images.resize_to_long_side(crop, cutout_size)
    height, width = patch.shape[:2]
    object_alpha = images.resize_image(mask / np.float32(255), width, height)
    shadow = images.resize_image(shadow, width, height)
    rgba = np.dstack([patch * object_alpha[..., None], 255 * (object_alpha + (1 - object_alpha) * shadow)])
    to_model_scale = np.array([width, height]) / mask_patch.shape[1::-1]
    return Cutout(
        int(target.class_id[0]),
        record.path,
        record.sha256,
        index,
        images.encode_png(rgba.round().astype(np.uint8)),
        (keypoints * to_model_scale).round(2).tolist(),
        float(target.angle[0]),
        padding * float(to_model_scale.mean()),
        brightness,
    )


def _estimate_shadow(patch: np.ndarray, mask: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Return the relative darkening of each background pixel, attenuated with distance from `mask`."""
    gray = cv2.cvtColor(patch, cv2.COLOR_RGB2GRAY).astype(np.float32)
    distance = cv2.distanceTransform(255 - mask, cv2.DIST_L2, 3) / (
        SHADOW_MARGIN_FRACTION * max(mask.shape) / (1 + 2 * SHADOW_MARGIN_FRACTION)
    )
    background = (mask == 0) & (neighbors == 0)
    far_background = background & (distance > 0.6)
    if not far_background.any():
        return np.zeros_like(gray)
    darkening = (1 - (gray + 8) / (np.median(gray[far_background]) + 8)).clip(
        0, 1 - MIN_SHADOW_BRIGHTNESS
    ) * background
    return np.asarray(
        cv2.GaussianBlur(darkening, (0, 0), max(mask.shape) / 80) * (1 - distance**2).clip(0), np.float32
    )
