"""Segmentation of an item into a polygon, from the image and its box alone.

1. Among the ellipses inscribed in the box, select the one that color best separates from its surroundings.
2. Along rays from its center, find where the item's colors end. A ray that enters a touching item has no
   edge, and is interpolated from the adjacent rays.
3. Refine each point to the subpixel edge.

A ray crosses the contour once, so a bent strand or a ring cannot be traced.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from sortline.ops.boxes import box_centers, box_sizes

RAY_COUNT = 48
RAY_SAMPLE_RADII = np.linspace(0.5, 1.5, 33, dtype=np.float32)  # in radii of the ellipse
# Sigma of the prior on an edge's distance from the ellipse, in radii: before and after it is refitted.
EDGE_PRIOR_SIGMAS = (0.2, 0.12)
MAX_BOX_SCALE = 1.1  # no edge lies further out
WEAK_EDGE_FRACTION = 0.3  # of a typical strong one
MAX_RADIUS_JUMP = 0.12  # from the adjacent rays, in radii
MIN_EDGE_COUNT = 6
NOISE_GRAY_LEVELS = 3  # smaller color differences are noise
RIDGE_PENALTY = 0.01
SNAP_DISTANCE_PX = 2.5
SNAP_DISTANCE_FRACTION = 0.015  # of the box's long side, for large items

_RAY_INDICES = np.arange(RAY_COUNT)
_RAY_ANGLES = (2 * np.pi * _RAY_INDICES / RAY_COUNT).astype(np.float32)
_UNIT_CIRCLE = np.column_stack([np.cos(_RAY_ANGLES), np.sin(_RAY_ANGLES)])
_NEIGHBOR_INDICES = {
    radius: (_RAY_INDICES[:, None] + np.arange(-radius, radius + 1)) % RAY_COUNT for radius in (1, 3)
}
_WRAPPED_INDICES = np.arange(-4, RAY_COUNT + 4) % RAY_COUNT
_SNAP_STEPS = np.linspace(-1, 1, 13, dtype=np.float32)
_CHANNEL_SUM_MATRIX = np.ones((1, 3), np.float32)
_DERIVATIVE_KERNEL = np.array([[-1, -2, 0, 2, 1]], np.float32)
# Edges are located in linear intensity: a half-covered pixel has half the light, not half the stored value.
_GAMMA_DECODE_LUT = (np.arange(256, dtype=np.float32) / 255) ** 2.2
_TRIU_ROWS, _TRIU_COLUMNS = np.triu_indices(3)


def _build_ellipse_templates() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a point grid around the box from -1 to 1, and each ellipse's points and standardized mask.

    The ellipses that touch all four sides are (cos t, cos(t - phase)). Smaller copies serve loose boxes.
    """
    steps = np.linspace(-1.2, 1.2, 32, dtype=np.float32)
    x, y = np.meshgrid(steps, steps)
    ellipses, masks = [], []
    for scale in (1, 0.85):
        for phase in np.radians(np.arange(6, 175, 6)):
            ellipses.append(scale * np.column_stack([np.cos(_RAY_ANGLES), np.cos(_RAY_ANGLES - phase)]))
            inside = (x**2 + y**2 - 2 * x * y * np.cos(phase) < (scale * np.sin(phase)) ** 2).ravel()
            masks.append((inside - inside.mean()) / inside.std())
    return np.dstack([x, y]), np.array(ellipses, np.float32), np.array(masks, np.float32)


_GRID, _ELLIPSES, _MASKS = _build_ellipse_templates()


@dataclass(frozen=True)
class _QuadraticColorModel:
    """A quadratic function of color that is high on the item and low around it."""

    whitening: np.ndarray  # (3, 4), as `cv2.transform` takes it
    weights: np.ndarray  # (3, 4): the quadratic terms, then the linear ones

    def __call__(self, colors: np.ndarray) -> np.ndarray:
        whitened = cv2.transform(colors, self.whitening)
        return np.asarray(
            cv2.transform(cv2.transform(whitened, self.weights) * whitened, _CHANNEL_SUM_MATRIX)
        )


