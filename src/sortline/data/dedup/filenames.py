"""Near-duplicate candidates from file names: video frames, tiles and augmented copies.

A naming pattern is trusted only if the image content of the same source confirms it.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
from natsort import natsort_key

from sortline.data.dedup.matching import MIN_MATCHED_OBJECT_COUNT, OVERLAP_CORRELATION_THRESHOLD, ImageMatcher
from sortline.data.dedup.search import IndexPair, LinkDistances
from sortline.data.formats.base import get_image_stem
from sortline.data.loading.pairing import get_batch_key

ROBOFLOW_COPY_PATTERN = re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|tiff?|webp))?\.rf\.[0-9a-z]+", re.IGNORECASE)
AUGMENTED_COPY_PATTERN = re.compile(
    r"(.+?)(?:[ _-]+(?:aug(?:mented)?|flip(?:ped)?|rot(?:ated)?|mirror(?:ed)?|copy)[ _-]?(?:\d+|[hv]|lr|ud)?)+",
    re.IGNORECASE,
)
CORNER_TILE_PATTERN = re.compile(r"(.+)_(\d+)_(\d+)_(\d+)_(\d+)")
DOTA_TILE_PATTERN = re.compile(r"(.+?)__([\d.]*\d)__(\d+)___(\d+)")
NUMBERED_NAME_PATTERN = re.compile(r"(.*?)(\d{9,}\.\d+|\d{1,20})(\D*)")
PAIR_SAMPLE_SIZE = 16
MIN_MOVING_PAIR_COUNT = 3
# Rolling objects stop matching long before they leave the field of view, so frames within this distance count
# as near-duplicates without a match.
NEAR_FRAME_DISTANCE = 0.15  # frame lengths
MAX_STATIC_DISTANCE = 0.002  # frame lengths; a smaller shift is jitter


class TileLocation(NamedTuple):
    parent: str
    corner: np.ndarray  # (x, y) of the top left corner, in the parent image's pixels
    width: float | None  # in the parent image's pixels; None if the tile was not scaled


def parse_original_name(path: str) -> str:
    """Return the stem of `path` without the suffixes that data augmentation tools add."""
    name = get_image_stem(path)
    for pattern in (ROBOFLOW_COPY_PATTERN, AUGMENTED_COPY_PATTERN):
        match = pattern.fullmatch(name)
        name = match[1] if match else name
    return name


def sort_indices_by_name(paths: Sequence[str]) -> list[int]:
    """Return the indices of `paths` sorted by batch and name, with video frames in chronological order."""

    def get_sort_key(index: int) -> object:
        name = parse_original_name(paths[index])
        match = NUMBERED_NAME_PATTERN.fullmatch(name)
        parts = (match[1], float(match[2]), match[3]) if match else (name, 0.0, "")
        return get_batch_key(paths[index]), natsort_key(parts[0]), parts[1:]

    return sorted(range(len(paths)), key=get_sort_key)  # type: ignore[arg-type]


def find_neighbors_by_name(paths: Sequence[str]) -> set[IndexPair]:
    order = sort_indices_by_name(paths)
    return {(min(pair), max(pair)) for step in (1, 2) for pair in zip(order, order[step:], strict=False)}


def find_frame_links(paths: Sequence[str], matcher: ImageMatcher, confirmed: LinkDistances) -> LinkDistances:
    """Link frames too close for their objects to have left, if `confirmed` shows that numbers are times."""
    series: dict[object, list[tuple[float, int]]] = defaultdict(list)
    for index, path in enumerate(paths):
        match = NUMBERED_NAME_PATTERN.fullmatch(parse_original_name(path))
        if match and not _parse_tile_name(path):
            series[get_batch_key(path), match[1], match[3]].append((float(match[2]), index))
    links: LinkDistances = {}
    for indices in series.values():
        gaps = {
            (min(first, second), max(first, second)): round(second_number - first_number, 6)
            for (first_number, first), (second_number, second) in pairwise(sorted(indices))
            if second_number > first_number + 1e-6 and _get_min_object_count(matcher, (first, second))
        }
        links |= _link_nearby_frames(gaps, matcher, confirmed)
    return links


def _link_nearby_frames(
    gaps: dict[IndexPair, float], matcher: ImageMatcher, confirmed: LinkDistances
) -> LinkDistances:
    """Link unconfirmed frames of one series. `gaps` maps consecutive frames to their frame number gap."""
    moving_distances = {
        pair: confirmed[pair] for pair in gaps if confirmed.get(pair, 0) > MAX_STATIC_DISTANCE
    }
    if len(moving_distances) < MIN_MOVING_PAIR_COUNT:
        return {}
    speed = float(np.median([distance / gaps[pair] for pair, distance in moving_distances.items()]))
    median_gap = float(np.median([gaps[pair] for pair in moving_distances]))
    unconfirmed = {pair: gap for pair, gap in gaps.items() if pair not in confirmed}
    # In a real video, most frames at the median gap match.
    unmatched_pairs = {pair for pair, gap in unconfirmed.items() if gap <= 1.5 * median_gap}
    if len(unmatched_pairs) > len(moving_distances):
        return {}
    # Evenly spaced numbers may be a plain image counter, which hides the boundaries between videos. A failed
    # content match is then final, unless a frame has too few objects for matching to be reliable.
    if sum(gap <= 1.5 * median_gap for gap in gaps.values()) >= 0.9 * len(gaps):
        for pair in (
            pair
            for pair in unmatched_pairs
            if _get_min_object_count(matcher, pair) > MIN_MATCHED_OBJECT_COUNT
        ):
            del unconfirmed[pair]
    max_distance = min(1, max(NEAR_FRAME_DISTANCE, 2 * speed * median_gap))
    return {pair: speed * gap for pair, gap in unconfirmed.items() if speed * gap <= max_distance}


def _get_min_object_count(matcher: ImageMatcher, pair: IndexPair) -> int:
    return min(len(matcher.records[index].objects) for index in pair)


def find_augmented_links(paths: Sequence[str], matcher: ImageMatcher) -> LinkDistances:
    """Link images that are named as augmented copies of one original, such as Roboflow's."""
    pairs = [
        (indices[0], other)
        for indices in _group_by_name(paths, parse_original_name)
        if any(parse_original_name(paths[index]) != get_image_stem(paths[index]) for index in indices)
        for other in indices[1:]
    ]
    # Crops, mosaics and heavy noise cannot be confirmed, so one third of the pairs is sufficient.
    is_confirmed = _estimate_confirmed_fraction(pairs, matcher.is_augmented_copy) >= 1 / 3
    return dict.fromkeys(pairs if is_confirmed else [], 0.0)


