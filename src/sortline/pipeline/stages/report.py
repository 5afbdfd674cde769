"""Write the HTML report of the run."""

import logging

from sortline.evaluation.suspects import filter_unresolved_suspects
from sortline.inference.postprocessing import DecisionThresholds
from sortline.io.files import read_json
from sortline.pipeline import paths
from sortline.pipeline.frames import predict_unlabeled_frames
from sortline.pipeline.workspace import Workspace
from sortline.report.run_page import RunReport, write_run_page
from sortline.structures.plan import TrainingPlan

logger = logging.getLogger(__name__)


def run(workspace: Workspace) -> None:
    report = RunReport(
        dataset=workspace.load_dataset(paths.SPLIT_DATASET),
        predictions=workspace.load_dataset(paths.DETECTIONS),
        thresholds=DecisionThresholds.from_dict(read_json(workspace / paths.THRESHOLDS)),
        plan=TrainingPlan.from_dict(read_json(workspace / paths.TRAINING_PLAN)),
        tuning_measurements=read_json(workspace / paths.TUNING_LOG),
        results=read_json(workspace / paths.EVALUATION_RESULTS),
        split_summary=read_json(workspace / paths.SPLIT_SUMMARY),
        training_curve=read_json(workspace / paths.TRAINING_CURVE),
        qc_summary=read_json(workspace / paths.QC_SUMMARY),
        qc_directory=workspace / paths.QC_REPORT,
        promotion_decision=read_json(workspace / paths.PROMOTION_DECISION),
        export_summary=read_json(workspace / paths.EXPORT_SUMMARY),
        unlabeled_frames=predict_unlabeled_frames(workspace),
        saliency_maps=[
            path.read_bytes() for path in sorted((workspace / paths.EVALUATION).glob("heat-*.jpg"))
        ],
        scene_grid=(workspace / paths.SCENE_GRID).read_bytes(),
        anchor_plot=(workspace / paths.ANCHOR_PLOT).read_text(encoding="utf-8"),
    )
    suspects = report.results["suspects"]
    report.results["suspects"] = filter_unresolved_suspects(
        suspects, report.dataset, report.qc_summary["settled"]
    )
    write_run_page(workspace / paths.REPORT, report)
    logger.info(f"The report is {workspace / paths.REPORT}")
