"""The crop classifier's training samples: one item each, with box jitter like the proposal network's."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from sortline.augment.backgrounds import BackgroundImage
from sortline.augment.single_objects import replace_background
from sortline.augment.transforms import (
    ROTATE_90_TRANSFORM,
    Augmenter,
    TransformOverrides,
    build_transforms,
    disable_transforms,
)
from sortline.ops.boxes import box_centers, box_sizes
from sortline.ops.crops import CROP_MARGIN_FACTOR, crop_square
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections
from sortline.structures.plan import TrainingPlan
from sortline.system.parallel import map_with_progress

MAX_PATCH_BYTES = 512 << 20
PATCH_SIZE_FACTOR = 1.5  # patch size over crop size: enough to rotate and shift the crop
EDGE_JITTER_STD = 0.045  # the standard deviation of each edge, in long sides of the box
BALANCE_EXPONENT = 0.5  # a class is sampled in proportion to its count to this power

type ImagePreprocessor = Callable[[np.ndarray, ImageRecord], np.ndarray]  # applied before cropping


class ObjectPatch(NamedTuple):
    image: np.ndarray
    box_size: np.ndarray  # the box's width and height, in its long sides
    class_id: int


class CropSample(NamedTuple):
    image: np.ndarray
    class_id: int
    edges: np.ndarray  # `xyxy` relative to the crop's center, in units of the crop size
    has_edges: bool


def extract_patches(
    dataset: Dataset, crop_size: int, limit: int, preprocess: ImagePreprocessor | None = None
) -> list[ObjectPatch]:
    """Extract object patches, taking from the classes in turn so that rare classes keep all of theirs.

    Args:
        dataset: Labeled images. Ignored objects are skipped.
        crop_size: Width and height of the crops that will be sampled from the patches, in pixels.
        limit: Maximum number of patches.
        preprocess: Applied to each image before its patches are cut.
    """
    by_class: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for image_index, record in enumerate(dataset):
        for index in np.flatnonzero(~record.objects.ignored).tolist():
            by_class[int(record.objects.class_id[index])].append((image_index, index))
    rng = np.random.default_rng(0)
    # Round-robin over the classes, all in the same image order, so that few images are decoded.
    image_rank = rng.permutation(len(dataset))
    round_robin = sorted(
        (round_index, member)
        for members in by_class.values()
        for round_index, member in enumerate(sorted(members, key=lambda member: image_rank[member[0]]))
    )
    selected: dict[int, list[int]] = defaultdict(list)
    for _, (image_index, index) in round_robin[:limit]:
        selected[image_index].append(index)

    def extract_from_image(image_index: int) -> list[ObjectPatch]:
        record = dataset[image_index]
        image = dataset.load_image(record)
        image = preprocess(image, record) if preprocess else image
        objects = record.objects[selected[image_index]]
        return [
            ObjectPatch(
                crop_square(
                    image, box, round(PATCH_SIZE_FACTOR * crop_size), PATCH_SIZE_FACTOR * CROP_MARGIN_FACTOR
                ),
                box_sizes(box) / box_sizes(box).max(),
                class_id,
            )
            for box, class_id in zip(objects.xyxy, objects.class_id.tolist(), strict=True)
        ]

    return [
        patch
        for patches in map_with_progress(extract_from_image, sorted(selected), "Cutting crops")
        for patch in patches
    ]


def crop_patch_center(patch: ObjectPatch, crop_size: int) -> np.ndarray:
    """Return the crop around the labeled box, without jitter."""
    start = (len(patch.image) - crop_size) // 2
    return patch.image[start : start + crop_size, start : start + crop_size]


def sample_jittered_crop(
    patch: ObjectPatch, crop_size: int, rng: np.random.Generator, radians: float = 0
) -> CropSample:
    """Return a crop around a randomly jittered box, as inexact as a proposal.

    Args:
        patch: The object and its surroundings.
        crop_size: Width and height of the crop, in pixels.
        rng: Source of the jitter.
        radians: Rotation of the crop. A rotated crop has no box target.
    """
    true_box = np.concatenate([-patch.box_size, patch.box_size]) / 2
    box = true_box + rng.normal(0, EDGE_JITTER_STD, 4)
    crop_extent = box_sizes(box).max() * CROP_MARGIN_FACTOR
    box_long_side = len(patch.image) / (PATCH_SIZE_FACTOR * CROP_MARGIN_FACTOR)  # in pixels of the patch
    cos = math.cos(radians)
    sin = math.sin(radians)
    linear = np.array([[cos, -sin], [sin, cos]]) * crop_size / (crop_extent * box_long_side)
    shift = (crop_size - 1) / 2 - linear @ ((len(patch.image) - 1) / 2 + box_centers(box) * box_long_side)
    matrix = np.column_stack([linear, shift])
    image = cv2.warpAffine(patch.image, matrix, (crop_size, crop_size), borderMode=cv2.BORDER_REPLICATE)
    return CropSample(
        image, patch.class_id, (true_box - np.tile(box_centers(box), 2)) / crop_extent, not radians
    )


def augment_crop(sample: CropSample, augmenter: Augmenter, rng: np.random.Generator) -> CropSample:
    crop_size = len(sample.image)
    image, objects, _ = augmenter(
        sample.image, Detections.from_arrays((sample.edges + 0.5) * crop_size, [0]), rng
    )
    if not len(objects):
        return sample._replace(image=image, has_edges=False)
    return sample._replace(image=image, edges=objects.xyxy[0] / crop_size - 0.5)


class CropSampleGenerator:
    """Each sample depends only on its seed, step and slot. Half have no box target, and may be rotated."""

    def __init__(
        self,
        train: Dataset,
        backgrounds: Sequence[BackgroundImage],
        plan: TrainingPlan,
        crop_size: int,
        overrides: TransformOverrides,
        rotate: bool,
    ) -> None:
        self._crop_size = crop_size
        self._patches = extract_patches(
            train,
            crop_size,
            MAX_PATCH_BYTES // round(3 * (PATCH_SIZE_FACTOR * crop_size) ** 2),
            partial(replace_background, backgrounds, plan.sizing),
        )
        class_id = np.array([patch.class_id for patch in self._patches])
        self._cumulative_weights = (np.bincount(class_id)[class_id] ** (BALANCE_EXPONENT - 1)).cumsum()
        self._is_multiclass = len(train.classes) > 1
        class_overrides = disable_transforms(plan.harmful_class_transforms, overrides)
        self._class_augmenter = Augmenter(class_overrides, oriented=False)
        self._box_augmenter = Augmenter(
            disable_transforms(plan.harmful_box_transforms, class_overrides), oriented=False
        )
        names = [type(transform).__name__ for transform in build_transforms(class_overrides)]
        self._rotate = rotate and ROTATE_90_TRANSFORM in names

    def generate_batch(self, seed: int, step: int, slots: Sequence[int]) -> list[CropSample]:
        return [self._generate_sample(np.random.default_rng([seed, step, slot])) for slot in slots]

    def _generate_sample(self, rng: np.random.Generator) -> CropSample:
        patch = self._patches[
            self._cumulative_weights.searchsorted(rng.random() * self._cumulative_weights[-1])
        ]
        if not self._is_multiclass or rng.random() < 0.5:
            return augment_crop(sample_jittered_crop(patch, self._crop_size, rng), self._box_augmenter, rng)
        sample = sample_jittered_crop(patch, self._crop_size, rng, self._rotate * rng.uniform(0, 2 * math.pi))
        return augment_crop(sample, self._class_augmenter, rng)._replace(has_edges=False)
