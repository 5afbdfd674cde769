"""Conversion between `Detections` and raw FiftyOne documents. FiftyOne's label classes cost 1 ms each."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import cv2
import numpy as np
from bson import ObjectId

from sortline.evaluation.anomalies import AnomalousItem
from sortline.io.files import compute_sha256
from sortline.ops.boxes import (
    box_centers,
    box_sizes,
    clip_boxes,
    compute_axis_endpoints,
    compute_box_corners,
    polygon_to_xyxy,
    to_xywh,
)
from sortline.ops.crops import convert_crop_to_image_boxes
from sortline.structures.dataset import ImageRecord
from sortline.structures.detections import Detections

type Document = dict[str, Any]
type PolylinePoints = list[list[float]]  # (x, y) points, normalized to the image size

GROUND_TRUTH_FIELD, IGNORED_FIELD, PREDICTIONS_FIELD, AXES_FIELD = (
    "ground_truth",
    "ignored",
    "predictions",
    "axes",
)
# The App saves a new box immediately, before the user has chosen its class.
NO_CLASS = "no class"
MAX_HEATMAP_SIZE_PX = 1024


def build_label_document(kind: str, /, **values: Any) -> Document:
    return {"_id": ObjectId(), "_cls": kind, "attributes": {}, "tags": [], **values}


def build_detections_field(detections: Sequence[Document]) -> Document:
    return {"_cls": "Detections", "detections": list(detections)}


def to_normalized_xywh(record: ImageRecord, xyxy: np.ndarray) -> list[list[float]]:
    """Convert (N, 4) pixel `xyxy` to FiftyOne's (left, top, width, height), normalized to the image."""
    return list((to_xywh(xyxy) / ([record.width, record.height] * 2)).tolist())


def build_label_attributes(
    record: ImageRecord, detections: Detections, classes: Sequence[str]
) -> list[Document]:
    """Return each detection's attributes. A polygon is normalized to its box, so it follows box edits."""
    rows = []
    for index, box in enumerate(to_normalized_xywh(record, detections.xyxy)):
        row: Document = {"label": classes[detections.class_id[index]], "bounding_box": box}
        if detections.score[index] < 1:
            row["confidence"] = float(detections.score[index])
        if not math.isnan(detections.angle[index]):
            row["angle"] = round(float(detections.angle[index]), 2)
        if not math.isnan(detections.anomaly_score[index]):
            row["anomaly_score"] = round(float(detections.anomaly_score[index]), 3)
        if detections.polygon[index]:
            xyxy = detections.xyxy[index].astype(float)
            points = (np.reshape(detections.polygon[index], (-1, 2)) - xyxy[:2]) / box_sizes(xyxy)
            row["outline"] = points.round(6).ravel().tolist()
        rows.append(row)
    return rows


def extract_polygons(rows: Iterable[Document]) -> str:
    """Replace each polygon in `rows` with its 1-based index, and return the polygons as JSON.

    Otherwise the App would print every point in a tooltip.
    """
    polygons: list[list[float]] = []
    for row in rows:
        if row.get("outline"):
            polygons.append(row["outline"])
            row["outline"] = len(polygons)
    return json.dumps(polygons)


def to_detection_documents(
    record: ImageRecord, detections: Detections, classes: Sequence[str]
) -> list[Document]:
    return [
        build_label_document("Detection", **row)
        for row in build_label_attributes(record, detections, classes)
    ]


def build_polylines_field(polylines: Sequence[Document]) -> Document | None:
    return {"_cls": "Polylines", "polylines": list(polylines)} if polylines else None


def _compute_axis_lines(record: ImageRecord, detections: Detections) -> list[PolylinePoints]:
    oriented = detections[np.isfinite(detections.angle)]
    return list(
        (compute_axis_endpoints(oriented.xyxy, oriented.angle) / [record.width, record.height]).tolist()
    )


def build_axes_field(record: ImageRecord) -> Document | None:
    lines = _compute_axis_lines(record, record.objects.non_ignored)
    return build_polylines_field(
        [build_label_document("Polyline", points=[line], closed=False, filled=False) for line in lines]
    )


