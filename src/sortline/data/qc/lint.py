"""Heuristic checks for label errors and low-quality images that need no second annotator."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from sortline.data.dedup.copies import find_identical_pairs
from sortline.data.loading.image_stats import ImageStats
from sortline.data.loading.loader import are_detections_equivalent
from sortline.ops.boxes import box_area, box_iou
from sortline.structures.dataset import SPLITS, Dataset, ImageRecord
from sortline.structures.detections import Detections
from sortline.structures.issues import ValidationIssue

DUPLICATE_BOX_IOU_THRESHOLD = 0.9
SIZE_OUTLIER_FACTOR = 2.5
MIN_SIZE_SAMPLE_COUNT = 5
MIN_CLASS_OBJECT_COUNT = 20
MIN_RELATIVE_SHARPNESS = 0.5
EXPOSURE_FACTOR = 2.2
COPY_ACROSS_SPLITS = "copy across splits"


def lint_dataset(
    dataset: Dataset, stats_by_hash: Mapping[str, ImageStats]
) -> tuple[Dataset, list[ValidationIssue]]:
    """Return the labeled images that are usable for training, without duplicate boxes, and all issues."""
    issues: list[ValidationIssue] = []
    records = [
        _remove_duplicate_boxes(record, dataset.classes, issues) for record in dataset.select_labeled()
    ]
    duplicate_pairs = [
        (records[first], records[second]) for first, second in find_identical_pairs(records, stats_by_hash)
    ]
    conflicts = {issue.image_path: issue for issue in _find_conflicting_labels(duplicate_pairs)}
    issues += [*conflicts.values(), *_find_cross_split_duplicates(duplicate_pairs)]
    dataset = dataset.with_images([record for record in records if record.path not in conflicts])
    if dataset:
        issues += [
            *_find_size_outliers(dataset),
            *_find_rare_classes(dataset),
            *_find_low_quality_images(dataset),
        ]
    return dataset, issues


def _find_conflicting_labels(
    duplicate_pairs: Sequence[tuple[ImageRecord, ImageRecord]],
) -> Iterator[ValidationIssue]:
    for first, second in duplicate_pairs:
        scaled_labels = replace(first.objects, xyxy=first.objects.xyxy * (second.width / first.width))
        if not are_detections_equivalent(scaled_labels, second.objects, lenient=True):
            for record, other in ((first, second), (second, first)):
                message = (
                    f"{record.path} is the same photo as {other.path}, with other labels. Make them agree."
                )
                yield ValidationIssue(
                    "photo set aside", "labelled two ways", record.label_file, message, image_path=record.path
                )


def _find_cross_split_duplicates(
    duplicate_pairs: Sequence[tuple[ImageRecord, ImageRecord]],
) -> Iterator[ValidationIssue]:
    for pair in duplicate_pairs:
        if pair[0].split and pair[1].split and pair[0].split != pair[1].split:
            training_copy, held_out = sorted(pair, key=lambda record: SPLITS.index(record.split))
            message = (
                f"it is in the source's {held_out.split} split, and its copy {training_copy.path} "
                f"is in {training_copy.split}. Scores on these splits are too high. "
                "A project keeps the two in one split."
            )
            yield ValidationIssue(
                "note", COPY_ACROSS_SPLITS, held_out.path, message, image_path=held_out.path
            )


def _remove_duplicate_boxes(
    record: ImageRecord, classes: list[str], issues: list[ValidationIssue]
) -> ImageRecord:
    labels = record.objects
    if len(labels) < 2:
        return record
    overlap_mask = box_iou(labels.xyxy, labels.xyxy) > DUPLICATE_BOX_IOU_THRESHOLD
    if np.count_nonzero(overlap_mask) == len(labels):
        return record
    keep_mask = np.ones(len(labels), bool)
    for first, second in np.argwhere(np.triu(overlap_mask, 1)).tolist():
        # Crossing strands have the same box but different angles, so they are not duplicates.
        if (
            not (keep_mask[first] and keep_mask[second])
            or 15 < abs(labels.angle[first] - labels.angle[second]) % 180 < 165
        ):
            continue
        name, other_name = classes[labels.class_id[first]], classes[labels.class_id[second]]
        location = _format_box_location(record, first)
        if name == other_name:
            # Some exports list each object as both a box and a polygon. Keep the polygon.
            keep_mask[first if labels.polygon[second] and not labels.polygon[first] else second] = False
            message = f"a '{name}' {location} is drawn twice; one box is kept."
            issues.append(
                ValidationIssue("mended", "doubled box", record.label_file, message, image_path=record.path)
            )
        else:
            message = f"one object {location} is both '{name}' and '{other_name}'. Keep only the right box."
            issues.append(
                ValidationIssue("note", "two classes", record.label_file, message, image_path=record.path)
            )
    return replace(record, objects=labels[keep_mask])


def _format_box_location(record: ImageRecord, index: int) -> str:
    left, top = record.objects.xyxy[index, :2]
    return f"at ({left:.0f}, {top:.0f}) in {record.path}"


def _find_size_outliers(dataset: Dataset) -> Iterator[ValidationIssue]:
    """Yield an issue for each box whose size is an outlier within its class.

    Images may be scaled, cropped or from different cameras. A size must therefore be an outlier in pixels, as
    a fraction of the image, and among images of the same size.
    """
    labels = Detections.merge(dataset.list_detections())
    counts = [len(record.objects) for record in dataset]
    image_indices = np.repeat(np.arange(len(counts)), counts)
    offsets = np.cumsum([0, *counts])
    image_sizes = np.array([(record.width, record.height) for record in dataset])[image_indices]
    log_pixel_sizes = np.log(np.sqrt(box_area(labels.xyxy)))
    log_relative_sizes = log_pixel_sizes - np.log(image_sizes.max(axis=1))
    is_truncated = (labels.xyxy[:, :2] <= 2).any(axis=1) | (labels.xyxy[:, 2:] >= image_sizes - 2).any(axis=1)
    for class_id, name in enumerate(dataset.classes):
        box_indices = np.flatnonzero((labels.class_id == class_id) & ~labels.ignored)
        ratios = _compute_size_outlier_ratios(log_relative_sizes[box_indices], is_truncated[box_indices])
        ratios[
            np.isnan(_compute_size_outlier_ratios(log_pixel_sizes[box_indices], is_truncated[box_indices]))
        ] = np.nan
        outliers_by_image_size = defaultdict(list)
        for position in np.flatnonzero(np.isfinite(ratios)):
            outliers_by_image_size[tuple(image_sizes[box_indices[position]])].append(position)
        for size, positions in outliers_by_image_size.items():
            same_size_mask = (image_sizes[box_indices] == size).all(axis=1)
            if (~is_truncated[box_indices[same_size_mask]]).sum() >= MIN_SIZE_SAMPLE_COUNT:
                ratios[same_size_mask] = _compute_size_outlier_ratios(
                    log_pixel_sizes[box_indices[same_size_mask]], is_truncated[box_indices[same_size_mask]]
                )
            for position in (position for position in positions if np.isfinite(ratios[position])):
                index = box_indices[position]
                record = dataset[image_indices[index]]
                location = _format_box_location(record, index - offsets[image_indices[index]])
                message = (
                    f"a '{name}' {location} is {ratios[position]:.2f} times its class's usual size. Check it."
                )
                yield ValidationIssue("note", "odd size", record.label_file, message, image_path=record.path)


def _compute_size_outlier_ratios(log_sizes: np.ndarray, is_truncated: np.ndarray) -> np.ndarray:
    """Return each outlier's size divided by the median size, and NaN for inliers. All shapes are (N,)."""
    if (~is_truncated).sum() < MIN_SIZE_SAMPLE_COUNT:
        return np.full(len(is_truncated), np.nan)
    deviations = log_sizes - np.median(log_sizes[~is_truncated])
    threshold = max(np.log(SIZE_OUTLIER_FACTOR), 6 * np.median(np.abs(deviations[~is_truncated])))
    # Truncation by the image border can only make a box smaller.
    return np.where(
        np.where(is_truncated, deviations, np.abs(deviations)) > threshold, np.exp(deviations), np.nan
    )


