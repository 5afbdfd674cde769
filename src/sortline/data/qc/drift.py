"""Data drift detection: compare image statistics of new images with those of the training images."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from sortline.data.loading.image_stats import compute_sharpness
from sortline.io import images

# Per feature: the description of a decrease, that of an increase, and the minimum change in log units.
DRIFT_FEATURES = (
    ("darker", "brighter", 0.15),
    ("lower in contrast", "higher in contrast", 0.2),
    ("more blurred", "sharper or noisier", 0.45),
    ("bluer", "redder", 0.08),
    ("more magenta", "greener", 0.06),
)
MIN_DRIFTED_FRACTION = 0.3


@dataclass(frozen=True)
class DriftResult:
    image_count: int
    reasons: list[str]  # empty when nothing has drifted


def compute_drift_features(image: np.ndarray, image_size: int) -> np.ndarray:
    """Return log brightness, contrast, sharpness and two color ratios, in the order of `DRIFT_FEATURES`.

    `image` is RGB uint8 of shape (height, width, 3). It is first resized to the model's long side,
    `image_size`.
    """
    resized, _ = images.resize_to_long_side(image, image_size)
    gray = cv2.cvtColor(resized, cv2.COLOR_RGB2GRAY)
    red, green, blue = np.array(cv2.mean(resized)[:3]) + 1
    brightness = gray.mean() + 1
    return np.log(
        [
            brightness,
            (gray.std() + 1) / brightness,
            compute_sharpness(gray) + 0.01,
            red / blue,
            2 * green / (red + blue),
        ]
    )


def detect_drift(training: Sequence[np.ndarray], new: Sequence[np.ndarray]) -> DriftResult:
    """Report each feature for which at least `MIN_DRIFTED_FRACTION` of `new` is out of range.

    The range is the 1st to 99th percentile of `training`, widened by the feature's minimum change.
    """
    low, high = np.percentile(training, [1, 99], axis=0)
    reasons = []
    for column, (decrease_text, increase_text, min_change) in enumerate(DRIFT_FEATURES):
        values = np.array(new)[:, column]
        for description, outlier_mask in (
            (decrease_text, values < low[column] - min_change),
            (increase_text, values > high[column] + min_change),
        ):
            if outlier_mask.mean() >= MIN_DRIFTED_FRACTION:
                reasons.append(
                    f"{outlier_mask.sum()} of {len(values)} new photos are {description} than the training photos."
                )
    return DriftResult(len(new), reasons)
