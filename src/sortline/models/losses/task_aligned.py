"""Task-aligned assignment (TOOD, Feng et al. 2021), with soft class targets and a CIoU box loss."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from ultralytics.utils.tal import TaskAlignedAssigner

from sortline.models.losses.iou import ciou_loss
from sortline.models.network import AnchorMatches, DetectionTargets, is_outside_ignored_boxes

BOX_LOSS_WEIGHT = 5.0
AXIS_BAND_FRACTION = 0.1  # of the box's diagonal
MAX_OBJECT_CELLS = 14  # a longer object is assigned to a coarser level, whose receptive field covers it


class TaskAlignedLossResult(NamedTuple):
    class_loss: Tensor
    box_loss: Tensor
    matches: AnchorMatches
    target_xyxy: Tensor  # (positives, 4) the box that each positive anchor point should predict


class AxisAwareAssigner(TaskAlignedAssigner):
    """Assigns an oriented object only to anchor points near its axis, so crossing objects get different points."""

    def __init__(self, angle: Tensor, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._angle_radians = torch.deg2rad(angle)[..., None]

    def select_candidates_in_gts(self, centers: Tensor, xyxy: Tensor, *rest: Any) -> Tensor:
        inside: Tensor = super().select_candidates_in_gts(centers, xyxy, *rest)
        box_centers = (xyxy[..., :2] + xyxy[..., 2:]) / 2
        size = xyxy[..., 2:] - xyxy[..., :2]
        # Twice a cell's center is an odd multiple of its stride, so its lowest set bit is the stride.
        doubled = (2 * centers[:, 0]).long()
        strides = doubled & -doubled
        inside = inside & (
            (size.amax(dim=2, keepdim=True) <= MAX_OBJECT_CELLS * strides) | (strides == strides.max())
        )
        dx = centers[:, 0] - box_centers[..., :1]
        dy = centers[:, 1] - box_centers[..., 1:]
        axis_distance = (dx * self._angle_radians.sin() + dy * self._angle_radians.cos()).abs()
        max_distance = (AXIS_BAND_FRACTION * size.norm(dim=2, keepdim=True)).clamp(min=0.75 * self.stride[0])
        return inside & ~(axis_distance > max_distance)


def compute_task_aligned_loss(
    logits: Tensor,
    boxes: Tensor,
    centers: Tensor,
    targets: DetectionTargets,
    strides: Sequence[int],
    top_k: int = 10,
) -> TaskAlignedLossResult:
    """Assign `targets` to anchor points, and compute the classification and box losses.

    Args:
        logits: Class logits of shape (batch, points, classes).
        boxes: Predicted `xyxy` boxes of shape (batch, points, 4), in pixels.
        centers: Anchor points of shape (points, 2), in pixels.
        targets: The padded ground truth.
        strides: Stride of each feature level, finest first.
        top_k: Number of positive anchor points to select per object.
    """
    assigner = AxisAwareAssigner(
        targets.angle, top_k, logits.shape[2], alpha=0.5, beta=6.0, stride=list(strides)
    )
    valid_mask = targets.valid_mask[..., None].float()
    _, target_boxes, target_scores, positive_mask, matched_indices = assigner(
        logits.detach().sigmoid(),
        boxes.detach(),
        centers,
        targets.class_id[..., None],
        targets.xyxy * valid_mask,
        valid_mask,
    )
    positive_mask = positive_mask.bool()
    normalizer = target_scores.sum().clamp(min=1)
    loss_mask = (positive_mask | is_outside_ignored_boxes(centers, targets))[..., None]
    class_loss = (
        binary_cross_entropy_with_logits(logits, target_scores, reduction="none") * loss_mask
    ).sum() / normalizer
    weight = target_scores.sum(dim=-1)[positive_mask] / normalizer
    weight = weight.sum() * _balance_weights(weight, positive_mask, matched_indices, targets, logits.shape[2])
    box_loss = (ciou_loss(boxes[positive_mask], target_boxes[positive_mask]) * weight).sum()
    return TaskAlignedLossResult(
        class_loss,
        box_loss,
        AnchorMatches(positive_mask, matched_indices, weight),
        target_boxes[positive_mask],
    )


def _balance_weights(
    weight: Tensor,
    positive_mask: Tensor,
    matched_indices: Tensor,
    targets: DetectionTargets,
    num_classes: int,
) -> Tensor:
    """Return (positives,) weights that sum to 1: equal per object within a class, and higher for rare classes."""
    object_index = positive_mask.nonzero()[:, 0] * targets.class_id.shape[1] + matched_indices[positive_mask]
    fractions = weight / _compute_group_sums(object_index, weight, targets.class_id.numel()).clamp(min=1e-9)
    class_id = targets.class_id.flatten()[object_index]
    fractions = fractions / _compute_group_sums(class_id, fractions, num_classes).clamp(min=1).sqrt()
    return fractions / fractions.sum().clamp(min=1e-9)


def _compute_group_sums(group_indices: Tensor, values: Tensor, group_count: int) -> Tensor:
    """Return the sum of each value's group. `bincount` is not used, because it is nondeterministic on CUDA."""
    return values.new_zeros(group_count).index_add(0, group_indices, values)[group_indices]
