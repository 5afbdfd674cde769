"""The run in FiftyOne's model evaluation panel, built from the same matches as the report.

FiftyOne's `evaluate_detections` would match again, at 3 ms per object and far more in a crowded image.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from sortline.browse.documents import GROUND_TRUTH_FIELD, PREDICTIONS_FIELD, Document
from sortline.browse.fields import get_label_documents, load_sample_documents
from sortline.evaluation.matching import MATCH_IOU_THRESHOLD, TRUE_POSITIVE, MatchResult
from sortline.ops.boxes import box_iou

EVAL_KEY = "test"
MATCH_ID_ATTRIBUTE, MATCH_IOU_ATTRIBUTE = f"{EVAL_KEY}_id", f"{EVAL_KEY}_iou"
MATCH_OUTCOMES = ("tp", "fp", "fn")


def mark_matches(
    labels: Sequence[Document], detections: Sequence[Document], match_result: MatchResult
) -> None:
    """Set the attributes on `labels` and `detections` that FiftyOne's own evaluation would set."""
    for rows, outcome in ((labels, "fn"), (detections, "fp")):
        for row in rows:
            row.update({EVAL_KEY: outcome, MATCH_ID_ATTRIBUTE: ""})
    ious = box_iou(match_result.detections.xyxy, match_result.labels.xyxy)
    for index, label_index in enumerate(match_result.matched_indices.tolist()):
        if label_index < 0:
            continue
        for row, other in (
            (labels[label_index], detections[index]),
            (detections[index], labels[label_index]),
        ):
            row.update(
                {MATCH_ID_ATTRIBUTE: str(other["_id"]), MATCH_IOU_ATTRIBUTE: float(ious[index, label_index])}
            )
            if match_result.detection_kinds[index] == TRUE_POSITIVE:
                row[EVAL_KEY] = "tp"


def register_evaluation_run(test_view: Any) -> None:
    """Register the evaluation run for `test_view`, whose samples `mark_matches` has processed."""
    from fiftyone.utils.eval.coco import COCOEvaluationConfig

    # Class-agnostic matching reveals classification errors, and is what the report uses.
    method = COCOEvaluationConfig(
        PREDICTIONS_FIELD, GROUND_TRUTH_FIELD, iou=MATCH_IOU_THRESHOLD, classwise=False
    ).build()
    method.register_run(test_view, EVAL_KEY)
    method.register_samples(test_view, EVAL_KEY)
    matches: list[tuple[object, ...]] = []
    counts_by_sample = {}
    for sample in load_sample_documents(test_view):
        labels, detections = (
            get_label_documents(sample, GROUND_TRUTH_FIELD),
            get_label_documents(sample, PREDICTIONS_FIELD),
        )
        matches += _iter_match_rows(labels, detections)
        outcomes = [detection[EVAL_KEY] for detection in detections] + [
            "fn" for label in labels if label[EVAL_KEY] == "fn"
        ]
        counts_by_sample[str(sample["_id"])] = Counter(outcomes)
    for outcome in MATCH_OUTCOMES:
        counts = {
            sample_id: outcome_counts[outcome] for sample_id, outcome_counts in counts_by_sample.items()
        }
        test_view.set_values(f"{EVAL_KEY}_{outcome}", counts, key_field="id", validate=False)
    method.save_run_results(test_view, EVAL_KEY, method.generate_results(test_view, matches, EVAL_KEY))
    method.add_fields_to_sidebar_group(
        test_view, EVAL_KEY, omit_fields=(PREDICTIONS_FIELD, GROUND_TRUTH_FIELD)
    )


def _iter_match_rows(
    labels: Sequence[Document], detections: Sequence[Document]
) -> Iterator[tuple[object, ...]]:
    """Yield FiftyOne's match rows: (true class, predicted class, IoU, confidence, label ID, detection ID)."""
    classes = {str(label["_id"]): label["label"] for label in labels}
    for detection in detections:
        names = classes.get(detection[MATCH_ID_ATTRIBUTE]), detection["label"]
        yield (
            *names,
            detection.get(MATCH_IOU_ATTRIBUTE),
            detection["confidence"],
            detection[MATCH_ID_ATTRIBUTE] or None,
            str(detection["_id"]),
        )
    for label in labels:
        if not label[MATCH_ID_ATTRIBUTE]:
            yield label["label"], None, None, None, str(label["_id"]), None
