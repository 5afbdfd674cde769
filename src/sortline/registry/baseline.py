"""Baselines for the promotion gate: a current or former champion, with its labels and settings."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sortline.data.parquet import read_dataset
from sortline.evaluation.settings import EvaluateParams
from sortline.io.files import check_format_version, path_exists, read_json
from sortline.registry.client import IMPORTED_FROM_TAG
from sortline.registry.gate_checks import GateConfig
from sortline.registry.history import DETECTOR_FILENAME, LABELS_FILENAME, SETTINGS_FILENAME, TAGS_FILENAME
from sortline.registry.performance import ModelEvaluator, create_evaluators
from sortline.registry.runs import RUN_FORMAT
from sortline.structures.class_names import normalize_name
from sortline.structures.dataset import Dataset


@dataclass(frozen=True)
class GateDatasets:
    """The project's current images and labels."""

    dataset: Dataset  # the challenger's train, val and test splits
    ingested_dataset: Dataset  # every readable image, including those that QC excluded
    corrected_paths: Collection[str] = ()  # images whose labels a user has reviewed
    excluded_paths: Collection[str] = ()  # images that a user has tagged as excluded


@dataclass(frozen=True)
class BaselineModel:
    name: str
    model_file: Path
    evaluators: dict[str, ModelEvaluator]
    labels: Dataset | None  # at training or import time, with the current class names
    is_imported: bool  # if so, it is assumed not to be trained on `labels`
    renamed_classes: dict[str, str]  # old class name to current name
    merged_classes: dict[str, str]  # current class name to the broader class that it was split from
    changed_settings: list[str]  # changed `evaluate` settings, which the ONNX file embeds

    def get_evaluator(self, runtime: str) -> ModelEvaluator:
        """Return the evaluator for `runtime`, falling back to full precision as the line does."""
        return self.evaluators.get(runtime) or next(iter(self.evaluators.values()))


def load_baseline(directory: Path, name: str, datasets: GateDatasets, config: GateConfig) -> BaselineModel:
    tags, settings = (
        _read_optional_json(directory / TAGS_FILENAME),
        _read_optional_json(directory / SETTINGS_FILENAME),
    )
    check_format_version(tags.get("format", RUN_FORMAT), RUN_FORMAT, name)
    evaluators = create_evaluators(directory / DETECTOR_FILENAME)
    labels = (
        read_dataset(directory / LABELS_FILENAME, datasets.dataset.source)
        if path_exists(directory / LABELS_FILENAME)
        else None
    )
    classes = [
        *next(iter(evaluators.values())).detector.classes,
        *(labels.classes if labels is not None else ()),
    ]
    renamed, merged = resolve_class_renames(
        classes, settings.get("ingest", {}).get("rename", {}), config.ingest.rename
    )
    for evaluator in evaluators.values():
        evaluator.renamed_classes = renamed
    if labels is not None:
        ignored = {normalize_name(name) for name in config.ingest.ignore}
        names = [renamed.get(name, name) for name in labels.classes]
        retained_names = {normalize_name(name): name for name in names if normalize_name(name) not in ignored}
        labels = replace(labels, classes=names).with_classes(list(retained_names.values()))
    changed_settings = _find_changed_settings(settings.get("evaluate", {}), config.evaluate)
    return BaselineModel(
        name,
        directory / DETECTOR_FILENAME,
        evaluators,
        labels,
        IMPORTED_FROM_TAG in tags,
        renamed,
        merged,
        changed_settings,
    )


def _read_optional_json(file: Path) -> Any:
    return read_json(file) if path_exists(file) else {}


def resolve_class_renames(
    classes: Sequence[str], old_renames: Mapping[str, str], new_renames: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """Return `BaselineModel.renamed_classes` and `BaselineModel.merged_classes`.

    `classes` were named under the `ingest.rename` mapping `old_renames`, which is now `new_renames`.
    """
    new_names = {normalize_name(source_name): name for source_name, name in new_renames.items()}
    renamed: dict[str, str] = {}
    merged: dict[str, str] = {}
    for name in classes:
        source_names = [
            source_name
            for source_name, old_name in old_renames.items()
            if normalize_name(old_name) == normalize_name(name)
        ]
        # The source may also use `name` itself, unless `name` was renamed to something else.
        if not source_names or (
            normalize_name(name) in new_names and normalize_name(name) not in map(normalize_name, old_renames)
        ):
            source_names.append(name)
        current_names = {
            new_names.get(normalize_name(source_name), source_name) for source_name in source_names
        }
        if len(set(map(normalize_name, current_names))) > 1:
            merged |= dict.fromkeys(current_names, name)
        elif normalize_name(min(current_names)) != normalize_name(name):
            renamed[name] = min(current_names)
    return renamed, merged


def _find_changed_settings(stored: Mapping[str, Any], params: EvaluateParams) -> list[str]:
    old_values = EvaluateParams().model_dump(mode="json") | dict(stored)
    current_values = params.model_dump(mode="json", exclude={"resamples"})
    return [f"evaluate.{key}" for key, value in current_values.items() if old_values[key] != value]


def exclude_training_images(test_set: Dataset, model_dataset: Dataset | None) -> Dataset:
    """Remove from `test_set` each near-duplicate group with an image in a non-test split of `model_dataset`.

    Images are matched by SHA-256. If `model_dataset` is None, nothing is removed.
    """
    training_hashes = (
        {record.sha256 for record in model_dataset if record.split != "test"}
        if model_dataset is not None
        else ()
    )
    leaked_groups = {record.group for record in test_set if record.sha256 in training_hashes}
    return test_set.with_images([record for record in test_set if record.group not in leaked_groups])


def filter_existing_images(stored: Dataset, current: Dataset) -> Dataset:
    """Keep the records of `stored` that are in `current`, matched by SHA-256, under their current paths."""
    path_by_sha256 = {record.sha256: record.path for record in current}
    return stored.with_images(
        [
            replace(record, path=path_by_sha256[record.sha256])
            for record in stored
            if record.sha256 in path_by_sha256
        ]
    )


def build_reference_set(baseline: BaselineModel, datasets: GateDatasets) -> Dataset | None:
    """Return `baseline`'s test set with its stored labels and any later corrections, or None without labels.

    A mislabeled batch or a changed class list corrupts the current test labels, but not these.
    """
    if baseline.labels is None:
        return None
    stored = exclude_training_images(
        filter_existing_images(baseline.labels.select_split("test"), datasets.ingested_dataset),
        datasets.dataset,
    )
    current_names = [baseline.merged_classes.get(name, name) for name in datasets.dataset.classes]
    classes = list({normalize_name(name): name for name in (*stored.classes, *current_names)}.values())
    corrections = {
        record.sha256: record.objects.remap_classes(current_names, classes)
        for record in datasets.dataset
        if record.path in datasets.corrected_paths
    }
    records = [
        replace(record, objects=corrections.get(record.sha256, record.objects))
        for record in stored
        if record.path not in datasets.excluded_paths
    ]
    return Dataset(stored.source, classes, records)
