"""The interfaces and records of frame sources."""

from collections.abc import Generator, Iterator
from typing import NamedTuple, Protocol

import numpy as np

DEFAULT_FPS = 30.0
FRAME_TIMEOUT_SECONDS = 5  # a camera is reopened after this long without a frame

type FrameSize = tuple[int, int]  # width and height


class FrameOverlap(NamedTuple):
    """How a line-scan frame was stitched to the previous image."""

    axis: int  # scan axis: 0 for x, 1 for y
    sign: int  # 1 if the frame was appended below or to the right, else -1
    overlap: int  # pixels copied from the previous image
    full_overlap: int  # steady-state value of `overlap`; the first frames have less
    size: FrameSize  # of the unstitched frame
    is_contiguous: bool  # no frame is missing before it

    @property
    def seam(self) -> tuple[int, int]:
        return self.axis, self.sign

    @property
    def box_offset(self) -> np.ndarray:
        """The (4,) offset from `xyxy` in the unstitched frame to `xyxy` in the stitched image."""
        return (self.sign > 0) * self.overlap * np.tile(np.eye(2)[self.axis], 2)

    def compute_spans(self, xyxy: np.ndarray) -> np.ndarray:
        """Return the (N, 2) start and end of (N, 4) boxes, in pixels from the stitched image's oldest edge."""
        spans = xyxy[:, self.axis :: 2]
        return spans if self.sign > 0 else self.size[self.axis] + self.overlap - spans[:, ::-1]


class Frame(NamedTuple):
    frame_index: int  # frames that were dropped or unreadable leave a gap
    time: float  # seconds into a recording; Unix time for a live source
    image: np.ndarray
    frame_overlap: FrameOverlap | None = None


class FrameSource:
    fps = DEFAULT_FPS
    is_live = False
    dropped_count = 0
    white_level: float | None = None  # for frames with more than 8 bits

    def __iter__(self) -> Iterator[Frame | str]:
        raise NotImplementedError


class RawFrame(NamedTuple):
    missed_count: int  # frames that were corrupt or lost in transmission since the previous one
    image: np.ndarray  # grayscale, RGB or RGBA, of any bit depth


class Camera(Protocol):
    name: str  # without a password
    fps: float

    def read_frames(self, size: FrameSize | None) -> Generator[RawFrame]:
        """Yield frames until the connection ends; the next call reconnects. Only USB cameras use `size`."""
