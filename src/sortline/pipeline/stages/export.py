"""Export the model to ONNX and OpenVINO, and keep each file only if its accuracy matches the checkpoint's."""

import logging

import numpy as np

from sortline.augment.single_objects import rescale_single_object_images
from sortline.evaluation.average_precision import compute_average_precision
from sortline.export.onnx_export import export_checkpoint_to_onnx
from sortline.export.validation import MAX_VAL_IMAGES, RuntimeResult, RuntimeValidator, validate_runtimes
from sortline.inference.detector import ModelMetadata, OnnxDetector
from sortline.inference.image_quality import fit_image_quality_range
from sortline.inference.latency import LatencyStats
from sortline.inference.postprocessing import DecisionThresholds, predict_dataset
from sortline.io.files import read_json, write_bytes, write_json
from sortline.io.images import preprocess_first_tile
from sortline.models.checkpoint import Checkpoint, load_checkpoint
from sortline.models.complexity import compute_gflops, count_parameters
from sortline.ops.sampling import sample_evenly
from sortline.pipeline import paths
from sortline.pipeline.frames import load_line_frames, select_median_frame
from sortline.pipeline.workspace import Workspace
from sortline.structures.dataset import SPLITS
from sortline.system.memory import configure_allocator
from sortline.training.devices import set_thread_count

logger = logging.getLogger(__name__)


class ExportSummary(LatencyStats):
    """The exported model on the fastest runtime. The mAP values are those of the test split."""

    model: str
    runtime: str
    map50: float
    map50_95: float
    parameters: int
    gflops: float
    megabytes: float
    runtimes: dict[str, RuntimeResult]


def run(workspace: Workspace) -> None:
    params = workspace.params
    dataset = workspace.load_dataset(paths.SPLIT_DATASET)
    train_set, val_set, test_set = (dataset.select_split(split) for split in SPLITS)
    val_set = val_set.with_images(sample_evenly(val_set, MAX_VAL_IMAGES))
    configure_allocator()
    set_thread_count()
    checkpoint = load_checkpoint(workspace / paths.CHECKPOINT)
    spec = checkpoint.spec
    frames = load_line_frames(workspace, dataset)
    metadata = ModelMetadata(
        spec.model,
        spec.classes,
        DecisionThresholds.from_dict(read_json(workspace / paths.THRESHOLDS)),
        spec.plan.sizing,
        params.evaluate.orderliness.to_orderliness(),
        fusion=checkpoint.fusion,
        white_level=dataset.white_level,
        image_quality=fit_image_quality_range(frames, spec.plan.sizing),
    )
    checkpoint_predictions = predict_dataset(
        val_set, checkpoint.build_two_stage_detector().predict_candidates
    )
    validator = RuntimeValidator(
        metadata, val_set, checkpoint_predictions, params.export, params.evaluate.max_passed
    )
    example_image, boxes = select_median_frame(frames, dataset)
    networks = export_checkpoint_to_onnx(checkpoint, params.export.opset)
    scorers = read_json(workspace / paths.ANOMALY_SCORERS)
    model_bytes, runtime_results = validate_runtimes(
        *networks,
        scorers,
        validator,
        rescale_single_object_images(train_set, spec.plan),
        example_image,
        workspace / paths.OPENVINO_EXPORTS,
    )
    write_bytes(workspace / paths.DETECTOR, model_bytes)
    detector = OnnxDetector(workspace / paths.DETECTOR)
    detector.detect(example_image)  # the first call selects the runtime
    runtime = str(detector.runtime)
    median_ms = runtime_results[runtime]["median_ms"]
    test_ap = compute_average_precision(
        test_set.list_detections(),
        predict_dataset(test_set, detector.get_networks(example_image).without_scorers.predict_candidates),
        len(dataset.classes),
    )
    summary: ExportSummary = {
        "model": spec.model,
        "runtime": runtime,
        "map50": test_ap.map50,
        "map50_95": test_ap.map50_95,
        "median_ms": median_ms,
        "p99_ms": runtime_results[runtime]["p99_ms"],
        "parameters": count_parameters(checkpoint.proposal_network)
        + count_parameters(checkpoint.crop_classifier),
        "gflops": round(_compute_frame_gflops(checkpoint, example_image, len(boxes)), 3),
        "megabytes": round(len(model_bytes) / 1e6, 2),
        "runtimes": runtime_results,
    }
    write_json(workspace / paths.EXPORT_SUMMARY, summary)
    logger.info(
        f"{paths.DETECTOR}: test mAP50 {test_ap.map50:.3f}, mAP50-95 {test_ap.map50_95:.3f}, "
        f"{median_ms} ms a photo with {runtime}."
    )
    target_fps = params.anchors.fps
    if target_fps and 1000 / median_ms < target_fps:
        logger.warning(
            f"That is slower than anchors.fps ({target_fps:g} frames a second). "
            "Run `dvc repro -f anchors` while the machine is idle."
        )


def _compute_frame_gflops(checkpoint: Checkpoint, frame: np.ndarray, item_count: int) -> float:
    """Return the GFLOPs for `frame`, with the crop classifier run on all `item_count` items."""
    gflops = compute_gflops(
        checkpoint.proposal_network, *preprocess_first_tile(frame, checkpoint.spec.plan.sizing).shape[1::-1]
    )
    if checkpoint.crop_classifier and checkpoint.fusion:
        gflops += item_count * compute_gflops(
            checkpoint.crop_classifier, checkpoint.fusion.crop_size, checkpoint.fusion.crop_size
        )
    return gflops
