"""Unlabeled images from the line: drift detection, and selection of the images to label next."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

import numpy as np

from sortline.data.qc.drift import DriftResult, compute_drift_features, detect_drift
from sortline.data.writing import export_for_annotation, require_outside_source
from sortline.errors import SortlineError
from sortline.inference.detector import OnnxDetector
from sortline.io import images
from sortline.io.files import (
    compute_sha256,
    is_directory,
    is_regular_file,
    path_exists,
    read_json,
    write_bytes,
)
from sortline.io.source import DataSource, FileReadError, is_image_file
from sortline.pipeline import paths
from sortline.pipeline.queues import register_queue
from sortline.pipeline.workspace import Workspace
from sortline.structures.dataset import Dataset
from sortline.suggest.selection import select_frames_with_model, select_frames_without_model
from sortline.suggest.video_frames import extract_frames
from sortline.system.parallel import map_with_progress

DRIFT_IMAGE_COUNT = 200
README_CONTENT = (
    b"The labels in this folder are model-labelled. Check and approve them in `sortline browse`.\n"
)


class SuggestedImage(TypedDict):
    photo: str
    uncertainty: float | None  # None without a model
    boxes: int


class SuggestionSummary(TypedDict):
    photos: int  # number of readable candidate images
    drift: bool | None  # None without a model or a training set
    drift_reasons: list[str]
    picked: list[SuggestedImage]
    output: str
    set_aside: list[str]


def has_champion(workspace: Workspace) -> bool:
    return path_exists(workspace.root / paths.CHAMPION) or "MLFLOW_TRACKING_URI" in os.environ


def _load_split_dataset(workspace: Workspace) -> Dataset:
    if not path_exists(workspace / paths.SPLIT_DATASET):
        raise SortlineError("This project has no training photos to compare with yet. Run `dvc repro` first.")
    return workspace.load_dataset(paths.SPLIT_DATASET)


def measure_directory_drift(directory: Path, workspace: Workspace) -> DriftResult:
    """Compare the newest images in `directory` with the training set. Old ones would mask a recent change."""
    train_set = _load_split_dataset(workspace).select_split("train")
    image_size = read_json(workspace / paths.TRAINING_PLAN)["long_side"]

    def compute_all_features(source: DataSource, image_paths: Sequence[str]) -> list[np.ndarray]:
        def compute_features(image_path: str) -> np.ndarray | None:
            try:
                return compute_drift_features(
                    images.decode_image(source.read_bytes(image_path), train_set.white_level), image_size
                )
            except FileReadError:  # `DriftResult.image_count` counts only readable images
                return None

        return [
            features
            for features in map_with_progress(compute_features, image_paths, "Measuring photos")
            if features is not None
        ]

    source = DataSource(directory)
    entries = sorted(
        (entry for entry in source.list_entries() if is_image_file(entry.path)),
        key=lambda entry: entry.modified_time,
    )
    newest_features = compute_all_features(source, [entry.path for entry in entries[-DRIFT_IMAGE_COUNT:]])
    if not newest_features:
        return DriftResult(0, [])
    sample = train_set[:: len(train_set) // (2 * DRIFT_IMAGE_COUNT) + 1]
    return detect_drift(
        compute_all_features(train_set.source, [record.path for record in sample]), newest_features
    )


def suggest_images(
    detector: OnnxDetector | None,
    location: Path,
    count: int,
    output_directory: Path,
    workspace: Workspace | None,
) -> SuggestionSummary:
    """Export the `count` images most worth labeling to `output_directory`, with pre-annotations.

    Args:
        detector: Model that ranks the images by uncertainty, or None to select without a model.
        location: A video, an image, or a directory or ZIP file of images.
        workspace: Project whose images are skipped and used as the drift reference, or None.
    """
    require_outside_source(output_directory, DataSource(location))
    if is_regular_file(output_directory):
        raise SortlineError(f"--output must be a folder, but {output_directory} is a file.")
    trained_workspace = workspace if workspace and path_exists(workspace / paths.TRAINING_PLAN) else None
    if workspace:
        require_outside_source(output_directory, workspace.source)
    with _open_as_directory(location) as (directory, video_errors):
        source = DataSource(directory)
        image_paths = _list_new_images(source, workspace)
        selection = (
            select_frames_with_model(detector, source, image_paths, count)
            if detector
            else select_frames_without_model(source, image_paths, count)
        )
        if selection.issues and not selection.readable_count:
            raise SortlineError(f"No photo in {location} can be read, starting with {selection.issues[0]}")
        export_for_annotation(selection.dataset, output_directory)
        drift = measure_directory_drift(directory, trained_workspace) if trained_workspace else None
    write_bytes(output_directory / "README.md", README_CONTENT)
    if workspace:
        register_queue(workspace, output_directory)
    return SuggestionSummary(
        photos=selection.readable_count,
        drift=bool(drift.reasons) if drift else None,
        drift_reasons=drift.reasons if drift else [],
        picked=[
            SuggestedImage(photo=record.path, uncertainty=uncertainty, boxes=len(record.objects))
            for record, uncertainty in zip(selection.dataset, selection.uncertainties, strict=True)
        ],
        output=str(output_directory),
        set_aside=[*video_errors, *map(str, selection.issues)],
    )


@contextmanager
def _open_as_directory(location: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield an image source and the decoding errors. A video is extracted to a temporary directory."""
    if not path_exists(location):
        raise SortlineError(f"{location} does not exist. Give a video or a folder of photos.")
    if is_directory(location) or is_image_file(location.name) or location.suffix.lower() == ".zip":
        yield location, []
        return
    with tempfile.TemporaryDirectory(prefix="sortline-frames-") as directory:
        yield Path(directory), extract_frames(location, Path(directory))


def _list_new_images(source: DataSource, workspace: Workspace | None) -> list[str]:
    """Return the paths of the images in `source` that are not yet in the project's dataset."""
    image_paths = source.list_image_paths("Give a video or a folder of photos.")
    if not workspace or not path_exists(workspace / paths.SPLIT_DATASET):
        return image_paths
    existing_hashes = {record.sha256 for record in workspace.load_dataset(paths.SPLIT_DATASET)}
    existing_hashes.update(workspace.source.compute_approved_hashes().values())

    def is_new(image_path: str) -> bool:
        try:
            return compute_sha256(source.read_bytes(image_path)) not in existing_hashes
        except FileReadError:  # reported later, when the image is decoded
            return True

    return list(filter(is_new, image_paths))
