"""Progress reporting: a progress bar on a terminal, periodic log messages otherwise."""

import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from sortline.system.logs import is_ddp_worker

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 15

_display_lock = threading.RLock()


def track_progress[Item](items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    with _report_progress(description) as report_progress:
        for index, item in enumerate(items):
            report_progress(index / max(total, 1), f"{index} of {total}")
            yield item


@contextmanager
def show_progress(description: str) -> Iterator[Callable[[int, float, float], None]]:
    """Yield a callback `(step, fraction, elapsed_seconds)`, for a run whose step count is not known in advance."""
    with _report_progress(description) as report_progress:

        def report_step(step: int, fraction: float, elapsed_seconds: float) -> None:
            if fraction < 1:
                remaining_minutes = math.ceil(elapsed_seconds * (1 - fraction) / fraction / 60)
                report_progress(
                    fraction,
                    f"step {step:,} of {round(step / fraction):,}, about {remaining_minutes} min left",
                )

        yield report_step


@contextmanager
def _report_progress(description: str) -> Iterator[Callable[[float, str], None]]:
    """Yield a callback that takes the completed fraction, for the bar, and a message, for the log."""
    if sys.stderr.isatty() and logger.isEnabledFor(logging.INFO) and not is_ddp_worker():
        with _show_progress_bar(description) as update_bar:
            yield lambda fraction, _: update_bar(fraction)
        return
    last_log_time = time.monotonic()

    def log_progress(_: float, message: str) -> None:
        nonlocal last_log_time
        if time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
            logger.info(f"{description}: {message}")
            last_log_time = time.monotonic()

    yield log_progress


@contextmanager
def _show_progress_bar(description: str) -> Iterator[Callable[[float], None]]:
    """Yield a callback that updates a new bar. Concurrent tasks share one display."""
    with _display_lock:
        display = _get_progress_display()
        task = display.add_task(description, total=1)
        display.start()
    try:
        yield lambda fraction: display.update(task, completed=fraction)
    finally:
        with _display_lock:
            display.remove_task(task)
            if not display.tasks:
                display.stop()


@cache
def _get_progress_display() -> Any:
    from rich.console import Console
    from rich.progress import Progress

    return Progress(console=Console(stderr=True), transient=True)
