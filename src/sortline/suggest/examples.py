"""Segmentation of isolated items, whose polygons are the training data of the proposal network."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy import ndimage

from sortline.io import images
from sortline.suggest.foreground import FOREGROUND_THRESHOLD

MAX_BLOB_COUNT = 300
MAX_WINDOW_SIZE_PX = 96  # maximum size at which a blob and its surroundings are segmented
MIN_AREA_PX = 40
# Area over convex hull area. Two touching items form a concavity, which lowers it.
MIN_SOLIDITY = 0.93
RELATIVE_AREA_RANGE = (0.4, 1.7)  # relative to the median area


@dataclass(frozen=True)
class IsolatedItem:
    frame_index: int
    polygon: np.ndarray  # (points, 2) float32, in pixels of the frame

    @property
    def area(self) -> float:
        return float(cv2.contourArea(self.polygon))


def find_isolated_items(frames: Sequence[np.ndarray], scores: np.ndarray) -> list[IsolatedItem]:
    """Segment the items in `frames` that touch no other item. `scores` is from `compute_foreground_scores`."""
    blobs = [
        (frame_index, slices)
        for frame_index, frame_scores in enumerate(scores)
        for slices in ndimage.find_objects(ndimage.label(frame_scores > FOREGROUND_THRESHOLD)[0])
    ]
    items = [
        IsolatedItem(frame_index, polygon)
        for frame_index, slices in blobs[:: len(blobs) // MAX_BLOB_COUNT + 1]
        for polygon in _segment_blob(frames[frame_index], scores[frame_index], slices)
    ]
    if not items:
        return []
    # The median is weighted by size, so that many small fragments do not outweigh the items.
    areas = np.sort([item.area for item in items])
    median_area = areas[np.searchsorted(np.sqrt(areas).cumsum(), np.sqrt(areas).sum() / 2)]
    return [
        item for item in items if RELATIVE_AREA_RANGE[0] <= item.area / median_area <= RELATIVE_AREA_RANGE[1]
    ]


def _segment_blob(frame: np.ndarray, scores: np.ndarray, blob: tuple[slice, slice]) -> Iterator[np.ndarray]:
    """Refine `blob` with GrabCut (Rother et al. 2004), and yield polygons of its untruncated, convex parts."""
    grid_size = np.array(scores.shape[::-1])
    patch_size = frame.shape[1::-1] / grid_size
    start = np.maximum([blob[1].start - 1, blob[0].start - 1], 0)
    stop = np.minimum([blob[1].stop + 1, blob[0].stop + 1], grid_size)
    (left, top), (right, bottom) = (np.array([start, stop]) * patch_size).round().astype(int)
    window = frame[top:bottom, left:right]
    window, factors = images.resize_to_long_side(window, min(MAX_WINDOW_SIZE_PX, max(window.shape)))
    window_scores = scores[start[1] : stop[1], start[0] : stop[0]]
    pixel_scores = cv2.resize(window_scores, window.shape[1::-1], interpolation=cv2.INTER_LINEAR)
    grabcut_mask = np.where(pixel_scores > FOREGROUND_THRESHOLD, cv2.GC_PR_FGD, cv2.GC_PR_BGD).astype(
        np.uint8
    )
    grabcut_mask[pixel_scores < 0.05] = cv2.GC_BGD
    if (
        min(
            np.count_nonzero(pixel_scores > FOREGROUND_THRESHOLD),
            np.count_nonzero(pixel_scores <= FOREGROUND_THRESHOLD),
        )
        < MIN_AREA_PX
    ):
        return
    cv2.setRNGSeed(0)
    cv2.grabCut(np.ascontiguousarray(window), grabcut_mask, None, None, None, 2, cv2.GC_INIT_WITH_MASK)
    mask = cv2.morphologyEx(
        grabcut_mask & 1, cv2.MORPH_OPEN, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (3, 3))
    )
    for contour in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        points = contour[:, 0]
        is_untruncated = points.min() > 0 and (points.max(axis=0) + 1 < mask.shape[::-1]).all()
        area = cv2.contourArea(contour)
        if is_untruncated and area >= max(
            MIN_AREA_PX, MIN_SOLIDITY * cv2.contourArea(cv2.convexHull(contour))
        ):
            yield ((points + 0.5) / factors[:2] + [left, top]).astype(np.float32)
