import os
import zipfile

import pytest

from sortline.data.loading import listing
from sortline.errors import SortlineError
from sortline.io import source
from sortline.io.source import DataSource
from support.helpers import write_files


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def test_list_entries_skips_hidden_and_system_files(tmp_path):
    ignored_names = [".DS_Store", "._a.jpg", "__MACOSX/a.jpg", "Thumbs.db", "labels.cache", "~$labels.csv"]
    write_files(tmp_path, {"a.JPG": None} | dict.fromkeys(ignored_names, "junk"))
    write_zip(tmp_path / "b.zip", {"b.png": "b"} | dict.fromkeys(ignored_names, "junk"))
    assert [entry.path for entry in DataSource(tmp_path).list_entries()] == ["a.JPG", "b.zip/b.png"]


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"../a.jpg": ""}, "outside"),
        ({"/a.jpg": ""}, "outside"),
        ({"a.zip": ""}, "another zip"),
        ({"a.txt": "0" * 3_000_000}, "limit"),
    ],
)
def test_list_entries_rejects_unsafe_zip(tmp_path, files, reason, monkeypatch):
    monkeypatch.setattr(source, "ZIP_RATIO_EXEMPT_BYTES", 1000)
    with pytest.raises(SortlineError, match=reason):
        DataSource(write_zip(tmp_path / "x.zip", files)).list_entries()


def test_list_entries_enforces_size_and_depth_limits(tmp_path):
    with (write_files(tmp_path / "big", {"a.jpg": None}) / "a.jpg").open("rb+") as file:
        file.truncate(source.MAX_FILE_BYTES + 1)
    write_files(tmp_path / "deep", {"x/" * 34 + "a.jpg": None})
    for name in ("big", "deep"):
        with pytest.raises(SortlineError, match="limit"):
            DataSource(tmp_path / name).list_entries()


def test_hash_stable_files_detects_change_when_size_and_mtime_are_unchanged(tmp_path):
    directory = write_files(tmp_path / "source", {"a.jpg": None, "a.txt": "0 .5 .5 .1 .1"})
    before, stat_result = (
        listing.hash_stable_files(DataSource(directory), tmp_path / "cache", 0),
        (directory / "a.txt").stat(),
    )
    write_files(directory, {"a.txt": "1 .5 .5 .1 .1"})
    os.utime(directory / "a.txt", ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))
    after = listing.hash_stable_files(DataSource(directory), tmp_path / "cache", 0)
    assert [path for path in after if after[path] != before[path]] == ["a.txt"]


def test_hash_stable_files_skips_batch_when_copy_is_in_progress(tmp_path, monkeypatch):
    directory = write_files(tmp_path / "source", {"old/a.jpg": None, "new/a.jpg": None})
    with monkeypatch.context() as patch:
        patch.setattr(listing.time, "sleep", lambda _: write_files(directory, {"new/b.jpg": None}))
        assert list(listing.hash_stable_files(DataSource(directory), tmp_path / "cache", 60)) == ["old/a.jpg"]
    assert len(listing.hash_stable_files(DataSource(directory), tmp_path / "cache", 0)) == 3


def test_read_bytes_raises_when_hash_differs(tmp_path):
    with pytest.raises(SortlineError, match="has changed"):
        DataSource(write_files(tmp_path, {"a.jpg": None})).read_bytes("a.jpg", "0" * 64)
