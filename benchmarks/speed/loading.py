"""`sortline check` on many images against the time to decode them, and incremental ingest of 100 more."""

import os
import re
import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

import cv2
import numpy as np

import sortline
from benchmarks.support.harness import (
    add_common_arguments,
    create_work_directory,
    measure_command,
    print_metrics,
)
from sortline.data.writing import format_yolo_labels
from sortline.project.init import init_project
from sortline.structures.dataset import Dataset
from sortline.system.parallel import map_with_progress

# OpenCV's decoder on every core, which is the fastest way to decode from Python.
DECODE_SCRIPT = """
import concurrent.futures, os, pathlib, sys, cv2
with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
    list(pool.map(lambda path: cv2.imread(str(path)).shape, pathlib.Path(sys.argv[1]).rglob("*.jpg")))
"""


def write_copies(dataset: Dataset, directory: Path, indices: range) -> None:
    """Write a copy of an image of `dataset` for each of `indices`, with a random patch that makes it unique."""
    directory.mkdir(parents=True)

    def copy_record(record_index: int) -> None:
        record = dataset.photos[record_index]
        bgr = dataset.load_image(record)[..., ::-1].copy()
        for index in indices[record_index :: len(dataset)]:
            bgr[:96, :96] = np.kron(
                np.random.default_rng(index).integers(0, 255, (3, 3, 1)), np.ones((32, 32, 1))
            )
            cv2.imwrite(str(directory / f"{index}.jpg"), bgr, [cv2.IMWRITE_JPEG_QUALITY, 80])
            (directory / f"{index}.txt").write_text(format_yolo_labels(record), encoding="utf-8")

    list(map_with_progress(copy_record, range(min(len(dataset), len(indices))), "Writing"))


def add_arguments(parser: ArgumentParser) -> None:
    add_common_arguments(parser)
    parser.add_argument("name", help="the dataset whose images are copied")
    parser.add_argument("--photos", type=int, default=10_000)


def run_benchmark(args: Namespace) -> None:
    dataset = sortline.read_labels(args.data / args.name).dataset
    source = create_work_directory(args.work) / f"{args.name}-{args.photos}"
    if not source.exists():
        write_copies(dataset, source / "first", range(args.photos))
        if hasattr(os, "sync"):
            os.sync()
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-c", DECODE_SCRIPT, source], check=True)
    decode_seconds = time.perf_counter() - start_time
    check = measure_command("sortline", "check", source)
    ratio = check.seconds / decode_seconds
    print_metrics(
        decode_seconds=decode_seconds, check_seconds=check.seconds, ratio=ratio, peak_gb=check.peak_gb
    )

    if not (project := source.with_name(f"{source.name}-project")).exists():
        init_project(project, source)
        initial = measure_command("dvc", "repro", "ingest", cwd=project)
        write_copies(dataset, source / "second", range(args.photos, args.photos + 100))
        incremental = measure_command("dvc", "repro", "ingest", cwd=project)
        split = measure_command("dvc", "repro", "split", cwd=project)
        messages = re.findall("Read .* new", incremental.output)
        print_metrics(ingest_seconds=initial.seconds, again_seconds=incremental.seconds, said=messages)
        print_metrics(qc_and_split_seconds=split.seconds, peak_gb=max(initial.peak_gb, split.peak_gb))
