"""Unsupervised box proposals for unlabeled frames of one line.

Patch features give a coarse foreground mask. Isolated items are segmented and pasted into crowded scenes. A
small proposal network is trained on those scenes, and then detects all items, including touching ones.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from sortline.errors import SortlineError
from sortline.io import images
from sortline.structures.detections import Detections
from sortline.suggest.detector import ITEM_SIZE_PX, TRAIN_STEP_COUNT, train_proposal_network
from sortline.suggest.examples import find_isolated_items
from sortline.suggest.features import PatchFeatureExtractor
from sortline.suggest.foreground import compute_foreground_scores, has_static_background
from sortline.suggest.scenes import CROP_SIZE_PX, CrowdedSceneGenerator
from sortline.system.progress import track_progress

logger = logging.getLogger(__name__)

PATCHES_PER_FRAME = 900
MIN_ISOLATED_ITEM_COUNT = 3
IGNORE_REGION_THRESHOLD = 0.25
MIN_BOX_FOREGROUND_SCORE = 0.3  # mean over the box


def propose_boxes(
    frames: Sequence[np.ndarray], feature_extractor: PatchFeatureExtractor, step_count: int = TRAIN_STEP_COUNT
) -> list[Detections]:
    """Propose a box of class 0 for each item in `frames`.

    Args:
        frames: RGB uint8 images from a fixed camera.
        feature_extractor: Computes the patch features that separate foreground from background.
        step_count: Number of training steps of the proposal network.

    Returns:
        The detections of each frame, in that frame's pixels.

    Raises:
        SortlineError: Fewer than `MIN_ISOLATED_ITEM_COUNT` isolated items were found.
    """
    height, width = np.median([frame.shape[:2] for frame in frames], axis=0)
    rows = max(3, round((PATCHES_PER_FRAME * height / width) ** 0.5))
    columns = max(3, round(PATCHES_PER_FRAME / rows))
    tracked_frames = track_progress(frames, "Looking for items", len(frames))
    patch_features = np.concatenate([feature_extractor([frame], rows, columns) for frame in tracked_frames])
    scores = compute_foreground_scores(patch_features)
    isolated_items = find_isolated_items(frames, scores)
    if len(isolated_items) < MIN_ISOLATED_ITEM_COUNT:
        raise SortlineError(
            f"{len(isolated_items) or 'No'} items were found that lie alone, and "
            f"{MIN_ISOLATED_ITEM_COUNT} are needed to learn what one item looks like. "
            "Record the line with fewer items on it, or label about ten photos in another tool."
        )
    if not has_static_background(patch_features, scores):
        logger.warning(
            "Warning: the background changes about as much as the items do, as when the camera moves. The boxes may "
            "be on the wrong things, so check them all. If they are wrong, record again with a fixed camera."
        )
    scale = ITEM_SIZE_PX / np.sqrt(np.median([item.area for item in isolated_items]))
    scaled_frames = [_scale_frame(frame, scale) for frame in frames]
    score_maps = [
        cv2.resize(score_map, frame.shape[1::-1])
        for score_map, frame in zip(scores, scaled_frames, strict=True)
    ]
    scene_generator = CrowdedSceneGenerator(
        [_pad_to_crop_size(frame) for frame in scaled_frames],
        [_pad_to_crop_size(score_map > IGNORE_REGION_THRESHOLD) for score_map in score_maps],
        [replace(item, polygon=item.polygon * np.float32(scale)) for item in isolated_items],
    )
    proposal_network = train_proposal_network(scene_generator, step_count)
    proposals = []
    for frame, scaled_frame, score_map in zip(frames, scaled_frames, score_maps, strict=True):
        detections = proposal_network.predict_boxes(scaled_frame)
        is_foreground = [
            score_map[top:bottom, left:right].mean() > MIN_BOX_FOREGROUND_SCORE
            for left, top, right, bottom in _round_boxes_outward(detections)
        ]
        detections = detections[np.array(is_foreground, bool)].transform(
            np.divide(frame.shape[1::-1], scaled_frame.shape[1::-1]), 0
        )
        proposals.append(detections)
    return proposals


def _scale_frame(frame: np.ndarray, scale: float) -> np.ndarray:
    return images.resize_to_long_side(frame, round(max(frame.shape) * scale))[0]


def _pad_to_crop_size(array: np.ndarray) -> np.ndarray:
    """Zero-pad the height and width of `array` to at least `CROP_SIZE_PX`."""
    padding = [(0, max(CROP_SIZE_PX - size, 0)) for size in array.shape[:2]] + [(0, 0)] * (array.ndim - 2)
    return np.pad(array, padding)


def _round_boxes_outward(detections: Detections) -> list[list[int]]:
    return list(
        np.hstack([np.floor(detections.xyxy[:, :2]), np.ceil(detections.xyxy[:, 2:])]).astype(int).tolist()
    )
