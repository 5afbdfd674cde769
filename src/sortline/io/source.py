"""Read-only access to a user's data directory. Zip files are read as directories, without extraction."""

import os
import stat
import time
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sortline.errors import SortlineError, TransientError
from sortline.io.files import compute_sha256, is_regular_file, path_exists

IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".heic", ".heif",
)  # fmt: skip
LABEL_SUFFIXES = (
    ".txt", ".xml", ".json", ".ndjson", ".jsonl", ".geojson", ".manifest", ".csv", ".tsv", ".yaml", ".yml",
    ".names", ".labels",
)  # fmt: skip
# These files are listed, so that a validation issue can name them, but they are never opened.
BINARY_LABEL_SUFFIXES = (".xlsx", ".xls", ".ods", ".tfrecord", ".tfrecords", ".record", ".parquet", ".mat")
UNSUPPORTED_IMAGE_SUFFIXES = (".gif", ".avif", ".jp2", ".jxl", ".pgm", ".ppm", ".dng", ".cr2", ".nef", ".arw")
UNSUPPORTED_ARCHIVE_SUFFIXES = (".rar", ".7z", ".tar", ".tgz", ".gz")
UNSUPPORTED_SUFFIXES = BINARY_LABEL_SUFFIXES + UNSUPPORTED_IMAGE_SUFFIXES + UNSUPPORTED_ARCHIVE_SUFFIXES
LISTED_SUFFIXES = IMAGE_SUFFIXES + LABEL_SUFFIXES + UNSUPPORTED_SUFFIXES
SYSTEM_DIRECTORY_NAMES = ("__macosx", "@eadir", "$recycle.bin", "system volume information", "lost+found")
# These directory names separate images from labels, and do not identify a batch.
LAYOUT_DIRECTORY_NAMES = frozenset((
    "images", "image", "imgs", "img", "photos", "jpegimages", "labels", "label", "labeltxt", "annotations",
    "annotation", "anns", "ann", "xml", "xmls", "json", "jsons", "txt", ".", "..",
))  # fmt: skip

MAX_FILE_BYTES = 1 << 30
MAX_FILE_COUNT = 1_000_000
MAX_DIRECTORY_DEPTH = 32
MAX_ZIP_BYTES = 200 << 30
# The compression ratio is about 1 for images, 20 for labels and 1000 for a zip bomb.
MAX_COMPRESSION_RATIO = 200
ZIP_RATIO_EXEMPT_BYTES = 256 << 20


class FileReadError(SortlineError):
    """One file or image is unreadable, malformed or over a size limit. The others remain usable."""


@dataclass(frozen=True, slots=True)
class SourceEntry:
    path: str  # relative, with forward slashes
    stat_signature: str  # changes whenever the content may have changed
    modified_time: float  # seconds since the epoch


