"""Detection training samples: small crops around objects, with copy-paste and then image transforms."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import chain, pairwise, product, repeat

import cv2
import numpy as np

from sortline.augment.backgrounds import compute_background_brightness
from sortline.augment.bank import CutoutBank
from sortline.augment.copy_paste import CopyPaste, estimate_max_overlap
from sortline.augment.distractors import generate_distractors
from sortline.augment.masks import rasterize_objects
from sortline.augment.scene import (
    LONG_OBJECT_FRACTION,
    DetectionSample,
    Scene,
    compute_ellipse_keypoints,
    compute_mask_keypoints,
)
from sortline.augment.settings import EedParams
from sortline.augment.tiles import extract_training_tiles
from sortline.augment.transforms import ROTATE_90_TRANSFORM, Augmenter, TransformOverrides, disable_transforms
from sortline.io import images
from sortline.ops.boxes import box_centers, box_sizes
from sortline.structures.dataset import Dataset
from sortline.structures.detections import Detections
from sortline.structures.plan import TrainingPlan

MAX_CACHE_BYTES = 1 << 30
OBJECT_CROP_PROBABILITY = 0.8  # other crops are taken at a random position
CENTER_MARGIN_FRACTION = 0.15  # of the crop, between its edges and the center of that object
EMPTY_BELT_PROBABILITY = 0.15
ZOOM_JITTER = 0.25
BALANCE_EXPONENT = 0.5  # a class is sampled in proportion to its count to this power
WIDE_CROP_INTERVAL_STEPS = 4
# From this progress on, only rare classes and few distractors are pasted, so training ends on real scenes.
LATE_PHASE_PROGRESS = 0.6
RARE_CLASS_THRESHOLD = 100  # labeled objects
LATE_DISTRACTOR_FACTOR = 0.25

type ObjectIndicesByClass = list[list[tuple[int, int]]]  # per class, (image index, object index) pairs


class SampleGenerator:
    """Each sample depends only on its key, so a run is reproducible and resumes exactly."""

    def __init__(
        self,
        train: Dataset,
        bank: CutoutBank,
        plan: TrainingPlan,
        eed: EedParams,
        augment: TransformOverrides,
        tile_bytes: int = MAX_CACHE_BYTES,
    ) -> None:
        self._plan = plan
        self._max_paste_count = eed.paste if bank.cutouts and plan.paste else 0
        self._records = [(part, record) for part in filter(None, (train, bank.scenes)) for record in part]
        self.image_count = len(self._records)
        rotate = eed.rotate and ROTATE_90_TRANSFORM not in plan.harmful_class_transforms
        # Without an anomaly score, a detected foreign object would be counted as product.
        # Without belt images, the proposal network would detect marks on the belt as foreign objects.
        self._mean_distractor_count = (
            eed.strangers if eed.mode == "ours" and plan.anomaly_score and plan.has_belt_images else 0
        )
        item_size = float(np.median(np.max(plan.anchors, axis=1)))
        padding = float(np.median([cutout.padding for cutout in bank.cutouts] or [0]))
        distractors = (
            generate_distractors(item_size, LONG_OBJECT_FRACTION * plan.crop, padding, len(train.classes))
            if self._mean_distractor_count
            else []
        )
        self._copy_paste = CopyPaste(
            bank.cutouts, len(train.classes), estimate_max_overlap(train), rotate, distractors
        )
        self._augmenter = Augmenter(
            disable_transforms(plan.harmful_class_transforms, augment), bool(plan.oriented)
        )
        self._backgrounds = [
            _build_scene(images.decode_png(background.png), Detections.from_arrays())
            for background in bank.backgrounds
        ]
        # Single-object images never show a crowded belt, so most of their scenes are synthetic.
        probability = 0.7 if plan.scale else EMPTY_BELT_PROBABILITY
        self._empty_belt_probability = bool(self._max_paste_count and self._backgrounds) * probability
        self._tiles: list[Scene] = []
        tile_size = plan.sizing.get_tile_size(plan.long_side)
        if tile_size:
            self._records = self._records[len(train) :]
            tiles = extract_training_tiles(train, plan.sizing, tile_size, tile_bytes // (3 * tile_size**2))
            self._tiles = [_build_scene(image, objects) for image, objects in tiles]
        labels = [record.objects for _, record in self._records] + [scene.objects for scene in self._tiles]
        factors = [
            plan.sizing.compute_scale_factor(record.width, record.height) for _, record in self._records
        ]
        short, long = _partition_by_length(labels, factors, len(train.classes), plan)
        counts = _count_per_class(short) + _count_per_class(long)
        self._is_balanced = eed.mode == "ours"
        exponent = BALANCE_EXPONENT if self._is_balanced else 1
        # Normal crops are sampled around objects that fit in them, and wide crops around longer objects.
        self._crop_targets, self._wide_crop_targets = (
            (members, _count_per_class(members) ** exponent)
            for members in (short if any(short) else long, long if any(long) else short)
        )
        self._rare_class_mask = (counts < RARE_CLASS_THRESHOLD) | bool(plan.scale)
        self._rare_class_fraction = float(self._rare_class_mask.mean())

    @cached_property
    def _load_cached_scene(self) -> Callable[[int], Scene]:
        """`_load_scene` with an LRU cache. An evicted image is read from the source again."""
        return lru_cache(max(4, MAX_CACHE_BYTES // (3 * self._plan.long_side**2)))(self._load_scene)

    def __getstate__(self) -> dict[str, object]:
        """Omit the cache, so that each worker process fills its own."""
        return {name: value for name, value in vars(self).items() if name != "_load_cached_scene"}

    def generate_batch(
        self,
        seed: int,
        step: int,
        slots: range,
        mosaic: bool,
        class_weights: Sequence[float],
        progress: float = 0,
    ) -> list[DetectionSample]:
        crop_size = self._plan.crop
        if self._plan.wide_crop and step % WIDE_CROP_INTERVAL_STEPS == WIDE_CROP_INTERVAL_STEPS - 1:
            crop_size = self._plan.wide_crop
            slots = slots[: max(2, round(len(slots) * (self._plan.crop / crop_size) ** 2))]
        is_late_phase = progress >= LATE_PHASE_PROGRESS
        return [
            self.generate_sample(
                seed,
                step,
                slot,
                crop_size=crop_size,
                mosaic=mosaic,
                class_weights=class_weights,
                is_late_phase=is_late_phase,
            )
            for slot in slots
        ]

    def generate_sample(
        self,
        *key: int,
        crop_size: int = 0,
        mosaic: bool = False,
        class_weights: Sequence[float] = (),
        is_late_phase: bool = False,
    ) -> DetectionSample:
        """Generate the sample seeded by `key`. Higher `class_weights` make a class more frequent."""
        rng = np.random.default_rng(key)
        crop_size = crop_size or self._plan.crop
        weights = np.array(class_weights if class_weights and self._is_balanced else 1.0)
        zoom = float(np.exp(rng.uniform(-ZOOM_JITTER, ZOOM_JITTER)))
        count = int(rng.integers(self._max_paste_count + 1))
        paste_weights = weights * self._rare_class_mask if is_late_phase else weights
        paste_fraction = self._rare_class_fraction if is_late_phase else 1.0
        if mosaic:
            scene = self._build_mosaic(crop_size, zoom, weights, rng)
        elif rng.random() < self._empty_belt_probability * paste_fraction:
            scene = self._sample_background(crop_size, zoom, rng)
            count += self._max_paste_count
        else:
            scene = self._sample_crop(crop_size, crop_size, zoom, weights, rng)
        distractor_count = int(
            rng.poisson(self._mean_distractor_count * (LATE_DISTRACTOR_FACTOR if is_late_phase else 1))
        )
        self._copy_paste.paste_cutouts(
            scene, round(count * paste_fraction), zoom, paste_weights, rng, distractor_count
        )
        objects, visible_indices = scene.compute_visible_labels()
        image, objects, keep_indices = self._augmenter(scene.image, objects, rng)
        origins = [None] * (len(scene.objects) - len(scene.origins)) + scene.origins
        return DetectionSample(image, objects, [origins[index] for index in visible_indices[keep_indices]])

    def generate_crowded_scene(self, seed: int, crop_size: int) -> tuple[np.ndarray, Detections]:
        """Generate an evaluation scene of cutouts only, at their true size and without transforms."""
        rng = np.random.default_rng(seed)
        scene = self._sample_background(crop_size, 1, rng)
        self._copy_paste.paste_cutouts(
            scene, round(10 * (crop_size / self._plan.crop) ** 2), 1, np.array(1), rng
        )
        return scene.image, scene.compute_visible_labels()[0]

    def _sample_background(self, crop_size: int, zoom: float, rng: np.random.Generator) -> Scene:
        background = self._backgrounds[rng.integers(len(self._backgrounds))]
        return _crop_scene(background, None, np.array([crop_size, crop_size]), zoom, rng, cv2.BORDER_REFLECT)

    def _build_mosaic(
        self, crop_size: int, zoom: float, weights: np.ndarray, rng: np.random.Generator
    ) -> Scene:
        """Build a mosaic of four crops that meet at a random point near the center."""
        image = np.empty((crop_size, crop_size, 3), np.uint8)
        parts = []
        x, y = rng.integers(crop_size // 4, 3 * crop_size // 4, 2).tolist()
        for (left, right), (top, bottom) in product(pairwise((0, x, crop_size)), pairwise((0, y, crop_size))):
            part = self._sample_crop(right - left, bottom - top, zoom, weights, rng)
            image[top:bottom, left:right] = part.image
            parts.append(part.compute_visible_labels()[0].transform(1, np.array([left, top])))
        objects = Detections.merge(parts)
        return Scene(image, objects, compute_ellipse_keypoints(objects.xyxy), part.background_brightness)

    def _load_scene(self, image_index: int) -> Scene:
        if image_index >= len(self._records):
            return self._tiles[image_index - len(self._records)]
        dataset, record = self._records[image_index]
        image, factors = self._plan.sizing.resize_image(dataset.load_image(record))
        return _build_scene(image, record.objects.transform(factors[:2], 0))

    def _sample_crop(
        self, width: int, height: int, zoom: float, weights: np.ndarray, rng: np.random.Generator
    ) -> Scene:
        size = np.array([width, height])
        if rng.random() >= OBJECT_CROP_PROBABILITY:
            image_index = int(rng.integers(len(self._records) + len(self._tiles)))
            return _crop_scene(self._load_cached_scene(image_index), None, size, zoom, rng)
        is_wide = max(width, height) > self._plan.crop
        by_class, base_weights = self._wide_crop_targets if is_wide else self._crop_targets
        cumulative_weights = (base_weights * weights).cumsum()
        members = by_class[
            int(cumulative_weights.searchsorted(rng.random() * cumulative_weights[-1], "right"))
        ]
        image_index, index = members[rng.integers(len(members))]
        scene = self._load_cached_scene(image_index)
        xyxy = scene.objects.xyxy[index]
        margin = np.clip(is_wide * zoom * box_sizes(xyxy) / size / 2, CENTER_MARGIN_FRACTION, 0.5)
        corner = box_centers(xyxy) * zoom - size * rng.uniform(margin, 1 - margin, 2)
        return _crop_scene(scene, corner, size, zoom, rng)


def _partition_by_length(
    labels: Sequence[Detections], factors: Sequence[float], num_classes: int, plan: TrainingPlan
) -> tuple[ObjectIndicesByClass, ObjectIndicesByClass]:
    """Split the objects into those that fit in a crop and those that need a wide crop.

    `factors` scale the first `labels` to the model's scale. The rest belong to tiles, which have that scale.
    """
    short: ObjectIndicesByClass = [[] for _ in range(num_classes)]
    long: ObjectIndicesByClass = [[] for _ in range(num_classes)]
    for image_index, (objects, factor) in enumerate(zip(labels, chain(factors, repeat(1.0)), strict=False)):
        is_long = factor * box_sizes(objects.xyxy).max(axis=1) > LONG_OBJECT_FRACTION * plan.crop
        for index in np.flatnonzero(~objects.ignored).tolist():
            members = long if is_long[index] and plan.wide_crop else short
            members[objects.class_id[index]].append((image_index, index))
    return short, long


def _count_per_class(members: ObjectIndicesByClass) -> np.ndarray:
    return np.array(list(map(len, members)), float)


def _build_scene(image: np.ndarray, objects: Detections) -> Scene:
    keypoints = compute_ellipse_keypoints(objects.xyxy)
    for index in np.flatnonzero([bool(polygon) for polygon in objects.polygon]):
        corner = np.floor(objects.xyxy[index, :2])
        shifted = objects[[index]].transform(1, -corner)
        mask = rasterize_objects(shifted, tuple(np.ceil(shifted.xyxy[0, :1:-1]).astype(int)))
        keypoints[index] = compute_mask_keypoints(np.reshape(shifted.polygon[0], (-1, 2)), mask) + corner
    without_polygons = Detections.from_arrays(
        objects.xyxy, objects.class_id, angle=objects.angle, ignored=objects.ignored
    )
    return Scene(image, without_polygons, keypoints, compute_background_brightness(image, objects))


def _crop_scene(
    scene: Scene,
    corner: np.ndarray | None,
    size: np.ndarray,
    zoom: float,
    rng: np.random.Generator,
    border: int = cv2.BORDER_CONSTANT,
) -> Scene:
    """Crop `scene`, scaled by `zoom`, to `size` (width, height), at `corner` or else a random position."""
    max_offset = np.array(scene.image.shape[1::-1]) * zoom - size
    if corner is None:
        corner = max_offset * rng.uniform(-0.1, 1.1, 2)
    corner = corner.clip(np.minimum(max_offset, 0), np.maximum(max_offset, 0))
    # OpenCV measures from pixel centers, and boxes from pixel corners.
    shift = (zoom - 1) / 2 - corner
    matrix = np.array([[zoom, 0, shift[0]], [0, zoom, shift[1]]])
    gray = (images.PADDING_GRAY,) * 3
    image = cv2.warpAffine(scene.image, matrix, size.tolist(), borderMode=border, borderValue=gray)
    objects = scene.objects.transform(zoom, -corner)
    is_in_crop = ((objects.xyxy[:, 2:] > 0) & (objects.xyxy[:, :2] < size)).all(axis=1)
    return Scene(
        image, objects[is_in_crop], scene.keypoints[is_in_crop] * zoom - corner, scene.background_brightness
    )
