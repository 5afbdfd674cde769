"""Accuracy of the default recipe. Each run is short, and its threshold is well below its usual result."""

import pytest

from sortline.data.synthetic.writing import write_demo_dataset
from sortline.io.files import read_json
from sortline.pipeline import paths
from sortline.project.init import init_project
from support.helpers import run_stages


def train_demo_project(scene, image_count, directory, last_stage, *settings):
    write_demo_dataset(directory / "photos", scene, image_count)
    init_project(
        directory / "project",
        directory / "photos",
        settings=["scan.settle_seconds=0", "evaluate.dinov2=false", *settings],
    )
    run_stages(directory / "project", last=last_stage)
    return directory / "project"


@pytest.mark.integration
def test_default_recipe_detects_and_classifies_walnuts_in_float_and_int8(tmp_path):
    project = train_demo_project("walnuts", 60, tmp_path, "export", "train.steps=300")
    plan, metrics, exported = (
        read_json(project / path) for path in (paths.TRAINING_PLAN, paths.METRICS, paths.EXPORT_SUMMARY)
    )
    assert plan["grader"]
    assert metrics["map50"] > 0.9
    assert metrics["items"]["found"] > 0.97
    assert metrics["items"]["boxes_per_object"] < 1.1
    assert exported["runtimes"]["int8"]["val_map50"] > 0.9
    assert exported["map50_95"] > 0.7


@pytest.mark.integration
def test_default_recipe_learns_angles(tmp_path):
    project = train_demo_project("strands", 30, tmp_path, "evaluate", "train.steps=150", "anchors.grader=0")
    errors = read_json(project / paths.METRICS)["angle_error"]
    assert errors["objects"] > 30
    assert errors["median"] < 8  # random angles give 45°
