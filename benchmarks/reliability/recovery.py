"""Kill `sortline retrain` at random times, fill its disk, or stop its MLflow server. Linux only.

After each failure the champion must load, the next run must finish unaided, and no file may be registered twice.
For `disk`, --work must be a small file system that may be filled, such as a tmpfs.
"""

import os
import random
import shutil
import signal
import subprocess
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import sortline
from benchmarks.support import harness
from sortline.data.synthetic.writing import write_demo_dataset
from sortline.pipeline import paths
from sortline.project.init import init_project
from sortline.system.processes import build_environment, find_executable
from sortline.system.servers import find_free_port, is_listening

SETTINGS = (
    "train.steps=16",
    "anchors.long_side=256",
    "register.min_map50=0",
    "scan.settle_seconds=0",
    "evaluate.resamples=100",
)
# Each stage's typical duration, within which the kill time is drawn. Other stages take about 1 s.
STAGE_SECONDS = {"eed": 2.5, "train": 7, "evaluate": 5, "export": 5, "register": 4}


def create_trained_project(work_directory: Path) -> Path:
    source, project = work_directory / "source", work_directory / "project"
    write_demo_dataset(source / "first", image_count=16)
    init_project(project, source, settings=SETTINGS)
    harness.measure_command("sortline", "retrain", cwd=project)
    return project


def start_retrain(project: Path) -> psutil.Popen:
    command = [find_executable("sortline"), "retrain"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
    return psutil.Popen(command, cwd=project, env=build_environment(), start_new_session=True, **pipes)


def read_until(process: psutil.Popen, *substrings: str) -> str:
    """Return the first output line with one of `substrings`, or "" if `process` exits with code 0 without one."""
    lines = []
    for line in process.stdout:
        lines.append(line)
        if any(substring in line for substring in substrings):
            return line
    assert process.wait() == 0, "".join(lines)
    return ""


def add_batch(project: Path) -> int:
    """Add four images to the project's source, and return the number of batches in it."""
    source = project.with_name("source")
    index = len(list(source.iterdir()))
    write_demo_dataset(source / f"batch{index}", image_count=4, seed=index)
    return index + 1


def check_champion(project: Path) -> None:
    sortline.Detector(project / paths.CHAMPION).predict(np.zeros((64, 64, 3), np.uint8))


def check_registry(project: Path) -> int:
    """Assert that no file is registered twice, and return the number of versions."""
    versions = harness.run_json_command("registry", "list", cwd=project)
    assert len({version["sha256"] for version in versions}) == len(versions), versions
    check_champion(project)
    return len(versions)


def inject_kills(args: Namespace) -> None:
    """In each round, add a batch, kill a run in each stage, and then let a run finish."""
    project, rng = create_trained_project(args.work), random.Random(args.seed)
    kills: Counter[str] = Counter()
    while kills.total() < args.kills:
        batch_count = add_batch(project)
        for stage in paths.STAGES[: args.kills - kills.total()]:
            process = start_retrain(project)
            if not read_until(process, f"Running stage '{stage}'"):
                continue
            time.sleep(rng.uniform(0, STAGE_SECONDS.get(stage, 1)))
            with suppress(psutil.NoSuchProcess):
                target = rng.choice(["process group", "process group", "flow", "dvc, then flow"])
                for child in process.children(recursive=True) if target.startswith("dvc") else ():
                    if "repro" in child.cmdline():
                        child.kill()
                os.killpg(process.pid, signal.SIGKILL) if target == "process group" else process.kill()
            process.wait()
            kills[stage] += 1
            check_champion(project)
        harness.measure_command("sortline", "retrain", cwd=project)
        version_count = check_registry(project)
        harness.print_metrics(
            kills=kills.total(), by_stage=kills, batches=batch_count, versions=version_count
        )


def inject_full_disk(args: Namespace) -> None:
    project = create_trained_project(args.work)
    for stage in ("ingest", "train", "export", "register"):
        add_batch(project)
        process = start_retrain(project)
        read_until(process, f"Running stage '{stage}'")
        with suppress(OSError), (args.work / "filler").open("wb", buffering=0) as filler:
            os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(args.work).free - 4096)
            filler.seek(0, os.SEEK_END)
            while True:
                filler.write(bytes(1024))
        message = read_until(process, "disk is full", "No space left")
        check_champion(project)
        os.killpg(process.pid, signal.SIGKILL)
        (args.work / "filler").unlink()
        harness.measure_command("sortline", "retrain", cwd=project)
        harness.print_metrics(
            full_during=stage, said=message.strip()[-120:], versions=check_registry(project)
        )


def start_mlflow_server(directory: Path, port: int) -> psutil.Popen:
    command = [
        find_executable("mlflow"),
        "server",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--workers",
        "1",
    ]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    environment = build_environment(
        {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_TRACKING_URI": ""}
    )
    server = psutil.Popen(command, cwd=directory, env=environment, start_new_session=True, **pipes)
    while not is_listening(port):
        time.sleep(0.5)
    return server


def inject_server_outage(args: Namespace) -> None:
    port = find_free_port()
    os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{port}"
    server = start_mlflow_server(args.work, port)
    try:
        project = create_trained_project(args.work)
        for delay in (0, 2.2):
            add_batch(project)
            process = start_retrain(project)
            read_until(process, "Running stage 'register'")
            time.sleep(delay)
            os.killpg(server.pid, signal.SIGKILL)
            message = read_until(process, "MLflow failed").strip()[-200:]
            check_champion(project)
            server = start_mlflow_server(args.work, port)
            read_until(process)  # until it exits
            harness.print_metrics(
                away_after_seconds=delay,
                said=message,
                same_run_finished=True,
                versions=check_registry(project),
            )
    finally:
        os.killpg(server.pid, signal.SIGKILL)


TRIALS = {"kills": inject_kills, "disk": inject_full_disk, "server": inject_server_outage}


def add_arguments(parser: ArgumentParser) -> None:
    harness.add_common_arguments(parser, data=False)
    parser.add_argument("trial", choices=TRIALS)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)


def run_benchmark(args: Namespace) -> None:
    if args.work is None and args.trial == "disk":
        raise SystemExit("`disk` fills the file system of --work, so give a small one, such as a tmpfs.")
    args.work = harness.create_work_directory(args.work)
    TRIALS[args.trial](args)
