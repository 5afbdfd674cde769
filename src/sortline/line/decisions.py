"""The class and the reject decision of a tracked item."""

import math
from collections.abc import Sequence

import numpy as np

from sortline.inference.detector import ModelMetadata
from sortline.inference.items import ANOMALY_THRESHOLD
from sortline.line.events import ItemDecision
from sortline.line.tracking import CONFIDENT_SCORE, Track
from sortline.structures.class_names import normalize_name


def is_defect(class_name: str, metadata: ModelMetadata) -> bool:
    return any(metadata.classes[class_id] == class_name for class_id in metadata.thresholds.reject)


def decide_track(
    track: Track, metadata: ModelMetadata, decisive: Sequence[str], is_blind: bool, reject_uncertain: bool
) -> ItemDecision:
    """Decide from the mean class probabilities of the views of `track`.

    A class in `decisive` overrides the mean if it reached `CONFIDENT_SCORE` in any view. If `is_blind` (a health
    alarm is active), the item is uncertain and its anomaly score is ignored.
    """
    thresholds = metadata.thresholds
    confident_names = {
        normalize_name(name): name
        for name, best_score in track.best_scores.items()
        if best_score >= CONFIDENT_SCORE
    }
    decisive_name = next(
        (confident_names[key] for key in map(normalize_name, decisive) if key in confident_names), None
    )
    name = decisive_name or track.graded_name
    mean_probabilities = np.array(
        [track.probabilities.get(class_name, 0) / track.views for class_name in metadata.classes]
    )
    is_low_confidence = (
        not decisive_name and track.probabilities[name] / track.views < thresholds.uncertain_below
    )
    is_uncertain = is_low_confidence or is_blind or track.viewed_badly
    reject_conditions = {
        "class": is_defect(name, metadata)
        or (not decisive_name and thresholds.compute_reject_mask(mean_probabilities[None])[0]),
        "anomaly": track.anomaly_score > ANOMALY_THRESHOLD and not is_blind,
        "uncertain": is_uncertain and reject_uncertain,
    }
    reasons = [reason for reason, is_met in reject_conditions.items() if is_met]
    return {
        "class": name,
        "score": round(track.best_scores[name], 3),
        "uncertain": is_uncertain,
        "anomaly_score": None if math.isnan(track.anomaly_score) else round(track.anomaly_score, 2),
        "reject": bool(reasons),
        "reasons": reasons,
    }
