"""The coordinate system of annotations: pixels or normalized, and before or after the EXIF transpose."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from sortline.data.formats.base import ImageAnnotations, LabelParseError
from sortline.io.images import TRANSPOSED_ORIENTATIONS
from sortline.ops.boxes import Point, polygon_to_xyxy
from sortline.structures.dataset import ImageRecord
from sortline.structures.issues import IssueAction

# Maps a normalized point of the stored image, for each EXIF orientation that swaps width and height.
EXIF_POINT_TRANSFORMS: dict[int, Callable[[float, float], Point]] = {
    5: lambda x, y: (y, x),
    6: lambda x, y: (1 - y, x),
    7: lambda x, y: (1 - y, 1 - x),
    8: lambda x, y: (y, 1 - x),
}
MAX_NORMALIZED_COORDINATE = 1.1
EDGE_TOLERANCE_PX = 2


@dataclass
class CoordinateTransform:
    """The transform from a label file's coordinates to pixels of the EXIF-transposed image."""

    record: ImageRecord
    source_size: tuple[float, float]  # image width and height, in the label file's units
    needs_exif_transpose: bool = False  # the points refer to the stored image
    issues: list[tuple[IssueAction, str, str]] = field(default_factory=list)  # action, kind and message

    def transform_points(self, points: list[Point]) -> list[Point]:
        width, height = self.record.width, self.record.height
        source_width, source_height = self.source_size
        if not self.needs_exif_transpose:
            return [(x * width / source_width, y * height / source_height) for x, y in points]
        normalized_points = (
            EXIF_POINT_TRANSFORMS[self.record.orientation](x / source_width, y / source_height)
            for x, y in points
        )
        return [(x * width, y * height) for x, y in normalized_points]

    def transform_angle(self, degrees: float) -> float:
        if not self.needs_exif_transpose:
            return degrees % 360
        transform_point = EXIF_POINT_TRANSFORMS[self.record.orientation]
        x, y = transform_point(0, 0)
        tip_x, tip_y = transform_point(math.cos(math.radians(degrees)), -math.sin(math.radians(degrees)))
        return math.degrees(math.atan2(y - tip_y, tip_x - x)) % 360


def infer_coordinate_transform(
    image_annotations: ImageAnnotations, record: ImageRecord
) -> CoordinateTransform:
    size = (record.width, record.height)
    declared_size = image_annotations.image_size if min(image_annotations.image_size) > 0 else size
    transform = CoordinateTransform(record, (1, 1) if image_annotations.is_normalized else declared_size)
    if not image_annotations.shapes:
        return transform
    is_normalized = image_annotations.is_normalized or _has_normalized_coordinates(image_annotations)
    if is_normalized and not image_annotations.is_normalized:
        transform.source_size = (1, 1)
        message = (
            f"the labels of {record.path} are fractions of its size, not pixels, and were read as fractions."
        )
        transform.issues.append(("mended", "fractions", message))
    if declared_size == size:
        is_orientation_determined = (
            min(image_annotations.image_size) > 0
            and record.orientation in TRANSPOSED_ORIENTATIONS
            and size != size[::-1]
        )
        if (
            record.orientation != 1
            and not image_annotations.is_exif_transposed
            and not is_orientation_determined
        ):
            message = (
                f"{record.path} has an EXIF rotation, and the file does not tell whether the labels were drawn "
                "before or after it. They are read as drawn on the upright photo. Check them with `sortline browse`."
            )
            transform.issues.append(("note", "EXIF frame unknown", message))
        return transform
    fits_image = is_normalized or _fits_image_size(image_annotations, size)
    fits_only_image = (
        fits_image and not is_normalized and not _fits_image_size(image_annotations, declared_size)
    )
    is_stored_size = declared_size == size[::-1] and record.orientation in TRANSPOSED_ORIENTATIONS
    has_same_aspect_ratio = math.isclose(declared_size[0] / declared_size[1], size[0] / size[1], rel_tol=0.02)
    if fits_only_image or (is_stored_size and image_annotations.is_exif_transposed):
        transform.source_size = (1, 1) if is_normalized else size
    elif is_stored_size:
        transform.needs_exif_transpose = True
        transform.issues.append(
            ("mended", "turned upright", f"the labels of {record.path} were turned upright.")
        )
    elif has_same_aspect_ratio and (is_normalized or not fits_image):
        message = f"the labels of {record.path} were scaled to the photo's size."
        transform.issues.append(("mended", "scaled to the photo's size", message))
    else:
        raise LabelParseError(
            f"the labels are for a {declared_size[0]:g}×{declared_size[1]:g} photo, but {record.path} is "
            f"{size[0]}×{size[1]}. Use the photo that was labelled, or correct the size in the file."
        )
    return transform


def _has_normalized_coordinates(image_annotations: ImageAnnotations) -> bool:
    """Return whether all points are within the first pixel, which no object in pixel coordinates is."""
    if any(
        max(point) > MAX_NORMALIZED_COORDINATE for shape in image_annotations.shapes for point in shape.points
    ):
        return False
    return any(value % 1 for shape in image_annotations.shapes for point in shape.points for value in point)


def _fits_image_size(image_annotations: ImageAnnotations, size: tuple[float, float]) -> bool:
    _, _, right, bottom = polygon_to_xyxy(
        [(0, 0), *(point for shape in image_annotations.shapes for point in shape.points)]
    )
    return right <= size[0] + EDGE_TOLERANCE_PX and bottom <= size[1] + EDGE_TOLERANCE_PX
