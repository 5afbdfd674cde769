"""Paired statistical comparison of a candidate and a baseline model on the same images."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import special

from sortline.evaluation.intervals import MIN_GROUP_COUNT, Bootstrap, compute_paired_difference
from sortline.evaluation.matching import TRUE_POSITIVE
from sortline.evaluation.reject_rates import ErrorCounts
from sortline.registry.gate_checks import GateConfig
from sortline.registry.performance import (
    DEFECT_ESCAPE_RATE,
    FALSE_NEGATIVE_RATE,
    FALSE_POSITIVE_RATE,
    FALSE_REJECT_RATE,
    ModelEvaluator,
    ModelPerformance,
    has_objects,
)
from sortline.structures.dataset import Dataset

ComparisonResult = Literal["better", "tie", "worse", "unknown"]

# The confidence threshold trades the rates of a pair: a model that detects nothing has 0 for the second.
TRADEOFF_RATE_PAIRS = ((FALSE_NEGATIVE_RATE, FALSE_POSITIVE_RATE), (DEFECT_ESCAPE_RATE, FALSE_REJECT_RATE))
ALL_ERROR_RATES = (FALSE_NEGATIVE_RATE, FALSE_POSITIVE_RATE, DEFECT_ESCAPE_RATE, FALSE_REJECT_RATE)
# An increase in one rate is accepted only if the other decreases by this many times as much.
MIN_TRADEOFF_RATIO = 2
# The objects of one scene are not independent, so the sign test requires far more than 95% confidence.
SIGN_TEST_ALPHA = 0.005
RESULT_PHRASES = {"better": "better than", "tie": "within noise of", "worse": "worse than"}


@dataclass(frozen=True)
class ModelComparison:
    result: ComparisonResult
    is_non_inferior: bool  # no metric regressed by more than the margin, with sufficient evidence
    reason: str
    map_delta: float = 0  # the smaller of the mAP50 and mAP50-95 differences
    uses_full_frames_only: bool = False  # single-object images were excluded from the decision


def compare_models(
    candidate: ModelEvaluator,
    baseline: ModelEvaluator,
    baseline_name: str,
    dataset: Dataset,
    config: GateConfig,
    rate_names: Collection[str],
) -> ModelComparison:
    """Compare `candidate` with `baseline` on `dataset`, by mAP and error rates.

    Full frames decide if they are conclusive. Single-object images count only if full frames show no loss.

    Args:
        baseline_name: How `ModelComparison.reason` refers to the baseline.
        rate_names: The error rates, from `ALL_ERROR_RATES`, that count in addition to mAP.
    """

    def compare_on_subset(subset: Dataset, subset_name: str) -> ModelComparison:
        return _compare_performance(
            candidate.evaluate_dataset(subset),
            baseline.evaluate_dataset(subset),
            baseline_name,
            subset_name,
            config,
            rate_names,
        )

    if not has_objects(dataset):
        return ModelComparison(
            "unknown", False, f"No labelled test photo is new to both it and {baseline_name}."
        )
    full_frames = dataset.select_full_frames()
    if has_objects(full_frames) and len(full_frames) < len(dataset):
        comparison = compare_on_subset(full_frames, "real test frames")
        if comparison.result in ("better", "worse") or comparison.map_delta < -config.register.margin:
            return replace(comparison, uses_full_frames_only=True)
    return compare_on_subset(dataset, "test photos")


def _compare_performance(
    candidate: ModelPerformance,
    baseline: ModelPerformance,
    baseline_name: str,
    subset_name: str,
    config: GateConfig,
    rate_names: Collection[str],
) -> ModelComparison:
    margin, bootstrap = config.register.margin, config.create_bootstrap(candidate.dataset)
    reject_class_ids = config.get_reject_class_ids(candidate.dataset)
    candidate_rates = candidate.compute_error_rates(reject_class_ids)
    baseline_rates = baseline.compute_error_rates(reject_class_ids)
    map_deltas = [
        candidate.score.map50 - baseline.score.map50,
        candidate.score.map50_95 - baseline.score.map50_95,
    ]
    metric_texts = [f"mAP50 {map_deltas[0]:+.3f}", f"mAP50-95 {map_deltas[1]:+.3f}"]
    has_same_map = np.allclose(map_deltas, 0, atol=1e-6)
    rate_deltas = {rate: candidate_rates[rate].rate - baseline_rates[rate].rate for rate in candidate_rates}
    # The user requested different thresholds, and nothing else differs.
    if has_same_map and rate_names != ALL_ERROR_RATES:
        rate_names = ()
    regressed_rates = [
        rate
        for pair in TRADEOFF_RATE_PAIRS
        for rate, opposite_rate in (pair, pair[::-1])
        if rate in rate_deltas
        and rate in rate_names
        and rate_deltas[rate] > margin
        and -rate_deltas.get(opposite_rate, 0) < MIN_TRADEOFF_RATIO * rate_deltas[rate]
    ]
    is_within_margin = min(map_deltas) >= -margin and not regressed_rates

    result: ComparisonResult
    if bootstrap.group_count >= MIN_GROUP_COUNT:
        difference = compute_paired_difference(candidate.score, baseline.score, bootstrap)
        intervals = [difference.map50_interval or (-1, 1), difference.map50_95_interval or (-1, 1)]
        metric_texts = [
            f"{text}, 95% interval {low:+.3f} to {high:+.3f}"
            for text, (low, high) in zip(metric_texts, intervals, strict=True)
        ]

        def compute_delta_interval(*names: str) -> tuple[float, float]:
            samples = sum(
                _resample_rate_delta(candidate_rates[rate], baseline_rates[rate], bootstrap) for rate in names
            )
            return bootstrap.compute_interval(np.asarray(samples)) or (-1, 1)

        has_fewer_errors = any(
            compute_delta_interval(*pair)[1] < 0
            for pair in TRADEOFF_RATE_PAIRS
            if pair[0] in rate_deltas and pair[1] in rate_names
        )
        has_higher_map = any(low > 0 for low, _ in intervals) and min(map_deltas) >= -margin
        if any(high < 0 for _, high in intervals) or any(
            compute_delta_interval(rate)[0] > 0 for rate in regressed_rates
        ):
            result = "worse"
        else:
            result = "better" if has_higher_map or (has_fewer_errors and is_within_margin) else "tie"
    else:
        result = _run_sign_test(candidate, baseline, bootstrap)
        if result == "better" and not (is_within_margin and map_deltas[0] > 0):
            result = "unknown"
        if result == "unknown" and has_same_map:
            result = "tie"

    metric_texts += [
        f"{rate} {candidate_rates[rate].rate:.1%} against {baseline_rates[rate].rate:.1%}"
        for rate in rate_deltas
    ]
    if result == "unknown":
        reason = (
            f"The {subset_name} that are new to both it and {baseline_name} show too few separate scenes "
            f"({bootstrap.group_count}), which is too little evidence; {MIN_GROUP_COUNT} are needed"
        )
    else:
        reason = f"On the same {len(candidate.dataset)} {subset_name} it is {RESULT_PHRASES[result]} {baseline_name}"
    is_non_inferior = result == "better" or (is_within_margin and result != "unknown")
    return ModelComparison(result, is_non_inferior, f"{reason} ({'; '.join(metric_texts)}).", min(map_deltas))


def _resample_rate_delta(candidate: ErrorCounts, baseline: ErrorCounts, bootstrap: Bootstrap) -> np.ndarray:
    weights = bootstrap.weights
    return np.asarray(
        weights @ (candidate.errors - baseline.errors) / np.maximum(weights @ candidate.trials, 1)
    )


def _run_sign_test(
    candidate: ModelPerformance, baseline: ModelPerformance, bootstrap: Bootstrap
) -> ComparisonResult:
    """Run a sign test on the objects that only one model gets right, for too few groups to bootstrap.

    The images of one group may all show the same objects, so each is weighted by 1 / group size.
    """
    _, group_indices, group_sizes = np.unique(bootstrap.groups, return_inverse=True, return_counts=True)
    wins = losses = 0.0
    for candidate_match, baseline_match, group_size in zip(
        candidate.match_results, baseline.match_results, group_sizes[group_indices], strict=True
    ):
        candidate_hits, baseline_hits = (
            candidate_match.label_kinds == TRUE_POSITIVE,
            baseline_match.label_kinds == TRUE_POSITIVE,
        )
        false_positive_reduction = (baseline_match.matched_indices < 0).sum() - (
            candidate_match.matched_indices < 0
        ).sum()
        wins += ((candidate_hits & ~baseline_hits).sum() + max(false_positive_reduction, 0)) / group_size
        losses += ((baseline_hits & ~candidate_hits).sum() + max(-false_positive_reduction, 0)) / group_size
    max_count, min_count = max(wins, losses), min(wins, losses)
    if not max_count or special.betainc(max_count, min_count + 1, 0.5) > SIGN_TEST_ALPHA:
        return "unknown"
    return "better" if wins > losses else "worse"
