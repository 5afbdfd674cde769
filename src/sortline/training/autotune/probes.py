"""Linear probes on frozen ImageNet features: what the validation objects say about augmentation and crop size.

A probe takes a second, where a training run would take minutes. It is rough, so only a clear difference counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, one_hot

from sortline.augment.crop_samples import (
    CropSample,
    ObjectPatch,
    augment_crop,
    extract_patches,
    sample_jittered_crop,
)
from sortline.augment.transforms import (
    DEFAULT_TRANSFORMS,
    LABEL_SENSITIVE_TRANSFORMS,
    Augmenter,
    disable_transforms,
)
from sortline.evaluation.thresholds import MIN_OBJECTS_PER_CLASS, MIN_OBJECTS_TO_COMPARE
from sortline.models.backbones.timm_backbone import TimmBackbone
from sortline.models.hub import MOBILENET_V3
from sortline.models.network import to_float_nchw
from sortline.structures.dataset import Dataset
from sortline.training.collate import collate_crop_samples

MAX_OBJECTS = 300
AUGMENTED_SIDE = 64
GRID = 4  # the box probe sees the finer map as this many cells a side
RIDGE = 0.3  # of each feature's variance, times the number of samples
# A clear difference in the loss is both this share of it and this many standard errors.
CLEAR_SHARE = 0.1
CLEAR_ERRORS = 2
NEGLIGIBLE = 0.015


@dataclass(frozen=True)
class Losses:
    """Squared errors, one for each validation object."""

    classes: np.ndarray
    boxes: np.ndarray


def is_clearly_worse(losses: np.ndarray, reference: np.ndarray) -> bool:
    difference = losses - reference
    standard_error = difference.std() / np.sqrt(max(len(difference) - 1, 1))
    return bool(
        difference.mean() > max(CLEAR_SHARE * reference.mean(), CLEAR_ERRORS * standard_error, NEGLIGIBLE)
    )


class Probes:
    def __init__(self, train: Dataset, val: Dataset, pretrained: bool | str) -> None:
        self._train = train
        self._val = val
        self._backbone = (
            TimmBackbone(MOBILENET_V3, (8, 16), pretrained).eval().to(memory_format=torch.channels_last)
        )

    def augmentations(self) -> tuple[Losses, dict[str, Losses]]:
        """The losses without augmentation, and with each risky transform. Every fit has two views of each object."""
        train, val = self._patches(AUGMENTED_SIDE)
        first = self._encode(_views(train, AUGMENTED_SIDE, 0))
        held_out = self._encode(_views(val, AUGMENTED_SIDE, 1))
        second = _views(train, AUGMENTED_SIDE, 2)
        rng = np.random.default_rng(0)
        losses = {}
        for name in LABEL_SENSITIVE_TRANSFORMS:
            only_this = Augmenter(
                {**disable_transforms(list(DEFAULT_TRANSFORMS), {}), name: {"p": 1}}, oriented=False
            )
            changed = self._encode([augment_crop(sample, only_this, rng) for sample in second])
            losses[name] = _losses([first, changed], held_out)
        return _losses([first, self._encode(second)], held_out), losses

    def at_side(self, side: int) -> Losses:
        train, val = self._patches(side)
        return _losses([self._encode(_views(train, side, 0))], self._encode(_views(val, side, 1)))

    def _patches(self, side: int) -> tuple[list[ObjectPatch], list[ObjectPatch]]:
        """The objects to fit on and to score on. Where validation has few, a third of the training ones join them."""
        train = extract_patches(self._train, side, MAX_OBJECTS)
        val = extract_patches(self._val, side, MAX_OBJECTS)
        if len(val) >= MIN_OBJECTS_TO_COMPARE or len(train) < MIN_OBJECTS_PER_CLASS:
            return train, val
        return train[1::3] + train[2::3], val + train[::3]

    @torch.inference_mode()
    def _encode(self, samples: Sequence[CropSample]) -> list[Tensor]:
        """The class probe's features and targets, then the box probe's."""
        crops, targets = collate_crop_samples(samples)
        for_classes, for_boxes = [], []
        for part in crops.split(32):
            fine, coarse = self._backbone(to_float_nchw(part))
            for_classes.append(torch.cat([_middle(fine), _middle(coarse)], dim=1))
            for_boxes.append(adaptive_avg_pool2d(fine, GRID).flatten(1))
        classes = one_hot(targets.class_id, len(self._train.classes)).float()
        # Edges are counted in tenths of a crop, so that both losses are of a similar size.
        return [torch.cat(for_classes), classes, torch.cat(for_boxes), 10 * targets.edges]


def _views(patches: Sequence[ObjectPatch], side: int, seed: int) -> list[CropSample]:
    rng = np.random.default_rng(seed)
    return [sample_jittered_crop(patch, side, rng) for patch in patches]


def _middle(feature: Tensor) -> Tensor:
    """The mean over the middle of a map, where the object is."""
    rim = feature.shape[2] // 4
    return feature[:, :, rim:-rim, rim:-rim].mean(dim=(2, 3))


def _losses(views: Sequence[list[Tensor]], held_out: list[Tensor]) -> Losses:
    train = [torch.cat(column) for column in zip(*views, strict=True)]
    return Losses(_ridge_errors(*train[:2], *held_out[:2]), _ridge_errors(*train[2:], *held_out[2:]))


def _ridge_errors(features: Tensor, targets: Tensor, val_features: Tensor, val_targets: Tensor) -> np.ndarray:
    deviation, mean = torch.std_mean(features, dim=0, correction=0)
    inputs = (features - mean) / (deviation + 1e-6)
    gram = inputs.T @ inputs + RIDGE * len(inputs) * torch.eye(inputs.shape[1])
    weights = torch.linalg.solve(gram, inputs.T @ (targets - targets.mean(dim=0)))
    predicted = (val_features - mean) / (deviation + 1e-6) @ weights + targets.mean(dim=0)
    return (predicted - val_targets).square().sum(dim=1).numpy()
