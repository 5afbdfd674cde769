"""Postprocessing inside the exported graph: non-maximum suppression (NMS), box voting and score calibration."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import nms

from sortline.inference.items import MAX_SAME_ITEM_DEGREES, MIN_SCORE
from sortline.models.network import DetectionNetwork, ModelSpec

PRE_NMS_POINTS_PER_ITEM = 40
# NMS takes quadratic time, so in crowded scenes it gets only about as many points as each item has positives.
PRE_NMS_BASE_POINT_COUNT = 2500
PRE_NMS_POINTS_PER_CROWDED_ITEM = 12
ANGLE_BIN_COUNT = 6
MIN_AXIS_LENGTH = 0.3  # a shorter axis vector means that the object has no angle
MIN_VOTE_SCORE = 0.05
VOTE_IOU_THRESHOLD = 0.7
# A true positive gets votes from several anchor points, and a false positive from only one or two.
VOTE_SATURATION_SCALE = 4.0


@dataclass(frozen=True)
class ScoreCalibration:
    """Platt scaling of the objectness (`slope`, `shift`), and the inverse temperature of the class softmax."""

    slope: float = 1
    shift: float = 0
    class_weight: float = 1


class DetectorWithPostprocessing(nn.Module):
    """Converts any network's dense class scores to one objectness and one class distribution per item."""

    has_axis: Tensor

    def __init__(
        self,
        network: nn.Module,
        max_detections: int,
        nms_iou_threshold: float | None,
        has_axis: Sequence[bool] = (),
        calibration: ScoreCalibration | None = None,
    ) -> None:
        """Wrap `network` in eval mode.

        Args:
            network: Returns boxes, scores and optionally axes, as `DetectionNetwork` does.
            max_detections: Maximum number of items per image.
            nms_iou_threshold: IoU above which NMS suppresses a box, or None to skip NMS.
            has_axis: For each class, whether its angle is predicted.
            calibration: If None, box voting is skipped too, and the network's boxes and scores are unchanged.
        """
        super().__init__()
        self.network = network
        self._max_detections = max_detections
        self._pre_nms_top_k = min(
            PRE_NMS_POINTS_PER_ITEM * max_detections,
            PRE_NMS_BASE_POINT_COUNT + PRE_NMS_POINTS_PER_CROWDED_ITEM * max_detections,
        )
        self._nms_iou_threshold = nms_iou_threshold
        self._calibration = calibration
        self.register_buffer("has_axis", torch.tensor(has_axis).float().to(next(network.parameters()).device))
        self.eval()

    def forward(self, image: Tensor) -> Tensor:
        """Map a uint8 `image` of shape (1, height, width, 3) to shape (N, 7), sorted by descending score.

        A row is `xyxy` in pixels, score, class ID, and angle in degrees or NaN.
        """
        all_boxes, all_scores, *all_axes = (output[0] for output in self.network(image))
        total_scores = all_scores.sum(dim=1)
        point_indices = (total_scores >= MIN_SCORE * all_scores.shape[1]).nonzero()[:, 0]
        point_indices = point_indices[total_scores[point_indices].argsort(descending=True)][
            : self._pre_nms_top_k
        ]
        boxes = all_boxes[point_indices]
        scores = all_scores[point_indices]
        total_scores = total_scores[point_indices]
        axes = all_axes[0][point_indices] * self.has_axis[scores.argmax(dim=1), None] if all_axes else None
        keep_indices = self._apply_nms(boxes, total_scores, axes)
        if self._calibration:
            boxes, scores, axes = _apply_box_voting(
                keep_indices, boxes, scores, total_scores, axes, self._calibration
            )
        else:
            boxes = boxes[keep_indices]
            scores = scores[keep_indices]
            axes = None if axes is None else axes[keep_indices]
        angle = torch.full_like(boxes[:, 0], math.nan)
        if axes is not None:
            angle = torch.where(axes.norm(dim=1) < MIN_AXIS_LENGTH, angle, _convert_axes_to_degrees(axes))
        candidate_indices = (scores >= MIN_SCORE).nonzero()
        candidate_indices = candidate_indices[
            scores[candidate_indices[:, 0], candidate_indices[:, 1]].argsort(descending=True)
        ]
        item_indices = candidate_indices[:, 0]
        class_id = candidate_indices[:, 1]
        return torch.cat(
            [
                boxes[item_indices],
                torch.stack([scores[item_indices, class_id], class_id.float(), angle[item_indices]], 1),
            ],
            1,
        )

    def _apply_nms(self, boxes: Tensor, total_scores: Tensor, axes: Tensor | None) -> Tensor:
        """Run class-agnostic NMS, and return the index of one anchor point per item."""
        if not self._nms_iou_threshold:
            return (total_scores > 0).nonzero()[: self._max_detections, 0]
        if axes is None:
            return nms(boxes, total_scores, self._nms_iou_threshold)[: self._max_detections]
        # Offset each angle bin to separate coordinates, so that crossing objects do not suppress each other.
        bins = (_convert_axes_to_degrees(axes) * (ANGLE_BIN_COUNT / 180)).floor()
        bin_offset = 2 * torch.cat([boxes.abs().flatten(), boxes.new_ones(1)]).max()
        keep_indices = nms(boxes + bins[:, None] * bin_offset, total_scores, self._nms_iou_threshold)[
            : 2 * self._max_detections
        ]
        # One object can fall into two adjacent bins.
        same_angle = _is_same_angle(axes[keep_indices], axes[keep_indices])
        overlaps = _box_iou(boxes[keep_indices], boxes[keep_indices]) > self._nms_iou_threshold
        is_duplicate = (same_angle & overlaps & (keep_indices[:, None] < keep_indices[None])).float().sum(
            dim=0
        ) > 0
        return keep_indices[~is_duplicate][: self._max_detections]

    @torch.inference_mode()
    def run_inference(self, image: np.ndarray) -> np.ndarray:
        device = next(self.parameters()).device
        return self(torch.from_numpy(image)[None].to(device)).cpu().numpy()