def build_crop_polylines(
    record: ImageRecord, detections: Detections, aspect_ratio: float
) -> list[PolylinePoints]:
    """Return the boxes and axes of `detections` as polylines. The second object's axis is half as long.

    The App crops to the bounds of all shapes, so two invisible zero-length lines add padding for the caption.
    """
    image_size = np.array([record.width, record.height])
    enclosing_box = np.array(polygon_to_xyxy(detections.xyxy.reshape(-1, 2).tolist()))
    crop_size = np.minimum(
        (box_sizes(enclosing_box) / [aspect_ratio, 1]).max() * np.array([aspect_ratio, 1]), image_size
    )
    corner = (box_centers(enclosing_box) - crop_size / 2).clip(0, image_size - crop_size)
    shapes = [compute_box_corners(box) for box in detections.xyxy.tolist()] + [
        [corner] * 2,
        [corner + crop_size] * 2,
    ]
    axes = np.array(_compute_axis_lines(record, detections)).reshape(-1, 2, 2)
    axes[1:] = (axes[1:] + axes[1:].mean(axis=1, keepdims=True)) / 2
    return [*((np.array(shape) / image_size).tolist() for shape in shapes), *axes.tolist()]


def render_anomaly_heatmap(record: ImageRecord, items: Sequence[AnomalousItem]) -> np.ndarray:
    """Render the saliency maps of `items` into one uint8 map, which the App stretches over the image."""
    scale = min(1, MAX_HEATMAP_SIZE_PX / max(record.width, record.height))
    image_size = math.ceil(record.width * scale), math.ceil(record.height * scale)
    layers = []
    for item in items:
        saliency_map = np.array(item["heat"], np.uint8)
        left, top, right, _ = (
            scale
            * convert_crop_to_image_boxes(np.array([[-0.5, -0.5, 0.5, 0.5]]), np.array([item["xyxy"]]))[0]
        )
        cell_size = (right - left) / len(saliency_map)
        # OpenCV coordinates refer to pixel centers, and box coordinates to pixel corners.
        matrix = np.array(
            [[cell_size, 0, left + (cell_size - 1) / 2], [0, cell_size, top + (cell_size - 1) / 2]]
        )
        layers.append(cv2.warpAffine(saliency_map, matrix, image_size))
    return np.max(layers, axis=0)


def parse_detection_documents(
    labels: Sequence[Document], ignored: Sequence[Document], polygons_json: str, width: int, height: int
) -> tuple[Detections, list[str]]:
    """Convert documents to detections in pixels, and return them with their class names.

    `polygons_json` is the result of `extract_polygons`. A box without a class is an ignored region in
    training, not background.
    """
    polygons = json.loads(polygons_json)
    classes: dict[str, int] = {}
    rows = []
    for index, detection in enumerate([*labels, *ignored]):
        left, top, box_width, box_height = np.multiply(detection["bounding_box"], [width, height] * 2)
        xyxy = clip_boxes(np.array([left, top, left + box_width, top + box_height]), width, height).round(3)
        if box_sizes(xyxy).min() <= 0:
            continue
        name = " ".join((detection.get("label") or "").split()) or NO_CLASS
        polygon = None
        if detection.get("outline"):
            points = np.reshape(polygons[detection["outline"] - 1], (-1, 2))
            polygon = (points * [box_width, box_height] + [left, top]).round(2).ravel().tolist()
        score = detection.get("confidence")
        angle = detection.get("angle")
        rows.append(
            (
                xyxy,
                classes.setdefault(name, len(classes)),
                1 if score is None else score,
                math.nan if angle is None else angle % 360,
                index >= len(labels) or name == NO_CLASS,
                polygon,
            )
        )
    return Detections.from_arrays(*zip(*rows, strict=True)), list(classes)


def compute_content_digest(labels: Sequence[Document], ignored: Sequence[Document]) -> str:
    """Hash the attributes that `parse_detection_documents` reads, excluding tags and evaluation results."""
    keys = ("label", "bounding_box", "confidence", "angle", "outline")
    rows = [[[detection.get(key) for key in keys] for detection in field] for field in (labels, ignored)]
    return compute_sha256(json.dumps(rows).encode())[:16]
