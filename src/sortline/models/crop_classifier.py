"""The second-stage crop classifier, which predicts a class and a refined box from a crop around one item."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate
from ultralytics.nn.modules import Conv

from sortline.inference.postprocessing import as_batch
from sortline.models.detectors.sortnet import BACKBONES
from sortline.models.network import to_float_nchw
from sortline.ops.crops import CROP_MARGIN_FACTOR
from sortline.structures.plan import CropClassifierPlan

CLASS_HEAD_CHANNELS = 256
BOX_HEAD_CHANNELS = 32
DROPOUT_RATE = 0.2
LABEL_SMOOTHING = 0.05
BOX_LOSS_WEIGHT = 10.0
# As fractions of the crop size: a box edge's typical offset from the center, and the initial attention spreads.
EDGE_PRIOR_OFFSET = 0.85 / CROP_MARGIN_FACTOR / 2
CLASS_PRIOR_STD = 0.25
EDGE_PRIOR_STD = 0.15
EDGE_OFFSET_SCALE = 0.1


class CropTargets(NamedTuple):
    class_id: Tensor  # (batch,)
    edges: Tensor  # (batch, 4) `xyxy` relative to the crop center, as fractions of the crop size
    has_edges: Tensor  # (batch,) bool


class CropClassifier(nn.Module):
    """Both heads use attention pooling. Each box edge is a weighted mean of nearby cells' predictions."""

    edge_positions: Tensor

    def __init__(self, plan: CropClassifierPlan, num_classes: int, pretrained: bool | str = False) -> None:
        super().__init__()
        self.body = BACKBONES[plan.backbone].builder(plan.width, pretrained)
        self._width_multiplier = plan.width
        fine, coarse = self.body.feature_channels
        self.expand = Conv(coarse, CLASS_HEAD_CHANNELS, act=nn.ReLU())
        self.attention = nn.Conv2d(CLASS_HEAD_CHANNELS, 1, 1)
        self.dropout = nn.Dropout(DROPOUT_RATE)
        self.classifier = nn.Linear(CLASS_HEAD_CHANNELS, num_classes)
        self.lateral = nn.ModuleList(
            Conv(channels, BOX_HEAD_CHANNELS, act=False) for channels in (fine, coarse)
        )
        self.mix = Conv(BOX_HEAD_CHANNELS, BOX_HEAD_CHANNELS, 3, act=nn.ReLU())
        self.edges = nn.Conv2d(BOX_HEAD_CHANNELS, 8, 1)
        for parameter in (*self.attention.parameters(), *self.edges.parameters()):
            nn.init.zeros_(parameter)
        self.class_prior = nn.Parameter(compute_gaussian_logits(plan.crop_size // 16, 0, 0, CLASS_PRIOR_STD))
        edge_centers = (
            (-EDGE_PRIOR_OFFSET, 0),
            (0, -EDGE_PRIOR_OFFSET),
            (EDGE_PRIOR_OFFSET, 0),
            (0, EDGE_PRIOR_OFFSET),
        )
        self.edge_prior = nn.Parameter(
            torch.cat(
                [compute_gaussian_logits(plan.crop_size // 8, x, y, EDGE_PRIOR_STD) for x, y in edge_centers]
            )
        )
        self.register_buffer("edge_positions", _compute_cell_centers(plan.crop_size // 8).repeat(2, 1))

    def prune_channels(self, calibration_images: Tensor | None) -> None:
        self.body.prune_channels(self._width_multiplier, calibration_images)

    def forward(self, crops: Tensor, targets: CropTargets | None = None) -> Any:
        """Return outputs of shape (batch, 4 + classes), or a dict of losses if `targets` is given.

        `crops` is RGB uint8 of shape (batch, size, size, 3). A row holds four box edges, then the class
        logits.
        """
        outputs = self.forward_heads(*self.body(to_float_nchw(crops)))
        if targets is None:
            return outputs
        return {
            "class": cross_entropy(outputs[:, 4:], targets.class_id, label_smoothing=LABEL_SMOOTHING),
            "box": compute_box_loss(outputs, targets),
        }

    def forward_heads(self, fine: Tensor, coarse: Tensor) -> Tensor:
        features = self.expand(coarse)
        weights = (self.attention(features).flatten(1) + self.class_prior).softmax(dim=1)
        pooled = (features.flatten(2) * weights[:, None]).sum(dim=2)
        logits = self.classifier(self.dropout(pooled))
        merged = self.lateral[0](fine) + interpolate(self.lateral[1](coarse), scale_factor=2.0)
        edge_outputs = self.edges(self.mix(merged)).flatten(2).float()
        edge_weights = (edge_outputs[:, :4] + self.edge_prior.view(4, -1)).softmax(dim=2)
        edges = (edge_weights * (self.edge_positions + EDGE_OFFSET_SCALE * edge_outputs[:, 4:])).sum(dim=2)
        return torch.cat([edges, logits], dim=1)

    @torch.inference_mode()
    def run_inference(self, crops: np.ndarray) -> np.ndarray:
        return self(torch.from_numpy(as_batch(crops)).to(self.edge_positions.device)).cpu().numpy()


def compute_box_loss(outputs: Tensor, targets: CropTargets) -> Tensor:
    errors = (outputs[:, :4] - targets.edges).abs().mean(dim=1) * targets.has_edges
    return BOX_LOSS_WEIGHT * errors.sum() / targets.has_edges.sum().clamp(min=1)


def _compute_cell_centers(grid_size: int) -> Tensor:
    """Return the x and y of each cell, of shape (2, grid_size²), in crop sizes from the crop center."""
    coordinates = (torch.arange(grid_size) + 0.5) / grid_size - 0.5
    return torch.stack(torch.meshgrid(coordinates, coordinates, indexing="xy")).flatten(1)


def compute_gaussian_logits(grid_size: int, x: float, y: float, std: float) -> Tensor:
    """Return Gaussian logits of shape (grid_size²,) that peak at (`x`, `y`), in crop sizes from the center."""
    return -(_compute_cell_centers(grid_size) - torch.tensor([[x], [y]])).square().sum(dim=0) / (2 * std**2)
