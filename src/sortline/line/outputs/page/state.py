"""State of the live page. The frame loop updates it in microseconds, and the server thread reads it."""

import time
from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import numpy as np

from sortline.line.events import HealthState, ImpurityEvent, ItemEvent
from sortline.line.outputs.base import OutputUpdate
from sortline.line.outputs.totals import LotTotals
from sortline.line.view import FrameSnapshot
from sortline.ops.crops import crop_square

RECENT_REJECT_COUNT = 4
THUMBNAIL_SIZE_PX = 128
RATE_WINDOW_SECONDS = 60
FPS_WINDOW_SECONDS = 3
STALL_TIMEOUT_SECONDS = 3


class RejectCard(TypedDict):
    number: int
    name: str | None  # None for an impurity
    reasons: list[str]
    length_mm: float | None
    width_mm: float | None
    time: float  # Unix time


class DashboardRates(TypedDict):
    """Each rate is None while its denominator is 0."""

    items_per_minute: float | None
    rejected_share: float | None
    fps: float | None


class _CounterSample(NamedTuple):
    time: float
    frame_count: int
    item_count: int
    rejected_count: int


@dataclass(frozen=True)
class RecentReject:
    card: RejectCard
    thumbnail: np.ndarray


class DashboardState:
    def __init__(self) -> None:
        self.totals = LotTotals()  # of this run
        self.reason_counts: Counter[str] = Counter()
        self.rejects: deque[RecentReject] = deque(maxlen=RECENT_REJECT_COUNT)
        self.view: FrameSnapshot | None = None
        self.state: HealthState = "ok"
        self.message = ""
        self.frame_count = 0
        self.dropped_count = 0
        self.last_frame_time = 0.0  # Unix time
        self._reject_count = 0
        self._last_update_time = time.monotonic()
        self._samples: deque[_CounterSample] = deque(maxlen=RATE_WINDOW_SECONDS + 1)

    def update(self, update: OutputUpdate) -> None:
        self._last_update_time = time.monotonic()
        self.state = update.state
        self.dropped_count = update.dropped_count
        if update.view:
            self.view = update.view
            self.frame_count += 1
            self.last_frame_time = time.time()
        for event in update.events:
            self.totals.count_event(event)
            if event["event"] == "health":
                self.message = event["message"]
            elif (event["event"] == "item" or event["event"] == "impurity") and event["reject"] and self.view:
                self._add_reject(event, self.view)
        if self.frame_count and (not self._samples or self._last_update_time >= self._samples[-1].time + 1):
            overall_counts = self.totals.sum_classes()
            self._samples.append(
                _CounterSample(
                    self._last_update_time, self.frame_count, overall_counts.items, overall_counts.rejected
                )
            )

    @property
    def status(self) -> str:
        """The health state, or `starting` or `stalled`, which the frame loop cannot report itself."""
        if self.state == "ok" and not self.frame_count:
            return "starting"
        return "stalled" if time.monotonic() > self._last_update_time + STALL_TIMEOUT_SECONDS else self.state

    def compute_rates(self) -> DashboardRates:
        samples = list(self._samples)
        if len(samples) < 2:
            return DashboardRates(items_per_minute=None, rejected_share=None, fps=None)
        first = samples[0]
        recent = samples[-FPS_WINDOW_SECONDS - 1 :][0]
        last = samples[-1]
        item_count = last.item_count - first.item_count
        return DashboardRates(
            items_per_minute=60 * item_count / (last.time - first.time),
            rejected_share=(last.rejected_count - first.rejected_count) / item_count if item_count else None,
            fps=(last.frame_count - recent.frame_count) / (last.time - recent.time),
        )

    def _add_reject(self, event: ItemEvent | ImpurityEvent, snapshot: FrameSnapshot) -> None:
        self._reject_count += 1
        item = event if event["event"] == "item" else None
        card = RejectCard(
            number=self._reject_count,
            name=item["class"] if item else None,
            reasons=event["reasons"],
            length_mm=item.get("length_mm") if item else None,
            width_mm=item.get("width_mm") if item else None,
            time=time.time(),
        )
        self.reason_counts.update(card["reasons"])
        self.rejects.appendleft(
            RecentReject(card, crop_square(snapshot.image, np.array(event["xyxy"]), THUMBNAIL_SIZE_PX))
        )
