"""Extraction of evenly spaced video frames as JPEG files."""

from pathlib import Path

from sortline.io import images
from sortline.line.frames import open_frame_source

MAX_FRAME_COUNT = 400
JPEG_QUALITY = 95
MAX_STEM_LENGTH = 40


def extract_frames(video_path: Path, output_directory: Path) -> list[str]:
    """Write at most `MAX_FRAME_COUNT` frames to `output_directory`, and return a message per read error."""
    frame_paths: list[Path] = []
    error_messages = []
    stride = 1
    read_count = 0
    for frame in open_frame_source(str(video_path), None, 0):
        if isinstance(frame, str):
            error_messages.append(frame)
            continue
        if read_count % stride == 0:
            frame_paths.append(
                output_directory
                / f"{video_path.stem.lstrip('.')[:MAX_STEM_LENGTH]}_{frame.frame_index:06d}.jpg"
            )
            frame_paths[-1].write_bytes(images.encode_jpeg(frame.image, JPEG_QUALITY))
        read_count += 1
        if len(frame_paths) > MAX_FRAME_COUNT:  # the container's frame count is unreliable
            for path in frame_paths[1::2]:
                path.unlink()
            frame_paths = frame_paths[::2]
            stride *= 2
    return error_messages
