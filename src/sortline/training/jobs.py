"""Training jobs of the proposal network and the crop classifier: their data, duration and validation."""

import logging
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from sortline.augment.crop_samples import CropSampleGenerator, extract_patches, sample_jittered_crop
from sortline.augment.samples import SampleGenerator
from sortline.evaluation.average_precision import AveragePrecisionResult, compute_average_precision
from sortline.evaluation.thresholds import MIN_OBJECTS_TO_COMPARE
from sortline.inference.items import ItemPredictions
from sortline.inference.postprocessing import predict_dataset, run_proposal_network
from sortline.models.crop_classifier import CropClassifier
from sortline.models.detectors.sortnet import BACKBONES
from sortline.models.distillation import DistillationModel
from sortline.models.factory import create_crop_classifier, create_model
from sortline.models.network import DetectionNetwork, ModelSpec
from sortline.models.postprocessing import add_postprocessing
from sortline.models.recipe import TrainingRecipe
from sortline.models.ultralytics_weights import load_pretrained_weights
from sortline.ops.sampling import sample_evenly
from sortline.structures.dataset import Dataset
from sortline.structures.detections import Detections
from sortline.structures.plan import CropClassifierPlan
from sortline.training.collate import collate_crop_samples, collate_samples
from sortline.training.optim import compute_default_steps
from sortline.training.resume import TrainingState
from sortline.training.settings import TrainParams
from sortline.training.trainer import TrainingDuration, TrainingJob

logger = logging.getLogger(__name__)

MAX_CURVE_IMAGES = 64
MAX_CURVE_PIXELS = 20_000_000
MAX_CURVE_CROPS = 400
PRUNING_PIXEL_COUNT = 1_000_000  # total in the example crops for pruning a pretrained backbone
# With a crop classifier the proposal network only localizes, which takes fewer steps than classification.
PROPOSAL_STEP_FRACTION = 0.6
MIN_PROPOSAL_STEPS = 600
CLASSIFIER_STEP_FRACTION = 0.5  # of the steps of a full run
CLASSIFIER_BATCH_FACTOR = 4  # crops per sample in the proposal network's batch


def select_curve_images(val: Dataset, spec: ModelSpec) -> Dataset:
    limit = min(MAX_CURVE_IMAGES, math.ceil(MAX_CURVE_PIXELS / spec.plan.long_side**2))
    return val.with_images(sample_evenly(val, limit))


def predict_candidates(dataset: Dataset, network: DetectionNetwork, spec: ModelSpec) -> list[Detections]:
    """Return the unthresholded detections of a proposal network for each image, after NMS.

    Args:
        dataset: The images to run on.
        network: The network, without postprocessing.
        spec: Gives the input size and the classes.
    """
    return predict_dataset(
        dataset,
        partial(
            run_proposal_network, add_postprocessing(network, spec).run_inference, sizing=spec.plan.sizing
        ),
    )


def create_proposal_job(
    spec: ModelSpec, samples: SampleGenerator, train: Dataset, val: Dataset, params: TrainParams
) -> TrainingJob:
    torch.manual_seed(params.seed)
    example_slots = range(math.ceil(PRUNING_PIXEL_COUNT / spec.plan.crop**2))
    network = create_model(
        spec,
        params.pretrained,
        lambda: collate_samples([samples.generate_sample(params.seed, 0, slot) for slot in example_slots])[0],
    )
    if params.weights:
        logger.info(
            f"{load_pretrained_weights(network, Path(params.weights)):,} parameters start from {params.weights}."
        )
    recipe = replace(network.recipe, batch_size=params.batch or network.recipe.batch_size)
    duration = _get_configured_duration(params, samples.image_count, recipe.batch_size)
    if not duration:
        steps = compute_default_steps(train)
        steps = (
            max(round(PROPOSAL_STEP_FRACTION * steps), MIN_PROPOSAL_STEPS)
            if spec.plan.crop_classifier
            else steps
        )
        duration = TrainingDuration(
            round(recipe.step_multiplier * steps), early_stopping=_can_detect_plateau(val)
        )
    curve_set = select_curve_images(val, spec)

    def load_batch(state: TrainingState, slots: range) -> object:
        mosaic = state.progress < params.mosaic
        return collate_samples(
            samples.generate_batch(
                params.seed, state.step, slots, mosaic, state.class_weights, state.progress
            )
        )

    def validate(model_ema: DetectionNetwork) -> AveragePrecisionResult:
        return compute_average_precision(
            curve_set.list_detections(), predict_candidates(curve_set, model_ema, spec), len(spec.classes)
        )

    name = "finder" if spec.plan.crop_classifier else "detector"
    return TrainingJob(name, network, recipe, duration, load_batch, validate, bool(spec.plan.wide_crop))


