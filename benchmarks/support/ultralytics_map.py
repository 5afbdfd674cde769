"""mAP as Ultralytics 8.3 computes it, for a fair comparison with runs that were published with it.

It interpolates precision linearly from the last recall reached to 0 at a recall of 1, where COCO counts nothing. That
raises mAP50-95, since the highest IoU thresholds reach little recall. It also caps a perfect score at 0.995.
"""

import numpy as np

from sortline.evaluation.average_precision import RECALL_THRESHOLDS, AveragePrecisionResult, RankedMatches


def compute_ultralytics_map(result: AveragePrecisionResult) -> dict[str, float]:
    ap = np.array(
        [_compute_class_ap(matches) for matches in result.ranked_matches if matches.label_counts.any()]
    )
    return {"older_map50": ap[:, 0].mean(), "older_map50_95": ap.mean()}


def _compute_class_ap(matches: RankedMatches) -> list[float]:
    """Return the area under one class's precision-recall curve at each IoU threshold."""
    areas = []
    for tp, fp in zip(matches.is_true_positive.cumsum(1), matches.is_false_positive.cumsum(1), strict=True):
        precision = np.r_[1, tp / np.maximum(tp + fp, 1), 0]
        recall = np.r_[0, tp / matches.label_counts.sum(), 1]
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        areas.append(float(np.trapezoid(np.interp(RECALL_THRESHOLDS, recall, envelope), RECALL_THRESHOLDS)))
    return areas
