"""A camera or stream that a background thread reads, with automatic reconnection."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing

from sortline.errors import TransientError
from sortline.io import images
from sortline.line.sources.base import FRAME_TIMEOUT_SECONDS, Camera, Frame, FrameSize, FrameSource

RETRY_DELAY_SECONDS = 0.5
# A source is stalled when the time without a frame exceeds both this duration and this many frame intervals.
MIN_STALL_SECONDS = 0.6
STALL_INTERVAL_COUNT = 4
FRAME_INTERVAL_DECAY = 0.8


class LiveFrameSource(FrameSource):
    """Bounds latency: when a frame arrives, buffered frames older than `stale_seconds` are dropped."""

    is_live = True
    stale_seconds = 0.02
    requested_size: FrameSize | None = None  # USB cameras only

    def __init__(self, camera: Camera, reconnect_seconds: float) -> None:
        self.name = camera.name
        self.fps = camera.fps
        self._last_arrival_time = time.monotonic()
        self._frame_interval = FRAME_TIMEOUT_SECONDS / STALL_INTERVAL_COUNT
        self._camera = camera
        self._reconnect_seconds = reconnect_seconds
        self._condition = threading.Condition()
        self._is_woken = False
        self._stop_event = threading.Event()
        self._frames: deque[Frame] = deque()
        self._messages: deque[str | Exception] = deque()
        self._thread = threading.Thread(target=self._run_receiver, daemon=True)

    def __iter__(self) -> Iterator[Frame | str]:
        while not self._stop_event.is_set():
            frame_or_message = self.read_next(RETRY_DELAY_SECONDS)
            if frame_or_message:
                yield frame_or_message

    def read_next(self, timeout_seconds: float) -> Frame | str | None:
        """Return the oldest message, else the oldest frame. Return None on timeout or after `wake_reader`."""
        if not self._thread.ident:
            self._last_arrival_time = time.monotonic()
            self._thread.start()
        with self._condition:
            self._condition.wait_for(
                lambda: self._messages or self._frames or self._is_woken, timeout_seconds
            )
            self._is_woken = False
            if not self._messages:
                return self._frames.popleft() if self._frames else None
            message = self._messages.popleft()
        if isinstance(message, Exception):
            raise message
        return message

    def wake_reader(self) -> None:
        with self._condition:
            self._is_woken = True
            self._condition.notify()

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() - self._last_arrival_time > max(
            MIN_STALL_SECONDS, STALL_INTERVAL_COUNT * self._frame_interval
        )

    def clear_buffer(self) -> None:
        """Discard the frames that arrived during the model's warm-up, and reset `dropped_count`."""
        with self._condition:
            self._frames.clear()
            self.dropped_count = 0

    def close(self) -> None:
        self._stop_event.set()
        if self._thread.is_alive():
            self._thread.join(FRAME_TIMEOUT_SECONDS + 1)

    def _put_message(self, message: str | Exception) -> None:
        with self._condition:
            self._messages.append(message)
            self._condition.notify()

    def _put_frame(self, frame: Frame, missed_count: int) -> None:
        with self._condition:
            while self._frames and abs(frame.time - self._frames[0].time) > self.stale_seconds:
                self._frames.popleft()
                missed_count += 1
            self.dropped_count += missed_count
            self._frames.append(frame)
            self._condition.notify()

    def _run_receiver(self) -> None:
        try:
            self._receive_frames()
        except Exception as error:  # re-raised by `read_next`
            self._put_message(error)

    def _receive_frames(self) -> None:
        frame_count = 0
        is_disconnected = False
        while not self._stop_event.is_set():
            with closing(self._camera.read_frames(self.requested_size)) as raw_frames:
                for missed_count, image in raw_frames:
                    if self._stop_event.is_set():
                        return
                    interval_seconds = time.monotonic() - self._last_arrival_time
                    self._frame_interval = max(
                        0 if is_disconnected else interval_seconds,
                        FRAME_INTERVAL_DECAY * self._frame_interval,
                    )
                    if is_disconnected:
                        self._put_message(
                            f"{self.name} is back after {interval_seconds:.1f} s; the gap is not counted."
                        )
                        frame_count += round(interval_seconds * self.fps)
                    frame_count += missed_count + 1
                    self._put_frame(
                        Frame(frame_count - 1, time.time(), images.to_rgb(image, self.white_level)),
                        missed_count,
                    )
                    self._last_arrival_time = time.monotonic()
                    is_disconnected = False
            if not is_disconnected:
                self._put_message(f"{self.name} is gone; trying to reconnect.")
            if time.monotonic() - self._last_arrival_time >= self._reconnect_seconds:
                raise TransientError(
                    f"{self.name} gave no frame for {self._reconnect_seconds:g} s. Check the camera."
                )
            is_disconnected = True
            self._stop_event.wait(RETRY_DELAY_SECONDS)
