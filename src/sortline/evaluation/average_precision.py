"""COCO average precision (AP, mAP): the single evaluator for all models and exported files."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from scipy.sparse import csr_array

from sortline.ops.boxes import to_xywh
from sortline.structures.detections import Detections

IOU_THRESHOLD_COUNT = 10
RECALL_THRESHOLDS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class RankedMatches:
    """The COCO matches of one class's detections over all images, sorted by descending score."""

    image_indices: np.ndarray  # (detections,)
    is_true_positive: np.ndarray  # (IOU_THRESHOLD_COUNT, detections) bool
    is_false_positive: np.ndarray  # same shape; a detection on an ignored object is neither
    label_counts: np.ndarray  # (images,) number of objects of the class


@dataclass(frozen=True)
class AveragePrecisionResult:
    precision: np.ndarray  # (IOU_THRESHOLD_COUNT, 101 recalls, classes); NaN for a class without objects
    matches: Sequence[object]  # COCOeval's per-image results, ordered by class and then by image

    @cached_property
    def ranked_matches(self) -> list[RankedMatches]:
        """One entry per class. Lazy: parsing takes as long as evaluation, and only intervals and slices need it."""
        image_count = len(self.matches) // self.precision.shape[-1]
        return [
            _rank_matches(self.matches[start : start + image_count])
            for start in range(0, len(self.matches), image_count)
        ]

    @property
    def ap50(self) -> np.ndarray:
        return self.precision[0].mean(axis=0)

    @property
    def ap50_95(self) -> np.ndarray:
        return self.precision.mean(axis=(0, 1))

    @property
    def map50(self) -> float:
        return float(average_over_classes(self.ap50))

    @property
    def map50_95(self) -> float:
        return float(average_over_classes(self.ap50_95))


def average_over_classes(values: np.ndarray) -> np.ndarray:
    """Return the mean over the last axis, skipping NaN (classes without objects); NaN if all values are."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis=-1) / np.isfinite(values).sum(axis=-1)


def compute_average_precision(
    labels: Sequence[Detections],
    detections: Sequence[Detections],
    num_classes: int,
    area_range: tuple[float, float] = (0, 1e18),
) -> AveragePrecisionResult:
    """Compute COCO AP at IoU thresholds 0.5 to 0.95.

    Args:
        labels: Ground truth, one entry per image. Ignored objects are treated as `iscrowd`.
        detections: Predictions, one entry per image. There is no `maxDets` cap, as the model applies its own.
        num_classes: Number of classes, including those without objects.
        area_range: Minimum and maximum box area to evaluate, in square pixels.
    """
    evaluation = COCOeval_faster(
        _to_coco(labels, num_classes),
        _to_coco(detections, num_classes),
        "bbox",
        separate_eval=True,
        print_function=lambda *_: None,
    )
    evaluation.params.areaRng, evaluation.params.areaRngLbl = [list(area_range)], ["all"]
    evaluation.params.maxDets = [max([1, *map(len, detections)])]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = np.asarray(evaluation.eval["precision"])[..., 0, 0]
    return AveragePrecisionResult(np.where(precision < 0, np.nan, precision), evaluation._evalImgs_cpp)


def _to_coco(per_image: Sequence[Detections], num_classes: int) -> COCO:
    objects = Detections.merge(per_image)
    image_ids = np.repeat(np.arange(1, len(per_image) + 1), list(map(len, per_image)))
    columns = (
        image_ids,
        to_xywh(objects.xyxy),
        objects.class_id + 1,
        objects.score,
        objects.ignored.astype(int),
    )
    rows = zip(*(column.tolist() for column in columns), strict=True)
    annotations = [
        {
            "id": annotation_id,
            "image_id": image_id,
            "bbox": box,
            "area": box[2] * box[3],
            "category_id": category,
            "score": confidence,
            "iscrowd": is_crowd,
        }
        for annotation_id, (image_id, box, category, confidence, is_crowd) in enumerate(rows, 1)
    ]
    images = [{"id": index + 1} for index in range(len(per_image))]
    categories = [{"id": index + 1} for index in range(num_classes)]
    return COCO(
        {"images": images, "categories": categories, "annotations": annotations},
        print_function=lambda *_: None,
    )


def _rank_matches(image_matches: Sequence[object]) -> RankedMatches:
    """Parse and sort COCOeval's matches, which it exposes only through each image's `__getstate__`."""
    states: list = [matches.__getstate__() for matches in image_matches]
    scores = np.concatenate([state[2] for state in states])
    order = np.argsort(-scores, kind="stable")

    def stack_flags(field: int) -> np.ndarray:
        return np.hstack([np.array(state[field], bool).reshape(IOU_THRESHOLD_COUNT, -1) for state in states])[
            :, order
        ]

    matched = stack_flags(0)
    ignored = stack_flags(4)
    image_indices = np.repeat(np.arange(len(states)), [len(state[2]) for state in states])[order]
    label_counts = np.array([state[3].count(False) for state in states])
    return RankedMatches(image_indices, matched & ~ignored, ~matched & ~ignored, label_counts)


def compute_weighted_ap(ranking: RankedMatches, weights: np.ndarray) -> np.ndarray:
    """Return AP of shape (resamples, IOU_THRESHOLD_COUNT) for image `weights` of shape (resamples, images)."""
    resample_count, image_count = weights.shape
    image_weights = np.ascontiguousarray(weights.T)
    label_counts = ranking.label_counts @ image_weights
    result = np.zeros((IOU_THRESHOLD_COUNT, resample_count))
    for iou_index, (true_mask, false_mask) in enumerate(
        zip(ranking.is_true_positive, ranking.is_false_positive, strict=True)
    ):
        if not true_mask.any():
            continue
        is_true_positive = true_mask[true_mask | false_mask]
        image_indices = ranking.image_indices[true_mask | false_mask]
        # Precision only rises within a run of true positives, so the curve needs only each run's last point.
        run_indices = np.cumsum(np.append(False, is_true_positive[:-1] & ~is_true_positive[1:]))
        true_positives, false_positives = (
            (
                csr_array(
                    (np.ones(mask.sum()), (run_indices[mask], image_indices[mask])),
                    (run_indices[-1] + 1, image_count),
                )
                @ image_weights
            ).cumsum(0)
            for mask in (is_true_positive, ~is_true_positive)
        )
        precision = true_positives / np.maximum(true_positives + false_positives, 1e-12)
        precision = np.maximum.accumulate(precision[::-1])[::-1]
        recall_indices = np.searchsorted(
            RECALL_THRESHOLDS, true_positives / np.maximum(label_counts, 1), side="right"
        )
        result[iou_index] = (precision * np.diff(recall_indices, prepend=0, axis=0)).sum(axis=0) / len(
            RECALL_THRESHOLDS
        )
    return np.where(label_counts > 0, result, np.nan).T
