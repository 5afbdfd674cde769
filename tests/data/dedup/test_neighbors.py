import numpy as np
import pytest
from scipy.spatial.distance import cdist

from sortline.data.dedup.neighbors import find_nearest_pairs


@pytest.mark.parametrize("row_count", [1, 2, 700])
def test_find_nearest_pairs_is_exact_when_rows_are_few(row_count):
    rows = np.random.default_rng(0).normal(size=(row_count, 8))
    distances = cdist(rows, rows, "sqeuclidean") + np.diag([np.inf] * row_count)
    expected = {
        (min(row, neighbor), max(row, neighbor))
        for row, neighbors in enumerate(distances.argsort()[:, :3].tolist())
        for neighbor in neighbors
        if distances[row, neighbor] <= 4
    }
    assert find_nearest_pairs(rows, rows, 3, max_squared_distance=4) == expected


@pytest.mark.integration
def test_find_nearest_pairs_finds_near_duplicates_among_many_rows():
    rng = np.random.default_rng(0)
    originals = rng.normal(size=(20_000, 64)).astype(np.float32)
    rows = np.vstack([originals, originals[:500] + rng.normal(0, 0.3, (500, 64)).astype(np.float32)])
    assert find_nearest_pairs(rows, rows, 1, max_squared_distance=20) == {
        (index, 20_000 + index) for index in range(500)
    }