def find_tile_links_by_name(paths: Sequence[str], matcher: ImageMatcher) -> LinkDistances:
    """Link tiles whose names encode their position in the same parent image."""
    tiles = {path: tile for path, tile in zip(paths, map(_parse_tile_name, paths), strict=True) if tile}
    groups = list(_group_by_name(paths, lambda path: tiles[path].parent if path in tiles else None))
    shifts = {}
    for first, second in (pair for indices in groups for pair in combinations(indices[:100], 2)):
        first_tile, second_tile = tiles[paths[first]], tiles[paths[second]]
        shift = (second_tile.corner - first_tile.corner) * (
            matcher.image_sizes[first, 0] / first_tile.width if first_tile.width else 1
        )
        centers = matcher.records[second].objects.xyxy.reshape(-1, 2, 2).mean(axis=1) + shift
        if ((centers > 0) & (centers < matcher.image_sizes[first])).all(axis=1).any():
            shifts[first, second] = shift

    def has_overlap(first: int, second: int) -> bool:
        return (
            matcher.compute_correlation(first, second, shifts[first, second]) > OVERLAP_CORRELATION_THRESHOLD
        )

    if _estimate_confirmed_fraction(list(shifts), has_overlap) < 1 / 2:
        return {}
    return {(indices[0], other): 0.0 for indices in groups for other in indices[1:]}


def _parse_tile_name(path: str) -> TileLocation | None:
    name = parse_original_name(path)
    corner_match = CORNER_TILE_PATTERN.fullmatch(name)
    if corner_match:
        left, top, right, bottom = map(int, corner_match.groups()[1:])
        return (
            TileLocation(corner_match[1], np.array([left, top]), right - left)
            if min(right - left, bottom - top) >= 64
            else None
        )
    dota_match = DOTA_TILE_PATTERN.fullmatch(name)
    return (
        TileLocation(dota_match[1], np.array([int(dota_match[3]), int(dota_match[4])]), None)
        if dota_match
        else None
    )


def _group_by_name(paths: Sequence[str], get_name: Callable[[str], str | None]) -> Iterator[list[int]]:
    groups: dict[object, list[int]] = defaultdict(list)
    for index, path in enumerate(paths):
        name = get_name(path)
        if name:
            groups[get_batch_key(path), name].append(index)
    return (indices for indices in groups.values() if len(indices) > 1)


def _estimate_confirmed_fraction(
    pairs: Sequence[IndexPair], is_confirmed: Callable[[int, int], bool]
) -> float:
    sample = pairs[:: len(pairs) // PAIR_SAMPLE_SIZE + 1]
    return sum(is_confirmed(*pair) for pair in sample) / max(len(sample), 1)
