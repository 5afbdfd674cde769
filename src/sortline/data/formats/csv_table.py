"""CSV with one object per row, with or without a header."""

import math
import re
from dataclasses import dataclass

from sortline.data.formats.base import (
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
from sortline.io.csv_files import CsvRow, get_cell, normalize_column_name
from sortline.io.source import is_image_file
from sortline.structures.issues import ValidationIssue

# The normalized header names of each column, in order of priority.
COLUMN_ALIASES = {
    "photo": "filename imagename imagepath imagefile filepath image file photo path img imageid frame",
    "class": "classname labelname categoryname class label category classid categoryid name type",
    "left": "xmin x1 left xtl minx x bboxx",
    "top": "ymin y1 top ytl miny y bboxy",
    "right": "xmax x2 right xbr maxx",
    "bottom": "ymax y2 bottom ybr maxy",
    "center_x": "xcenter xcentre centerx centrex cx xc",
    "center_y": "ycenter ycentre centery centrey cy yc",
    "box_width": "bboxwidth boxwidth bboxw boxw bw w width",
    "box_height": "bboxheight boxheight bboxh boxh bh h height",
    "image_width": "imagewidth imgwidth imagew imgw",
    "image_height": "imageheight imgheight imageh imgh",
    "angle": "angle",
    "rotation": "rotation theta orientation",
    "ignored": "difficult iscrowd",
}
XYXY_COLUMNS = ("left", "top", "right", "bottom")
CXCYWH_COLUMNS = ("center_x", "center_y", "box_width", "box_height")
XYWH_COLUMNS = ("left", "top", "box_width", "box_height")
HEADERLESS_COLUMN_ORDERS = (("photo", *XYXY_COLUMNS, "class"), ("photo", "class", *XYXY_COLUMNS))
MAKESENSE_COLUMN_ORDER = ("class", *XYWH_COLUMNS, "photo", "image_width", "image_height")
HEADER_HINT = "Add a header such as `image,xmin,ymin,xmax,ymax,class` or `image,x,y,width,height,class`."
AMBIGUOUS_SEPARATOR_PATTERN = re.compile(r"[1-9]\d?[.,]\d{3}")


@dataclass(frozen=True)
class CsvLayout:
    column_indices: dict[str, int]  # by key of `COLUMN_ALIASES`, or by polygon column name
    geometry_columns: tuple[str, ...]  # the box columns, or the x and y columns of a polygon
    first_row_index: int = 0


def parse_labels(file: str, rows: list[CsvRow]) -> LabelFile | None:
    """Parse the `rows` of a CSV file. Return None if they contain no boxes."""
    layout = _find_header(rows) or _infer_columns(rows)
    if not layout:
        return None
    data_rows = rows[layout.first_row_index :]
    _remove_thousands_separators(data_rows, [layout.column_indices[name] for name in layout.geometry_columns])
    header_column_count = len(rows[layout.first_row_index - 1][1]) if layout.first_row_index else 0
    by_image: dict[str, ImageAnnotations] = {}
    issues = []
    for line, cells in data_rows:
        row = {name: get_cell(cells, column_index) for name, column_index in layout.column_indices.items()}
        box = [row[name] for name in layout.geometry_columns]
        if not row["photo"] and all(map(is_number, box)) and row["class"]:
            raise LabelParseError("the row has a box but names no photo. Fill in every row's photo.", line)
        if not is_image_file(row["photo"]) and not (row["class"] and any(map(is_number, box))):
            issues.append(ValidationIssue("note", "not a label row", file, "the row is not an object.", line))
            continue
        size = parse_image_size(row.get("image_width"), row.get("image_height"))
        image_annotations = by_image.setdefault(
            row["photo"], ImageAnnotations(file, "csv", [row["photo"]], size, line=line)
        )
        if any(box) or row["class"]:  # otherwise the row is an image with no objects
            with image_annotations.catch_parse_errors(line):
                if header_column_count and any(cells[header_column_count:]):
                    raise LabelParseError(
                        "the row has more cells than the header. Look for a stray separator."
                    )
                image_annotations.shapes.append(_parse_shape(row, layout.geometry_columns, line))
    values = [
        value
        for image_annotations in by_image.values()
        for shape in image_annotations.shapes
        for value in shape.points[1]
    ]
    is_normalized = bool(values) and max(values) <= 1.5
    for image_annotations in by_image.values():
        image_annotations.is_normalized = is_normalized
    return LabelFile(list(by_image.values()), issues=issues)


def _remove_thousands_separators(rows: list[CsvRow], column_indices: list[int]) -> None:
    """Remove thousands separators from the cells of `rows` at `column_indices`, in place.

    1,234 is a valid pixel coordinate whichever the comma means, so the file's unambiguous numbers determine
    the decimal separator.
    """
    separated_cells = []
    for line, cells in rows:
        for column_index in column_indices:
            match = re.search(r"([.,])\d+$", get_cell(cells, column_index))
            if match:
                separated_cells.append((line, cells, column_index, match[1]))
    decimal_separators = {
        separator
        for _, cells, column_index, separator in separated_cells
        if not AMBIGUOUS_SEPARATOR_PATTERN.fullmatch(cells[column_index])
    }
    for line, cells, column_index, separator in separated_cells:
        if separator not in decimal_separators and decimal_separators:
            cells[column_index] = cells[column_index].replace(separator, "")
        elif separator == "," and not decimal_separators:
            raise LabelParseError(
                f"the comma in '{cells[column_index]}' could mark thousands or decimals. Write the number without it.",
                line,
            )


def _parse_shape(row: dict[str, str], geometry_columns: tuple[str, ...], line: int) -> LabelShape:
    class_name = parse_class_name(row["class"])
    if geometry_columns == CXCYWH_COLUMNS:
        shape = make_box_shape(
            class_name, convert_cxcywh_to_xyxy(*(parse_number(row[column]) for column in geometry_columns))
        )
    elif geometry_columns == XYWH_COLUMNS:
        shape = make_box_shape(
            class_name, convert_xywh_to_xyxy(*(parse_number(row[column]) for column in geometry_columns))
        )
    else:  # a polygon may have fewer points than the header has columns for
        shape = LabelShape(
            class_name,
            parse_points(
                [row[column] for index, column in enumerate(geometry_columns) if row[column] or index < 4]
            ),
        )
    if is_number(row.get("rotation")) and parse_number(row["rotation"]):
        raise LabelParseError(
            "the rotation could be in degrees or radians, and turn either way. "
            "Give the four corners as x1,y1 to x4,y4, or the object's axis in a column `angle`."
        )
    shape.line = line
    shape.has_class_index = class_name.removesuffix(".0").isdecimal()
    shape.ignored = is_true(row.get("ignored"))
    shape.angle = parse_number(row["angle"]) if row.get("angle") else math.nan
    return shape


def _find_header(rows: list[CsvRow]) -> CsvLayout | None:
    for index, (line, cells) in enumerate(rows[:30]):
        keys = [normalize_column_name(cell) for cell in cells]
        columns = {}
        for name, aliases in COLUMN_ALIASES.items():
            alias = next((alias for alias in aliases.split() if alias in keys), None)
            if alias:
                columns[name] = keys.index(alias)
        polygon_columns = _find_polygon_columns(keys)
        columns |= {name: keys.index(name) for name in polygon_columns}
        candidates = (polygon_columns, XYXY_COLUMNS, CXCYWH_COLUMNS, XYWH_COLUMNS)
        geometry_columns = next((names for names in candidates if names and columns.keys() >= set(names)), ())
        if not geometry_columns:
            continue
        missing = {"photo", "class"} - columns.keys()
        if missing:
            raise LabelParseError(f"the header has no column for the {min(missing)}. {HEADER_HINT}", line)
        for name in geometry_columns:
            if keys.count(keys[columns[name]]) > 1:
                raise LabelParseError(f"two columns are called '{cells[columns[name]]}'. {HEADER_HINT}", line)
        return CsvLayout(columns, geometry_columns, index + 1)
    return None


def _find_polygon_columns(keys: list[str]) -> tuple[str, ...]:
    """Return the columns x1, y1, x2, y2, ..., which may start at x0. Empty for fewer than three points."""
    names: list[str] = []
    point_index = 0 if "x0" in keys else 1
    while f"x{point_index}" in keys and f"y{point_index}" in keys:
        names += [f"x{point_index}", f"y{point_index}"]
        point_index += 1
    # The exception is x0, y0, x1, y1: two points are parsed as the corners of a box.
    return tuple(names) if len(names) > 4 or (names[:1] == ["x0"] and len(names) == 4) else ()


def _infer_columns(rows: list[CsvRow]) -> CsvLayout | None:
    """Return the layout of a headerless file: the only column order in which `rows` are valid boxes."""
    object_rows = [
        (line, cells)
        for line, cells in rows
        if any(map(is_image_file, cells)) and sum(map(is_number, cells)) >= 4
    ]
    if not object_rows or (object_rows[0] != rows[0] and not is_image_file(object_rows[0][1][0])):
        return None
    if all(len(cells) >= 8 and is_image_file(cells[5]) and not any(cells[8:]) for _, cells in object_rows):
        return CsvLayout(_map_column_indices(MAKESENSE_COLUMN_ORDER), XYWH_COLUMNS)
    candidates = [
        columns
        for columns in map(_map_column_indices, HEADERLESS_COLUMN_ORDERS)
        if sum(_is_box_row(cells, columns) for _, cells in object_rows) >= 0.75 * len(object_rows)
    ]
    if len(candidates) == 2:
        # A class column has far fewer distinct values than a coordinate column.
        class_counts = [
            len({get_cell(cells, columns["class"]) for _, cells in object_rows}) for columns in candidates
        ]
        candidates = [
            columns
            for columns, count in zip(candidates, class_counts, strict=True)
            if 2 * count <= max(class_counts)
        ]
    if len(candidates) != 1:
        raise LabelParseError(f"it is not clear what each column holds. {HEADER_HINT}", object_rows[0][0])
    return CsvLayout(candidates[0], XYXY_COLUMNS)


def _map_column_indices(order: tuple[str, ...]) -> dict[str, int]:
    return {name: column_index for column_index, name in enumerate(order)}


def _is_box_row(cells: list[str], columns: dict[str, int]) -> bool:
    if len(cells) < 6 or any(cells[6:]) or not is_image_file(cells[0]):
        return False
    if not all(is_number(cells[columns[name]]) for name in XYXY_COLUMNS):
        return False
    left, top, right, bottom = (parse_number(cells[columns[name]]) for name in XYXY_COLUMNS)
    return left <= right and top <= bottom
