"""Listing the files of a source that are no longer being written, with their content hashes."""

import logging
import time
from pathlib import Path

from sortline.errors import TransientError
from sortline.io.files import compute_sha256, path_exists, read_json, write_json
from sortline.io.source import (
    LAYOUT_DIRECTORY_NAMES,
    DataSource,
    FileReadError,
    SourceEntry,
    is_image_file,
    is_unsupported_file,
)
from sortline.system.parallel import map_with_progress

logger = logging.getLogger(__name__)


def hash_stable_files(source: DataSource, cache_path: Path, min_age_seconds: float) -> dict[str, str]:
    """Hash the files of `source`. A batch that is still changing keeps only its previously listed files.

    Args:
        source: The directory or archive to list.
        cache_path: JSON file with the previous listing, so that an unchanged image is not read again.
        min_age_seconds: If the newest file is younger, wait for the remainder and check for changes.

    Returns:
        SHA-256 by relative path; "" for an unsupported or unreadable file.

    Raises:
        TransientError: A previously listed file is changing, or no file is stable.
    """
    cached_listing: dict[str, list[str]] = read_json(cache_path) if path_exists(cache_path) else {}
    entries = source.list_entries()
    age_seconds = time.time() - max((entry.modified_time for entry in entries), default=0)
    if age_seconds < min_age_seconds:
        time.sleep(min_age_seconds - age_seconds)
        before = {(entry.path, entry.stat_signature) for entry in entries}
        entries = source.list_entries()
        after = {(entry.path, entry.stat_signature) for entry in entries}
        changing_batches = {_get_batch_directory(path) for path, _ in before ^ after}
        entries = _exclude_changing_batches(changing_batches, entries, cached_listing, source)

    def hash_entry(entry: SourceEntry) -> list[str]:
        try:
            return [
                entry.stat_signature,
                "" if is_unsupported_file(entry.path) else compute_sha256(source.read_bytes(entry.path)),
            ]
        except FileReadError:
            return [entry.stat_signature, ""]

    # Label files are always hashed: they are small, and some editors preserve the modification time.
    stale_entries = [
        entry
        for entry in entries
        if not is_image_file(entry.path) or not _is_unchanged(entry, cached_listing)
    ]
    new_listing = dict(
        zip(
            (entry.path for entry in stale_entries),
            map_with_progress(hash_entry, stale_entries, "Hashing"),
            strict=True,
        )
    )
    listing = {entry.path: new_listing.get(entry.path) or cached_listing[entry.path] for entry in entries}
    write_json(cache_path, listing)
    return {path: sha256 for path, (_, sha256) in listing.items()}


def _is_unchanged(entry: SourceEntry, cached_listing: dict[str, list[str]]) -> bool:
    return cached_listing.get(entry.path, [""])[0] == entry.stat_signature


def _get_batch_directory(path: str) -> str:
    """Return the top-level directory of `path`, or "" if it is a layout directory such as `images`."""
    directory, slash, _ = path.partition("/")
    return directory if slash and directory.lower() not in LAYOUT_DIRECTORY_NAMES else ""


def _exclude_changing_batches(
    changing_batches: set[str],
    entries: list[SourceEntry],
    cached_listing: dict[str, list[str]],
    source: DataSource,
) -> list[SourceEntry]:
    stable_entries = [
        entry
        for entry in entries
        if _get_batch_directory(entry.path) not in changing_batches or _is_unchanged(entry, cached_listing)
    ]
    paths = {entry.path for entry in stable_entries}
    if changing_batches and (
        not stable_entries
        or any(
            _get_batch_directory(path) in changing_batches and path not in paths for path in cached_listing
        )
    ):
        raise TransientError(
            f"Files in {source.location} are still being written. Run again once the copy has ended."
        )
    for batch in sorted(changing_batches):
        logger.warning(
            f"{source.location / batch} is still being copied; its new files are left for the next run."
        )
    return stable_entries
