"""Near-duplicate search from pixels and boxes only, without comparing all pairs of images."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import cv2
import numpy as np
from scipy.spatial import KDTree

from sortline.data.dedup.matching import (
    COPY_CORRELATION_THRESHOLD,
    ImageMatch,
    ImageMatcher,
    apply_high_pass_filter,
    apply_symmetry,
)
from sortline.data.dedup.neighbors import find_nearest_pairs
from sortline.ops.boxes import box_centers, box_sizes

type IndexPair = tuple[int, int]
# The distance between two images of the same objects, in frame lengths.
type LinkDistances = dict[IndexPair, float]

NEIGHBOR_COUNT = 3
DESCRIPTOR_SIZE_PX = 16
TILE_SAMPLE_SIZE = 50
SHIFT_TOLERANCE_PX = 3
# A shift counts as belt motion or a tile stride if this many pairs, plus this fraction of them, have it.
MIN_RECURRING_PAIR_COUNT, MIN_RECURRING_FRACTION = 3, 0.2


def compute_descriptors(matcher: ImageMatcher) -> np.ndarray:
    """Compute L2-normalized maps of high-frequency energy, one `DESCRIPTOR_SIZE_PX` square per image."""
    return _compute_unit_descriptors(
        np.abs(apply_high_pass_filter(thumbnail)) for thumbnail in matcher.thumbnails
    )


def _compute_unit_descriptors(images: Iterable[np.ndarray]) -> np.ndarray:
    resized = [cv2.resize(image, (DESCRIPTOR_SIZE_PX,) * 2, interpolation=cv2.INTER_AREA) for image in images]
    descriptors = np.array(resized, np.float32)
    return descriptors / (np.linalg.norm(descriptors, axis=(1, 2), keepdims=True) + 1e-6)


def find_similar_pairs(descriptors: np.ndarray, indices: Sequence[int]) -> set[IndexPair]:
    vectors = descriptors[indices].reshape(len(indices), -1)
    pairs = find_nearest_pairs(vectors, vectors, NEIGHBOR_COUNT, max_squared_distance=0.3)
    return {(indices[first], indices[second]) for first, second in pairs}


def find_flipped_copies(matcher: ImageMatcher, descriptors: np.ndarray) -> Iterator[IndexPair]:
    vectors = descriptors.reshape(len(descriptors), -1)
    for symmetry in range(1, 8):
        queries = apply_symmetry(descriptors, symmetry).reshape(vectors.shape)
        for pair in sorted(find_nearest_pairs(queries, vectors, 1, max_squared_distance=0.3)):
            # A 90-degree rotation is not its own inverse, and a pair is sorted by index.
            orders = [pair, pair[::-1]] if symmetry in (5, 6) else [pair]
            if any(matcher.is_copy(first, second, symmetry) for first, second in orders):
                yield pair


def find_similar_layouts(matcher: ImageMatcher) -> set[IndexPair]:
    """Find candidate pairs whose boxes are at nearly the same positions."""
    masks = (
        cv2.GaussianBlur(matcher.get_box_mask(index).astype(np.float32), (0, 0), 2)
        for index in range(len(matcher.records))
    )
    vectors = _compute_unit_descriptors(masks).reshape(len(matcher.records), -1)
    return find_nearest_pairs(vectors, vectors, NEIGHBOR_COUNT, max_squared_distance=0.3)


def find_shared_object_clusters(matcher: ImageMatcher) -> set[IndexPair]:
    """Find candidate pairs in which a box and its nearest neighbor recur, under any translation."""
    box_image_indices, features = [], []
    for index, record in enumerate(matcher.records):
        boxes = record.objects.xyxy
        if len(boxes) > 1:
            centers = box_centers(boxes) @ [1, 1j]
            nearest = boxes[np.argpartition(np.abs(centers[:, None] - centers), 1, axis=1)[:, 1]]
            features.append(
                np.hstack([box_sizes(boxes), box_sizes(nearest), box_centers(nearest) - box_centers(boxes)])
            )
            box_image_indices += [index] * len(boxes)
    if not features:
        return set()
    points, image_indices = np.vstack(features), np.array(box_image_indices)
    tolerance = 0.15 * float(np.median(points[:, :2]))
    distances, neighbors = KDTree(points).query(points, [2, 3], distance_upper_bound=tolerance, eps=1)
    rows, columns = np.nonzero(np.isfinite(distances))
    votes: Counter[IndexPair] = Counter()
    weights = 1 / (distances[rows, columns] + 0.1 * tolerance)
    for first, second, vote in zip(
        image_indices[rows].tolist(), image_indices[neighbors[rows, columns]].tolist(), weights, strict=True
    ):
        if first != second:
            votes[min(first, second), max(first, second)] += vote
    pair_counts: Counter[int] = Counter()
    pairs = set()
    for pair, _ in votes.most_common():
        if max(pair_counts[pair[0]], pair_counts[pair[1]]) < NEIGHBOR_COUNT + 1:
            pair_counts.update(pair)
            pairs.add(pair)
    return pairs


def find_tile_links(matcher: ImageMatcher) -> LinkDistances:
    """Link tiles in a row or column: their common boxes have two equal edges, at a recurring stride."""
    boxes = np.vstack([record.objects.xyxy for record in matcher.records])
    image_indices = np.repeat(
        np.arange(len(matcher.records)), [len(record.objects) for record in matcher.records]
    )
    links: LinkDistances = {}
    for axis in (0, 1) if len(boxes) else ():
        cross_axis_edges = boxes[:, [1 - axis, 3 - axis]]
        distances, neighbors = KDTree(cross_axis_edges).query(
            cross_axis_edges, [1, 2, 3, 4], distance_upper_bound=1.5
        )
        rows, columns = np.nonzero(np.isfinite(distances))
        neighbor_indices = neighbors[rows, columns]
        pairs_by_stride: dict[int, set[IndexPair]] = defaultdict(set)
        # The tile border may truncate the box on one side, so either edge may give the stride.
        for edge in (axis, axis + 2):
            strides = np.round(boxes[rows, edge] - boxes[neighbor_indices, edge]).astype(int)
            for stride, first, second in zip(
                strides.tolist(),
                image_indices[rows].tolist(),
                image_indices[neighbor_indices].tolist(),
                strict=True,
            ):
                if stride > SHIFT_TOLERANCE_PX and first != second:
                    pairs_by_stride[stride].add((first, second))
        counts = {stride: len(pairs) for stride, pairs in pairs_by_stride.items()}
        for stride, pairs in pairs_by_stride.items():
            baseline_count = np.median([counts.get(stride + step, 0) for step in range(-10, 11)])
            if len(pairs) >= MIN_RECURRING_PAIR_COUNT + 3 * baseline_count:
                links |= _verify_tile_pairs(matcher, sorted(pairs), np.eye(2)[axis] * stride)
    return links


def _verify_tile_pairs(matcher: ImageMatcher, pairs: Sequence[IndexPair], shift: np.ndarray) -> LinkDistances:
    """Keep the pairs whose pixels match. A tray's cells also recur at a stride, but rarely match."""

    def has_overlap(pair: IndexPair) -> bool:
        return matcher.compute_correlation(*pair, shift) > COPY_CORRELATION_THRESHOLD

    if sum(map(has_overlap, pairs[:: len(pairs) // TILE_SAMPLE_SIZE + 1])) < MIN_RECURRING_PAIR_COUNT:
        return {}
    return {
        (min(pair), max(pair)): matcher.compute_shift_distance(pair[0], shift)
        for pair in filter(has_overlap, pairs)
    }


def verify_candidate_pairs(matcher: ImageMatcher, pairs: Iterable[IndexPair]) -> LinkDistances:
    """Return the `pairs` that show the same objects, with their distances."""
    links: LinkDistances = {}
    uncertain_matches: dict[IndexPair, ImageMatch] = {}
    for pair in sorted(pairs):
        drift = matcher.estimate_object_drift(*pair)
        match = matcher.match_by_translation(*pair) if drift is None else ImageMatch(drift, is_certain=True)
        if match and match.is_certain:
            links[pair] = matcher.compute_shift_distance(pair[0], match.shift)
        elif matcher.is_copy(*pair):
            links[pair] = 0
        elif match:
            uncertain_matches[pair] = match
    # One shifted object is evidence only if other pairs have the same shift, which indicates belt motion.
    shifts = np.abs([match.shift for match in uncertain_matches.values()]).reshape(-1, 2)
    similar_shift_counts = KDTree(shifts).query_ball_point(shifts, SHIFT_TOLERANCE_PX, return_length=True)
    for (pair, match), count in zip(uncertain_matches.items(), similar_shift_counts, strict=True):
        if count >= MIN_RECURRING_PAIR_COUNT + MIN_RECURRING_FRACTION * len(uncertain_matches):
            links[pair] = matcher.compute_shift_distance(pair[0], match.shift)
    return links
