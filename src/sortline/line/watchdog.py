"""What only a live source needs: noticing that it is lost or too fast, and taking up a new model."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from sortline.errors import SortlineError
from sortline.inference.detector import OnnxDetector
from sortline.line.events import HealthState, LineEvent, create_notice
from sortline.line.health import Alarm
from sortline.line.inspection import FrameProcessor
from sortline.line.line_scan import LineScanProcessor
from sortline.line.live_feed import AT_ONCE, warm_up
from sortline.line.sources.base import Frame
from sortline.line.sources.live import LiveFrameSource

SECONDS_BETWEEN_CHECKS = 1.0
# The shares of dropped frames at which the line is behind, and has caught up.
BEHIND = 1 / 3
CAUGHT_UP = 0.1
LINE_SCAN_STALE_SECONDS = 0.5


class Watchdog:
    def __init__(
        self, belt: FrameProcessor, source: LiveFrameSource, model: Path, runtime: str | None
    ) -> None:
        self._belt = belt
        self._source = source
        self._model = model
        self._runtime = runtime
        self._behind = Alarm(BEHIND, CAUGHT_UP)
        if isinstance(belt, LineScanProcessor):  # no other frame shows the items of a dropped one
            self._behind = Alarm(1e-9, 0)
            source.stale_seconds = LINE_SCAN_STALE_SECONDS
        self._checked = time.monotonic()
        self._handled = 0
        self._dropped = 0
        self._stamp = _stamp(model)
        # A new model takes a second to start, so it is loaded in a thread while the old one keeps running.
        self._loader = ThreadPoolExecutor(1)
        self._loading: Future[OnnxDetector] | None = None

    def check(self, frame: Frame | None) -> list[LineEvent]:
        """After each frame, and now and then without one."""
        events: list[LineEvent] = []
        if frame:
            self._handled += 1
            if time.monotonic() - self._checked > SECONDS_BETWEEN_CHECKS:
                self._checked = time.monotonic()
                events += self._check_pace()
                self._check_model(frame)
        if self._loading and self._loading.done():
            events.append(create_notice(self._switch(self._loading)))
            self._loading = None
        state: HealthState = "lost" if self._source.is_stalled else "behind" if self._behind.is_on else "ok"
        return events + self._belt.set_source(state, time.time())

    def _check_pace(self) -> list[LineEvent]:
        dropped = self._source.dropped_count - self._dropped
        self._behind.update(dropped / (dropped + self._handled))
        self._dropped += dropped
        self._handled = 0
        return (
            [{**create_notice(f"Dropped {dropped} stale frames."), "dropped": self._dropped}]
            if dropped
            else []
        )

    def _check_model(self, frame: Frame) -> None:
        stamp = _stamp(self._model)
        if stamp != self._stamp:
            self._stamp = stamp
            self._loading = self._loader.submit(self._load, frame)

    def _load(self, frame: Frame) -> OnnxDetector:
        detector = OnnxDetector(self._model, self._runtime, AT_ONCE)
        warm_up(self._belt, detector, frame)
        return detector

    def _switch(self, loading: Future[OnnxDetector]) -> str:
        try:
            self._belt.use(loading.result())
        except OSError as error:  # on Windows, while the file is being copied
            self._stamp = ()
            return f"The model in use stays for now: {error}"
        except (SortlineError, MemoryError) as error:
            return f"The model in use stays: {error}"
        return f"Switched to the new {self._model.name}."


def _stamp(model: Path) -> tuple[int, ...]:
    with suppress(OSError):
        return model.stat().st_mtime_ns, model.stat().st_size
    return ()
