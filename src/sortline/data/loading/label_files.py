"""Parsing all label files of a source and resolving their class names. Every skipped file is reported."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sortline.data.formats import parse_label_file, yolo
from sortline.data.formats.base import (
    ImageAnnotations,
    LabelFile,
    LabelParseError,
    get_base_name,
    infer_image_names,
)
from sortline.data.loading import class_lists
from sortline.data.loading.class_lists import ClassFile
from sortline.data.loading.pairing import SPLIT_ALIASES, DirectoryKey, ImageIndex, get_directory_key
from sortline.data.loading.unsupported_files import UnreadFile, classify_text_file, classify_unsupported_file
from sortline.errors import SortlineError
from sortline.io.files import decode_text
from sortline.io.source import DataSource, FileReadError, is_unsupported_file
from sortline.structures.class_names import normalize_name
from sortline.structures.issues import ValidationIssue


@dataclass
class LoadedLabels(LabelFile):
    unread_files: list[UnreadFile] = field(default_factory=list)
    # The split that a data.yaml assigns to each directory.
    splits_by_directory: dict[str, str] = field(default_factory=dict)
    # One image name and its split per line of a file such as train.txt.
    split_list_entries: list[ImageAnnotations] = field(default_factory=list)

    def add_skipped_file(self, result: UnreadFile | ValidationIssue) -> None:
        if isinstance(result, UnreadFile):
            self.unread_files.append(result)
        else:
            self.issues.append(result)


def load_labels(
    source: DataSource, hashes: Mapping[str, str], image_index: ImageIndex, sixth_column: str
) -> LoadedLabels:
    loaded = LoadedLabels([])
    class_files: list[ClassFile] = []
    unparsed_files: dict[str, bytes] = {}
    for file, sha256 in hashes.items():
        if is_unsupported_file(file):
            loaded.add_skipped_file(classify_unsupported_file(file))
            continue
        has_image = bool(image_index.find_by_name(infer_image_names(file)[0]))
        try:
            data = source.read_bytes(file, sha256)
        except FileReadError as error:
            _add_unreadable_file(loaded, file, f"{error}.", None, has_image)
            continue
        if class_lists.is_class_file(file, data):
            class_files.append(class_lists.parse_class_file(file, data))
            continue
        try:
            label_file = None if class_lists.is_yaml(file) else parse_label_file(file, data, has_image)
        except (LabelParseError, SortlineError) as error:
            message = str(error).removeprefix(f"{file}, ")
            _add_unreadable_file(loaded, file, message, getattr(error, "line", None), has_image)
            continue
        if label_file:
            loaded.annotations += label_file.annotations
            loaded.classes += label_file.classes
            loaded.issues += label_file.issues
        else:
            unparsed_files[file] = data
    class_lists.resolve_split_paths(class_files, [*image_index.paths, *hashes])
    # Names from class files come first, so that they determine the class order.
    loaded.classes[:0] = [name for class_file in class_files for name in class_file.names if name]
    _resolve_batch_labels(loaded, class_files, sixth_column)
    declared_splits = _collect_declared_splits(class_files)
    loaded.splits_by_directory = {
        path: split for path, split in declared_splits.items() if path not in hashes
    }
    for file, data in unparsed_files.items():
        split = declared_splits.get(file) or SPLIT_ALIASES.get(
            normalize_name(get_base_name(file)).removesuffix(".txt")
        )
        classification = classify_text_file(file, data, image_index)
        if split and isinstance(classification, ValidationIssue):
            names = filter(None, map(str.strip, decode_text(data, file).split("\n")))
            loaded.split_list_entries += [ImageAnnotations(file, "", [name], split=split) for name in names]
        else:
            loaded.add_skipped_file(classification)
    return loaded


def _add_unreadable_file(
    loaded: LoadedLabels, file: str, message: str, line: int | None, has_image: bool
) -> None:
    if has_image:
        image_annotations = ImageAnnotations(file, "", infer_image_names(file))
        image_annotations.add_error("unreadable file", message, line)
        loaded.annotations.append(image_annotations)
    else:
        loaded.unread_files.append(UnreadFile(file, "unreadable file", message, line))


def _resolve_batch_labels(loaded: LoadedLabels, class_files: Sequence[ClassFile], sixth_column: str) -> None:
    """Resolve keypoints, class names and the sixth column, which a single row does not determine.

    A batch is all the annotations that use the same class files.
    """
    by_directory: dict[DirectoryKey, list[ImageAnnotations]] = defaultdict(list)
    for image_annotations in loaded.annotations:
        by_directory[get_directory_key(image_annotations.file)].append(image_annotations)
    batches: dict[tuple[str, ...], list[ImageAnnotations]] = defaultdict(list)
    for directory, annotations in by_directory.items():
        yolo.reject_keypoint_rows(annotations)
        batches[
            tuple(class_file.file for class_file in class_lists.find_class_files(directory, class_files))
        ] += annotations
    files_by_path = {class_file.file: class_file for class_file in class_files}
    for files, annotations in batches.items():
        loaded.issues += class_lists.resolve_class_names(annotations, [files_by_path[file] for file in files])
        yolo.resolve_sixth_column(annotations, sixth_column)
    loaded.issues += [
        ValidationIssue("note", "unused class list", "", f"{class_file.error} No labels use this file.")
        for class_file in class_files
        if class_file.error
    ]


def _collect_declared_splits(class_files: Sequence[ClassFile]) -> dict[str, str]:
    """Return the split of each resolved path, omitting a path that is declared for several splits."""
    splits: dict[str, set[str]] = defaultdict(set)
    for class_file in class_files:
        for split, paths in class_file.resolved_paths.items():
            for path in paths:
                splits[path].add(split)
    return {path: min(path_splits) for path, path_splits in splits.items() if len(path_splits) == 1}
