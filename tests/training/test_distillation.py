import pytest
import torch

from sortline.models.crop_classifier import CropTargets
from sortline.models.distillation import DistillationModel
from sortline.models.factory import create_crop_classifier
from sortline.structures.plan import CropClassifierPlan


@pytest.mark.integration
def test_distillation_trains_student_on_teacher_classes_without_changing_teacher():
    torch.manual_seed(0)
    student, teacher = (
        create_crop_classifier(CropClassifierPlan(32, name), 2) for name in ("plain", "mobilenet")
    )
    teacher.classifier.bias.data = torch.tensor([-5.0, 5.0])
    teacher_state = {name: tensor.clone() for name, tensor in teacher.state_dict().items()}
    crops = torch.randint(256, (8, 32, 32, 3), dtype=torch.uint8)
    conflicting_targets = CropTargets(torch.zeros(8).long(), torch.zeros(8, 4), torch.ones(8).bool())
    model = DistillationModel(student, teacher).train()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    losses = []
    for _ in range(30):
        losses.append(model(crops, conflicting_targets))
        optimizer.zero_grad()
        sum(losses[-1].values()).backward()
        optimizer.step()
    assert (model(crops)[:, 4:].argmax(dim=1) == 1).all()
    assert losses[-1]["feature"] < losses[0]["feature"] / 2
    assert all(torch.equal(tensor, teacher_state[name]) for name, tensor in teacher.state_dict().items())
