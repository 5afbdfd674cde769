"""The dataset representation that every label format is parsed into and every stage uses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, overload

import numpy as np

from sortline.io import images
from sortline.io.source import DataSource
from sortline.structures.detections import Detections

SPLITS = ("train", "val", "test")


@dataclass(slots=True)
class ImageRecord:
    path: str  # relative to the source
    sha256: str  # empty if there are labels but no image file
    width: int
    height: int
    objects: Detections = field(default_factory=Detections.from_arrays)
    is_labeled: bool = False  # also False for invalid labels; such an image is never used as background
    label_file: str = ""
    split: str = ""
    group: int = -1  # ID of the near-duplicate group
    chain: int = -1  # if `group` is a segment of a longer frame sequence, that sequence's group ID
    orientation: int = 1
    brightness: float = 0.0
    sharpness: float = 0.0
    generated: bool = False  # a synthetic image rendered by Sortline
    white_level: float = 0.0  # of the source, for bit depths above 8; see `images.to_rgb`

    STORED_NAMES: ClassVar = {"is_labeled": "labelled"}

    @property
    def is_model_labeled(self) -> bool:
        """Whether it has unapproved pseudo-labels, which have a score below 1."""
        return bool((self.objects.score < 1).any())

    @property
    def is_from_class_directory(self) -> bool:
        """Whether it is a single-object image labeled by its directory; `label_file` is then its own path."""
        return self.label_file == self.path


@dataclass
class Dataset(Sequence[ImageRecord]):
    """A sequence of image records, with their class names and the source that their images are read from."""

    source: DataSource
    classes: list[str]
    photos: list[ImageRecord]

    def __len__(self) -> int:
        return len(self.photos)

    def __iter__(self) -> Iterator[ImageRecord]:
        return iter(self.photos)

    @overload
    def __getitem__(self, index: int) -> ImageRecord: ...

    @overload
    def __getitem__(self, index: slice) -> list[ImageRecord]: ...

    def __getitem__(self, index: int | slice) -> ImageRecord | list[ImageRecord]:
        return self.photos[index]

    def with_images(self, records: Sequence[ImageRecord]) -> Dataset:
        return replace(self, photos=list(records))

    def select_split(self, split: str) -> Dataset:
        return self.with_images([record for record in self if record.split == split])

    def select_labeled(self) -> Dataset:
        return self.with_images([record for record in self if record.is_labeled])

    def select_full_frames(self) -> Dataset:
        """Exclude the single-object images from class directories."""
        return self.with_images([record for record in self if not record.is_from_class_directory])

    def with_classes(self, classes: Sequence[str]) -> Dataset:
        records = [
            replace(record, objects=record.objects.remap_classes(self.classes, classes)) for record in self
        ]
        return replace(self, classes=list(classes), photos=records)

    def list_detections(self) -> list[Detections]:
        return [record.objects for record in self]

    @property
    def has_single_object_images(self) -> bool:
        return any(record.is_from_class_directory for record in self)

    def count_objects_by_class(self) -> dict[str, int]:
        image_detections = self.list_detections() or [Detections.from_arrays()]
        class_id, ignored = (
            np.concatenate([getattr(detections, name) for detections in image_detections])
            for name in ("class_id", "ignored")
        )
        counts = np.bincount(class_id[~ignored], minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    @property
    def white_level(self) -> float | None:
        """The white level of the source's images with a bit depth above 8; None if there are none."""
        return max((record.white_level for record in self), default=0) or None

    def load_image(self, record: ImageRecord) -> np.ndarray:
        return images.decode_image(self.source.read_bytes(record.path, record.sha256), record.white_level)
