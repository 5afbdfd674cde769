"""Select confidence thresholds on the validation split, then evaluate the trained model on the test split."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from functools import partial
from operator import attrgetter

from sortline.augment.single_objects import rescale_single_object_images
from sortline.data.parquet import write_dataset
from sortline.evaluation.angles import (
    AngleErrors,
    GradeAgreement,
    compute_angle_errors,
    compute_grade_agreement,
)
from sortline.evaluation.anomalies import AnomalousItem, AnomalyRates, compute_anomaly_rates
from sortline.evaluation.average_precision import compute_average_precision
from sortline.evaluation.crowded_scenes import CrowdedSceneMetrics, evaluate_crowded_scenes
from sortline.evaluation.summary import EvaluationSummary, summarize_evaluation, to_json_compatible
from sortline.evaluation.suspects import SUSPECT_THRESHOLD, SuspectLabel, rank_suspect_labels
from sortline.evaluation.thresholds import (
    lower_reference_threshold,
    lower_reject_thresholds,
    select_confidence_threshold,
)
from sortline.export.onnx_export import export_checkpoint_to_onnx
from sortline.inference import runtimes
from sortline.inference.postprocessing import DecisionThresholds
from sortline.inference.second_stage import TwoStageDetector
from sortline.io import images
from sortline.io.csv_files import write_csv
from sortline.io.files import write_bytes, write_json
from sortline.io.serialization import get_stored_names, to_stored_dict
from sortline.models.checkpoint import Checkpoint, load_checkpoint
from sortline.models.saliency import render_saliency_map
from sortline.pipeline import paths
from sortline.pipeline.anomalies import add_anomaly_scores
from sortline.pipeline.workspace import Workspace
from sortline.structures.class_names import resolve_class_ids
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections
from sortline.system.memory import configure_allocator
from sortline.system.parallel import get_worker_count, map_with_progress
from sortline.training.devices import set_thread_count

logger = logging.getLogger(__name__)

SALIENCY_MAP_COUNT = 3
# Predictions on the train split only serve to find label errors. On the pistachio dataset, skipping the crop
# classifier at this proposal confidence saves two thirds of its calls, and misses no suspect label.
TRAIN_SKIP_CONFIDENCE = 0.95
PRECISION_RECALL_METRICS = ("precision", "recall", "f1")


class EvaluationResults(EvaluationSummary):
    """The test split's summary, and the metrics that only this stage computes. The keys are those of results.json."""

    angle_error: AngleErrors | None
    orderliness: GradeAgreement | None
    synthetic_crowds: CrowdedSceneMetrics | None
    anomalies: AnomalyRates | None
    unusual: list[AnomalousItem]
    val: dict[str, float]
    generated: bool
    model_labelled: int  # count of test images
    suspects: list[dict[str, object]]  # each a serialized `SuspectLabel`


def run(workspace: Workspace) -> None:
    params = workspace.params
    dataset = workspace.load_dataset(paths.SPLIT_DATASET)
    settings = params.evaluate
    classes = dataset.classes
    reject_class_ids = resolve_class_ids(settings.reject, classes, "evaluate.reject")
    configure_allocator()
    set_thread_count()
    checkpoint = load_checkpoint(workspace / paths.CHECKPOINT)
    spec = checkpoint.spec
    detector = _build_onnx_detector(checkpoint, params.export.opset)
    candidates = _predict_candidates(dataset, detector)
    predictions = dataset.with_images(
        [replace(record, objects=detections) for record, detections in zip(dataset, candidates, strict=True)]
    )

    val_labels = dataset.select_split("val").list_detections()
    val_candidates = predictions.select_split("val").list_detections()
    score_thresholds = [select_confidence_threshold(val_labels, val_candidates, len(classes))] * len(classes)
    thresholds = DecisionThresholds(
        score_thresholds, reject_class_ids, uncertain_below=settings.uncertain_below
    )
    orderliness = settings.orderliness.to_orderliness()
    if orderliness:
        thresholds = lower_reference_threshold(
            thresholds, val_labels, val_candidates, orderliness.get_reference_class_id(classes)
        )
    if settings.max_passed:
        thresholds = lower_reject_thresholds(thresholds, val_labels, val_candidates, settings.max_passed)
    write_json(workspace / paths.THRESHOLDS, asdict(thresholds))
    predictions, anomalous_items = add_anomaly_scores(
        workspace, dataset, predictions, thresholds, detector, spec.plan
    )
    write_dataset(workspace / paths.DETECTIONS, predictions)

    test_set = dataset.select_split("test")
    test_candidates = predictions.select_split("test").list_detections()
    summary = summarize_evaluation(
        test_set, test_candidates, thresholds, reject_class_ids, settings.max_passed, settings.resamples
    )
    val_ap = compute_average_precision(val_labels, val_candidates, len(classes))
    suspects = rank_suspect_labels(dataset, candidates)
    test_detections = [thresholds.apply(detections) for detections in test_candidates]
    is_single_object_dataset = all(record.is_from_class_directory for record in test_set)
    results: EvaluationResults = {
        **summary,
        "angle_error": compute_angle_errors(test_set.list_detections(), test_detections)
        if spec.plan.oriented
        else None,
        "orderliness": compute_grade_agreement(test_set, test_detections, orderliness)
        if orderliness
        else None,
        "synthetic_crowds": to_json_compatible(
            evaluate_crowded_scenes(detector, rescale_single_object_images(test_set, spec.plan), spec.plan)
        )
        if is_single_object_dataset
        else None,
        "anomalies": compute_anomaly_rates(test_set.list_detections(), test_detections, reject_class_ids),
        "unusual": anomalous_items,
        "val": to_json_compatible({"map50": val_ap.map50, "map50_95": val_ap.map50_95}),
        "generated": any(record.generated for record in dataset),
        "model_labelled": sum(record.is_model_labeled for record in test_set),
        "suspects": [
            to_stored_dict(suspect) for suspect in suspects if suspect.error_score > SUSPECT_THRESHOLD
        ],
    }
    write_json(workspace / paths.EVALUATION_RESULTS, results)
    columns = get_stored_names(SuspectLabel)
    write_csv(
        workspace / paths.EVALUATION / "suspects.csv",
        list(columns.values()),
        map(attrgetter(*columns), suspects),
    )
    _write_dvc_metrics(workspace, results)
    most_crowded_first = sorted(test_set, key=lambda record: -len(record.objects))
    for index, record in enumerate(most_crowded_first[::3][:SALIENCY_MAP_COUNT]):
        saliency_map = render_saliency_map(
            checkpoint.proposal_network, test_set.load_image(record), spec.plan.sizing
        )
        write_bytes(workspace / paths.EVALUATION / f"heat-{index}.jpg", images.encode_jpeg(saliency_map))
    generated_suffix = " (generated photos)" if results["generated"] else ""
    logger.info(f"Test mAP50 {results['map50']:.3f}, mAP50-95 {results['map50_95']:.3f}{generated_suffix}.")
    if results["model_labelled"]:
        logger.warning(
            f"{results['model_labelled']} of the {len(test_set)} test photos are model-labelled, so these "
            "scores compare one model with another. Check and approve the photos in `sortline browse`."
        )
    if is_single_object_dataset:
        logger.info(
            "Each test photo shows one object, so the report scores crowded scenes only on synthetic images. "
            "Label a few real frames before you trust that score."
        )


