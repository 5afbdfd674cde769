"""Orderliness grades over time."""

import math
from collections import Counter, deque

import numpy as np

from sortline.inference.orderliness import Orderliness
from sortline.line.events import FrameTimestamp, LineEvent

REPORT_INTERVAL_SECONDS = 1.0


class OrderlinessLog:
    def __init__(self) -> None:
        self.frame_counts: Counter[str] = Counter()  # by grade
        self._recent_angles: deque[tuple[float, float]] = deque(maxlen=1000)
        self._last_grade: str | None = ""
        self._last_time = -math.inf

    def add_frame(
        self, orderliness: Orderliness, degrees: float, timestamp: FrameTimestamp
    ) -> list[LineEvent]:
        """Record the mean angle of a frame, and return an event if the grade changed or a report is due.

        The event includes the mean over the last `REPORT_INTERVAL_SECONDS`. `degrees` is NaN if there is no angle.
        """
        time = timestamp["time"]
        current_grade = orderliness.describe_angle(degrees)
        self.frame_counts[str(current_grade["grade"])] += 1
        self._recent_angles.append((time, degrees))
        if current_grade["grade"] == self._last_grade and time < self._last_time + REPORT_INTERVAL_SECONDS:
            return []
        self._last_grade = current_grade["grade"]
        self._last_time = time
        recent_angles = [
            angle
            for angle_time, angle in self._recent_angles
            if angle_time > time - REPORT_INTERVAL_SECONDS and not math.isnan(angle)
        ]
        recent_grade = orderliness.describe_angle(float(np.mean(recent_angles or math.nan)))
        return [{"event": "orderliness", **timestamp, **current_grade, "recent": recent_grade}]
