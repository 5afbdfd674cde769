"""Triple complementary fusion (the tobacco paper, equations 8 to 13) of a shallow, a middle and a deep map."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import Conv


class Tcf(nn.Module):
    """The deep feature map has half the size of the middle one, and the shallow one `downsample_factor` times it."""

    def __init__(self, in_channels: Sequence[int], out_channels: int, downsample_factor: int) -> None:
        super().__init__()
        shallow, middle, deep = (Conv(channels, out_channels // 2, act=False) for channels in in_channels)
        self.align = nn.ModuleList(
            [
                nn.Sequential(nn.AvgPool2d(downsample_factor), shallow),
                middle,
                nn.Sequential(deep, nn.Upsample(scale_factor=2.0)),
            ]
        )
        self.balance = nn.Parameter(torch.ones(3))
        self.merge = Conv(3 * (out_channels // 2), out_channels)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        aligned = [align(feature) for align, feature in zip(self.align, features, strict=True)]
        weights = [feature.sigmoid() for feature in aligned]
        shallow, middle, deep = (feature * weight for feature, weight in zip(aligned, weights, strict=True))
        # The shallow and deep features contribute most where the middle feature's weight is low.
        fused = aligned[1] + middle + (1 - weights[1]) * (shallow + deep)
        paths = [shallow + fused * weights[0], fused, deep + fused * weights[2]]
        return self.merge(torch.cat([path * self.balance[index] for index, path in enumerate(paths)], dim=1))
