"""Sliced inference for images too large for one pass: overlapping tiles, with duplicates removed."""

import math
from collections.abc import Callable
from itertools import product

import numpy as np

from sortline.ops.boxes import SAME_ITEM_IOU_THRESHOLD, box_centers, box_iou, compute_nms_keep_mask


def compute_tile_offsets(length: int, tile_size: int, overlap: int) -> np.ndarray:
    """Return evenly spaced offsets of tiles that cover `length` pixels and overlap by at least `overlap`."""
    count = max(1, math.ceil((length - overlap) / (tile_size - overlap)))
    return np.linspace(0, max(length - tile_size, 0), count).round().astype(int)


def run_sliced_inference(
    network: Callable[[np.ndarray], np.ndarray], image: np.ndarray, tile_size: int, overlap: int
) -> np.ndarray:
    """Run `network` on each tile, and return its output rows in pixels of `image`.

    A seam lies in the middle of each overlap. A tile keeps the objects centered on its side of the seam,
    which it contains entirely. In a narrow band along the seam both tiles keep them, and NMS removes the
    duplicates.
    """
    band = overlap / 8
    parts, near_seam, index_parts = [], [], []
    spans = [
        _compute_tile_spans(compute_tile_offsets(length, tile_size, overlap), tile_size)
        for length in image.shape[1::-1]
    ]
    for tile_index, (x_span, y_span) in enumerate(product(*spans)):
        corner, low, high = np.array([x_span, y_span]).T
        left, top = corner.astype(int)
        rows = network(np.ascontiguousarray(image[top : top + tile_size, left : left + tile_size]))
        rows[:, :4] += np.tile(corner, 2)
        seam_distance = np.minimum(box_centers(rows[:, :4]) - low, high - box_centers(rows[:, :4])).min(
            axis=1
        )
        in_tile = seam_distance > -band
        parts.append(rows[in_tile])
        near_seam.append(seam_distance[in_tile] < 2 * band)
        index_parts.append(np.full(in_tile.sum(), tile_index))
    rows = np.concatenate(parts)
    order = np.argsort(-rows[:, 4], kind="stable")
    rows = rows[order]
    seam_rows = np.flatnonzero(np.concatenate(near_seam)[order])
    tile_indices = np.concatenate(index_parts)[order]
    keep_mask = np.ones(len(rows), bool)
    for class_id in np.unique(rows[seam_rows, 5]):
        class_rows = seam_rows[rows[seam_rows, 5] == class_id]
        is_duplicate = box_iou(rows[class_rows, :4], rows[class_rows, :4]) > SAME_ITEM_IOU_THRESHOLD
        keep_mask[class_rows] = compute_nms_keep_mask(
            is_duplicate & (tile_indices[class_rows, None] != tile_indices[class_rows])
        )
    return rows[keep_mask]


def _compute_tile_spans(offsets: np.ndarray, tile_size: int) -> list[tuple[float, float, float]]:
    """Return each tile's offset, and the positions of the seams before and after it."""
    seams = [-math.inf, *((offsets[:-1] + tile_size + offsets[1:]) / 2), math.inf]
    return list(zip(offsets, seams[:-1], seams[1:], strict=True))
