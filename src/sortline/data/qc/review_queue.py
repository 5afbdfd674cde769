"""The review queue: a CSV file of annotator disagreements, with an image crop of each."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from sortline.data.qc.agreement import (
    AnnotatorAgreement,
    Disagreement,
    align_datasets,
    build_review_queue_row,
    compute_agreement,
)
from sortline.data.qc.tags import ResolvedBoxes
from sortline.io import images
from sortline.io.csv_files import write_csv
from sortline.structures.dataset import Dataset
from sortline.structures.detections import Detections
from sortline.visualization import draw_crop

FIRST_ANNOTATOR_COLOR, SECOND_ANNOTATOR_COLOR = (0, 114, 255), (255, 64, 0)
REVIEW_QUEUE_COLUMNS = ("picture", "photo", "reason", "first_class", "second_class", "degrees_apart", "xyxy")


def format_crop_filename(index: int) -> str:
    return f"dispute-{index + 1:04d}.jpg"


def format_class_change(first: str | None, second: str | None) -> str:
    """Return a short caption without shared last words: "oily kernel", "normal kernel" → "oily → normal"."""
    before = (first or "nothing").split()
    after = (second or "nothing").split()
    while min(len(before), len(after)) > 1 and before[-1] == after[-1]:
        before.pop()
        after.pop()
    return f"{' '.join(before)} → {' '.join(after)}"


def format_disagreement_caption(row: Mapping[str, Any]) -> str:
    """Return the caption of a review queue `row`: the first annotator's class, then the second's."""
    first, second = row["first_class"], row["second_class"]
    classes = first if row["reason"] == "angle" else format_class_change(first, second)
    return f"{classes}, {row['degrees_apart']:.0f}° apart" if "angle" in row["reason"] else classes


def merge_disagreement_boxes(disagreement: Disagreement) -> Detections:
    """Return the first annotator's box followed by the second's. Either may be absent."""
    return Detections.merge([disagreement.first, disagreement.second])


def compute_unresolved_agreement(
    labels: Dataset, second: Dataset, resolved_boxes: ResolvedBoxes, directed: bool, degrees: float
) -> AnnotatorAgreement | None:
    """Compute the agreement without resolved disagreements, or return None if no image is left to compare.

    The metrics exclude each image whose disagreements are all resolved.

    Args:
        labels: The first annotator's dataset. Unlabeled images are skipped.
        second: The second annotator's dataset.
        resolved_boxes: The disagreements that the user has decided.
        directed: Whether angles are directions in [0, 360) instead of axes in [0, 180).
        degrees: Largest angle difference that counts as agreement.
    """

    def is_unresolved(disagreement: Disagreement) -> bool:
        return not resolved_boxes.contains_box(
            disagreement.record, merge_disagreement_boxes(disagreement).xyxy[0].tolist()
        )

    def compare_with_second(dataset: Dataset) -> AnnotatorAgreement | None:
        return (
            compute_agreement(dataset, second, directed, degrees)
            if align_datasets(dataset, second)[1]
            else None
        )

    labels = labels.select_labeled()
    agreement = compare_with_second(labels)
    if agreement is None:
        return None
    unresolved = list(filter(is_unresolved, agreement.disagreements))
    resolved_paths = {item.record.path for item in agreement.disagreements} - {
        item.record.path for item in unresolved
    }
    if resolved_paths:
        agreement = compare_with_second(
            labels.with_images([record for record in labels if record.path not in resolved_paths])
        )
    return agreement and replace(agreement, disagreements=unresolved)


def write_review_queue(output_directory: Path, agreement: AnnotatorAgreement) -> None:
    """Write `worklist.csv` and, if the images are available, a crop of each disagreement.

    The first annotator's box is blue and the second's is orange.
    """

    @lru_cache(1)
    def load_image(path: str, sha256: str, white_level: float) -> np.ndarray | None:
        return images.decode_image(agreement.source.read_bytes(path, sha256), white_level) if sha256 else None

    output_directory.mkdir(parents=True, exist_ok=True)
    for stale_file in output_directory.glob("dispute-*.jpg"):
        stale_file.unlink()
    rows = []
    for index, disagreement in enumerate(agreement.disagreements):
        row = {**build_review_queue_row(disagreement, agreement.classes), "picture": ""}
        image = load_image(
            disagreement.record.path, disagreement.record.sha256, disagreement.record.white_level
        )
        if image is not None:
            colors = [FIRST_ANNOTATOR_COLOR] * len(disagreement.first) + [SECOND_ANNOTATOR_COLOR] * len(
                disagreement.second
            )
            crop = draw_crop(image, merge_disagreement_boxes(disagreement), colors)
            row["picture"] = format_crop_filename(index)
            (output_directory / format_crop_filename(index)).write_bytes(images.encode_jpeg(crop))
        rows.append([row[column] for column in REVIEW_QUEUE_COLUMNS])
    write_csv(output_directory / "worklist.csv", REVIEW_QUEUE_COLUMNS, rows)
