"""The subdirectory of the corrections where `sortline browse` saves label edits and approved frames."""

from pathlib import Path

from sortline.io.files import compute_sha256, decode_text, is_regular_file, path_exists
from sortline.io.source import DataSource, SourceEntry, is_image_file

EDITS_DIRECTORY_NAME = "browse"
# Prefix of an approved frame's path in a project's Parquet tables.
APPROVED_PATH_PREFIX = "approved-in-browse/"


def read_edit_files(directory: Path) -> dict[str, str]:
    """Return the text of each edit file by name. Writes are atomic, so this is safe while `browse` runs."""
    files = sorted(file for file in directory.glob("*.json") if not file.name.startswith("."))
    return {file.name: decode_text(file.read_bytes(), str(file)) for file in files}


class ExternalCorrectionsSource(DataSource):
    """The corrections that were made in other tools."""

    def list_entries(self) -> list[SourceEntry]:
        entries = super().list_entries() if path_exists(self.location) else []
        return [entry for entry in entries if not entry.path.startswith(f"{EDITS_DIRECTORY_NAME}/")]


class ProjectSource(DataSource):
    """The user's data source, extended to read approved frames. `list_entries` never includes them."""

    def __init__(self, location: Path, corrections: Path) -> None:
        super().__init__(location)
        self.approved_source = DataSource(corrections / EDITS_DIRECTORY_NAME)

    def resolve_path(self, path: str) -> tuple[DataSource, str]:
        """Return the source that contains `path`, and the path relative to that source."""
        name = path.removeprefix(APPROVED_PATH_PREFIX)
        is_approved = name != path and is_regular_file(self.approved_source.directory / name)
        return (self.approved_source, name) if is_approved else (self, path)

    def read_bytes(self, path: str, sha256: str = "") -> bytes:
        source, name = self.resolve_path(path)
        return super().read_bytes(path, sha256) if source is self else source.read_bytes(name, sha256)

    def compute_approved_hashes(self) -> dict[str, str]:
        entries = self.approved_source.list_entries() if path_exists(self.approved_source.location) else []
        names = [entry.path for entry in entries if is_image_file(entry.path)]
        return {
            APPROVED_PATH_PREFIX + name: compute_sha256(self.approved_source.read_bytes(name))
            for name in names
        }
