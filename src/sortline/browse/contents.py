"""Loading of the project's current state. The pipeline may be running, so any output may be missing."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from sortline.data.loading.image_stats import ImageStats
from sortline.data.loading.loader import LoadOptions, load_source, require_labels
from sortline.data.loading.stats_cache import open_stats_cache
from sortline.data.parquet import read_dataset
from sortline.data.qc.agreement import AnnotatorAgreement
from sortline.data.qc.corrections import apply_corrections
from sortline.data.qc.edit_sources import ExternalCorrectionsSource, read_edit_files
from sortline.data.qc.edits import (
    LabelEdit,
    apply_edits,
    compute_labels_digest,
    parse_edits,
    remap_edit_classes,
)
from sortline.data.qc.review_queue import compute_unresolved_agreement
from sortline.data.qc.tags import (
    ANOMALIES_FIELD,
    DISAGREEMENTS_FIELD,
    ResolvedBoxes,
    list_excluded_images,
    list_resolved_boxes,
    read_tag_file,
)
from sortline.evaluation.anomalies import AnomalousItem
from sortline.evaluation.suspects import SuspectLabelRow, filter_unresolved_suspects
from sortline.inference.postprocessing import DecisionThresholds
from sortline.io.files import compute_sha256, path_exists, read_json
from sortline.io.source import DataSource
from sortline.pipeline import paths
from sortline.pipeline.fingerprints import compute_code_fingerprint
from sortline.pipeline.queues import list_queue_directories
from sortline.pipeline.workspace import Workspace
from sortline.structures.class_names import normalize_name
from sortline.structures.dataset import Dataset
from sortline.structures.detections import Detections

STAGE_OUTPUT_PATHS = (
    paths.REVIEW_LIST,
    paths.INGESTED_DATASET,
    paths.VALIDATED_DATASET,
    paths.SPLIT_DATASET,
    paths.DETECTIONS,
    paths.THRESHOLDS,
    paths.EVALUATION_RESULTS,
    paths.SCENE_TABLE,
)


@dataclass
class ProjectContents:
    """The data that the App displays. All datasets have the same classes, except `synthetic_scenes`."""

    dataset: Dataset  # all images with their newest labels, including unlabeled and excluded ones
    corrected_paths: set[str]  # images whose labels differ from the source's
    external_corrections: dict[str, str]  # `compute_labels_digest` of each external correction, by path
    suggestion_queues: list[Dataset]  # suggested frames pending approval
    predictions_by_hash: dict[str, Detections] = field(default_factory=dict)  # at the deployed thresholds
    suspects: list[SuspectLabelRow] = field(default_factory=list)
    anomalous_items: list[AnomalousItem] = field(default_factory=list)
    agreement: AnnotatorAgreement | None = None
    synthetic_scenes: Dataset | None = None


def compute_contents_fingerprint(workspace: Workspace) -> str:
    """Compute a hash that changes whenever the result of `load_project_contents` may change."""
    params = workspace.params
    source = workspace.source.location.resolve()
    directories = [workspace.resolve_path(params.qc.corrections), *list_queue_directories(workspace)]
    directories += [] if path_exists(workspace / paths.INGESTED_DATASET) else [source]
    parts = [compute_code_fingerprint("browse.samples"), str(source), repr(params.ingest), repr(params.qc)]
    parts += [
        compute_sha256(_read_if_exists(Path.read_bytes, workspace / path) or b"")
        for path in STAGE_OUTPUT_PATHS
    ]
    tags = read_tag_file(workspace / paths.TAGS).tags
    parts += [repr(list_resolved_boxes(tags)), repr(list_excluded_images(tags)), str(workspace.root)]
    for directory in filter(path_exists, directories):
        parts += [entry.path + entry.stat_signature for entry in DataSource(directory).list_entries()]
    return compute_sha256("\n".join(parts).encode())


def _read_if_exists[T](read: Callable[[Path], T], path: Path) -> T | None:
    with suppress(FileNotFoundError):
        return read(path)
    return None


def load_project_contents(workspace: Workspace) -> ProjectContents:
    params = workspace.params
    options = LoadOptions.from_ingest_params(params.ingest)
    edits_directory = workspace.source.approved_source.directory
    edits = parse_edits(read_edit_files(edits_directory), edits_directory)
    with open_stats_cache(workspace.state_directory) as stats_by_hash:
        source_dataset = _load_source_labels(workspace, stats_by_hash)
        corrections_source = ExternalCorrectionsSource(workspace.resolve_path(params.qc.corrections))
        result = load_source(corrections_source, options, None, stats_by_hash, source_dataset)
        dataset, corrected_paths, _ = apply_corrections(source_dataset, result, stats_by_hash)
        external_corrections = {
            record.path: compute_labels_digest(record.objects, dataset.classes)
            for record in dataset
            if record.path in corrected_paths
        }
        dataset, edit_issues = apply_edits(dataset, edits, corrected_paths, options, stats_by_hash)
        corrected_paths |= {issue.image_path for issue in edit_issues}
        dataset, queues = _load_suggestion_queues(workspace, dataset, edits, stats_by_hash)
        dataset = _apply_splits_and_qc_fixes(workspace, dataset, corrected_paths)
        contents = ProjectContents(dataset, corrected_paths, external_corrections, queues)
        contents.agreement = _load_unresolved_agreement(workspace, contents, source_dataset, stats_by_hash)
    _add_model_results(workspace, contents)
    scene_source = DataSource(workspace / paths.SCENES)
    contents.synthetic_scenes = _read_if_exists(
        lambda path: read_dataset(path, scene_source), workspace / paths.SCENE_TABLE
    )
    return contents


def _load_source_labels(workspace: Workspace, stats_by_hash: dict[str, ImageStats]) -> Dataset:
    ingested = _read_if_exists(workspace.load_dataset, paths.INGESTED_DATASET)
    if ingested is not None:
        return ingested
    result = load_source(
        workspace.source, LoadOptions.from_ingest_params(workspace.params.ingest), None, stats_by_hash
    )
    require_labels(result)
    return result.dataset


def _load_suggestion_queues(
    workspace: Workspace, dataset: Dataset, edits: dict[str, LabelEdit], stats_by_hash: dict[str, ImageStats]
) -> tuple[Dataset, list[Dataset]]:
    """Return `dataset` with the suggested frames' new classes, and the frames that it does not contain."""
    options = LoadOptions.from_ingest_params(workspace.params.ingest)
    seen_hashes = {record.sha256 for record in dataset}
    classes = dataset.classes
    queues = []
    for directory in list_queue_directories(workspace):
        queue = load_source(DataSource(directory), LoadOptions(), None, stats_by_hash).dataset
        frames = {record.sha256: record for record in queue if record.sha256 not in seen_hashes}
        seen_hashes |= frames.keys()
        latest_edits = [
            edits.get(sha256, LabelEdit(record, queue.classes)) for sha256, record in frames.items()
        ]
        classes, labels_by_hash = remap_edit_classes(latest_edits, classes, options)
        records = [
            replace(record, objects=labels_by_hash[sha256], is_labeled=True)
            for sha256, record in frames.items()
        ]
        queues.append(queue.with_images(records))
    # New classes are appended, so existing class IDs stay valid.
    return replace(dataset, classes=classes), [replace(queue, classes=classes) for queue in queues]


