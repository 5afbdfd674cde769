"""Logging configuration for the commands. A program that uses the Python API configures logging itself."""

import logging
import os
import sys

from sortline.errors import SortlineError


def is_ddp_worker() -> bool:
    """Return whether this is a DDP process with a nonzero local rank. Only rank 0 prints and writes files."""
    return os.environ.get("LOCAL_RANK", "0") != "0"


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because a progress bar replaces it while it is displayed."""

    def emit(self, record: logging.LogRecord) -> None:
        if not is_ddp_worker():
            # A single write, so that concurrent output cannot split the line.
            print(f"{self.format(record)}\n", end="", file=sys.stderr, flush=True)


def configure_logging() -> None:
    """Print the `sortline` logger's messages from INFO up to standard error, unless it already has a handler."""
    logger = logging.getLogger("sortline")
    if logger.handlers:
        return
    logger.setLevel(logging.INFO)
    logger.addHandler(_StderrHandler())
    logger.propagate = False


def hide_tracebacks() -> None:
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_strip_traceback)


def _strip_traceback(record: logging.LogRecord) -> bool:
    """Remove the traceback of a `SortlineError` from a Prefect log record, as the CLI does."""
    if record.exc_info and isinstance(record.exc_info[1], SortlineError):
        record.exc_info = None
    return True
