"""Videos, streams and cameras, without a model."""

import json
import subprocess
import sys
from contextlib import closing

import av
import cv2
import numpy as np
import pytest

from sortline.errors import SortlineError
from sortline.line.frames import open_frame_source
from sortline.line.sources.genicam import convert_buffer_to_rgb
from support.cameras import SIMULATOR, RtspServer, get_network_isolation_prefix, write_h264

COLOR = (200, 120, 40)


def make_gray_frames(count):
    return [np.full((96, 128, 3), 4 * frame_index, np.uint8) for frame_index in range(count)]


def test_video_source_continues_after_corrupt_frame(tmp_path):
    path = write_h264(tmp_path / "belt.mp4", make_gray_frames(60), g="1")
    with av.open(path) as file:
        corrupt_packet = list(file.demux())[20]
    with path.open("r+b") as file:
        file.seek(corrupt_packet.pos)
        file.write(b"\xff" * corrupt_packet.size)
    results = list(open_frame_source(str(path), None, 0))
    assert [part for part in results if isinstance(part, str)] == [f"Frame 20 of {path} could not be read."]
    frames = [part for part in results if not isinstance(part, str)]
    assert len(frames) == 59
    assert (frames[-1].frame_index, frames[-1].time) == (59, 59 / 25)
    assert [round(frame.image.mean() / 4) for frame in frames[30:]] == list(range(31, 60))


@pytest.mark.integration
def test_rtsp_source_reconnects_after_server_restart(tmp_path):
    server = RtspServer(tmp_path, [np.full((96, 128, 3), COLOR, np.uint8)] * 25)
    with server, closing(open_frame_source(server.url, None, 120)) as source:
        parts = iter(source)

        def read_until(predicate):
            return next(filter(predicate, parts))

        before = read_until(lambda part: not isinstance(part, str))
        server.stop()
        read_until(lambda part: isinstance(part, str) and "is gone" in part)
        server.start()
        read_until(lambda part: isinstance(part, str) and "is back" in part)
        after = read_until(lambda part: not isinstance(part, str))
    assert source.is_live
    assert after.frame_index > before.frame_index + 1
    assert after.image[0, 0].tolist() == pytest.approx(COLOR, abs=4)


READ_CAMERA_SCRIPT = """
import json, pathlib, sys
from sortline.line.frames import open_frame_source
try:
    source = open_frame_source(sys.argv[1], None, 5, [pathlib.Path(sys.argv[2])])
except Exception as error:
    sys.exit(print(json.dumps(str(error))))
frame = next(part for part in source if not isinstance(part, str))
source.close()
print(json.dumps(f"{frame.image.shape} {frame.image.min(axis=(0, 1)).argmax()}"))
"""


@pytest.mark.integration
@pytest.mark.parametrize(
    ("address", "driver", "expected_output"),
    [
        ("genicam://1", SIMULATOR, "(400, 400, 3) 1"),  # its ball is green
        ("genicam://", SIMULATOR, "Choose one of these cameras: genicam://0, genicam://1, genicam://2."),
        ("genicam://1", __file__, "is not a GenICam driver"),
    ],
)
def test_genicam_source_selects_camera_by_serial_number(address, driver, expected_output):
    command = [*get_network_isolation_prefix(), sys.executable, "-c", READ_CAMERA_SCRIPT, address, driver]
    assert expected_output in json.loads(subprocess.check_output(command, timeout=120))


@pytest.mark.parametrize("pattern", ["RGGB", "GBRG", "GRBG", "BGGR"])
def test_convert_buffer_to_rgb_demosaics_bayer_and_keeps_bit_depth(pattern):
    cell = np.array([16 * COLOR["RGB".index(letter)] for letter in pattern], np.uint16).reshape(2, 2)
    image = convert_buffer_to_rgb(np.tile(cell, (4, 6)).ravel(), 12, 8, f"Bayer{pattern[:2]}12p")
    assert (image == 16 * np.array(COLOR)).all()


def test_convert_buffer_to_rgb_converts_or_rejects_other_formats():
    rgb = np.full((4, 6, 3), COLOR, np.uint8)
    assert (convert_buffer_to_rgb(rgb.ravel(), 6, 4, "RGB8") == rgb).all()
    assert (convert_buffer_to_rgb(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGRA).ravel(), 6, 4, "BGRa8") == rgb).all()
    assert (convert_buffer_to_rgb(rgb[..., 0].ravel(), 5, 4, "Mono8") == COLOR[0]).all()
    with pytest.raises(SortlineError, match="Set its PixelFormat"):
        convert_buffer_to_rgb(rgb.ravel(), 6, 4, "YUV422_8")


def test_usb_source_requests_frame_size(monkeypatch):
    """Test machines have no USB camera, so a stub driver accepts any size."""

    class StubCapture:
        def __init__(self, _camera_index):
            self.settings = {cv2.CAP_PROP_FRAME_WIDTH: 640, cv2.CAP_PROP_FRAME_HEIGHT: 480}
            self.set = self.settings.__setitem__
            self.get = lambda name: self.settings.get(name, 0)
            self.isOpened = self.release = lambda: True

        def read(self):
            shape = (self.get(cv2.CAP_PROP_FRAME_HEIGHT), self.get(cv2.CAP_PROP_FRAME_WIDTH), 3)
            return True, np.zeros(shape, np.uint8)

    monkeypatch.setattr(cv2, "VideoCapture", StubCapture)
    with closing(open_frame_source("0", None, 0)) as source:
        source.requested_size = (800, 600)
        assert next(iter(source)).image.shape == (600, 800, 3)