def _apply_splits_and_qc_fixes(workspace: Workspace, dataset: Dataset, corrected_paths: set[str]) -> Dataset:
    """Set each record's split, and apply the fixes that QC made to the source's labels."""
    empty = dataset.with_images([])
    validated_dataset = (
        _read_if_exists(workspace.load_dataset, paths.VALIDATED_DATASET) or empty
    ).with_classes(dataset.classes)
    fixed_labels = {
        (record.sha256, record.path, record.label_file): record.objects for record in validated_dataset
    }
    split_dataset = _read_if_exists(workspace.load_dataset, paths.SPLIT_DATASET) or empty
    splits = {(record.sha256, record.path): record.split for record in split_dataset}
    records = []
    for record in dataset:
        labels = record.objects
        if record.path not in corrected_paths:
            labels = fixed_labels.get((record.sha256, record.path, record.label_file), labels)
        records.append(replace(record, objects=labels, split=splits.get((record.sha256, record.path), "")))
    return dataset.with_images(records)


def _load_unresolved_agreement(
    workspace: Workspace,
    contents: ProjectContents,
    source_dataset: Dataset,
    stats_by_hash: dict[str, ImageStats],
) -> AnnotatorAgreement | None:
    params = workspace.params
    review = _read_if_exists(read_json, workspace / paths.REVIEW_LIST) or {}
    second_labels_path = params.qc.second_labels or review.get("second_folder")
    if not second_labels_path:
        return None
    source = DataSource(workspace.resolve_path(second_labels_path))
    second_dataset = load_source(
        source, LoadOptions.from_ingest_params(params.ingest), None, stats_by_hash, source_dataset
    ).dataset
    tags = read_tag_file(workspace / paths.TAGS).tags
    resolved_keys = {*contents.external_corrections, *list_excluded_images(tags)}
    records = [record for record in contents.dataset if not resolved_keys & {record.path, record.sha256}]
    resolved_boxes = ResolvedBoxes(list_resolved_boxes(tags), DISAGREEMENTS_FIELD)
    return compute_unresolved_agreement(
        contents.dataset.with_images(records),
        second_dataset,
        resolved_boxes,
        params.qc.directed_angles,
        params.qc.reconcile_degrees,
    )


def _add_model_results(workspace: Workspace, contents: ProjectContents) -> None:
    with suppress(FileNotFoundError):  # outputs are missing before the first training and during one
        predictions = workspace.load_dataset(paths.DETECTIONS)
        thresholds = DecisionThresholds.from_dict(read_json(workspace / paths.THRESHOLDS))
        results = read_json(workspace / paths.EVALUATION_RESULTS)
        classes = contents.dataset.classes
        classes += [
            name for name in predictions.classes if normalize_name(name) not in map(normalize_name, classes)
        ]
        contents.predictions_by_hash = {
            record.sha256: thresholds.apply(record.objects).remap_classes(predictions.classes, classes)
            for record in predictions
        }
        resolved_boxes = list_resolved_boxes(read_tag_file(workspace / paths.TAGS).tags)
        contents.suspects = filter_unresolved_suspects(results["suspects"], contents.dataset, resolved_boxes)
        contents.anomalous_items = ResolvedBoxes(resolved_boxes, ANOMALIES_FIELD).filter_unresolved(
            results.get("unusual", []), contents.dataset
        )
