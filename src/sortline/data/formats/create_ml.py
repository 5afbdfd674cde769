"""Create ML JSON, which labelImg and Roboflow also write. Boxes are cxcywh, in pixels."""

from typing import Any

from sortline.data.formats.base import (
    ImageAnnotations,
    LabelFile,
    convert_cxcywh_to_xyxy,
    make_box_shape,
    parse_class_name,
    parse_numbers,
)

IMAGE_KEYS, ANNOTATION_KEYS = ("image", "imagefilename"), ("annotations", "annotation")


def matches_format(document: Any) -> bool:
    if not isinstance(document, list) or not document or not isinstance(document[0], dict):
        return False
    return isinstance(_get_first_value(document[0], IMAGE_KEYS), str) and isinstance(
        _get_first_value(document[0], ANNOTATION_KEYS), list
    )


def parse_labels(file: str, entries: list[dict[str, Any]]) -> LabelFile:
    annotations = []
    for entry in entries:
        image_name = _get_first_value(entry, IMAGE_KEYS).strip()
        image_annotations = ImageAnnotations(file, "create ml", [image_name])
        for annotation_number, annotation in enumerate(_get_first_value(entry, ANNOTATION_KEYS), 1):
            with image_annotations.catch_parse_errors(
                message_prefix=f"{image_name}, annotation {annotation_number}: "
            ):
                box = convert_cxcywh_to_xyxy(
                    *parse_numbers(annotation["coordinates"], "x", "y", "width", "height")
                )
                image_annotations.shapes.append(make_box_shape(parse_class_name(annotation["label"]), box))
        annotations.append(image_annotations)
    return LabelFile(annotations)


def _get_first_value(entry: dict[str, Any], keys: tuple[str, str]) -> Any:
    return entry.get(keys[0], entry.get(keys[1]))
