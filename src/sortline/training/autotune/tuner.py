"""The auto-tuner. It measures on the validation images, and a costlier plan must be clearly better."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from lightning_fabric import Fabric

from sortline.augment.bank import CutoutBank, build_cutout_bank
from sortline.augment.samples import SampleGenerator
from sortline.augment.settings import EedParams
from sortline.augment.single_objects import estimate_zoom_and_gain, rescale_single_object_images
from sortline.errors import SortlineError
from sortline.evaluation.average_precision import compute_average_precision
from sortline.evaluation.matching import MATCH_IOU_THRESHOLD
from sortline.evaluation.thresholds import MIN_OBJECTS_TO_COMPARE
from sortline.inference.items import ItemPredictions
from sortline.models.network import ModelSpec
from sortline.models.recipe import TrainingRecipe
from sortline.models.variants import MODEL_VARIANTS
from sortline.ops.boxes import box_iou, box_sizes
from sortline.ops.crops import CROP_MARGIN_FACTOR
from sortline.ops.sampling import sample_evenly
from sortline.structures.dataset import Dataset
from sortline.structures.detections import Detections
from sortline.structures.plan import CropClassifierPlan, TrainingPlan
from sortline.training.autotune.probes import Probes, is_clearly_worse
from sortline.training.autotune.scaling import build_plan_for_object_size
from sortline.training.devices import launch_fabric
from sortline.training.jobs import create_proposal_job, predict_candidates, select_curve_images
from sortline.training.settings import AnchorsParams, TrainParams
from sortline.training.trainer import TrainingDuration, fit

logger = logging.getLogger(__name__)


class Finder(NamedTuple):
    backbone: str
    object_size: int  # of the median object at the network's input, in pixels
    width: float = 1


QUICK = Finder("plain", 26)
SAFE = Finder("mobilenet", 36)
LARGER = Finder("mobilenet", 52)
# For a frame-rate target. The first finds as much as `SAFE` does, but helps the grader less with the classes.
LIGHT = Finder("mobilenet", 26, 0.5)
QUICKER = (Finder("plain", 22), Finder("plain", 18, 0.75), Finder("plain", 13, 0.5))
TRIAL_STEPS = 250
TRIAL_PHOTOS = 60  # that a trial cuts objects from
# Trials take about a minute, so a run that is limited to less than this goes without them.
MIN_MINUTES = 4
MIN_STEPS = 1500
FAULTLESS = 0.995  # a trial score that no finder could beat
NO_ROOM = 0.975  # from this score on, a short trial cannot show that a change is better
TIE = 0.01

GRADER_SIDES = (64, 96, 160)
GRADED_SHARES = (1, 0.5, 0.25)  # of the items, for a frame-rate target: those most in doubt
SCORER_SHARE = 0.2  # of the time for a frame, at most
DINO_COST = 5  # it takes eight times as long as the quick score, for half of the items


@dataclass(frozen=True)
class LatencyBenchmarks:
    """Seconds on this machine: for a frame through a plan's finder and grader, and for one item's quick score."""

    frame: Callable[[TrainingPlan], float]
    scorer: Callable[[], float]


@dataclass(frozen=True)
class Measurement:
    question: str
    option: str
    measure: str
    value: float


@dataclass
class AutoTuner:
    dataset: Dataset
    settings: AnchorsParams
    params: TrainParams
    eed: EedParams
    timer: LatencyBenchmarks
    frames: Dataset  # from the line, with labelled or proposed boxes; class folders are matched to them
    tried: list[Measurement] = field(default_factory=list)

    def plan(self) -> TrainingPlan:
        if not MODEL_VARIANTS[self.params.model].is_two_stage:
            sizes = [finder.object_size for finder in (SAFE, QUICK, *QUICKER)]
            options = [self._plan_of(SAFE._replace(object_size=size)) for size in sizes]
            return self._with_augmentation(self._first_fast_enough(options))
        quick = self._first_fast_enough(self._quick_plans())

        def beside_the_same_grader(finder: Finder) -> TrainingPlan | None:
            plan = replace(self._plan_of(finder), crop_classifier=quick.crop_classifier)
            return plan if self._is_fast_enough(plan) else None

        safe = beside_the_same_grader(SAFE)
        larger = safe and beside_the_same_grader(LARGER)
        return self._with_augmentation(
            self._best_finder(quick, safe or beside_the_same_grader(LIGHT), larger)
        )

    def _quick_plans(self) -> Iterator[TrainingPlan]:
        """The most accurate first. The smallest finders lose items, so the grader gives way before them."""
        usual = self._plan_of(QUICK)
        grader = self._grader()
        if grader:
            smaller = replace(grader, crop_size=min(grader.crop_size, GRADER_SIDES[1]))
            distilled = replace(smaller, backbone="plain")
            yield from (
                replace(usual, crop_classifier=option)
                for option in dict.fromkeys((grader, smaller, distilled))
            )
            quicker = self._plan_of(QUICKER[0])
            yield from (
                replace(quicker, crop_classifier=replace(distilled, item_fraction=share))
                for share in GRADED_SHARES
            )
        yield usual
        yield from map(self._plan_of, QUICKER)

    def _best_finder(
        self, quick: TrainingPlan, safe: TrainingPlan | None, larger: TrainingPlan | None
    ) -> TrainingPlan:
        best = safe or quick
        if not self._may_run_trials():
            return best
        best_score = self._trial(quick)
        # A quick finder with any faults does worse on a new day than validation shows, so a tie is not trusted.
        if best_score >= FAULTLESS:
            return quick
        if best_score < NO_ROOM and best != quick:
            best_score = self._trial(best)
        changes: list[Callable[[TrainingPlan], TrainingPlan]] = [
            lambda plan: replace(plan, paste=not self._pastes),
            lambda plan: replace(larger or plan, paste=plan.paste),
        ]
        for change in changes:
            option = change(best)
            if option != best and best_score < NO_ROOM:
                option_score = self._trial(option)
                if option_score > best_score + TIE:
                    best = option
                    best_score = option_score
        return best

    def _may_run_trials(self) -> bool:
        params = self.params
        epoch_steps = (params.epochs or 0) * len(self._train) // TrainingRecipe.batch_size
        limits = ((params.steps, MIN_STEPS), (epoch_steps, MIN_STEPS), (params.minutes, MIN_MINUTES))
        is_short = any(given and given < enough for given, enough in limits)
        evidence = sum(self._val.select_full_frames().count_objects_by_class().values())
        return self.settings.measure and not is_short and evidence >= MIN_OBJECTS_TO_COMPARE

    def _trial(self, plan: TrainingPlan) -> float:
        """A short run's validation mAP50, if a perfect grader named what it finds."""
        spec = ModelSpec(self.params.model, self.dataset.classes, plan, self.params.switches)
        train = rescale_single_object_images(self._train, plan)
        few = train.with_images(sample_evenly(train, TRIAL_PHOTOS))
        bank = build_cutout_bank(few, plan.sizing) if self._pastes and plan.paste else CutoutBank()
        params = TrainParams(pretrained=self.params.pretrained, device=self.params.device)
        val = select_curve_images(self._val.select_full_frames(), spec)
        job = create_proposal_job(
            spec, SampleGenerator(train, bank, plan, self.eed, self.params.augment), train, val, params
        )
        job = replace(
            job,
            name="trial",
            duration=TrainingDuration(round(TRIAL_STEPS * job.recipe.step_multiplier)),
            validate=None,
        )
        network, _ = fit(job, params, self._fabric, None)
        classes = len(spec.classes)
        pairs = zip(val.list_detections(), predict_candidates(val, network, spec), strict=True)
        named = [
            _with_true_classes(ItemPredictions.from_candidates(found, classes), labels)
            for labels, found in pairs
        ]
        value = compute_average_precision(val.list_detections(), named, classes).map50
        self._note("finder", _describe(plan), "mAP50 with true classes", value)
        return value

    def _grader(self) -> CropClassifierPlan | None:
        if self.settings.grader == 0:
            return None
        backbone = "mobilenet" if self.params.pretrained else "plain"
        if self.settings.grader:
            return CropClassifierPlan(self.settings.grader, backbone)
        small, usual, large = GRADER_SIDES
        native = CROP_MARGIN_FACTOR * float(
            np.median(box_sizes(Detections.merge(self._train.list_detections()).non_ignored.xyxy).max(axis=1))
        )
        if native <= small:
            return CropClassifierPlan(small, backbone)
        if native <= 1.2 * usual or not self._probes or len(self.dataset.classes) == 1:
            return CropClassifierPlan(usual, backbone)
        losses = {side: self._probes.at_side(side).classes for side in (usual, large)}
        for side, errors in losses.items():
            self._note("grader's crop", f"{side} px", "class probe's loss", errors.mean())
        return CropClassifierPlan(
            large if is_clearly_worse(losses[usual], losses[large]) else usual, backbone
        )

    def _with_augmentation(self, plan: TrainingPlan) -> TrainingPlan:
        if not self._probes:
            return plan
        upright, changed = self._probes.augmentations()
        for name, losses in {"none": upright, **changed}.items():
            self._note("augmentation", name, "class probe's loss", losses.classes.mean())
            self._note("augmentation", name, "box probe's loss", losses.boxes.mean())
        return replace(
            plan,
            harmful_class_transforms=[
                name for name in changed if is_clearly_worse(changed[name].classes, upright.classes)
            ],
            harmful_box_transforms=[
                name for name in changed if is_clearly_worse(changed[name].boxes, upright.boxes)
            ],
        )

    def _plan_of(self, finder: Finder) -> TrainingPlan:
        settings = self.settings
        zoom, gain = self._match
        return replace(
            build_plan_for_object_size(self._train, self.frames, zoom, finder.object_size, settings),
            backbone=settings.backbone or (finder.backbone if self.params.pretrained else QUICK.backbone),
            width=min(finder.width, settings.width),
            anomaly_score=len(self._scorer_seconds) > 0,
            dinov2=len(self._scorer_seconds) > 1,
            has_belt_images=bool(self.frames or self.eed.backgrounds),
            single_object_zoom=zoom,
            single_object_gain=gain,
        )

    def _first_fast_enough(self, plans: Iterable[TrainingPlan]) -> TrainingPlan:
        for plan in plans:
            if self._is_fast_enough(plan):
                return plan
        raise SortlineError(
            f"anchors.fps is {self.settings.fps:g}, but the smallest {self.params.model} gives "
            f"{self.tried[-1].value:.0f} frames a second here. Lower it, or use a faster machine."
        )

    def _is_fast_enough(self, plan: TrainingPlan) -> bool:
        if not self.settings.fps:
            return True
        rate = 1 / (self.timer.frame(plan) + max(self._scorer_seconds, default=0))
        self._note(
            "frame rate", _describe(plan) + _describe_grader(plan.crop_classifier), "frames a second", rate
        )
        return rate >= self.settings.fps

    def _note(self, question: str, option: str, measure: str, value: float) -> None:
        measurement = Measurement(question, option, measure, round(float(value), 4))
        if measurement not in self.tried:
            self.tried.append(measurement)
            if question == "finder":
                logger.info(f"Trial of {option}: validation {measure} is {value:.3f}.")

    @property
    def _pastes(self) -> bool:
        return self.eed.mode == "ours" and self.eed.paste > 0

    @cached_property
    def _items(self) -> float:
        """In a frame."""
        return float(np.mean([len(photo.objects) for photo in self.frames or self._train]))

    @cached_property
    def _scorer_seconds(self) -> list[float]:
        """For a frame's anomaly scores without and with DINOv2, as far as a frame-rate target allows each."""
        if not self.settings.fps:
            return [0, 0]
        quick = self._items * self.timer.scorer()
        return [
            seconds for seconds in (quick, DINO_COST * quick) if seconds <= SCORER_SHARE / self.settings.fps
        ]

    @cached_property
    def _train(self) -> Dataset:
        return self.dataset.select_split("train")

    @cached_property
    def _val(self) -> Dataset:
        return self.dataset.select_split("val")

    @cached_property
    def _match(self) -> tuple[float, float]:
        return estimate_zoom_and_gain(self._train, self.frames)

    @cached_property
    def _probes(self) -> Probes | None:
        """They need the pretrained backbone, which the papers' models would otherwise not download."""
        uses_backbone = self.params.pretrained and MODEL_VARIANTS[self.params.model].is_two_stage
        if self.settings.measure and uses_backbone and any(self._val.count_objects_by_class().values()):
            return Probes(self._train, self._val, self.params.pretrained)
        return None

    @cached_property
    def _fabric(self) -> Fabric:
        return launch_fabric(TrainParams(device=self.params.device), None)


def _describe(plan: TrainingPlan) -> str:
    width = f" at width {plan.width:g}" if plan.width < 1 else ""
    return f"{plan.backbone}{width}, {plan.long_side} px{'' if plan.paste else ', no pasting'}"


def _describe_grader(grader: CropClassifierPlan | None) -> str:
    if not grader:
        return ", no grader"
    share = f" for {grader.item_fraction:.0%} of the items" if grader.item_fraction < 1 else ""
    return f", a {grader.backbone} grader at {grader.crop_size} px{share}"


def _with_true_classes(items: ItemPredictions, labels: Detections) -> Detections:
    """Each item with the class of the label that it overlaps. A false alarm keeps its own."""
    found = replace(items.to_top1_detections(), score=items.objectness)
    overlap = box_iou(found.xyxy, labels.xyxy)
    hits = overlap.max(axis=1, initial=0) >= MATCH_IOU_THRESHOLD
    if hits.any():
        found.class_id[hits] = labels.class_id[overlap[hits].argmax(axis=1)]
    return found
