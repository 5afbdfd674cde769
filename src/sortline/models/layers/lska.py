"""Large separable kernel attention (Lau et al. 2024), with an 11×11 receptive field."""

import torch
from torch import Tensor, nn


class Lska(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(channels, channels, (1, 3), padding=(0, 1), groups=channels),
            nn.Conv2d(channels, channels, (3, 1), padding=(1, 0), groups=channels),
            nn.Conv2d(channels, channels, (1, 5), padding=(0, 4), dilation=2, groups=channels),
            nn.Conv2d(channels, channels, (5, 1), padding=(4, 0), dilation=2, groups=channels),
            nn.Conv2d(channels, channels, 1),
        )
        # Initialize the attention near 1, to preserve the output of a pretrained network.
        self.layers[-1].bias = nn.Parameter(torch.ones(channels))

    def forward(self, feature: Tensor) -> Tensor:
        return feature * self.layers(feature)
