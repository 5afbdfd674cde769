"""A disk cache of image statistics by content hash, so that each image is decoded once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path

import polars as pl

from sortline.data.loading import image_stats
from sortline.data.loading.image_stats import ImageStats
from sortline.data.parquet import read_table, write_table
from sortline.io.files import compute_sha256, path_exists


@contextmanager
def open_stats_cache(directory: Path) -> Iterator[dict[str, ImageStats]]:
    """Yield the statistics by SHA-256 that are cached in `directory`, and save new entries on exit."""
    # The file name has a hash of the source code, because another release may compute different statistics.
    source_code = b"".join(
        Path(str(module.__file__)).read_bytes() for module in (image_stats, image_stats.images)
    )
    path = directory / f"image-stats-{compute_sha256(source_code)[:12]}.parquet"
    stats_by_hash = (
        {row[0]: ImageStats(*row) for row in read_table(path)[0].iter_rows()} if path_exists(path) else {}
    )
    initial_count = len(stats_by_hash)
    try:
        yield stats_by_hash
    finally:
        if len(stats_by_hash) > initial_count:
            columns = {
                column.name: [getattr(stats, column.name) for stats in stats_by_hash.values()]
                for column in fields(ImageStats)
            }
            write_table(path, pl.DataFrame(columns), [])
            for stale_path in {
                *directory.glob("image-stats-*.parquet"),
                *directory.glob("looks-*.parquet"),
            } - {path}:
                stale_path.unlink()
