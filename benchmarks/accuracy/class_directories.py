"""Train on class directories of enlarged, brightened cutouts from a dataset, and evaluate on its real frames."""

from argparse import ArgumentParser, Namespace

import cv2
import numpy as np

import sortline
from benchmarks.support.harness import add_common_arguments, create_work_directory, print_metrics
from benchmarks.support.projects import load_split_dataset, train_project
from sortline.augment.cutouts import extract_cutouts
from sortline.evaluation.average_precision import compute_average_precision
from sortline.evaluation.reject_rates import compute_line_error_rates
from sortline.io import images
from sortline.io.files import read_json, write_bytes
from sortline.pipeline import paths
from sortline.project.init import init_project

ZOOM = 1.4
GAIN = 1.15
PADDING_PX = 20


def add_arguments(parser: ArgumentParser) -> None:
    add_common_arguments(parser, settings=True)
    parser.add_argument("name")


def run_benchmark(args: Namespace) -> None:
    work_directory = create_work_directory(args.work)
    source = work_directory / "folders"
    dataset = load_split_dataset(args.data, args.name)
    train_set, test_set = dataset.select_split("train"), dataset.select_split("test")
    for cutout in extract_cutouts(train_set, images.ResizeConfig(0, ZOOM)):
        image = cv2.convertScaleAbs(images.decode_png(cutout.png)[..., :3], alpha=GAIN)
        image_path = source / f"{train_set.classes[cutout.class_id]}/{cutout.sha256[:12]}x{cutout.index}.png"
        write_bytes(image_path, images.encode_png(np.pad(image, [(PADDING_PX, PADDING_PX)] * 2 + [(0, 0)])))
    for index, record in enumerate(dataset.select_split("val")):
        write_bytes(work_directory / f"frames/{index}.jpg", dataset.source.read_bytes(record.path))

    labels = test_set.list_detections()
    for frames in (None, work_directory / "frames"):
        project = work_directory / ("with-frames" if frames else "without-frames")
        if not project.exists():
            init_project(project, source, settings=[f"retrain.unlabelled={frames or 'null'}", *args.set])
        detector = sortline.Detector(train_project(project))
        candidates = detector.predict_dataset_candidates(test_set)
        detections = list(map(detector.metadata.thresholds.apply, candidates))
        plan = read_json(project / paths.TRAINING_PLAN)
        print_metrics(
            unlabelled_frames=bool(frames),
            map50=compute_average_precision(labels, candidates, len(test_set.classes)).map50,
            found=1 - compute_line_error_rates(labels, detections, []).false_negative_rate,
            zoom=plan["single_object_zoom"],
            gain=plan["single_object_gain"],
        )
