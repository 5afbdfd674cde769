"""The model registry of a workspace, the inputs of the promotion gate, and MLflow run logging."""

import json
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from mlflow.entities import Metric, Param

from sortline.io.csv_files import read_csv_columns
from sortline.io.files import compute_sha256, path_exists, read_json
from sortline.pipeline import paths
from sortline.pipeline.workspace import Workspace
from sortline.registry.baseline import GateDatasets
from sortline.registry.client import ModelRegistry, open_registry
from sortline.registry.deployment import Deployment
from sortline.registry.gate_checks import GateConfig
from sortline.registry.history import SETTINGS_FILENAME, ChampionHistory
from sortline.registry.runs import finish_run, start_run
from sortline.system.processes import get_current_commit

# These files and the images that the split table references by SHA-256 are enough to rebuild a version.
RUN_ARTIFACTS = (paths.SPLIT_DATASET, paths.EVALUATION_RESULTS, paths.EXPORT_SUMMARY, paths.TRAINING_PLAN)
PRECISION_RECALL_METRICS = ("precision", "recall", "f1")


def open_workspace_registry(
    workspace: Workspace, write: bool = False
) -> AbstractContextManager[ModelRegistry]:
    return open_registry(workspace.params.registry.name, workspace.root, workspace.state_directory, write)


@contextmanager
def open_deployment(workspace: Workspace, write: bool = False) -> Iterator[Deployment]:
    root = workspace.root
    with open_workspace_registry(workspace, write) as registry:
        is_project = path_exists(root / paths.TEMPLATE_RECORD)
        yield Deployment(
            registry,
            ChampionHistory(root / paths.CHAMPION_HISTORY),
            root / paths.CHAMPION,
            should_commit=is_project,
        )


def build_gate_config(workspace: Workspace) -> GateConfig:
    params = workspace.params
    return GateConfig(params.registry, params.evaluate, params.ingest, params.anchors.fps)


def load_gate_datasets(workspace: Workspace) -> GateDatasets:
    dataset, ingested = (
        workspace.load_dataset(paths.SPLIT_DATASET),
        workspace.load_dataset(paths.INGESTED_DATASET),
    )
    issues_path = workspace / paths.QC_REPORT / "findings.csv"
    issue_rows = (
        [cells for _, cells in read_csv_columns(issues_path, ("kind", "photo"))]
        if path_exists(issues_path)
        else []
    )
    return GateDatasets(
        dataset,
        ingested.with_images([*ingested, *dataset]),
        corrected_paths={image_path for kind, image_path in issue_rows if kind == "corrected"},
        excluded_paths={image_path for kind, image_path in issue_rows if kind == "tagged exclude"},
    )


def log_run(registry: ModelRegistry, workspace: Workspace, sha256: str) -> str:
    """Log the workspace's parameters, metrics, artifacts and model as an MLflow run, and return the run ID.

    `sha256` is the hash of the exported ONNX file.
    """
    results, export_summary = (
        read_json(workspace / paths.EVALUATION_RESULTS),
        read_json(workspace / paths.EXPORT_SUMMARY),
    )
    commit = get_current_commit(workspace.root)
    tags = {
        "commit": commit,
        "mlflow.source.git.commit": commit,
        "code_hash": (workspace / paths.CODE_FINGERPRINTS / "train").read_text(encoding="utf-8"),
        "data_hash": compute_sha256((workspace / paths.SPLIT_DATASET).read_bytes()),
        "experiment": str(workspace.is_experiment).lower(),
        "generated_photos": str(results["generated"]).lower(),
    }
    tags |= {f"class_{index}": name for index, name in enumerate(results["classes"])}
    run_id, client = start_run(registry, sha256, tags), registry.client
    metric_values = {name: results[name] for name in ("map50", "map50_95", *PRECISION_RECALL_METRICS)}
    metric_values |= {"latency_ms": export_summary["median_ms"], "parameters": export_summary["parameters"]}
    for prefix, row in zip(
        sanitize_metric_names(list(results["classes"])), results["classes"].values(), strict=True
    ):
        metric_values |= {
            f"{prefix}/{name}": row[name] for name in ("ap50", "ap50_95", *PRECISION_RECALL_METRICS)
        }
    timestamp_ms = int(time.time() * 1000)
    metrics = [
        Metric(name, value, timestamp_ms, 0) for name, value in metric_values.items() if value is not None
    ]
    metrics += [
        Metric(name, value, timestamp_ms, point["step"])
        for point in read_json(workspace / paths.TRAINING_CURVE)
        for name, value in point.items()
        if name != "step"
    ]
    # Exclude `retrain`: its webhook URL often contains a secret.
    settings = workspace.effective_params.model_dump(by_alias=True, exclude={"retrain"})
    mlflow_params = [
        Param(f"{section}.{key}", str(value))
        for section, values in settings.items()
        for key, value in values.items()
    ]
    client.log_batch(run_id, metrics, mlflow_params)
    client.log_text(run_id, json.dumps(settings, indent=1, ensure_ascii=False), SETTINGS_FILENAME)
    for path in RUN_ARTIFACTS:
        client.log_artifact(run_id, str(workspace / path))
    finish_run(registry, run_id, workspace / paths.DETECTOR)
    return run_id


def sanitize_metric_names(classes: Sequence[str]) -> list[str]:
    """Replace the characters that MLflow rejects with `_`. Names that then collide get the class index as a suffix."""
    sanitized_names = [re.sub(r"[^\w -]", "_", name)[:200] for name in classes]
    return [
        name if sanitized_names.count(name) == 1 else f"{name}.{index}"
        for index, name in enumerate(sanitized_names)
    ]
