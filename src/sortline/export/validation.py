"""Accuracy validation and latency measurement of the exported model on each runtime."""

import base64
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

import numpy as np

from sortline.augment.crop_samples import extract_patches, sample_jittered_crop
from sortline.errors import SortlineError
from sortline.evaluation.average_precision import compute_average_precision
from sortline.evaluation.reject_rates import LineErrorRates, compute_line_error_rates
from sortline.export import openvino_export
from sortline.export.onnx_export import embed_metadata
from sortline.export.settings import ExportParams
from sortline.inference import runtimes
from sortline.inference.detector import ModelMetadata, attach_anomaly_scorers, load_two_stage_detector
from sortline.inference.latency import LatencyStats, measure_latency
from sortline.inference.postprocessing import predict_dataset
from sortline.inference.runtimes import (
    CLASSIFIER_INT8_KEY,
    CLASSIFIER_KEY,
    FULL_PRECISION_RUNTIMES,
    INT8,
    INT8_KEY,
    ONNX,
    OPENVINO,
)
from sortline.inference.second_stage import TwoStageDetector
from sortline.io import images
from sortline.ops.sampling import sample_evenly
from sortline.structures.dataset import Dataset
from sortline.structures.detections import Detections
from sortline.system.parallel import map_with_progress

INT8_CALIBRATION_IMAGE_COUNT = 32
INT8_CALIBRATION_CROP_COUNT = 128
MAX_VAL_IMAGES = 300
# With fewer validation objects, an accuracy loss from low precision could go undetected.
MIN_OBJECTS_FOR_LOW_PRECISION = 50


class RuntimeValidation(TypedDict):
    val_map50: float
    val_map50_95: float
    gap: float  # maximum absolute difference from the PyTorch model in mAP50 and mAP50-95
    passed: bool


class RuntimeResult(RuntimeValidation, LatencyStats):
    pass


def should_try_low_precision(val_set: Dataset, params: ExportParams) -> bool:
    return (
        params.max_loss is not None
        and sum(val_set.count_objects_by_class().values()) >= MIN_OBJECTS_FOR_LOW_PRECISION
    )


@dataclass
class RuntimeValidator:
    """Compares a runtime with the PyTorch model, by mAP and by line error rates at the model's thresholds."""

    metadata: ModelMetadata
    val_set: Dataset
    reference_detections: Sequence[Detections]  # the PyTorch model's candidates for each image of `val_set`
    params: ExportParams
    max_passed: float | None

    def __call__(self, runtime: str, detector: TwoStageDetector) -> RuntimeValidation:
        candidates = predict_dataset(self.val_set, detector.predict_candidates)
        exported, reference = (
            compute_average_precision(self.val_set.list_detections(), predictions, len(self.val_set.classes))
            for predictions in (candidates, self.reference_detections)
        )
        map_difference = max(
            abs(exported.map50 - reference.map50), abs(exported.map50_95 - reference.map50_95)
        )
        if runtime in FULL_PRECISION_RUNTIMES:
            passed = map_difference <= self.params.tolerance
        else:
            passed = reference.map50_95 - exported.map50_95 <= (
                self.params.max_loss or 0
            ) and self._are_line_errors_within_tolerance(candidates)
        return {
            "val_map50": exported.map50,
            "val_map50_95": exported.map50_95,
            "gap": map_difference,
            "passed": passed,
        }

    def _are_line_errors_within_tolerance(self, detections: Sequence[Detections]) -> bool:
        exported = self._compute_line_errors(detections)
        reference = self._compute_line_errors(self.reference_detections)
        if self.max_passed and exported.max_class_escape_rate > max(
            self.max_passed, reference.max_class_escape_rate
        ):
            return False
        return all(np.subtract(exported[:3], reference[:3]) <= (self.params.max_loss or 0))

    def _compute_line_errors(self, detections: Sequence[Detections]) -> LineErrorRates:
        thresholds = self.metadata.thresholds
        return compute_line_error_rates(
            self.val_set.list_detections(), list(map(thresholds.apply, detections)), thresholds.reject
        )


