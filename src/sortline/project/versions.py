"""The `sortline registry` commands: list, promote, roll back, import, rebuild and clean."""

import hashlib
import json
import logging
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from sortline.data.loading.listing import hash_stable_files
from sortline.data.parquet import read_dataset, read_table, write_dataset
from sortline.errors import SortlineError
from sortline.inference.detector import OnnxDetector
from sortline.io.files import (
    check_format_version,
    compute_sha256,
    is_regular_file,
    path_exists,
    read_json,
    write_bytes,
)
from sortline.pipeline import paths
from sortline.pipeline.params import validate_params
from sortline.pipeline.registration import build_gate_config, load_gate_datasets, open_deployment
from sortline.pipeline.workspace import Workspace
from sortline.registry.baseline import filter_existing_images
from sortline.registry.client import CHAMPION_ALIAS, IMPORTED_FROM_TAG, ROLLED_BACK_TAG, SHA256_TAG
from sortline.registry.decision import PromotionDecision
from sortline.registry.deployment import Deployment
from sortline.registry.history import (
    DETECTOR_FILENAME,
    LABELS_FILENAME,
    SETTINGS_FILENAME,
    compute_file_sha256,
    format_current_time,
)
from sortline.registry.promotion import record_reference_labels
from sortline.registry.runs import RUN_FORMAT, finish_run, register_run, start_run
from sortline.report.banner import replace_banner
from sortline.structures.class_names import normalize_name
from sortline.structures.dataset import Dataset, ImageRecord

logger = logging.getLogger(__name__)

JSON_TAGS = ("map50", "map50_95", "reasons")


@dataclass(frozen=True)
class VersionInfo:
    version: int
    aliases: list[str]
    created_at: int  # Unix time in seconds
    tags: dict[str, str]

    @property
    def status(self) -> str | None:
        if ROLLED_BACK_TAG in self.tags:
            return "rolled back"
        return self.tags.get("verdict", "imported" if IMPORTED_FROM_TAG in self.tags else None)

    def to_json(self) -> dict[str, object]:
        tags = {name: json.loads(text) if name in JSON_TAGS else text for name, text in self.tags.items()}
        return {"version": self.version, "aliases": self.aliases, "created": self.created_at, **tags}


@contextmanager
def _open_read_only_deployment(workspace: Workspace) -> Iterator[Deployment]:
    """Open the deployment and log its inconsistencies without repairing them."""
    with open_deployment(workspace) as deployment:
        for inconsistency in deployment.find_inconsistencies():
            logger.warning(f"Warning: {inconsistency}")
        yield deployment


def list_versions(workspace: Workspace) -> list[VersionInfo]:
    with _open_read_only_deployment(workspace) as deployment:
        aliases = deployment.registry.get_aliases()
        return [
            VersionInfo(
                int(version.version),
                [
                    alias
                    for alias, version_number in aliases.items()
                    if version_number == int(version.version)
                ],
                version.creation_timestamp // 1000,
                dict(version.tags),
            )
            for version in deployment.registry.list_versions()
        ]


def resolve_model_file(workspace: Workspace, version_or_alias: str) -> Path:
    """Return the ONNX file of `version_or_alias`. In a clone, the champion needs only `dvc pull`."""
    with _open_read_only_deployment(workspace) as deployment:
        history, registry = deployment.history, deployment.registry
        sha256 = history.champion if version_or_alias == CHAMPION_ALIAS else None
        if sha256 and compute_file_sha256(history.get_model_directory(sha256) / DETECTOR_FILENAME) == sha256:
            return history.get_model_directory(sha256) / DETECTOR_FILENAME
        return registry.download_model(
            (sha256 and registry.find_version_by_sha256(sha256)) or registry.get_version(version_or_alias)
        )


def repair_deployment(workspace: Workspace) -> None:
    with open_deployment(workspace, write=True) as deployment:
        for conflict in deployment.repair():
            logger.warning(f"Warning: {conflict}")


