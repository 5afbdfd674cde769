"""Stitching of line-scan frames. Each frame is appended to the tail of the previous image, so no seam cuts an item."""

from itertools import product

import numpy as np

from sortline.inference.detector import ModelMetadata
from sortline.io.images import ResizeConfig
from sortline.line.sources.base import Frame, FrameOverlap, FrameSize
from sortline.ops.boxes import box_iou, small_box_iou
from sortline.structures.region import EDGE_MARGIN_PX

MIN_OVERLAP_PX = 96  # at the proposal network's input scale, where an item is about a third of this
EDGE_MARGIN_FRACTION = 1 / 8  # of the overlap; a box this close to the newest edge may be truncated
SAME_ITEM_IOS_THRESHOLD = 0.5  # intersection over the smaller box's area (IoS)
# (axis, sign) pairs, as in `FrameOverlap`. The first is that of a line-scan camera.
SEAM_DIRECTIONS = list(product((1, 0), (1, -1)))
SEAM_SCORE_DECAY = 0.99


def compute_scan_sizing(metadata: ModelMetadata, size: FrameSize) -> ResizeConfig:
    """Return the resize configuration for frames of `size` (width, height).

    Frames with the width or height of the training images use their scale, regardless of the scan line count.
    """
    training_size = metadata.image_quality.size if metadata.image_quality else size
    return metadata.sizing._replace(
        scale=metadata.sizing.compute_scale_factor(
            *(training_size if set(training_size) & set(size) else size)
        )
    )


class FrameStitcher:
    def __init__(self) -> None:
        self._seam_index = 0
        self._seam_scores = np.zeros(len(SEAM_DIRECTIONS))
        self._last_frame: Frame | None = None
        self._stitched_image = np.zeros((0, 0, 3), np.uint8)

    def stitch_frame(self, frame: Frame, metadata: ModelMetadata) -> Frame:
        """Return `frame` with as many lines of the previous image prepended as the largest item needs."""
        height, width = frame.image.shape[:2]
        sizing = compute_scan_sizing(metadata, (width, height))
        previous = self._last_frame
        is_contiguous = (
            previous
            and previous.frame_index + 1 == frame.frame_index
            and previous.image.shape == frame.image.shape
        )
        has_new_direction = bool(
            previous and is_contiguous and self._update_seam_direction(previous.image, frame.image)
        )
        axis, sign = SEAM_DIRECTIONS[self._seam_index]
        full_overlap = round(max(sizing.overlap, MIN_OVERLAP_PX) / sizing.compute_scale_factor(width, height))
        image = frame.image
        tail_length = 0
        if previous and is_contiguous:
            tail = _orient_along_scan(
                previous.image if has_new_direction else self._stitched_image, axis, sign
            )[-full_overlap:]
            image = np.concatenate([tail[::sign].swapaxes(0, 1 - axis), image][::sign], 1 - axis)
            tail_length = len(tail)
        self._stitched_image = image
        self._last_frame = frame
        frame_overlap = FrameOverlap(
            axis, sign, tail_length, full_overlap, (width, height), bool(is_contiguous)
        )
        return Frame(frame.frame_index, frame.time, image, frame_overlap)

    def _update_seam_direction(self, previous: np.ndarray, current: np.ndarray) -> bool:
        """Update the score of each seam direction, and return whether the selected direction changed.

        Adjacent edges differ less than the two opposite edges, and less than the same edges with one shifted.
        """
        for index, seam in enumerate(SEAM_DIRECTIONS):
            previous_start, previous_end = _orient_along_scan(previous[..., 1], *seam)[[0, -1]].astype(int)
            current_start, current_end = _orient_along_scan(current[..., 1], *seam)[[0, -1]].astype(int)
            shifted_start = np.roll(current_start, len(current_start) // 2)
            seam_error, *baseline_errors = np.abs(
                [previous_end - current_start, previous_start - current_end, previous_end - shifted_start]
            ).mean(axis=1)
            self._seam_scores[index] = max(
                0, SEAM_SCORE_DECAY * self._seam_scores[index] + min(baseline_errors) - seam_error
            )
        best_index = int(self._seam_scores.argmax())
        has_changed = self._seam_scores[best_index] > 2 * self._seam_scores[self._seam_index] + 1
        if has_changed:
            self._seam_index = best_index
        return bool(has_changed)


def _orient_along_scan(image: np.ndarray, axis: int, sign: int) -> np.ndarray:
    """Return a view of `image` in which the row index increases with scan time."""
    return image.swapaxes(0, 1 - axis)[::sign]


class ScanCounter:
    """Counts each item once, in the first stitched image that contains all of it."""

    def __init__(self) -> None:
        self._counted_boxes = np.zeros((0, 4))  # `xyxy`, in pixels of the last unstitched frame

    def partition_boxes(self, xyxy: np.ndarray, frame_overlap: FrameOverlap) -> tuple[np.ndarray, np.ndarray]:
        """Return two (N,) bool masks: the boxes to count now, and those that continue in the next frame.

        `xyxy` has shape (N, 4), in pixels of the stitched image.
        """
        length = frame_overlap.size[frame_overlap.axis]
        counted_boxes = self._counted_boxes[: len(self._counted_boxes) * frame_overlap.is_contiguous]
        counted_boxes = counted_boxes - frame_overlap.sign * length * np.tile(
            np.eye(2)[frame_overlap.axis], 2
        )
        boxes = xyxy - frame_overlap.box_offset
        start, end = frame_overlap.compute_spans(xyxy).T
        margin = EDGE_MARGIN_FRACTION * frame_overlap.full_overlap
        # A box truncated by the oldest edge, or ending well before the previous frame's end, was already handled.
        is_new = ((start > EDGE_MARGIN_PX) | (frame_overlap.overlap < frame_overlap.full_overlap)) & (
            end > frame_overlap.overlap - 2 * margin
        )
        if len(boxes):
            nearest_indices = box_iou(counted_boxes, boxes).argmax(axis=1)
            is_same = (
                small_box_iou(counted_boxes, boxes)[np.arange(len(counted_boxes)), nearest_indices]
                > SAME_ITEM_IOS_THRESHOLD
            )
            is_new[nearest_indices[is_same]] = False
        is_due = end <= frame_overlap.overlap + length - margin
        next_edge = frame_overlap.overlap + length - frame_overlap.full_overlap
        if next_edge >= 0:  # an item longer than the overlap cannot be deferred
            is_due |= start < next_edge + margin
        is_visible = frame_overlap.compute_spans(counted_boxes + frame_overlap.box_offset)[:, 1] > 0
        self._counted_boxes = np.vstack([counted_boxes[is_visible], boxes[is_new & is_due]])
        return is_new & is_due, is_new & ~is_due

    def mark_counted(self, xyxy: np.ndarray, frame_overlap: FrameOverlap) -> None:
        """Record deferred (N, 4) boxes of the last stitched image as counted."""
        self._counted_boxes = np.vstack([self._counted_boxes, xyxy - frame_overlap.box_offset])
