"""File paths in a project, relative to `Workspace.output_directory`, which differs for an experiment."""

import os
from pathlib import Path

from sortline.errors import SortlineError
from sortline.io.files import is_regular_file

STAGES = (
    "scan",
    "ingest",
    "qc",
    "split",
    "anchors",
    "eed",
    "train",
    "evaluate",
    "export",
    "register",
    "report",
)

PARAMS = Path("params.yaml")
TEMPLATE_RECORD = Path(".sortline-template.json")
SPLIT_MANIFEST = Path("datasets/splits.csv")
SECOND_SAMPLE = Path("datasets/second-sample.csv")
LABELING_QUEUE = Path("datasets/to-label")
TAGS = Path("datasets/tags.csv")

SOURCE_LIST = Path("work/scan/source.json")
REVIEW_LIST = Path("work/scan/review.json")
SPLIT_FILE_HASH = Path("work/scan/split-file.json")
PRETRAINED_HASH = Path("work/scan/pretrained.json")
BACKGROUND_LIST = Path("work/scan/backgrounds.json")
REGISTRY_FINGERPRINT = Path("work/scan/registry.json")
CODE_FINGERPRINTS = Path("work/scan/code")

INGESTED_DATASET = Path("work/ingest/photos.parquet")
INGEST_ISSUES = Path("work/ingest/findings.json")
VALIDATED_DATASET = Path("work/checked.parquet")
SPLIT_DATASET = Path("work/split.parquet")
CUTOUT_BANK = Path("work/bank")
SCENES = Path("work/scenes")
SCENE_TABLE = SCENES / "scenes.parquet"
TRAINING_PLAN = Path("work/plan.json")
UNLABELED_FRAMES = Path("work/frames")
CHECKPOINT = Path("work/model")
DETECTIONS = Path("work/detections.parquet")
ANOMALY_SCORERS = Path("work/scorers.json")
THRESHOLDS = Path("work/thresholds.json")
RESUME_CHECKPOINT = Path(".sortline/resume.safetensors")

QC_REPORT = Path("reports/qc")
QC_SUMMARY = QC_REPORT / "summary.json"
SPLIT_SUMMARY = Path("reports/split.json")
SCENE_GRID = Path("reports/scenes.jpg")
TUNING_LOG = Path("reports/planning.json")
ANCHOR_PLOT = Path("reports/anchors.svg")
TRAINING_CURVE = Path("reports/training.json")
METRICS = Path("reports/metrics.json")
EVALUATION = Path("reports/evaluation")
EVALUATION_RESULTS = EVALUATION / "results.json"
EXPORT_SUMMARY = Path("reports/export.json")
PROMOTION_DECISION = Path("reports/verdict.json")
REPORT = Path("reports/index.html")
DETECTOR = Path("models/detector.onnx")
OPENVINO_EXPORTS = Path("models/openvino")

# These are relative to `Workspace.root`, also in an experiment.
CHAMPION = Path("models/champion.onnx")
CHAMPION_HISTORY = Path("champion")
STATE_DIRECTORY = Path(".sortline")


def find_project_root() -> Path:
    """Return the root of the project that contains the working directory.

    `DVC_ROOT` takes precedence: DVC sets it to the original project in an experiment's temporary copy.
    """
    if dvc_root := os.environ.get("DVC_ROOT"):
        return Path(dvc_root)
    for directory in (Path.cwd(), *Path.cwd().parents):
        if is_regular_file(directory / "dvc.yaml") and is_regular_file(directory / PARAMS):
            return directory
    raise SortlineError(
        f"This folder ({Path.cwd()}) is not in a Sortline project. Go to one, or make one with `sortline init DIR`."
    )
