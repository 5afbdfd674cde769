"""Archive a small project in the current formats: `python tests/stored/make.py DIRECTORY ARCHIVE [SETTING...]`.

Run it when a release changes a stored format, and never replace an earlier archive. MLflow records DIRECTORY's
path, so choose one that reveals nothing about your machine.
"""

import os
import re
import shutil
import sys
import tarfile
from dataclasses import asdict
from pathlib import Path

import sortline
from sortline.data.qc.tags import Tag, write_tags
from sortline.data.synthetic.writing import write_demo_dataset
from sortline.io import images
from sortline.io.files import write_json
from sortline.line.impurities.settings import ImpuritySettings
from sortline.pipeline import paths
from sortline.project.init import init_project
from sortline.system.processes import run_program

directory, archive = (Path(argument).resolve() for argument in sys.argv[1:3])
os.environ["MLFLOW_TRACKING_USERNAME"] = os.environ["LOGNAME"] = "sortline"
settings = [
    "anchors.width=0.1",
    "anchors.long_side=224",
    "train.steps=400",
    "export.max_loss=1",
    "evaluate.dinov2=false",
]
init_project(directory, settings=["ingest.source=photos", "split.val=0.3", *settings, *sys.argv[3:]])
write_demo_dataset(directory / "photos", "cocoons", 14)
for file in (directory / "photos").rglob("*.jpg"):
    file.write_bytes(
        images.encode_jpeg(
            images.resize_to_long_side(images.decode_image(file.read_bytes()), 320)[0],
            70,
            images.GENERATED_IMAGE_COMMENT,
        )
    )
run_program("dvc", "repro", cwd=directory)
write_tags(directory / paths.TAGS, [Tag("images/cocoons-0-0001.jpg", "dusty", "", "")])
ImpuritySettings(threshold=5.5).save(directory / "impurities.json")
detections = sortline.Detector(directory / paths.CHAMPION, "onnx").predict(
    directory / "photos/images/cocoons-0-0000.jpg"
)
write_json(directory / "expected.json", [asdict(item) for item in detections])
for regenerated_directory in (
    ".git",
    ".dvc/cache",
    ".dvc/tmp",
    ".sortline",
    "work/scan",
    "work/bank",
    "work/scenes",
    "reports",
    "models/openvino",
):
    shutil.rmtree(directory / regenerated_directory)
(directory / paths.ANOMALY_SCORERS).unlink()
# MLflow records the source directories of its artifacts, and never reads them.
for mlmodel_path in directory.rglob("MLmodel"):
    text = re.sub(r"(uri|model_code_path):\s+\S+/", r"\1: ", mlmodel_path.read_text("utf-8"))
    mlmodel_path.write_text(text, encoding="utf-8")
with tarfile.open(archive, "w:xz", preset=9) as file:  # preset 9 deduplicates the model's copies
    file.add(directory, ".", filter=lambda entry: entry.replace(uname="root", gname="root", deep=False))
