import json
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import sortline
from sortline.data.parquet import read_dataset
from sortline.errors import SortlineError
from sortline.export.settings import ExportParams
from sortline.export.validation import RuntimeValidator
from sortline.inference import runtimes
from sortline.inference.detector import ModelMetadata
from sortline.inference.postprocessing import DecisionThresholds
from sortline.io import images
from sortline.io.files import read_json
from sortline.io.source import DataSource
from sortline.ops.boxes import box_iou
from sortline.pipeline import paths
from support.helpers import run_stages

IMAGE_PATH = "datasets/photos/first/images/walnuts-0-0000.jpg"


def test_export_embeds_int8_graph_when_map_loss_is_small(project):
    run_stages(project, "export", "export", "export.max_loss=0.2")
    rows = read_json(project / paths.EXPORT_SUMMARY)["runtimes"]
    assert 0 < rows["int8"]["gap"] < 0.2
    image = images.decode_image((project / IMAGE_PATH).read_bytes())
    for model_input in (image, image[:, :300]):
        exact, same, quantized = (
            sortline.Detector(project / paths.DETECTOR, name).predict_candidates(model_input)
            for name in ("onnx", "OpenVINO", "int8")
        )
        assert same.xyxy[:5] == pytest.approx(exact.xyxy[:5], abs=0.1)
        assert box_iou(exact.xyxy[:3], quantized.xyxy).max(axis=1).min() > 0.7
        assert quantized.score[0] != exact.score[0]

    first = (project / paths.DETECTOR).read_bytes()
    run_stages(project, "export", "export", "export.max_loss=0.2")
    assert (project / paths.DETECTOR).read_bytes() == first


def test_validator_rejects_runtime_with_higher_escape_rate_at_equal_map(trained_project):
    dataset = read_dataset(
        trained_project / paths.SPLIT_DATASET, DataSource(trained_project / "datasets/photos")
    ).select_split("val")
    labels = iter(dataset.list_detections() * 2)
    thresholds = DecisionThresholds([0.5] * 5, reject=[4])
    metadata = ModelMetadata("", dataset.classes, thresholds, images.ResizeConfig(320))
    validator = RuntimeValidator(metadata, dataset, dataset.list_detections(), ExportParams(), 0.01)

    def validate_with_defect_score(defect_score):
        def predict_candidates(_image):
            objects = next(labels)
            return replace(
                objects, score=np.where(objects.class_id == 4, defect_score, 0.9).astype(np.float32)
            )

        return validator("int8", SimpleNamespace(predict_candidates=predict_candidates))

    same, low_score = validate_with_defect_score(0.6), validate_with_defect_score(0.4)
    assert (same["gap"], same["passed"], low_score["gap"], low_score["passed"]) == (0, True, 0, False)


def test_detector_rejects_runtime_that_failed_validation(trained_project):
    with pytest.raises(SortlineError, match="did not pass validation"):
        sortline.Detector(trained_project / paths.DETECTOR, "int8")


def test_openvino_export_runs_standalone(trained_project):
    image = images.preprocess_image(
        images.decode_image((trained_project / IMAGE_PATH).read_bytes()), images.ResizeConfig(320)
    )[0]
    compiled = runtimes.get_openvino_core().compile_model(
        trained_project / paths.OPENVINO_EXPORTS / "openvino.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    expected = (
        sortline.Detector(trained_project / paths.DETECTOR, "onnx")
        .get_networks(image)
        .proposal_network(image)
    )
    assert compiled(image[None])[0][:5, :6] == pytest.approx(expected[:5, :6], abs=0.01)


def test_select_fastest_runtime_caches_result_per_model(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def select_runtime(model, **delays):
        return runtimes.select_fastest_runtime(
            list(delays), lambda name: lambda _: time.sleep(delays[name]), np.zeros(1), model, 1
        )

    assert select_runtime(b"one", onnx=0.03, int8=0) == select_runtime(b"one", onnx=0, int8=0.03) == "int8"
    assert select_runtime(b"two", onnx=0, int8=0.03) == "onnx"


def test_plan_is_unchanged_when_frame_rate_target_is_low(project):
    before = read_json(project / paths.TRAINING_PLAN)
    run_stages(project, "anchors", "anchors", "anchors.fps=0.1")
    assert read_json(project / paths.TRAINING_PLAN) == before
    assert all(
        row["value"] > 0.1 for row in read_json(project / paths.TUNING_LOG) if row["question"] == "frame rate"
    )


def test_deployment_example_detects_same_items(trained_project, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/deployment.md").read_text(encoding="utf-8")
    code = re.search(r"```python\n(import json, cv2.*?)```", manual, re.DOTALL)[1]
    code = code.replace('"photo.jpg"', json.dumps(IMAGE_PATH))
    result = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", code], cwd=trained_project, capture_output=True, check=True
    )
    items = sortline.Detector(trained_project / paths.CHAMPION).predict(trained_project / IMAGE_PATH)
    assert len(items) - 2 <= len(result.stdout.splitlines()) <= 3 * len(items)
    assert items[0].name in result.stdout.decode()
