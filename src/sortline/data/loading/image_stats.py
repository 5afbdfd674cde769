"""Per-image statistics: decoding errors, size, brightness, sharpness and a thumbnail."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched, chain

import cv2
import numpy as np
from PIL import Image

from sortline.errors import TransientError
from sortline.io import images
from sortline.io.files import compute_sha256
from sortline.io.source import DataSource
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.system.parallel import map_in_threads
from sortline.system.progress import track_progress

THUMBNAIL_SIZE_PX = 64
SHARPNESS_IMAGE_SIZE_PX = 192
MAX_CHUNK_SIZE = 16


@dataclass(frozen=True, slots=True)
class ImageStats:
    sha256: str
    error: str = ""
    width: int = 0
    height: int = 0
    orientation: int = 1
    brightness: float = 0.0  # median gray level, 0 to 255, which does not depend on the belt's load
    sharpness: float = 0.0
    generated: bool = False
    thumbnail: bytes = b""
    white_level: float = 0.0  # estimated from this image alone; 0 for an 8-bit image

    @property
    def thumbnail_image(self) -> np.ndarray:
        return np.frombuffer(self.thumbnail, np.uint8).reshape(THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX)

    def compute_gain(self, white_level: float) -> float:
        """Return the factor that rescales gray levels from this image's white level to `white_level`."""
        return self.white_level / white_level if self.white_level and white_level else 1.0


def compute_image_stats(data: bytes) -> ImageStats:
    sha256 = compute_sha256(data)
    try:
        with images.open_image(data) as image:
            orientation = images.get_exif_orientation(image)
            width, height = image.size[::-1] if orientation in images.TRANSPOSED_ORIENTATIONS else image.size
            generated = image.info.get("comment") == images.GENERATED_IMAGE_COMMENT
            gray, white_level = _decode_reduced_grayscale(image, data, orientation)
    except images.FileReadError as error:
        return ImageStats(sha256, str(error))
    resized = images.resize_image(gray, SHARPNESS_IMAGE_SIZE_PX, SHARPNESS_IMAGE_SIZE_PX)
    thumbnail = cv2.resize(resized, (THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX), interpolation=cv2.INTER_AREA)
    return ImageStats(
        sha256,
        width=width,
        height=height,
        orientation=orientation,
        brightness=float(np.sort(thumbnail, axis=None, kind="stable")[thumbnail.size // 2]),
        sharpness=compute_sharpness(resized, thumbnail),
        generated=generated,
        thumbnail=thumbnail.tobytes(),
        white_level=white_level,
    )


def _decode_reduced_grayscale(image: Image.Image, data: bytes, orientation: int) -> tuple[np.ndarray, float]:
    """Return the downscaled uint8 grayscale image and its white level.

    The factor is one that JPEG can decode at, so that a copy in another format gives the same pixels.
    """
    factor = next((factor for factor in (8, 4, 2) if max(image.size) >= factor * SHARPNESS_IMAGE_SIZE_PX), 1)
    if image.format != "JPEG":
        values = images.decode_full_depth(data)
        white_level = 0.0 if values.dtype == np.uint8 else float(images.estimate_white_level(values))
        gray = Image.fromarray(images.to_rgb(values, white_level)).convert("L")
        return np.asarray(gray.reduce(factor)), white_level
    # Decoding at a reduced size in grayscale is several times faster, and still detects corruption.
    image.draft("L", (max(1, image.width // factor), max(1, image.height // factor)))
    if image.mode == "L" and orientation == 1:
        return np.asarray(image), 0.0
    return cv2.cvtColor(images.to_upright_rgb(image), cv2.COLOR_RGB2GRAY), 0.0


def compute_sharpness(gray: np.ndarray, downscaled: np.ndarray | None = None) -> float:
    """Return the ratio of the Laplacian's RMS in `gray` to that in `downscaled`, which is contrast-invariant.

    `gray` is uint8 of shape (height, width), and `downscaled` is its copy at a third of the size.
    """
    if downscaled is None:
        size = [max(1, length // 3) for length in gray.shape[::-1]]
        downscaled = cv2.resize(gray, size, interpolation=cv2.INTER_AREA)
    return _compute_edge_strength(gray) / (_compute_edge_strength(downscaled) + 0.01)


def _compute_edge_strength(gray: np.ndarray) -> float:
    return float(cv2.norm(cv2.Laplacian(gray, cv2.CV_16S)) / gray.size**0.5)


def apply_common_white_level(
    records: Sequence[ImageRecord], stats_by_hash: Mapping[str, ImageStats]
) -> list[ImageRecord]:
    """Return `records` with the maximum white level assigned to all images of more than 8 bits."""
    all_stats = [stats_by_hash[record.sha256] for record in records]
    max_white_level = max((stats.white_level for stats in all_stats), default=0.0)
    updated_records = []
    for record, stats in zip(records, all_stats, strict=True):
        # Floating-point images from 0 to 1 keep their white level of 1 when integer images are present.
        white_level = max_white_level if stats.white_level > 1 else stats.white_level
        brightness = stats.brightness * stats.compute_gain(white_level)
        updated_records.append(
            replace(record, white_level=white_level, brightness=brightness) if white_level else record
        )
    return updated_records


def get_thumbnails(
    records: Sequence[ImageRecord], stats_by_hash: Mapping[str, ImageStats]
) -> list[np.ndarray]:
    """Return the uint8 grayscale thumbnail of each record, rescaled to the source's white level."""
    thumbnails = []
    for record in records:
        stats = stats_by_hash[record.sha256]
        gain = stats.compute_gain(record.white_level)
        thumbnails.append(
            stats.thumbnail_image if gain == 1 else cv2.convertScaleAbs(stats.thumbnail_image, alpha=gain)
        )
    return thumbnails


def iter_image_stats(
    source: DataSource, hashes: Mapping[str, str], cached_stats: Mapping[str, ImageStats]
) -> Iterator[tuple[str, ImageStats]]:
    """Return the statistics of each path in `hashes`, without reading the images in `cached_stats`."""

    def load_stats(path: str) -> tuple[str, ImageStats]:
        try:
            return path, cached_stats.get(hashes[path]) or compute_image_stats(
                source.read_bytes(path, hashes[path])
            )
        except images.FileReadError as error:
            return path, ImageStats("", str(error))

    # Submit paths in chunks: decoding a small image takes little longer than dispatching it to a thread.
    paths = list(hashes)
    chunk_size = min(MAX_CHUNK_SIZE, len(paths) // 64 + 1)
    chunks = batched(paths, chunk_size, strict=False)
    results = map_in_threads(lambda chunk: list(map(load_stats, chunk)), chunks, buffer_size=MAX_CHUNK_SIZE)
    return track_progress(chain.from_iterable(results), "Reading photos", len(paths))


def compute_missing_stats(dataset: Dataset, stats_by_hash: MutableMapping[str, ImageStats]) -> None:
    missing = {record.path: record.sha256 for record in dataset if record.sha256 not in stats_by_hash}
    for path, stats in iter_image_stats(dataset.source, missing, {}):
        if stats.error:
            raise TransientError(f"{dataset.source.location / path}: {stats.error}. Run again.")
        stats_by_hash[stats.sha256] = stats
