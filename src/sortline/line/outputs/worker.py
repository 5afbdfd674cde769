"""A background thread for an output's slow operations, so that they do not block the frame loop."""

import queue
import threading
from collections.abc import Callable
from contextlib import suppress

from sortline.line.outputs.base import OutputContext

POLL_INTERVAL_SECONDS = 0.1
CLOSE_TIMEOUT_SECONDS = 2.0


class OutputWorker[Job]:
    """A bounded job queue. At `capacity`, `put` blocks for a recording, and drops the oldest job for a live source."""

    def __init__(self, handler: Callable[[Job], None], capacity: int, context: OutputContext) -> None:
        self.lost_count = 0
        self._handler = handler
        self._context = context
        self._jobs: queue.Queue[Job] = queue.Queue(capacity)
        self._is_closing = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._process_jobs, daemon=True)
        self._thread.start()

    def put(self, job: Job) -> None:
        """Enqueue `job`, or re-raise the exception of a previous job."""
        while not self._error:
            try:
                return self._jobs.put(job, self._context.can_block, POLL_INTERVAL_SECONDS)
            except queue.Full:
                if not self._context.can_block:
                    self._drop_oldest()
        raise self._error

    def close(self) -> bool:
        """Stop the thread, and return whether it finished all pending jobs."""
        self._is_closing = True
        while self._thread.is_alive() and self._context.can_block:
            self._thread.join(POLL_INTERVAL_SECONDS)
        self._thread.join(CLOSE_TIMEOUT_SECONDS)
        self.lost_count += self._jobs.qsize()
        if self._error:
            raise self._error
        return not self._thread.is_alive()

    def _drop_oldest(self) -> None:
        with suppress(queue.Empty):
            self._jobs.get_nowait()
            self.lost_count += 1

    def _process_jobs(self) -> None:
        try:
            while not (self._is_closing and self._jobs.empty()):
                try:
                    job = self._jobs.get(timeout=POLL_INTERVAL_SECONDS)
                except queue.Empty:
                    continue
                self._handler(job)
        except Exception as error:  # re-raised by `put` and `close`
            self._error = error