def validate_runtimes(
    proposal_onnx: bytes,
    classifier_onnx: bytes | None,
    scorer_entries: Mapping[str, str],
    validator: RuntimeValidator,
    train_set: Dataset,
    frame: np.ndarray,
    output_directory: Path,
) -> tuple[bytes, dict[str, RuntimeResult]]:
    """Validate and time each available runtime, and build the final ONNX file.

    Args:
        proposal_onnx: Serialized proposal network.
        classifier_onnx: Serialized crop classifier, or None.
        scorer_entries: ONNX metadata entries that hold the anomaly scorers.
        validator: Decides whether a runtime passes.
        train_set: Source of the INT8 calibration images.
        frame: RGB uint8 image on which latency is measured.
        output_directory: Deleted and created again, for the OpenVINO IR files.

    Returns:
        The ONNX file, with the passed and failed runtimes in its metadata, and the result of each runtime.

    Raises:
        SortlineError: The mAP on ONNX Runtime differs from the reference by more than `export.tolerance`.
    """
    metadata = validator.metadata
    results: dict[str, RuntimeResult] = {}
    stored_entries = (
        {**scorer_entries, CLASSIFIER_KEY: base64.b64encode(classifier_onnx).decode()}
        if classifier_onnx
        else dict(scorer_entries)
    )
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir(parents=True)
    runtime_names = runtimes.list_available_runtimes(
        runtimes.ALL_RUNTIMES
        if should_try_low_precision(validator.val_set, validator.params)
        else FULL_PRECISION_RUNTIMES
    )
    for name in runtime_names:
        with runtimes.suppress_gpu_errors(name):
            for entries in (
                _iter_int8_entries(proposal_onnx, classifier_onnx, metadata, train_set, output_directory)
                if name == INT8
                else [{}]
            ):
                detector = load_two_stage_detector(name, proposal_onnx, stored_entries | entries, metadata)
                validation = validator(name, detector)
                if validation["passed"]:
                    stored_entries |= entries
                    break
            results[name] = {
                **validation,
                **_measure_detector_latency(
                    attach_anomaly_scorers(detector, name, stored_entries), metadata, frame
                ),
            }
        if not results[ONNX]["passed"]:
            raise SortlineError(
                f"The exported file's validation mAP differs from the trained model's by {results[ONNX]['gap']:.4f}. "
                f"That is more than export.tolerance ({validator.params.tolerance}), so the file was not kept. "
                f"Try an export.opset other than {validator.params.opset}."
            )
    passed = [name for name, result in results.items() if result["passed"]]
    if OPENVINO in passed:
        graph = runtimes.get_openvino_core().read_model(proposal_onnx)
        openvino_export.save_model(graph, output_directory / f"{OPENVINO}.xml", metadata.to_json())
    # INT8 stays in the ONNX file even if it is no faster here, since it may be faster on the line's CPU.
    if (
        INT8_KEY not in stored_entries
        or results[INT8]["median_ms"] >= runtimes.MAX_LATENCY_RATIO * results[OPENVINO]["median_ms"]
    ):
        for file in output_directory.glob(f"{INT8}.*"):
            file.unlink()
    failed = [name for name in runtime_names if name not in passed]
    return embed_metadata(
        proposal_onnx, replace(metadata, passed=passed, failed=failed), stored_entries
    ), results


def _iter_int8_entries(
    proposal_onnx: bytes,
    classifier_onnx: bytes | None,
    metadata: ModelMetadata,
    train_set: Dataset,
    output_directory: Path,
) -> Iterator[dict[str, str]]:
    """Yield metadata entries to try in order: both networks quantized to INT8, then each network alone."""
    records = sample_evenly(train_set, INT8_CALIBRATION_IMAGE_COUNT)
    calibration_images = map_with_progress(
        lambda record: images.preprocess_first_tile(train_set.load_image(record), metadata.sizing),
        records,
        "Calibrating",
    )
    files = openvino_export.save_model(
        openvino_export.quantize_model(proposal_onnx, list(calibration_images)),
        output_directory / f"{INT8}.xml",
        metadata.to_json(),
    )
    entries = {INT8_KEY: runtimes.pack_graph(*files)}
    if classifier_onnx and metadata.fusion:
        crop_size = metadata.fusion.crop_size
        rng = np.random.default_rng(0)
        crops = [
            sample_jittered_crop(patch, crop_size, rng).image
            for patch in extract_patches(train_set, crop_size, INT8_CALIBRATION_CROP_COUNT)
        ]
        with tempfile.TemporaryDirectory() as temporary_directory:
            files = openvino_export.save_model(
                openvino_export.quantize_model(classifier_onnx, crops),
                Path(temporary_directory, "grader.xml"),
                "",
            )
        entries[CLASSIFIER_INT8_KEY] = runtimes.pack_graph(*files)
        yield entries
    for key, graph in entries.items():
        yield {key: graph}


def _measure_detector_latency(
    detector: TwoStageDetector, metadata: ModelMetadata, frame: np.ndarray
) -> LatencyStats:
    return measure_latency(lambda image: detector.detect(image, metadata.thresholds), frame)
