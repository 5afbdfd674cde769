import errno
from pathlib import Path

import pytest

from sortline.io import files


@pytest.fixture
def locked_file(tmp_path, monkeypatch):
    """A file whose first two replacements fail with Windows' file-in-use error."""
    error = PermissionError(errno.EACCES, "Access denied")
    error.winerror = 5
    pending_errors = [error] * 2
    original_replace = Path.replace

    def replace_unless_locked(self, target):
        if pending_errors:
            raise pending_errors.pop()
        return original_replace(self, target)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    (tmp_path / "champion.onnx").write_bytes(b"old")
    return tmp_path / "champion.onnx"


def test_write_bytes_retries_when_file_is_in_use(locked_file, monkeypatch):
    monkeypatch.setattr(files, "REPLACE_TIMEOUT_SECONDS", 600)
    files.write_bytes(locked_file, b"new")
    assert locked_file.read_bytes() == b"new"


def test_write_bytes_raises_and_preserves_file_when_retry_times_out(locked_file, monkeypatch):
    monkeypatch.setattr(files, "REPLACE_TIMEOUT_SECONDS", 0)
    with pytest.raises(PermissionError, match=r"open in another program.*champion"):
        files.write_bytes(locked_file, b"new")
    assert [file.read_bytes() for file in locked_file.parent.iterdir()] == [b"old"]
