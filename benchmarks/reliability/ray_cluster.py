"""`sortline compare` on a two-node Ray cluster on loopback, with a worker killed during training. Linux only.

Unrecognized arguments are passed to `compare`.
"""

import os
import secrets
import subprocess
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.support.harness import add_common_arguments, create_work_directory, print_metrics
from benchmarks.support.projects import create_split_project
from sortline.io.files import read_json
from sortline.orchestration.trials import TRIALS_DIRECTORY
from sortline.pipeline import paths
from sortline.system.processes import build_environment, find_executable


def find_training_worker(project: Path) -> psutil.Process | None:
    """Return a Ray worker that holds the lock of a trial of `project` that has a resume checkpoint."""
    checkpoints = (project / TRIALS_DIRECTORY).glob(f"*/{paths.RESUME_CHECKPOINT}")
    lock_paths = {path.parents[1] / "trial.lock" for path in checkpoints}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name().startswith("ray::") and lock_paths & {
                Path(file.path) for file in process.open_files()
            }:
                return process
    return None


def add_arguments(parser: ArgumentParser) -> None:
    add_common_arguments(parser)
    parser.add_argument("split")
    parser.set_defaults(extra_args=[])


def run_benchmark(args: Namespace) -> None:
    project = create_split_project(create_work_directory(args.work) / args.split, args.data, args.split)
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # one machine, so Ray binds to loopback
    os.environ |= build_environment({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)})
    from ray.cluster_utils import Cluster  # Ray reads these variables on import

    cluster = Cluster()
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, object_store_memory=100_000_000, include_dashboard=False)
        print_metrics(address=cluster.address)
        command = [find_executable("sortline"), "compare", "--ray", cluster.address, *args.extra_args]
        with subprocess.Popen(command, cwd=project, env=build_environment()) as process:
            worker = None
            while not worker and process.poll() is None:
                time.sleep(1)
                worker = find_training_worker(project)
            if worker:
                worker.kill()
        rows = read_json(project / "reports/compare/compare.json")
        print_metrics(killed_a_worker=bool(worker), exit_code=process.returncode, rows=len(rows))
    finally:
        cluster.shutdown()
