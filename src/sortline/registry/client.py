"""The versions and aliases of one registered model in MLflow."""

import json
import logging
import os
import platform
import re
import sqlite3
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import DatabaseError

from sortline.errors import SortlineError, TransientError, format_choice_hint
from sortline.io.files import compute_sha256, path_exists, write_bytes
from sortline.registry.database import connect_database, get_artifact_root_uri, prepare_database
from sortline.registry.settings import ARTIFACTS_DIRECTORY, DATABASE_FILENAME, TRACKING_URI_ENV_VAR
from sortline.system.locks import acquire_lock

CHAMPION_ALIAS = "champion"
MODEL_ARTIFACT_PATH = "model/artifacts/detector.onnx"
# Model version tags. `replaced` is the version number of the previous champion.
SHA256_TAG, REPLACED_TAG, ROLLED_BACK_TAG, WAS_CHAMPION_TAG = (
    "sha256",
    "replaced",
    "rolled_back",
    "was_champion",
)
IMPORTED_FROM_TAG = "imported_from"
# Run tag that identifies the copy of the project that wrote the run.
WRITER_TAG = "writer"
MLFLOW_ENV_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # MLflow's retries take minutes; the flow retries the stage
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",  # an open connection would outlive a replaced file
}


@contextmanager
def open_registry(name: str, root: Path, state_directory: Path, write: bool) -> Iterator[ModelRegistry]:
    """Open the registered model `name` for the project at `root`.

    Args:
        state_directory: Holds the lock files and the downloaded models.
        write: Hold the exclusive write lock. If False, only an outdated database schema is changed.

    Raises:
        SortlineError: MLflow or its database failed. A `TransientError` if a retry may succeed.
    """
    for logger_name in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)
    for variable, value in MLFLOW_ENV_DEFAULTS.items():
        os.environ.setdefault(variable, value)
    registry = ModelRegistry(name, root, state_directory)
    holder = "another command that is changing the registry"
    try:
        with acquire_lock(state_directory / "registry.lock", holder) if write else nullcontext():
            if write:
                registry.prepare_for_writing()
            yield registry
    except (MlflowException, DatabaseError, sqlite3.DatabaseError) as error:
        raise _translate_error(error, registry) from None


def _translate_error(error: Exception, registry: ModelRegistry) -> SortlineError:
    reason = str(error).splitlines()[0][:200]
    uri = os.environ.get(TRACKING_URI_ENV_VAR, "")
    if uri.startswith("file:") or (uri and "://" not in uri and uri != "databricks"):
        return SortlineError(
            f"{TRACKING_URI_ENV_VAR} is the folder '{uri}', and MLflow no longer keeps a registry in a folder. "
            f"Set it to a server's URL, or unset it to use the project's {DATABASE_FILENAME}."
        )
    if not registry.is_local:
        return TransientError(f"MLflow failed ({reason}). Check the server at {TRACKING_URI_ENV_VAR}.")
    if any(
        pattern in reason for pattern in ("disk is full", "disk I/O", "locked", "readonly", "unable to open")
    ):
        return TransientError(f"MLflow failed ({reason}). Check the disk, then run again.")
    return SortlineError(
        f"MLflow failed ({reason}). If {DATABASE_FILENAME} is damaged, restore it from a backup, or move it away and "
        "run `dvc repro`: the champion is kept."
    )


