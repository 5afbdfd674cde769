"""A user-defined split, from a CSV file with the columns `image,split`."""

from dataclasses import replace
from pathlib import Path

from sortline.data.loading.pairing import SPLIT_ALIASES, ImageIndex
from sortline.data.qc.edit_sources import APPROVED_PATH_PREFIX
from sortline.errors import SortlineError
from sortline.io.csv_files import read_csv_columns
from sortline.structures.class_names import normalize_name
from sortline.structures.dataset import Dataset
from sortline.structures.issues import ValidationIssue


def apply_split_file(dataset: Dataset, path: Path) -> tuple[Dataset, list[ValidationIssue]]:
    """Return the images that the file at `path` lists, with their splits, and the resulting issues."""
    image_index = ImageIndex(record.path for record in dataset)
    splits: dict[str, str] = {}
    issues = []
    for line_number, (name, split_name) in read_csv_columns(path, ("image", "split")):
        matches = image_index.find_best_matches(name)
        if not matches:
            message = f"'{name}' is not among the usable photos."
            issues.append(ValidationIssue("note", "no such photo", path.name, message, line_number))
            continue
        if len(matches) > 1:
            raise SortlineError(
                f"{path}, line {line_number}: '{name}' fits {' and '.join(matches)}. Give its folder too."
            )
        if normalize_name(split_name) not in SPLIT_ALIASES:
            raise SortlineError(
                f"{path}, line {line_number}: '{split_name}' is not a split. Write train, val or test."
            )
        if (
            splits.setdefault(matches[0], SPLIT_ALIASES[normalize_name(split_name)])
            != SPLIT_ALIASES[normalize_name(split_name)]
        ):
            raise SortlineError(
                f"{path}, line {line_number}: '{name}' is already in another split. List it once."
            )
    for record in dataset:
        # An approved frame was assigned its split on approval.
        if record.path.startswith(APPROVED_PATH_PREFIX) and record.split:
            splits.setdefault(record.path, record.split)
    issues += [
        ValidationIssue(
            "left out",
            "not in split.file",
            record.path,
            f"{path.name} does not list it.",
            image_path=record.path,
        )
        for record in dataset
        if record.path not in splits
    ]
    records = [replace(record, split=splits[record.path]) for record in dataset if record.path in splits]
    return dataset.with_images(records), issues
