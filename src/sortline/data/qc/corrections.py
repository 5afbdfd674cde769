"""Changes that users make after the first annotation: corrected labels and excluded images."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import cv2

from sortline.data.loading.image_stats import ImageStats
from sortline.data.loading.loader import LoadResult
from sortline.data.loading.pairing import ImageIndex
from sortline.data.qc.agreement import align_datasets
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.issues import ValidationIssue

# In gray levels. Re-encoding an image changes no pixel of its thumbnail by this much.
MAX_THUMBNAIL_DIFFERENCE = 24


def apply_corrections(
    dataset: Dataset, corrections: LoadResult, stats_by_hash: Mapping[str, ImageStats]
) -> tuple[Dataset, set[str], list[ValidationIssue]]:
    """Replace labels in `dataset` with `corrections`; return the dataset, corrected paths and issues.

    An image with an invalid correction is excluded, because its original labels are known to be wrong.
    """
    corrections_by_path = {record.path: record for record in corrections.dataset}
    classes, record_pairs, unmatched = align_datasets(dataset, corrections.dataset)
    issues = [
        _remap_issue_to_source(issue, dataset, corrections_by_path)
        for issue in corrections.findings
        if issue.action != "note"
    ]
    corrected_by_path = {}
    for record, correction in record_pairs:
        if not _is_same_image(record, corrections_by_path[correction.path], stats_by_hash):
            unmatched.append(correction)
            continue
        label_file = correction.label_file
        corrected_by_path[record.path] = replace(
            record, objects=correction.objects, is_labeled=True, label_file=label_file
        )
        message = f"it replaces the labels of {record.path}."
        issues.append(ValidationIssue("mended", "corrected", label_file, message, image_path=record.path))
    for unmatched_record in unmatched:
        message = (
            f"this correction is for {unmatched_record.path}, which the source does not hold. "
            "Put new photos in the source."
        )
        issues.append(
            ValidationIssue("left out", "correction without photo", unmatched_record.label_file, message)
        )
    invalid_paths = {issue.image_path for issue in issues if issue.action == "photo set aside"}
    records = [
        replace(record, is_labeled=False)
        if record.path in invalid_paths
        else corrected_by_path.get(record.path, record)
        for record in dataset
    ]
    return Dataset(dataset.source, classes, records), set(corrected_by_path) - invalid_paths, issues


def _remap_issue_to_source(
    issue: ValidationIssue, dataset: Dataset, corrections_by_path: Mapping[str, ImageRecord]
) -> ValidationIssue:
    """Return `issue` with the image's source path instead of the path of its copy in the corrections."""
    if issue.action != "photo set aside":
        return issue
    copy = corrections_by_path.get(issue.image_path)
    paths = [record.path for record in dataset if copy and record.sha256 == copy.sha256]
    paths = paths or ImageIndex(record.path for record in dataset).find_best_matches(issue.image_path)
    return replace(issue, image_path=paths[0]) if paths else issue


def _is_same_image(first: ImageRecord, second: ImageRecord, stats_by_hash: Mapping[str, ImageStats]) -> bool:
    if first.sha256 not in stats_by_hash or second.sha256 not in stats_by_hash:
        return True
    difference = cv2.norm(
        stats_by_hash[first.sha256].thumbnail_image,
        stats_by_hash[second.sha256].thumbnail_image,
        cv2.NORM_INF,
    )
    return difference <= MAX_THUMBNAIL_DIFFERENCE


def exclude_images(dataset: Dataset, excluded_keys: Collection[str]) -> tuple[Dataset, list[ValidationIssue]]:
    excluded_paths = {
        record.path for record in dataset if record.sha256 in excluded_keys or record.path in excluded_keys
    }
    issues = [
        ValidationIssue("left out", "tagged exclude", path, "it is tagged to stay out.", image_path=path)
        for path in sorted(excluded_paths)
    ]
    return dataset.with_images([record for record in dataset if record.path not in excluded_paths]), issues
