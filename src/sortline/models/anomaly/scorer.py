"""The networks that describe a crop for the anomaly score. They are frozen, and pooled around the crop's centre."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from sortline.models.anomaly.mahalanobis import FeatureGroup, MahalanobisScorer
from sortline.models.backbones.timm_backbone import TimmBackbone
from sortline.models.crop_classifier import compute_gaussian_logits
from sortline.models.hub import DINO_V2, MOBILENET_V3
from sortline.models.network import to_float_nchw

STRIDES = (2, 4, 8, 16)
POOLING_SPREAD = 0.22  # of the crop's side
DINO_PATCH = 14
# Of the patches. The corners show belt: without them it is a third faster, and finds as much.
DINO_SHARE = 2 / 3


class Features(nn.Module):
    """ImageNet MobileNetV3's early stages see colour and texture, and its last sees shape (Rippel et al. 2020)."""

    def __init__(self, side: int, pretrained: bool | str) -> None:
        super().__init__()
        self.backbone = TimmBackbone(MOBILENET_V3, STRIDES, pretrained).requires_grad_(False)
        self.pooling = nn.ParameterList(
            nn.Parameter(_centre_weights(side // stride, POOLING_SPREAD), False) for stride in STRIDES
        )
        *early, late = self.backbone.feature_channels
        self.columns = [FeatureGroup([sum(early), late], shrinkage=0.02)]
        self.to(memory_format=torch.channels_last).eval()

    def maps(self, crops: Tensor) -> list[Tensor]:
        """(batch, side, side, 3) RGB uint8 to a feature map for each stride."""
        return self.backbone(to_float_nchw(crops))

    def pooled(self, maps: Sequence[Tensor]) -> Tensor:
        pairs = zip(maps, self.pooling, strict=True)
        return torch.cat([(stage.flatten(2) * weights).sum(dim=2) for stage, weights in pairs], dim=1)

    def forward(self, crops: Tensor) -> Tensor:
        return self.pooled(self.maps(crops))


class KeepPatches(nn.Module):
    def __init__(self, patches: Tensor) -> None:
        super().__init__()
        self._tokens = pad(patches + 1, (1, 0))  # the class token comes first

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, self._tokens]


class DinoFeatures(nn.Module):
    """The MobileNet features, followed by DINOv2's, which are more semantic and take eight times as long."""

    pooling: Tensor

    def __init__(self, features: Features, side: int, weights: Path) -> None:
        super().__init__()
        self.features = features
        patches = side // DINO_PATCH
        self._margin = (side - patches * DINO_PATCH) // 2
        self.dino: Any = timm.create_model(
            DINO_V2,
            pretrained=True,
            pretrained_cfg_overlay={"file": str(weights)},
            img_size=patches * DINO_PATCH,
        )
        pooling = _centre_weights(patches, POOLING_SPREAD * side / (patches * DINO_PATCH))
        central = pooling.argsort(descending=True, stable=True)[: round(DINO_SHARE * len(pooling))]
        self.dino.patch_drop = KeepPatches(central)
        self.register_buffer("pooling", pooling[central] / pooling[central].sum())
        self.columns = [*features.columns, FeatureGroup([self.dino.num_features], shrinkage=0.5, weight=2)]
        self.eval()

    def forward(self, crops: Tensor) -> Tensor:
        middle = to_float_nchw(crops[:, self._margin : -self._margin, self._margin : -self._margin])
        backbone = self.features.backbone  # both networks take ImageNet's mean and deviation
        patches = self.dino.forward_features((middle - backbone.mean) / backbone.deviation)[:, 1:]
        return torch.cat([self.features(crops), (patches * self.pooling[:, None]).sum(dim=1)], dim=1)


def _centre_weights(cells: int, spread: float) -> Tensor:
    return compute_gaussian_logits(cells, 0, 0, spread).softmax(dim=0)


class AnomalyScorer(nn.Module):
    def __init__(
        self, features: Features, of_items: MahalanobisScorer, of_belt: MahalanobisScorer | None
    ) -> None:
        super().__init__()
        self.features = features
        self.of_items = of_items
        self.of_belt = of_belt
        self.eval()

    def forward(self, crops: Tensor) -> Tensor:
        """A row for each crop: how unlike the good items it is, and how unlike the belt, or NaN."""
        features = self.features(crops)
        of_items = self.of_items(features)
        return torch.stack([of_items, self.of_belt(features) if self.of_belt else of_items * math.nan], dim=1)

    def heat_maps(self, crops: np.ndarray, usual: np.ndarray) -> np.ndarray:
        """(N, cells, cells) from 0 to 1: what each place adds to the score, over the `usual` crops (HiResCAM)."""
        maps = [stage.detach().requires_grad_() for stage in self.features.maps(torch.from_numpy(crops))]
        gradients = torch.autograd.grad(self.of_items(self.features.pooled(maps)).sum(), maps)
        means = (stage.mean(dim=0) for stage in self.features.maps(torch.from_numpy(usual)))
        cells = maps[-2].shape[2:]
        heat = torch.zeros(len(crops), *cells)
        for stage, gradient, mean in zip(maps, gradients, means, strict=True):
            added = ((stage.detach() - mean) * gradient).sum(dim=1, keepdim=True) * mean[0].numel()
            heat += interpolate(added, cells, mode="bilinear", antialias=True)[:, 0]
        return (heat.clamp(min=0) / heat.amax(dim=(1, 2), keepdim=True).clamp(min=1e-9)).numpy()
