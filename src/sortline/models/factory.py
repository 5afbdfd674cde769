"""The model registry and factory: maps each `train.model` value to its builder function."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from sortline.models.crop_classifier import CropClassifier
from sortline.models.detectors import yolo
from sortline.models.detectors.lmd_yolo import build_lmd_yolo
from sortline.models.detectors.molinet import build_molinet
from sortline.models.detectors.sortnet import build_sortnet
from sortline.models.detectors.tobacco_yolo import build_tobacco_yolo
from sortline.models.detectors.wt_yolom import build_wt_yolom
from sortline.models.heads.axis import AxisHead
from sortline.models.network import DetectionNetwork, ModelSpec, to_float_nchw
from sortline.models.variants import MODEL_VARIANTS
from sortline.structures.plan import CropClassifierPlan

MODEL_BUILDERS: dict[str, Callable[[ModelSpec, bool | str], DetectionNetwork]] = {
    "sortnet": build_sortnet,
    "molinet": build_molinet,
    "wt-yolom": build_wt_yolom,
    "tobacco-yolo": build_tobacco_yolo,
    "lmd-yolo": build_lmd_yolo,
    "yolo11n": yolo.build_yolo11n,
    "yolo26n": yolo.build_yolo26n,
    "yolov10n": yolo.build_yolov10n,
    "yolov4-mobilenetv3": build_wt_yolom,
}


def create_model(
    spec: ModelSpec,
    pretrained: bool | str = False,
    load_calibration_images: Callable[[], Tensor] | None = None,
) -> DetectionNetwork:
    """Build a detection network in training mode.

    Args:
        spec: Model name, classes, training plan, and architecture flags that override the variant's.
        pretrained: True for ImageNet backbone weights from the hub, the path of a directory that holds them,
            or False for random initialization.
        load_calibration_images: Returns a uint8 NHWC batch of training images, which selects the channels to
            keep when a pretrained backbone is pruned.
    """
    full_spec = replace(spec, switches=MODEL_VARIANTS[spec.model].switches | spec.switches)
    network = MODEL_BUILDERS[spec.model](full_spec, pretrained)
    if network.prune_channels:
        network.prune_channels(
            to_float_nchw(load_calibration_images()) if pretrained and load_calibration_images else None
        )
    if spec.plan.oriented:
        with torch.no_grad():
            features = network.eval().forward_features(torch.zeros(1, 64, 64, 3))
        network.axis_head = AxisHead([feature.shape[1] for feature in features])
    return network.train().to(memory_format=torch.channels_last)


def create_crop_classifier(
    plan: CropClassifierPlan,
    num_classes: int,
    pretrained: bool | str = False,
    load_calibration_images: Callable[[], Tensor] | None = None,
) -> CropClassifier:
    """Build a crop classifier in training mode.

    Args:
        plan: The backbone and crop size.
        num_classes: Number of output classes.
        pretrained: True to download ImageNet weights, a directory that holds them, or False.
        load_calibration_images: Returns a uint8 batch on which a pretrained backbone is pruned.
    """
    crop_classifier = CropClassifier(plan, num_classes, pretrained)
    crop_classifier.prune_channels(
        to_float_nchw(load_calibration_images()) if pretrained and load_calibration_images else None
    )
    return crop_classifier.train().to(memory_format=torch.channels_last)
