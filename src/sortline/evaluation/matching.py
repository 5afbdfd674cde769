"""IoU matching of detections to labels, the confusion matrix, and TIDE error analysis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sortline.evaluation.average_precision import compute_average_precision
from sortline.ops.boxes import box_coverage, box_iou
from sortline.structures.detections import Detections

MATCH_IOU_THRESHOLD = 0.5
BACKGROUND_IOU_THRESHOLD = 0.1
TRUE_POSITIVE = "hit"
CLASSIFICATION_ERROR = "wrong class"
LOCALIZATION_ERROR = "poor box"
DUPLICATE_ERROR = "duplicate"
BACKGROUND_ERROR = "background"
FALSE_NEGATIVE = "missed"
ERROR_KINDS = (CLASSIFICATION_ERROR, LOCALIZATION_ERROR, DUPLICATE_ERROR, BACKGROUND_ERROR, FALSE_NEGATIVE)


@dataclass(frozen=True)
class MatchResult:
    """The matches of one image. Ignored objects, and detections that match only those, are excluded."""

    labels: Detections
    detections: Detections  # sorted by descending score
    matched_indices: np.ndarray  # for each detection, the index of its matched label, or -1
    target_indices: np.ndarray  # for each detection, the index of the label that its kind refers to, or -1
    detection_kinds: np.ndarray  # for each detection, `TRUE_POSITIVE` or one of `ERROR_KINDS`
    label_kinds: np.ndarray


def match_detections(labels: Detections, detections: Detections, within_class: bool = False) -> MatchResult:
    """Match one image's detections to its labels greedily, as COCO and FiftyOne do.

    In descending score order, each detection takes the unmatched label with the highest IoU, if that is at
    least `MATCH_IOU_THRESHOLD`.

    Args:
        labels: Ground truth, including ignored objects.
        detections: Predictions, in the same pixel coordinates.
        within_class: If True, a detection can only match a label of its own class.
    """
    ignored = labels[labels.ignored]
    labels = labels.non_ignored
    detections = detections[np.argsort(-detections.score, kind="stable")]
    iou = box_iou(detections.xyxy.astype(float), labels.xyxy.astype(float))
    same_class = detections.class_id[:, None] == labels.class_id[None]
    available_iou = iou * same_class if within_class else iou.copy()
    matched_indices = np.full(len(detections), -1)
    for index in np.flatnonzero(available_iou.max(axis=1, initial=0) >= MATCH_IOU_THRESHOLD):
        best = available_iou[index].argmax()
        if available_iou[index, best] >= MATCH_IOU_THRESHOLD:
            matched_indices[index] = best
            available_iou[:, best] = 0
    kinds = np.full(len(detections), BACKGROUND_ERROR, object)
    target_indices = np.full(len(detections), -1)
    for kind, eligible, min_iou in (
        (LOCALIZATION_ERROR, same_class, BACKGROUND_IOU_THRESHOLD),
        (CLASSIFICATION_ERROR, ~same_class & within_class, MATCH_IOU_THRESHOLD),
        (DUPLICATE_ERROR, same_class | (not within_class), MATCH_IOU_THRESHOLD),
    ):
        eligible_iou = iou * eligible
        has_kind = eligible_iou.max(axis=1, initial=0) >= min_iou
        if has_kind.any():
            kinds[has_kind] = kind
            target_indices[has_kind] = eligible_iou.argmax(axis=1)[has_kind]
    matched = np.flatnonzero(matched_indices >= 0)
    kinds[matched] = np.where(
        same_class[matched, matched_indices[matched]], TRUE_POSITIVE, CLASSIFICATION_ERROR
    )
    target_indices[matched] = matched_indices[matched]
    label_kinds = np.full(len(labels), FALSE_NEGATIVE, object)
    for kind in (LOCALIZATION_ERROR, CLASSIFICATION_ERROR, TRUE_POSITIVE):
        label_kinds[target_indices[kinds == kind]] = kind
    keep_mask = (matched_indices >= 0) | (
        box_coverage(detections.xyxy, ignored.xyxy).max(axis=1, initial=0) < MATCH_IOU_THRESHOLD
    )
    return MatchResult(
        labels,
        detections[keep_mask],
        matched_indices[keep_mask],
        target_indices[keep_mask],
        kinds[keep_mask],
        label_kinds,
    )


def compute_confusion_matrix(result: MatchResult, num_classes: int) -> np.ndarray:
    """Return counts indexed by [true class, predicted class]. Index `num_classes` is the background."""
    counts = np.zeros((num_classes + 1, num_classes + 1), int)
    true_class = np.append(result.labels.class_id, num_classes)[result.matched_indices]
    np.add.at(counts, (true_class, result.detections.class_id), 1)
    unmatched = np.setdiff1d(np.arange(len(result.labels)), result.matched_indices)
    np.add.at(counts[:, num_classes], result.labels.class_id[unmatched], 1)
    return counts


def count_errors(match_results: Sequence[MatchResult]) -> dict[str, int]:
    return {
        kind: sum(
            int(((result.label_kinds if kind == FALSE_NEGATIVE else result.detection_kinds) == kind).sum())
            for result in match_results
        )
        for kind in ERROR_KINDS
    }


def compute_error_costs(
    labels: Sequence[Detections], candidates: Sequence[Detections], num_classes: int
) -> dict[str, float]:
    """Compute the mAP50 gain from fixing each kind of error in isolation (TIDE, Bolya et al. 2020)."""
    match_results = [
        match_detections(*pair, within_class=True) for pair in zip(labels, candidates, strict=True)
    ]

    def compute_fixed_map50(kind: str | None) -> float:
        fixed_labels, fixed_detections = zip(
            *(_fix_errors(result, kind) for result in match_results), strict=True
        )
        return compute_average_precision(fixed_labels, fixed_detections, num_classes).map50

    baseline_map50 = compute_fixed_map50(None)
    return {
        kind: float(np.nan_to_num(max(compute_fixed_map50(kind) - baseline_map50, 0))) for kind in ERROR_KINDS
    }


def _fix_errors(result: MatchResult, kind: str | None) -> tuple[Detections, Detections]:
    """Return the labels and detections of `result` with all errors of `kind` corrected."""
    labels = result.labels
    detections = result.detections
    if kind == FALSE_NEGATIVE:
        return labels[result.label_kinds != FALSE_NEGATIVE], detections
    error_indices = np.flatnonzero((result.detection_kinds == kind) & (result.target_indices >= 0))
    error_indices = error_indices[result.label_kinds[result.target_indices[error_indices]] != TRUE_POSITIVE]
    # For a label without a true positive, the top-scoring error becomes one. Other errors are removed.
    label_indices, first_indices = np.unique(result.target_indices[error_indices], return_index=True)
    new_true_positives = replace(labels[label_indices], score=detections.score[error_indices[first_indices]])
    return labels, Detections.merge([detections[result.detection_kinds != kind], new_true_positives])