def _apply_box_voting(
    keep_indices: Tensor,
    boxes: Tensor,
    scores: Tensor,
    total_scores: Tensor,
    axes: Tensor | None,
    calibration: ScoreCalibration,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return each item's box (N, 4), calibrated scores (N, classes) and axis (N, 2) or None.

    They are weighted means over the overlapping anchor points. This extends box voting (Gidaris and Komodakis
    2015) to the classes, the objectness and the axis.
    """
    values = torch.cat([boxes, scores.clamp(min=1e-9).log(), *([] if axes is None else [axes])], dim=1)
    voters = (total_scores > MIN_VOTE_SCORE).nonzero()[:, 0]
    votes = (_box_iou(boxes[keep_indices], boxes[voters]) > VOTE_IOU_THRESHOLD) * total_scores[voters]
    if axes is not None:
        votes = votes * _is_same_angle(axes[keep_indices], axes[voters])
    # The 1e-9 weight leaves a low-scoring item without voters unchanged.
    weights = votes * total_scores[voters].square()
    voted = (weights[:, None] * values[voters].T).sum(dim=2) + 1e-9 * values[keep_indices]
    voted = voted / (weights.sum(dim=1, keepdim=True) + 1e-9)
    peak = total_scores[keep_indices]
    support = (torch.maximum(votes.sum(dim=1), peak) / VOTE_SATURATION_SCALE).tanh()
    objectness = (peak * support).sqrt().clamp(max=0.999)
    logit = calibration.slope * (objectness / (1 - objectness)).log() + calibration.shift
    probabilities = (calibration.class_weight * voted[:, 4 : 4 + scores.shape[1]]).softmax(dim=1)
    return voted[:, :4], logit.sigmoid()[:, None] * probabilities, None if axes is None else voted[:, -2:]


def _box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the pairwise IoU (N, M) of `xyxy` boxes (N, 4) and (M, 4).

    torchvision's `box_iou` has x and y in the last dimension, which the runtimes cannot vectorize.
    """
    boxes1 = boxes1.T[..., None]
    boxes2 = boxes2.T[:, None]
    intersection_size = (torch.minimum(boxes1[2:], boxes2[2:]) - torch.maximum(boxes1[:2], boxes2[:2])).clamp(
        min=0
    )
    intersection, area1, area2 = (
        size[0] * size[1] for size in (intersection_size, boxes1[2:] - boxes1[:2], boxes2[2:] - boxes2[:2])
    )
    return intersection / (area1 + area2 - intersection)


def _is_same_angle(axes1: Tensor, axes2: Tensor) -> Tensor:
    """Return whether each pair of axis vectors is within `MAX_SAME_ITEM_DEGREES`, as a mask of shape (N, M)."""
    squared_distance = (axes1[:, None] - axes2[None]).square().sum(dim=2)
    return squared_distance < (2 * math.sin(math.radians(MAX_SAME_ITEM_DEGREES))) ** 2


def _convert_axes_to_degrees(axes: Tensor) -> Tensor:
    """Convert (N, 2) vectors (cos 2θ, sin 2θ) to θ in [0, 180) by the half-angle formula, as ONNX has no atan2."""
    cos = axes[:, 0]
    sin = axes[:, 1]
    half = torch.atan(sin / (axes.norm(dim=1) + cos.abs() + 1e-9)) * (180 / math.pi)
    return torch.where(cos >= 0, half + 180, 90 - half) % 180


def add_postprocessing(
    network: DetectionNetwork, spec: ModelSpec, calibration: ScoreCalibration | None = None
) -> DetectorWithPostprocessing:
    has_axis = [class_id in spec.plan.oriented for class_id in range(len(spec.classes))]
    nms_iou_threshold = network.head.nms_iou_threshold
    return DetectorWithPostprocessing(
        network, spec.plan.max_detections, nms_iou_threshold, has_axis, calibration or ScoreCalibration()
    )
