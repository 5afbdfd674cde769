"""The flow waits only for DVC's own locks, logs the wait, and times out."""

import json
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import psutil
import pytest
from dvc.repo import Repo

from sortline.errors import SortlineError
from sortline.orchestration.recovery import DVC_STAGE_LOCKS, wait_for_dvc
from sortline.project.init import init_project
from sortline.project.template import load_current_template, write_template_record
from sortline.system.processes import build_environment, find_executable
from sortline.system.servers import find_free_port
from support.helpers import run_command, write_files

pytestmark = pytest.mark.integration

SLOW_STAGE = f"""
stages:
  scan:
    cmd: '"{sys.executable}" -c "import time; open(''started'', ''w''); time.sleep(600)"'
    outs: [made]
"""


@pytest.fixture
def empty_project(tmp_path, monkeypatch):
    monkeypatch.setenv("SORTLINE_WAIT_SECONDS", "0")
    init_project(tmp_path)
    return tmp_path


@contextmanager
def run_until_stage_starts(project, *command):
    """Start `command`, yield its process once the stage is running, and kill the process tree on exit."""
    write_files(project, {"dvc.yaml": SLOW_STAGE})
    redirects = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen(
        [find_executable(command[0]), *command[1:]], cwd=project, env=build_environment(), **redirects
    ) as process:
        try:
            while not (project / "started").exists():
                assert process.poll() is None
                time.sleep(0.1)
            yield process
        finally:
            for tree_process in [process, *process.children(recursive=True)]:
                tree_process.kill()


def test_wait_for_dvc_ignores_process_with_dvc_filename_in_arguments(empty_project):
    command = [sys.executable, "-cimport time; time.sleep(600)", "dvc.yaml"]
    with subprocess.Popen(command, cwd=empty_project) as editor:
        lines = []
        try:
            wait_for_dvc(empty_project, lines.append)
        finally:
            editor.kill()
    assert lines == []


def test_wait_for_dvc_reports_lock_owner_and_keeps_its_files(empty_project):
    lines = []
    write_files(empty_project, {DVC_STAGE_LOCKS: "{}"})
    with (
        Repo(str(empty_project)) as repo,
        repo.lock,
        pytest.raises(SortlineError, match=r"Gave up .* \(process \d+\)"),
    ):
        wait_for_dvc(empty_project, lines.append)
    assert lines[0].startswith("Waiting for `")
    assert (empty_project / DVC_STAGE_LOCKS).exists()


def test_wait_for_dvc_blocks_until_running_stage_is_killed(empty_project):
    with (
        run_until_stage_starts(empty_project, "dvc", "repro") as dvc,
        pytest.raises(SortlineError, match=f"process {dvc.pid}"),
    ):
        wait_for_dvc(empty_project)
    assert json.loads((empty_project / DVC_STAGE_LOCKS).read_bytes())["write"]
    wait_for_dvc(empty_project)
    assert not (empty_project / DVC_STAGE_LOCKS).exists()


def test_retrain_marks_killed_flow_run_as_crashed(empty_project):
    with run_until_stage_starts(empty_project, "sortline", "retrain"):
        pass
    write_files(empty_project, {"dvc.yaml": "stages: {scan: {cmd: exit 2}}"})
    assert "was killed" in run_command("sortline", "retrain", cwd=empty_project, expect_success=False).stderr
    with closing(sqlite3.connect(empty_project / ".sortline/prefect/prefect.db")) as database:
        states = database.execute("SELECT state_type FROM flow_run ORDER BY created").fetchall()
    assert states == [("CRASHED",), ("FAILED",)]


def test_retrain_schedule_fails_when_template_is_outdated(empty_project):
    write_template_record(empty_project, load_current_template() | {"dvc.yaml": "stages: {}\n"})
    write_files(empty_project, {"dvc.yaml": "stages: {}\n"})
    result = run_command(
        "sortline",
        "retrain",
        "--cron",
        "0 2 * * *",
        "--port",
        find_free_port(),
        cwd=empty_project,
        expect_success=False,
    )
    assert "Run `sortline upgrade`" in result.stderr
