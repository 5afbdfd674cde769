"""`sortline registry ui`: serve the MLflow UI for the project."""

import logging
import sys
import time
import webbrowser
from contextlib import suppress

from sortline.errors import SortlineError
from sortline.pipeline.registration import open_workspace_registry
from sortline.pipeline.workspace import Workspace
from sortline.project.versions import promote_version
from sortline.registry.client import CHAMPION_ALIAS
from sortline.registry.database import get_database_uri
from sortline.system.processes import build_environment, find_executable
from sortline.system.servers import LOOPBACK_HOST, run_server

logger = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 1


def run_mlflow_server(workspace: Workspace, port: int) -> None:
    # write=True updates the artifact paths of a moved project, which the UI needs.
    with open_workspace_registry(workspace, write=True) as registry:
        if not registry.is_local:
            raise SortlineError("The registry is at MLFLOW_TRACKING_URI. Open that server's own pages.")
        runs_fragment = (
            f"#/experiments/{registry.get_or_create_experiment_id()}/runs?workflowType=machine_learning"
        )
        aliased_version = registry.get_aliases().get(CHAMPION_ALIAS)
    command = [find_executable("mlflow"), "server", "--backend-store-uri", get_database_uri(workspace.root)]
    command += ["--host", LOOPBACK_HOST, "--port", str(port), "--workers", "1", "--no-serve-artifacts"]
    # MLflow's job runner would keep several processes busy with jobs that Sortline does not use.
    environment = build_environment({"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})
    log_path = workspace.state_directory / "mlflow" / "server.log"
    with suppress(KeyboardInterrupt), run_server("MLflow", command, port, log_path, environment) as server:
        url = f"http://{LOOPBACK_HOST}:{port}/{runs_fragment}"
        logger.info(
            f"The project's runs are at {url}\nMoving the alias there changes the line's model. Ctrl-C ends it."
        )
        if sys.stdout.isatty():
            webbrowser.open(url)
        while server.poll() is None:
            time.sleep(POLL_INTERVAL_SECONDS)
            aliased_version = _sync_champion_alias(workspace, aliased_version)
        raise SortlineError(f"MLflow stopped. See {log_path}.")


def _sync_champion_alias(workspace: Workspace, previous_version: int | None) -> int | None:
    """Promote the aliased version if it is no longer `previous_version`, and return its number."""
    aliased_version = previous_version
    try:
        with open_workspace_registry(workspace) as registry:
            aliased_version = registry.get_aliases().get(CHAMPION_ALIAS)
        if aliased_version and aliased_version != previous_version:
            logger.info(f"Version {promote_version(workspace, CHAMPION_ALIAS)} is the champion.")
    except SortlineError as error:
        logger.warning(f"The line's model was not changed. {error}")
    return aliased_version
