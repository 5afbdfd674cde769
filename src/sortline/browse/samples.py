"""Incremental update of the FiftyOne dataset. Samples, views and fields that are still valid are kept."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import fiftyone as fo
from fiftyone import ViewField as F

from sortline.browse import cases, documents, fields, panel, views
from sortline.browse.contents import ProjectContents
from sortline.browse.documents import (
    AXES_FIELD,
    GROUND_TRUTH_FIELD,
    IGNORED_FIELD,
    PREDICTIONS_FIELD,
    Document,
)
from sortline.data.qc import edit_sources
from sortline.data.qc.tags import ANOMALIES_FIELD, DISAGREEMENTS_FIELD, SUSPECTS_FIELD
from sortline.errors import SortlineError
from sortline.evaluation.matching import match_detections
from sortline.io import images
from sortline.io.files import path_exists, write_bytes
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.system.progress import track_progress

logger = logging.getLogger(__name__)

SAMPLE_BATCH_SIZE = 200
BROWSER_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".webp", ".bmp")
SAMPLE_FIELDS = {
    "image": fo.StringField,
    "sha256": fo.StringField,
    "split": fo.StringField,
    "errors": fo.IntField,
    "doubt": fo.FloatField,
    "model_labelled": fo.BooleanField,
    fields.METADATA_FIELD: fo.DictField,
}
LABEL_ATTRIBUTES = {"outcome": fo.StringField, "angle": fo.FloatField}
CASE_ATTRIBUTES = {
    "kind": fo.StringField,
    "severity": fo.FloatField,
    "miss": fo.BooleanField,
    "false_alarm": fo.BooleanField,
}


@dataclass(frozen=True)
class SampleData:
    record: ImageRecord
    filepath: str  # the file that the browser loads
    field_values: Document  # by field name


def update_dataset(dataset: Any, contents: ProjectContents, state_directory: Path) -> None:
    """Synchronize the FiftyOne `dataset` with `contents`. Previews are cached in `state_directory`."""
    if dataset.has_evaluation(panel.EVAL_KEY):
        dataset.delete_evaluation(panel.EVAL_KEY)
    _declare_fields(dataset)
    keys = zip(*dataset.values(["filepath", "image", "sha256"]), strict=True)
    stale_keys_by_id = dict(zip(dataset.values("id"), keys, strict=True))
    ids_by_key = {key: sample_id for sample_id, key in stale_keys_by_id.items()}
    image_count = sum(len(part) for part in (contents.dataset, *contents.suggestion_queues))
    all_sample_data = track_progress(
        _iter_sample_data(contents, state_directory), "Adding photos", image_count
    )
    for batch in batched(all_sample_data, SAMPLE_BATCH_SIZE, strict=False):
        ids = _get_or_create_sample_ids(dataset, batch, ids_by_key)
        for name in batch[0].field_values:
            values = {
                sample_id: sample_data.field_values[name]
                for sample_id, sample_data in zip(ids, batch, strict=True)
                if sample_id in stale_keys_by_id
                or sample_data.field_values[name] is not None  # a new sample's fields are None
            }
            dataset.set_values(name, values, key_field="id", validate=False, expand_schema=False)
        for sample_id in ids:
            stale_keys_by_id.pop(sample_id, None)
    dataset.delete_samples(list(stale_keys_by_id))
    test_view = dataset.match(F("split") == "test").exists(PREDICTIONS_FIELD)
    if len(test_view):
        panel.register_evaluation_run(test_view)
    views.configure_app(dataset, contents.dataset.classes)


def _declare_fields(dataset: Any) -> None:
    dataset.media_type = "image"
    for name, field_type in SAMPLE_FIELDS.items():
        dataset.add_sample_field(name, field_type)
    dataset.add_sample_field(AXES_FIELD, fo.EmbeddedDocumentField, embedded_doc_type=fo.Polylines)
    dataset.add_sample_field(fields.HEATMAP_FIELD, fo.EmbeddedDocumentField, embedded_doc_type=fo.Heatmap)
    for name in fields.BOX_FIELDS:
        is_crop = name in fields.CASE_FIELDS
        label_type = fo.Polylines if is_crop else fo.Detections
        if dataset.has_field(name) and dataset.get_field(name).document_type is not label_type:
            dataset.delete_sample_field(name)  # created with another type by an earlier release
        dataset.add_sample_field(name, fo.EmbeddedDocumentField, embedded_doc_type=label_type)
        for attribute, field_type in (CASE_ATTRIBUTES if is_crop else LABEL_ATTRIBUTES).items():
            dataset.add_sample_field(f"{fields.get_label_list_path(name)}.{attribute}", field_type)
    dataset.add_sample_field(f"{fields.get_label_list_path(PREDICTIONS_FIELD)}.anomaly_score", fo.FloatField)


def _get_or_create_sample_ids(
    dataset: Any, batch: Sequence[SampleData], ids_by_key: dict[tuple[str, ...], str]
) -> list[str]:
    """Add the samples missing from `ids_by_key`. The others keep their IDs, which saved views may use."""
    keys = [
        (sample_data.filepath, sample_data.record.path, sample_data.record.sha256) for sample_data in batch
    ]
    new_samples = {
        key: fo.Sample(
            sample_data.filepath,
            metadata=fo.ImageMetadata(width=sample_data.record.width, height=sample_data.record.height),
            image=sample_data.record.path,
            sha256=sample_data.record.sha256,
        )
        for key, sample_data in zip(keys, batch, strict=True)
        if key not in ids_by_key
    }
    ids_by_key.update(
        zip(new_samples, dataset.add_samples(list(new_samples.values()), progress=False), strict=True)
    )
    return [ids_by_key[key] for key in keys]


def _iter_sample_data(contents: ProjectContents, state_directory: Path) -> Iterator[SampleData]:
    cases_by_image = _build_cases_by_image(contents)
    parts = [
        (contents.dataset, ""),
        *((queue, fields.SUGGESTED_SPLIT) for queue in contents.suggestion_queues),
    ]
    parts += (
        [(contents.synthetic_scenes, fields.SYNTHETIC_SPLIT)] if contents.synthetic_scenes is not None else []
    )
    for dataset, split in parts:
        for record in dataset:
            try:
                filepath = _ensure_viewable_file(dataset, record, state_directory / "previews")
            except SortlineError as error:
                logger.warning(f"{record.path} is not shown: {error}")
                continue
            cases_by_field = cases_by_image[record.path, record.sha256]
            yield SampleData(
                record,
                filepath,
                _build_field_values(
                    contents, dataset, record, split or _get_split_name(record), cases_by_field
                ),
            )


def _get_split_name(record: ImageRecord) -> str:
    if record.split:
        return record.split
    if record.path.startswith(edit_sources.APPROVED_PATH_PREFIX):
        return fields.APPROVED_SPLIT
    return fields.UNUSED_SPLIT if record.is_labeled else fields.UNLABELED_SPLIT


def _build_cases_by_image(
    contents: ProjectContents,
) -> dict[tuple[str, str], dict[str, list[cases.ReviewCase]]]:
    """Return the review cases by (path, SHA-256), and then by field."""
    cases_by_image: dict[tuple[str, str], dict[str, list[cases.ReviewCase]]] = defaultdict(
        lambda: defaultdict(list)
    )
    dataset = contents.dataset
    records_by_path = {record.path: record for record in dataset}
    for suspect in contents.suspects:
        record = records_by_path[suspect["photo"]]
        case = cases.build_suspect_case(record, suspect, dataset.classes)
        cases_by_image[record.path, record.sha256][SUSPECTS_FIELD] += [case] if case else []
    for item in contents.anomalous_items:
        record = records_by_path[item["photo"]]
        cases_by_image[record.path, record.sha256][ANOMALIES_FIELD].append(
            cases.build_anomaly_case(record, item, dataset.classes)
        )
    if contents.agreement:
        for disagreement in contents.agreement.disagreements:
            case = cases.build_disagreement_case(disagreement, contents.agreement.classes)
            cases_by_image[disagreement.record.path, disagreement.record.sha256][DISAGREEMENTS_FIELD].append(
                case
            )
    for record, case in cases.build_group_cases([dataset, *contents.suggestion_queues]):
        cases_by_image[record.path, record.sha256][fields.GROUPS_FIELD].append(case)
    return cases_by_image


def _build_field_values(
    contents: ProjectContents,
    dataset: Dataset,
    record: ImageRecord,
    split: str,
    cases_by_field: dict[str, list[cases.ReviewCase]],
) -> Document:
    classes = dataset.classes
    labels = documents.to_detection_documents(record, record.objects.non_ignored, classes)
    ignored = documents.to_detection_documents(record, record.objects[record.objects.ignored], classes)
    predictions = None
    errors: list[cases.ReviewCase] = []
    if record.sha256 in contents.predictions_by_hash:
        match_result = match_detections(record.objects, contents.predictions_by_hash[record.sha256])
        detections = documents.to_detection_documents(record, match_result.detections, classes)
        for detection, kind, score in zip(
            detections, match_result.detection_kinds, match_result.detections.score, strict=True
        ):
            detection.update(outcome=kind, confidence=float(score))
        for label, kind in zip(labels, match_result.label_kinds, strict=True):
            label["outcome"] = kind
        if split == "test":
            panel.mark_matches(labels, detections, match_result)
        predictions = documents.build_detections_field(detections)
        errors = list(cases.build_error_cases(record, match_result, classes))
    cases_by_field = {**cases_by_field, fields.ERRORS_FIELD: errors if split == "test" else []}
    corrections = [case.correction for case in cases_by_field.get(DISAGREEMENTS_FIELD, []) if case.correction]
    polygons_json = documents.extract_polygons([*labels, *ignored, *corrections])
    anomalous_items = (
        [item for item in contents.anomalous_items if item["photo"] == record.path]
        if cases_by_field.get(ANOMALIES_FIELD)
        else []
    )
    return {
        "split": split,
        "errors": len(errors),
        "doubt": max((case.severity for case in cases_by_field.get(SUSPECTS_FIELD, [])), default=0.0),
        "model_labelled": record.is_model_labeled or split == fields.SUGGESTED_SPLIT,
        GROUND_TRUTH_FIELD: documents.build_detections_field(labels),
        IGNORED_FIELD: documents.build_detections_field(ignored),
        PREDICTIONS_FIELD: predictions,
        AXES_FIELD: documents.build_axes_field(record),
        fields.HEATMAP_FIELD: fo.Heatmap(map=documents.render_anomaly_heatmap(record, anomalous_items))
        if anomalous_items
        else None,
        **{
            name: documents.build_polylines_field(
                [_build_case_document(record, case, labels) for case in cases_by_field.get(name, [])]
            )
            for name in fields.CASE_FIELDS
        },
        fields.METADATA_FIELD: {
            "labels": documents.compute_content_digest(labels, ignored),
            "outlines": polygons_json,
            "split": split,
            "replaces": contents.external_corrections.get(record.path, ""),
            "queue": str(dataset.source.location) if split == fields.SUGGESTED_SPLIT else "",
        },
    }


def _build_case_document(record: ImageRecord, case: cases.ReviewCase, labels: Sequence[Document]) -> Document:
    details = {
        "box": documents.to_normalized_xywh(record, case.detections.xyxy[:1])[0],
        "label": "" if case.label_index is None else str(labels[case.label_index]["_id"]),
        "answer": case.correction,
    }
    return documents.build_label_document(
        "Polyline",
        label=case.caption,
        points=documents.build_crop_polylines(record, case.detections, case.aspect_ratio),
        closed=True,
        filled=False,
        kind=case.kind,
        severity=round(case.severity, 6),
        miss=bool(case.is_false_negative),
        false_alarm=case.is_false_positive,
        case=json.dumps(details),
    )


def _ensure_viewable_file(dataset: Dataset, record: ImageRecord, preview_directory: Path) -> str:
    """Return the image's path if all browsers decode it as Sortline does, or else a JPEG preview's."""
    source, path = dataset.source, record.path
    if isinstance(source, edit_sources.ProjectSource):
        source, path = source.resolve_path(path)
    is_upright_file = source.get_disk_path(path) == path and record.orientation == 1
    if is_upright_file and path.lower().endswith(BROWSER_IMAGE_SUFFIXES):
        return str((source.directory / path).resolve())
    preview_path = preview_directory / f"{record.sha256}.jpg"
    if not path_exists(preview_path):
        write_bytes(preview_path, images.encode_jpeg(dataset.load_image(record), 92))
    return str(preview_path.resolve())
