"""Depthwise separable convolution (MobileNet, Howard et al. 2017): MoLi-Net's DSConv and WT-YOLOM's neck."""

from torch import nn
from ultralytics.nn.modules import Conv


def build_separable_conv(
    in_channels: int, out_channels: int, stride: int = 1, activation: nn.Module | bool = True
) -> nn.Sequential:
    return nn.Sequential(
        Conv(in_channels, in_channels, 3, stride, g=in_channels, act=activation),
        Conv(in_channels, out_channels, act=activation),
    )
