"""The promotion gate: the checks that a challenger must pass to replace the champion."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from sortline.inference import runtimes
from sortline.inference.detector import OnnxDetector
from sortline.inference.latency import measure_min_latencies
from sortline.registry.baseline import (
    BaselineModel,
    GateDatasets,
    build_reference_set,
    exclude_training_images,
)
from sortline.registry.comparison import ALL_ERROR_RATES, ModelComparison, compare_models
from sortline.registry.decision import GateCheck
from sortline.registry.gate_checks import (
    MAX_PASSED_SETTING,
    GateConfig,
    check_latency,
    check_metric_thresholds,
    collect_error_rate_warnings,
)
from sortline.registry.performance import (
    DEFECT_ESCAPE_RATE,
    FALSE_NEGATIVE_RATE,
    ModelEvaluator,
    ModelPerformance,
    create_evaluators,
    has_objects,
)
from sortline.structures.class_names import normalize_name
from sortline.structures.dataset import Dataset

# Two latency measurements of one model differ by less than this factor.
MIN_SLOWDOWN_RATIO = 1.15
# A class is swapped if at least this fraction and this count of its objects are predicted as one other class.
MIN_SWAPPED_FRACTION, MIN_SWAPPED_ITEM_COUNT = 0.6, 3
ADVICE_BY_RESULT = {
    "tie": "More photos like the old ones will not change this. Label those that `sortline suggest` picks.",
    "worse": "Check the newest labels, in the report's suspects or in `sortline browse`, and any changed setting.",
    "unknown": "Label photos of more separate scenes, such as other runs of the belt.",
}
CHANGED_LABELS_ADVICE = (
    "Check that the class list and the labels of earlier photos have not changed by mistake. Labels that you "
    "correct in `sortline browse` or in the corrections folder are used here too."
)


@dataclass
class GateResult:
    checks: list[GateCheck] = field(default_factory=list)
    is_tie: bool = False  # the only failure is a lack of improvement, which is normal

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


class PromotionGate:
    """Evaluates the challenger's exported `model_file` on each runtime that the line may select."""

    def __init__(
        self, model_file: Path, median_ms: float, datasets: GateDatasets, config: GateConfig
    ) -> None:
        self.model_file = model_file
        self.median_ms = median_ms
        self.datasets = datasets
        self.config = config
        self.test_set = datasets.dataset.select_split("test")
        self.evaluators = create_evaluators(model_file)
        self.performance_by_runtime = {
            runtime: evaluator.evaluate_dataset(self.test_set)
            for runtime, evaluator in self.evaluators.items()
        }

    def collect_warnings(self) -> list[str]:
        full_frames = self.test_set.select_full_frames()
        dataset = full_frames if has_objects(full_frames) else self.test_set
        return collect_error_rate_warnings(
            [evaluator.evaluate_dataset(dataset) for evaluator in self.evaluators.values()], self.config
        )

    def run_checks(
        self, champion: BaselineModel | None, withdrawn: Sequence[BaselineModel] = ()
    ) -> GateResult:
        """Check the thresholds, and compare with `champion` and each rolled-back model in `withdrawn`."""
        challenger_checks = _check_thresholds_on_runtimes(self.performance_by_runtime, self.config)
        max_latency_ms = self.config.register.max_latency_ms
        checks = [check_latency(self.median_ms, max_latency_ms)] if max_latency_ms else []
        if not champion:
            return GateResult([*challenger_checks.values(), *checks])

        champion_performance = {
            runtime: evaluator.evaluate_dataset(self.test_set)
            for runtime, evaluator in champion.evaluators.items()
        }
        champion_checks = _check_thresholds_on_runtimes(champion_performance, self.config)
        met_targets = [
            name
            for name, check in challenger_checks.items()
            if check.passed and not champion_checks[name].passed
        ]
        if MAX_PASSED_SETTING in challenger_checks and not challenger_checks[MAX_PASSED_SETTING].passed:
            challenger_checks[MAX_PASSED_SETTING] = self._override_escape_rate_check(
                challenger_checks[MAX_PASSED_SETTING], champion_performance
            )
        latency_targets, latency_checks = self._compare_latency(champion)
        met_targets += [
            *latency_targets,
            *champion.changed_settings,
            *(["ingest.rename"] if champion.renamed_classes else []),
        ]
        checks += [*challenger_checks.values(), *latency_checks]

        # The user requested new targets, whose thresholds may raise false positives and false rejects.
        comparison = self._compare_with_baseline(
            champion,
            (FALSE_NEGATIVE_RATE, DEFECT_ESCAPE_RATE) if champion.changed_settings else ALL_ERROR_RATES,
        )
        checks += self._check_reference_labels(champion, comparison.uses_full_frames_only)
        comparison_checks = [_check_comparison(comparison, list(dict.fromkeys(met_targets)))]
        results = [comparison.result]
        # A model similar to a rolled-back one would undo the rollback, so it must outperform that one too.
        for baseline in withdrawn:
            comparison = self._compare_with_baseline(baseline, ALL_ERROR_RATES)
            comparison_checks.append(_check_comparison(comparison, []))
            results.append(comparison.result)
        is_tie = (
            all(check.passed for check in checks) and not met_targets and set(results) <= {"tie", "better"}
        )
        return GateResult([*comparison_checks, *checks], is_tie)

    def _compare_with_baseline(self, baseline: BaselineModel, rate_names: Sequence[str]) -> ModelComparison:
        """Compare on each runtime. Return an inferior result if there is one, and otherwise the best."""
        dataset = exclude_training_images(self.test_set, None if baseline.is_imported else baseline.labels)
        comparisons = []
        for runtime, evaluator in self.evaluators.items():
            comparison = compare_models(
                evaluator, baseline.get_evaluator(runtime), baseline.name, dataset, self.config, rate_names
            )
            comparisons.append(replace(comparison, reason=_add_runtime_prefix(comparison.reason, runtime)))
        rank = {"worse": 0, "better": 1, "tie": 2, "unknown": 3}
        return min(comparisons, key=lambda comparison: (comparison.is_non_inferior, rank[comparison.result]))

    def _override_escape_rate_check(
        self, check: GateCheck, champion_performance: dict[str, ModelPerformance]
    ) -> GateCheck:
        """Pass the failed `check` if the champion's escape rate is higher, or the worse model would stay."""
        reject_class_ids = self.config.get_reject_class_ids(self.test_set)
        challenger_rate, champion_rate = (
            max(
                performance.compute_error_rates(reject_class_ids)[DEFECT_ESCAPE_RATE].rate
                for performance in performance_by_runtime.values()
            )
            for performance_by_runtime in (self.performance_by_runtime, champion_performance)
        )
        return (
            GateCheck(True, f"{check.reason} The champion passes more.")
            if challenger_rate < champion_rate
            else check
        )

    def _compare_latency(self, champion: BaselineModel) -> tuple[list[str], list[GateCheck]]:
        """Return the latency targets that only the challenger meets, and failed checks for the converse."""
        fps = self.config.fps
        limits = {
            "anchors.fps": fps and 1000 / fps,
            "register.max_latency_ms": self.config.register.max_latency_ms,
        }
        limits_ms = {name: limit for name, limit in limits.items() if limit}
        if not limits_ms:
            return [], []
        image = self.test_set.load_image(self.test_set[0])
        challenger_time, champion_time = measure_min_latencies(
            [OnnxDetector(file).detect for file in (self.model_file, champion.model_file)], image
        )
        champion_ms = self.median_ms * champion_time / challenger_time
        met_targets, checks = [], []
        for name, limit in limits_ms.items():
            if self.median_ms <= limit < champion_ms and champion_time > MIN_SLOWDOWN_RATIO * challenger_time:
                met_targets.append(name)
            elif (
                champion_ms <= limit < self.median_ms and challenger_time > MIN_SLOWDOWN_RATIO * champion_time
            ):
                reason = f"It is too slow for {name}, which the champion meets."
                checks.append(
                    GateCheck(False, reason, "Run `dvc repro -f anchors` while the machine is idle.")
                )
        return met_targets, checks

    def _check_reference_labels(
        self, champion: BaselineModel, uses_full_frames_only: bool
    ) -> list[GateCheck]:
        """Guard against corrupted test labels, on which a model trained on them would score higher."""
        reference_set = build_reference_set(champion, self.datasets)
        challenger, champion_evaluator = self.evaluators[runtimes.ONNX], champion.get_evaluator(runtimes.ONNX)
        if reference_set is not None and not has_objects(reference_set):
            reason = (
                "None of the champion's own test photos is left to check it on, which is too little evidence."
            )
            return [GateCheck(False, reason, "Put those photos back in the source.")]
        checks = []
        if reference_set is None or champion.is_imported or uses_full_frames_only:
            checks += check_swapped_classes(
                champion_evaluator.evaluate_dataset(
                    self.test_set.select_full_frames() if uses_full_frames_only else self.test_set
                )
            )
        if reference_set is None:
            reason = (
                "The champion came without test labels, so only its class names were checked against today's."
            )
            return [*checks, GateCheck(True, reason)]
        # Against a weak champion, even a model trained on swapped classes can match its mAP.
        checks += check_swapped_classes(
            challenger.evaluate_dataset(reference_set, champion.merged_classes),
            "On the champion's own test photos, it",
        )
        if uses_full_frames_only and not has_objects(reference_set.select_full_frames()):
            reason = "The champion's own test photos show single objects, so the real frames outrank them."
            return [*checks, GateCheck(True, reason)]
        reference_set = reference_set.select_full_frames() if uses_full_frames_only else reference_set
        return [
            *checks,
            _check_map_regression(challenger, champion, reference_set, self.config.register.margin),
        ]