def is_image_file(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def is_unsupported_file(path: str) -> bool:
    return path.lower().endswith(UNSUPPORTED_SUFFIXES)


def _is_hidden_or_system(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in SYSTEM_DIRECTORY_NAMES


class DataSource:
    """A directory, a zip file or a single file. Paths are relative to the directory or the zip's root."""

    def __init__(self, location: Path) -> None:
        self.location = location
        self._archives: dict[str, zipfile.ZipFile] = {}
        self._is_file = is_regular_file(location)
        self._is_zip = self._is_file and location.suffix.lower() == ".zip"
        self.directory = location.parent if self._is_file else location

    def __reduce__(self) -> tuple[type[DataSource], tuple[Path]]:
        """Pickle only the location, so that another process reopens the archives."""
        return DataSource, (self.location,)

    def list_entries(self) -> list[SourceEntry]:
        """Return the images and potential label files, sorted by path."""
        if not path_exists(self.location):
            raise SortlineError(f"{self.location} does not exist. Give the folder that holds your photos.")
        entries = []
        entry_iterator = (
            self._iter_file_entries(self.location.name) if self._is_file else self._walk_directory("", set())
        )
        for entry in entry_iterator:
            entries.append(entry)
            if len(entries) > MAX_FILE_COUNT:
                raise SortlineError(f"{self.location} holds more than the limit of {MAX_FILE_COUNT:,} files.")
        return sorted(entries, key=lambda entry: entry.path)

    def list_image_paths(self, error_hint: str) -> list[str]:
        paths = [entry.path for entry in self.list_entries() if is_image_file(entry.path)]
        if not paths:
            raise SortlineError(f"{self.location} holds no photos. {error_hint}")
        return paths

    def read_bytes(self, path: str, sha256: str = "") -> bytes:
        """Read the file at `path`, and verify its hash if `sha256` is given.

        Raises:
            FileReadError: If this file is unreadable.
            TransientError: If it was removed or modified after it was listed.
            SortlineError: If it cannot be extracted from its zip file.
        """
        try:
            data = self._read_unverified(path)
        except PermissionError:
            raise FileReadError("you have no permission to read the file") from None
        except FileNotFoundError, KeyError:
            if (self.directory / path).is_symlink():
                raise FileReadError("the file is a link that leads to nothing") from None
            raise TransientError(f"{self.location / path} has gone since it was listed. Run again.") from None
        except (zipfile.BadZipFile, zlib.error, RuntimeError, NotImplementedError) as error:
            raise SortlineError(
                f"{self.location / path} cannot be unpacked ({error}). Zip it again."
            ) from None
        if sha256 and compute_sha256(data) != sha256:
            raise TransientError(f"{self.location / path} has changed since it was listed. Run again.")
        return data

    def get_disk_path(self, path: str) -> str:
        """Return `path`, or the zip file that contains it, relative to `directory`."""
        archive_parts = self._split_archive_path(path)
        return archive_parts[0] if archive_parts else path

    def _split_archive_path(self, path: str) -> tuple[str, str] | None:
        if self._is_zip:
            return self.location.name, path
        if ".zip/" in path.lower():
            parts = path.split("/")
            for depth in range(1, len(parts)):
                archive_path = "/".join(parts[:depth])
                if archive_path.lower().endswith(".zip") and is_regular_file(self.directory / archive_path):
                    return archive_path, "/".join(parts[depth:])
        return None

    def _read_unverified(self, path: str) -> bytes:
        archive_parts = self._split_archive_path(path)
        if archive_parts:
            return self._open_archive(archive_parts[0]).read(archive_parts[1])
        if "\\udc" in path:  # escaped by `_iter_file_entries`
            raise FileReadError("the file's name is not UTF-8")
        location = f"{self.directory}/{path}"  # pathlib would double the time to read a label file
        if not stat.S_ISREG(os.stat(location).st_mode):  # noqa: PTH116
            raise FileReadError("this is a pipe or a device, not a file")
        with open(location, "rb", buffering=0) as file:  # noqa: PTH123
            return file.read()

    def _walk_directory(self, prefix: str, visited: set[Path]) -> Iterator[SourceEntry]:
        directory = self.directory / prefix
        if prefix.count("/") > MAX_DIRECTORY_DEPTH:
            raise SortlineError(
                f"{directory} is nested deeper than the limit of {MAX_DIRECTORY_DEPTH} folders."
            )
        resolved_directory = directory.resolve()
        if resolved_directory in visited:  # a symlink to a visited directory
            return
        visited.add(resolved_directory)
        for child in sorted(os.scandir(directory), key=lambda child: child.name):
            if _is_hidden_or_system(child.name):
                continue
            if child.is_dir():
                yield from self._walk_directory(f"{prefix}{child.name}/", visited)
            else:
                yield from self._iter_file_entries(prefix + child.name)

    def _iter_file_entries(self, path: str) -> Iterator[SourceEntry]:
        """Yield the entries of one file. Pipes and broken symlinks are included, for `read_bytes` to report."""
        if not path.lower().endswith((*LISTED_SUFFIXES, ".zip")):
            return
        try:
            stat_result = os.stat(f"{self.directory}/{path}")  # noqa: PTH116 (a hot path)
        except FileNotFoundError:
            if not (self.directory / path).is_symlink():
                raise TransientError(f"{self.directory / path} has gone. Run again.") from None
            stat_result = (self.directory / path).lstat()
        stat_signature = (
            f"{stat_result.st_size} {stat_result.st_mtime_ns} {stat_result.st_ctime_ns} {stat_result.st_ino}"
        )
        modified_time = min(max(stat_result.st_mtime, stat_result.st_ctime), time.time())
        listed_path = path.encode(errors="backslashreplace").decode()
        if path.lower().endswith(".zip") and stat.S_ISREG(stat_result.st_mode) and listed_path == path:
            yield from self._iter_archive_entries(path, stat_signature, modified_time)
        else:
            self._check_size(path, stat_result.st_size)
            yield SourceEntry(listed_path, stat_signature, modified_time)

    def _iter_archive_entries(
        self, path: str, stat_signature: str, modified_time: float
    ) -> Iterator[SourceEntry]:
        self._archives.pop(path, None)
        members = self._open_archive(path).infolist()
        uncompressed_size = sum(member.file_size for member in members)
        compressed_size = (self.directory / path).stat().st_size
        if uncompressed_size > min(
            MAX_ZIP_BYTES, max(ZIP_RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * compressed_size)
        ):
            raise SortlineError(
                f"{self.directory / path} unpacks to {uncompressed_size >> 20:,} MB, past the limit of "
                f"{MAX_ZIP_BYTES >> 30} GB or {MAX_COMPRESSION_RATIO} times its size. Unpack it yourself."
            )
        for member in members:
            name = member.filename
            parts = name.replace("\\", "/").split("/")
            if ".." in parts or not parts[0] or ":" in parts[0] or len(parts) > MAX_DIRECTORY_DEPTH:
                raise SortlineError(
                    f"{self.directory / path} holds {name}, a path that is outside the zip or too deep. "
                    "Zip the folder again."
                )
            if any(_is_hidden_or_system(part) for part in parts if part != "."):
                continue
            if name.lower().endswith(".zip"):
                raise SortlineError(
                    f"{self.directory / path} holds another zip, {name}. Unpack the outer one."
                )
            if name.lower().endswith(LISTED_SUFFIXES):
                self._check_size(f"{path}/{name}", member.file_size)
                yield SourceEntry(name if self._is_zip else f"{path}/{name}", stat_signature, modified_time)

    def _open_archive(self, path: str) -> zipfile.ZipFile:
        if path not in self._archives:
            try:
                self._archives[path] = zipfile.ZipFile(self.directory / path)
            except zipfile.BadZipFile:
                raise TransientError(
                    f"{self.directory / path} is not a whole zip. Let its copy finish, or copy it again."
                ) from None
        return self._archives[path]

    def _check_size(self, path: str, size: int) -> None:
        if size > MAX_FILE_BYTES and not is_unsupported_file(path):
            raise SortlineError(
                f"{self.directory / path} is larger than the limit of {MAX_FILE_BYTES >> 30} GB a file. "
                "Split it, or move it out of the folder."
            )
