"""Copy-paste augmentation for the proposal network: crops of real frames with touching items pasted in."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from sortline.suggest.examples import IsolatedItem

CROP_SIZE_PX = 96
OUTPUT_STRIDE_PX = 4
MAX_PASTE_COUNT = 9
OVERLAP_FRACTION_RANGE = (0.05, 0.25)  # maximum fraction of a pasted item that overlaps other items
MAX_PASTE_ATTEMPTS = 6
MIN_VISIBLE_FRACTION = 0.3  # an item with less of its area visible is ignored in the loss
IGNORE_INSTANCE_ID = -1
FIRST_PASTED_INSTANCE_ID = 1000


@dataclass(frozen=True)
class CenternessTargets:
    """Training targets for each output cell, at a stride of `OUTPUT_STRIDE_PX`."""

    centerness: np.ndarray  # (rows, columns): 1 at an item's center, 0 at its edge and on the background
    distances: np.ndarray  # (4, rows, columns): pixels to the box's left, top, right and bottom edges
    valid_mask: np.ndarray  # (rows, columns) bool: False where there may be an unsegmented item


class CrowdedSceneGenerator:
    def __init__(
        self,
        frames: Sequence[np.ndarray],
        ignore_masks: Sequence[np.ndarray],
        isolated_items: Sequence[IsolatedItem],
    ) -> None:
        """Build instance maps and cutouts. Both sides of each frame must be at least `CROP_SIZE_PX`.

        `ignore_masks` holds a boolean mask per frame, of the pixels that may belong to an item.
        """
        self._frames = frames
        self._rng = np.random.default_rng(0)
        # Per pixel: 0 for the background, `IGNORE_INSTANCE_ID`, or an item's instance ID.
        self._instance_maps = [mask.astype(np.int32) * IGNORE_INSTANCE_ID for mask in ignore_masks]
        self._isolated_items = isolated_items
        self._cutouts = []
        for instance_id, item in enumerate(isolated_items, 1):
            polygon = item.polygon.astype(np.int32)
            left, top, width, height = cv2.boundingRect(polygon)
            cv2.fillPoly(self._instance_maps[item.frame_index], [polygon], instance_id)
            region = np.s_[top : top + height, left : left + width]
            alpha = (self._instance_maps[item.frame_index][region] == instance_id) * 255
            self._cutouts.append(np.dstack([frames[item.frame_index][region], alpha]).astype(np.float32))
        self._areas = [0, *(int(np.count_nonzero(cutout[..., 3])) for cutout in self._cutouts)]

    def generate_sample(self) -> tuple[np.ndarray, CenternessTargets]:
        rng = self._rng
        frame_index = int(rng.integers(len(self._frames)))
        top, left = (rng.integers(size - CROP_SIZE_PX + 1) for size in self._frames[frame_index].shape[:2])
        region = np.s_[top : top + CROP_SIZE_PX, left : left + CROP_SIZE_PX]
        image = self._frames[frame_index][region].astype(np.float32)
        instance_map = self._instance_maps[frame_index][region].copy()
        full_areas = dict(enumerate(self._areas))
        position = rng.uniform(0, CROP_SIZE_PX, 2)
        for instance_id in range(
            FIRST_PASTED_INSTANCE_ID, FIRST_PASTED_INSTANCE_ID + rng.integers(MAX_PASTE_COUNT + 1)
        ):
            position, full_areas[instance_id] = self._paste_item(image, instance_map, instance_id, position)
        image *= rng.uniform(0.75, 1.25) * rng.uniform(0.95, 1.05, 3).astype(np.float32)
        return image.clip(0, 255), _build_targets(instance_map, full_areas)

    def _paste_item(
        self, image: np.ndarray, instance_map: np.ndarray, instance_id: int, origin: np.ndarray
    ) -> tuple[np.ndarray, int]:
        """Paste a random cutout near `origin` (x, y), in place. Return the next origin and the cutout's area."""
        rng = self._rng
        cutout = self._apply_random_affine(self._cutouts[rng.integers(len(self._cutouts))])
        canvas_size = len(cutout)
        is_opaque = cutout[..., 3] > 127
        full_area = int(np.count_nonzero(is_opaque))
        allowed_overlap = rng.uniform(*OVERLAP_FRACTION_RANGE) * full_area
        direction = np.exp(1j * rng.uniform(0, 2 * np.pi))
        # Move the cutout away from `origin` until its overlap is within the limit.
        for distance in np.linspace(0.5, 1.5, MAX_PASTE_ATTEMPTS) * np.sqrt(full_area):
            position = origin + distance * np.array([direction.real, direction.imag])
            left, top = (position - canvas_size / 2).round().astype(int)
            if min(left, top) <= -canvas_size or max(left, top) >= CROP_SIZE_PX:
                break
            target_region = np.s_[max(top, 0) : top + canvas_size, max(left, 0) : left + canvas_size]
            source_region = np.s_[max(-top, 0) : CROP_SIZE_PX - top, max(-left, 0) : CROP_SIZE_PX - left]
            if np.count_nonzero(instance_map[target_region][is_opaque[source_region]]) > allowed_overlap:
                continue
            alpha = cutout[..., 3] / 255
            shadow = np.roll(cv2.blur(alpha, (5, 5)), rng.integers(-2, 3, 2), (0, 1))
            colors = self._jitter_colors(cutout[source_region][..., :3])
            image[target_region] *= 1 - rng.uniform(0, 0.6) * shadow[source_region][..., None]
            image[target_region] += alpha[source_region][..., None] * (colors - image[target_region])
            instance_map[target_region][is_opaque[source_region]] = instance_id
            return (position if rng.random() < 0.7 else origin), full_area
        return rng.uniform(0, CROP_SIZE_PX, 2), full_area

    def _jitter_colors(self, colors: np.ndarray) -> np.ndarray:
        """Jitter saturation and brightness, since items that are never isolated may be paler or darker."""
        rng = self._rng
        gray = colors.mean(axis=2, keepdims=True)
        saturated = gray + (colors - gray) * rng.uniform(0.3, 1.3)
        return saturated * rng.uniform(0.65, 1.4) * rng.uniform(0.93, 1.07, 3)

    def _apply_random_affine(self, cutout: np.ndarray) -> np.ndarray:
        """Randomly rotate, flip, scale and stretch the RGBA `cutout`, centered on a square canvas."""
        rng = self._rng
        size = np.array(cutout.shape[1::-1])
        scales = rng.uniform(0.75, 1.25) * rng.uniform(0.82, 1.22, 2) * [rng.choice([-1, 1]), 1]
        canvas_size = int(np.hypot(*(size * scales))) + 6
        linear = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), 1)[:, :2] * scales
        matrix = np.column_stack([linear, canvas_size / 2 - linear @ size / 2])
        colors = cv2.warpAffine(
            cutout[..., :3], matrix, (canvas_size, canvas_size), borderMode=cv2.BORDER_REPLICATE
        )
        return np.dstack([colors, cv2.warpAffine(cutout[..., 3], matrix, (canvas_size, canvas_size))])


