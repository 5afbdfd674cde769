"""The Prefect tasks of `flows/retrain.py`. They run in the project root.

Users' flows call these functions, so their names and parameters must not change.
"""

import json
import os
import re
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict

from prefect import get_client, get_run_logger, task
from prefect.artifacts import create_table_artifact
from prefect.client.schemas.filters import FlowRunFilter
from prefect.exceptions import PrefectException
from prefect.runtime import flow_run
from prefect.states import Crashed, State

from sortline.errors import SortlineError, TransientError
from sortline.io.files import path_exists, read_json, write_bytes
from sortline.orchestration.notifications import post_event
from sortline.orchestration.recovery import wait_for_dvc
from sortline.pipeline import paths
from sortline.pipeline.stages.scan import DEBOUNCE_ENV_VAR
from sortline.pipeline.workspace import Workspace
from sortline.project.stage_runner import FLOW_PID_ENV_VAR, acquire_flow_lock
from sortline.project.upgrade import require_current_template
from sortline.registry.decision import PromotionDecision
from sortline.registry.history import ChampionHistory, compute_file_sha256
from sortline.system.logs import configure_logging, hide_tracebacks
from sortline.system.processes import (
    build_environment,
    commit_paths,
    find_executable,
    get_current_commit,
    list_uncommitted_files,
    run_program,
)

SETTINGS_PATHS = ["params.yaml", "dvc.yaml", "flows"]
RESULT_PATHS = (
    "dvc.lock",
    paths.SPLIT_MANIFEST,
    paths.SECOND_SAMPLE,
    paths.TAGS,
    paths.METRICS,
    paths.CHAMPION_HISTORY,
)
# Holds the ID of the active flow run. A killed run leaves it behind.
ACTIVE_RUN_FILE = paths.STATE_DIRECTORY / "flow-run"
# A scheduled run is unattended, and a network copy can stall temporarily.
SCHEDULED_DEBOUNCE_SECONDS = 60
RETRY_DELAYS_SECONDS = [5, 30, 120]
PUSH_TIMEOUT_SECONDS = 4 * 3600


class RetrainSummary(TypedDict):
    headline: str
    reasons: list[str]
    warnings: list[str]
    promoted: bool
    needs_attention: bool
    version: int | None
    map50: float
    map50_95: float
    drift: list[str]
    report: str


def _is_transient_failure(_task: object, _run: object, state: State) -> bool:
    return isinstance(state.result(raise_on_failure=False), TransientError | OSError)


RETRY_OPTIONS: dict[str, Any] = {
    "retries": len(RETRY_DELAYS_SECONDS),
    "retry_delay_seconds": RETRY_DELAYS_SECONDS,
    "retry_condition_fn": _is_transient_failure,
}


@contextmanager
def only_run() -> Iterator[str | None]:
    """Hold the flow lock and recover from a killed run. Yield the champion's SHA-256, or None."""
    configure_logging()  # a scheduled run is a separate process
    hide_tracebacks()
    require_current_template(Path.cwd())
    _wait_for_dvc()  # before the flow lock, which would abort a manual `dvc repro`
    with acquire_flow_lock(Path.cwd()):
        if path_exists(ACTIVE_RUN_FILE):
            _mark_run_crashed(ACTIVE_RUN_FILE.read_text(encoding="utf-8"))
        write_bytes(ACTIVE_RUN_FILE, str(flow_run.id).encode())
        try:
            yield _read_champion_sha256()
        finally:
            ACTIVE_RUN_FILE.unlink(missing_ok=True)


def _wait_for_dvc() -> None:
    wait_for_dvc(Path.cwd(), get_run_logger().warning)


def _mark_run_crashed(run_id: str) -> None:
    """Set the flow run `run_id` and its unfinished tasks to Crashed, or Prefect shows them as running."""
    message = "The run was killed, or its machine lost power."
    with suppress(PrefectException, ValueError), get_client(sync_client=True) as client:
        for task_run in client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [run_id]})):
            if task_run.state and not task_run.state.is_final():
                client.set_task_run_state(task_run.id, Crashed(message=message), force=True)
        client.set_flow_run_state(run_id, Crashed(message=message), force=True)
    get_run_logger().warning("The run before this one was killed. This one goes on from where it stopped.")


def _read_champion_sha256() -> str | None:
    return ChampionHistory(paths.CHAMPION_HISTORY).champion or compute_file_sha256(paths.CHAMPION)


@task
def require_committed_settings() -> None:
    uncommitted_files = list_uncommitted_files(SETTINGS_PATHS)
    if uncommitted_files:
        raise SortlineError(
            f"A scheduled run does not use uncommitted settings. Commit or restore {', '.join(uncommitted_files)}."
        )


@task(**RETRY_OPTIONS)
def track_photos(commit_them: bool) -> None:
    """Add a source inside the project to DVC, so that a version's recorded commit can restore its images."""
    workspace = Workspace.from_project()
    params = workspace.params
    source = workspace.resolve_path(params.ingest.source).resolve()
    tracked_paths = [
        name
        for name in (params.qc.corrections, paths.TAGS.as_posix())
        if path_exists(Path(name)) and not Path(name).is_absolute() and ".." not in name
    ]
    if source.is_relative_to(workspace.root) and not params.ingest.demo_scene:
        name = source.relative_to(workspace.root).as_posix()
        if not run_program("git", "ls-files", "--", name):
            _wait_for_dvc()
            run_program("dvc", "add", name)
            generated_paths = (f"{name}.dvc", Path(name).with_name(".gitignore").as_posix())
            tracked_paths += [path for path in generated_paths if path_exists(Path(path))]
    if commit_them and tracked_paths:
        commit_paths("Track new photos and corrections", tracked_paths)


