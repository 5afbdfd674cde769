"""ImageNet backbones from timm, truncated after the last stage that the detector uses."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import timm
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from sortline.errors import SortlineError
from sortline.models.backbones.pruning import (
    compute_pruned_channel_count,
    prune_and_refit_block,
    slice_channels,
)
from sortline.models.hub import WEIGHTS_FILENAME, fetch_timm_weights


class TimmBackbone(nn.Module):
    mean: Tensor
    deviation: Tensor

    def __init__(self, name: str, strides: Sequence[int], pretrained: bool | str) -> None:
        super().__init__()
        self.layers = _create_timm_model(name, pretrained)
        self._frozen_layers: list[nn.Module] = []
        stage_strides = [stage["reduction"] for stage in self.layers.feature_info]
        self._out_indices = [stage_strides.index(stride) for stride in strides]
        self.layers.prune_intermediate_layers(self._out_indices, prune_norm=True)
        self.feature_channels = [self.layers.feature_info[stage]["num_chs"] for stage in self._out_indices]
        for buffer, key in (("mean", "mean"), ("deviation", "std")):
            self.register_buffer(buffer, torch.tensor(self.layers.pretrained_cfg[key]).view(1, 3, 1, 1))

    def freeze_stages(self, stage_count: int) -> None:
        """Freeze the stem and the first `stage_count` stages, whose large feature maps are the slowest to train."""
        self._frozen_layers = [self.layers.conv_stem, self.layers.bn1, *self.layers.blocks[:stage_count]]
        for layer in self._frozen_layers:
            layer.requires_grad_(False)

    @torch.no_grad()
    def prune_channels(self, width_multiplier: float, calibration_images: Tensor | None) -> None:
        """Keep the fraction `width_multiplier` of each block's hidden channels.

        Channels are selected on `calibration_images` (float NCHW in [0, 1]). If that is None, the first are
        kept.
        """
        first_block, *blocks = (block for stage in self.layers.blocks for block in stage)
        if calibration_images is None:
            for block in blocks:
                slice_channels(block, torch.arange(compute_pruned_channel_count(block, width_multiplier)))
            return
        self.train()
        stem = self.layers.bn1(self.layers.conv_stem((calibration_images - self.mean) / self.deviation))
        pruned_features = original_features = first_block(stem)
        for block in blocks:
            original_features = block(original_features)
            prune_and_refit_block(block, width_multiplier, pruned_features, original_features)
            pruned_features = block(pruned_features)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self._frozen_layers:
            layer.eval()
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        images = (images - self.mean) / self.deviation
        return self.layers.forward_intermediates(
            images, indices=self._out_indices, stop_early=True, intermediates_only=True
        )


def _create_timm_model(name: str, pretrained: bool | str) -> Any:
    if not pretrained:
        return timm.create_model(name)
    weights_path = (
        Path(pretrained) / WEIGHTS_FILENAME if isinstance(pretrained, str) else fetch_timm_weights(name)
    )
    try:
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"file": str(weights_path)})
    except OSError, RuntimeError, SafetensorError:
        raise SortlineError(
            f"{weights_path} is missing, or is not this backbone. Put {WEIGHTS_FILENAME} from "
            f"huggingface.co/timm/{name} in a folder and set train.pretrained to that folder, "
            "or set it to false to train from scratch."
        ) from None
