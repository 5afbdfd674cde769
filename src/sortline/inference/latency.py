"""Latency measurement, from a frame in memory to its detections."""

import time
from collections.abc import Callable, Sequence
from typing import TypedDict

import numpy as np

WARMUP_PASS_COUNT = 50
TIMED_PASS_COUNT = 100
# A slower model gets fewer passes, so that timing it takes under two seconds.
PASS_BUDGET_SECONDS = 0.01
TIMING_ROUND_COUNT = 5
ROUND_BUDGET_SECONDS = 0.02

type DetectFunction = Callable[[np.ndarray], object]


class LatencyStats(TypedDict):
    median_ms: float
    p99_ms: float


def measure_latency(detect: DetectFunction, image: np.ndarray) -> LatencyStats:
    """Measure the latency of `detect` as in the tobacco paper: warmup passes, then timed passes."""
    detect(image)  # starts the runtime
    _measure_passes(detect, image, WARMUP_PASS_COUNT, WARMUP_PASS_COUNT * PASS_BUDGET_SECONDS)
    seconds = _measure_passes(detect, image, TIMED_PASS_COUNT, TIMED_PASS_COUNT * PASS_BUDGET_SECONDS)
    median, p99 = np.percentile(seconds, [50, 99]) * 1000
    return {"median_ms": round(float(median), 2), "p99_ms": round(float(p99), 2)}


def measure_min_latencies(detect_functions: Sequence[DetectFunction], image: np.ndarray) -> list[float]:
    """Return each function's minimum latency in seconds, which is the least affected by other load.

    They run round-robin, so that a load spike affects all of them.
    """
    rounds = [
        [
            min(_measure_passes(detect, image, TIMED_PASS_COUNT, ROUND_BUDGET_SECONDS))
            for detect in detect_functions
        ]
        for _ in range(TIMING_ROUND_COUNT)
    ]
    return list(map(min, zip(*rounds, strict=True)))


def _measure_passes(
    detect: DetectFunction, image: np.ndarray, count: int, budget_seconds: float
) -> list[float]:
    """Return the seconds of each of up to `count` passes, stopping once they sum to `budget_seconds`."""
    seconds: list[float] = []
    while len(seconds) < count and sum(seconds) < budget_seconds:
        start_time = time.perf_counter()
        detect(image)
        seconds.append(time.perf_counter() - start_time)
    return seconds
