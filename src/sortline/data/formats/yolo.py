"""YOLO text: boxes, polygons, oriented boxes (OBB), and the tobacco paper's sixth column."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sortline.data.formats.base import (
    EXPORT_HINT,
    ImageAnnotations,
    LabelParseError,
    LabelShape,
    convert_cxcywh_to_xyxy,
    infer_image_names,
    is_number,
    parse_number,
)
from sortline.errors import SortlineError

# A rotated box's corner can lie far outside the image, but no normalized coordinate reaches this.
MAX_NORMALIZED_COORDINATE = 2.0
KEYPOINT_HINT = "Keypoints are not read. Export the labels for object detection."


def iter_rows(text: str) -> Iterator[tuple[int, list[str]]]:
    for line, content in enumerate(text.split("\n"), 1):
        content = content.partition("#")[0]
        if ";" in content or ("," in content and ("." in content or " " not in content.strip())):
            content = content.replace(";" if ";" in content else ",", " ")
        cells = content.split()
        if cells:
            yield line, cells


def is_yolo_text(text: str) -> bool:
    """Return whether `text` has YOLO rows, for a file with no image. Pixel coordinates do not qualify."""
    for _, cells in iter_rows(text[:2000]):
        if len(cells) >= 5 and all(map(is_number, cells)):
            return all(abs(parse_number(cell)) <= MAX_NORMALIZED_COORDINATE for cell in cells[1:5])
    return False


def parse_labels(file: str, text: str) -> ImageAnnotations:
    image_annotations = ImageAnnotations(file, "yolo", infer_image_names(file), is_normalized=True)
    for line, cells in iter_rows(text):
        try:
            image_annotations.shapes.append(parse_row(cells, line))
        except LabelParseError as error:
            image_annotations.add_error("unreadable label", str(error), line)
    return image_annotations


def parse_row(cells: Sequence[Any], line: int) -> LabelShape:
    if len(cells) < 5 or (len(cells) > 6 and len(cells) % 2 == 0):
        raise LabelParseError(
            f"the row has {len(cells)} values. YOLO needs a class, then x, y, width and height "
            f"or an outline's x y pairs. {KEYPOINT_HINT if len(cells) > 6 else ''}".strip()
        )
    class_name = parse_class_index(cells[0])
    values = list(map(parse_number, cells[1:]))
    sixth_column_value = values.pop() if len(values) == 5 else None
    if max(values) > MAX_NORMALIZED_COORDINATE:
        raise LabelParseError(
            f"{max(values):g} looks like pixels, but YOLO holds fractions of the photo's size. "
            "Divide by the photo's width and height."
        )
    if len(values) > 4:
        return LabelShape(
            class_name, list(zip(values[::2], values[1::2], strict=True)), line, has_class_index=True
        )
    box = convert_cxcywh_to_xyxy(*values)
    return LabelShape(
        class_name, [box[:2], box[2:]], line, sixth_column_value=sixth_column_value, has_class_index=True
    )


def parse_class_index(cell: Any) -> str:
    try:
        index = parse_number(cell)
    except LabelParseError:
        raise LabelParseError(
            f"'{cell}' is not a number, so it is not a YOLO class. Correct it. For another format: {EXPORT_HINT}"
        ) from None
    if index < 0 or index != int(index):
        raise LabelParseError(f"the class '{cell}' is not a whole number from 0. Correct it.")
    return str(int(index))


def reject_keypoint_rows(annotations: Sequence[ImageAnnotations]) -> None:
    """Add an error for each polygon row in a batch's `annotations` if the rows are boxes with keypoints."""
    polygons = [
        (image_annotations, shape)
        for image_annotations in annotations
        for shape in image_annotations.shapes
        if image_annotations.format == "yolo" and len(shape.points) > 2
    ]
    if len({len(shape.points) for _, shape in polygons}) != 1:
        return
    sample = polygons[:: len(polygons) // 200 + 1]
    if 2 * sum(_has_keypoints(shape) for _, shape in sample) > len(sample):
        for image_annotations, shape in polygons:
            image_annotations.add_error(
                "keypoints", f"the row is a box and its keypoints. {KEYPOINT_HINT}", shape.line
            )


def _has_keypoints(shape: LabelShape) -> bool:
    (x, y), (width, height), *other_points = shape.points
    values = [value for point in other_points for value in point]
    left, top, right, bottom = convert_cxcywh_to_xyxy(x, y, 1.2 * width, 1.2 * height)

    def is_inside(point_x: float, point_y: float) -> bool:
        return left <= point_x <= right and top <= point_y <= bottom

    if len(values) % 3 == 0 and set(values[2::3]) <= {0, 1, 2}:  # x, y and a visibility
        keypoints = list(zip(values[::3], values[1::3], strict=True))
        return 2 in values[2::3] or all(is_inside(*point) or point == (0, 0) for point in keypoints)
    # In a polygon, the second pair is a vertex near the others. Here it is a size, which rarely is.
    return not is_inside(width, height) and all(
        is_inside(*point) or point == (0, 0) for point in other_points
    )


def resolve_sixth_column(annotations: Sequence[ImageAnnotations], sixth_column: str) -> None:
    """Set the angle or score of each shape in a batch's `annotations` from its sixth column.

    `sixth_column` is "degrees", "radians", "confidence", "id" (discarded) or "auto", which raises
    `SortlineError` unless the values can only be degrees.
    """
    entries = [
        (image_annotations, shape, shape.sixth_column_value)
        for image_annotations in annotations
        for shape in image_annotations.shapes
        if shape.sixth_column_value is not None
    ]
    if entries and sixth_column == "auto":
        if not _is_sixth_column_degrees([shape for _, shape, _ in entries]):
            image_annotations, shape, _ = entries[0]
            raise SortlineError(
                f"{image_annotations.file}, line {shape.line}: the sixth column could be a confidence, an id, "
                "radians or degrees. Set ingest.sixth_column (on the command line, --sixth-column) to one of them."
            )
        sixth_column = "degrees"
    for _, shape, value in entries:
        if sixth_column == "confidence":
            shape.score = value
        elif sixth_column != "id":
            shape.angle = math.degrees(value) if sixth_column == "radians" else value


def _is_sixth_column_degrees(shapes: Sequence[LabelShape]) -> bool:
    values = np.array([shape.sixth_column_value for shape in shapes], float)
    if not 2 * math.pi + 0.01 < np.abs(values).max() <= 360:
        return False
    # Track IDs are integers from -1, and are not all multiples of 5.
    if (values % 1).any() or values.min() < -1 or not (values % 5).any():
        return True
    # A real angle correlates with the aspect ratio: the box is wide at 0° and tall at 90°.
    sizes = np.ptp([shape.points for shape in shapes], axis=1) + 1e-6
    log_aspect_ratios, horizontality = np.log(sizes[:, 0] / sizes[:, 1]), np.cos(np.radians(2 * values))
    if len(values) < 8 or min(log_aspect_ratios.std(), horizontality.std()) < 1e-3:
        return False
    return bool(np.corrcoef(log_aspect_ratios, horizontality)[0, 1] > 0.8)
