"""WT-YOLOM, for walnuts, and its base: YOLOv4 on MobileNetV3 with a depthwise PANet."""

from collections.abc import Callable

import torch
from timm.layers import EcaModule, SEModule
from torch import Tensor, nn
from torch.nn.functional import interpolate
from ultralytics.nn.modules import Conv

from sortline.models.backbones.timm_backbone import TimmBackbone
from sortline.models.heads.anchor import AnchorHead
from sortline.models.hub import MOBILENET_V3
from sortline.models.layers.cbam import Cbam
from sortline.models.layers.coordinate_attention import CoordinateAttention
from sortline.models.layers.pyramid_pooling import PyramidPooling, build_wide_sppf
from sortline.models.layers.separable_conv import build_separable_conv
from sortline.models.losses.iou import ciou_loss, siou_loss
from sortline.models.network import DetectionNetwork, ModelSpec

STRIDES = (8, 16, 32)
NECK_CHANNELS = (128, 256, 512)
BACKBONE_CHANNELS = (40, 112, 160)
COCO_ANCHORS = (
    (12, 16),
    (19, 36),
    (40, 28),
    (36, 75),
    (76, 55),
    (72, 146),
    (142, 110),
    (192, 243),
    (459, 401),
)
ATTENTION_LAYERS: dict[str, Callable[[int], nn.Module]] = {
    "none": nn.Identity,
    "eca": EcaModule,
    "se": lambda channels: SEModule(channels, rd_ratio=0.25),
    "cbam": Cbam,
    "ca": CoordinateAttention,
}
RELU6 = nn.ReLU6()


def _build_conv_stack(in_channels: int, out_channels: int, pair_count: int) -> nn.Sequential:
    """Build YOLOv4's stack of three or five convolutions, which alternately halve and double the channels."""
    layers = [Conv(in_channels, out_channels, act=RELU6)]
    for _ in range(pair_count):
        layers += [
            build_separable_conv(out_channels, 2 * out_channels, activation=RELU6),
            Conv(2 * out_channels, out_channels, act=RELU6),
        ]
    return nn.Sequential(*layers)


class WtYolomBody(nn.Module):
    def __init__(self, attention: str, sppf: bool, pretrained: bool | str) -> None:
        super().__init__()
        self.backbone = TimmBackbone(MOBILENET_V3, STRIDES, pretrained)
        stages = self.backbone.layers.blocks
        stages[-1] = nn.Identity()  # the classifier's 1×1 to 960 channels
        for block in (block for stage in stages[:-1] for block in stage):
            if attention not in ("none", "se") and not isinstance(block.se, nn.Identity):
                block.se = ATTENTION_LAYERS[attention](block.conv_dw.out_channels)
        self.attention = nn.ModuleList(
            ATTENTION_LAYERS[attention](channels) for channels in BACKBONE_CHANNELS
        )
        spp = (
            None
            if sppf
            else nn.Sequential(
                _build_conv_stack(160, 512, 1), PyramidPooling(), _build_conv_stack(2048, 512, 1)
            )
        )
        self.pooling = spp or build_wide_sppf(160, 512, RELU6)
        self.lateral = nn.ModuleList(
            Conv(in_channels, channels, act=RELU6)
            for in_channels, channels in zip(BACKBONE_CHANNELS, NECK_CHANNELS[:2], strict=False)
        )
        self.narrow = nn.ModuleList(Conv(2 * channels, channels, act=RELU6) for channels in NECK_CHANNELS[:2])
        self.top_down = nn.ModuleList(
            _build_conv_stack(2 * channels, channels, 2) for channels in NECK_CHANNELS[:2]
        )
        self.shrink = nn.ModuleList(
            build_separable_conv(channels, 2 * channels, 2, RELU6) for channels in NECK_CHANNELS[:2]
        )
        self.bottom_up = nn.ModuleList(
            _build_conv_stack(2 * channels, channels, 2) for channels in NECK_CHANNELS[1:]
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        levels = [
            attend(feature) for attend, feature in zip(self.attention, self.backbone(images), strict=True)
        ]
        levels[2] = self.pooling(levels[2])
        for level in (1, 0):
            upsampled = interpolate(self.narrow[level](levels[level + 1]), scale_factor=2.0)
            levels[level] = self.top_down[level](
                torch.cat([self.lateral[level](levels[level]), upsampled], dim=1)
            )
        for level in (0, 1):
            levels[level + 1] = self.bottom_up[level](
                torch.cat([self.shrink[level](levels[level]), levels[level + 1]], dim=1)
            )
        return levels


def build_wt_yolom(spec: ModelSpec, pretrained: bool | str) -> DetectionNetwork:
    switches = spec.switches
    head = AnchorHead(
        [
            (build_separable_conv(channels, 2 * channels, activation=RELU6), 2 * channels)
            for channels in NECK_CHANNELS
        ],
        STRIDES,
        spec.plan.anchors if switches["kmeans"] else COCO_ANCHORS,
        len(spec.classes),
        siou_loss if switches["siou"] else ciou_loss,
    )
    return DetectionNetwork(WtYolomBody(str(switches["attention"]), bool(switches["sppf"]), pretrained), head)
