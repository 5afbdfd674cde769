"""The project's local MLflow SQLite database, used unless MLFLOW_TRACKING_URI is set."""

import sqlite3
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path

from mlflow import MlflowClient
from mlflow.store.db.utils import _get_latest_schema_revision

from sortline.errors import SortlineError, TransientError
from sortline.io.files import path_exists, write_atomically, write_bytes
from sortline.registry.settings import ARTIFACTS_DIRECTORY, DATABASE_FILENAME
from sortline.system.locks import acquire_lock
from sortline.system.processes import run_program

LOCATION_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def get_artifact_root_uri(root: Path) -> str:
    return (root / ARTIFACTS_DIRECTORY).resolve().as_uri()


def get_database_uri(root: Path) -> str:
    return _to_sqlite_uri(root / DATABASE_FILENAME)


def _to_sqlite_uri(path: Path) -> str:
    return "sqlite:///" + path.resolve().as_posix().replace("%", "%25").replace("?", "%3F")


def connect_database(root: Path, lock_file: Path) -> MlflowClient:
    """Open the project's database, migrating it first if an older MLflow release wrote it."""
    path = root / DATABASE_FILENAME
    # MLflow itself would reject an outdated schema, or migrate it in place if it lacks a table.
    if _is_schema_outdated(path):
        with acquire_lock(lock_file, f"another command that is migrating {DATABASE_FILENAME}"):
            if _is_schema_outdated(path):
                _migrate_schema(path)
    return MlflowClient(get_database_uri(root))


def _is_schema_outdated(path: Path) -> bool:
    if not path_exists(path):
        return False
    with closing(sqlite3.connect(path, timeout=60)) as database:
        revisions = database.execute("SELECT version_num FROM alembic_version").fetchall()
    return revisions != [(_get_installed_schema_revision(),)]


@cache
def _get_installed_schema_revision() -> str:
    return str(_get_latest_schema_revision())


def _migrate_schema(path: Path) -> None:
    """Migrate a copy that replaces `path` on success, because MLflow's migrations are not transactional."""
    with write_atomically(path) as copy_path:
        with closing(sqlite3.connect(path)) as database, closing(sqlite3.connect(copy_path)) as copy:
            database.backup(copy)
        try:
            run_program("mlflow", "db", "upgrade", _to_sqlite_uri(copy_path))
        except TransientError as error:
            raise SortlineError(
                f"{path} cannot be migrated to the installed MLflow's schema, and is unchanged "
                f"({str(error).splitlines()[-1]}). If a newer Sortline or MLflow wrote it, upgrade this one."
            ) from None


def prepare_database(root: Path) -> None:
    """Create the database if it is missing, and update its artifact paths if the project has moved."""
    if not path_exists(root / DATABASE_FILENAME):
        # MLflow cannot resume an interrupted initialization, so the file is installed only once complete.
        with tempfile.TemporaryDirectory() as temporary_directory:
            MlflowClient(get_database_uri(Path(temporary_directory))).search_experiments()
            (root / f"{DATABASE_FILENAME}-journal").unlink(missing_ok=True)
            write_bytes(root / DATABASE_FILENAME, Path(temporary_directory, DATABASE_FILENAME).read_bytes())
    _update_artifact_locations(root / DATABASE_FILENAME, get_artifact_root_uri(root))


def _update_artifact_locations(path: Path, artifact_root_uri: str) -> None:
    """Replace old local artifact roots with `artifact_root_uri` in the database at `path`.

    MLflow stores absolute paths and has no API to change them. This SQL is why its version is capped.
    """
    with closing(sqlite3.connect(path, timeout=60)) as database, database:
        rows = database.execute("SELECT DISTINCT artifact_location FROM experiments").fetchall()
        for (old_uri,) in rows:
            if (
                old_uri != artifact_root_uri
                and old_uri.startswith("file:")
                and old_uri.endswith(f"/{ARTIFACTS_DIRECTORY}")
            ):
                for table, column in LOCATION_COLUMNS:
                    database.execute(
                        f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (old_uri, artifact_root_uri)
                    )
