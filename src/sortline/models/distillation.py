"""Knowledge distillation into a `plain` crop classifier from a pretrained one, which is ten times slower."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from sortline.models.crop_classifier import CropClassifier, CropTargets, compute_box_loss
from sortline.models.network import to_float_nchw

FEATURE_LOSS_WEIGHT = 6


class DistillationModel(nn.Module):
    """Trains the student on the teacher's soft labels (Hinton et al. 2015) and features (Romero et al. 2015).

    The feature loss gives most of the gain, because a few thousand crops are too few to learn good features.
    """

    def __init__(self, student: CropClassifier, teacher: CropClassifier) -> None:
        super().__init__()
        self.student = student
        self.teacher = teacher.requires_grad_(False).eval()
        self.projection = nn.Conv2d(student.body.feature_channels[-1], teacher.body.feature_channels[-1], 1)

    @property
    def body(self) -> nn.Module:
        return self.student.body

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.teacher.eval()
        return self

    def forward(self, crops: Tensor, targets: CropTargets | None = None) -> Any:
        """Run the student, with the interface of `CropClassifier.forward`."""
        if targets is None:
            return self.student(crops)
        images = to_float_nchw(crops)
        with torch.no_grad():
            teacher_maps = self.teacher.body(images)
            soft_labels = self.teacher.forward_heads(*teacher_maps)[:, 4:].softmax(dim=1)
        student_maps = self.student.body(images)
        outputs = self.student.forward_heads(*student_maps)
        target_features = teacher_maps[-1] / teacher_maps[-1].std()
        return {
            "class": cross_entropy(outputs[:, 4:], soft_labels),
            "box": compute_box_loss(outputs, targets),
            "feature": FEATURE_LOSS_WEIGHT * mse_loss(self.projection(student_maps[-1]), target_features),
        }