def _find_rare_classes(dataset: Dataset) -> Iterator[ValidationIssue]:
    for name, count in dataset.count_objects_by_class().items():
        if count < MIN_CLASS_OBJECT_COUNT:
            message = f"'{name}' has only {count} objects. Label more, or its figures will say little."
            yield ValidationIssue("note", "rare class", "", message)


def _find_low_quality_images(dataset: Dataset) -> Iterator[ValidationIssue]:
    """Yield blur and exposure issues relative to the dataset median: a black belt or backlight is valid."""
    brightness = float(np.median([record.brightness for record in dataset]))
    sharpness = float(np.median([record.sharpness for record in dataset]))
    min_brightness = min(brightness / EXPOSURE_FACTOR, brightness - 30)
    max_brightness = 255 - min((255 - brightness) / EXPOSURE_FACTOR, 225 - brightness)
    for record in dataset:
        checks = {
            "blurred": record.sharpness < MIN_RELATIVE_SHARPNESS * sharpness and len(record.objects) > 0,
            "too dark": record.brightness < min_brightness,
            "too bright": record.brightness > max_brightness,
        }
        for kind in (kind for kind, has_failed in checks.items() if has_failed):
            message = f"the photo is {kind} compared with the others. Check it."
            yield ValidationIssue("note", kind, record.path, message, image_path=record.path)
