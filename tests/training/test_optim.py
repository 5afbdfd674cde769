import pytest
import torch

from sortline.training.optim import Muon


def test_muon_orthogonalizes_marked_groups_and_matches_adamw_elsewhere():
    torch.manual_seed(0)
    weight, bias, reference_bias = (
        torch.zeros(shape, requires_grad=True) for shape in ((8, 4, 3, 3), (8,), (8,))
    )
    weight.grad = torch.randn_like(weight) * torch.logspace(0, -1.5, 8).view(8, 1, 1, 1)
    bias.grad = reference_bias.grad = torch.randn(8)
    Muon([{"params": [weight], "orthogonal": True}, {"params": [bias]}], 0.1).step()
    torch.optim.AdamW([reference_bias], 0.1).step()
    singular_values = torch.linalg.svdvals(weight.detach().flatten(1))
    assert singular_values.max() < 2 * singular_values.min()
    assert weight.square().mean().sqrt().item() == pytest.approx(0.02, rel=0.3)
    assert torch.equal(bias, reference_bias)
