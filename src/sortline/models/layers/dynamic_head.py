"""DynamicHead (Dai et al. 2021): spatial, scale and task attention."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import hardsigmoid, interpolate, relu

from sortline.models.layers.cbam import apply_global_avg_pool, build_bottleneck
from sortline.models.layers.grid_sampling import make_cell_indices, sample_bilinear


class DeformableConv(nn.Module):
    """A modulated deformable 3×3 convolution as `grid_sample` and a 1×1 convolution, which more runtimes support."""

    def __init__(self, channels: int, stride: int = 1) -> None:
        super().__init__()
        self._stride = stride
        self.conv = nn.Conv2d(9 * channels, channels, 1)

    def forward(self, feature: Tensor, offsets: Tensor, mask: Tensor) -> Tensor:
        """Convolve `feature`. `offsets` holds (dy, dx) per kernel tap, as for torchvision's `deform_conv2d`."""
        batch, _, height, width = mask.shape
        columns, rows = (index * self._stride for index in make_cell_indices(mask))
        taps = torch.tensor(
            [[row, column] for row in (-1.0, 0.0, 1.0) for column in (-1.0, 0.0, 1.0)], device=mask.device
        )
        dy, dx = (offsets[:, axis::2] + taps[:, axis, None, None] for axis in (0, 1))
        values = sample_bilinear(feature, (dx + columns).flatten(1, 2), (dy + rows).flatten(1, 2), "zeros")
        values = values.reshape(batch, feature.shape[1], 9, height, width) * mask[:, None]
        return self.conv(values.flatten(1, 2))


class DynamicRelu(nn.Module):
    """The maximum of two linear functions, whose per-channel coefficients are predicted from the pooled input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self._channels = channels
        self.lines = build_bottleneck(channels, channels // 4, 4 * channels)

    def forward(self, feature: Tensor) -> Tensor:
        coefficients = hardsigmoid(self.lines(apply_global_avg_pool(feature))) - 0.5
        slope, offset, other_slope, other_offset = coefficients.split(self._channels, dim=1)
        return torch.maximum(feature * (2 * slope + 1) + offset, feature * 2 * other_slope + other_offset)


class DynamicHeadBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.offsets = nn.Conv2d(channels, 27, 3, padding=1)
        for parameter in self.offsets.parameters():
            nn.init.zeros_(parameter)
        self.convs = nn.ModuleList(DeformableConv(channels, stride) for stride in (2, 1, 1))
        self.norms = nn.ModuleList(nn.GroupNorm(16, channels) for _ in self.convs)
        self.level_gate = nn.Conv2d(channels, 1, 1)
        self.task = DynamicRelu(channels)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        outputs = []
        for level, feature in enumerate(features):
            offsets_and_mask = self.offsets(feature)
            aligned_features = []
            for conv, norm, source_level in zip(
                self.convs, self.norms, (level - 1, level, level + 1), strict=True
            ):
                if not 0 <= source_level < len(features):
                    continue
                sampling = (
                    interpolate(offsets_and_mask, scale_factor=0.5, mode="bilinear")
                    if source_level > level
                    else offsets_and_mask
                )
                aligned = norm(conv(features[source_level], sampling[:, :18], sampling[:, 18:].sigmoid()))
                aligned = (
                    interpolate(aligned, scale_factor=2.0, mode="bilinear")
                    if source_level > level
                    else aligned
                )
                aligned_features.append(
                    aligned * hardsigmoid(relu(self.level_gate(apply_global_avg_pool(aligned))))
                )
            outputs.append(self.task(torch.stack(aligned_features).mean(dim=0)))
        return outputs
