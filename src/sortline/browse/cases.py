"""Review cases: model errors, suspect labels, annotator disagreements and anomalous items."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sortline.browse.documents import Document, build_label_attributes, to_normalized_xywh
from sortline.data.qc.agreement import Disagreement, build_review_queue_row
from sortline.data.qc.review_queue import (
    format_class_change,
    format_disagreement_caption,
    merge_disagreement_boxes,
)
from sortline.data.qc.tags import ANOMALIES_FIELD
from sortline.evaluation.anomalies import AnomalousItem
from sortline.evaluation.matching import (
    CLASSIFICATION_ERROR,
    FALSE_NEGATIVE,
    MATCH_IOU_THRESHOLD,
    TRUE_POSITIVE,
    MatchResult,
)
from sortline.evaluation.suspects import SuspectLabelRow
from sortline.ops.boxes import box_area, box_iou
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections
from sortline.suggest.selection import PLACEHOLDER_CLASS_NAME
from sortline.system.progress import track_progress


@dataclass(frozen=True)
class ReviewCase:
    """One crop to review in the App. Its caption reads "label → proposed label"."""

    kind: str
    caption: str
    detections: Detections  # the boxes to draw; the first is the object under review
    severity: float  # sort key, descending
    label_index: int | None  # index into the image's non-ignored labels
    correction: Document | None  # label attributes to set on accept; None removes the label
    is_false_negative: bool = False  # as in the report, a classification error is both
    is_false_positive: bool = False
    aspect_ratio: float = 1.6  # crop width divided by crop height


def build_error_cases(
    record: ImageRecord, match_result: MatchResult, classes: Sequence[str]
) -> Iterator[ReviewCase]:
    """Yield a case per error. Undetected objects rank first, by area; then false positives, by score."""
    labels, detections = match_result.labels, match_result.detections
    reported_label_indices: set[int] = set()
    for index in np.flatnonzero(match_result.detection_kinds != TRUE_POSITIVE).tolist():
        kind = match_result.detection_kinds[index]
        label_index = int(match_result.target_indices[index])
        name = classes[detections.class_id[index]]
        xyxy = detections.xyxy[index]
        box = {"bounding_box": to_normalized_xywh(record, xyxy[None])[0]}
        # Accepting a false positive adds a label, unless it is the best match for a missed label.
        caption = format_class_change(None, name) if label_index < 0 else f"{name}: {kind}"
        score = float(detections.score[index])
        case = ReviewCase(
            kind, caption, _make_detections(xyxy), score, None, {"label": name} | box, is_false_positive=True
        )
        if (
            label_index >= 0
            and match_result.label_kinds[label_index] == kind
            and label_index not in reported_label_indices
        ):
            reported_label_indices.add(label_index)
            case = replace(case, label_index=label_index, is_false_negative=True)
            if kind == CLASSIFICATION_ERROR:
                caption = format_class_change(classes[labels.class_id[label_index]], name)
                case = replace(
                    case,
                    caption=caption,
                    detections=_make_detections(labels.xyxy[label_index]),
                    correction={"label": name},
                )
            else:
                case = replace(
                    case, detections=_make_detections(labels.xyxy[label_index], xyxy), correction=box
                )
        yield case
    for label_index in np.flatnonzero(match_result.label_kinds == FALSE_NEGATIVE).tolist():
        relative_area = float(box_area(labels.xyxy[label_index])) / (record.width * record.height)
        caption = format_class_change(classes[labels.class_id[label_index]], None)
        yield ReviewCase(
            FALSE_NEGATIVE,
            caption,
            _make_detections(labels.xyxy[label_index]),
            1 + relative_area,
            label_index,
            None,
            is_false_negative=True,
        )


def build_suspect_case(
    record: ImageRecord, suspect: SuspectLabelRow, classes: Sequence[str]
) -> ReviewCase | None:
    """Build the case for `suspect`, or return None if the label was corrected after evaluation."""
    xyxy = np.array(suspect["xyxy"])
    label_index = find_matching_label(record, xyxy)
    label_class = "" if label_index is None else classes[record.objects.non_ignored.class_id[label_index]]
    if label_class != suspect["labelled_as"]:
        return None
    correction: Document | None = {"label": suspect["model_says"]} if suspect["model_says"] else None
    if correction and label_index is None:
        correction["bounding_box"] = to_normalized_xywh(record, xyxy[None])[0]
    caption = format_class_change(label_class, suspect["model_says"])
    return ReviewCase(
        suspect["reason"], caption, _make_detections(xyxy), suspect["doubt"], label_index, correction
    )


def build_anomaly_case(record: ImageRecord, item: AnomalousItem, classes: Sequence[str]) -> ReviewCase:
    """Build the case for `item`. The user supplies the class; an unlabeled item gets the predicted box."""
    xyxy = np.array(item["xyxy"])
    label_index = find_matching_label(record, xyxy)
    name = "no label" if label_index is None else classes[record.objects.non_ignored.class_id[label_index]]
    correction = {"bounding_box": to_normalized_xywh(record, xyxy[None])[0]} if label_index is None else {}
    score = item["anomaly_score"]
    return ReviewCase(
        ANOMALIES_FIELD,
        f"{name}: {score:.2f}",
        _make_detections(xyxy),
        score,
        label_index,
        correction,
        aspect_ratio=1,
    )


def build_disagreement_case(disagreement: Disagreement, classes: Sequence[str]) -> ReviewCase:
    """Build a case. Missing objects rank first, then class mismatches, then angles by their difference."""
    record, reason = disagreement.record, disagreement.reason
    boxes = merge_disagreement_boxes(disagreement)
    label_index = find_matching_label(record, boxes.xyxy[0]) if len(disagreement.first) else None
    correction: Document | None = None
    if len(disagreement.second):
        second_attributes = {"angle": None, "outline": None} | build_label_attributes(
            record, disagreement.second, classes
        )[0]
        correction = {"label": second_attributes["label"]} if reason == "class" else second_attributes
    degrees = float(np.nan_to_num(disagreement.angle_difference_degrees))
    severity = degrees / 180 + ("class" in reason) + 2 * reason.startswith("only")
    visible_boxes = boxes if "angle" in reason else _make_detections(boxes.xyxy[0])
    return ReviewCase(
        reason,
        format_disagreement_caption(build_review_queue_row(disagreement, classes)),
        visible_boxes,
        severity,
        label_index,
        correction,
    )


def build_group_cases(datasets: Sequence[Dataset]) -> Iterator[tuple[ImageRecord, ReviewCase]]:
    """Yield a case for each proposed item without a class, clustered by feature embedding."""
    unnamed = [
        (dataset, record, label_indices)
        for dataset in datasets
        for record in dataset
        if len(label_indices := _find_unnamed_labels(record, dataset.classes))
    ]
    if not unnamed:
        return
    # These import torch, which takes seconds.
    from sortline.suggest.clustering import cluster_embeddings, embed_crops, iter_item_crops
    from sortline.suggest.features import load_feature_extractor

    crops = (
        crop
        for dataset, record, label_indices in track_progress(unnamed, "Grouping items", len(unnamed))
        for crop in iter_item_crops(
            dataset.load_image(record), record.objects.non_ignored.xyxy[label_indices]
        )
    )
    clusters = cluster_embeddings(embed_crops(crops, load_feature_extractor()))
    items = [
        (record, label_index)
        for _, record, label_indices in unnamed
        for label_index in label_indices.tolist()
    ]
    for (record, label_index), cluster_id, rank in zip(
        items, clusters.cluster_id.tolist(), clusters.rank.tolist(), strict=True
    ):
        name = f"group {cluster_id + 1}"
        yield (
            record,
            ReviewCase(
                name,
                name,
                _make_detections(record.objects.non_ignored.xyxy[label_index]),
                -rank,
                label_index,
                None,
                aspect_ratio=1,
            ),
        )


def _find_unnamed_labels(record: ImageRecord, classes: Sequence[str]) -> np.ndarray:
    labels = record.objects.non_ignored
    is_unnamed = np.array([name == PLACEHOLDER_CLASS_NAME for name in classes], bool)
    return np.flatnonzero(is_unnamed[labels.class_id] & (labels.score < 1))


def _make_detections(*xyxy: np.ndarray) -> Detections:
    return Detections.from_arrays(xyxy, [0] * len(xyxy))


def find_matching_label(record: ImageRecord, xyxy: np.ndarray) -> int | None:
    """Return the index of the non-ignored label with the highest IoU, or None below the match threshold."""
    labels = record.objects.non_ignored
    ious = box_iou(xyxy[None], labels.xyxy)[0]
    return int(ious.argmax()) if ious.max(initial=0) >= MATCH_IOU_THRESHOLD else None
