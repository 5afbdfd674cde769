"""Batch inference on image files and directories."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

import cv2
import numpy as np

from sortline.data.writing import append_name_suffix, require_outside_source, to_coco
from sortline.inference.detector import OnnxDetector
from sortline.inference.measurement import ItemSize, SizeEstimator
from sortline.inference.orderliness import Orderliness, OrderlinessGrade
from sortline.io import images
from sortline.io.files import write_bytes
from sortline.io.source import DataSource
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections
from sortline.structures.issues import ValidationIssue
from sortline.system.parallel import map_with_progress
from sortline.visualization import draw_labeled_boxes

POLYGON_COLOR = (255, 0, 255)


class PredictionSummary(TypedDict):
    photos: int
    runtime: str | None
    counts: dict[str, int]  # by class
    orderliness: dict[str, OrderlinessGrade] | None  # by image name
    output: str
    set_aside: list[str]  # the unreadable images, with the reason


def predict_files(
    detector: OnnxDetector,
    inputs: Sequence[Path],
    output: Path,
    confidence: float | None,
    orderliness: Orderliness | None,
    size_estimator: SizeEstimator | None = None,
) -> PredictionSummary:
    """Detect the items in image files, and write them as a COCO file with scores.

    Args:
        detector: The model.
        inputs: Image files, directories or zip archives.
        output: A `.json` file, or a directory, which also gets each image with its boxes drawn.
        confidence: The confidence threshold, as in `OnnxDetector.predict`.
        orderliness: If given, each image gets an orderliness grade.
        size_estimator: If given, each item is measured, and rejected if outside the size limits.
    """
    files = find_image_files(inputs)
    issues: list[ValidationIssue] = []
    records = []
    sizes: list[ItemSize] = []
    sources = list(dict.fromkeys(source for source, _ in files.values()))
    is_file = output.suffix.lower() == ".json"
    for source in sources:
        require_outside_source(output, source)
    for record, image in detect_files(detector, files, confidence, issues):
        if size_estimator:
            record.objects, image_sizes = _measure_detections(size_estimator, image, record.objects)
            sizes += image_sizes
        records.append(record)
        if not is_file:
            name = "/".join(
                part.replace(":", "") for part in record.path.split("/") if part not in ("", "..")
            )
            annotated_image = draw_labeled_boxes(
                _draw_polygons(image, record.objects), record.objects, detector.classes
            )
            write_bytes(append_name_suffix(output / name, ".boxes.jpg"), images.encode_jpeg(annotated_image))
    dataset = Dataset(sources[0], detector.classes, records)
    coco_path = output if is_file else output / "detections.json"
    _write_detections(dataset, sizes, coco_path)
    return {
        "photos": len(records),
        "runtime": detector.runtime,
        "counts": dataset.count_objects_by_class(),
        "orderliness": _grade_orderliness(detector, records, confidence, orderliness)
        if orderliness
        else None,
        "output": str(coco_path),
        "set_aside": list(map(str, issues)),
    }


def _measure_detections(
    size_estimator: SizeEstimator, image: np.ndarray, detections: Detections
) -> tuple[Detections, list[ItemSize]]:
    """Return `detections` with their polygons and size-limit rejects, and their sizes."""
    measurements = size_estimator.measure_boxes(image, detections.xyxy)
    polygons = (measurement.polygon.ravel().tolist() for measurement in measurements)
    is_outside = np.array([bool(measurement.reasons) for measurement in measurements], bool)
    detections = replace(
        detections,
        polygon=np.fromiter(polygons, object, len(detections)),
        reject=detections.reject | is_outside,
    )
    return detections, [measurement.size for measurement in measurements]


def _draw_polygons(image: np.ndarray, detections: Detections) -> np.ndarray:
    polygons = [np.reshape(polygon, (-1, 2)).astype(np.int32) for polygon in detections.polygon if polygon]
    return cv2.polylines(image.copy(), polygons, True, POLYGON_COLOR) if polygons else image


def _write_detections(dataset: Dataset, sizes: Sequence[ItemSize], path: Path) -> None:
    """Write `dataset` as COCO JSON. `sizes` is empty, or has one entry per detection, in order."""
    coco = to_coco(dataset, include_scores=True)
    annotations: Sequence[object] = coco["annotations"]
    if sizes:
        annotations = [{**row, **size} for row, size in zip(coco["annotations"], sizes, strict=True)]
    write_bytes(path, json.dumps({**coco, "annotations": annotations}, ensure_ascii=False).encode())


def _grade_orderliness(
    detector: OnnxDetector, records: Sequence[ImageRecord], confidence: float | None, orderliness: Orderliness
) -> dict[str, OrderlinessGrade]:
    grades = {}
    for record in records:
        items = record.objects if confidence is None else detector.metadata.thresholds.apply(record.objects)
        degrees = orderliness.compute_mean_angle(items, detector.classes, record.width, record.height)
        grades[record.path] = orderliness.describe_angle(degrees)
    return grades


def find_image_files(inputs: Sequence[Path]) -> dict[str, tuple[DataSource, str]]:
    """Map each image's name to its source and path. A name is relative to its input, unless two collide."""
    files = []
    for source in map(DataSource, dict.fromkeys(inputs)):
        files += [
            (source, path) for path in source.list_image_paths("Give photos, or folders or zips of them.")
        ]
    path_counts = Counter(path for _, path in files)
    return {
        path if path_counts[path] == 1 else (source.directory / path).as_posix(): (source, path)
        for source, path in files
    }


def detect_files(
    detector: OnnxDetector,
    files: dict[str, tuple[DataSource, str]],
    confidence: float | None,
    issues: list[ValidationIssue],
) -> Iterator[tuple[ImageRecord, np.ndarray]]:
    """Yield the record, with detections, and the array of each readable image; append errors to `issues`."""

    def detect_file(name: str) -> tuple[ImageRecord, np.ndarray] | ValidationIssue:
        source, path = files[name]
        try:
            image = images.decode_image(source.read_bytes(path), detector.metadata.white_level)
        except images.FileReadError as error:
            return ValidationIssue("photo set aside", "unreadable photo", name, f"{error}.", image_path=name)
        height, width = image.shape[:2]
        return ImageRecord(
            name, "", width, height, detector.detect(image, confidence), is_labeled=True
        ), image

    for result in map_with_progress(detect_file, list(files), "Detecting", buffer_size=2):
        if isinstance(result, ValidationIssue):
            issues.append(result)
        else:
            yield result
