"""Train, validation and test splits that keep near-duplicates together and are stable across runs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sortline.data.dedup.filenames import MAX_STATIC_DISTANCE, sort_indices_by_name
from sortline.data.dedup.groups import LinkGraph, find_duplicate_links
from sortline.data.loading.image_stats import ImageStats
from sortline.data.splits.stratification import MIN_TEST_GROUP_COUNT, assign_groups_to_splits
from sortline.data.splits.videos import (
    MIN_GAP_DISTANCE,
    NO_OVERLAP_DISTANCE,
    compute_segment_groups,
    split_video,
)
from sortline.errors import SortlineError
from sortline.io.csv_files import read_csv_columns, write_csv
from sortline.io.files import check_format_version, path_exists
from sortline.structures.dataset import SPLITS, Dataset, ImageRecord
from sortline.structures.issues import ValidationIssue

MANIFEST_FORMAT_VERSION = 1
MANIFEST_COLUMNS = ("sha256", "split", "image", "format")
# Tried in order if the configured fraction leaves a video's test frames with too few groups.
FALLBACK_TEST_FRACTIONS = (0.25, 0.35)
REPEATED_SCENE_THRESHOLDS = 0.2, 10  # minimum fraction and minimum number of the images
# Sentinel values for an image with no split: it links two splits, or leaks from an earlier one.
BETWEEN_SPLITS, LEAKED = "between", "leaked"

type SplitManifest = dict[str, tuple[str, str]]  # (split, path) by image SHA-256


def read_split_manifest(path: Path) -> SplitManifest:
    manifest = {}
    for line_number, (sha256, split, image_path, version) in (
        read_csv_columns(path, MANIFEST_COLUMNS) if path_exists(path) else ()
    ):
        if len(sha256) != 64 or split not in SPLITS:
            raise SortlineError(
                f"{path}, line {line_number}: this is not a photo's hash and split (got {sha256!r} and {split!r}). "
                "Restore it from git."
            )
        check_format_version(version, MANIFEST_FORMAT_VERSION, path)
        manifest[sha256] = (split, image_path)
    return manifest


def write_split_manifest(path: Path, manifest: SplitManifest) -> None:
    rows = sorted(manifest.items(), key=lambda item: (item[1][1], item[0]))
    write_csv(
        path,
        MANIFEST_COLUMNS,
        [(sha256, split, image_path, MANIFEST_FORMAT_VERSION) for sha256, (split, image_path) in rows],
    )


def assign_splits(
    dataset: Dataset,
    stats_by_hash: Mapping[str, ImageStats],
    manifest: SplitManifest,
    split_fractions: Mapping[str, float],
    pattern: str | None,
) -> tuple[Dataset, list[ValidationIssue]]:
    """Assign a split and a group to each image, keeping near-duplicates in one split.

    Args:
        dataset: Labeled images. A record's `split` is the one that the source gives it, if any.
        stats_by_hash: Image statistics by SHA-256.
        manifest: Assignments of earlier runs. New ones are added in place.
        split_fractions: Target fraction of the images for "train", "val" and "test".
        pattern: The `split.group` regular expression, or None.

    Returns:
        The dataset without the images that would leak between splits, and the resulting issues.
    """
    records = dataset.photos
    current_hashes = {record.sha256 for record in records}
    removed_entries = [entry for sha256, entry in manifest.items() if sha256 not in current_hashes]
    links = find_duplicate_links(records, stats_by_hash, pattern, [path for _, path in removed_entries])
    splits = [manifest.get(record.sha256, ("",))[0] for record in records] + [
        split for split, _ in removed_entries
    ]
    # Do not link an image that is already in the manifest to a removed image of the same name.
    links = {
        pair: distance
        for pair, distance in links.items()
        if pattern or pair[1] < len(records) or not splits[pair[0]]
    }
    graph = LinkGraph(len(splits), links)
    _exclude_leaked_images(graph, splits, LEAKED)
    unassigned_indices = _unassign_leaked_groups(records, graph, splits)
    _propagate_splits_to_neighbors(graph, splits)
    splits = _assign_new_images(dataset, graph, splits, split_fractions, allow_video_split=not pattern)

    assigned_indices = [index for index in range(len(records)) if splits[index] in SPLITS]
    previous_splits = {index: manifest[records[index].sha256][0] for index in unassigned_indices}
    for index in unassigned_indices:
        manifest.pop(records[index].sha256, None)
    for index in assigned_indices:
        manifest.setdefault(records[index].sha256, (splits[index], records[index].path))
    grouped_records = _assign_group_ids(records, graph, splits)
    issues = [*_find_split_changes(records, splits, graph), *_find_split_warnings(records, splits, graph)]
    for index in (
        index
        for index in unassigned_indices
        if splits[index] in SPLITS and splits[index] != previous_splits[index]
    ):
        message = (
            f"it moved from {previous_splits[index]} to {splits[index]}. Near-duplicates were found in train "
            "for nearly all validation or test photos, so their groups were split again."
        )
        issues.append(
            ValidationIssue(
                "mended", "leak between splits", records[index].path, message, image_path=records[index].path
            )
        )
    return dataset.with_images([grouped_records[index] for index in assigned_indices]), issues


def check_fixed_split(
    dataset: Dataset, stats_by_hash: Mapping[str, ImageStats], pattern: str | None
) -> tuple[Dataset, list[ValidationIssue]]:
    """Assign group IDs to the images of a user-defined split, and report leakage between splits."""
    records = dataset.photos
    graph = LinkGraph(len(records), find_duplicate_links(records, stats_by_hash, pattern))
    issues = []
    for first, second in ((records[first], records[second]) for first, second in sorted(graph.links)):
        if first.split != second.split:
            message = (
                f"it is in {first.split}, and its near-duplicate {second.path} is in {second.split}, "
                "so scores will be too high."
            )
            issues.append(
                ValidationIssue("note", "split.file leaks", first.path, message, image_path=first.path)
            )
    return dataset.with_images(
        _assign_group_ids(records, graph, [record.split for record in records])
    ), issues


def check_class_coverage(
    dataset: Dataset, manifest: SplitManifest | None = None, issues: Sequence[ValidationIssue] = ()
) -> list[ValidationIssue]:
    """Return an issue for each class that a split lacks; raise `SortlineError` if a split has no object.

    `manifest` and `issues` are used only to explain an empty split.
    """
    counts = {split: dataset.select_split(split).count_objects_by_class() for split in SPLITS}
    for split in SPLITS:
        if not any(counts[split].values()):
            cause = _explain_empty_split(dataset, split, manifest or {}, issues)
            raise SortlineError(
                f"No labelled object is left for the {split} split among {len(dataset)} photos. {cause}"
            )
    coverage_issues = []
    for name in dataset.classes:
        missing_splits = [split for split in SPLITS if not counts[split][name]]
        if missing_splits:
            message = f"'{name}' has no object in {' or '.join(missing_splits)}. Label more of it."
            coverage_issues.append(ValidationIssue("note", "class missing from a split", "", message))
    return coverage_issues


def _explain_empty_split(
    dataset: Dataset, split: str, manifest: SplitManifest, issues: Sequence[ValidationIssue]
) -> str:
    accounted_paths = {record.path for record in dataset} | {issue.image_path for issue in issues}
    removed_paths = [
        path
        for recorded_split, path in manifest.values()
        if recorded_split == split and path not in accounted_paths
    ]
    if removed_paths:
        return (
            f"{len(removed_paths)} photos that were in it, such as {removed_paths[0]}, have left the source "
            "or are excluded by QC, and a photo never changes its split. Restore them, or add new labelled photos."
        )
    if not manifest:
        return f"List photos with objects as {split} in split.file."
    scene_count = len({record.group for record in dataset})
    if scene_count < len(dataset) or issues:
        return (
            f"Many are near-duplicates, so there are only {scene_count} separate scenes. "
            "Add photos of other objects, or fix the split with split.file."
        )
    return "Each of the three splits needs a photo with objects. Label more photos."


def _get_split_indices(splits: Sequence[str], split: str) -> list[int]:
    return [index for index, name in enumerate(splits) if name == split]


def _exclude_leaked_images(graph: LinkGraph, splits: list[str], reason: str) -> None:
    """Where near-duplicates are in two splits, set the split of the evaluated one to `reason`."""
    for split_index, split in enumerate(SPLITS[1:], 1):
        upstream_indices = {index for index, name in enumerate(splits) if name in SPLITS[:split_index]}
        nearby_indices = set(
            np.flatnonzero(graph.compute_distances_from(sorted(upstream_indices)) < MIN_GAP_DISTANCE).tolist()
        )
        nearby_indices.update(
            index for pair in graph.links if upstream_indices.intersection(pair) for index in pair
        )
        for index in nearby_indices.intersection(_get_split_indices(splits, split)):
            splits[index] = reason


def _unassign_leaked_groups(records: Sequence[ImageRecord], graph: LinkGraph, splits: list[str]) -> list[int]:
    """If leakage left a split without objects, unassign the leaked groups and return their indices."""
    leaked_indices = _get_split_indices(splits, LEAKED)
    nonempty_splits = {split for split, record in zip(splits, records, strict=False) if len(record.objects)}
    if not leaked_indices or nonempty_splits >= set(SPLITS):
        return []
    component_ids = graph.label_components()
    affected_indices = np.flatnonzero(np.isin(component_ids, component_ids[leaked_indices])).tolist()
    unassigned_indices = [index for index in affected_indices if index < len(records) and splits[index]]
    for index in affected_indices:
        splits[index] = ""
    return unassigned_indices


def _propagate_splits_to_neighbors(graph: LinkGraph, splits: list[str]) -> None:
    """Assign each new image to the nearest linked split, unless another split is about as near."""
    # Iterate to a fixed point, where only images in the gaps remain, so that the next run changes nothing.
    while True:
        distances = np.array(
            [graph.compute_distances_from(_get_split_indices(splits, split)) for split in SPLITS]
        )
        nearest, second_nearest = np.sort(distances, axis=0)[:2]
        linked = [
            index for index in np.flatnonzero(np.isfinite(nearest)) if splits[index] in ("", BETWEEN_SPLITS)
        ]
        for index in linked:
            is_unambiguous = second_nearest[index] - nearest[index] >= NO_OVERLAP_DISTANCE
            splits[index] = SPLITS[distances[:, index].argmin()] if is_unambiguous else BETWEEN_SPLITS
        if all(splits[index] == BETWEEN_SPLITS for index in linked):
            return


def _assign_new_images(
    dataset: Dataset,
    graph: LinkGraph,
    splits: list[str],
    split_fractions: Mapping[str, float],
    allow_video_split: bool,
) -> list[str]:
    """Assign entire groups to splits. If the result is unusable, try to split the largest as a video."""
    order = sort_indices_by_name([record.path for record in dataset])
    groups = graph.group_by_component([index for index in order if not splits[index]])

    def assign_remaining(initial_splits: Sequence[str], target_fractions: Mapping[str, float]) -> list[str]:
        candidate = list(initial_splits)
        assign_groups_to_splits(
            dataset, [group for group in groups if not initial_splits[group[0]]], candidate, target_fractions
        )
        return candidate

    def check_criteria(candidate: Sequence[str]) -> tuple[bool, bool, bool]:
        counts = Counter(
            split for split, record in zip(candidate, dataset, strict=False) if len(record.objects)
        )
        test_indices = [
            index
            for index in _get_split_indices(candidate[: len(order)], "test")
            if len(dataset[index].objects)
        ]
        return (
            all(counts[split] for split in SPLITS),
            all(counts[split] >= split_fractions[split] * counts.total() / 3 for split in SPLITS),
            len(
                set(
                    compute_segment_groups(graph.filter_links_by_label(candidate), test_indices)[
                        test_indices
                    ].tolist()
                )
            )
            >= MIN_TEST_GROUP_COUNT,
        )

    group_assignment = assign_remaining(splits, split_fractions)
    largest_group = max(groups, key=len, default=[])
    if not allow_video_split or len(largest_group) < len(SPLITS) or all(check_criteria(group_assignment)):
        return group_assignment
    video_assignment = _split_frame_sequence(graph, largest_group, splits, split_fractions)
    if not video_assignment:
        return group_assignment
    candidates = [group_assignment, assign_remaining(video_assignment, split_fractions)]
    for test_fraction in (
        fraction for fraction in FALLBACK_TEST_FRACTIONS if fraction > split_fractions["test"]
    ):
        candidate = assign_remaining(
            splits,
            {**split_fractions, "test": test_fraction, "train": 1 - test_fraction - split_fractions["val"]},
        )
        candidates += [candidate] if all(check_criteria(candidate)) else []
    return max(candidates, key=check_criteria)


def _split_frame_sequence(
    graph: LinkGraph, frames: Sequence[int], splits: Sequence[str], split_fractions: Mapping[str, float]
) -> list[str] | None:
    frame_splits = split_video(graph, frames, split_fractions)
    candidate = list(splits)
    for frame in frames:
        candidate[frame] = frame_splits.get(frame, BETWEEN_SPLITS)
    _propagate_splits_to_neighbors(graph, candidate)
    # In a short video, some frames on opposite sides of a gap still match.
    _exclude_leaked_images(graph, candidate, BETWEEN_SPLITS)
    return candidate if {candidate[frame] for frame in frames} >= set(SPLITS) else None


def _assign_group_ids(
    records: Sequence[ImageRecord], graph: LinkGraph, splits: Sequence[str]
) -> list[ImageRecord]:
    graph = graph.filter_links_by_label(splits)
    chains = graph.label_components()
    groups = compute_segment_groups(graph, _get_split_indices(splits[: len(records)], "test"))
    segmented_chains = set(chains[groups != chains].tolist())
    return [
        replace(record, split=split, group=group, chain=chain if chain in segmented_chains else -1)
        for record, split, group, chain in zip(
            records, splits, groups.tolist(), chains.tolist(), strict=False
        )
    ]


def _find_split_changes(
    records: Sequence[ImageRecord], splits: Sequence[str], graph: LinkGraph
) -> Iterator[ValidationIssue]:
    """Yield an issue for each image that is excluded or moved out of its source split."""
    component_ids = graph.label_components()
    source_splits: dict[int, set[str]] = defaultdict(set)
    for component_id, record in zip(component_ids, records, strict=False):
        source_splits[component_id].update(filter(None, [record.split]))
    for component_id, record, split in zip(component_ids, records, splits, strict=False):
        if split == BETWEEN_SPLITS:
            message = (
                "it has near-duplicates in two splits, so it would carry objects from one into the other."
            )
            yield ValidationIssue(
                "left out", "bridges two splits", record.path, message, image_path=record.path
            )
        elif split == LEAKED:
            message = "a near-duplicate of it was found in a split that models learn from, so it is no longer scored."
            yield ValidationIssue(
                "left out", "leak between splits", record.path, message, image_path=record.path
            )
        elif record.split not in ("", split):
            is_leak = len(source_splits[component_id]) > 1
            reason = "to join its near-duplicates" if is_leak else "so that every split is large enough"
            message = f"it moved from the source's {record.split} split to {split}, {reason}."
            kind = "source split leaks" if is_leak else "source split uneven"
            yield ValidationIssue("mended", kind, record.path, message, image_path=record.path)


def _find_split_warnings(
    records: Sequence[ImageRecord], splits: Sequence[str], graph: LinkGraph
) -> Iterator[ValidationIssue]:
    static_graph = LinkGraph(
        graph.node_count,
        {pair: distance for pair, distance in graph.links.items() if distance < MAX_STATIC_DISTANCE},
    )
    scene = max(static_graph.group_by_component(range(len(records))), key=len)
    min_fraction, min_count = REPEATED_SCENE_THRESHOLDS
    if len(scene) >= max(min_fraction * len(records), min_count):
        message = (
            f"{len(scene)} of the {len(records)} photos show the same scene as this one, as when the belt has stopped, "
            "or match split.group alike. They count as one scene, in one split."
        )
        yield ValidationIssue("note", "repeated scene", records[scene[0]].path, message)
    gap = graph.compute_distances_from(_get_split_indices(splits, "train"))[
        _get_split_indices(splits, "test")
    ].min(initial=np.inf)
    if gap < NO_OVERLAP_DISTANCE:
        message = (
            f"The test frames are only {gap:.2f} of a frame's length from the training frames, so some objects are in "
            "both and scores will be too high. Label frames from a longer video, or from another one."
        )
        yield ValidationIssue("note", "short video", "", message)
