"""Sampling of images for a second annotator, as in the tobacco paper."""

import random
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from sortline.data.writing import export_for_annotation, write_class_list
from sortline.io.csv_files import read_csv_columns, write_csv
from sortline.io.files import check_format_version, path_exists
from sortline.structures.dataset import Dataset, ImageRecord

SAMPLE_FRACTION = 0.2
SEED = 2024
SAMPLE_FORMAT_VERSION = 1
SAMPLE_MANIFEST_COLUMNS = ("sha256", "image", "picked", "format")


def select_annotation_sample(
    image_paths: Sequence[str], selected_paths: Collection[str], previous_candidates: Collection[str] = ()
) -> set[str]:
    """Select `SAMPLE_FRACTION` of `image_paths`, keeping all of `selected_paths` that are still present.

    Additions are drawn first from the paths that are not in `previous_candidates`.
    """
    sample = set(image_paths) & set(selected_paths)
    remaining_count = max(1, round(SAMPLE_FRACTION * len(image_paths))) - len(sample)
    for skipped_paths in (previous_candidates, ()):
        candidates = sorted(set(image_paths) - sample - set(skipped_paths))
        additions = random.Random(SEED).sample(candidates, max(0, min(remaining_count, len(candidates))))
        sample.update(additions)
        remaining_count -= len(additions)
    return sample


def update_annotation_sample(manifest_path: Path, records: Sequence[ImageRecord]) -> list[ImageRecord]:
    """Return the sample of `records`, and update the manifest of candidate and selected images by SHA-256."""
    is_selected_by_hash = {}
    for _, (sha256, _, selected_flag, version) in (
        read_csv_columns(manifest_path, SAMPLE_MANIFEST_COLUMNS) if path_exists(manifest_path) else ()
    ):
        check_format_version(version, SAMPLE_FORMAT_VERSION, manifest_path)
        is_selected_by_hash[sha256] = selected_flag == "yes"
    sample = select_annotation_sample(
        [record.path for record in records],
        {record.path for record in records if is_selected_by_hash.get(record.sha256)},
        {record.path for record in records if record.sha256 in is_selected_by_hash},
    )
    write_csv(
        manifest_path,
        SAMPLE_MANIFEST_COLUMNS,
        [
            (record.sha256, record.path, "yes" if record.path in sample else "no", SAMPLE_FORMAT_VERSION)
            for record in records
        ],
    )
    return [record for record in records if record.path in sample]


def write_annotation_sample(dataset: Dataset, manifest_path: Path, output_directory: Path) -> int:
    """Copy the sample to `output_directory` and return its size. Labels are omitted to avoid bias."""
    sample = [
        replace(record, is_labeled=False) for record in update_annotation_sample(manifest_path, dataset)
    ]
    export_for_annotation(dataset.with_images(sample), output_directory)
    if not path_exists(output_directory / "classes.txt"):
        write_class_list(dataset, output_directory)
    return len(sample)
