"""Full camera frames, on which a classification dataset is scale-matched, benchmarked and visualized."""

import logging
import shutil
from dataclasses import replace

import numpy as np

from sortline.data.parquet import read_dataset, write_dataset
from sortline.errors import SortlineError
from sortline.inference.detector import OnnxDetector
from sortline.inference.runtimes import ONNX
from sortline.io.files import compute_sha256, path_exists, write_bytes
from sortline.io.source import DataSource, is_image_file
from sortline.ops.sampling import sample_evenly
from sortline.pipeline import paths
from sortline.pipeline.workspace import Workspace
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections

logger = logging.getLogger(__name__)

MAX_CANDIDATE_FRAMES = 200
MAX_SAVED_FRAMES = 12
MAX_REPORT_FRAMES = 6
FRAME_TABLE_FILENAME = "frames.parquet"


def save_unlabeled_frames(workspace: Workspace, dataset: Dataset) -> None:
    """Copy a sample of `retrain.unlabelled` with pseudo-labels, unless the train split has full frames.

    The frames are copied because the line may delete the originals.
    """
    directory = workspace / paths.UNLABELED_FRAMES
    shutil.rmtree(directory, ignore_errors=True)
    unlabeled_path = workspace.params.retrain.unlabelled
    records = []
    if (
        unlabeled_path
        and path_exists(workspace.resolve_path(unlabeled_path))
        and not dataset.select_split("train").select_full_frames()
    ):
        source = DataSource(workspace.resolve_path(unlabeled_path))
        for index, record in enumerate(_select_pseudo_labeled_frames(source)):
            image_bytes = source.read_bytes(record.path)
            filename = f"{index}-{record.path.rpartition('/')[2]}"
            write_bytes(directory / filename, image_bytes)
            records.append(replace(record, path=filename, sha256=compute_sha256(image_bytes)))
    write_dataset(directory / FRAME_TABLE_FILENAME, dataset.with_images(records))


def _select_pseudo_labeled_frames(source: DataSource) -> list[ImageRecord]:
    from sortline.suggest.selection import select_frames_without_model

    image_paths = [entry.path for entry in source.list_entries() if is_image_file(entry.path)]
    try:
        return select_frames_without_model(
            source, sample_evenly(image_paths, MAX_CANDIDATE_FRAMES) if image_paths else [], MAX_SAVED_FRAMES
        ).dataset.photos
    except SortlineError as error:
        logger.warning(f"The class folders could not be matched to the frames in retrain.unlabelled. {error}")
        return []


def load_line_frames(workspace: Workspace, dataset: Dataset) -> Dataset:
    """Return the saved unlabeled frames if there are any, else the full frames of the train split."""
    unlabeled_frames = load_unlabeled_frames(workspace)
    return unlabeled_frames if unlabeled_frames else dataset.select_split("train").select_full_frames()


def load_unlabeled_frames(workspace: Workspace) -> Dataset:
    directory = workspace / paths.UNLABELED_FRAMES
    return read_dataset(directory / FRAME_TABLE_FILENAME, DataSource(directory))


def select_median_frame(frames: Dataset, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the RGB image and the (N, 4) `xyxy` boxes of the record with the median nonzero object count.

    The record is from `frames` if they contain any object, else from the train split of `dataset`.
    """
    candidates = frames if any(map(len, frames.list_detections())) else dataset.select_split("train")
    nonempty_records = [record for record in candidates if len(record.objects)]
    record = sorted(nonempty_records, key=lambda record: len(record.objects))[len(nonempty_records) // 2]
    return candidates.load_image(record), record.objects.xyxy


def predict_unlabeled_frames(workspace: Workspace) -> list[tuple[str, np.ndarray, Detections]]:
    """Return the filename, RGB image and detections of up to `MAX_REPORT_FRAMES` unlabeled frames."""
    frames = load_unlabeled_frames(workspace)
    if not frames:
        return []
    detector = OnnxDetector(workspace / paths.DETECTOR, ONNX)
    named_images = [
        (record.path.partition("-")[2], frames.load_image(record)) for record in frames[:MAX_REPORT_FRAMES]
    ]
    return [(filename, image, detector.detect(image)) for filename, image in named_images]
