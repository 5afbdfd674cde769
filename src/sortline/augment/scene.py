"""A composited image whose labels account for occlusion and truncation.

Each object has keypoints: first its extreme point in each of `EDGE_POINT_COUNT` directions, then points
spread over its mask. The former give its box after any rotation, and the latter its visible fraction.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from sortline.ops.boxes import box_centers, box_sizes, clip_boxes
from sortline.structures.detections import Detections

EDGE_POINT_COUNT = 24
BODY_POINT_COUNT = 24
# By its visible fraction, an occluded object is a target, is ignored by the loss, or is dropped.
MIN_VISIBILITY = 0.35
MIN_IGNORED_VISIBILITY = 0.05
LONG_OBJECT_FRACTION = 0.75  # of the image's side
MIN_LONG_OBJECT_VISIBILITY = 0.8
POINT_SPACING_FRACTION = 0.25  # of a box's side

_ANGLES = np.arange(EDGE_POINT_COUNT) * 2 * np.pi / EDGE_POINT_COUNT
_DIRECTIONS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)])
_FERMAT_SPIRAL_POINTS = np.sqrt((np.arange(BODY_POINT_COUNT) + 0.5) / BODY_POINT_COUNT) * np.exp(
    2.39996j * np.arange(BODY_POINT_COUNT)
)
_UNIT_DISK_POINTS = np.vstack(
    [_DIRECTIONS, np.column_stack([_FERMAT_SPIRAL_POINTS.real, _FERMAT_SPIRAL_POINTS.imag])]
)

type ObjectOrigin = tuple[str, int]  # a training image's path, and an object's index in it


class DetectionSample(NamedTuple):
    image: np.ndarray
    objects: Detections
    origins: Sequence[ObjectOrigin | None] = ()  # None for an object that was not pasted, or a distractor


def compute_mask_keypoints(polygon: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Compute (keypoints, 2) pixel coordinates from an object's (N, 2) `polygon` and its `mask`."""
    mask_points = np.argwhere(mask)[:, ::-1] + 0.5 if mask.any() else polygon
    sample_indices = ((np.arange(BODY_POINT_COUNT) + 0.5) * len(mask_points) / BODY_POINT_COUNT).astype(int)
    return np.vstack([polygon[(polygon @ _DIRECTIONS.T).argmax(axis=0)], mask_points[sample_indices]])


def compute_ellipse_keypoints(xyxy: np.ndarray) -> np.ndarray:
    """Compute (N, keypoints, 2) points of the ellipses in (N, 4) boxes, for objects without a polygon."""
    return box_centers(xyxy)[:, None] + _UNIT_DISK_POINTS * box_sizes(xyxy)[:, None] / 2


def keypoints_to_xyxy(keypoints: np.ndarray) -> np.ndarray:
    """Return the (..., 4) bounding boxes of (..., keypoints, 2) points."""
    rows = np.ascontiguousarray(keypoints.swapaxes(-1, -2))  # a contiguous reduction is several times faster
    return np.concatenate([rows.min(axis=-1), rows.max(axis=-1)], axis=-1)


@dataclass
class Scene:
    image: np.ndarray
    objects: Detections  # with their full boxes, even if truncated or occluded
    keypoints: np.ndarray  # (N, keypoints, 2)
    background_brightness: float
    origins: list[ObjectOrigin | None] = field(default_factory=list)  # of the pasted objects, which come last
    instance_map: np.ndarray | None = None  # for each pixel, 1 + the index of the last object pasted over it

    def compute_visible_labels(self) -> tuple[Detections, np.ndarray]:
        """Return the visible objects, boxed around their visible parts, and their indices in `objects`."""
        height, width = self.image.shape[:2]
        x, y = np.floor(self.keypoints).astype(int).transpose(2, 0, 1)
        visible = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        if self.instance_map is not None:
            covered_by = self.instance_map[np.where(visible, y, 0), np.where(visible, x, 0)]
            visible &= covered_by <= np.arange(1, len(visible) + 1)[:, None]
        visible_fraction = visible[:, EDGE_POINT_COUNT:].mean(axis=1)
        # Occluded keypoints are replaced by a visible one, so that they do not enlarge the box.
        visible_keypoint = self.keypoints[np.arange(len(visible)), visible.argmax(axis=1)][:, None]
        visible_boxes = (
            self.objects.xyxy
            + keypoints_to_xyxy(np.where(visible[..., None], self.keypoints, visible_keypoint))
            - keypoints_to_xyxy(self.keypoints)
        )
        clipped = clip_boxes(self.objects.xyxy, width, height)
        # An object too long for a crop is ignored unless mostly visible, or the model learns short boxes.
        is_long = box_sizes(self.objects.xyxy).max(axis=1, initial=0) > LONG_OBJECT_FRACTION * max(
            width, height
        )
        ignored = self.objects.ignored | (
            visible_fraction < np.where(is_long, MIN_LONG_OBJECT_VISIBILITY, MIN_VISIBILITY)
        )
        # Keypoints are sparse, so a side near the image's edge is moved onto that edge.
        near_edge = np.abs(visible_boxes - clipped) < POINT_SPACING_FRACTION * np.tile(
            box_sizes(self.objects.xyxy), 2
        )
        boxes = np.where(
            (clipped != self.objects.xyxy) & near_edge | ignored[:, None],
            clipped,
            clip_boxes(visible_boxes, width, height),
        )
        keep_indices = np.flatnonzero(
            ((visible_fraction > MIN_IGNORED_VISIBILITY) | self.objects.ignored)
            & (box_sizes(boxes) >= 1).all(1)
        )
        return replace(self.objects, xyxy=boxes.astype(np.float32), ignored=ignored)[
            keep_indices
        ], keep_indices
