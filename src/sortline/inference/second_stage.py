"""The second stage, which runs on crops of the full-resolution image.

The crop classifier classifies an item and refines its box, and the anomaly scorer gives its anomaly score.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from sortline.inference.items import MIN_SCORE, ItemPredictions
from sortline.inference.postprocessing import DecisionThresholds, InferenceFunction, run_proposal_network
from sortline.io.images import ResizeConfig
from sortline.ops.boxes import box_area, clip_boxes
from sortline.ops.crops import convert_crop_to_image_boxes, crop_square
from sortline.structures.detections import Detections

# Items with lower objectness are nearly all background, and there can be hundreds.
MIN_SECOND_STAGE_OBJECTNESS = 0.05
SCORER_CROP_SIZE = 96  # pixels; at 64 it separates defects clearly less well
DINO_RESCORE_THRESHOLD = 0.2  # two good items in five score higher; at 0.4, foreign bodies are missed
CROP_BATCH_SIZE = 4  # crops; a quarter faster than one at a time, and larger batches gain little more


@dataclass(frozen=True)
class StageFusion:
    """The weights that combine the outputs of the two stages, fitted on the validation set."""

    crop_size: int  # in pixels
    proposal_weight: float = 0.5  # of the class logits
    classifier_weight: float = 1.0
    box_weight: float = 1.0  # 0 keeps the proposal's box, and 1 takes the crop classifier's
    # Top class probability from which an item is skipped; None skips none.
    skip_confidence: float | None = None

    STORED_NAMES: ClassVar = {
        "crop_size": "side",
        "proposal_weight": "finder_weight",
        "classifier_weight": "grader_weight",
        "skip_confidence": "sure_from",
    }

    def select_items(self, items: ItemPredictions) -> np.ndarray:
        """Return an (N,) mask of the items that the crop classifier runs on."""
        selection_mask = items.objectness >= MIN_SECOND_STAGE_OBJECTNESS
        if self.skip_confidence is not None:
            selection_mask &= items.probabilities.max(axis=1) < self.skip_confidence
        return selection_mask

    def fuse_outputs(self, items: ItemPredictions, outputs: np.ndarray) -> ItemPredictions:
        """Fuse `items` with the crop classifier's `outputs`: rows of four box edges, then class logits."""
        logits = (
            self.proposal_weight * compute_log_probabilities(items) + self.classifier_weight * outputs[:, 4:]
        )
        exp_logits = np.exp(logits - logits.max(axis=1, keepdims=True))
        xyxy = items.xyxy + self.box_weight * (
            convert_crop_to_image_boxes(outputs[:, :4], items.xyxy) - items.xyxy
        )
        return replace(items, xyxy=xyxy, probabilities=exp_logits / exp_logits.sum(axis=1, keepdims=True))

    def update_items(
        self, items: ItemPredictions, selection_mask: np.ndarray, outputs: np.ndarray, width: int, height: int
    ) -> ItemPredictions:
        """Return all `items` of an image, with `outputs` fused into those in `selection_mask`."""
        fused = self.fuse_outputs(items[selection_mask], outputs)
        xyxy = items.xyxy.copy()
        refined_boxes = clip_boxes(fused.xyxy, width, height)
        xyxy[selection_mask] = np.where(
            box_area(refined_boxes)[:, None] > 0, refined_boxes, xyxy[selection_mask]
        )
        probabilities = items.probabilities.copy()
        probabilities[selection_mask] = fused.probabilities
        return replace(items, xyxy=xyxy, probabilities=probabilities)


def remove_duplicate_items(items: ItemPredictions) -> ItemPredictions:
    """Run NMS again, since two loose boxes on one item coincide after box refinement."""
    refined_indices = np.flatnonzero(items.objectness >= MIN_SECOND_STAGE_OBJECTNESS)
    keep_mask = items.objectness < MIN_SECOND_STAGE_OBJECTNESS
    keep_mask[
        refined_indices[items[refined_indices].run_class_agnostic_nms(items.objectness[refined_indices])]
    ] = True
    return items[keep_mask]


def compute_log_probabilities(items: ItemPredictions) -> np.ndarray:
    """Compute smoothed log probabilities: an omitted class scored below `MIN_SCORE`, not 0."""
    return np.log(items.probabilities + MIN_SCORE)


