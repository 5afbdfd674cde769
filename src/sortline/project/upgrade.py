"""`sortline upgrade`: a three-way merge of the project's files, from its template to this release's."""

import logging
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from ruamel.yaml import YAML

from sortline.errors import SortlineError
from sortline.io.files import path_exists, read_json, write_bytes, write_json
from sortline.pipeline import paths
from sortline.pipeline.params import read_yaml_document, validate_params
from sortline.pipeline.workspace import Workspace
from sortline.project.template import (
    ProjectTemplate,
    find_template_directory,
    load_current_template,
    load_original_template,
    read_text,
    write_template_record,
)
from sortline.project.yaml_merge import MergePreference, YamlMerger
from sortline.registry.settings import DATABASE_FILENAME
from sortline.system.processes import commit_paths, list_uncommitted_files, run_program

logger = logging.getLogger(__name__)

CONFLICT_START_MARKER, CONFLICT_END_MARKER = "<<<<<<< yours", ">>>>>>> this release"
# The lines of these files are independent, so a union merge keeps both sides.
UNION_MERGE_FILENAMES = (".gitignore", ".gitattributes", ".dvcignore")


@dataclass
class UpgradePlan:
    files: dict[str, str] = field(default_factory=dict)  # the new text of each file that changes
    changes: list[str] = field(default_factory=list)  # the settings whose value changes
    conflicts: list[str] = field(default_factory=list)
    is_committed: bool = False


def require_current_template(root: Path) -> None:
    plan = plan_upgrade(root, load_current_template())
    if plan.files or plan.conflicts:
        raise SortlineError(
            "This project's files are from another release of Sortline. Run `sortline upgrade` in "
            f"{root}. It keeps your settings and edits."
        )


def apply_upgrade(root: Path, prefer: MergePreference | None = None) -> UpgradePlan:
    """Merge the current template into the project at `root`, changing all files or none.

    The files are committed unless they had uncommitted edits. `prefer` is the side that wins conflicts; if it
    is None, a conflict raises `SortlineError`.
    """
    template = load_current_template()
    plan = plan_upgrade(root, template, prefer)
    if plan.conflicts:
        message = (
            "Nothing was changed, because your edits conflict with this release. Undo them and run again, or "
            "choose a side for all conflicts with `--prefer mine` or `--prefer new`."
        )
        raise SortlineError("\n".join([message, *plan.conflicts]))
    # The journal holds the text of upgraded, uncommitted files. A file edited since is left to the user.
    journal_path = root / paths.STATE_DIRECTORY / "upgrade-uncommitted.json"
    pending = {
        name: text
        for name, text in (read_json(journal_path) if path_exists(journal_path) else {}).items()
        if path_exists(root / name) and read_text(root / name) == text
    }
    if not plan.files and not prefer and not pending:
        return plan
    if paths.PARAMS.name in plan.files:
        validate_params(YAML().load(plan.files[paths.PARAMS.name]), f"{paths.PARAMS} after the upgrade")
    new_files = [name for name in plan.files if name not in pending]
    should_commit = not new_files or list_uncommitted_files(new_files, root) == []
    if should_commit:
        write_json(journal_path, pending | plan.files)
    for name, text in plan.files.items():
        file = root / name
        line_ending = "\r\n" if path_exists(file) and b"\r\n" in file.read_bytes() else "\n"
        write_bytes(file, text.replace("\n", line_ending).encode())
    write_template_record(root, template)  # last, so that the next upgrade completes a killed one
    plan.files = pending | plan.files
    if should_commit:
        commit_paths("Upgrade the Sortline project", [*plan.files, paths.TEMPLATE_RECORD.name], root)
        plan.is_committed = True
    journal_path.unlink(missing_ok=True)
    if path_exists(root / paths.CHAMPION) or path_exists(root / DATABASE_FILENAME):
        _record_champion(root)
    return plan


def _record_champion(root: Path) -> None:
    """Record the champion in git now, so that a clone made before the next run has it too."""
    from sortline.project.versions import repair_deployment  # MLflow takes seconds to import

    try:
        repair_deployment(Workspace.from_project(root))
    except SortlineError as error:
        logger.warning(f"The next run will record the champion in git. It cannot be done now: {error}")


def plan_upgrade(root: Path, template: ProjectTemplate, prefer: MergePreference | None = None) -> UpgradePlan:
    plan = UpgradePlan()
    if root.resolve() == find_template_directory():
        return plan
    original = load_original_template(root)
    for name, new in template.items():
        base, file = original.get(name), root / name
        # A file that the user deleted is not restored.
        if base == new or (base is not None and not path_exists(file)):
            continue
        local = read_text(file) if path_exists(file) else ""
        if name.endswith(".yaml") and local:
            merged = _merge_yaml(file, base or "", local, new, prefer, plan)
        else:
            merged = _merge_lines(name, base or "", local, new, prefer, plan)
        if merged != local:
            plan.files[name] = merged
    return plan


def _merge_yaml(
    file: Path, base: str, local: str, new: str, prefer: MergePreference | None, plan: UpgradePlan
) -> str:
    document = read_yaml_document(file)  # reports the line of a syntax error
    merger = YamlMerger(file.name, is_settings_file=file.name == paths.PARAMS.name, prefer=prefer)
    if merger.is_settings_file and isinstance(document, dict):
        # Reject a project from a newer release.
        validate_params({"format": document.get("format")}, str(file))
    try:
        merged = merger.merge_documents(base, local, new)
    except ValueError as error:
        raise SortlineError(f"{file}: {error}. Correct it.") from None
    plan.conflicts += merger.conflicts
    plan.changes += merger.changes if merger.is_settings_file else []
    return merged


def _merge_lines(
    name: str, base: str, local: str, new: str, prefer: MergePreference | None, plan: UpgradePlan
) -> str:
    if Path(name).name in UNION_MERGE_FILENAMES:
        options = ["--union"]
    else:
        options = {"mine": ["--ours"], "new": ["--theirs"], None: []}[prefer]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, text_by_label = (
            Path(temporary_directory),
            {"yours": local, "before": base, "this release": new},
        )
        for label, text in text_by_label.items():
            (directory / label).write_bytes(text.encode())
        run_program("git", "merge-file", *options, *text_by_label, cwd=directory, check=False)
        merged = read_text(directory / "yours")
    for conflict in merged.split(CONFLICT_START_MARKER)[1:]:
        conflict_body = conflict.partition(CONFLICT_END_MARKER)[0]
        plan.conflicts.append(f"{name}:\n{CONFLICT_START_MARKER}{conflict_body}{CONFLICT_END_MARKER}")
    return merged
