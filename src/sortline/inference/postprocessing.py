"""Post-processing: from an image to a model's candidates, and from candidates to one decision per item."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sortline.inference.items import ANOMALY_THRESHOLD, ItemPredictions, group_rows
from sortline.inference.tiling import run_sliced_inference
from sortline.io import images
from sortline.ops.boxes import box_sizes, clip_boxes
from sortline.structures.dataset import Dataset
from sortline.structures.detections import Detections
from sortline.system.parallel import map_with_progress

# Runs a network: maps a (height, width, 3) uint8 image, or a batch of them, to its output rows.
type InferenceFunction = Callable[[np.ndarray], np.ndarray]


def as_batch(image: np.ndarray) -> np.ndarray:
    return image.reshape(-1, *image.shape[-3:])


@dataclass(frozen=True)
class DecisionThresholds:
    """The confidence and reject thresholds that a model stores to turn candidates into decisions."""

    scores: list[float]  # the minimum objectness, indexed by the item's most probable class
    reject: list[int] = field(default_factory=list)  # the IDs of the classes that the line ejects
    reject_from: float = 0.5  # threshold on the summed probability of those classes
    uncertain_below: float = 0  # threshold on the top class probability
    per_class: bool = False  # see `ItemPredictions.from_candidates`

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> DecisionThresholds:
        if "preferred" in stored:  # format 1 had no objectness
            return cls(stored["scores"], stored["preferred"], per_class=True)
        return cls(**stored)

    def group_candidates(self, candidates: Detections) -> ItemPredictions:
        return ItemPredictions.from_candidates(candidates, len(self.scores), self.per_class)

    def apply(self, candidates: Detections) -> Detections:
        return self.decide_items(self.group_candidates(candidates))

    def decide_items(self, items: ItemPredictions) -> Detections:
        """Return each detected item once, with its top class and its flags, in descending order of score."""
        items = self.filter_items(items)
        detections = self._add_flags(items.to_top1_detections(), items.probabilities)
        return detections[np.argsort(-detections.score, kind="stable")]

    def flag_candidates(self, candidates: Detections) -> Detections:
        """Return all `candidates`, each with the `uncertain` and `reject` flags of its item."""
        _, item_indices = group_rows(candidates, self.per_class)
        return self._add_flags(candidates, self.group_candidates(candidates).probabilities[item_indices])

    def _add_flags(self, detections: Detections, probabilities: np.ndarray) -> Detections:
        uncertain = probabilities.max(axis=1) < self.uncertain_below
        reject = self.compute_reject_mask(probabilities) | (detections.anomaly_score > ANOMALY_THRESHOLD)
        return replace(detections, uncertain=uncertain, reject=reject)

    def filter_items(self, items: ItemPredictions) -> ItemPredictions:
        """Apply the objectness thresholds, then NMS, which prefers a rejected box among duplicates."""
        items = items[items.objectness >= min(self.scores)]
        scores = np.array(self.scores, np.float32)
        min_objectness = scores[items.probabilities.argmax(axis=1)]
        rejected = self.compute_reject_mask(items.probabilities)
        if self.reject and not self.per_class:
            min_objectness[rejected] = np.minimum(min_objectness[rejected], scores[self.reject].min())
        keep_mask = items.objectness >= min_objectness
        items = items[keep_mask]
        return items[items.run_class_agnostic_nms(items.objectness + rejected[keep_mask])]

    def compute_reject_mask(self, probabilities: np.ndarray) -> np.ndarray:
        """Map (N, classes) to (N,) bool. An item whose probability is split between defects is a defect."""
        is_defect = np.zeros(len(self.scores), bool)
        is_defect[self.reject] = True
        return is_defect[probabilities.argmax(axis=1)] | (probabilities @ is_defect >= self.reject_from)


def run_proposal_network(
    network: InferenceFunction, image: np.ndarray, sizing: images.ResizeConfig
) -> Detections:
    """Return the proposal network's candidates, in pixels of `image`.

    `network` returns rows of left, top, right, bottom, score, class ID and angle.
    """
    resized, factors = images.preprocess_image(image, sizing)
    tile_size = sizing.get_tile_size(max(resized.shape))
    rows = (
        run_sliced_inference(network, resized, tile_size, sizing.overlap) if tile_size else network(resized)
    )
    xyxy = clip_boxes((rows[:, :4] / factors).astype(np.float32), image.shape[1], image.shape[0])
    has_area = (box_sizes(xyxy) > 0).all(axis=1)
    return Detections.from_arrays(xyxy[has_area], rows[has_area, 5], rows[has_area, 4], rows[has_area, 6])


def predict_dataset(dataset: Dataset, detect: Callable[[np.ndarray], Detections]) -> list[Detections]:
    """Run `detect` on each image of `dataset`, while other threads decode the next ones."""
    return list(map(detect, map_with_progress(dataset.load_image, dataset, "Detecting", buffer_size=1)))