def create_classifier_job(
    plan: CropClassifierPlan,
    samples: CropSampleGenerator,
    train: Dataset,
    val: Dataset,
    params: TrainParams,
    teacher: CropClassifier | None = None,
) -> TrainingJob:
    """Create the crop classifier's job. With a `teacher`, its network is a `DistillationModel`."""
    torch.manual_seed(params.seed)
    example_slots = range(math.ceil(PRUNING_PIXEL_COUNT / plan.crop_size**2))
    crop_classifier = create_crop_classifier(
        plan,
        len(train.classes),
        params.pretrained,
        lambda: collate_crop_samples(samples.generate_batch(params.seed, 0, example_slots))[0],
    )
    recipe = BACKBONES[plan.backbone].recipe
    configured_duration = _get_configured_duration(params, len(train), params.batch or recipe.batch_size)
    if configured_duration:
        duration = replace(
            configured_duration,
            steps=configured_duration.steps
            and math.ceil(CLASSIFIER_STEP_FRACTION * configured_duration.steps),
        )
    else:
        steps = round(CLASSIFIER_STEP_FRACTION * recipe.step_multiplier * compute_default_steps(train))
        duration = TrainingDuration(steps, early_stopping=_can_detect_plateau(val))
    recipe = replace(recipe, batch_size=CLASSIFIER_BATCH_FACTOR * (params.batch or TrainingRecipe.batch_size))
    rng = np.random.default_rng(0)
    patches = extract_patches(val, plan.crop_size, MAX_CURVE_CROPS)
    crops, targets = collate_crop_samples(
        [sample_jittered_crop(patch, plan.crop_size, rng) for patch in patches]
    )

    def load_batch(state: TrainingState, slots: range) -> object:
        return collate_crop_samples(samples.generate_batch(params.seed, state.step, slots))

    @torch.inference_mode()
    def validate(model_ema: CropClassifier | DistillationModel) -> AveragePrecisionResult:
        """Compute the mAP given perfect proposals. Boxes are offset so that objects never overlap."""
        device = next(model_ema.parameters()).device
        outputs = torch.cat(
            [model_ema.eval()(chunk.to(device)).cpu() for chunk in crops.split(recipe.batch_size)]
        )
        offsets = 2 * np.arange(len(outputs), dtype=np.float32)[:, None]
        labels = Detections.from_arrays(targets.edges.numpy() + offsets, targets.class_id.numpy())
        objectness = np.ones(len(outputs))
        items = ItemPredictions(
            outputs[:, :4].numpy() + offsets,
            objectness * np.nan,
            objectness,
            outputs[:, 4:].softmax(dim=1).numpy(),
            objectness * np.nan,
        )
        return compute_average_precision([labels], [items.to_candidates()], len(train.classes))

    if teacher:
        return TrainingJob(
            "small grader",
            DistillationModel(crop_classifier, teacher),
            recipe,
            duration,
            load_batch,
            validate,
        )
    return TrainingJob("grader", crop_classifier, recipe, duration, load_batch, validate)


def _get_configured_duration(
    params: TrainParams, image_count: int, batch_size: int
) -> TrainingDuration | None:
    steps = params.epochs * math.ceil(image_count / batch_size) if params.epochs else params.steps
    return TrainingDuration(steps, params.minutes) if steps or params.minutes else None


def _can_detect_plateau(val: Dataset) -> bool:
    return sum(val.count_objects_by_class().values()) >= MIN_OBJECTS_TO_COMPARE
