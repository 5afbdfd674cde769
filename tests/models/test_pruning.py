import copy

import timm
import torch

from sortline.models.backbones.pruning import prune_and_refit_block, slice_channels


def test_prune_and_refit_block_selects_active_channels_and_preserves_output():
    torch.manual_seed(0)
    block = timm.create_model("mobilenetv3_large_100").blocks[1][1].eval()
    active_channels = torch.arange(2, 72, 3)
    with torch.no_grad():
        block.conv_pwl.weight[:, [channel for channel in range(72) if channel not in active_channels]] = 0
        inputs = torch.randn(8, 24, 16, 16)
        outputs = block(inputs)
        expected_weights = block.conv_pw.weight[active_channels]
        sliced_block = copy.deepcopy(block)
        prune_and_refit_block(block, 1 / 3, inputs, outputs)
        slice_channels(sliced_block, torch.arange(24))
        errors = [
            (pruned(inputs) - outputs).std() / (outputs - inputs).std() for pruned in (block, sliced_block)
        ]
    assert torch.equal(block.conv_pw.weight, expected_weights)
    assert errors[0] < 0.1 < 0.5 < errors[1]
