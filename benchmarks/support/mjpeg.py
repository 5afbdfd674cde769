"""An MJPEG camera on loopback."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MjpegServer(ThreadingHTTPServer):
    """Streams `jpegs` in a loop at `fps` from a daemon thread, until `stop_event` is set."""

    def __init__(self, jpegs: Sequence[bytes], fps: float) -> None:
        super().__init__(("127.0.0.1", 0), _StreamHandler)
        self.jpegs, self.fps = jpegs, fps
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.send_times: list[float] = []  # Unix time, by frame index
        self.stop_event = threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _StreamHandler(BaseHTTPRequestHandler):
    server: MjpegServer

    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        server, start_time = self.server, time.time()
        with suppress(OSError):
            while not server.stop_event.is_set():
                jpeg = server.jpegs[len(server.send_times) % len(server.jpegs)]
                time.sleep(max(0, start_time + len(server.send_times) / server.fps - time.time()))
                server.send_times.append(time.time())
                header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                self.wfile.write(header.encode() + jpeg + b"\r\n")

    def log_message(self, *_: object) -> None:
        pass
