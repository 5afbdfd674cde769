"""Angles, counts and frame rate on generated scenes, with default settings unless `--set` is given."""

import json
import subprocess
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

import sortline
from benchmarks.support.harness import (
    add_common_arguments,
    create_work_directory,
    measure_command,
    print_metrics,
    run_watch,
)
from benchmarks.support.projects import train_project
from sortline.data.synthetic.belt import FRAMES_PER_SECOND, BeltVideo
from sortline.data.synthetic.writing import write_demo_dataset
from sortline.evaluation.angles import compute_angle_errors, compute_grade_agreement
from sortline.io.video import VideoWriter
from sortline.project.init import init_project
from sortline.system.processes import build_environment, find_executable

FRAMES_PER_VIDEO = 150


def train_scene_model(args: Namespace, scene: str) -> Path:
    project = args.work / scene
    if not project.exists():
        reference = ["evaluate.orderliness.reference=steel support"] if scene == "strands" else []
        init_project(project, settings=[f"ingest.source=datasets/demo-{scene}", *reference, *args.set])
    return train_project(project)


def fit_impurity_settings(args: Namespace) -> Path:
    settings_path, clip = args.work / "impurities.json", args.work / "clip"
    if not settings_path.exists():
        write_demo_dataset(clip, "belt", 400)
        model_path = train_scene_model(args, "herbs")
        result = measure_command("sortline", "fit-impurities", model_path, clip, "--output", settings_path)
        print_metrics(fit_seconds=result.seconds)
    return settings_path


def evaluate_angles(args: Namespace) -> None:
    detector = sortline.Detector(train_scene_model(args, "strands"))
    source = args.work / f"strands-{time.time_ns()}"
    write_demo_dataset(source, "strands", 200, args.first_seed)
    dataset = sortline.read_labels(source).dataset.with_classes(detector.classes)
    detections = [detector.detect(dataset.load_image(record)) for record in dataset]
    label_count = sum(dataset.count_objects_by_class().values())
    print_metrics(**compute_angle_errors(dataset.list_detections(), detections), labelled=label_count)
    print_metrics(**compute_grade_agreement(dataset, detections, sortline.Orderliness("steel support")))


def evaluate_counts(args: Namespace) -> None:
    """Count herbs alone with the defaults, then among impurities with fitted settings."""
    video_path = args.work / "counted.mp4"
    for has_impurities in (False, True):
        exact_count = object_count = 0
        total_errors: Counter[str] = Counter()
        for seed in range(args.first_seed, args.first_seed + 20):
            video = BeltVideo(FRAMES_PER_VIDEO, seed, has_impurities)
            video.write_video(video_path)
            options = ["--fitted", fit_impurity_settings(args)] if has_impurities else []
            summary = run_watch(train_scene_model(args, "herbs"), video_path, *options)
            reported = Counter(summary["counts"] | {"impurity": summary["impurities"]})
            errors = (reported - video.class_counts) + (video.class_counts - reported)
            exact_count += set(errors) <= {"impurity"}
            object_count += video.class_counts.total()
            total_errors += errors
        print_metrics(
            impurities=has_impurities,
            videos=20,
            exact_item_counts=exact_count,
            things=object_count,
            off_by=total_errors,
        )


def measure_speed(args: Namespace) -> None:
    video_path, events_path = args.work / f"long-{args.frames}.mp4", args.work / "events.jsonl"
    if not video_path.exists():
        video = BeltVideo(1000, args.first_seed)
        frames = [video.render_frame(index)[0] for index in range(len(video))]
        with VideoWriter(video_path, FRAMES_PER_SECOND) as writer:
            for index in range(args.frames):
                writer.write_frame(frames[index % len(frames)])
    command = [find_executable("sortline"), "watch", train_scene_model(args, "herbs"), video_path]
    rss_mb = []
    with events_path.open("wb") as events:
        process = psutil.Popen(command, stdout=events, stderr=subprocess.STDOUT, env=build_environment())
        while process.poll() is None:
            with suppress(psutil.Error):
                rss_mb.append(process.memory_info().rss >> 20)
            time.sleep(0.5)
    summary = json.loads(events_path.read_bytes().splitlines()[-1])
    print_metrics(**summary, megabytes_by_tenth=[rss_mb[len(rss_mb) * tenth // 10] for tenth in range(1, 10)])


TRIALS = {"strands": evaluate_angles, "counts": evaluate_counts, "speed": measure_speed}


def add_arguments(parser: ArgumentParser) -> None:
    add_common_arguments(parser, data=False, settings=True)
    parser.add_argument("trial", choices=TRIALS)
    parser.add_argument(
        "--first-seed", type=int, default=2000, help="for evaluation; training and fitting use 0"
    )
    parser.add_argument("--frames", type=int, default=50_000, help="for `speed`")


def run_benchmark(args: Namespace) -> None:
    args.work = create_work_directory(args.work)
    TRIALS[args.trial](args)
