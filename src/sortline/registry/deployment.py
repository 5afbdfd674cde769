"""Deployment of the champion. The history is the source of truth for the deployed file and MLflow's alias."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion

from sortline.data.parquet import write_dataset
from sortline.errors import SortlineError
from sortline.inference.detector import OnnxDetector
from sortline.io.files import is_directory, path_exists, read_json, write_bytes, write_json
from sortline.registry.client import (
    CHAMPION_ALIAS,
    REPLACED_TAG,
    ROLLED_BACK_TAG,
    SHA256_TAG,
    WAS_CHAMPION_TAG,
    ModelRegistry,
    get_version_sha256,
)
from sortline.registry.history import (
    DETECTOR_FILENAME,
    LABELS_FILENAME,
    SETTINGS_FILENAME,
    TAGS_FILENAME,
    ChampionAction,
    ChampionChange,
    ChampionHistory,
    compute_file_sha256,
    format_current_time,
)
from sortline.registry.runs import LINEAGE_TAGS, SCORE_TAGS, finish_run, register_run, start_run
from sortline.structures.dataset import Dataset
from sortline.system.processes import commit_paths, list_uncommitted_files, run_program

logger = logging.getLogger(__name__)

# Registered model tag: the hash of the history when Sortline last set the alias.
HISTORY_HASH_TAG = "champion_change"
PERSISTED_TAGS = (*LINEAGE_TAGS, *SCORE_TAGS, "verdict", "reasons")
PULL_TIMEOUT_SECONDS = 600
REPAIR_HINT = "`dvc repro` or the next retraining repairs this."


class MissingModelError(SortlineError):
    """A model in the history is missing from the project, the registry and the DVC remote."""


@dataclass(frozen=True)
class Deployment:
    registry: ModelRegistry
    history: ChampionHistory
    champion_file: Path  # the deployed file, which the line loads
    should_commit: bool = True  # false in Sortline's own checkout

    def find_conflicts(self) -> list[str]:
        """Return the inconsistencies that a user caused and that only a user can resolve."""
        champion = self.history.champion
        if not champion:
            return []
        conflicts = []
        aliased_version = self.registry.get_champion()
        expected_sha256 = self.history.champion_by_history_hash.get(self._read_history_hash_tag(), champion)
        if aliased_version and aliased_version.tags.get(SHA256_TAG) not in (champion, expected_sha256):
            conflicts.append(
                f"MLflow's alias names version {aliased_version.version}, but the project's history names "
                f"{self.describe_model(champion)}, and the line's file was not changed. If another copy of the project "
                "promoted it, run `git pull`. Otherwise choose with `sortline registry promote VERSION`."
            )
        if not self.history.has_been_champion(compute_file_sha256(self.champion_file)) and _is_loadable_model(
            self.champion_file
        ):
            conflicts.append(
                f"{self.champion_file.name} is not {self.describe_model(champion)}, which the project's history "
                f"names. Keep the file with `sortline registry import {self.champion_file}`, or replace it with "
                "`sortline registry promote VERSION`."
            )
        return conflicts

    def find_inconsistencies(self) -> list[str]:
        """Return how the deployed file, git and the registry disagree about the champion. Read-only."""
        champion, aliased_version = self.history.champion, self.registry.get_champion()
        if not champion:
            return (
                [f"The champion is not recorded in git. {REPAIR_HINT}"]
                if aliased_version or _is_loadable_model(self.champion_file)
                else []
            )
        conflicts = self.find_conflicts()
        if conflicts:
            return conflicts
        inconsistencies = []
        if compute_file_sha256(self.champion_file) != champion:
            inconsistencies.append(
                f"{self.champion_file.name} is missing, or is not {self.describe_model(champion)}. {REPAIR_HINT}"
            )
        if not aliased_version or aliased_version.tags.get(SHA256_TAG) != champion:
            inconsistencies.append(
                f"The registry does not have the project's champion under its alias. {REPAIR_HINT}"
            )
        if self._find_untracked_directories() or (
            self.should_commit and list_uncommitted_files([self.history.directory.name], self._root)
        ):
            inconsistencies.append(
                f"The last change of champion is not committed to git and DVC. {REPAIR_HINT}"
            )
        return inconsistencies

    def repair(self) -> list[str]:
        """Restore consistency after a kill, a clone or a new registry. Return what blocks promotion."""
        self._initialize_history()
        champion = self.history.champion
        if not champion:
            return []
        conflicts = self.find_conflicts()
        try:
            if not conflicts:
                self._deploy_champion(champion)
            elif not _is_loadable_model(self.champion_file):
                write_bytes(
                    self.champion_file,
                    (self.ensure_model_directory(champion) / DETECTOR_FILENAME).read_bytes(),
                )
        except MissingModelError as error:
            return [*conflicts, str(error)]
        return conflicts

    def promote_version(
        self, version: ModelVersion, action: ChampionAction, skipped_sha256: str = ""
    ) -> None:
        self._initialize_history()
        sha256, previous_sha256 = get_version_sha256(version), self.history.champion
        self.ensure_model_directory(sha256)  # the history must not reference an unavailable file
        if sha256 != previous_sha256:
            self.history.append_changes(
                ChampionChange(action, sha256, format_current_time(), int(version.version), skipped_sha256)
            )
        self._deploy_champion(sha256)
        replaced_version = (
            self.registry.find_version_by_sha256(previous_sha256)
            if previous_sha256 and previous_sha256 != sha256
            else None
        )
        if replaced_version:
            self.registry.set_version_tag(version, REPLACED_TAG, str(replaced_version.version))
            self.registry.set_version_tag(replaced_version, WAS_CHAMPION_TAG, "true")
        if ROLLED_BACK_TAG in version.tags:
            self.registry.client.delete_model_version_tag(
                self.registry.name, version.version, ROLLED_BACK_TAG
            )

    def rollback(self, skipped_sha256: str = "") -> ModelVersion:
        """Redeploy the previous champion and return its version."""
        self._initialize_history()
        if not self.history.previous_champions:
            raise SortlineError(
                "There is no earlier champion to return to. Use `sortline registry promote VERSION`."
            )
        withdrawn_version = self.registry.find_version_by_sha256(str(self.history.champion))
        previous_sha256 = self.history.previous_champions[-1]
        self.ensure_model_directory(previous_sha256)
        version = self._ensure_registered_version(previous_sha256)
        self.history.append_changes(
            ChampionChange(
                "rolled back", previous_sha256, format_current_time(), int(version.version), skipped_sha256
            )
        )
        self._deploy_champion(previous_sha256)
        if withdrawn_version:
            self.registry.set_version_tag(withdrawn_version, ROLLED_BACK_TAG, str(version.version))
        return version

    def describe_model(self, sha256: str) -> str:
        version = self.registry.find_version_by_sha256(sha256)
        return f"version {version.version}" if version else self.history.get_model_directory(sha256).name

    def ensure_model_directory(self, sha256: str) -> Path:
        """Return the directory of model `sha256`, restored from the registry, DVC or the deployed file."""
        directory = self.history.get_model_directory(sha256)
        for restore in (
            self._restore_from_registry,
            self._restore_from_dvc,
            self._restore_from_champion_file,
        ):
            if compute_file_sha256(directory / DETECTOR_FILENAME) != sha256:
                restore(sha256, directory)
        if compute_file_sha256(directory / DETECTOR_FILENAME) != sha256:
            raise MissingModelError(
                f"The file of {self.describe_model(sha256)} is missing. Run `dvc push` in the project that has it, and "
                "`dvc pull` here. If it is lost, choose another with `sortline registry promote VERSION`."
            )
        return directory

    def add_labels(self, sha256: str, labels: Dataset) -> None:
        """Store `labels` as the reference labels of model `sha256`, which was imported without any."""
        directory = self.ensure_model_directory(sha256)
        _get_dvc_file(directory).unlink(missing_ok=True)
        write_dataset(directory / LABELS_FILENAME, labels)
        self._commit_history()

    @property
    def _root(self) -> Path:
        return self.registry.root

    def _read_history_hash_tag(self) -> str:
        model = self.registry.get_registered_model()
        return str(model.tags.get(HISTORY_HASH_TAG, "")) if model else ""

    def _deploy_champion(self, champion: str) -> None:
        """Write the deployed file first, so that a failure of MLflow, DVC or git cannot block it."""
        write_bytes(
            self.champion_file, (self.ensure_model_directory(champion) / DETECTOR_FILENAME).read_bytes()
        )
        client, name = self.registry.client, self.registry.name
        client.set_registered_model_alias(
            name, CHAMPION_ALIAS, self._ensure_registered_version(champion).version
        )
        client.set_registered_model_tag(
            name, HISTORY_HASH_TAG, list(self.history.champion_by_history_hash)[-1]
        )
        self._commit_history()

    def _ensure_registered_version(self, sha256: str) -> ModelVersion:
        """Return the version of model `sha256`, registering the project's copy if the registry lacks it."""
        version = self.registry.find_version_by_sha256(sha256)
        if version:
            return version
        directory = self.ensure_model_directory(sha256)
        tags = read_json(directory / TAGS_FILENAME) if path_exists(directory / TAGS_FILENAME) else {}
        run_id = start_run(self.registry, sha256, {key: tags[key] for key in LINEAGE_TAGS if key in tags})
        for file in filter(path_exists, (directory / LABELS_FILENAME, directory / SETTINGS_FILENAME)):
            self.registry.client.log_artifact(run_id, str(file))
        finish_run(self.registry, run_id, directory / DETECTOR_FILENAME)
        return register_run(self.registry, run_id, tags)

    def _restore_from_registry(self, sha256: str, directory: Path) -> None:
        version = self.registry.find_version_by_sha256(sha256)
        if not version:
            return
        try:
            model_bytes = self.registry.download_model(version).read_bytes()
        except SortlineError:  # DVC may still have it
            return
        for name in (LABELS_FILENAME, SETTINGS_FILENAME):
            data = self.registry.read_artifact(version, name)
            if data:
                write_bytes(directory / name, data)
        write_json(
            directory / TAGS_FILENAME,
            {key: version.tags[key] for key in PERSISTED_TAGS if key in version.tags},
        )
        write_bytes(directory / DETECTOR_FILENAME, model_bytes)  # last: marks the directory as complete

    def _restore_from_dvc(self, _sha256: str, directory: Path) -> None:
        if path_exists(_get_dvc_file(directory)):
            dvc_file = _get_dvc_file(directory).relative_to(self._root).as_posix()
            run_program(
                "dvc",
                "pull",
                "--force",
                dvc_file,
                cwd=self._root,
                check=False,
                timeout_seconds=PULL_TIMEOUT_SECONDS,
            )

    def _restore_from_champion_file(self, sha256: str, directory: Path) -> None:
        if compute_file_sha256(self.champion_file) == sha256:
            write_bytes(directory / DETECTOR_FILENAME, self.champion_file.read_bytes())

    def _find_untracked_directories(self) -> list[Path]:
        if not is_directory(self._root / ".dvc"):
            return []
        directories = [file.parent for file in sorted(self.history.directory.glob(f"*/{DETECTOR_FILENAME}"))]
        return [directory for directory in directories if not path_exists(_get_dvc_file(directory))]

    def _commit_history(self) -> None:
        """Commit the history to DVC and git. A failure is only logged; later commands report it and retry."""
        name, last_change = self.history.directory.name, self.history.changes[-1]
        try:
            untracked = [f"{name}/{directory.name}" for directory in self._find_untracked_directories()]
            if untracked:
                run_program("dvc", "add", *untracked, cwd=self._root)
            if self.should_commit:
                commit_paths(
                    f"Record the champion: {self.describe_model(last_change.sha256)}, {last_change.action}",
                    [name],
                    self._root,
                )
        except SortlineError as error:
            logger.warning(f"The champion is in place, but not yet recorded in git and DVC. {error}")

    def _initialize_history(self) -> None:
        """Reconstruct the history of a project that has a champion but no history file, as in format 1."""
        if self.history.changes:
            return
        versions_by_number = {str(version.version): version for version in self.registry.list_versions()}
        version, chain = self.registry.get_champion(), []
        while version and SHA256_TAG in version.tags and get_version_sha256(version) not in chain:
            chain.append(get_version_sha256(version))
            version = versions_by_number.get(version.tags.get(REPLACED_TAG, ""))
        changes = [ChampionChange("promoted", sha256, format_current_time()) for sha256 in reversed(chain)]
        for version in versions_by_number.values():
            if chain and version.tags.get(ROLLED_BACK_TAG) == str(
                self.registry.get_aliases()[CHAMPION_ALIAS]
            ):
                changes += [
                    ChampionChange("promoted", get_version_sha256(version), format_current_time()),
                    ChampionChange("rolled back", chain[0], format_current_time()),
                ]
        deployed_sha256 = compute_file_sha256(self.champion_file)
        if deployed_sha256 and deployed_sha256 not in chain[:1] and _is_loadable_model(self.champion_file):
            changes.append(ChampionChange("promoted", deployed_sha256, format_current_time()))
        for change in changes:
            with suppress(MissingModelError):
                self.ensure_model_directory(change.sha256)
        if changes:
            self.history.append_changes(*changes)


def _get_dvc_file(directory: Path) -> Path:
    return directory.with_name(f"{directory.name}.dvc")


def _is_loadable_model(file: Path) -> bool:
    try:
        OnnxDetector(file)
    except SortlineError:
        return False
    return True
