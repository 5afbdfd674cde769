"""Inter-process file locks. Every wait is logged and has a timeout."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from sortline.errors import SortlineError

logger = logging.getLogger(__name__)

WAIT_TIMEOUT_ENV_VAR = "SORTLINE_WAIT_SECONDS"
WAIT_TIMEOUT_SECONDS = 3600
LOG_INTERVAL_SECONDS = 60


def wait_while_blocked(
    get_blocker: Callable[[], str | None], log: Callable[[str], object] = logger.info
) -> None:
    """Poll `get_blocker`, which describes what blocks this process, until it returns None or the wait times out."""
    timeout_seconds = float(os.environ.get(WAIT_TIMEOUT_ENV_VAR) or WAIT_TIMEOUT_SECONDS)
    start_time = next_log_time = time.monotonic()
    while blocker := get_blocker():
        if time.monotonic() >= next_log_time:
            log(f"Waiting for {blocker}, for at most {timeout_seconds:g} s.")
            next_log_time += LOG_INTERVAL_SECONDS
        if time.monotonic() - start_time >= timeout_seconds:
            raise SortlineError(
                f"Gave up after waiting {timeout_seconds:g} s for {blocker}. Let it finish or stop it, then run again."
            )
        time.sleep(0.5)


@contextmanager
def acquire_lock(lock_path: Path, holder: str) -> Iterator[None]:
    """Hold a file lock, which the OS releases if the process dies. `holder` describes its other user in messages."""
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_path)

    def try_acquire() -> str | None:
        with suppress(Timeout):
            lock.acquire(timeout=1)
        return None if lock.is_locked else holder

    wait_while_blocked(try_acquire)
    try:
        yield
    finally:
        lock.release()