@task(task_run_name="{stage}", **RETRY_OPTIONS)
def run_stage(stage: str, scheduled: bool = False) -> None:
    """Run `stage` if DVC finds it out of date. Invalid data fails at once; transient errors are retried."""
    variables = {FLOW_PID_ENV_VAR: str(os.getpid())}
    if scheduled:
        variables[DEBOUNCE_ENV_VAR] = os.environ.get(DEBOUNCE_ENV_VAR, str(SCHEDULED_DEBOUNCE_SECONDS))
    _wait_for_dvc()
    lines = []
    with subprocess.Popen(
        [find_executable("dvc"), "repro", "--single-item", stage],
        env=build_environment(variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            if line.strip() and not line.startswith(("\t", "To track", "To enable", "Use `dvc push`")):
                lines.append(line.strip())
                get_run_logger().info("%s", lines[-1])
    if process.returncode:
        errors = [line.removeprefix("Error: ") for line in lines if line.startswith("Error: ")]
        message = f"Stage {stage} failed. {' '.join(errors or lines[-2:])}"
        if any(re.search(f"exited with {SortlineError.exit_code}$", line) for line in lines):
            raise SortlineError(message)
        raise TransientError(message)


@task(**RETRY_OPTIONS)
def stages_to_run() -> list[str]:
    """List the stages from the first outdated one onward. DVC skips those that turn out to be up to date."""
    _wait_for_dvc()
    changed_stages = json.loads(run_program("dvc", "status", "--json"))
    builtin_stages = list(paths.STAGES[1:])
    first_index = next(
        (index for index, name in enumerate(builtin_stages) if name in changed_stages), len(builtin_stages)
    )
    custom_stages = [
        name for name in changed_stages if name not in paths.STAGES and not name.endswith(".dvc")
    ]
    return builtin_stages[first_index:] + custom_stages


@task(**RETRY_OPTIONS)
def commit_and_push() -> None:
    result_paths = [Path(path).as_posix() for path in RESULT_PATHS if path_exists(Path(path))]
    if commit_paths("Record a scheduled retraining", result_paths):
        from sortline.pipeline.registration import open_workspace_registry

        with open_workspace_registry(Workspace.from_project(), write=True) as registry:
            version = registry.find_version_by_sha256(compute_file_sha256(paths.DETECTOR) or "")
            if version and "results_commit" not in version.tags:
                registry.set_version_tag(version, "results_commit", get_current_commit(registry.root))
    if run_program("dvc", "config", "core.remote", check=False).strip():
        _wait_for_dvc()
        get_run_logger().info("Pushing to DVC's remote, for at most %d s.", PUSH_TIMEOUT_SECONDS)
        run_program("dvc", "push", timeout_seconds=PUSH_TIMEOUT_SECONDS)


@task(**RETRY_OPTIONS)
def check_drift() -> list[str]:
    """Return how the newest images in `retrain.unlabelled` differ from the training set, if that is set."""
    workspace = Workspace.from_project()
    directory = workspace.params.retrain.unlabelled
    if not directory:
        return []
    from sortline.project.unlabeled_images import measure_directory_drift

    return measure_directory_drift(workspace.resolve_path(directory), workspace).reasons


@task
def summarise(stages: Sequence[str], champion_before: str | None, drift: Sequence[str]) -> RetrainSummary:
    """Record the run's result as an artifact, and call the webhook if it needs the user's attention."""
    decision, metrics = PromotionDecision.from_file(paths.PROMOTION_DECISION), read_json(paths.METRICS)
    gate_ran = "register" in stages
    summary: RetrainSummary = {
        "headline": decision.headline if gate_ran else "Nothing has changed, so nothing was trained.",
        "reasons": decision.reasons if gate_ran else [],
        "warnings": decision.warnings if gate_ran else [],
        "promoted": _read_champion_sha256() != champion_before,
        "needs_attention": gate_ran and decision.needs_attention,
        "version": decision.version,
        "map50": metrics["map50"],
        "map50_95": metrics["map50_95"],
        "drift": list(drift),
        "report": str(paths.REPORT.resolve()),
    }
    # A table, because Prefect would render markdown in a class's name.
    rows = [
        {"what": key, "value": str(item)}
        for key, value in summary.items()
        for item in (value if isinstance(value, list) else [value])
    ]
    create_table_artifact(rows, key="retrain-summary")
    if summary["needs_attention"]:
        call_webhook("attention", summary, return_state=True)  # a webhook error is not fatal
    return summary


@task(retries=2, retry_delay_seconds=5)
def call_webhook(event: str, details: Mapping[str, Any]) -> None:
    messages = [*details.get("warnings", ()), *(details.get("reasons", ()) if event == "attention" else ())]
    post_event(Path.cwd(), event, details, " ".join(messages))


def announce_failure(_flow: object, _run: object, state: State) -> None:
    post_event(Path.cwd(), "failed", {"headline": state.message})
