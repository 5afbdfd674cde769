"""`sortline init`: create a git and DVC project from the template."""

import json
import logging
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from ruamel.yaml import YAML

from sortline.errors import SortlineError, format_choice_hint
from sortline.io.files import is_directory, is_regular_file, path_exists
from sortline.io.source import DataSource
from sortline.models.variants import MODEL_VARIANTS
from sortline.pipeline import paths
from sortline.pipeline.params import apply_override, read_yaml_document, validate_params
from sortline.project.template import (
    TEMPLATE_FILES,
    find_template_directory,
    load_current_template,
    write_template_record,
)
from sortline.system.processes import commit_paths, run_program

logger = logging.getLogger(__name__)

COPIED_SOURCE_DIRECTORY = Path("datasets/photos")
TRACKED_PATHS = (
    *TEMPLATE_FILES, paths.TEMPLATE_RECORD.name, f"{COPIED_SOURCE_DIRECTORY.as_posix()}.dvc", "datasets/.gitignore",
)  # fmt: skip
# Everything that `init` may create, relative to the project.
CREATED_PATHS = (".", ".git", ".dvc", "datasets", "flows", COPIED_SOURCE_DIRECTORY, *TRACKED_PATHS)


def init_project(
    directory: Path,
    source: Path | None = None,
    copy: bool = False,
    settings: Sequence[str] = (),
    preset: str | None = None,
) -> None:
    """Create a project in `directory` and commit it. On failure, remove everything that was created.

    Args:
        source: Location of the images and labels, written to `ingest.source`.
        copy: Copy `source` into the project and track it with DVC.
        settings: `key=value` overrides for params.yaml. They take precedence over `preset`.
        preset: Name of a model in `MODEL_VARIANTS` whose preset settings are applied.
    """
    directory = directory.resolve()  # "absent/../existing" must not count as new
    if is_regular_file(directory) or any(
        path_exists(directory / name) for name in (*TEMPLATE_FILES, COPIED_SOURCE_DIRECTORY)
    ):
        raise SortlineError(
            f"{directory} already holds files that a new project would replace. Give a new folder."
        )
    if copy and not source:
        raise SortlineError("--copy needs --source, the folder to copy.")
    document = read_yaml_document(find_template_directory() / paths.PARAMS)
    # On a shared MLflow server, two projects with the same name would overwrite each other's champion alias.
    document["register"]["name"] = re.sub(r"[/:%@]", "-", directory.name)
    if source:
        DataSource(source).list_image_paths("Give the folder with your photos and their labels.")
        if directory.is_relative_to(source.resolve()):
            raise SortlineError(
                f"{directory} is inside --source {source}, which is never changed. Make the project elsewhere."
            )
        document["ingest"]["source"] = (COPIED_SOURCE_DIRECTORY if copy else source.resolve()).as_posix()
    if preset:
        if preset.lower() not in MODEL_VARIANTS:
            raise SortlineError(
                f"There is no preset '{preset}'. {format_choice_hint(preset, MODEL_VARIANTS)}"
            )
        variant = MODEL_VARIANTS[preset.lower()]
        overridden_keys = [assignment.partition("=")[0].strip() for assignment in settings]
        has_user_source = source or "ingest.source" in overridden_keys
        preset_values = {
            "train.model": preset.lower(),
            **variant.preset,
            **({} if has_user_source else variant.demo_overrides),
        }
        # An explicit train.steps replaces the preset's train.epochs.
        if "train.steps" in overridden_keys:
            preset_values.pop("train.epochs", None)
        settings = [*(f"{key}={json.dumps(value)}" for key, value in preset_values.items()), *settings]
    for assignment in settings:
        apply_override(document, assignment)
    for section, key in (
        ("split", "file"),
        ("qc", "second_labels"),
        ("eed", "backgrounds"),
        ("train", "pretrained"),
        ("train", "weights"),
        ("retrain", "unlabelled"),
    ):
        # Command-line paths are relative to the working directory, and params.yaml's to the project.
        user_value = document[section].get(key)
        if isinstance(user_value, str) and path_exists(Path(user_value)):
            document[section][key] = Path(user_value).resolve().as_posix()
    validate_params(document, "--set")

    new_paths = [directory / name for name in CREATED_PATHS if not path_exists(directory / name)]
    try:
        _write_project(directory, document, source if copy else None)
    except BaseException:
        # A partial project would make the next `init` reject the directory.
        if path_exists(directory / ".git"):
            staged_paths = [name for name in TRACKED_PATHS if directory / name in new_paths]
            run_program(
                "git",
                "rm",
                "--cached",
                "--force",
                "--ignore-unmatch",
                *staged_paths,
                cwd=directory,
                check=False,
            )
        for path in filter(path_exists, new_paths):
            if is_directory(path):
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()
        raise


def _write_project(directory: Path, document: object, source_to_copy: Path | None) -> None:
    for name in TEMPLATE_FILES:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(find_template_directory() / name, directory / name)
    write_params(document, directory / paths.PARAMS)
    write_template_record(directory, load_current_template())
    run_program("git", "init", "-q", cwd=directory)
    tracked_paths = [*TEMPLATE_FILES, paths.TEMPLATE_RECORD.name]
    if source_to_copy:
        _copy_source(source_to_copy, directory / COPIED_SOURCE_DIRECTORY)
        run_program("dvc", "add", COPIED_SOURCE_DIRECTORY.as_posix(), cwd=directory)
        tracked_paths += [f"{COPIED_SOURCE_DIRECTORY.as_posix()}.dvc", "datasets/.gitignore"]
    commit_paths("Start a Sortline project", tracked_paths, directory)


def write_params(document: object, path: Path) -> None:
    yaml = YAML()
    yaml.width = 4096
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    yaml.dump(document, path)


def _copy_source(location: Path, output_directory: Path) -> None:
    """Copy the files that Sortline reads from `location`. The copies are always writable."""
    source = DataSource(location)
    for name in {source.get_disk_path(entry.path) for entry in source.list_entries()}:
        if not is_regular_file(source.directory / name):
            logger.warning(
                f"{source.directory / name} is a pipe, a broken link or has a faulty name, and was not copied."
            )
            continue
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.directory / name, output_directory / name)
