"""Unsupervised foreground segmentation of unlabeled frames, at patch resolution.

Each k-means cluster of patch features seeds a candidate mask. A good mask forms compact blobs, differs from
the temporal median at its position, moves between frames, and is well separated from the other patches.
Several item types or item parts give several good masks, which are merged.
"""

import cv2
import numpy as np

from sortline.suggest.features import normalize_vectors

CLUSTER_COUNT = 10
REFINEMENT_ITERATION_COUNT = 4
COVARIANCE_SHRINKAGE = 2  # times the mean variance, added to the covariance
NOVELTY_SEED_PERCENT = 3
MAX_ASPECT_RATIO = 4
MIN_FILL_FRACTION = 0.5
FOREGROUND_THRESHOLD = 0.5
# Fraction of the best mask quality. On eight datasets, the masks that had to be merged scored 0.8 or more.
MIN_RELATIVE_QUALITY = 0.75
# Background novelty over foreground novelty. Fixed cameras gave 0.16 to 0.29, and a moving camera 0.8.
MAX_BACKGROUND_NOVELTY_RATIO = 0.5


def compute_foreground_scores(features: np.ndarray) -> np.ndarray:
    """Score each patch: near 1 on items and near 0 on the background.

    `features` has shape (frames, rows, columns, channels), and the result (frames, rows, columns).
    """
    novelty = _compute_temporal_novelty(features)
    vectors = features.reshape(-1, features.shape[-1])
    vectors = vectors - vectors.mean(axis=0)
    covariance = vectors.T @ vectors / len(vectors)
    ridge = COVARIANCE_SHRINKAGE * np.trace(covariance) / len(covariance) + 1e-9
    inverse = np.linalg.inv(covariance + ridge * np.eye(len(covariance), dtype=np.float32))
    clusters = run_kmeans(vectors, CLUSTER_COUNT)
    seed_masks = [novelty.ravel() > np.percentile(novelty, 100 - NOVELTY_SEED_PERCENT)]
    seed_masks += [clusters == cluster for cluster in range(CLUSTER_COUNT)]
    candidates = [
        _refine_scores(vectors, inverse, seed_mask).reshape(novelty.shape) for seed_mask in seed_masks
    ]
    best, *others = sorted(candidates, key=lambda scores: -_compute_mask_quality(scores, novelty))
    min_quality = MIN_RELATIVE_QUALITY * _compute_mask_quality(best, novelty)
    for other in (scores for scores in others if _compute_mask_quality(scores, novelty) >= min_quality):
        merged = _refine_scores(
            vectors, inverse, (np.maximum(best, other) > FOREGROUND_THRESHOLD).ravel()
        ).reshape(novelty.shape)
        if _compute_mask_quality(merged, novelty) >= min_quality:
            best = merged
    return best


def has_static_background(features: np.ndarray, scores: np.ndarray) -> bool:
    """Return whether the background changes much less than the items, as `compute_foreground_scores` assumes."""
    novelty = _compute_temporal_novelty(features)
    is_item = scores > FOREGROUND_THRESHOLD
    return bool(np.median(novelty[~is_item]) < MAX_BACKGROUND_NOVELTY_RATIO * np.median(novelty[is_item]))


def run_kmeans(vectors: np.ndarray, cluster_count: int, attempt_count: int = 1) -> np.ndarray:
    """Return the cluster index of each row of `vectors`. The result is deterministic."""
    cv2.setRNGSeed(0)
    criteria = (cv2.TERM_CRITERIA_MAX_ITER | cv2.TERM_CRITERIA_EPS, 15, 1e-3)
    _, clusters, _ = cv2.kmeans(
        vectors.astype(np.float32), cluster_count, None, criteria, attempt_count, cv2.KMEANS_PP_CENTERS
    )
    return np.ravel(clusters)


def _compute_temporal_novelty(features: np.ndarray) -> np.ndarray:
    """Compute each patch's cosine distance to the temporal median, allowing one patch of camera shake."""
    _, rows, columns, _ = features.shape
    median = np.pad(normalize_vectors(np.median(features, axis=0)), ((1, 1), (1, 1), (0, 0)), "edge")
    similarities = [
        np.einsum("nyxf,yxf->nyx", features, median[y : y + rows, x : x + columns])
        for y in range(3)
        for x in range(3)
    ]
    return np.maximum(1 - np.max(similarities, axis=0), 1e-6)


def _refine_scores(vectors: np.ndarray, inverse_covariance: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Alternate between fitting a linear discriminant (LDA) to `mask` and thresholding its scores into `mask`."""
    scores = np.zeros(len(vectors), np.float32)
    for _ in range(REFINEMENT_ITERATION_COUNT):
        if mask.all() or not mask.any():
            break
        projections = vectors @ (inverse_covariance @ vectors[mask].mean(axis=0))
        scores = (projections - projections[~mask].mean()) / max(
            projections[mask].mean() - projections[~mask].mean(), 1e-9
        )
        mask = scores > FOREGROUND_THRESHOLD
    return scores


def _compute_mask_quality(scores: np.ndarray, novelty: np.ndarray) -> float:
    mask = scores > FOREGROUND_THRESHOLD
    if mask.all() or not mask.any():
        return 0.0
    frame_counts = mask.sum(axis=0)
    static_fraction = (frame_counts * (frame_counts - 1)).sum() / (mask.sum() * max(len(mask) - 1, 1))
    compact_fraction = sum(map(_count_compact_patches, mask)) / mask.sum()
    variance = scores[mask].var() + scores[~mask].var() + 0.01
    return float(compact_fraction * novelty[mask].mean() * (1 - static_fraction) / variance)


def _count_compact_patches(mask: np.ndarray) -> int:
    """Count the patches of one frame's `mask` in compact connected components that do not touch the border."""
    stats = cv2.connectedComponentsWithStats(mask.astype(np.uint8), connectivity=4)[2][1:]
    corner, size, area = stats[:, :2], stats[:, 2:4], stats[:, 4]
    is_interior = (corner > 0).all(axis=1) & (corner + size < mask.shape[::-1]).all(axis=1)
    is_compact = (area >= MIN_FILL_FRACTION * size.prod(axis=1)) & (
        size.max(axis=1) <= MAX_ASPECT_RATIO * size.min(axis=1)
    )
    return int(area[is_interior & is_compact & (area > 1)].sum())
