"""Evaluate an exported model on labeled images, with one runtime and its embedded confidence thresholds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from sortline.evaluation.average_precision import AveragePrecisionResult, compute_average_precision
from sortline.evaluation.matching import MatchResult, compute_confusion_matrix, match_detections
from sortline.evaluation.reject_rates import ErrorCounts, LineErrorCounter
from sortline.inference import runtimes
from sortline.inference.detector import OnnxDetector
from sortline.ops.boxes import SAME_ITEM_IOU_THRESHOLD, box_iou, compute_nms_keep_mask
from sortline.structures.class_names import normalize_name
from sortline.structures.dataset import Dataset
from sortline.structures.detections import Detections

FALSE_NEGATIVE_RATE, FALSE_POSITIVE_RATE, DEFECT_ESCAPE_RATE, FALSE_REJECT_RATE = (
    "items missed",
    "false detections",
    "defects passed",
    "good product lost",
)


@dataclass(frozen=True)
class ModelPerformance:
    dataset: Dataset
    candidates: list[Detections]
    match_results: list[MatchResult]  # at the exported confidence thresholds

    @cached_property
    def score(self) -> AveragePrecisionResult:
        return compute_average_precision(
            self.dataset.list_detections(), self.candidates, len(self.dataset.classes)
        )

    @cached_property
    def confusion_matrices(self) -> np.ndarray:
        """Counts of shape (images, true class, predicted class). The last class is the background."""
        return np.array(
            [
                compute_confusion_matrix(match_result, len(self.dataset.classes))
                for match_result in self.match_results
            ]
        )

    def compute_error_rates(self, reject_class_ids: Sequence[int]) -> dict[str, ErrorCounts]:
        """Return the error counts by rate name.

        The false reject rate applies even without `reject_class_ids`, because the anomaly score also rejects.
        """
        counter = LineErrorCounter(self.match_results, reject_class_ids)
        escapes = {DEFECT_ESCAPE_RATE: counter.escapes} if reject_class_ids else {}
        return {
            FALSE_NEGATIVE_RATE: counter.false_negatives,
            FALSE_POSITIVE_RATE: counter.false_positives,
            **escapes,
            FALSE_REJECT_RATE: counter.false_rejects,
        }


@dataclass
class ModelEvaluator:
    """A model on one runtime. Detections are cached, so inference runs once per image."""

    detector: OnnxDetector
    renamed_classes: Mapping[str, str] = field(default_factory=dict)  # model class name to current name
    _detection_cache: dict[str, Detections] = field(default_factory=dict)

    def evaluate_dataset(
        self, dataset: Dataset, merged_classes: Mapping[str, str] | None = None
    ) -> ModelPerformance:
        """Evaluate on `dataset`. `merged_classes` maps class names again, for labels that predate a split."""
        uncached_records = [record for record in dataset if record.sha256 not in self._detection_cache]
        uncached_dataset = replace(dataset, classes=self.detector.classes, photos=uncached_records)
        for record, detections in zip(
            uncached_records, self.detector.predict_dataset_candidates(uncached_dataset), strict=True
        ):
            self._detection_cache[record.sha256] = detections
        names = [self.renamed_classes.get(name, name) for name in self.detector.classes]
        names = [(merged_classes or {}).get(name, name) for name in names]
        candidates, match_results = [], []
        for record in dataset:
            detections = self._detection_cache[record.sha256]
            thresholded = self.detector.metadata.thresholds.apply(detections).remap_classes(
                names, dataset.classes
            )
            match_results.append(match_detections(record.objects, thresholded))
            detections = detections.remap_classes(names, dataset.classes)
            candidates.append(
                detections
                if len(set(map(normalize_name, names))) == len(names)
                else _suppress_duplicates(detections)
            )
        return ModelPerformance(dataset, candidates, match_results)


def create_evaluators(model_file: Path) -> dict[str, ModelEvaluator]:
    """Return an evaluator for full precision (first), and for each usable reduced-precision runtime."""
    detector = OnnxDetector(model_file, runtimes.ONNX)
    evaluators = {runtimes.ONNX: ModelEvaluator(detector)}
    for runtime in detector.usable_runtimes:
        if runtime not in runtimes.FULL_PRECISION_RUNTIMES:
            evaluators[runtime] = ModelEvaluator(OnnxDetector(model_file, runtime))
    return evaluators


def _suppress_duplicates(detections: Detections) -> Detections:
    """Apply per-class non-maximum suppression (NMS), since merged classes give one object two boxes."""
    detections = detections[np.argsort(-detections.score, kind="stable")]
    same_class = detections.class_id[:, None] == detections.class_id[None]
    return detections[
        compute_nms_keep_mask(
            same_class & (box_iou(detections.xyxy, detections.xyxy) > SAME_ITEM_IOU_THRESHOLD)
        )
    ]


def has_objects(dataset: Dataset) -> bool:
    return any(dataset.count_objects_by_class().values())
