"""Ultralytics' detection layers, with the decoding and the loss of Sortline's other heads."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss
from ultralytics.utils.loss import DFLoss
from ultralytics.utils.torch_utils import initialize_weights

from sortline.models.backbones.yolo import STRIDES
from sortline.models.losses.task_aligned import BOX_LOSS_WEIGHT, compute_task_aligned_loss
from sortline.models.network import (
    AnchorMatches,
    DetectionHead,
    DetectionNetwork,
    DetectionTargets,
    convert_distances_to_xyxy,
    flatten_levels,
    make_anchor_points,
)

type BranchOutputs = tuple[Tensor, Tensor, Tensor]  # boxes, class logits, raw box regression outputs
# Branch outputs, with the inference branch first; cell centers; strides.
type YoloHeadOutputs = tuple[list[BranchOutputs], Tensor, Tensor]


class YoloHead(DetectionHead):
    """With a one-to-one branch, the head needs no NMS, and the one-to-many branch is used only in training."""

    def __init__(self, detect: Any, before: nn.Module | None = None) -> None:
        super().__init__()
        self.detect = detect
        self.before = before or nn.Identity()
        self._dfl_bin_count = detect.reg_max
        self._has_one_to_one_branch = hasattr(detect, "one2one_cv2")
        self.nms_iou_threshold = None if self._has_one_to_one_branch else self.nms_iou_threshold
        # Bias initialization as in sortnet: boxes about four cells wide, and a prior probability of 0.01.
        box_bias = (
            -0.4 * torch.arange(self._dfl_bin_count).repeat(4)
            if self._dfl_bin_count > 1
            else torch.full([4], 2.0)
        )
        for layers in [detect.one2many, *[detect.one2one for _ in range(self._has_one_to_one_branch)]]:
            for box_layers, class_layers in zip(layers["box_head"], layers["cls_head"], strict=True):
                box_layers[-1].bias.data.copy_(box_bias)
                class_layers[-1].bias.data.fill_(-math.log(99))

    def get_training_only_modules(self) -> list[nn.Module]:
        return list(self.detect.one2many.values()) if self._has_one_to_one_branch else []

    def forward(self, features: list[Tensor]) -> YoloHeadOutputs:
        features = self.before(features)
        centers, strides = make_anchor_points(features, STRIDES)

        def run_branch(layers: dict[str, Any], feature_maps: list[Tensor]) -> BranchOutputs:
            box_outputs, logits = (
                flatten_levels([layer(feature) for layer, feature in zip(part, feature_maps, strict=True)])
                for part in layers.values()
            )
            bins = torch.arange(self._dfl_bin_count, device=box_outputs.device, dtype=box_outputs.dtype)
            distances = (
                (box_outputs.unflatten(2, (4, self._dfl_bin_count)).softmax(dim=3) * bins).sum(dim=3)
                if self._dfl_bin_count > 1
                else box_outputs
            )
            return convert_distances_to_xyxy(centers, distances * strides), logits, box_outputs

        branches = []
        if self._has_one_to_one_branch:
            branches.append(
                run_branch(
                    self.detect.one2one,
                    [feature.detach() for feature in features] if self.training else features,
                )
            )
        if self.training or not self._has_one_to_one_branch:
            branches.append(run_branch(self.detect.one2many, features))
        return branches, centers, strides

    def decode_outputs(self, head_outputs: YoloHeadOutputs) -> tuple[Tensor, Tensor]:
        boxes, logits, _ = head_outputs[0][0]
        return boxes, logits.sigmoid()

    def compute_loss(
        self, head_outputs: YoloHeadOutputs, targets: DetectionTargets
    ) -> tuple[dict[str, Tensor], AnchorMatches]:
        branches, centers, strides = head_outputs
        class_losses, box_losses = [], []
        for (boxes, logits, box_outputs), top_k in zip(branches, (1, 10)[-len(branches) :], strict=True):
            result = compute_task_aligned_loss(logits, boxes, centers, targets, STRIDES, top_k)
            positive_mask, _, weight = result.matches
            point_indices = positive_mask.nonzero()[:, 1]
            to_top_left = centers[point_indices] - result.target_xyxy[:, :2]
            to_bottom_right = result.target_xyxy[:, 2:] - centers[point_indices]
            target_distances = torch.cat([to_top_left, to_bottom_right], dim=1) / strides[point_indices]
            if self._dfl_bin_count > 1:
                distance_loss = DFLoss(self._dfl_bin_count)(
                    box_outputs[positive_mask].reshape(-1, self._dfl_bin_count), target_distances
                )[:, 0]
            else:
                distance_loss = l1_loss(box_outputs[positive_mask], target_distances, reduction="none").mean(
                    dim=1
                )
            class_losses.append(result.class_loss)
            box_losses.append(BOX_LOSS_WEIGHT * result.box_loss + (distance_loss * weight).sum())
        return {
            "class": torch.stack(class_losses).sum(),
            "box": torch.stack(box_losses).sum(),
        }, result.matches


def build_yolo_network(body: nn.Module, head: YoloHead) -> DetectionNetwork:
    network = DetectionNetwork(body, head)
    initialize_weights(network)  # sets the batch norm options that Ultralytics' weights assume
    return network
