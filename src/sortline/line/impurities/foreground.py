"""Background subtraction: segmentation of the pixels that are not belt, shadow or a tracked item."""

import math
from collections.abc import Sequence
from itertools import compress

import cv2
import numpy as np

from sortline.line.impurities.settings import ImpuritySettings
from sortline.ops.boxes import rasterize_boxes

# Log-opponent color space (brightness and two color differences): an illumination change only offsets brightness.
LOG_LUT = np.log(np.arange(256, dtype=np.float32) + 12)  # the offset suppresses color noise in dark pixels
OPPONENT_COLOR_MATRIX = np.array([[1 / 3, 1 / 3, 1 / 3], [1, -1, 0], [0.5, 0.5, -1]], np.float32)
# Lower bound of the background's standard deviation, per channel.
MIN_DEVIATION = np.array([0.03, 0.02, 0.02], np.float32)
BACKGROUND_LEARNING_RATE = 0.04
ITEM_MARGIN_FRACTION = 0.05  # of an item's size
SHADOW_MARGIN_FRACTION = 0.25  # of an item's size
SHARP_EDGE_THRESHOLD = 0.18
BACKGROUND_GRADIENT = 0.6  # the gradient of the bare belt, in standard deviations
SAMPLE_PIXEL_COUNT = 1500
MAX_CONTOUR_COUNT = 100
MORPHOLOGY_KERNEL = np.ones((3, 3), np.uint8)


