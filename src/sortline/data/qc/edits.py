"""Labels edited in `sortline browse`: one COCO file per image, matched to the image by SHA-256."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from sortline.data.loading.class_mapping import build_class_mapping
from sortline.data.loading.image_stats import ImageStats, compute_missing_stats
from sortline.data.loading.loader import LoadOptions
from sortline.data.qc.edit_sources import APPROVED_PATH_PREFIX, EDITS_DIRECTORY_NAME
from sortline.data.writing import to_coco
from sortline.errors import SortlineError
from sortline.io.files import check_format_version, compute_sha256, write_json
from sortline.io.source import DataSource
from sortline.structures.class_names import normalize_name
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections
from sortline.structures.issues import ValidationIssue

EDIT_FORMAT_VERSION = 1
# The state of an edit's image: in the source, a suggested frame pending approval, or an approved frame.
STATE_SOURCE, STATE_SUGGESTED, STATE_APPROVED = "source", "suggested", "approved"
HASH_PREFIX_LENGTH = 12
MAX_STEM_LENGTH = 40  # characters, so that a file name in any script fits in 255 bytes


@dataclass(frozen=True)
class LabelEdit:
    """All labels of one image. For an approved frame, `record.split` is the requested split."""

    record: ImageRecord
    classes: list[str]
    state: str = STATE_SOURCE
    replaced_digest: str = ""  # `compute_labels_digest` of the external correction that it replaces, if any


def build_edit_file_stem(record: ImageRecord) -> str:
    """Return a readable file stem that is unique to the content of `record`'s image."""
    return f"{PurePosixPath(record.path).stem[:MAX_STEM_LENGTH]}-{record.sha256[:HASH_PREFIX_LENGTH]}"


def choose_next_split(approved: Collection[ImageRecord], val_fraction: float, test_fraction: float) -> str:
    """Return the split that is furthest below its target fraction of `approved` plus one new frame."""
    fractions = {"test": test_fraction, "val": val_fraction, "train": 1 - val_fraction - test_fraction}
    counts = Counter(frame.split for frame in approved)
    return max(fractions, key=lambda split: fractions[split] * (len(approved) + 1) - counts[split])


def compute_labels_digest(detections: Detections, classes: list[str]) -> str:
    names = [classes[class_id] for class_id in detections.class_id]
    values = np.column_stack([detections.xyxy, detections.angle, detections.score, detections.ignored]).round(
        2
    )
    return compute_sha256(repr((names, values.tolist())).encode())[:16]


def write_edit(directory: Path, edit: LabelEdit) -> None:
    record = edit.record
    stored_record = replace(record, path=record.path.removeprefix(APPROVED_PATH_PREFIX))
    document = to_coco(Dataset(DataSource(directory), edit.classes, [stored_record]), include_scores=True)
    document["info"] = {
        "format": EDIT_FORMAT_VERSION,
        "sha256": record.sha256,
        "state": edit.state,
        "split": record.split if edit.state == STATE_APPROVED else "",
        "replaces": edit.replaced_digest,
    }
    # Reuse the file of a renamed image, so that no image has two edit files.
    existing_file = next(directory.glob(f"[!.]*-{record.sha256[:HASH_PREFIX_LENGTH]}.json"), None)
    write_json(existing_file or directory / f"{build_edit_file_stem(record)}.json", document)


def parse_edits(texts: Mapping[str, str], directory: Path) -> dict[str, LabelEdit]:
    """Parse `texts`, the JSON by file name, into edits keyed by the SHA-256 of their image."""
    edits: dict[str, LabelEdit] = {}
    filenames_by_hash: dict[str, str] = {}
    for name, text in texts.items():
        try:
            edit = _parse_edit(json.loads(text), directory / name)
        except (ValueError, LookupError, TypeError) as error:
            raise SortlineError(
                f"{directory / name} is not as `sortline browse` wrote it ({error!r}). Restore it from git. "
                f"Labels from another tool belong in {directory.parent}."
            ) from None
        first_name = filenames_by_hash.setdefault(edit.record.sha256, name)
        if first_name != name:
            raise SortlineError(
                f"{directory / name} and {first_name} both label {edit.record.path}. Keep one."
            )
        edits[edit.record.sha256] = edit
    return edits


