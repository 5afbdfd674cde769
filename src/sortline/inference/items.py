"""Item predictions, which separate objectness from class probabilities.

A model outputs candidates: one row for each possible class of an item. The rows of one item have the same box
and angle, and their scores sum to its objectness.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sortline.ops.boxes import (
    SAME_ITEM_IOU_THRESHOLD,
    box_iou,
    compute_angle_difference,
    compute_nms_keep_mask,
)
from sortline.structures.detections import Detections

MIN_SCORE = 0.001
ANOMALY_THRESHOLD = 1
# Objects whose axes differ by more than this are distinct, whatever their IoU.
MAX_SAME_ITEM_DEGREES = 25
_ROW_KEY_DTYPE = np.dtype((np.void, 20))  # a box and an angle as float32


def group_rows(candidates: Detections, per_class: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each item's first row, and the item index of each row."""
    if per_class:
        return np.arange(len(candidates)), np.arange(len(candidates))
    row_keys = np.column_stack([candidates.xyxy, candidates.angle]).astype(np.float32, order="C")
    return np.unique(row_keys.view(_ROW_KEY_DTYPE)[:, 0], return_index=True, return_inverse=True)[1:]


@dataclass(slots=True)
class ItemPredictions:
    xyxy: np.ndarray  # (N, 4) float32
    angle: np.ndarray  # (N,) degrees, NaN for none
    objectness: np.ndarray  # (N,) the probability that an item is present
    probabilities: np.ndarray  # (N, classes) class probabilities, given that it is present
    anomaly_score: np.ndarray  # (N,) NaN until it is scored

    @classmethod
    def from_candidates(
        cls, candidates: Detections, num_classes: int, per_class: bool = False
    ) -> ItemPredictions:
        """Group rows into items. With `per_class` each row is an item, for models without objectness."""
        first_rows, item_indices = group_rows(candidates, per_class)
        scores = np.zeros((len(first_rows), num_classes), np.float32)
        scores[item_indices, candidates.class_id] = candidates.score
        objectness = scores.sum(axis=1)
        probabilities = scores / np.maximum(objectness, 1e-12)[:, None]
        return cls(
            candidates.xyxy[first_rows],
            candidates.angle[first_rows],
            objectness,
            probabilities,
            candidates.anomaly_score[first_rows],
        )

    @classmethod
    def concatenate(cls, parts: Sequence[ItemPredictions]) -> ItemPredictions:
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in cls.__slots__))

    def __len__(self) -> int:
        return len(self.objectness)

    def __getitem__(self, selection: np.ndarray) -> ItemPredictions:
        return ItemPredictions(*(getattr(self, name)[selection] for name in self.__slots__))

    def to_candidates(self) -> Detections:
        """Return a row for each item and class that reaches `MIN_SCORE`, in descending order of score."""
        scores = self.objectness[:, None] * self.probabilities
        item_indices, class_id = np.nonzero(scores >= MIN_SCORE)
        order = np.argsort(-scores[item_indices, class_id], kind="stable")
        item_indices = item_indices[order]
        class_id = class_id[order]
        return self[item_indices]._to_detections(class_id, scores[item_indices, class_id])

    def to_top1_detections(self) -> Detections:
        """Return one row per item, with its most probable class."""
        score = self.objectness * self.probabilities.max(axis=1)
        return self._to_detections(self.probabilities.argmax(axis=1), score)

    def _to_detections(self, class_id: np.ndarray, score: np.ndarray) -> Detections:
        return Detections.from_arrays(
            self.xyxy, class_id, score, self.angle, anomaly_score=self.anomaly_score
        )

    def run_class_agnostic_nms(self, rank: np.ndarray) -> np.ndarray:
        """Run non-maximum suppression (NMS) across classes. Return the kept indices by descending `rank`."""
        order = np.argsort(-rank, kind="stable")
        xyxy = self.xyxy[order]
        is_duplicate = box_iou(xyxy, xyxy) > SAME_ITEM_IOU_THRESHOLD
        np.fill_diagonal(is_duplicate, False)
        if not is_duplicate.any():
            return order
        angle = self.angle[order]
        first, second = np.nonzero(is_duplicate)
        is_duplicate[first, second] = ~(
            compute_angle_difference(angle[first], angle[second]) > MAX_SAME_ITEM_DEGREES
        )
        return order[compute_nms_keep_mask(is_duplicate)]
