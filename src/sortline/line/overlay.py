"""Drawing of tracks, the region, the counting line and the counts on a frame."""

import cv2
import numpy as np

from sortline.line.view import FrameSnapshot
from sortline.structures.detections import Detections
from sortline.visualization import draw_boxes, get_class_color

IMPURITY_COLOR = (255, 0, 0)
GUIDE_COLOR = (255, 220, 0)


def annotate_frame(snapshot: FrameSnapshot) -> np.ndarray:
    """Return an annotated RGB copy of the frame. Counted items have thick boxes, and impurities red boxes."""
    classes = snapshot.classes
    image = snapshot.image.copy()
    for is_counted in (False, True):
        items = [item for item in snapshot.items if item.is_counted == is_counted]
        detections = Detections.from_arrays(
            [item.xyxy for item in items],
            [classes.index(item.name) for item in items],
            angle=[item.angle for item in items],
        )
        image = draw_boxes(image, detections, thickness=1 + 2 * is_counted)
    for item in snapshot.items:
        _draw_text(image, str(item.id), item.xyxy[:2] + np.array([2, 14]), (255, 255, 255))
    for box in snapshot.impurities:
        cv2.rectangle(image, *box.round().astype(int).reshape(2, 2).tolist(), IMPURITY_COLOR, 3)
        _draw_text(image, "impurity", box[:2] - np.array([0, 6]), IMPURITY_COLOR)
    cv2.polylines(image, [snapshot.region.points.round().astype(np.int32)], True, GUIDE_COLOR)
    if snapshot.line:
        axis, position = snapshot.line
        endpoints = snapshot.region.bounds.reshape(2, 2).copy()
        endpoints[:, axis] = position
        cv2.line(image, *endpoints.astype(int).tolist(), GUIDE_COLOR)
    for class_id, name in enumerate(classes):
        # OpenCV's Hershey fonts support only ASCII.
        label = f"{name if name.isascii() else f'class {class_id + 1}'}: {snapshot.counts.get(name, 0)}"
        _draw_text(image, label, np.array([6, 18 * (class_id + 1)]), get_class_color(class_id))
    return image


def _draw_text(image: np.ndarray, text: str, origin: np.ndarray, color: tuple[int, int, int]) -> None:
    for stroke_color, thickness in (((0, 0, 0), 3), (color, 1)):
        cv2.putText(
            image,
            text,
            origin.astype(int).tolist(),
            cv2.FONT_HERSHEY_SIMPLEX,
            0.5,
            stroke_color,
            thickness,
            cv2.LINE_AA,
        )
