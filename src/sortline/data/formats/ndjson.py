"""Ultralytics' NDJSON: a header line with the class names, then one line of YOLO rows per image."""

from typing import Any

from sortline.data.formats import yolo
from sortline.data.formats.base import (
    ImageAnnotations,
    LabelFile,
    LabelParseError,
    parse_class_name,
    parse_image_size,
)

ROW_KEYS = ("boxes", "segments", "obb", "pose")


def parse_labels(file: str, entries: list[tuple[int, Any]]) -> LabelFile | None:
    """Parse `entries`, pairs of line number and JSON value. Return None if there is no dataset header."""
    header = entries[0][1] if entries else None
    if not isinstance(header, dict) or header.get("type") != "dataset":
        return None
    classes = {index: parse_class_name(name) for index, name in header["class_names"].items()}
    annotations = []
    for line, entry in entries[1:]:
        if "annotations" not in entry:
            continue
        size = parse_image_size(entry.get("width"), entry.get("height"))
        image_names = [f"{entry.get('split', '')}/{entry['file']}".lstrip("/")]
        image_annotations = ImageAnnotations(
            file, "ndjson", image_names, size, is_normalized=True, line=line, split=entry.get("split", "")
        )
        for key, rows in entry["annotations"].items():
            for row in rows:
                with image_annotations.catch_parse_errors(line):
                    if key not in ROW_KEYS:
                        raise LabelParseError(
                            f"'{key}' labels are not read. Export the labels for object detection."
                        )
                    shape = yolo.parse_row(row[:5] if key == "pose" else row, line)
                    if shape.class_name not in classes:
                        raise LabelParseError(
                            f"class {shape.class_name} has no name. Add it to `class_names`."
                        )
                    shape.class_name = classes[shape.class_name]
                    shape.has_class_index = False
                    image_annotations.shapes.append(shape)
        annotations.append(image_annotations)
    return LabelFile(annotations, list(classes.values()))
