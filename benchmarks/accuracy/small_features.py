"""Default settings on generated images with small features, which a fast model could miss.

`large`: 5120 px squares with objects of 20 px. `spot`: two classes that differ by a spot a twentieth of the width.
"""

from argparse import ArgumentParser, Namespace

import cv2
import numpy as np

from benchmarks.support.harness import (
    add_common_arguments,
    create_work_directory,
    measure_command,
    print_metrics,
)
from benchmarks.support.projects import write_yolo_sample
from sortline.data.synthetic.rendering import generate_noise
from sortline.io.files import read_json, write_bytes
from sortline.pipeline import paths
from sortline.project.init import init_project
from sortline.structures.detections import Detections

# Image count, image width, image height, object width, and objects per image.
TRIALS = {"large": (12, 5120, 5120, 20, 400), "spot": (80, 1280, 960, 120, 14)}


def render_image(trial: str, rng: np.random.Generator) -> tuple[np.ndarray, Detections]:
    _, width, height, size, object_count = TRIALS[trial]
    shape = (height, width)
    background = 70 + 10 * generate_noise(shape, 3 * size, rng) + 4 * generate_noise(shape, 2, rng)
    image = cv2.merge([cv2.convertScaleAbs(background, alpha=gain) for gain in (0.8, 1, 1.2)])
    cells = rng.permutation(list(np.ndindex(width // (2 * size), height // (2 * size))))[:object_count]
    class_ids = rng.integers(2, size=object_count)
    centers = (cells + rng.uniform(0.35, 0.65, cells.shape)) * 2 * size
    boxes = []
    for center, class_id in zip(centers, class_ids, strict=True):
        axes = (np.array([1.15, 0.87]) * size / 2 * rng.uniform(0.9, 1.1)).round().astype(int).tolist()
        polygon = cv2.ellipse2Poly(center.astype(int).tolist(), axes, int(rng.integers(180)), 0, 360, 10)
        is_dark = class_id and trial == "large"
        color = np.array((150, 110, 70) if is_dark else (205, 175, 120)) * rng.normal(1, 0.07)
        cv2.fillPoly(image, [polygon], color.tolist(), cv2.LINE_AA)
        if class_id and trial == "spot":
            spot = (center + rng.uniform(-0.25, 0.25, 2) * size).astype(int).tolist()
            cv2.circle(image, spot, size // 40, (0.45 * color).tolist(), cv2.FILLED)
        boxes.append([*polygon.min(axis=0), *(polygon.max(axis=0) + 1)])
    noise = rng.integers(0, 12, (*shape, 3), np.uint8)
    return cv2.add(cv2.GaussianBlur(image, (3, 3), 0), noise), Detections.from_arrays(boxes, class_ids)


def add_arguments(parser: ArgumentParser) -> None:
    add_common_arguments(parser, data=False, settings=True)
    parser.add_argument("trial", choices=TRIALS)


def run_benchmark(args: Namespace) -> None:
    work_directory = create_work_directory(args.work)
    source = work_directory / f"{args.trial}-photos"
    if not source.exists():
        write_bytes(source / "classes.txt", b"good\nbad\n")
        for index in range(TRIALS[args.trial][0]):
            image, labels = render_image(args.trial, np.random.default_rng(index))
            write_yolo_sample(source / f"{index}.jpg", image, labels, jpeg_quality=90)
    project = work_directory / "-".join([args.trial, *args.set])
    if not project.exists():
        init_project(project, source, settings=args.set)
    result = measure_command("dvc", "repro", cwd=project)
    plan = read_json(project / paths.TRAINING_PLAN)
    export_summary = read_json(project / paths.EXPORT_SUMMARY)
    print_metrics(
        trial=args.trial,
        **{key: export_summary[key] for key in ("map50", "map50_95", "median_ms", "runtime")},
        **{key: plan[key] for key in ("long_side", "tile", "overlap")},
        **{key: read_json(project / paths.METRICS)[key] for key in ("hits", "misses", "false_alarms")},
        minutes=result.seconds / 60,
        peak_gb=result.peak_gb,
    )
