"""Bilinear sampling of feature maps, for DySample and deformable convolution."""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample


def make_cell_indices(feature: Tensor) -> tuple[Tensor, Tensor]:
    """Return the column indices (width,) and row indices (height, 1) of the NCHW `feature`."""
    rows, columns = (
        torch.arange(size, device=feature.device, dtype=torch.float32) for size in feature.shape[2:]
    )
    return columns, rows[:, None]


def sample_bilinear(feature: Tensor, columns: Tensor, rows: Tensor, padding_mode: str) -> Tensor:
    """Sample `feature` at `columns` and `rows` of shape (batch, height, width). Integers are cell centers."""
    grid = torch.stack(
        [(2 * columns + 1) / feature.shape[3] - 1, (2 * rows + 1) / feature.shape[2] - 1], dim=-1
    )
    return grid_sample(feature, grid.to(feature.dtype), padding_mode=padding_mode, align_corners=False)
