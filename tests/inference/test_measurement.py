import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sortline
from sortline.cli.sizes import build_size_estimator
from sortline.errors import SortlineError
from sortline.inference.measurement import SizeEstimator
from sortline.io import images
from sortline.io.files import read_json
from sortline.ops.boxes import compute_box_corners
from support.helpers import run_command, write_files
from support.stub_detector import write_stub_detector

SUPERSAMPLING_FACTOR = 4
NUT, BELT = (190, 150, 90), (40, 70, 140)


def make_ellipse(x, y, length, width, degrees):
    center, axes = (100 * x, 100 * y), (50 * length, 50 * width)
    return cv2.ellipse2Poly(center, axes, degrees, 0, 360, 3) / 100


def render_shapes(*shapes, item=NUT, belt=BELT):
    """Render `shapes` as a camera would: averaged in linear intensity, with noise."""
    intensity = np.full(
        (200 * SUPERSAMPLING_FACTOR, 240 * SUPERSAMPLING_FACTOR, 3), (np.array(belt) / 255) ** 2.2, np.float32
    )
    for shape in shapes:
        points = ((np.array(shape) * SUPERSAMPLING_FACTOR - 0.5) * 16).round().astype(np.int32)
        cv2.fillPoly(intensity, [points], ((np.array(item) / 255) ** 2.2).tolist(), shift=4)
    image = 255 * cv2.resize(intensity, (240, 200), interpolation=cv2.INTER_AREA) ** (1 / 2.2)
    return (image + np.random.default_rng(0).normal(0, 2, image.shape)).clip(0, 255).astype(np.uint8)


def get_bounding_box(shape, padding=0):
    return np.concatenate([np.min(shape, axis=0) - padding, np.max(shape, axis=0) + padding])


@given(st.integers(70, 150), st.integers(30, 65), st.integers(0, 179), st.integers(-1, 4), st.booleans())
@pytest.mark.integration
def test_measure_box_measures_ellipse_at_any_angle_in_loose_box(length, width, degrees, padding, is_dark):
    shape = make_ellipse(120, 100, length, width, degrees)
    image = render_shapes(shape, item=BELT, belt=NUT) if is_dark else render_shapes(shape)
    size = SizeEstimator(0.25).measure_box(image, get_bounding_box(shape, padding)).size
    assert size["length_mm"] == pytest.approx(length / 4, rel=0.02)
    assert size["width_mm"] == pytest.approx(width / 4, rel=0.03)
    assert size["area_mm2"] == pytest.approx(np.pi * length * width / 64, rel=0.04)
    assert not size["truncated"]


@pytest.mark.parametrize("degrees", [0, 15, 45, 70, 90, 130])
@pytest.mark.parametrize(("length", "width"), [(100, 40), (60, 60), (140, 14)])
def test_measure_box_returns_side_lengths_of_rectangle(degrees, length, width):
    shape = compute_box_corners(
        (120 - length / 2, 100 - width / 2, 120 + length / 2, 100 + width / 2), degrees
    )
    size = SizeEstimator(1).measure_box(render_shapes(shape), get_bounding_box(shape)).size
    assert size["length_mm"] == pytest.approx(length, rel=0.03)
    assert size["width_mm"] == pytest.approx(width, abs=1.5)


@pytest.mark.parametrize(
    "other",
    [make_ellipse(141, 79, 110, 36, 45), make_ellipse(150, 110, 110, 30, 135)],
    ids=["touching", "crossing"],
)
def test_measure_box_excludes_neighbor_of_same_color(other):
    shape = make_ellipse(120, 100, 110, 36, 45)
    size = SizeEstimator(1).measure_box(render_shapes(shape, other), get_bounding_box(shape)).size
    assert (size["length_mm"], size["width_mm"]) == pytest.approx((110, 36), rel=0.05)


def test_measure_box_supports_non_square_pixels():
    shape = make_ellipse(120, 100, 120, 40, 0)
    size = (
        build_size_estimator("0.1:0.6", None, None, None)
        .measure_box(render_shapes(shape), get_bounding_box(shape))
        .size
    )
    assert (size["length_mm"], size["width_mm"]) == pytest.approx((24, 12), rel=0.03)


def test_size_limits_skip_minimum_when_item_is_truncated():
    complete, truncated = make_ellipse(120, 100, 100, 40, 0), make_ellipse(10, 40, 100, 40, 0)
    image = render_shapes(complete, truncated)
    boxes = np.array(
        [get_bounding_box(complete), get_bounding_box(truncated).clip(0), get_bounding_box(complete)]
    )
    first, second, third = build_size_estimator("1", "110:", ":30", "100:9000").measure_boxes(image, boxes)
    assert first.reasons == third.reasons == ["too short", "too wide"]
    assert second.size["truncated"]
    assert second.reasons == ["too wide"]


@pytest.mark.integration
def test_predict_returns_same_sizes_in_cli_and_python(tmp_path):
    image = render_shapes(
        make_ellipse(60, 50, 22, 22, 0),
        make_ellipse(160, 120, 22, 16, 0),
        item=(200, 20, 20),
        belt=(220,) * 3,
    )
    write_files(tmp_path, {"balls.png": images.encode_png(image)})
    model = write_stub_detector(tmp_path)
    options = ["--output", "output", "--mm-per-px", 0.5, "--width-mm", "10:"]
    run_command("sortline", "predict", model, "balls.png", *options, cwd=tmp_path)
    annotations = read_json(tmp_path / "output/detections.json")["annotations"]
    detections = sortline.Detector(model, "onnx").predict(
        image, mm_per_px=0.5, size_limits={"width_mm": (10, None)}
    )
    sizes = [(detection.length_mm, detection.width_mm, detection.reject) for detection in detections]
    assert [(row["length_mm"], row["width_mm"], row["reject"]) for row in annotations] == sizes
    assert np.array(sorted(sizes, key=lambda size: size[1])) == pytest.approx(
        np.array([(11, 8, 1), (11, 11, 0)]), abs=0.4
    )
    assert all(row["segmentation"] for row in annotations)


@given(st.lists(st.floats(0, 60, width=32), min_size=4, max_size=4), st.integers(0, 3))
@pytest.mark.integration
def test_measure_box_returns_finite_sizes_for_any_box(coordinates, seed):
    image = np.random.default_rng(seed).integers(0, 1 + 85 * seed, (50, 60, 3), np.uint8)
    box = np.sort(np.reshape(coordinates, (2, 2)), axis=0).ravel()
    assert np.isfinite(list(SizeEstimator(1).measure_box(image, box).size.values())).all()


@pytest.mark.parametrize(
    ("scale", "length", "message"),
    [
        ("0,25", None, "such as 0.25"),
        ("0", None, "above 0"),
        ("nan", None, "above 0"),
        (None, "20:35", "need the scale"),
        ("1", "20", "must look like"),
        ("1", "35:20", "below its upper"),
    ],
)
def test_build_size_estimator_rejects_invalid_scale_or_limit(scale, length, message):
    with pytest.raises(SortlineError, match=message):
        build_size_estimator(scale, length, None, None)
