"""The escape rate (defects passed) and the false-reject rate (good product ejected)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, NotRequired, TypedDict

import numpy as np

from sortline.evaluation.intervals import Bootstrap, compute_exact_upper_bound
from sortline.evaluation.matching import MatchResult, match_detections
from sortline.structures.detections import Detections


class RateEstimate(TypedDict):
    count: int
    of: int
    share: float | None
    interval: list[float]
    target: NotRequired[Literal["met", "missed", "not demonstrated"]]


class RejectRates(TypedDict):
    reject: list[str]  # names of the classes to eject
    max_passed: float | None
    defects_passed: RateEstimate
    passed_by_class: dict[str, RateEstimate]
    good_thrown_out: RateEstimate
    ejections_of_nothing: int  # ejected detections that match no label


class LineErrorRates(NamedTuple):
    """Fractions of the labeled objects. A rate with a zero denominator is 0."""

    false_negative_rate: float
    escape_rate: float
    false_reject_rate: float
    max_class_escape_rate: float


@dataclass(frozen=True)
class ErrorCounts:
    """Error and trial counts, each of shape (images,)."""

    errors: np.ndarray
    trials: np.ndarray

    @property
    def rate(self) -> float:
        """Total errors over total trials, or 0 if there are no trials."""
        return float(self.errors.sum() / max(self.trials.sum(), 1))


class LineErrorCounter:
    """Counts the line's sorting errors on labeled objects, for the report, the export and the promotion gate."""

    def __init__(self, match_results: Sequence[MatchResult], reject_class_ids: Sequence[int]) -> None:
        self._reject_class_ids = reject_class_ids
        self._image_count = len(match_results)
        label_counts = [len(result.labels) for result in match_results]
        self._image_indices = np.repeat(np.arange(len(match_results)), label_counts)
        self._class_id = Detections.merge([result.labels for result in match_results]).class_id
        self._is_detected = np.zeros(len(self._image_indices), bool)
        self._is_ejected = np.zeros(len(self._image_indices), bool)
        self._false_positive_counts = np.zeros(len(match_results), int)
        self.background_ejection_count = 0
        for image_index, (result, label_offset) in enumerate(
            zip(match_results, np.cumsum([0, *label_counts]), strict=False)
        ):
            is_ejected = result.detections.reject | np.isin(result.detections.class_id, reject_class_ids)
            is_matched = result.matched_indices >= 0
            label_indices = label_offset + result.matched_indices[is_matched]
            self._is_detected[label_indices] = True
            self._is_ejected[label_indices] = is_ejected[is_matched]
            self._false_positive_counts[image_index] = (~is_matched).sum()
            self.background_ejection_count += int(is_ejected[~is_matched].sum())

    @property
    def false_negatives(self) -> ErrorCounts:
        return self._count_per_image(~self._is_detected, np.ones_like(self._is_detected))

    @property
    def false_positives(self) -> ErrorCounts:
        """Unmatched detections, with the labeled objects as trials."""
        return ErrorCounts(self._false_positive_counts, self.false_negatives.trials)

    @property
    def escapes(self) -> ErrorCounts:
        return self._count_per_image(~self._is_ejected, np.isin(self._class_id, self._reject_class_ids))

    @property
    def false_rejects(self) -> ErrorCounts:
        return self._count_per_image(self._is_ejected, ~np.isin(self._class_id, self._reject_class_ids))

    def count_class_escapes(self, class_id: int) -> ErrorCounts:
        return self._count_per_image(~self._is_ejected, self._class_id == class_id)

    def _count_per_image(self, is_error: np.ndarray, is_trial: np.ndarray) -> ErrorCounts:
        """Count errors and trials per image. `is_error` and `is_trial` are boolean masks over all labels."""
        errors = np.bincount(self._image_indices[is_error & is_trial], minlength=self._image_count)
        return ErrorCounts(errors, np.bincount(self._image_indices[is_trial], minlength=self._image_count))


def compute_line_error_rates(
    labels: Sequence[Detections], detections: Sequence[Detections], reject_class_ids: Sequence[int]
) -> LineErrorRates:
    counter = LineErrorCounter(
        [match_detections(*pair) for pair in zip(labels, detections, strict=True)], reject_class_ids
    )
    max_escape_rate = max(
        (counter.count_class_escapes(class_id).rate for class_id in reject_class_ids), default=0
    )
    return LineErrorRates(
        counter.false_negatives.rate, counter.escapes.rate, counter.false_rejects.rate, max_escape_rate
    )


def compute_reject_rates(
    match_results: Sequence[MatchResult],
    class_names: Sequence[str],
    reject_class_ids: Sequence[int],
    max_passed: float | None,
    bootstrap: Bootstrap,
) -> RejectRates:
    """Compute the escape and false-reject rates, with confidence intervals.

    Args:
        match_results: The matched detections and labels of each image.
        class_names: Names by class ID.
        reject_class_ids: The classes that the line ejects.
        max_passed: Target escape rate in [0, 1] to compare the intervals with, or None.
        bootstrap: Resamples the same images as `match_results`.
    """
    counter = LineErrorCounter(match_results, reject_class_ids)

    def estimate_rate(counts: ErrorCounts, target: float | None = None) -> RateEstimate:
        count = int(counts.errors.sum())
        trials = int(counts.trials.sum())
        # With no errors the bootstrap interval has zero width, so `high` is at least the exact bound.
        low, high = bootstrap.compute_ratio_interval(counts.errors, counts.trials) or (0.0, 1.0)
        high = max(high, compute_exact_upper_bound(count, trials))
        estimate: RateEstimate = {
            "count": count,
            "of": trials,
            "share": count / trials if trials else None,
            "interval": [low, high],
        }
        if target:
            estimate["target"] = "met" if high <= target else "missed" if low > target else "not demonstrated"
        return estimate

    return {
        "reject": [class_names[class_id] for class_id in reject_class_ids],
        "max_passed": max_passed,
        "defects_passed": estimate_rate(counter.escapes, max_passed),
        "passed_by_class": {
            class_names[class_id]: estimate_rate(counter.count_class_escapes(class_id), max_passed)
            for class_id in reject_class_ids
        },
        "good_thrown_out": estimate_rate(counter.false_rejects),
        "ejections_of_nothing": counter.background_ejection_count,
    }
