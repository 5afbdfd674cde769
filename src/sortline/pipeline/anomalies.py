"""The part of the `evaluate` stage that fits the anomaly scorer, and scores the detections with it."""

import base64
import logging
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sortline.errors import TransientError
from sortline.evaluation.anomalies import AnomalousItem, assign_true_classes
from sortline.export.onnx_export import append_head, export_crop_network_to_onnx, quantize_matmuls
from sortline.inference import runtimes
from sortline.inference.detector import DINO_SCORER_KEY, SCORER_KEY, attach_anomaly_scorers
from sortline.inference.postprocessing import DecisionThresholds
from sortline.inference.second_stage import SCORER_CROP_SIZE, TwoStageDetector
from sortline.io.files import path_exists, write_json
from sortline.models.anomaly.scorer import AnomalyScorer, DinoFeatures
from sortline.models.hub import DINO_V2, fetch_timm_weights
from sortline.ops.crops import crop_square
from sortline.ops.sampling import sample_evenly
from sortline.pipeline import paths
from sortline.pipeline.frames import load_unlabeled_frames
from sortline.pipeline.workspace import Workspace
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.plan import TrainingPlan
from sortline.structures.region import Region
from sortline.system.parallel import get_worker_count, map_with_progress
from sortline.training.anomaly import (
    MAX_CROPS,
    AnomalyExamples,
    expand_validation_split,
    fit_anomaly_scorer,
    stack_crops,
)

logger = logging.getLogger(__name__)

OTHER_ITEMS_SCORED = 1000  # outside the test split, in search of unusual ones
MOST_UNUSUAL = 24
USUAL_CROPS = 32


def add_anomaly_scores(
    workspace: Workspace,
    dataset: Dataset,
    detected: Dataset,
    thresholds: DecisionThresholds,
    stages: TwoStageDetector,
    plan: TrainingPlan,
) -> tuple[Dataset, list[AnomalousItem]]:
    """Writes the scorers. Returns `detected` with scores in its test photos, and in a sample of the others."""
    write_json(workspace / paths.ANOMALY_SCORERS, {})
    settings = workspace.params.evaluate
    if not (plan.anomaly_score and settings.max_flagged):
        return detected, []
    in_train, in_val = (_found_items(dataset, detected, thresholds, split) for split in ("train", "val"))
    train, val = ([part] for part in expand_validation_split(in_train, in_val, thresholds.reject))
    # Single-object images show neither the belt nor its light, so the line's own items count as good too.
    frames = load_unlabeled_frames(workspace)
    on_the_line = [
        replace(photo, objects=stages.detect(frames.load_image(photo), thresholds)) for photo in frames
    ]
    train.append(frames.with_images(on_the_line[::2]))
    val.append(frames.with_images(on_the_line[1::2]))
    items = AnomalyExamples.from_items(train, val, thresholds.reject)
    if not items.has_enough_samples:
        logger.warning(
            "The model gets no anomaly score, since it finds too few good items. Label more photos."
        )
        return detected, []
    pretrained = workspace.train_params.pretrained
    opset = workspace.params.export.opset
    scorer = fit_anomaly_scorer(
        items, AnomalyExamples.from_belt(train, val), settings.max_flagged, pretrained
    )
    graphs = {SCORER_KEY: export_crop_network_to_onnx(scorer, SCORER_CROP_SIZE, opset)}
    if pretrained and settings.dinov2 and plan.dinov2:
        try:
            network = DinoFeatures(scorer.features, SCORER_CROP_SIZE, _dino_weights(pretrained))
            graphs[DINO_SCORER_KEY] = _dino_scorer(network, items, settings.max_flagged, opset)
        except TransientError as error:
            logger.warning(
                f"DINOv2's {error} Without it, the anomaly score finds fewer foreign bodies. "
                "Run `dvc repro -f evaluate` when it can be downloaded."
            )
    entries = {key: base64.b64encode(graph).decode() for key, graph in graphs.items()}
    write_json(workspace / paths.ANOMALY_SCORERS, entries)
    scored = _scored(
        detected, thresholds, attach_anomaly_scorers(stages, runtimes.ONNX, entries, get_worker_count())
    )
    return scored, _most_unusual(
        scored, thresholds, scorer, stack_crops(sample_evenly(items.train, USUAL_CROPS))
    )


