"""Inter-annotator agreement on objects, boxes (IoU), classes (Cohen's kappa) and angles."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import cast

import numpy as np
from scipy.optimize import linear_sum_assignment

from sortline.data.loading.pairing import ImageIndex
from sortline.data.qc.agreement_metrics import AgreementSummary, PairAgreementMetrics, ReviewQueueRow
from sortline.errors import SortlineError
from sortline.io.source import DataSource
from sortline.ops.boxes import box_iou, compute_angle_difference
from sortline.structures.class_names import normalize_name
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections

# Lower than a detector's IoU threshold, because two annotators' boxes of a thin strand overlap less.
SAME_OBJECT_IOU_THRESHOLD = 0.3
HISTOGRAM_EDGES_DEGREES = (0, 1, 2, 3, 4, 5, 10, 20, 45, 90, 180)


@dataclass(frozen=True)
class Disagreement:
    """One object to reconcile. `first` or `second` is empty if only the other annotator labeled it."""

    record: ImageRecord
    reason: str
    first: Detections
    second: Detections
    angle_difference_degrees: float = math.nan


@dataclass(frozen=True)
class AnnotatorAgreement:
    metrics: PairAgreementMetrics
    classes: list[str]
    disagreements: list[Disagreement]
    source: DataSource  # contains the image files


def align_datasets(
    first: Dataset, second: Dataset
) -> tuple[list[str], list[tuple[ImageRecord, ImageRecord]], list[ImageRecord]]:
    """Match the labeled images of `second` to those of `first`, by SHA-256 or else by file name.

    Returns:
        The union of the class names; the matched (first, second) record pairs; and the unmatched records of
        `second`. In a pair, the second's labels use the merged classes and the first's image size.
    """
    canonical_names = {normalize_name(name): name for name in first.classes}
    second_class_names = [canonical_names.setdefault(normalize_name(name), name) for name in second.classes]
    classes = list(canonical_names.values())
    records_by_path = {record.path: record for record in first}
    paths_by_hash = defaultdict(list)
    for record in first:
        paths_by_hash[record.sha256].append(record.path)
    image_index = ImageIndex(records_by_path)
    record_pairs, unmatched = [], []
    for record in second.select_labeled():
        paths = paths_by_hash.get(record.sha256) if record.sha256 else None
        if not paths:
            name_matches = image_index.find_best_matches(record.path)
            paths = name_matches if len(name_matches) == 1 else []
        labels = record.objects.remap_classes(second_class_names, classes)
        for original in (records_by_path[path] for path in paths):
            scale = np.array([original.width / record.width, original.height / record.height])
            record_pairs.append(
                (
                    original,
                    replace(record, objects=labels if (scale == 1).all() else labels.transform(scale, 0)),
                )
            )
        if not paths:
            unmatched.append(record)
    return classes, record_pairs, unmatched


def compute_agreement(
    first: Dataset, second: Dataset, directed: bool = False, reconcile_degrees: float = 5
) -> AnnotatorAgreement:
    """Match the objects of two annotation sets one to one, and compute their agreement metrics.

    Args:
        first: One annotator's labels. Its source supplies the images.
        second: Another annotator's labels for some of the same images.
        directed: Whether angles have a period of 360 degrees instead of 180.
        reconcile_degrees: Largest angle difference that is not a disagreement.

    Raises:
        SortlineError: If the datasets have no labeled image in common.
    """
    classes, record_pairs, _ = align_datasets(first.select_labeled(), second)
    if not record_pairs:
        raise SortlineError(
            f"The labellings have no photo in common: {first.source.location} and {second.source.location}. "
            "Give the same photos the same names."
        )
    disagreements, ious, angle_differences = [], [], []
    confusion = np.zeros((len(classes), len(classes)), int)
    for record, second_record in record_pairs:
        first_labels, second_labels = record.objects, second_record.objects
        matches = list(_match_annotations(first_labels, second_labels, directed))
        for first_index, second_index, iou, degrees in matches:
            ious.append(iou)
            angle_differences += [] if math.isnan(degrees) else [degrees]
            confusion[first_labels.class_id[first_index], second_labels.class_id[second_index]] += 1
            mismatches = {
                "class": first_labels.class_id[first_index] != second_labels.class_id[second_index],
                "angle": degrees > reconcile_degrees + 1e-3,
            }
            reason = " and ".join(name for name, is_mismatch in mismatches.items() if is_mismatch)
            if reason:
                disagreements.append(
                    Disagreement(
                        record, reason, first_labels[[first_index]], second_labels[[second_index]], degrees
                    )
                )
        for index in sorted(
            set(np.flatnonzero(~first_labels.ignored).tolist()) - {match[0] for match in matches}
        ):
            disagreements.append(
                Disagreement(record, "only first", first_labels[[index]], Detections.from_arrays())
            )
        for index in sorted(
            set(np.flatnonzero(~second_labels.ignored).tolist()) - {match[1] for match in matches}
        ):
            disagreements.append(
                Disagreement(record, "only second", Detections.from_arrays(), second_labels[[index]])
            )
    reasons = [disagreement.reason for disagreement in disagreements]
    unmatched_counts = [reasons.count("only first"), reasons.count("only second")]
    bin_edges = HISTOGRAM_EDGES_DEGREES if directed else HISTOGRAM_EDGES_DEGREES[:-1]
    metrics: PairAgreementMetrics = {
        "photos": len(record_pairs),
        "matched": len(ious),
        "only_first": unmatched_counts[0],
        "only_second": unmatched_counts[1],
        "found_by_both": len(ious) / (len(ious) + sum(unmatched_counts))
        if ious or any(unmatched_counts)
        else None,
        "iou_mean": float(np.mean(ious)) if ious else None,
        "classes": classes,
        "confusion": confusion.tolist(),
        "class_disagreements": int(confusion.sum() - confusion.trace()),
        "kappa": compute_cohen_kappa(confusion),
        "angle_pairs": len(angle_differences),
        "angle_mean": float(np.mean(angle_differences)) if angle_differences else None,
        "angle_std": float(np.std(angle_differences)) if angle_differences else None,
        "angle_disagreements": sum("angle" in reason for reason in reasons),
        "angle_histogram": {
            "edges": bin_edges,
            "counts": np.histogram(angle_differences, bin_edges)[0].tolist(),
        },
    }
    return AnnotatorAgreement(metrics, classes, disagreements, first.source)


def compute_pairwise_agreements(
    named_datasets: Sequence[tuple[str, Dataset]], directed: bool = False, reconcile_degrees: float = 5
) -> list[AnnotatorAgreement]:
    """Compute the agreement of every pair of the (name, dataset) tuples in `named_datasets`."""
    agreements = []
    for (first_name, first), (second_name, second) in combinations(named_datasets, 2):
        agreement = compute_agreement(first, second, directed, reconcile_degrees)
        agreement.metrics["first"] = first_name
        agreement.metrics["second"] = second_name
        agreements.append(agreement)
    return agreements


def aggregate_agreements(agreements: Sequence[AnnotatorAgreement]) -> AgreementSummary:
    """Return the weighted mean of each metric over `agreements`, and all metrics if there is one pair."""
    pairs = [agreement.metrics for agreement in agreements]
    summary = AgreementSummary(
        found_by_both=_compute_weighted_mean([(pair["found_by_both"], pair["photos"]) for pair in pairs]),
        iou_mean=_compute_weighted_mean([(pair["iou_mean"], pair["matched"]) for pair in pairs]),
        kappa=_compute_weighted_mean([(pair["kappa"], pair["matched"]) for pair in pairs]),
        angle_mean=_compute_weighted_mean([(pair["angle_mean"], pair["angle_pairs"]) for pair in pairs]),
        pairs=pairs,
        worklist=[
            build_review_queue_row(disagreement, agreement.classes)
            for agreement in agreements
            for disagreement in agreement.disagreements
        ],
    )
    return cast(AgreementSummary, {**pairs[0], **summary}) if len(pairs) == 1 else summary


def _compute_weighted_mean(weighted_values: Sequence[tuple[float | None, int]]) -> float | None:
    valid_pairs = [(value, weight) for value, weight in weighted_values if value is not None]
    return (
        sum(value * weight for value, weight in valid_pairs) / sum(weight for _, weight in valid_pairs)
        if valid_pairs
        else None
    )


def build_review_queue_row(disagreement: Disagreement, classes: Sequence[str]) -> ReviewQueueRow:
    label_pair = [disagreement.first, disagreement.second]
    first, second = (classes[labels.class_id[0]] if len(labels) else None for labels in label_pair)
    return ReviewQueueRow(
        photo=disagreement.record.path,
        reason=disagreement.reason,
        first_class=first,
        second_class=second,
        degrees_apart=None
        if math.isnan(disagreement.angle_difference_degrees)
        else round(disagreement.angle_difference_degrees, 2),
        xyxy=[round(coordinate, 1) for coordinate in Detections.merge(label_pair).xyxy[0].tolist()],
    )


def compute_cohen_kappa(confusion: np.ndarray) -> float | None:
    """Compute Cohen's kappa from a confusion matrix of shape (num_classes, num_classes).

    Return None if the expected agreement is 1, as with a single class.
    """
    total = int(confusion.sum())
    expected_agreement = int(confusion.sum(axis=0) @ confusion.sum(axis=1))
    return (
        (total * int(confusion.trace()) - expected_agreement) / (total**2 - expected_agreement)
        if total**2 > expected_agreement
        else None
    )


def _match_annotations(
    first_labels: Detections, second_labels: Detections, directed: bool
) -> Iterator[tuple[int, int, float, float]]:
    """Yield (first index, second index, IoU, angle difference in degrees) of a Hungarian matching.

    Angle and class only break IoU ties, as for crossing strands.
    """
    iou = box_iou(first_labels.xyxy, second_labels.xyxy)
    degrees = compute_angle_difference(first_labels.angle[:, None], second_labels.angle[None], directed)
    similarity = (
        iou
        - np.nan_to_num(degrees) / 900
        + 0.01 * (first_labels.class_id[:, None] == second_labels.class_id[None])
    )
    rows, columns = linear_sum_assignment(similarity * (iou >= SAME_OBJECT_IOU_THRESHOLD), maximize=True)
    for row, column in zip(rows.tolist(), columns.tolist(), strict=True):
        if iou[row, column] >= SAME_OBJECT_IOU_THRESHOLD:
            yield row, column, float(iou[row, column]), float(degrees[row, column])
