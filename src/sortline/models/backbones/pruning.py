"""Channel pruning of a pretrained MobileNet, calibrated on one line's images.

Images of one belt vary far less than ImageNet, so a few of a block's hidden channels predict most of the
others. Channels are selected greedily, and the block's last layer is refitted to them by least squares (He et
al. 2017). The refit also replaces squeeze-and-excitation, which would make an object's score depend on the
rest of the frame.
"""

from typing import Any

import torch
from timm.layers import make_divisible
from torch import Tensor, nn

RIDGE_FRACTION = 0.01  # ridge regularization, as a fraction of the mean channel variance


def compute_pruned_channel_count(block: Any, width_multiplier: float) -> int:
    return int(make_divisible(block.conv_dw.out_channels * width_multiplier, 8))


def slice_channels(block: Any, keep_indices: Tensor) -> None:
    for layer in (block.conv_pw, block.bn1, block.conv_dw, block.bn2):
        for tensor in (*layer.parameters(), *layer.buffers()):
            tensor.data = tensor.data[keep_indices] if tensor.ndim else tensor.data
    block.conv_pwl.weight.data = block.conv_pwl.weight.data[:, keep_indices]
    block.conv_dw.groups = len(keep_indices)
    block.se = nn.Identity()


@torch.no_grad()
def prune_and_refit_block(block: Any, width_multiplier: float, inputs: Tensor, outputs: Tensor) -> None:
    """Prune `block`, so that its output for the feature map `inputs` is as close as possible to `outputs`."""
    hidden = _flatten_spatial(block.bn2(block.conv_dw(block.bn1(block.conv_pw(inputs)))))
    target = _flatten_spatial(outputs - inputs if block.has_skip else outputs)
    centered = hidden - hidden.mean(dim=0)
    covariance = (centered.T @ centered).double()
    cross_covariance = (centered.T @ target).double()
    covariance += RIDGE_FRACTION * covariance.diagonal().mean() * torch.eye(len(covariance))
    keep_indices = _select_channels(
        covariance, cross_covariance, compute_pruned_channel_count(block, width_multiplier)
    )
    weights = torch.linalg.solve(
        covariance[keep_indices][:, keep_indices], cross_covariance[keep_indices]
    ).float()
    # Scale the weights to their original magnitude, for which the learning rate is tuned. Batch norm undoes this.
    old_magnitude = block.conv_pwl.weight.square().mean().sqrt()
    scale = old_magnitude / weights.square().mean(dim=0).sqrt().clamp(min=1e-8)
    slice_channels(block, keep_indices)
    block.conv_pwl.weight.copy_((weights * scale).T[..., None, None])
    variance, mean = torch.var_mean(hidden[:, keep_indices] @ (weights * scale), dim=0)
    block.bn3.running_mean.copy_(mean)
    block.bn3.running_var.copy_(variance)
    block.bn3.weight.copy_((variance + block.bn3.eps).sqrt() / scale)
    block.bn3.bias.copy_(target.mean(dim=0))


def _flatten_spatial(feature: Tensor) -> Tensor:
    return feature.permute(0, 2, 3, 1).flatten(0, 2)


def _select_channels(covariance: Tensor, cross_covariance: Tensor, channel_count: int) -> Tensor:
    """Return sorted channel indices by greedy forward selection: each explains the most residual variance."""
    covariance = covariance.clone()
    cross_covariance = cross_covariance.clone()
    selected_indices: list[int] = []
    for _ in range(channel_count):
        gain = cross_covariance.square().sum(dim=1) / covariance.diagonal().clamp(min=1e-12)
        gain[selected_indices] = -1
        best = int(gain.argmax())
        selected_indices.append(best)
        coefficients = covariance[best] / covariance[best, best].clamp(min=1e-12)
        cross_covariance.addr_(coefficients, cross_covariance[best].clone(), alpha=-1)
        covariance.addr_(coefficients, covariance[best].clone(), alpha=-1)
    return torch.tensor(sorted(selected_indices))
