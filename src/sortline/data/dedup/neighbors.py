"""Approximate k-nearest-neighbor search with an inverted file index, to avoid comparing all pairs."""

from collections.abc import Iterator

import numpy as np

# With more than `SEARCHED_CELL_COUNT` cells of about `ROWS_PER_CELL` rows, only a query's nearest cells are
# searched. A near-duplicate is much closer than any centroid, so it is in one of them.
ROWS_PER_CELL, SEARCHED_CELL_COUNT = 500, 10
QUERY_BATCH_SIZE = 512


def find_nearest_pairs(
    queries: np.ndarray, references: np.ndarray, neighbor_count: int, max_squared_distance: float
) -> set[tuple[int, int]]:
    """Return sorted index pairs of each query and its `neighbor_count` nearest `references`.

    Both arrays have shape (N, D). A query's own index and rows beyond `max_squared_distance` are skipped.
    """
    mean = references.mean(axis=0)
    queries, references = queries - mean, references - mean
    result_batches = []
    for query_indices, reference_indices in _iter_search_cells(queries, references):
        candidates = references[reference_indices]
        half_squared_norms = (candidates**2).sum(axis=1) / 2
        for rows in np.array_split(query_indices, len(query_indices) // QUERY_BATCH_SIZE + 1):
            similarity = queries[rows] @ candidates.T - half_squared_norms
            squared_norms = (queries[rows] ** 2).sum(axis=1)
            similarity[rows[:, None] == reference_indices] = -np.inf
            for _ in range(neighbor_count):
                best = np.arange(len(rows)), similarity.argmax(axis=1)
                result_batches.append(
                    np.column_stack([squared_norms - 2 * similarity[best], rows, reference_indices[best[1]]])
                )
                similarity[best] = -np.inf
    results = np.vstack(result_batches)
    results = results[results[:, 0] <= max_squared_distance]
    pairs = results[np.lexsort(results[:, :2].T), 1:].astype(int)
    rank = np.arange(len(pairs)) - np.searchsorted(pairs[:, 0], pairs[:, 0])
    return set(map(tuple, np.sort(pairs[rank < neighbor_count]).tolist()))


def _iter_search_cells(
    queries: np.ndarray, references: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield, for each cell, the indices of its queries and of the references to compare them with."""
    if len(references) <= ROWS_PER_CELL * SEARCHED_CELL_COUNT:
        yield np.arange(len(queries)), np.arange(len(references))
        return
    # Unit-length centroids partition the rows by direction, so that no cell near the origin gets all of them.
    centroids = references[::ROWS_PER_CELL] / (
        np.linalg.norm(references[::ROWS_PER_CELL], axis=1, keepdims=True) + 1e-9
    )
    cell_ids = (references @ centroids.T).argmax(axis=1)
    searched_cells = np.argsort(-queries @ centroids.T, axis=1, kind="stable")[:, :SEARCHED_CELL_COUNT]
    for cell in np.unique(cell_ids):
        yield np.flatnonzero((searched_cells == cell).any(axis=1)), np.flatnonzero(cell_ids == cell)
