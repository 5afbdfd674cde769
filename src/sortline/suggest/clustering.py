"""K-means clustering of item embeddings, so that the user assigns a class per cluster and not per item."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched

import cv2
import numpy as np

from sortline.ops.boxes import box_centers, box_sizes
from sortline.suggest.features import PATCH_SIZE_PX, PatchFeatureExtractor, normalize_vectors
from sortline.suggest.foreground import run_kmeans

PATCH_GRID_SIZE = 7  # patches per crop side
EMBEDDING_CROP_MARGIN_FACTOR = 1.15
CROP_BATCH_SIZE = 16
# Each cluster costs the user an action, and more clusters barely improve purity.
MAX_CLUSTER_COUNT = 12
PCA_COMPONENT_COUNT = 16


@dataclass(frozen=True)
class ItemClusters:
    cluster_id: np.ndarray  # (items,); cluster 0 is the largest
    rank: np.ndarray  # (items,) position when sorted by cluster, then by distance to the centroid


def iter_item_crops(image: np.ndarray, xyxy: np.ndarray) -> Iterator[np.ndarray]:
    for center, size in zip(box_centers(xyxy).tolist(), box_sizes(xyxy).max(axis=1).tolist(), strict=True):
        crop_size = max(round(size * EMBEDDING_CROP_MARGIN_FACTOR), 2)
        crop = cv2.getRectSubPix(image, (crop_size, crop_size), center)
        yield cv2.resize(crop, (PATCH_GRID_SIZE * PATCH_SIZE_PX,) * 2, interpolation=cv2.INTER_AREA)


def embed_crops(crops: Iterable[np.ndarray], feature_extractor: PatchFeatureExtractor) -> np.ndarray:
    """Return one L2-normalized embedding per crop.

    Pooling is center-weighted, because the corners are mostly background. The features of the crop rotated by
    90° are added, so that items do not cluster by orientation.
    """
    offsets = np.arange(PATCH_GRID_SIZE) - PATCH_GRID_SIZE // 2
    weights = np.exp(-(offsets[:, None] ** 2 + offsets**2) / (PATCH_GRID_SIZE / 2))
    embeddings = []
    for batch in batched(crops, CROP_BATCH_SIZE, strict=False):
        rotated = [np.ascontiguousarray(np.rot90(crop)) for crop in batch]
        patch_features = feature_extractor(batch, PATCH_GRID_SIZE, PATCH_GRID_SIZE) + feature_extractor(
            rotated, PATCH_GRID_SIZE, PATCH_GRID_SIZE
        )
        embeddings.append(np.einsum("nyxf,yx->nf", patch_features, weights))
    return normalize_vectors(np.concatenate(embeddings))


def cluster_embeddings(embeddings: np.ndarray) -> ItemClusters:
    centered = embeddings - embeddings.mean(axis=0)
    points = normalize_vectors(
        centered @ np.linalg.svd(centered, full_matrices=False)[2][:PCA_COMPONENT_COUNT].T
    )
    cluster_count = min(MAX_CLUSTER_COUNT, round(len(points) ** 0.5))
    clusters = (
        run_kmeans(points, cluster_count, attempt_count=10)
        if cluster_count > 1
        else np.zeros(len(points), int)
    )
    cluster_ids = np.argsort(np.argsort(-np.bincount(clusters), kind="stable"))[clusters]
    centroids = {
        cluster_id: points[cluster_ids == cluster_id].mean(axis=0) for cluster_id in set(cluster_ids.tolist())
    }
    distances = np.linalg.norm(
        points - [centroids[cluster_id] for cluster_id in cluster_ids.tolist()], axis=1
    )
    return ItemClusters(cluster_ids, np.argsort(np.lexsort([distances, cluster_ids])))
