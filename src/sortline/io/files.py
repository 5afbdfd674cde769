"""Path checks, text decoding, hashing and atomic file writes."""

import errno
import hashlib
import json
import os
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import webencodings

from sortline.errors import SortlineError

# Windows cannot replace an open file, even one that `watch` or a virus scanner reads only briefly.
FILE_IN_USE_ERROR_CODES = (5, 32)  # values of `OSError.winerror`
REPLACE_TIMEOUT_SECONDS = 2


def path_exists(path: Path) -> bool:
    """Unlike `Path.exists`, raise `OSError` if `path` is inaccessible, so that its data is not taken for missing."""
    return _get_file_mode(path) != 0


def is_regular_file(path: Path) -> bool:
    """Like `Path.is_file`, but raise `OSError` if `path` is inaccessible."""
    return stat.S_ISREG(_get_file_mode(path))


def is_directory(path: Path) -> bool:
    """Like `Path.is_dir`, but raise `OSError` if `path` is inaccessible."""
    return stat.S_ISDIR(_get_file_mode(path))


def _get_file_mode(path: Path) -> int:
    """Return the `st_mode` of `path`, or 0 if no such file exists."""
    try:
        return path.stat().st_mode
    except OSError as error:
        # Windows reports a name that no file can have, such as a URL, as EINVAL.
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL):
            raise
    except ValueError:  # a NUL, or another character that no file name can hold
        pass
    return 0


def decode_text(data: bytes, name: str) -> str:
    """Decode `data` by its byte order mark or as UTF-8, and normalize line endings to `\\n`."""
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SortlineError(f"{name}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
    return str(text).replace("\r\n", "\n").replace("\r", "\n")


def compute_sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which on success is flushed to disk and atomically renamed to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")  # unique for concurrent writers
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        _replace_with_retry(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _replace_with_retry(temporary_path: Path, path: Path) -> None:
    deadline = time.monotonic() + REPLACE_TIMEOUT_SECONDS
    while True:
        try:
            temporary_path.replace(path)
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in FILE_IN_USE_ERROR_CODES:
                raise
            if time.monotonic() >= deadline:
                raise PermissionError(
                    error.errno, "it is open in another program, or read-only", str(path)
                ) from None
        time.sleep(0.05)


def write_bytes(path: Path, data: bytes) -> None:
    if is_regular_file(path) and path.read_bytes() == data:
        return
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def to_json(value: Any) -> str:
    return json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, f"{to_json(value)}\n".encode())


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def check_format_version(version: object, max_version: int, name: object) -> None:
    """Raise `SortlineError` unless this release can read a stored file.

    Args:
        version: The format version that the file states, as a number or as text.
        max_version: The newest version that this release reads. Every version from 1 up is readable.
        name: The file, for the error message.
    """
    if str(version) not in map(str, range(1, max_version + 1)):
        raise SortlineError(
            f"{name} is in format {version}, and this Sortline reads format {max_version}. Upgrade Sortline."
        )
