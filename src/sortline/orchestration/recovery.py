"""Wait for DVC's locks, and remove the stale files that a killed run or a full disk leaves."""

import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from dvc.lock import LockError
from dvc.repo import Repo
from dvc.rwlock import SCHEMA as RWLOCK_SCHEMA
from dvc.schema import COMPILED_LOCKFILE_SCHEMA, COMPILED_SINGLE_STAGE_SCHEMA
from ruamel.yaml import YAML, YAMLError
from voluptuous import Invalid

from sortline.io.files import is_regular_file
from sortline.pipeline import paths
from sortline.system.locks import wait_while_blocked
from sortline.system.processes import run_program
from sortline.system.servers import is_alive

logger = logging.getLogger(__name__)

# DVC holds DVC_LOCK during a command. While a stage runs, it releases it and registers in DVC_STAGE_LOCKS.
DVC_LOCK, DVC_STAGE_LOCKS = Path(".dvc/tmp/lock"), Path(".dvc/tmp/rwlock")
# A temporary file that has not been modified for this long belongs to a killed process.
STALE_FILE_AGE_SECONDS = 3600


def wait_for_dvc(root: Path, log: Callable[[str], object] = logger.info) -> None:
    """Block until no DVC command is running in `root`, then remove stale files while holding DVC's lock."""
    with Repo(str(root)) as repo:

        def find_blocker() -> str | None:
            try:
                with repo.lock:
                    stage_owner = _find_stage_lock_owner(root)
                    if not stage_owner:
                        _remove_stale_files(root)
                    return stage_owner
            except LockError:
                with suppress(OSError, ValueError):
                    return _describe_process(int((root / DVC_LOCK).read_bytes()))
                return "another DVC command"

        wait_while_blocked(find_blocker, log)


def _find_stage_lock_owner(root: Path) -> str | None:
    lock_file = root / DVC_STAGE_LOCKS
    try:
        locks = RWLOCK_SCHEMA(json.loads(lock_file.read_bytes()))
    except OSError, ValueError, Invalid:
        return None
    readers = [reader for path_readers in locks["read"].values() for reader in path_readers]
    for owner in [*locks["write"].values(), *readers]:
        # After a reboot, a process that started later may have reused the PID.
        with suppress(psutil.Error):
            if (
                is_alive(owner["pid"])
                and psutil.Process(owner["pid"]).create_time() < lock_file.stat().st_mtime + 2
            ):
                return _describe_process(owner["pid"])
    return None


def _describe_process(pid: int) -> str:
    with suppress(psutil.Error):
        return f"`{' '.join(psutil.Process(pid).cmdline())}` (process {pid})"
    return f"DVC (process {pid})"


def _remove_stale_files(root: Path) -> None:
    """Remove stale locks and partial files. DVC and git do not write atomically or clean up after a kill."""
    (root / DVC_STAGE_LOCKS).unlink(missing_ok=True)
    git_locks = [*root.glob(".git/*.lock"), *root.glob(".git/refs/heads/**/*.lock")]
    if git_locks and not _is_git_running(root):
        for lock in git_locks:
            lock.unlink(missing_ok=True)
    for file in [
        root / "dvc.lock",
        *root.glob("datasets/*.dvc"),
        *(root / paths.CHAMPION_HISTORY).glob("*.dvc"),
    ]:
        if is_regular_file(file) and not _is_valid_dvc_file(file):
            file.unlink()
            run_program("git", "checkout", "HEAD", "--", str(file), cwd=root, check=False)
    for temporary_path in [*root.glob(".*.partial"), *root.glob("*/.*.partial")]:
        with suppress(OSError):
            if time.time() - temporary_path.stat().st_mtime > STALE_FILE_AGE_SECONDS:
                temporary_path.unlink()


def _is_git_running(root: Path) -> bool:
    """Return whether a git process runs in `root`. Git's lock files do not record their owner."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name() in ("git", "git.exe") and Path(process.cwd()).is_relative_to(root):
                return True
    return False


def _is_valid_dvc_file(file: Path) -> bool:
    try:
        document = YAML(typ="safe").load(file)
        (COMPILED_LOCKFILE_SCHEMA if file.suffix == ".lock" else COMPILED_SINGLE_STAGE_SCHEMA)(document)
    except YAMLError, Invalid:
        return False
    return True
