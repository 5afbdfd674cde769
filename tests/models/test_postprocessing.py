import numpy as np
import pytest
import torch

from sortline.inference.items import ItemPredictions
from sortline.models.postprocessing import DetectorWithPostprocessing, ScoreCalibration
from sortline.structures.detections import Detections


class StubNetwork(torch.nn.Linear):
    """Outputs three anchor points on one item, of which one is poorly localized, and one isolated point."""

    def forward(self, _image):
        boxes = [(0, 0, 100, 100), (4, 0, 104, 100), (0, 0, 100, 155), (300, 0, 400, 100)]
        scores = [(0.6, 0.2), (0.2, 0.6), (0.7, 0.01), (0.79, 0.01)]
        return torch.tensor([boxes]).float(), torch.tensor([scores])


def predict_items(calibration):
    rows = DetectorWithPostprocessing(StubNetwork(1, 1), 10, 0.6, calibration=calibration).run_inference(
        np.zeros((32, 32, 3), np.uint8)
    )
    return ItemPredictions.from_candidates(Detections.from_arrays(rows[:, :4], rows[:, 5], rows[:, 4]), 2)


def test_box_voting_combines_box_class_and_objectness():
    items = predict_items(ScoreCalibration())
    voted_index, isolated_index = items.xyxy[:, 0].argsort()
    assert items.xyxy[voted_index] == pytest.approx([2, 0, 102, 100], abs=1e-3)
    assert items.probabilities[voted_index] == pytest.approx([0.5, 0.5], abs=1e-3)
    assert items.objectness[voted_index] > items.objectness[isolated_index]


def test_box_voting_averages_axes():
    class OrientedStubNetwork(StubNetwork):
        def forward(self, image):
            double_angles = torch.deg2rad(2 * torch.tensor([[176.0, 8, 90, 45]]))
            return *super().forward(image), torch.stack([double_angles.cos(), double_angles.sin()], dim=2)

    detector = DetectorWithPostprocessing(
        OrientedStubNetwork(1, 1), 10, 0.6, [True, True], ScoreCalibration()
    )
    rows = detector.run_inference(np.zeros((32, 32, 3), np.uint8))
    assert set(rows[:, 6].round().tolist()) == {2, 45, 90}


def test_score_calibration_changes_scores_but_not_boxes():
    baseline, calibrated = (
        predict_items(ScoreCalibration()),
        predict_items(ScoreCalibration(shift=2, class_weight=0.5)),
    )
    assert calibrated.xyxy == pytest.approx(baseline.xyxy)
    assert (calibrated.objectness > baseline.objectness).all()
    assert 0.5 < calibrated.probabilities.max() < baseline.probabilities.max()