def predict_crops(
    network: InferenceFunction, image: np.ndarray, xyxy: np.ndarray, crop_size: int, output_size: int
) -> np.ndarray:
    """Run `network` on a square crop around each box.

    The batch size is `CROP_BATCH_SIZE` or 1, because a runtime compiles a model for each input shape.

    Args:
        network: Maps a uint8 batch of crops to one output row per crop.
        image: RGB uint8 array of shape (height, width, 3).
        xyxy: Boxes of shape (N, 4), in pixels of `image`.
        crop_size: Width and height of each resized crop, in pixels.
        output_size: Number of values in an output row.

    Returns:
        Array of shape (N, output_size).
    """
    crops = [crop_square(image, box, crop_size) for box in xyxy]
    batched_count = len(crops) - len(crops) % CROP_BATCH_SIZE
    rows = [
        network(np.stack(crops[start : start + CROP_BATCH_SIZE]))
        for start in range(0, batched_count, CROP_BATCH_SIZE)
    ]
    rows += map(network, crops[batched_count:])
    return np.concatenate([np.zeros((0, output_size), np.float32), *rows])


def run_crop_classifier(
    network: InferenceFunction, image: np.ndarray, items: ItemPredictions, crop_size: int
) -> np.ndarray:
    return predict_crops(network, image, items.xyxy, crop_size, 4 + items.probabilities.shape[1])


@dataclass(frozen=True)
class TwoStageDetector:
    """A detector's networks, in any runtime."""

    proposal_network: InferenceFunction
    sizing: ResizeConfig
    num_classes: int
    crop_classifier: InferenceFunction | None = None
    fusion: StageFusion | None = None
    anomaly_scorer: InferenceFunction | None = None
    dino_scorer: InferenceFunction | None = None

    @property
    def without_scorers(self) -> TwoStageDetector:
        return replace(self, anomaly_scorer=None, dino_scorer=None)

    def predict_proposals(self, image: np.ndarray) -> Detections:
        """Return the candidates of the proposal network alone."""
        return run_proposal_network(self.proposal_network, image, self.sizing)

    def predict_candidates(self, image: np.ndarray) -> Detections:
        proposals = self.predict_proposals(image)
        if not (self.crop_classifier or self.anomaly_scorer):
            return proposals
        return self._run_second_stage(
            image, ItemPredictions.from_candidates(proposals, self.num_classes)
        ).to_candidates()

    def detect(self, image: np.ndarray, thresholds: DecisionThresholds) -> Detections:
        """Return `thresholds.apply(self.predict_candidates(image))`, skipping low-objectness items early."""
        items = thresholds.group_candidates(self.predict_proposals(image))
        return thresholds.decide_items(
            self._run_second_stage(image, items[items.objectness >= min(thresholds.scores)])
        )

    def _run_second_stage(self, image: np.ndarray, items: ItemPredictions) -> ItemPredictions:
        items = remove_duplicate_items(self.classify_items(image, items)) if self.crop_classifier else items
        return self.score_items(image, items) if self.anomaly_scorer else items

    def score_items(self, image: np.ndarray, items: ItemPredictions) -> ItemPredictions:
        """Return `items` with their anomaly scores."""
        selection_mask = items.objectness >= MIN_SECOND_STAGE_OBJECTNESS
        scores = items.anomaly_score.copy()
        scores[selection_mask] = self.compute_anomaly_scores(image, items.xyxy[selection_mask])
        return replace(items, anomaly_score=scores)

    def compute_anomaly_scores(self, image: np.ndarray, xyxy: np.ndarray) -> np.ndarray:
        """Compute (N,) scores. DINOv2 replaces the fast scores above `DINO_RESCORE_THRESHOLD`."""
        scores = self.compute_fast_anomaly_scores(image, xyxy)
        if self.dino_scorer:
            # One crop at a time, since dynamic INT8 quantization takes its scales from the entire batch.
            for index in np.flatnonzero(scores[:, 0] > DINO_RESCORE_THRESHOLD):
                scores[index, 0] = self.dino_scorer(crop_square(image, xyxy[index], SCORER_CROP_SIZE))[0]
        return scores[:, 0]

    def compute_fast_anomaly_scores(self, image: np.ndarray, xyxy: np.ndarray) -> np.ndarray:
        """Compute (N, 2) anomaly scores, relative to the good items and to the belt. NaN if unavailable."""
        if not self.anomaly_scorer:
            return np.full((len(xyxy), 2), np.nan, np.float32)
        return predict_crops(self.anomaly_scorer, image, xyxy, SCORER_CROP_SIZE, 2)

    def classify_items(self, image: np.ndarray, items: ItemPredictions) -> ItemPredictions:
        """Return `items` in the same order, with the selected ones updated by the crop classifier."""
        if not (self.crop_classifier and self.fusion):
            return items
        selection_mask = self.fusion.select_items(items)
        outputs = run_crop_classifier(
            self.crop_classifier, image, items[selection_mask], self.fusion.crop_size
        )
        return self.fusion.update_items(items, selection_mask, outputs, image.shape[1], image.shape[0])
