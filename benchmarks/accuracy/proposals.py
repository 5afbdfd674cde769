"""Recall and precision of the boxes that `suggest` proposes without a model, on images whose labels are hidden."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import sortline
from benchmarks.support.harness import (
    add_common_arguments,
    create_work_directory,
    measure_command,
    print_metrics,
)
from benchmarks.support.projects import load_split_dataset
from sortline.evaluation.matching import MatchResult, match_detections
from sortline.io.files import write_bytes
from sortline.structures.dataset import Dataset


def run_suggest(dataset: Dataset, directory: Path, count: int = 20) -> Path:
    """Run `suggest` on the non-test images of `dataset`, without labels, and return its output directory."""
    source, output_directory = directory / "unlabelled", directory / "next"
    if not output_directory.exists():
        for record in dataset:
            if record.split != "test":
                write_bytes(source / f"{record.sha256[:16]}.jpg", dataset.source.read_bytes(record.path))
        measure_command("sortline", "suggest", source, "--output", output_directory, "--count", count)
    return output_directory


def match_proposals(proposals: Dataset, ground_truth: Dataset) -> list[MatchResult]:
    """Match each image of `proposals` to the labels of the image in `ground_truth` with the same SHA-256."""
    labels_by_hash = {record.sha256: record.objects for record in ground_truth}
    return [match_detections(labels_by_hash[record.sha256], record.objects) for record in proposals]


def add_arguments(parser: ArgumentParser) -> None:
    add_common_arguments(parser)
    parser.add_argument("names", nargs="+")


def run_benchmark(args: Namespace) -> None:
    for name in args.names:
        dataset = load_split_dataset(args.data, name, labeled_only=True)
        proposals = sortline.read_labels(
            run_suggest(dataset, create_work_directory(args.work) / name)
        ).dataset
        results = match_proposals(proposals, dataset)
        true_positives = sum(int((result.matched_indices >= 0).sum()) for result in results)
        label_count = sum(len(result.labels) for result in results)
        recall = true_positives / label_count
        precision = true_positives / sum(len(result.detections) for result in results)
        print_metrics(name=name, frames=len(results), items=label_count, recall=recall, precision=precision)
