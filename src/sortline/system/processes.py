"""Run git, DVC and Prefect as subprocesses, from Sortline's own Python environment."""

import os
import subprocess
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from sortline.errors import SortlineError, TransientError


def build_environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return the subprocess environment. dvc.yaml needs `sortline` on PATH even without an activated virtualenv."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    return {**os.environ, "PATH": path, "PYTHONUTF8": "1", **(extra or {})}


def find_executable(program: str) -> str:
    return program if program == "git" else str(Path(sysconfig.get_path("scripts"), program))


def run_program(
    program: str,
    *arguments: str,
    cwd: Path | None = None,
    check: bool = True,
    timeout_seconds: float | None = None,
) -> str:
    """Run git or a script of this environment, and return its standard output.

    Raises:
        SortlineError: If `program` is not installed.
        TransientError: If it exceeds `timeout_seconds`, or `check` is True and its exit status is nonzero.
    """
    command_line = " ".join([program, *arguments])
    try:
        result = subprocess.run(
            [find_executable(program), *arguments],
            cwd=cwd,
            env=build_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            check=False,
            timeout=timeout_seconds,
        )
    except FileNotFoundError:
        raise SortlineError(f"{program} is not installed. Install it and run again.") from None
    except subprocess.TimeoutExpired:
        raise TransientError(
            f"`{command_line}` did not end in {timeout_seconds:g} s. Run it by hand to see why."
        ) from None
    if check and result.returncode:
        raise TransientError(f"`{command_line}` failed: {(result.stderr or result.stdout).strip()}")
    return result.stdout


def get_current_commit(cwd: Path) -> str:
    """Return the hash of HEAD, or "" if there is no commit."""
    return run_program("git", "rev-parse", "--verify", "-q", "HEAD", cwd=cwd, check=False).strip()


def list_uncommitted_files(paths: list[str], cwd: Path | None = None) -> list[str] | None:
    """Return the files under `paths` that differ from HEAD, or None outside a git repository."""
    try:
        status = run_program("git", "--no-optional-locks", "status", "--porcelain", "--", *paths, cwd=cwd)
    except TransientError:
        return None
    return [line[3:] for line in status.splitlines()]


def commit_paths(message: str, paths: list[str], cwd: Path | None = None) -> bool:
    """Commit `paths`, but no other staged changes. Return whether a commit was made.

    Args:
        message: The commit message.
        paths: Files or directories, relative to `cwd` and with forward slashes.
        cwd: A directory in the repository. Defaults to the current directory.
    """
    run_program("git", "add", "--", *paths, cwd=cwd)
    diff_arguments = ("diff", "--cached", "--name-only", "--relative", "--no-renames", "-z")
    staged_files = run_program("git", *diff_arguments, "--", *paths, cwd=cwd).split("\0")
    changed_paths = [path for path in paths if any(name.startswith(path) for name in staged_files)]
    if not changed_paths:
        return False
    default_identity = {"user.name": "Sortline", "user.email": "sortline@localhost"}
    missing_keys = [
        key for key in default_identity if not run_program("git", "config", key, cwd=cwd, check=False)
    ]
    identity_options = [part for key in missing_keys for part in ("-c", f"{key}={default_identity[key]}")]
    run_program("git", *identity_options, "commit", "-q", "-m", message, "--", *changed_paths, cwd=cwd)
    return True
