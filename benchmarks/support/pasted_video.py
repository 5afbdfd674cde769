"""A real video with objects from other real datasets pasted on its belt, which move with the belt."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np

import sortline
from sortline.augment.cutouts import extract_cutouts
from sortline.io import images
from sortline.ops.boxes import small_box_iou
from sortline.ops.sampling import sample_evenly

DATASETS = ("coffee/train", "corn", "pistachio", "seeds", "pills")
SIZE_RANGE = (30, 110)  # pixels; the eggs are about 80
MAX_ATTEMPTS = 2000


@dataclass(frozen=True)
class PastedObject:
    source: str
    rgba: np.ndarray  # with premultiplied alpha
    top_left: np.ndarray  # (x, y) in the first frame


class PastedVideo:
    """Each of `count` objects crosses the center line once, clear of the items that `detector` detects."""

    def __init__(self, data_directory: Path, detector: sortline.Detector, count: int, seed: int) -> None:
        capture = cv2.VideoCapture(str(data_directory / "video/eggs.mp4"))
        self.original_frames = []
        while (frame := capture.read()[1]) is not None:
            self.original_frames.append(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
        self.offsets = _estimate_belt_offsets(self.original_frames)
        self.objects: list[PastedObject] = []
        rng = np.random.default_rng(seed)
        cutouts = {name: _load_cutouts(data_directory / name) for name in DATASETS}
        height, width = self.original_frames[0].shape[:2]
        for _ in range(MAX_ATTEMPTS):
            if len(self.objects) == count:
                break
            source = DATASETS[len(self.objects) % len(DATASETS)]
            rgba = cutouts[source][rng.integers(len(cutouts[source]))]
            rgba, _ = images.resize_to_long_side(rgba, round(1.4 * np.exp(rng.uniform(*np.log(SIZE_RANGE)))))
            index = int(rng.integers(len(self.original_frames)))
            center = np.array([width / 2, rng.uniform(0.12, 0.88) * height])
            pasted = PastedObject(
                source, rgba, center - np.array(rgba.shape[1::-1]) / 2 - self.offsets[index]
            )
            enters_and_leaves = abs(self.offsets[[0, -1], 0] - self.offsets[index, 0]).min() > width / 2
            occupied = [*detector.detect(self.original_frames[index]).xyxy]
            occupied += [self.get_box(other, index) for other in self.objects]
            overlap = small_box_iou(self.get_box(pasted, index)[None], np.reshape(occupied, (-1, 4)))
            if enters_and_leaves and overlap.max(initial=0) < 0.1:
                self.objects.append(pasted)

    def get_box(self, pasted: PastedObject, frame_index: int) -> np.ndarray:
        top_left = (pasted.top_left + self.offsets[frame_index]).round()
        return np.concatenate([top_left, top_left + pasted.rgba.shape[1::-1]])

    def contains_event(self, pasted: PastedObject, event: dict) -> bool:
        """Return whether `event` lies in the central 80% of the box of `pasted`, whose cutout has a margin."""
        box = self.get_box(pasted, event["frame"])
        position = np.array([event["x"], event["y"]])
        return bool((abs(2 * position - box[:2] - box[2:]) < 0.8 * (box[2:] - box[:2])).all())

    def render_frames(self) -> Iterator[np.ndarray]:
        for frame_index, original in enumerate(self.original_frames):
            frame = original.copy()
            for pasted in self.objects:
                left, top, right, bottom = self.get_box(pasted, frame_index).astype(int)
                window = frame[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
                rgba = pasted.rgba[max(-top, 0) :, max(-left, 0) :][: window.shape[0], : window.shape[1]]
                # The gain is 0.7 because the other datasets are brighter than the video.
                window[:] = window * (1 - rgba[..., 3:] / 255) + 0.7 * rgba[..., :3]
            yield frame


def _load_cutouts(directory: Path) -> list[np.ndarray]:
    dataset = sortline.read_labels(directory).dataset.select_labeled()
    subset = dataset.with_images(
        [record for record in sample_evenly(dataset.photos, 8) if len(record.objects)]
    )
    for record in subset:
        record.objects = record.objects[:4]
    resize_config = images.ResizeConfig(0, 1, None, 0)
    return [images.decode_png(cutout.png) for cutout in extract_cutouts(subset, resize_config)]


def _estimate_belt_offsets(frames: list[np.ndarray]) -> np.ndarray:
    """Return the cumulative median optical flow in pixels, with shape (len(frames), 2)."""
    displacements = [np.zeros(2)]
    for previous, current in pairwise(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames):
        corners = cv2.goodFeaturesToTrack(previous, 60, 0.05, 20)
        tracked = cv2.calcOpticalFlowPyrLK(previous, current, corners, None)[0]
        displacements.append(np.median(tracked - corners, axis=0)[0])
    return np.cumsum(displacements, axis=0)
