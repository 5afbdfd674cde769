"""Run the project's Prefect flow once, or serve it on a cron schedule."""

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from sortline.errors import SortlineError, TransientError
from sortline.orchestration import prefect_server
from sortline.orchestration.notifications import post_event
from sortline.pipeline import paths
from sortline.pipeline.workspace import Workspace
from sortline.project.upgrade import require_current_template
from sortline.system import servers

if TYPE_CHECKING:  # Prefect reads its settings when it is imported
    from prefect import Flow

    from sortline.project.tasks import RetrainSummary

logger = logging.getLogger(__name__)

FLOW_ENTRYPOINT = "flows/retrain.py:retrain"


def _find_up_to_date_project() -> Path:
    root = paths.find_project_root().resolve()
    try:
        require_current_template(root)
    except SortlineError as error:  # a service has no other way to report a startup failure
        with suppress(OSError):
            post_event(root, "failed", {"headline": str(error)})
        raise
    return root


@contextmanager
def _load_project_flow(root: Path) -> Iterator[Flow]:
    """Yield the user's flow with `root` as the working directory, because the flow uses relative paths."""
    from prefect.flows import load_flow_from_entrypoint

    with chdir(root):
        yield load_flow_from_entrypoint(FLOW_ENTRYPOINT)


def run_flow_once() -> RetrainSummary:
    root = _find_up_to_date_project()
    prefect_server.start_ephemeral_server(root)
    with _load_project_flow(root) as flow, servers.raise_interrupt_on_signals():
        summary: RetrainSummary = flow()
        return summary


def serve_flow(cron: str, port: int) -> None:
    root = _find_up_to_date_project()
    prefect_server.configure_state_directory(root)
    with _load_project_flow(root) as flow:
        from prefect.client.schemas.objects import ConcurrencyLimitConfig
        from prefect.client.schemas.schedules import CronSchedule
        from tzlocal import get_localzone_name

        try:
            schedule = CronSchedule(cron=cron, timezone=get_localzone_name())
        except ValueError:
            raise SortlineError(
                f"--cron must be a cron expression, got '{cron}'. Every night at two is '0 2 * * *'."
            ) from None
        # Prefect rejects some characters in a name, and parses a dot as the start of a file extension.
        name = re.sub(r"[/\\%&<>.]", "-", Workspace.from_project(root).params.registry.name)
        with (
            suppress(KeyboardInterrupt),
            servers.raise_interrupt_on_signals(),
            _ensure_prefect_server(root, port),
        ):
            prefect_server.check_server_health(root)
            flow.serve(
                name,
                schedules=[schedule],
                parameters={"scheduled": True},
                # Cancel a run that is due while another is active; a limit alone would queue it.
                global_limit=ConcurrencyLimitConfig(limit=1, collision_strategy="CANCEL_NEW"),
                print_starting_message=False,
            )


@contextmanager
def _ensure_prefect_server(root: Path, port: int) -> Iterator[None]:
    if os.environ.get(prefect_server.API_URL_ENV_VAR):
        yield
        return
    stop_event = threading.Event()
    with prefect_server.run_scheduler_server(root, port) as server:
        threading.Thread(target=_exit_with_server, args=[server, stop_event, root], daemon=True).start()
        logger.info(f"The schedule and its runs are at http://{servers.LOOPBACK_HOST}:{port}")
        try:
            yield
        finally:
            stop_event.set()


def _exit_with_server(server: psutil.Popen, stop_event: threading.Event, root: Path) -> None:
    """Exit this process if `server` dies before `stop_event` is set.

    Without its server, Prefect's runner would stay alive, start no run, and hang on shutdown.
    """
    while servers.is_alive(server.pid):
        if stop_event.wait(1):
            return
    if stop_event.is_set():
        return
    log_path = root / prefect_server.SCHEDULER_LOG
    message = (
        f"The Prefect server has stopped, so no more runs are scheduled. See {log_path}, and start again."
    )
    logger.error(f"Error: {message}")
    with suppress(OSError):
        post_event(root, "failed", {"headline": message})
    servers.stop_processes(psutil.Process().children(recursive=True))
    os._exit(TransientError.exit_code)
