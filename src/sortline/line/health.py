"""Whether the line can see: the faults of its picture, its source and its items."""

import math
import zlib
from collections import Counter, deque
from dataclasses import replace

import numpy as np

from sortline.inference.image_quality import (
    MIN_EDGE_STRENGTH,
    SATURATION_LEVEL,
    ImageQuality,
    ImageQualityAlarm,
    ImageQualityRange,
    measure_image_quality,
)
from sortline.line.events import HealthState

# The first fault that holds is the state.
MESSAGES: dict[HealthState, str] = {
    "lost": "The camera gives no frames. Check its cable and its power.",
    "dark": "The picture is too dark. Check the lamp, the lens and the exposure.",
    "bright": "The picture is too bright. Check the lamp, daylight and the exposure.",
    "frozen": "The camera repeats the same picture. Restart it.",
    "blurred": "The picture is blurred or hazy. Clean the lens, and check the focus.",
    "no-overlap": "No item appears in two frames, so the counts are wrong. "
    "Give --line-scan if each frame starts where the last one ends, or else raise the frame rate.",
    "unfamiliar": "Many items are unlike the training items. Check the light and the product, or train on these.",
    "behind": "Frames come faster than they are handled. Lower the frame rate, or use a faster model or machine.",
    "ok": "All is well.",
}
BLINDING: tuple[HealthState, ...] = ("dark", "bright", "frozen", "blurred", "no-overlap", "unfamiliar")

MEASURE_SECONDS = 0.02
WINDOW_SECONDS = 0.5
# For a model that does not know its training frames, the first frames stand in.
LEARNING_SECONDS = 2.0
LEARNING_PICTURES = 10
BLACK = 24
LEARNED_EDGE = 48  # the first frames may show no item, and a stain is weaker than this

FROZEN_SECONDS = 0.5
STILL_SECONDS = 10.0  # longer than a video codec goes without a key frame
REPEAT_SECONDS = 0.8
LIVELY_SHARE = 0.05  # of the pixels
SAMPLE_SIDE = 100


class Alarm:
    """It goes on when a share reaches `on`, and off when it falls to `off`."""

    def __init__(self, on: float, off: float) -> None:
        self.is_on = False
        self._on = on
        self._off = off

    def update(self, share: float) -> None:
        self.is_on = share > self._off if self.is_on else share >= self._on


class PictureCheck:
    def __init__(self, expected: ImageQualityRange | None) -> None:
        self.latest: ImageQualityAlarm | None = None  # of the last picture alone
        self.fault: ImageQualityAlarm | None = None
        self._expected = expected
        self._first: list[list[ImageQuality]] = []
        self._first_time = 0.0
        self._recent: deque[tuple[float, ImageQualityAlarm | None]] = deque()
        self._alarm = Alarm(0.55, 0.25)

    def update(self, pixels: np.ndarray, factor: float, items: np.ndarray, time: float) -> None:
        if self._recent and 0 <= time - self._recent[-1][0] < MEASURE_SECONDS:
            return
        if self._expected:
            self.latest = self._expected.find_alarm(measure_image_quality(pixels, factor)[0])
        else:
            self.latest = self._learn(measure_image_quality(pixels, factor, items), pixels.shape[1::-1], time)
        if not self._recent:
            self._start_time = time
        self._recent.append((time, self.latest))
        if (
            abs(time - self._start_time) < WINDOW_SECONDS / 2
        ):  # one odd picture is no alarm, also at the start
            return
        while abs(time - self._recent[0][0]) > WINDOW_SECONDS:
            self._recent.popleft()
        faults = Counter(fault for _, fault in self._recent if fault)
        self._alarm.update(faults.total() / len(self._recent))
        if not self._alarm.is_on:
            self.fault = None
        elif not self.fault or 4 * faults[self.fault] < faults.total():
            self.fault = faults.most_common(1)[0][0]

    def _learn(
        self, pictures: list[ImageQuality], size: tuple[int, ...], time: float
    ) -> ImageQualityAlarm | None:
        if pictures[0].highlights < BLACK:
            return "dark"
        if pictures[0].shadows >= SATURATION_LEVEL and pictures[0].edge < MIN_EDGE_STRENGTH:
            return "bright"
        if not self._first:
            self._first_time = time
        self._first.append(pictures)
        if len(self._first) >= LEARNING_PICTURES and time - self._first_time >= LEARNING_SECONDS:
            learned = ImageQualityRange.from_measurements(self._first, size)
            self._expected = replace(learned, strong_edge=max(learned.strong_edge, LEARNED_EDGE))
        return None


