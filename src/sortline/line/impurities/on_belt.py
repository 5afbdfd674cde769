"""Impurities on a running belt: selects the tracks of foreign objects, and reports each object once."""

from collections.abc import Callable
from itertools import compress

import numpy as np

from sortline.inference.detector import OnnxDetector
from sortline.inference.items import ANOMALY_THRESHOLD
from sortline.line.impurities.detector import (
    SAME_IMPURITY_IOU,
    ImpurityDetector,
    TrackedItem,
    create_box_scorer,
)
from sortline.line.impurities.settings import ImpuritySettings
from sortline.line.tracking import CONFIDENT_SCORE, CONFIRMED_HITS, Track, Tracker, stack_track_boxes
from sortline.ops.boxes import SAME_ITEM_IOU_THRESHOLD, box_area, box_coverage, box_iou, small_box_iou
from sortline.structures.region import Region

TRUSTED_SCORE_FRACTION = 0.9  # of a class's confidence threshold
MIN_TRAVEL_FRACTION = 0.2  # of the region
MAX_EJECTED_TRACKS = 200


class ImpurityMonitor:
    """An impurity is an item with a very high anomaly score, or a foreground region that no item explains.

    If `settings` is None, impurity detection is disabled.
    """

    def __init__(
        self, settings: ImpuritySettings | None, region: Region, item_tracker: Tracker, detector: OnnxDetector
    ) -> None:
        self.tracked_items: list[TrackedItem] = []
        self._foreground_tracks: list[Track] = []
        self._anomalous_tracks: list[Track] = []
        self._ejected_tracks: list[Track] = []
        self._region = region
        self._item_tracker = item_tracker
        self._impurity_detector = ImpurityDetector(settings, region) if settings else None
        self.set_detector(detector)

    def set_detector(self, detector: OnnxDetector) -> None:
        self._detector = detector
        class_thresholds = zip(detector.classes, detector.metadata.thresholds.scores, strict=True)
        self._min_trusted_scores = {
            name: TRUSTED_SCORE_FRACTION * min(threshold, CONFIDENT_SCORE)
            for name, threshold in class_thresholds
        }

    def resize(self, region: Region) -> None:
        self._region = region
        if self._impurity_detector:
            self._impurity_detector.resize(region)

    def process_frame(self, image: np.ndarray, elapsed_frames: int, time: float) -> None:
        """Process `image`, `elapsed_frames` after the previous one. Call this after the item tracker's update."""
        active_tracks = [track for track in self._item_tracker.tracks if track.missed < CONFIRMED_HITS]
        self.tracked_items = [_to_tracked_item(track) for track in active_tracks if self._is_trusted(track)]
        if self._impurity_detector:
            self._image = image
            self._foreground_tracks = self._impurity_detector.find_impurities(
                image, self.tracked_items, self._item_tracker.velocity, elapsed_frames, time
            )
            self._anomalous_tracks = [
                track for track in active_tracks if self._is_anomalous_item(track) and not track.missed
            ]
            self._update_ejected_tracks(
                [*self._item_tracker.tracks, *self._impurity_detector.tracker.tracks], elapsed_frames
            )

    def _update_ejected_tracks(self, tracks: list[Track], elapsed_frames: int) -> None:
        """Move reported tracks that were lost along with the belt, because their object may get a new track."""
        active_ids = set(map(id, tracks))
        for track in self._ejected_tracks:
            if id(track) not in active_ids:
                velocity = (
                    track.velocity if self._item_tracker.velocity is None else self._item_tracker.velocity
                )
                track.xyxy = track.xyxy + np.tile(velocity * elapsed_frames, 2)
        self._ejected_tracks = list(
            compress(
                self._ejected_tracks, self._region.contains_centers(stack_track_boxes(self._ejected_tracks))
            )
        )[-MAX_EJECTED_TRACKS:]
        # An ejected object must not be counted as an item, even if it is no longer anomalous.
        is_same_object = (
            box_iou(stack_track_boxes(self._item_tracker.tracks), stack_track_boxes(self._ejected_tracks))
            > SAME_ITEM_IOU_THRESHOLD
        )
        for index in np.flatnonzero(is_same_object.any(axis=1)):
            self._item_tracker.tracks[index].reported = True

    @property
    def foreign_tracks(self) -> list[Track]:
        """The visible impurities. A foreground region is classified only when it reaches the counting line."""
        return [track for track in self._ejected_tracks if not track.missed] + [
            track for track in self._anomalous_tracks if not track.reported
        ]

    def is_foreign(self, track: Track) -> bool:
        """Return whether the item `track` is an impurity, and so is not counted."""
        if not self._impurity_detector or (
            self._is_trusted(track)
            and self._impurity_detector.settings.explains_foreground(*_to_tracked_item(track)[1:])
        ):
            return False
        covering_indices = np.flatnonzero(
            box_coverage(track.xyxy[None], stack_track_boxes(self._foreground_tracks))[0] > 0.5
        )
        return self._is_anomalous_item(track) or any(
            self._is_anomalous_region(self._foreground_tracks[index]) for index in covering_indices
        )

    def collect_due_tracks(self, is_due: Callable[[Track], bool]) -> list[Track]:
        """Mark the impurity tracks for which `is_due` is true as reported, and return one track per object.

        An object can have several tracks: the detector's, the foreground's, and those of its parts.
        """
        # Require a minimum travel distance, so that a reflection does not trigger an ejector.
        foreground_tracks = [
            track
            for track in self._foreground_tracks
            if self._compute_travel_fraction(track) > MIN_TRAVEL_FRACTION and is_due(track)
        ]
        anomalous_tracks = [track for track in self._anomalous_tracks if track.has_moved and is_due(track)]
        if not (foreground_tracks or anomalous_tracks):
            return []
        rejected_tracks = [
            track
            for track in self._item_tracker.tracks
            if track.reported and track.anomaly_score > ANOMALY_THRESHOLD
        ]
        due_tracks = []
        for track in sorted(
            [*anomalous_tracks, *filter(self._is_anomalous_region, foreground_tracks)],
            key=lambda track: -box_area(track.xyxy),
        ):
            track.reported = True
            if (
                small_box_iou(
                    track.xyxy[None], stack_track_boxes([*self._ejected_tracks, *rejected_tracks])
                ).max(initial=0)
                < SAME_IMPURITY_IOU
            ):
                due_tracks.append(track)
            self._ejected_tracks.append(track)
        return due_tracks

    def _is_anomalous_region(self, track: Track) -> bool:
        return self._impurity_detector is not None and self._impurity_detector.is_anomalous_region(
            track, create_box_scorer(self._detector, self._image)
        )

    def _compute_travel_fraction(self, track: Track) -> float:
        return float(np.abs(track.travel / self._region.extent).max())

    def _is_anomalous_item(self, track: Track) -> bool:
        return self._impurity_detector is not None and self._impurity_detector.settings.is_anomalous(
            track.anomaly_score
        )

    def _is_trusted(self, track: Track) -> bool:
        """Test the mean score of `track`. One that reached its threshold only once may be an unknown object."""
        return track.score >= self._min_trusted_scores.get(track.name, 0)


def _to_tracked_item(track: Track) -> TrackedItem:
    return TrackedItem(track.xyxy, track.name, track.score, track.anomaly_score)
