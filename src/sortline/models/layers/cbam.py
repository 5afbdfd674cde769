"""The channel and spatial attention of CBAM (Woo et al. 2018), which LightAttn reuses."""

import torch
from torch import Tensor, nn


def build_bottleneck(
    in_channels: int, hidden_channels: int, out_channels: int, bias: bool = True
) -> nn.Sequential:
    """Build an MLP for pooled features: 1×1 convolution, ReLU, 1×1 convolution."""
    return nn.Sequential(
        nn.Conv2d(in_channels, hidden_channels, 1, bias=bias),
        nn.ReLU(),
        nn.Conv2d(hidden_channels, out_channels, 1, bias=bias),
    )


def apply_global_avg_pool(feature: Tensor) -> Tensor:
    return feature.mean(dim=(2, 3), keepdim=True)


class SpatialGate(nn.Module):
    """Spatial attention: weights of shape (batch, 1, height, width) from the channel-wise mean and maximum."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(2, 1, 7, padding=3, bias=False)

    def forward(self, feature: Tensor) -> Tensor:
        return self.conv(
            torch.cat([feature.mean(dim=1, keepdim=True), feature.amax(dim=1, keepdim=True)], dim=1)
        ).sigmoid()


class Cbam(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = build_bottleneck(channels, channels // 4, channels, bias=False)
        self.places = SpatialGate()

    def forward(self, feature: Tensor) -> Tensor:
        max_pooled = feature.amax(dim=(2, 3), keepdim=True)
        feature = (
            feature * (self.channels(apply_global_avg_pool(feature)) + self.channels(max_pooled)).sigmoid()
        )
        return feature * self.places(feature)
