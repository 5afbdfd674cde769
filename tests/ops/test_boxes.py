import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sortline.ops.boxes import (
    box_iou,
    compute_angle_difference,
    compute_axis_endpoints,
    compute_box_corners,
    compute_major_axis_angle,
    polygon_to_xyxy,
)

angles = st.floats(-720, 720)
boxes = st.builds(
    lambda x, y, w, h: np.array([[x, y, x + w, y + h]]), *[st.floats(0, 500)] * 2, *[st.floats(1, 500)] * 2
)


def test_angle_difference_wraps_at_180_unless_directed():
    assert compute_angle_difference(np.array(179), np.array(1)) == 2
    assert compute_angle_difference(np.array(179), np.array(1), directed=True) == 178


def test_box_corners_swap_width_and_height_when_rotated_90_degrees():
    wide, tall = compute_box_corners((-50, -25, 50, 25)), compute_box_corners((-25, -50, 25, 50), 90)
    assert polygon_to_xyxy(tall) == pytest.approx(polygon_to_xyxy(wide))
    assert (
        compute_angle_difference(
            np.array(compute_major_axis_angle(wide)), np.array(compute_major_axis_angle(tall))
        )
        < 1e-3
    )


def test_major_axis_angle_is_nan_when_polygon_is_round_or_square():
    circle = [
        (30 * math.cos(radians), 30 * math.sin(radians))
        for radians in np.linspace(0, 2 * math.pi, 40, endpoint=False)
    ]
    assert math.isnan(compute_major_axis_angle(circle))
    assert math.isnan(compute_major_axis_angle(compute_box_corners((0, 0, 50, 50), 30)))


def test_major_axis_angle_is_positive_counterclockwise():
    assert compute_major_axis_angle([(0, 100), (100, 0), (105, 5), (5, 105)]) == pytest.approx(45)
    assert compute_axis_endpoints(np.array([[0.0, 0, 100, 100]]), np.array([45.0]))[0] == pytest.approx(
        np.array([[0, 100], [100, 0]])
    )


@given(angles, st.floats(1.3, 30))
def test_major_axis_angle_equals_box_rotation(clockwise, elongation):
    angle = compute_major_axis_angle(
        compute_box_corners((3000, 2000, 3000 + 20 * elongation, 2020), clockwise)
    )
    assert compute_angle_difference(np.array(angle), np.array(-clockwise)) < 0.01


@given(angles, angles)
def test_angle_difference_is_at_most_90_and_ignores_direction(first, second):
    difference = compute_angle_difference(np.array(first), np.array(second))
    assert 0 <= difference <= 90
    assert difference == pytest.approx(
        compute_angle_difference(np.array(second + 180), np.array(first)), abs=1e-6
    )


@given(boxes, boxes)
def test_box_iou_is_symmetric_and_bounded(first, second):
    assert box_iou(first, second) == pytest.approx(box_iou(second, first))
    assert 0 <= box_iou(first, second) <= 1 + 1e-9
    assert box_iou(first, first) == pytest.approx(1)