def promote_version(workspace: Workspace, version_or_alias: str) -> int:
    with open_deployment(workspace, write=True) as deployment:
        version = deployment.registry.get_version(version_or_alias)
        deployment.promote_version(version, "promoted by hand", _compute_latest_model_sha256(workspace))
        return _refresh_decision(workspace, deployment, version)


def rollback_champion(workspace: Workspace) -> int:
    with open_deployment(workspace, write=True) as deployment:
        version = deployment.rollback(_compute_latest_model_sha256(workspace))
        return _refresh_decision(workspace, deployment, version)


def import_model(workspace: Workspace, model_file: Path) -> int:
    """Register and promote an Ultralytics `.pt` or a Sortline `.onnx` file. Return its version number."""
    if not is_regular_file(model_file):
        raise SortlineError(
            f"{model_file} does not exist. Give an Ultralytics .pt file or a Sortline .onnx file."
        )
    class_renames = workspace.params.ingest.rename
    with tempfile.TemporaryDirectory() as temporary_directory:
        onnx_file = Path(temporary_directory, model_file.name)
        if model_file.suffix.lower() == ".onnx":
            OnnxDetector(model_file)  # validate first, so that an error names the user's file
            onnx_file.write_bytes(model_file.read_bytes())
        else:
            from sortline.export.ultralytics_import import convert_ultralytics_to_onnx

            onnx_file.write_bytes(
                convert_ultralytics_to_onnx(model_file, workspace.params.export.opset, class_renames)
            )
        _require_common_classes(workspace, OnnxDetector(onnx_file).classes, model_file)
        sha256 = compute_sha256(onnx_file.read_bytes())
        with open_deployment(workspace, write=True) as deployment:
            registry = deployment.registry
            deployment.repair()  # first register the current champion, which a rollback returns to
            version = registry.find_version_by_sha256(sha256)
            if not version:
                run_id = start_run(registry, sha256, {IMPORTED_FROM_TAG: model_file.name})
                registry.client.log_dict(run_id, {"ingest": {"rename": class_renames}}, SETTINGS_FILENAME)
                finish_run(registry, run_id, onnx_file)
                version = register_run(registry, run_id)
            deployment.promote_version(version, "imported", _compute_latest_model_sha256(workspace))
            version_number = _refresh_decision(workspace, deployment, version)
            try:
                record_reference_labels(
                    deployment, load_gate_datasets(workspace), build_gate_config(workspace)
                )
            except OSError, SortlineError:
                logger.warning(
                    "The project's test photos cannot be read yet. The next run records their labels for it."
                )
            return version_number


def _compute_latest_model_sha256(workspace: Workspace) -> str:
    return compute_file_sha256(workspace / paths.DETECTOR) or ""


def _refresh_decision(workspace: Workspace, deployment: Deployment, champion: ModelVersion) -> int:
    """Update the stored promotion decision and the report's banner. Return `champion`'s version number."""
    version_number = int(champion.version)
    if path_exists(workspace / paths.PROMOTION_DECISION):
        previous_decision = PromotionDecision.from_file(workspace / paths.PROMOTION_DECISION)
        is_champion = compute_file_sha256(workspace / paths.DETECTOR) == deployment.history.champion
        decision = replace(
            previous_decision,
            outcome="promoted"
            if is_champion
            else "not promoted"
            if previous_decision.version
            else "experiment",
            version=version_number if is_champion else previous_decision.version,
            reasons=[deployment.history.changes[-1].description],
            champion=version_number,
            needs_attention=False,
            time=format_current_time(),
        )
        decision.to_file(workspace / paths.PROMOTION_DECISION)
        if path_exists(workspace / paths.REPORT):
            replace_banner(workspace / paths.REPORT, decision.to_json())
    return version_number


