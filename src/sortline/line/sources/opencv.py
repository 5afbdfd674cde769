"""Videos, streams and USB cameras, through OpenCV."""

import ctypes
import os
import re
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import cv2

from sortline.errors import SortlineError, TransientError
from sortline.io.files import is_regular_file
from sortline.line.sources.base import DEFAULT_FPS, FRAME_TIMEOUT_SECONDS, FrameSize, RawFrame

# OpenCV reports a corrupt frame and the end of the stream identically, so this many failed reads mark the end.
MAX_CONSECUTIVE_FAILURES = 1000
MAX_FRAME_SIZE = (10_000, 10_000)  # the driver selects the nearest supported size


class OpenCvCapture:
    """`address` is the path of a file or device, a camera index, or a URL."""

    def __init__(self, address: str | Path) -> None:
        log_level = os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
        if (
            os.name == "nt"
        ):  # FFmpeg uses the older C runtime msvcrt, which has its own copy of the environment
            ctypes.cdll.msvcrt._putenv(f"OPENCV_FFMPEG_LOGLEVEL={log_level}".encode())
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        # A URL may contain a password. Redact it from `name`; FFmpeg's log, disabled above, would also print it.
        self.name = re.sub(r"(?<=://).*@|\?.*", "", address) if isinstance(address, str) else str(address)
        self._address = address
        is_file = isinstance(address, Path) and is_regular_file(address)
        self._is_usb = address.is_char_device() if isinstance(address, Path) else address.isdecimal()
        self._capture = self._open_capture()
        if not self._capture.isOpened():
            if is_file:
                raise SortlineError(
                    f"{self.name} is not a video, or its recording was not finished. Record it again."
                )
            raise TransientError(
                f"{self.name} gives no video. Check the camera's number or the stream's address."
            )
        fps = float(self._capture.get(cv2.CAP_PROP_FPS))
        self.fps = fps if 0 < fps < 10_000 else DEFAULT_FPS
        self.frame_count = int(self._capture.get(cv2.CAP_PROP_FRAME_COUNT))
        self.is_live = not is_file and not ("://" in str(address) and self.frame_count > 0)

    def read_frames(self, size: FrameSize | None) -> Generator[RawFrame]:
        capture = self._capture if self._capture.isOpened() else self._open_capture()
        if self._is_usb:
            request_frame_size(capture, size or MAX_FRAME_SIZE)
        failure_count = 0
        last_time = time.monotonic()
        try:
            while failure_count < MAX_CONSECUTIVE_FAILURES:
                image = capture.read()[1]
                if image is not None:
                    yield RawFrame(failure_count, cv2.cvtColor(image, cv2.COLOR_BGR2RGB, image))
                    failure_count = 0
                    last_time = time.monotonic()
                elif self.is_live and time.monotonic() - last_time >= FRAME_TIMEOUT_SECONDS:
                    return
                else:
                    failure_count += 1
        finally:
            capture.release()

    def _open_capture(self) -> Any:
        if isinstance(self._address, Path):
            backend = cv2.CAP_V4L2 if self._is_usb else cv2.CAP_ANY
            return cv2.VideoCapture(str(self._address.absolute()), backend)
        if self._is_usb:
            return cv2.VideoCapture(int(self._address))
        capture_properties = [
            *(cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, 1000 * FRAME_TIMEOUT_SECONDS),
            *(cv2.CAP_PROP_READ_TIMEOUT_MSEC, 1000 * FRAME_TIMEOUT_SECONDS),
            *(cv2.CAP_PROP_N_THREADS, 1),  # each extra decoder thread adds a frame of latency
        ]
        return cv2.VideoCapture(self._address, cv2.CAP_FFMPEG, capture_properties)


def request_frame_size(capture: Any, size: FrameSize) -> None:
    """Request `size` and MJPEG. USB cameras default to 640×480; larger frames at full rate need MJPEG on USB 2."""
    capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))
    capture.set(cv2.CAP_PROP_FRAME_WIDTH, size[0])
    capture.set(cv2.CAP_PROP_FRAME_HEIGHT, size[1])
