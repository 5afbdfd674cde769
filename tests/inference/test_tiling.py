import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sortline.inference.postprocessing import run_proposal_network
from sortline.inference.tiling import compute_tile_offsets
from sortline.io.images import ResizeConfig


def detect_blobs(image):
    """Stub network: return a box for the visible part of each white square, offset by up to one pixel."""
    stats = cv2.connectedComponentsWithStats((image[..., 0] == 255).astype(np.uint8))[2][1:, :4]
    jitter = np.random.default_rng(int(stats.sum())).uniform(-1, 1, (len(stats), 1))
    boxes = np.hstack([stats[:, :2], stats[:, :2] + stats[:, 2:]]) + jitter
    return np.hstack([boxes, np.tile([0.9, 0, np.nan], (len(stats), 1))]).astype(np.float32)


@given(st.integers(1, 6000), st.integers(160, 900), st.integers(0, 32))
def test_tile_offsets_cover_length_with_minimum_overlap(length, tile, overlap):
    starts = compute_tile_offsets(length, tile, overlap)
    assert (starts[0], starts[-1]) == (0, max(length - tile, 0))
    assert (np.diff(starts) <= tile - overlap).all()


@given(st.integers(0, 22), st.integers(0, 22), st.integers(520, 800), st.integers(60, 800))
@pytest.mark.integration
def test_sliced_inference_detects_each_object_once_for_any_seam_position(left, top, width, height):
    image, shapes = np.zeros((height, width, 3), np.uint8), set()
    corners = [(x, y) for y in range(top, height - 20, 23) for x in range(left, width - 20, 23)]
    for x, y in corners:
        image[y : y + 20, x : x + 20] = 255

    def run_network(tile):
        shapes.add(tile.shape)
        return detect_blobs(tile)

    detections = run_proposal_network(run_network, image, ResizeConfig(max(width, height), None, 256, 64))
    assert len(detections) == len(corners)
    expected = np.hstack([corners, np.add(corners, 20)])
    assert np.abs(detections.xyxy[:, None] - expected).max(axis=2).min(axis=0).max() <= 1
    assert len(shapes) == 1
    assert max(*shapes.pop()) == 256
