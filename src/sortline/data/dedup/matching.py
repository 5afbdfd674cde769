"""Pairwise image matching: whether two images show the same objects, from their pixels and boxes.

On a sorting line most pixels are belt, so full images always look alike. Images are therefore correlated only
inside their boxes, after background subtraction.
"""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from sortline.data.loading.image_stats import THUMBNAIL_SIZE_PX, ImageStats, get_thumbnails
from sortline.ops.boxes import box_centers, box_sizes
from sortline.structures.dataset import ImageRecord

# The fewer boxes match, the higher the required correlation. benchmarks/accuracy/near_duplicates.py evaluates these
# thresholds.
COPY_CORRELATION_THRESHOLD = 0.85
OVERLAP_CORRELATION_THRESHOLD = 0.75
DRIFT_CORRELATION_THRESHOLD, MIN_DRIFT_MATCH_FRACTION = 0.6, 0.7
MIN_MATCHED_OBJECT_COUNT = 3
MAX_COMPARED_OBJECT_COUNT, MAX_SHIFT_CANDIDATE_COUNT = 40, 300
BACKGROUND_SAMPLE_SIZE, MIN_BACKGROUND_SCENE_COUNT = 200, 8
SAME_SCENE_CORRELATION_THRESHOLD = 0.97


class ImageMatch(NamedTuple):
    shift: np.ndarray  # (x, y) translation in pixels from the second image to the first
    is_certain: bool  # False if based on one or two shifted objects, since any two nuts may look alike


def apply_symmetry(image: np.ndarray, symmetry: int) -> np.ndarray:
    """Apply one of the eight flips and 90-degree rotations (`symmetry`, 0 to 7) to the last two axes."""
    image = image.swapaxes(-1, -2) if symmetry & 4 else image
    return image[..., :: -1 if symmetry & 2 else 1, :: -1 if symmetry & 1 else 1]


def apply_high_pass_filter(thumbnail: np.ndarray) -> np.ndarray:
    """Return `thumbnail` as float32 without low-frequency illumination changes."""
    image = thumbnail.astype(np.float32)
    return image - cv2.GaussianBlur(image, (0, 0), 1.5)


def _apply_band_pass_filter(thumbnail: np.ndarray) -> np.ndarray:
    """Remove both illumination changes and fine detail, which changes when an object rolls."""
    image = thumbnail.astype(np.float32)
    return cv2.GaussianBlur(image, (0, 0), 1.2) - cv2.GaussianBlur(image, (0, 0), 5)


