"""Class files, which map class indices to names, and which of them applies to a label directory."""

import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from ruamel.yaml import YAML, YAMLError

from sortline.data.formats import yolo
from sortline.data.formats.base import ImageAnnotations, get_base_name
from sortline.data.loading.pairing import DirectoryKey, count_common_prefix, get_directory_key
from sortline.errors import SortlineError
from sortline.io.files import decode_text
from sortline.io.source import LAYOUT_DIRECTORY_NAMES
from sortline.structures.class_names import normalize_name
from sortline.structures.dataset import SPLITS
from sortline.structures.issues import ValidationIssue

# labelImg's default class list. It defines the indices only until labelImg has written a classes.txt.
PREDEFINED_CLASSES_FILE_NAME = "predefined_classes.txt"
CLASS_FILE_NAMES = ("classes.txt", "_classes.txt", "labels.txt", PREDEFINED_CLASSES_FILE_NAME)


@dataclass
class ClassFile:
    file: str
    names: list[str] = field(default_factory=list)  # by class index; "" for an index with no name
    error: str = ""  # raised only if some labels use this file
    declared_paths: dict[str, list[str]] = field(default_factory=dict)  # by split, as written in a data.yaml
    # By split: the directories and image lists in the source that `declared_paths` refer to.
    resolved_paths: dict[str, list[str]] = field(default_factory=dict)

    @property
    def is_yaml(self) -> bool:
        return is_yaml(self.file)

    def covers_directory(self, directory: DirectoryKey) -> bool:
        targets = (get_directory_key(f"{path}/") for paths in self.resolved_paths.values() for path in paths)
        return any(directory[: len(target)] == target for target in targets)


def is_yaml(file: str) -> bool:
    return file.lower().endswith((".yaml", ".yml"))


def is_class_file(file: str, data: bytes) -> bool:
    """Classify `file` by name and content: labels.txt may annotate labels.jpg, and .labels may be JSON."""
    name = get_base_name(file).lower()
    if name in CLASS_FILE_NAMES:
        return not yolo.is_yolo_text(data[:2000].decode(errors="replace"))
    if name.endswith(".labels"):
        return b"{" not in data[:16]
    return name.endswith(".names") or (is_yaml(name) and b"names" in data.replace(b"\0", b"").lower())


def parse_class_file(file: str, data: bytes) -> ClassFile:
    try:
        text = decode_text(data, file)
        if is_yaml(file):
            return _parse_data_yaml(file, text)
    except SortlineError as error:
        return ClassFile(file, error=str(error))
    names = [line.strip() for line in text.strip().split("\n")]
    return ClassFile(file, names if any(names) else [])


