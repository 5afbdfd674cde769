"""Live sources for the tests: a real RTSP server, and the camera simulator that comes with `genicam`."""

import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import av
import genicam

from support.helpers import require_program

# Three cameras, with the serial numbers 0, 1 and 2. Each shows a ball that bounces on white, 20 times a second.
SIMULATOR = Path(genicam.__file__).with_name("viky.cti")


def get_network_isolation_prefix():
    """Return a command prefix for a new network namespace, so that camera discovery reaches no network."""
    prefix = ["unshare", "--map-root-user", "--net"]
    require_program(shutil.which("unshare") and not subprocess.call([*prefix, "true"]), "unshare")
    return prefix


def write_h264(path, frames, rate=25, **options):
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", rate, {"preset": "ultrafast", "g": str(rate)} | options)
        stream.height, stream.width = frames[0].shape[:2]
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame.copy(), "rgb24")))
        file.mux(stream.encode())
    return path


class RtspServer:
    """Streams `frames` in a loop at `url`. It can be restarted."""

    def __init__(self, directory, frames, rate=25):
        self._program = shutil.which("mediamtx") or shutil.which(
            "mediamtx", path=Path(sys.prefix, "line-servers", "bin")
        )
        require_program(self._program, "mediamtx")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._address = probe.getsockname()
        self.url = "rtsp://{}:{}/belt".format(*self._address)
        video = write_h264(directory / "rtsp.mp4", frames, rate)
        settings = dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {
            "rtspAddress": "{}:{}".format(*self._address),
            "rtspTransports": ["tcp"],
            "paths": {"belt": {"alwaysAvailable": True, "alwaysAvailableFile": str(video)}},
        }
        self._settings = directory / "mediamtx.yml"
        self._settings.write_text(json.dumps(settings), encoding="utf-8")

    def start(self):
        self._process = subprocess.Popen([self._program, self._settings], stdout=subprocess.DEVNULL)
        while self._process.poll() is None:
            with suppress(OSError), socket.create_connection(self._address):
                return self
            time.sleep(0.05)
        raise RuntimeError("mediamtx did not start")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
