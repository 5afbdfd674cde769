"""IoU-based box regression losses. The `box_loss` of `task_aligned.py` is CIoU; `AnchorHead` takes either.

- SIoU (Gevorgyan 2022), as in equations 5 to 13 of the walnut paper.
- CIoU: Complete IoU (Zheng et al. 2020).
"""

import torch
from torch import Tensor
from ultralytics.utils.metrics import bbox_iou

EPSILON = 1e-7


def siou_loss(boxes: Tensor, targets: Tensor) -> Tensor:
    """Return the (N,) SIoU losses of paired `xyxy` `boxes` and `targets` of shape (N, 4), in FP32."""
    boxes = boxes.float()
    targets = targets.float()
    size = boxes[:, 2:] - boxes[:, :2]
    target_size = targets[:, 2:] - targets[:, :2]
    offset = (targets[:, :2] + targets[:, 2:] - boxes[:, :2] - boxes[:, 2:]) / 2
    enclosing = torch.maximum(boxes[:, 2:], targets[:, 2:]) - torch.minimum(boxes[:, :2], targets[:, :2])
    # sin 2α, computed without the arcsine, which gives NaN when the centers coincide.
    angle = 2 * (offset[:, 0] * offset[:, 1]).abs() / (offset.square().sum(dim=1) + EPSILON)
    distance = (1 - torch.exp((angle[:, None] - 2) * (offset / (enclosing + EPSILON)).square())).sum(dim=1)
    exponent = -(size - target_size).abs() / (torch.maximum(size, target_size) + EPSILON)
    shape = (1 - torch.exp(exponent)).pow(4).sum(dim=1)
    return 1 - bbox_iou(boxes, targets, xywh=False)[:, 0] + (distance + shape) / 2


def ciou_loss(boxes: Tensor, targets: Tensor) -> Tensor:
    """Return the (N,) CIoU losses of paired `xyxy` `boxes` and `targets` of shape (N, 4)."""
    return 1 - bbox_iou(boxes, targets, xywh=False, CIoU=True)[:, 0]
