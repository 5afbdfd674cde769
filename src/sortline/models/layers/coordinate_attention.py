"""Coordinate attention (Hou et al. 2021): one gate for each row and one for each column."""

import torch
from torch import Tensor, nn


class CoordinateAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden_channels = max(8, channels // 32)
        self.shared = nn.Sequential(
            nn.Conv2d(channels, hidden_channels, 1), nn.BatchNorm2d(hidden_channels), nn.Hardswish()
        )
        self.rows = nn.Conv2d(hidden_channels, channels, 1)
        self.columns = nn.Conv2d(hidden_channels, channels, 1)

    def forward(self, feature: Tensor) -> Tensor:
        height = feature.shape[2]
        mixed = self.shared(torch.cat([feature.mean(dim=3), feature.mean(dim=2)], dim=2)[..., None])
        rows = self.rows(mixed[:, :, :height])
        columns = self.columns(mixed[:, :, height:])
        return feature * rows.sigmoid() * columns.sigmoid().transpose(2, 3)
