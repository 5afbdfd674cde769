"""Builders of small synthetic datasets and projects, and subprocess helpers."""

import io
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sortline.data.writing import to_coco
from sortline.io.files import compute_sha256
from sortline.io.source import DataSource
from sortline.ops.boxes import to_xywh
from sortline.pipeline import paths
from sortline.pipeline.params import apply_override, read_yaml_document, validate_params
from sortline.pipeline.workspace import Workspace
from sortline.project.init import write_params
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections
from sortline.system.processes import build_environment, find_executable
from sortline.training.autotune.scaling import build_plan_for_object_size
from sortline.training.settings import AnchorsParams

SHARED_DATA_DIRECTORY = Path(__file__).parents[3] / "shared" / "data"
requires_real_data = pytest.mark.skipif(
    not SHARED_DATA_DIRECTORY.is_dir(), reason="the public data sets are not beside the checkout"
)

BOX = (20, 10, 60, 40)
SIZE = (200, 100)
YOLO_ROW = "0 0.2 0.25 0.2 0.3\n"
SPECIAL_CLASS_NAMES = ["cracked (minor)", "cracked [minor]", "=1+1", "黑斑", "<b>"]


def make_image(seed=0, size=SIZE, box=BOX):
    """Return a Pillow image of a white box on a dark background that depends on `seed`."""
    background = np.random.default_rng(seed).integers(0, 90, (8, 8, 3), np.uint8)
    image = Image.fromarray(background).resize(size)
    ImageDraw.Draw(image).rectangle((*box[:2], box[2] - 1, box[3] - 1), "white")
    return image


def encode_image(image, kind="JPEG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def write_files(directory, files):
    """Write `files`, a map of relative path to content. None writes a unique image; a dict or list writes JSON."""
    for name, content in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            kind = Image.registered_extensions()[path.suffix.lower()]
            content = encode_image(make_image(int(compute_sha256(name.encode())[:8], 16)), kind)
        elif isinstance(content, dict | list):
            content = json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def make_voc_xml(*objects, size=SIZE, extra=""):
    """Return Pascal VOC XML. Each of `objects` is a class name, a box, and optional extra XML."""
    body = "".join(
        f"<object><name>{name}</name>{''.join(extra_xml)}<bndbox><xmin>{box[0]}</xmin><ymin>{box[1]}</ymin>"
        f"<xmax>{box[2]}</xmax><ymax>{box[3]}</ymax></bndbox></object>\n"
        for name, box, *extra_xml in objects
    )
    return f"<annotation>{extra}<size><width>{size[0]}</width><height>{size[1]}</height></size>\n{body}</annotation>"


def make_coco_document(annotations, categories=((1, "shell"),), names=("a.jpg",)):
    return {
        "images": [
            {"id": index, "file_name": name, "width": SIZE[0], "height": SIZE[1]}
            for index, name in enumerate(names)
        ],
        "categories": [{"id": category_id, "name": name} for category_id, name in categories],
        "annotations": [
            {"id": index, "image_id": 0, "category_id": 1, "bbox": [20, 10, 40, 30]} | overrides
            for index, overrides in enumerate(annotations)
        ],
    }


def get_labels_by_path(load_result):
    """Return the (class name, rounded box) pairs of each image path."""
    dataset = load_result.dataset
    return {
        record.path: [
            (dataset.classes[class_id], tuple(box))
            for class_id, box in zip(
                record.objects.class_id, record.objects.xyxy.round().astype(int).tolist(), strict=True
            )
        ]
        for record in dataset.photos
    }


def make_dataset(objects, classes=("a", "b"), size=(1000, 1000)):
    """Return a dataset without image files, with one record for each `Detections` in `objects`."""
    records = [
        ImageRecord(f"{index}.jpg", "", *size, detections, is_labeled=True, group=index)
        for index, detections in enumerate(objects)
    ]
    return Dataset(DataSource(Path("nowhere")), list(classes), records)


def make_plan(dataset, long_side=None):
    """Return a training plan for 36 px objects, without running the auto-tuner's measurements."""
    return build_plan_for_object_size(dataset, dataset, 1, 36, AnchorsParams(long_side=long_side))


def make_box_row(class_ids, **columns):
    return Detections.from_arrays(
        [(60 * index, 0, 60 * index + 50, 50) for index in range(len(class_ids))], class_ids, **columns
    )


def compute_reference_map(labels, detections, classes):
    """Return mAP50 and mAP50-95, computed by pycocotools."""

    def build_coco(image_detections):
        coco = COCO()
        coco.dataset = to_coco(make_dataset(image_detections, classes))
        objects = Detections.merge(image_detections)
        for annotation, box, score in zip(
            coco.dataset["annotations"], to_xywh(objects.xyxy), objects.score, strict=True
        ):
            annotation.update(bbox=box.tolist(), score=float(score))  # unrounded
        coco.createIndex()
        return coco

    evaluation = COCOeval(build_coco(labels), build_coco(detections), "bbox")
    evaluation.params.maxDets = [1, 10, 10_000]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, -1]
    return precision[0][precision[0] >= 0].mean(), precision[precision >= 0].mean()


def run_command(program, *arguments, cwd=None, env=None, expect_success=True):
    result = subprocess.run(
        [find_executable(program), *map(str, arguments)],
        cwd=cwd,
        env=build_environment(env),
        capture_output=True,
        encoding="utf-8",
        check=False,
        timeout=900,
    )
    assert (result.returncode == 0) == expect_success, result.stdout + result.stderr
    assert "Traceback" not in result.stdout + result.stderr, result.stdout + result.stderr
    return result


def commit_all(project, message):
    run_command("git", "add", "--all", cwd=project)
    run_command(
        "git", "-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-m", message, cwd=project
    )


def set_params(project, *assignments):
    document = read_yaml_document(project / paths.PARAMS)
    for assignment in assignments:
        apply_override(document, assignment)
    write_params(document, project / paths.PARAMS)


def run_stages(project, first="scan", last="report", *settings):
    """Run the stages in this process, to avoid the import time of one subprocess per stage."""
    document = read_yaml_document(project / paths.PARAMS)
    for setting in settings:
        apply_override(document, setting)
    Workspace(project, project, validate_params(document, "--set")).run_stages(first, last)


def hash_files(directory):
    return {path: compute_sha256(path.read_bytes()) for path in directory.rglob("*") if path.is_file()}


def require_program(is_available, program_name):
    """Skip the test unless `is_available`; in CI, fail it."""
    if not is_available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"{program_name} is not installed; `make test` fetches it"
        )
