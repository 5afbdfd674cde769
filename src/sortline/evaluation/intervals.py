"""95% bootstrap confidence intervals.

This is a cluster bootstrap: near-duplicate images are not independent, so their groups are resampled.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from sortline.evaluation.average_precision import (
    AveragePrecisionResult,
    average_over_classes,
    compute_weighted_ap,
)

MIN_GROUP_COUNT = 5
RESAMPLE_BATCH_SIZE = 100

type ConfidenceInterval = tuple[float, float] | None  # None when there is too little data


@dataclass(frozen=True)
class Bootstrap:
    """A cluster bootstrap. Equal `seed` and `groups` give equal resamples, which allows paired comparisons."""

    groups: Sequence[int]  # near-duplicate group ID of each image
    resamples: int = 1000
    seed: int = 0

    @cached_property
    def group_count(self) -> int:
        return len(set(self.groups))

    @cached_property
    def weights(self) -> np.ndarray:
        """The count of each image in each resample, of shape (resamples, images)."""
        group_count = self.group_count
        group_weights = np.random.default_rng(self.seed).multinomial(
            group_count, np.full(group_count, 1 / group_count), self.resamples
        )
        return group_weights.astype(np.float32)[:, np.unique(self.groups, return_inverse=True)[1]]

    def resample_average_precision(self, result: AveragePrecisionResult) -> tuple[np.ndarray, np.ndarray]:
        """Return the resampled AP50 and AP50-95 of `result`, each of shape (resamples, classes)."""
        batches = np.array_split(self.weights, math.ceil(self.resamples / RESAMPLE_BATCH_SIZE))
        resampled = np.vstack(
            [
                np.dstack(
                    [compute_weighted_ap(ranking, batch.astype(float)) for ranking in result.ranked_matches]
                )
                for batch in batches
            ]
        )
        return resampled[:, 0], resampled.mean(axis=1)

    def compute_ratio_interval(self, numerators: np.ndarray, denominators: np.ndarray) -> ConfidenceInterval:
        """Compute the confidence interval of a rate from its per-image `numerators` and `denominators`."""
        with np.errstate(invalid="ignore"):
            return self.compute_interval(self.weights @ numerators / (self.weights @ denominators))

    def compute_interval(self, resampled: np.ndarray) -> ConfidenceInterval:
        resampled = resampled[np.isfinite(resampled)]
        group_count = self.group_count
        if group_count < MIN_GROUP_COUNT or len(resampled) < self.resamples / 2:
            return None
        # Percentile intervals are too narrow for few groups, so they are expanded as in Student's t interval.
        tail = special.ndtr(
            math.sqrt(group_count / (group_count - 1)) * special.stdtrit(group_count - 1, 0.025)
        )
        low, high = np.quantile(resampled, [tail, 1 - tail])
        return float(low), float(high)


@dataclass(frozen=True)
class PairedDifference:
    """The first model's mAP minus the second's, on the same images."""

    map50: float
    map50_95: float
    map50_interval: ConfidenceInterval
    map50_95_interval: ConfidenceInterval


def compute_paired_difference(
    first: AveragePrecisionResult, second: AveragePrecisionResult, bootstrap: Bootstrap
) -> PairedDifference:
    resampled = zip(
        bootstrap.resample_average_precision(first), bootstrap.resample_average_precision(second), strict=True
    )
    intervals = [
        bootstrap.compute_interval(average_over_classes(first_ap) - average_over_classes(second_ap))
        for first_ap, second_ap in resampled
    ]
    return PairedDifference(first.map50 - second.map50, first.map50_95 - second.map50_95, *intervals)


def compute_exact_upper_bound(events: int, trials: int) -> float:
    """Return the one-sided 95% Clopper-Pearson upper bound of a rate: 3% for 0 `events` in 100 `trials`."""
    return 1.0 if events >= trials else float(special.betaincinv(events + 1, trials - events, 0.95))
