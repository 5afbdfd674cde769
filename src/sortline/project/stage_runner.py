"""Run one stage for DVC, with locks that keep two runs from writing to a project concurrently."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from sortline.errors import SortlineError, TransientError, format_choice_hint
from sortline.pipeline import paths
from sortline.pipeline.registry_check import invalidate_stale_decision
from sortline.pipeline.workspace import Workspace
from sortline.project.upgrade import require_current_template
from sortline.system.locks import acquire_lock
from sortline.system.logs import is_ddp_worker

FLOW_PID_ENV_VAR = "SORTLINE_IN_FLOW"


def run_stage(name: str) -> None:
    if name not in paths.STAGES:
        raise SortlineError(f"There is no stage '{name}'. {format_choice_hint(name, paths.STAGES)}")
    is_first_stage = name == paths.STAGES[0]  # it always runs, and every other stage depends on it
    if is_first_stage:
        require_current_template(paths.find_project_root())
    workspace = Workspace.from_dvc_stage()
    if FLOW_PID_ENV_VAR not in os.environ:
        with acquire_flow_lock(workspace.output_directory):
            pass
    threading.Thread(target=_exit_with_parents, args=[_find_parent_processes()], daemon=True).start()
    stage_lock = acquire_lock(workspace / paths.STATE_DIRECTORY / "stage.lock", "a stage of another run")
    with nullcontext() if is_ddp_worker() else stage_lock:
        if is_first_stage:
            invalidate_stale_decision(workspace)
        workspace.run_stages(name, name)


@contextmanager
def acquire_flow_lock(directory: Path) -> Iterator[None]:
    """Hold the flow lock, or raise `TransientError`. The OS releases it on exit, so it is never stale."""
    (directory / paths.STATE_DIRECTORY).mkdir(exist_ok=True)
    lock = FileLock(directory / paths.STATE_DIRECTORY / "flow.lock")
    try:
        lock.acquire(timeout=1)
    except Timeout:
        raise TransientError(
            "`sortline retrain` is at work in this project. Run again once it has ended."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _find_parent_processes() -> list[psutil.Process]:
    """Return the nearest DVC ancestor process and the flow process, where they exist."""
    parents = psutil.Process().parents()
    flow_processes = [parent for parent in parents if str(parent.pid) == os.environ.get(FLOW_PID_ENV_VAR)]
    return [parent for parent in parents if _is_dvc_process(parent)][:1] + flow_processes


def _is_dvc_process(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any(Path(argument).stem == "dvc" for argument in process.cmdline()[:3])
    return False


def _exit_with_parents(parents: list[psutil.Process]) -> None:
    """Exit when one of `parents` dies: a killed DVC leaves its stage running, racing the next run."""
    with suppress(psutil.NoSuchProcess):
        while all(parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE for parent in parents):
            time.sleep(0.5)
    os._exit(1)