def _check_thresholds_on_runtimes(
    performance_by_runtime: dict[str, ModelPerformance], config: GateConfig
) -> dict[str, GateCheck]:
    """Return each threshold's check on the first runtime that fails it, or else in full precision."""
    checks: dict[str, GateCheck] = {}
    for runtime, performance in performance_by_runtime.items():
        for name, check in check_metric_thresholds(performance, config).items():
            if name not in checks or (checks[name].passed and not check.passed):
                checks[name] = replace(check, reason=_add_runtime_prefix(check.reason, runtime))
    return checks


def _add_runtime_prefix(reason: str, runtime: str) -> str:
    return reason if runtime == runtimes.ONNX else f"With the {runtime} runtime: {reason}"


def _check_comparison(comparison: ModelComparison, met_targets: Sequence[str]) -> GateCheck:
    if comparison.result == "better":
        return GateCheck(True, comparison.reason)
    if not met_targets:
        return GateCheck(False, comparison.reason, ADVICE_BY_RESULT[comparison.result])
    reason = f"{comparison.reason} It meets {', '.join(met_targets)}, which the champion does not"
    if comparison.is_non_inferior:
        return GateCheck(True, f"{reason}, and loses no more than register.margin.")
    if comparison.result == "unknown":
        return GateCheck(False, f"{reason}.", ADVICE_BY_RESULT["unknown"])
    advice = "If that target matters more to you than the loss, promote it yourself."
    return GateCheck(False, f"{reason}, but it loses more than register.margin.", advice)