def trace_polygon(image: np.ndarray, xyxy: np.ndarray) -> np.ndarray:
    """Return the (RAY_COUNT, 2) float32 polygon, in pixels, of the item in box `xyxy` of the RGB `image`."""
    box = xyxy.astype(np.float32)
    half_size = np.maximum(box_sizes(box) / 2, 1)
    # `cv2.remap` fails on an image with a side over 32,767, so it gets only the region near the box.
    size = np.array(image.shape[1::-1])
    corner = (box[:2] - half_size - SNAP_DISTANCE_PX).astype(int).clip(0, size - 1)
    right, bottom = np.maximum((box[2:] + half_size + SNAP_DISTANCE_PX).astype(int), corner) + 1
    patch = image[corner[1] : bottom, corner[0] : right]
    origin = corner.astype(np.float32) + 0.5  # OpenCV measures from pixel centers
    return _trace_patch(patch, box_centers(box) - origin, half_size) + origin


def _trace_patch(patch: np.ndarray, box_center: np.ndarray, half_size: np.ndarray) -> np.ndarray:
    best_index, color_model = _fit_color_model(
        _sample_bilinear(patch, _GRID * half_size + box_center).astype(np.float32)
    )
    center = box_center
    radius_vectors = _ELLIPSES[best_index] * half_size
    bounds = [tuple((box_center + sign * MAX_BOX_SCALE * half_size).tolist()) for sign in (-1, 1)]
    for sigma in EDGE_PRIOR_SIGMAS:
        points = _compute_ray_points(center, radius_vectors, RAY_SAMPLE_RADII)
        colors = _sample_bilinear(patch, points).astype(np.float32)
        score_drop = np.maximum(-_compute_derivative(color_model(colors)), 0)
        strength = np.sqrt(score_drop * np.sqrt(_compute_squared_norm(_compute_derivative(colors))))
        strength *= cv2.inRange(points, *bounds)
        radii, has_edge = _find_edge_radii(strength, sigma)
        polygon = center + radius_vectors * radii[:, None]
        center, radius_vectors = _fit_ellipse(polygon)
    max_distance = max(SNAP_DISTANCE_PX, SNAP_DISTANCE_FRACTION * 2 * float(half_size.max()))
    return _snap_to_edges(patch, polygon, has_edge, max_distance)


def _fit_color_model(colors: np.ndarray) -> tuple[int, _QuadraticColorModel]:
    """Fit a ridge regression of each ellipse's mask on `colors`. Return the best one's index and model."""
    rows = colors.reshape(-1, 3)
    covariance, mean = cv2.calcCovarMatrix(rows, None, cv2.COVAR_NORMAL | cv2.COVAR_ROWS | cv2.COVAR_SCALE)
    matrix = np.linalg.inv(np.linalg.cholesky(covariance + NOISE_GRAY_LEVELS**2 * np.eye(3)))
    whitening = np.hstack([matrix, -matrix @ mean.T])
    whitened = cv2.transform(colors, whitening).reshape(-1, 3).T.copy()
    features = np.vstack([whitened, whitened[_TRIU_ROWS] * whitened[_TRIU_COLUMNS]])
    features -= features.mean(axis=1, keepdims=True)
    overlaps = features @ _MASKS.T
    solutions = (
        np.linalg.inv(features @ features.T + RIDGE_PENALTY * len(rows) * np.eye(len(features))) @ overlaps
    )
    best_index = int((overlaps * solutions).sum(axis=0).argmax())
    weights = np.zeros((3, 4))
    weights[:, 3] = solutions[:3, best_index]
    weights[_TRIU_ROWS, _TRIU_COLUMNS] = solutions[3:, best_index]
    return best_index, _QuadraticColorModel(whitening, weights)


