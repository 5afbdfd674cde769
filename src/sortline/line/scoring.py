"""Anomaly scores of tracked items. They are not needed before the counting line, so another thread takes them."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from sortline.inference.detector import OnnxDetector
from sortline.line.tracking import Track

MAX_WAITING = 64  # each holds a frame


class Scoring:
    """`on_score` is called with a track once its new score is in `anomaly_scores`."""

    def __init__(self, on_score: Callable[[Track], None]) -> None:
        self._on_score = on_score
        self._thread = ThreadPoolExecutor(1)
        self._waiting: dict[int, tuple[Track, Future[np.ndarray]]] = {}

    def start(self, track: Track, xyxy: np.ndarray, pixels: np.ndarray, detector: OnnxDetector) -> None:
        if track.id in self._waiting:
            return
        if len(self._waiting) >= MAX_WAITING:
            self.wait_for(next(iter(self._waiting.values()))[0])
        score = detector.get_networks(pixels).compute_anomaly_scores
        self._waiting[track.id] = (track, self._thread.submit(score, pixels, xyxy[None]))

    def wait_for(self, track: Track) -> None:
        if track.id in self._waiting:
            track.anomaly_scores.append(float(self._waiting.pop(track.id)[1].result()[0]))
            self._on_score(track)

    def collect(self, wait: bool) -> None:
        """All scores, or without `wait` those that are ready."""
        for track, score in list(self._waiting.values()):
            if wait or score.done():
                self.wait_for(track)
