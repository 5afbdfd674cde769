"""A project's Prefect server. Prefect reads its settings on import, so call these functions first."""

import atexit
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from sortline.errors import TransientError
from sortline.io.files import is_directory, path_exists
from sortline.pipeline import paths
from sortline.system import servers
from sortline.system.memory import configure_garbage_collector
from sortline.system.processes import build_environment, find_executable

API_URL_ENV_VAR = "PREFECT_API_URL"
PREFECT_DIRECTORY = paths.STATE_DIRECTORY / "prefect"
INITIALIZED_MARKER = PREFECT_DIRECTORY / "whole"  # exists once Prefect's database is initialized
SCHEDULER_LOG = PREFECT_DIRECTORY / "server.log"
EPHEMERAL_SERVER_LOG = PREFECT_DIRECTORY / "run-server.log"


def configure_state_directory(root: Path) -> bool:
    """Set PREFECT_HOME to a directory in the project at `root`.

    Return False, and change nothing, if PREFECT_API_URL or PREFECT_HOME is already set.
    """
    if os.environ.get(API_URL_ENV_VAR) or "PREFECT_HOME" in os.environ:
        return False
    servers.stop_orphans(root / PREFECT_DIRECTORY)
    if not path_exists(root / INITIALIZED_MARKER):  # Prefect cannot resume a killed initialization
        shutil.rmtree(root / PREFECT_DIRECTORY, ignore_errors=True)
    (root / PREFECT_DIRECTORY).mkdir(parents=True, exist_ok=True)
    os.environ["PREFECT_HOME"] = str(root / PREFECT_DIRECTORY)
    return True


def start_ephemeral_server(root: Path) -> None:
    """Start a server that runs until this process exits, unless the user has configured Prefect.

    Prefect's built-in ephemeral server would print the tracebacks of its canceled tasks on shutdown.
    """
    if configure_state_directory(root):
        os.environ["PREFECT_UI_URL"] = ""  # otherwise each run links to a UI that is not served
        # Prefect sends its last logs and events just before the exit handlers run.
        exit_stack = ExitStack()
        atexit.register(exit_stack.close)
        command = [
            sys.executable,
            "-m",
            "uvicorn",
            "--factory",
            f"{__name__}:create_ephemeral_app",
            "--no-access-log",
        ]
        exit_stack.enter_context(
            _run_prefect_server(command, servers.find_free_port(), root / EPHEMERAL_SERVER_LOG)
        )
    check_server_health(root)


def create_ephemeral_app() -> object:
    """Create Prefect's ASGI application without the UI and the scheduler."""
    configure_garbage_collector()
    from prefect.server.api.server import create_app

    return create_app(ephemeral=True, final=True)


@contextmanager
def run_scheduler_server(root: Path, port: int) -> Iterator[psutil.Popen]:
    """Run a server with the UI and the scheduler on `port`. Prefect may already be imported."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with (
        _run_prefect_server(
            [find_executable("prefect"), "server", "start"], port, root / SCHEDULER_LOG
        ) as server,
        temporary_settings({PREFECT_API_URL: os.environ[API_URL_ENV_VAR]}),
    ):
        yield server


@contextmanager
def _run_prefect_server(command: Sequence[str], port: int, log_path: Path) -> Iterator[psutil.Popen]:
    os.environ[API_URL_ENV_VAR] = f"http://{servers.LOOPBACK_HOST}:{port}/api"
    command = [*command, "--host", servers.LOOPBACK_HOST, "--port", str(port)]
    with servers.run_server("The Prefect server", command, port, log_path, build_environment()) as server:
        yield server


def check_server_health(root: Path) -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        error = client.api_healthcheck()
    if error:
        raise TransientError(
            f"The Prefect server failed its health check ({error}). Check {API_URL_ENV_VAR}."
        )
    if is_directory(root / PREFECT_DIRECTORY):
        (root / INITIALIZED_MARKER).touch()
