"""Dataset statistics and issue counts, for `sortline check` and the QC report."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TypedDict

from sortline.data.loading.loader import UNFINISHED_ISSUE_KIND
from sortline.data.qc.lint import COPY_ACROSS_SPLITS
from sortline.structures.dataset import Dataset
from sortline.structures.issues import ACTION_DISPLAY_NAMES, IssueAction, ValidationIssue

# Careful manual labels have an error rate of 1% to 3% of objects. A rate above this suggests a bad export.
WARNING_FRACTION_THRESHOLD = 0.05
OBJECT_WARNINGS = {
    "doubled box": "Boxes that are drawn twice: {}. Check whether the export repeats its objects.",
    "two classes": "Objects that are labelled with two classes: {}.",
    "ignored object": "Objects marked as crowds or difficult, which are neither learned nor scored: {}.",
    "no area": "Boxes with no area: {}.",
    "outside": "Boxes outside their photo: {}.",
    "odd size": "Objects far from the usual size of their class: {}.",
}
IMAGE_WARNINGS = {
    "unlabelled": "Photos with no labels, which are left out: {}.",
    UNFINISHED_ISSUE_KIND: "Photos that seem to show objects but have none labelled, which are left out: {}.",
    "no such photo": "Photos that the labels name but the source lacks: {}.",
    "EXIF frame unknown": "Photos with an EXIF rotation that their labels may not follow: {}.",
}
UNCONDITIONAL_WARNINGS = {
    COPY_ACROSS_SPLITS: "Photos with a copy in another of the source's own splits: {}.",
    "correction without photo": "Corrections that match no photo of the source: {}.",
}


class IssueCountRow(TypedDict):
    action: IssueAction
    outcome: str  # display name of `action`
    kind: str
    count: int
    example: str


class DatasetOverview(TypedDict):
    photos: int
    objects: int
    objects_ignored: int
    classes: dict[str, int]
    photos_set_aside: int
    photos_unlabelled: int  # includes images whose annotation seems unfinished
    photos_without_objects: int  # used as background images in training
    generated: bool
    tally: list[IssueCountRow]
    warnings: list[str]


def count_issues(issues: Sequence[ValidationIssue]) -> list[IssueCountRow]:
    """Count `issues` by action and kind, most severe first, with one example of each."""
    groups: dict[tuple[IssueAction, str], list[ValidationIssue]] = defaultdict(list)
    for issue in issues:
        groups[issue.action, issue.kind].append(issue)
    return [
        IssueCountRow(action=action, outcome=outcome, kind=kind, count=len(group), example=str(group[0]))
        for action, outcome in ACTION_DISPLAY_NAMES.items()
        for (group_action, kind), group in groups.items()
        if group_action == action
    ]


def build_dataset_warnings(dataset: Dataset, issues: Sequence[ValidationIssue]) -> list[str]:
    """Return warnings for issues that do not fail the QC gate but downgrade its headline."""
    counts = Counter(issue.kind for issue in issues)
    object_count = sum(len(record.objects) for record in dataset)
    warnings = [
        template.format(counts[kind])
        for templates, total in (
            (IMAGE_WARNINGS, len(dataset)),
            (OBJECT_WARNINGS, object_count),
            (UNCONDITIONAL_WARNINGS, 0),
        )
        for kind, template in templates.items()
        if counts[kind] > WARNING_FRACTION_THRESHOLD * total
    ]
    excluded_paths = {issue.image_path for issue in issues if issue.action == "photo set aside"}
    if len(excluded_paths) > WARNING_FRACTION_THRESHOLD * len(dataset):
        warnings.append(
            f"Photos that are excluded for a fault in the photo or its labels: {len(excluded_paths)}."
        )
    unreadable_files = [issue.file for issue in issues if issue.action == "file set aside"]
    if unreadable_files:
        warnings.append(
            f"Label files that could not be read: {len(unreadable_files)}, such as {unreadable_files[0]}."
        )
    return warnings


def summarize_dataset(dataset: Dataset, issues: Sequence[ValidationIssue]) -> DatasetOverview:
    return DatasetOverview(
        photos=len(dataset),
        objects=sum(len(record.objects) for record in dataset),
        objects_ignored=sum(int(record.objects.ignored.sum()) for record in dataset),
        classes=dataset.count_objects_by_class(),
        photos_set_aside=len({issue.image_path for issue in issues if issue.action == "photo set aside"}),
        photos_unlabelled=sum(issue.kind in ("unlabelled", UNFINISHED_ISSUE_KIND) for issue in issues),
        photos_without_objects=sum(not len(record.objects) for record in dataset),
        generated=any(record.generated for record in dataset),
        tally=count_issues(issues),
        warnings=build_dataset_warnings(dataset, issues),
    )
