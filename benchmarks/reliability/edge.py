"""An edge install on another platform, against this one: `predict`, `watch`, and a model swap on a live stream.

Every file has spaces and Chinese characters in its path. Neither install needs torch.
"""

import json
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from argparse import ArgumentParser, Namespace
from pathlib import Path

import cv2
import numpy as np

from benchmarks.support.mjpeg import MjpegServer
from sortline.io.files import read_json, write_bytes
from sortline.io.video import VideoWriter

CLI_ARGS = ("-c", "from sortline.cli import main; main()")
MODEL = "模型 1.onnx"
VIDEO = "传送 带.avi"
IMAGES = "照片 1"
LOCAL_OUTPUT, EDGE_OUTPUT = "这 里", "那 里"
STREAM_FPS = 5
# Replaces the model as a promotion does, while the file is open for another second. The added bytes are a comment.
SWAP_SCRIPT = """
import pathlib, sys, threading
from sortline.io.files import write_bytes
model = pathlib.Path(sys.argv[1])
reader = model.open("rb")
threading.Timer(1, reader.close).start()
write_bytes(model, model.read_bytes() + b"\\x32\\x03new")
"""


def run_python(python: list[str], cwd: Path, *args: str) -> str:
    return subprocess.run(
        [*python, *args], cwd=cwd, input=b"", stdout=subprocess.PIPE, check=True
    ).stdout.decode()


def predict_boxes(python: list[str], cwd: Path, output: str) -> np.ndarray:
    run_python(python, cwd, *CLI_ARGS, "predict", MODEL, IMAGES, "--output", output, "--runtime", "onnx")
    return np.array([item["bbox"] for item in read_json(cwd / output / "detections.json")["annotations"]])


def count_items(python: list[str], cwd: Path, output: str, frame_count: int) -> int:
    options = ("--video", f"{output}/看 1.mp4", "--log", f"{output}/批 次", "--capture", f"{output}/难 例")
    stdout = run_python(python, cwd, *CLI_ARGS, "watch", MODEL, VIDEO, "--runtime", "onnx", *options)
    assert cv2.VideoCapture(str(cwd / options[1])).get(cv2.CAP_PROP_FRAME_COUNT) == frame_count
    return sum(json.loads(line)["event"] == "item" for line in stdout.splitlines())


def check_model_swap(python: list[str], cwd: Path, frames: list[np.ndarray], runtime: str) -> None:
    """Replace the model while `watch` reads a live stream of the BGR `frames`."""
    with MjpegServer([cv2.imencode(".jpg", frame)[1].tobytes() for frame in frames], STREAM_FPS) as camera:
        command = [*python, *CLI_ARGS, "watch", MODEL, camera.url, "--reconnect", "0", "--runtime", runtime]
        swap_thread = threading.Thread(target=run_python, args=(python, cwd, "-c", SWAP_SCRIPT, MODEL))
        with subprocess.Popen(command, cwd=cwd, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            for index, event in enumerate(map(json.loads, process.stdout)):
                if index == 0:
                    swap_thread.start()
                if "Switched" in event.get("message", ""):
                    camera.stop_event.set()
        assert camera.stop_event.is_set() and event["event"] == "summary", event
        print(f"swap: the new model took over, in a stream of {event['frames']} frames on {event['runtime']}")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "python", type=shlex.split, help='the edge\'s, such as "wine /edge/Scripts/python.exe"'
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("video", type=Path)
    parser.add_argument("--frames", type=int, default=100)
    parser.add_argument("--runtime", default="onnx", help="for the live stream")


def run_benchmark(args: Namespace) -> None:
    capture = cv2.VideoCapture(str(args.video))
    frames = [capture.read()[1] for _ in range(args.frames)]
    with tempfile.TemporaryDirectory(prefix="生产 线 ") as temporary_path:
        cwd = Path(temporary_path)
        shutil.copyfile(args.model, cwd / MODEL)
        for index in (0, len(frames) - 1):
            write_bytes(cwd / IMAGES / f"果 {index}.png", cv2.imencode(".png", frames[index])[1].tobytes())
        with VideoWriter(cwd / VIDEO, 30) as writer:
            for frame in frames:
                writer.write_frame(frame[..., ::-1])

        local_boxes = predict_boxes([sys.executable], cwd, LOCAL_OUTPUT)
        edge_boxes = predict_boxes(args.python, cwd, EDGE_OUTPUT)
        assert len(local_boxes) == len(edge_boxes) > 0, (local_boxes, edge_boxes)
        max_distance = np.abs(local_boxes[:, None] - edge_boxes).max(axis=2).min(axis=1).max()
        print(f"predict: {len(edge_boxes)} items, at most {max_distance:.2f} px apart")
        edge_count = count_items(args.python, cwd, EDGE_OUTPUT, len(frames))
        local_count = count_items([sys.executable], cwd, LOCAL_OUTPUT, len(frames))
        print(f"watch: {edge_count} items in {len(frames)} frames, against {local_count} here")
        assert edge_count and abs(edge_count - local_count) <= 1  # one may be on the line in the first frame
        check_model_swap(args.python, cwd, frames, args.runtime)
