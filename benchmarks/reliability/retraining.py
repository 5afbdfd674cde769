"""Retraining on pistachio: three images, the rest, shuffled labels, no new data, drift and a rollback."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

import sortline
from benchmarks.support import harness
from sortline.data.writing import export_for_annotation
from sortline.io import images
from sortline.io.files import read_json, write_bytes
from sortline.pipeline import paths
from sortline.project.init import init_project
from sortline.structures.dataset import Dataset

DRIFT_TRANSFORMS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "same": lambda image: image,
    "darkened": lambda image: cv2.convertScaleAbs(image, alpha=0.7),
    "blurred": lambda image: cv2.GaussianBlur(image, (0, 0), 2),
}


def select_by_prefix(dataset: Dataset, *prefixes: str) -> Dataset:
    path_prefixes = tuple(f"images/{prefix}" for prefix in prefixes)
    return dataset.with_images([record for record in dataset if record.path.startswith(path_prefixes)])


def retrain_project(project: Path, step: str) -> bytes:
    """Run `sortline retrain`, print the promotion decision, and return the champion's bytes."""
    seconds = harness.measure_command("sortline", "retrain", cwd=project).seconds
    versions = harness.run_json_command("registry", "list", cwd=project)
    decision = read_json(project / paths.PROMOTION_DECISION)
    harness.print_metrics(step=step, seconds=seconds, versions=len(versions), **decision)
    return (project / paths.CHAMPION).read_bytes()


def check_drift(project: Path, dataset: Dataset) -> None:
    for name, transform in DRIFT_TRANSFORMS.items():
        directory = project.with_name(name)
        for record in dataset:
            write_bytes(
                directory / Path(record.path).name, images.encode_jpeg(transform(dataset.load_image(record)))
            )
        result = harness.run_json_command("suggest", directory, "--output", f"{directory}-next", cwd=project)
        harness.print_metrics(frames=name, drift=result["drift_reasons"])


def add_arguments(parser: ArgumentParser) -> None:
    harness.add_common_arguments(parser, settings=True)


def run_benchmark(args: Namespace) -> None:
    work_directory = harness.create_work_directory(args.work)
    source, project = work_directory / "source", work_directory / "project"
    dataset = sortline.read_labels(args.data / "pistachio").dataset
    initial_set = select_by_prefix(dataset, "50-20_199.", "60-20_585.", "70-20_760.")
    noisy_set, holdout_set = (
        select_by_prefix(dataset, "v2_"),
        select_by_prefix(dataset, "70-20_14", "50-20_68"),
    )
    export_for_annotation(initial_set, source / "first")
    init_project(project, source, settings=args.set)
    weak_model = retrain_project(project, "three photos")

    excluded_paths = {record.path for record in [*initial_set, *noisy_set, *holdout_set]}
    remaining = [record for record in dataset if record.path not in excluded_paths]
    export_for_annotation(dataset.with_images(remaining), source / "rest")
    strong_model = retrain_project(project, "the rest")
    harness.print_metrics(replaced=strong_model != weak_model)

    rng = np.random.default_rng(0)
    shuffled = [
        replace(record, objects=replace(record.objects, class_id=rng.integers(2, size=len(record.objects))))
        for record in noisy_set
    ]
    export_for_annotation(dataset.with_images(shuffled), source / "shuffled")
    is_unchanged = retrain_project(project, "shuffled labels") == strong_model
    harness.print_metrics(champion_stays=is_unchanged)
    retrain_project(project, "unchanged")
    check_drift(project, holdout_set)

    harness.measure_command("sortline", "registry", "rollback", cwd=project)
    expected = weak_model if is_unchanged else strong_model
    harness.print_metrics(rollback_is_exact_and_holds=retrain_project(project, "after rollback") == expected)
