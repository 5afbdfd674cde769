"""Evaluation of impurity detection on labeled frames, and hyperparameter search for `ImpuritySettings`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from sortline.errors import SortlineError
from sortline.evaluation.matching import MATCH_IOU_THRESHOLD, match_detections
from sortline.inference.detector import OnnxDetector
from sortline.io import images
from sortline.line.belt import AreaScanProcessor
from sortline.line.frames import DirectoryFrameSource
from sortline.line.impurities.detector import BoxScorer, ImpurityDetector, TrackedItem, create_box_scorer
from sortline.line.impurities.settings import ImpuritySettings
from sortline.line.tracking import Track
from sortline.ops.boxes import box_sizes, small_box_iou
from sortline.structures.class_names import normalize_name
from sortline.structures.dataset import Dataset
from sortline.structures.detections import Detections
from sortline.structures.region import Region
from sortline.system.progress import track_progress

SMALL_OBJECT_PX = 30  # long side
MAX_CLIP_PIXELS = 1_500_000_000
# Each round of the coordinate search evaluates the rows in order, and keeps each row's best value.
SEARCH_GRID: list[list[dict[str, Any]]] = [
    [{"max_oddness": value} for value in (1.2, 1.4, 2, 3)],
    [{"caution": value} for value in (0, 0.1, 0.25, 0.5)],
    [{"base_score": value} for value in (0, 0.5)],
    [{"threshold": value} for value in (4, 5.5, 7, 9, 12)],
    [{"coarse_weight": value, "fine_weight": 1 - value} for value in (0.25, 0.5, 0.75)],
    [{"shadow": value} for value in (0.3, 0.4, 0.5, 0.6)],
    [{"min_area": value} for value in (40, 80, 140)],
    [{"min_rotated_fill": value} for value in (0.2, 0.35, 0.5)],
    [{"min_edge": value} for value in (0.08, 0.15, 0.22)],
    [{"hits": value} for value in (2, 3, 5)],
]
SEARCH_ROUND_COUNT = 2
MIN_F1_GAIN = 0.005
SCORE_MARGIN = 0.1


class DetectedFrame(NamedTuple):
    """A frame with its tracked items, which are computed once because no impurity setting affects them."""

    image: np.ndarray
    tracked_items: list[TrackedItem]
    belt_velocity: np.ndarray | None
    impurities: Detections | None  # None in a frame without labels
    scorer: BoxScorer | None = None


class ImpurityCounts(NamedTuple):
    true_positives: int = 0
    false_negatives: int = 0
    false_positives: int = 0
    small_true_positives: int = 0
    small_false_negatives: int = 0

    @classmethod
    def from_matches(cls, is_matched: np.ndarray, xyxy: np.ndarray, false_positives: int) -> ImpurityCounts:
        """Count from `is_matched`, an (N,) bool mask of the detected boxes among the (N, 4) labels `xyxy`."""
        is_small = box_sizes(xyxy).max(axis=1) < SMALL_OBJECT_PX
        return cls(
            true_positives=int(is_matched.sum()),
            false_negatives=int((~is_matched).sum()),
            false_positives=false_positives,
            small_true_positives=int((is_matched & is_small).sum()),
            small_false_negatives=int((~is_matched & is_small).sum()),
        )

    @property
    def f1(self) -> float:
        return (
            2
            * self.true_positives
            / max(2 * self.true_positives + self.false_negatives + self.false_positives, 1)
        )

    def compute_metrics(self) -> dict[str, float | None]:
        def compute_fraction(count: int, other_count: int) -> float | None:
            return count / (count + other_count) if count + other_count else None

        return {
            "f1": self.f1,
            "precision": compute_fraction(self.true_positives, self.false_positives),
            "recall": compute_fraction(self.true_positives, self.false_negatives),
            "recall_under_30_px": compute_fraction(self.small_true_positives, self.small_false_negatives),
        }


def sum_impurity_counts(frame_counts: Iterable[ImpurityCounts]) -> ImpurityCounts:
    return ImpurityCounts(*map(sum, zip(*frame_counts, strict=True)))


def iter_labeled_frames(
    clip: Dataset, classes: Sequence[str]
) -> Iterator[tuple[np.ndarray, Detections | None]]:
    """Yield each frame of `clip` in natural order, with its impurity labels (None for an unlabeled frame).

    A label whose class is not in `classes`, the model's classes, is an impurity.
    """
    impurity_classes = [
        name for name in clip.classes if normalize_name(name) not in map(normalize_name, classes)
    ]
    labels = {
        record.path: record.objects.remap_classes(clip.classes, impurity_classes)
        for record in clip.select_labeled()
    }
    if not any(map(len, labels.values())):
        raise SortlineError(
            f"{clip.source.location} has no labelled impurity. "
            "Draw boxes on the impurities, with a class that the model does not have."
        )
    image_paths = DirectoryFrameSource(clip.source, 1).paths
    first_record = clip[0]
    if len(image_paths) * first_record.width * first_record.height > MAX_CLIP_PIXELS:
        raise SortlineError(
            f"The clip's {len(image_paths):,} frames of {first_record.width}×{first_record.height} have more "
            f"than the limit of {MAX_CLIP_PIXELS:,} pixels. Give fewer frames."
        )
    for image_path in track_progress(image_paths, "Detecting", len(image_paths)):
        try:
            image = images.decode_image(clip.source.read_bytes(image_path), clip.white_level)
        except images.FileReadError as error:
            raise SortlineError(
                f"{clip.source.directory / image_path}: {error}. Remove it from the clip."
            ) from None
        if image.shape[:2] != (first_record.height, first_record.width):
            raise SortlineError(
                f"{image_path} ({image.shape[1]}×{image.shape[0]}) and {first_record.path} "
                f"({first_record.width}×{first_record.height}) differ in size. Give the frames of one clip."
            )
        yield image, labels.get(image_path)


def detect_clip(
    detector: OnnxDetector,
    frames: Iterable[tuple[np.ndarray, Detections | None]],
    region_points: Sequence[float] | None = None,
) -> tuple[list[DetectedFrame], Region]:
    processor = AreaScanProcessor(detector, region_points)
    clip = []
    for image, impurities in frames:
        processor.step(image)
        tracked_items = processor.impurities.tracked_items
        clip.append(
            DetectedFrame(
                image,
                tracked_items,
                processor.tracker.velocity,
                impurities,
                create_box_scorer(detector, image),
            )
        )
    return clip, processor.region


def score_clip(clip: Sequence[DetectedFrame], region: Region, settings: ImpuritySettings) -> ImpurityCounts:
    impurity_detector = ImpurityDetector(settings, region)
    frame_counts = []
    for frame_index, (image, tracked_items, velocity, labels, scorer) in enumerate(clip):
        tracks = impurity_detector.find_impurities(image, tracked_items, velocity, 1, frame_index)
        if labels is not None:
            frame_counts.append(
                count_frame_matches(
                    labels,
                    [track for track in tracks if impurity_detector.is_anomalous_region(track, scorer)],
                    region,
                )
            )
    return sum_impurity_counts(frame_counts)


def count_frame_matches(labels: Detections, tracks: Sequence[Track], region: Region) -> ImpurityCounts:
    """Match `tracks` to the `labels` of one frame at IoU 0.5. Labels that `region` truncates are ignored."""
    is_inside = region.is_inside_bounds(labels.xyxy).all(axis=1) & region.contains_centers(labels.xyxy)
    detections = Detections.from_arrays([track.xyxy for track in tracks], [0] * len(tracks))
    match_result = match_detections(replace(labels, ignored=labels.ignored | ~is_inside), detections)
    is_matched = np.isin(range(len(match_result.labels)), match_result.matched_indices)
    return ImpurityCounts.from_matches(
        is_matched, match_result.labels.xyxy, int((match_result.matched_indices < 0).sum())
    )


def fit_settings(
    clip: Sequence[DetectedFrame], region: Region, initial_settings: ImpuritySettings
) -> tuple[ImpuritySettings, ImpurityCounts]:
    """Maximize F1 on `clip` by coordinate search over `SEARCH_GRID`. Return the best settings and their counts."""
    best_settings = replace(initial_settings, **_estimate_detector_settings(clip, region))
    counts_by_settings = {repr(best_settings): score_clip(clip, region, best_settings)}
    for choices in track_progress(
        SEARCH_GRID * SEARCH_ROUND_COUNT, "Fitting", len(SEARCH_GRID) * SEARCH_ROUND_COUNT
    ):
        for candidate in (replace(best_settings, **overrides) for overrides in choices):
            if repr(candidate) not in counts_by_settings:
                counts_by_settings[repr(candidate)] = score_clip(clip, region, candidate)
            if (
                counts_by_settings[repr(candidate)].f1
                > counts_by_settings[repr(best_settings)].f1 + MIN_F1_GAIN
            ):
                best_settings = candidate
    return best_settings, counts_by_settings[repr(best_settings)]


def _estimate_detector_settings(clip: Sequence[DetectedFrame], region: Region) -> dict[str, Any]:
    """Estimate the detector's `precision` per class, and a `base_score` that nearly all true items reach."""
    counts: Counter[str] = Counter()
    scores = defaultdict(list)
    for _, tracked_items, _, labels, _ in clip:
        for item in tracked_items:
            if labels is not None and region.is_inside_bounds(item.xyxy).all():
                counts[item.name] += 1
                if small_box_iou(item.xyxy[None], labels.xyxy).max(initial=0) < MATCH_IOU_THRESHOLD:
                    scores[item.name].append(item.score)
    min_score = float(
        np.percentile([score for class_scores in scores.values() for score in class_scores] or [0], 1)
    )
    return {
        "precision": {name: round(len(scores[name]) / count, 3) for name, count in counts.items()},
        "base_score": round(max(min_score - SCORE_MARGIN, 0), 2),
    }
