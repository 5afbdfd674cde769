"""The common detector structure: a body (backbone and neck) that outputs feature maps, and a detection head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sortline.models.recipe import TrainingRecipe
from sortline.models.variants import ArchitectureFlags
from sortline.structures.plan import TrainingPlan


@dataclass(frozen=True)
class ModelSpec:
    """The configuration from which `create_model` builds a detector."""

    model: str
    classes: list[str]
    plan: TrainingPlan
    switches: ArchitectureFlags = field(default_factory=dict)


class DetectionTargets(NamedTuple):
    """The ground-truth objects of a batch, padded to the same count per image."""

    xyxy: Tensor  # (batch, objects, 4)
    class_id: Tensor  # (batch, objects)
    valid_mask: Tensor  # (batch, objects) bool
    ignore_mask: Tensor  # (batch, objects) bool; padding is False in both masks
    angle: Tensor  # (batch, objects) degrees, NaN for none


class AnchorMatches(NamedTuple):
    """The label assignment: the target object of each anchor point."""

    positive_mask: Tensor  # (batch, points) bool
    matched_indices: Tensor  # (batch, points) index of the object
    loss_weights: Tensor  # (positives,) each point's weight in the loss


class DetectionHead(nn.Module):
    """Base class. `forward` maps feature maps to the `head_outputs` of `decode_outputs` and `compute_loss`."""

    # None for a head that needs no non-maximum suppression (NMS). A later NMS uses `SAME_ITEM_IOU_THRESHOLD`.
    nms_iou_threshold: float | None = 0.6
    anchors_per_cell = 1

    def decode_outputs(self, head_outputs: Any) -> tuple[Tensor, Tensor]:
        """Return `xyxy` boxes (batch, points, 4) in input pixels, and scores (batch, points, classes)."""
        raise NotImplementedError

    def compute_loss(
        self, head_outputs: Any, targets: DetectionTargets
    ) -> tuple[dict[str, Tensor], AnchorMatches]:
        raise NotImplementedError

    def get_training_only_modules(self) -> list[nn.Module]:
        """Return the submodules that the exported graph omits."""
        return []


class DetectionNetwork(nn.Module):
    def __init__(self, body: nn.Module, head: DetectionHead, recipe: TrainingRecipe | None = None) -> None:
        super().__init__()
        self.body = body
        self.head = head
        self.recipe = recipe or TrainingRecipe()
        self.axis_head: Any = None
        # Prunes the backbone to the planned width. The argument is a batch of calibration images, or None.
        self.prune_channels: Callable[[Tensor | None], None] | None = None

    def forward(self, images: Tensor, targets: DetectionTargets | None = None) -> Any:
        """Return (boxes, scores), plus axes if there is an axis head, or a dict of losses if `targets` is given.

        `images` is RGB uint8 of shape (batch, height, width, 3).
        """
        features = self.forward_features(images)
        head_outputs = self.head(features)
        axes = [self.axis_head(features, self.head.anchors_per_cell)] if self.axis_head else []
        if targets is None:
            return (*self.head.decode_outputs(head_outputs), *axes)
        losses, matches = self.head.compute_loss(head_outputs, targets)
        return losses | ({"axis": self.axis_head.compute_loss(axes[0], matches, targets)} if axes else {})

    def forward_features(self, images: Tensor) -> list[Tensor]:
        return list(self.body(to_float_nchw(images)))


def to_float_nchw(images: Tensor) -> Tensor:
    """Convert uint8 `images` of shape (batch, height, width, 3) to float NCHW in [0, 1]."""
    return images.float().permute(0, 3, 1, 2) / 255


def make_anchor_points(features: Sequence[Tensor], strides: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return cell centers (points, 2) as (x, y) in input pixels, and their strides (points, 1).

    Points are ordered by feature level, and row-major within a level.
    """
    centers, cell_strides = [], []
    for feature, stride in zip(features, strides, strict=True):
        rows, columns = (
            torch.arange(size, device=feature.device, dtype=torch.float32) for size in feature.shape[2:]
        )
        y, x = torch.meshgrid(rows, columns, indexing="ij")
        centers.append((torch.stack([x, y], dim=-1).reshape(-1, 2) + 0.5) * stride)
        cell_strides.append(torch.full_like(centers[-1][:, :1], stride))
    return torch.cat(centers), torch.cat(cell_strides)


def convert_distances_to_xyxy(centers: Tensor, distances: Tensor) -> Tensor:
    """Convert `centers` (..., 2) and left, top, right and bottom `distances` (..., 4) to `xyxy` boxes."""
    return torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], dim=-1)


def flatten_levels(feature_maps: Sequence[Tensor]) -> Tensor:
    """Concatenate NCHW `feature_maps` to shape (batch, points, channels), in the order of `make_anchor_points`."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in feature_maps], dim=1).float()


def is_outside_ignored_boxes(centers: Tensor, targets: DetectionTargets) -> Tensor:
    """Return a boolean mask of shape (batch, points) of the `centers` that are in no ignored box."""
    boxes = targets.xyxy[:, :, None]
    inside = ((centers >= boxes[..., :2]) & (centers <= boxes[..., 2:])).all(dim=-1)
    return ~(inside & targets.ignore_mask[..., None]).any(dim=1)
