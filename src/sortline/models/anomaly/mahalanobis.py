"""From features to an anomaly score: Mahalanobis distances to the normal crops, scaled by validation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

TAIL_SHARE = 0.2  # of the validation crops, to which the tail is fitted,
MIN_TAIL = 10  # or this many, but at most half


class FeatureGroup(NamedTuple):
    """One network's part of the features."""

    widths: Sequence[int]  # each kind of feature has its own Gaussians, or the many of one would hide another
    shrinkage: float  # of the covariance; less tells more apart, and is less tolerant of another light
    weight: float = 1


class Gaussians(nn.Module):
    """One for each class, with a shared covariance (Lee et al. 2018). A stone lies between classes, and in none."""

    means: Tensor
    whitening: Tensor

    def __init__(self, features: Tensor, class_id: Tensor, shrinkage: float) -> None:
        super().__init__()
        classes, member = class_id.unique(return_inverse=True)
        means = torch.stack([features[member == index].mean(dim=0) for index in range(len(classes))])
        residuals = features - means[member]
        deviation = residuals.std(dim=0) + 1e-3
        standard = residuals / deviation
        identity = torch.eye(features.shape[1])
        correlation = (1 - shrinkage) * standard.T @ standard / len(features) + shrinkage * identity
        self.register_buffer("whitening", torch.linalg.cholesky(correlation).inverse().T / deviation[:, None])
        self.register_buffer("means", means @ self.whitening)

    def offsets(self, features: Tensor) -> Tensor:
        """(N, classes, features): from each class's mean, in standard deviations."""
        return (features @ self.whitening)[:, None] - self.means

    def forward(self, features: Tensor) -> Tensor:
        """The Mahalanobis distance to the nearest class."""
        return self.offsets(features).norm(dim=2).amin(dim=1)


class LabeledFeatures(NamedTuple):
    features: Tensor  # (N, features), pooled
    class_id: Tensor


class Standardised(nn.Module):
    """Puts the median of each column of `normal` at 0, and its 90th percentile at 1."""

    median: Tensor
    spread: Tensor

    def __init__(self, normal: Tensor) -> None:
        super().__init__()
        median, high = normal.quantile(torch.tensor([0.5, 0.9]), dim=0)
        self.register_buffer("median", median)
        self.register_buffer("spread", (high - median).clamp(min=1e-3))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.median) / self.spread


class Distance(nn.Module):
    """One network's features to a soft maximum of their distances."""

    direction: Tensor | None

    def __init__(self, columns: FeatureGroup, train: LabeledFeatures, val: Tensor, defects: Tensor) -> None:
        super().__init__()
        self._widths = list(columns.widths)
        self.kinds = nn.ModuleList(
            Gaussians(part, train.class_id, columns.shrinkage)
            for part in train.features.split(self._widths, dim=1)
        )
        direction = None
        if len(defects):  # a linear discriminant, in which each defect counts alike
            joint = Gaussians(train.features, torch.zeros_like(train.class_id), columns.shrinkage)
            direction = joint.whitening @ normalize(joint.offsets(defects)[:, 0]).mean(dim=0)
        self.register_buffer("direction", direction)
        self.each = Standardised(self._distances(val))
        self.together = Standardised(self._soft_maximum(val))

    def forward(self, features: Tensor) -> Tensor:
        return self.together(self._soft_maximum(features))

    def _distances(self, features: Tensor) -> Tensor:
        parts = features.split(self._widths, dim=1)
        distances = [gaussians(part) for gaussians, part in zip(self.kinds, parts, strict=True)]
        if self.direction is not None:
            distances.append(features @ self.direction)
        return torch.stack(distances, dim=1)

    def _soft_maximum(self, features: Tensor) -> Tensor:
        """Far beyond any threshold, the clamp keeps the exponential finite."""
        return self.each(self._distances(features)).clamp(max=80).exp().sum(dim=1).log()


class MahalanobisScorer(nn.Module):
    """(N, features) to scores. Of normal crops, `share` score over 1, `share`² over 2, and so on."""

    def __init__(
        self,
        networks: Sequence[FeatureGroup],
        train: LabeledFeatures,
        val: Tensor,
        defects: Tensor,
        share: float,
    ) -> None:
        """`train` and `val` are of normal crops. Lying towards any `defects` also raises the score."""
        super().__init__()
        self._widths = [sum(columns.widths) for columns in networks]
        self._weights = [columns.weight for columns in networks]
        parts = (features.split(self._widths, dim=1) for features in (train.features, val, defects))
        self.distances = nn.ModuleList(
            Distance(columns, LabeledFeatures(train_part, train.class_id), val_part, defects_part)
            for columns, train_part, val_part, defects_part in zip(networks, *parts, strict=True)
        )
        ranked = self._combined(val).sort(descending=True).values
        self._tail_count = min(len(val) // 2, max(MIN_TAIL, round(TAIL_SHARE * len(val))))
        self._tail_start = float(ranked[self._tail_count])
        self._tail_sum = max(float((ranked[: self._tail_count] - self._tail_start).sum()), 1e-3)
        self._start_surprise = math.log((len(val) + 1) / (self._tail_count + 1))
        self._flag_surprise = -math.log(share)

    def forward(self, features: Tensor) -> Tensor:
        """The tail is taken to be exponential, with a rate that is only as sure as validation makes it."""
        excess = (self._combined(features) - self._tail_start) / self._tail_sum
        beyond = self._tail_count * (1 + excess.clamp(min=0)).log()
        within = self._start_surprise * (excess.clamp(max=0) * self._tail_count / self._start_surprise).exp()
        return (within + beyond) / self._flag_surprise

    def _combined(self, features: Tensor) -> Tensor:
        parts = zip(self._weights, self.distances, features.split(self._widths, dim=1), strict=True)
        return torch.stack([weight * distance(part) for weight, distance, part in parts]).sum(dim=0)