class BackgroundSubtractor:
    """Models the background as a running mean of each uncovered pixel. The belt's texture scales the threshold."""

    def __init__(self, settings: ImpuritySettings, belt_mask: np.ndarray) -> None:
        self._settings = settings
        self._belt_mask = belt_mask
        self._static_frame_counts = np.zeros(belt_mask.shape, np.uint16)
        self._frame_count = 0

    def segment_foreground(
        self, image: np.ndarray, item_boxes: np.ndarray, max_static_frames: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Update the background model with `image`, and segment its foreground.

        Args:
            image: RGB uint8 array of shape (height, width, 3).
            item_boxes: (N, 4) `xyxy` boxes to exclude, in pixels of `image`.
            max_static_frames: Frame count after which static foreground becomes background.

        Returns:
            The uint8 mask (0 or 255) and the contrast in standard deviations, both of shape (height, width).
        """
        settings = self._settings
        valid_mask = self._belt_mask * ~rasterize_boxes(
            item_boxes, self._belt_mask.shape, ITEM_MARGIN_FRACTION, 1
        )
        frame = cv2.transform(cv2.LUT(image, LOG_LUT), OPPONENT_COLOR_MATRIX)
        if not self._frame_count or not settings.is_step_enabled("background"):
            median_image = np.full_like(frame, _compute_median_and_deviation(frame, valid_mask)[0])
            self._background = (
                cv2.copyTo(frame, valid_mask, median_image)
                if settings.is_step_enabled("background")
                else median_image
            )
        residual = cv2.subtract(frame, self._background)
        gain, deviation = _compute_median_and_deviation(residual, valid_mask)
        brightness, color = _compute_contrasts(residual, gain, deviation)
        fused = fine = cv2.magnitude(brightness, color)
        if settings.is_step_enabled("fusion"):
            downsampled = cv2.pyrDown(residual)
            coarse = cv2.magnitude(
                *_compute_contrasts(
                    downsampled, *_compute_median_and_deviation(downsampled, valid_mask[::2, ::2])
                )
            )
            fused = cv2.addWeighted(
                cv2.resize(coarse, fine.shape[::-1]), settings.coarse_weight, fine, settings.fine_weight, 0
            )
        mask = _apply_threshold(fused, settings.threshold) & valid_mask
        if settings.is_step_enabled("shadows"):
            max_shadow_contrast = -math.log(1 - settings.shadow) / deviation[0]
            non_shadow_mask = _apply_threshold(
                cv2.absdiff(brightness, 0), max_shadow_contrast
            ) | _apply_threshold(color, settings.threshold)
            mask = mask & non_shadow_mask | _select_sharp_regions(
                mask * ~rasterize_boxes(item_boxes, mask.shape, SHADOW_MARGIN_FRACTION, 1),
                non_shadow_mask,
                fine,
            )
        if settings.is_step_enabled("morphology"):
            mask = cv2.morphologyEx(
                cv2.morphologyEx(mask, cv2.MORPH_CLOSE, MORPHOLOGY_KERNEL), cv2.MORPH_OPEN, MORPHOLOGY_KERNEL
            )
        frame = cv2.subtract(frame, (*gain.tolist(), 0))
        if settings.is_step_enabled("background"):
            self._remove_ghosts(frame, mask, valid_mask)
        self._update_background(frame, cv2.dilate(mask, MORPHOLOGY_KERNEL), valid_mask, max_static_frames)
        return mask, fine

    def _remove_ghosts(self, frame: np.ndarray, mask: np.ndarray, valid_mask: np.ndarray) -> None:
        """Remove ghosts in place: regions that an object has left, whose edge is only in the background model."""
        contours = find_largest_contours(mask)
        is_ghost = _compute_edge_gradients(self._background, contours) > 2 * _compute_edge_gradients(
            frame, contours
        )
        for contour in compress(contours, is_ghost):
            window, contour_mask = _compute_contour_mask(contour, mask)
            mask[window][contour_mask > 0] = 0
            reset_mask = (cv2.dilate(contour_mask, MORPHOLOGY_KERNEL, iterations=2) & valid_mask[window]) > 0
            self._background[window][reset_mask] = frame[window][reset_mask]

    def _update_background(
        self, frame: np.ndarray, foreground_mask: np.ndarray, valid_mask: np.ndarray, max_static_frames: int
    ) -> None:
        self._frame_count += 1
        cv2.accumulateWeighted(
            frame,
            self._background,
            max(BACKGROUND_LEARNING_RATE, 1 / (self._frame_count + 1)),
            valid_mask & ~foreground_mask,
        )
        self._static_frame_counts = (self._static_frame_counts + 1) * (foreground_mask > 0)
        cv2.copyTo(frame, _apply_threshold(self._static_frame_counts, max_static_frames), self._background)


def _apply_threshold(values: np.ndarray, threshold: float) -> np.ndarray:
    return np.asarray(cv2.compare(values, float(threshold), cv2.CMP_GT))


def _compute_median_and_deviation(
    values: np.ndarray, valid_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's median and robust (IQR-based) standard deviation, over a sample of `valid_mask`."""
    stride = max(1, int(math.sqrt(valid_mask.size / SAMPLE_PIXEL_COUNT)))
    sample = values[::stride, ::stride][valid_mask[::stride, ::stride] > 0]
    if not len(sample):
        return np.zeros(3, np.float32), MIN_DEVIATION
    lower_quartile, median, upper_quartile = np.sort(sample.T)[
        :, [len(sample) // 4, len(sample) // 2, 3 * len(sample) // 4]
    ].T
    return median, np.maximum((upper_quartile - lower_quartile) / 1.35, MIN_DEVIATION)


def _compute_contrasts(
    residual: np.ndarray, gain: np.ndarray, deviation: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the signed brightness contrast and the color distance, in standard deviations."""
    brightness, *color = cv2.split(
        cv2.transform(residual, np.column_stack([np.diag(1 / deviation), -gain / deviation]))
    )
    return brightness, cv2.magnitude(*color)


def _compute_contour_mask(contour: np.ndarray, image: np.ndarray) -> tuple[tuple[slice, slice], np.ndarray]:
    """Return the slices of `image` around `contour`, padded by 2 px, and the contour's mask within them."""
    left, top, width, height = cv2.boundingRect(contour)
    x = max(left - 2, 0)
    y = max(top - 2, 0)
    window = np.s_[y : top + height + 2, x : left + width + 2]
    return window, cv2.fillPoly(np.zeros(image[window].shape, np.uint8), [contour], 1, offset=(-x, -y))


def _compute_edge_gradients(image: np.ndarray, contours: Sequence[np.ndarray]) -> np.ndarray:
    """Return the (N,) mean gradient along each contour. Vectorized, because a noisy belt has 100 contours."""
    if not contours:
        return np.zeros(0)
    height, width = image.shape[:2]
    x, y = np.concatenate(contours)[:, 0].T
    offsets = np.array([[-1], [0], [1]])
    neighbor_indices = width * (y + offsets).clip(0, height - 1)[:, None] + (x + offsets).clip(0, width - 1)
    values = image.reshape(height * width, -1).take(neighbor_indices.reshape(9, -1), axis=0)
    lengths = np.array(list(map(len, contours)))
    sums = np.add.reduceat(np.ptp(values, axis=0), lengths.cumsum() - lengths)
    return np.asarray(sums.mean(axis=1) / lengths / 2)


def compute_edge_sharpness(contrast: np.ndarray, contours: Sequence[np.ndarray]) -> np.ndarray:
    """Return each contour's edge gradient divided by its mean contrast, as (N,): high for objects, low for stains."""
    means = [
        cv2.mean(contrast[window], contour_mask)[0]
        for window, contour_mask in (_compute_contour_mask(contour, contrast) for contour in contours)
    ]
    return np.asarray(
        (_compute_edge_gradients(contrast, contours) - BACKGROUND_GRADIENT) / (np.array(means) + 1e-9)
    )


def find_largest_contours(mask: np.ndarray) -> list[np.ndarray]:
    """Return up to `MAX_CONTOUR_COUNT` external contours of `mask`, longest first, without approximation."""
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    return sorted((contour for contour in contours if len(contour) > 3), key=len, reverse=True)[
        :MAX_CONTOUR_COUNT
    ]


def _select_sharp_regions(mask: np.ndarray, non_shadow_mask: np.ndarray, contrast: np.ndarray) -> np.ndarray:
    """Return the mask of brightness-only regions with a sharp edge. Those with a soft edge are shadows."""
    non_shadow_foreground = non_shadow_mask & mask
    shadow_like_contours = []
    for contour in find_largest_contours(mask):
        left, top, width, height = cv2.boundingRect(contour)
        window = np.s_[top : top + height, left : left + width]
        if 2 * cv2.countNonZero(non_shadow_foreground[window]) < cv2.countNonZero(mask[window]):
            shadow_like_contours.append(contour)
    sharp_contours = list(
        compress(
            shadow_like_contours,
            compute_edge_sharpness(contrast, shadow_like_contours) > SHARP_EDGE_THRESHOLD,
        )
    )
    return np.asarray(cv2.fillPoly(np.zeros_like(mask), sharp_contours, 255) & mask)
