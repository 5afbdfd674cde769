"""CVAT XML, for images and for video tracks."""

import re
from typing import Any

from sortline.data.formats.base import (
    ImageAnnotations,
    LabelFile,
    LabelParseError,
    LabelShape,
    convert_xywh_to_xyxy,
    is_true,
    make_box_shape,
    parse_class_name,
    parse_image_size,
    parse_number,
    parse_numbers,
    parse_points,
    sample_ellipse_points,
)


def parse_labels(file: str, root: Any) -> LabelFile | None:
    """Parse the XML element `root`. Return None for another program's XML with the same root tag."""
    image_elements, tracks = root.findall("image"), root.findall("track")
    if not image_elements and not tracks:
        return None
    if tracks and len(root.findall("meta/project/tasks/task")) > 1:
        raise LabelParseError(
            "the frame numbers of several videos run together in this export, so they do not name photos. "
            "Export the project as 'CVAT for images'."
        )
    annotations = []
    for image_element in image_elements:
        name = f"{image_element.get('subset', '')}/{image_element.attrib['name']}".lstrip("/")
        size = parse_image_size(image_element.get("width"), image_element.get("height"))
        annotations.append(ImageAnnotations(file, "cvat", [name], size, line=image_element.sourceline))
        for element in image_element.iterfind("*"):
            _add_shape(annotations[-1], element, element.get("label"))
    annotations_by_frame: dict[int, ImageAnnotations] = {}
    for track in tracks:
        for element in track.iterfind("*[@frame]"):
            frame_index = int(element.get("frame"))
            image_annotations = annotations_by_frame.setdefault(
                frame_index, ImageAnnotations(file, "cvat", [f"frame_{frame_index:06d}"])
            )
            if not is_true(element.get("outside")):
                _add_shape(image_annotations, element, track.get("label"))
    classes = [name.text for name in root.iterfind("meta//labels/label/name") if name.text]
    return LabelFile([*annotations, *annotations_by_frame.values()], classes)


def _add_shape(image_annotations: ImageAnnotations, element: Any, label: str | None) -> None:
    if element.tag == "tag":  # an image-level label, not an object
        return
    with image_annotations.catch_parse_errors(element.sourceline):
        shape = _parse_shape(parse_class_name(label), element)
        shape.line = element.sourceline
        image_annotations.shapes.append(shape)


def _parse_shape(class_name: str, element: Any) -> LabelShape:
    rotation = element.get("rotation", 0)
    if element.tag == "box":
        left, top, right, bottom = parse_numbers(element.attrib, "xtl", "ytl", "xbr", "ybr")
        return make_box_shape(class_name, (left, top, right, bottom), clockwise=rotation)
    if element.tag == "mask":
        return make_box_shape(
            class_name, convert_xywh_to_xyxy(*parse_numbers(element.attrib, "left", "top", "width", "height"))
        )
    if element.tag == "ellipse":
        x, y, x_radius, y_radius = parse_numbers(element.attrib, "cx", "cy", "rx", "ry")
        return LabelShape(class_name, sample_ellipse_points(x, y, x_radius, y_radius, parse_number(rotation)))
    # A skeleton stores its points in descendant elements.
    points_text = ";".join(element.xpath("descendant-or-self::*/@points"))
    points = parse_points(re.split("[,;]", points_text)) if points_text else []
    return LabelShape(class_name, points, unsupported_type="" if element.tag == "polygon" else element.tag)
