"""Score calibration and the fusion weights of the two stages, fitted on the validation set."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, logit

from sortline.evaluation.average_precision import compute_average_precision
from sortline.evaluation.matching import match_detections
from sortline.evaluation.thresholds import MIN_OBJECTS_TO_COMPARE
from sortline.inference.items import ItemPredictions
from sortline.inference.postprocessing import InferenceFunction, predict_dataset
from sortline.inference.second_stage import (
    MIN_SECOND_STAGE_OBJECTNESS,
    StageFusion,
    TwoStageDetector,
    compute_log_probabilities,
    remove_duplicate_items,
    run_crop_classifier,
)
from sortline.models.postprocessing import ScoreCalibration
from sortline.ops.boxes import box_iou
from sortline.structures.dataset import Dataset
from sortline.structures.detections import Detections
from sortline.structures.plan import CropClassifierPlan

# At this class weight, even an overconfident network's second class stays above its minimum output score.
SOFT_CALIBRATION = ScoreCalibration(class_weight=0.25)
# Means of the Gaussian prior that regularizes each fit, with the weight of about four objects.
PRIOR_SLOPE = 2.0
PRIOR_SHIFT = 0.0
PRIOR_CLASS_WEIGHT = 0.75
PRIOR_FUSION_WEIGHTS = (0.4, 0.8)
PRIOR_STRENGTH = 2.0
BOX_WEIGHT_GRID = np.linspace(0, 1, 5)
SKIP_CONFIDENCE_GRID = (0.8, 0.9, 0.95, 0.99)
MAP_TOLERANCE = 0.002  # the largest mAP loss allowed for skipping the crop classifier


def fit_calibration(soft_detector: TwoStageDetector, val: Dataset) -> ScoreCalibration:
    """Fit Platt scaling of the objectness, and the class logits' inverse temperature, on `val`.

    `soft_detector` must run with `SOFT_CALIBRATION`.
    """
    predictions = [
        ItemPredictions.from_candidates(candidates, len(val.classes))
        for candidates in predict_dataset(val, soft_detector.predict_proposals)
    ]
    matches = [
        _match_items(labels, items) for labels, items in zip(val.list_detections(), predictions, strict=True)
    ]
    matched_indices = np.concatenate([matched_indices for _, matched_indices in matches])
    objectness = logit(np.concatenate([items.objectness for items, _ in matches]).clip(1e-4, 1 - 1e-4))
    sign = np.where(matched_indices >= 0, -1, 1)
    slope, shift = _minimize_with_prior(
        lambda platt: np.logaddexp(0, sign * (platt[0] * objectness + platt[1])).sum(),
        (PRIOR_SLOPE, PRIOR_SHIFT),
        [(0.5, None), (None, None)],
    )
    logits = np.concatenate(
        [compute_log_probabilities(items[matched_indices >= 0]) for items, matched_indices in matches]
    )
    class_id = _gather_matched_labels(
        val.list_detections(), [matched_indices for _, matched_indices in matches]
    ).class_id
    (class_weight,) = _minimize_with_prior(
        lambda weight: _compute_cross_entropy(weight[0] * logits / SOFT_CALIBRATION.class_weight, class_id),
        (PRIOR_CLASS_WEIGHT,),
        [(0.05, None)],
    )
    return ScoreCalibration(slope, shift, class_weight)


def fit_fusion(
    detector: TwoStageDetector, crop_classifier: InferenceFunction, plan: CropClassifierPlan, val: Dataset
) -> StageFusion:
    """Fit the weights that combine the two stages, and the confidence at which the second is skipped.

    Args:
        detector: The calibrated detector. Only its proposal network runs.
        crop_classifier: Maps crops to rows of four box edges and the class logits.
        plan: The crop size, and the largest fraction of items that may be classified.
        val: Labeled validation images.

    Returns:
        The fusion that classifies the fewest items while losing at most `MAP_TOLERANCE`.
    """
    predictions, outputs = [], []
    for record in val:
        image = val.load_image(record)
        items = ItemPredictions.from_candidates(detector.predict_proposals(image), len(val.classes))
        predictions.append(items[items.objectness >= MIN_SECOND_STAGE_OBJECTNESS])
        outputs.append(run_crop_classifier(crop_classifier, image, predictions[-1], plan.crop_size))
    fusion = _fit_fusion_weights(StageFusion(plan.crop_size), val.list_detections(), predictions, outputs)

    def compute_map(fusion: StageFusion) -> np.ndarray:
        detections = []
        for record, items, rows in zip(val, predictions, outputs, strict=True):
            selection_mask = fusion.select_items(items)
            updated = fusion.update_items(
                items, selection_mask, rows[selection_mask], record.width, record.height
            )
            detections.append(remove_duplicate_items(updated).to_candidates())
        result = compute_average_precision(val.list_detections(), detections, len(val.classes))
        return np.array([result.map50, result.map50_95])

    confidence = np.concatenate([items.probabilities.max(axis=1) for items in predictions])
    if plan.item_fraction < 1 and len(confidence):
        fusion = replace(fusion, skip_confidence=round(float(np.quantile(confidence, plan.item_fraction)), 4))
    if sum(val.count_objects_by_class().values()) < MIN_OBJECTS_TO_COMPARE:
        return fusion
    best_map = compute_map(fusion)
    skipping_fusions = (
        replace(fusion, skip_confidence=threshold)
        for threshold in SKIP_CONFIDENCE_GRID
        if threshold < (fusion.skip_confidence or 1)
    )
    return next(
        (option for option in skipping_fusions if (compute_map(option) >= best_map - MAP_TOLERANCE).all()),
        fusion,
    )


def _fit_fusion_weights(
    fusion: StageFusion,
    labels: Sequence[Detections],
    predictions: Sequence[ItemPredictions],
    outputs: Sequence[np.ndarray],
) -> StageFusion:
    indices_by_image = [
        _find_matched_indices(objects, items) for objects, items in zip(labels, predictions, strict=True)
    ]
    items = ItemPredictions.concatenate(
        [
            items[matched_indices >= 0]
            for items, matched_indices in zip(predictions, indices_by_image, strict=True)
        ]
    )
    rows = np.concatenate(
        [rows[matched_indices >= 0] for rows, matched_indices in zip(outputs, indices_by_image, strict=True)]
    )
    targets = _gather_matched_labels(labels, indices_by_image)
    logits = np.stack([compute_log_probabilities(items), rows[:, 4:]], axis=-1)
    weights = _minimize_with_prior(
        lambda weights: _compute_cross_entropy(logits @ weights, targets.class_id),
        PRIOR_FUSION_WEIGHTS,
        [(0, None)] * 2,
    )
    fusion = replace(fusion, proposal_weight=weights[0], classifier_weight=weights[1])

    def sum_iou(box_weight: float) -> float:
        boxes = replace(fusion, box_weight=box_weight).fuse_outputs(items, rows).xyxy
        return sum(
            float(box_iou(box[None], target_box[None])[0, 0])
            for box, target_box in zip(boxes, targets.xyxy, strict=True)
        )

    return replace(fusion, box_weight=float(max(BOX_WEIGHT_GRID, key=sum_iou)))


def _find_matched_indices(labels: Detections, items: ItemPredictions) -> np.ndarray:
    """Return each item's matched index in `labels.non_ignored`: -1 if unmatched, -2 if ignored."""
    # The class column carries each item's index through the matching.
    match_result = match_detections(
        labels, Detections.from_arrays(items.xyxy, np.arange(len(items)), items.objectness)
    )
    matched_indices = np.full(len(items), -2)
    matched_indices[match_result.detections.class_id] = match_result.matched_indices
    return matched_indices


