"""The 23-layer backbone and neck of YOLO11, YOLO26 and YOLOv10, with Ultralytics' layer indices."""

from collections.abc import Mapping

from torch import Tensor, nn
from ultralytics.nn.modules import C2PSA, PSA, SPPF, C2f, C2fCIB, C3k2, Concat, Conv, SCDown

STRIDES = (8, 16, 32)
OUTPUT_CHANNELS = (64, 128, 256)
OUTPUT_LAYER_INDICES = (16, 19, 22)
# Layers whose input is not just the previous layer's output.
LAYER_INPUT_INDICES: dict[int, tuple[int, ...]] = {12: (11, 6), 15: (14, 4), 18: (17, 13), 21: (20, 10)}
DOWNSAMPLING_CHANNELS = {1: (16, 32), 3: (64, 64), 5: (128, 128), 7: (128, 256), 17: (64, 64), 20: (128, 128)}

type LayersByIndex = dict[int, nn.Module]


class YoloBody(nn.Module):
    """Variants replace `layers` or insert blocks `after` them, so the other layers keep their state dict keys."""

    def __init__(
        self,
        layers: LayersByIndex,
        after: LayersByIndex | None = None,
        input_indices: Mapping[int, tuple[int, ...]] = LAYER_INPUT_INDICES,
    ) -> None:
        super().__init__()
        self.model = nn.ModuleList(layers[index] for index in range(len(layers)))
        self.after = nn.ModuleDict({str(index): block for index, block in (after or {}).items()})
        self._input_indices = input_indices

    def forward(self, feature: Tensor) -> list[Tensor]:
        saved_outputs: dict[int, Tensor] = {}
        save_indices = {
            *OUTPUT_LAYER_INDICES,
            *(index for sources in self._input_indices.values() for index in sources),
        }
        for index, layer in enumerate(self.model):
            feature = layer(
                [saved_outputs[source] for source in self._input_indices[index]]
                if index in self._input_indices
                else feature
            )
            if str(index) in self.after:
                feature = self.after[str(index)](feature)
            if index in save_indices:
                saved_outputs[index] = feature
        return [saved_outputs[index] for index in OUTPUT_LAYER_INDICES]


def _build_common_layers() -> LayersByIndex:
    upsampling = {index: nn.Upsample(scale_factor=2.0) for index in (11, 14)}
    return {0: Conv(3, 16, 3, 2), **upsampling, **{index: Concat() for index in LAYER_INPUT_INDICES}}


def build_yolo11_layers() -> LayersByIndex:
    return _build_common_layers() | {
        **{index: Conv(*channels, 3, 2) for index, channels in DOWNSAMPLING_CHANNELS.items()},
        2: C3k2(32, 64, e=0.25),
        4: C3k2(64, 128, e=0.25),
        6: C3k2(128, 128, c3k=True),
        8: C3k2(256, 256, c3k=True),
        9: _build_legacy_sppf(),
        10: C2PSA(256, 256),
        13: C3k2(384, 128),
        16: C3k2(256, 64),
        19: C3k2(192, 128),
        22: C3k2(384, 256, c3k=True),
    }


def build_yolo26_layers() -> LayersByIndex:
    return build_yolo11_layers() | {
        9: SPPF(256, 256, shortcut=True),
        13: C3k2(384, 128, c3k=True),
        16: C3k2(256, 64, c3k=True),
        19: C3k2(192, 128, c3k=True),
        22: C3k2(384, 256, c3k=True, attn=True),
    }


def build_yolov10_layers() -> LayersByIndex:
    return _build_common_layers() | {
        1: Conv(16, 32, 3, 2),
        2: C2f(32, 32, 1, shortcut=True),
        3: Conv(32, 64, 3, 2),
        4: C2f(64, 64, 2, shortcut=True),
        5: SCDown(64, 128, 3, 2),
        6: C2f(128, 128, 2, shortcut=True),
        7: SCDown(128, 256, 3, 2),
        8: C2f(256, 256, 1, shortcut=True),
        9: _build_legacy_sppf(),
        10: PSA(256, 256),
        13: C2f(384, 128),
        16: C2f(192, 64),
        17: Conv(64, 64, 3, 2),
        19: C2f(192, 128),
        20: SCDown(128, 128, 3, 2),
        22: C2fCIB(384, 256, 1, shortcut=True, lk=True),
    }


def _build_legacy_sppf() -> nn.Module:
    """Build SPPF as it was before YOLO26, with an activation after its first convolution."""
    block = SPPF(256, 256)
    block.cv1.act = nn.SiLU()
    return block
