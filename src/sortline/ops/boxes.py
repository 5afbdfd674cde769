"""Operations on bounding boxes and angles: IoU, clipping, rotation and non-maximum suppression (NMS).

Boxes are `xyxy`: left, top, right, bottom in pixels, with y pointing down. An angle is an object's major
axis in degrees, counterclockwise from the +x axis as displayed. NaN means "no angle".
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np

type Point = tuple[float, float]
type Box = tuple[float, float, float, float]

# An object with a lower aspect ratio (length / width) is treated as round, and has no axis.
MIN_ELONGATION = 1.15
# For the NMS after the second stage and across tiles. The NMS in the graph uses `DetectionHead.nms_iou_threshold`.
SAME_ITEM_IOU_THRESHOLD = 0.6


def box_area(xyxy: np.ndarray) -> np.ndarray:
    """Return the (...) areas of (..., 4) boxes."""
    return (xyxy[..., 2] - xyxy[..., 0]) * (xyxy[..., 3] - xyxy[..., 1])


def box_sizes(xyxy: np.ndarray) -> np.ndarray:
    """Return the (..., 2) widths and heights of (..., 4) boxes."""
    return xyxy[..., 2:] - xyxy[..., :2]


def box_centers(xyxy: np.ndarray) -> np.ndarray:
    """Return the (..., 2) centers of (..., 4) boxes."""
    return (xyxy[..., :2] + xyxy[..., 2:]) / 2


def to_xywh(xyxy: np.ndarray) -> np.ndarray:
    """Convert (N, 4) boxes to float64 COCO format: left, top, width, height."""
    xyxy = xyxy.astype(np.float64)
    return np.concatenate([xyxy[:, :2], box_sizes(xyxy)], axis=1)


def clip_boxes(xyxy: np.ndarray, width: float, height: float) -> np.ndarray:
    """Clip (..., 4) boxes to the image bounds."""
    return np.clip(xyxy, 0, np.array([width, height, width, height], xyxy.dtype))


def box_intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (N, M) pairwise intersection areas of (N, 4) and (M, 4) boxes."""
    widths, heights = (
        np.minimum(first[:, axis + 2, None], second[:, axis + 2])
        - np.maximum(first[:, axis, None], second[:, axis])
        for axis in (0, 1)
    )
    return np.maximum(widths, 0) * np.maximum(heights, 0)


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (N, M) pairwise intersection over union (IoU) of (N, 4) and (M, 4) boxes."""
    intersection = box_intersection(first, second)
    return intersection / np.maximum(
        box_area(first)[:, None] + box_area(second)[None, :] - intersection, 1e-9
    )


def box_coverage(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (N, M) pairwise intersection over the area of `first`, for (N, 4) and (M, 4) boxes."""
    return box_intersection(first, second) / np.maximum(box_area(first)[:, None], 1e-9)


def small_box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (N, M) intersection over the smaller area (the herb paper's SB-IoU) of (N, 4) and (M, 4) boxes."""
    return box_intersection(first, second) / np.maximum(
        np.minimum(box_area(first)[:, None], box_area(second)), 1e-9
    )


def rasterize_boxes(
    xyxy: np.ndarray, shape: tuple[int, ...], margin: float = 0, padding_px: int = 0
) -> np.ndarray:
    """Return a bool (height, width) mask that is true inside the padded boxes.

    Args:
        xyxy: Boxes of shape (N, 4), in pixels.
        shape: Shape of the image. Only the height and width are used.
        margin: Padding on each side, as a fraction of the mean of the box's width and height.
        padding_px: Additional padding on each side, in pixels.
    """
    mask = np.zeros(shape[:2], bool)
    padded_xyxy = xyxy + (margin * box_sizes(xyxy).mean(axis=1, keepdims=True) + padding_px) * [-1, -1, 1, 1]
    for left, top, right, bottom in padded_xyxy.round().astype(int).clip(0).tolist():
        mask[top:bottom, left:right] = True
    return mask


def polygon_to_xyxy(points: Sequence[Point]) -> Box:
    """Return the axis-aligned bounding box of `points`."""
    xs, ys = zip(*points, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def compute_box_corners(box: Box, clockwise: float = 0, pivot: Point | None = None) -> list[Point]:
    """Return the four corners of a rotated box, clockwise from the unrotated top left.

    Args:
        box: The unrotated `xyxy` box, in pixels.
        clockwise: Rotation in degrees, clockwise on screen.
        pivot: Center of rotation. Defaults to the center of `box`.
    """
    left, top, right, bottom = box
    pivot_x, pivot_y = pivot or ((left + right) / 2, (top + bottom) / 2)
    cos = math.cos(math.radians(clockwise))
    sin = math.sin(math.radians(clockwise))
    return [
        (
            pivot_x + (x - pivot_x) * cos - (y - pivot_y) * sin,
            pivot_y + (x - pivot_x) * sin + (y - pivot_y) * cos,
        )
        for x, y in [(left, top), (right, top), (right, bottom), (left, bottom)]
    ]


def compute_major_axis_angle(polygon: Sequence[Point]) -> float:
    """Return the major axis of the filled `polygon` in [0, 180), from its second moments; NaN if it has none."""
    points = np.array(polygon)
    moments = cv2.moments((points - points[0]).astype(np.float32))
    xx = moments["mu20"]
    yy = moments["mu02"]
    xy = moments["mu11"]
    eigenvalue_gap = math.hypot(xx - yy, 2 * xy)
    if xx + yy + eigenvalue_gap <= MIN_ELONGATION**2 * (xx + yy - eigenvalue_gap):
        return math.nan
    return round(-math.degrees(math.atan2(2 * xy, xx - yy)) / 2, 4) % 180


def compute_angle_difference(first: np.ndarray, second: np.ndarray, directed: bool = False) -> np.ndarray:
    """Return the difference in degrees: in [0, 90] between axes, or in [0, 180] if `directed`."""
    period = 360 if directed else 180
    difference = np.abs(first - second) % period
    return np.minimum(difference, period - difference)


def compute_axis_endpoints(xyxy: np.ndarray, angle: np.ndarray) -> np.ndarray:
    """Return the (N, 2, 2) points where axes at (N,) `angle` through the centers of (N, 4) boxes meet their edges."""
    direction = np.column_stack([np.cos(np.radians(angle)), -np.sin(np.radians(angle))])
    half_axis = (box_sizes(xyxy) / 2 / np.maximum(np.abs(direction), 1e-6)).min(
        axis=1, keepdims=True
    ) * direction
    return np.stack([box_centers(xyxy) - half_axis, box_centers(xyxy) + half_axis], axis=1)


def compute_nms_keep_mask(is_duplicate: np.ndarray) -> np.ndarray:
    """Run greedy non-maximum suppression (NMS), and return an (N,) bool mask of the boxes to keep.

    `is_duplicate` is an (N, N) bool matrix over boxes that are sorted by descending score.
    """
    suppression_mask = np.triu(is_duplicate, 1)
    keep_mask = np.ones(len(is_duplicate), bool)
    for index in np.flatnonzero(suppression_mask.any(axis=1)):
        if keep_mask[index]:
            keep_mask &= ~suppression_mask[index]
    return keep_mask
