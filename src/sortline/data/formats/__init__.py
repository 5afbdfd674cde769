"""One parser module per label format, selected by a file's suffix and content."""

import json
from typing import Any

from lxml import etree

from sortline.data.formats import (
    coco,
    create_ml,
    csv_table,
    cvat,
    dota,
    edge_impulse,
    label_studio,
    labelme,
    ndjson,
    via,
    voc,
    yolo,
)
from sortline.data.formats.base import (
    MALFORMED_DOCUMENT_ERRORS,
    LabelFile,
    LabelParseError,
    format_parse_error,
)
from sortline.io.csv_files import parse_csv_rows
from sortline.io.files import decode_text

XML_PARSERS = {"annotation": voc.parse_labels, "annotations": cvat.parse_labels}
JSON_FORMATS = (coco, labelme, edge_impulse, via, create_ml, label_studio)


def parse_label_file(file: str, data: bytes, has_image: bool) -> LabelFile | None:
    """Detect the format of a label file and parse it.

    Args:
        file: Path of the file, relative to the source.
        data: Content of the file.
        has_image: Whether an image has the same stem, so that even an empty or invalid .txt is parsed as
            YOLO.

    Returns:
        The annotations, or None if the file is in no supported format.

    Raises:
        LabelParseError: The whole file is invalid. An invalid object is an issue of its image instead.
        SortlineError: The text cannot be decoded.
    """
    suffix = file.rpartition(".")[2].lower()
    try:
        if suffix == "xml":
            return _parse_xml_labels(file, data)
        text = decode_text(data, file)
        if suffix in ("json", "geojson", "labels"):
            document = _parse_json(text)
            format_module = next(
                (format_module for format_module in JSON_FORMATS if format_module.matches_format(document)),
                None,
            )
            return format_module.parse_labels(file, document) if format_module else None
        if suffix in ("ndjson", "jsonl", "manifest"):
            lines = enumerate(text.split("\n"), 1)
            return ndjson.parse_labels(
                file, [(line, _parse_json(row, line)) for line, row in lines if row.strip()]
            )
        if suffix == "txt" and dota.is_dota_text(text):
            return LabelFile([dota.parse_labels(file, text)])
        if suffix == "txt" and (has_image or yolo.is_yolo_text(text)):
            return LabelFile([yolo.parse_labels(file, text)])
        rows = parse_csv_rows(text, file)
        tasks = label_studio.parse_csv_tasks(rows, _parse_json)
        return label_studio.parse_labels(file, tasks) if tasks else csv_table.parse_labels(file, rows)
    except MALFORMED_DOCUMENT_ERRORS as error:
        raise LabelParseError(format_parse_error(error)) from None


def _parse_xml_labels(file: str, data: bytes) -> LabelFile | None:
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(data, parser)
    except etree.XMLSyntaxError as error:
        if error.code == etree.ErrorTypes.ERR_INVALID_ENCODING:
            raise LabelParseError("the text is not UTF-8. Save the file as UTF-8.", error.lineno) from None
        raise LabelParseError(
            f"this is not valid XML ({error.msg}). Export it again.", error.lineno
        ) from None
    if root.getroottree().docinfo.doctype and any(True for _ in root.iter(etree.Entity)):
        raise LabelParseError(
            "the XML defines its own entities, which are not read. Replace them with their text."
        )
    for element in root.iter(etree.Element):
        element.tag = element.tag.rpartition("}")[2].lower()
    parse_labels = XML_PARSERS.get(root.tag)
    return parse_labels(file, root) if parse_labels else None


def _parse_json(text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_normalize_json_keys)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise LabelParseError(f"this is not valid JSON ({error.msg}). Export it again.", line) from None
    except RecursionError:
        raise LabelParseError("the JSON is nested deeper than the limit. Export it again.") from None


def _normalize_json_keys(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """Lowercase the keys, except those with a dot: some formats use image file names as keys."""
    return {key if "." in key else key.lower(): value for key, value in items}
