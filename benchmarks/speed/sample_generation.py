"""The `eed` stage's time, and the fraction of a training step that is spent generating samples."""

import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.support.harness import (
    add_common_arguments,
    create_work_directory,
    measure_command,
    print_metrics,
)
from benchmarks.support.projects import create_split_project
from sortline.augment.samples import LATE_PHASE_PROGRESS, SampleGenerator
from sortline.pipeline.workspace import Workspace
from sortline.training import trainer


def time_batches(project: Path) -> tuple[list[float], list[float]]:
    """Run the `train` stage, and return the start time and duration of each `generate_batch` call in seconds."""
    start_times, durations = [], []
    generate_batch = SampleGenerator.generate_batch

    def time_batch(*args: Any) -> object:
        start_times.append(time.perf_counter())
        samples = generate_batch(*args)
        durations.append(time.perf_counter() - start_times[-1])
        return samples

    with (
        patch.object(SampleGenerator, "generate_batch", time_batch),
        patch.object(trainer, "MAX_CURVE_POINTS", 1),
    ):
        Workspace.from_project(project).run_stages("train", "train")
    return start_times, durations


def add_arguments(parser: ArgumentParser) -> None:
    add_common_arguments(parser)
    parser.add_argument("splits", nargs="+")
    parser.add_argument("--steps", type=int, default=600)


def run_benchmark(args: Namespace) -> None:
    # After the first third, nearly every image has been decoded once. Until the late phase, every class is pasted.
    first_step, last_step = args.steps // 3, int(LATE_PHASE_PROGRESS * args.steps)
    for split in args.splits:
        project = create_work_directory(args.work) / split
        create_split_project(project, args.data, split, [f"train.steps={args.steps}"])
        measure_command("dvc", "repro", "anchors", cwd=project)
        eed_seconds = measure_command("sortline", "stage", "eed", cwd=project).seconds
        start_times, durations = time_batches(project)
        seconds = start_times[last_step] - start_times[first_step]
        print_metrics(
            split=split,
            eed_seconds=eed_seconds,
            step_ms=1000 * seconds / (last_step - first_step),
            share=sum(durations[first_step:last_step]) / seconds,
            share_of_whole_run=sum(durations[:-1]) / (start_times[-1] - start_times[0]),
        )
