"""The champion survives a clone and the loss of the registry, and only a writing command changes it."""

import json
import shutil
import subprocess
import time
import urllib.request

import pytest

from sortline.errors import SortlineError
from sortline.io.files import write_atomically
from sortline.pipeline import paths
from sortline.pipeline.registration import open_workspace_registry
from sortline.pipeline.registry_check import invalidate_stale_decision
from sortline.pipeline.workspace import Workspace
from sortline.project import versions
from sortline.registry.decision import PromotionDecision
from sortline.registry.runs import start_run
from sortline.system.processes import build_environment, find_executable
from sortline.system.servers import find_free_port
from support.helpers import hash_files, run_command, set_params, write_files
from support.simulation import SimulatedModel, clone_project, run_simulated_pipeline


def read_champion_bytes(project):
    return (project / paths.CHAMPION).read_bytes()


def move_alias(project, version_number):
    with open_workspace_registry(Workspace.from_project(project)) as registry:
        registry.client.set_registered_model_alias(registry.name, "champion", str(version_number))


def test_dvc_repro_keeps_champion_after_clone_or_registry_loss(simulated_project, tmp_path):
    champion = read_champion_bytes(simulated_project)
    write_files(simulated_project, {"model.json": {"right": 0.4}})
    run_command("dvc", "repro", cwd=simulated_project)
    clone = clone_project(simulated_project, tmp_path / "clone")
    assert versions.resolve_model_file(Workspace.from_project(clone), "champion").read_bytes() == champion
    (simulated_project / "mlflow.db").unlink()
    for project in (clone, simulated_project):
        run_command("dvc", "repro", cwd=project)
        decision = PromotionDecision.from_file(project / paths.PROMOTION_DECISION)
        assert (decision.outcome, decision.version, decision.champion) == ("not promoted", 2, 1)
        assert "worse than the champion" in decision.reasons[0]
        assert read_champion_bytes(project) == champion
        invalidate_stale_decision(Workspace.from_project(project))
        assert (project / paths.PROMOTION_DECISION).exists()


@pytest.mark.parametrize("change", ["name", "server"])
def test_new_registry_receives_champion_and_supports_rollback(simulated_project, monkeypatch, change):
    first = read_champion_bytes(simulated_project)
    run_simulated_pipeline(simulated_project, SimulatedModel(0.9), first="export")
    second = read_champion_bytes(simulated_project)
    run_simulated_pipeline(simulated_project, SimulatedModel(0.4), first="export")
    if change == "name":
        set_params(simulated_project, "register.name=other")
    else:
        monkeypatch.chdir(simulated_project)  # that database stores artifacts in the working directory
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shutil.copy('mlflow.db', 'team.db')}")
        with open_workspace_registry(Workspace.from_project(simulated_project)) as registry:
            registry.client.delete_registered_model(registry.name)
    assert run_simulated_pipeline(simulated_project, first="export").outcome == "not promoted"
    assert read_champion_bytes(simulated_project) == second
    versions.rollback_champion(Workspace.from_project(simulated_project))
    assert read_champion_bytes(simulated_project) == first
    with pytest.raises(SortlineError, match="no earlier champion"):
        versions.rollback_champion(Workspace.from_project(simulated_project))


def test_register_promotes_nothing_when_champion_is_unavailable(simulated_project, tmp_path):
    run_command("git", "clone", simulated_project, tmp_path / "clone")
    decision = run_simulated_pipeline(tmp_path / "clone", SimulatedModel(0.4))
    assert (decision.outcome, decision.needs_attention) == ("not promoted", True)
    assert "dvc pull" in " ".join(decision.reasons)
    assert not (tmp_path / "clone" / paths.CHAMPION).exists()


