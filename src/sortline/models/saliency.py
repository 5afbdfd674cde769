"""Saliency maps from the input gradient of a detector's top scores."""

import cv2
import numpy as np
import torch

from sortline.io import images
from sortline.models.network import DetectionNetwork
from sortline.visualization import overlay_heatmap

BLUR_SIGMA_PX = 3.0
TOP_SCORE_COUNT = 200


def render_saliency_map(
    network: DetectionNetwork, source_image: np.ndarray, sizing: images.ResizeConfig
) -> np.ndarray:
    """Return `source_image`, or its first tile, in grayscale with the saliency map overlaid."""
    image = images.preprocess_first_tile(source_image, sizing)
    inputs = torch.from_numpy(image)[None].float().to(next(network.parameters()).device).requires_grad_()
    scores = network(inputs)[1][0].amax(dim=1)
    top_scores = scores.topk(min(TOP_SCORE_COUNT, len(scores))).values
    (gradient,) = torch.autograd.grad((top_scores * top_scores).sum(), inputs)
    resized = sizing.resize_image(source_image)[0][: image.shape[0], : image.shape[1]]
    saliency = cv2.GaussianBlur(gradient[0].abs().sum(dim=2).cpu().numpy(), (0, 0), BLUR_SIGMA_PX)
    saliency = saliency[: resized.shape[0], : resized.shape[1]]
    return overlay_heatmap(resized, np.clip(saliency / (np.percentile(saliency, 99.7) + 1e-12), 0, 1))
