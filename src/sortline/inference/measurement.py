"""An item's length, width and area in millimeters, and the limits that reject it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict, get_args

import cv2
import numpy as np

from sortline.errors import SortlineError, format_choice_hint
from sortline.inference.segmentation import trace_polygon
from sortline.structures.region import EDGE_MARGIN_PX

SizeName = Literal["length_mm", "width_mm", "area_mm2"]
SIZE_NAMES: tuple[SizeName, ...] = get_args(SizeName)
SIZE_REJECT_REASONS = {
    "length_mm": ("too short", "too long"),
    "width_mm": ("too narrow", "too wide"),
    "area_mm2": ("too small", "too large"),
}
SIGNIFICANT_DIGITS = 4

type PixelScale = float | Sequence[float]  # millimeters per pixel: one number, or x and y
type SizeLimits = Mapping[str, tuple[float | None, float | None]]  # minimum and maximum; None is no limit


class ItemSize(TypedDict):
    length_mm: float
    width_mm: float
    area_mm2: float
    truncated: bool  # the image border cuts the item, so it may be larger


@dataclass(frozen=True)
class SizeMeasurement:
    size: ItemSize
    polygon: np.ndarray  # (N, 2) pixels
    reasons: list[str]  # the violated limits; any of them rejects the item


class SizeEstimator:
    """Width is the minimum caliper (Feret) diameter of the item's polygon; length is perpendicular to it."""

    def __init__(self, mm_per_px: PixelScale, limits: SizeLimits | None = None) -> None:
        self._mm_per_px = np.ravel(mm_per_px).astype(np.float32)
        if (
            len(self._mm_per_px) not in (1, 2)
            or not (np.isfinite(self._mm_per_px) & (self._mm_per_px > 0)).all()
        ):
            raise SortlineError(
                f"mm_per_px (--mm-per-px) must be a number above 0, or two for x and y, got {mm_per_px!r}."
            )
        self._limits: dict[str, tuple[float, float]] = {}
        for name, (minimum, maximum) in (limits or {}).items():
            if name not in SIZE_NAMES:
                raise SortlineError(f"'{name}' is not a size. {format_choice_hint(name, SIZE_NAMES)}")
            self._limits[name] = (minimum or 0, math.inf if maximum is None else maximum)
            if not 0 <= self._limits[name][0] < self._limits[name][1]:
                raise SortlineError(
                    f"The lower limit of {name} must be 0 or more, and below its upper limit, "
                    f"got {minimum} and {maximum}."
                )

    @classmethod
    def from_scale(
        cls, mm_per_px: PixelScale | None, limits: SizeLimits | None = None
    ) -> SizeEstimator | None:
        """Return an estimator, or None if `mm_per_px` is None."""
        if mm_per_px is None and limits:
            raise SortlineError("Size limits need the scale. Give --mm-per-px, or mm_per_px in Python.")
        return None if mm_per_px is None else cls(mm_per_px, limits)

    def measure_box(self, image: np.ndarray, xyxy: np.ndarray) -> SizeMeasurement:
        """Measure the item in the (4,) box `xyxy` of the RGB `image`."""
        polygon = trace_polygon(image, xyxy)
        image_size = np.array(image.shape[1::-1], np.float32)
        truncated = bool(
            polygon.min() < EDGE_MARGIN_PX or (polygon.max(axis=0) > image_size - EDGE_MARGIN_PX).any()
        )
        polygon = polygon.clip(0, image_size)
        polygon_mm = polygon * self._mm_per_px
        length, width = _compute_caliper_sizes(polygon_mm)
        size = ItemSize(
            length_mm=_round_significant(length),
            width_mm=_round_significant(width),
            area_mm2=_round_significant(cv2.contourArea(polygon_mm)),
            truncated=truncated,
        )
        return SizeMeasurement(size, polygon, self._find_reject_reasons(size))

    def measure_boxes(self, image: np.ndarray, xyxy: np.ndarray) -> list[SizeMeasurement]:
        """Measure the items in (N, 4) boxes. Identical boxes, the rows of one item, are measured once."""
        boxes, box_indices = np.unique(xyxy, axis=0, return_inverse=True)
        measurements = [self.measure_box(image, box) for box in boxes]
        return [measurements[index] for index in box_indices.ravel()]

    def _find_reject_reasons(self, size: ItemSize) -> list[str]:
        reasons = []
        for name in SIZE_NAMES:
            minimum, maximum = self._limits.get(name, (0, math.inf))
            if size[name] < minimum and not size["truncated"]:
                reasons.append(SIZE_REJECT_REASONS[name][0])
            if size[name] > maximum:
                reasons.append(SIZE_REJECT_REASONS[name][1])
        return reasons


def _compute_caliper_sizes(polygon: np.ndarray) -> tuple[float, float]:
    """Compute length and width by rotating calipers: the minimum width is normal to a convex hull edge.

    The minimum-area rectangle would be simpler, but on a nearly round item its orientation follows the noise.
    """
    corners = cv2.convexHull(polygon).view(np.complex64).ravel()
    directions = np.exp(-1j * np.angle(corners - np.roll(corners, 1)))
    rotated = directions[:, None] * corners
    widths = np.ptp(rotated.imag, axis=1)
    narrowest = widths.argmin()
    return float(np.ptp(rotated[narrowest].real)), float(widths[narrowest])


def _round_significant(value: float) -> float:
    return float(f"{value:.{SIGNIFICANT_DIGITS}g}")
