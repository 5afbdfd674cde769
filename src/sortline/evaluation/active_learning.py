"""Active learning: uncertainty sampling and diversity sampling of unlabeled images."""

from collections.abc import Sequence

import cv2
import numpy as np

from sortline.inference.postprocessing import DecisionThresholds
from sortline.ops.boxes import SAME_ITEM_IOU_THRESHOLD, box_iou
from sortline.structures.detections import Detections

MIN_SCORE = 0.1
BORDERLINE_SCORE = 0.3
TOP_ITEM_COUNT = 3
THUMBNAIL_SIZE_PX = 24


def compute_uncertainty(candidates: Detections, num_classes: int) -> float:
    """Return an image's uncertainty in [0, 1], averaged over its `TOP_ITEM_COUNT` most uncertain items.

    An item is uncertain if its score is near `BORDERLINE_SCORE` or its top two classes have similar scores.
    """
    detections = DecisionThresholds([MIN_SCORE] * num_classes).apply(candidates)
    same_item = box_iou(detections.xyxy, candidates.xyxy) > SAME_ITEM_IOU_THRESHOLD
    other_class = detections.class_id[:, None] != candidates.class_id[None]
    second_best_score = (same_item * other_class * candidates.score).max(axis=1, initial=0)
    borderline = 1 - np.abs(detections.score - BORDERLINE_SCORE) / BORDERLINE_SCORE
    item_uncertainties = np.maximum(second_best_score / detections.score, borderline).clip(0, 1)
    return float(np.sort(item_uncertainties)[-TOP_ITEM_COUNT:].sum() / TOP_ITEM_COUNT)


def make_thumbnail_vector(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, (THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX), interpolation=cv2.INTER_AREA).ravel()


def select_diverse_samples(
    uncertainties: Sequence[float], thumbnails: Sequence[np.ndarray], count: int
) -> list[int]:
    """Return up to `count` image indices, selected greedily by uncertainty times thumbnail distance.

    The distance is to the nearest selected image, so near-duplicate video frames are skipped.
    """
    points = np.array(thumbnails, np.float32)
    weights = np.array(uncertainties) + 0.01
    min_distances = np.full(len(points), np.inf)
    selected_indices: list[int] = []
    while len(selected_indices) < min(count, len(points)):
        gain = weights * min_distances if selected_indices else weights.copy()
        gain[selected_indices] = -1
        selected_indices.append(int(gain.argmax()))
        min_distances = np.minimum(min_distances, ((points - points[selected_indices[-1]]) ** 2).sum(axis=1))
    return selected_indices
