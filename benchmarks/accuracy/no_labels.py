"""From no labels to a model: `eggs` counts a video's eggs, and `pistachio` gives a simulated user 40 actions."""

import json
from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

import sortline
from benchmarks.accuracy.proposals import match_proposals, run_suggest
from benchmarks.support.harness import (
    add_common_arguments,
    create_work_directory,
    measure_command,
    print_metrics,
)
from benchmarks.support.projects import load_split_dataset
from sortline.browse.cases import build_group_cases
from sortline.data.qc.edit_sources import EDITS_DIRECTORY_NAME
from sortline.data.qc.edits import LabelEdit, write_edit
from sortline.evaluation.average_precision import compute_average_precision
from sortline.pipeline import paths
from sortline.structures.dataset import Dataset

BACKGROUND_ID = -1


def count_eggs(args: Namespace, directory: Path) -> None:
    video_path, project, frames = args.data / "video/eggs.mp4", directory / "project", directory / "frames"
    directory.mkdir(exist_ok=True)
    commands = {
        "suggest": ("sortline", "suggest", video_path, "--output", frames),
        "init": ("sortline", "init", project, "--source", frames),
        "repro": ("dvc", "repro"),
        "watch": ("sortline", "watch", "champion", video_path),
    }
    for name, command in commands.items():
        if name == "suggest" and frames.exists():
            continue
        result = measure_command(*command, cwd=project if project.exists() else directory)
        print_metrics(step=name, seconds=result.seconds, cpu_seconds=result.cpu_seconds)
    events = [json.loads(line) for line in result.output.splitlines() if line.startswith("{")]
    print_metrics(events=Counter(event["event"] for event in events))


def simulate_annotator(proposals: Dataset, dataset: Dataset, max_actions: int) -> tuple[list[LabelEdit], int]:
    """Label each group with its majority class in `dataset`, then correct single items up to `max_actions`.

    Returns the edits, and the number of items that are still wrong.
    """
    true_ids = {}  # by image path and label index
    for record, result in zip(proposals, match_proposals(proposals, dataset), strict=True):
        class_ids = np.append(result.labels.class_id, BACKGROUND_ID)[result.target_indices]
        order = np.argsort(-record.objects.score, kind="stable")  # the order of `result.detections`
        for index, class_id in zip(order.tolist(), class_ids.tolist(), strict=True):
            true_ids[record.path, index] = class_id
    groups = defaultdict(list)
    for record, case in sorted(build_group_cases([proposals]), key=lambda pair: -pair[1].severity):
        groups[case.kind].append((record.path, case.label_index))
    assigned_ids = {}
    for members in groups.values():
        assigned_ids |= dict.fromkeys(
            members, Counter(true_ids[item] for item in members).most_common(1)[0][0]
        )
    errors = [item for item in assigned_ids if assigned_ids[item] != true_ids[item]]
    errors.sort(key=lambda item: true_ids[item] == BACKGROUND_ID)  # wrong classes first, then false positives
    corrected = errors[: max_actions - len(groups)]
    assigned_ids |= {item: true_ids[item] for item in corrected}
    edits = []
    for record in proposals:
        class_ids = np.array([assigned_ids[record.path, index] for index in range(len(record.objects))], int)
        labels = replace(record.objects, class_id=class_ids)[class_ids != BACKGROUND_ID]
        edits.append(LabelEdit(replace(record, objects=labels), dataset.classes))
    actions = len(groups) + len(corrected)
    print_metrics(
        items=len(assigned_ids), groups=len(groups), wrong_after_groups=len(errors), actions=actions
    )
    return edits, len(errors) - len(corrected)


def annotate_pistachios(args: Namespace, directory: Path) -> None:
    dataset = load_split_dataset(args.data, "pistachio", labeled_only=True)
    frames = run_suggest(dataset, directory, args.count)
    edits, error_count = simulate_annotator(sortline.read_labels(frames).dataset, dataset, args.actions)
    project = directory / "project"
    measure_command("sortline", "init", project, "--source", frames)
    for edit in edits:
        write_edit(project / "datasets/corrections" / EDITS_DIRECTORY_NAME, edit)
    cpu_seconds = measure_command("dvc", "repro", "export", cwd=project).cpu_seconds
    test_set = dataset.select_split("test")
    detector = sortline.Detector(project / paths.DETECTOR)
    detections = [
        candidates.remap_classes(detector.classes, test_set.classes)
        for candidates in detector.predict_dataset_candidates(test_set)
    ]
    ap = compute_average_precision(test_set.list_detections(), detections, len(test_set.classes))
    print_metrics(still_wrong=error_count, map50=ap.map50, map50_95=ap.map50_95, cpu_seconds=cpu_seconds)


def add_arguments(parser: ArgumentParser) -> None:
    add_common_arguments(parser)
    parser.add_argument("name", choices=("eggs", "pistachio"))
    parser.add_argument("--actions", type=int, default=40)
    parser.add_argument("--count", type=int, default=20, help="frames that `suggest` selects from pistachio")


def run_benchmark(args: Namespace) -> None:
    run_trial = count_eggs if args.name == "eggs" else annotate_pistachios
    run_trial(args, create_work_directory(args.work) / args.name)
