"""Frozen patch features from DINOv2 (Oquab et al. 2023), with color features as the fallback."""

import logging
from collections.abc import Sequence
from typing import Any, Protocol

import cv2
import numpy as np
import timm
import torch

from sortline.errors import TransientError
from sortline.io import images
from sortline.models.hub import DINO_V2, fetch_timm_weights

logger = logging.getLogger(__name__)

PATCH_SIZE_PX = 14


class PatchFeatureExtractor(Protocol):
    def __call__(self, rgb_images: Sequence[np.ndarray], rows: int, columns: int) -> np.ndarray:
        """Map `rgb_images` of any size to L2-normalized features of shape (images, rows, columns, channels)."""


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)


class DinoPatchExtractor:
    def __init__(self, weights_path: str) -> None:
        self._network: Any = timm.create_model(
            DINO_V2, pretrained=True, pretrained_cfg_overlay={"file": weights_path}, dynamic_img_size=True
        ).eval()

    @torch.inference_mode()
    def __call__(self, rgb_images: Sequence[np.ndarray], rows: int, columns: int) -> np.ndarray:
        config = self._network.pretrained_cfg
        batch = np.stack(
            [
                images.resize_image(image, columns * PATCH_SIZE_PX, rows * PATCH_SIZE_PX)
                for image in rgb_images
            ]
        )
        normalized = ((batch / 255 - config["mean"]) / config["std"]).astype(np.float32)
        (feature_map,) = self._network.forward_intermediates(
            torch.from_numpy(normalized).permute(0, 3, 1, 2), indices=1, norm=True, intermediates_only=True
        )
        return normalize_vectors(feature_map.permute(0, 2, 3, 1).numpy())


def extract_color_features(rgb_images: Sequence[np.ndarray], rows: int, columns: int) -> np.ndarray:
    """Compute random Fourier features (Rahimi and Recht 2007) of each patch's Lab colors.

    With these features, a linear classifier can separate any range of colors.
    """
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(3, 96)) / [[40], [10], [10]]  # shadows change lightness, not hue
    phases = rng.uniform(0, 2 * np.pi, 96)
    features = []
    for image in rgb_images:
        lab = cv2.cvtColor(images.resize_image(image, columns * 4, rows * 4), cv2.COLOR_RGB2LAB)
        pixel_features = np.cos(lab @ directions + phases).astype(np.float32)
        features.append(pixel_features.reshape(rows, 4, columns, 4, -1).mean(axis=(1, 3)))
    return normalize_vectors(np.stack(features))


def load_feature_extractor() -> PatchFeatureExtractor:
    try:
        return DinoPatchExtractor(str(fetch_timm_weights(DINO_V2)))
    except TransientError as error:
        logger.warning(
            f"DINOv2's {error} Only colours are used, so items that have the belt's colour may be missed "
            "or badly grouped."
        )
        return extract_color_features
