import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from ultralytics.nn.tasks import DetectionModel

import sortline
from sortline.io.files import read_json
from sortline.models.checkpoint import CHECKPOINT_WEIGHTS_FILENAME
from sortline.pipeline import paths, registration
from sortline.pipeline.workspace import Workspace
from sortline.project import versions
from sortline.report.banner import BANNER_PATTERN
from support.helpers import SPECIAL_CLASS_NAMES, run_stages

IMAGE_PATH = "datasets/photos/first/images/walnuts-0-0000.jpg"


def open_project_registry(project, write=False):
    return registration.open_workspace_registry(Workspace.from_project(project), write)


def run_register_stage(project):
    run_stages(project, "register", "register")
    decision = read_json(project / paths.PROMOTION_DECISION)
    return decision["outcome"], " ".join(decision["reasons"])


def save_with_new_hash(project, path):
    """Save the project's model to `path` with the same weights and a different SHA-256."""
    model = onnx.load(project / paths.DETECTOR)
    model.doc_string = "another file"
    onnx.save(model, path)


def test_mlflow_loads_champion_and_preserves_class_names(trained_project, tmp_path):
    moved_project = shutil.copytree(trained_project, tmp_path / "first")
    with open_project_registry(moved_project, write=True) as registry:
        name, run = registry.name, registry.client.get_run(registry.get_champion().run_id)
        assert len(registry.client.get_metric_history(run.info.run_id, "val_map50")) > 3
    assert [run.data.tags[f"class_{class_id}"] for class_id in range(5)] == SPECIAL_CLASS_NAMES
    assert {"黑斑/ap50", "_b_/f1", "cracked _minor_.0/ap50", "cracked _minor_.1/ap50"} <= set(
        run.data.metrics
    )
    assert run.info.artifact_uri.startswith(moved_project.as_uri())
    manual = (Path(__file__).parents[2] / "docs/deployment.md").read_text(encoding="utf-8")
    code = re.search(r"```python\n(import mlflow.*?)```", manual, re.DOTALL)[1].replace("nuts@", f"{name}@")
    code = code.replace('model.predict(["photo.jpg"])', f"print(len(model.predict([{IMAGE_PATH!r}])))")
    stdout = subprocess.run(
        [sys.executable, "-c", code], cwd=moved_project, capture_output=True, text=True, check=True
    ).stdout
    assert int(stdout) == len(
        sortline.Detector(moved_project / paths.CHAMPION).predict(moved_project / IMAGE_PATH)
    )


def test_register_is_idempotent_and_keeps_champion_on_tie(project):
    assert run_register_stage(project)[0] == "promoted"
    save_with_new_hash(project, project / paths.DETECTOR)
    outcome, reasons = run_register_stage(project)
    assert outcome == "not promoted"
    assert "within noise" in reasons
    assert "sortline registry promote 2" in reasons
    with open_project_registry(project) as registry:
        assert [version.tags["verdict"] for version in registry.list_versions()] == [
            "promoted",
            "not promoted",
        ]


def test_report_banner_has_date_and_follows_manual_changes(project, tmp_path):
    def read_banner():
        return BANNER_PATTERN.search((project / paths.REPORT).read_text("utf-8"))[0]

    workspace, original_report = Workspace.from_project(project), (project / paths.REPORT).read_text("utf-8")
    assert re.search(r"Version 1 is the champion.*As of <time[^>]*>\d{4}-\d\d-\d\d", read_banner(), re.DOTALL)
    save_with_new_hash(project, tmp_path / "other.onnx")
    versions.import_model(workspace, tmp_path / "other.onnx")
    assert "version 2 stays on the line" in read_banner()
    assert "verdict good" not in read_banner()
    versions.rollback_champion(workspace)
    assert "Version 1 is the champion" in read_banner()
    versions.promote_version(workspace, "2")
    assert "version 2 stays on the line" in read_banner()
    assert BANNER_PATTERN.sub("", (project / paths.REPORT).read_text("utf-8")) == BANNER_PATTERN.sub(
        "", original_report
    )


def test_rebuild_version_is_byte_identical_after_labels_change(project, tmp_path):
    shutil.rmtree(project / "datasets/photos/first/labels")
    (project / "datasets/photos/first").rename(project / "datasets/photos/moved")
    assert versions.rebuild_version(Workspace.from_project(project), "1", tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == (project / paths.CHAMPION).read_bytes()


def test_clean_model_cache_removes_old_checkpoints_and_keeps_registered_models(project):
    champion = (project / paths.CHAMPION).read_bytes()
    weights = project / paths.CHECKPOINT / CHECKPOINT_WEIGHTS_FILENAME
    assert versions.clean_model_cache(project) <= len(champion)
    size = weights.stat().st_size
    weights.write_bytes(b"a later run's")
    assert versions.clean_model_cache(project) == size
    assert versions.resolve_model_file(Workspace.from_project(project), "1").read_bytes() == champion


@pytest.mark.parametrize("architecture", ["yolo11n", "yolo26n"])
def test_import_model_makes_ultralytics_model_the_champion(project, tmp_path, architecture):
    torch.manual_seed(0)
    model = DetectionModel(f"{architecture}.yaml", nc=5, verbose=False)
    model.names = dict(enumerate(SPECIAL_CLASS_NAMES))
    for _ in range(40):  # calibrate the BatchNorm statistics, so that the output depends on the image
        model(torch.rand(2, 3, 64, 64))
    torch.save({"model": model.eval(), "train_args": {"imgsz": 320, "task": "detect"}}, tmp_path / "best.pt")
    assert versions.import_model(Workspace.from_project(project), tmp_path / "best.pt") == 2
    image = np.asarray(Image.open(project / IMAGE_PATH).resize((320, 224)))
    model.model[-1].end2end = False
    with torch.no_grad():
        expected_score = model(torch.tensor(image).permute(2, 0, 1)[None] / 255)[0][0, 4:].max().item()
    assert sortline.Detector(project / paths.CHAMPION).predict(image, 0)[0].score == pytest.approx(
        expected_score, rel=0.01
    )
    save_with_new_hash(project, project / paths.DETECTOR)
    assert run_register_stage(project)[0] == "promoted"
