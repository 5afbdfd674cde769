import json
import subprocess
import sys
from contextlib import chdir

import numpy as np
import onnx
import pytest
from PIL import Image

import sortline
from sortline.data.parquet import read_dataset
from sortline.errors import SortlineError
from sortline.io.files import read_json
from sortline.io.source import DataSource
from sortline.pipeline import paths
from sortline.structures.detections import Detections
from support.helpers import compute_reference_map, run_command, write_files
from support.stub_detector import write_stub_detector

IMAGE_PATH = "datasets/photos/first/images/walnuts-0-0000.jpg"


def test_predict_returns_same_detections_for_path_pillow_image_and_array(trained_project):
    with chdir(trained_project / "datasets"):
        detector = sortline.Detector("champion")
    image = Image.open(trained_project / IMAGE_PATH)
    detections = detector.predict(trained_project / IMAGE_PATH)
    assert len(detections) > 5
    assert detections == detector.predict(image) == detector.predict(np.asarray(image))
    assert len(detector.predict(image, confidence=0.001)) > len(detections)
    assert detector.predict(np.full((33, 700, 3), 200, np.uint8), confidence=0.99) == []


def test_predict_command_writes_coco_file_with_reported_map(trained_project, tmp_path):
    source = trained_project / "datasets/photos"
    run_command(
        "sortline",
        "predict",
        trained_project / paths.DETECTOR,
        source,
        "--output",
        tmp_path / "out.json",
        "--confidence",
        "0.001",
    )
    document = read_json(tmp_path / "out.json")
    image_ids = {image["file_name"]: image["id"] for image in document["images"]}
    test_set = read_dataset(trained_project / paths.SPLIT_DATASET, DataSource(source)).select_split("test")
    detections = []
    for record in test_set.photos:
        rows = [row for row in document["annotations"] if row["image_id"] == image_ids[record.path]]
        boxes = [(x, y, x + width, y + height) for x, y, width, height in (row["bbox"] for row in rows)]
        detections.append(
            Detections.from_arrays(
                boxes, [row["category_id"] - 1 for row in rows], [row["score"] for row in rows]
            )
        )
    for row in (row for row in document["annotations"] if row["score"] > 0.6):
        is_defect = test_set.classes[row["category_id"] - 1] == "<b>"
        assert row["reject"] == (is_defect or row["anomaly_score"] > 1) or row["anomaly_score"] == 1
    assert {row["uncertain"] for row in document["annotations"]} == {False, True}
    metrics = read_json(trained_project / paths.METRICS)
    reported = metrics["map50"], metrics["map50_95"]
    assert compute_reference_map(test_set.list_detections(), detections, test_set.classes) == pytest.approx(
        reported, abs=0.003
    )
    stored = (
        read_dataset(trained_project / paths.DETECTIONS, DataSource(source))
        .select_split("test")
        .list_detections()
    )
    assert compute_reference_map(test_set.list_detections(), stored, test_set.classes) == pytest.approx(
        reported, abs=1e-6
    )


def test_predict_command_reports_unreadable_image_and_separates_duplicate_names(trained_project, tmp_path):
    write_files(tmp_path, {"a/x.jpg": None, "b/x.jpg": None, "b/broken.jpg": b""})
    result = run_command(
        "sortline",
        "predict",
        trained_project / paths.CHAMPION,
        "a",
        "b",
        "--output",
        "out",
        "--json",
        cwd=tmp_path,
    )
    assert json.loads(result.stdout)["set_aside"] == ["broken.jpg: the file is empty."]
    assert [image["file_name"] for image in read_json(tmp_path / "out/detections.json")["images"]] == [
        "a/x.jpg",
        "b/x.jpg",
    ]
    assert (tmp_path / "out/b/x.jpg.boxes.jpg").exists()


def test_detector_imports_no_training_library(trained_project):
    code = f"import sortline, sys; sortline.Detector('champion').predict({IMAGE_PATH!r}); print(*sys.modules)"
    module_names = subprocess.run(
        [sys.executable, "-c", code], cwd=trained_project, capture_output=True, text=True, check=True
    ).stdout
    assert not set(module_names.split()) & {"torch", "mlflow", "polars", "scipy", "pydantic"}


def test_detector_rejects_newer_truncated_or_missing_file(trained_project, tmp_path):
    model = onnx.load(trained_project / paths.DETECTOR)
    model.metadata_props[0].value = json.dumps(json.loads(model.metadata_props[0].value) | {"format": 99})
    write_files(
        tmp_path, {"later.onnx": model.SerializeToString(), "cut.onnx": model.SerializeToString()[:999]}
    )
    for name, message in (
        ("later", "Upgrade Sortline"),
        ("cut", "invalid ONNX file"),
        ("absent", "does not exist"),
    ):
        with pytest.raises(SortlineError, match=message):
            sortline.Detector(tmp_path / f"{name}.onnx")


def test_detector_raises_memory_error_when_session_allocation_fails(tmp_path, monkeypatch):
    def fail_allocation(*_, **__):
        raise RuntimeError("[ONNXRuntimeError] : 1 : FAIL : Exception during loading: std::bad_alloc")

    monkeypatch.setattr("onnxruntime.InferenceSession", fail_allocation)
    with pytest.raises(MemoryError, match="not enough memory"):
        sortline.Detector(write_stub_detector(tmp_path))
