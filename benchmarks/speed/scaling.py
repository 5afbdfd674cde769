"""Each stage's and command's CPU time and memory on generated datasets of several sizes."""

import math
import shutil
from argparse import ArgumentParser, Namespace
from pathlib import Path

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
from sortline.io.files import write_bytes
from sortline.pipeline import paths
from sortline.project.init import init_project
from sortline.structures.detections import Detections
from sortline.system.parallel import map_with_progress

CELL_SIZE_PX = 36
MODEL_FILES = (
    paths.TRAINING_PLAN,
    paths.TUNING_LOG,
    paths.ANCHOR_PLOT,
    paths.SCENE_GRID,
    paths.TRAINING_CURVE,
)


def write_dataset(directory: Path, image_count: int, object_count: int, num_classes: int) -> None:
    columns = math.ceil(math.sqrt(1.5 * object_count))
    shape = (columns * CELL_SIZE_PX, columns * CELL_SIZE_PX)
    colors = np.random.default_rng(0).integers(90, 255, (num_classes, 3))
    write_bytes(
        directory / "classes.txt", "".join(f"kind {index}\n" for index in range(num_classes)).encode()
    )

    def write_image(index: int) -> None:
        rng = np.random.default_rng(index)
        image = cv2.merge([cv2.convertScaleAbs(45 + 12 * generate_noise(shape, 20, rng))] * 3)
        cells = np.column_stack(np.divmod(rng.permutation(columns**2)[:object_count], columns))
        centers = cells * CELL_SIZE_PX + rng.integers(15, 22, cells.shape)
        radii = rng.integers(9, 14, cells.shape)
        class_ids = rng.integers(num_classes, size=object_count)
        for center, axes, color in zip(centers, radii, colors[class_ids], strict=True):
            cv2.ellipse(image, center.tolist(), axes.tolist(), 0, 0, 360, color.tolist(), cv2.FILLED)
        labels = Detections.from_arrays(np.hstack([centers - radii, centers + radii + 1]), class_ids)
        write_yolo_sample(directory / f"{index}.jpg", image, labels, jpeg_quality=85)

    list(map_with_progress(write_image, range(image_count), "Rendering"))


def add_arguments(parser: ArgumentParser) -> None:
    add_common_arguments(parser, data=False)
    parser.add_argument("sizes", nargs="+", help="IMAGES×OBJECTS×CLASSES, such as 2000x10x5")
    parser.add_argument("--only", nargs="+", metavar="COMMAND")
    parser.add_argument("--model-of", metavar="SIZE", help="reuse the model trained for this size, in --work")
    parser.add_argument("--steps", type=int, default=300, help="training time hardly depends on the data")


def run_benchmark(args: Namespace) -> None:
    work_directory = create_work_directory(args.work)
    for size in args.sizes:
        source, project, unlabeled = (
            work_directory / f"{size}-{name}" for name in ("photos", "project", "unlabelled")
        )
        if not source.exists():
            write_dataset(source, *map(int, size.split("x")))
        if not unlabeled.exists():
            unlabeled.mkdir()
            for path in source.glob("*.jpg"):  # `suggest` skips images whose hash is in the project
                (unlabeled / path.name).write_bytes(path.read_bytes() + b"\0")
        if not project.exists():
            init_project(project, source, settings=[f"train.steps={args.steps}", "scan.settle_seconds=0"])
        if args.model_of:
            trained_project = work_directory / f"{args.model_of}-project"
            for path in MODEL_FILES:
                write_bytes(project / path, (trained_project / path).read_bytes())
            for path in (paths.UNLABELED_FRAMES, paths.CHECKPOINT):
                shutil.copytree(trained_project / path, project / path, dirs_exist_ok=True)
        commands = {name: ["stage", name] for name in paths.STAGES} | {
            "check": ["check", source],
            "convert": ["convert", source, "--to", "coco", "--output", "labels.json"],
            "agree": ["agree", source, source],
            "predict": ["predict", paths.DETECTOR, source, "--output", "found.json"],
            "watch": ["watch", paths.DETECTOR, source],
            "sample": ["sample", source, "--output", "second"],
            "browse": ["browse", "--no-app"],
            "suggest": ["suggest", unlabeled, "--model", paths.DETECTOR],
            "registry": ["registry", "list"],
            "retrain": ["retrain"],
            "compare": ["compare"],
        }
        for name in args.only or commands:
            if name == "retrain":  # measure a run without new data
                measure_command("dvc", "commit", "--force", cwd=project)
            result = measure_command("sortline", *commands[name], cwd=project)
            cpu_seconds, peak_gb = round(result.cpu_seconds, 1), round(result.peak_gb, 2)
            print_metrics(size=size, command=name, cpu_seconds=cpu_seconds, peak_gb=peak_gb)
