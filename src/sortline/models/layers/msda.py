"""Multi-scale dilated attention (DilateFormer, Jiao et al. 2023): 3×3 local attention with a dilation per head."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

DILATIONS = (1, 2, 3)


class Msda(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        # With this head dimension, the model has the size that the cocoon paper reports.
        self._head_dim = channels // 8
        inner_channels = self._head_dim * len(DILATIONS)
        self.qkv = nn.Conv2d(channels, 3 * inner_channels, 1)
        self.project = nn.Conv2d(inner_channels, channels, 1)

    def forward(self, feature: Tensor) -> Tensor:
        parts = self.qkv(feature).split(self._head_dim, dim=1)
        heads = []
        for head, dilation in enumerate(DILATIONS):
            query, key, value = parts[3 * head : 3 * head + 3]
            products = query[:, None] * _gather_neighbors(key, dilation)
            logits = products.sum(dim=2, keepdim=True) * self._head_dim**-0.5
            heads.append((logits.softmax(dim=1) * _gather_neighbors(value, dilation)).sum(dim=1))
        return feature + self.project(torch.cat(heads, dim=1))


def _gather_neighbors(feature: Tensor, dilation: int) -> Tensor:
    """Return zero-padded 3×3 neighborhoods (batch, 9, channels, height, width). Slices export better than `unfold`."""
    padded = pad(feature, [dilation] * 4)
    shifts = [slice(0, -2 * dilation), slice(dilation, -dilation), slice(2 * dilation, None)]
    return torch.stack([padded[:, :, rows, columns] for rows in shifts for columns in shifts], dim=1)
