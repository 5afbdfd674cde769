"""Assign each image to the train, val or test split. The split manifest makes the assignment permanent."""

import logging
from typing import TypedDict

from sortline.data.loading.image_stats import compute_missing_stats
from sortline.data.loading.stats_cache import open_stats_cache
from sortline.data.parquet import write_dataset
from sortline.data.qc.summary import count_issues
from sortline.data.splits.assignment import (
    assign_splits,
    check_class_coverage,
    check_fixed_split,
    read_split_manifest,
    write_split_manifest,
)
from sortline.data.splits.split_file import apply_split_file
from sortline.io.files import write_json
from sortline.pipeline import paths
from sortline.pipeline.workspace import Workspace
from sortline.structures.dataset import SPLITS, Dataset

logger = logging.getLogger(__name__)


class SplitCounts(TypedDict):
    photos: int
    groups: int
    classes: dict[str, int]


def run(workspace: Workspace) -> None:
    settings = workspace.params.split
    dataset = workspace.load_dataset(paths.VALIDATED_DATASET)
    with open_stats_cache(workspace.state_directory) as stats_by_hash:
        compute_missing_stats(dataset, stats_by_hash)
    # An experiment's copy lacks uncommitted manifest rows, but must use the same splits as its project.
    manifest = read_split_manifest(workspace / paths.SPLIT_MANIFEST) | read_split_manifest(
        workspace.root / paths.SPLIT_MANIFEST
    )
    if settings.file:
        dataset, issues = apply_split_file(dataset, workspace.resolve_path(settings.file))
        if dataset:
            dataset, leakage_issues = check_fixed_split(dataset, stats_by_hash, settings.group)
            issues += leakage_issues
    else:
        fractions = {"train": 1 - settings.val - settings.test, "val": settings.val, "test": settings.test}
        dataset, issues = assign_splits(dataset, stats_by_hash, manifest, fractions, settings.group)
    issues += check_class_coverage(dataset, None if settings.file else manifest, issues)
    write_split_manifest(workspace / paths.SPLIT_MANIFEST, manifest)
    write_dataset(workspace / paths.SPLIT_DATASET, dataset)
    counts = {split: _compute_split_counts(dataset.select_split(split)) for split in SPLITS}
    write_json(
        workspace / paths.SPLIT_SUMMARY,
        {"splits": counts, "tally": count_issues(issues), "findings": list(map(str, issues))},
    )
    logger.info(", ".join(f"{counts[split]['photos']} {split}" for split in SPLITS) + " photos.")
    for row in count_issues(issues):
        logger.info(f"{row['count']} × {row['kind']}, such as {row['example']}")


def _compute_split_counts(subset: Dataset) -> SplitCounts:
    groups = {record.group for record in subset}
    return SplitCounts(photos=len(subset), groups=len(groups), classes=subset.count_objects_by_class())
