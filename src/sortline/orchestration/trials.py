"""The trials of `sortline compare`: their parameter overrides, datasets and output directories."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from sortline.data.parquet import write_dataset
from sortline.data.splits.cross_validation import make_group_folds, subsample_training_set
from sortline.errors import SortlineError, format_choice_hint
from sortline.io.files import compute_sha256, path_exists, to_json, write_bytes
from sortline.models.variants import MODEL_VARIANTS
from sortline.pipeline import paths
from sortline.pipeline.params import Params, apply_override, read_yaml_document, validate_params
from sortline.pipeline.workspace import Workspace
from sortline.system.locks import acquire_lock

TRIALS_DIRECTORY = paths.STATE_DIRECTORY / "compare"
# Only these stages and their settings differ between trials: all must use the same images and labels.
TRAINING_STAGES = ("anchors", "eed", "train", "evaluate", "export")


@dataclass(frozen=True)
class Trial:
    name: str  # the row name in the summary table
    workspace: Workspace
    fold: int
    train_image_count: int

    @property
    def is_finished(self) -> bool:
        return path_exists(self.workspace / paths.EXPORT_SUMMARY)


def build_trial_overrides(models: Sequence[str], ablation: bool, vary: Sequence[str]) -> dict[str, list[str]]:
    """Map the name of each table row to its `key=value` overrides.

    Without `models`, the project's own model is used. Each `key=a,b` in `vary` multiplies the rows.
    """
    overrides_by_name: dict[str, list[str]] = {} if models else {"": []}
    for model in map(str.lower, models):
        if model not in MODEL_VARIANTS:
            raise SortlineError(f"There is no model '{model}'. {format_choice_hint(model, MODEL_VARIANTS)}")
        if ablation and not MODEL_VARIANTS[model].ablation_rows:
            raise SortlineError(
                f"--ablation needs a model from a paper, got '{model}'. `sortline models` lists them."
            )
        variants = (
            {f"{model}: {name}": row.switches for name, row in MODEL_VARIANTS[model].ablation_rows.items()}
            if ablation
            else {model: {}}
        )
        overrides_by_name |= {
            name: [f"train.model={model}", f"train.switches={to_json(switches)}"]
            for name, switches in variants.items()
        }
    if ablation and not models:
        raise SortlineError("--ablation needs a model, as in `sortline compare molinet --ablation`.")
    for key, _, values in (option.partition("=") for option in vary):
        if key.partition(".")[0] not in TRAINING_STAGES or not values:
            raise SortlineError(
                f"--vary takes a setting of {', '.join(TRAINING_STAGES)}, as in eed.mode=none,ours; "
                f"got '{key}'{'' if values else ' without values'}."
            )
        overrides_by_name = {
            f"{name} {key.rpartition('.')[2]}={value}".strip(): [*overrides, f"{key}={value}"]
            for name, overrides in overrides_by_name.items()
            for value in values.split(",")
        }
    return overrides_by_name


def plan_trials(
    overrides_by_name: Mapping[str, Sequence[str]],
    common_overrides: Sequence[str],
    seed_count: int,
    fold_count: int,
    image_counts: Sequence[int] = (),
) -> list[Trial]:
    """Ingest and split the current source, and return a trial per row, seed, fold and image count.

    A trial's directory is named by the hash of its inputs, so a finished trial is reused.

    Args:
        overrides_by_name: The result of `build_trial_overrides`.
        common_overrides: `key=value` overrides for all trials.
        seed_count: Number of consecutive seeds, starting at `train.seed`.
        fold_count: Number of cross-validation folds; 1 uses the project's split.
        image_counts: Training set sizes for a learning curve; empty uses all training images.
    """
    project = Workspace.from_project()
    root = project.root

    def load_params(*assignments: str) -> Params:
        document: Any = read_yaml_document(root / paths.PARAMS)
        for assignment in (*common_overrides, *assignments):
            apply_override(document, assignment)
        return validate_params(document, "--set")

    common_params, first_seed = load_params(), load_params().train.seed
    named_params = [
        (
            name,
            load_params(
                *row_overrides, f"train.seed={first_seed + seed_offset}", "train.devices=1", "train.nodes=1"
            ),
        )
        for name, row_overrides in overrides_by_name.items()
        for seed_offset in range(seed_count)
    ]
    staging = project.create_experiment(root / TRIALS_DIRECTORY / "data", common_params)
    shutil.rmtree(staging.output_directory, ignore_errors=True)
    if path_exists(root / paths.TAGS):
        write_bytes(staging / paths.TAGS, (root / paths.TAGS).read_bytes())
    staging.run_stages("scan", "split")
    dataset = staging.load_dataset(paths.SPLIT_DATASET)
    fingerprints = [
        (staging / path).read_bytes()
        for path in (
            paths.PRETRAINED_HASH,
            paths.BACKGROUND_LIST,
            *(paths.CODE_FINGERPRINTS / stage for stage in TRAINING_STAGES),
        )
    ]
    trials = []
    for fold, split in enumerate(make_group_folds(dataset, fold_count) if fold_count > 1 else [dataset]):
        for (name, params), image_count in product(named_params, image_counts or [0]):
            subset = subsample_training_set(split, image_count, params.train.seed) if image_counts else split
            write_dataset(staging / paths.SPLIT_DATASET, subset)
            table_bytes = (staging / paths.SPLIT_DATASET).read_bytes()
            inputs = repr(
                [compute_sha256(table_bytes), fingerprints, params.model_dump(include=set(TRAINING_STAGES))]
            )
            trial = Trial(
                (name or params.train.model) + (f", {image_count} photos" if image_count else ""),
                project.create_experiment(
                    root / TRIALS_DIRECTORY / compute_sha256(inputs.encode())[:16], params
                ),
                fold,
                len(subset.select_split("train")),
            )
            write_bytes(trial.workspace / paths.SPLIT_DATASET, table_bytes)
            shutil.copytree(
                staging / paths.CODE_FINGERPRINTS,
                trial.workspace / paths.CODE_FINGERPRINTS,
                dirs_exist_ok=True,
            )
            shutil.copy(staging / paths.PRETRAINED_HASH, trial.workspace / paths.PRETRAINED_HASH)
            trials.append(trial)
    return trials


def run_trial(trial: Trial) -> None:
    """Run the training stages of `trial`, resuming from its last checkpoint if it was killed."""
    with acquire_lock(
        trial.workspace.output_directory / "trial.lock", f"another worker that runs the trial {trial.name}"
    ):
        if not trial.is_finished:
            trial.workspace.run_stages("anchors", "export")