def _require_common_classes(workspace: Workspace, class_names: list[str], model_file: Path) -> None:
    """Raise unless `class_names` shares a name with the project's classes.

    Classes are matched by name. With none in common the model would score 0, and any model would replace it.
    """
    if path_exists(workspace / paths.SPLIT_DATASET):
        project_classes = read_table(workspace / paths.SPLIT_DATASET)[1]
        class_renames = {normalize_name(old): new for old, new in workspace.params.ingest.rename.items()}
        normalized_names = {
            normalize_name(alias)
            for name in class_names
            for alias in (name, class_renames.get(normalize_name(name), name))
        }
        if not normalized_names & {normalize_name(name) for name in project_classes}:
            raise SortlineError(
                f"{model_file} has the classes {', '.join(class_names[:10])}, "
                f"but the project has {', '.join(project_classes[:10])}. "
                "Give both the same names with ingest.rename."
            )


def rebuild_version(project: Workspace, version_or_alias: str, output_path: Path) -> bool:
    """Retrain `version_or_alias` from its recorded labels and settings, and export it to `output_path`.

    Return whether the file is byte-identical to the registered one.
    """
    with _open_read_only_deployment(project) as deployment:
        version = deployment.registry.get_version(version_or_alias)
        check_format_version(version.tags.get("format"), RUN_FORMAT, f"Version {version.version}")
        table_bytes, settings_json = (
            deployment.registry.read_artifact(version, name) for name in (LABELS_FILENAME, SETTINGS_FILENAME)
        )
    if IMPORTED_FROM_TAG in version.tags or not (table_bytes and settings_json):
        raise SortlineError(
            f"Version {version.version} has no record of its training, so it cannot be rebuilt."
        )
    source = project.source
    hashes = (
        hash_stable_files(source, project.state_directory / "listing-source.json", 0)
        | source.compute_approved_hashes()
    )
    current_dataset = Dataset(
        source, [], [ImageRecord(path, sha256, 0, 0) for path, sha256 in hashes.items()]
    )
    params = validate_params(json.loads(settings_json), SETTINGS_FILENAME).model_copy(
        update={"ingest": project.params.ingest}
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        experiment = project.create_experiment(Path(temporary_directory), params)
        write_bytes(experiment / paths.SPLIT_DATASET, table_bytes)
        stored_dataset = read_dataset(experiment / paths.SPLIT_DATASET, source)
        dataset = filter_existing_images(stored_dataset, current_dataset)
        missing_count = len(stored_dataset) - len(dataset)
        if missing_count:
            raise SortlineError(
                f"{missing_count} of version {version.version}'s photos are no longer in {source.location}. "
                "Put them back, or for photos that DVC tracks, "
                f"`git checkout {version.tags['commit'][:10]}` and `dvc checkout`."
            )
        write_dataset(experiment / paths.SPLIT_DATASET, dataset)
        experiment.run_stages("anchors", "export")
        write_bytes(output_path, (experiment / paths.DETECTOR).read_bytes())
    return bool(compute_sha256(output_path.read_bytes()) == version.tags[SHA256_TAG])


def clean_model_cache(root: Path) -> int:
    """Delete old checkpoints from DVC's cache and the downloaded models. Return the number of bytes freed.

    `dvc gc` would also delete old images, which are needed to rebuild old versions. The registered models in
    MLflow are not affected.
    """
    from sortline.models.checkpoint import CHECKPOINT_WEIGHTS_FILENAME

    cache_directory = root / ".dvc/cache/files/md5"
    weights_file = root / paths.CHECKPOINT / CHECKPOINT_WEIGHTS_FILENAME
    current_md5 = (
        hashlib.md5(weights_file.read_bytes(), usedforsecurity=False).hexdigest()
        if path_exists(weights_file)
        else ""
    )
    stale_files = {
        cache_directory / entry["md5"][:2] / entry["md5"][2:]
        for listing in cache_directory.glob("*/*.dir")
        for entry in read_json(listing)
        if entry["relpath"] == CHECKPOINT_WEIGHTS_FILENAME and entry["md5"] != current_md5
    }
    freed_bytes = 0
    for file in filter(path_exists, [*stale_files, *(root / paths.STATE_DIRECTORY).glob("models/*.onnx")]):
        freed_bytes += file.stat().st_size
        file.chmod(stat.S_IWRITE)  # DVC's cache is read-only, which stops Windows from deleting
        file.unlink()
    return freed_bytes
