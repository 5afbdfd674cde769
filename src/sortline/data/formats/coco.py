"""COCO JSON, with the conventions of CVAT and Label Studio, and Sortline's `angle` extension."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from sortline.data.formats.base import (
    MALFORMED_DOCUMENT_ERRORS,
    ImageAnnotations,
    LabelFile,
    LabelParseError,
    LabelShape,
    convert_cxcywh_to_xyxy,
    convert_xywh_to_xyxy,
    is_number,
    is_true,
    make_box_shape,
    parse_class_name,
    parse_image_size,
    parse_number,
    parse_points,
)
from sortline.ops.boxes import Box, Point, box_iou, polygon_to_xyxy
from sortline.structures.issues import ValidationIssue

STANDARD_BBOX_FORMAT = "left, top, width and height"
# Custom conversion scripts also write the other two formats. The keys appear in messages.
BBOX_CONVERTERS: dict[str, Callable[[float, float, float, float], Box]] = {
    STANDARD_BBOX_FORMAT: convert_xywh_to_xyxy,
    "two corners": lambda left, top, right, bottom: (left, top, right, bottom),
    "the centre, width and height": convert_cxcywh_to_xyxy,
}


def matches_format(document: Any) -> bool:
    return isinstance(document, dict) and "images" in document and "categories" in document


def parse_labels(file: str, document: dict[str, Any]) -> LabelFile:
    classes = {
        _normalize_id(category["id"]): parse_class_name(category["name"])
        for category in document["categories"]
    }
    # Label Studio declares the stored image size, but its boxes are in the EXIF-transposed image.
    is_exif_transposed = "label studio" in str(document.get("info")).lower()
    annotations_by_id = {
        _normalize_id(image["id"]): ImageAnnotations(
            file,
            "coco",
            [str(image["file_name"]).strip()],
            parse_image_size(image.get("width"), image.get("height")),
            is_exif_transposed=is_exif_transposed,
        )
        for image in document["images"]
    }
    if len(annotations_by_id) < len(document["images"]) or len(classes) < len(document["categories"]):
        raise LabelParseError("two images or two categories share an id. Export the labels again.")
    issues = []
    bbox_format = _infer_bbox_format(document["annotations"])
    if bbox_format != STANDARD_BBOX_FORMAT:
        message = (
            f"each bbox disagrees with its outline or area when read as {STANDARD_BBOX_FORMAT}. "
            f"It was read as {bbox_format}, which agrees."
        )
        issues.append(ValidationIssue("mended", "bbox disagrees with outline", file, message))
    for annotation_number, annotation in enumerate(document["annotations"], 1):
        message_prefix = f"annotation {annotation_number} (id {annotation.get('id')}): "
        image_annotations = annotations_by_id.get(_normalize_id(annotation["image_id"]))
        if image_annotations:
            with image_annotations.catch_parse_errors(message_prefix=message_prefix):
                image_annotations.shapes.append(_parse_shape(annotation, classes, bbox_format))
        else:
            message = (
                f"{message_prefix}image_id {annotation['image_id']} is not among the images. "
                "Export the labels again."
            )
            issues.append(ValidationIssue("object set aside", "no such photo", file, message))
    return LabelFile(list(annotations_by_id.values()), list(classes.values()), issues)


def _normalize_id(identifier: Any) -> str:
    """Return `identifier` as a string, so that 1, 1.0 and "1" are equal."""
    return str(identifier).strip().removesuffix(".0")


def _infer_bbox_format(annotations: list[Any]) -> str:
    """Return the key of `BBOX_CONVERTERS` that agrees with most polygons and areas, or the standard one."""
    votes: Counter[str] = Counter()
    # Breaks ties: near the origin, xywh and xyxy give almost the same box, so both get the vote.
    total_ious = dict.fromkeys(BBOX_CONVERTERS, 0.0)
    for annotation in annotations[:: len(annotations) // 200 + 1]:
        try:
            values = [parse_number(value) for value in annotation["bbox"]]
            points = [point for part in _parse_polygons(annotation) for point in part]
            for bbox_format, convert_to_xyxy in BBOX_CONVERTERS.items():
                left, top, right, bottom = box = convert_to_xyxy(*values)
                if points:
                    iou = float(box_iou(np.array([box]), np.array([polygon_to_xyxy(points)]))[0, 0])
                    votes[bbox_format] += iou >= 0.9
                    total_ious[bbox_format] += iou
                elif is_number(annotation.get("area")):
                    area = (right - left) * (bottom - top)
                    votes[bbox_format] += math.isclose(area, parse_number(annotation["area"]), rel_tol=0.005)
        except (LabelParseError, *MALFORMED_DOCUMENT_ERRORS):
            continue  # `parse_labels` reports the error
    best_format = max(BBOX_CONVERTERS, key=lambda name: (votes[name], total_ious[name]))
    return best_format if 2 * votes[best_format] > min(len(annotations), 200) else STANDARD_BBOX_FORMAT


def _parse_polygons(annotation: dict[str, Any]) -> list[list[Point]]:
    parts = annotation.get("segmentation")
    if not isinstance(parts, list):
        return []
    return [parse_points(part) for part in parts if isinstance(part, list) and len(part) >= 6]


def _parse_shape(annotation: dict[str, Any], classes: dict[str, str], bbox_format: str) -> LabelShape:
    if _normalize_id(annotation["category_id"]) not in classes:
        raise LabelParseError(f"category {annotation['category_id']} has no name. Add it to `categories`.")
    class_name = classes[_normalize_id(annotation["category_id"])]
    attributes = annotation["attributes"] if isinstance(annotation.get("attributes"), dict) else {}
    polygons = _parse_polygons(annotation)
    if annotation.get("bbox") or not polygons:
        box = BBOX_CONVERTERS[bbox_format](*(parse_number(value) for value in annotation["bbox"]))
        shape = make_box_shape(class_name, box, clockwise=attributes.get("rotation"))
        if len(polygons) == 1 and not shape.is_rotated:
            shape = LabelShape(class_name, polygons[0], box=box)
    elif len(polygons) == 1:
        shape = LabelShape(class_name, polygons[0])
    else:
        shape = make_box_shape(class_name, polygon_to_xyxy([point for part in polygons for point in part]))
    # CVAT sets `iscrowd` on every brush mask, and marks real crowds with the attribute `is_crowd`.
    is_cvat_mask = "occluded" in attributes and isinstance(annotation.get("segmentation"), dict)
    is_crowd = attributes.get("is_crowd") if is_cvat_mask else annotation.get("iscrowd")
    shape.ignored = is_true(is_crowd) or is_true(annotation.get("ignore"))
    if annotation.get("angle") is not None:
        shape.angle = parse_number(annotation["angle"])
    if is_number(annotation.get("score")):
        shape.score = parse_number(annotation["score"])
    return shape
