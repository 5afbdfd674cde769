"""Background images of the empty belt: the user's own, or training images with every object inpainted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import cv2
import numpy as np

from sortline.errors import SortlineError
from sortline.io import images
from sortline.io.source import DataSource
from sortline.ops.boxes import box_area, rasterize_boxes
from sortline.ops.sampling import sample_evenly
from sortline.structures.dataset import Dataset
from sortline.structures.detections import Detections
from sortline.system.parallel import map_with_progress

MAX_BACKGROUNDS = 24
MAX_BACKGROUND_SIZE_PX = 1024
FILL_IMAGE_COUNT = 4  # other images tried as a source for inpainting
SAME_VIEW_TOLERANCE = 30  # gray levels
COLOR_BIN_COUNT = 32
OBJECT_COLOR_THRESHOLD = 0.55
MIN_BLOB_AREA_FRACTION = 0.15  # of a small object's area

type ClassColors = Sequence[Sequence[np.ndarray]]  # per class, the (N, 3) RGB pixels of each cutout


@dataclass(frozen=True)
class BackgroundImage:
    source_path: str
    png: bytes  # at the model's scale

    STORED_NAMES: ClassVar = {"source_path": "photo"}


def compute_background_brightness(image: np.ndarray, objects: Detections) -> float:
    """Compute the median brightness (0 to 255) of `image` outside all boxes."""
    stride = max(image.shape[:2]) // 64 + 1
    sampled = image[::stride, ::stride]
    background = sampled[~rasterize_boxes(objects.xyxy / stride, sampled.shape)]
    return float(np.median((background if len(background) else sampled).mean(axis=-1)))


def load_backgrounds(
    source: DataSource,
    sizing: images.ResizeConfig,
    object_colors: ClassColors,
    white_level: float | None = None,
) -> list[BackgroundImage]:
    """Load the user's images of the empty belt, with any stray objects inpainted."""
    paths = sample_evenly(source.list_image_paths("Correct eed.backgrounds in params.yaml."), MAX_BACKGROUNDS)

    def read_background(path: str) -> np.ndarray:
        try:
            image = images.decode_image(source.read_bytes(path), white_level)
        except images.FileReadError as error:
            raise SortlineError(
                f"{source.directory / path}: {error}. Move it out of eed.backgrounds."
            ) from None
        return sizing.resize_image(image)[0][:MAX_BACKGROUND_SIZE_PX, :MAX_BACKGROUND_SIZE_PX]

    belt_images = list(map_with_progress(read_background, paths, "Reading backgrounds"))
    return _remove_objects(
        paths, belt_images, [np.zeros(image.shape[:2], bool) for image in belt_images], object_colors
    )


def extract_backgrounds(
    train: Dataset, sizing: images.ResizeConfig, object_colors: ClassColors
) -> list[BackgroundImage]:
    """Return the least crowded images of `train`, with their objects inpainted."""
    by_coverage = sorted(
        train, key=lambda record: box_area(record.objects.xyxy).sum() / (record.width * record.height)
    )
    least_crowded = by_coverage[: max(MAX_BACKGROUNDS, len(by_coverage) // 2)]
    selected = sample_evenly(least_crowded, MAX_BACKGROUNDS)
    belt_images, holes = [], []
    for record in selected:
        image, factors = sizing.resize_image(train.load_image(record))
        belt_images.append(image[:MAX_BACKGROUND_SIZE_PX, :MAX_BACKGROUND_SIZE_PX])
        holes.append(rasterize_boxes(record.objects.xyxy * factors, belt_images[-1].shape, 0.15))
    return _remove_objects([record.path for record in selected], belt_images, holes, object_colors)


def _remove_objects(
    paths: Sequence[str],
    belt_images: Sequence[np.ndarray],
    holes: Sequence[np.ndarray],
    object_colors: ClassColors,
) -> list[BackgroundImage]:
    """Inpaint the boolean masks `holes`, and the unlabeled objects that match `object_colors`."""
    belt_colors = np.concatenate([image[~hole] for image, hole in zip(belt_images, holes, strict=True)])
    if not len(belt_colors):
        return []
    object_histogram = np.max(
        [_compute_color_histogram(np.concatenate(cutouts)) for cutouts in object_colors], axis=0
    )
    probability = (
        object_histogram / (object_histogram + _compute_color_histogram(belt_colors) + 1e-9)
    ).astype(np.float32)
    areas = [len(colors) for cutouts in object_colors for colors in cutouts]
    min_area = MIN_BLOB_AREA_FRACTION * np.percentile(areas, 10)
    holes = [
        hole | _find_object_colored_blobs(image, probability, min_area)
        for image, hole in zip(belt_images, holes, strict=True)
    ]
    return [
        BackgroundImage(path, images.encode_png(_inpaint_holes(index, belt_images, holes)))
        for index, path in enumerate(paths)
        if not holes[index].all()
    ]


def _quantize_colors(colors: np.ndarray) -> np.ndarray:
    return (colors // (256 // COLOR_BIN_COUNT)).astype(int) @ [COLOR_BIN_COUNT**2, COLOR_BIN_COUNT, 1]


def _compute_color_histogram(colors: np.ndarray) -> np.ndarray:
    return np.bincount(_quantize_colors(colors), minlength=COLOR_BIN_COUNT**3) / len(colors)


def _find_object_colored_blobs(image: np.ndarray, probability: np.ndarray, min_area: float) -> np.ndarray:
    """Return a mask by histogram back-projection. `probability` is P(object) for each color bin."""
    is_object = cv2.blur(probability[_quantize_colors(image)], (3, 3)) > OBJECT_COLOR_THRESHOLD
    _, blob_ids, stats, _ = cv2.connectedComponentsWithStats(is_object.astype(np.uint8))
    is_large_blob = is_object & (stats[blob_ids, cv2.CC_STAT_AREA] >= min_area)
    return cv2.dilate(is_large_blob.astype(np.uint8), np.ones((9, 9), np.uint8)) > 0


def _inpaint_holes(index: int, belt_images: Sequence[np.ndarray], holes: Sequence[np.ndarray]) -> np.ndarray:
    """Fill the holes of image `index` from other images of the fixed camera, and the rest by blurring."""
    image = belt_images[index].astype(np.float32)
    hole = holes[index].copy()
    for offset in range(1, FILL_IMAGE_COUNT + 1):
        other_index = (index + offset) % len(belt_images)
        if belt_images[other_index].shape != image.shape:
            continue
        belt_in_both = ~holes[index] & ~holes[other_index]
        if not belt_in_both.any():
            continue
        difference = image[belt_in_both][::16] - belt_images[other_index][belt_in_both][::16]
        color_shift = np.median(difference, axis=0)
        if np.percentile(np.abs(difference - color_shift), 90) < SAME_VIEW_TOLERANCE:
            filled = hole & ~holes[other_index]
            image[filled] = belt_images[other_index][filled] + color_shift
            hole = hole & ~filled
    kernel_size = 9
    while hole.any():
        weight = cv2.blur((~hole).astype(np.float32), (kernel_size, kernel_size))
        filled = hole & (weight > (0.1 if kernel_size < max(hole.shape) else 1e-9))
        blurred = cv2.blur(image * ~hole[..., None], (kernel_size, kernel_size))
        image[filled] = blurred[filled] / weight[filled, None]
        hole = hole & ~filled
        kernel_size = 2 * kernel_size - 1
    return image.clip(0, 255).astype(np.uint8)
