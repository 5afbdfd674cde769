"""Slice metrics: mAP50 by object size, brightness, object count and batch."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TypedDict

import numpy as np

from sortline.data.loading.pairing import SPLIT_ALIASES, get_directory_key
from sortline.evaluation.average_precision import (
    AveragePrecisionResult,
    average_over_classes,
    compute_average_precision,
    compute_weighted_ap,
)
from sortline.ops.boxes import box_area
from sortline.structures.dataset import Dataset
from sortline.structures.detections import Detections


class SliceMetrics(TypedDict):
    by: str  # object size, brightness, crowding or batch
    slice: str
    objects: int
    map50: float


def compute_slice_metrics(
    dataset: Dataset, candidates: Sequence[Detections], overall_result: AveragePrecisionResult
) -> list[SliceMetrics]:
    labels = dataset.list_detections()
    areas = box_area(Detections.merge(labels).non_ignored.xyxy)
    rows: list[SliceMetrics] = []
    for name, low, high in _iter_terciles(np.sqrt(areas), "{:.0f} to {:.0f} px"):
        result = compute_average_precision(
            labels, candidates, len(dataset.classes), (max(low, 0) ** 2 + 1e-6, min(high, 1e9) ** 2)
        )
        count = sum(int(ranking.label_counts.sum()) for ranking in result.ranked_matches)
        rows.append({"by": "object size", "slice": name, "objects": count, "map50": result.map50})
    label_counts = np.array([len(objects.non_ignored) for objects in labels])
    brightness = np.array([record.brightness for record in dataset])
    batches = np.array([get_batch_name(record.path) for record in dataset])
    slices = [
        *(
            ("brightness", name, (brightness > low) & (brightness <= high))
            for name, low, high in _iter_terciles(brightness, "grey {:.0f} to {:.0f}")
        ),
        *(
            ("crowding", name, (label_counts > low) & (label_counts <= high))
            for name, low, high in _iter_terciles(label_counts, "{:.0f} to {:.0f} objects")
        ),
        *(("batch", str(name), batches == name) for name in np.unique(batches)),
    ]
    weights = np.array([mask for _, _, mask in slices], float)
    map50 = average_over_classes(
        np.column_stack(
            [compute_weighted_ap(ranking, weights)[:, 0] for ranking in overall_result.ranked_matches]
        )
    )
    for (attribute, name, mask), value in zip(slices, map50.tolist(), strict=True):
        rows.append(
            {"by": attribute, "slice": name, "objects": int(label_counts[mask].sum()), "map50": value}
        )
    return [row for row in rows if row["objects"]]


def get_batch_name(path: str) -> str:
    """Return the top directory of `path`, or a placeholder if it is absent or generic (`images`, `train`)."""
    directory = path.partition("/")[0] + "/" if "/" in path else ""
    return directory[:-1] if set(get_directory_key(directory)) - set(SPLIT_ALIASES) else "(top folder)"


def _iter_terciles(values: np.ndarray, name_template: str) -> Iterator[tuple[str, float, float]]:
    """Yield (name, low, high) for up to three ranges (low, high] that hold about equal numbers of `values`."""
    for low, high in pairwise([-np.inf, *np.unique(np.quantile(values, [1 / 3, 2 / 3])).tolist(), np.inf]):
        in_range = values[(values > low) & (values <= high)]
        if len(in_range):
            yield name_template.format(in_range.min(), in_range.max()), low, high
