"""Frames in, events out: what a belt under an ordinary camera and one under a line-scan camera share."""

import math
import time as clock
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sortline.inference.detector import ImageLike, OnnxDetector, load_image
from sortline.inference.items import ItemPredictions
from sortline.inference.measurement import SizeEstimator
from sortline.inference.orderliness import ORDERLINESS_GRADES, Orderliness
from sortline.io.images import ResizeConfig
from sortline.line.decisions import decide_track, is_defect
from sortline.line.events import (
    FrameTimestamp,
    HealthState,
    ItemEvent,
    LineCrossing,
    LineEvent,
    NoticeEvent,
    SummaryEvent,
)
from sortline.line.health import MESSAGES, Health
from sortline.line.orderliness import OrderlinessLog
from sortline.line.scoring import Scoring
from sortline.line.sources.base import Frame
from sortline.line.tracking import Track
from sortline.line.view import FrameSnapshot, ItemSnapshot
from sortline.ops.boxes import box_centers
from sortline.structures.class_names import resolve_class_ids
from sortline.structures.detections import Detections
from sortline.structures.region import Region


@dataclass(frozen=True)
class InspectionRules:
    """How items are judged, beside what the model stores."""

    decisive: Sequence[str] = ()
    reject_uncertain: bool = False
    orderliness: Orderliness | None = None
    gauge: SizeEstimator | None = None


