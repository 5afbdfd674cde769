"""Angle errors of the predictions, and accuracy of the orderliness grades derived from them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict

import cv2
import numpy as np

from sortline.evaluation.matching import match_detections
from sortline.inference.orderliness import DEFAULT_LIMITS_DEGREES, Orderliness
from sortline.ops.boxes import compute_angle_difference
from sortline.structures.dataset import Dataset
from sortline.structures.detections import Detections

# A detection without an angle gets the mean error of a random guess.
MISSING_ANGLE_ERROR_DEGREES = 45.0
MIN_ELONGATION = 2.0  # length over width


class AngleErrors(TypedDict):
    """Errors in degrees. The `long_` keys cover objects with an elongation of at least `MIN_ELONGATION`."""

    mean: float
    median: float
    objects: int
    long_mean: float | None
    long_objects: int


class GradeAgreement(TypedDict):
    agreement: float  # under the configured rule
    by_rule: dict[str, float]
    labelled: dict[str, int]  # image count by ground-truth grade


def compute_angle_errors(
    labels: Sequence[Detections], detections: Sequence[Detections]
) -> AngleErrors | None:
    """Compute angle errors over the matched objects whose label has an angle, or None if there are none."""
    match_results = [match_detections(*pair) for pair in zip(labels, detections, strict=True)]
    matched_labels = Detections.merge(
        [result.labels[result.matched_indices[result.matched_indices >= 0]] for result in match_results]
    )
    matched_detections = Detections.merge(
        [result.detections[result.matched_indices >= 0] for result in match_results]
    )
    has_angle = np.isfinite(matched_labels.angle)
    if not has_angle.any():
        return None
    errors = np.nan_to_num(
        compute_angle_difference(matched_labels.angle, matched_detections.angle),
        nan=MISSING_ANGLE_ERROR_DEGREES,
    )
    is_elongated = has_angle & (
        np.array(list(map(_compute_elongation, matched_labels.polygon))) >= MIN_ELONGATION
    )
    return {
        "mean": float(errors[has_angle].mean()),
        "median": float(np.median(errors[has_angle])),
        "objects": int(has_angle.sum()),
        "long_mean": float(errors[is_elongated].mean()) if is_elongated.any() else None,
        "long_objects": int(is_elongated.sum()),
    }


def _compute_elongation(polygon: list[float] | None) -> float:
    size = cv2.minAreaRect(np.array(polygon, np.float32).reshape(-1, 2))[1] if polygon else (0, 0)
    return float(max(size) / max(min(size), 1e-6))


def compute_grade_agreement(
    dataset: Dataset, detections: Sequence[Detections], orderliness: Orderliness
) -> GradeAgreement:
    """Compute the fraction of images whose `detections` and labels give the same orderliness grade."""

    def compute_grades(rule: Orderliness, per_image: Sequence[Detections]) -> list[str]:
        return [
            rule.get_grade(rule.compute_mean_angle(objects, dataset.classes, record.width, record.height))
            or "none"
            for record, objects in zip(dataset, per_image, strict=True)
        ]

    true_grades = compute_grades(orderliness, dataset.list_detections())
    agreement_by_rule = {}
    for name in DEFAULT_LIMITS_DEGREES:
        rule = orderliness if name == orderliness.rule else replace(orderliness, rule=name, limits=None)
        agreement_by_rule[name] = float(np.mean(np.array(compute_grades(rule, detections)) == true_grades))
    return {
        "agreement": agreement_by_rule[orderliness.rule],
        "by_rule": agreement_by_rule,
        "labelled": dict(Counter(true_grades)),
    }
