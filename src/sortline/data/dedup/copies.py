"""Exact duplicate detection: images with identical bytes, or the same pixels re-encoded."""

from collections.abc import Iterator, Mapping, Sequence

import cv2
import numpy as np

from sortline.data.dedup.neighbors import find_nearest_pairs
from sortline.data.loading.image_stats import THUMBNAIL_SIZE_PX, ImageStats, get_thumbnails
from sortline.ops.boxes import box_sizes
from sortline.structures.dataset import ImageRecord

MAX_IDENTICAL_PIXEL_DIFFERENCE = 5


def find_identical_pairs(
    records: Sequence[ImageRecord], stats_by_hash: Mapping[str, ImageStats]
) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of byte-identical and re-encoded copies, regardless of their labels."""
    first_index_by_hash: dict[str, int] = {}
    for index, record in enumerate(records):
        if record.sha256 and first_index_by_hash.setdefault(record.sha256, index) != index:
            yield first_index_by_hash[record.sha256], index
    unique_indices = list(first_index_by_hash.values())
    if len(unique_indices) < 2:
        return
    thumbnails = get_thumbnails([records[index] for index in unique_indices], stats_by_hash)
    descriptors = np.array(
        [cv2.resize(thumbnail, (8, 8), interpolation=cv2.INTER_AREA).ravel() for thumbnail in thumbnails],
        np.float32,
    )
    for first, second in sorted(
        find_nearest_pairs(descriptors, descriptors, 1, max_squared_distance=2.0**2 * descriptors.shape[1])
    ):
        is_same = (
            cv2.norm(thumbnails[first], thumbnails[second], cv2.NORM_INF) <= MAX_IDENTICAL_PIXEL_DIFFERENCE
        )
        if is_same and _are_objects_visible_in_thumbnail(
            records[unique_indices[first]], records[unique_indices[second]]
        ):
            yield unique_indices[first], unique_indices[second]


def _are_objects_visible_in_thumbnail(*records: ImageRecord) -> bool:
    """Return whether the median object is large enough for its absence to change a thumbnail."""
    sizes = np.concatenate(
        [box_sizes(record.objects.xyxy) / [record.width, record.height] for record in records]
    )
    return not len(sizes) or float(np.median(sizes)) * THUMBNAIL_SIZE_PX >= 1.5
