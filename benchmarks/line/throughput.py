"""Latency and frame rate of `sortline watch`: on a live stream with every output, and against Ultralytics' `track`.

Unrecognized options are passed to `watch`.
"""

import itertools
import json
import subprocess
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

from benchmarks.support import harness
from benchmarks.support.mjpeg import MjpegServer
from sortline.data.synthetic.belt import BeltVideo
from sortline.io import images
from sortline.io.video import VideoWriter
from sortline.system.processes import build_environment, find_executable
from sortline.system.servers import find_free_port

LOOP_FRAME_COUNT = 2000
CONSECUTIVE_FRAMES = range(920, 952)
NUT_SPEED = 5.5  # pixels per frame, from those frames' labels
VIDEO_FRAME_COUNT = 800


def render_belt_jpegs(directory: Path, seed: int) -> list[bytes]:
    if not directory.exists():
        video = BeltVideo(LOOP_FRAME_COUNT, seed)
        directory.mkdir()
        for index in range(len(video)):
            (directory / f"{index:05d}.jpg").write_bytes(images.encode_jpeg(video.render_frame(index)[0], 90))
    return [path.read_bytes() for path in sorted(directory.iterdir())]


def measure_live_stream(args: Namespace) -> None:
    """An event's latency is the time from when the camera sent its frame until this process has read it."""
    servers = harness.import_test_support("servers")
    camera = MjpegServer(render_belt_jpegs(args.work / f"belt-{args.seed}", args.seed), args.rate)
    latencies_ms = []
    rss_mb: list[int] = []
    event_counts: Counter[str] = Counter()
    with servers.Plc() as plc, servers.Broker(args.work) as broker:
        command = [find_executable("sortline"), "watch", args.model, camera.url, "--mm-per-px", "0.5"]
        command += ["--modbus", plc.address, "--mqtt", broker.url, "--serve", str(find_free_port())]
        command += ["--log", "lots", "--capture", "captured", *args.extra_args]
        process = psutil.Popen(command, cwd=args.work, stdout=subprocess.PIPE, env=build_environment())
        for line in process.stdout:
            now = time.time()
            event = json.loads(line)
            event_counts[event.get("state", event["event"])] += 1
            if event.get("message", "").startswith("Started"):
                start_time, start_cpu_time = now, sum(process.cpu_times()[:2])
            if event["event"] in ("item", "impurity"):
                latencies_ms.append(1000 * (now - camera.send_times[event["frame"]]))
                if len(rss_mb) < 10 and now - start_time > (len(rss_mb) + 1) * args.seconds / 10:
                    rss_mb.append(process.memory_info().rss >> 20)
                    cores_used = (sum(process.cpu_times()[:2]) - start_cpu_time) / (now - start_time)
                    if len(rss_mb) == 10:
                        process.terminate()
        process.wait()
    harness.print_metrics(
        **{name: event[name] for name in ("frames", "detected", "dropped", "fps", "runtime", "outputs")},
        events=event_counts,
        cores_used=cores_used,
        ms_median_99_max=np.percentile(latencies_ms, [50, 99, 100]).round(1).tolist(),
        within_20_ms=float(np.mean(np.array(latencies_ms) <= 20)),
        megabytes_by_tenth=rss_mb,
    )


def write_pistachio_video(args: Namespace) -> Path:
    """The dataset's longest sequence has 32 frames, so by default one frame scrolls at `NUT_SPEED`."""
    video_path = args.work / f"pistachio-{args.play}.mp4"
    if not video_path.exists():
        image_paths = [args.data / f"pistachio/images/80-20_{index}.jpg" for index in CONSECUTIVE_FRAMES]
        frames = [images.decode_image(path.read_bytes()) for path in image_paths]
        looped_frames = itertools.cycle(frames + frames[-2:0:-1])
        with VideoWriter(video_path, 60) as writer:
            for index in range(VIDEO_FRAME_COUNT):
                scrolled = np.roll(frames[0], round(NUT_SPEED * index), axis=0)
                writer.write_frame(scrolled if args.play == "scrolled" else next(looped_frames))
    return video_path


def compare_with_baseline(args: Namespace) -> None:
    """Neither frame rate includes loading the model."""
    video_path = write_pistachio_video(args)
    for model_path, options in itertools.product(args.model, ([], ["--no-impurities"])):
        summary = harness.run_watch(model_path, video_path, *options, *args.extra_args)
        metrics = {name: summary[name] for name in ("fps", "frames", "detected", "counts")}
        harness.print_metrics(model=str(model_path), options=options, **metrics)
    if args.peer:
        from benchmarks.support.stock_yolo import measure_tracking_fps

        for tracker in ({}, {"tracker": "bytetrack.yaml"}):
            harness.print_metrics(
                peer=tracker or "defaults", fps=measure_tracking_fps(args.peer, video_path, **tracker)
            )


def add_arguments(parser: ArgumentParser) -> None:
    harness.add_common_arguments(parser, data=False)
    parser.set_defaults(extra_args=[])
    trial_parsers = parser.add_subparsers(required=True)
    live = trial_parsers.add_parser("live", help="a live stream with every output")
    live.add_argument("model", type=harness.resolve_path, help="the model of `line synthetic counts`")
    live.add_argument("--rate", type=float, default=200)
    live.add_argument("--seconds", type=float, default=60)
    live.add_argument("--seed", type=int, default=2000)
    live.set_defaults(run_trial=measure_live_stream)
    versus = trial_parsers.add_parser("versus", help="a recording, against Ultralytics' `track`")
    versus.add_argument("data", type=Path)
    versus.add_argument("model", type=Path, nargs="*", help="trained on pistachio")
    versus.add_argument("--play", choices=["scrolled", "there-and-back"], default="scrolled")
    versus.add_argument(
        "--peer", type=Path, help="an export of `speed yolo-baseline`; needs `pip install lap`"
    )
    versus.set_defaults(run_trial=compare_with_baseline)


def run_benchmark(args: Namespace) -> None:
    args.work = harness.create_work_directory(args.work)
    args.run_trial(args)
