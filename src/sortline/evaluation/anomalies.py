"""Anomaly detection metrics (flag rates, AUROC), and the record of a top-scoring item."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from scipy.stats import mannwhitneyu

from sortline.evaluation.matching import match_detections
from sortline.inference.items import ANOMALY_THRESHOLD
from sortline.structures.detections import Detections


class FlaggedCount(TypedDict):
    count: int
    of: int


class AnomalyRates(TypedDict):
    good_flagged: FlaggedCount
    defects_flagged: FlaggedCount
    auroc: float | None  # None without both good items and defects


class AnomalousItem(TypedDict):
    photo: str
    xyxy: list[float]
    anomaly_score: float
    heat: list[list[int]]  # saliency map of the item's crop, in [0, 255]


def assign_true_classes(labels: Detections, detections: Detections) -> Detections:
    """Return the `detections` that match a label, with `class_id` set to that label's class."""
    result = match_detections(labels, detections)
    matched = result.detections[result.matched_indices >= 0]
    matched.class_id = result.labels.class_id[result.matched_indices[result.matched_indices >= 0]]
    return matched


def compute_anomaly_rates(
    labels: Sequence[Detections], detections: Sequence[Detections], defect_class_ids: Sequence[int]
) -> AnomalyRates | None:
    """Compute flag rates and AUROC over the matched `detections`, or None if none has an anomaly score."""
    matched = Detections.merge(list(map(assign_true_classes, labels, detections, strict=False)))
    matched = matched[~np.isnan(matched.anomaly_score)]
    if not len(matched):
        return None
    is_defect = np.isin(matched.class_id, defect_class_ids)
    good_scores = matched.anomaly_score[~is_defect]
    defect_scores = matched.anomaly_score[is_defect]
    return {
        "good_flagged": _count_flagged(good_scores),
        "defects_flagged": _count_flagged(defect_scores),
        "auroc": compute_auroc(good_scores, defect_scores),
    }


def compute_auroc(good_scores: np.ndarray, defect_scores: np.ndarray) -> float | None:
    """Return the probability that a defect scores higher than a good item, or None if either array is empty."""
    return (
        float(mannwhitneyu(defect_scores, good_scores).statistic / (len(good_scores) * len(defect_scores)))
        if len(good_scores) and len(defect_scores)
        else None
    )


def _count_flagged(scores: np.ndarray) -> FlaggedCount:
    return {"count": int((scores > ANOMALY_THRESHOLD).sum()), "of": len(scores)}