def _find_edge_radii(strength: np.ndarray, sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each ray's radius, and whether it has an edge, from the (RAY_COUNT, steps) edge `strength`."""
    weighted_strength = strength * np.exp(-0.5 * ((RAY_SAMPLE_RADII - 1) / sigma) ** 2)
    support = cv2.GaussianBlur(weighted_strength[_WRAPPED_INDICES], (7, 5), 1.3, sigmaY=1)[4:-4]
    steps = (weighted_strength * support).argmax(axis=1)
    radii = RAY_SAMPLE_RADII[steps]
    peaks = strength[_RAY_INDICES, steps]
    has_edge = peaks > WEAK_EDGE_FRACTION * np.sort(peaks)[3 * RAY_COUNT // 4]
    has_edge &= np.abs(radii - _compute_running_median(radii, 3)) < MAX_RADIUS_JUMP
    if has_edge.sum() < MIN_EDGE_COUNT:
        return np.ones(RAY_COUNT, np.float32), has_edge
    filled = np.interp(_RAY_INDICES, _RAY_INDICES[has_edge], radii[has_edge], period=RAY_COUNT)
    return (_compute_running_median(filled, 1)[_NEIGHBOR_INDICES[1]] @ [0.25, 0.5, 0.25]).astype(
        np.float32
    ), has_edge


def _fit_ellipse(polygon: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the center and radius vectors of the ellipse with the second moments of `polygon`."""
    moments = cv2.moments(polygon)
    center = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
    covariance = np.array([[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]])
    radius_vectors = 2 * _UNIT_CIRCLE @ np.linalg.cholesky(covariance / moments["m00"]).T
    return center.astype(np.float32), radius_vectors.astype(np.float32)


def _snap_to_edges(
    patch: np.ndarray, polygon: np.ndarray, has_edge: np.ndarray, max_distance: float
) -> np.ndarray:
    """Move each point with an edge along its normal, to the strongest gradient within `max_distance`."""
    x, y = (polygon[_NEIGHBOR_INDICES[1][:, 2]] - polygon[_NEIGHBOR_INDICES[1][:, 0]]).T
    normals = np.column_stack([y, -x]) * (max_distance / np.maximum(np.hypot(x, y), 1e-6))[:, None]
    intensity = cv2.LUT(
        _sample_bilinear(patch, _compute_ray_points(polygon, normals, _SNAP_STEPS)), _GAMMA_DECODE_LUT
    )
    squared_gradient = _compute_squared_norm(intensity[:, 1:] - intensity[:, :-1])
    offsets = (
        squared_gradient @ ((_SNAP_STEPS[1:] + _SNAP_STEPS[:-1]) / 2) / (squared_gradient.sum(axis=1) + 1e-9)
    )
    return polygon + normals * (offsets * has_edge)[:, None]


def _compute_ray_points(starts: np.ndarray, directions: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Compute (RAY_COUNT, steps, 2) points, as complex numbers so that it takes one pass over memory."""
    points = starts.view(np.complex64) + directions.view(np.complex64) * steps
    return points.view(np.float32).reshape(RAY_COUNT, -1, 2)


def _sample_bilinear(patch: np.ndarray, points: np.ndarray) -> np.ndarray:
    return np.asarray(cv2.remap(patch, points, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE))


def _compute_derivative(values: np.ndarray) -> np.ndarray:
    return np.asarray(cv2.filter2D(values, -1, _DERIVATIVE_KERNEL))


def _compute_squared_norm(colors: np.ndarray) -> np.ndarray:
    return np.asarray(cv2.transform(colors * colors, _CHANNEL_SUM_MATRIX))


def _compute_running_median(values: np.ndarray, radius: int) -> np.ndarray:
    return np.sort(values[_NEIGHBOR_INDICES[radius]], axis=1)[:, radius]
