"""Converting label shapes to detections in image pixels, and fixing errors that are unambiguous."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from sortline.data.formats.base import (
    ANY_CLASS,
    ImageAnnotations,
    LabelParseError,
    LabelShape,
    are_boxes_close,
)
from sortline.data.loading.class_mapping import ClassMapping
from sortline.data.loading.coordinates import CoordinateTransform, infer_coordinate_transform
from sortline.ops.boxes import Box, Point, compute_major_axis_angle, polygon_to_xyxy
from sortline.structures.dataset import ImageRecord
from sortline.structures.detections import Detections
from sortline.structures.issues import IssueAction, ValidationIssue

# A box counts as out of bounds if clipping to the image leaves less than this fraction of its area.
MIN_CLIPPED_AREA_FRACTION = 0.8
# On a belt, a few objects in ten touch the image border. If a third are out of bounds, the box format is
# wrong.
MIN_IMPLAUSIBLE_BOX_FRACTION, MIN_IMPLAUSIBLE_BOX_COUNT = 1 / 3, 3


@dataclass
class ConvertedAnnotations:
    """The annotations of one image, converted to its pixel coordinates."""

    annotations: ImageAnnotations
    record: ImageRecord
    detections: Detections
    issues: list[ValidationIssue] = field(default_factory=list)
    out_of_bounds_count: int = 0  # boxes that lie mostly or entirely outside the image
    swapped_corner_count: int = 0  # boxes with their corners in the wrong order
    # Of those, the boxes that fit in the image when interpreted as xywh.
    plausible_xywh_count: int = 0

    def add_issue(self, action: IssueAction, kind: str, message: str, line: int | None = None) -> None:
        self.issues.append(
            ValidationIssue(action, kind, self.annotations.file, message, line, self.record.path)
        )


def is_axis_aligned_box(points: list[Point]) -> bool:
    if len(points) > 5:
        return False
    xs, ys = {x for x, _ in points}, {y for _, y in points}
    return len(points) <= 2 or (len(xs) <= 2 and len(ys) <= 2 and len(set(points)) != 3)


def is_rotated_box(shape: LabelShape) -> bool:
    return shape.is_rotated or (len(shape.points) == 4 and not is_axis_aligned_box(shape.points))


def convert_annotations(
    image_annotations: ImageAnnotations, record: ImageRecord, classes: ClassMapping, has_rotated_boxes: bool
) -> ConvertedAnnotations:
    """Convert `image_annotations` to detections in the pixels of `record`, and collect the issues.

    If the batch `has_rotated_boxes`, an axis-aligned box of four corners also gets an angle.
    """
    converted = ConvertedAnnotations(image_annotations, record, record.objects)  # `objects` is still empty
    try:
        transform = infer_coordinate_transform(image_annotations, record)
    except LabelParseError as error:
        converted.add_issue("photo set aside", "wrong size", str(error), image_annotations.line)
        return converted
    for action, kind, message in transform.issues:
        converted.add_issue(action, kind, message, image_annotations.line)
    shapes = [
        shape
        for shape in image_annotations.shapes
        if shape.class_name in classes.ids_by_name or _is_relevant_without_class(shape, classes)
    ]
    rows = []
    for shape in (shape for shape in shapes if not shape.unsupported_type):
        points = transform.transform_points(shape.points) or [(0.0, 0.0)]
        box = _compute_valid_box(shape, points, transform, converted)
        if not box:
            continue
        is_polygon = not is_axis_aligned_box(shape.points) or (has_rotated_boxes and len(points) == 4)
        angle = transform.transform_angle(shape.angle)
        if is_polygon and math.isnan(angle):
            angle = compute_major_axis_angle(points)
        polygon = [value for point in points for value in point] if is_polygon else None
        class_id = (
            _find_most_common_class(shapes, classes)
            if shape.class_name == ANY_CLASS
            else classes.ids_by_name[shape.class_name]
        )
        rows.append((box, class_id, shape.score, angle, shape.ignored, polygon))
        if shape.ignored:
            message = (
                "it is marked as a crowd, as difficult or to be ignored, so it is neither learned nor scored."
            )
            converted.add_issue("note", "ignored object", message, shape.line)
    converted.detections = Detections.from_arrays(*zip(*rows, strict=True))
    for shape in (shape for shape in shapes if shape.unsupported_type):
        _report_unsupported_shape(shape, transform.transform_points(shape.points), converted)
    if shapes and not rows and not any(issue.action == "photo set aside" for issue in converted.issues):
        message = f"no object of {record.path} can be used, and it must not train as background. Draw its boxes again."
        converted.add_issue("photo set aside", "no usable object", message, image_annotations.line)
    return converted


def _is_relevant_without_class(shape: LabelShape, classes: ClassMapping) -> bool:
    """Return whether `shape`, which has no class ID, is an ignore region or a shape to report."""
    return (
        not classes.is_ignored(shape.class_name)
        if shape.unsupported_type
        else shape.class_name == ANY_CLASS and bool(classes.names)
    )


def _find_most_common_class(shapes: Sequence[LabelShape], classes: ClassMapping) -> int:
    counts = Counter(
        classes.ids_by_name[shape.class_name] for shape in shapes if shape.class_name in classes.ids_by_name
    )
    return counts.most_common(1)[0][0] if counts else 0


def _compute_valid_box(
    shape: LabelShape, points: list[Point], transform: CoordinateTransform, converted: ConvertedAnnotations
) -> Box | None:
    """Return the xyxy box of `shape`, clipped to the image, or add an issue and return None."""
    record = converted.record
    unclipped_box = polygon_to_xyxy(
        transform.transform_points([shape.box[:2], shape.box[2:]]) if shape.box else points
    )
    box = _clip_box(unclipped_box, record)
    if shape.box and not are_boxes_close(
        box, _clip_box(polygon_to_xyxy(points), record), tolerance=3, min_iou=0.6
    ):
        message = f"in {record.path}, the box {_format_box(unclipped_box)} disagrees with its own outline, which spans "
        message += f"{_format_box(polygon_to_xyxy(points))}. Export the labels again."
        converted.add_issue("photo set aside", "bbox disagrees with outline", message, shape.line)
        return None
    if len(points) == 2 and _has_swapped_corners(shape):
        (x, y), (width, height) = points
        converted.swapped_corner_count += 1
        converted.plausible_xywh_count += (
            min(width, height) > 0 and x + width <= record.width + 1 and y + height <= record.height + 1
        )
    if unclipped_box[2] - unclipped_box[0] < 1e-3 or unclipped_box[3] - unclipped_box[1] < 1e-3:
        converted.add_issue("object set aside", "no area", "the box has no area. Draw it again.", shape.line)
        return None
    if box[2] <= box[0] or box[3] <= box[1]:
        converted.out_of_bounds_count += 1
        converted.add_issue(
            "object set aside", "outside", "the box lies outside the photo. Draw it again.", shape.line
        )
        return None
    if box != unclipped_box:
        converted.out_of_bounds_count += is_axis_aligned_box(shape.points) and _compute_box_area(
            box
        ) < MIN_CLIPPED_AREA_FRACTION * _compute_box_area(unclipped_box)
        converted.add_issue("mended", "past the edge", "the box was cut at the photo's edge.", shape.line)
    if len(points) == 2 and _has_swapped_corners(shape):
        converted.add_issue("mended", "swapped corners", "the box's corners were put in order.", shape.line)
    return box


def _clip_box(box: Box, record: ImageRecord) -> Box:
    return max(box[0], 0), max(box[1], 0), min(box[2], record.width), min(box[3], record.height)


def _compute_box_area(box: Box) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])


def _format_box(box: Box) -> str:
    return f"({', '.join(f'{edge:.0f}' for edge in box)})"


def _has_swapped_corners(shape: LabelShape) -> bool:
    (left, top), (right, bottom) = shape.points
    return left > right or top > bottom


def _report_unsupported_shape(
    shape: LabelShape, points: list[Point], converted: ConvertedAnnotations
) -> None:
    """Exclude only `shape` if it lies inside a box, and otherwise the image, which has an unboxed object."""
    if points:
        left, top, right, bottom = polygon_to_xyxy(points)
        boxes = converted.detections.xyxy + [-2, -2, 2, 2]  # noqa: RUF005 (an array)
        if ((boxes[:, :2] <= [left, top]) & (boxes[:, 2:] >= [right, bottom])).all(axis=1).any():
            message = (
                f"a {shape.unsupported_type} of '{shape.class_name}' lies inside another object's box, "
                "and is not used."
            )
            converted.add_issue("object set aside", "not an area", message, shape.line)
            return
    message = (
        f"a {shape.unsupported_type} of '{shape.class_name}' in {converted.record.path} gives no box, "
        "and the object must not train as background. Draw a box or a polygon, or list the class in ingest.ignore."
    )
    converted.add_issue("photo set aside", "unusable shape", message, shape.line)


def reject_implausible_batch(batch: Sequence[ConvertedAnnotations]) -> None:
    """Exclude all images of `batch` if so many boxes are invalid that the box format must be wrong."""
    box_count = sum(len(converted.annotations.shapes) for converted in batch)
    out_of_bounds_count = sum(converted.out_of_bounds_count for converted in batch)
    swapped_corner_count = sum(converted.swapped_corner_count for converted in batch)
    min_count = max(MIN_IMPLAUSIBLE_BOX_COUNT, MIN_IMPLAUSIBLE_BOX_FRACTION * box_count)
    if out_of_bounds_count >= min_count:
        cause = f"{out_of_bounds_count} of this batch's {box_count} boxes lie far outside their photos"
    elif (
        swapped_corner_count >= min_count
        and sum(converted.plausible_xywh_count for converted in batch) >= 0.9 * swapped_corner_count
    ):
        cause = (
            f"in {swapped_corner_count} of this batch's {box_count} boxes, "
            "the second corner looks like a width and a height"
        )
    else:
        return
    for converted in batch:
        message = (
            f"{cause}, so the numbers do not mean what {converted.annotations.format} says. "
            "Check whether they are corners, centres or sizes, and for which photo size, "
            "and export the labels again."
        )
        converted.issues = [issue for issue in converted.issues if issue.action != "mended"]
        converted.add_issue("photo set aside", "implausible boxes", message, converted.annotations.line)
