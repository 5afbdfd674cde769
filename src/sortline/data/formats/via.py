"""The JSON of the VGG Image Annotator (VIA) 1 and 2: an export, or a saved project."""

import math
from typing import Any

from sortline.data.formats.base import (
    ImageAnnotations,
    LabelFile,
    LabelParseError,
    LabelShape,
    convert_cxcywh_to_xyxy,
    convert_xywh_to_xyxy,
    is_true,
    make_box_shape,
    parse_class_name,
    parse_number,
    parse_numbers,
    sample_ellipse_points,
)

CLASS_ATTRIBUTES = ("class", "classes", "label", "labels", "category", "name", "names", "type", "object")
DEFAULT_CLASS_NAME = "object"


def matches_format(document: Any) -> bool:
    first = next(iter(_list_image_entries(document)), None)
    return isinstance(first, dict) and "filename" in first and "regions" in first


def parse_labels(file: str, document: Any) -> LabelFile:
    entries = _list_image_entries(document)
    attribute = _find_class_attribute(
        [region for entry in entries for region in _list_values(entry["regions"])]
    )
    annotations = []
    for entry in entries:
        image_annotations = ImageAnnotations(file, "via", [str(entry["filename"]).strip()])
        for region_number, region in enumerate(_list_values(entry["regions"]), 1):
            with image_annotations.catch_parse_errors(
                message_prefix=f"{entry['filename']}, region {region_number}: "
            ):
                class_name = (
                    _parse_region_class(region["region_attributes"].get(attribute))
                    if attribute
                    else DEFAULT_CLASS_NAME
                )
                image_annotations.shapes.append(_parse_shape(class_name, region["shape_attributes"]))
        annotations.append(image_annotations)
    return LabelFile(annotations)


def _list_image_entries(document: Any) -> list[Any]:
    return _list_values(
        document.get("_via_img_metadata", document) if isinstance(document, dict) else document
    )


def _list_values(collection: Any) -> list[Any]:
    """Return the elements of `collection`, a list or a dict keyed by index, depending on VIA's version."""
    if isinstance(collection, dict):
        return list(collection.values())
    return collection if isinstance(collection, list) else []


def _find_class_attribute(regions: list[Any]) -> str | None:
    """Return the user-defined attribute that holds the class, or None if `regions` have no attributes."""
    used_attributes = {
        key for region in regions for key, value in region.get("region_attributes", {}).items() if value
    }
    candidates = (
        used_attributes & {"class"} or used_attributes.intersection(CLASS_ATTRIBUTES) or used_attributes
    )
    if len(candidates) > 1:
        raise LabelParseError(
            f"it is not clear which attribute holds the class: {', '.join(sorted(candidates))}. "
            "In VIA, rename that attribute to 'class'."
        )
    return next(iter(candidates), None)


def _parse_region_class(value: Any) -> str:
    if not isinstance(value, dict):
        return parse_class_name(value)
    checked_names = [name for name, state in value.items() if is_true(state)]
    if len(checked_names) != 1:
        raise LabelParseError(f"the region has {len(checked_names)} classes ticked. Tick exactly one.")
    return parse_class_name(checked_names[0])


def _parse_shape(class_name: str, geometry: dict[str, Any]) -> LabelShape:
    shape_type = geometry["name"]
    if shape_type == "rect":
        return make_box_shape(
            class_name, convert_xywh_to_xyxy(*parse_numbers(geometry, "x", "y", "width", "height"))
        )
    if shape_type == "circle":
        x, y, radius = parse_numbers(geometry, "cx", "cy", "r")
        return make_box_shape(class_name, convert_cxcywh_to_xyxy(x, y, 2 * radius, 2 * radius))
    if shape_type == "ellipse":
        rotation = math.degrees(parse_number(geometry.get("theta", 0)))
        x, y, x_radius, y_radius = parse_numbers(geometry, "cx", "cy", "rx", "ry")
        return LabelShape(class_name, sample_ellipse_points(x, y, x_radius, y_radius, rotation))
    if shape_type == "point":
        return LabelShape(
            class_name,
            [(parse_number(geometry["cx"]), parse_number(geometry["cy"]))],
            unsupported_type=shape_type,
        )
    if shape_type not in ("polygon", "polyline"):
        return LabelShape(class_name, [], unsupported_type=f"'{shape_type}' shape")
    xs, ys = map(parse_number, geometry["all_points_x"]), map(parse_number, geometry["all_points_y"])
    return LabelShape(
        class_name,
        list(zip(xs, ys, strict=True)),
        unsupported_type="" if shape_type == "polygon" else str(shape_type),
    )
