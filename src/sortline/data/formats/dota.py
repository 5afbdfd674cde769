"""DOTA text: four corners in pixels, a class name and a difficulty."""

from sortline.data.formats.base import (
    ImageAnnotations,
    LabelParseError,
    LabelShape,
    infer_image_names,
    is_number,
    parse_points,
)
from sortline.data.formats.yolo import iter_rows

HEADER_PREFIXES = ("imagesource:", "gsd:")


def is_dota_text(text: str) -> bool:
    if text.startswith(HEADER_PREFIXES):
        return True
    _, cells = next(iter_rows(text), (0, []))
    if len(cells) < 9 or not is_number(cells[0]):
        return False
    # With a class index, only the pixel coordinates distinguish the row from a YOLO polygon.
    has_class_name = not is_number(cells[8]) and cells[8].lower() not in ("nan", "inf")
    return has_class_name or (
        len(cells) == 10 and cells[9] in "012" and is_number(cells[2]) and _are_pixel_coordinates(cells[:8])
    )


def _are_pixel_coordinates(cells: list[str]) -> bool:
    return all(map(is_number, cells)) and max(max(point) for point in parse_points(cells)[1:]) > 2


def parse_labels(file: str, text: str) -> ImageAnnotations:
    image_annotations = ImageAnnotations(file, "dota", infer_image_names(file))
    for line, cells in iter_rows(text):
        if cells[0].startswith(HEADER_PREFIXES):
            continue
        with image_annotations.catch_parse_errors(line):
            if len(cells) < 9:
                raise LabelParseError(
                    f"the row has {len(cells)} values. DOTA needs four corners and a class."
                )
            difficulty = cells.pop() if len(cells) > 9 and cells[-1] in ("0", "1", "2") else "0"
            image_annotations.shapes.append(
                LabelShape(" ".join(cells[8:]), parse_points(cells[:8]), line, ignored=difficulty != "0")
            )
    return image_annotations
