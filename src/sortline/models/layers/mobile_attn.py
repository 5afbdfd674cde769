"""MobileAttn (MoLi-Net): channel attention from a few learned tokens that encode the global context."""

import torch
from torch import Tensor, nn


class MobileAttn(nn.Module):
    def __init__(self, channels: int, token_dim: int = 64, token_count: int = 4) -> None:
        super().__init__()
        self.describe = nn.Linear(channels, token_dim)
        self.tokens = nn.Parameter(torch.randn(token_count, token_dim))
        self.mlp = nn.Sequential(nn.Linear(token_dim, token_dim), nn.LayerNorm(token_dim), nn.ReLU())
        self.expand = nn.Linear(token_dim, channels)

    def forward(self, feature: Tensor) -> Tensor:
        tokens = self.mlp(self.describe(feature.mean(dim=(2, 3)))[:, None] + self.tokens)
        # The paper broadcasts the mean token over the feature map before the 1×1 convolution, which is equivalent.
        return feature * self.expand(tokens.mean(dim=1)).sigmoid()[..., None, None]
