"""Tests of each layer against an independent reference implementation."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as fn
from torchvision.ops import deform_conv2d

from sortline.models.detectors.wt_yolom import ATTENTION_LAYERS
from sortline.models.layers.cbam import Cbam
from sortline.models.layers.coordinate_attention import CoordinateAttention
from sortline.models.layers.dynamic_head import DeformableConv, DynamicHeadBlock, DynamicRelu
from sortline.models.layers.dysample import DySample
from sortline.models.layers.light_attn import LightAttn
from sortline.models.layers.lska import Lska
from sortline.models.layers.mfid import Mfid, compute_haar_transform
from sortline.models.layers.mobile_attn import MobileAttn
from sortline.models.layers.msda import Msda
from sortline.models.layers.pyramid_pooling import PyramidPooling
from sortline.models.layers.separable_conv import build_separable_conv
from sortline.models.layers.tcf import Tcf
from sortline.models.losses.iou import siou_loss


@pytest.fixture
def feature():
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch.randn(2, 16, 6, 10)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def apply_mlp(layers, vectors):
    """Apply the bottleneck `layers` to pooled `vectors`, as matrix products."""
    first, _, second = layers
    hidden = fn.linear(vectors, first.weight[..., 0, 0], first.bias).relu()
    return fn.linear(hidden, second.weight[..., 0, 0], second.bias)[..., None, None]


def apply_spatial_gate(gate, feature):
    return fn.conv2d(
        torch.stack([feature.mean(1), feature.max(1).values], 1), gate.conv.weight, padding=3
    ).sigmoid()


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_separable_conv_equals_dense_conv_with_factored_kernel(feature):
    block = build_separable_conv(16, 24, 2, activation=False).eval()
    kernel = block[1].conv.weight * block[0].conv.weight.transpose(0, 1)
    assert_close(block(feature), fn.conv2d(feature, kernel, stride=2, padding=1))


def test_mobile_attn_matches_equation_2(feature):
    block = MobileAttn(16, 8)
    tokens = [
        fn.layer_norm(block.mlp[0](block.describe(feature.mean((2, 3))) + token), [8]).relu()
        for token in block.tokens
    ]
    broadcast = (sum(tokens) / len(tokens))[..., None, None].expand(-1, -1, 6, 10)
    assert_close(
        block(feature),
        feature * fn.conv2d(broadcast, block.expand.weight[..., None, None], block.expand.bias).sigmoid(),
    )


def test_light_attn_matches_equations_3_to_5(feature):
    block = LightAttn(16)
    brightness = apply_mlp(block.brightness, feature.mean((2, 3))).sigmoid()
    adjusted = feature * (2 - brightness)
    weighted = adjusted * apply_mlp(block.channels, adjusted.mean((2, 3))).sigmoid()
    assert_close(
        block(feature), feature + weighted * (apply_spatial_gate(block.places, weighted) * brightness)
    )


def test_cbam_applies_channel_then_spatial_attention(feature):
    block = Cbam(16)
    flat = feature.flatten(2)
    weighted = (
        feature
        * (apply_mlp(block.channels, flat.mean(2)) + apply_mlp(block.channels, flat.max(2).values)).sigmoid()
    )
    assert_close(block(feature), weighted * apply_spatial_gate(block.places, weighted))


@pytest.mark.parametrize(("channels", "kernel"), [(16, 3), (112, 3), (160, 5), (960, 5)])
def test_eca_convolves_pooled_channels(channels, kernel):
    block, feature = ATTENTION_LAYERS["eca"](channels), torch.randn(2, channels, 3, 3)
    windows = fn.pad(feature.mean((2, 3)), [kernel // 2] * 2).unfold(1, kernel, 1)
    assert_close(block(feature), feature * (windows @ block.conv.weight.flatten()).sigmoid()[..., None, None])


def test_coordinate_attention_gates_rows_and_columns(feature):
    block = CoordinateAttention(16).eval()
    rows = block.rows(block.shared(feature.mean(3, keepdim=True))).sigmoid()
    columns = block.columns(block.shared(feature.mean(2, keepdim=True))).sigmoid()
    assert_close(block(feature), feature * rows * columns)
    assert count_parameters(block) == 3 * 16 * 8 + 3 * 8 + 2 * 16


def test_pyramid_pooling_equals_max_pools_of_5_9_and_13(feature):
    assert_close(
        PyramidPooling()(feature),
        torch.cat([feature, *(fn.max_pool2d(feature, size, 1, size // 2) for size in (5, 9, 13))], 1),
    )


def test_lska_equals_square_conv_followed_by_dilated_conv(feature):
    block = Lska(16)
    horizontal, vertical, far_horizontal, far_vertical, mix = block.layers
    for layer in (horizontal, far_horizontal):
        layer.bias.zero_()
    near = fn.conv2d(feature, vertical.weight * horizontal.weight, vertical.bias, padding=1, groups=16)
    far = fn.conv2d(
        near, far_vertical.weight * far_horizontal.weight, far_vertical.bias, padding=4, dilation=2, groups=16
    )
    assert_close(block(feature), feature * mix(far))
    assert count_parameters(block) == 16**2 + 21 * 16


def test_dysample_is_initially_bilinear_and_applies_offsets(feature):
    block = DySample(16)
    block.offset.weight.zero_()
    bilinear = fn.interpolate(feature, scale_factor=2, mode="bilinear")
    assert_close(block(feature), bilinear)
    block.offset.bias[:4] = 4  # × 0.5 × sigmoid(0): the first group samples one input cell to the right
    assert_close(block(feature)[:, :4, :, :-2], bilinear[:, :4, :, 2:])
    assert_close(block(feature)[:, 4:], bilinear[:, 4:])
    assert count_parameters(block) == 64 * 16 + 32


def test_msda_equals_attention_over_unfolded_neighbors(feature):
    block = Msda(16)
    heads = []
    for dilation, part in zip((1, 2, 3), block.qkv(feature).chunk(3, 1), strict=True):
        query, key, value = part.chunk(3, 1)
        keys, values = (
            fn.unfold(tensor, 3, dilation, dilation).view(2, 2, 9, 60).permute(0, 3, 2, 1)
            for tensor in (key, value)
        )
        attended = fn.scaled_dot_product_attention(query.flatten(2).transpose(1, 2)[:, :, None], keys, values)
        heads.append(attended[:, :, 0].transpose(1, 2).reshape(2, 2, 6, 10))
    assert_close(block(feature), feature + block.project(torch.cat(heads, 1)))


def apply_haar_filters(feature):
    low, high = torch.tensor([[1.0, 1], [1, -1]]) / math.sqrt(2)
    filters = [
        torch.outer(*pair).expand(16, 1, 2, 2)
        for pair in ((low, low), (high, low), (low, high), (high, high))
    ]
    return [fn.conv2d(feature, kernel, stride=2, groups=16) for kernel in filters]


def test_mfid_gates_high_bands_by_low_band(feature):
    low, *high = apply_haar_filters(feature)
    assert_close(torch.cat(compute_haar_transform(feature), 1), torch.cat([low, *high], 1))
    block = Mfid(16, 32).eval()
    low = block.low(low)
    detail = block.detail(
        torch.cat([block.high(torch.cat(high, 1)), feature.view(2, 16, 3, 2, 5, 2).amax((3, 5))], 1)
    )
    assert_close(
        block(feature),
        torch.cat(
            [block.strided(feature), low, detail * apply_mlp(block.gate, low.mean((2, 3))).sigmoid()], 1
        ),
    )


def test_tcf_fuses_adjacent_levels_where_middle_weight_is_low(feature):
    block = Tcf([16] * 3, 32, downsample_factor=1)
    block.align, block.merge = nn.ModuleList([nn.Identity()] * 3), nn.Identity()
    block.balance.copy_(torch.tensor([2.0, 3, 5]))
    shallow, middle, deep = feature, feature.flip(1), feature.flip(0)
    fused = middle + fn.silu(middle) + (-middle).sigmoid() * (fn.silu(shallow) + fn.silu(deep))
    expected = [2 * (shallow + fused) * shallow.sigmoid(), 3 * fused, 5 * (deep + fused) * deep.sigmoid()]
    assert_close(block([shallow, middle, deep]), torch.cat(expected, 1))


def run_torchvision_deform_conv(block, feature, offsets, mask, stride):
    return deform_conv2d(
        feature, offsets, block.conv.weight.reshape(16, 16, 3, 3), block.conv.bias, stride, 1, mask=mask
    )


@pytest.mark.parametrize("stride", [1, 2])
def test_deformable_conv_matches_torchvision(feature, stride):
    block = DeformableConv(16, stride)
    offsets, mask = (
        2 * torch.randn(2, 18, 6 // stride, 10 // stride),
        torch.rand(2, 9, 6 // stride, 10 // stride),
    )
    assert_close(
        block(feature, offsets, mask), run_torchvision_deform_conv(block, feature, offsets, mask, stride)
    )


def test_dynamic_relu_equals_relu_when_coefficients_are_zero(feature):
    block = DynamicRelu(16)
    for parameter in block.lines[2].parameters():
        parameter.zero_()
    assert_close(block(feature), feature.relu())
    block.lines[2].bias[32:48] = 1.5  # the second slope becomes 2 × (0.75 − 0.5)
    assert_close(block(feature), fn.leaky_relu(feature, 0.5))


def test_dynamic_head_block_averages_gated_levels(feature):
    block, levels = DynamicHeadBlock(16), [torch.randn(2, 16, 24, 40), torch.randn(2, 16, 12, 20), feature]
    nn.init.normal_(block.offsets.weight, std=0.05)
    offsets_and_mask = block.offsets(levels[1])
    aligned_features = [
        norm(run_torchvision_deform_conv(conv, level, sampling[:, :18], sampling[:, 18:].sigmoid(), stride))
        for conv, norm, level, sampling, stride in zip(
            block.convs,
            block.norms,
            levels,
            (offsets_and_mask, offsets_and_mask, fn.avg_pool2d(offsets_and_mask, 2)),
            (2, 1, 1),
            strict=True,
        )
    ]
    aligned_features[2] = fn.interpolate(aligned_features[2], (12, 20), mode="bilinear")
    gated = [
        aligned * (block.level_gate(aligned).mean((2, 3), keepdim=True).relu() / 6 + 0.5).clamp(max=1)
        for aligned in aligned_features
    ]
    assert_close(block(levels)[1], block.task(sum(gated) / 3))
    assert count_parameters(block) == 28.25 * 16**2 + 257.25 * 16 + 28


def test_siou_loss_matches_formula_and_has_finite_gradient_at_equal_centers():
    # Centers (20, 15) and (26, 23); enclosing box 28 × 23; sizes 20 × 10 and 24 × 20; intersection 16 × 7.
    gamma = 2 - (1 - 2 * math.sin(math.asin(8 / 10) - math.pi / 4) ** 2)
    distance = 2 - math.exp(-gamma * (6 / 28) ** 2) - math.exp(-gamma * (8 / 23) ** 2)
    shape = (1 - math.exp(-4 / 24)) ** 4 + (1 - math.exp(-10 / 20)) ** 4
    boxes = torch.tensor([[10.0, 10, 30, 20], [14, 13, 38, 33]], requires_grad=True)
    losses = siou_loss(boxes, boxes.detach()[[1, 1]])
    assert losses.tolist() == pytest.approx(
        [1 - 112 / (200 + 480 - 112) + (distance + shape) / 2, 0], abs=1e-5
    )
    losses.sum().backward()
    assert boxes.grad.isfinite().all()
