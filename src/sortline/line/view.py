"""Immutable snapshots of the line's state in one frame, which other threads may read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sortline.structures.region import Region


class ItemSnapshot(NamedTuple):
    """A tracked item."""

    id: int
    xyxy: np.ndarray
    angle: float
    name: str  # top-1 class so far
    score: float
    is_counted: bool


@dataclass(frozen=True)
class FrameSnapshot:
    """Boxes are `xyxy` in pixels of `image`, as are those of this frame's events."""

    frame_index: int
    time: float
    image: np.ndarray  # RGB uint8 (height, width, 3); copy it before drawing
    items: Sequence[ItemSnapshot]
    impurities: Sequence[np.ndarray]
    region: Region
    line: tuple[int, float] | None  # see `Region.compute_counting_line`; None until the belt has moved
    classes: Sequence[str]
    counts: Mapping[str, int]
    # False if the proposal network skipped this frame; the boxes are then extrapolated from the belt's motion.
    has_inference: bool = True
    # With a fast camera: a previous frame whose inference finished after that frame was sent to the outputs.
    delayed_snapshot: FrameSnapshot | None = None
