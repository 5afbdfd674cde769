"""`sortline compare`: run the trials and summarize their results in one table."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from sortline.evaluation.average_precision import compute_average_precision
from sortline.evaluation.intervals import Bootstrap, ConfidenceInterval
from sortline.evaluation.leaderboard import build_leaderboard
from sortline.inference.detector import OnnxDetector
from sortline.inference.latency import measure_latency
from sortline.io.csv_files import write_csv
from sortline.io.files import compute_sha256, path_exists, read_json, write_bytes, write_json
from sortline.orchestration import prefect_server
from sortline.orchestration.trials import Trial
from sortline.pipeline import paths
from sortline.pipeline.registration import log_run, open_workspace_registry
from sortline.report.plots import plot_learning_curve, plot_model_comparison
from sortline.structures.dataset import Dataset

logger = logging.getLogger(__name__)


class TrialSummaryRow(TypedDict):
    name: str
    map50: float
    map50_95: float
    map50_interval: ConfidenceInterval
    map50_95_interval: ConfidenceInterval
    against_best: str
    val_map50_95: float
    parameters: int
    gflops: float
    latency_ms: float
    trials: int
    photos: int


def compare_trials(
    trials: Sequence[Trial], ray_address: str | None, cpus_per_trial: int, output_directory: Path
) -> list[dict[str, Any]]:
    """Run the unfinished `trials`, log each to MLflow, and write the table and plots to `output_directory`.

    Args:
        ray_address: Address of a Ray cluster, or None to run the trials sequentially in this process.
        cpus_per_trial: Number of CPUs that Ray reserves for each trial.

    Returns:
        One `TrialSummaryRow` per trial name.
    """
    _run_pending_trials(trials, ray_address, cpus_per_trial)
    for trial in trials:
        _log_trial_once(trial)
    rows: list[dict[str, Any]] = [dict(row) for row in _build_summary_rows(trials)]
    write_json(output_directory / "compare.json", rows)
    write_csv(output_directory / "compare.csv", list(rows[0]), [list(row.values()) for row in rows])
    write_bytes(output_directory / "compare.svg", plot_model_comparison(rows).encode())
    if all(row["name"].endswith(f", {row['photos']} photos") for row in rows):
        write_bytes(output_directory / "photos.svg", plot_learning_curve(rows).encode())
    return rows


def _run_pending_trials(trials: Sequence[Trial], ray_address: str | None, cpus_per_trial: int) -> None:
    pending_trials = list(
        {trial.workspace.output_directory: trial for trial in trials if not trial.is_finished}.values()
    )
    logger.info(f"{len(trials) - len(pending_trials)} of {len(trials)} trials are already finished.")
    if not pending_trials:
        return
    prefect_server.start_ephemeral_server(pending_trials[0].workspace.root)
    from sortline.orchestration import trial_flow

    if ray_address:
        trial_flow.run_on_ray(pending_trials, ray_address, cpus_per_trial)
    else:
        trial_flow.run_trials(pending_trials, on_cluster=False)


def _log_trial_once(trial: Trial) -> None:
    run_id_file = trial.workspace.output_directory / "mlflow-run"
    if not path_exists(run_id_file):
        with open_workspace_registry(trial.workspace, write=True) as registry:
            run_id = log_run(
                registry, trial.workspace, compute_sha256((trial.workspace / paths.DETECTOR).read_bytes())
            )
            registry.client.update_run(
                run_id, name=f"{trial.name}, seed {trial.workspace.params.train.seed}, fold {trial.fold}"
            )
        write_bytes(run_id_file, run_id.encode())


def _load_test_set(trials: Sequence[Trial], table_path: Path) -> Dataset:
    """Concatenate the test splits of the dataset at `table_path` in each fold of `trials`."""
    test_sets = [trial.workspace.load_dataset(table_path).select_split("test") for trial in trials]
    return replace(test_sets[0], photos=[record for test_set in test_sets for record in test_set])


def _build_summary_rows(trials: Sequence[Trial]) -> list[TrialSummaryRow]:
    trials_by_name: dict[str, dict[int, list[Trial]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        trials_by_name[trial.name][trial.workspace.params.train.seed].append(trial)
    first_trial = trials[0]
    test_set = _load_test_set(
        trials_by_name[first_trial.name][first_trial.workspace.params.train.seed], paths.SPLIT_DATASET
    )
    scores = {
        name: [
            compute_average_precision(
                test_set.list_detections(),
                _load_test_set(folds, paths.DETECTIONS).list_detections(),
                len(test_set.classes),
            )
            for folds in folds_by_seed.values()
        ]
        for name, folds_by_seed in trials_by_name.items()
    }
    leaderboard = build_leaderboard(
        scores,
        Bootstrap([record.group for record in test_set], first_trial.workspace.params.evaluate.resamples),
    )
    rows: list[TrialSummaryRow] = []
    for name, entry in leaderboard.items():
        directories = [trial.workspace.output_directory for trial in trials if trial.name == name]
        export_summary = read_json(directories[0] / paths.EXPORT_SUMMARY)
        # Measured here, with no trial running, so that the latencies are comparable.
        latency = measure_latency(
            OnnxDetector(directories[0] / paths.DETECTOR).detect, test_set.load_image(test_set[0])
        )
        rows.append(
            {
                "name": name,
                "map50": entry.map50,
                "map50_95": entry.map50_95,
                "map50_interval": entry.map50_interval,
                "map50_95_interval": entry.map50_95_interval,
                "against_best": entry.comparison_to_best,
                "val_map50_95": float(
                    np.mean(
                        [read_json(directory / paths.METRICS)["val"]["map50_95"] for directory in directories]
                    )
                ),
                "parameters": export_summary["parameters"],
                "gflops": export_summary["gflops"],
                "latency_ms": latency["median_ms"],
                "trials": len(directories),
                "photos": next(trial.train_image_count for trial in trials if trial.name == name),
            }
        )
    return rows
