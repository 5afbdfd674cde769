"""Classifying files in no supported format: whether they contain labels, and for which images."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from sortline.data.formats.base import EXPORT_HINT, infer_image_names
from sortline.data.loading.pairing import DirectoryKey, ImageIndex, get_directory_key
from sortline.io.source import BINARY_LABEL_SUFFIXES, UNSUPPORTED_IMAGE_SUFFIXES, is_image_file
from sortline.structures.class_names import normalize_name
from sortline.structures.issues import ValidationIssue

UNSUPPORTED_FORMAT_MESSAGE = (
    f"it seems to hold labels, in a format that Sortline does not read. {EXPORT_HINT} "
    "If it holds none, move it out of the source."
)
GEOMETRY_KEYWORD_PATTERN = re.compile(
    r"bbox|box\b|boxes|bounding|polygon|polyline|points|vertices|contour|segmentation|geometry|bitmap|xmin|x_min"
    r"|shape_attributes|\"(x|x1|left|rect|mask|rle|objects|annotations)\"\s*:",
    re.IGNORECASE,
)
FOUR_NUMBERS_PATTERN = re.compile(r"(?<![\w.])(-?\d[\d.]*[ \t\n,;]+){3}-?\d")
MASK_DIRECTORY_PATTERN = re.compile(r"(.*[ _-])?(masks?|segmentation(class|object)?)")


@dataclass(frozen=True)
class UnreadFile:
    """A file that may contain labels and could not be parsed."""

    file: str
    kind: str
    message: str
    line: int | None = None
    # The images that the file names. If empty, it may label any image under its directory.
    image_paths: set[str] = field(default_factory=set)

    def may_label_image(self, path: str) -> bool:
        directory: DirectoryKey = get_directory_key(self.file)
        return (
            path in self.image_paths
            if self.image_paths
            else get_directory_key(path)[: len(directory)] == directory
        )

    def to_issue(self, unlabeled_paths: Iterable[str]) -> ValidationIssue:
        """Return the issue for this file. It is only a note if none of its images is in `unlabeled_paths`.

        That is the case when the source has a second export in a supported format.
        """
        is_needed = self.kind == "unreadable file" or any(map(self.may_label_image, unlabeled_paths))
        return ValidationIssue(
            "file set aside" if is_needed else "note", self.kind, self.file, self.message, self.line
        )


def classify_unsupported_file(file: str) -> UnreadFile | ValidationIssue:
    suffix = f".{file.rpartition('.')[2].lower()}"
    if suffix in BINARY_LABEL_SUFFIXES:
        hint = "Save a sheet of boxes as CSV." if suffix in (".xlsx", ".xls", ".ods") else EXPORT_HINT
        message = f"{suffix} files are not read. {hint} If it holds no labels, move it out of the source."
        return UnreadFile(file, "unknown format", message)
    if suffix in UNSUPPORTED_IMAGE_SUFFIXES:
        return ValidationIssue(
            "left out", "unknown photo format", file, f"{suffix} photos are not read. Save it as PNG."
        )
    return ValidationIssue(
        "note", "unknown archive format", file, "only zip archives are read. Unpack it to use its files."
    )


def classify_text_file(file: str, data: bytes, image_index: ImageIndex) -> UnreadFile | ValidationIssue:
    """Return an `UnreadFile` if `data` has coordinates, else a note. Text and CSV must also name images."""
    text = data.decode(errors="replace").replace("\0", "")
    is_structured = not file.lower().endswith((".txt", ".csv", ".tsv"))
    if GEOMETRY_KEYWORD_PATTERN.search(text) or FOUR_NUMBERS_PATTERN.search(text):
        tokens = {*re.split(r"[\"'<>,;\t\r\n]+", text), *text.split()}
        names = [token.strip() for token in tokens if is_image_file(token.strip()) or not token[:1].isdigit()]
        matched_paths = {
            path for name in (*infer_image_names(file), *names) for path in image_index.find_by_name(name)
        }
        if matched_paths or (is_structured and GEOMETRY_KEYWORD_PATTERN.search(text)):
            return UnreadFile(file, "unknown format", UNSUPPORTED_FORMAT_MESSAGE, image_paths=matched_paths)
    return ValidationIssue("note", "not a label file", file, "it holds no labels.")


def find_mask_images(image_paths: Collection[str]) -> tuple[set[str], list[UnreadFile]]:
    """Return the `image_paths` that are segmentation masks, and an `UnreadFile` per mask directory."""
    directories = {path.rpartition("/")[0] for path in image_paths}
    mask_directories = {
        directory
        for directory in directories
        if any(map(MASK_DIRECTORY_PATTERN.fullmatch, normalize_name(directory).split("/")))
    }
    if not mask_directories:
        return set(), []
    candidate_paths = {path for path in image_paths if path.rpartition("/")[0] in mask_directories}
    image_index = ImageIndex(path for path in image_paths if path not in candidate_paths)
    unread_files: dict[str, UnreadFile] = {}
    for path in sorted(candidate_paths):
        matched_paths = image_index.find_by_name(re.sub(r"[_-]mask(?=\.\w+$)", "", path))
        if matched_paths:
            directory = path.rpartition("/")[0]
            message = f"it holds segmentation masks, which are not read. {EXPORT_HINT}"
            unread_files.setdefault(
                directory, UnreadFile(directory, "unknown format", message)
            ).image_paths.update(matched_paths)
    # A class may be named "mask" and have the same file names as other classes. Masks are never JPEG.
    mask_paths = {path for path in candidate_paths if path.rpartition("/")[0] in unread_files}
    if any(path.lower().endswith((".jpg", ".jpeg")) for path in mask_paths):
        return set(), []
    return mask_paths, list(unread_files.values())
