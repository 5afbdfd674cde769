"""A synthetic video of herbs and impurities on a belt, with ground-truth labels and counts."""

from collections import Counter
from pathlib import Path

import cv2
import numpy as np

from sortline.data.synthetic import herbs
from sortline.data.synthetic.herbs import HEIGHT_PX, WIDTH_PX
from sortline.data.synthetic.rendering import generate_noise, scatter_sprites, simulate_camera
from sortline.errors import SortlineError
from sortline.io.video import VideoWriter
from sortline.structures.detections import Detections

CLASSES = [*herbs.CLASSES, "impurity"]
FRAMES_PER_SECOND = 30
SEGMENT_LENGTH_PX = 480  # length of belt that is populated at a time
MIN_FRAME_COUNT = 100
MAX_FRAME_COUNT = 5000


class BeltVideo:
    """A video with illumination drift and a periodic soft shadow. Every object crosses the frame center."""

    def __init__(self, frame_count: int, seed: int, impurities: bool = True) -> None:
        if not MIN_FRAME_COUNT <= frame_count <= MAX_FRAME_COUNT:
            raise SortlineError(
                f"A belt video has {MIN_FRAME_COUNT} to {MAX_FRAME_COUNT} frames, got {frame_count}. Change --photos."
            )
        rng = np.random.default_rng([seed, frame_count])
        speeds = rng.uniform(9, 22) * (1 + 0.1 * np.sin(np.arange(frame_count) / 25))
        offsets = speeds.cumsum().astype(int)
        self.frame_offsets = offsets[::-1] if seed % 2 else offsets
        background = herbs.render_woven_belt(offsets[-1] + WIDTH_PX, rng)
        segment_labels: list[Detections] = []
        for left in range(
            WIDTH_PX // 2 + 60, offsets[-1] + WIDTH_PX // 2 - SEGMENT_LENGTH_PX, SEGMENT_LENGTH_PX
        ):
            sprites = [herbs.generate_impurity(rng) for _ in range(rng.integers(3) * impurities)]
            sprites += [
                herbs.generate_herb(rng)
                for _ in range(rng.integers(4, 13) * (not segment_labels or rng.random() > 0.2))
            ]
            segment_labels.append(
                scatter_sprites(background[:, left : left + SEGMENT_LENGTH_PX], sprites, rng).transform(
                    1, np.array([left, 0])
                )
            )
        self.detections = Detections.merge(segment_labels)
        self.belt_image = simulate_camera(background, rng)
        self._illumination = 1 + 0.05 * generate_noise((HEIGHT_PX, WIDTH_PX), 300, rng)
        y, x = np.indices((HEIGHT_PX, WIDTH_PX), np.float32)
        self._shadow = np.exp(-((np.hypot(x - rng.uniform(0, WIDTH_PX), y) / 170) ** 2))
        self._sensor_noise = (
            rng.normal(0, 2, (HEIGHT_PX + 64, WIDTH_PX, 1)).astype(np.float32).repeat(3, axis=2)
        )
        self._phase = rng.uniform(0, 2 * np.pi)

    def __len__(self) -> int:
        return len(self.frame_offsets)

    @property
    def class_counts(self) -> Counter[str]:
        return Counter(CLASSES[class_id] for class_id in self.detections.class_id)

    def render_frame(self, frame_index: int) -> tuple[np.ndarray, Detections]:
        left = int(self.frame_offsets[frame_index])
        phase = self._phase + frame_index / 20
        illumination = (
            self._illumination
            * float(1 + 0.1 * np.sin(phase / 4))
            * (1 - 0.3 * max(float(np.sin(phase)), 0) * self._shadow)
        )
        illuminated = cv2.multiply(
            self.belt_image[:, left : left + WIDTH_PX], cv2.merge([illumination] * 3), dtype=cv2.CV_32F
        )
        frame = cv2.add(illuminated, self._sensor_noise[frame_index * 27 % 64 :][:HEIGHT_PX], dtype=cv2.CV_8U)
        return frame, herbs.clip_to_frame(self.detections, left)

    def write_video(self, path: Path) -> None:
        with VideoWriter(path, FRAMES_PER_SECOND) as writer:
            for frame_index in range(len(self)):
                writer.write_frame(self.render_frame(frame_index)[0])
