"""Groups of images that must be in the same split: copies, tiles of one image and neighboring frames."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components, dijkstra

from sortline.data.dedup import filenames, search
from sortline.data.dedup.copies import find_identical_pairs
from sortline.data.dedup.matching import ImageMatcher
from sortline.data.dedup.search import IndexPair, LinkDistances
from sortline.data.formats.base import get_image_stem
from sortline.data.loading.image_stats import ImageStats
from sortline.data.loading.pairing import get_directory_key
from sortline.errors import SortlineError
from sortline.structures.dataset import ImageRecord


def find_duplicate_links(
    records: Sequence[ImageRecord],
    stats_by_hash: Mapping[str, ImageStats],
    pattern: str | None,
    removed_paths: Sequence[str] = (),
) -> LinkDistances:
    """Find all pairs of near-duplicate images.

    Args:
        records: The images to compare.
        stats_by_hash: Image statistics by SHA-256, which supply the thumbnails.
        pattern: The `split.group` regular expression. Paths with equal matches are linked.
        removed_paths: Images no longer in the source, linked by name only. Indexed from `len(records)`.

    Returns:
        The distance in frame lengths of each linked index pair; 0 for copies.

    Raises:
        SortlineError: If `pattern` matches no path.
    """
    paths = [record.path for record in records]
    if pattern and not any(_extract_group_key(pattern, path) for path in paths):
        raise SortlineError(
            f"split.group '{pattern}' matches no photo's path, such as {paths[0]}. Correct the pattern."
        )
    matcher = ImageMatcher(records, stats_by_hash)
    descriptors = search.compute_descriptors(matcher)
    candidates = search.find_similar_pairs(
        descriptors, range(len(records))
    ) | filenames.find_neighbors_by_name(paths)
    candidates |= search.find_similar_layouts(matcher) | search.find_shared_object_clusters(matcher)
    links = search.verify_candidate_pairs(matcher, candidates)
    links |= filenames.find_frame_links(paths, matcher, links) | search.find_tile_links(matcher)
    links |= filenames.find_augmented_links(paths, matcher) | filenames.find_tile_links_by_name(
        paths, matcher
    )
    copies = [
        *find_identical_pairs(records, stats_by_hash),
        *search.find_flipped_copies(matcher, descriptors),
    ]
    links |= dict.fromkeys(copies, 0.0)
    # Many copies of one scene are each other's nearest neighbors and can hide the scene's other images, so
    # repeat the search with one representative per component.
    while True:
        _, representatives = np.unique(LinkGraph(len(records), links).label_components(), return_index=True)
        new_candidates = search.find_similar_pairs(descriptors, sorted(representatives.tolist())) - candidates
        candidates |= new_candidates
        new_links = {pair: 0.0 for pair in new_candidates if matcher.is_copy(*pair)}
        if not new_links:
            break
        links |= new_links
    links |= dict.fromkeys(_find_replaced_images(paths, removed_paths), 0.0)
    if pattern:
        links |= dict.fromkeys(
            _find_pairs_with_same_key(
                [_extract_group_key(pattern, path) for path in (*paths, *removed_paths)]
            ),
            0.0,
        )
    return links


def _find_replaced_images(paths: Sequence[str], removed_paths: Sequence[str]) -> Iterator[IndexPair]:
    """Match removed images to current ones by name, because re-encoding an image changes its hash."""
    indices_by_name = {
        (get_directory_key(path), get_image_stem(path)): index for index, path in enumerate(paths)
    }
    for index, path in enumerate(removed_paths, len(paths)):
        if (get_directory_key(path), get_image_stem(path)) in indices_by_name:
            yield indices_by_name[get_directory_key(path), get_image_stem(path)], index


def _extract_group_key(pattern: str, path: str) -> object:
    match = re.search(pattern, path.rpartition("/")[2]) or re.search(pattern, path)
    return match and (match.groups() or match[0])


def _find_pairs_with_same_key(keys: Sequence[object]) -> Iterator[IndexPair]:
    first_index_by_key: dict[object, int] = {}
    for index, key in enumerate(keys):
        if key and first_index_by_key.setdefault(key, index) != index:
            yield first_index_by_key[key], index


class LinkGraph:
    """An undirected graph of images. Distances are in frame lengths, and infinite between components."""

    def __init__(self, node_count: int, links: LinkDistances) -> None:
        self.node_count, self.links = node_count, links
        pairs = np.array(list(links), int).reshape(-1, 2)
        # A sparse matrix treats a zero weight as no edge.
        distances = np.maximum(list(links.values()), 1e-9)
        self._adjacency_matrix = coo_array((distances, pairs.T), (node_count, node_count)).tocsr()

    def filter_links_by_label(self, labels: Sequence[object]) -> LinkGraph:
        """Return a graph with only the links between nodes that have equal `labels`."""
        filtered_links = {
            (first, second): distance
            for (first, second), distance in self.links.items()
            if labels[first] == labels[second]
        }
        return LinkGraph(self.node_count, filtered_links)

    def label_components(self) -> np.ndarray:
        """Return the connected component ID of each node, with shape (node_count,)."""
        return connected_components(self._adjacency_matrix, directed=False)[1]

    def group_by_component(self, indices: Sequence[int]) -> list[list[int]]:
        """Partition `indices` into one list per connected component."""
        component_ids = self.label_components()
        indices_by_component = defaultdict(list)
        for index in indices:
            indices_by_component[component_ids[index]].append(index)
        return list(indices_by_component.values())

    def compute_distances_from(self, indices: Sequence[int]) -> np.ndarray:
        """Compute each node's shortest-path distance to the nearest of `indices`."""
        if not len(indices):
            return np.full(self.node_count, np.inf)
        return dijkstra(self._adjacency_matrix, directed=False, indices=indices, min_only=True)

    def compute_positions(self, group: Sequence[int]) -> np.ndarray:
        """Compute each member's distance from the endpoint of `group` that is nearer to its first member."""
        far_end = group[int(self.compute_distances_from(group[:1])[group].argmax())]
        near_end = group[int(self.compute_distances_from([far_end])[group].argmax())]
        return self.compute_distances_from([near_end])[group]
