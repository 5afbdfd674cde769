"""Object masks: rasterized from a polygon, or segmented by GrabCut from a box."""

import cv2
import numpy as np

from sortline.ops.boxes import box_centers, box_sizes, compute_axis_endpoints
from sortline.structures.detections import Detections

# A polygon with at most this many corners is a rotated box, which includes background.
MAX_BOX_CORNERS = 4
MIN_SPAN_FRACTION = 0.65  # of the box's width and of its height
MIN_SOLIDITY = 0.85
MAX_FILL_FRACTION = 0.93  # of the box's area
MAX_NEIGHBOR_OVERLAP = 0.03
SUBPIXEL_BITS = 4  # OpenCV draws at sixteenths of a pixel


def is_contour_polygon(polygon: list[float] | None) -> bool:
    """Return whether `polygon` follows the object's contour, as opposed to being a rotated box."""
    return len(polygon or ()) > 2 * MAX_BOX_CORNERS


def rasterize_objects(objects: Detections, shape: tuple[int, ...], scale: float = 1) -> np.ndarray:
    """Return a uint8 mask of each object's polygon, or else of its box's ellipse, scaled by `scale`."""
    mask = np.zeros(shape[:2], np.uint8)
    for box, polygon in zip(objects.xyxy, objects.polygon, strict=True):
        if polygon:
            points = (np.reshape(polygon, (-1, 2)) - box_centers(box)) * scale + box_centers(box)
            cv2.fillPoly(mask, [_to_fixed_point(points)], 255, shift=SUBPIXEL_BITS)
        else:
            radii = (box_sizes(box) / 2 * scale * 2**SUBPIXEL_BITS).round().astype(int).tolist()
            cv2.ellipse(
                mask,
                _to_fixed_point(box_centers(box)).tolist(),
                radii,
                0,
                0,
                360,
                255,
                cv2.FILLED,
                shift=SUBPIXEL_BITS,
            )
    return mask


def _to_fixed_point(points: np.ndarray) -> np.ndarray:
    return ((points - 0.5) * 2**SUBPIXEL_BITS).round().astype(np.int32)


def segment_object(patch: np.ndarray, target: Detections, neighbors: Detections) -> np.ndarray | None:
    """Return the uint8 mask of the object `target`, or None if it is unreliable or overlaps a neighbor."""
    if is_contour_polygon(target.polygon[0]):
        mask: np.ndarray | None = rasterize_objects(target, patch.shape)
    else:
        mask = _run_grabcut(patch, target, neighbors)
    if mask is None or not mask.any():
        return None
    has_contour = np.array([is_contour_polygon(polygon) for polygon in neighbors.polygon], bool)
    neighbor_mask = rasterize_objects(neighbors[has_contour], patch.shape)
    # A box is larger than its object.
    neighbor_mask |= rasterize_objects(neighbors[~has_contour], patch.shape, 0.9)
    return mask if (neighbor_mask[mask > 0] > 0).mean() <= MAX_NEIGHBOR_OVERLAP else None


def _run_grabcut(patch: np.ndarray, target: Detections, neighbors: Detections) -> np.ndarray | None:
    """Run GrabCut (Rother et al. 2004) with the label's center as foreground, its exterior as background."""
    left, top, right, bottom = target.xyxy[0].round().astype(int).clip(0).tolist()
    inside = np.zeros(patch.shape[:2], bool)
    inside[top:bottom, left:right] = True
    probable_foreground = rasterize_objects(target, patch.shape) > 0
    foreground = rasterize_objects(target, patch.shape, 0.3) > 0
    is_strand = not target.polygon[0] and bool(np.isfinite(target.angle[0]))
    if target.polygon[0]:
        inside = probable_foreground
    elif is_strand:
        endpoints = compute_axis_endpoints(target.xyxy, target.angle)[0]
        length = float(np.linalg.norm(endpoints[1] - endpoints[0]))
        probable_foreground = inside & _rasterize_line(inside.shape, endpoints, max(3, round(0.3 * length)))
        foreground = foreground & _rasterize_line(inside.shape, endpoints, 1)
    neighbor_mask = rasterize_objects(neighbors, patch.shape) > 0
    background = ~inside & ~neighbor_mask
    if not foreground.any() or background.sum() < 20:
        return None
    # Overwrite the neighbors, or GrabCut's background model would include the object's colors.
    background_color = np.median(patch[background], axis=0).astype(np.uint8)
    image = np.where((neighbor_mask & ~inside)[..., None], background_color, patch)
    labels = np.select(
        [foreground, probable_foreground, inside], [cv2.GC_FGD, cv2.GC_PR_FGD, cv2.GC_PR_BGD], cv2.GC_BGD
    )
    cv2.setRNGSeed(0)
    labels = cv2.grabCut(image, labels.astype(np.uint8), None, None, None, 2, cv2.GC_INIT_WITH_MASK)[0]
    contours, _ = cv2.findContours(labels & 1, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    contour = max(contours, key=cv2.contourArea)
    mask = cv2.fillPoly(np.zeros(inside.shape, np.uint8), [contour], 255)
    spans = np.array(cv2.boundingRect(contour)[2:]) / box_sizes(target.xyxy[0])
    solidity = cv2.contourArea(contour) / max(cv2.contourArea(cv2.convexHull(contour)), 1)
    # Strands curve, so they may have a low solidity.
    is_unreliable = spans.min() < MIN_SPAN_FRACTION or (solidity < MIN_SOLIDITY and not is_strand)
    # If the mask fills an axis-aligned box, GrabCut found no edge.
    return (
        None
        if is_unreliable or (not target.polygon[0] and (mask[inside] > 0).mean() > MAX_FILL_FRACTION)
        else mask
    )


def _rasterize_line(shape: tuple[int, ...], endpoints: np.ndarray, width: int) -> np.ndarray:
    """Return a boolean mask of the line segment between the (2, 2) `endpoints`."""
    return (
        cv2.line(
            np.zeros(shape, np.uint8), *_to_fixed_point(endpoints).tolist(), 1, width, shift=SUBPIXEL_BITS
        )
        > 0
    )
