"""Square crops around boxes: the input of the crop classifier."""

import cv2
import numpy as np

from sortline.ops.boxes import box_centers, box_sizes

CROP_MARGIN_FACTOR = 1.3  # crop side / longer box side


def crop_square(
    image: np.ndarray, xyxy: np.ndarray, crop_size: int, margin: float = CROP_MARGIN_FACTOR
) -> np.ndarray:
    """Extract a square crop centered on one box, with replicate padding outside the image.

    Args:
        image: Array of shape (height, width, 3).
        xyxy: Box of shape (4,), in pixels of `image`.
        crop_size: Width and height of the result, in pixels.
        margin: Side of the cropped window, as a multiple of the box's longer side.
    """
    left, top, right, bottom = xyxy.tolist()
    window_size = max(right - left, bottom - top, 1) * margin
    x = (left + right - window_size) / 2
    y = (top + bottom - window_size) / 2
    # Downsample by area averaging first, to avoid aliasing.
    block_size = max(1, int(window_size / crop_size))
    height, width = image.shape[:2]
    window_left = min(max(int(x) - block_size, 0), width - 1)
    window_top = min(max(int(y) - block_size, 0), height - 1)
    window = image[
        window_top : int(y + window_size) + 2 * block_size + 1,
        window_left : int(x + window_size) + 2 * block_size + 1,
    ]
    block_size = min(block_size, *window.shape[:2])
    if block_size > 1:
        row_count = window.shape[0] // block_size
        column_count = window.shape[1] // block_size
        window = cv2.resize(
            window[: row_count * block_size, : column_count * block_size],
            (column_count, row_count),
            interpolation=cv2.INTER_AREA,
        )
    scale = crop_size / window_size
    # OpenCV coordinates refer to pixel centers, and box coordinates to pixel corners.
    offset = (scale * block_size - 1) / 2
    matrix = np.array(
        [
            [scale * block_size, 0, (window_left - x) * scale + offset],
            [0, scale * block_size, (window_top - y) * scale + offset],
        ]
    )
    return cv2.warpAffine(window, matrix, (crop_size, crop_size), borderMode=cv2.BORDER_REPLICATE)


def convert_crop_to_image_boxes(normalized_xyxy: np.ndarray, xyxy: np.ndarray) -> np.ndarray:
    """Convert (N, 4) boxes, relative to the center and side of each `xyxy` box's crop, to image pixels."""
    return (
        np.tile(box_centers(xyxy), 2)
        + normalized_xyxy * np.maximum(box_sizes(xyxy).max(axis=1, keepdims=True), 1) * CROP_MARGIN_FACTOR
    )