class ImageMatcher:
    """Compares pairs of images by their thumbnails and boxes. Methods take indices into `records`."""

    def __init__(self, records: Sequence[ImageRecord], stats_by_hash: Mapping[str, ImageStats]) -> None:
        self.records = records
        self.thumbnails = get_thumbnails(records, stats_by_hash)
        self.image_sizes = np.array([(record.width, record.height) for record in records], float)
        self.get_box_mask = cache(self._draw_box_mask)
        self._get_high_pass = lru_cache(1024)(lambda index: apply_high_pass_filter(self.thumbnails[index]))
        self._get_band_pass = lru_cache(1024)(lambda index: _apply_band_pass_filter(self.thumbnails[index]))
        scenes = self._find_distinct_scenes()
        self._has_background = len(scenes) >= MIN_BACKGROUND_SCENE_COUNT
        self._background_high_pass, self._background_band_pass = (
            np.median(list(map(get_filtered, scenes)), axis=0) if self._has_background else np.float32(0)
            for get_filtered in (self._get_high_pass, self._get_band_pass)
        )

    def compute_shift_distance(self, index: int, shift: np.ndarray) -> float:
        """Convert `shift` from pixels to frame lengths. At 1, the two images no longer overlap."""
        return float(np.abs(shift / self.image_sizes[index]).max())

    def is_copy(self, first: int, second: int, symmetry: int = 0) -> bool:
        """Return whether the images differ only by illumination, scale, re-encoding and `symmetry`."""
        return self.compute_correlation(first, second, np.zeros(2), symmetry) > COPY_CORRELATION_THRESHOLD

    def estimate_object_drift(self, first: int, second: int) -> np.ndarray | None:
        """Return the median absolute (x, y) displacement in pixels, if most objects moved only slightly.

        Each object may move in its own direction. Return None if the images do not match.
        """
        first_xyxy, second_xyxy = self.records[first].objects.xyxy, self.records[second].objects.xyxy
        min_count, max_count = sorted((len(first_xyxy), len(second_xyxy)))
        if (
            not self._has_background
            or min_count <= MIN_MATCHED_OBJECT_COUNT
            or min_count < MIN_DRIFT_MATCH_FRACTION * max_count
        ):
            return None
        close_mask = _find_close_pairs(
            box_centers(first_xyxy), box_centers(second_xyxy), 0.5 * box_sizes(first_xyxy).mean()
        )
        if (
            min(np.count_nonzero(close_mask.any(axis=axis)) / close_mask.shape[1 - axis] for axis in (0, 1))
            < MIN_DRIFT_MATCH_FRACTION
        ):
            return None
        mask = self.get_box_mask(first) | self.get_box_mask(second)
        first_band_pass, second_band_pass = (
            (self._get_band_pass(index) - self._background_band_pass)[mask] for index in (first, second)
        )
        if _compute_pearson_correlation(first_band_pass, second_band_pass) <= DRIFT_CORRELATION_THRESHOLD:
            return None
        rows, columns = np.nonzero(close_mask)
        return np.median(np.abs(box_centers(first_xyxy)[rows] - box_centers(second_xyxy)[columns]), axis=0)

    def match_by_translation(self, first: int, second: int) -> ImageMatch | None:
        """Estimate one translation of all objects, as between video frames or overlapping tiles, or None."""
        first_xyxy, second_xyxy = self.records[first].objects.xyxy, self.records[second].objects.xyxy
        if not len(first_xyxy) or not len(second_xyxy):
            return None
        sample = first_xyxy[:: len(first_xyxy) // MAX_COMPARED_OBJECT_COUNT + 1]
        size = float(box_sizes(sample).mean())
        similar_size_mask = _find_close_pairs(box_sizes(sample), box_sizes(second_xyxy), 0.35 * size)
        shifts = (box_centers(sample)[:, None] - box_centers(second_xyxy))[similar_size_mask]
        if not len(shifts):
            return None
        lengths = np.abs(shifts).sum(axis=1)
        candidates = shifts[np.argsort(lengths)[:MAX_SHIFT_CANDIDATE_COUNT]]
        shifts = shifts[lengths <= np.abs(candidates[-1]).sum() + 0.5 * size]
        inlier_masks = _find_close_pairs(candidates, shifts, 0.25 * size)
        inliers = inlier_masks[inlier_masks.sum(axis=1).argmax()]
        shift = np.median(shifts[inliers], axis=0)
        match_count = inliers.sum() * len(first_xyxy) / len(sample)
        if (
            match_count
            < max(
                self._count_objects_in_overlap(first, second, shift),
                self._count_objects_in_overlap(second, first, -shift),
            )
            / 2
        ):
            return None
        threshold = (
            COPY_CORRELATION_THRESHOLD
            if match_count < MIN_MATCHED_OBJECT_COUNT
            else OVERLAP_CORRELATION_THRESHOLD
        )
        if self.compute_correlation(first, second, shift) <= threshold:
            return None
        return ImageMatch(shift, match_count >= MIN_MATCHED_OBJECT_COUNT or np.abs(shift).max() <= 0.1 * size)

    def _count_objects_in_overlap(self, first: int, second: int, shift: np.ndarray) -> int:
        """Count the boxes of `first` that lie entirely inside `second`, given `shift`."""
        corners = self.records[first].objects.xyxy.reshape(-1, 2, 2) - shift
        return int(((corners >= 0) & (corners <= self.image_sizes[second])).all(axis=(1, 2)).sum())

    def compute_correlation(self, first: int, second: int, shift: np.ndarray, symmetry: int = 0) -> float:
        """Correlate the high-pass thumbnails inside either's boxes, with `second` moved by `shift` pixels."""
        first_detail = self._get_high_pass(first) - self._background_high_pass
        second_detail = apply_symmetry(self._get_high_pass(second), symmetry) - self._background_high_pass
        second_mask = apply_symmetry(self.get_box_mask(second), symmetry)
        if shift.any():
            zoom = self.image_sizes[second] / self.image_sizes[first]
            matrix = np.column_stack(
                [np.diag(zoom), shift / self.image_sizes[first] * THUMBNAIL_SIZE_PX + (zoom - 1) / 2]
            )
            channels = cv2.merge([second_detail, second_mask.astype(np.float32), np.ones_like(second_detail)])
            second_detail, second_mask, valid_mask = cv2.split(
                cv2.warpAffine(channels, matrix, (THUMBNAIL_SIZE_PX,) * 2)
            )
            mask = (self.get_box_mask(first) | (second_mask > 0.5)) & (valid_mask > 0.99)
        else:
            mask = self.get_box_mask(first) | second_mask
        return _compute_pearson_correlation(first_detail[mask], second_detail[mask])

    def is_augmented_copy(self, first: int, second: int) -> bool:
        """Return whether the center of `second` occurs in `first`, under rotation, flip and slight zoom."""
        search_image = _crop_center_square(self.thumbnails[first], self.image_sizes[first])
        second_crop = _crop_center_square(self.thumbnails[second], self.image_sizes[second])
        center = (THUMBNAIL_SIZE_PX - 1) / 2
        for image in (second_crop, second_crop[:, ::-1].copy()):
            for zoom in (1, 0.85, 1.18):
                for degrees in range(0, 360, 10):
                    matrix = cv2.getRotationMatrix2D((center, center), degrees, zoom)
                    matrix[:, 2] -= THUMBNAIL_SIZE_PX / 6
                    template = cv2.warpAffine(image, matrix, (2 * THUMBNAIL_SIZE_PX // 3,) * 2)
                    if (
                        cv2.matchTemplate(search_image, template, cv2.TM_CCOEFF_NORMED).max()
                        > OVERLAP_CORRELATION_THRESHOLD
                    ):
                        return True
        return False

    def _find_distinct_scenes(self) -> list[int]:
        """Sample distinct images, whose median is the background.

        Repeated frames of a stopped belt would make their objects part of the background.
        """
        sample = range(0, len(self.records), len(self.records) // BACKGROUND_SAMPLE_SIZE + 1)
        scenes: list[int] = []
        for index in sample:
            detail, mask = self._get_high_pass(index), self.get_box_mask(index)
            similar_scenes = (
                scene
                for scene in scenes
                if np.count_nonzero(self.get_box_mask(scene) ^ mask) <= 0.3 * mask.sum()
            )
            if not any(
                _compute_pearson_correlation(detail[mask], self._get_high_pass(scene)[mask])
                > SAME_SCENE_CORRELATION_THRESHOLD
                for scene in similar_scenes
            ):
                scenes.append(index)
        return scenes

    def _draw_box_mask(self, index: int) -> np.ndarray:
        mask = np.zeros((THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX), bool)
        boxes = self.records[index].objects.xyxy / np.tile(self.image_sizes[index], 2) * THUMBNAIL_SIZE_PX
        for left, top, right, bottom in boxes.astype(int).tolist():
            mask[top : bottom + 1, left : right + 1] = True
        return mask


def _compute_pearson_correlation(first: np.ndarray, second: np.ndarray) -> float:
    if len(first) < 12:
        return 0.0
    first, second = first - first.sum() / len(first), second - second.sum() / len(first)
    return float(first @ second / (((first @ first) * (second @ second)) ** 0.5 + 1))


def _crop_center_square(thumbnail: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Crop the center of `thumbnail` at the aspect ratio of `size`, so that a rotation does not shear it."""
    width, height = np.round(THUMBNAIL_SIZE_PX * size / size.min()).astype(int).tolist()
    image = cv2.resize(cv2.GaussianBlur(thumbnail, (0, 0), 1), (width, height))
    left, top = (width - THUMBNAIL_SIZE_PX) // 2, (height - THUMBNAIL_SIZE_PX) // 2
    return image[top : top + THUMBNAIL_SIZE_PX, left : left + THUMBNAIL_SIZE_PX]


def _find_close_pairs(first: np.ndarray, second: np.ndarray, tolerance: float) -> np.ndarray:
    """Return an (N, M) mask of the (N, 2) and (M, 2) points that are within `tolerance` on both axes."""
    return (np.abs(first[:, :1] - second[:, 0]) < tolerance) & (
        np.abs(first[:, 1:] - second[:, 1]) < tolerance
    )
