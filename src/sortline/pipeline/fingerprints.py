"""Hashes of each stage's source code, so that DVC reruns only the stages that an upgrade changes."""

import re
from functools import cache
from pathlib import Path

from sortline.io.files import compute_sha256, is_regular_file

PACKAGE_DIRECTORY = Path(__file__).parents[1]
IMPORT_PATTERN = re.compile(r"^\s*from sortline([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def compute_code_fingerprint(module: str) -> str:
    return compute_sha256("".join(map(_read_source, find_dependency_files(module))).encode())


def find_dependency_files(module: str) -> list[Path]:
    """Return the file of `module`, its transitive Sortline imports, and their page templates.

    `module` is relative to the package, such as "pipeline.stages.train".
    """
    files: set[Path] = set()
    pending = [_find_module_file(module)]
    while pending:
        file = pending.pop()
        if file and file not in files:
            files.add(file)
            # DVC tracks the settings' values, so a new setting of one stage need not rerun the others.
            pending += [] if file == _find_module_file("pipeline.params") else _find_imported_files(file)
            files.update(file.parent.glob("templates/*"))
    return sorted(files, key=Path.as_posix)


@cache
def _read_source(file: Path) -> str:
    return file.read_text(encoding="utf-8")


@cache
def _find_module_file(module: str) -> Path | None:
    stem = PACKAGE_DIRECTORY.joinpath(*module.split("."))
    return next(
        (file for file in (stem / "__init__.py", stem.with_suffix(".py")) if is_regular_file(file)), None
    )


@cache
def _find_imported_files(file: Path) -> list[Path | None]:
    imported_files = []
    for module, names in IMPORT_PATTERN.findall(_read_source(file)):
        # An imported name may be a module itself. Classes are skipped: some file systems are case-insensitive.
        imported_files += [_find_module_file(f"{module}.{name}") for name in re.findall(r"\b[a-z]\w*", names)]
        imported_files += [_find_module_file(module)] if module else []
    return imported_files