class FrameProcessor:
    region: Region
    frame: Frame  # the last one
    detected: Frame  # the last frame that the finder saw

    def __init__(self, detector: OnnxDetector, rules: InspectionRules | None) -> None:
        self.rules = rules or InspectionRules()
        self.counts: Counter[str] = Counter()
        self.health = Health()
        self.is_looking = False
        self._look: Iterator[None] = iter(())
        self.looks = 0  # the frames that the finder saw
        self._frames = 0
        self.number = -1  # of the last frame
        self._orderliness = OrderlinessLog()
        self._degrees = math.nan
        self._scoring = Scoring(self._note_score)
        self.is_live = False  # then results may depend on how fast threads are, so that none is waited for
        self.use(detector)

    def use(self, detector: OnnxDetector) -> None:
        """Change the model between two frames. Tracks and counts carry on, by the classes' names."""
        resolve_class_ids(self.rules.decisive, detector.classes, "decisive")
        if self.rules.orderliness:
            self.rules.orderliness.get_reference_class_id(detector.classes)
        self._finish_look()
        self.detector = detector
        self.health.expect(detector.metadata.image_quality)

    def step(self, frame: ImageLike, time: float | None = None, number: int | None = None) -> list[LineEvent]:
        """The events of the next frame. `time` is in seconds; a gap in `number` says that frames were lost."""
        # A copy, since a camera's SDK fills its buffer again while this frame is still needed.
        pixels = load_image(frame, self.detector.metadata.white_level).copy()
        return self.step_with(pixels, None, time, number)

    def step_with(
        self, pixels: np.ndarray, found: Detections | None, time: float | None, number: int | None
    ) -> list[LineEvent]:
        """`step`, with the finder's candidates if they are at hand."""
        time = clock.time() if time is None else time
        frame = self.prepare(Frame(self.number + 1 if number is None else number, time, pixels))
        if found is None and self.needs_finder(frame):
            found = self.find(frame, self.detector)
        return self.advance(frame, found)

    def prepare(self, frame: Frame) -> Frame:
        """Called once for each frame, in order. It may run ahead of `advance`, in another thread."""
        return frame

    def needs_finder(self, frame: Frame, last: Frame | None = None) -> bool:
        """`last` is the last frame that the finder was given, for a thread that runs ahead."""
        return True

    def may_carry(self, number: int) -> bool:
        """Whether this frame's events can be told from the belt's motion, without waiting for the finder."""
        return False

    def find(self, frame: Frame, detector: OnnxDetector) -> Detections:
        """From any thread."""
        return replace(
            detector.get_networks(frame.image), sizing=self._sizing(frame, detector)
        ).predict_proposals(frame.image)

    def start_look(self, frame: Frame, found: Detections) -> None:
        """Begin to take in the finder's candidates. Later frames may `advance` between the steps of `work`."""
        self._look = self._take_in(frame, found)
        self.is_looking = True

    def work(self) -> None:
        """The next step of a look, of a few milliseconds."""
        try:
            next(self._look)
        except StopIteration:
            self.is_looking = False

    def advance(self, frame: Frame, found: Detections | None = None) -> list[LineEvent]:
        """The events of a prepared frame. `found` is None if the finder skips it, or gives it to `start_look`."""
        if found is not None:
            self.start_look(frame, found)
            self._finish_look()
        self.frame = frame
        self.number = frame.frame_index
        self.health.freeze.update(frame.image, frame.time)
        events = self._events()
        self._frames += 1
        rule = self.orderliness
        if rule:
            events += self._orderliness.add_frame(rule, self._degrees, self._stamp)
        return self._health_events(frame.time) + events

    def finish(self) -> list[LineEvent]:
        """The events that were waiting for a further frame."""
        return []

    def set_source(self, state: HealthState, time: float) -> list[LineEvent]:
        """Whether a live source is lost or behind."""
        self.health.source = state
        return self._health_events(time)

    def view(self, frame: Frame) -> FrameSnapshot:
        """What is in the last frame, or in the finder's last."""
        raise NotImplementedError

    def summary(self) -> SummaryEvent:
        by_grade = self._orderliness.frame_counts
        return {
            "event": "summary",
            "frames": self._frames,
            "counts": dict.fromkeys(self.detector.classes, 0) | self.counts,
            "impurities": None,
            "orderliness": {grade: by_grade[grade] for grade in ORDERLINESS_GRADES}
            if self.orderliness
            else None,
        }

    @property
    def orderliness(self) -> Orderliness | None:
        return self.rules.orderliness or self.detector.metadata.orderliness

    def _take_in(self, frame: Frame, found: Detections) -> Iterator[None]:
        """It yields between its steps."""
        raise NotImplementedError

    def _events(self) -> list[LineEvent]:
        raise NotImplementedError

    def _finish_look(self) -> None:
        while self.is_looking:
            self.work()

    def _sizing(self, frame: Frame, detector: OnnxDetector) -> ResizeConfig:
        return detector.metadata.sizing

    @property
    def _stamp(self) -> FrameTimestamp:
        return {"frame": self.frame.frame_index, "time": round(self.frame.time, 4)}

    def _notice(self, message: str) -> NoticeEvent:
        return {"event": "notice", **self._stamp, "message": message}

    def _health_events(self, time: float) -> list[LineEvent]:
        if not self.health.has_changed():
            return []
        state = self.health.state
        stamp: FrameTimestamp = {"frame": self.number, "time": round(time, 4)}
        return [{"event": "health", **stamp, "state": state, "message": MESSAGES[state]}]

    def _check_picture(self, items: np.ndarray) -> None:
        frame = self.detected
        factor = self._sizing(frame, self.detector).compute_scale_factor(*frame.image.shape[1::-1])
        self.health.picture.update(frame.image, factor, items, frame.time)

    def _measure_orderliness(self, items: Detections) -> None:
        if self.orderliness:
            self._degrees = self.orderliness.compute_mean_angle(
                items, self.detector.classes, *self.region.size
            )

    def _add_views(self, tracks: Sequence[Track], items: ItemPredictions) -> None:
        for track, probabilities, objectness in zip(
            tracks, items.probabilities, items.objectness.tolist(), strict=True
        ):
            track.add_view(self.detector.classes, probabilities, objectness)
            track.viewed_badly |= bool(self.health.picture.latest)

    def _start_score(self, track: Track, xyxy: np.ndarray) -> None:
        """Of a box in the finder's last frame, unless its picture is bad or its tracks mean nothing."""
        if self.detector.has_anomaly_scorer and not (
            self.health.picture.latest or self.health.overlap.alarm.is_on
        ):
            self._scoring.start(track, xyxy, self.detected.image, self.detector)

    def _note_score(self, track: Track) -> None:
        if not is_defect(track.graded_name, self.detector.metadata):  # a known defect should score high
            self.health.items.update(track.id, track.anomaly_score)

    def _sighting(self, track: Track, xyxy: np.ndarray, velocity: np.ndarray) -> LineCrossing:
        """`velocity` is in pixels a second."""
        x, y = box_centers(xyxy).round(1).tolist()
        return {
            **self._stamp,
            "id": track.id,
            "x": x,
            "y": y,
            "xyxy": xyxy.round(1).tolist(),
            "angle": None if math.isnan(track.angle) else round(track.angle, 1),
            "velocity": velocity.round(1).tolist(),
            "speed": round(math.hypot(*velocity), 1),
        }

    def _count(self, track: Track, sighting: LineCrossing) -> ItemEvent:
        rules = self.rules
        decision = decide_track(
            track, self.detector.metadata, rules.decisive, self.health.is_blind, rules.reject_uncertain
        )
        self.counts[decision["class"]] += 1
        event: ItemEvent = {"event": "item", **sighting, **decision, "count": self.counts[decision["class"]]}
        if not rules.gauge:
            return event
        measured = rules.gauge.measure_box(self.detected.image, track.xyxy)
        reasons = event["reasons"] + measured.reasons
        return {**event, **measured.size, "reject": bool(reasons), "reasons": reasons}

    def _view(
        self,
        frame: Frame,
        items: Sequence[ItemSnapshot],
        impurities: Sequence[np.ndarray],
        line: tuple[int, float] | None,
    ) -> FrameSnapshot:
        return FrameSnapshot(
            frame.frame_index,
            frame.time,
            frame.image,
            items,
            impurities,
            self.region,
            line,
            self.detector.classes,
            dict(self.counts),
            frame is self.detected,
        )
