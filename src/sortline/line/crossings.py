"""Counting each item once at a line across the belt, also when the belt backs up and brings it past again."""

import itertools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sortline.line.tracking import CONFIRMED_HITS, Track, Tracker, stack_track_boxes
from sortline.ops.boxes import box_centers
from sortline.structures.region import Region

REMEMBERED_VIEWS = 10  # lengths of the region; a belt that backs up further has changed its direction
REORDERED = 8  # beside those in view, how many items may pass the line in another order than before
MAX_SIDEWAYS = 0.75  # how far an item may have rolled across the belt meanwhile, in its size
MAX_STRANGERS = 3  # after this many new items in a row, those that were expected back have been taken off
HEADING_MEMORY = 0.8


class Mark(NamedTuple):
    """An item that has passed the line, in pixels."""

    track_id: int
    along: float  # how far the belt had run
    across: float


class Crossings:
    """Each side of the line has a stack of the items that went there. The last to go is the first to come back."""

    def __init__(self, tracker: Tracker, share: float) -> None:
        self.backing_up = False
        self._tracker = tracker
        self._share = share
        self._heading = np.zeros(2)  # the way that new items go
        self._run = np.zeros(2)
        self._sides: dict[int, deque[Mark]] = {1: deque(), -1: deque()}
        self._strangers = 0

    def update(self, region: Region, steps: int) -> None:
        """Take in the tracks, after the tracker has."""
        velocity = self._tracker.velocity
        if velocity is not None:
            self._run = self._run + steps * velocity
        self._region = region
        self._tracks = [track for track in self._tracker.tracks if not track.missed]
        self._centres = box_centers(stack_track_boxes(self._tracks))
        self._velocities = np.reshape([track.velocity for track in self._tracks], (-1, 2))
        self._origins = np.reshape(
            [track.start if track.crossed_at is None else track.crossed_at for track in self._tracks], (-1, 2)
        )
        heading = self._heading if self._heading.any() else (self._centres - self._origins).sum(axis=0)
        self.line = region.compute_counting_line(self._share, heading) if heading.any() else None

    def new_items(self, ahead: int, is_foreign: Callable[[Track], bool]) -> list[Track]:
        """The tracks that pass the line for the first time, `ahead` frames after the tracker's last."""
        if not self.line:
            return []
        axis, position = self.line
        points = self._centres + ahead * self._velocities
        directions = np.sign(points[:, axis] - self._origins[:, axis])
        was_before = (self._origins[:, axis] - position) * directions < 0
        # An item that stops on the line has passed it, and may only pass it back.
        reached = (points[:, axis] - position) * directions + 1e-6
        new = []
        for index in sorted(np.flatnonzero(was_before & (reached > 0)), key=lambda index: -reached[index]):
            track = self._tracks[index]
            direction = int(directions[index])
            if track.crossed_at is None and (
                track.reported or not self._is_real(track, direction) or is_foreign(track)
            ):
                continue
            track.crossed_at = points[index] + 1e-3 * direction * np.eye(2)[axis]
            self._origins[index] = track.crossed_at
            if not self._was_counted(track, direction):
                new.append(track)
            track.reported = True
        return new

    def is_past(self, track: Track, ahead: int) -> bool:
        """Whether any track, such as an impurity's, has reached the line while going the way of the items."""
        heading = self._heading if self._heading.any() else track.travel
        axis, position = self._region.compute_counting_line(self._share, heading)
        beyond = box_centers(track.box_after(ahead))[axis] - position
        return bool(track.travel[axis] * heading[axis] > 0 and beyond * heading[axis] >= 0)

    def _is_real(self, track: Track, direction: int) -> bool:
        belt = self._tracker.velocity
        goes_with_belt = belt is None or belt[self._axis] * direction > 0
        return (
            goes_with_belt
            and track.views > 0
            and track.has_moved
            and track.hits >= hits_needed(track, self._region)
        )

    @property
    def _axis(self) -> int:
        return self.line[0] if self.line else 0

    def _was_counted(self, track: Track, direction: int) -> bool:
        """Move the track's mark to the side that it goes to, or make one."""
        axis = self._axis
        mark = Mark(track.id, float(self._run[axis]), float(box_centers(track.xyxy)[1 - axis]))
        behind = self._sides[-direction]
        latest = itertools.islice(reversed(behind), REORDERED + len(self._tracks))
        nearest = min(
            latest,
            key=lambda known: (known.track_id != track.id, abs(known.across - mark.across)),
            default=None,
        )
        is_known = nearest is not None and (
            nearest.track_id == track.id or abs(nearest.across - mark.across) <= MAX_SIDEWAYS * track.size
        )
        if nearest and is_known:
            behind.remove(nearest)
            self.backing_up |= not track.reported
            self._strangers = 0
        else:
            # If another track has taken its mark, this one jumped to a new item at a jolt, and has no views of it.
            track.viewed_badly |= track.reported
            self._heading = HEADING_MEMORY * self._heading + direction * np.eye(2)[axis]
            self.backing_up &= bool(behind)
            self._strangers += 1
            if self._strangers >= MAX_STRANGERS:
                behind.clear()
        side = self._sides[direction]
        side.append(mark)
        while abs(side[0].along - mark.along) > REMEMBERED_VIEWS * self._region.extent[axis]:
            side.popleft()
        return is_known


def hits_needed(track: Track, region: Region) -> int:
    """Fewer are needed on a fast belt, where an object is in view for only a few frames."""
    frames_in_view = region.size.max() / (np.hypot(*track.velocity) + 1e-9)
    return CONFIRMED_HITS if frames_in_view > 4 * CONFIRMED_HITS else 2