def _match_items(labels: Detections, items: ItemPredictions) -> tuple[ItemPredictions, np.ndarray]:
    matched_indices = _find_matched_indices(labels, items)
    return items[matched_indices > -2], matched_indices[matched_indices > -2]


def _gather_matched_labels(
    labels: Sequence[Detections], indices_by_image: Sequence[np.ndarray]
) -> Detections:
    pairs = zip(labels, indices_by_image, strict=True)
    return Detections.merge(
        [objects.non_ignored[matched_indices[matched_indices >= 0]] for objects, matched_indices in pairs]
    )


def _compute_cross_entropy(logits: np.ndarray, class_id: np.ndarray) -> float:
    if not len(class_id):
        return 0
    return float(-log_softmax(logits.astype(float), axis=1)[np.arange(len(class_id)), class_id].sum())


def _minimize_with_prior(
    loss: Callable[[np.ndarray], float],
    prior_mean: Sequence[float],
    bounds: list[tuple[float | None, float | None]],
) -> list[float]:
    def compute_regularized_loss(values: np.ndarray) -> float:
        return loss(values) + PRIOR_STRENGTH * float(np.square(values - prior_mean).sum())

    return [
        round(value, 3) for value in minimize(compute_regularized_loss, prior_mean, bounds=bounds).x.tolist()
    ]
