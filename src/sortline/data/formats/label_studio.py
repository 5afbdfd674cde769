"""Label Studio's JSON, JSON-MIN and CSV exports.

Coordinates are percentages of the EXIF-transposed image size, and a box rotates about its top left corner.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from sortline.data.formats.base import (
    ImageAnnotations,
    LabelFile,
    LabelShape,
    convert_xywh_to_xyxy,
    get_base_name,
    make_box_shape,
    parse_class_name,
    parse_image_size,
    parse_number,
    parse_numbers,
)
from sortline.io.csv_files import CsvRow
from sortline.io.source import is_image_file
from sortline.structures.issues import ValidationIssue

GEOMETRY_KEYS = {"x", "points", "vertices", "rle", "sequence", "imagedataurl"}
# The display name of each region type, by the key that identifies it.
UNSUPPORTED_REGION_TYPES = {
    "radiusx": "ellipse",
    "rle": "brush stroke",
    "imagedataurl": "bitmask",
    "vertices": "vector",
}

type LabelStudioRegion = dict[str, Any]


def matches_format(document: Any) -> bool:
    first = document[0] if isinstance(document, list) and document else document
    if not isinstance(first, dict) or not _find_image_path(first):
        return False
    if "data" in first:
        return True
    # Another program's list of images must not be parsed as images with no objects.
    tasks = document if isinstance(document, list) else []
    return any("annotation_id" in task or _extract_flat_regions(task, {"original_width"}) for task in tasks)


def parse_csv_tasks(rows: list[CsvRow], parse_json: Callable[[str, int], Any]) -> list[dict[str, Any]]:
    """Parse a CSV export, which has one JSON-MIN task per row. Return [] for any other table."""
    header = [cell.lower() for cell in rows[0][1]] if rows else []
    if not {"annotation_id", "annotator"} <= set(header):
        return []
    return [
        {
            key: parse_json(cell, line) if cell.startswith("[{") else cell
            for key, cell in zip(header, cells, strict=False)
        }
        for line, cells in rows[1:]
    ]


def parse_labels(file: str, document: Any) -> LabelFile:
    # JSON-MIN repeats a task for each of its annotations.
    annotations_by_task: dict[tuple[str, str], list[list[LabelStudioRegion]]] = defaultdict(list)
    for task in document if isinstance(document, list) else [document]:
        annotations_by_task[str(task.get("id")), _find_image_path(task)] += _extract_annotations(task)
    annotations = []
    for (task_id, path), task_annotations in annotations_by_task.items():
        # Empty annotations sort last, so that they do not override another annotator's objects.
        for annotator_index, regions in enumerate(sorted(task_annotations, key=lambda regions: not regions)):
            image_names = [path, get_base_name(path)]
            image_annotations = ImageAnnotations(
                file,
                "label studio",
                image_names,
                is_normalized=True,
                is_exif_transposed=True,
                annotator_index=annotator_index,
            )
            for region in regions:
                with image_annotations.catch_parse_errors(message_prefix=f"task {task_id}: "):
                    image_annotations.shapes.append(_parse_shape(region))
            if len(task_annotations) > 1:
                message = (
                    f"task {task_id} has {len(task_annotations)} annotations, and the first is used. "
                    "Run `sortline agree` on this folder alone to compare it with the second."
                )
                image_annotations.issues.append(ValidationIssue("note", "several annotations", file, message))
            annotations.append(image_annotations)
    return LabelFile(annotations)


def _find_image_path(task: dict[str, Any]) -> str:
    data = task["data"] if isinstance(task.get("data"), dict) else task
    paths = (
        unquote(value).rpartition("?d=")[2].partition("?")[0]
        for value in data.values()
        if isinstance(value, str)
    )
    return next(filter(is_image_file, paths), "")


def _extract_annotations(task: dict[str, Any]) -> list[list[LabelStudioRegion]]:
    """Return the regions of each completed annotation of `task`, or [] if none was completed."""
    if "data" not in task:
        regions = _extract_flat_regions(task, GEOMETRY_KEYS)
        return [regions] if regions or task.get("annotation_id") not in (None, "") else []
    submitted = task.get("annotations") or task.get("completions") or []
    completed = [annotation for annotation in submitted if not annotation.get("was_cancelled")]
    annotations = []
    for annotation in [annotation for annotation in completed if annotation.get("ground_truth")] or completed:
        # A region and its class can be two results with one id.
        regions_by_id: dict[Any, LabelStudioRegion] = {}
        for index, result in enumerate(annotation["result"]):
            regions_by_id.setdefault(result.get("id", index), {}).update(result | result.get("value", {}))
        annotations.append([region for region in regions_by_id.values() if region.keys() & GEOMETRY_KEYS])
    return annotations


def _extract_flat_regions(task: dict[str, Any], keys: set[str]) -> list[LabelStudioRegion]:
    entries = [entry for value in task.values() if isinstance(value, list) for entry in value]
    return [entry for entry in entries if isinstance(entry, dict) and entry.keys() & keys]


def _parse_shape(region: LabelStudioRegion) -> LabelShape:
    classes = next((value for key, value in region.items() if key.endswith("labels") and value), [None])
    class_name = parse_class_name(classes[0] if isinstance(classes, list) else classes)
    if "points" in region:
        return LabelShape(
            class_name, [(parse_number(x) / 100, parse_number(y) / 100) for x, y in region["points"]]
        )
    if "height" not in region:
        region_type = next(
            (region_type for key, region_type in UNSUPPORTED_REGION_TYPES.items() if key in region),
            "keypoint",
        )
        points = (
            [(parse_number(region["x"]) / 100, parse_number(region["y"]) / 100)]
            if region_type == "keypoint"
            else []
        )
        return LabelShape(class_name, points, unsupported_type=region_type)
    # Rotate in pixels: in percentages, the rotation would shear the box in a non-square image.
    size = parse_image_size(region.get("original_width"), region.get("original_height"))
    width, height = size if all(size) else (1, 1)
    x, y, box_width, box_height = (
        value / 100 for value in parse_numbers(region, "x", "y", "width", "height")
    )
    box = convert_xywh_to_xyxy(x * width, y * height, box_width * width, box_height * height)
    shape = make_box_shape(class_name, box, clockwise=region.get("rotation") or 0, pivot=box[:2])
    shape.points = [(x / width, y / height) for x, y in shape.points]
    return shape
