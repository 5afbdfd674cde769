"""User tags on images and boxes in FiftyOne, persisted in a git-tracked CSV file."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sortline.errors import SortlineError
from sortline.io.csv_files import read_csv_columns, write_csv
from sortline.io.files import check_format_version, path_exists
from sortline.ops.boxes import box_iou
from sortline.structures.dataset import Dataset, ImageRecord

TAGS_FORMAT_VERSION = 1
EXCLUDE_TAG, RELABEL_TAG, RESOLVED_TAG = "exclude", "relabel", "settled"
# The FiftyOne fields whose boxes can be marked as resolved.
SUSPECTS_FIELD, DISAGREEMENTS_FIELD, ANOMALIES_FIELD = "suspects", "disagreements", "unusual"
# Below 1, because a retrained model predicts a slightly different box for the same object.
RESOLVED_IOU_THRESHOLD = 0.5


class Tag(NamedTuple):
    image: str
    tag: str
    object: str  # `format_object_key` of a tagged box; empty for a tag on the image
    sha256: str

    @property
    def image_key(self) -> str:
        """The SHA-256, or the path for a manually entered row that has no hash."""
        return self.sha256 or self.image

    def normalize_scope(self) -> Tag:
        """Apply `exclude` and `relabel` to the image, although FiftyOne's sample modal tags the boxes."""
        return self._replace(object="") if self.tag.lower() in (EXCLUDE_TAG, RELABEL_TAG) else self


@dataclass(frozen=True)
class TagFile:
    tags: set[Tag]
    incomplete_rows: dict[int, Tag]  # rows without an image or a tag, by line number


def format_object_key(field: str, box: Sequence[float]) -> str:
    """Return the key of `box`, which is (left, top, width, height) normalized to the image size."""
    return f"{field} " + " ".join(f"{value:.3f}" for value in box)


def read_tag_file(path: Path) -> TagFile:
    tag_file = TagFile(set(), {})
    for line_number, (*cells, version) in (
        read_csv_columns(path, (*Tag._fields, "format")) if path_exists(path) else ()
    ):
        check_format_version(version or TAGS_FORMAT_VERSION, TAGS_FORMAT_VERSION, path)
        tag = Tag(*cells)
        if tag.image and tag.tag:
            tag_file.tags.add(tag.normalize_scope())
        else:
            tag_file.incomplete_rows[line_number] = tag
    return tag_file


def format_incomplete_row_error(path: Path, line_number: int) -> str:
    return f"{path}, line {line_number}: a row needs an image and a tag. Fill it in or delete it."


def read_tags(path: Path) -> set[Tag]:
    tag_file = read_tag_file(path)
    if tag_file.incomplete_rows:
        raise SortlineError(format_incomplete_row_error(path, min(tag_file.incomplete_rows)))
    return tag_file.tags


def write_tags(path: Path, tags: Iterable[Tag]) -> None:
    write_csv(path, (*Tag._fields, "format"), [(*tag, TAGS_FORMAT_VERSION) for tag in sorted(tags)])


def list_excluded_images(tags: Iterable[Tag]) -> list[str]:
    return sorted({tag.image_key for tag in tags if tag.tag.lower() == EXCLUDE_TAG})


def list_resolved_boxes(tags: Iterable[Tag]) -> list[tuple[str, str]]:
    """Return (image key, object key) of each resolved suspect label, disagreement and anomaly."""
    return sorted(
        {(tag.image_key, tag.object) for tag in tags if tag.tag.lower() == RESOLVED_TAG and tag.object}
    )


class ResolvedBoxes:
    """The boxes of one FiftyOne field, such as `SUSPECTS_FIELD`, that the user has resolved."""

    def __init__(self, rows: Iterable[Sequence[str]], field: str) -> None:
        self._boxes_by_image: dict[str, list[list[float]]] = defaultdict(list)
        for image_key, object_key in rows:
            with suppress(ValueError):  # a malformed, manually entered key resolves no box
                field_name, *coordinates = object_key.split()
                left, top, width, height = map(float, coordinates)
                if field_name == field:
                    self._boxes_by_image[image_key].append([left, top, left + width, top + height])

    def filter_unresolved[RowT: Mapping[str, Any]](
        self, rows: Iterable[RowT], dataset: Dataset
    ) -> list[RowT]:
        """Return the `rows` whose "photo" is in `dataset` and whose "xyxy" (in pixels) is not resolved."""
        records_by_path = {record.path: record for record in dataset}
        return [
            row
            for row in rows
            if row["photo"] in records_by_path
            and not self.contains_box(records_by_path[row["photo"]], row["xyxy"])
        ]

    def contains_box(self, record: ImageRecord, xyxy: Sequence[float]) -> bool:
        boxes = self._boxes_by_image.get(record.sha256, []) + self._boxes_by_image.get(record.path, [])
        resolved_xyxy = np.reshape(boxes, (-1, 4)) * ([record.width, record.height] * 2)
        return bool((box_iou(np.array([xyxy]), resolved_xyxy) >= RESOLVED_IOU_THRESHOLD).any())
