"""The region of interest (ROI): the part of the frame that shows the belt."""

from collections.abc import Sequence

import cv2
import numpy as np

from sortline.errors import SortlineError
from sortline.ops.boxes import box_centers, compute_box_corners

EDGE_MARGIN_PX = 3  # a box within this distance of the region's bounds may be truncated


class Region:
    """An ROI in pixels: `left, top, right, bottom`, a polygon's `x, y, x, y, ...`, or None for the full frame."""

    def __init__(
        self, width: int, height: int, coordinates: Sequence[float] | np.ndarray | None = None
    ) -> None:
        values = np.ravel((0, 0, width, height) if coordinates is None else coordinates).astype(float)
        if len(values) < 4 or len(values) % 2 or not np.isfinite(values).all():
            raise SortlineError(
                f"The region must be left,top,right,bottom or a polygon's x,y,x,y,x,y in pixels, got {values.tolist()}."
            )
        self.size = np.array([width, height])
        self.points = (
            np.array(compute_box_corners(tuple(values))) if len(values) == 4 else values.reshape(-1, 2)
        )
        self.mask = cv2.fillPoly(
            np.zeros((height, width), np.uint8), [self.points.round().astype(np.int32)], 255
        )
        left, top, belt_width, belt_height = cv2.boundingRect(self.mask)
        if min(belt_width, belt_height) < 2 * EDGE_MARGIN_PX:
            raise SortlineError(
                f"The region {values.tolist()} covers almost none of the {width}×{height} frame. Give it in pixels."
            )
        self.bounds = np.array([left, top, left + belt_width, top + belt_height], float)
        self.extent = np.array([belt_width, belt_height])

    def resize(self, width: int, height: int) -> Region:
        return Region(width, height, self.points * [width, height] / self.size)

    def contains_centers(self, xyxy: np.ndarray) -> np.ndarray:
        """Return an (N,) bool mask of the (N, 4) boxes whose center is inside the region."""
        x, y = box_centers(xyxy).clip(0, self.size - 1).astype(int).T
        return self.mask[y, x] > 0

    def is_inside_bounds(self, xyxy: np.ndarray) -> np.ndarray:
        """Return (..., 2) bools: whether (..., 4) boxes are over `EDGE_MARGIN_PX` inside the bounds in x and y."""
        return (xyxy[..., :2] > self.bounds[:2] + EDGE_MARGIN_PX) & (
            xyxy[..., 2:] < self.bounds[2:] - EDGE_MARGIN_PX
        )

    def compute_counting_line(self, fraction: float, heading: np.ndarray) -> tuple[int, float]:
        """Return the counting line at `fraction` of the region's extent along the (x, y) vector `heading`.

        The result is the axis of travel (0 for x, 1 for y) and the line's position on it, in pixels.
        """
        axis = int(np.abs(heading).argmax())
        start, end = self.bounds[axis::2][:: 1 if heading[axis] >= 0 else -1]
        return axis, float(start + fraction * (end - start))
