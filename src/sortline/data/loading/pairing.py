"""Matching annotations to their image files, in any common directory layout."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from urllib.parse import unquote

from sortline.data.formats.base import ImageAnnotations, get_base_name, get_image_stem
from sortline.io.source import LAYOUT_DIRECTORY_NAMES, is_image_file
from sortline.structures.class_names import normalize_name

SPLIT_ALIASES = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("val", "valid", "validation"), "val"
)
# Label Studio prefixes an upload's name with eight hex digits. A date does not match.
UPLOAD_PREFIX_PATTERN = re.compile(r"^(?!20\d\d[01]\d[0-3]\d)[0-9a-f]{8}(-|__)")

type DirectoryKey = tuple[str, ...]


def get_directory_key(path: str) -> DirectoryKey:
    """Return the normalized directory names in `path`, without layout directories such as `images`."""
    return _normalize_directory(path.replace("\\", "/").rpartition("/")[0])


def get_batch_key(path: str) -> DirectoryKey:
    return tuple(part for part in get_directory_key(path) if part not in SPLIT_ALIASES)


@lru_cache(maxsize=4096)
def _normalize_directory(directory: str) -> DirectoryKey:
    parts = (normalize_name(part).removesuffix(".zip") for part in directory.split("/"))
    return tuple(
        SPLIT_ALIASES.get(part, part) for part in parts if part and part not in LAYOUT_DIRECTORY_NAMES
    )


def count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    differing = (depth for depth, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(first), len(second)))


def _normalize_upload_name(name: str) -> str:
    """Sanitize `name` as Label Studio does: spaces become underscores, and other punctuation is dropped."""
    return re.sub(r"[^-\w.]", "", normalize_name(name).replace(" ", "_"))


class ImageIndex:
    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = list(paths)
        self._directory_keys = set(map(get_directory_key, self.paths))
        self._batch_names = {batch[-1] for batch in map(get_batch_key, self.paths) if batch}
        self._paths_by_stem: dict[str, list[str]] = defaultdict(list)
        for path in self.paths:
            self._paths_by_stem[normalize_name(get_image_stem(path))].append(path)

    @cached_property
    def _stems_by_upload_name(self) -> dict[str, set[str]]:
        stems = defaultdict(set)
        for image_stem in self._paths_by_stem:
            stems[_normalize_upload_name(image_stem)].add(image_stem)
        return stems

    def find_by_name(self, name: str) -> list[str]:
        """Return the paths with the stem of `name`, in any directory. `a.png` also matches `a.png.jpg`."""
        paths = self._paths_by_stem.get(normalize_name(get_image_stem(name)), [])
        return (
            paths + self._paths_by_stem.get(normalize_name(get_base_name(name)), [])
            if is_image_file(name)
            else paths
        )

    def find_best_matches(
        self, name: str, label_file: str = "", scope: DirectoryKey = (), batches: Collection[str] = ()
    ) -> list[str]:
        """Return the best-matching image paths under `scope`. More than one means that `name` is ambiguous.

        `batches` are the batch directories in the image names of `label_file`.
        """
        candidates = [
            path
            for path in self.find_by_name(name)
            if get_directory_key(path)[: len(scope)] == scope
            and not self._is_from_other_batch(path, name, batches)
        ]
        if len(candidates) < 2:
            return candidates
        scores = [_score_path_match(path, name, label_file) for path in candidates]
        best_score = max(scores)
        return [path for path, score in zip(candidates, scores, strict=True) if score == best_score]

    def _is_from_other_batch(self, path: str, name: str, batches: Collection[str]) -> bool:
        """Return whether `path` is in a different batch than `name` declares.

        The directory in `name` may be from another computer, so a mismatch counts only if the batch of `path`
        is in `batches`, or the declared batch exists in the source.
        """
        if not batches:
            return False
        actual, declared = get_batch_key(path), get_batch_key(name)
        if not actual or not declared or declared[-1] in actual:
            return False
        return actual[-1] in batches or declared[-1] in self._batch_names

    def match_annotations(self, annotations: Sequence[ImageAnnotations]) -> list[tuple[list[str], int]]:
        """Return, for each element of `annotations`, its image paths and the rank of the name that matched.

        The search for a label directory is limited to the nearest ancestor that contains any of its images,
        so the labels of a deleted image never match an image of the same name in another batch.
        """
        depths: dict[DirectoryKey, int] = defaultdict(int)
        batches: dict[str, set[str]] = defaultdict(set)
        for image_annotations in annotations:
            batches[image_annotations.file].update(get_batch_key(image_annotations.image_names[0])[-1:])
            directory = get_directory_key(image_annotations.file)
            if directory in self._directory_keys:
                depths[directory] = len(directory)
            elif depths[directory] < len(directory):
                paths = [
                    path
                    for name in self._iter_candidate_names(image_annotations)
                    for path in self.find_by_name(name)
                ]
                depths[directory] = max(
                    [
                        depths[directory],
                        *(count_common_prefix(directory, get_directory_key(path)) for path in paths),
                    ]
                )
        matches = []
        for image_annotations in annotations:
            directory = get_directory_key(image_annotations.file)
            scope = directory[: depths[directory]]
            candidate_matches = (
                self.find_best_matches(name, image_annotations.file, scope, batches[image_annotations.file])
                for name in self._iter_candidate_names(image_annotations)
            )
            matches.append(
                next(((paths, rank) for rank, paths in enumerate(candidate_matches) if paths), ([], 0))
            )
        return matches

    def _iter_candidate_names(self, image_annotations: ImageAnnotations) -> Iterator[str]:
        """Yield the `image_names`, and then the names that the image may have had before it was uploaded."""
        yield from image_annotations.image_names
        if not self.find_by_name(image_annotations.image_names[0]):
            for name in (unquote(get_base_name(name)) for name in image_annotations.image_names):
                for variant in dict.fromkeys([name, UPLOAD_PREFIX_PATTERN.sub("", name)]):
                    yield variant
                    yield from sorted(
                        self._stems_by_upload_name.get(_normalize_upload_name(get_image_stem(variant)), ())
                    )


def _score_path_match(image_path: str, name: str, label_file: str) -> tuple[int, ...]:
    directory, label_directory = get_directory_key(image_path), get_directory_key(label_file)
    words = {
        SPLIT_ALIASES.get(word, word)
        for word in re.split(r"[\W_]+", normalize_name(get_base_name(label_file)))
    }
    is_label_stem = name == get_base_name(label_file).rpartition(".")[0]  # then it is a stem, even as `a.png`
    return (
        image_path == name and not is_label_stem,
        count_common_prefix(directory[::-1], get_directory_key(name)[::-1]),
        count_common_prefix(directory, label_directory),
        count_common_prefix(directory[::-1], label_directory[::-1]),
        bool(words & set(directory)),  # instances_train.json matches the train directory
        directory == label_directory,
        is_label_stem and normalize_name(get_image_stem(image_path)) == normalize_name(name),
        is_image_file(name)
        and normalize_name(get_base_name(image_path)) == normalize_name(get_base_name(name)),
        count_common_prefix(image_path.split("/")[:-1], label_file.split("/")[:-1]),
        get_image_stem(image_path) == get_image_stem(name),
    )
