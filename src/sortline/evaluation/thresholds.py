"""Selection of the confidence (objectness) and reject probability thresholds on the validation set."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sortline.evaluation.matching import MATCH_IOU_THRESHOLD, match_detections
from sortline.inference.items import ItemPredictions
from sortline.inference.postprocessing import DecisionThresholds
from sortline.ops.boxes import box_iou
from sortline.structures.detections import Detections

# With fewer objects, per-class metrics are mostly noise.
MIN_OBJECTS_PER_CLASS = 20
# With fewer validation objects, one object changes a metric by more than 1%, so a tie is inconclusive.
MIN_OBJECTS_TO_COMPARE = 100
# Scores are calibrated, so the grid ends at 0.5: an item with a higher probability is always reported.
CONFIDENCE_THRESHOLD_GRID = np.arange(10, 51) / 100
# Beta squared of the F-score. A false negative is costly: the item is neither counted nor ejected.
FALSE_NEGATIVE_COST = 4
MIN_THRESHOLD = 0.005


def select_confidence_threshold(
    labels: Sequence[Detections], candidates: Sequence[Detections], num_classes: int
) -> float:
    """Return the default confidence threshold for inference, which applies to an item's objectness.

    It is the lowest value of the grid whose class-agnostic F-score is near the maximum.
    """
    lowest_thresholds = DecisionThresholds([float(CONFIDENCE_THRESHOLD_GRID[0])] * num_classes)
    match_results = []
    for image_labels, image_candidates in zip(labels, candidates, strict=True):
        items = lowest_thresholds.filter_items(lowest_thresholds.group_candidates(image_candidates))
        match_results.append(
            match_detections(image_labels, replace(items.to_top1_detections(), score=items.objectness))
        )
    objectness = np.concatenate([result.detections.score for result in match_results])
    is_true_positive = np.concatenate([result.matched_indices >= 0 for result in match_results])
    label_count = len(Detections.merge(labels).non_ignored)
    keep_mask = objectness >= CONFIDENCE_THRESHOLD_GRID[:, None]
    f_score = (
        (1 + FALSE_NEGATIVE_COST)
        * (keep_mask & is_true_positive).sum(axis=1)
        / np.maximum(keep_mask.sum(axis=1) + FALSE_NEGATIVE_COST * label_count, 1)
    )
    # New scenes have more low-confidence items than the validation set, so take the plateau's lower end.
    # A difference of one object is noise.
    plateau = CONFIDENCE_THRESHOLD_GRID[f_score >= f_score.max() - max(0.005, 1 / max(label_count, 1))]
    return float(plateau[0])


def lower_reference_threshold(
    thresholds: DecisionThresholds,
    labels: Sequence[Detections],
    candidates: Sequence[Detections],
    reference_class_id: int,
) -> DecisionThresholds:
    """Lower the threshold of the orderliness reference class to half the 5th percentile of its top scores.

    An image without a detected reference has no orderliness grade, whereas a duplicate box is harmless.
    """
    top_scores = [
        (image_candidates.score * (image_candidates.class_id == reference_class_id)).max(initial=0)
        for image_labels, image_candidates in zip(labels, candidates, strict=True)
        if reference_class_id in image_labels.class_id
    ]
    if not top_scores:
        return thresholds
    return _lower_class_thresholds(
        thresholds,
        [reference_class_id],
        max(round(float(np.percentile(top_scores, 5)) / 2, 3), MIN_THRESHOLD),
    )


def lower_reject_thresholds(
    thresholds: DecisionThresholds,
    labels: Sequence[Detections],
    candidates: Sequence[Detections],
    max_passed: float,
) -> DecisionThresholds:
    """Lower the objectness and reject thresholds until each reject class meets a target escape rate.

    Args:
        thresholds: The thresholds to start from, with the reject classes.
        labels: The labels of each validation image.
        candidates: The unthresholded detections of the same images.
        max_passed: Target fraction of each reject class that may escape.
    """
    pairs = zip(labels, candidates, strict=True)
    rows = np.vstack(
        [
            _score_defects(image_labels, thresholds.group_candidates(image_candidates), thresholds)
            for image_labels, image_candidates in pairs
        ]
    )
    groups = [rows[rows[:, 0] == class_id] for class_id in thresholds.reject]
    # If a class is rare, the pooled defects must meet the target too.
    groups += [rows] if min(map(len, groups)) < MIN_OBJECTS_PER_CLASS else []
    objectness = [1.0]
    probabilities = [thresholds.reject_from]
    for group in groups:
        required = group[np.argsort(group[:, 1] * group[:, 2])][math.floor(max_passed * len(group)) :]
        reachable = required[required[:, 1] * required[:, 2] >= MIN_THRESHOLD]
        objectness += reachable[:, 1].tolist()
        probabilities += reachable[:, 2].tolist()
    lowered = _lower_class_thresholds(thresholds, thresholds.reject, _round_down(min(objectness)))
    return replace(lowered, reject_from=_round_down(min(probabilities)))


def _score_defects(labels: Detections, items: ItemPredictions, thresholds: DecisionThresholds) -> np.ndarray:
    """Return shape (labeled defects, 3): class ID, and the matched item's objectness and defect probability."""
    defects = labels[np.isin(labels.class_id, thresholds.reject) & ~labels.ignored]
    if not len(items):
        return np.column_stack([defects.class_id, np.zeros((len(defects), 2))])
    matched_objectness = (box_iou(defects.xyxy, items.xyxy) >= MATCH_IOU_THRESHOLD) * items.objectness
    defect_probability = items.probabilities[:, thresholds.reject].sum(axis=1)
    return np.column_stack(
        [
            defects.class_id,
            matched_objectness.max(axis=1),
            defect_probability[matched_objectness.argmax(axis=1)],
        ]
    )


def _lower_class_thresholds(
    thresholds: DecisionThresholds, class_ids: Sequence[int], max_threshold: float
) -> DecisionThresholds:
    scores = [
        min(threshold, max_threshold) if class_id in class_ids else threshold
        for class_id, threshold in enumerate(thresholds.scores)
    ]
    return replace(thresholds, scores=scores)


def _round_down(value: float) -> float:
    return math.floor(value * 1000) / 1000
