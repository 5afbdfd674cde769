"""The cut-tobacco detector: YOLO11n with MFID, TCF and a DynamicHead."""

from collections.abc import Sequence

from torch import Tensor, nn
from ultralytics.nn.modules import C3k2, Conv, Detect

from sortline.models.backbones.yolo import (
    DOWNSAMPLING_CHANNELS,
    LAYER_INPUT_INDICES,
    OUTPUT_CHANNELS,
    YoloBody,
    build_yolo11_layers,
)
from sortline.models.detectors.yolo import build_yolo11_head
from sortline.models.heads.ultralytics_head import YoloHead, build_yolo_network
from sortline.models.layers.dynamic_head import DynamicHeadBlock
from sortline.models.layers.mfid import Mfid
from sortline.models.layers.tcf import Tcf
from sortline.models.network import DetectionNetwork, ModelSpec

HEAD_CHANNELS = 64


class DynamicTower(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.reduce = nn.ModuleList(Conv(channels, HEAD_CHANNELS) for channels in OUTPUT_CHANNELS)
        self.block = DynamicHeadBlock(HEAD_CHANNELS)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        return self.block([reduce(feature) for reduce, feature in zip(self.reduce, features, strict=True)])


def _build_dynamic_head(num_classes: int) -> YoloHead:
    """Build a head in which `DynamicTower` replaces the standard convolutions, except the last 1×1 layers."""
    detect = Detect(num_classes, ch=[HEAD_CHANNELS] * len(OUTPUT_CHANNELS))
    detect.cv2, detect.cv3 = (
        nn.ModuleList(nn.Sequential(nn.Conv2d(HEAD_CHANNELS, out_channels, 1)) for _ in OUTPUT_CHANNELS)
        for out_channels in (4 * detect.reg_max, num_classes)
    )
    return YoloHead(detect, DynamicTower())


def build_tobacco_yolo(spec: ModelSpec, _pretrained: bool | str) -> DetectionNetwork:
    layers = build_yolo11_layers()
    input_indices = LAYER_INPUT_INDICES
    if spec.switches["mfid"]:
        layers |= {index: Mfid(*channels) for index, channels in DOWNSAMPLING_CHANNELS.items()}
    if spec.switches["tcf"]:
        # The coarsest level has no deeper neighbor, so it keeps its concatenation.
        input_indices = LAYER_INPUT_INDICES | {12: (4, 6, 10), 15: (2, 4, 13), 18: (17, 13, 10)}
        layers |= {11: nn.Identity(), 12: Tcf((128, 128, 256), 128, downsample_factor=2), 13: C3k2(128, 128)}
        layers |= {14: nn.Identity(), 15: Tcf((64, 128, 128), 64, downsample_factor=2), 16: C3k2(64, 64)}
        layers |= {18: Tcf((64, 128, 256), 128, downsample_factor=1), 19: C3k2(128, 128)}
    head = (
        _build_dynamic_head(len(spec.classes)) if spec.switches["dynamic_head"] else build_yolo11_head(spec)
    )
    return build_yolo_network(YoloBody(layers, input_indices=input_indices), head)
