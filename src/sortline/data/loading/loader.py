"""Loading a source in any mix of label formats as one dataset, with a list of validation issues."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sortline.data.formats.base import ANY_CLASS, ImageAnnotations, get_base_name
from sortline.data.loading import class_directories
from sortline.data.loading.class_mapping import ClassMapping, build_class_mapping
from sortline.data.loading.image_stats import ImageStats, apply_common_white_level, iter_image_stats
from sortline.data.loading.label_files import LoadedLabels, load_labels
from sortline.data.loading.pairing import SPLIT_ALIASES, ImageIndex, get_batch_key, get_directory_key
from sortline.data.loading.shapes import (
    ConvertedAnnotations,
    convert_annotations,
    is_rotated_box,
    reject_implausible_batch,
)
from sortline.data.loading.unlabeled_images import find_unfinished_images
from sortline.data.loading.unsupported_files import find_mask_images
from sortline.errors import SortlineError
from sortline.io.source import DataSource, is_image_file
from sortline.ops.boxes import box_iou
from sortline.structures.class_names import normalize_name, resolve_class_ids
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections
from sortline.structures.issues import ValidationIssue

if TYPE_CHECKING:  # pydantic would slow the start of `check`
    from sortline.data.settings import IngestParams

UNFINISHED_ISSUE_KIND = "looks unfinished"

type AnnotationsByPath = dict[str, list[ImageAnnotations]]  # by image path


@dataclass(frozen=True)
class LoadOptions:
    sixth_column: str = "auto"
    rename: Mapping[str, str] = field(default_factory=dict)
    ignore: Sequence[str] = ()
    annotator_index: int = 0  # which annotation to use if a Label Studio task has several

    @classmethod
    def from_ingest_params(cls, ingest: IngestParams) -> LoadOptions:
        return cls(ingest.sixth_column, ingest.rename, ingest.ignore)


@dataclass
class LoadResult:
    """`dataset` has every decodable image. Those without valid labels have `is_labeled` false."""

    dataset: Dataset
    findings: list[ValidationIssue]
    formats: dict[str, int]  # number of labeled images by format


def load_source(
    source: DataSource,
    options: LoadOptions,
    hashes: Mapping[str, str] | None = None,
    stats_by_hash: MutableMapping[str, ImageStats] | None = None,
    reference_dataset: Dataset | None = None,
) -> LoadResult:
    """Load the images and labels of `source`.

    With no images and no `reference_dataset`, records are built from the sizes that the labels declare.

    Args:
        source: The directory or archive to load.
        options: How labels and class names are interpreted.
        hashes: SHA-256 by path of the files to load. None loads all files.
        stats_by_hash: Cache of image statistics, which is updated in place.
        reference_dataset: Supplies the images that `source` lacks, as for a second annotator's labels.

    Raises:
        SortlineError: A class file or a sixth column is ambiguous, or `options` names an unknown class.
    """
    if hashes is None:
        hashes = {entry.path: "" for entry in source.list_entries()}
    label_hashes = {path: sha256 for path, sha256 in hashes.items() if not is_image_file(path)}
    mask_paths, unread_masks = find_mask_images(hashes.keys() - label_hashes.keys())
    image_hashes = {
        path: sha256 for path, sha256 in hashes.items() if path not in label_hashes and path not in mask_paths
    }
    records, issues = _build_image_records(
        source, image_hashes, {} if stats_by_hash is None else stats_by_hash
    )
    image_index = ImageIndex(image_hashes)
    if reference_dataset is not None:
        reference_records = [
            record for record in reference_dataset if not image_index.find_by_name(record.path)
        ]
        records |= {
            record.path: replace(record, objects=Detections.from_arrays(), is_labeled=False)
            for record in reference_records
        }
        image_index = ImageIndex([*image_hashes, *(record.path for record in reference_records)])
    loaded = load_labels(source, label_hashes, image_index, options.sixth_column)
    loaded.unread_files += unread_masks
    annotations = [
        image_annotations
        for image_annotations in loaded.annotations
        if image_annotations.annotator_index == options.annotator_index
    ]
    if not image_hashes and reference_dataset is None:
        records = _build_records_from_annotations(annotations)
        image_index = ImageIndex(records)
    issues += loaded.issues
    annotations_by_path = _group_annotations_by_image(annotations, image_index, records, issues)
    source_records = {path: record for path, record in records.items() if path in image_hashes}
    annotations_by_path |= _infer_class_directory_annotations(
        source, source_records, annotations_by_path, loaded
    )
    unlabeled_paths = [path for path in records if path not in annotations_by_path]
    issues[:0] = [file.to_issue(unlabeled_paths) for file in loaded.unread_files]
    classes = _resolve_classes(annotations_by_path, loaded, options, strict=reference_dataset is None)
    format_counts = _assign_labels(records, annotations_by_path, classes, issues)
    _assign_source_splits(records, annotations_by_path, loaded, image_index)
    dataset = Dataset(
        reference_dataset.source if reference_dataset is not None and not image_hashes else source,
        classes.names,
        list(records.values()),
    )
    if reference_dataset is None:
        issues += [
            ValidationIssue("left out", "unlabelled", path, "the photo has no labels.", image_path=path)
            for path in unlabeled_paths
        ]
        issues += (
            _exclude_unfinished_images(dataset, annotations_by_path, format_counts) if image_hashes else []
        )
    return LoadResult(dataset, classes.issues + issues, format_counts)


def require_labels(load_result: LoadResult, location: Path | None = None) -> None:
    """Raise `SortlineError` with the cause if `load_result` has no object to train on."""
    dataset = load_result.dataset
    location = location or dataset.source.location
    labels_by_image = dataset.select_labeled().list_detections()
    if not all(labels.ignored.all() for labels in labels_by_image):
        return
    if any(map(len, labels_by_image)):
        raise SortlineError(f"Every object in {location} is marked as a crowd or difficult; unmark some.")
    exclusions = [issue for issue in load_result.findings if issue.action.endswith("set aside")]
    if exclusions:
        # In a batch with the wrong box format, only the batch-level issue names the cause.
        first_exclusion = next(
            (issue for issue in exclusions if issue.kind == "implausible boxes"), exclusions[0]
        )
        raise SortlineError(f"Nothing in {location} can be used, starting with {first_exclusion}")
    unused_file_issues = [issue for issue in load_result.findings if issue.file and not issue.image_path]
    hint = f" Not used: {unused_file_issues[0]}" if unused_file_issues else ""
    if not dataset:
        raise SortlineError(
            f"{location} holds no photos; give the folder with your photos and their labels.{hint}"
        )
    raise SortlineError(
        f"{location} holds {len(dataset)} photos but no labelled objects; "
        f"save labels beside them as YOLO, VOC, COCO or CSV. Photos of one item each can go into a "
        f"sub-folder for each class instead, such as 'good'.{hint}"
    )


def keep_unfinished_images(
    dataset: Dataset, issues: Sequence[ValidationIssue]
) -> tuple[Dataset, list[ValidationIssue]]:
    """Mark the images that were excluded as unfinished as labeled background, and drop their `issues`."""
    unfinished_paths = {issue.image_path for issue in issues if issue.kind == UNFINISHED_ISSUE_KIND}
    records = [
        replace(record, is_labeled=True) if record.path in unfinished_paths else record for record in dataset
    ]
    return dataset.with_images(records), [issue for issue in issues if issue.kind != UNFINISHED_ISSUE_KIND]


def are_detections_equivalent(first: Detections, second: Detections, lenient: bool = False) -> bool:
    """Return whether `first` and `second` differ only by rounding or, if `lenient`, by annotator noise."""
    if len(first) != len(second):
        return False
    is_close = np.abs(first.xyxy[:, None] - second.xyxy[None]).max(axis=2, initial=0) <= 1.5
    is_overlapping = box_iou(first.xyxy, second.xyxy) > (0.6 if lenient else 0.9)
    is_match = (is_close | is_overlapping) & (first.class_id[:, None] == second.class_id[None])
    return bool(is_match.any(axis=0).all() and is_match.any(axis=1).all())


def _build_image_records(
    source: DataSource, hashes: Mapping[str, str], stats_by_hash: MutableMapping[str, ImageStats]
) -> tuple[dict[str, ImageRecord], list[ValidationIssue]]:
    records, issues = [], []
    for path, stats in iter_image_stats(source, hashes, stats_by_hash):
        if stats.sha256:
            stats_by_hash[stats.sha256] = stats
        if stats.error:
            message = f"{stats.error}. Put a good copy in its place."
            issues.append(
                ValidationIssue("photo set aside", "unreadable photo", path, message, image_path=path)
            )
            continue
        records.append(
            ImageRecord(
                path,
                stats.sha256,
                stats.width,
                stats.height,
                orientation=stats.orientation,
                brightness=stats.brightness,
                sharpness=stats.sharpness,
                generated=stats.generated,
            )
        )
    return {record.path: record for record in apply_common_white_level(records, stats_by_hash)}, issues


def _build_records_from_annotations(annotations: Sequence[ImageAnnotations]) -> dict[str, ImageRecord]:
    sizes = {
        get_base_name(image_annotations.image_names[0]): image_annotations.image_size
        for image_annotations in annotations
        if min(image_annotations.image_size) >= 1
    }
    return {
        name: ImageRecord(name, "", round(width), round(height)) for name, (width, height) in sizes.items()
    }


def _group_annotations_by_image(
    annotations: Sequence[ImageAnnotations],
    image_index: ImageIndex,
    records: Mapping[str, ImageRecord],
    issues: list[ValidationIssue],
) -> AnnotationsByPath:
    """Group `annotations` by decodable image, and append an issue to `issues` for each that has no image."""
    annotations_by_path: AnnotationsByPath = defaultdict(list)
    ranks: dict[str, int] = {}
    matches = zip(annotations, image_index.match_annotations(annotations), strict=True)
    for image_annotations, (paths, rank) in sorted(matches, key=lambda pair: pair[1][1]):
        # A fallback name never matches an image that other annotations match with a higher-priority name.
        if not paths or ranks.setdefault(paths[0], rank) < rank:
            message = (
                f"its photo, {image_annotations.image_names[0]}, is not there. Add the photo, or correct its name. "
                f"Objects not used: {len(image_annotations.shapes)}."
            )
            issues.append(
                ValidationIssue(
                    "object set aside",
                    "no such photo",
                    image_annotations.file,
                    message,
                    image_annotations.line,
                )
            )
            continue
        if len(paths) > 1:
            message = f"the labels fit both {' and '.join(paths)}. Rename the photo that they are not for."
            image_annotations.add_error("ambiguous photo", message, image_annotations.line)
        for path in paths:
            if path in records:
                annotations_by_path[path].append(image_annotations)
    return dict(annotations_by_path)


def _infer_class_directory_annotations(
    source: DataSource,
    records: Mapping[str, ImageRecord],
    annotations_by_path: AnnotationsByPath,
    loaded: LoadedLabels,
) -> AnnotationsByPath:
    """Annotate class directories. A directory that any label file covers, parsed or not, is not a class."""
    labeled_directories = {get_directory_key(path) for path in annotations_by_path}
    labeled_directories |= {
        get_directory_key(image_annotations.file) for image_annotations in loaded.annotations
    } - {()}
    for file in loaded.unread_files:
        labeled_directories |= {
            get_directory_key(path) for path in file.image_paths or filter(file.may_label_image, records)
        }
    candidate_records = [
        record for path, record in records.items() if get_directory_key(path) not in labeled_directories
    ]
    names = {
        shape.class_name for image_annotations in loaded.annotations for shape in image_annotations.shapes
    }
    annotations = class_directories.infer_annotations(
        source, candidate_records, names, bool(labeled_directories)
    )
    return {image_annotations.file: [image_annotations] for image_annotations in annotations}


def _resolve_classes(
    annotations_by_path: AnnotationsByPath, loaded: LoadedLabels, options: LoadOptions, strict: bool
) -> ClassMapping:
    annotations = [image_annotations for group in annotations_by_path.values() for image_annotations in group]
    _reject_unnamed_classes(
        annotations, {normalize_name(name) for name in (*options.rename, *options.ignore)}
    )
    object_counts = Counter(
        shape.class_name
        for image_annotations in annotations
        if not _has_image_exclusion(image_annotations.issues)
        for shape in image_annotations.shapes
        if shape.class_name != ANY_CLASS and not shape.unsupported_type
    )
    names = dict.fromkeys(
        shape.class_name for image_annotations in annotations for shape in image_annotations.shapes
    )
    if strict and object_counts:
        valid_names = [*loaded.classes, *filter(None, names)]
        resolve_class_ids(options.rename, valid_names, "ingest.rename")
        resolve_class_ids(options.ignore, [*valid_names, *options.rename.values()], "ingest.ignore")
    return build_class_mapping(object_counts, loaded.classes, options.rename, options.ignore)


def _reject_unnamed_classes(
    annotations: Sequence[ImageAnnotations], configured_names: Collection[str]
) -> None:
    """Add an error for each unresolved YOLO class index if other classes have names: its name is missing."""
    if all(
        shape.class_name.isdecimal()
        for image_annotations in annotations
        for shape in image_annotations.shapes
    ):
        return
    for image_annotations in (
        image_annotations for image_annotations in annotations if image_annotations.format == "yolo"
    ):
        for shape in image_annotations.shapes:
            if shape.has_class_index and shape.class_name not in configured_names:
                message = f"class {shape.class_name} has no name, though other batches name theirs. Add a classes.txt."
                image_annotations.add_error("unreadable label", message, shape.line)


def _assign_labels(
    records: Mapping[str, ImageRecord],
    annotations_by_path: AnnotationsByPath,
    classes: ClassMapping,
    issues: list[ValidationIssue],
) -> dict[str, int]:
    """Set the objects of `records` in place, and return the number of labeled images by format."""
    batches: dict[object, list[tuple[ImageAnnotations, ImageRecord]]] = defaultdict(list)
    for path, annotations in annotations_by_path.items():
        for image_annotations in annotations:
            batches[image_annotations.format, get_batch_key(image_annotations.file)].append(
                (image_annotations, records[path])
            )
    conversions_by_path: dict[str, list[ConvertedAnnotations]] = {path: [] for path in annotations_by_path}
    for members in batches.values():
        has_rotated_boxes = any(
            is_rotated_box(shape) for image_annotations, _ in members for shape in image_annotations.shapes
        )
        batch = [
            convert_annotations(image_annotations, record, classes, has_rotated_boxes)
            for image_annotations, record in members
        ]
        reject_implausible_batch(batch)
        for converted in batch:
            conversions_by_path[converted.record.path].append(converted)
    format_counts: Counter[str] = Counter()
    for path, (first, *others) in conversions_by_path.items():
        image_issues = []
        for converted in (first, *others):
            image_issues += [
                replace(issue, image_path=path) for issue in converted.annotations.issues
            ] + converted.issues
        differing = [
            other for other in others if not are_detections_equivalent(first.detections, other.detections)
        ]
        if differing and not _has_image_exclusion(image_issues):
            image_issues.append(_make_conflict_issue(first, differing[0]))
        issues += image_issues
        if not _has_image_exclusion(image_issues):
            best = max(first, *others, key=_count_optional_attributes) if others else first
            record = records[path]
            record.objects = best.detections
            record.is_labeled = True
            record.label_file = best.annotations.file
            format_counts[best.annotations.format] += 1
    return dict(format_counts)


def _count_optional_attributes(converted: ConvertedAnnotations) -> int:
    """Count the angles and ignore flags. Of equivalent annotations, those with the highest count are used."""
    return int(np.isfinite(converted.detections.angle).sum() + converted.detections.ignored.sum())


def _make_conflict_issue(first: ConvertedAnnotations, second: ConvertedAnnotations) -> ValidationIssue:
    path, file = first.record.path, first.annotations.file
    if file == second.annotations.file:
        message = f"it lists {path} twice, with different labels. Export one labelling of each photo."
    else:
        message = (
            f"it labels {path} differently from {second.annotations.file}. "
            "Make the two agree, or move the outdated one out of the source."
        )
    return ValidationIssue("photo set aside", "labelled two ways", file, message, image_path=path)


def _has_image_exclusion(issues: Sequence[ValidationIssue]) -> bool:
    return any(issue.action == "photo set aside" for issue in issues)


def _exclude_unfinished_images(
    dataset: Dataset, annotations_by_path: AnnotationsByPath, format_counts: dict[str, int]
) -> list[ValidationIssue]:
    # An image with only ignored classes also has no objects, but it has been annotated.
    empty_records = [
        record
        for record in dataset
        if record.is_labeled
        and not any(image_annotations.shapes for image_annotations in annotations_by_path[record.path])
    ]
    issues = []
    for record in find_unfinished_images(dataset, empty_records):
        record.is_labeled = False
        format_counts[annotations_by_path[record.path][0].format] -= 1
        message = (
            f"{record.path} has no objects in the file, but looks like the photos that do. Finish labelling it. "
            "If it is finished, set qc.keep_empty_photos (on the command line, --keep-empty)."
        )
        issues.append(
            ValidationIssue(
                "left out", UNFINISHED_ISSUE_KIND, record.label_file, message, image_path=record.path
            )
        )
    return issues


def _assign_source_splits(
    records: Mapping[str, ImageRecord],
    annotations_by_path: AnnotationsByPath,
    loaded: LoadedLabels,
    image_index: ImageIndex,
) -> None:
    """Set the split of `records` from a list such as train.txt, data.yaml, the labels or the directory."""
    directories = sorted(loaded.splits_by_directory, key=len, reverse=True)
    for path, record in records.items():
        split_names = [
            loaded.splits_by_directory[directory]
            for directory in directories
            if path.startswith(f"{directory}/")
        ]
        split_names += [image_annotations.split for image_annotations in annotations_by_path.get(path, ())]
        split_names += reversed(get_directory_key(path))
        record.split = next((SPLIT_ALIASES[name] for name in split_names if name in SPLIT_ALIASES), "")
    for entry, (paths, _) in zip(
        loaded.split_list_entries, image_index.match_annotations(loaded.split_list_entries), strict=True
    ):
        if len(paths) == 1 and paths[0] in records:
            records[paths[0]].split = entry.split
