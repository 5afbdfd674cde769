"""An orientation head that predicts each object's axis, for any detector whose labels have angles.

An axis is the vector (cos 2θ, sin 2θ), which is continuous and equal for θ and θ + 180°. The vector is short
where the angle is ambiguous, as on a round object.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from ultralytics.nn.modules import Conv

from sortline.models.network import AnchorMatches, DetectionTargets, flatten_levels

HIDDEN_CHANNELS = 32
AXIS_LOSS_WEIGHT = 1.0
CHARBONNIER_EPSILON = 0.02


class AxisHead(nn.Module):
    def __init__(self, in_channels: Sequence[int]) -> None:
        super().__init__()
        self.towers = nn.ModuleList(
            nn.Sequential(
                Conv(channels, HIDDEN_CHANNELS, act=nn.ReLU()),
                Conv(HIDDEN_CHANNELS, HIDDEN_CHANNELS, 3, act=nn.ReLU()),
                nn.Conv2d(HIDDEN_CHANNELS, 2, 1),
            )
            for channels in in_channels
        )

    def forward(self, features: Sequence[Tensor], anchors_per_cell: int) -> Tensor:
        """Return axes of shape (batch, points, 2). All anchors of a cell have the same axis."""
        axes = flatten_levels([tower(feature) for tower, feature in zip(self.towers, features, strict=True)])
        return axes[:, :, None].expand(-1, -1, anchors_per_cell, -1).flatten(1, 2)

    def compute_loss(self, axes: Tensor, matches: AnchorMatches, targets: DetectionTargets) -> Tensor:
        double_angles = 2 * torch.deg2rad(
            targets.angle.gather(1, matches.matched_indices)[matches.positive_mask]
        )
        has_angle = double_angles.isfinite()
        target_axes = torch.stack([double_angles.cos(), double_angles.sin()], dim=1)[has_angle]
        distance = (
            (axes[matches.positive_mask][has_angle] - target_axes).square().sum(dim=1)
            + CHARBONNIER_EPSILON**2
        ).sqrt()
        return AXIS_LOSS_WEIGHT * (distance * matches.loss_weights[has_angle]).sum()
