"""Directory and video frame sources, and the source factory. Sources yield read errors as strings between frames."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from natsort import natsorted

from sortline.errors import SortlineError
from sortline.io import images
from sortline.io.files import is_directory, path_exists
from sortline.io.source import DataSource, is_image_file
from sortline.line.sources.base import DEFAULT_FPS, Frame, FrameSource
from sortline.line.sources.live import LiveFrameSource
from sortline.line.sources.opencv import OpenCvCapture

GENICAM_PREFIX = "genicam://"


def open_frame_source(
    location: str, fps: float | None, reconnect_seconds: float, producers: Sequence[Path] = ()
) -> FrameSource:
    """Open the frame source that `location` names.

    Args:
        location: Path of a video, directory, zip file or image; a camera index; or a stream or `genicam://` URL.
        fps: Overrides the frame rate of a recording.
        reconnect_seconds: Time without a frame after which a live source raises `TransientError`.
        producers: GenTL producers (`.cti` driver files) for a GenICam camera.
    """
    if location.startswith(GENICAM_PREFIX):
        from sortline.line.sources.genicam import GenICamCamera

        return LiveFrameSource(
            GenICamCamera(location.removeprefix(GENICAM_PREFIX), producers), reconnect_seconds
        )
    path = Path(location)
    is_address = "://" in location or (location.isdecimal() and not path_exists(path))
    if not is_address and not path_exists(path):
        raise SortlineError(
            f"{location} does not exist. Give a video, a folder, a camera's number or a stream's URL."
        )
    if not is_address and (is_directory(path) or path.suffix.lower() == ".zip" or is_image_file(location)):
        return DirectoryFrameSource(DataSource(path), fps or DEFAULT_FPS)
    capture = OpenCvCapture(location if is_address else path)
    return LiveFrameSource(capture, reconnect_seconds) if capture.is_live else VideoFrameSource(capture, fps)


class DirectoryFrameSource(FrameSource):
    def __init__(self, source: DataSource, fps: float) -> None:
        self._source = source
        self.fps = fps
        self.paths = natsorted(source.list_image_paths("Give a folder of frames."))

    def __iter__(self) -> Iterator[Frame | str]:
        for frame_index, path in enumerate(self.paths):
            try:
                yield Frame(
                    frame_index,
                    frame_index / self.fps,
                    images.decode_image(self._source.read_bytes(path), self.white_level),
                )
            except SortlineError as error:
                yield f"{path} is left out: {error}"


class VideoFrameSource(FrameSource):
    def __init__(self, capture: OpenCvCapture, fps: float | None) -> None:
        self._capture = capture
        self.fps = fps or capture.fps

    def __iter__(self) -> Iterator[Frame | str]:
        name = self._capture.name
        frame_count = 0
        for damaged_count, image in self._capture.read_frames(None):
            if damaged_count:
                frame_range = (
                    f"Frames {frame_count} to {frame_count + damaged_count - 1}"
                    if damaged_count > 1
                    else f"Frame {frame_count}"
                )
                yield f"{frame_range} of {name} could not be read."
            frame_count += damaged_count + 1
            yield Frame(frame_count - 1, (frame_count - 1) / self.fps, image)
        if not frame_count:
            raise SortlineError(f"{name} holds no frame that can be read. Record it again.")
        # Some containers only estimate their frame count.
        if frame_count < self._capture.frame_count - 2:
            yield f"{name} is cut short: it ends after {frame_count} of its {self._capture.frame_count} frames."
