"""Counts and health alarms on the real egg video, reordered and corrupted, and on generated belts.

`tracks` needs `pip install trackers`.
"""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np

import sortline
from benchmarks.support.harness import print_metrics
from sortline.data.synthetic import herbs
from sortline.data.synthetic.belt import BeltVideo
from sortline.line.belt import LOW_SCORE, AreaScanProcessor
from sortline.line.events import LineEvent
from sortline.line.frames import open_frame_source
from sortline.line.impurities.settings import ImpuritySettings
from sortline.line.line_scan import LineScanProcessor
from sortline.line.sources.base import Frame
from sortline.ops.boxes import box_centers
from sortline.structures.detections import Detections

EGG_COUNT = 38
FPS = 30
CORRUPTED_FRAMES = range(190, 280)
CORRUPTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "black": np.zeros_like,
    "half the light": partial(cv2.convertScaleAbs, alpha=0.5),
    "twice the light": partial(cv2.convertScaleAbs, alpha=2),
    "out of focus": lambda image: cv2.GaussianBlur(image, (0, 0), 4),
    "haze": partial(cv2.convertScaleAbs, alpha=0.5, beta=80),
}


def read_frames(video_path: Path) -> list[np.ndarray]:
    return [frame.image for frame in open_frame_source(str(video_path), None, 0) if isinstance(frame, Frame)]


def replay_frames(
    processor: AreaScanProcessor, frames: Iterable[tuple[np.ndarray, Detections]]
) -> tuple[list[LineEvent], float]:
    """Process (image, proposals) pairs. Return the events, and the fraction of frames whose proposals were used."""
    events, needs_proposals = [], []
    for index, (image, proposals) in enumerate(frames):
        frame = Frame(index, index / FPS, image)
        needs_proposals.append(processor.needs_finder(frame))
        events += processor.advance(frame, proposals if needs_proposals[-1] else None)
    return events, float(np.mean(needs_proposals))


def list_alarms(events: Iterable[LineEvent]) -> list[tuple[int, str]]:
    return [(event["frame"], event["state"]) for event in events if event["event"] == "health"]


