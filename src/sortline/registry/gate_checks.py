"""The gate's configuration, and its absolute thresholds on test metrics and latency."""

from dataclasses import dataclass

import numpy as np

from sortline.data.settings import IngestParams
from sortline.evaluation.intervals import Bootstrap
from sortline.evaluation.reject_rates import compute_reject_rates
from sortline.evaluation.settings import EvaluateParams
from sortline.evaluation.slices import compute_slice_metrics
from sortline.evaluation.thresholds import MIN_OBJECTS_PER_CLASS
from sortline.registry.decision import GateCheck
from sortline.registry.performance import (
    DEFECT_ESCAPE_RATE,
    FALSE_NEGATIVE_RATE,
    FALSE_POSITIVE_RATE,
    FALSE_REJECT_RATE,
    ModelPerformance,
)
from sortline.registry.settings import RegisterParams
from sortline.structures.class_names import resolve_class_ids
from sortline.structures.dataset import Dataset

MAX_PASSED_SETTING = "evaluate.max_passed"
# An error rate above this adds a warning to every decision, so that "promoted" is not read as "good".
ERROR_RATE_WARNING_THRESHOLD = 0.05
LABEL_MORE_ADVICE = "Label more photos, starting with those that the report's next steps name."


@dataclass(frozen=True)
class GateConfig:
    register: RegisterParams
    evaluate: EvaluateParams
    ingest: IngestParams
    fps: float | None = None

    def get_reject_class_ids(self, dataset: Dataset) -> list[int]:
        return resolve_class_ids(self.evaluate.reject, dataset.classes, "evaluate.reject")

    def create_bootstrap(self, dataset: Dataset) -> Bootstrap:
        return Bootstrap([record.group for record in dataset], self.evaluate.resamples)


def check_metric_thresholds(performance: ModelPerformance, config: GateConfig) -> dict[str, GateCheck]:
    """Return one check per configured threshold, keyed by the name of its setting."""
    params, classes = config.register, performance.dataset.classes
    checks = {
        "register.min_map50": _check_minimum(
            "Test mAP50", performance.score.map50, params.min_map50, "min_map50"
        )
    }
    class_ids = resolve_class_ids(params.min_class_ap50, classes, "register.min_class_ap50")
    for class_id, minimum in zip(class_ids, params.min_class_ap50.values(), strict=True):
        checks[f"register.min_class_ap50 for '{classes[class_id]}'"] = _check_minimum(
            f"AP50 on '{classes[class_id]}'", performance.score.ap50[class_id], minimum, "min_class_ap50"
        )
    slices = (
        compute_slice_metrics(performance.dataset, performance.candidates, performance.score)
        if params.min_slice_map50
        else []
    )
    slices = [row for row in slices if row["objects"] >= MIN_OBJECTS_PER_CLASS]
    if slices:
        worst_slice = min(slices, key=lambda row: row["map50"])
        metric_name = f"The worst slice's ({worst_slice['by']}: {worst_slice['slice']}) mAP50"
        checks["register.min_slice_map50"] = _check_minimum(
            metric_name, worst_slice["map50"], params.min_slice_map50, "min_slice_map50"
        )
    target = config.evaluate.max_passed
    if target:
        reject_class_ids = config.get_reject_class_ids(performance.dataset)
        reject_rates = compute_reject_rates(
            performance.match_results,
            classes,
            reject_class_ids,
            target,
            config.create_bootstrap(performance.dataset),
        )
        escape_rate = reject_rates["defects_passed"]
        is_target_missed = escape_rate["target"] == "missed"
        checks[MAX_PASSED_SETTING] = GateCheck(
            not is_target_missed,
            f"It passes {escape_rate['count']} of {escape_rate['of']} defects, which is "
            f"{'' if is_target_missed else 'not '}clearly more than {target:.1%} ({MAX_PASSED_SETTING}).",
            "Label more photos with defects.",
        )
    return checks


def check_latency(median_ms: float, max_latency_ms: float) -> GateCheck:
    is_within_limit = median_ms <= max_latency_ms
    return GateCheck(
        is_within_limit,
        f"A photo takes {median_ms} ms, {'within' if is_within_limit else 'over'} the limit of {max_latency_ms:g} ms "
        "(register.max_latency_ms).",
        "Set anchors.fps to train a faster model.",
    )


def collect_error_rate_warnings(performances: list[ModelPerformance], config: GateConfig) -> list[str]:
    """Return a warning for each high error rate, at its maximum over `performances` (one per runtime)."""
    rates = [
        performance.compute_error_rates(config.get_reject_class_ids(performance.dataset))
        for performance in performances
    ]
    phrases = {
        FALSE_NEGATIVE_RATE: "misses {:.0%} of the items",
        FALSE_POSITIVE_RATE: "makes {:.0%} as many false detections as there are items",
        DEFECT_ESCAPE_RATE: "passes {:.1%} of the defects",
        FALSE_REJECT_RATE: "throws out {:.0%} of the good product",
    }
    warnings = []
    for name in rates[0]:
        max_rate = max(runtime_rates[name].rate for runtime_rates in rates)
        if max_rate > (
            (name == DEFECT_ESCAPE_RATE and config.evaluate.max_passed) or ERROR_RATE_WARNING_THRESHOLD
        ):
            warnings.append(f"The newest model {phrases[name].format(max_rate)}.")
    return warnings


def _check_minimum(metric_name: str, value: float, minimum: float, setting: str) -> GateCheck:
    if np.isnan(value):
        reason = f"{metric_name} is not demonstrated, as the test photos have none (register.{setting})."
        return GateCheck(False, reason, LABEL_MORE_ADVICE)
    relation = "meets" if value >= minimum else "is under"
    reason = f"{metric_name} of {value:.3f} {relation} the floor of {minimum:g} (register.{setting})."
    return GateCheck(bool(value >= minimum), reason, LABEL_MORE_ADVICE)
