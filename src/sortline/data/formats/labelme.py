"""LabelMe and X-AnyLabeling JSON."""

import math
from collections import defaultdict
from typing import Any

import cv2
import numpy as np

from sortline.data.formats.base import (
    ANY_CLASS,
    ImageAnnotations,
    LabelFile,
    LabelShape,
    convert_cxcywh_to_xyxy,
    infer_image_names,
    is_true,
    make_box_shape,
    parse_class_name,
    parse_image_size,
    parse_number,
)
from sortline.ops.boxes import compute_major_axis_angle, polygon_to_xyxy
from sortline.structures.issues import ValidationIssue

POLYGON_SHAPE_TYPES = (None, "polygon", "rotation", "oriented_rectangle", "quadrilateral", "cuboid")
# LabelMe's own converters give these two labels a fixed meaning.
IGNORE_LABEL, BACKGROUND_LABEL = "__ignore__", "_background_"


def matches_format(document: Any) -> bool:
    return isinstance(document, dict) and "shapes" in document


def parse_labels(file: str, document: dict[str, Any]) -> LabelFile:
    size = parse_image_size(document.get("imagewidth"), document.get("imageheight"))
    image_annotations = ImageAnnotations(
        file, "labelme", infer_image_names(file, document.get("imagepath")), size
    )
    # As in LabelMe's converters, polygons with equal label and group_id are one object. Boxes are not.
    groups: dict[object, list[LabelShape]] = defaultdict(list)
    for shape_number, entry in enumerate(document["shapes"], 1):
        with image_annotations.catch_parse_errors(message_prefix=f"shape {shape_number}: "):
            shape = _parse_shape(entry)
            if shape.class_name == BACKGROUND_LABEL:
                message = (
                    f"shape {shape_number} has LabelMe's label {BACKGROUND_LABEL}, so it is not an object."
                )
                image_annotations.issues.append(ValidationIssue("note", "background shape", file, message))
                continue
            is_part = entry.get("group_id") is not None and entry.get("shape_type") in (
                None,
                "polygon",
                "mask",
            )
            groups[(shape.class_name, entry["group_id"]) if is_part else shape_number].append(shape)
    for parts in groups.values():
        image_annotations.shapes.append(_merge_shapes(parts) if len(parts) > 1 else parts[0])
        message = (
            f"an outline of '{parts[0].class_name}' shares its group_id with another, so they are one object."
        )
        image_annotations.issues += [ValidationIssue("note", "part of an object", file, message)] * (
            len(parts) - 1
        )
    return LabelFile([image_annotations])


def _parse_shape(entry: dict[str, Any]) -> LabelShape:
    class_name, shape_type = parse_class_name(entry["label"]), entry.get("shape_type")
    points = [(parse_number(x), parse_number(y)) for x, y in entry["points"]]
    if shape_type == "circle":
        diameter = 2 * math.dist(*points)
        shape = make_box_shape(class_name, convert_cxcywh_to_xyxy(*points[0], diameter, diameter))
    elif shape_type in ("rectangle", "mask"):
        # A box may be dragged from any corner, so its points are valid in any order.
        shape = make_box_shape(class_name, polygon_to_xyxy(points))
    else:
        shape = LabelShape(
            class_name,
            points,
            is_rotated=shape_type == "rotation",
            unsupported_type="" if shape_type in POLYGON_SHAPE_TYPES else str(shape_type),
        )
    shape.ignored = is_true(entry.get("difficult")) or class_name == IGNORE_LABEL
    if class_name == IGNORE_LABEL:
        shape.class_name = ANY_CLASS
    return shape


def _merge_shapes(parts: list[LabelShape]) -> LabelShape:
    """Merge `parts` into one box. It has no polygon, since their convex hull would include the occluder."""
    points = [point for part in parts for point in part.points]
    shape = make_box_shape(parts[0].class_name, polygon_to_xyxy(points))
    shape.angle = compute_major_axis_angle(cv2.convexHull(np.array(points, np.float32))[:, 0].tolist())
    shape.ignored = any(part.ignored for part in parts)
    return shape
