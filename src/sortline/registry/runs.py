"""Log a model to an MLflow run, and register the run as a model version."""

import shutil
import tempfile
import warnings
from collections.abc import Mapping
from importlib.metadata import requires
from importlib.metadata import version as installed_version
from pathlib import Path

import mlflow.pyfunc
from mlflow.entities.model_registry import ModelVersion
from packaging.requirements import Requirement

from sortline.registry.client import IMPORTED_FROM_TAG, SHA256_TAG, WRITER_TAG, ModelRegistry

RUN_FORMAT = 1
PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The packages that pyfunc_model.py imports.
MODEL_PACKAGES = (
    "numpy",
    "onnxruntime",
    "opencv-python-headless",
    "pillow",
    "pillow-heif",
    "platformdirs",
    "webencodings",
)
LINEAGE_TAGS = ("format", "commit", "sortline_version", "code_hash", "data_hash", IMPORTED_FROM_TAG)
SCORE_TAGS = ("map50", "map50_95")


def start_run(registry: ModelRegistry, sha256: str, tags: Mapping[str, str]) -> str:
    default_tags = {
        SHA256_TAG: sha256,
        WRITER_TAG: registry.writer_id,
        "format": str(RUN_FORMAT),
        "sortline_version": installed_version("sortline"),
    }
    return str(
        registry.client.create_run(
            registry.get_or_create_experiment_id(), tags={**default_tags, **tags}
        ).info.run_id
    )


def finish_run(registry: ModelRegistry, run_id: str, onnx_file: Path) -> None:
    """Log `onnx_file` as a pyfunc model and terminate the run `run_id`.

    The model bundles Sortline's code, so it loads without Sortline installed. Its requirements are Sortline's
    declared ones, because the installed packages may have other names, such as onnxruntime-gpu.
    """
    with tempfile.TemporaryDirectory() as temporary_directory, warnings.catch_warnings(action="ignore"):
        directory = Path(temporary_directory)
        shutil.copyfile(onnx_file, directory / "detector.onnx")
        shutil.copytree(
            PACKAGE_DIRECTORY,
            directory / "sortline",
            ignore=shutil.ignore_patterns("__pycache__", "template*"),
        )
        mlflow.pyfunc.save_model(
            directory / "model",
            python_model=str(Path(__file__).with_name("pyfunc_model.py")),
            artifacts={"detector": str(directory / "detector.onnx")},
            code_paths=[str(directory / "sortline")],
            pip_requirements=[
                requirement
                for requirement in requires("sortline") or ()
                if Requirement(requirement).name in MODEL_PACKAGES
            ],
        )
        registry.client.log_artifacts(run_id, str(directory / "model"), "model")
    registry.client.set_terminated(run_id)


def register_run(
    registry: ModelRegistry, run_id: str, extra_tags: Mapping[str, str] | None = None
) -> ModelVersion:
    """Create a model version atomically with its SHA-256 tag, so that a crash cannot cause a duplicate.

    Args:
        registry: An open, writable registry.
        run_id: The MLflow run that holds the model. Its lineage tags and scores are copied to the version.
        extra_tags: More tags for the version, which take precedence.
    """
    run = registry.client.get_run(run_id)
    tags = {name: value for name, value in run.data.tags.items() if name in (*LINEAGE_TAGS, SHA256_TAG)}
    tags |= {name: f"{value:.4f}" for name, value in run.data.metrics.items() if name in SCORE_TAGS}
    source = f"{run.info.artifact_uri}/model"
    model_version = registry.client.create_model_version(
        registry.name, source, run_id, {**tags, **(extra_tags or {})}
    )
    return registry.get_version(model_version.version)
