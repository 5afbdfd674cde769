"""K-means anchors (Redmon and Farhadi 2017)."""

import numpy as np

MAX_CLUSTERED_BOX_COUNT = 20_000


def compute_shape_iou(boxes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Compute the (N, K) IoU of concentric boxes, given as (N, 2) and (K, 2) widths and heights."""
    intersection = np.minimum(boxes[:, None], anchors[None]).prod(axis=2)
    return intersection / (boxes.prod(axis=1)[:, None] + anchors.prod(axis=1)[None] - intersection)


def cluster_anchors(boxes: np.ndarray, count: int) -> tuple[np.ndarray, float]:
    """Cluster (N, 2) widths and heights by k-means, with 1 − IoU as the distance.

    Return (`count`, 2) anchors sorted by area, and the mean IoU of each box with its best anchor.
    """
    rng = np.random.default_rng(0)
    boxes = boxes.astype(np.float64)
    sample = boxes[rng.permutation(len(boxes))[:MAX_CLUSTERED_BOX_COUNT]]
    restarts = [_run_k_means(sample, count, rng) for _ in range(3)]
    anchors = max(restarts, key=lambda anchors: compute_shape_iou(sample, anchors).max(axis=1).mean())
    return anchors[anchors.prod(axis=1).argsort()], float(
        compute_shape_iou(boxes, anchors).max(axis=1).mean()
    )


def _run_k_means(boxes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    anchors = boxes[[rng.integers(len(boxes))]]
    while len(anchors) < count:
        # The small constant keeps the weights valid when there are fewer distinct sizes than anchors.
        weights = (1 - compute_shape_iou(boxes, anchors).max(axis=1)) ** 2 + 1e-12
        anchors = np.vstack([anchors, boxes[rng.choice(len(boxes), p=weights / weights.sum())]])
    for _ in range(50):
        nearest = compute_shape_iou(boxes, anchors).argmax(axis=1)
        previous_anchors = anchors.copy()
        for index in np.unique(nearest):
            anchors[index] = np.median(boxes[nearest == index], axis=0)
        if np.array_equal(previous_anchors, anchors):
            break
    return anchors