def _build_targets(instance_map: np.ndarray, full_areas: dict[int, int]) -> CenternessTargets:
    cell_centers = np.s_[OUTPUT_STRIDE_PX // 2 :: OUTPUT_STRIDE_PX, OUTPUT_STRIDE_PX // 2 :: OUTPUT_STRIDE_PX]
    cell_ids = instance_map[cell_centers]
    targets = CenternessTargets(
        np.zeros(cell_ids.shape, np.float32),
        np.ones((4, *cell_ids.shape), np.float32),
        cell_ids != IGNORE_INSTANCE_ID,
    )
    for instance_id in np.unique(cell_ids[cell_ids > 0]).tolist():
        mask = (instance_map == instance_id).astype(np.uint8)
        rows, columns = np.nonzero(cell_ids == instance_id)
        moments = cv2.moments(mask, binaryImage=True)
        if moments["m00"] < MIN_VISIBLE_FRACTION * full_areas[instance_id]:
            targets.valid_mask[rows, columns] = False
            continue
        points = np.array([columns, rows]) * OUTPUT_STRIDE_PX + OUTPUT_STRIDE_PX // 2
        offsets = points - np.array([[moments["m10"]], [moments["m01"]]]) / moments["m00"]
        covariance = np.array([[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]])
        # Squared Mahalanobis distance. The edge of an ellipse is 2 standard deviations from its center.
        squared_distances = (offsets * np.linalg.solve(covariance / moments["m00"] + np.eye(2), offsets)).sum(
            axis=0
        )
        targets.centerness[rows, columns] = np.exp(-(squared_distances**2) / 3)
        left, top, width, height = cv2.boundingRect(mask)
        x, y = points + 0.5
        targets.distances[:, rows, columns] = x - left, y - top, left + width - x, top + height - y
    return targets
