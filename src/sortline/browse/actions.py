"""Dataset changes behind the App's buttons. `saving.EditSaver` then writes them to the project."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from bson import ObjectId

from sortline.browse import views
from sortline.browse.documents import (
    GROUND_TRUTH_FIELD,
    IGNORED_FIELD,
    Document,
    build_detections_field,
    build_label_document,
)
from sortline.browse.fields import (
    APPROVED_SPLIT,
    ERRORS_FIELD,
    GROUPS_FIELD,
    SUGGESTED_SPLIT,
    get_bounding_box,
    get_label_documents,
    get_label_list_path,
    load_sample_documents,
)
from sortline.data.qc.tags import ANOMALIES_FIELD, RESOLVED_IOU_THRESHOLD, RESOLVED_TAG, SUSPECTS_FIELD
from sortline.ops.boxes import box_iou
from sortline.structures.class_names import normalize_name

# Subtracted from a labeled group's severity. It exceeds any rank, so the next unlabeled group sorts first.
LABELED_SEVERITY_OFFSET = 1e7


def resolve_cases(dataset: Any, field: str, case_ids: Collection[str], accept: bool) -> None:
    """Mark the cases of `field` as resolved, which hides them. If `accept`, also apply their corrections."""
    # An error on a test image is often a suspect label too, and one decision resolves both.
    related_fields = [ERRORS_FIELD, SUSPECTS_FIELD] if field in (ERRORS_FIELD, SUSPECTS_FIELD) else [field]
    with _edit_samples(
        dataset, _select_samples_with_cases(dataset, field, case_ids), [GROUND_TRUTH_FIELD, *related_fields]
    ) as samples:
        for sample, case in _find_cases(samples, field, case_ids):
            if accept and RESOLVED_TAG not in case["tags"]:
                _apply_correction(sample, case, json.loads(case["case"])["answer"])
            related_cases = [
                other
                for name in related_fields
                if name != field
                for other in get_label_documents(sample, name)
            ]
            for resolved_case in [case, *(other for other in related_cases if _is_same_object(case, other))]:
                resolved_case["tags"] = sorted({*resolved_case["tags"], RESOLVED_TAG})
    views.reload_crop_views(dataset, related_fields)


def label_grouped_items(
    dataset: Any, case_ids: Collection[str], class_name: str | None, apply_to_groups: bool
) -> None:
    """Assign `class_name` to proposed items, or delete them if it is None.

    `apply_to_groups` includes the other items of their clusters, except those that were labeled individually.
    """
    if apply_to_groups:
        boxes = [
            box
            for sample in _load_samples_with_cases(dataset, GROUPS_FIELD, case_ids)
            for box in get_label_documents(sample, GROUPS_FIELD)
        ]
        group_names = {box["kind"] for box in boxes if str(box["_id"]) in case_ids}
        group_view = dataset.match({f"{get_label_list_path(GROUPS_FIELD)}.kind": {"$in": list(group_names)}})
        group_boxes = [
            box
            for sample in load_sample_documents(group_view)
            for box in get_label_documents(sample, GROUPS_FIELD)
        ]
        case_ids = {
            *case_ids,
            *(str(box["_id"]) for box in group_boxes if box["kind"] in group_names and not box.get("alone")),
        }
    class_name = class_name and _get_or_create_class(dataset, class_name)
    with _edit_samples(
        dataset,
        _select_samples_with_cases(dataset, GROUPS_FIELD, case_ids),
        [GROUND_TRUTH_FIELD, GROUPS_FIELD],
    ) as samples:
        for sample, case in _find_cases(samples, GROUPS_FIELD, case_ids):
            _apply_correction(sample, case, {"label": class_name} if class_name else None)
            case["label"] = f"{case['kind']}: {class_name}"
            case["alone"] = not apply_to_groups
            if apply_to_groups:
                case["severity"] -= LABELED_SEVERITY_OFFSET
            case["tags"] += [] if class_name else [RESOLVED_TAG]
    views.reload_crop_views(dataset, [GROUPS_FIELD])


def label_anomalous_items(dataset: Any, case_ids: Collection[str], class_name: str) -> None:
    """Assign `class_name` to anomalous items, adding a label where there is none, and resolve them."""
    class_name = _get_or_create_class(dataset, class_name)
    with _edit_samples(
        dataset,
        _select_samples_with_cases(dataset, ANOMALIES_FIELD, case_ids),
        [GROUND_TRUTH_FIELD, ANOMALIES_FIELD],
    ) as samples:
        for sample, case in _find_cases(samples, ANOMALIES_FIELD, case_ids):
            if RESOLVED_TAG not in case["tags"]:
                _apply_correction(sample, case, json.loads(case["case"])["answer"] | {"label": class_name})
                case["tags"].append(RESOLVED_TAG)
    views.reload_crop_views(dataset, [ANOMALIES_FIELD])


def _get_or_create_class(dataset: Any, requested_name: str) -> str:
    """Return the class that matches `requested_name`, adding it to the Annotate tab if it is new."""
    canonical_names = {normalize_name(name): name for name in dataset.default_classes}
    name: str = canonical_names.setdefault(normalize_name(requested_name), " ".join(requested_name.split()))
    views.set_annotation_classes(dataset, list(canonical_names.values()))
    return name


def approve_samples(dataset: Any, sample_ids: Collection[str]) -> int:
    """Mark the labels of `sample_ids` as reviewed, and return how many samples were model-labeled."""
    pending_view = dataset.select(list(sample_ids)).match({"model_labelled": True})
    with _edit_samples(
        dataset, pending_view, [GROUND_TRUTH_FIELD, IGNORED_FIELD, "split", "model_labelled"]
    ) as samples:
        for sample in samples:
            for label in (
                *get_label_documents(sample, GROUND_TRUTH_FIELD),
                *get_label_documents(sample, IGNORED_FIELD),
            ):
                label.pop("confidence", None)
            sample["model_labelled"] = False
            if sample["split"] == SUGGESTED_SPLIT:
                sample["split"] = APPROVED_SPLIT
    return len(samples)


def propagate_crop_tags(dataset: Any) -> None:
    """Copy tags from crops to their images. FiftyOne stores them only in its temporary patches dataset."""
    added: dict[str, set[str]] = defaultdict(set)
    removed: dict[str, set[str]] = defaultdict(set)
    for name in filter(dataset.has_saved_view, views.CROP_VIEWS.values()):
        modified_crops = dataset.load_saved_view(name).match(
            {"$expr": {"$gt": ["$last_modified_at", "$created_at"]}}
        )
        for sample_id, tags in zip(*modified_crops.values(["sample_id", "tags"]), strict=True):
            image_tags = set(dataset.select(sample_id).values("tags")[0])
            added[sample_id] |= set(tags) - image_tags
            removed[sample_id] |= image_tags - set(tags)
    with _edit_samples(dataset, dataset.select(list(added)), ["tags"]) as samples:
        for sample in samples:
            sample_id = str(sample["_id"])
            sample["tags"] = sorted({*sample["tags"], *added[sample_id]} - removed[sample_id])
    views.reload_crop_views(dataset)


def _select_samples_with_cases(dataset: Any, field: str, case_ids: Collection[str]) -> Any:
    return dataset.match(
        {f"{get_label_list_path(field)}._id": {"$in": [ObjectId(case_id) for case_id in case_ids]}}
    )


def _load_samples_with_cases(dataset: Any, field: str, case_ids: Collection[str]) -> list[Document]:
    return load_sample_documents(_select_samples_with_cases(dataset, field, case_ids))


@contextmanager
def _edit_samples(dataset: Any, view: Any, fields: list[str]) -> Iterator[list[Document]]:
    """Yield the samples of `view` as documents, and write their `fields` back on exit."""
    samples = load_sample_documents(view)
    yield samples
    for field in fields if samples else ():
        values = {str(sample["_id"]): sample.get(field) for sample in samples}
        dataset.set_values(field, values, key_field="id", validate=False, expand_schema=False)


def _find_cases(
    samples: list[Document], field: str, case_ids: Collection[str]
) -> list[tuple[Document, Document]]:
    return [
        (sample, case)
        for sample in samples
        for case in get_label_documents(sample, field)
        if str(case["_id"]) in case_ids
    ]


def _apply_correction(sample: Document, case: Document, correction: Document | None) -> None:
    """Update, remove or add the label that `case` refers to. A `correction` of None removes it."""
    labels = get_label_documents(sample, GROUND_TRUTH_FIELD)
    label_id = json.loads(case["case"])["label"]
    if correction is None:
        labels = [label for label in labels if str(label["_id"]) != label_id]
    elif label_id:
        labels = [label | correction if str(label["_id"]) == label_id else label for label in labels]
    else:
        labels.append(build_label_document("Detection", **correction))
    sample[GROUND_TRUTH_FIELD] = build_detections_field(labels)


def _is_same_object(first: Document, second: Document) -> bool:
    xywh = np.array([get_bounding_box(first), get_bounding_box(second)])
    xyxy = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])
    return bool(box_iou(xyxy[:1], xyxy[1:])[0, 0] >= RESOLVED_IOU_THRESHOLD)
