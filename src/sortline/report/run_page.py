"""The report of a pipeline run: the promotion decision, followed by the metrics and examples."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from sortline.evaluation.anomalies import AnomalousItem
from sortline.evaluation.matching import ERROR_KINDS, FALSE_NEGATIVE, MatchResult, match_detections
from sortline.inference.postprocessing import DecisionThresholds
from sortline.io import images
from sortline.ops.crops import crop_square
from sortline.report import plots
from sortline.report.advice import generate_recommendations
from sortline.report.page import write_page
from sortline.report.qc_page import build_qc_context
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections
from sortline.structures.plan import TrainingPlan
from sortline.visualization import draw_crop, draw_thumbnail, overlay_heatmap

GROUND_TRUTH_COLOR = (0, 200, 70)
PREDICTION_COLOR = (255, 0, 140)
SAMPLE_IMAGE_COUNT = 6
SAMPLE_IMAGE_SIZE_PX = 560
MAX_ERRORS_PER_KIND = 6
MAX_LISTED_SUSPECTS = 18
MAX_LISTED_ANOMALIES = 12
ANOMALY_CROP_SIZE_PX = 192


@dataclass(frozen=True)
class RunReport:
    """The stage outputs that the page shows. Each dict is the content of a JSON file in `reports/`."""

    dataset: Dataset
    predictions: Dataset
    thresholds: DecisionThresholds
    plan: TrainingPlan
    tuning_measurements: list[dict[str, Any]]
    results: dict[str, Any]
    split_summary: dict[str, Any]
    training_curve: list[dict[str, float]]
    qc_summary: dict[str, Any]
    qc_directory: Path
    promotion_decision: dict[str, Any]
    export_summary: dict[str, Any]
    unlabeled_frames: list[tuple[str, np.ndarray, Detections]]  # name, RGB image and detections
    saliency_maps: list[bytes]
    scene_grid: bytes
    anchor_plot: str


def write_run_page(path: Path, report: RunReport) -> None:
    dataset = report.dataset
    results = report.results
    curve = report.training_curve
    records_by_path = {record.path: record for record in dataset}
    load_image = lru_cache(2)(lambda path: dataset.load_image(records_by_path[path]))
    matches = [
        (
            records_by_path[record.path],
            match_detections(records_by_path[record.path].objects, report.thresholds.apply(record.objects)),
        )
        for record in report.predictions.select_split("test")
    ]

    def render_crop(path: str, label: Detections, detection: Detections) -> bytes:
        colors = [GROUND_TRUTH_COLOR] * len(label) + [PREDICTION_COLOR] * len(detection)
        return images.encode_jpeg(draw_crop(load_image(path), Detections.merge([label, detection]), colors))

    def render_suspect(suspect: dict[str, Any]) -> bytes:
        box = Detections.from_arrays([suspect["xyxy"]], [0])
        if suspect["labelled_as"]:
            return render_crop(suspect["photo"], box, Detections.from_arrays())
        return render_crop(suspect["photo"], Detections.from_arrays(), box)

    def render_anomaly(item: AnomalousItem) -> bytes:
        crop = crop_square(load_image(item["photo"]), np.array(item["xyxy"]), ANOMALY_CROP_SIZE_PX)
        heatmap = (
            images.resize_image(np.array(item["heat"], np.uint8), ANOMALY_CROP_SIZE_PX, ANOMALY_CROP_SIZE_PX)
            / 255
        )
        return images.encode_jpeg(np.vstack([crop, overlay_heatmap(crop, heatmap)]))

    errors = sorted(
        (
            error
            for record, match_result in matches
            for error in _iter_detection_errors(record, match_result, dataset.classes)
        ),
        key=lambda error: -error["score"],
    )
    worst_errors = {
        kind: [error for error in errors if error["kind"] == kind][:MAX_ERRORS_PER_KIND]
        for kind in ERROR_KINDS
    }
    for error in (error for kind_errors in worst_errors.values() for error in kind_errors):
        error["picture"] = render_crop(error["photo"], error["label"], error["detection"])
    loss_labels = {name: name.replace("_", " ") for name in curve[0] if name.endswith("_loss")}
    write_page(
        path,
        "run.html",
        **build_qc_context(report.qc_directory, report.qc_summary),
        results=results,
        split=report.split_summary,
        classes=dataset.classes,
        verdict=report.promotion_decision,
        exported=report.export_summary,
        plan=report.plan,
        planning=report.tuning_measurements,
        steps=list(generate_recommendations(results, report.split_summary["splits"], report.qc_summary)),
        worst=worst_errors,
        suspects=[
            suspect | {"picture": render_suspect(suspect)}
            for suspect in results["suspects"][:MAX_LISTED_SUSPECTS]
        ],
        unusual=[
            item | {"picture": render_anomaly(item)} for item in results["unusual"][:MAX_LISTED_ANOMALIES]
        ],
        samples=[
            (
                record.path,
                images.encode_jpeg(
                    draw_thumbnail(load_image(record.path), match_result.detections, SAMPLE_IMAGE_SIZE_PX)
                ),
            )
            for record, match_result in matches[:: max(1, len(matches) // SAMPLE_IMAGE_COUNT)][
                :SAMPLE_IMAGE_COUNT
            ]
        ],
        frames=[
            (name, images.encode_jpeg(draw_thumbnail(frame, detections, SAMPLE_IMAGE_SIZE_PX)))
            for name, frame, detections in report.unlabeled_frames
        ],
        heat_maps=report.saliency_maps,
        scene_sheet=report.scene_grid,
        anchor_plot=report.anchor_plot,
        loss_plot=plots.plot_training_curves(curve, loss_labels, "loss"),
        score_plot=plots.plot_training_curves(
            curve, {"val_map50": "mAP50", "val_map50_95": "mAP50-95"}, "on validation photos"
        ),
        precision_recall_plot=plots.plot_precision_recall(results["precision_recall"], dataset.classes),
    )


def _iter_detection_errors(
    record: ImageRecord, match_result: MatchResult, classes: list[str]
) -> Iterator[dict[str, Any]]:
    """Yield the errors of one image. `score` ranks them: the confidence, or a false negative's box area."""

    def make_error(kind: str, label: Detections, detection: Detections, score: float) -> dict[str, Any]:
        captions = [f"labelled {classes[class_id]}" for class_id in label.class_id]
        captions += [f"model: {classes[class_id]} {score:.2f}" for class_id in detection.class_id]
        return {
            "kind": kind,
            "photo": record.path,
            "label": label,
            "detection": detection,
            "score": score,
            "said": captions,
        }

    for index in np.flatnonzero(np.isin(match_result.detection_kinds, ERROR_KINDS)):
        label = match_result.labels[np.arange(len(match_result.labels)) == match_result.target_indices[index]]
        yield make_error(
            match_result.detection_kinds[index],
            label,
            match_result.detections[[index]],
            float(match_result.detections.score[index]),
        )
    for index in np.flatnonzero(match_result.label_kinds == FALSE_NEGATIVE):
        label = match_result.labels[[index]]
        yield make_error(
            FALSE_NEGATIVE,
            label,
            Detections.from_arrays(),
            float(np.prod(label.xyxy[0, 2:] - label.xyxy[0, :2])),
        )
