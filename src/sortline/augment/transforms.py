"""The albumentations transforms applied to every training crop."""

import inspect
import random
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import albumentations as A
import numpy as np

from sortline.errors import SortlineError, format_choice_hint
from sortline.io import images
from sortline.ops.boxes import box_sizes, compute_axis_endpoints
from sortline.structures.detections import Detections

type TransformOverrides = Mapping[str, Mapping[str, Any] | None]  # `train.augment`

ROTATE_90_TRANSFORM = "RandomRotate90"
# Each of these removes a cue that may distinguish classes: orientation or color.
LABEL_SENSITIVE_TRANSFORMS = ("HorizontalFlip", "VerticalFlip", ROTATE_90_TRANSFORM, "ColorJitter")
DEFAULT_TRANSFORMS: dict[str, dict[str, Any]] = {
    "HorizontalFlip": {"p": 0.5},
    "VerticalFlip": {"p": 0.5},
    "RandomRotate90": {"p": 1.0},
    "RandomBrightnessContrast": {"brightness_limit": 0.08, "contrast_limit": 0.2, "p": 0.8},
    "ColorJitter": {"brightness": 0.25, "contrast": 0.1, "saturation": 0.3, "hue": 0.02, "p": 0.8},
    "MotionBlur": {"blur_limit": 5, "p": 0.2},
}


def disable_transforms(names: Iterable[str], overrides: TransformOverrides) -> TransformOverrides:
    """Return `overrides` with probability 0 for each of `names` that it does not already set."""
    return {**{name: {"p": 0} for name in names}, **overrides}


def build_transforms(overrides: TransformOverrides) -> list[Any]:
    transform_classes = {
        name: transform_class
        for name, transform_class in vars(A).items()
        if isinstance(transform_class, type) and issubclass(transform_class, A.BasicTransform)
    }
    transforms = []
    for name in DEFAULT_TRANSFORMS | dict(overrides):
        if name not in transform_classes:
            raise SortlineError(
                f"train.augment: albumentations has no transform '{name}'. "
                f"{format_choice_hint(name, transform_classes)}"
            )
        arguments = DEFAULT_TRANSFORMS.get(name, {}) | dict(overrides.get(name) or {})
        valid_parameters = inspect.signature(transform_classes[name]).parameters
        unknown = [key for key in arguments if key not in valid_parameters]
        if unknown:
            raise SortlineError(
                f"train.augment.{name} has no setting '{unknown[0]}'. "
                f"{format_choice_hint(unknown[0], valid_parameters)}"
            )
        try:
            transform = transform_classes[name](**arguments)
        except (ValueError, TypeError) as error:
            details = [line.split("[type=")[0].strip() for line in str(error).splitlines()[1:3]]
            reason = " ".join(details) or error
            raise SortlineError(f"train.augment.{name} has a bad value in {arguments}: {reason}.") from None
        if transform.p:
            transforms.append(transform)
    return transforms


class Augmenter:
    """Applies the transforms one by one: `A.Compose` takes longer to validate boxes than they take to run."""

    def __init__(self, overrides: TransformOverrides, oriented: bool) -> None:
        self._transforms = build_transforms(overrides)
        self._oriented = oriented

    def __call__(
        self, image: np.ndarray, objects: Detections, rng: np.random.Generator
    ) -> tuple[np.ndarray, Detections, np.ndarray]:
        """Return the augmented square `image`, the remaining objects, and their indices in `objects`."""
        crop_size = len(image)
        scalar_rng = random.Random(rng.random())
        # A fifth column holds each box's index, to show which boxes a transform dropped.
        data = {
            "image": image,
            "bboxes": np.column_stack([objects.xyxy / crop_size, np.arange(len(objects))]),
        }
        if self._oriented:
            data["keypoints"] = _compute_axis_keypoints(objects)
        for transform in self._transforms:
            transform.set_random_state(rng, scalar_rng)
            data = transform(**data)
        image = data["image"]
        rows = np.asarray(data["bboxes"], np.float32).reshape(-1, 5)
        if image.dtype != np.uint8 or image.shape[2:] != (3,):
            raise SortlineError(
                f"train.augment must leave photos as 8-bit RGB, got {image.dtype} of shape {image.shape}. "
                "Remove Normalize, ToFloat and the like."
            )
        angle = objects.angle
        if self._oriented:
            angle = _compute_axis_angles(data["keypoints"][:, :2] / image.shape[1::-1], objects.angle)
        if image.shape[:2] != (crop_size, crop_size):
            image = images.resize_image(image, crop_size, crop_size)
        boxes = rows[:, :4].clip(0, 1) * crop_size
        keep_mask = box_sizes(boxes).min(axis=1) >= 1
        keep_indices = rows[keep_mask, 4].astype(int)
        return (
            image,
            replace(replace(objects, angle=angle)[keep_indices], xyxy=boxes[keep_mask]),
            keep_indices,
        )


def _compute_axis_keypoints(objects: Detections) -> np.ndarray:
    """Return (2N, 5) keypoints: two on each object's axis, padded with albumentations' three columns."""
    endpoints = compute_axis_endpoints(objects.xyxy, np.nan_to_num(objects.angle))
    points = ((endpoints + endpoints.mean(axis=1, keepdims=True)) / 2).reshape(-1, 2)
    return np.column_stack([points, np.zeros((len(points), 3))])


def _compute_axis_angles(points: np.ndarray, original_angles: np.ndarray) -> np.ndarray:
    """Compute (N,) degrees from the transformed (2N, 2) axis keypoints; NaN where `original_angles` is."""
    if len(points) != 2 * len(
        original_angles
    ):  # a transform dropped or mirrored points, so the axes are unknown
        return np.full_like(original_angles, np.nan)
    dx, dy = (points[1::2] - points[::2]).T
    return np.where(np.isnan(original_angles), original_angles, np.degrees(np.arctan2(-dy, dx)) % 180).astype(
        np.float32
    )