def generate_frame_orders(frame_count: int, turns: Sequence[int]) -> dict[str, list[int]]:
    """Return frame indices by playback order. The belt stops or reverses instantly at each index in `turns`."""
    forward = list(range(frame_count))
    stops = [0, *(index for turn in turns for index in (turn, max(0, turn - frame_count // 5))), frame_count]
    keep_masks = [np.random.default_rng(seed).random(frame_count) >= 0.1 for seed in range(3)]
    return {
        "plain": forward,
        "stopped": sorted(forward + 60 * list(turns)),
        "backwards": forward[::-1],
        "backed up": [
            index for start, end in pairwise(stops) for index in range(start, end, np.sign(end - start))
        ],
        "there, back and there": forward + forward[::-1] + forward,
        # The tracker is not told which frames were dropped.
        **{f"a tenth dropped, {seed}": np.flatnonzero(mask).tolist() for seed, mask in enumerate(keep_masks)},
        "three times as fast": forward[::3],
    }


def count_with_bytetrack(detector: sortline.Detector, proposals: Iterable[Detections], line_x: float) -> int:
    """Count crossings of `line_x` at the model's own thresholds. A backward crossing cancels a forward one."""
    import supervision
    from trackers import ByteTrackTracker

    thresholds = detector.metadata.thresholds
    threshold = min(thresholds.scores)
    tracker = ByteTrackTracker(track_activation_threshold=threshold, high_conf_det_threshold=threshold)
    side_by_track: dict[int, int] = {}
    net_counts = [0]
    for candidates in proposals:
        items = thresholds.group_candidates(candidates)
        items = items[items.objectness >= LOW_SCORE * threshold]
        items = items[items.run_class_agnostic_nms(items.objectness)]
        tracked = tracker.update(supervision.Detections(items.xyxy, confidence=items.objectness))
        for track_id, is_past in zip(
            tracked.tracker_id, box_centers(tracked.xyxy)[:, 0] > line_x, strict=True
        ):
            if track_id >= 0:
                net_counts.append(net_counts[-1] + int(is_past) - side_by_track.get(track_id, int(is_past)))
                side_by_track[track_id] = int(is_past)
    return max(net_counts) - min(net_counts)


def compare_trackers(
    detector: sortline.Detector, frames: Sequence[np.ndarray], turns: Sequence[int]
) -> dict[str, list[int]]:
    """Return, for each playback order, the counts with every frame, with frame skipping, and by ByteTrack."""
    proposals = [detector.get_networks(frame).predict_proposals(frame) for frame in frames]
    rows = {}
    for name, order in generate_frame_orders(len(frames), turns).items():
        processors = [AreaScanProcessor(detector, every_frame=every_frame) for every_frame in (True, False)]
        for processor in processors:
            replay_frames(processor, ((frames[index], proposals[index]) for index in order))
        baseline = count_with_bytetrack(
            detector, (proposals[index] for index in order), frames[0].shape[1] / 2
        )
        rows[name] = [*(processor.counts.total() for processor in processors), baseline]
    return rows


def evaluate_tracking(args: Namespace) -> None:
    for name, counts in compare_trackers(args.egg_detector, read_frames(args.video), (235, 300, 450)).items():
        named_counts = dict(zip(("every_frame", "default", "bytetrack"), counts, strict=True))
        print_metrics(video="eggs", order=name, true=EGG_COUNT, **named_counts)
    errors_by_order: dict[str, np.ndarray] = {}
    item_count = 0
    for seed in args.seeds:
        video = BeltVideo(150, seed, impurities=False)
        frames = [video.render_frame(index)[0] for index in range(len(video))]
        item_count += len(video.detections)
        for name, counts in compare_trackers(args.herb_detector, frames, (60, 110)).items():
            errors_by_order[name] = errors_by_order.get(name, 0) + np.abs(
                np.array(counts) - len(video.detections)
            )
    for name, errors in errors_by_order.items():
        print_metrics(video="generated", order=name, true=item_count, miscounted=errors.tolist())


def evaluate_frame_skipping(args: Namespace) -> None:
    """Compare event classes, positions and frames with the ground truth, with and without frame skipping."""
    detector = args.herb_detector
    totals: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
    errors: dict[bool, list[tuple[float, int]]] = {True: [], False: []}
    for seed in args.seeds:
        video = BeltVideo(150, seed)
        frames = [video.render_frame(index)[0] for index in range(len(video))]
        proposals = [detector.get_networks(frame).predict_proposals(frame) for frame in frames]
        centers = box_centers(video.detections.xyxy)
        for every_frame, total in totals.items():
            processor = AreaScanProcessor(detector, impurities=ImpuritySettings(), every_frame=every_frame)
            events, fraction = replay_frames(processor, zip(frames, proposals, strict=True))
            percent = 100 * fraction / args.videos
            total.update(things=len(centers), finder_percent=percent, alarms=len(list_alarms(events)))
            for event in events:
                if event["event"] in ("item", "impurity"):
                    offsets = centers - [event["x"] + video.frame_offsets[event["frame"]], event["y"]]
                    nearest = np.hypot(*offsets.T).argmin()
                    true_class = [*herbs.CLASSES, "impurity"][video.detections.class_id[nearest]]
                    outcome = "right" if event.get("class", "impurity") == true_class else "wrong"
                    total[f"{event['event']} {outcome}"] += 1
                    sides = centers[nearest, 0] - video.frame_offsets > herbs.WIDTH_PX / 2
                    crossing_frame = (sides != sides[0]).argmax()
                    errors[every_frame].append((offsets[nearest, 0], event["frame"] - crossing_frame))
    for every_frame, total in totals.items():
        pixel_errors, frame_errors = np.abs(errors[every_frame]).T
        print_metrics(
            every_frame=every_frame,
            **total,
            pixels_off_median_and_99=np.percentile(pixel_errors, [50, 99]).round(1).tolist(),
            on_the_true_frame=float((frame_errors == 0).mean()),
            within_a_frame=float((frame_errors <= 1).mean()),
        )


def build_slit_scan(frames: Sequence[np.ndarray]) -> np.ndarray:
    """Return the belt as one image: the columns that pass the center of each frame, oldest first."""
    center = frames[0].shape[1] // 2
    columns: list[np.ndarray] = []
    displacement = 0.0
    for previous, current in pairwise(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames):
        patch = previous[100:-100, center - 40 : center + 40]
        scores = cv2.matchTemplate(current[100:-100, center - 42 : center + 56], patch, cv2.TM_CCOEFF_NORMED)[
            0
        ]
        displacement += scores.argmax() - 2
        width = max(0, round(displacement))
        displacement -= width
        columns.append(frames[len(columns) + 1][:, center : center + width][:, ::-1])
    return np.hstack(columns)[:, ::-1]


def count_in_strips(
    detector: sortline.Detector, image: np.ndarray, length: int, reverse: bool
) -> Counter[str]:
    processor = LineScanProcessor(detector)
    starts = range(0, image.shape[1] - length + 1, length)
    for index, start in enumerate(starts[::-1] if reverse else starts):
        processor.step(image[:, start : start + length], index / FPS)
    processor.finish()
    return processor.counts


def evaluate_line_scan(args: Namespace) -> None:
    image = build_slit_scan(read_frames(args.video))
    for length in (64, 200, 478):
        padded = cv2.copyMakeBorder(image, 0, 0, 0, length - 1, cv2.BORDER_REPLICATE)
        totals = [
            count_in_strips(args.egg_detector, padded, length, reverse).total() for reverse in (False, True)
        ]
        print_metrics(video="eggs", length=length, true=EGG_COUNT, each_way=totals)
    video = BeltVideo(5000, args.first_seed, impurities=False)
    for length in (160, 640):
        counts = count_in_strips(args.herb_detector, video.belt_image, length, reverse=False)
        errors = (counts - video.class_counts) + (video.class_counts - counts)
        expected = len(video.detections)
        print_metrics(
            video="generated", length=length, true=expected, counted=counts.total(), by_class=errors
        )
    processor, width = AreaScanProcessor(args.herb_detector), herbs.WIDTH_PX
    strips = (video.belt_image[:, start : start + width] for start in range(0, 40 * width, width))
    print_metrics(
        without_the_option=list_alarms(event for strip in strips for event in processor.step(strip))
    )


def evaluate_alarms(args: Namespace) -> None:
    """Each corruption lasts three seconds, and has sensor noise added."""
    frames = read_frames(args.video)
    start, stop = CORRUPTED_FRAMES.start, CORRUPTED_FRAMES.stop
    noise = np.random.default_rng(0).normal(0, 2, (7, *frames[0].shape)).astype(np.int16)
    frame_getters = {
        name: lambda index, corrupt=corrupt: cv2.add(
            corrupt(frames[index]), noise[index % 7], dtype=cv2.CV_8U
        )
        for name, corrupt in CORRUPTIONS.items()
    }
    frame_getters |= {"frozen": lambda _: frames[start - 1], "none": frames.__getitem__}
    for name, get_frame in frame_getters.items():
        processor = AreaScanProcessor(args.egg_detector, every_frame=False)
        events = []
        for index in range(len(frames) if name == "none" else stop + 2 * FPS):
            events += processor.step(
                get_frame(index) if index in CORRUPTED_FRAMES else frames[index], index / FPS
            )
        items = [event for event in events if event["event"] == "item" and event["frame"] in CORRUPTED_FRAMES]
        delays = [
            (state, round((index - (stop if state == "ok" else start)) / FPS, 2))
            for index, state in list_alarms(events)
        ]
        certain_count = sum(not item["uncertain"] for item in items)
        print_metrics(fault=name, after_seconds=delays, items=len(items), sure=certain_count)


def evaluate_false_alarms(args: Namespace) -> None:
    """Replay clean generated belts of 1,000 frames each. The labels replace the proposals, to save time."""
    for seed in args.seeds:
        video = BeltVideo(1000, seed)
        rendered = map(video.render_frame, range(len(video)))
        frames = ((image, labels[labels.class_id < len(herbs.CLASSES)]) for image, labels in rendered)
        events, _ = replay_frames(AreaScanProcessor(args.herb_detector, every_frame=False), frames)
        print_metrics(seed=seed, alarms=list_alarms(events))


TRIALS = {
    "quiet": evaluate_false_alarms,
    "tracks": evaluate_tracking,
    "skipping": evaluate_frame_skipping,
    "line-scan": evaluate_line_scan,
    "faults": evaluate_alarms,
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("trial", choices=TRIALS)
    parser.add_argument("video", type=Path, help="eggs.mp4")
    parser.add_argument("eggs", type=Path, help="the model of `accuracy no-labels DATA eggs`")
    parser.add_argument("herbs", type=Path, help="the model of `line synthetic counts`")
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--videos", type=int, default=12, help="number of generated videos")


def run_benchmark(args: Namespace) -> None:
    cv2.setNumThreads(1)
    args.egg_detector, args.herb_detector = sortline.Detector(args.eggs), sortline.Detector(args.herbs)
    args.seeds = range(args.first_seed, args.first_seed + args.videos)
    TRIALS[args.trial](args)
