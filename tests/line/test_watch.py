"""`sortline watch` with a trained model, on files and on a real stream."""

import itertools
import json
import shutil
import subprocess
import sys
import tarfile
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np
import pytest

import sortline
from sortline.data.synthetic import cocoons
from sortline.data.synthetic.rendering import draw_sprites, simulate_camera
from sortline.io import images
from sortline.io.video import VideoWriter
from sortline.pipeline import paths
from sortline.system.processes import build_environment, find_executable
from support.helpers import run_command, write_files

pytestmark = pytest.mark.integration

ITEM_COUNT = 5


@pytest.fixture(scope="module")
def frames():
    rng = np.random.default_rng(0)
    background = np.full((480, 1500, 3), (44, 62, 96), np.float32)
    positions = [np.array([400 + 130 * index, 60 + 130 * (index % 3)]) for index in range(ITEM_COUNT)]
    draw_sprites(background, [(cocoons.generate_sprite(rng), position) for position in positions])
    # The size and the JPEG quality of the stored model's training images.
    belt_image = images.decode_image(
        images.encode_jpeg(images.resize_image(simulate_camera(background, rng), 750, 240), 70)
    )
    return [belt_image[:, left : left + 320] for left in range(15, 400, 8)]


@pytest.fixture(scope="module")
def stored_model():
    """A cocoon detector with fixed weights, so that counts are exact.

    The weights of a short training differ between CPU types, and with them its false and duplicate boxes.
    """
    with tarfile.open(Path(__file__).parents[1] / "stored/format-2.tar.xz") as archive:
        return archive.extractfile(f"./{paths.CHAMPION.as_posix()}").read()


@pytest.fixture
def model(stored_model, tmp_path):
    return write_files(tmp_path, {"champion.onnx": stored_model}) / "champion.onnx"


def run_watch(*arguments, **options):
    return [
        json.loads(line)
        for line in run_command("sortline", "watch", *arguments, **options).stdout.splitlines()
    ]


def join_notice_messages(events):
    return " ".join(event["message"] for event in events if event["event"] == "notice")


def count_items(events):
    assert events[-1]["event"] == "summary"
    assert sum(events[-1]["counts"].values()) == sum(event["event"] == "item" for event in events)
    return sum(events[-1]["counts"].values())


def write_video(path, frames):
    with VideoWriter(path, 25) as video:
        for frame in frames:
            video.write_frame(frame)
    return path


