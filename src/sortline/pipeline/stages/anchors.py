"""Auto-tune the training plan on the validation split: image size, networks, data augmentation and anchors."""

import logging
from dataclasses import asdict
from functools import partial

from sortline.export.frame_rate import NetworkTimer
from sortline.export.validation import should_try_low_precision
from sortline.io.files import write_bytes, write_json
from sortline.io.serialization import to_stored_dict
from sortline.models.network import ModelSpec
from sortline.pipeline import paths
from sortline.pipeline.frames import load_line_frames, save_unlabeled_frames, select_median_frame
from sortline.pipeline.workspace import Workspace
from sortline.report.plots import plot_anchors
from sortline.structures.plan import TrainingPlan
from sortline.training.autotune.scaling import compute_relative_box_sizes
from sortline.training.autotune.tuner import AutoTuner, LatencyBenchmarks

logger = logging.getLogger(__name__)


def run(workspace: Workspace) -> None:
    params = workspace.params
    dataset = workspace.load_dataset(paths.SPLIT_DATASET)
    save_unlabeled_frames(workspace, dataset)
    frames = load_line_frames(workspace, dataset)
    make_spec = partial(ModelSpec, params.train.model, dataset.classes, switches=params.train.switches)
    use_int8 = should_try_low_precision(dataset.select_split("val"), params.export)
    timer = NetworkTimer(make_spec, *select_median_frame(frames, dataset), params.export.opset, use_int8)
    tuner = AutoTuner(
        dataset,
        params.anchors,
        workspace.train_params,
        params.eed,
        LatencyBenchmarks(timer.frame, timer.scorer),
        frames,
    )
    plan = tuner.plan()
    write_json(workspace / paths.TRAINING_PLAN, to_stored_dict(plan))
    write_json(workspace / paths.TUNING_LOG, list(map(asdict, tuner.tried)))
    relative_sizes, class_id, _ = compute_relative_box_sizes(
        dataset.select_split("train"), frames, plan.single_object_zoom
    )
    plot = plot_anchors(relative_sizes * plan.long_side, class_id, plan.anchors)
    write_bytes(workspace / paths.ANCHOR_PLOT, plot.encode())
    logger.info(_describe_plan(plan))


def _describe_plan(plan: TrainingPlan) -> str:
    sentences = [
        f"Long side {plan.long_side} px, crops of {plan.crop} px, strides {plan.strides}; "
        f"the anchors' mean best IoU is {plan.mean_best_iou:.3f}."
    ]
    if plan.crop_classifier:
        fraction_text = (
            f" for up to {plan.crop_classifier.item_fraction:.0%} of the items"
            if plan.crop_classifier.item_fraction < 1
            else ""
        )
        sentences.append(
            f"The finder is {plan.backbone}. The grader is {plan.crop_classifier.backbone}, "
            f"and sees {plan.crop_classifier.crop_size} px crops{fraction_text}."
        )
    if not plan.anomaly_score:
        sentences.append("anchors.fps leaves no time for the anomaly score, so the model will have none.")
    elif not plan.dinov2:
        sentences.append("anchors.fps leaves no time for DINOv2, so the anomaly score will find less.")
    if plan.harmful_class_transforms:
        sentences.append(
            "These transforms hide what tells the classes apart, and are off: "
            f"{', '.join(plan.harmful_class_transforms)}."
        )
    if (plan.single_object_zoom, plan.single_object_gain) != (1, 1):
        sentences.append(
            f"To match the line, single-object images are scaled by {plan.single_object_zoom:.2f} "
            f"and their brightness by {plan.single_object_gain:.2f}."
        )
    return " ".join(sentences)
