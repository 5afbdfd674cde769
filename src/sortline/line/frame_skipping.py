"""Which frames the finder sees. A frame in which the belt has hardly moved shows nothing new."""

import math

import numpy as np

from sortline.line.tracking import CONFIRMED_HITS, POSITION_TOLERANCE, Tracker, stack_track_boxes
from sortline.ops.boxes import box_area, box_centers
from sortline.structures.region import Region

# Between two frames that the finder sees, the belt moves no more than these.
ITEM_SHARE = 1.0  # of an item's size
PITCH_SHARE = (
    0.4  # of the distance between evenly spaced items, or a sudden stop would look like the next one
)
APPROACH_SHARE = 1 / 6  # of the way to the counting line
SIZE_GAIN = 0.1
REGULAR_ITEMS = 4  # fewer may be evenly spaced by chance
SAMPLED_ITEMS = 30
MAX_STRIDE = 8
MAX_SECONDS = 0.2
GROWTH_MARGIN = 1.1  # keeps the stride steady when the speed lies between two


class Stride:
    """The finder sees one in `frames`. That is every frame until the belt's speed is known, and after a surprise."""

    def __init__(self, line: float) -> None:
        self.frames = 1
        self._line = line
        self._top_speed = 0.0
        self._size = 0.0
        self._pitch = math.inf

    def is_due(self, number: int, last: int) -> bool:
        """It goes by the frames' numbers, so that a thread that reads ahead picks the same frames."""
        frames = self.frames
        return number // frames != last // frames or number <= last

    def update(self, tracker: Tracker, region: Region, steps: int, seconds: float) -> None:
        """Take in a frame that came `steps` frames and `seconds` after the last."""
        seen = [track for track in tracker.tracks if track.shows_speed and not track.missed]
        confirmed = [track for track in seen if track.hits >= CONFIRMED_HITS]
        if tracker.velocity is None:
            return
        speed = math.hypot(*tracker.velocity)
        axis = int(np.abs(tracker.velocity).argmax())
        extent = float(region.extent[axis])
        if confirmed and (self._top_speed or confirmed[0].has_moved):
            # The top speed fades with the distance run, so a belt that stands may start again at any time.
            fading = max(math.exp(-speed * steps / extent), 0.1)
            self._top_speed = max(speed, self._top_speed * fading)
            boxes = stack_track_boxes(confirmed)
            size = math.sqrt(np.median(box_area(boxes)))
            self._size += (size - self._size) * (SIZE_GAIN if self._size else 1)
            # Like the top speed, it holds for a while: rolling items drift in and out of step.
            self._pitch = min(_pitch(box_centers(boxes), size, axis), self._pitch / fading)
        if not self._top_speed:
            return
        reach = min(ITEM_SHARE * self._size, PITCH_SHARE * self._pitch, APPROACH_SHARE * self._line * extent)
        allowed = min(reach / self._top_speed, MAX_SECONDS * steps / max(seconds, 1e-6))
        if tracker.is_surprised:
            self.frames = 1
        elif allowed < self.frames:
            self.frames = max(1, int(allowed))
        else:
            self.frames = max(self.frames, min(int(allowed / GROWTH_MARGIN), 2 * self.frames, MAX_STRIDE))


def _pitch(points: np.ndarray, size: float, axis: int) -> float:
    """The distance along `axis` at which most of the (N, 2) centres follow each other; infinite without one."""
    apart = np.abs(points[:: len(points) // SAMPLED_ITEMS + 1, None] - points)
    in_lane = (apart[..., 1 - axis] < size / 2) & (apart[..., axis] > size / 2)
    pitches = np.sort(np.where(in_lane, apart[..., axis], np.inf).min(axis=1))
    pitch = float(pitches[len(pitches) // 2])
    if pitch == math.inf:
        return pitch
    regular = np.count_nonzero(np.abs(pitches - pitch) < POSITION_TOLERANCE * size)
    return pitch if regular >= max(REGULAR_ITEMS, len(pitches) / 2) else math.inf