class FreezeCheck:
    """A sensor's noise makes every frame new, but a video codec may repeat a still belt up to its next key frame.

    Such repeats fade in. A freeze starts at once, or comes back to the same picture after a key frame.
    """

    def __init__(self) -> None:
        self.is_frozen = False
        self._sample = np.zeros(0, np.uint8)
        self._changes: deque[float] = deque(maxlen=2)
        self._recent: deque[tuple[float, int]] = deque(maxlen=1000)
        self._new_time = 0.0

    def update(self, pixels: np.ndarray, time: float) -> None:
        step = max(1, math.isqrt(pixels.shape[0] * pixels.shape[1]) // SAMPLE_SIDE)
        sample = pixels[::step, ::step, 1].copy()
        checksum = zlib.crc32(sample.data)
        changed = (
            np.count_nonzero(sample != self._sample) if sample.shape == self._sample.shape else sample.size
        )
        while len(self._recent) > 1 and abs(time - self._recent[0][0]) > REPEAT_SECONDS:
            self._recent.popleft()
        if all(checksum != earlier for _, earlier in self._recent):
            self._new_time = time
            self._changes.append(changed / sample.size)
            self._is_suspect = min(self._changes) >= LIVELY_SHARE
        elif changed:
            self._is_suspect = True
        self._sample = sample
        self._recent.append((time, checksum))
        self.is_frozen = time - self._new_time >= (FROZEN_SECONDS if self._is_suspect else STILL_SECONDS)


class OverlapCheck:
    """In frames that overlap, most detections lie where the frame before predicts them."""

    FRAMES = 20
    MIN_FRAMES = 8
    MIN_DETECTIONS = 15

    def __init__(self) -> None:
        self.alarm = Alarm(0.8, 0.65)
        self._recent: deque[tuple[int, int]] = deque(maxlen=self.FRAMES)

    def update(self, detected: int, predicted: int) -> None:
        if not detected:
            return
        self._recent.append((detected, predicted))
        detected, predicted = map(sum, zip(*self._recent, strict=True))
        if len(self._recent) >= self.MIN_FRAMES and detected >= self.MIN_DETECTIONS:
            self.alarm.update(1 - predicted / detected)


class ItemCheck:
    """A change of light or product lifts every item's anomaly score. A burst of foreign objects lifts only some."""

    RAISED = 0.7  # on a moving belt, good items score about 0.45
    ITEMS = 20
    MIN_ITEMS = 12  # with fewer, the missing ones count as usual

    def __init__(self) -> None:
        self.alarm = Alarm(0.75, 0.5)
        self._is_unusual: dict[int, bool] = {}

    def update(self, track_id: int, anomaly_score: float) -> None:
        self._is_unusual[track_id] = anomaly_score > self.RAISED
        self._is_unusual = dict(sorted(self._is_unusual.items())[-self.ITEMS :])
        self.alarm.update(sum(self._is_unusual.values()) / max(len(self._is_unusual), self.MIN_ITEMS))


class Health:
    def __init__(self) -> None:
        self.state: HealthState = "ok"
        self.source: HealthState = "ok"  # a live source's own state: lost or behind
        self.freeze = FreezeCheck()
        self.overlap = OverlapCheck()
        self.expect(None)

    def expect(self, picture: ImageQualityRange | None) -> None:
        """For a new model."""
        self.picture = PictureCheck(picture)
        self.items = ItemCheck()

    @property
    def is_blind(self) -> bool:
        """Whether what the model says now cannot be trusted."""
        return bool(self.picture.latest) or not self._faults().isdisjoint(BLINDING)

    def has_changed(self) -> bool:
        """Bring `state` up to date."""
        before = self.state
        faults = self._faults()
        self.state = next(state for state in MESSAGES if state in faults)
        return self.state != before

    def _faults(self) -> set[HealthState]:
        holds: dict[HealthState, bool] = {
            "frozen": self.freeze.is_frozen,
            "no-overlap": self.overlap.alarm.is_on,
            "unfamiliar": self.items.alarm.is_on,
        }
        return {"ok", self.source, self.picture.fault or "ok", *filter(holds.get, holds)}
