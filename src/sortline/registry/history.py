"""The champion history: a JSON log in git, and each model's files in DVC.

It does not depend on MLflow, so it survives the loss of a registry and is part of a clone.
"""

import json
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal

from sortline.errors import SortlineError
from sortline.io.files import (
    check_format_version,
    compute_sha256,
    is_regular_file,
    path_exists,
    read_json,
    write_json,
)

HISTORY_FORMAT = 1
HISTORY_FILENAME = "history.json"
# The files in a model directory. The labels and settings have the same names in the model's MLflow run.
DETECTOR_FILENAME, LABELS_FILENAME, SETTINGS_FILENAME, TAGS_FILENAME = (
    "detector.onnx",
    "split.parquet",
    "params.json",
    "tags.json",
)

ChampionAction = Literal["promoted", "promoted by hand", "imported", "rolled back"]


def format_current_time() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


@dataclass(frozen=True)
class ChampionChange:
    action: ChampionAction
    sha256: str  # of the champion after the change
    time: str
    version: int | None = None  # its version number in the registry at that time
    passed_over: str = ""  # SHA-256 of the newest trained model, if the user chose another

    @property
    def description(self) -> str:
        action_text = "put back on the line by a rollback" if self.action == "rolled back" else self.action
        return f"The champion was {action_text} on {self.time[:10]}."


class ChampionHistory:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.file = directory / HISTORY_FILENAME
        self.changes = self._read_changes() if path_exists(self.file) else []

    @property
    def champion(self) -> str | None:
        return self.changes[-1].sha256 if self.changes else None

    @property
    def previous_champions(self) -> list[str]:
        """The SHA-256 of each previous champion, oldest first. A rollback restores the last."""
        stack: list[str] = []
        for change in self.changes:
            if change.action == "rolled back":
                stack.pop()
            elif change.sha256 not in stack[-1:]:
                stack.append(change.sha256)
        return stack[:-1]

    @property
    def withdrawn_models(self) -> list[str]:
        """The SHA-256 of each model replaced by a former champion since a new model was last deployed."""
        withdrawn: list[str] = []
        deployed: list[str] = []
        for change in self.changes:
            withdrawn = [*withdrawn, deployed[-1]] if change.sha256 in deployed else []
            deployed.append(change.sha256)
        return [sha256 for sha256 in dict.fromkeys(withdrawn) if sha256 != self.champion]

    def has_been_champion(self, sha256: str | None) -> bool:
        return any(change.sha256 == sha256 for change in self.changes)

    def was_skipped(self, sha256: str) -> bool:
        return any(change.passed_over == sha256 for change in self.changes)

    @property
    def champion_by_history_hash(self) -> dict[str, str]:
        """The champion after each change, oldest first, keyed by the hash of the history up to it."""
        champion_by_hash, history_hash = {}, ""
        for change in self.changes:
            history_hash = compute_sha256(f"{history_hash} {change.time} {change.sha256}".encode())
            champion_by_hash[history_hash] = change.sha256
        return champion_by_hash

    def get_model_directory(self, sha256: str) -> Path:
        return self.directory / f"model-{sha256[:12]}"

    def append_changes(self, *changes: ChampionChange) -> None:
        self.changes += changes
        write_json(self.file, {"format": HISTORY_FORMAT, "changes": list(map(asdict, self.changes))})

    def _read_changes(self) -> list[ChampionChange]:
        try:
            document = read_json(self.file)
            check_format_version(document["format"], HISTORY_FORMAT, self.file)
            return [ChampionChange(**change) for change in document["changes"]]
        except json.JSONDecodeError, KeyError, TypeError:
            raise SortlineError(
                f"{self.file} is damaged, or holds a merge conflict. Restore it with `git restore`; in a merge, "
                "keep one side whole."
            ) from None


def compute_file_sha256(file: Path) -> str | None:
    return compute_sha256(file.read_bytes()) if is_regular_file(file) else None
