"""Datasets and projects for the benchmarks, and training and evaluation in this process."""

import importlib
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import sortline
from benchmarks.support.ultralytics_map import compute_ultralytics_map
from sortline.data.splits.split_file import apply_split_file
from sortline.data.writing import format_yolo_labels
from sortline.evaluation.average_precision import AveragePrecisionResult, compute_average_precision
from sortline.inference.postprocessing import predict_dataset
from sortline.io import images
from sortline.io.csv_files import write_csv
from sortline.io.files import read_json, write_json
from sortline.pipeline import paths
from sortline.pipeline.workspace import Workspace
from sortline.project.init import init_project
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections


def load_split_dataset(data_directory: Path, name: str, *, labeled_only: bool = False) -> Dataset:
    """Load the dataset `name`, with its images assigned to splits by `splits/<name>.csv`."""
    dataset = sortline.read_labels(data_directory / name).dataset
    split_path = data_directory / f"splits/{name}.csv"
    return apply_split_file(dataset.select_labeled() if labeled_only else dataset, split_path)[0]


def write_yolo_sample(image_path: Path, image: np.ndarray, labels: Detections, jpeg_quality: int) -> None:
    """Write a generated RGB `image` as JPEG, and `labels` beside it in YOLO format."""
    record = ImageRecord("", "", image.shape[1], image.shape[0], labels)
    image_path.write_bytes(images.encode_jpeg(image, jpeg_quality, images.GENERATED_IMAGE_COMMENT))
    image_path.with_suffix(".txt").write_bytes(format_yolo_labels(record).encode())


def create_split_project(
    project: Path, data_directory: Path, split: str, settings: Sequence[str] = ()
) -> Path:
    """Create `project` unless it exists. `split` names a file in `splits/`, and its first word the dataset."""
    split_setting = f"split.file={data_directory / 'splits' / split}.csv"
    if not project.exists():
        init_project(project, data_directory / split.partition("-")[0], settings=[split_setting, *settings])
    return project


def create_corn_project(
    project: Path, data_directory: Path, predicate: Callable[[ImageRecord], bool], settings: Sequence[str]
) -> Path:
    """Create `project` on the tiles of corn's fixed split for which `predicate` is true."""
    dataset = load_split_dataset(data_directory, "corn")
    split_path = project.with_name(f"{project.name}.csv")
    rows = [(record.path, record.split) for record in dataset if record.split and predicate(record)]
    write_csv(split_path, ("image", "split"), rows)
    return create_split_project(project, data_directory, "corn", [f"split.file={split_path}", *settings])


def train_project(project: Path) -> Path:
    """Run the stages up to `export`, unless they have run, and return the path of the exported model."""
    if not (project / paths.EXPORT_SUMMARY).exists():
        first_stage = "evaluate" if (project / paths.TRAINING_CURVE).exists() else "scan"
        Workspace.from_project(project).run_stages(first_stage, "export")
    return project / paths.DETECTOR


def evaluate_seeds(project: Path, seed_count: int) -> dict[str, Any]:
    """Train with each seed, and return the exported model's mean test metrics and CPU seconds.

    The training plan and the cutouts do not depend on the seed, so they are computed once and counted for each.
    """
    workspace = Workspace.from_project(project)
    common_seconds = _time_stages(workspace, "scan", "eed")
    rows = []
    for seed in range(seed_count):
        train_params = workspace.params.train.model_copy(update={"seed": seed})
        params = workspace.params.model_copy(update={"train": train_params})
        experiment = workspace.create_experiment(project / f"seed-{seed}", params)
        shutil.copytree(project / "work", experiment.output_directory / "work", dirs_exist_ok=True)
        seconds = common_seconds | _time_stages(experiment, "train", "export")
        export_summary = read_json(experiment / paths.EXPORT_SUMMARY)
        metrics = read_json(experiment / paths.METRICS)
        rows.append(
            {
                "map50": export_summary["map50"],
                "map50_95": export_summary["map50_95"],
                **compute_ultralytics_map(_evaluate_test_split(experiment)),
                **metrics["items"],
                **{f"val_{name}": value for name, value in metrics["val"].items()},
                "training_seconds": sum(seconds[stage] for stage in ("anchors", "eed", "train")),
                "all_seconds": sum(seconds.values()),
                "ms": export_summary["median_ms"],
            }
        )
    plan = read_json(project / paths.TRAINING_PLAN)
    means = {key: statistics.mean(row[key] or 0.0 for row in rows) for key in rows[0]}
    by_seed = [(round(row["map50"], 3), round(row["map50_95"], 3)) for row in rows]
    return (
        means | {"each": by_seed} | {key: plan[key] for key in ("backbone", "long_side", "width", "grader")}
    )


def _evaluate_test_split(workspace: Workspace) -> AveragePrecisionResult:
    test_set = workspace.load_dataset(paths.SPLIT_DATASET).select_split("test")
    detector = sortline.Detector(workspace / paths.DETECTOR)
    networks = detector.get_networks(test_set.load_image(test_set.photos[0])).without_scorers
    detections = predict_dataset(test_set, networks.predict_candidates)
    return compute_average_precision(test_set.list_detections(), detections, len(test_set.classes))


def _time_stages(workspace: Workspace, first_stage: str, last_stage: str) -> dict[str, float]:
    """Run the stages, unless their times are cached, and return each one's CPU seconds without imports."""
    cache_path = workspace.output_directory / "cpu-seconds.json"
    if not cache_path.exists():
        seconds = {}
        for stage in paths.STAGES[paths.STAGES.index(first_stage) : paths.STAGES.index(last_stage) + 1]:
            importlib.import_module(f"sortline.pipeline.stages.{stage}")
            start_time = time.process_time()
            workspace.run_stages(stage, stage)
            seconds[stage] = time.process_time() - start_time
        write_json(cache_path, seconds)
    return read_json(cache_path)
