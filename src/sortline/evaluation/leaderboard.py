"""Comparison of several models' mAP, with a bootstrap significance test against the best model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sortline.evaluation.average_precision import AveragePrecisionResult, average_over_classes
from sortline.evaluation.intervals import Bootstrap, ConfidenceInterval


@dataclass(frozen=True)
class LeaderboardEntry:
    map50: float
    map50_95: float
    map50_interval: ConfidenceInterval
    map50_95_interval: ConfidenceInterval
    comparison_to_best: str  # best, behind, within noise, or too little evidence


def build_leaderboard(
    results: Mapping[str, Sequence[AveragePrecisionResult]], bootstrap: Bootstrap
) -> dict[str, LeaderboardEntry]:
    """Compare each model with the one that has the highest mean mAP50-95.

    `results` maps a model name to one result per training seed, all on the same images. The bootstrap
    resamples both images and seeds.
    """
    rng = np.random.default_rng(bootstrap.seed)
    resample_indices = np.arange(bootstrap.resamples)
    resampled, means = {}, {}
    for name, seed_results in results.items():
        by_seed = np.array(
            [
                [average_over_classes(ap) for ap in bootstrap.resample_average_precision(result)]
                for result in seed_results
            ]
        )
        resampled[name] = by_seed[
            rng.integers(len(seed_results), size=(len(seed_results), len(resample_indices))),
            :,
            resample_indices,
        ].mean(axis=0)
        means[name] = np.mean([(result.map50, result.map50_95) for result in seed_results], axis=0).tolist()
    best = max(means, key=lambda name: means[name][1])

    def compare_with_best(name: str) -> str:
        if name == best:
            return "best"
        difference_interval = bootstrap.compute_interval(resampled[best][:, 1] - resampled[name][:, 1])
        if not difference_interval:
            return "too little evidence"
        return "behind" if difference_interval[0] > 0 else "within noise"

    return {
        name: LeaderboardEntry(
            means[name][0],
            means[name][1],
            bootstrap.compute_interval(resampled[name][:, 0]),
            bootstrap.compute_interval(resampled[name][:, 1]),
            compare_with_best(name),
        )
        for name in results
    }
