"""For single-object images: scores on crowded scenes that are pasted together from them."""

from dataclasses import replace
from typing import TypedDict

from sortline.augment.bank import build_cutout_bank
from sortline.augment.samples import SampleGenerator
from sortline.augment.settings import EedParams
from sortline.evaluation.average_precision import compute_average_precision
from sortline.inference.second_stage import TwoStageDetector
from sortline.io.images import ResizeConfig
from sortline.structures.dataset import Dataset
from sortline.structures.plan import TrainingPlan

SCENE_COUNT = 40
SCENE_SIZE_FACTOR = 2


class CrowdedSceneMetrics(TypedDict):
    map50: float
    map50_95: float
    scenes: int


def evaluate_crowded_scenes(
    stages: TwoStageDetector, dataset: Dataset, plan: TrainingPlan
) -> CrowdedSceneMetrics | None:
    bank = build_cutout_bank(dataset, plan.sizing)
    if not bank.backgrounds:
        return None
    samples = SampleGenerator(dataset, bank, replace(plan, paste=True), EedParams(), {})
    side = SCENE_SIZE_FACTOR * plan.crop
    images, labels = zip(
        *(samples.generate_crowded_scene(number, side) for number in range(SCENE_COUNT)), strict=True
    )
    # The scenes are at the finder's scale, where the grader would get a blurred crop.
    at_scale = replace(stages, sizing=ResizeConfig(side), crop_classifier=None)
    result = compute_average_precision(
        labels, list(map(at_scale.predict_candidates, images)), len(dataset.classes)
    )
    return {"map50": result.map50, "map50_95": result.map50_95, "scenes": SCENE_COUNT}
