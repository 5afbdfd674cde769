"""Validation issues reported by label loading and quality control (QC)."""

from dataclasses import dataclass
from typing import ClassVar, Literal

IssueAction = Literal["mended", "object set aside", "photo set aside", "file set aside", "left out", "note"]
# Maps each JSON value to its display name, in descending order of severity.
ACTION_DISPLAY_NAMES: dict[IssueAction, str] = {
    "file set aside": "File excluded",
    "photo set aside": "Photo excluded",
    "object set aside": "Object excluded",
    "left out": "Left out",
    "mended": "Fixed",
    "note": "Note",
}


@dataclass(frozen=True, slots=True)
class ValidationIssue:
    """One problem that was fixed, excluded or noted. `message` gives the cause and the remedy."""

    action: IssueAction
    kind: str
    file: str
    message: str
    line: int | None = None
    image_path: str = ""

    STORED_NAMES: ClassVar = {"image_path": "photo"}

    def __str__(self) -> str:
        location = f"{self.file}, line {self.line}" if self.line else self.file
        return f"{location}: {self.message}" if location else self.message
