"""Labeling queues: the directories of suggested and captured frames that `sortline browse` displays."""

from pathlib import Path

from sortline.data.writing import require_outside_source
from sortline.io.files import is_directory, path_exists, read_json, write_json
from sortline.io.source import DataSource
from sortline.pipeline import paths
from sortline.pipeline.workspace import Workspace

DEFAULT_QUEUE_DIRECTORY = paths.LABELING_QUEUE / "next"
QUEUE_LIST_FILENAME = "queues.json"


def list_queue_directories(workspace: Workspace) -> list[Path]:
    """Return the default directory and those that `suggest` or `watch` registered, if they still exist."""
    list_path = workspace.state_directory / QUEUE_LIST_FILENAME
    registered_directories = map(Path, read_json(list_path) if path_exists(list_path) else [])
    return [
        directory
        for directory in dict.fromkeys([workspace.root / DEFAULT_QUEUE_DIRECTORY, *registered_directories])
        if is_directory(directory)
    ]


def register_queue(workspace: Workspace, directory: Path) -> None:
    directories = {*list_queue_directories(workspace), directory.resolve()} - {
        workspace.root / DEFAULT_QUEUE_DIRECTORY
    }
    write_json(workspace.state_directory / QUEUE_LIST_FILENAME, sorted(map(str, directories)))


def add_capture_queue(workspace: Workspace, directory: Path) -> None:
    # Frames in the source or the corrections directory would be trained on before their labels are reviewed.
    require_outside_source(directory, workspace.source)
    require_outside_source(directory, DataSource(workspace.resolve_path(workspace.params.qc.corrections)))
    register_queue(workspace, directory)
