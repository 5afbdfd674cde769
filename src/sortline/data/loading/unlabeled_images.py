"""Distinguishing images that have not been annotated yet from images of the empty belt.

Most tools export both as an image with no objects. The labeled images give color histograms of objects and
background, and an image with a region of object colors is not empty (histogram backprojection).
"""

from collections.abc import Sequence

import cv2
import numpy as np

from sortline.io import images
from sortline.ops.boxes import box_sizes, rasterize_boxes
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.system.parallel import map_with_progress

# Fewer unannotated images than this cannot train a model to treat objects as background.
MIN_IMAGE_COUNT, MIN_IMAGE_FRACTION = 3, 0.05
MAX_SAMPLE_COUNT = 32
OBJECT_SIZE_PX = 16  # images are resized so that the median object has this size
COLOR_BIN_COUNT = 16
MAX_BRIGHTNESS_GAIN = 1.25  # a brightness difference up to this factor is attributed to the lighting


def find_unfinished_images(dataset: Dataset, empty_records: Sequence[ImageRecord]) -> list[ImageRecord]:
    """Return those `empty_records` that appear to contain objects, or [] if too few do to affect training."""
    labeled_records = [
        record for record in dataset if len(record.objects) and not record.is_from_class_directory
    ]
    min_count = max(MIN_IMAGE_COUNT, MIN_IMAGE_FRACTION * (len(labeled_records) + len(empty_records)))
    if not labeled_records or len(empty_records) < min_count:
        return []
    model = _ColorHistogramModel(dataset, _sample_records(labeled_records))
    # Check a sample first, to avoid decoding thousands of images that really are empty.
    if not any(map(model.has_objects, _sample_records(empty_records))):
        return []
    has_objects_flags = map_with_progress(model.has_objects, empty_records, "Checking photos with no objects")
    unfinished_records = [
        record for record, has_objects in zip(empty_records, has_objects_flags, strict=True) if has_objects
    ]
    return unfinished_records if len(unfinished_records) >= MIN_IMAGE_COUNT else []


def _sample_records(records: Sequence[ImageRecord]) -> Sequence[ImageRecord]:
    return records[:: len(records) // MAX_SAMPLE_COUNT + 1]


def _smooth_histogram(histogram: np.ndarray) -> np.ndarray:
    """Smooth the flattened RGB `histogram` across adjacent bins, to tolerate small changes in lighting."""
    bin_distance = np.abs(np.subtract.outer(*[np.arange(COLOR_BIN_COUNT)] * 2))
    kernel = (bin_distance == 0) * 0.6 + (bin_distance == 1) * 0.2
    cube = histogram.reshape((COLOR_BIN_COUNT,) * 3)
    return np.einsum("rgb,ir,jg,kb->ijk", cube, kernel, kernel, kernel, optimize=True).ravel()


class _ColorHistogramModel:
    def __init__(self, dataset: Dataset, labeled_records: Sequence[ImageRecord]) -> None:
        self._dataset = dataset
        self._median_brightness = np.median([record.brightness for record in labeled_records])
        relative_sizes = [
            box_sizes(record.objects.xyxy).mean(axis=1) / max(record.width, record.height)
            for record in labeled_records
        ]
        self._image_size = round(
            np.clip(OBJECT_SIZE_PX / np.median(np.concatenate(relative_sizes)), 64, 1024)
        )
        examples = []
        counts = np.zeros((2, COLOR_BIN_COUNT**3))
        for record in labeled_records:
            color_indices = self._quantize_colors(record)
            labels = record.objects.transform(max(color_indices.shape) / max(record.width, record.height), 0)
            inside = rasterize_boxes(labels.xyxy, color_indices.shape)
            outside = ~rasterize_boxes(labels.xyxy, color_indices.shape, padding_px=OBJECT_SIZE_PX // 4)
            counts += [
                np.bincount(color_indices[mask], minlength=COLOR_BIN_COUNT**3) for mask in (inside, outside)
            ]
            examples.append((color_indices, inside, outside))
        foreground, background = (_smooth_histogram(row / max(row.sum(), 1)) for row in counts)
        # From -1 for a color of only the background to 1 for a color of only objects; 0 if never observed.
        color_scores = (foreground - background) / (foreground + background + 1e-5)
        self._color_scores = color_scores.astype(np.float32)
        peaks = []
        for color_indices, inside, outside in examples:
            scores = self._compute_score_map(color_indices)
            peaks.append([scores[mask].max(initial=-1) for mask in (inside, outside)])
        self._threshold = np.median(peaks, axis=0).mean()

    def has_objects(self, record: ImageRecord) -> bool:
        return bool(self._compute_score_map(self._quantize_colors(record)).max() >= self._threshold)

    def _quantize_colors(self, record: ImageRecord) -> np.ndarray:
        """Return the histogram bin index of each pixel of the resized image, with shape (height, width)."""
        resized, _ = images.resize_to_long_side(self._dataset.load_image(record), self._image_size)
        gain = np.clip(
            self._median_brightness / max(record.brightness, 1), 1 / MAX_BRIGHTNESS_GAIN, MAX_BRIGHTNESS_GAIN
        )
        bin_indices = cv2.convertScaleAbs(resized, alpha=gain).astype(np.int32) * COLOR_BIN_COUNT // 256
        return bin_indices @ np.array([COLOR_BIN_COUNT**2, COLOR_BIN_COUNT, 1], np.int32)

    def _compute_score_map(self, color_indices: np.ndarray) -> np.ndarray:
        return cv2.blur(self._color_scores[color_indices], (OBJECT_SIZE_PX // 2,) * 2)