def test_moved_alias_is_reported_and_blocks_promotion_until_resolved(simulated_project, capsys):
    workspace, champion = Workspace.from_project(simulated_project), read_champion_bytes(simulated_project)
    run_simulated_pipeline(simulated_project, SimulatedModel(0.4), first="export")
    move_alias(simulated_project, 2)
    original_hashes = hash_files(simulated_project)
    versions.list_versions(workspace)
    assert "alias names version 2, but the project's history names version 1" in capsys.readouterr().err
    assert hash_files(simulated_project) == original_hashes
    invalidate_stale_decision(workspace)
    assert not (simulated_project / paths.PROMOTION_DECISION).exists()
    decision = run_simulated_pipeline(simulated_project, SimulatedModel(0.9), first="export")
    assert (decision.outcome, decision.needs_attention, read_champion_bytes(simulated_project)) == (
        "not promoted",
        True,
        champion,
    )
    versions.promote_version(workspace, "1")
    capsys.readouterr()
    versions.list_versions(workspace)
    assert capsys.readouterr().err == ""


def test_list_versions_creates_no_registry_or_champion(simulated_project, capsys):
    for name in ("mlflow.db", paths.CHAMPION):
        (simulated_project / name).unlink()
    original_hashes = hash_files(simulated_project)
    assert versions.list_versions(Workspace.from_project(simulated_project)) == []
    assert "champion.onnx is missing" in capsys.readouterr().err
    assert hash_files(simulated_project) == original_hashes


def test_register_restores_damaged_champion_and_keeps_user_file(simulated_project):
    champion = read_champion_bytes(simulated_project)
    (simulated_project / paths.CHAMPION).write_bytes(champion[:100])
    run_simulated_pipeline(simulated_project, first="export")
    assert read_champion_bytes(simulated_project) == champion
    user_model = SimulatedModel(0.5).file()
    (simulated_project / paths.CHAMPION).write_bytes(user_model)
    decision = run_simulated_pipeline(simulated_project, SimulatedModel(0.9), first="export")
    assert "sortline registry import" in " ".join(decision.reasons)
    assert read_champion_bytes(simulated_project) == user_model


def test_registry_ui_links_to_runs_and_deploys_moved_alias(simulated_project):
    run_simulated_pipeline(simulated_project, SimulatedModel(0.4), first="export")
    port = find_free_port()
    command = [find_executable("sortline"), "registry", "ui", "--port", str(port)]
    with subprocess.Popen(
        command, cwd=simulated_project, env=build_environment(), stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            assert "/runs?workflowType=machine_learning" in server.stderr.readline()
            body = json.dumps({"name": "project", "alias": "champion", "version": "2"}).encode()
            url = f"http://127.0.0.1:{port}/api/2.0/mlflow/registered-models/alias"
            request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
            deadline = time.monotonic() + 300
            while read_champion_bytes(simulated_project) != (simulated_project / paths.DETECTOR).read_bytes():
                assert time.monotonic() < deadline
                time.sleep(0.2)
        finally:
            server.terminate()


def test_open_registry_restores_deleted_experiment_and_terminates_killed_run(simulated_project):
    workspace = Workspace.from_project(simulated_project)
    with open_workspace_registry(workspace, write=True) as registry:
        killed_run_id = start_run(registry, "0" * 64, {})
        registry.client.delete_experiment(registry.get_or_create_experiment_id())
    assert (
        run_simulated_pipeline(simulated_project, SimulatedModel(0.9), first="export").outcome == "promoted"
    )
    with open_workspace_registry(workspace) as registry:
        assert registry.client.get_run(killed_run_id).info.status == "KILLED"


def test_register_reports_damaged_database(simulated_project):
    (simulated_project / "mlflow.db").write_bytes(b"not a database" * 100)
    with pytest.raises(SortlineError, match=r"mlflow\.db is damaged"):
        run_simulated_pipeline(simulated_project, first="export")


def test_write_atomically_keeps_concurrent_writers_separate(tmp_path):
    with write_atomically(tmp_path / "file") as first:
        first.write_text("first", encoding="utf-8")
        with write_atomically(tmp_path / "file") as second:
            second.write_text("second", encoding="utf-8")
    assert [file.read_text("utf-8") for file in tmp_path.iterdir()] == ["first"]


def test_scan_stage_fails_when_params_file_is_empty(simulated_project):
    (simulated_project / paths.PARAMS).write_bytes(b"")
    assert (
        "does not set ingest.source"
        in run_command("sortline", "stage", "scan", cwd=simulated_project, expect_success=False).stderr
    )
    assert not (simulated_project / "datasets/demo").exists()
