"""DySample (Liu et al. 2023): 2× upsampling at sampling positions predicted from the input."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle

from sortline.models.layers.grid_sampling import make_cell_indices, sample_bilinear

GROUP_COUNT = 4


class DySample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.offset = nn.Conv2d(channels, 8 * GROUP_COUNT, 1)
        self.scope = nn.Conv2d(channels, 8 * GROUP_COUNT, 1, bias=False)
        # Initialized to bilinear upsampling.
        nn.init.normal_(self.offset.weight, std=0.001)
        nn.init.zeros_(self.scope.weight)
        self.offset.bias = nn.Parameter(torch.zeros(8 * GROUP_COUNT))

    def forward(self, feature: Tensor) -> Tensor:
        batch, channels, rows, columns = feature.shape
        offsets = pixel_shuffle(self.offset(feature) * self.scope(feature).sigmoid() * 0.5, 2)
        offsets = offsets.reshape(-1, 2, 2 * rows, 2 * columns)
        x, y = ((index + 0.5) / 2 - 0.5 for index in make_cell_indices(offsets))
        groups = feature.reshape(-1, channels // GROUP_COUNT, rows, columns)
        upsampled = sample_bilinear(groups, x + offsets[:, 0], y + offsets[:, 1], "border")
        return upsampled.reshape(batch, channels, 2 * rows, 2 * columns)
