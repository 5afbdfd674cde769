"""Copy-paste augmentation: cutouts are rotated, matched in brightness, and pasted apart or touching."""

import cmath
import math
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from sortline.augment.cutouts import Cutout
from sortline.augment.scene import EDGE_POINT_COUNT, Scene
from sortline.io import images
from sortline.ops.boxes import small_box_iou
from sortline.structures.dataset import Dataset
from sortline.structures.detections import Detections

MIN_OVERLAP = 0.2
MAX_OVERLAP = 0.9
TOUCHING_PROBABILITY = 0.35
MAX_POSITION_ATTEMPTS = 6
SIZE_JITTER = 0.1
BRIGHTNESS_JITTER = 0.08
MAX_BRIGHTNESS_GAIN = 1.2
# Added to both brightnesses in their ratio, since a black belt is a poor measure of illumination.
BRIGHTNESS_OFFSET = 40
FULL_WEIGHT_CUTOUT_COUNT = 20


def estimate_max_overlap(train: Dataset) -> float:
    """Estimate the box overlap in the crowded parts of `train`, as a `small_box_iou`."""
    boxes_by_image = [record.objects.non_ignored.xyxy for record in train[:: len(train) // 200 + 1]]
    max_overlaps = [
        (small_box_iou(xyxy, xyxy) - np.eye(len(xyxy))).max(axis=1, initial=0) for xyxy in boxes_by_image
    ]
    return float(np.clip(np.percentile(np.concatenate([[0], *max_overlaps]), 85), MIN_OVERLAP, MAX_OVERLAP))


class DecodedCutout(NamedTuple):
    cutout: Cutout
    rgba: np.ndarray
    points: np.ndarray  # the keypoints, then the image's four corners, as complex numbers

    @classmethod
    def from_cutout(cls, cutout: Cutout) -> DecodedCutout:
        rgba = images.decode_png(cutout.png)
        height, width = rgba.shape[:2]
        corners = [(0, 0), (width, 0), (0, height), (width, height)]
        return cls(cutout, rgba, np.array([*cutout.keypoints, *corners]) @ [1, 1j])


class CopyPaste:
    """Points are complex numbers and boxes are lists here, since NumPy's overhead would dominate."""

    def __init__(
        self,
        cutouts: Sequence[Cutout],
        num_classes: int,
        max_overlap: float,
        rotate: bool,
        distractors: Sequence[Cutout] = (),
    ) -> None:
        self._max_overlap = max_overlap
        self._rotate = rotate
        self._cutouts_by_class: dict[int, list[DecodedCutout]] = defaultdict(list)
        for cutout in cutouts:
            self._cutouts_by_class[cutout.class_id].append(DecodedCutout.from_cutout(cutout))
        self._distractors = list(map(DecodedCutout.from_cutout, distractors))
        # Classes are sampled uniformly, but one with few cutouts less often, to prevent overfitting.
        counts = [len(self._cutouts_by_class[class_id]) for class_id in range(num_classes)]
        self._sampling_weights = np.sqrt([min(count, FULL_WEIGHT_CUTOUT_COUNT) for count in counts])

    def paste_cutouts(
        self,
        scene: Scene,
        count: int,
        zoom: float,
        class_weights: np.ndarray,
        rng: np.random.Generator,
        distractor_count: int = 0,
    ) -> None:
        """Paste up to `count` objects and `distractor_count` distractors in place, scaled by about `zoom`."""
        sampling_weights = self._sampling_weights * class_weights
        scalar_rng = random.Random(rng.random())  # faster than NumPy's for scalars
        selected = scalar_rng.sample(self._distractors, distractor_count)
        if sampling_weights.any():
            class_ids = scalar_rng.choices(range(len(sampling_weights)), sampling_weights.tolist(), k=count)
            selected += [scalar_rng.choice(self._cutouts_by_class[class_id]) for class_id in class_ids]
        if not selected:
            return
        instance_map = np.zeros(scene.image.shape[:2], np.uint16)
        occupied_boxes = scene.objects.xyxy.tolist()
        keypoints, pasted, angles = [], [], []
        for cutout, rgba, points in selected:
            rotation = scalar_rng.uniform(0, 360) * (self._rotate or not cutout.source_path)
            scale = zoom * (1 + scalar_rng.uniform(-1, 1) * SIZE_JITTER)
            linear = cmath.rect(scale, -math.radians(rotation))
            points = points * linear
            low, high = _compute_bounds(points[:EDGE_POINT_COUNT])
            half_size = (high - low) / 2 + cutout.padding * scale * (1 + 1j)
            center = self._find_free_position(half_size, occupied_boxes, scene.image.shape, scalar_rng)
            if center is None:
                continue
            occupied_boxes.append(_build_xyxy(center, half_size))
            shift = center - (low + high) / 2
            points += shift
            ratio = (scene.background_brightness + BRIGHTNESS_OFFSET) / (
                cutout.background_brightness + BRIGHTNESS_OFFSET
            )
            gain = 1.0 if math.isnan(ratio) else min(max(ratio, 1 / MAX_BRIGHTNESS_GAIN), MAX_BRIGHTNESS_GAIN)
            gain *= 1 + scalar_rng.uniform(-1, 1) * BRIGHTNESS_JITTER
            window, alpha = _blend_cutout(
                scene.image, rgba, linear, shift, _compute_bounds(points[-4:]), gain
            )
            instance_map[window][alpha > 160] = len(occupied_boxes)
            keypoints.append(points[:-4].view(float).reshape(1, -1, 2))
            pasted.append(cutout)
            angles.append((cutout.angle + rotation) % 180)
        added = Detections.from_arrays(
            occupied_boxes[len(scene.objects) :], [cutout.class_id for cutout in pasted], angle=angles
        )
        scene.objects = Detections.merge([scene.objects, added])
        scene.keypoints = np.concatenate([scene.keypoints, *keypoints])
        scene.origins = [
            (cutout.source_path, cutout.index) if cutout.source_path else None for cutout in pasted
        ]
        scene.instance_map = instance_map

    def _find_free_position(
        self,
        half_size: complex,
        occupied_boxes: list[list[float]],
        shape: tuple[int, ...],
        scalar_rng: random.Random,
    ) -> complex | None:
        """Return a center at which a box of `half_size` is within the overlap limit, or None."""
        if 2 * max(half_size.real, half_size.imag) > max(shape):
            return None
        neighbor = (
            scalar_rng.choice(occupied_boxes)
            if occupied_boxes and scalar_rng.random() < TOUCHING_PROBABILITY
            else None
        )
        for _ in range(MAX_POSITION_ATTEMPTS):
            x = scalar_rng.uniform(0, shape[1])
            y = scalar_rng.uniform(0, shape[0])
            if neighbor:
                direction = cmath.rect(scalar_rng.uniform(0.65, 1), scalar_rng.uniform(0, 2 * math.pi))
                x = (neighbor[0] + neighbor[2]) / 2 + direction.real * (
                    (neighbor[2] - neighbor[0]) / 2 + half_size.real
                )
                y = (neighbor[1] + neighbor[3]) / 2 + direction.imag * (
                    (neighbor[3] - neighbor[1]) / 2 + half_size.imag
                )
            is_inside = 0 <= x < shape[1] and 0 <= y < shape[0]
            if is_inside and not _exceeds_max_overlap(
                _build_xyxy(complex(x, y), half_size), occupied_boxes, self._max_overlap
            ):
                return complex(x, y)
        return None


def _exceeds_max_overlap(box: list[float], occupied_boxes: list[list[float]], max_overlap: float) -> bool:
    """Return whether the `small_box_iou` of `box` with any of `occupied_boxes` exceeds `max_overlap`."""
    left, top, right, bottom = box
    box_area = (right - left) * (bottom - top)
    return any(
        (min(right, x2) - max(left, x1)) * (min(bottom, y2) - max(top, y1))
        > max_overlap * min(box_area, (x2 - x1) * (y2 - y1))
        for x1, y1, x2, y2 in occupied_boxes
        if x1 < right and x2 > left and y1 < bottom and y2 > top
    )


def _compute_bounds(points: np.ndarray) -> tuple[complex, complex]:
    """Return the top left and bottom right corners of the bounding box of the complex `points`."""
    xs = points.real.tolist()
    ys = points.imag.tolist()
    return complex(min(xs), min(ys)), complex(max(xs), max(ys))


def _build_xyxy(center: complex, half_size: complex) -> list[float]:
    return [
        center.real - half_size.real,
        center.imag - half_size.imag,
        center.real + half_size.real,
        center.imag + half_size.imag,
    ]


def _blend_cutout(
    image: np.ndarray,
    rgba: np.ndarray,
    linear: complex,
    shift: complex,
    bounds: tuple[complex, complex],
    gain: float,
) -> tuple[tuple[slice, slice], np.ndarray]:
    """Alpha-blend `rgba` into `image` in place, with each point mapped to `linear * point + shift`.

    Return the slices of `image` that were modified, and the uint8 alpha within them.
    """
    low, high = bounds
    left = max(0, int(low.real))
    top = max(0, int(low.imag))
    window = np.s_[top : int(high.imag) + 1, left : int(high.real) + 1]
    background = image[window]
    # OpenCV measures from pixel centers, and keypoints from pixel corners.
    shift += (linear - 1) * (0.5 + 0.5j) - complex(left, top)
    matrix = np.array([[linear.real, -linear.imag, shift.real], [linear.imag, linear.real, shift.imag]])
    warped = cv2.warpAffine(rgba, matrix, background.shape[1::-1])
    alpha = cv2.extractChannel(warped, 3)
    attenuated = cv2.multiply(background, cv2.cvtColor(~alpha, cv2.COLOR_GRAY2RGB), scale=1 / 255)
    background[:] = cv2.addWeighted(cv2.cvtColor(warped, cv2.COLOR_RGBA2RGB), gain, attenuated, 1, 0)
    return window, alpha
