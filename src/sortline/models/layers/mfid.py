"""Multi-frequency interactive downsampling (the tobacco paper, equations 4 to 7)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d
from ultralytics.nn.modules import Conv

from sortline.models.layers.cbam import apply_global_avg_pool, build_bottleneck
from sortline.models.layers.separable_conv import build_separable_conv


def compute_haar_transform(feature: Tensor) -> tuple[Tensor, Tensor]:
    """Return the Haar wavelet's low-frequency band and its three concatenated high bands, at half resolution."""
    a, b, c, d = (feature[:, :, row::2, column::2] for row in (0, 1) for column in (0, 1))
    return (a + b + c + d) / 2, torch.cat([a + b - c - d, a - b + c - d, a - b - c + d], dim=1) / 2


class Mfid(nn.Module):
    """The output channels are 1/2 strided convolution, 1/4 low-frequency band and 1/4 gated high-frequency bands."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        quarter = out_channels // 4
        self.strided = build_separable_conv(in_channels, 2 * quarter, stride=2)
        self.low = Conv(in_channels, quarter)
        self.high = Conv(3 * in_channels, quarter)
        self.detail = Conv(quarter + in_channels, quarter)
        self.gate = build_bottleneck(quarter, quarter // 4, quarter)

    def forward(self, feature: Tensor) -> Tensor:
        low, high = compute_haar_transform(feature)
        low = self.low(low)
        detail = self.detail(torch.cat([self.high(high), max_pool2d(feature, 2)], dim=1))
        return torch.cat(
            [self.strided(feature), low, detail * self.gate(apply_global_avg_pool(low)).sigmoid()], dim=1
        )
