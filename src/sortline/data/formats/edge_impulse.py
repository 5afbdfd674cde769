"""Edge Impulse's `bounding_boxes.labels` and `info.labels`, which are JSON."""

from typing import Any

from sortline.data.formats.base import (
    ImageAnnotations,
    LabelFile,
    convert_xywh_to_xyxy,
    make_box_shape,
    parse_class_name,
    parse_numbers,
)


def matches_format(document: Any) -> bool:
    if not isinstance(document, dict):
        return False
    files = document["files"] if isinstance(document.get("files"), list) else []
    return "boundingboxes" in document or any(
        isinstance(entry, dict) and "boundingboxes" in entry for entry in files
    )


def parse_labels(file: str, document: dict[str, Any]) -> LabelFile:
    boxes_by_image = document.get("boundingboxes") or {
        entry["path"]: entry["boundingboxes"]
        for entry in document.get("files", [])
        if "boundingboxes" in entry
    }
    annotations = []
    for image_name, boxes in boxes_by_image.items():
        image_annotations = ImageAnnotations(file, "edge impulse", [image_name])
        for box_number, entry in enumerate(boxes, 1):
            with image_annotations.catch_parse_errors(message_prefix=f"{image_name}, box {box_number}: "):
                box = convert_xywh_to_xyxy(*parse_numbers(entry, "x", "y", "width", "height"))
                image_annotations.shapes.append(make_box_shape(parse_class_name(entry["label"]), box))
        annotations.append(image_annotations)
    return LabelFile(annotations)
