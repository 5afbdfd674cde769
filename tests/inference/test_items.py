from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sortline.inference.items import ItemPredictions
from sortline.inference.postprocessing import DecisionThresholds
from sortline.inference.second_stage import StageFusion, TwoStageDetector
from sortline.io.images import ResizeConfig
from sortline.ops.crops import CROP_MARGIN_FACTOR, convert_crop_to_image_boxes, crop_square
from sortline.structures.detections import Detections

BOX = (10, 10, 50, 50)
THRESHOLDS = DecisionThresholds([0.5] * 3, reject=[1, 2], uncertain_below=0.8)


def make_candidates(*scores):
    return Detections.from_arrays([BOX] * len(scores), range(len(scores)), scores)


@pytest.mark.parametrize(
    ("scores", "class_id", "uncertain", "reject"),
    [
        ((0.9, 0.03, 0.02), 0, False, False),
        ((0.55, 0.3, 0.1), 0, True, False),
        ((0.4, 0.3, 0.28), 0, True, True),  # split between two defects, and below every class's threshold
        ((0.01, 0.02, 0.9), 2, False, True),
    ],
)
def test_thresholds_report_item_once_when_class_is_ambiguous(scores, class_id, uncertain, reject):
    detections = THRESHOLDS.apply(make_candidates(*scores))
    assert (detections.class_id.tolist(), detections.uncertain[0], detections.reject[0]) == (
        [class_id],
        uncertain,
        reject,
    )
    assert THRESHOLDS.flag_candidates(make_candidates(*scores)).reject.tolist() == [reject] * 3


def test_thresholds_drop_item_when_objectness_is_low():
    assert not len(THRESHOLDS.apply(make_candidates(0.2, 0.1, 0.1)))
    assert not len(THRESHOLDS.apply(Detections.from_arrays()))


def test_thresholds_of_format_1_compare_each_class_separately():
    detections = Detections.from_arrays(
        [BOX, (11, 11, 50, 50), (90, 0, 140, 50), (90, 0, 140, 50)], [0, 1, 0, 1], [0.8, 0.3, 0.4, 0.15]
    )
    for preferred, class_id in (([], 0), ([1], 1)):
        thresholds = DecisionThresholds.from_dict({"scores": [0.5, 0.2], "preferred": preferred})
        assert thresholds.apply(detections).class_id.tolist() == [class_id]


def test_crop_classifier_updates_only_low_confidence_items():
    rows = np.float32([[*BOX, 0.55, 0, np.nan], [*BOX, 0.4, 1, np.nan], [60, 60, 90, 90, 0.99, 0, np.nan]])
    input_shapes = []

    def classify_crop(crop):
        input_shapes.append(crop.shape)
        return np.float32([[-0.25, -0.25, 0.25, 0.25, 0, 5]])

    detector = TwoStageDetector(
        lambda _: rows, ResizeConfig(96), 2, classify_crop, StageFusion(32, skip_confidence=0.9)
    )
    image = np.zeros((96, 96, 3), np.uint8)
    thresholds = DecisionThresholds([0.5] * 2)
    detections = detector.detect(image, thresholds)
    assert input_shapes == [(32, 32, 3)]
    assert detections.class_id.tolist() == [0, 1]
    assert detections.xyxy == pytest.approx(np.array([(60, 60, 90, 90), (17, 17, 43, 43)]))
    assert thresholds.apply(detector.predict_candidates(image)).score == pytest.approx(detections.score)
    assert replace(detector, crop_classifier=None).detect(image, thresholds).class_id.tolist() == [0, 0]


@given(st.integers(0, 500), st.integers(0, 300), st.integers(12, 400), st.floats(0.4, 1))
def test_convert_crop_to_image_boxes_inverts_crop_square(left, top, width, aspect):
    box = np.array([left, top, left + width, top + round(width * aspect)]) + 100
    image = np.zeros((900, 1100, 3), np.uint8)
    image[box[1] : box[3], box[0] : box[2]] = 255
    weights = crop_square(image, box.astype(float), 96)[..., 0] / 255
    positions = (np.arange(96) + 0.5) / 96 - 0.5
    center = np.array([weights.sum(axis=0) @ positions, weights.sum(axis=1) @ positions]) / weights.sum()
    half_size = np.array([weights[48].sum(), weights[:, 48].sum()]) / 96 / 2
    edges = np.concatenate([center - half_size, center + half_size])
    assert convert_crop_to_image_boxes(edges[None], box[None])[0] == pytest.approx(
        box, abs=0.3 * CROP_MARGIN_FACTOR * width / 96 + 0.1
    )


@given(st.integers(0, 2**32 - 1))
def test_item_predictions_round_trip_through_candidates(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(1, 20)
    probabilities = rng.dirichlet([1] * 4, count) * 0.9 + 0.025
    items = ItemPredictions(
        np.float32(rng.uniform(0, 99, (count, 4))),
        np.zeros(count),
        rng.uniform(0.1, 1, count),
        probabilities,
        rng.random(count),
    )
    restored = ItemPredictions.from_candidates(items.to_candidates(), 4)
    order, new_order = items.objectness.argsort(), restored.objectness.argsort()
    assert restored.probabilities[new_order] == pytest.approx(probabilities[order], abs=1e-5)
    assert restored.anomaly_score[new_order] == pytest.approx(items.anomaly_score[order])
    assert restored.xyxy[new_order] == pytest.approx(items.xyxy[order])
