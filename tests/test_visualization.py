import numpy as np

from sortline.structures.detections import Detections
from sortline.visualization import draw_labeled_boxes

BLANK_IMAGE = np.zeros((100, 200, 3), np.uint8)


def draw_detection(name, score=0.9, box=(20, 40, 60, 80)):
    return draw_labeled_boxes(BLANK_IMAGE, Detections.from_arrays([box], [0], [score]), [name])


def test_labeled_boxes_show_class_and_score_above_box():
    assert draw_detection("shell")[:38].any()
    assert (draw_detection("shell") != draw_detection("husk")).any()
    assert (draw_detection("shell") != draw_detection("shell", 0.4)).any()


def test_labeled_boxes_keep_text_inside_image_when_box_is_in_corner():
    assert draw_detection("shell", box=(195, 0, 200, 5))[:14, 160:190].any()


def test_labeled_boxes_show_class_number_when_no_font_has_glyphs():
    assert (draw_detection("\U0010fffd") == draw_detection("class 1")).all()
