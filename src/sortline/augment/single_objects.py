"""Matching the single-object images of class directories to the size and brightness of items on the line."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from sortline.augment.backgrounds import BackgroundImage
from sortline.augment.masks import rasterize_objects
from sortline.io import images
from sortline.ops.boxes import box_area
from sortline.ops.crops import crop_square
from sortline.ops.sampling import sample_evenly
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections
from sortline.structures.plan import TrainingPlan

MAX_MEASURED_IMAGES = 40
BACKGROUND_REPLACEMENT_PROBABILITY = 0.7
CENTER_CROP_FRACTION = 0.4  # of a box's long side: its center, which has no background


def estimate_zoom_and_gain(train: Dataset, frames: Dataset) -> tuple[float, float]:
    """Estimate the scale factor and brightness gain from `train`'s single-object images to `frames`."""
    single_object_records = [record for record in train if record.is_from_class_directory]
    frame_records = [record for record in frames if len(record.objects.non_ignored)]
    if not (single_object_records and frame_records):
        return 1, 1
    zoom, gain = _measure_size_and_brightness(
        frames.with_images(frame_records)
    ) / _measure_size_and_brightness(train.with_images(single_object_records))
    return round(float(zoom), 3), round(float(gain), 3)


def _measure_size_and_brightness(dataset: Dataset) -> np.ndarray:
    rows = []
    for record in sample_evenly(dataset, MAX_MEASURED_IMAGES):
        image = dataset.load_image(record)
        rows += [
            (np.sqrt(box_area(box)), crop_square(image, box, 8, CENTER_CROP_FRACTION).mean() + 1)
            for box in record.objects.non_ignored.xyxy
        ]
    return np.asarray(np.median(rows, axis=0))


@dataclass
class RescaledDataset(Dataset):
    """A dataset whose single-object images are resized by `zoom` and multiplied by `gain` on loading."""

    zoom: float = 1
    gain: float = 1

    def load_image(self, record: ImageRecord) -> np.ndarray:
        image = super().load_image(record)
        if not record.is_from_class_directory:
            return image
        width, height = _scale_size(image.shape[1], image.shape[0], self.zoom)
        image = cv2.convertScaleAbs(images.resize_image(image, width, height), alpha=self.gain)
        return cv2.copyMakeBorder(
            image, 0, record.height - height, 0, record.width - width, cv2.BORDER_REPLICATE
        )


def rescale_single_object_images(dataset: Dataset, plan: TrainingPlan) -> Dataset:
    """Apply `plan`'s zoom and gain. If it resizes to a fixed long side, pad each image to a frame's."""
    if not dataset.has_single_object_images:
        return dataset
    frame_sizes = [max(record.width, record.height) for record in dataset.select_full_frames()]
    frame_size = int(np.median(frame_sizes)) if frame_sizes and not plan.scale else 0

    def rescale_record(record: ImageRecord) -> ImageRecord:
        if not record.is_from_class_directory:
            return record
        width, height = _scale_size(record.width, record.height, plan.single_object_zoom)
        objects: Detections = record.objects.transform(
            np.array([width / record.width, height / record.height]), 0
        )
        return replace(record, width=max(width, frame_size), height=height, objects=objects)

    fields = vars(dataset.with_images(list(map(rescale_record, dataset))))
    return RescaledDataset(**fields, zoom=plan.single_object_zoom, gain=plan.single_object_gain)


def replace_background(
    backgrounds: Sequence[BackgroundImage],
    sizing: images.ResizeConfig,
    image: np.ndarray,
    record: ImageRecord,
) -> np.ndarray:
    """Composite most single-object images onto the belt, so that the crop classifier learns to ignore it."""
    rng = np.random.default_rng(list(record.path.encode()))
    if (
        not (record.is_from_class_directory and backgrounds)
        or rng.random() >= BACKGROUND_REPLACEMENT_PROBABILITY
    ):
        return image
    belt = images.decode_png(backgrounds[int(rng.integers(len(backgrounds)))].png)
    factor = sizing.compute_scale_factor(record.width, record.height)
    x, y = rng.uniform(0, belt.shape[1::-1], 2).tolist()
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    matrix = np.array([[factor, 0, x], [0, factor, y]])
    background = cv2.warpAffine(belt, matrix, image.shape[1::-1], flags=flags, borderMode=cv2.BORDER_REFLECT)
    alpha = cv2.blur(rasterize_objects(record.objects, image.shape), (3, 3)).astype(np.float32) / 255
    return cv2.blendLinear(image, background, alpha, 1 - alpha)


def _scale_size(width: int, height: int, zoom: float) -> tuple[int, int]:
    return max(1, round(width * zoom)), max(1, round(height * zoom))
