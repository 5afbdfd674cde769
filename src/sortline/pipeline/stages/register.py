"""Log the run to MLflow, register its model file once, and promote it if it passes the promotion gate."""

import logging

from sortline.io.files import compute_sha256, read_json
from sortline.pipeline import paths
from sortline.pipeline.registration import build_gate_config, load_gate_datasets, log_run, open_deployment
from sortline.pipeline.workspace import Workspace
from sortline.registry.decision import PromotionDecision
from sortline.registry.gate import PromotionGate
from sortline.registry.promotion import decide_promotion
from sortline.registry.runs import register_run

logger = logging.getLogger(__name__)


def run(workspace: Workspace) -> None:
    model_path = workspace / paths.DETECTOR
    sha256 = compute_sha256(model_path.read_bytes())
    median_ms = read_json(workspace / paths.EXPORT_SUMMARY)["median_ms"]
    gate = PromotionGate(model_path, median_ms, load_gate_datasets(workspace), build_gate_config(workspace))
    with open_deployment(workspace, write=True) as deployment:
        registry = deployment.registry
        if workspace.is_experiment:
            log_run(registry, workspace, sha256)
            reason = "This was an experiment, so it is logged and never promoted."
            decision = PromotionDecision("experiment", [reason], warnings=gate.collect_warnings())
        else:
            conflicts = (
                deployment.repair()
            )  # first, so that the champion gets the lowest version in a new registry
            version = registry.find_version_by_sha256(sha256) or register_run(
                registry, log_run(registry, workspace, sha256)
            )
            decision = decide_promotion(deployment, version, gate, conflicts)
    decision.to_file(workspace / paths.PROMOTION_DECISION)
    logger.info(" ".join([decision.headline, *decision.warnings, *decision.reasons]))
