import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sortline import Orderliness, SortlineError
from sortline.structures.detections import Detections
from support.helpers import make_box_row

CLASSES = ["strand", "Support"]


def compute_grade(orderliness, objects):
    return orderliness.describe_angle(orderliness.compute_mean_angle(objects, CLASSES, 200, 200))


@given(st.floats(0, 180))
def test_grade_is_invariant_to_reference_rotation(rotation):
    for deviation, grade in ((10, "Excellent"), (20, "Good"), (40, "Poor")):
        objects = make_box_row([1, 0, 0], angle=(rotation + np.array([0, deviation, -deviation])) % 180)
        assert compute_grade(Orderliness("support"), objects) == {"degrees": deviation, "grade": grade}


def test_grade_is_poor_for_random_angles_unless_limits_are_raised():
    objects = make_box_row([0] * 200, angle=np.random.default_rng(0).uniform(0, 180, 200))
    assert compute_grade(Orderliness(direction=0), objects)["grade"] == "Poor"
    assert compute_grade(Orderliness(direction=0, limits=(30, 60)), objects)["grade"] == "Good"


@pytest.mark.parametrize("classes", [[], [0], [1]])
def test_grade_is_none_without_strands_or_reference(classes):
    objects = make_box_row(classes, angle=[5] * len(classes))
    assert compute_grade(Orderliness("support"), objects) == {"degrees": None, "grade": None}


def test_position_rule_uses_direction_from_image_center():
    above_center = Detections.from_arrays([(80, 10, 120, 20)], [0], angle=[0])
    assert compute_grade(Orderliness(direction=0), above_center)["degrees"] == 0
    assert compute_grade(Orderliness(direction=0, rule="position"), above_center)["degrees"] == 90


def test_compute_mean_angle_rejects_misspelled_reference():
    with pytest.raises(SortlineError, match="Did you mean 'Support'"):
        compute_grade(Orderliness("suport"), Detections.from_arrays())
