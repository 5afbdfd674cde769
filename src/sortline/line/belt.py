"""A belt under an ordinary camera: each item is tracked through many frames, and counted at a line."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from sortline.errors import SortlineError
from sortline.inference.detector import OnnxDetector
from sortline.inference.items import ItemPredictions
from sortline.inference.second_stage import CROP_BATCH_SIZE
from sortline.line.crossings import Crossings, hits_needed
from sortline.line.events import LineCrossing, LineEvent, SummaryEvent
from sortline.line.frame_skipping import Stride
from sortline.line.impurities.on_belt import ImpurityMonitor
from sortline.line.impurities.settings import ImpuritySettings
from sortline.line.inspection import FrameProcessor, InspectionRules
from sortline.line.sources.base import Frame
from sortline.line.tracking import Track, Tracker
from sortline.line.view import FrameSnapshot, ItemSnapshot
from sortline.ops.boxes import box_centers, small_box_iou
from sortline.structures.detections import Detections
from sortline.structures.region import Region

LOW_SCORE = 0.4  # of a class's threshold: enough to continue a track
GRADE_EVERY = 1 / 8  # of the region: an item is graded about four times on its way to the middle
# An item's anomaly score is taken once, and again only while it may reach 1.
RESCORE_ABOVE = 0.8
MAX_SCORES = 3
MAX_CARRIED = 3  # strides; on a live source the finder's answers come some frames late
BACKING_UP = "The belt has backed up. Items that pass the line again are not reported again."


class AreaScanProcessor(FrameProcessor):
    """Without `every_frame`, the finder skips frames in which the belt has hardly moved; see `Stride`."""

    tracker: Tracker
    impurities: ImpurityMonitor

    def __init__(
        self,
        detector: OnnxDetector,
        region: Sequence[float] | None = None,
        line: float = 0.5,
        impurities: ImpuritySettings | None = None,
        rules: InspectionRules | None = None,
        every_frame: bool = True,
    ) -> None:
        if not 0 < line < 1:
            raise SortlineError(f"The counting line must be between 0 and 1, not {line}.")
        super().__init__(detector, rules)
        self.line = line
        self._region_points = region
        self._impurity_settings = impurities
        self._impurity_count = 0
        self._every_frame = every_frame
        self._stride = Stride(line)
        self._messages: list[str] = []

    def use(self, detector: OnnxDetector) -> None:
        super().use(detector)
        if self.looks:
            self.impurities.set_detector(detector)

    def needs_finder(self, frame: Frame, last: Frame | None = None) -> bool:
        if not (self._skips and self.looks):
            return True
        last = last or self.detected
        return (
            self._stride.is_due(frame.frame_index, last.frame_index) or frame.image.shape != last.image.shape
        )

    def may_carry(self, number: int) -> bool:
        stride = self._stride.frames
        return self._skips and stride > 1 and number - self.detected.frame_index <= MAX_CARRIED * stride

    def view(self, frame: Frame) -> FrameSnapshot:
        ahead = frame.frame_index - self.detected.frame_index
        items = [
            ItemSnapshot(
                track.id, track.box_after(ahead), track.angle, track.name, track.score, track.reported
            )
            for track in self.tracker.tracks
            if not track.missed and track.name in self.detector.classes
        ]
        impurities = [track.box_after(ahead) for track in self.impurities.foreign_tracks]
        return self._view(frame, items, impurities, self._crossings.line)

    def summary(self) -> SummaryEvent:
        return {**super().summary(), "impurities": self._impurity_count if self._impurity_settings else None}

    @property
    def _skips(self) -> bool:
        """Without a grader, the finder's frames are also the views that name an item."""
        return not self._every_frame and self.detector.metadata.fusion is not None

    @property
    def _ahead(self) -> int:
        """The frames since the finder's last."""
        return self.frame.frame_index - self.detected.frame_index

    def _events(self) -> list[LineEvent]:
        messages = self._messages
        self._messages = []
        was_backing_up = self._crossings.backing_up
        passing = self._crossings.new_items(self._ahead, self._is_foreign)
        if self._crossings.backing_up and not was_backing_up:
            messages.append(BACKING_UP)
        return [
            *map(self._notice, messages),
            *(self._count(track, self._report(track)) for track in passing),
            *([] if self.health.is_blind or self.is_looking else self._impurity_events()),
        ]

    def _take_in(self, frame: Frame, found: Detections) -> Iterator[None]:
        last = self.detected if self.looks else frame
        self.detected = frame
        steps = max(1, frame.frame_index - last.frame_index)
        self._fit_to(*frame.image.shape[1::-1])
        self.looks += 1
        self._scoring.collect(wait=not self.is_live)
        items, tracks = self._update_tracks(found, steps)
        self._crossings.update(self.region, steps)
        self._stride.update(self.tracker, self.region, steps, frame.time - last.time)
        self.health.overlap.update(self.tracker.detected, self.tracker.predicted)
        to_view = [index for index, track in tracks.items() if self._needs_view(track)]
        for start in range(0, len(to_view), CROP_BATCH_SIZE):
            batch = to_view[start : start + CROP_BATCH_SIZE]
            yield from self._grade(items[np.array(batch)], [tracks[index] for index in batch])
        yield
        self.impurities.process_frame(frame.image, steps, frame.time)

    def _fit_to(self, width: int, height: int) -> None:
        if not self.looks:
            self.region = Region(width, height, self._region_points)
            self.tracker = Tracker(self.region)
            self._crossings = Crossings(self.tracker, self.line)
            self.impurities = ImpurityMonitor(
                self._impurity_settings, self.region, self.tracker, self.detector
            )
        if self.region.size.tolist() == [width, height]:
            return
        self.region = self.region.resize(width, height)
        self.tracker.resize(self.region)
        self.impurities.resize(self.region)
        self._messages.append(f"The frames are now {width}×{height}.")

    def _update_tracks(self, found: Detections, steps: int) -> tuple[ItemPredictions, dict[int, Track]]:
        """Returns the items that reach their thresholds, and the track of each that has one, by its index."""
        thresholds = self.detector.metadata.thresholds
        low_thresholds = replace(thresholds, scores=[LOW_SCORE * level for level in thresholds.scores])
        items = thresholds.group_candidates(found[self.region.contains_centers(found.xyxy)])
        confident = thresholds.filter_items(items)
        low_score = low_thresholds.filter_items(items)
        low_score = low_score[small_box_iou(low_score.xyxy, confident.xyxy).max(axis=1, initial=0) < 0.5]
        both = ItemPredictions.concatenate([confident, low_score])
        seen = replace(both.to_top1_detections(), score=both.objectness)
        names = [self.detector.classes[class_id] for class_id in seen.class_id[: len(confident)]]
        tracks = self.tracker.update(seen, [*names, *[None] * len(low_score)], steps, self.detected.time)
        self._check_picture(confident.xyxy)
        self._measure_orderliness(seen[: len(confident)])
        return confident, {index: track for index, track in tracks.items() if index < len(confident)}

    def _needs_view(self, track: Track) -> bool:
        """A grader takes time, so it sees an item only when that has moved far enough to show another side."""
        if track.reported:
            return False
        if not self.detector.metadata.fusion:
            return True
        if track.viewed_at is None:
            return track.hits >= hits_needed(track, self.region) - 1
        # Half of the way to the finder's next frame is added, so that the views are as many at any stride.
        soon = box_centers(track.box_after(self._stride.frames / 2))
        moved = np.abs((soon - track.viewed_at) / self.region.extent).max()
        return track.whole and (moved >= GRADE_EVERY or not track.viewed_whole)

    def _grade(self, items: ItemPredictions, tracks: Sequence[Track]) -> Iterator[None]:
        pixels = self.detected.image
        if self.detector.metadata.fusion:
            yield
            items = self.detector.get_networks(pixels).classify_items(pixels, items)
        self._add_views(tracks, items)
        for track, box in zip(tracks, items.xyxy, strict=True):
            if self._needs_score(track):
                self._start_score(track, box)

    def _needs_score(self, track: Track) -> bool:
        if not track.anomaly_scores:
            return track.whole
        is_close = track.anomaly_score > RESCORE_ABOVE and len(track.anomaly_scores) < MAX_SCORES
        return track.whole and is_close and not self.health.is_blind

    def _is_foreign(self, track: Track) -> bool:
        """In a bad picture everything looks foreign, and the health alarm says more than a flood of impurities."""
        if not track.anomaly_scores:
            self._start_score(track, track.xyxy)
        self._scoring.wait_for(track)
        return not self.health.is_blind and self.impurities.is_foreign(track)

    def _impurity_events(self) -> list[LineEvent]:
        due = self.impurities.collect_due_tracks(
            lambda track: not (track.reported or track.missed) and self._crossings.is_past(track, self._ahead)
        )
        self._impurity_count += len(due)
        return [
            {"event": "impurity", **self._report(track), "reject": True, "reasons": ["impurity"]}
            for track in due
        ]

    def _report(self, track: Track) -> LineCrossing:
        track.reported = True
        frames_per_second = track.age / max(self.detected.time - track.start_time, 1e-6)
        return self._sighting(track, track.box_after(self._ahead), track.velocity * frames_per_second)
