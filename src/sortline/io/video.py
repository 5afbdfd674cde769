"""Video encoding."""

from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np

from sortline.errors import SortlineError

CODECS = {".mp4": "mp4v", ".avi": "MJPG"}


class VideoWriter:
    """Writes RGB uint8 frames to an .mp4 or .avi file, each resized to the size of the first."""

    def __init__(self, path: Path, fps: float) -> None:
        if path.suffix.lower() not in CODECS:
            raise SortlineError(f"The video file must end in {' or '.join(CODECS)}, got {path}.")
        self._path = path
        self._fps = fps
        self._writer: Any = None

    def write_frame(self, frame: np.ndarray) -> None:
        if not self._writer:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._frame_size = frame.shape[1::-1]
            codec = cv2.VideoWriter.fourcc(*CODECS[self._path.suffix.lower()])
            self._writer = cv2.VideoWriter(
                str(self._path), cv2.CAP_FFMPEG, codec, self._fps, self._frame_size
            )
            if not self._writer.isOpened():
                raise SortlineError(f"{self._path} cannot be written. Check the path and its permissions.")
        self._writer.write(cv2.cvtColor(cv2.resize(frame, self._frame_size), cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        if self._writer:
            self._writer.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
