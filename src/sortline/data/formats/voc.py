"""Pascal VOC XML, with the rotated boxes of roLabelImg and CVAT, and the polygons of LabelMe's XML."""

import math
import re
from typing import Any

from sortline.data.formats.base import (
    EXPORT_HINT,
    ImageAnnotations,
    LabelFile,
    LabelParseError,
    LabelShape,
    convert_cxcywh_to_xyxy,
    infer_image_names,
    is_true,
    make_box_shape,
    parse_class_name,
    parse_image_size,
    parse_number,
)
from sortline.ops.boxes import polygon_to_xyxy

IMAGE_METADATA_TAGS = {"folder", "filename", "path", "source", "owner", "size", "imagesize", "segmented"}
GEOMETRY_TAGS = (
    "bndbox",
    "robndbox",
    "polygon",
    "box",
    "bbox",
    "rect",
    "points",
    "pt",
    "xmin",
    "x1",
    "x",
    "mask",
)


def parse_labels(file: str, root: Any) -> LabelFile:
    size = parse_image_size(
        root.findtext("size/width") or root.findtext("imagesize/ncols"),
        root.findtext("size/height") or root.findtext("imagesize/nrows"),
    )
    image_annotations = ImageAnnotations(
        file, "voc", infer_image_names(file, root.findtext("filename")), size
    )
    image_annotations.is_exif_transposed = root.findtext("owner/name") == "Label Studio"
    for child in root.iterfind("*"):
        elements = [child] if child.tag == "object" else child.findall("object")
        for element in elements:
            if not is_true(element.findtext("deleted")):
                with image_annotations.catch_parse_errors(element.sourceline):
                    image_annotations.shapes.append(_parse_object(element))
        if (
            not elements
            and child.tag not in IMAGE_METADATA_TAGS
            and any(True for _ in child.iter(*GEOMETRY_TAGS))
        ):
            message = f"<{child.tag}> holds an object, but Pascal VOC has no such element. {EXPORT_HINT}"
            image_annotations.add_error("unreadable label", message, child.sourceline)
    return LabelFile([image_annotations])


def _parse_object(element: Any) -> LabelShape:
    shape = _parse_shape(parse_class_name(element.findtext("name")), element)
    shape.line = element.sourceline
    shape.ignored = is_true(element.findtext("difficult"))
    shape.score = parse_number(element.findtext("score") or 1)
    if element.findtext("angle"):
        shape.angle = parse_number(element.findtext("angle"))
    return shape


def _parse_shape(class_name: str, element: Any) -> LabelShape:
    rotated_box = element.find("robndbox")
    if rotated_box is not None:
        *box, radians = _parse_child_numbers(rotated_box, "cx", "cy", "w", "h", "angle")
        return make_box_shape(class_name, convert_cxcywh_to_xyxy(*box), clockwise=math.degrees(radians))
    boxes = element.findall("bndbox") or element.findall("segm/box")
    if len(boxes) > 1:
        raise LabelParseError(f"one <object> has {len(boxes)} boxes. {EXPORT_HINT}")
    if boxes:
        left, top, right, bottom = _parse_child_numbers(boxes[0], "xmin", "ymin", "xmax", "ymax")
        rotation = element.findtext("attributes/attribute[name='rotation']/value")
        return make_box_shape(class_name, (left, top, right, bottom), clockwise=rotation)
    points = [
        (x, y) for x, y in (_parse_child_numbers(point, "x", "y") for point in element.iterfind("polygon/pt"))
    ]
    if not points:
        raise LabelParseError(
            f"the object has neither a <bndbox> nor a <polygon> of <pt> points. {EXPORT_HINT}"
        )
    if element.findtext("type") == "bounding_box":
        rotation_match = re.search(r"rotation=([-\d.]+)", element.findtext("attributes") or "")
        return make_box_shape(
            class_name, polygon_to_xyxy(points), clockwise=rotation_match[1] if rotation_match else None
        )
    return LabelShape(class_name, points)


def _parse_child_numbers(element: Any, *tags: str) -> list[float]:
    values = [element.findtext(tag) for tag in tags]
    if None in values:
        raise LabelParseError(
            f"<{element.tag}> has no <{tags[values.index(None)]}>. Add it, or export the labels again."
        )
    return [parse_number(value) for value in values]
