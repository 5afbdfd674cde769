"""The wall-clock time of a short training on all cores: alone, and while another process occupies one core."""

import subprocess
import sys
import time
from argparse import ArgumentParser, Namespace

from benchmarks.support.harness import add_common_arguments, create_work_directory, print_metrics
from benchmarks.support.projects import create_split_project
from sortline.pipeline.stages import train  # noqa: F401 (the time excludes imports)
from sortline.pipeline.workspace import Workspace


def time_training(workspace: Workspace) -> float:
    start_time = time.perf_counter()
    workspace.run_stages("train", "train")
    return time.perf_counter() - start_time


def add_arguments(parser: ArgumentParser) -> None:
    add_common_arguments(parser)
    parser.add_argument("split")
    parser.add_argument("--steps", type=int, default=100)


def run_benchmark(args: Namespace) -> None:
    settings = [f"train.steps={args.steps}", "anchors.measure=false"]
    project = create_split_project(
        create_work_directory(args.work) / "sharing", args.data, args.split, settings
    )
    workspace = Workspace.from_project(project)
    workspace.run_stages("scan", "eed")
    baseline = time_training(workspace)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            contended = time_training(workspace)
        finally:
            busy_process.kill()
    print_metrics(alone_seconds=baseline, shared_seconds=contended, times_as_long=contended / baseline)
