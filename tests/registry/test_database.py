import json
import sqlite3
from contextlib import closing

import pytest
from alembic import command
from mlflow.store.db.utils import _get_alembic_config

from sortline.registry.database import get_database_uri
from sortline.registry.settings import DATABASE_FILENAME
from support.helpers import run_command


def read_schema_revision(project):
    with closing(sqlite3.connect(project / DATABASE_FILENAME)) as database:
        return database.execute("SELECT version_num FROM alembic_version").fetchone()[0]


@pytest.mark.parametrize("old_revision", ["-1", "e7d1f4b2a9c6-1"], ids=["same tables", "fewer tables"])
def test_registry_migrates_outdated_schema_on_copy(simulated_project, old_revision):
    latest_revision = read_schema_revision(simulated_project)
    expected = json.loads(run_command("sortline", "registry", "list", "--json", cwd=simulated_project).stdout)
    command.downgrade(_get_alembic_config(get_database_uri(simulated_project)), old_revision)
    assert read_schema_revision(simulated_project) != latest_revision
    old_inode = (simulated_project / DATABASE_FILENAME).stat().st_ino
    assert (
        json.loads(run_command("sortline", "registry", "list", "--json", cwd=simulated_project).stdout)
        == expected
    )
    assert read_schema_revision(simulated_project) == latest_revision
    assert (simulated_project / DATABASE_FILENAME).stat().st_ino != old_inode


def test_registry_leaves_database_unchanged_when_schema_is_unknown(simulated_project):
    with closing(sqlite3.connect(simulated_project / DATABASE_FILENAME)) as database, database:
        database.execute("UPDATE alembic_version SET version_num = 'future'")
    original_bytes = (simulated_project / DATABASE_FILENAME).read_bytes()
    assert (
        "newer Sortline"
        in run_command("sortline", "registry", "list", cwd=simulated_project, expect_success=False).stderr
    )
    assert (simulated_project / DATABASE_FILENAME).read_bytes() == original_bytes


def test_registry_rejects_directory_as_tracking_uri(simulated_project):
    environment = {"MLFLOW_TRACKING_URI": "./mlruns"}
    result = run_command(
        "sortline", "registry", "list", cwd=simulated_project, env=environment, expect_success=False
    )
    assert result.returncode == 2
    assert "is the folder './mlruns'" in result.stderr
