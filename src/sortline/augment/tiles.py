"""Tiling of very large images, so that training never has to decode one again."""

from collections import defaultdict

import numpy as np

from sortline.io.images import ResizeConfig
from sortline.ops.boxes import box_centers, box_coverage
from sortline.structures.dataset import Dataset
from sortline.structures.detections import Detections
from sortline.system.parallel import map_with_progress

type TrainingTile = tuple[np.ndarray, Detections]  # objects truncated by the tile keep their full boxes


def extract_training_tiles(
    train: Dataset, sizing: ResizeConfig, tile_size: int, max_tiles: int
) -> list[TrainingTile]:
    """Extract up to `max_tiles` tiles at the model's scale, round-robin by class to keep rare classes."""
    tiles_by_class: dict[int, list[tuple[int, ...]]] = defaultdict(list)  # image index, column and row
    for image_index, record in enumerate(train):
        factor = sizing.compute_scale_factor(record.width, record.height)
        labels = record.objects.non_ignored
        cells = (box_centers(labels.xyxy) * factor // tile_size).astype(int)
        for class_id, *cell in np.unique(np.column_stack([labels.class_id, cells]), axis=0).tolist():
            tiles_by_class[class_id].append((image_index, *cell))
        grid = np.ceil(np.array([record.width, record.height]) * factor / tile_size).astype(int)
        tiles_by_class[-1] += [(image_index, *cell) for cell in np.ndindex(*grid)]  # including empty tiles
    rng = np.random.default_rng(0)
    round_robin: list[tuple[int, tuple[int, ...]]] = []
    for class_tiles in tiles_by_class.values():
        round_robin += zip(rng.permutation(len(class_tiles)).tolist(), class_tiles, strict=True)
    round_robin.sort()
    selected: dict[int, list[list[int]]] = defaultdict(list)
    for image_index, *cell in list(dict.fromkeys(tile for _, tile in round_robin))[:max_tiles]:
        selected[image_index].append(cell)

    def extract_from_image(image_index: int) -> list[TrainingTile]:
        image, factors = sizing.resize_image(train.load_image(train[image_index]))
        objects = train[image_index].objects.transform(factors[:2], 0)
        last_corner = np.array(image.shape[1::-1]) - tile_size
        tiles = []
        for corner in np.minimum(np.array(selected[image_index]) * tile_size, last_corner).clip(0):
            left, top = corner
            window = np.array([[*corner, *(corner + tile_size)]])
            tile_objects = objects[box_coverage(objects.xyxy, window)[:, 0] > 0].transform(1, -corner)
            tiles.append((image[top : top + tile_size, left : left + tile_size].copy(), tile_objects))
        return tiles

    return [
        tile
        for tiles in map_with_progress(extract_from_image, sorted(selected), "Cutting tiles", buffer_size=2)
        for tile in tiles
    ]
