"""Training of a complete detector: the proposal network and the crop classifier, then their calibration."""

from dataclasses import replace

from sortline.augment.bank import CutoutBank
from sortline.augment.crop_samples import CropSampleGenerator
from sortline.augment.samples import SampleGenerator
from sortline.augment.settings import EedParams
from sortline.augment.single_objects import rescale_single_object_images
from sortline.models.checkpoint import Checkpoint
from sortline.models.crop_classifier import CropClassifier
from sortline.models.network import DetectionNetwork, ModelSpec
from sortline.ops.sampling import sample_evenly
from sortline.structures.dataset import Dataset
from sortline.training.calibration import SOFT_CALIBRATION, fit_calibration, fit_fusion
from sortline.training.concurrency import fit_concurrently
from sortline.training.devices import launch_fabric
from sortline.training.jobs import create_classifier_job, create_proposal_job
from sortline.training.resume import ResumeFile, TrainingState
from sortline.training.settings import TrainParams
from sortline.training.trainer import fit

MAX_SCORE_CALIBRATION_OBJECTS = 1500
STUDENT_TIME_FRACTION = 0.4  # of `train.minutes`, for distillation into a `plain` crop classifier


def train_detector(
    spec: ModelSpec,
    dataset: Dataset,
    bank: CutoutBank,
    eed: EedParams,
    params: TrainParams,
    resume: ResumeFile,
) -> tuple[Checkpoint, list[dict[str, float]]]:
    """Train and calibrate a detector.

    Args:
        spec: The architecture, class names and training plan.
        dataset: Images with `train` and `val` splits.
        bank: Cutouts and backgrounds for copy-paste augmentation.
        eed: The `eed` section of params.yaml.
        params: The `train` section of params.yaml.
        resume: The file in which the training state is saved, and from which it is restored.

    Returns:
        The checkpoint, and the proposal network's training curve.
    """
    plan = spec.plan
    dataset = rescale_single_object_images(dataset, plan)
    train = dataset.select_split("train")
    val = select_validation_set(dataset)
    proposal_network, crop_classifier, state = _fit_networks(spec, train, val, bank, eed, params, resume)
    objects_per_image = max(1, sum(val.count_objects_by_class().values()) // len(val))
    calibration_set = val.with_images(
        sample_evenly(val, max(1, MAX_SCORE_CALIBRATION_OBJECTS // objects_per_image))
    )
    checkpoint = Checkpoint(
        spec,
        proposal_network,
        fit_calibration(
            Checkpoint(spec, proposal_network, SOFT_CALIBRATION).build_two_stage_detector(), calibration_set
        ),
    )
    if plan.crop_classifier and crop_classifier:
        fusion = fit_fusion(
            checkpoint.build_two_stage_detector(),
            crop_classifier.run_inference,
            plan.crop_classifier,
            calibration_set,
        )
        # Box regression learned on plain backgrounds may be wrong in crowded scenes.
        if not val.select_full_frames():
            fusion = replace(fusion, box_weight=0)
        checkpoint = replace(checkpoint, crop_classifier=crop_classifier, fusion=fusion)
    return checkpoint, state.curve


def _fit_networks(
    spec: ModelSpec,
    train: Dataset,
    val: Dataset,
    bank: CutoutBank,
    eed: EedParams,
    params: TrainParams,
    resume: ResumeFile,
) -> tuple[DetectionNetwork, CropClassifier | None, TrainingState]:
    """Return the proposal network, the crop classifier if any, and the proposal network's state."""
    plan = spec.plan
    fabric = launch_fabric(params, resume.path.parent)
    job = create_proposal_job(
        spec, SampleGenerator(train, bank, plan, eed, params.augment), train, val, params
    )
    if not plan.crop_classifier:
        proposal_network, state = fit(job, params, fabric, resume)
        return proposal_network, None, state
    crops = CropSampleGenerator(
        train, bank.backgrounds, plan, plan.crop_classifier.crop_size, params.augment, eed.rotate
    )
    uses_distillation = plan.crop_classifier.backbone == "plain" and params.pretrained
    classifier_plan = (
        replace(plan.crop_classifier, backbone="mobilenet") if uses_distillation else plan.crop_classifier
    )
    time_fraction = 1 - STUDENT_TIME_FRACTION if uses_distillation else 1
    (proposal_network, state), (crop_classifier, _) = fit_concurrently(
        job.with_time_fraction(time_fraction),
        create_classifier_job(classifier_plan, crops, train, val, params).with_time_fraction(time_fraction),
        params,
        fabric,
        resume,
    )
    if uses_distillation:
        job = create_classifier_job(
            plan.crop_classifier, crops, train, val, params, crop_classifier
        ).with_time_fraction(STUDENT_TIME_FRACTION)
        crop_classifier = fit(job, params, fabric, resume.with_name_suffix("student"))[0].student
    return proposal_network, crop_classifier, state


def select_validation_set(dataset: Dataset) -> Dataset:
    """Return the full frames of the `val` split if they contain all of its classes, or else the split."""
    val = dataset.select_split("val")
    frames = val.select_full_frames()
    frame_counts = frames.count_objects_by_class()
    has_all_classes = all(frame_counts[name] for name, count in val.count_objects_by_class().items() if count)
    return frames if frames and has_all_classes else val
