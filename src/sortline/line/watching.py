"""The main loop of `sortline watch`: frame source -> frame processor -> outputs."""

import signal
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import cv2

from sortline.line.events import LineEvent, SummaryEvent
from sortline.line.feed import RecordingFeed
from sortline.line.inspection import FrameProcessor
from sortline.line.live_feed import LiveFeed
from sortline.line.outputs.base import LineOutput, OutputContext, OutputUpdate
from sortline.line.sources.base import FrameSource
from sortline.line.sources.live import LiveFrameSource
from sortline.line.view import FrameSnapshot
from sortline.line.watchdog import Watchdog
from sortline.system.memory import configure_allocator

SWITCH_INTERVAL_SECONDS = 0.001  # the default GIL switch interval, 5 ms, is one frame of a fast camera


class WatchLoop:
    """Passes each frame of `source` through `processor`, and sends the events to `outputs`.

    Only a live source has a `watchdog`. `concurrency` is the number of frames of a recording on which the proposal
    network runs in parallel.
    """

    def __init__(
        self,
        processor: FrameProcessor,
        source: FrameSource,
        outputs: Sequence[LineOutput],
        context: OutputContext,
        watchdog: Watchdog | None = None,
        concurrency: int = 1,
    ) -> None:
        self._processor = processor
        self._source = source
        self._outputs = outputs
        self._context = context
        self._watchdog = watchdog
        self._feed = (
            LiveFeed(processor, source)
            if isinstance(source, LiveFrameSource)
            else RecordingFeed(processor, source, concurrency)
        )
        self._start_time = time.perf_counter()
        self._final_events: list[LineEvent] = []

    def run(self) -> None:
        """Process frames until the source ends, an error occurs or a signal arrives.

        In each case, every output receives the summary last. The outputs are closed in list order.
        """
        # On Windows, the parent process can only send Ctrl-Break (SIGBREAK).
        for signal_number in (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGBREAK", signal.SIGTERM)):
            signal.signal(signal_number, self._request_stop)
        cv2.setNumThreads(1)  # reserve the CPU cores for inference
        configure_allocator()
        sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
        with ExitStack() as stack:
            stack.callback(self._feed.close)
            for output in reversed(self._outputs):
                stack.callback(self._close_output, output)
            stack.callback(self._finish_processing)
            self._process_frames()

    def _request_stop(self, *_: object) -> None:
        self._context.is_stopping = True

    def _process_frames(self) -> None:
        processor = self._processor
        is_first_frame = True
        inference_count = 0
        delayed_snapshot = None
        for step in self._feed:
            if processor.looks > inference_count and not processor.is_looking:
                inference_count = processor.looks
                delayed_snapshot = (
                    processor.view(processor.detected)
                    if processor.detected.frame_index < processor.number
                    else None
                )
            events: list[LineEvent] = []
            snapshot = None
            if isinstance(step, str):
                self._context.add_notice(step)
            elif step is not None:
                if is_first_frame:  # exclude the model's warm-up from the frame rate
                    self._start_time = time.perf_counter()
                    is_first_frame = False
                events = step
                snapshot = replace(processor.view(processor.frame), delayed_snapshot=delayed_snapshot)
                delayed_snapshot = None
            if self._watchdog:
                events += self._watchdog.check(processor.frame if snapshot else None)
            self._send_update(events, snapshot)
            if self._context.is_stopping:
                return

    def _send_update(self, events: list[LineEvent], snapshot: FrameSnapshot | None) -> None:
        update = OutputUpdate(
            self._drain_notices() + events, snapshot, self._processor.health.state, self._source.dropped_count
        )
        for output in self._outputs:
            output.send(update)

    def _drain_notices(self) -> list[LineEvent]:
        pending_notices = self._context.notices
        return [pending_notices.popleft() for _ in range(len(pending_notices))]

    def _finish_processing(self) -> None:
        self._elapsed_seconds = time.perf_counter() - self._start_time
        self._dropped_count = self._source.dropped_count
        events = self._processor.finish()
        if events:
            self._send_update(events, self._processor.view(self._processor.frame))

    def _close_output(self, output: LineOutput) -> None:
        self._final_events += self._drain_notices()
        processor_summary = self._processor.summary()
        summary: SummaryEvent = {
            **processor_summary,
            "runtime": self._processor.detector.runtime,
            "detected": self._processor.looks,
            "dropped": self._dropped_count,
            "fps": round(processor_summary["frames"] / self._elapsed_seconds, 1),
            "outputs": {other.name: other.get_counters() for other in self._outputs},
        }
        with closing(output):
            output.send(
                OutputUpdate(
                    [*self._final_events, summary], None, self._processor.health.state, self._dropped_count
                )
            )
