"""A recording through a belt. Other threads decode frames and run the finder, while the belt handles earlier ones."""

import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from sortline.inference.detector import OnnxDetector
from sortline.line.events import LineEvent
from sortline.line.inspection import FrameProcessor
from sortline.line.sources.base import Frame, FrameSource
from sortline.structures.detections import Detections

WAITING_FRAMES = 24
POLL_SECONDS = 0.2

# What a feed gives: the events of a frame, a message of the source, or None while nothing comes.
type Step = list[LineEvent] | str | None


class Job(NamedTuple):
    frame: Frame
    detector: OnnxDetector
    found: Future[Detections] | None


class RecordingFeed:
    """The finder is started early on the frames that the belt is likely to want, `at_once` of them at a time.

    The belt still decides, so the events are those that one thread would give.
    """

    def __init__(self, belt: FrameProcessor, frames: FrameSource, at_once: int) -> None:
        self._belt = belt
        self._frames = frames
        self._finders = ThreadPoolExecutor(at_once)
        self._slots = threading.Semaphore(2 * at_once)
        self._waiting: queue.Queue[Job | str | Exception | None] = queue.Queue(WAITING_FRAMES)
        self._stopped = False
        self._thread = threading.Thread(target=self._read, daemon=True)

    def __iter__(self) -> Iterator[Step]:
        self._thread.start()
        while True:
            try:
                job = self._waiting.get(timeout=POLL_SECONDS)
            except queue.Empty:
                yield None
                continue
            if job is None:
                return
            if isinstance(job, Exception):
                raise job
            yield job if isinstance(job, str) else self._belt.advance(job.frame, self._found(job))

    def close(self) -> None:
        self._stopped = True
        if self._thread.is_alive():
            self._thread.join()
        self._finders.shutdown(cancel_futures=True)

    def _found(self, job: Job) -> Detections | None:
        belt = self._belt
        is_wanted = belt.needs_finder(job.frame)
        found = None
        if job.found:
            if is_wanted and job.detector is belt.detector:
                found = job.found.result()
            job.found.cancel()
            self._slots.release()
        return belt.find(job.frame, belt.detector) if is_wanted and found is None else found

    def _read(self) -> None:
        try:
            self._start_jobs()
            self._put(None)
        except Exception as error:  # raised again in the belt's thread
            self._put(error)

    def _start_jobs(self) -> None:
        belt = self._belt
        last = None
        for part in self._frames:
            if self._stopped:
                return
            if isinstance(part, str):
                self._put(part)
                continue
            frame = belt.prepare(part)
            detector = belt.detector
            found = None
            if belt.needs_finder(frame, last) and self._retry(
                lambda: self._slots.acquire(timeout=POLL_SECONDS)
            ):
                found = self._finders.submit(belt.find, frame, detector)
                last = frame
            self._put(Job(frame, detector, found))

    def _put(self, job: Job | str | Exception | None) -> None:
        def attempt() -> bool:
            with suppress(queue.Full):
                self._waiting.put(job, timeout=POLL_SECONDS)
                return True
            return False

        self._retry(attempt)

    def _retry(self, attempt: Callable[[], bool]) -> bool:
        while not self._stopped:
            if attempt():
                return True
        return False
