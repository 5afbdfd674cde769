"""A belt under a line-scan camera: each item is seen once, and counted as soon as all of it has been scanned."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from sortline.inference.detector import OnnxDetector
from sortline.inference.items import ItemPredictions
from sortline.inference.second_stage import remove_duplicate_items
from sortline.io.images import PADDING_GRAY, ResizeConfig
from sortline.line.events import LineEvent
from sortline.line.inspection import FrameProcessor, InspectionRules
from sortline.line.sources.base import Frame, FrameOverlap
from sortline.line.stitching import FrameStitcher, ScanCounter, compute_scan_sizing
from sortline.line.tracking import Track
from sortline.line.view import FrameSnapshot, ItemSnapshot
from sortline.ops.boxes import box_area, box_centers, clip_boxes
from sortline.structures.detections import Detections
from sortline.structures.region import Region

TIMED_FRAMES = 32


class LineScanProcessor(FrameProcessor):
    def __init__(
        self,
        detector: OnnxDetector,
        region: Sequence[float] | None = None,
        rules: InspectionRules | None = None,
    ) -> None:
        super().__init__(detector, rules)
        self._region_points = region
        self._joiner = FrameStitcher()
        self._counter = ScanCounter()
        self._ids = itertools.count(1)
        self._joint: FrameOverlap | None = None
        self._unfinished: ItemPredictions | None = None
        self._times: deque[float] = deque(maxlen=TIMED_FRAMES)
        self._frames_per_second = 0.0
        self._seen: list[ItemSnapshot] = []
        self._counted: list[LineEvent] = []

    def prepare(self, frame: Frame) -> Frame:
        return self._joiner.stitch_frame(frame, self.detector.metadata)

    def find(self, frame: Frame, detector: OnnxDetector) -> Detections:
        """The first pictures are padded to the shape of the later ones, for which the runtime is compiled."""
        assert frame.frame_overlap
        missing = frame.frame_overlap.full_overlap - frame.frame_overlap.overlap
        if not missing:
            return super().find(frame, detector)
        right, below = missing * np.eye(2, dtype=int)[frame.frame_overlap.axis]
        padded = np.pad(frame.image, ((0, below), (0, right), (0, 0)), constant_values=PADDING_GRAY)
        found = super().find(frame._replace(image=padded), detector)
        found.xyxy = clip_boxes(found.xyxy, *frame.image.shape[1::-1])
        return found[box_area(found.xyxy) > 0]

    def finish(self) -> list[LineEvent]:
        self._finish_look()
        return self._events() + self._count_unfinished()

    def _count_unfinished(self) -> list[LineEvent]:
        """The items that the last frame's edge cuts."""
        items = self._unfinished
        self._unfinished = None
        if not (items and self._joint):
            return []
        self._counter.mark_counted(items.xyxy, self._joint)
        return self._count_all(items, self._joint)

    def use(self, detector: OnnxDetector) -> None:
        super().use(detector)
        self._unfinished = None  # their classes are the old model's; the next frame shows them again

    def view(self, frame: Frame) -> FrameSnapshot:
        return self._view(frame, self._seen, [], None)

    def _sizing(self, frame: Frame, detector: OnnxDetector) -> ResizeConfig:
        assert frame.frame_overlap
        return compute_scan_sizing(detector.metadata, frame.frame_overlap.size)

    def _events(self) -> list[LineEvent]:
        events = self._counted
        self._counted = []
        return events

    def _take_in(self, frame: Frame, found: Detections) -> Iterator[None]:
        joint = frame.frame_overlap
        assert joint
        if not (self._joint and joint.is_contiguous and joint.seam == self._joint.seam):
            self._counted += self._count_unfinished()
        self.frame = self.detected = frame
        self.looks += 1
        self._fit_to(frame, joint)
        self._time(frame, joint)
        thresholds = self.detector.metadata.thresholds
        items = thresholds.filter_items(
            thresholds.group_candidates(found[self.region.contains_centers(found.xyxy)])
        )
        self._check_picture(items.xyxy)
        self._measure_orderliness(items.to_top1_detections())
        due, unfinished = self._counter.partition_boxes(items.xyxy, joint)
        self._unfinished = items[unfinished]
        self._seen = []
        yield
        self._counted += self._count_all(items[due], joint)

    def _fit_to(self, frame: Frame, joint: FrameOverlap) -> None:
        """Of the user's region, only its sides count."""
        last = self._joint
        if not last:
            self._marked = Region(*joint.size, self._region_points)
        if not last or (joint.seam, joint.size, joint.overlap) != (last.seam, last.size, last.overlap):
            height, width = frame.image.shape[:2]
            bounds = self._marked.resize(*joint.size).bounds
            bounds[joint.axis :: 2] = 0, (width, height)[joint.axis]
            self.region = Region(width, height, bounds)
        self._joint = joint

    def _time(self, frame: Frame, joint: FrameOverlap) -> None:
        if not joint.is_contiguous:
            self._times.clear()
        self._times.append(frame.time)
        if frame.time > self._times[0]:
            self._frames_per_second = (len(self._times) - 1) / (frame.time - self._times[0])

    def _count_all(self, items: ItemPredictions, joint: FrameOverlap) -> list[LineEvent]:
        if self.detector.metadata.fusion and len(items):
            pixels = self.detected.image
            items = remove_duplicate_items(self.detector.get_networks(pixels).classify_items(pixels, items))
        length = joint.size[joint.axis]
        speed = length * self._frames_per_second
        velocity = -joint.sign * speed * np.eye(2)[joint.axis] + 0.0  # without a negative zero
        since_scanned = length + joint.overlap - joint.compute_spans(items.xyxy).mean(axis=1)
        order = np.argsort(-since_scanned)
        items = items[order]
        tracks = [
            Track(next(self._ids), box, velocity, box_centers(box), self.detected.time, angle)
            for box, angle in zip(items.xyxy.astype(float), items.angle.tolist(), strict=True)
        ]
        self._add_views(tracks, items)
        for track in tracks:
            self._start_score(track, track.xyxy)
        self._scoring.collect(wait=True)
        events: list[LineEvent] = []
        for track, distance in zip(tracks, since_scanned[order].tolist(), strict=True):
            sighting = self._sighting(track, track.xyxy, velocity)
            if speed:
                sighting["time"] = round(self.detected.time - distance / speed, 4)
            event = self._count(track, sighting)
            events.append(event)
            self._seen.append(
                ItemSnapshot(track.id, track.xyxy, track.angle, event["class"], event["score"], True)
            )
        return events
