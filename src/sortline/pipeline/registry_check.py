"""Invalidation of the `register` stage after a change of the registry or the champion, which DVC does not track."""

import os

from sortline.errors import SortlineError
from sortline.io.files import compute_sha256, path_exists, write_bytes
from sortline.pipeline import paths
from sortline.pipeline.workspace import Workspace
from sortline.registry.history import HISTORY_FILENAME, compute_file_sha256
from sortline.registry.settings import DATABASE_FILENAME, TRACKING_URI_ENV_VAR

# Holds the hash of the last consistent state, so that a no-op run need not import MLflow.
CONSISTENCY_MARKER = paths.STATE_DIRECTORY / "registry-agreed"


def invalidate_stale_decision(workspace: Workspace) -> None:
    """Delete the promotion decision if the deployment is inconsistent, so that DVC reruns `register`."""
    decision_path, marker_path = workspace / paths.PROMOTION_DECISION, workspace.root / CONSISTENCY_MARKER
    if workspace.is_experiment or not path_exists(decision_path):
        return
    state_hash = _compute_state_hash(workspace)
    if (
        not os.environ.get(TRACKING_URI_ENV_VAR)
        and path_exists(marker_path)
        and marker_path.read_bytes() == state_hash
    ):
        return
    if _is_deployment_consistent(workspace):
        write_bytes(marker_path, state_hash)
    else:
        decision_path.unlink()


def _is_deployment_consistent(workspace: Workspace) -> bool:
    from sortline.pipeline.registration import open_deployment

    try:
        with open_deployment(workspace) as deployment:
            version = deployment.registry.find_version_by_sha256(
                compute_file_sha256(workspace / paths.DETECTOR) or ""
            )
            return bool(version) and not deployment.find_inconsistencies()
    except SortlineError:  # `register` raises the same error and reports it
        return False


def _compute_state_hash(workspace: Workspace) -> bytes:
    files = (DATABASE_FILENAME, paths.CHAMPION_HISTORY / HISTORY_FILENAME, paths.CHAMPION, paths.DETECTOR)
    return compute_sha256(
        repr([compute_file_sha256(workspace.root / file) for file in files]).encode()
    ).encode()
