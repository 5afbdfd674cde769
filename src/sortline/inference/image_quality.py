"""Brightness, contrast and sharpness of an image, and their range in the training images.

Each image is also measured without its items, so that an empty belt lies within the range.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np

from sortline.io import images
from sortline.ops.boxes import rasterize_boxes
from sortline.ops.sampling import sample_evenly
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.system.parallel import map_with_progress

ImageQualityAlarm = Literal["dark", "bright", "blurred"]

MAX_SAMPLE_IMAGES = 100
MAX_MEASURED_SIZE_PX = 768  # at the proposal network's scale; a larger image is center-cropped
FINE_KERNEL = np.ones((3, 3), np.uint8)
COARSE_KERNEL = np.ones((9, 9), np.uint8)
ITEM_MARGIN_FRACTION = 0.25  # of an item's size, for its shadow
MIN_BACKGROUND_FRACTION = 0.1
MIN_EDGE_STRENGTH = 16  # gray levels; a weaker edge may be noise, which a video codec removes
OUTLIER_PERCENT = 3
SATURATION_LEVEL = 254
STRONG_EDGE_FRACTION = (
    0.5  # of the median edge; a weaker one may be a stain or a shadow, which is never sharp
)
# An image raises an alarm below these fractions of the range's brightness, contrast or sharpness.
MIN_BRIGHTNESS_FRACTION = 0.75
MIN_CONTRAST_FRACTION = 0.6
MIN_SHARPNESS_FRACTION = 0.75


class ImageQuality(NamedTuple):
    """Gray levels are from 0 to 255."""

    shadows: float  # the 10th percentile of the gray levels
    median: float
    highlights: float  # the 99th percentile
    texture: float  # the median of the morphological gradient (the range of gray levels) within 9 px
    contrast: float  # its 90th percentile
    edge: float  # its 99.5th percentile
    sharpness: float  # the same percentile within 3 px, as a fraction of `edge`


def measure_image_quality(
    image: np.ndarray, factor: float, items: np.ndarray | None = None
) -> list[ImageQuality]:
    """Measure `image` at the proposal network's scale `factor`, then its background outside (N, 4) `items`.

    The second result is omitted if there are no items or too little background.
    """
    factor = min(factor, 1)
    corner = np.maximum(np.array(image.shape[1::-1]) - round(MAX_MEASURED_SIZE_PX / factor), 0) // 2
    left, top = corner
    center_crop = image[top : image.shape[0] - top, left : image.shape[1] - left]
    size = (max(1, round(length * factor)) for length in center_crop.shape[1::-1])
    gray = images.resize_image(cv2.cvtColor(center_crop, cv2.COLOR_RGB2GRAY), *size)
    fine, coarse = (
        cv2.morphologyEx(gray, cv2.MORPH_GRADIENT, kernel) for kernel in (FINE_KERNEL, COARSE_KERNEL)
    )
    # Both gradients must be equally wide at an edge, or their percentiles differ on a nearly empty belt.
    planes = [gray, cv2.dilate(fine, COARSE_KERNEL[2:, 2:]), coarse]
    qualities = [_compute_image_quality(*(plane[::3, ::3] for plane in planes))]
    if items is not None and len(items):
        background_mask = ~rasterize_boxes(
            (items - np.tile(corner, 2)) * factor, gray.shape, ITEM_MARGIN_FRACTION, len(COARSE_KERNEL) // 2
        )
        if background_mask.mean() >= MIN_BACKGROUND_FRACTION:
            qualities.append(_compute_image_quality(*(plane[background_mask] for plane in planes)))
    return qualities


def _compute_image_quality(gray: np.ndarray, fine: np.ndarray, coarse: np.ndarray) -> ImageQuality:
    texture, contrast, edge = _compute_percentiles(coarse, 50, 90, 99.5)
    (fine_edge,) = _compute_percentiles(fine, 99.5)
    shadows, median, highlights = _compute_percentiles(gray, 10, 50, 99)
    return ImageQuality(shadows, median, highlights, texture, contrast, edge, fine_edge / max(edge, 1))


def _compute_percentiles(levels: np.ndarray, *percents: float) -> list[float]:
    cumulative = np.bincount(levels.ravel()).cumsum()
    return list(map(float, cumulative.searchsorted(np.array(percents) / 100 * levels.size)))


@dataclass(frozen=True)
class ImageQualityRange:
    size: list[int]  # the most common image width and height
    darkest: list[float]  # shadows, median and highlights
    brightest: list[float]
    least_contrasts: list[float]  # texture and contrast
    strong_edge: float
    least_sharpness: float  # at strong edges

    @classmethod
    def from_measurements(
        cls, measurements: Sequence[Sequence[ImageQuality]], size: Sequence[int]
    ) -> ImageQualityRange:
        """Fit the range to `measurements`, the result of `measure_image_quality` for each image."""
        qualities = [quality for image_qualities in measurements for quality in image_qualities]
        levels = np.array([quality[:3] for quality in qualities])
        strong_edge = max(
            MIN_EDGE_STRENGTH,
            STRONG_EDGE_FRACTION
            * statistics.median(image_qualities[0].edge for image_qualities in measurements),
        )
        return cls(
            list(size),
            _compute_robust_minimum(levels),
            np.negative(_compute_robust_minimum(-levels)).tolist(),
            _compute_robust_minimum([(quality.texture, quality.contrast) for quality in qualities]),
            strong_edge,
            _compute_robust_minimum(
                [quality.sharpness for quality in qualities if quality.edge >= strong_edge] or [0]
            ),
        )

    def find_alarm(self, quality: ImageQuality) -> ImageQualityAlarm | None:
        """Return the alarm that `quality` raises, or None.

        A change of illumination shifts all three levels, while passing items leave at least one unchanged.
        """
        _, dark_median, dark_highlights = MIN_BRIGHTNESS_FRACTION * np.array(self.darkest)
        if quality.median < dark_median and quality.highlights < dark_highlights:
            return "dark"
        shadows, median, highlights = (
            max(level, min(level / MIN_BRIGHTNESS_FRACTION, SATURATION_LEVEL)) for level in self.brightest
        )
        is_bright = quality.median > median and quality.highlights >= highlights
        if is_bright and quality.shadows > (shadows + self.brightest[0]) / 2:
            return "bright"
        brightness_ratio = min(1, (quality.median + 1) / (self.darkest[1] + 1))
        has_low_contrast = any(
            minimum >= MIN_EDGE_STRENGTH and value < MIN_CONTRAST_FRACTION * brightness_ratio * minimum
            for value, minimum in zip((quality.texture, quality.contrast), self.least_contrasts, strict=True)
        )
        has_low_sharpness = (
            quality.edge >= self.strong_edge
            and quality.sharpness < MIN_SHARPNESS_FRACTION * self.least_sharpness
        )
        return "blurred" if has_low_contrast or has_low_sharpness else None


def _compute_robust_minimum(values: Any) -> Any:
    """Compute the minimum along axis 0, excluding outliers."""
    return np.percentile(values, OUTLIER_PERCENT, axis=0).round(3).tolist()


def fit_image_quality_range(train: Dataset, sizing: images.ResizeConfig) -> ImageQualityRange | None:
    """Fit the range to the frames in `train`. Return None without any, as with single-object images only."""
    if not train:
        return None

    def measure_record(record: ImageRecord) -> list[ImageQuality]:
        return measure_image_quality(
            train.load_image(record),
            sizing.compute_scale_factor(record.width, record.height),
            record.objects.xyxy,
        )

    records = sample_evenly(train, MAX_SAMPLE_IMAGES)
    measurements = map_with_progress(measure_record, records, "Measuring the picture", buffer_size=16)
    size = statistics.mode((record.width, record.height) for record in records)
    return ImageQualityRange.from_measurements(list(measurements), size)