def _parse_edit(document: dict[str, Any], file: Path) -> LabelEdit:
    info = document["info"]
    check_format_version(info["format"], EDIT_FORMAT_VERSION, file)
    (image,) = document["images"]
    class_indices = {category["id"]: index for index, category in enumerate(document["categories"])}
    rows = []
    for annotation in document["annotations"]:
        left, top, width, height = annotation["bbox"]
        rows.append(
            (
                (left, top, left + width, top + height),
                class_indices[annotation["category_id"]],
                annotation["score"],
                annotation.get("angle", np.nan),
                annotation["iscrowd"],
                next(iter(annotation["segmentation"]), None),
            )
        )
    record = ImageRecord(
        (APPROVED_PATH_PREFIX if info["state"] == STATE_APPROVED else "") + image["file_name"],
        info["sha256"],
        image["width"],
        image["height"],
        Detections.from_arrays(*zip(*rows, strict=True)),
        is_labeled=True,
        label_file=f"{EDITS_DIRECTORY_NAME}/{file.name}",
        split=info["split"],
    )
    classes = [category["name"] for category in document["categories"]]
    return LabelEdit(record, classes, info["state"], info["replaces"])


def apply_edits(
    dataset: Dataset,
    edits: Mapping[str, LabelEdit],
    corrected_paths: Collection[str],
    options: LoadOptions,
    stats_by_hash: MutableMapping[str, ImageStats],
) -> tuple[Dataset, list[ValidationIssue]]:
    """Return `dataset` with the edited labels and the approved frames, and the resulting issues.

    Args:
        dataset: The source's images, with external corrections already applied.
        edits: Edits by image SHA-256. Those of frames pending approval are skipped.
        corrected_paths: Images with an external correction. The newer of correction and edit is used.
        options: Supplies the class renames and the ignored classes.
        stats_by_hash: Image statistics. Those of approved frames are added in place.
    """
    accepted = {sha256: edit for sha256, edit in edits.items() if edit.state != STATE_SUGGESTED}
    classes, labels_by_hash = remap_edit_classes(accepted.values(), dataset.classes, options)
    records, issues = [], []
    for record in dataset:
        edit = accepted.get(record.sha256)
        if edit is None:
            records.append(record)
            continue
        label_file = edit.record.label_file
        if record.path in corrected_paths and edit.replaced_digest != compute_labels_digest(
            record.objects, dataset.classes
        ):
            message = f"{record.label_file} is a newer correction of {record.path}, so it is used instead."
            issues.append(ValidationIssue("note", "older edit", label_file, message, image_path=record.path))
            records.append(record)
            continue
        message = f"it replaces the labels of {record.path}."
        issues.append(ValidationIssue("mended", "corrected", label_file, message, image_path=record.path))
        records.append(
            replace(record, objects=labels_by_hash[record.sha256], is_labeled=True, label_file=label_file)
        )
    source_hashes = {record.sha256 for record in dataset}
    unmatched_edits = [edit for sha256, edit in accepted.items() if sha256 not in source_hashes]
    frames = [edit.record for edit in unmatched_edits if edit.state == STATE_APPROVED]
    compute_missing_stats(dataset.with_images(frames), stats_by_hash)
    for frame in frames:
        stats = stats_by_hash[frame.sha256]
        records.append(
            replace(
                frame,
                objects=labels_by_hash[frame.sha256],
                orientation=stats.orientation,
                brightness=stats.brightness,
                sharpness=stats.sharpness,
                generated=stats.generated,
            )
        )
        message = "this suggested frame was approved, so it joins the data."
        issues.append(
            ValidationIssue("note", "approved frame", frame.label_file, message, image_path=frame.path)
        )
    for edit in unmatched_edits:
        if edit.state == STATE_SOURCE:
            message = f"it corrects {edit.record.path}, which has changed or left the source."
            issues.append(
                ValidationIssue("left out", "correction without photo", edit.record.label_file, message)
            )
    return Dataset(dataset.source, classes, records), issues


def remap_edit_classes(
    edits: Collection[LabelEdit], classes: Iterable[str], options: LoadOptions
) -> tuple[list[str], dict[str, Detections]]:
    """Return `classes` plus the new classes of `edits`, and each edit's remapped labels by SHA-256."""
    class_counts = Counter(
        edit.classes[class_id] for edit in edits for class_id in edit.record.objects.class_id
    )
    canonical_names = {normalize_name(name): name for name in classes}
    # Do not rename an existing project class again: ingest.rename may swap two names.
    rename = {old: new for old, new in options.rename.items() if normalize_name(old) not in canonical_names}
    class_mapping = build_class_mapping(class_counts, [], rename, options.ignore)
    name_mapping = {
        label_name: canonical_names.setdefault(
            normalize_name(class_mapping.names[class_id]), class_mapping.names[class_id]
        )
        for label_name, class_id in class_mapping.ids_by_name.items()
    }
    all_classes = list(canonical_names.values())
    return all_classes, {
        edit.record.sha256: edit.record.objects.remap_classes(
            [name_mapping.get(name, "") for name in edit.classes], all_classes
        )
        for edit in edits
    }
