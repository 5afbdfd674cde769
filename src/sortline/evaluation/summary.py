"""All evaluation metrics of one model on one split."""

import math
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from sortline.evaluation.average_precision import (
    RECALL_THRESHOLDS,
    average_over_classes,
    compute_average_precision,
)
from sortline.evaluation.intervals import Bootstrap, ConfidenceInterval
from sortline.evaluation.matching import (
    compute_confusion_matrix,
    compute_error_costs,
    count_errors,
    match_detections,
)
from sortline.evaluation.reject_rates import RejectRates, compute_reject_rates
from sortline.evaluation.slices import SliceMetrics, compute_slice_metrics
from sortline.evaluation.thresholds import MIN_OBJECTS_PER_CLASS
from sortline.inference.postprocessing import DecisionThresholds
from sortline.structures.dataset import Dataset
from sortline.structures.detections import Detections


class DetectionMetrics(TypedDict):
    """Metrics at the model's confidence thresholds. A rate is None if its denominator is 0."""

    precision: float | None
    recall: float | None
    f1: float | None
    objects: int
    hits: int
    misses: int
    false_alarms: int


class ClassMetrics(DetectionMetrics):
    ap50: float | None  # None for a class without objects
    ap50_95: float | None
    threshold: float
    ap50_interval: ConfidenceInterval


class ItemRates(TypedDict):
    """Per-item rates at the model's confidence thresholds."""

    found: float | None  # class-agnostic recall
    named_right: float | None  # classification accuracy on the matched objects
    uncertain: float | None  # fraction of the detections
    boxes_per_object: float | None


class ErrorSummary(TypedDict):
    count: int
    map50_cost: float


PrecisionRecallPoint = TypedDict("PrecisionRecallPoint", {"class": str, "recall": float, "precision": float})


class EvaluationSummary(DetectionMetrics):
    map50: float
    map50_95: float
    photos: int
    groups: int
    items: ItemRates
    intervals: dict[str, ConfidenceInterval]
    classes: dict[str, ClassMetrics]
    confusion: list[list[int]]  # see `matching.compute_confusion_matrix`
    errors: dict[str, ErrorSummary]  # by kind
    slices: list[SliceMetrics]
    line: RejectRates | None
    precision_recall: list[PrecisionRecallPoint]


def summarize_evaluation(
    dataset: Dataset,
    candidates: Sequence[Detections],
    thresholds: DecisionThresholds,
    reject_class_ids: Sequence[int],
    max_passed: float | None,
    resample_count: int,
) -> EvaluationSummary:
    """Compute mAP from all `candidates`, and counts and rates from the detections that pass `thresholds`.

    Args:
        dataset: The labeled images of the split.
        candidates: Predictions before thresholding, one entry per image.
        thresholds: The model's decision thresholds.
        reject_class_ids: Classes that the line ejects. If empty, the result's `line` is None.
        max_passed: Target escape rate, or None.
        resample_count: Number of bootstrap resamples for the confidence intervals.
    """
    classes = dataset.classes
    labels = dataset.list_detections()
    overall = compute_average_precision(labels, candidates, len(classes))
    bootstrap = Bootstrap([record.group for record in dataset], resample_count)
    resampled_ap50, resampled_ap50_95 = bootstrap.resample_average_precision(overall)
    match_results = [
        match_detections(image_labels, thresholds.apply(image_candidates))
        for image_labels, image_candidates in zip(labels, candidates, strict=True)
    ]
    image_matrices = np.array([compute_confusion_matrix(result, len(classes)) for result in match_results])
    matrix = image_matrices.sum(axis=0)
    true_positives = image_matrices.diagonal(axis1=1, axis2=2)[:, :-1].sum(axis=1)
    labeled = image_matrices[:, :-1].sum(axis=(1, 2))
    detected = image_matrices[:, :, :-1].sum(axis=(1, 2))
    matched = image_matrices[:, :-1, :-1].sum(axis=(1, 2))
    error_counts = count_errors(match_results)
    error_costs = compute_error_costs(labels, candidates, len(classes))

    def summarize_class(class_id: int) -> ClassMetrics:
        object_count = matrix[class_id].sum()
        return {
            "ap50": overall.ap50[class_id],
            "ap50_95": overall.ap50_95[class_id],
            **_compute_detection_metrics(matrix[class_id, class_id], matrix[:, class_id].sum(), object_count),
            "threshold": thresholds.scores[class_id],
            "ap50_interval": bootstrap.compute_interval(resampled_ap50[:, class_id])
            if object_count >= MIN_OBJECTS_PER_CLASS
            else None,
        }

    summary: EvaluationSummary = {
        "map50": overall.map50,
        "map50_95": overall.map50_95,
        **_compute_detection_metrics(true_positives.sum(), detected.sum(), labeled.sum()),
        "photos": len(labels),
        "groups": bootstrap.group_count,
        "items": {
            "found": _divide_or_none(matched.sum(), labeled.sum()),
            "named_right": _divide_or_none(true_positives.sum(), matched.sum()),
            "uncertain": _divide_or_none(
                sum(result.detections.uncertain.sum() for result in match_results), detected.sum()
            ),
            "boxes_per_object": _divide_or_none(detected.sum(), labeled.sum()),
        },
        "intervals": {
            "found": bootstrap.compute_ratio_interval(matched, labeled),
            "named_right": bootstrap.compute_ratio_interval(true_positives, matched),
            "map50": bootstrap.compute_interval(average_over_classes(resampled_ap50)),
            "map50_95": bootstrap.compute_interval(average_over_classes(resampled_ap50_95)),
            "precision": bootstrap.compute_ratio_interval(true_positives, detected),
            "recall": bootstrap.compute_ratio_interval(true_positives, labeled),
        },
        "classes": {name: summarize_class(class_id) for class_id, name in enumerate(classes)},
        "confusion": matrix.tolist(),
        "errors": {
            kind: {"count": error_counts[kind], "map50_cost": error_costs[kind]} for kind in error_counts
        },
        "slices": compute_slice_metrics(dataset, candidates, overall),
        "line": compute_reject_rates(match_results, classes, reject_class_ids, max_passed, bootstrap)
        if reject_class_ids
        else None,
        "precision_recall": [
            {"class": name, "recall": recall, "precision": precision}
            for class_id, name in enumerate(classes)
            for recall, precision in zip(RECALL_THRESHOLDS, overall.precision[0, :, class_id], strict=True)
            if not math.isnan(precision)
        ],
    }
    return to_json_compatible(summary)


def _divide_or_none(numerator: int, denominator: int) -> float | None:
    return numerator / denominator if denominator else None


def _compute_detection_metrics(true_positives: int, detected: int, labeled: int) -> DetectionMetrics:
    return {
        "precision": _divide_or_none(true_positives, detected),
        "recall": _divide_or_none(true_positives, labeled),
        "f1": 2 * true_positives / (detected + labeled) if labeled else None,
        "objects": labeled,
        "hits": true_positives,
        "misses": labeled - true_positives,
        "false_alarms": detected - true_positives,
    }


def to_json_compatible[Value](value: Value) -> Value:
    """Convert NumPy scalars to Python scalars, round floats and replace NaN with None, recursively."""
    result: Any = value.item() if isinstance(value, np.generic) else value
    if isinstance(result, dict):
        result = {key: to_json_compatible(entry) for key, entry in result.items()}
    elif isinstance(result, list | tuple):
        result = [to_json_compatible(entry) for entry in result]
    elif isinstance(result, float):
        result = None if math.isnan(result) else round(result, 8)
    return result