def _check_map_regression(
    challenger: ModelEvaluator, champion: BaselineModel, reference_set: Dataset, margin: float
) -> GateCheck:
    challenger_score = challenger.evaluate_dataset(reference_set, champion.merged_classes).score
    champion_score = champion.get_evaluator(runtimes.ONNX).evaluate_dataset(reference_set).score
    map_delta = min(
        challenger_score.map50 - champion_score.map50, challenger_score.map50_95 - champion_score.map50_95
    )
    relation = "within" if map_delta >= -margin else "beyond"
    challenger_classes = {
        normalize_name(champion.merged_classes.get(name, name)) for name in challenger.detector.classes
    }
    missing_classes = [
        name
        for name, count in reference_set.count_objects_by_class().items()
        if count and normalize_name(name) not in challenger_classes
    ]
    return GateCheck(
        map_delta >= -margin,
        f"On the champion's own {len(reference_set)} test photos its mAP changes by {map_delta:+.3f}, {relation} the "
        f"margin of {margin:g} (register.margin)."
        + (f" It lacks the classes {', '.join(missing_classes)}." if missing_classes else ""),
        CHANGED_LABELS_ADVICE,
    )


def check_swapped_classes(performance: ModelPerformance, subject: str = "The champion") -> list[GateCheck]:
    """Return a failed check if the confusion matrix shows two or more classes with permuted names.

    `subject` is the start of the check's reason.
    """
    if not performance.match_results:
        return []
    classes, counts = performance.dataset.classes, performance.confusion_matrices.sum(axis=0)[:-1, :-1]
    predicted_ids = counts.argmax(axis=1)
    is_consistent = counts.max(axis=1) >= np.maximum(
        MIN_SWAPPED_FRACTION * counts.sum(axis=1), MIN_SWAPPED_ITEM_COUNT
    )
    misclassified_ids = [
        class_id for class_id in np.flatnonzero(is_consistent) if predicted_ids[class_id] != class_id
    ]
    # A weak model predicts one class for many. Only swapped labels give each class a distinct wrong one.
    swapped_ids = [
        class_id
        for class_id in misclassified_ids
        if (predicted_ids[is_consistent] == predicted_ids[class_id]).sum() == 1
    ]
    if len(swapped_ids) < 2:
        return []
    pairs = ", ".join(
        f"'{classes[class_id]}' as '{classes[predicted_ids[class_id]]}'" for class_id in swapped_ids
    )
    reason = f"{subject} sees what is labelled {pairs}, so the labels or the model have swapped classes."
    return [
        GateCheck(False, reason, "Check the order of the class list, such as classes.txt, in each batch.")
    ]
