"""Tracking the objects that a belt carries.

They all move together, so one shift explains a whole frame. This keeps tracks right even when objects move
further than their own width between frames.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from sortline.inference.items import MAX_SAME_ITEM_DEGREES
from sortline.ops.boxes import box_area, box_centers, box_iou, clip_boxes, compute_angle_difference
from sortline.structures.detections import Detections
from sortline.structures.region import Region

# These three distances are in object sizes.
MAX_MATCH_DISTANCE = 0.7
POSITION_TOLERANCE = 0.25
MAX_SHIFT = 4
MAX_MISSED = 10  # frames
DUPLICATE_IOU = 0.35
CONFIRMED_HITS = 3  # a track with this many detections is confirmed
CONFIDENT_SCORE = 0.5
VELOCITY_GAIN = 0.3  # for each frame since the last detection,
MAX_VELOCITY_GAIN = 0.8  # but no more than this
# A shift that the tracks did not predict is proposed by a few of them, and checked on some more.
SHIFT_PROPOSERS = 5
SHIFTS_PER_PROPOSER = 8
SHIFT_VOTERS = 30


@dataclass
class Track:
    id: int
    xyxy: np.ndarray  # the detected box, or the predicted one if it was missed
    velocity: np.ndarray  # x and y, in pixels a frame
    start: np.ndarray  # its first centre
    start_time: float
    angle: float = math.nan
    hits: int = 0
    jitter: float = 0.0  # the summed error of its predicted box, in pixels
    # These two count the frames that the tracker was given,
    frames: int = 0  # since its first detection
    missed: int = 0  # since it was last seen
    # and these two also the frames that were dropped or skipped.
    age: int = 0
    unseen: int = 0
    whole: bool = False  # not cut by the region's bounds
    shows_speed: bool = False  # not cut at its front or back
    reported: bool = False
    crossed_at: np.ndarray | None = None  # its centre when it last passed the counting line
    votes: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    # Its graded views: how many, where the last was, and by class the summed probability and the best score.
    views: int = 0
    viewed_whole: bool = False
    viewed_badly: bool = False  # in a dark or blurred picture, or perhaps of another item
    viewed_at: np.ndarray | None = None
    probabilities: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    best_scores: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    score: float = 0.0  # a moving average over its last detections
    anomaly_scores: list[float] = field(default_factory=list)  # of up to a few views

    @property
    def travel(self) -> np.ndarray:
        return box_centers(self.xyxy) - self.start

    @property
    def size(self) -> float:
        left, top, right, bottom = self.xyxy.tolist()
        return math.sqrt((right - left) * (bottom - top))

    @property
    def has_moved(self) -> bool:
        return math.hypot(*self.travel) > POSITION_TOLERANCE * self.size

    @property
    def name(self) -> str:
        return max(self.votes, key=self.votes.__getitem__)

    @property
    def graded_name(self) -> str:
        """By the mean of its views."""
        return max(self.probabilities, key=self.probabilities.__getitem__)

    @property
    def anomaly_score(self) -> float:
        return median(self.anomaly_scores) if self.anomaly_scores else math.nan

    def box_after(self, frames: float) -> np.ndarray:
        return (self.xyxy.reshape(2, 2) + frames * self.velocity).ravel()

    def observe(self, xyxy: np.ndarray, angle: float, whole: bool, name: str | None, score: float) -> None:
        """Take in the detection that was matched to this track."""
        self.xyxy = xyxy
        self.angle = angle
        self.whole = whole
        self.missed = 0
        self.unseen = 0
        if name is not None:
            self.hits += 1
            self.votes[name] += 1 + score
        if whole:
            self.score += (score - self.score) / min(self.hits, CONFIRMED_HITS)
        else:  # an object that the frame cuts gets low scores, which must not lower the track's
            self.score += max(score - self.score, 0)

    def add_view(self, classes: Sequence[str], probabilities: np.ndarray, objectness: float) -> None:
        # Views that the frame cut count only while there is no other.
        if self.whole and not self.viewed_whole:
            self.views = 0
            self.viewed_whole = True
            self.probabilities.clear()
        self.views += 1
        self.viewed_at = box_centers(self.xyxy)
        for name, probability in zip(classes, probabilities.tolist(), strict=True):
            self.probabilities[name] += probability
            self.best_scores[name] = max(self.best_scores[name], objectness * probability)


class Tracker:
    def __init__(self, region: Region) -> None:
        self.tracks: list[Track] = []
        self.velocity: np.ndarray | None = None  # the belt's
        # Of the last frame's sure detections that show their speed: how many, and how many lay where predicted.
        self.detected = 0
        self.predicted = 0
        self.is_surprised = False  # most tracks were not found where they were predicted
        self._region = region
        self._ids = itertools.count(1)

    def resize(self, region: Region) -> None:
        factors = region.size / self._region.size
        self._region = region
        self.velocity = None if self.velocity is None else self.velocity * factors
        for track in self.tracks:
            track.xyxy = track.xyxy * np.tile(factors, 2)
            track.start = track.start * factors
            track.velocity = track.velocity * factors
            track.crossed_at = None if track.crossed_at is None else track.crossed_at * factors

    def update(
        self, found: Detections, names: Sequence[str | None], steps: int, time: float
    ) -> dict[int, Track]:
        """Advance by `steps` frames. Returns the track of each detection that has one, by its index.

        A low-score detection has None as its name. As in ByteTrack, it continues a track but never starts one.
        """
        self.tracks = [track for track in self.tracks if track.missed < MAX_MISSED]
        boxes = found.xyxy.astype(float)
        velocities = np.reshape([track.velocity for track in self.tracks], (-1, 2))
        expected = stack_track_boxes(self.tracks) + np.tile(velocities * steps, 2)
        was_seen = np.array([track.shows_speed and not track.missed for track in self.tracks], bool)
        voters = np.flatnonzero(was_seen & self._show_speed(expected))
        shift = self._common_shift(expected, voters, boxes)
        expected += np.tile(shift, 2)
        velocities = velocities + shift / steps
        rows, columns = self._match(expected, found)
        for track, box, velocity in zip(self.tracks, expected, velocities, strict=True):
            track.xyxy = box
            track.velocity = velocity
            track.frames += 1
            track.missed += 1
            track.age += steps
            track.unseen += steps
        matches = {column: self.tracks[row] for row, column in zip(rows, columns, strict=True)}
        shows_speed = self._show_speed(boxes)
        is_sure = np.array([name is not None for name in names], bool)
        self.detected = int((shows_speed & is_sure).sum())
        predicted = self._correct(list(matches.values()), boxes[columns], shows_speed[columns])
        self.predicted = 0 if shift.any() else int((predicted & is_sure[columns]).sum())
        self.is_surprised = bool(shift.any() or 2 * predicted.sum() < len(voters))

        whole = list(map(all, self._region.is_inside_bounds(boxes).tolist()))

        def observe(tracks: dict[int, Track]) -> dict[int, Track]:
            for index, track in tracks.items():
                angle = float(found.angle[index])
                track.observe(boxes[index], angle, whole[index], names[index], float(found.score[index]))
                track.shows_speed = bool(shows_speed[index])
            return tracks

        observe(matches)
        is_sure[columns] = False
        matches |= observe(self._start_tracks(found, np.flatnonzero(is_sure), time))
        if self.velocity is not None:
            for track in self.tracks:
                if track.missed or not track.shows_speed:
                    track.velocity = self.velocity
        return dict(sorted(matches.items()))

    def _show_speed(self, boxes: np.ndarray) -> np.ndarray:
        """(N,) bool. A box that the belt's side cuts still shows how fast it travels."""
        clears = self._region.is_inside_bounds(boxes)
        if self.velocity is None:
            return np.asarray(clears.all(axis=1))
        return clears[:, np.abs(self.velocity).argmax()]

    def _correct(self, tracks: Sequence[Track], boxes: np.ndarray, shows_speed: np.ndarray) -> np.ndarray:
        """Correct the velocities by the matched boxes. Returns (N,) bool: which lay where they were predicted."""
        errors = boxes - stack_track_boxes(tracks)
        offsets = box_centers(errors)
        box_errors = np.abs(errors).max(axis=1).tolist()
        measured = shows_speed & np.array([track.shows_speed for track in tracks], bool)
        for track, offset, box_error, is_measured in zip(tracks, offsets, box_errors, measured, strict=True):
            if is_measured:
                gain = max(min(VELOCITY_GAIN * track.unseen, MAX_VELOCITY_GAIN), 1 / track.hits)
                track.velocity = track.velocity + gain / track.unseen * offset
                track.jitter += box_error
            else:  # a side that the frame cuts lags by the travel
                track.jitter += max(0, box_error - track.unseen * float(np.abs(track.velocity).max()))
        if measured.any():
            self.velocity = np.median(
                list(itertools.compress([track.velocity for track in tracks], measured)), axis=0
            )
        is_near = np.hypot(*offsets.T) < POSITION_TOLERANCE * np.sqrt(box_area(boxes))
        return measured & is_near & np.array([track.missed == 1 for track in tracks], bool)

    def _start_tracks(self, found: Detections, indices: np.ndarray, time: float) -> dict[int, Track]:
        """A new box on top of a tracked object is a duplicate: a real neighbour would have entered with it."""
        if not len(indices):
            return {}
        boxes = found.xyxy[indices].astype(float)
        tracked = [track for track in self.tracks if track.whole]
        new, old = np.nonzero(
            box_iou(found.xyxy[indices], stack_track_boxes(tracked).astype(np.float32)) > DUPLICATE_IOU
        )
        angles = np.array([track.angle for track in tracked])
        crosses = compute_angle_difference(angles[old], found.angle[indices[new]]) > MAX_SAME_ITEM_DEGREES
        duplicates = set(indices[new[~crosses]].tolist())
        velocity = np.zeros(2) if self.velocity is None else self.velocity
        started = {
            index: Track(next(self._ids), box, velocity, box_centers(box), time)
            for index, box in zip(indices.tolist(), boxes, strict=True)
            if index not in duplicates
        }
        self.tracks += started.values()
        return started

    def _match(self, expected: np.ndarray, found: Detections) -> tuple[list[int], list[int]]:
        """The indices of the matched tracks, and of their detections. The closest pairs are matched first."""
        if not len(expected) or not len(found):
            return [], []
        expected = clip_boxes(expected, *self._region.size).astype(np.float32)
        offsets, sizes, size_difference = _compare(expected, found.xyxy)
        distance = np.abs(offsets) / sizes
        rows, columns = np.nonzero((distance < MAX_MATCH_DISTANCE) & (box_area(expected) > 0)[:, None])
        angles, missed = np.array([(track.angle, track.missed) for track in self.tracks])[rows].T
        rotation = np.fmax(compute_angle_difference(angles, found.angle[columns]), 0)
        order = ((distance + size_difference)[rows, columns] + rotation / 180 + 0.05 * missed).argsort()
        matches: dict[int, int] = {}
        taken = set()
        for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
            if row not in matches and column not in taken:
                matches[row] = column
                taken.add(column)
        return list(matches), list(matches.values())

    def _common_shift(self, expected: np.ndarray, voters: np.ndarray, found: np.ndarray) -> np.ndarray:
        """The (2,) motion in pixels that the tracks did not predict: at the start, after a jolt or lost frames."""
        if not len(voters) or not len(found):
            return np.zeros(2)
        voters = voters[:: len(voters) // SHIFT_VOTERS + 1]
        offsets, sizes, size_difference = _compare(expected[voters], found)
        size = sizes.mean()

        def support(shift: complex) -> float:
            misfit = (np.abs(offsets - shift) / (POSITION_TOLERANCE * sizes)) ** 2 + size_difference
            # The rows of a roller belt repeat, so several shifts can fit. The shortest is the likeliest.
            return float(np.exp(-misfit.min(axis=1)).sum() * (1 - 0.05 * abs(shift) / size))

        unshifted = support(0)
        if unshifted > 0.6 * len(voters):
            return np.zeros(2)
        nearest = [
            row[np.abs(row).argsort()[:SHIFTS_PER_PROPOSER]]
            for row in offsets[:: len(voters) // SHIFT_PROPOSERS + 1]
        ]
        shifts = [shift for shift in np.concatenate(nearest).tolist() if abs(shift) < MAX_SHIFT * size]
        best = max([0j, *shifts], key=support)
        # If a single confirmed track finds no detection, a missed detection is likelier than a jolt.
        needed = 1.2 if min(self.tracks[index].hits for index in voters) >= CONFIRMED_HITS else 0.4
        return np.array([best.real, best.imag]) * (support(best) > unshifted + needed)


def stack_track_boxes(tracks: Sequence[Track]) -> np.ndarray:
    return np.array([track.xyxy for track in tracks], float).reshape(-1, 4)


def _compare(expected: np.ndarray, found: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For (N, 4) and (M, 4) boxes, each as (N, M): the complex offset, the larger size, and the log size ratio."""
    expected_sizes = np.sqrt(box_area(expected))[:, None] + 1
    found_sizes = np.sqrt(box_area(found)) + 1
    offsets = _points(found) - _points(expected)[:, None]
    return (
        offsets,
        np.maximum(expected_sizes, found_sizes),
        np.abs(np.log(expected_sizes) - np.log(found_sizes)),
    )


def _points(xyxy: np.ndarray) -> np.ndarray:
    x, y = box_centers(xyxy).T
    return np.asarray(x + 1j * y)
