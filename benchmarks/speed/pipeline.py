"""The full pipeline on fixed splits: the exported model's test metrics, memory, and each command's time."""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

from benchmarks.support.harness import (
    add_common_arguments,
    create_work_directory,
    measure_command,
    print_metrics,
)
from benchmarks.support.projects import create_split_project
from sortline.inference.detector import OnnxDetector
from sortline.io import images
from sortline.io.files import read_json
from sortline.io.source import is_image_file
from sortline.pipeline import paths
from sortline.system.parallel import get_worker_count, map_in_threads

COPY_COUNT = 4


def measure_throughput(function: Callable, items: list) -> float:
    """Return the items per second at which `function` processes `items` on all cores."""
    start_time = time.perf_counter()
    return sum(1 for _ in map_in_threads(function, items, 8)) / (time.perf_counter() - start_time)


def time_commands(project: Path, source: Path) -> None:
    def time_command(program: str, *args: object, repeats: int = 3) -> float:
        return min(measure_command(program, *args, cwd=project).seconds for _ in range(repeats))

    image_paths = sorted(path for path in source.rglob("*") if is_image_file(path.name))
    (project / "many").mkdir(exist_ok=True)
    for index, path in enumerate(COPY_COUNT * image_paths):
        (project / f"many/{index}{path.suffix}").write_bytes(path.read_bytes())
    detector = OnnxDetector(project / paths.DETECTOR, concurrency=get_worker_count())
    image = images.decode_image(image_paths[0].read_bytes())
    detector.detect(image)  # warm-up
    predict = ("sortline", "predict", paths.DETECTOR)
    print_metrics(
        help_seconds=time_command("sortline", "--help"),
        one_photo_seconds=time_command(*predict, image_paths[0], "--output", "one.json"),
        idle_seconds=time_command("dvc", "repro"),
        decoding_rate=measure_throughput(lambda path: images.decode_image(path.read_bytes()), image_paths),
        inference_rate=measure_throughput(detector.detect, [image] * len(image_paths)),
        folder_rate=COPY_COUNT
        * len(image_paths)
        / time_command(*predict, "many", "--output", "many.json", repeats=1),
    )


def add_arguments(parser: ArgumentParser) -> None:
    add_common_arguments(parser, settings=True)
    parser.add_argument("splits", nargs="+")


def run_benchmark(args: Namespace) -> None:
    for split in args.splits:
        project = create_split_project(create_work_directory(args.work) / split, args.data, split, args.set)
        results = [
            measure_command("dvc", "repro", *stages, cwd=project) for stages in (["eed"], ["train"], [])
        ]
        print_metrics(
            split=split,
            **read_json(project / paths.EXPORT_SUMMARY),
            intervals=read_json(project / paths.METRICS)["intervals"],
            long_side=read_json(project / paths.TRAINING_PLAN)["long_side"],
            steps=read_json(project / paths.TRAINING_CURVE)[-1]["step"],
            train_seconds=results[1].seconds,
            other_seconds=results[0].seconds + results[2].seconds,
            peak_gb=max(result.peak_gb for result in results),
        )
        time_commands(project, args.data / split.partition("-")[0])
