"""LightAttn (MoLi-Net, equations 3 to 5): channel and spatial attention, both scaled by a brightness weight."""

from torch import Tensor, nn

from sortline.models.layers.cbam import SpatialGate, apply_global_avg_pool, build_bottleneck


class LightAttn(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.brightness = build_bottleneck(channels, channels // 8, 1)
        self.channels = build_bottleneck(channels, channels // 8, channels, bias=False)
        self.places = SpatialGate()

    def forward(self, feature: Tensor) -> Tensor:
        brightness = self.brightness(apply_global_avg_pool(feature)).sigmoid()
        brightened = feature + feature * (1 - brightness)
        attended = brightened * self.channels(apply_global_avg_pool(brightened)).sigmoid()
        return feature + attended * self.places(attended) * brightness
