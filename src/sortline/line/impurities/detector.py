"""Detection of unlabeled impurities: moving foreground that no detection explains (MoLi-Net, section 3.2)."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import NamedTuple

import cv2
import numpy as np

from sortline.inference.detector import OnnxDetector
from sortline.inference.items import ANOMALY_THRESHOLD
from sortline.io import images
from sortline.line.impurities.foreground import (
    BackgroundSubtractor,
    compute_edge_sharpness,
    find_largest_contours,
)
from sortline.line.impurities.settings import ImpuritySettings
from sortline.line.tracking import Track, Tracker
from sortline.ops.boxes import box_area, box_coverage, box_iou, compute_nms_keep_mask, small_box_iou
from sortline.structures.detections import Detections
from sortline.structures.region import Region

IMPURITY_CLASS_NAME = "impurity"
SAME_IMPURITY_IOU = 0.5
MIN_COVERAGE = 0.8
FRINGE_FRACTION = 0.1  # of the largest row or column sum of a mask
# An impurity's track must pass these three tests.
MIN_HIT_RATE = 0.7  # fraction of frames in which it is detected
MAX_JITTER_RATIO = 0.6  # jitter divided by the distance traveled
MIN_DIRECTION_COSINE = 0.9  # cosine similarity of its direction and the belt's
# Bounds of the frame count after which static foreground becomes background.
MIN_STATIC_FRAMES = 30
MAX_STATIC_FRAMES = 600

# `TwoStageDetector.compute_fast_anomaly_scores` bound to one frame: (N, 4) boxes -> (N, 2) scores.
type BoxScorer = Callable[[np.ndarray], np.ndarray]


def create_box_scorer(detector: OnnxDetector, image: np.ndarray) -> BoxScorer | None:
    return (
        partial(detector.get_networks(image).compute_fast_anomaly_scores, image)
        if detector.has_anomaly_scorer
        else None
    )


class TrackedItem(NamedTuple):
    """A tracked detection."""

    xyxy: np.ndarray
    name: str
    score: float
    anomaly_score: float = math.nan


class ImpurityDetector:
    def __init__(self, settings: ImpuritySettings, region: Region) -> None:
        self.settings = settings
        self.tracker = Tracker(region)
        self._belt_velocity: np.ndarray | None = None
        self.resize(region)

    def resize(self, region: Region) -> None:
        self._region = region
        self._downscaled_size = np.maximum(region.size // self.settings.shrink, 2).astype(int)
        self._background_subtractor = BackgroundSubtractor(
            self.settings, images.resize_image(region.mask, *self._downscaled_size) // 255 * 255
        )
        self.tracker.resize(region)

    def find_impurities(
        self,
        image: np.ndarray,
        tracked_items: Sequence[TrackedItem],
        belt_velocity: np.ndarray | None,
        elapsed_frames: int,
        time: float,
    ) -> list[Track]:
        """Update the foreground tracks with one frame, and return the confirmed ones that are fully visible.

        Args:
            image: RGB uint8 array of shape (height, width, 3).
            tracked_items: The model's tracks in this frame.
            belt_velocity: (x, y) in pixels per frame, or None if unknown.
            elapsed_frames: Frames since the previous call.
            time: Timestamp of the frame, in seconds.
        """
        if belt_velocity is not None:
            self.tracker.velocity = belt_velocity
            previous_velocity = belt_velocity if self._belt_velocity is None else self._belt_velocity
            self._belt_velocity = 0.9 * previous_velocity + 0.1 * belt_velocity
        boxes = self.find_candidates(image, tracked_items)
        self.tracker.update(
            Detections.from_arrays(boxes, [0] * len(boxes)),
            [IMPURITY_CLASS_NAME] * len(boxes),
            elapsed_frames,
            time,
        )
        unexplained_boxes = self._select_item_boxes(tracked_items, explaining=False)
        return [
            track
            for track in self.tracker.tracks
            if not track.missed and self._is_confirmed(track, unexplained_boxes)
        ]

    def is_anomalous_region(self, track: Track, scorer: BoxScorer | None) -> bool:
        """Return whether the foreground region of `track` differs from both the belt and the good items.

        This excludes holes, stains and shadows, which also move with the belt.
        """
        if not (scorer and self.settings.is_step_enabled("looks")):
            return True
        if not track.anomaly_scores:
            track.anomaly_scores.append(float(np.nanmin(scorer(track.xyxy[None]))))
        return track.anomaly_score > ANOMALY_THRESHOLD

    def find_candidates(self, image: np.ndarray, tracked_items: Sequence[TrackedItem]) -> np.ndarray:
        """Return the foreground boxes before tracking, as (N, 4) `xyxy` in pixels of `image`."""
        settings = self.settings
        scale_factors = np.tile(self._region.size / self._downscaled_size, 2)
        explained_boxes = self._select_item_boxes(tracked_items, explaining=True)
        unexplained_boxes = self._select_item_boxes(tracked_items, explaining=False)
        mask, contrast = self._background_subtractor.segment_foreground(
            images.resize_image(image, *self._downscaled_size),
            explained_boxes / scale_factors,
            self._compute_max_static_frames(),
        )
        contours = find_largest_contours(mask)
        if settings.is_step_enabled("screening"):
            contours = list(filter(self._has_valid_shape, contours))
            contours = list(
                compress(contours, compute_edge_sharpness(contrast, contours) >= settings.min_edge)
            )
        boxes = (
            np.reshape([self._compute_contour_box(contour, contrast) for contour in contours], (-1, 4))
            * scale_factors
        )
        # Add the detector's box, which includes the parts of an impurity that adjacent boxes mask.
        boxes = np.vstack(
            [boxes, unexplained_boxes[(box_coverage(boxes, unexplained_boxes) > MIN_COVERAGE).any(axis=0)]]
        )
        if settings.is_step_enabled("staged-nms"):
            boxes = boxes[np.argsort(-box_area(boxes))]
            for compute_overlap in (
                (box_iou, small_box_iou) if settings.is_step_enabled("sb-iou") else (box_iou,)
            ):
                boxes = boxes[compute_nms_keep_mask(compute_overlap(boxes, boxes) > SAME_IMPURITY_IOU)]
        return boxes

    def _select_item_boxes(self, tracked_items: Sequence[TrackedItem], explaining: bool) -> np.ndarray:
        return np.reshape(
            [
                item.xyxy
                for item in tracked_items
                if self.settings.explains_foreground(*item[1:]) == explaining
            ],
            (-1, 4),
        )

    def _compute_max_static_frames(self) -> int:
        """Return a frame count above the time that the largest impurity takes to pass over a pixel."""
        speed = 4 if self.tracker.velocity is None else math.hypot(*self.tracker.velocity)
        return round(
            min(
                max(1.5 * math.sqrt(self.settings.max_area) / (speed + 1e-9), MIN_STATIC_FRAMES),
                MAX_STATIC_FRAMES,
            )
        )

    def _has_valid_shape(self, contour: np.ndarray) -> bool:
        settings = self.settings
        _, _, width, height = cv2.boundingRect(contour)
        if width * height * settings.shrink**2 < settings.min_area:  # fast path: most regions are noise
            return False
        area = cv2.countNonZero(_fill_contour(contour))
        length, breadth = cv2.minAreaRect(contour)[1]
        return bool(
            settings.min_area <= area * settings.shrink**2 <= settings.max_area
            and max(width, height) <= settings.max_aspect * min(width, height)
            and area >= settings.min_fill * width * height
            and area >= settings.min_rotated_fill * (length + 1) * (breadth + 1)
        )

    def _compute_contour_box(self, contour: np.ndarray, contrast: np.ndarray) -> tuple[int, int, int, int]:
        """Return the `xyxy` box of `contour`, in pixels of the downscaled frame."""
        settings = self.settings
        left, top, width, height = cv2.boundingRect(contour)
        mask = _fill_contour(contour)
        box_contrast = contrast[top : top + height, left : left + width]
        # An object's shadow has less contrast than the object.
        threshold = max(settings.threshold, 0.6 * cv2.mean(box_contrast, mask)[0])
        if settings.is_step_enabled("boundary"):
            core_mask = mask & (box_contrast > threshold)
            if core_mask.any():
                columns, rows = (
                    np.flatnonzero(sums > FRINGE_FRACTION * sums.max())
                    for sums in (core_mask.sum(0), core_mask.sum(1))
                )
                return left + columns[0], top + rows[0], left + columns[-1] + 1, top + rows[-1] + 1
        return left, top, left + width, top + height

    def _is_confirmed(self, track: Track, unexplained_boxes: np.ndarray) -> bool:
        # An item that is still entering the region may not be detected yet.
        if not self._region.is_inside_bounds(track.xyxy)[np.abs(track.velocity).argmax()]:
            return False
        # A region that matches a tracked detection is a real object, so the motion test is skipped.
        is_detected = box_iou(track.xyxy[None], unexplained_boxes).max(initial=0) > SAME_IMPURITY_IOU
        return (
            bool(is_detected) or not self.settings.is_step_enabled("hits") or self._is_moving_with_belt(track)
        )

    def _is_moving_with_belt(self, track: Track) -> bool:
        """Test the motion of `track`. Reflections and vibrating parts flicker, change shape and do not travel."""
        distance = math.hypot(*track.travel)
        belt_velocity = self._belt_velocity
        is_steady = (
            track.hits >= max(self.settings.hits, MIN_HIT_RATE * track.frames)
            and track.jitter < MAX_JITTER_RATIO * distance
        )
        is_aligned = (
            belt_velocity is None
            or track.travel @ belt_velocity > MIN_DIRECTION_COSINE * distance * math.hypot(*belt_velocity)
        )
        return is_steady and bool(is_aligned) and track.has_moved


def _fill_contour(contour: np.ndarray) -> np.ndarray:
    """Return the uint8 mask of `contour`, cropped to its axis-aligned bounding box."""
    left, top, width, height = cv2.boundingRect(contour)
    return np.asarray(cv2.fillPoly(np.zeros((height, width), np.uint8), [contour], 1, offset=(-left, -top)))
