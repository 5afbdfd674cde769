"""Label error detection: labels ranked by how confidently the model disagrees with them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypedDict

import numpy as np

from sortline.data.qc.tags import SUSPECTS_FIELD, ResolvedBoxes
from sortline.evaluation.matching import MATCH_IOU_THRESHOLD
from sortline.inference.postprocessing import DecisionThresholds
from sortline.ops.boxes import box_iou
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections

SUSPECT_THRESHOLD = 0.4
# False negatives and false positives are more common than class errors, so those two kinds rank lower.
UNDETECTED_BASE_SCORE, UNLABELED_PENALTY = 0.45, 0.15
UNLABELED_THRESHOLD = UNLABELED_PENALTY + SUSPECT_THRESHOLD
UNDETECTED_THRESHOLD = 0.05
UNLABELED_IOU_THRESHOLD = 0.3


@dataclass(frozen=True, slots=True)
class SuspectLabel:
    error_score: float  # from -1 (the model confidently agrees with the label) to 1
    reason: str
    image_path: str
    split: str
    index: int  # into the image's objects; -1 for an object without a label
    labeled_class: str
    predicted_class: str
    xyxy: tuple[float, ...]

    STORED_NAMES: ClassVar = {
        "error_score": "doubt",
        "image_path": "photo",
        "labeled_class": "labelled_as",
        "predicted_class": "model_says",
    }


class SuspectLabelRow(TypedDict):
    """A `SuspectLabel` as stored in results.json."""

    doubt: float
    reason: str
    photo: str
    split: str
    index: int
    labelled_as: str
    model_says: str
    xyxy: list[float]


def rank_suspect_labels(dataset: Dataset, candidates: Sequence[Detections]) -> list[SuspectLabel]:
    """Return all labels and all confident unlabeled detections, sorted by descending `error_score`."""
    ranked = [
        suspect
        for record, image_candidates in zip(dataset, candidates, strict=True)
        for suspect in _score_labels(record, image_candidates, dataset.classes)
    ]
    return sorted(ranked, key=lambda suspect: -suspect.error_score)


def filter_unresolved_suspects(
    suspects: Iterable[SuspectLabelRow], dataset: Dataset, resolved_rows: Iterable[Sequence[str]]
) -> list[SuspectLabelRow]:
    """Return the `suspects` for which `resolved_rows` holds no decision by the user."""
    return ResolvedBoxes(resolved_rows, SUSPECTS_FIELD).filter_unresolved(suspects, dataset)


def _score_labels(
    record: ImageRecord, candidates: Detections, class_names: Sequence[str]
) -> Iterator[SuspectLabel]:
    labels = record.objects

    def make_suspect(
        score: float, reason: str, index: int, predicted_class: str, box: list[float]
    ) -> SuspectLabel:
        labeled_class = class_names[labels.class_id[index]] if index >= 0 else ""
        xyxy = tuple(round(edge, 1) for edge in box)
        return SuspectLabel(
            round(score, 3), reason, record.path, record.split, index, labeled_class, predicted_class, xyxy
        )

    iou = box_iou(candidates.xyxy, labels.xyxy)
    candidate_indices, label_indices = np.nonzero(iou >= MATCH_IOU_THRESHOLD)
    scores = np.zeros((len(class_names), len(labels)))
    np.maximum.at(
        scores, (candidates.class_id[candidate_indices], label_indices), candidates.score[candidate_indices]
    )
    best_scores = scores.max(axis=0).tolist()
    best_class = scores.argmax(axis=0).tolist()
    label_selector = labels.class_id, np.arange(len(labels))
    label_scores = scores[label_selector]
    scores[label_selector] = 0
    margins = (scores.max(axis=0) - label_scores).tolist()
    boxes = labels.xyxy.tolist()
    for index in np.flatnonzero(~labels.ignored).tolist():
        if best_scores[index] < UNDETECTED_THRESHOLD:
            yield make_suspect(
                UNDETECTED_BASE_SCORE - 2 * best_scores[index], "no object here", index, "", boxes[index]
            )
        else:
            yield make_suspect(
                margins[index], "other class", index, class_names[best_class[index]], boxes[index]
            )
    unlabeled = candidates[iou.max(axis=1, initial=0) < UNLABELED_IOU_THRESHOLD]
    if unlabeled.score.sum() < UNLABELED_THRESHOLD:
        return
    confident = DecisionThresholds([UNLABELED_THRESHOLD] * len(class_names)).apply(unlabeled)
    for box, class_id, score in zip(
        confident.xyxy.tolist(), confident.class_id, confident.score.tolist(), strict=True
    ):
        yield make_suspect(score - UNLABELED_PENALTY, "not labelled", -1, class_names[class_id], box)
