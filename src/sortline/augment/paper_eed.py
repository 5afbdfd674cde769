"""The explosive enhancement dataset as the walnut paper makes it (WT-YOLOM, section 2.2)."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sortline.augment.cutouts import crop_isolated_objects
from sortline.augment.scene import DetectionSample, ObjectOrigin
from sortline.io import images
from sortline.ops.boxes import clip_boxes
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections

SCENE_SIZE_PX = 640
OBJECTS_PER_SCENE = 10
BACKGROUND_GRAY = 128
MAX_CROPS_PER_CLASS = 2000
MAX_POSITION_ATTEMPTS = 500


class BoxCrop(NamedTuple):
    image: np.ndarray
    label: Detections
    origin: ObjectOrigin


def extract_box_crops(train: Dataset, sizing: images.ResizeConfig) -> list[BoxCrop]:
    """Crop the box of each isolated object, with its image resized to 640 px."""

    def extract_from_image(image: np.ndarray, record: ImageRecord, indices: list[int]) -> list[BoxCrop]:
        scaled, factors = (
            sizing.resize_image(image) if sizing.scale else images.resize_to_long_side(image, SCENE_SIZE_PX)
        )
        boxes = (record.objects.xyxy[indices] * factors).round().astype(int).tolist()
        return [
            BoxCrop(scaled[top:bottom, left:right].copy(), record.objects[[index]], (record.path, index))
            for index, (left, top, right, bottom) in zip(indices, boxes, strict=True)
            if right > left and bottom > top
        ]

    return list(crop_isolated_objects(train, extract_from_image, MAX_CROPS_PER_CLASS))


def generate_paper_scene(crops: Sequence[BoxCrop], rng: np.random.Generator) -> DetectionSample:
    selected = [
        crops[index]
        for index in rng.choice(len(crops), OBJECTS_PER_SCENE, replace=len(crops) < OBJECTS_PER_SCENE)
    ]
    diagonals = [float(np.hypot(*crop.image.shape[:2])) for crop in selected]
    # The border lets a crop that extends past the image be pasted without clipping.
    canvas = np.full((3 * SCENE_SIZE_PX, 3 * SCENE_SIZE_PX, 3), BACKGROUND_GRAY, np.uint8)
    boxes = []
    for crop, point in zip(
        selected, _sample_centers(max(diagonals) / 2, min(diagonals) / 2, rng), strict=False
    ):
        height, width = crop.image.shape[:2]
        left, top = point - [width // 2, height // 2]
        canvas[
            SCENE_SIZE_PX + top : SCENE_SIZE_PX + top + height,
            SCENE_SIZE_PX + left : SCENE_SIZE_PX + left + width,
        ] = crop.image
        boxes.append((left, top, left + width, top + height))
    labels = Detections.merge([crop.label for crop in selected[: len(boxes)]])
    objects = Detections.from_arrays(
        clip_boxes(np.array(boxes), SCENE_SIZE_PX, SCENE_SIZE_PX), labels.class_id, angle=labels.angle
    )
    return DetectionSample(
        canvas[SCENE_SIZE_PX:-SCENE_SIZE_PX, SCENE_SIZE_PX:-SCENE_SIZE_PX],
        objects,
        [crop.origin for crop in selected[: len(boxes)]],
    )


def _sample_centers(min_distance: float, margin: float, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield random centers over `min_distance` pixels apart. Large objects may get fewer than ten."""
    inset = min(int(np.ceil(margin)), SCENE_SIZE_PX // 2)
    centers = np.empty((0, 2))
    for point in rng.integers(inset, SCENE_SIZE_PX - inset + 1, (MAX_POSITION_ATTEMPTS, 2)):
        if (np.linalg.norm(centers - point, axis=1) > min_distance).all():
            centers = np.vstack([centers, point])
            yield point