def test_watch_matches_python_api_and_writes_complete_annotated_video(model, frames, tmp_path):
    events = run_watch(model, write_video(tmp_path / "belt.avi", frames), "--video", tmp_path / "seen.mp4")
    assert count_items(events) == ITEM_COUNT
    assert np.median([event["speed"] for event in events if event["event"] == "item"]) == pytest.approx(
        8 * 25, rel=0.1
    )
    assert cv2.VideoCapture(str(tmp_path / "seen.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == len(frames)
    line = sortline.Line(model)
    assert (
        count_items([*(event for frame in frames for event in line.step(frame)), line.summary()])
        == ITEM_COUNT
    )


def test_watch_reads_directory_in_natural_order_despite_corrupt_and_resized_frames(model, frames, tmp_path):
    files = {
        f"f{index}.jpg": images.encode_jpeg(frame if index < 20 else images.resize_image(frame, 480, 360))
        for index, frame in enumerate(frames)
    }
    events = run_watch(model, write_files(tmp_path / "frames", files | {"f30.jpg": b""}))
    assert count_items(events) == ITEM_COUNT
    assert all(text in join_notice_messages(events) for text in ("f30.jpg is left out", "now 480×360"))


def test_watch_stitches_line_scan_frames(model, frames, tmp_path):
    belt_image = np.hstack([frames[0], frames[40]])
    strips = {f"{left}.png": images.encode_png(belt_image[:, left : left + 320]) for left in (0, 320)}
    events = run_watch(model, write_files(tmp_path / "strips", strips), "--line-scan", "--mm-per-px", 0.5)
    assert count_items(events) == ITEM_COUNT
    assert all(event["length_mm"] > 0 for event in events if event["event"] == "item")


@pytest.mark.skipif(sys.platform != "linux", reason="it shrinks a pipe")
def test_watch_exits_on_sigterm_when_stdout_pipe_is_full(model, tmp_path):
    import fcntl

    empty_files = {f"{'a' * 100}{index}.jpg": b"" for index in range(300)}  # each gives a notice
    command = [find_executable("sortline"), "watch", model, write_files(tmp_path / "frames", empty_files)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=build_environment(), bufsize=0) as process:
        fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, 4096)
        assert process.stdout.read(1) == b"{"
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        process.terminate()
        assert process.wait(120) == 0


def test_watch_reports_partial_counts_when_video_is_truncated(model, frames, tmp_path):
    video_bytes = write_video(tmp_path / "belt.avi", frames).read_bytes()
    events = run_watch(
        model, write_files(tmp_path, {"cut.avi": video_bytes[: len(video_bytes) // 2]}) / "cut.avi"
    )
    assert 0 < count_items(events) < ITEM_COUNT
    assert "cut short" in join_notice_messages(events)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.mp4"], "does not exist"),
        (["text.mp4"], "is not a video"),
        (["a.jpg", "--video", "a.jpg"], "would change"),
        (["a.jpg", "--decisive", "sunk"], "Did you mean"),
        (["a.jpg", "--size", "large"], "such as 1280x720"),
        (["a.jpg", "--without", "fussion"], "Did you mean 'fusion'"),
    ],
)
def test_watch_prints_one_line_error_when_argument_is_invalid(model, tmp_path, arguments, message):
    write_files(tmp_path, {"text.mp4": "no", "a.jpg": None})
    (line,) = run_command(
        "sortline", "watch", model, *arguments, cwd=tmp_path, expect_success=False
    ).stderr.splitlines()
    assert message in line


@pytest.fixture
def camera(frames):
    """An MJPEG server on loopback. Each connection ends after the last frame, unless `is_endless`.

    While `is_paused`, it repeats the first frame.
    """
    jpeg_frames = [images.encode_jpeg(frame) for frame in frames]

    class MjpegHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not (server.remaining_connections or server.is_endless):
                return self.send_error(503)
            server.remaining_connections -= 1
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with suppress(OSError):
                paused_frames = itertools.takewhile(
                    lambda _: server.is_paused, itertools.repeat(jpeg_frames[0])
                )
                for jpeg_bytes in itertools.chain(
                    paused_frames, jpeg_frames * (1000 if server.is_endless else 1)
                ):
                    header = (
                        f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg_bytes)}\r\n\r\n"
                    )
                    self.wfile.write(header.encode() + jpeg_bytes + b"\r\n")
                    time.sleep(0.001 if server.is_endless else 0.08)
            return None

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), MjpegHandler) as server:
        server.remaining_connections, server.is_endless, server.is_paused = 2, False, False
        server.url = f"http://me:secret@127.0.0.1:{server.server_port}/belt"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_watch_reconnects_to_stream_and_exits_with_summary_on_timeout(model, camera):
    camera.is_paused = True
    command = [find_executable("sortline"), "watch", model, camera.url, "--reconnect", "2"]
    events = []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=build_environment(), encoding="utf-8"
    ) as process:
        for line in process.stdout:
            events.append(json.loads(line))
            camera.is_paused &= "Started, with frames of 320×240" not in line
        error = process.stderr.read()
    assert process.returncode == 75
    assert count_items(events) == 2 * ITEM_COUNT
    assert "is back" in join_notice_messages(events)
    assert [event["state"] for event in events if event["event"] == "health"][-1] == "lost"
    assert "gave no frame for 2 s" in error
    assert "secret" not in str(events) + error


def test_watch_drops_frames_reloads_model_and_exits_with_summary(model, camera, trained_project):
    camera.is_endless = True
    command = [find_executable("sortline"), "watch", model, camera.url]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=build_environment(), encoding="utf-8"
    ) as process:
        timer = threading.Timer(120, process.kill)
        timer.start()

        def wait_for_output(text):
            return any(text in line for line in process.stdout)

        assert wait_for_output("stale frames")
        model.write_bytes(b"half a file")
        assert wait_for_output("The model in use stays")
        shutil.copy(trained_project / paths.CHAMPION, model)
        assert wait_for_output("Switched to the new champion.onnx")
        process.terminate()
        summary = json.loads(process.stdout.readlines()[-1])
        timer.cancel()
    assert (process.returncode, summary["event"], summary["dropped"] > 0) == (0, "summary", True)
