"""Synchronization of the App's tags with the project's tag file, and export of images to relabel."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from sortline.browse.contents import ProjectContents
from sortline.browse.documents import Document
from sortline.browse.fields import (
    BOX_FIELDS,
    ERRORS_FIELD,
    GROUPS_FIELD,
    SYNTHETIC_SPLIT,
    get_bounding_box,
    get_label_documents,
    get_label_list_path,
    load_sample_documents,
)
from sortline.data.qc.tags import RELABEL_TAG, RESOLVED_TAG, Tag, format_object_key, read_tag_file, write_tags
from sortline.data.writing import export_for_annotation
from sortline.errors import SortlineError
from sortline.evaluation.suspects import UNLABELED_IOU_THRESHOLD
from sortline.ops.boxes import box_iou
from sortline.structures.detections import Detections

logger = logging.getLogger(__name__)


def _iter_taggable_documents(sample: Document) -> Iterator[tuple[str, str, Document]]:
    """Yield (field, object key, document) for `sample` and for each of its boxes."""
    yield "tags", "", sample
    for field in BOX_FIELDS:
        for box in get_label_documents(sample, field):
            yield field, format_object_key(field, get_bounding_box(box)), box


def _is_persistent_tag(field: str, tag: str) -> bool:
    """Return whether to save `tag`. A reviewed error is still an error, so the next run shows it again."""
    return tag != RESOLVED_TAG or field not in (ERRORS_FIELD, GROUPS_FIELD)


def get_sample_tags(sample: Document) -> set[Tag]:
    if sample["split"] == SYNTHETIC_SPLIT:
        return set()
    return {
        Tag(sample["image"], tag, key, sample["sha256"]).normalize_scope()
        for field, key, document in _iter_taggable_documents(sample)
        for tag in document.get("tags") or ()
        if _is_persistent_tag(field, tag)
    }


def sync_tags_to_dataset(dataset: Any, tags: Iterable[Tag]) -> dict[str, set[Tag]]:
    """Set the App's tags to `tags`, which git or the user may have changed. Return them by sample ID."""
    tags_by_image: dict[str, list[Tag]] = defaultdict(list)
    for tag in tags:
        tags_by_image[tag.image_key].append(tag)
    key_filters = [{field: {"$in": list(tags_by_image)}} for field in ("sha256", "image")]
    tag_paths = ["tags", *(f"{get_label_list_path(field)}.tags" for field in BOX_FIELDS)]
    tag_filters = [{f"{path}.0": {"$exists": True}} for path in tag_paths]
    samples = load_sample_documents(dataset.match({"$or": key_filters + tag_filters}))
    changes: dict[str, Document] = defaultdict(dict)
    for sample in samples:
        expected_tags = tags_by_image[sample["sha256"]] + tags_by_image[sample["image"]]
        for field, key, document in _iter_taggable_documents(sample):
            names = sorted({tag.tag for tag in expected_tags if tag.object == key})
            if names != document.get("tags"):
                document["tags"] = names
                changes[field][str(sample["_id"])] = sample[field]
    for field, values in changes.items():
        dataset.set_values(field, values, key_field="id", validate=False, expand_schema=False)
    return {str(sample["_id"]): get_sample_tags(sample) for sample in samples}


def save_tag_changes(path: Path, previous_tags: set[Tag], current_tags: set[Tag]) -> None:
    """Apply the change in tags to the file at `path`, preserving the rows that the App does not show."""
    tag_file = read_tag_file(path)
    removed = {
        (name, tag.tag, tag.object)
        for tag in previous_tags - current_tags
        for name in (tag.sha256, tag.image)
    }
    remaining_tags = {tag for tag in tag_file.tags if (tag.image_key, tag.tag, tag.object) not in removed}
    write_tags(path, {*remaining_tags, *(current_tags - previous_tags), *tag_file.incomplete_rows.values()})


def get_relabel_hashes(tags: Iterable[Tag]) -> set[str]:
    return {tag.sha256 for tag in tags if tag.tag.lower() == RELABEL_TAG}


def export_for_relabeling(contents: ProjectContents, hashes: set[str], output_directory: Path) -> None:
    """Export the images in `hashes` with their labels, plus the detections that overlap no label."""
    for record in contents.dataset:
        if record.sha256 not in hashes:
            continue
        detections = contents.predictions_by_hash.get(record.sha256, Detections.from_arrays())
        unmatched_detections = detections[
            box_iou(detections.xyxy, record.objects.xyxy).max(axis=1, initial=0) < UNLABELED_IOU_THRESHOLD
        ]
        merged_record = replace(
            record, objects=Detections.merge([record.objects, unmatched_detections]), is_labeled=True
        )
        try:
            export_for_annotation(contents.dataset.with_images([merged_record]), output_directory)
        except SortlineError:
            logger.warning(
                f"{record.path} is tagged {RELABEL_TAG}, but it has moved or changed. "
                "Run `dvc repro`, then browse again."
            )
