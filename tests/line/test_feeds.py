"""The threaded feeds produce the same counts as single-threaded processing."""

import math
import threading
from contextlib import closing

import numpy as np
import pytest

from sortline.line.belt import AreaScanProcessor
from sortline.line.feed import RecordingFeed
from sortline.line.live_feed import LiveFeed
from sortline.line.sources.base import Frame, FrameSource, RawFrame
from sortline.line.sources.live import LiveFrameSource
from support.belts import TwoStageStubDetector, make_belt_frame, make_boxes_at

ORIGINS = np.column_stack([-50 - 45 * np.arange(12), np.random.default_rng(0).integers(5, 355, 12)])
DISPLACEMENTS = np.cumsum(6 + 2 * np.sin(np.arange(170) / 30))


class GroundTruthProcessor(AreaScanProcessor):
    def __init__(self):
        super().__init__(TwoStageStubDetector(), every_frame=False)

    def find(self, frame, detector):
        return make_boxes_at(ORIGINS + [DISPLACEMENTS[frame.frame_index], 0])


def test_recording_feed_matches_single_threaded_events():
    class StubRecording(FrameSource):
        def __iter__(self):
            return (
                Frame(frame_index, frame_index / 50, make_belt_frame(frame_index))
                for frame_index in range(len(DISPLACEMENTS))
            )

    sequential_processor = GroundTruthProcessor()
    expected = [
        event for frame in StubRecording() for event in sequential_processor.step(frame.image, frame.time)
    ]
    with closing(RecordingFeed(GroundTruthProcessor(), StubRecording(), 3)) as feed:
        assert [event for step in feed if step for event in step] == expected
    assert len(expected) == len(ORIGINS)


def test_live_feed_reports_items_at_line_without_blocking_on_inference():
    started = threading.Event()
    ended = threading.Event()

    class StubCamera:
        name = "A camera"
        fps = 200

        def read_frames(self, _size):
            yield RawFrame(0, make_belt_frame(0))
            started.wait()
            yield from (
                RawFrame(0, make_belt_frame(frame_index)) for frame_index in range(1, len(DISPLACEMENTS))
            )
            ended.wait()

    source = LiveFrameSource(StubCamera(), math.inf)
    source.stale_seconds = math.inf
    processor = GroundTruthProcessor()
    items = []
    frame_indices = []
    with closing(LiveFeed(processor, source)) as feed:
        for step in feed:
            if isinstance(step, str):
                started.set()
            elif step is not None:
                frame_indices.append(processor.number)
                items += [event for event in step if event["event"] == "item"]
            if processor.number == len(DISPLACEMENTS) - 1:
                break
        ended.set()
    assert frame_indices == list(range(1, len(DISPLACEMENTS)))
    assert processor.looks < len(DISPLACEMENTS) / 2
    assert [item["x"] - DISPLACEMENTS[item["frame"]] - 20 for item in items] == pytest.approx(
        ORIGINS[:, 0], abs=15
    )
