"""Writing labels and detections as COCO, YOLO, Pascal VOC or LabelMe, for the EXIF-transposed image."""

import errno
import json
import math
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NotRequired, TypedDict

import numpy as np
from lxml import etree
from lxml.builder import E

from sortline.errors import SortlineError, format_choice_hint
from sortline.io.files import compute_sha256, path_exists, to_json, write_bytes
from sortline.io.source import DataSource
from sortline.ops.boxes import to_xywh
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections

OUTPUT_FORMATS = ("coco", "yolo", "voc")
MAX_NAME_BYTES = 255
INVALID_XML_CHARACTER_PATTERN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


class CocoAnnotation(TypedDict):
    id: int
    image_id: int
    category_id: int
    bbox: list[float]
    area: float
    iscrowd: int
    segmentation: list[list[float]]
    angle: NotRequired[float]
    score: NotRequired[float]
    uncertain: NotRequired[bool]
    reject: NotRequired[bool]
    anomaly_score: NotRequired[float | None]


class CocoDocument(TypedDict):
    info: dict[str, object]
    licenses: list[str]
    categories: list[dict[str, int | str]]
    images: list[dict[str, int | str]]
    annotations: list[CocoAnnotation]


def to_coco(dataset: Dataset, include_scores: bool = False) -> CocoDocument:
    image_entries: list[dict[str, int | str]] = []
    annotations: list[CocoAnnotation] = []
    for image_id, record in enumerate(dataset, 1):
        image_entries.append(
            {"id": image_id, "file_name": record.path, "width": record.width, "height": record.height}
        )
        detections = record.objects
        for index, box in enumerate(to_xywh(detections.xyxy).round(3).tolist()):
            annotation: CocoAnnotation = {
                "id": len(annotations) + 1,
                "image_id": image_id,
                "category_id": int(detections.class_id[index]) + 1,
                "bbox": box,
                "area": round(box[2] * box[3], 3),
                "iscrowd": int(detections.ignored[index]),
                "segmentation": [[round(value, 2) for value in detections.polygon[index]]]
                if detections.polygon[index]
                else [],
            }
            if not math.isnan(detections.angle[index]):
                annotation["angle"] = round(float(detections.angle[index]), 2)
            if include_scores:
                annotation["score"] = round(float(detections.score[index]), 6)
                annotation["uncertain"] = bool(detections.uncertain[index])
                annotation["reject"] = bool(detections.reject[index])
                anomaly_score = float(detections.anomaly_score[index])
                annotation["anomaly_score"] = None if math.isnan(anomaly_score) else round(anomaly_score, 3)
            annotations.append(annotation)
    return {
        "info": {},
        "licenses": [],
        "categories": [
            {"id": category_id, "name": name, "supercategory": ""}
            for category_id, name in enumerate(dataset.classes, 1)
        ],
        "images": image_entries,
        "annotations": annotations,
    }


def write_coco(dataset: Dataset, path: Path, include_scores: bool = False) -> None:
    write_bytes(path, json.dumps(to_coco(dataset, include_scores), ensure_ascii=False).encode())


def write_labels(dataset: Dataset, to: str, output: Path) -> list[str]:
    """Write the labels of the labeled images in `dataset`.

    Args:
        dataset: Its unlabeled images are skipped.
        to: One of `OUTPUT_FORMATS`.
        output: A directory outside the source, or for COCO also a .json file.

    Returns:
        One message for each kind of information that the format cannot represent.

    Raises:
        SortlineError: `to` is unsupported, or `output` is inside the source.
    """
    if to not in OUTPUT_FORMATS:
        raise SortlineError(
            f"to='{to}' is not a format that can be written. {format_choice_hint(to, OUTPUT_FORMATS)}"
        )
    dataset = dataset.select_labeled()
    require_outside_source(output, dataset.source)
    if to == "coco":
        write_coco(dataset, output if output.suffix.lower() == ".json" else output / "annotations.json")
        return []
    losses = _describe_conversion_losses(dataset, to)
    stem_counts = Counter(str(PurePosixPath(record.path).with_suffix("")).lower() for record in dataset)
    for record in dataset:
        path = PurePosixPath(record.path)
        name = path.name if stem_counts[str(path.with_suffix("")).lower()] > 1 else path.stem
        directory = output.joinpath(
            *("labels" if part == "images" and to == "yolo" else part for part in path.parts[:-1])
        )
        directory.mkdir(parents=True, exist_ok=True)
        try:
            if to == "yolo":
                (directory / f"{name}.txt").write_bytes(format_yolo_labels(record).encode())
            else:
                (directory / f"{name}.xml").write_bytes(_serialize_voc(record, dataset.classes))
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            losses.append(f"{record.path} has no label file, because its name is too long for one.")
    if to == "yolo":
        write_class_list(dataset, output)
    return losses


def _describe_conversion_losses(dataset: Dataset, to: str) -> list[str]:
    detections = Detections.merge(dataset.list_detections())
    if to == "yolo":
        counts = {
            "YOLO cannot mark crowds or difficult objects: {} became plain ones.": detections.ignored.sum()
        }
    else:
        counts = {
            "Pascal VOC cannot hold outlines: {} became a box.": detections.polygon.astype(bool).sum(),
            "XML cannot hold control characters: in {} of the class names they became spaces.": sum(
                bool(INVALID_XML_CHARACTER_PATTERN.search(name)) for name in dataset.classes
            ),
        }
    return [template.format(count) for template, count in counts.items() if count]


