"""Collation of samples into the tensors of one training step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sortline.augment.crop_samples import CropSample
from sortline.augment.scene import DetectionSample
from sortline.models.crop_classifier import CropTargets
from sortline.models.network import DetectionTargets


def collate_samples(samples: Sequence[DetectionSample]) -> tuple[Tensor, DetectionTargets]:
    """Return (batch, height, width, 3) uint8 images, and their targets zero-padded to the same length."""
    images, objects, *_ = zip(*samples, strict=True)
    max_object_count = max(1, *map(len, objects))

    def pad_columns(columns: list[np.ndarray]) -> Tensor:
        padded = np.zeros((len(columns), max_object_count, *columns[0].shape[1:]), columns[0].dtype)
        for row, column in zip(padded, columns, strict=True):
            row[: len(column)] = column
        return torch.from_numpy(padded)

    targets = DetectionTargets(
        pad_columns([labels.xyxy for labels in objects]),
        pad_columns([labels.class_id for labels in objects]),
        pad_columns([~labels.ignored for labels in objects]),
        pad_columns([labels.ignored for labels in objects]),
        pad_columns([labels.angle for labels in objects]),
    )
    return torch.from_numpy(np.stack(images)), targets


def collate_crop_samples(samples: Sequence[CropSample]) -> tuple[Tensor, CropTargets]:
    images, class_id, edges, has_edges = (
        torch.from_numpy(np.array(column)) for column in zip(*samples, strict=True)
    )
    return images, CropTargets(class_id.long(), edges.float(), has_edges)
