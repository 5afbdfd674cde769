"""Group k-fold cross-validation and training set subsampling."""

from collections import Counter
from dataclasses import replace

import numpy as np

from sortline.errors import SortlineError
from sortline.structures.dataset import Dataset

# Of the groups outside a fold's test split, one in this many is used for validation.
VALIDATION_GROUP_STRIDE = 6


def make_group_folds(dataset: Dataset, fold_count: int) -> list[Dataset]:
    """Return `fold_count` splits of `dataset`. Each image is in the test split of exactly one."""
    # Adjacent segments of one video show the same objects, so they stay in one fold.
    groups = [record.group if record.chain < 0 else record.chain for record in dataset]
    group_sizes = Counter(groups)
    if len(group_sizes) < fold_count + 2 + (fold_count == 2):
        raise SortlineError(
            f"{len(group_sizes)} separate scenes are too few for {fold_count} folds. Ask for fewer."
        )
    fold_sizes = [0] * fold_count
    fold_by_group = {}
    for group, size in group_sizes.most_common():
        fold = fold_sizes.index(min(fold_sizes))
        fold_by_group[group] = fold
        fold_sizes[fold] += size
    folds = []
    for fold in range(fold_count):
        other_groups = [group for group in fold_by_group if fold_by_group[group] != fold]
        splits = dict.fromkeys(other_groups, "train") | dict.fromkeys(
            other_groups[::-VALIDATION_GROUP_STRIDE], "val"
        )
        folds.append(
            dataset.with_images(
                [
                    replace(record, split=splits.get(group, "test"))
                    for record, group in zip(dataset, groups, strict=True)
                ]
            )
        )
    return folds


def subsample_training_set(dataset: Dataset, image_count: int, seed: int) -> Dataset:
    """Keep `image_count` training images with objects. For one `seed`, smaller samples are subsets."""
    paths = [record.path for record in dataset.select_split("train") if len(record.objects.non_ignored)]
    if not 0 < image_count <= len(paths):
        raise SortlineError(
            f"There are {len(paths)} training photos with objects; --photos cannot be {image_count}."
        )
    selected_paths = {
        paths[index] for index in np.random.default_rng(seed).permutation(len(paths))[:image_count]
    }
    return dataset.with_images(
        [record for record in dataset if record.split != "train" or record.path in selected_paths]
    )
