"""The pipeline under real DVC, on a small synthetic dataset."""

import json
import re
import shutil

import pytest

from sortline.augment.bank import read_cutout_bank
from sortline.data.parquet import read_dataset
from sortline.errors import SortlineError
from sortline.export.onnx_export import export_checkpoint_to_onnx
from sortline.io.csv_files import read_csv_columns
from sortline.io.files import read_json
from sortline.io.source import DataSource
from sortline.pipeline import paths
from sortline.pipeline.registration import open_workspace_registry
from sortline.pipeline.stages import export
from sortline.pipeline.workspace import Workspace
from sortline.project.init import init_project
from sortline.project.stage_runner import acquire_flow_lock
from support.helpers import hash_files, run_command, run_stages, set_params, write_files

pytestmark = pytest.mark.integration


def run_dvc_repro(project, *arguments):
    return re.findall(r"Running stage '(\w+)'", run_command("dvc", "repro", *arguments, cwd=project).stdout)


def list_versions_and_runs(project):
    with open_workspace_registry(Workspace.from_project(project)) as registry:
        return registry.list_versions(), registry.client.search_runs([registry.get_or_create_experiment_id()])


def test_dvc_repro_promotes_champion_on_first_run(trained_project):
    metrics = read_json(trained_project / paths.METRICS)
    assert 0.5 < metrics["map50"] <= 1
    assert 0 < metrics["map50_95"] < metrics["map50"]
    assert (trained_project / paths.CHAMPION).read_bytes() == (trained_project / paths.DETECTOR).read_bytes()
    (version,) = json.loads(run_command("sortline", "registry", "list", "--json", cwd=trained_project).stdout)
    assert (version["version"], version["aliases"]) == (1, ["champion"])
    assert len(version["commit"]) == 40
    assert run_command("git", "status", "--porcelain", cwd=trained_project).stdout == ""


def test_eed_stage_uses_only_train_images_for_cutouts_and_backgrounds(trained_project):
    train_records = (
        read_dataset(trained_project / paths.SPLIT_DATASET, DataSource(trained_project))
        .select_split("train")
        .photos
    )
    bank = read_cutout_bank(trained_project / paths.CUTOUT_BANK)
    assert {(cutout.source_path, cutout.sha256) for cutout in bank.cutouts} == {
        (record.path, record.sha256) for record in train_records
    }
    assert (
        set()
        < {background.source_path for background in bank.backgrounds}
        <= {record.path for record in train_records}
    )
    origins = {
        image_path
        for _, (image_path,) in read_csv_columns(
            trained_project / paths.SCENES / "origins.csv", ("fromphoto",)
        )
    }
    assert set() < origins <= {record.path for record in train_records}


def test_dvc_repro_reruns_only_stages_with_changed_inputs(project):
    source = project / "datasets/photos/first"
    original_hashes = hash_files(source)
    assert run_dvc_repro(project) == ["scan"]
    set_params(project, "export.opset=18")
    assert run_dvc_repro(project, "export") == ["scan", "export"]
    assert hash_files(source) == original_hashes

    def is_train_stage_stale():
        run_dvc_repro(project, "split")
        return "train" in json.loads(run_command("dvc", "status", "--json", "train", cwd=project).stdout)

    label_path = source / "labels/walnuts-0-0003.txt"
    original = label_path.read_bytes()
    label_path.write_bytes((b"1" if original[:1] == b"0" else b"0") + original[1:])
    assert is_train_stage_stale()
    label_path.write_bytes(original)
    assert not is_train_stage_stale()
    with (source / "images/walnuts-0-0003.jpg").open("ab") as image_file:
        image_file.write(b"\0")
    assert is_train_stage_stale()


def test_dvc_exp_logs_run_without_promotion(project):
    champion = (project / paths.CHAMPION).read_bytes()
    run_command("dvc", "exp", "run", "--queue", "-n", "trial", "-S", "export.opset=18", cwd=project)
    run_command("dvc", "exp", "run", "--run-all", cwd=project)
    assert "Success" in run_command("dvc", "queue", "status", cwd=project).stdout
    registered, runs = list_versions_and_runs(project)
    assert len(registered) == 1
    assert [(run.data.tags["experiment"], run.data.params["export.opset"]) for run in runs] == [
        ("true", "18"),
        ("false", "17"),
    ]
    assert (project / paths.CHAMPION).read_bytes() == champion


def test_dvc_repro_skips_training_when_clone_pulled_outputs(project, tmp_path):
    run_command("dvc", "remote", "add", "--default", "store", tmp_path / "store", cwd=project)
    run_command("dvc", "push", cwd=project)
    clone = tmp_path / "clone"
    run_command("git", "clone", project, clone)
    shutil.copy(project / ".dvc/config", clone / ".dvc/config")
    run_command("dvc", "pull", cwd=clone)
    assert len(list(clone.glob("datasets/photos/first/images/*"))) == 36
    assert run_dvc_repro(clone) == ["scan", "register", "report"]
    assert (clone / paths.CHAMPION).read_bytes() == (project / paths.CHAMPION).read_bytes()


def test_dvc_shows_metrics_and_plots(project):
    assert "map50" in run_command("dvc", "metrics", "show", "--json", cwd=project).stdout
    assert "WARNING" not in run_command("dvc", "plots", "show", cwd=project).stderr
    page = (project / "dvc_plots/index.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("Test confusion", "val_map50", "cracked [minor]"))


def test_export_stage_discards_model_when_accuracy_differs(project, monkeypatch):
    def export_with_offset(checkpoint, opset):
        checkpoint.proposal_network.head.outputs[0].bias.data[:4] += 1  # every box grows
        return export_checkpoint_to_onnx(checkpoint, opset)

    (project / paths.DETECTOR).unlink()
    monkeypatch.setattr(export, "export_checkpoint_to_onnx", export_with_offset)
    with pytest.raises(SortlineError, match=r"export\.tolerance"):
        run_stages(project, "export", "export")
    assert not (project / paths.DETECTOR).exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (None, "does not exist"),
        ({}, "holds no photos"),
        ({"a.jpg": None}, "1 photos but no labelled objects"),
    ],
)
def test_dvc_repro_prints_one_line_error_when_source_has_no_labeled_images(tmp_path, files, message):
    if files is not None:
        write_files(tmp_path / "source", files).mkdir(exist_ok=True)
    init_project(
        tmp_path / "project", settings=[f"ingest.source={tmp_path / 'source'}", "scan.settle_seconds=0"]
    )
    (line,) = [
        line
        for line in run_command(
            "dvc", "repro", cwd=tmp_path / "project", expect_success=False
        ).stderr.splitlines()
        if line.startswith("Error")
    ]
    assert message in line


def test_init_writes_nothing_when_setting_is_invalid(tmp_path):
    assert (
        "Did you mean 'minutes'"
        in run_command(
            "sortline", "init", tmp_path / "new", "--set", "train.minuts=1", expect_success=False
        ).stderr
    )
    assert not (tmp_path / "new").exists()


def test_dvc_repro_fails_when_flow_holds_lock(tmp_path):
    init_project(tmp_path)
    with acquire_flow_lock(tmp_path):
        assert "is at work" in run_command("dvc", "repro", cwd=tmp_path, expect_success=False).stderr
