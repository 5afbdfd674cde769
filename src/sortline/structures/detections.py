"""The labeled or detected objects of one image."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any

import numpy as np

from sortline.structures.class_names import normalize_name


@dataclass(slots=True)
class Detections:
    """The labeled or detected objects of one image, in pixels after EXIF orientation is applied."""

    xyxy: np.ndarray  # (N, 4) float32
    class_id: np.ndarray  # (N,) index into the class names
    score: np.ndarray  # (N,) 0 to 1; 1 for a label
    angle: np.ndarray  # (N,) degrees, NaN for none; see `ops.boxes`
    ignored: np.ndarray  # (N,) bool: a crowd or difficult object, excluded from loss and metrics
    polygon: np.ndarray  # (N,) objects, each a flat list x, y, x, y, ... or None
    uncertain: np.ndarray  # (N,) bool: the predicted class is uncertain
    reject: np.ndarray  # (N,) bool: the line should eject the item
    anomaly_score: np.ndarray  # (N,) dissimilarity from the good training items; NaN for none

    @classmethod
    def from_arrays(
        cls,
        xyxy: Any = (),
        class_id: Any = (),
        score: Any = None,
        angle: Any = None,
        ignored: Any = None,
        polygon: Any = None,
        anomaly_score: Any = None,
    ) -> Detections:
        count = len(class_id)
        return cls(
            np.asarray(xyxy, np.float32).reshape(count, 4),
            np.asarray(class_id, np.int64),
            np.asarray(np.ones(count) if score is None else score, np.float32),
            np.asarray(np.full(count, np.nan) if angle is None else angle, np.float32),
            np.asarray(np.zeros(count) if ignored is None else ignored, bool),
            np.empty(count, object) if polygon is None else np.fromiter(polygon, object, count),
            np.zeros(count, bool),
            np.zeros(count, bool),
            np.asarray(np.full(count, np.nan) if anomaly_score is None else anomaly_score, np.float32),
        )

    @classmethod
    def merge(cls, parts: Sequence[Detections]) -> Detections:
        parts = parts or [cls.from_arrays()]
        return cls(
            *(np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(cls))
        )

    def __len__(self) -> int:
        return len(self.class_id)

    def __getitem__(self, index: Any) -> Detections:
        """Select objects by a bool mask, a slice or a list of indices."""
        return Detections(*(getattr(self, name)[index] for name in self.__slots__))

    @property
    def non_ignored(self) -> Detections:
        return self[~self.ignored]

    def transform(self, scale: np.ndarray | float, shift: np.ndarray | float) -> Detections:
        """Scale, then shift, boxes and polygons. Each argument is a scalar or an (x, y) pair."""
        xyxy = (self.xyxy.reshape(-1, 2) * scale + shift).reshape(-1, 4).astype(np.float32)
        polygons = (
            polygon and (np.reshape(polygon, (-1, 2)) * scale + shift).ravel().tolist()
            for polygon in self.polygon
        )
        return replace(self, xyxy=xyxy, polygon=np.fromiter(polygons, object, len(self)))

    def remap_classes(self, names: Sequence[str], new_names: Sequence[str]) -> Detections:
        """Map class IDs from `names` to `new_names` by name, dropping objects whose class is missing."""
        remapped = replace(self, class_id=_build_class_id_map(tuple(names), tuple(new_names))[self.class_id])
        return remapped[remapped.class_id >= 0]


@lru_cache(16)
def _build_class_id_map(names: tuple[str, ...], new_names: tuple[str, ...]) -> np.ndarray:
    new_ids = {normalize_name(name): index for index, name in enumerate(new_names)}
    return np.array([new_ids.get(normalize_name(name), -1) for name in names], np.int64)
