"""Sortline against stock Ultralytics YOLO11n, on the same core and splits. Pin it to one core with `taskset`."""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import sortline
from benchmarks.support import stock_yolo
from benchmarks.support.harness import add_common_arguments, create_work_directory, print_metrics
from benchmarks.support.projects import create_split_project, evaluate_seeds, load_split_dataset
from sortline.inference.latency import DetectFunction, measure_min_latencies
from sortline.io.files import read_json, write_json
from sortline.ops.sampling import sample_evenly
from sortline.pipeline import paths
from sortline.pipeline.stages import anchors, eed, train  # noqa: F401 (neither side's time includes imports)
from sortline.pipeline.workspace import Workspace

# The baseline's image size and epochs. The first two are the recipes of the datasets' authors, who had COCO weights.
RECIPES = {"pills": (640, 20), "eggs": (640, 10), "pistachio": (416, 60)}
TIME_FRACTION = 1 / 5
TIMED_FRAME_COUNT = 40
# For creating and calibrating the networks, which `train.minutes` does not count.
OVERHEAD_SECONDS = 3


def train_baseline(args: Namespace, name: str, epochs: int, directory: Path) -> dict[str, Any]:
    weights, dataset = str(args.coco or "yolo11n.yaml"), load_split_dataset(args.data, name)
    return stock_yolo.train_model(weights, dataset, RECIPES[name][0], epochs, directory)


def time_baseline_epoch(args: Namespace, name: str) -> float:
    """Return the CPU seconds of one epoch on the dataset `name`, which do not depend on the weights."""
    cache_path = args.work / f"{name}-peer/epoch.json"
    if not cache_path.exists():
        write_json(cache_path, train_baseline(args, name, 1, cache_path.parent))
    return float(read_json(cache_path)["curve"][0]["seconds"])


def compare_training(args: Namespace, name: str) -> None:
    """Train Sortline in `TIME_FRACTION` of the baseline's training time."""
    baseline_seconds = time_baseline_epoch(args, name) * RECIPES[name][1]
    # A first run, with any budget this short, measures the stages `anchors` and `eed`.
    probe = Workspace.from_project(
        create_split_project(args.work / f"{name}-probe", args.data, name, ["train.minutes=1"])
    )
    probe.run_stages("scan", "split")
    start_time = time.process_time()
    probe.run_stages("anchors", "eed")
    minutes = (TIME_FRACTION * baseline_seconds - (time.process_time() - start_time) - OVERHEAD_SECONDS) / 60
    project = create_split_project(
        args.work / f"{name}-fifth", args.data, name, [f"train.minutes={minutes:.2f}"]
    )
    print_metrics(set=name, peer_seconds=baseline_seconds, **evaluate_seeds(project, args.seeds))


def compare_frame_rates(args: Namespace, name: str) -> None:
    """The baseline is timed with one epoch's weights. They give NMS fewer boxes, which only favors it."""
    time_baseline_epoch(args, name)
    test_set = load_split_dataset(args.data, name).select_split("test")
    frames = [test_set.load_image(record) for record in sample_evenly(test_set.photos, TIMED_FRAME_COUNT)]
    exports = stock_yolo.export_models(args.work / f"{name}-peer", frames[0], RECIPES[name][0])
    export_ms = measure_latencies_ms(list(exports.values()), frames[:3])
    print_metrics(set=name, peer_ms=dict(zip(exports, export_ms.round(2), strict=True)))
    baseline = list(exports.values())[export_ms.argmin()]
    for speedup in (None, *args.times):
        settings = [f"anchors.fps={speedup * 1000 / export_ms.min():.0f}"] if speedup else []
        project = args.work / (f"{name}-{speedup:g}x" if speedup else name)
        metrics = evaluate_seeds(create_split_project(project, args.data, name, settings), 1)
        detector = sortline.Detector(project / "seed-0" / paths.DETECTOR)
        candidate_ms, baseline_ms = measure_latencies_ms([detector.detect, baseline], frames)
        metrics |= {"ms": candidate_ms, "peer_ms": baseline_ms, "times_faster": baseline_ms / candidate_ms}
        print_metrics(set=name, settings=settings, **metrics)


def measure_latencies_ms(functions: Sequence[DetectFunction], frames: Sequence[np.ndarray]) -> np.ndarray:
    """Time `functions` interleaved, and average over `frames`: a crop classifier's time depends on the items."""
    return 1000 * np.mean([measure_min_latencies(functions, frame) for frame in frames], axis=0)


def add_arguments(parser: ArgumentParser) -> None:
    add_common_arguments(parser)
    parser.add_argument(
        "--trials", nargs="+", default=["training", "rate"], choices=["training", "rate", "peer"]
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--coco", type=Path, help="a yolo11n.pt for the baseline to start from")
    parser.add_argument(
        "--times", nargs="*", type=float, default=[2, 3, 5], help="target frame rate speedups"
    )


def run_benchmark(args: Namespace) -> None:
    args.work = create_work_directory(args.work)
    if "training" in args.trials:
        compare_training(args, "pills")
        compare_training(args, "eggs")
    if "rate" in args.trials:
        compare_frame_rates(args, "pistachio")
    if "peer" in args.trials:
        for name, (_, epochs) in RECIPES.items():
            result = train_baseline(args, name, epochs, args.work / f"{name}-peer-full")
            seconds = result["curve"][-1]["seconds"]
            print_metrics(set=name, coco_weights=bool(args.coco), seconds=seconds, **result["test"])