class ModelRegistry:
    def __init__(self, name: str, root: Path, state_directory: Path) -> None:
        self.name = name
        self.root = root
        self.state_directory = state_directory
        self.is_local = not os.environ.get(TRACKING_URI_ENV_VAR)
        self.writer_id = compute_sha256(f"{platform.node()} {root}".encode())[:16]

    @cached_property
    def client(self) -> MlflowClient:
        return (
            connect_database(self.root, self.state_directory / "migration.lock")
            if self.is_local
            else MlflowClient()
        )

    def prepare_for_writing(self) -> None:
        """Create the database, model and experiment if missing, and terminate the runs of killed commands."""
        if self.is_local:
            prepare_database(self.root)
        _call_ignoring_error(
            "RESOURCE_ALREADY_EXISTS", lambda: self.client.create_registered_model(self.name)
        )
        # This process holds the lock, so no other run of this project is being written.
        for run in self.client.search_runs([self.get_or_create_experiment_id()], "status = 'RUNNING'"):
            tags = run.data.tags
            if tags.get(WRITER_TAG) == self.writer_id or (self.is_local and SHA256_TAG in tags):
                self.client.set_terminated(run.info.run_id, "KILLED")

    def get_or_create_experiment_id(self) -> str:
        location = get_artifact_root_uri(self.root) if self.is_local else None
        tags = {"mlflow.experimentKind": "custom_model_development"}  # otherwise the UI assumes GenAI
        if not self.client.get_experiment_by_name(self.name):
            _call_ignoring_error(
                "RESOURCE_ALREADY_EXISTS", lambda: self.client.create_experiment(self.name, location, tags)
            )
        experiment = self.client.get_experiment_by_name(self.name)
        if experiment.lifecycle_stage == "deleted":  # its name stays reserved, and its runs hold the models
            self.client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)

    def get_registered_model(self) -> RegisteredModel | None:
        if self.is_local and not path_exists(self.root / DATABASE_FILENAME):
            return None
        return _call_ignoring_error(
            "RESOURCE_DOES_NOT_EXIST", lambda: self.client.get_registered_model(self.name)
        )

    def list_versions(self) -> list[ModelVersion]:
        """Return all versions (often hundreds), oldest first. Or use `get_version` or `find_version_by_sha256`."""
        return self._search_versions()

    def _search_versions(self, *conditions: str) -> list[ModelVersion]:
        if not self.get_registered_model():
            return []
        quote = "'" if '"' in self.name else '"'
        versions = self.client.search_model_versions(
            " AND ".join([f"name = {quote}{self.name}{quote}", *conditions])
        )
        return sorted(versions, key=lambda version: int(version.version))

    def get_aliases(self) -> dict[str, int]:
        model = self.get_registered_model()
        return (
            {alias: int(version_number) for alias, version_number in model.aliases.items()} if model else {}
        )

    def get_champion(self) -> ModelVersion | None:
        """Return the version with the champion alias. `Deployment` checks it against the champion history."""
        return self.get_version(CHAMPION_ALIAS) if CHAMPION_ALIAS in self.get_aliases() else None

    def get_version(self, version_or_alias: str | int) -> ModelVersion:
        """Return the version with the number (3, "3" or "v3") or alias `version_or_alias`."""
        aliases = self.get_aliases()
        version_number = str(aliases.get(str(version_or_alias), str(version_or_alias).removeprefix("v")))
        if re.fullmatch("[1-9][0-9]{0,8}", version_number) and self.get_registered_model():
            model_version = _call_ignoring_error(
                "RESOURCE_DOES_NOT_EXIST", lambda: self.client.get_model_version(self.name, version_number)
            )
            if model_version:
                return model_version
        version_numbers = [str(version.version) for version in self.list_versions()]
        if not version_numbers:
            raise SortlineError("No model is registered yet. Run `dvc repro` first.")
        raise SortlineError(
            f"The registry has no version or alias '{version_or_alias}'. "
            f"{format_choice_hint(str(version_or_alias), [*aliases, *version_numbers])}"
        )

    def find_version_by_sha256(self, sha256: str) -> ModelVersion | None:
        return next(iter(self._search_versions(f"tags.{SHA256_TAG} = '{sha256}'")), None)

    def set_version_tag(self, version: ModelVersion, key: str, value: object) -> None:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        self.client.set_model_version_tag(self.name, version.version, key, text)

    def read_artifact(self, version: ModelVersion, path: str) -> bytes | None:
        """Return the artifact at `path` in the run of `version`, or None if it does not exist."""
        if self.is_local:  # the stored artifact URI is stale in a moved project
            with suppress(FileNotFoundError):
                return (
                    self.root / ARTIFACTS_DIRECTORY / str(version.run_id) / "artifacts" / path
                ).read_bytes()
            return None
        parent = path.rpartition("/")[0] or None
        if path not in [entry.path for entry in self.client.list_artifacts(version.run_id, parent)]:
            return None
        with tempfile.TemporaryDirectory() as temporary_directory:
            return Path(
                self.client.download_artifacts(version.run_id, path, temporary_directory)
            ).read_bytes()

    def download_model(self, version: ModelVersion) -> Path:
        """Return a cached copy of `version`'s ONNX file. A download is verified against its SHA-256 tag."""
        sha256 = get_version_sha256(version)
        path = self.state_directory / "models" / f"{sha256}.onnx"
        if not path_exists(path):
            data = self.read_artifact(version, MODEL_ARTIFACT_PATH)
            if not data or compute_sha256(data) != sha256:
                raise SortlineError(
                    f"Version {version.version}'s file in MLflow is missing or damaged. Restore it from a backup."
                )
            write_bytes(path, data)
        return path


def get_version_sha256(version: ModelVersion) -> str:
    if SHA256_TAG not in version.tags:
        raise SortlineError(
            f"Version {version.version} was not registered by Sortline. Use `sortline registry import`."
        )
    return str(version.tags[SHA256_TAG])


def _call_ignoring_error[T](error_code: str, request: Callable[[], T]) -> T | None:
    """Return the result of `request`, or None if MLflow raises an error with `error_code`."""
    try:
        return request()
    except MlflowException as error:
        if error.error_code != error_code:
            raise
    return None
