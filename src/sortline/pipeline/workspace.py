"""The argument of every stage: its input and output directories, and its parameters."""

import importlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

from sortline.data.qc.edit_sources import ProjectSource
from sortline.errors import SortlineError
from sortline.io.files import path_exists, read_json, write_json
from sortline.io.serialization import from_stored_dict, to_stored_dict
from sortline.pipeline import paths
from sortline.pipeline.params import Params, TrainParams, load_params
from sortline.structures.dataset import Dataset
from sortline.structures.issues import ValidationIssue

EXPERIMENT_ENV_VAR = "DVC_EXP_BASELINE_REV"
MISSING_BACKBONE_MARKER = "not downloaded"  # written instead of the backbone's hash


@dataclass(frozen=True)
class Workspace:
    """`workspace / paths.SPLIT_DATASET` is the full path of that output."""

    root: Path  # the project; the paths in params.yaml are relative to it
    output_directory: Path  # `root`, or the directory of an experiment
    params: Params
    is_experiment: bool = False  # its model is never promoted

    @classmethod
    def from_project(cls, root: Path | None = None) -> Workspace:
        """Load the project at `root`; by default, the one that contains the working directory."""
        root = (root or paths.find_project_root()).resolve()
        return cls(root, root, _load_project_params(root / paths.PARAMS))

    @classmethod
    def from_dvc_stage(cls) -> Workspace:
        """Load the workspace of a stage that DVC started, in the project or in an experiment's temporary copy."""
        params = _load_project_params(paths.PARAMS)
        return cls(paths.find_project_root().resolve(), Path.cwd(), params, EXPERIMENT_ENV_VAR in os.environ)

    def create_experiment(self, output_directory: Path, params: Params | None = None) -> Workspace:
        """Return a workspace that writes to `output_directory`, leaving the project's outputs unchanged."""
        return replace(
            self, output_directory=output_directory, params=params or self.params, is_experiment=True
        )

    def __truediv__(self, path: Path) -> Path:
        return self.output_directory / path

    @property
    def state_directory(self) -> Path:
        """The cache directory that all experiments of the project share."""
        return self.root / paths.STATE_DIRECTORY

    @property
    def source(self) -> ProjectSource:
        params = self.params
        return ProjectSource(
            self.resolve_path(params.ingest.source), self.resolve_path(params.qc.corrections)
        )

    @property
    def effective_params(self) -> Params:
        """`params`, with `train.pretrained` disabled if `scan` could not download the backbone."""
        hash_path = self / paths.PRETRAINED_HASH
        if not (path_exists(hash_path) and MISSING_BACKBONE_MARKER in read_json(hash_path)):
            return self.params
        return self.params.model_copy(
            update={"train": self.params.train.model_copy(update={"pretrained": False})}
        )

    @property
    def train_params(self) -> TrainParams:
        """The `train` section of `effective_params`, with absolute paths."""
        train = self.effective_params.train
        user_paths = {"pretrained": train.pretrained, "weights": train.weights}
        absolute_paths = {
            name: str(self.resolve_path(path)) for name, path in user_paths.items() if isinstance(path, str)
        }
        return train.model_copy(update=absolute_paths)

    def resolve_path(self, user_path: str) -> Path:
        """Resolve a path from params.yaml against `root`. Backslashes and `~` are accepted."""
        return self.root / Path(user_path.replace("\\", "/")).expanduser()

    def load_dataset(self, table_path: Path) -> Dataset:
        from sortline.data.parquet import read_dataset  # polars would double the time of a no-op `scan`

        return read_dataset(self / table_path, self.source)

    def run_stages(self, first: str, last: str) -> None:
        """Run the stages from `first` to `last` inclusive in this process, regardless of their DVC status."""
        for stage in paths.STAGES[paths.STAGES.index(first) : paths.STAGES.index(last) + 1]:
            importlib.import_module(f"sortline.pipeline.stages.{stage}").run(self)


def _load_project_params(file: Path) -> Params:
    """Load `file` and require `ingest.source`, so that an emptied file does not select the demo dataset."""
    params = load_params(file)
    if "source" not in params.ingest.model_fields_set:
        raise SortlineError(
            f"{file} does not set ingest.source, the folder with your photos. If the file was emptied by mistake, "
            "run `git restore params.yaml`."
        )
    return params


def write_issues(path: Path, issues: list[ValidationIssue]) -> None:
    write_json(path, [to_stored_dict(issue) for issue in issues])


def read_issues(path: Path) -> list[ValidationIssue]:
    return [from_stored_dict(ValidationIssue, stored) for stored in read_json(path)]
