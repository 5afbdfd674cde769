"""The input scale, crop size, pyramid levels and anchors, derived from a target object size."""

import numpy as np

from sortline.io.images import INPUT_SIZE_DIVISOR
from sortline.ops.boxes import box_sizes
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections
from sortline.structures.plan import TrainingPlan
from sortline.training.autotune.anchors import cluster_anchors
from sortline.training.settings import AnchorsParams

# Sizes are the square root of a box's area, in pixels at the model's input.
MIN_OBJECT_SIZE_PX = 16  # two cells of the finest level
MIN_CLASS_SIZE_FRACTION = 0.55  # of the median object's size
MAX_OBJECT_LENGTH_PX = 208  # the receptive field must cover both ends of an object
# A small or an elongated class changes the scale by at most this factor.
MAX_SCALE_ADJUSTMENT = 1.5
# A coarser pyramid level is added once objects span this many cells of the previous level.
MAX_CELLS_PER_OBJECT = 9
MIN_TILE_SIZE_PX = 768
# A class is oriented if at least this fraction of its labels have an angle.
MIN_ORIENTED_FRACTION = 0.1


def is_mostly_single_objects(train: Dataset) -> bool:
    return 2 * sum(record.is_from_class_directory for record in train) > len(train)


def compute_relative_box_sizes(
    train: Dataset, frames: Dataset, zoom: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return (N, 2) box sizes as fractions of a frame's long side, (N,) class IDs, and the median long side.

    Single-object images have arbitrary sizes, so each counts as part of a median frame, after scaling by
    `zoom`.
    """
    native_size = float(np.median([max(record.width, record.height) for record in frames or train]))

    def get_long_side(record: ImageRecord) -> float:
        return native_size / zoom if record.is_from_class_directory else max(record.width, record.height)

    labels = [record.objects.non_ignored for record in train]
    long_sides = np.repeat(list(map(get_long_side, train)), list(map(len, labels)))
    objects = Detections.merge(labels)
    return box_sizes(objects.xyxy) / long_sides[:, None], objects.class_id, native_size


def build_plan_for_object_size(
    train: Dataset, frames: Dataset, zoom: float, object_size: float, settings: AnchorsParams
) -> TrainingPlan:
    """Build a plan whose median object is about `object_size` pixels, unless `settings` fix the scale."""
    fractions, class_id, native_size = compute_relative_box_sizes(train, frames, zoom)
    size = np.sqrt(fractions.prod(axis=1))
    length = fractions.max(axis=1)
    uses_scale_factor = is_mostly_single_objects(train)  # such images have no common size to resize to
    long_side = settings.long_side
    if not long_side:
        target_size = _compute_image_size(object_size, size, length, class_id, native_size)
        long_side = (
            round(target_size)
            if uses_scale_factor
            else _round_to_input_multiple(max(target_size, 2 * INPUT_SIZE_DIVISOR))
        )

    median_size = float(np.median(size)) * long_side
    large_size = max(float(np.percentile(size, 95)), *_compute_class_medians(size, class_id)) * long_side
    max_length = max(float(np.percentile(length, 98)), *_compute_class_medians(length, class_id)) * long_side
    # The crop is four objects wide, or fewer for large objects.
    min_crop_size = max(
        min(4 * median_size, 2 * median_size + 64), 1.4 * float(np.percentile(length, 85)) * long_side, 96
    )
    crop = settings.crop or _round_to_input_multiple(min_crop_size)
    wide_crop = settings.crop or _round_to_input_multiple(1.4 * max_length)
    if not uses_scale_factor:
        padded = long_side + -long_side % INPUT_SIZE_DIVISOR
        crop = min(crop, padded)
        wide_crop = min(wide_crop, padded)
    overlap = _round_to_input_multiple(1.5 * max_length + INPUT_SIZE_DIVISOR)
    anchors, mean_best_iou = cluster_anchors(fractions * long_side, settings.count)
    max_object_count = max(len(record.objects) for record in (*train, *frames))
    has_angle = np.isfinite(Detections.merge(train.list_detections()).non_ignored.angle)
    class_indices = np.unique(class_id).tolist()
    strides = [8] + [
        stride for stride in (16, 32) if max(large_size, max_length / 2) > MAX_CELLS_PER_OBJECT * stride / 2
    ]
    half_scale = wide_crop > crop and max_length > MAX_CELLS_PER_OBJECT * 16
    return TrainingPlan(
        long_side,
        crop,
        strides=[8, 16, 32] if half_scale else strides,
        anchors=anchors.round(2).tolist(),
        mean_best_iou=mean_best_iou,
        # Headroom for images with more objects than any seen. Single-object images give no estimate.
        max_detections=max(1000 if uses_scale_factor else 100, 3 * max_object_count),
        oriented=[
            class_index
            for class_index in class_indices
            if has_angle[class_id == class_index].mean() >= MIN_ORIENTED_FRACTION
        ],
        scale=long_side / native_size if uses_scale_factor else None,
        wide_crop=wide_crop if wide_crop > crop else None,
        half_scale=half_scale,
        tile=max(MIN_TILE_SIZE_PX, 5 * overlap),
        overlap=overlap,
    )


def _compute_image_size(
    object_size: float, size: np.ndarray, length: np.ndarray, class_id: np.ndarray, native_size: float
) -> float:
    median_size = float(np.median(size))
    target_size = object_size / median_size
    size_for_smallest = max(
        min(MIN_OBJECT_SIZE_PX, object_size), MIN_CLASS_SIZE_FRACTION * object_size
    ) / min(_compute_class_medians(size, class_id))
    size_for_longest = MAX_OBJECT_LENGTH_PX / max(_compute_class_medians(length, class_id))
    adjusted_size = np.clip(
        min(max(target_size, size_for_smallest), size_for_longest),
        target_size / MAX_SCALE_ADJUSTMENT,
        target_size * MAX_SCALE_ADJUSTMENT,
    )
    # Upscaling adds no detail, and helps only objects below `MIN_OBJECT_SIZE_PX`.
    return min(float(adjusted_size), max(native_size, MIN_OBJECT_SIZE_PX / median_size))


def _compute_class_medians(values: np.ndarray, class_id: np.ndarray) -> list[float]:
    return [float(np.median(values[class_id == class_index])) for class_index in np.unique(class_id)]


def _round_to_input_multiple(length: float) -> int:
    return round(length / INPUT_SIZE_DIVISOR) * INPUT_SIZE_DIVISOR