def write_class_list(dataset: Dataset, output: Path) -> None:
    write_bytes(output / "classes.txt", "".join(f"{name}\n" for name in dataset.classes).encode())


def export_for_annotation(dataset: Dataset, output_directory: Path) -> None:
    """Copy the images of `dataset` to `output_directory`, each with a label file if it is labeled.

    Existing files are never overwritten, because an annotator may be editing them. On a name conflict, the
    copy's stem gets a prefix of its SHA-256 appended.
    """
    has_polygons = any(polygon for record in dataset for polygon in record.objects.polygon)
    label_suffix, serialize = (".json", _serialize_labelme) if has_polygons else (".xml", _serialize_voc)
    for record in dataset:
        data = dataset.source.read_bytes(record.path, record.sha256)
        output_path = output_directory / record.path
        is_too_long = len(f"{output_path.stem}{label_suffix}".encode()) > MAX_NAME_BYTES
        if is_too_long or _has_name_conflict(output_path, data, record.is_labeled):
            output_path = append_name_suffix(
                output_path.with_suffix(""),
                f"-{compute_sha256(data)[:8]}{output_path.suffix}",
                reserved_bytes=1,
            )
        if not path_exists(output_path):
            write_bytes(output_path, data)
        if record.is_labeled and not _has_label_file(output_path):
            write_bytes(
                output_path.with_suffix(label_suffix),
                serialize(replace(record, path=output_path.name), dataset.classes),
            )


def _has_name_conflict(output_path: Path, data: bytes, is_labeled: bool) -> bool:
    """Return whether `output_path` is another image, or has another image's label file next to it."""
    return (
        output_path.read_bytes() != data
        if path_exists(output_path)
        else is_labeled and _has_label_file(output_path)
    )


def _has_label_file(image_path: Path) -> bool:
    return any(path_exists(image_path.with_suffix(suffix)) for suffix in (".json", ".xml"))


def append_name_suffix(path: Path, suffix: str, reserved_bytes: int = 0) -> Path:
    """Append `suffix` to the name of `path`.

    A name over `MAX_NAME_BYTES - reserved_bytes` is truncated, and a hash keeps it unique.
    """
    name, max_stem_bytes = path.name.encode(), MAX_NAME_BYTES - len(suffix.encode()) - reserved_bytes
    if len(name) <= max_stem_bytes:
        return path.with_name(path.name + suffix)
    return path.with_name(
        f"{name[: max_stem_bytes - 9].decode(errors='ignore')}~{compute_sha256(name)[:8]}{suffix}"
    )


def require_outside_source(output: Path, source: DataSource) -> None:
    if output.resolve().is_relative_to(source.location.resolve()):
        raise SortlineError(
            f"The output {output} is inside {source.location}, which is never changed. Write elsewhere."
        )


def format_yolo_labels(record: ImageRecord) -> str:
    """Return a YOLO row per object: its polygon, or else cxcywh and any angle (degrees) as a sixth column."""
    detections = record.objects
    rows = []
    for index, (left, top, width, height) in enumerate(to_xywh(detections.xyxy).tolist()):
        values = detections.polygon[index] or [left + width / 2, top + height / 2, width, height]
        cells = [
            f"{value / (record.height if value_index % 2 else record.width):.6f}"
            for value_index, value in enumerate(values)
        ]
        if not detections.polygon[index] and not math.isnan(detections.angle[index]):
            cells.append(f"{detections.angle[index]:.2f}")
        rows.append(f"{detections.class_id[index]} {' '.join(cells)}\n")
    return "".join(rows)


def _serialize_voc(record: ImageRecord, classes: list[str]) -> bytes:
    size = E.size(E.width(str(record.width)), E.height(str(record.height)), E.depth("3"))
    root = E.annotation(
        E.filename(INVALID_XML_CHARACTER_PATTERN.sub(" ", PurePosixPath(record.path).name)), size
    )
    detections = record.objects
    for index, box in enumerate(detections.xyxy.tolist()):
        edges = [
            E(tag, f"{round(edge, 2):g}")
            for tag, edge in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
        ]
        difficult = E.difficult(str(int(detections.ignored[index])))
        name = E.name(INVALID_XML_CHARACTER_PATTERN.sub(" ", classes[detections.class_id[index]]))
        element = E.object(name, difficult, E.bndbox(*edges))
        root.append(element)
        if not math.isnan(detections.angle[index]):
            element.append(E.angle(f"{detections.angle[index]:.2f}"))
        if detections.score[index] < 1:  # marks the box as model-labeled
            element.append(E.score(f"{min(detections.score[index], 0.999):.3f}"))
    return bytes(etree.tostring(root, encoding="utf-8", pretty_print=True))


def _serialize_labelme(record: ImageRecord, classes: list[str]) -> bytes:
    detections = record.objects
    shapes = [
        {
            "label": classes[class_id],
            "points": np.reshape(polygon or box, (-1, 2)).round(2).tolist(),
            "shape_type": "polygon" if polygon else "rectangle",
            "difficult": bool(ignored),
            "group_id": None,
            "flags": {},
        }
        for class_id, box, polygon, ignored in zip(
            detections.class_id, detections.xyxy.tolist(), detections.polygon, detections.ignored, strict=True
        )
    ]
    image_fields = {
        "imagePath": PurePosixPath(record.path).name,
        "imageWidth": record.width,
        "imageHeight": record.height,
    }
    return to_json(
        {"version": "5.0.0", "flags": {}, "shapes": shapes, "imageData": None, **image_fields}
    ).encode()