def _parse_data_yaml(file: str, text: str) -> ClassFile:
    try:
        # The base loader keeps `no` and `1.10` as strings.
        document = YAML(typ="base").load(text)
    except (YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f", line {mark.line + 1}" if mark else ""
        raise SortlineError(
            f"{file}{line}: this is not valid YAML, so classes have no names. Correct it."
        ) from None
    keys = {str(key).lower(): value for key, value in document.items()} if isinstance(document, dict) else {}
    names = keys.get("names", [])
    if isinstance(names, dict) and all(str(key).isdecimal() and len(key) < 6 for key in names):
        names_by_index = {int(key): name for key, name in names.items()}
        names = [names_by_index.get(index, "") for index in range(max(names_by_index, default=-1) + 1)]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise SortlineError(f"{file}: `names` must list the class names, as in `names: [kernel, shell]`.")
    class_file = ClassFile(file, names)
    if "kpt_shape" in keys:
        class_file.error = f"{file} is for keypoints. {yolo.KEYPOINT_HINT}"
    for split in SPLITS:
        user_value = keys.get(split) or (keys.get("valid") if split == "val" else None)
        if user_value:
            paths = user_value if isinstance(user_value, list) else [user_value]
            class_file.declared_paths[split] = [f"{keys.get('path') or '.'}/{path}" for path in paths]
    return class_file


def resolve_split_paths(class_files: Sequence[ClassFile], source_paths: Iterable[str]) -> None:
    """Set `resolved_paths` of each data.yaml, by looking up its train, val and test in `source_paths`."""
    if not any(class_file.declared_paths for class_file in class_files):
        return
    existing_paths = set()
    for path in source_paths:
        while path and path not in existing_paths:
            existing_paths.add(path)
            path = posixpath.dirname(path)
    for class_file in class_files:
        for split, declared_paths in class_file.declared_paths.items():
            resolved_paths = (
                _resolve_declared_path(path, posixpath.dirname(class_file.file), existing_paths)
                for path in declared_paths
            )
            class_file.resolved_paths[split] = [path for path in resolved_paths if path]


def _resolve_declared_path(declared_path: str, yaml_directory: str, existing_paths: set[str]) -> str | None:
    """Strip leading directories from `declared_path`, often from another computer, until the rest exists."""
    parts = [part for part in declared_path.replace("\\", "/").split("/") if part not in ("", ".")]
    for start in range(len(parts)):
        remaining_parts = parts[start:]
        if start and all(part.lower() in LAYOUT_DIRECTORY_NAMES for part in remaining_parts):
            break
        for base in (yaml_directory, ""):
            path = posixpath.normpath(posixpath.join(base, *remaining_parts))
            if path in existing_paths:
                return path
    return None


def find_class_files(directory: DirectoryKey, class_files: Sequence[ClassFile]) -> list[ClassFile]:
    """Return the nearest class files that are above `directory` or refer to it, YAML files first."""
    by_depth: dict[int, list[ClassFile]] = {}
    for class_file in class_files:
        parent_key = get_directory_key(class_file.file)
        depth = count_common_prefix(parent_key, directory)
        if (class_file.names or class_file.error) and (
            depth == len(parent_key) or class_file.covers_directory(directory)
        ):
            by_depth.setdefault(depth, []).append(class_file)
    nearest = by_depth[max(by_depth)] if by_depth else []
    if any(class_file.covers_directory(directory) for class_file in nearest):
        nearest = [
            class_file
            for class_file in nearest
            if class_file.covers_directory(directory) or not class_file.is_yaml
        ]
    nearest = [
        class_file for class_file in nearest if not _is_unrelated_class_file(class_file, nearest)
    ] or nearest
    return sorted(nearest, key=lambda class_file: not class_file.is_yaml)


def _is_unrelated_class_file(class_file: ClassFile, siblings: Sequence[ClassFile]) -> bool:
    """Return whether `class_file` is labelImg's default list or the YAML file of another dataset.

    Such a YAML file has no path that resolves, and no class in common with `siblings`.
    """
    if get_base_name(class_file.file).lower() == PREDEFINED_CLASSES_FILE_NAME:
        return True
    if not class_file.declared_paths or any(class_file.resolved_paths.values()):
        return False
    sibling_names = {
        normalize_name(name) for other in siblings if other is not class_file for name in other.names
    }
    return not sibling_names & set(map(normalize_name, class_file.names))


def resolve_class_names(
    annotations: Sequence[ImageAnnotations], class_files: Sequence[ClassFile]
) -> list[ValidationIssue]:
    """Replace the class indices in a batch's `annotations` with the names in `class_files`, in place."""
    indexed_shapes = [
        (image_annotations, shape)
        for image_annotations in annotations
        for shape in image_annotations.shapes
        if shape.has_class_index
    ]
    if not indexed_shapes or not class_files:
        return []
    used_indices = {int(float(name)) for name in {shape.class_name for _, shape in indexed_shapes}}
    names, issues = _merge_class_names(class_files, used_indices)
    for image_annotations, shape in indexed_shapes:
        shape.has_class_index = False
        if image_annotations.format == "csv" and shape.class_name in names:  # a numeric name
            continue
        index = int(float(shape.class_name))
        if index < len(names) and names[index]:
            shape.class_name = names[index]
        else:
            message = f"class {index} has no name. Add it to {class_files[0].file}, or correct the row."
            image_annotations.add_error("unreadable label", message, shape.line)
    return issues


def _merge_class_names(
    class_files: Sequence[ClassFile], used_indices: set[int]
) -> tuple[list[str], list[ValidationIssue]]:
    first = class_files[0]
    names: list[str] = []
    issues = []
    for class_file in class_files:
        listed_names = _resolve_blank_lines(class_file, used_indices)
        for index, (name, other) in enumerate(zip(names, listed_names, strict=False)):
            if (
                normalize_name(name) == normalize_name(other)
                or index not in used_indices
                or other == str(index)
            ):
                continue
            difference = f"class {index} is '{name}' in {first.file} and '{other}' in {class_file.file}"
            is_misspelled = SequenceMatcher(None, normalize_name(name), normalize_name(other)).ratio() >= 0.8
            if name != str(index) and (
                not is_misspelled or normalize_name(other) in map(normalize_name, names)
            ):
                raise SortlineError(
                    f"{difference[0].upper()}{difference[1:]}. Correct the list that is wrong."
                )
            names[index] = other if name == str(index) else name
            issues.append(
                ValidationIssue("mended", "class spellings", "", f"{difference}; '{names[index]}' is used.")
            )
        names += listed_names[len(names) :]
    return names, issues


def _resolve_blank_lines(class_file: ClassFile, used_indices: set[int]) -> list[str]:
    """Return the class names with or without the blank lines, whichever fits `used_indices`.

    labelImg counts a blank line as a class, and other tools skip it.
    """
    if class_file.error:
        raise SortlineError(class_file.error)
    names = class_file.names
    without_blanks = [name for name in names if name]
    if class_file.is_yaml or all(names) or max(used_indices) < names.index(""):
        return names
    if max(used_indices) >= len(without_blanks):
        return names
    if not all(names[index] for index in used_indices):
        return without_blanks
    raise SortlineError(
        f"{class_file.file}, line {names.index('') + 1}: the line is blank, so the classes after it have two "
        "possible numbers. Write a name on it if your labelling tool counted it, or else close the gap."
    )
