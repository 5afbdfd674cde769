"""Flip the class of 5% of the training labels, train with the defaults, and rank the flips among the suspects."""

from argparse import ArgumentParser, Namespace

import numpy as np

import sortline
from benchmarks.support.harness import (
    add_common_arguments,
    create_work_directory,
    measure_command,
    print_metrics,
)
from benchmarks.support.projects import create_split_project, load_split_dataset
from sortline.io.csv_files import read_csv_columns
from sortline.pipeline import paths


def add_arguments(parser: ArgumentParser) -> None:
    add_common_arguments(parser)
    parser.add_argument("name")


def run_benchmark(args: Namespace) -> None:
    project = create_split_project(create_work_directory(args.work) / "flipped", args.data, args.name)
    train_set = load_split_dataset(args.data, args.name).select_split("train")
    num_classes = len(train_set.classes)
    labels = [(record, index) for record in train_set for index in range(len(record.objects))]
    rng = np.random.default_rng(0)
    flips = [labels[index] for index in rng.choice(len(labels), round(0.05 * len(labels)), replace=False)]
    for record, index in flips:
        class_ids = record.objects.class_id
        class_ids[index] = (class_ids[index] + rng.integers(1, num_classes)) % num_classes
    sortline.write_labels(train_set, "coco", project / "datasets/corrections")
    measure_command("dvc", "repro", "evaluate", cwd=project)

    rows = read_csv_columns(project / paths.EVALUATION / "suspects.csv", ("photo", "index", "split"))
    ranking = [(image_path, int(index)) for _, (image_path, index, split) in rows if split == "train"]
    top_decile = set(ranking[: len(ranking) // 10])
    recall = np.mean([(record.path, index) in top_decile for record, index in flips]).item()
    print_metrics(labels=len(labels), flips=len(flips), in_top_tenth=recall)
