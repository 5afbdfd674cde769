"""YOLOv4's spatial pyramid pooling, and WT-YOLOM's SPPF, which doubles the channels that YOLOv5's halves."""

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d
from ultralytics.nn.modules import Conv


class PyramidPooling(nn.Module):
    """Concatenates the input with its max pools of size 5, 9 and 13, computed faster as three chained 5×5 pools."""

    def forward(self, feature: Tensor) -> Tensor:
        levels = [feature]
        for _ in range(3):
            levels.append(max_pool2d(levels[-1], 5, stride=1, padding=2))
        return torch.cat(levels, dim=1)


def build_wide_sppf(in_channels: int, out_channels: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(
        Conv(in_channels, 2 * in_channels, act=activation),
        PyramidPooling(),
        Conv(8 * in_channels, out_channels, act=activation),
    )
