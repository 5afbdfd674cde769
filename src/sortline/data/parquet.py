"""The Parquet tables that stages exchange. They store relative paths, hashes and labels, but no images."""

import io
import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl

from sortline.io.files import check_format_version, write_bytes
from sortline.io.serialization import get_stored_names
from sortline.io.source import DataSource
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections

TABLE_FORMAT_VERSION = 1
IMAGE_COLUMNS = {name: column for name, column in get_stored_names(ImageRecord).items() if name != "objects"}
DETECTION_COLUMNS = ("xyxy", "class_id", "score", "angle", "ignored", "anomaly_score")


def write_table(path: Path, table: pl.DataFrame, classes: list[str]) -> None:
    # Serialize to a buffer, because polars would report a full disk as a malformed file.
    buffer = io.BytesIO()
    table.write_parquet(
        buffer, metadata={"format": str(TABLE_FORMAT_VERSION), "classes": json.dumps(classes)}
    )
    write_bytes(path, buffer.getvalue())


def read_table(path: Path) -> tuple[pl.DataFrame, list[str]]:
    # Read as bytes, because polars treats brackets in a path as a glob pattern.
    data = path.read_bytes()
    metadata = pl.read_parquet_metadata(data)
    check_format_version(metadata.get("format"), TABLE_FORMAT_VERSION, path)
    return pl.read_parquet(data), json.loads(metadata["classes"])


def write_dataset(path: Path, dataset: Dataset) -> None:
    """Write `dataset` with one row per image, and its objects in list columns."""
    columns = [
        pl.Series(column, [getattr(record, name) for record in dataset])
        for name, column in IMAGE_COLUMNS.items()
    ]
    detections = Detections.merge(dataset.list_detections())
    offsets = np.cumsum([0, *map(len, dataset.list_detections())])

    def group_by_image(name: str, values: pl.Series, values_per_object: int = 1) -> pl.Series:
        parts = [
            values.slice(start, end - start)
            for start, end in pairwise((values_per_object * offsets).tolist())
        ]
        return pl.Series(name, parts).cast(pl.List(values.dtype))

    columns += [
        group_by_image(name, pl.Series(getattr(detections, name).ravel()), 4 if name == "xyxy" else 1)
        for name in DETECTION_COLUMNS
    ]
    # polars converts Python lists slowly, so all objects without a polygon share one empty list.
    has_polygon = detections.polygon.astype(bool)
    polygons = pl.Series([[], *detections.polygon[has_polygon]], dtype=pl.List(pl.Float32))
    columns.append(group_by_image("outline", polygons.gather(has_polygon.cumsum() * has_polygon)))
    write_table(path, pl.DataFrame(columns), dataset.classes)


def read_dataset(path: Path, source: DataSource) -> Dataset:
    table, classes = read_table(path)
    # A column that an earlier release did not write keeps its default.
    stored_columns = {name: column for name, column in IMAGE_COLUMNS.items() if column in table.columns}
    records = [
        ImageRecord(
            **{name: row[column] for name, column in stored_columns.items()},
            objects=Detections.from_arrays(
                **{name: np.array(row[name]) for name in DETECTION_COLUMNS if name in row},
                polygon=[polygon or None for polygon in row["outline"]],
            ),
        )
        for row in table.iter_rows(named=True)
    ]
    return Dataset(source, classes, records)
