"""Stratified group splitting: each split gets its target fraction of the images and of every class."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from sortline.structures.dataset import SPLITS, Dataset, ImageRecord

# The source's validation and test splits are extended if they hold less than this fraction of their target.
MIN_SPLIT_FILL_FRACTION = 0.6
# Confidence intervals and the promotion gate need this many independent groups in the test split.
MIN_TEST_GROUP_COUNT = 5
MIN_VALIDATION_FRAME_COUNT = 3

type IndexGroup = list[int]


def assign_groups_to_splits(
    dataset: Dataset, groups: Sequence[IndexGroup], splits: list[str], split_fractions: Mapping[str, float]
) -> None:
    """Set `splits` in place for the members of `groups`, aiming at `split_fractions`.

    Full frames and single-object images are separate strata. Otherwise a few frames among many single-object
    images would all go to train, and the model would never be evaluated on production frames.
    """
    records = dataset.photos
    is_single_object = np.array([record.is_from_class_directory for record in records])
    for is_single_stratum in (False, True):
        member_indices = np.flatnonzero(is_single_object == is_single_stratum)
        stratum = [group for group in groups if is_single_object[group[0]] == is_single_stratum]
        if stratum:
            has_few_frames = not is_single_stratum and is_single_object.any()
            _StratifiedGroupSplitter(
                dataset,
                member_indices,
                splits,
                _adjust_fractions_for_few_frames(split_fractions, len(member_indices))
                if has_few_frames
                else split_fractions,
            ).assign_groups(stratum)


def _adjust_fractions_for_few_frames(
    split_fractions: Mapping[str, float], frame_count: int
) -> dict[str, float]:
    """Increase the validation and test fractions, since single-object images supply the training data."""
    test_fraction = max(split_fractions["test"], min(1 / 3, MIN_TEST_GROUP_COUNT / frame_count))
    val_fraction = max(split_fractions["val"], min(1 / 4, MIN_VALIDATION_FRAME_COUNT / frame_count))
    return {"train": 1 - val_fraction - test_fraction, "val": val_fraction, "test": test_fraction}


class _StratifiedGroupSplitter:
    def __init__(
        self,
        dataset: Dataset,
        member_indices: np.ndarray,
        splits: list[str],
        split_fractions: Mapping[str, float],
    ) -> None:
        self._records: Sequence[ImageRecord] = dataset.photos
        self._member_indices = member_indices
        self._splits = splits
        self._split_fractions = np.array([split_fractions[split] for split in SPLITS])
        # Column 0 counts images; the other columns count the objects of each class.
        self._counts_per_image = np.array(
            [
                [1, *np.bincount(record.objects.non_ignored.class_id, minlength=len(dataset.classes))]
                for record in self._records
            ]
        )

    def assign_groups(self, groups: Sequence[IndexGroup]) -> None:
        current_splits = np.array(self._splits)[self._member_indices]
        split_counts = np.array(
            [
                self._counts_per_image[self._member_indices[current_splits == split]].sum(axis=0)
                for split in SPLITS
            ]
        )
        total_counts = np.maximum(self._counts_per_image[self._member_indices].sum(axis=0), 1)
        group_counts = [self._counts_per_image[group].sum(axis=0) for group in groups]
        preferences = self._find_preferred_splits(groups, split_counts[:, 0])
        max_test_group_size = self._compute_max_test_group_size(
            groups, self._split_fractions[-1] * total_counts[0]
        )
        # Assign groups with a large fraction of some class first, while every split has capacity.
        weights = [round(float((counts / total_counts).max()), 2) for counts in group_counts]
        order = sorted(
            range(len(groups)),
            key=lambda index: (
                preferences[index] is None,
                -weights[index],
                self._records[groups[index][0]].sha256,
            ),
        )
        for index in order:
            split_index = preferences[index]
            if split_index is None:
                added_cost = self._compute_imbalance_cost(
                    split_counts + group_counts[index], total_counts
                ) - self._compute_imbalance_cost(split_counts, total_counts)
                split_index = int(added_cost[: 2 if len(groups[index]) > max_test_group_size else 3].argmin())
            split_counts[split_index] += group_counts[index]
            for member in groups[index]:
                self._splits[member] = SPLITS[split_index]

    def _compute_max_test_group_size(self, groups: Sequence[IndexGroup], target_size: float) -> float:
        """Limit the group size if small groups suffice, so that one scene cannot fill the test split."""
        max_size = target_size / 3
        small_group_sizes = [len(group) for group in groups if len(group) <= max_size]
        return (
            max_size
            if len(small_group_sizes) >= 2 * MIN_TEST_GROUP_COUNT
            and sum(small_group_sizes) >= 1.5 * target_size
            else np.inf
        )

    def _compute_imbalance_cost(self, split_counts: np.ndarray, total_counts: np.ndarray) -> np.ndarray:
        """Compute each split's deviation from its targets. A missing class costs far more than an excess."""
        split_fractions = self._split_fractions[:, None]
        squared_error = (split_counts / total_counts - split_fractions) ** 2 / split_fractions
        missing_penalty = (split_counts == 0) * np.array([[12], [4], [5]])
        empty_penalty = missing_penalty[:, 1:].min(axis=1)
        return (
            4 * squared_error[:, 0]
            + squared_error[:, 1:].mean(axis=1)
            + missing_penalty.sum(axis=1) / split_counts.shape[1]
            + empty_penalty
        )

    def _find_preferred_splits(
        self, groups: Sequence[IndexGroup], assigned_counts: np.ndarray
    ) -> list[int | None]:
        """Return the index of each group's majority split in the source, or None if it cannot be kept."""
        if not any(self._records[member].split == "train" for member in self._member_indices):
            return [None] * len(groups)
        votes = [
            Counter(self._records[member].split for member in group if self._records[member].split)
            for group in groups
        ]
        preferences = [SPLITS.index(max(SPLITS, key=vote.__getitem__)) if vote else None for vote in votes]
        sizes = assigned_counts.copy()
        for preference, vote in zip(preferences, votes, strict=True):
            sizes[preference or 0] += vote.total()
        is_undersized = (sizes < MIN_SPLIT_FILL_FRACTION * self._split_fractions * sizes.sum()).any()
        return [None if is_undersized and not preference else preference for preference in preferences]