def _dino_weights(pretrained: bool | str) -> Path:
    own = Path(pretrained, "dinov2.safetensors") if isinstance(pretrained, str) else None
    return own if own and path_exists(own) else fetch_timm_weights(DINO_V2)


def _dino_scorer(network: DinoFeatures, items: AnomalyExamples, share: float, opset: int) -> bytes:
    """It is fitted to the features of the INT8 network, so that their rounding counts as normal."""
    graph = quantize_matmuls(
        export_crop_network_to_onnx(network, SCORER_CROP_SIZE, opset, dynamic_batch=False)
    )
    run = runtimes.load_network(runtimes.ONNX, graph, concurrency=get_worker_count())

    def describe(crops: np.ndarray) -> Tensor:
        return torch.from_numpy(np.concatenate(list(map_with_progress(run, list(crops), "Describing items"))))

    width = sum(sum(columns.widths) for columns in network.columns)
    return append_head(graph, items.fit(network.columns, describe, share), width, opset)


def _found_items(dataset: Dataset, detected: Dataset, thresholds: DecisionThresholds, split: str) -> Dataset:
    """The detector's own boxes, as it will give them on the line, with the classes of their labels."""
    pairs = list(zip(dataset.select_split(split), detected.select_split(split), strict=True))
    return dataset.with_images(
        [
            replace(photo, objects=assign_true_classes(photo.objects, thresholds.apply(found.objects)))
            for photo, found in sample_evenly(pairs, MAX_CROPS)
        ]
    )


def _scored(detected: Dataset, thresholds: DecisionThresholds, stages: TwoStageDetector) -> Dataset:
    others = [photo for photo in detected if photo.split != "test"]
    found = sum(float(photo.objects.score.sum()) for photo in others)  # an item's scores add up to about 1
    enough = math.ceil(len(others) * OTHER_ITEMS_SCORED / max(found, 1))
    sampled = {photo.path for photo in sample_evenly(others, enough)}

    def with_scores(photo: ImageRecord) -> ImageRecord:
        if photo.split != "test" and photo.path not in sampled:
            return photo
        items = stages.score_items(detected.load_image(photo), thresholds.group_candidates(photo.objects))
        return replace(photo, objects=items.to_candidates())

    return detected.with_images(list(map_with_progress(with_scores, detected, "Scoring anomalies")))


def _most_unusual(
    scored: Dataset, thresholds: DecisionThresholds, scorer: AnomalyScorer, usual: np.ndarray
) -> list[AnomalousItem]:
    found = []
    for photo in scored:
        items = thresholds.apply(photo.objects[~np.isnan(photo.objects.anomaly_score)])
        # One that the photo's edge cuts is unusual for that alone.
        whole = Region(photo.width, photo.height).is_inside_bounds(items.xyxy).all(axis=1)
        found += [
            (float(items.anomaly_score[index]), photo, items.xyxy[index]) for index in np.flatnonzero(whole)
        ]
    found = sorted(found, key=lambda item: -item[0])[:MOST_UNUSUAL]
    if not found:
        return []
    crops = np.stack(
        [crop_square(scored.load_image(photo), box, SCORER_CROP_SIZE) for _, photo, box in found]
    )
    heat_maps = (255 * scorer.heat_maps(crops, usual)).round().astype(int).tolist()
    return [
        {"photo": photo.path, "xyxy": box.tolist(), "anomaly_score": round(score, 3), "heat": heat}
        for (score, photo, box), heat in zip(found, heat_maps, strict=True)
    ]
