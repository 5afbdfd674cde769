"""The `sortline browse` session, from database startup to App shutdown."""

import atexit
import logging
import os
import time
import webbrowser
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock, Timeout
from pymongo.errors import PyMongoError

from sortline.browse.contents import compute_contents_fingerprint, load_project_contents
from sortline.browse.database import DATABASE_URI_ENV_VAR, run_database
from sortline.browse.saving import EditSaver
from sortline.errors import SortlineError, TransientError
from sortline.io.files import compute_sha256
from sortline.pipeline.workspace import Workspace
from sortline.system.servers import LOOPBACK_HOST, raise_interrupt_on_signals, require_free_port

logger = logging.getLogger(__name__)

# The App's own edits are saved immediately. Polling covers edits made from Python, and retries.
SAVE_INTERVAL_SECONDS = 2
FINGERPRINT_KEY = "inputs"


def browse_project(port: int, open_app: bool) -> None:
    """Update the project's FiftyOne dataset and, if `open_app`, serve the App on `port` until Ctrl-C.

    Call it at most once per process: FiftyOne keeps its database connection until the process exits.
    """
    workspace = Workspace.from_project()
    workspace.state_directory.mkdir(exist_ok=True)
    # FiftyOne uses the database in an atexit handler. Handlers run in reverse order, so register this first.
    exit_stack = ExitStack()
    atexit.register(exit_stack.close)
    try:
        exit_stack.enter_context(FileLock(workspace.state_directory / "browse.lock", timeout=0))
    except Timeout:
        raise SortlineError(
            "`sortline browse` is already open for this project. Use that one, or stop it."
        ) from None
    if open_app:
        require_free_port(port, "FiftyOne")
    exit_stack.enter_context(raise_interrupt_on_signals())
    exit_stack.enter_context(run_database(workspace.state_directory / "mongodb"))
    dataset = _open_dataset(workspace.root)
    saver = EditSaver(dataset, workspace)
    saver.recover_unsaved_edits()
    _update_dataset_if_stale(dataset, workspace)
    saver.start_tracking()
    if open_app:
        try:
            _serve_until_interrupted(dataset, saver.save_changes, port)
        except PyMongoError:
            raise TransientError("MongoDB has stopped answering. Run `sortline browse` again.") from None


def _open_dataset(root: Path) -> Any:
    # FiftyOne reads these variables and the database URI at import time.
    os.environ["FIFTYONE_PLUGINS_DIR"] = str(Path(__file__).with_name("plugin"))
    os.environ["FIFTYONE_SERVER"] = "1"
    os.environ.setdefault("FIFTYONE_LOGGING_LEVEL", "ERROR")
    import fiftyone as fo

    # On a shared server, the path hash distinguishes two copies of one project.
    name = f"sortline-{root.name[:40]}-{compute_sha256(bytes(root))[:6]}"
    try:
        return fo.load_dataset(name) if fo.dataset_exists(name) else fo.Dataset(name, persistent=True)
    except (OSError, PyMongoError) as error:
        raise SortlineError(
            f"FiftyOne {fo.__version__} cannot use the database: {str(error).partition('. See')[0]}. Sortline never "
            f"migrates a shared one. Install the FiftyOne version that it has, or unset {DATABASE_URI_ENV_VAR}."
        ) from None


def _update_dataset_if_stale(dataset: Any, workspace: Workspace) -> None:
    from sortline.browse.samples import update_dataset

    fingerprint = compute_contents_fingerprint(workspace)
    if dataset.info.get(FINGERPRINT_KEY) == fingerprint:
        logger.info(f"The FiftyOne dataset {dataset.name} is up to date.")
        return
    logger.info(f"Building the FiftyOne dataset {dataset.name}.")
    contents = load_project_contents(workspace)
    dataset.info = {}  # so that a partial build is never mistaken for user edits
    update_dataset(dataset, contents, workspace.state_directory)
    dataset.info = {FINGERPRINT_KEY: fingerprint}


def _serve_until_interrupted(dataset: Any, save: Callable[[], str], port: int) -> None:
    from sortline.browse import actions, views
    from sortline.browse.server import create_autosave_app, serve_app

    views.reload_crop_views(dataset)
    start_page = f"/datasets/{quote(dataset.name)}?view={views.get_initial_view_slug(dataset)}"
    url = f"http://{LOOPBACK_HOST}:{port}"
    app = create_autosave_app(start_page, save, lambda: actions.propagate_crop_tags(dataset))
    with suppress(KeyboardInterrupt), serve_app(app, port) as server:
        logger.info(f"FiftyOne is at {url}. Edits are saved as you make them. Ctrl-C ends it.")
        webbrowser.open(url)
        while server.is_alive():
            time.sleep(SAVE_INTERVAL_SECONDS)
            save()
        raise TransientError(f"FiftyOne's server on port {port} has stopped. Run `sortline browse` again.")
    error_message = save()
    if error_message:
        raise TransientError(f"{error_message} Fix that and run `sortline browse` again.")
