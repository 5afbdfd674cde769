"""Backward compatibility with the files of earlier releases. `stored/make.py` created the archives."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import sortline
from sortline.data.parquet import read_dataset
from sortline.data.qc.tags import read_tags
from sortline.io import images
from sortline.io.files import read_json
from sortline.io.source import DataSource
from sortline.line.impurities.settings import ImpuritySettings
from sortline.models.checkpoint import load_checkpoint
from sortline.ops.boxes import box_iou
from sortline.pipeline import paths
from sortline.pipeline.params import load_params
from sortline.project.template import load_current_template
from sortline.project.upgrade import apply_upgrade
from sortline.system.processes import commit_paths
from support.helpers import run_command, run_stages, set_params

pytestmark = pytest.mark.integration

IMAGE_PATH = "photos/images/cocoons-0-0000.jpg"


@pytest.fixture(params=["format-1"])
def stored_project(request, tmp_path):
    shutil.unpack_archive(Path(__file__).parent / f"stored/{request.param}.tar.xz", tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("stored_project", ["format-1", "format-1-plain"], indirect=True)
def test_format_1_export_and_checkpoint_reproduce_detections(stored_project):
    expected, image = (
        read_json(stored_project / "expected.json"),
        images.decode_image((stored_project / IMAGE_PATH).read_bytes()),
    )
    boxes = np.array([item["xyxy"] for item in expected])
    assert len(boxes) > 5
    detector = sortline.Detector(stored_project / paths.DETECTOR, "onnx")
    assert [item.name for item in detector.predict(image)] == [item["name"] for item in expected]
    assert detector.detect(image).xyxy == pytest.approx(boxes, abs=0.1)
    checkpoint_detections = (
        load_checkpoint(stored_project / paths.CHECKPOINT)
        .build_two_stage_detector()
        .predict_candidates(image)
    )
    assert (
        np.median(box_iou(boxes, checkpoint_detections.xyxy).max(axis=1)) > 0.95
    )  # not exact: box voting is now class-agnostic
    int8_detections = sortline.Detector(stored_project / paths.DETECTOR, "int8").predict_candidates(image)
    assert np.median(box_iou(boxes, int8_detections.xyxy).max(axis=1)) > 0.8
    assert ImpuritySettings.load(stored_project / "impurities.json").threshold == 5.5
    assert [row.tag for row in read_tags(stored_project / paths.TAGS)] == ["dusty"]


@pytest.mark.parametrize("stored_project", ["format-2"], indirect=True)
def test_format_2_preserves_crop_classifier_and_anomaly_scores(stored_project):
    expected = read_json(stored_project / "expected.json")
    image = images.decode_image((stored_project / IMAGE_PATH).read_bytes())
    boxes = np.array([item["xyxy"] for item in expected])
    detections = sortline.Detector(stored_project / paths.CHAMPION, "onnx").predict(image)
    assert [item.name for item in detections] == [item["name"] for item in expected]
    assert np.array([item.xyxy for item in detections]) == pytest.approx(boxes, abs=0.1)
    scores = [item["anomaly_score"] for item in expected]
    assert [item.anomaly_score for item in detections] == pytest.approx(scores, abs=0.02)
    checkpoint_detections = (
        load_checkpoint(stored_project / paths.CHECKPOINT)
        .build_two_stage_detector()
        .predict_candidates(image)
    )
    assert box_iou(boxes, checkpoint_detections.xyxy).max(axis=1).min() > 0.98
    int8_detections = sortline.Detector(stored_project / paths.DETECTOR, "int8").predict_candidates(image)
    assert np.median(box_iou(boxes, int8_detections.xyxy).max(axis=1)) > 0.8
    assert ImpuritySettings.load(stored_project / "impurities.json").threshold == 5.5


@pytest.mark.parametrize("stored_project", ["format-1", "format-2"], indirect=True)
def test_stored_registry_loads_champion(stored_project):
    run_command("git", "init", "-q", cwd=stored_project)
    champion = (stored_project / paths.CHAMPION).read_bytes()
    if not (stored_project / paths.CHAMPION_HISTORY).exists():  # then the upgrade takes it from the registry
        (stored_project / paths.CHAMPION).unlink()
    apply_upgrade(stored_project)
    (version,) = json.loads(run_command("sortline", "registry", "list", "--json", cwd=stored_project).stdout)
    assert (version["version"], version["aliases"]) == (1, ["champion"])
    assert (stored_project / paths.CHAMPION).read_bytes() == champion
    code = f"import mlflow; print(len(mlflow.pyfunc.load_model('models:/cocoons@champion').predict(['{IMAGE_PATH}'])))"
    environment = {"MLFLOW_TRACKING_URI": "sqlite:///mlflow.db"}
    assert int(run_command("python", "-c", code, cwd=stored_project, env=environment).stdout) > 5


def replace_in_file(file, old, new):
    text = file.read_text(encoding="utf-8")
    assert old in text
    file.write_text(text.replace(old, new), encoding="utf-8")


@pytest.mark.parametrize("stored_project", ["format-1-plain"], indirect=True)
def test_upgrade_preserves_user_edits_and_project_state(stored_project):
    replace_in_file(
        stored_project / paths.PARAMS, "  steps: 700", "  # short, for the night shift\n  steps: 2  # was 700"
    )
    set_params(stored_project, "export.max_loss=null", "scan.settle_seconds=0")
    replace_in_file(
        stored_project / "flows/retrain.py",
        "        return summary",
        "        print('my step')\n        return summary",
    )
    run_command("git", "init", "-q", cwd=stored_project)
    commit_paths(
        "Before the upgrade",
        [path.name for path in stored_project.glob("*.yaml")] + ["flows"],
        stored_project,
    )
    original_contents = {path: (stored_project / path).read_bytes() for path in (paths.TAGS, paths.CHAMPION)}
    splits = read_splits(stored_project)

    run_command("sortline", "upgrade", cwd=stored_project)
    assert "up to date" in run_command("sortline", "upgrade", cwd=stored_project).stdout
    assert "  # short, for the night shift\n  steps: 2  # was 700" in (
        stored_project / paths.PARAMS
    ).read_text("utf-8")
    assert "my step" in run_command("sortline", "retrain", cwd=stored_project).stdout

    decision = read_json(stored_project / paths.PROMOTION_DECISION)
    assert (decision["version"], decision["champion"]) == (2, 1)
    assert any("champion's own" in reason for reason in decision["reasons"])
    assert {path: (stored_project / path).read_bytes() for path in original_contents} == original_contents
    assert read_splits(stored_project) == splits
    detections = sortline.Detector(stored_project / paths.CHAMPION, "onnx").predict(
        stored_project / IMAGE_PATH
    )
    expected = [item["xyxy"] for item in read_json(stored_project / "expected.json")]
    assert np.array([item.xyxy for item in detections]) == pytest.approx(np.array(expected), abs=0.1)


def test_dvc_repro_fails_before_any_stage_when_project_needs_upgrade(stored_project):
    run_command("git", "init", "-q", cwd=stored_project)
    assert (
        "Run `sortline upgrade`"
        in run_command("dvc", "repro", cwd=stored_project, expect_success=False).stderr
    )
    assert not (stored_project / paths.SOURCE_LIST).exists()
    apply_upgrade(stored_project)
    assert (stored_project / "dvc.yaml").read_text("utf-8") == load_current_template()["dvc.yaml"]
    params = load_params(stored_project / paths.PARAMS)
    assert (params.train.steps, params.split.val, params.registry.name) == (400, 0.3, "cocoons")


def read_splits(project):
    records = read_dataset(project / paths.SPLIT_DATASET, DataSource(project / "photos")).photos
    return {record.path: record.split for record in records}


def test_split_stage_preserves_stored_assignments(stored_project):
    before = read_splits(stored_project)
    # Without the split manifest, different split fractions would reassign images.
    run_stages(stored_project, "scan", "split", "split.val=0.1", "split.test=0.4", "scan.settle_seconds=0")
    assert read_splits(stored_project) == before
    assert set(before.values()) == {"train", "val", "test"}
