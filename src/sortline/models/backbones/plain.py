"""A backbone of dense 3×3 convolutions, which run near a CPU's peak throughput, and twice that once in INT8."""

from timm.layers import make_divisible
from torch import Tensor, nn
from ultralytics.nn.modules import Conv

STAGE_CHANNELS = (16, 32, 64)  # at strides 4, 8 and 16
STAGE_DEPTHS = (0, 4)  # residual blocks at strides 8 and 16
INPUT_MEAN = 0.45
INPUT_STD = 0.25


class ResidualBlock(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, feature: Tensor) -> Tensor:
        return feature + self.layers(feature)


class PlainBackbone(nn.Module):
    def __init__(self, width_multiplier: float) -> None:
        super().__init__()
        stage_channels = [int(make_divisible(width_multiplier * channels, 8)) for channels in STAGE_CHANNELS]
        self.feature_channels = stage_channels[1:]
        self.stem = Conv(3, stage_channels[0], 6, 4, 1, act=nn.ReLU())
        self.stages = nn.ModuleList(
            nn.Sequential(
                Conv(in_channels, channels, 3, 2, act=nn.ReLU()),
                *(ResidualBlock(Conv(channels, channels, 3, act=nn.ReLU())) for _ in range(depth)),
            )
            for in_channels, channels, depth in zip(
                stage_channels, self.feature_channels, STAGE_DEPTHS, strict=False
            )
        )

    def prune_channels(self, _width_multiplier: float, _calibration_images: Tensor | None) -> None:
        """Do nothing: this backbone is built at its final width."""

    def forward(self, images: Tensor) -> list[Tensor]:
        feature = self.stem((images - INPUT_MEAN) / INPUT_STD)
        levels = []
        for stage in self.stages:
            feature = stage(feature)
            levels.append(feature)
        return levels
