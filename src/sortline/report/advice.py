"""Recommendations on what to label or fix next, in order of expected gain."""

from collections.abc import Iterator
from typing import Any

from sortline.evaluation.thresholds import MIN_OBJECTS_PER_CLASS

LOW_AP50_THRESHOLD = 0.9
SLICE_MAP50_GAP_THRESHOLD = 0.05
MAX_LISTED_CLASSES = 4
MIN_CONFUSION_COUNT = 3


def generate_recommendations(
    results: dict[str, Any], splits: dict[str, Any], qc_summary: dict[str, Any]
) -> Iterator[str]:
    classes = results["classes"]
    names = list(classes)
    train_counts = splits["train"]["classes"]
    low_ap50_classes = sorted(
        (row["ap50"], name)
        for name, row in classes.items()
        if row["objects"] and row["ap50"] < LOW_AP50_THRESHOLD
    )
    if low_ap50_classes:
        class_list = ", ".join(
            f"'{name}' (AP50 {ap50:.2f}, {train_counts[name]} to learn from)"
            for ap50, name in low_ap50_classes[:MAX_LISTED_CLASSES]
        )
        yield f"Label more of {class_list}."
    matrix = results["confusion"]
    confused_pairs = [
        (
            matrix[row_index][column_index] + matrix[column_index][row_index],
            names[row_index],
            names[column_index],
        )
        for row_index in range(len(names))
        for column_index in range(row_index)
    ]
    confusion_count, second, first = max(confused_pairs, default=(0, "", ""))
    if confusion_count >= MIN_CONFUSION_COUNT:
        yield (
            f"'{first}' and '{second}' were confused {confusion_count} times. Check that everyone labels "
            "them by the same rule, and label more borderline objects."
        )
    if results["suspects"]:
        count = len(results["suspects"])
        yield f"Look at the {count} suspect labels below, or in the view of that name in sortline browse."
    if qc_summary["agreement"] and qc_summary["agreement"]["worklist"]:
        yield f"Review the {len(qc_summary['agreement']['worklist'])} objects on which the two labellers disagree."
    if qc_summary["photos_set_aside"]:
        count = qc_summary["photos_set_aside"]
        yield f"Fix the {count} photos that were excluded; reports/qc/findings.csv gives each file and line."
    slices = [row for row in results["slices"] if row["objects"] >= MIN_OBJECTS_PER_CLASS]
    worst_slice = min(slices, key=lambda row: row["map50"], default=None)
    if worst_slice and worst_slice["map50"] < results["map50"] - SLICE_MAP50_GAP_THRESHOLD:
        yield (
            f"Add photos like the weakest slice, {worst_slice['by']} {worst_slice['slice']}, "
            f"where mAP50 is {worst_slice['map50']:.2f}."
        )
    rare_classes = [f"'{name}'" for name, row in classes.items() if row["objects"] < MIN_OBJECTS_PER_CLASS]
    if rare_classes:
        yield (
            f"The test photos hold under {MIN_OBJECTS_PER_CLASS} objects of {', '.join(rare_classes)}: "
            "too few for a reliable score."
        )
