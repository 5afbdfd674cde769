"""Active-learning selection of frames to annotate, and their pseudo-labels, with or without a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sortline.errors import SortlineError
from sortline.evaluation.active_learning import (
    compute_uncertainty,
    make_thumbnail_vector,
    select_diverse_samples,
)
from sortline.inference.batch import detect_files
from sortline.inference.detector import OnnxDetector
from sortline.inference.items import MIN_SCORE
from sortline.io import images
from sortline.io.source import DataSource, FileReadError
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.issues import ValidationIssue
from sortline.system.parallel import map_with_progress

PLACEHOLDER_CLASS_NAME = "item"
# Without a model, at least this many frames are used for training, even if fewer are requested.
MIN_TRAINING_FRAMES = 20
MAX_FRAMES_WITHOUT_MODEL = 200
MAX_IMAGE_SIZE_PX = 1280
MAX_PSEUDO_LABEL_SCORE = np.float32(0.999)  # a score of 1 marks a human annotation


@dataclass(frozen=True)
class FrameSelection:
    dataset: Dataset  # the selected frames, with pseudo-labels
    uncertainties: Sequence[float | None]
    readable_count: int
    issues: list[ValidationIssue]


def select_frames_with_model(
    detector: OnnxDetector, source: DataSource, image_names: Sequence[str], frame_count: int
) -> FrameSelection:
    """Select uncertain and diverse frames to label (active learning), and pseudo-label them.

    Args:
        detector: Scores the frames and provides the pseudo-labels.
        source: Holds the frames.
        image_names: The candidates, as paths in `source`.
        frame_count: Maximum number of frames to select.
    """
    issues: list[ValidationIssue] = []
    records, uncertainties, thumbnails = [], [], []
    for record, image in detect_files(
        detector, {name: (source, name) for name in image_names}, MIN_SCORE, issues
    ):
        detections = detector.metadata.thresholds.apply(record.objects)
        records.append(
            replace(
                record,
                objects=replace(detections, score=np.minimum(detections.score, MAX_PSEUDO_LABEL_SCORE)),
            )
        )
        uncertainties.append(compute_uncertainty(record.objects, len(detector.classes)))
        thumbnails.append(make_thumbnail_vector(image))
    selected_indices = select_diverse_samples(uncertainties, thumbnails, frame_count)
    dataset = Dataset(source, detector.classes, [records[index] for index in selected_indices])
    return FrameSelection(
        dataset, [round(uncertainties[index], 3) for index in selected_indices], len(records), issues
    )


def select_frames_without_model(
    source: DataSource, image_names: Sequence[str], frame_count: int
) -> FrameSelection:
    # These import torch, which takes seconds.
    from sortline.suggest.features import load_feature_extractor
    from sortline.suggest.proposals import propose_boxes

    if frame_count > MAX_FRAMES_WITHOUT_MODEL:
        raise SortlineError(
            f"Without a model, --count can be {MAX_FRAMES_WITHOUT_MODEL} at most, got {frame_count}. "
            "Label and train on that many, then run suggest again."
        )

    def read_thumbnail(name: str) -> tuple[ImageRecord, np.ndarray] | ValidationIssue:
        try:
            image = images.decode_image(source.read_bytes(name))
        except FileReadError as error:
            return ValidationIssue("photo set aside", "unreadable photo", name, f"{error}.", image_path=name)
        return ImageRecord(name, "", image.shape[1], image.shape[0], is_labeled=True), make_thumbnail_vector(
            image
        )

    results = list(map_with_progress(read_thumbnail, image_names, "Reading photos"))
    issues = [result for result in results if isinstance(result, ValidationIssue)]
    readable = [result for result in results if not isinstance(result, ValidationIssue)]
    thumbnails = [thumbnail for _, thumbnail in readable]
    selected_indices = select_diverse_samples(
        [1] * len(readable), thumbnails, max(frame_count, MIN_TRAINING_FRAMES) if frame_count else 0
    )
    dataset = Dataset(source, [PLACEHOLDER_CLASS_NAME], [readable[index][0] for index in selected_indices])
    frames = [
        images.resize_to_long_side(
            dataset.load_image(record), min(MAX_IMAGE_SIZE_PX, max(record.width, record.height))
        )
        for record in dataset
    ]
    proposals = propose_boxes([frame for frame, _ in frames], load_feature_extractor()) if frames else []
    records = []
    for record, (_, factors), detections in zip(dataset[:frame_count], frames, proposals, strict=False):
        scored = replace(detections, score=np.minimum(detections.score, MAX_PSEUDO_LABEL_SCORE))
        records.append(replace(record, objects=scored.transform(1 / factors[:2], 0)))
    return FrameSelection(dataset.with_images(records), [None] * len(records), len(readable), issues)
