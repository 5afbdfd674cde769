"""A live source through a belt. An event does not wait for the finder where the belt's motion can tell it."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from sortline.inference.detector import OnnxDetector
from sortline.inference.items import ItemPredictions
from sortline.inference.second_stage import CROP_BATCH_SIZE, SCORER_CROP_SIZE
from sortline.line.feed import POLL_SECONDS, Step
from sortline.line.inspection import FrameProcessor
from sortline.line.sources.base import Frame
from sortline.line.sources.live import LiveFrameSource
from sortline.ops.crops import crop_square
from sortline.structures.detections import Detections

AT_ONCE = 2  # the finder has half of the cores, and the grader the others


class Search(NamedTuple):
    frame: Frame
    detector: OnnxDetector
    found: Future[Detections]


class LiveFeed:
    """The finder has a thread of its own. Its answers are taken in step by step, between the frames.

    A frame that the finder sees waits for that answer until the next frame comes. While the belt cannot carry
    its tracks any further, frames stay in the source, which drops the stale ones.
    """

    def __init__(self, belt: FrameProcessor, source: LiveFrameSource) -> None:
        belt.is_live = True
        self._belt = belt
        self._source = source
        self._finder = ThreadPoolExecutor(1)
        self._search: Search | None = None
        self._newest: Frame | None = None
        self._last_given: Frame | None = None  # to the finder
        self._last_answered: Frame | None = None
        self._waiting: deque[Frame] = deque()

    def __iter__(self) -> Iterator[Step]:
        yield from self._start()
        while True:
            self._take_answer()
            part = self._take()
            if isinstance(part, Frame):
                self._newest = self._belt.prepare(part)
                self._waiting.append(self._newest)
            elif part or not (self._belt.is_looking or self._is_answered):
                yield part
            self._give_to_finder()
            yield from self._advance()
            if self._belt.is_looking and not part:  # frames that have come go first
                self._belt.work()
                yield from self._advance()
                if not self._belt.is_looking:
                    yield None  # lets the loop see the finished look

    def close(self) -> None:
        self._source.close()
        self._finder.shutdown()

    def _start(self) -> Iterator[Step]:
        while not isinstance(first := self._source.read_next(POLL_SECONDS), Frame):
            yield first
        warm_up(self._belt, self._belt.detector, self._belt.prepare(first))
        self._source.clear_buffer()
        height, width = first.image.shape[:2]
        yield f"Started, with frames of {width}×{height}."

    @property
    def _is_answered(self) -> bool:
        return bool(self._search and self._search.found.done())

    def _take_answer(self) -> None:
        belt = self._belt
        if self._search and self._is_answered and not belt.is_looking:
            frame, detector, found = self._search
            self._search = None
            self._last_answered = frame
            belt.start_look(
                frame, found.result() if detector is belt.detector else belt.find(frame, belt.detector)
            )

    def _take(self) -> Frame | str | None:
        seconds = 0 if self._belt.is_looking else POLL_SECONDS
        if self._search and self._newest and not self._belt.may_carry(self._newest.frame_index + 1):
            wait([self._search.found], seconds)
            return None
        return self._source.read_next(seconds)

    def _give_to_finder(self) -> None:
        frame = self._newest
        belt = self._belt
        if (
            self._search
            or not frame
            or frame is self._last_given
            or not belt.needs_finder(frame, self._last_given)
        ):
            return
        found = self._finder.submit(belt.find, frame, belt.detector)
        found.add_done_callback(lambda _: self._source.wake_reader())
        self._search = Search(frame, belt.detector, found)
        self._last_given = frame

    def _advance(self) -> Iterator[Step]:
        belt = self._belt
        while self._waiting:
            frame = self._waiting[0]
            is_being_seen = (self._search and frame is self._search.frame) or (
                belt.is_looking and frame is self._last_answered
            )
            if is_being_seen and not (len(self._waiting) > 1 and belt.may_carry(frame.frame_index)):
                return
            yield belt.advance(self._waiting.popleft())


def warm_up(belt: FrameProcessor, detector: OnnxDetector, frame: Frame) -> None:
    """A runtime compiles a network when it first meets an input's shape, which would stall a running belt."""
    belt.find(frame, detector)
    count = CROP_BATCH_SIZE + 1  # a full batch, and a single crop
    boxes = Detections.from_arrays([(0, 0, 32, 32)] * count, [0] * count)
    unsure = ItemPredictions.from_candidates(boxes, len(detector.classes), per_class=True)
    unsure.probabilities[:] = 0
    stages = detector.get_networks(frame.image)
    stages.score_items(frame.image, stages.classify_items(frame.image, unsure))
    if stages.dino_scorer:
        stages.dino_scorer(crop_square(frame.image, boxes.xyxy[0], SCORER_CROP_SIZE))
