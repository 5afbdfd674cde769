"""Precision and recall of near-duplicate grouping, on real frames and tiles under other file names.

The ground truth comes from the original names. Two pistachio frames must be in one group when they are at most 10
apart in one video, and may be when a chain of frames at most 150 apart joins them: a nut is visible about that long.
Two corn tiles must be when a kernel's center lies in both, and may be when they were cut from one image.
"""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from benchmarks.support.harness import add_common_arguments, print_metrics
from sortline.data.loading.image_stats import ImageStats
from sortline.data.loading.loader import LoadOptions, load_source
from sortline.data.splits.assignment import check_fixed_split
from sortline.io.source import DataSource
from sortline.ops.boxes import box_centers
from sortline.structures.dataset import ImageRecord

MAX_DUPLICATE_GAP, MAX_SCENE_GAP = 10, 150  # frames

# Each image's scene, and the index pairs that must be in one group.
type GroundTruth = tuple[Sequence[object], set[tuple[int, int]]]


def split_filename(record: ImageRecord) -> list[str]:
    return record.path.rpartition("/")[2].removesuffix(".jpg").split("_")


def parse_frame_id(record: ImageRecord) -> tuple[str, int]:
    return split_filename(record)[0], int(split_filename(record)[1])


def build_frame_ground_truth(records: Sequence[ImageRecord]) -> GroundTruth:
    frames, indices = list(map(parse_frame_id, records)), range(len(records))

    def is_within(first: int, second: int, gap: int) -> bool:
        return frames[first][0] == frames[second][0] and abs(frames[first][1] - frames[second][1]) <= gap

    scenes = np.cumsum([index > 0 and not is_within(index - 1, index, MAX_SCENE_GAP) for index in indices])
    return scenes.tolist(), {pair for pair in combinations(indices, 2) if is_within(*pair, MAX_DUPLICATE_GAP)}


def build_tile_ground_truth(records: Sequence[ImageRecord]) -> GroundTruth:
    scenes = list(map(parse_frame_id, records))
    windows = np.array([split_filename(record)[2:6] for record in records], int)

    def contains_kernel(first: int, second: int) -> bool:
        scale = (windows[second, 2] - windows[second, 0]) / records[second].width
        centers = box_centers(records[second].objects.xyxy) * scale + windows[second, :2]
        return bool(((centers > windows[first, :2]) & (centers < windows[first, 2:])).all(axis=1).any())

    pairs = (pair for pair in combinations(range(len(records)), 2) if scenes[pair[0]] == scenes[pair[1]])
    return scenes, {pair for pair in pairs if contains_kernel(*pair) and contains_kernel(*pair[::-1])}


def generate_filenames(records: Sequence[ImageRecord], is_video: bool) -> dict[str, list[str]]:
    """Return file names by scheme. `sparse` keeps the order, and `timestamp` also the time between frames."""
    indices = range(len(records))
    videos = sorted({split_filename(record)[0] for record in records})
    ticks = [
        10_000 * videos.index(video) + frame_index for video, frame_index in map(parse_frame_id, records)
    ]
    return {
        "original": [record.path for record in records],
        "shuffled": [f"IMG_{index:04d}.jpg" for index in np.random.default_rng(0).permutation(len(records))],
        "sparse": [f"IMG_{3 * index:04d}.jpg" for index in indices],
        "timestamp": [f"{1_700_000_000 + tick / 30:.3f}.jpg" for tick in (ticks if is_video else indices)],
    }


def add_arguments(parser: ArgumentParser) -> None:
    add_common_arguments(parser)


def run_benchmark(args: Namespace) -> None:
    for name, is_video in (("pistachio", True), ("corn", False)):
        stats_by_hash: dict[str, ImageStats] = {}
        dataset = load_source(
            DataSource(args.data / name), LoadOptions(), stats_by_hash=stats_by_hash
        ).dataset
        records = sorted(dataset, key=lambda record: (parse_frame_id(record), split_filename(record)))
        indices = range(len(records))
        scenes, true_pairs = (build_frame_ground_truth if is_video else build_tile_ground_truth)(records)
        for scheme, filenames in generate_filenames(records, is_video).items():
            order = sorted(indices, key=filenames.__getitem__)
            renamed = [replace(records[index], path=filenames[index], split="train") for index in order]
            start_time = time.process_time()
            grouped = check_fixed_split(dataset.with_images(renamed), stats_by_hash, None)[0]
            seconds = time.process_time() - start_time
            groups = {index: record.group for index, record in zip(order, grouped, strict=True)}
            pairs = {pair for pair in combinations(indices, 2) if groups[pair[0]] == groups[pair[1]]}
            print_metrics(
                set=name,
                names=scheme,
                precision=sum(scenes[first] == scenes[second] for first, second in pairs)
                / max(len(pairs), 1),
                recall=len(true_pairs & pairs) / len(true_pairs),
                groups=len(set(groups.values())),
                cpu_seconds=seconds,
            )
