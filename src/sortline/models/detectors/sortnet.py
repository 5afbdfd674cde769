"""SortNet, the default proposal network: a backbone up to stride 16, a light FPN neck, and only the needed levels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate
from ultralytics.nn.modules import Conv

from sortline.models.backbones.plain import PlainBackbone, ResidualBlock
from sortline.models.backbones.timm_backbone import TimmBackbone
from sortline.models.hub import MOBILENET_V3
from sortline.models.losses.task_aligned import BOX_LOSS_WEIGHT, compute_task_aligned_loss
from sortline.models.network import (
    AnchorMatches,
    DetectionHead,
    DetectionNetwork,
    DetectionTargets,
    ModelSpec,
    convert_distances_to_xyxy,
    flatten_levels,
    make_anchor_points,
)
from sortline.models.recipe import TrainingRecipe
from sortline.structures.plan import TrainingPlan

FROZEN_STAGE_COUNT = 2

type DistanceHeadOutputs = tuple[Tensor, Tensor, Tensor]  # boxes, class logits, cell centers


@dataclass(frozen=True)
class BackboneConfig:
    """`builder` takes the width multiplier and `train.pretrained`, and returns a backbone with strides 8 and 16."""

    builder: Callable[[float, bool | str], TimmBackbone | PlainBackbone]
    neck_channels: int | None  # None for the backbone's channel count at stride 8
    neck_depth: int
    recipe: TrainingRecipe


def _build_mobilenet(_width_multiplier: float, pretrained: bool | str) -> TimmBackbone:
    backbone = TimmBackbone(MOBILENET_V3, (8, 16), pretrained)
    if pretrained:
        backbone.freeze_stages(FROZEN_STAGE_COUNT)
    return backbone


BACKBONES = {
    # Trained from scratch, so on three times as many samples. It is fast enough to still finish sooner.
    "plain": BackboneConfig(lambda width, _: PlainBackbone(width), None, 1, TrainingRecipe("muon", 16, 1.5)),
    "mobilenet": BackboneConfig(_build_mobilenet, 64, 2, TrainingRecipe()),
}


def _build_depthwise_residual(channels: int, kernel_size: int) -> ResidualBlock:
    return ResidualBlock(
        Conv(channels, channels, kernel_size, g=channels, act=False), Conv(channels, channels, act=nn.ReLU())
    )


class SortNetBody(nn.Module):
    def __init__(
        self, backbone: TimmBackbone | PlainBackbone, plan: TrainingPlan, neck_channels: int, depth: int
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.lateral = nn.ModuleList(
            Conv(channels, neck_channels, act=False) for channels in backbone.feature_channels
        )
        strides = plan.strides
        # The neck produces stride 32, since a backbone's last stages hold most of its parameters. Long objects need a
        # larger receptive field, so with `half_scale` it comes from a backbone pass on the half-size image.
        self.from_half = (
            Conv(backbone.feature_channels[-1], neck_channels, act=False) if plan.half_scale else None
        )
        self.down = (
            Conv(neck_channels, neck_channels, 3, 2, act=nn.ReLU())
            if 32 in strides and not self.from_half
            else None
        )
        self.mix = nn.ModuleList(
            nn.Sequential(*(_build_depthwise_residual(neck_channels, kernel_size) for _ in range(depth)))
            for kernel_size in (3, 5, 5)[: max(2, len(strides))]
        )
        self._level_count = len(strides)

    def forward(self, images: Tensor) -> list[Tensor]:
        levels = [
            lateral(feature) for lateral, feature in zip(self.lateral, self.backbone(images), strict=True)
        ]
        if self.down:
            levels.append(self.down(levels[-1]))
        if self.from_half:
            levels.append(self.from_half(self.backbone(avg_pool2d(images, 2))[-1]))
        for index in reversed(range(len(levels))):
            if index + 1 < len(levels):
                levels[index] = levels[index] + interpolate(levels[index + 1], scale_factor=2.0)
            levels[index] = self.mix[index](levels[index])
        return levels[: self._level_count]


class DistanceHead(DetectionHead):
    """An anchor-free head: each cell predicts class logits and the log distances to the four box edges."""

    def __init__(self, num_classes: int, strides: Sequence[int], in_channels: int) -> None:
        super().__init__()
        self._strides = strides
        self.outputs = nn.ModuleList()
        for _ in strides:
            output = nn.Conv2d(in_channels, 4 + num_classes, 1)
            nn.init.normal_(output.weight, std=0.01)
            # Bias initialization: boxes four cells wide, and a prior probability of 0.01.
            output.bias = nn.Parameter(torch.tensor([math.log(2)] * 4 + [-math.log(99)] * num_classes))
            self.outputs.append(output)

    def forward(self, features: list[Tensor]) -> DistanceHeadOutputs:
        predictions = flatten_levels(
            [output(feature) for output, feature in zip(self.outputs, features, strict=True)]
        )
        centers, strides = make_anchor_points(features, self._strides)
        return (
            convert_distances_to_xyxy(centers, predictions[..., :4].clamp(max=6).exp() * strides),
            predictions[..., 4:],
            centers,
        )

    def decode_outputs(self, head_outputs: DistanceHeadOutputs) -> tuple[Tensor, Tensor]:
        boxes, logits, _ = head_outputs
        return boxes, logits.sigmoid()

    def compute_loss(
        self, head_outputs: DistanceHeadOutputs, targets: DetectionTargets
    ) -> tuple[dict[str, Tensor], AnchorMatches]:
        boxes, logits, centers = head_outputs
        result = compute_task_aligned_loss(logits, boxes, centers, targets, self._strides)
        return {"class": result.class_loss, "box": BOX_LOSS_WEIGHT * result.box_loss}, result.matches


def build_sortnet(spec: ModelSpec, pretrained: bool | str) -> DetectionNetwork:
    plan = spec.plan
    config = BACKBONES[plan.backbone]
    backbone = config.builder(plan.width, pretrained)
    neck_channels = config.neck_channels or backbone.feature_channels[0]
    body = SortNetBody(backbone, plan, neck_channels, config.neck_depth)
    network = DetectionNetwork(
        body, DistanceHead(len(spec.classes), plan.strides, neck_channels), config.recipe
    )
    network.prune_channels = partial(backbone.prune_channels, plan.width)
    return network
