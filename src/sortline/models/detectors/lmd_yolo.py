"""LMD-YOLO, for cocoons: YOLOv10n with C2f-LSKA, DySample and MSDA. It needs no NMS."""

import torch
from torch import Tensor
from ultralytics.nn.modules import C2f, v10Detect

from sortline.models.backbones.yolo import (
    OUTPUT_CHANNELS,
    OUTPUT_LAYER_INDICES,
    YoloBody,
    build_yolov10_layers,
)
from sortline.models.heads.ultralytics_head import YoloHead, build_yolo_network
from sortline.models.layers.dysample import DySample
from sortline.models.layers.lska import Lska
from sortline.models.layers.msda import Msda
from sortline.models.network import DetectionNetwork, ModelSpec


class C2fLska(C2f):
    """A C2f block that applies LSKA to the concatenated branches before the last convolution."""

    def __init__(self, channels: int, depth: int) -> None:
        super().__init__(channels, channels, depth, shortcut=True)
        self.lska = Lska((2 + depth) * self.c)

    def forward(self, feature: Tensor) -> Tensor:
        branches = list(self.cv1(feature).chunk(2, dim=1))
        for bottleneck in self.m:
            branches.append(bottleneck(branches[-1]))
        return self.cv2(self.lska(torch.cat(branches, dim=1)))


def build_lmd_yolo(spec: ModelSpec, _pretrained: bool | str) -> DetectionNetwork:
    layers = build_yolov10_layers()
    if spec.switches["lska"]:
        layers |= {4: C2fLska(64, 2), 6: C2fLska(128, 2), 8: C2fLska(256, 1)}
    if spec.switches["dysample"]:
        layers |= {11: DySample(256), 14: DySample(128)}
    after = {
        index: Msda(channels)
        for index, channels in zip(OUTPUT_LAYER_INDICES, OUTPUT_CHANNELS, strict=True)
        if spec.switches["msda"]
    }
    return build_yolo_network(
        YoloBody(layers, dict(after)), YoloHead(v10Detect(len(spec.classes), OUTPUT_CHANNELS))
    )