def _build_onnx_detector(checkpoint: Checkpoint, opset: int) -> TwoStageDetector:
    """Run `checkpoint` in ONNX Runtime, which matches the exported file and is several times as fast as PyTorch."""
    proposal_onnx, classifier_onnx = export_checkpoint_to_onnx(checkpoint, opset)
    load_network = partial(runtimes.load_network, runtimes.ONNX, concurrency=get_worker_count())
    return replace(
        checkpoint.build_two_stage_detector(),
        proposal_network=load_network(proposal_onnx),
        crop_classifier=load_network(classifier_onnx) if classifier_onnx else None,
    )


def _predict_candidates(dataset: Dataset, detector: TwoStageDetector) -> list[Detections]:
    """Predict one image per thread, because the networks are too small to use several cores on one image."""
    train_detector = detector
    if detector.fusion:
        skip_confidence = min(detector.fusion.skip_confidence or 1, TRAIN_SKIP_CONFIDENCE)
        train_detector = replace(detector, fusion=replace(detector.fusion, skip_confidence=skip_confidence))

    def predict_record(record: ImageRecord) -> Detections:
        return (train_detector if record.split == "train" else detector).predict_candidates(
            dataset.load_image(record)
        )

    return list(map_with_progress(predict_record, dataset, "Detecting"))


def _select_keys(row: Mapping[str, object], keys: Iterable[str]) -> dict[str, object]:
    return {key: row[key] for key in keys}


def _write_dvc_metrics(workspace: Workspace, results: EvaluationResults) -> None:
    classes = {
        name: _select_keys(row, ("ap50", "ap50_95", *PRECISION_RECALL_METRICS, "objects", "threshold"))
        for name, row in results["classes"].items()
    }
    metrics = _select_keys(
        results,
        (
            "map50",
            "map50_95",
            *PRECISION_RECALL_METRICS,
            "hits",
            "misses",
            "false_alarms",
            "items",
            "val",
            "intervals",
            "generated",
        ),
    )
    metrics["model_labelled"] = results["model_labelled"]
    optional_metrics = _select_keys(results, ("angle_error", "orderliness", "synthetic_crowds", "anomalies"))
    metrics |= {name: value for name, value in optional_metrics.items() if value}
    if results["line"]:
        metrics["defects_passed"] = results["line"]["defects_passed"]["share"]
        metrics["good_thrown_out"] = results["line"]["good_thrown_out"]["share"]
    metrics["classes"] = classes
    write_json(workspace / paths.METRICS, metrics)
    write_json(
        workspace / paths.EVALUATION / "classes.json",
        [{"class": name} | row for name, row in classes.items()],
    )
    write_json(workspace / paths.EVALUATION / "precision-recall.json", results["precision_recall"])
    names = [*classes, "(nothing)"]
    cells = [
        {"labelled": true_class, "detected": predicted_class}
        for true_class, row in zip(names, results["confusion"], strict=True)
        for predicted_class, count in zip(names, row, strict=True)
        for _ in range(count)
    ]
    write_json(workspace / paths.EVALUATION / "confusion.json", cells)
