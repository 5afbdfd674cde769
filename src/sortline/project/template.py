"""The template files that are copied into a project, and the project's record of their original text."""

import json
from difflib import SequenceMatcher
from pathlib import Path

from sortline.errors import SortlineError
from sortline.io.files import (
    check_format_version,
    decode_text,
    is_directory,
    path_exists,
    read_json,
    write_json,
)
from sortline.pipeline import paths
from sortline.pipeline.fingerprints import PACKAGE_DIRECTORY

TEMPLATE_FILES = (
    "dvc.yaml", "params.yaml", "flows/retrain.py", "datasets/README.md",
    ".gitignore", ".gitattributes", ".dvcignore", ".dvc/config", ".dvc/.gitignore",
)  # fmt: skip
TEMPLATE_RECORD_FORMAT = 1
# Format 1 projects have no template record, so the package ships the templates that they were created from.
FORMAT_1_TEMPLATES = Path(__file__).with_name("format-1-templates.json")

type ProjectTemplate = dict[str, str]  # file text by project-relative path


def find_template_directory() -> Path:
    """Return the wheel's template directory, or the checkout root in an editable install."""
    return (
        PACKAGE_DIRECTORY / "template"
        if is_directory(PACKAGE_DIRECTORY / "template")
        else PACKAGE_DIRECTORY.parents[1]
    )


def load_current_template() -> ProjectTemplate:
    return {name: read_text(find_template_directory() / name) for name in TEMPLATE_FILES}


def read_text(file: Path) -> str:
    return decode_text(file.read_bytes(), str(file))


def write_template_record(root: Path, template: ProjectTemplate) -> None:
    files = {name: text.split("\n") for name, text in template.items()}  # as lines, for `git diff`
    write_json(root / paths.TEMPLATE_RECORD, {"format": TEMPLATE_RECORD_FORMAT, "files": files})


def load_original_template(root: Path) -> ProjectTemplate:
    """Load the template that the project at `root` was created from or last upgraded to."""
    record_path = root / paths.TEMPLATE_RECORD
    if not path_exists(record_path):
        return _find_nearest_format_1_template(read_text(root / "dvc.yaml"))
    try:
        document = read_json(record_path)
    except json.JSONDecodeError as error:
        raise SortlineError(
            f"{record_path}, line {error.lineno}: the file is damaged. "
            f"Restore it with `git restore {record_path.name}`."
        ) from None
    check_format_version(document["format"], TEMPLATE_RECORD_FORMAT, record_path)
    return _join_lines(document["files"])


def _find_nearest_format_1_template(dvc_yaml_text: str) -> ProjectTemplate:
    """Return the format 1 template whose dvc.yaml, which users seldom edit, is closest to `dvc_yaml_text`.

    The second stored template lists only the files that differ from the first.
    """
    first_template, changed_files = map(_join_lines, read_json(FORMAT_1_TEMPLATES))
    lines = dvc_yaml_text.split("\n")
    return max(
        (first_template | changed_files, first_template),
        key=lambda template: SequenceMatcher(None, template["dvc.yaml"].split("\n"), lines).ratio(),
    )


def _join_lines(files: dict[str, list[str]]) -> ProjectTemplate:
    return {name: "\n".join(lines) for name, lines in files.items()}
