"""The types and helpers that all parsers share. Coordinates are as in the file, not yet in image pixels."""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sortline.io.source import is_image_file
from sortline.ops.boxes import Box, Point, box_iou, compute_box_corners
from sortline.structures.issues import ValidationIssue

EXPORT_HINT = "Export the labels as COCO, YOLO or Pascal VOC."
ANY_CLASS = ""  # the class name of an ignore region that applies to all classes
# The exceptions that a document with an unexpected structure causes.
MALFORMED_DOCUMENT_ERRORS = (LookupError, TypeError, ValueError, AttributeError)


class LabelParseError(Exception):
    """One object or a whole label file cannot be parsed. `line` is 1-based."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


@dataclass(slots=True)
class LabelShape:
    class_name: str
    points: list[Point]  # two opposite corners of an axis-aligned box, or the vertices of a polygon
    line: int | None = None
    angle: float = math.nan  # degrees; NaN unless the file has it (a polygon's is computed later)
    ignored: bool = False
    score: float = 1.0
    box: Box | None = None  # xyxy, if the file has a box as well as the polygon
    sixth_column_value: float | None = None  # YOLO's unnamed sixth column
    has_class_index: bool = False  # `class_name` is an unresolved index into a class list
    is_rotated: bool = False  # the file has a rotation for this box
    # The type of a shape that marks an object but defines no box, such as a polyline.
    unsupported_type: str = ""


@dataclass(slots=True)
class ImageAnnotations:
    """The annotations of one image in one label file."""

    file: str
    format: str
    image_names: list[str]  # candidate names of the image, in order of priority
    image_size: tuple[float, float] = (0, 0)  # width and height that the file declares; (0, 0) if none
    is_normalized: bool = False  # points are fractions of the image size
    is_exif_transposed: bool = False  # the annotation tool applies the EXIF orientation before display
    annotator_index: int = 0  # 1 for the second annotation of one task, and so on
    split: str = ""  # empty unless the file has it
    line: int | None = None
    shapes: list[LabelShape] = field(default_factory=list)
    issues: list[ValidationIssue] = field(default_factory=list)

    def add_error(self, kind: str, message: str, line: int | None = None) -> None:
        """Record an issue that excludes the image, so that an unparsed object is not used as background."""
        self.issues.append(ValidationIssue("photo set aside", kind, self.file, message, line))

    @contextmanager
    def catch_parse_errors(self, line: int | None = None, message_prefix: str = "") -> Iterator[None]:
        """Catch the errors from parsing one object, and record them with `add_error`."""
        try:
            yield
        except (LabelParseError, *MALFORMED_DOCUMENT_ERRORS) as error:
            self.add_error("unreadable label", f"{message_prefix}{format_parse_error(error)}", line)


@dataclass
class LabelFile:
    annotations: list[ImageAnnotations]
    classes: list[str] = field(default_factory=list)  # in the file's own order, if it lists them
    issues: list[ValidationIssue] = field(default_factory=list)


def format_parse_error(error: Exception) -> str:
    if isinstance(error, LabelParseError):
        return str(error)
    if isinstance(error, KeyError):
        return f"{error} is missing. Add it, or export the labels again."
    return f"a value has the wrong form ({error}). Correct it, or export the labels again."


def parse_number(value: Any) -> float:
    try:
        number = float(value)
    except TypeError, ValueError:
        text = unicodedata.normalize("NFKC", str(value)).strip().replace("−", "-")
        if re.fullmatch(r"-?\d{1,3}(,\d{3})+\.\d+", text):  # 1,234.5
            text = text.replace(",", "")
        elif re.fullmatch(r"-?\d{1,3}((\.\d{3})+,\d+|([ ']\d{3})+([.,]\d+)?)", text):  # 1.234,5 or 1 234
            text = re.sub(r"[ ']|\.(?=.*,)", "", text)
        number = float(text.replace(",", ".")) if re.fullmatch(r"-?\d*[.,]?\d+", text) else math.nan
    except OverflowError:
        number = math.inf
    if not abs(number) < 1e9:
        raise LabelParseError(f"'{'' if value is None else value}' is not a number. Correct it.")
    return number


def parse_numbers(values: Mapping[str, Any], *keys: str) -> list[float]:
    return [parse_number(values[key]) for key in keys]


def is_number(value: Any) -> bool:
    try:
        parse_number(value)
    except LabelParseError:
        return False
    return True


def parse_image_size(width: Any, height: Any) -> tuple[float, float]:
    return (parse_number(width), parse_number(height)) if is_number(width) and is_number(height) else (0, 0)


def is_true(value: Any) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")


def parse_class_name(value: Any) -> str:
    if value is None or isinstance(value, list | dict) or not str(value).strip():
        raise LabelParseError("an object has no class. Give it one.")
    return re.sub(r"[\x00-\x1f]", " ", str(value))  # XML cannot hold control characters


def parse_points(values: list[Any]) -> list[Point]:
    """Parse a flat list x, y, x, y, ... into points."""
    if len(values) % 2:
        raise LabelParseError("an outline has an x without its y. Correct it.")
    numbers = [parse_number(value) for value in values]
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def convert_xywh_to_xyxy(left: float, top: float, width: float, height: float) -> Box:
    return left, top, left + width, top + height


def convert_cxcywh_to_xyxy(x: float, y: float, width: float, height: float) -> Box:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def make_box_shape(
    class_name: str, box: Box, clockwise: Any = None, pivot: Point | None = None
) -> LabelShape:
    """Create a shape from the xyxy `box`: two corners if `clockwise` is None, and otherwise four.

    `clockwise` is the rotation in degrees about `pivot`, which defaults to the box's center.
    """
    if clockwise is None:
        return LabelShape(class_name, [box[:2], box[2:]])
    degrees = parse_number(clockwise)
    return LabelShape(class_name, compute_box_corners(box, degrees, pivot), is_rotated=degrees % 360 != 0)


def are_boxes_close(first: Box, second: Box, tolerance: float, min_iou: float) -> bool:
    """Return whether all edges of two xyxy boxes are within `tolerance`, or their IoU reaches `min_iou`."""
    if max(abs(edge - other_edge) for edge, other_edge in zip(first, second, strict=True)) <= tolerance:
        return True
    return bool(box_iou(np.array([first]), np.array([second]))[0, 0] >= min_iou)


def sample_ellipse_points(
    x: float, y: float, x_radius: float, y_radius: float, clockwise: float
) -> list[Point]:
    angles = np.radians(np.arange(0, 360, 10))
    offsets = (x_radius * np.cos(angles) + 1j * y_radius * np.sin(angles)) * np.exp(
        1j * math.radians(clockwise)
    )
    return [(x + point.real, y + point.imag) for point in offsets.tolist()]


def get_base_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def get_image_stem(name: str) -> str:
    """Return `name` without its directory and image suffix. `1670577347.002843` keeps its dot."""
    name = get_base_name(name)
    return name.rpartition(".")[0] if is_image_file(name) else name


def infer_image_names(label_file: str, declared_name: Any = None) -> list[str]:
    """Return the candidate image names for a single-image `label_file`, in order of priority.

    The stem of `label_file` has priority over `declared_name`, which is often stale.
    """
    file_stem = get_base_name(label_file).rpartition(".")[0]
    base_name = get_base_name(str(declared_name or "")).strip()
    if not base_name:
        return [file_stem]
    return [base_name] if get_image_stem(base_name) == file_stem else [file_stem, base_name]
