"""Run a new model version through the promotion gate, and record the decision."""

import json
from itertools import takewhile

from mlflow.entities.model_registry import ModelVersion

from sortline.inference.runtimes import ONNX
from sortline.registry.baseline import BaselineModel, GateDatasets, load_baseline
from sortline.registry.client import ROLLED_BACK_TAG, WAS_CHAMPION_TAG, ModelRegistry, get_version_sha256
from sortline.registry.decision import GateCheck, PromotionDecision
from sortline.registry.deployment import Deployment, MissingModelError
from sortline.registry.gate import GateResult, PromotionGate, check_swapped_classes
from sortline.registry.gate_checks import GateConfig

# One tie is normal. After this many consecutive rejections, the user is alerted that retraining has stalled.
REJECTION_ALERT_COUNT = 3


def decide_promotion(
    deployment: Deployment, version: ModelVersion, gate: PromotionGate, conflicts: list[str]
) -> PromotionDecision:
    """Run `gate` on `version`, tag it with the outcome, and promote it if it passes and needs no approval.

    `conflicts` is the result of `Deployment.repair`. If it is not empty, nothing is promoted.
    """
    registry, history = deployment.registry, deployment.history
    sha256, version_number = get_version_sha256(version), int(version.version)
    champion_version = registry.find_version_by_sha256(history.champion) if history.champion else None
    decision = PromotionDecision(
        "not promoted",
        [],
        version_number,
        int(champion_version.version) if champion_version else None,
        gate.collect_warnings(),
    )
    promote_hint = f"To put it on the line, run `sortline registry promote {version_number}`."
    if sha256 == history.champion:
        decision.outcome = "promoted"
        decision.reasons = _get_promotion_reasons(deployment, version)
        decision.warnings += conflicts
        decision.needs_attention = bool(conflicts)
        return decision
    if conflicts:
        decision.reasons = ["The gate cannot decide until this is settled.", *conflicts]
        decision.needs_attention = True
        return decision
    if history.has_been_champion(sha256) or {ROLLED_BACK_TAG, WAS_CHAMPION_TAG} & set(version.tags):
        decision.reasons = ["It was taken off the line, so it is not promoted again by itself.", promote_hint]
        return decision
    if history.was_skipped(sha256):
        decision.reasons = [
            "You chose another model after it was trained, so it is not promoted by itself.",
            promote_hint,
        ]
        return decision

    gate_result = _run_gate(deployment, gate)
    failed_checks = [check for check in gate_result.checks if not check.passed]
    decision.reasons = [check.reason for check in sorted(gate_result.checks, key=lambda check: check.passed)]
    if gate_result.passed:
        decision.outcome = "awaiting approval" if gate.config.register.approval else "promoted"
    if decision.outcome != "promoted":
        rejection_count = _count_consecutive_rejections(registry, version_number) + 1
        if failed_checks and rejection_count >= REJECTION_ALERT_COUNT:
            decision.reasons.append(f"The gate has refused {rejection_count} models in a row.")
        decision.reasons += [
            *dict.fromkeys(check.advice for check in failed_checks if check.advice),
            promote_hint,
        ]
        decision.needs_attention = (
            not (failed_checks and gate_result.is_tie) or rejection_count >= REJECTION_ALERT_COUNT
        )
    registry.set_version_tag(version, "reasons", decision.reasons)
    registry.set_version_tag(version, "verdict", decision.outcome)
    if decision.outcome == "promoted":
        deployment.promote_version(version, "promoted")
        decision.champion = version_number
    return decision


def _run_gate(deployment: Deployment, gate: PromotionGate) -> GateResult:
    def load_model(sha256: str, role: str) -> BaselineModel:
        name = f"{role}, {deployment.describe_model(sha256)}"
        return load_baseline(deployment.ensure_model_directory(sha256), name, gate.datasets, gate.config)

    champion_sha256 = deployment.history.champion
    if not champion_sha256:
        return gate.run_checks(None)
    try:
        champion = load_model(champion_sha256, "the champion")
        withdrawn = [
            load_model(sha256, "the rolled-back model") for sha256 in deployment.history.withdrawn_models
        ]
    except MissingModelError as error:
        return GateResult([GateCheck(False, str(error))])
    gate_result = gate.run_checks(champion, withdrawn)
    if not gate_result.passed and champion.labels is None:
        record_reference_labels(deployment, gate.datasets, gate.config)
    return gate_result


def record_reference_labels(deployment: Deployment, datasets: GateDatasets, config: GateConfig) -> None:
    """Store the current test labels as an imported champion's reference, unless they show swapped classes."""
    sha256, test_set = str(deployment.history.champion), datasets.dataset.select_split("test")
    champion = load_baseline(deployment.ensure_model_directory(sha256), "the champion", datasets, config)
    if (
        champion.is_imported
        and champion.labels is None
        and not check_swapped_classes(champion.get_evaluator(ONNX).evaluate_dataset(test_set))
    ):
        deployment.add_labels(sha256, test_set)


def _get_promotion_reasons(deployment: Deployment, version: ModelVersion) -> list[str]:
    last_change = deployment.history.changes[-1]
    if last_change.action == "promoted":
        return list(json.loads(version.tags.get("reasons", "[]")))
    return [last_change.description]


def _count_consecutive_rejections(registry: ModelRegistry, version_number: int) -> int:
    older_versions = [
        version for version in reversed(registry.list_versions()) if int(version.version) < version_number
    ]
    aliased_versions = registry.get_aliases().values()
    rejected_versions = takewhile(
        lambda version: (
            version.tags.get("verdict") == "not promoted" and int(version.version) not in aliased_versions
        ),
        older_versions,
    )
    return len(list(rejected_versions))
