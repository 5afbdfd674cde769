"""Fitting the anomaly scorer. It takes no training steps, and needs no labelled defect."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sortline.augment.crop_samples import ObjectPatch, crop_patch_center, extract_patches
from sortline.inference.second_stage import SCORER_CROP_SIZE
from sortline.models.anomaly.mahalanobis import FeatureGroup, LabeledFeatures, MahalanobisScorer
from sortline.models.anomaly.scorer import AnomalyScorer, Features
from sortline.ops.boxes import box_area, box_coverage, box_sizes
from sortline.ops.sampling import sample_evenly
from sortline.structures.dataset import Dataset, ImageRecord
from sortline.structures.detections import Detections

MAX_CROPS = 1000
MAX_DEFECTS = 200
MIN_ITEMS = 4  # good ones, in each of the two splits
ENOUGH_HELD_OUT = 100  # good items
MOST_HELD_OUT = 1 / 3  # of the good training items
BATCH = 32
BELT_PHOTOS = 40
BELT_CROPS = 600
MIN_BELT_SIDE = 10  # pixels
MAX_BELT_SIDE = 2  # sides of the usual item
MAX_ITEM_IN_BELT = 0.3  # of a box of belt
BELT_SHARE = 0.001


def expand_validation_split(train: Dataset, val: Dataset, defects: Sequence[int]) -> tuple[Dataset, Dataset]:
    """A threshold from few items must be so cautious that it flags nothing, so training photos may join them."""

    def good_items(photos: Sequence[ImageRecord]) -> list[int]:
        return [int((~np.isin(photo.objects.class_id, defects)).sum()) for photo in photos]

    # Near-duplicates stay together, except at the one cut.
    photos = sorted(train, key=lambda photo: (photo.group, photo.path))
    spare = [photo for photo in photos if not np.isin(photo.objects.class_id, defects).any()]
    wanted = min(ENOUGH_HELD_OUT - sum(good_items(val)), MOST_HELD_OUT * sum(good_items(photos)))
    moved = spare[: np.searchsorted(np.cumsum(good_items(spare)), wanted, "right")] if wanted > 0 else []
    paths = {photo.path for photo in moved}
    return train.with_images([photo for photo in photos if photo.path not in paths]), val.with_images(
        [*val, *moved]
    )


@dataclass(frozen=True)
class AnomalyExamples:
    """Crops of normal things to fit to and to validate on, and of any known defects."""

    train: list[ObjectPatch]
    val: list[ObjectPatch]
    defects: list[ObjectPatch]

    @classmethod
    def from_items(
        cls, train: Sequence[Dataset], val: Sequence[Dataset], defects: Sequence[int]
    ) -> AnomalyExamples:
        """Objects of the classes `defects` are not good."""
        good_train, good_val = (
            _patches(parts, partial(_of_classes, defects, False)) for parts in (train, val)
        )
        known_defects = _patches(train, partial(_of_classes, defects, True), MAX_DEFECTS)
        return cls(_with_turns(good_train, MAX_CROPS), good_val, _with_turns(known_defects, MAX_DEFECTS))

    @classmethod
    def from_belt(cls, train: Sequence[Dataset], val: Sequence[Dataset]) -> AnomalyExamples:
        return cls(_patches(train, _belt_boxes, BELT_CROPS), _patches(val, _belt_boxes, BELT_CROPS), [])

    @property
    def has_enough_samples(self) -> bool:
        return min(len(self.train), len(self.val)) >= MIN_ITEMS

    def fit(
        self, columns: Sequence[FeatureGroup], describe: Callable[[np.ndarray], Tensor], share: float
    ) -> MahalanobisScorer:
        """`describe` gives the features of (N, side, side, 3) crops."""
        parts = (self.train, self.val, self.defects)
        features = describe(stack_crops([patch for part in parts for patch in part]))
        train, val, defects = features.split([len(part) for part in parts])
        class_id = torch.tensor([patch.class_id for patch in self.train])
        return MahalanobisScorer(columns, LabeledFeatures(train, class_id), val, defects, share)


def stack_crops(patches: Sequence[ObjectPatch]) -> np.ndarray:
    return np.stack([crop_patch_center(patch, SCORER_CROP_SIZE) for patch in patches])


def fit_anomaly_scorer(
    items: AnomalyExamples, belt: AnomalyExamples, share: float, pretrained: bool | str
) -> AnomalyScorer:
    torch.manual_seed(0)
    features = Features(SCORER_CROP_SIZE, pretrained)

    @torch.no_grad()
    def describe(crops: np.ndarray) -> Tensor:
        return torch.cat([features(batch) for batch in torch.from_numpy(crops).split(BATCH)])

    if not pretrained:  # random filters still tell colours and textures apart, once their batch norm fits
        features.train()
        describe(stack_crops(items.train))
        features.eval()
    of_belt = belt.fit(features.columns, describe, BELT_SHARE) if belt.has_enough_samples else None
    return AnomalyScorer(features, items.fit(features.columns, describe, share), of_belt)


def _patches(
    parts: Sequence[Dataset], choose: Callable[[Dataset], Dataset], limit: int = MAX_CROPS
) -> list[ObjectPatch]:
    return [patch for part in parts for patch in extract_patches(choose(part), SCORER_CROP_SIZE, limit)]


def _of_classes(class_ids: Sequence[int], wanted: bool, dataset: Dataset) -> Dataset:
    """With the objects that are of these classes, or that are not."""
    photos = [
        replace(photo, objects=photo.objects[np.isin(photo.objects.class_id, class_ids) == wanted])
        for photo in dataset
    ]
    return dataset.with_images(photos)


def _with_turns(patches: Sequence[ObjectPatch], enough: int) -> list[ObjectPatch]:
    """Quarter turns and mirror images, as far as they are needed to make `enough`."""
    return [
        patch._replace(image=np.rot90(patch.image, turn)[:: (-1) ** (turn + turn // 4)])
        for turn in range(min(max(enough // max(len(patches), 1), 1), 8))
        for patch in patches
    ]


def _belt_boxes(dataset: Dataset) -> Dataset:
    """Some real frames, with random boxes that lie mostly beside their items."""
    frames = dataset.select_full_frames()
    items = Detections.merge(frames.list_detections())
    if not len(items):
        return frames.with_images([])
    largest = max(MAX_BELT_SIDE * float(np.median(box_sizes(items.xyxy).max(axis=1))), MIN_BELT_SIDE)
    photos = sample_evenly(frames, BELT_PHOTOS)
    count = 2 * BELT_CROPS // len(photos)
    rng = np.random.default_rng(0)

    def with_boxes(photo: ImageRecord) -> ImageRecord:
        side = np.exp(rng.uniform(np.log(MIN_BELT_SIDE), np.log(largest), (count, 1)))
        corner = rng.random((count, 2)) * ([photo.width, photo.height] - side)
        xyxy = np.hstack([corner, corner + side])
        shared = box_coverage(xyxy, photo.objects.xyxy)
        of_item = shared * box_area(xyxy)[:, None] / box_area(photo.objects.xyxy).clip(1)
        beside = (shared.sum(axis=1) < MAX_ITEM_IN_BELT) & (of_item.max(axis=1, initial=0) < MAX_ITEM_IN_BELT)
        return replace(photo, objects=Detections.from_arrays(xyxy, [0] * count)[beside])

    return frames.with_images(list(map(with_boxes, photos)))
