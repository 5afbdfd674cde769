"""YOLOv4's anchor-based head: box offsets, objectness and class logits for each anchor of each cell."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot
from torchvision.ops import box_iou

from sortline.models.network import (
    AnchorMatches,
    DetectionHead,
    DetectionTargets,
    convert_distances_to_xyxy,
    flatten_levels,
    is_outside_ignored_boxes,
    make_anchor_points,
)

# YOLOv4's defaults.
MATCH_IOU_THRESHOLD = 0.213
IGNORE_IOU_THRESHOLD = 0.7
SCALE_XY = 1.1
BOX_LOSS_WEIGHT = 3.0

# Boxes; objectness and class logits; and each anchor's center, stride and size.
type AnchorHeadOutputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


class AnchorHead(DetectionHead):
    anchors: Tensor

    def __init__(
        self,
        towers: Sequence[tuple[nn.Module, int]],
        strides: Sequence[int],
        anchors: Sequence[Sequence[float]],
        num_classes: int,
        box_loss: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        """`towers` holds (module, output channels) per level. `anchors`, smallest first, are split evenly by level."""
        super().__init__()
        self._strides = strides
        self._box_loss_function = box_loss
        self._outputs_per_anchor = 5 + num_classes
        self.register_buffer("anchors", torch.tensor(anchors, dtype=torch.float32).view(len(strides), -1, 2))
        self.anchors_per_cell = len(self.anchors[0])
        self.outputs = nn.ModuleList()
        for tower, channels in towers:
            output = nn.Conv2d(channels, self.anchors_per_cell * self._outputs_per_anchor, 1)
            nn.init.normal_(output.weight, std=0.01)
            output.bias = nn.Parameter(
                torch.tensor([0.0] * 4 + [-math.log(99)] + [0.0] * num_classes).repeat(self.anchors_per_cell)
            )
            self.outputs.append(nn.Sequential(tower, output))

    def forward(self, features: list[Tensor]) -> AnchorHeadOutputs:
        predictions = flatten_levels(
            [output(feature) for output, feature in zip(self.outputs, features, strict=True)]
        )
        predictions = predictions.reshape(predictions.shape[0], -1, self._outputs_per_anchor)
        centers, strides = (
            per_cell[:, None].expand(-1, self.anchors_per_cell, -1).flatten(0, 1)
            for per_cell in make_anchor_points(features, self._strides)
        )
        anchors = torch.cat(
            [
                level_anchors.repeat(feature.shape[2] * feature.shape[3], 1)
                for level_anchors, feature in zip(self.anchors, features, strict=True)
            ]
        )
        box_centers = centers + (predictions[..., :2].sigmoid() - 0.5) * SCALE_XY * strides
        half_size = anchors * predictions[..., 2:4].clamp(max=4).exp() / 2
        return (
            convert_distances_to_xyxy(box_centers, torch.cat([half_size, half_size], dim=-1)),
            predictions[..., 4:],
            centers,
            strides,
            anchors,
        )

    def decode_outputs(self, head_outputs: AnchorHeadOutputs) -> tuple[Tensor, Tensor]:
        scores = head_outputs[1].sigmoid()
        return head_outputs[0], scores[..., :1] * scores[..., 1:]

    def compute_loss(
        self, head_outputs: AnchorHeadOutputs, targets: DetectionTargets
    ) -> tuple[dict[str, Tensor], AnchorMatches]:
        boxes, logits, centers, strides, anchors = head_outputs
        with torch.no_grad():
            shape_iou, matched_indices = self._compute_assignment_iou(targets, centers, strides, anchors).max(
                dim=1
            )
            positive_mask = shape_iou > 0
            image_indices = positive_mask.nonzero()[:, 0]
            target_boxes, class_id = (
                column[image_indices, matched_indices[positive_mask]]
                for column in (targets.xyxy, targets.class_id)
            )
            iou = torch.stack(
                [
                    box_iou(image_targets, image_boxes).nan_to_num()
                    for image_targets, image_boxes in zip(targets.xyxy, boxes, strict=True)
                ]
            )
            loss_mask = positive_mask | (
                is_outside_ignored_boxes(centers, targets) & (iou.amax(dim=1) < IGNORE_IOU_THRESHOLD)
            )
            # The objectness target is the IoU and not 1, so that NMS keeps the most accurate box.
            objectness = iou.gather(1, matched_indices[:, None])[:, 0] * positive_mask
        positive_count = positive_mask.sum().clamp(min=1)
        object_loss = (
            binary_cross_entropy_with_logits(logits[..., 0], objectness, reduction="none") * loss_mask
        ).sum()
        class_loss = binary_cross_entropy_with_logits(
            logits[positive_mask][:, 1:],
            one_hot(class_id, self._outputs_per_anchor - 5).float(),
            reduction="sum",
        )
        return {
            "class": (object_loss + class_loss) / positive_count,
            "box": BOX_LOSS_WEIGHT
            * self._box_loss_function(boxes[positive_mask], target_boxes).sum()
            / positive_count,
        }, AnchorMatches(positive_mask, matched_indices, torch.ones_like(class_id) / positive_count)

    def _compute_assignment_iou(
        self, targets: DetectionTargets, centers: Tensor, strides: Tensor, anchors: Tensor
    ) -> Tensor:
        """Return the shape IoU of each assigned object and anchor, else 0, of shape (batch, objects, anchors).

        An anchor is assigned if its cell contains the object's center, and its IoU is the object's highest or
        above `MATCH_IOU_THRESHOLD`.
        """
        top_left = targets.xyxy[:, :, None, :2]
        bottom_right = targets.xyxy[:, :, None, 2:]
        intersection = torch.minimum(bottom_right - top_left, anchors).prod(dim=-1)
        shape_iou = intersection / (
            (bottom_right - top_left).prod(dim=-1) + anchors.prod(dim=-1) - intersection
        )
        in_cell = (((top_left + bottom_right) / 2 / strides).floor() == (centers / strides).floor()).all(
            dim=-1
        )
        is_shape_match = (shape_iou > MATCH_IOU_THRESHOLD) | (
            shape_iou == shape_iou.amax(dim=2, keepdim=True)
        )
        return shape_iou * (in_cell & targets.valid_mask[..., None] & is_shape_match)
