"""The error in length, width and area on `seeds`, against its labelled polygons."""

import time
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import sortline
from benchmarks.support.harness import add_common_arguments, create_work_directory, print_metrics
from benchmarks.support.projects import create_split_project, load_split_dataset, train_project
from sortline.inference.measurement import SIZE_NAMES, SizeEstimator
from sortline.ops.boxes import box_iou, box_sizes
from sortline.structures.region import Region


def measure_polygon(polygon: list[float]) -> list[float]:
    """Return the length, width and area in pixels of a flat list of x and y coordinates."""
    points = np.reshape(polygon, (-1, 2)).astype(np.float32)
    return [*sorted(cv2.minAreaRect(points)[1], reverse=True), cv2.contourArea(points)]


def measure_contour(estimator: SizeEstimator, image: np.ndarray, box: np.ndarray) -> list[float]:
    size = estimator.measure_box(image, box).size
    return [size[name] for name in SIZE_NAMES]


def measure_box(_image: np.ndarray, box: np.ndarray) -> list[float]:
    return [*sorted(box_sizes(box), reverse=True), box_sizes(box).prod()]


def add_arguments(parser: ArgumentParser) -> None:
    add_common_arguments(parser)
    parser.add_argument("--model", type=Path, help="an exported model of seeds; without it, one is trained")
    parser.add_argument("--split", default="test")


def run_benchmark(args: Namespace) -> None:
    settings = ["train.steps=400", "anchors.measure=false"]
    model_path = args.model or train_project(
        create_split_project(create_work_directory(args.work) / "seeds", args.data, "seeds", settings)
    )
    detector = sortline.Detector(model_path, "onnx")
    dataset = load_split_dataset(args.data, "seeds").select_split(args.split)
    labeled, detected = [], []  # (image, true size, box) of each seed that is not truncated
    for record in dataset:
        image = dataset.load_image(record)
        is_inside = Region(record.width, record.height).is_inside_bounds(record.objects.xyxy).all(axis=1)
        labels, boxes = record.objects[is_inside], detector.detect(image).xyxy
        for box, polygon, ious in zip(labels.xyxy, labels.polygon, box_iou(labels.xyxy, boxes), strict=True):
            labeled.append((image, measure_polygon(polygon), box))
            if ious.max(initial=0) >= 0.5:
                detected.append((image, measure_polygon(polygon), boxes[ious.argmax()]))

    for method, measure_size, samples in (
        ("outline, in the model's box", partial(measure_contour, SizeEstimator(1)), detected),
        ("outline, in the labelled box", partial(measure_contour, SizeEstimator(1)), labeled),
        ("the model's upright box", measure_box, detected),
    ):
        start_time = time.process_time()
        errors = 100 * np.array(
            [np.divide(measure_size(image, box), size) - 1 for image, size, box in samples]
        )
        print_metrics(
            method=method,
            seeds=f"{len(samples)} of {len(labeled)}",
            median_percent=np.median(np.abs(errors), axis=0).round(1).tolist(),
            p90_percent=np.percentile(np.abs(errors), 90, axis=0).round(1).tolist(),
            bias_percent=np.median(errors, axis=0).round(1).tolist(),
            cpu_ms=1000 * (time.process_time() - start_time) / len(samples),
        )
